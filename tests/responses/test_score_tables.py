"""Decoding a batch's scores as one table must give the same results as decoding each row separately."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from blindprobe.errors import VictimError
from blindprobe.responses.access import Access
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale
from blindprobe.responses.vocabulary import LabelVocabulary
from blindprobe.threat.evaluator import GoalEvaluator
from blindprobe.threat.goal.top_label import Targeted, Untargeted
from blindprobe.victims.batch_output import parse_batch_output


def create_tied_scores(class_count):
    return np.random.default_rng(class_count).integers(5, size=(30, class_count)).astype(np.float32) / 7


def summarize_outcome(evaluator, response):
    outcome = evaluator.evaluate_response(response)
    visible_scores = outcome.visible
    return (
        replace(outcome, visible=None),
        visible_scores.get_top_scores(3),
        None if visible_scores.log_scores is None else visible_scores.log_scores.tolist(),
    )


def is_fast_loss_consistent(evaluator, response):
    outcome, loss = evaluator.evaluate_response(response), evaluator.try_compute_loss(response)
    return loss is None or (loss == outcome.loss and not (outcome.met or outcome.is_tie or outcome.is_refusal))


@pytest.mark.parametrize("class_count", [1, 2, 3, 1000])
@pytest.mark.parametrize("scale", [ScoreScale.LOGITS, ScoreScale.PROBABILITIES, ScoreScale.PERCENTAGES, ScoreScale.RAW])
@pytest.mark.parametrize("kind", [OutputKind.MULTICLASS, OutputKind.MULTI_LABEL])
def test_batched_row_is_evaluated_like_single_response(class_count, scale, kind):
    scores = create_tied_scores(class_count)
    schema = ResponseSchema(access=Access(), kind=kind, scale=scale, class_count=max(class_count, 2))
    batched_responses = parse_batch_output(np.asfortranarray(scores), len(scores))
    assert batched_responses[0].table is not None
    for access in map(Access.from_options, ("scores", "top-2", "label")):
        for goal in (Untargeted(frozenset("0"), access), Targeted(frozenset("12"), access)):
            evaluator = GoalEvaluator(schema, goal, access)
            assert [summarize_outcome(evaluator, response) for response in batched_responses] == [
                summarize_outcome(evaluator, Response.from_score_vector(row)) for row in scores
            ]
            assert all(is_fast_loss_consistent(evaluator, response) for response in batched_responses)


def test_invalid_row_fails_only_its_response():
    schema = ResponseSchema(access=Access(), class_count=2)
    valid_response, out_of_range_response = parse_batch_output(np.array([[0.3, 0.7], [0.3, 7.0]]), 2)
    assert schema.decode_response(valid_response).top_label == "1"
    with pytest.raises(VictimError, match=r"expected scores in \[0, 1\]"):
        schema.decode_response(out_of_range_response)
    valid_response, nan_response = parse_batch_output(np.array([[0.3, 0.7], [0.3, np.nan]]), 2)
    assert schema.decode_response(valid_response).top_label == "1"
    assert isinstance(nan_response, VictimError)


def test_refusal_class_is_detected_in_batch():
    schema = ResponseSchema(access=Access(), class_count=3)
    responses = parse_batch_output(np.array([[0.1, 0.2, 0.7], [0.7, 0.2, 0.1]]), 2)
    assert [schema.decode_response(response).is_refusal for response in responses] == [False, False]
    schema_with_refusal = schema.with_vocabulary(LabelVocabulary(refusals=("2",)))
    assert [schema_with_refusal.decode_response(response).is_refusal for response in responses] == [True, False]


def test_copied_response_does_not_reference_score_table():
    response = parse_batch_output(create_tied_scores(1000), 30)[0]
    assert len(pickle.dumps(response)) < 2 * response.scores.nbytes
    modified_response = replace(response, scores=np.eye(1000)[7])
    assert ResponseSchema(access=Access(), class_count=1000).decode_response(modified_response).top_label == "7"
