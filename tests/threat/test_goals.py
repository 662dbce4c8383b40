"""The success criterion and the losses of every goal, evaluated without the engine.

The goals are constructed and evaluated through `GoalEvaluator`, from probabilities whose log-odds are easy to compute.
"""

from dataclasses import replace
from math import log

import numpy as np
import pytest

from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale
from blindprobe.responses.vocabulary import LabelVocabulary
from blindprobe.threat.evaluator import GoalEvaluator
from blindprobe.threat.goal import MISSING_LABEL_LOSS, GoalSpec
from blindprobe.threat.goal.base import GoalContext

MULTICLASS_SCHEMA = ResponseSchema(access=Access(), class_count=4)
MULTI_LABEL_SCHEMA = ResponseSchema(
    access=Access(), class_count=3, kind=OutputKind.MULTI_LABEL, is_empty_list_valid=True
)
SINGLE_SCORE_SCHEMA = ResponseSchema(access=Access(), class_count=2, kind=OutputKind.SINGLE_SCORE)
TOP_2_SCHEMA = ResponseSchema(access=Access(max_labels=2))
LABEL_ONLY_SCHEMA = ResponseSchema(access=Access(has_scores=False, max_labels=1), scale=ScoreScale.LABELS)

CLEAN_SCORES = [0.6, 0.2, 0.15, 0.05]
CLEAN_MULTI_LABEL_SCORES = [0.8, 0.6, 0.1]  # labels 0 and 1 are predicted at a threshold of 0.5


def compute_log_odds(probability):
    return log(probability / (1 - probability))


def compute_softplus(value):
    return log(1 + np.exp(value))


def create_context(schema, clean_response, true_labels=(), target_labels=()):
    return GoalContext(
        schema.decode_response(Response.from_value(clean_response)), frozenset(true_labels), frozenset(target_labels)
    )


def create_evaluator(
    goal,
    clean_response=CLEAN_SCORES,
    schema=MULTICLASS_SCHEMA,
    *,
    threshold=None,
    access=None,
    min_score=None,
    **labels,
):
    """Return the evaluator of an image with the response `clean_response`. `labels` is passed to `create_context`."""
    spec, access_limit = GoalSpec.from_options(goal, threshold), Access.from_options(access, min_score)
    effective_access = schema.get_effective_access(access_limit)
    spec.goal_class.validate_spec(spec, effective_access, schema)
    context = create_context(schema, clean_response, **labels)
    image_goal = spec.goal_class.from_context(spec, effective_access, schema, context)
    return GoalEvaluator(schema, image_goal, access_limit, Response.from_value(clean_response).is_ranked)


def create_multi_label_evaluator(goal, threshold="0.5", **options):
    return create_evaluator(goal, CLEAN_MULTI_LABEL_SCORES, MULTI_LABEL_SCHEMA, threshold=threshold, **options)


def evaluate_response(evaluator, response_value):
    return evaluator.evaluate_response(Response.from_value(response_value))


def build_objective(evaluator, clean_response=CLEAN_SCORES):
    return evaluator.goal.build_ranking_objective(evaluator.schema.decode_response(Response.from_value(clean_response)))


def assert_outcome(outcome, **expected_fields):
    assert {name: getattr(outcome, name) for name in expected_fields} == pytest.approx(expected_fields)


def sample_distributions(seed):
    return np.random.default_rng(seed).dirichlet(np.ones(4), size=200)


class TestGoalSpec:
    @pytest.mark.parametrize(
        ("text", "threshold", "value", "is_targeted"),
        [
            ("untargeted", None, None, False),
            ("targeted", None, None, True),
            ("evict:3", None, 3, False),
            ("below:0.25", None, 0.25, False),
            ("untargeted", "0.5", None, False),
            ("targeted", "0.5", None, True),
            ("unflag", "0.5", None, False),
        ],
    )
    def test_parse_round_trips(self, text, threshold, value, is_targeted):
        spec = GoalSpec.from_options(text, threshold)
        assert (str(spec), spec.value, spec.is_targeted) == (text, value, is_targeted)
        assert spec.goal_class.uses_threshold == (threshold is not None)

    @pytest.mark.parametrize(
        "text", ["unknown", "untargeted:1", "evict", "evict:0", "evict:1.5", "below:-1", "below:inf", "below:nan"]
    )
    def test_parse_rejects_invalid_syntax(self, text):
        with pytest.raises(UsageError, match="--goal"):
            GoalSpec.from_options(text)

    @pytest.mark.parametrize(
        ("text", "threshold"),
        [("unflag", None), ("evict:1", "0.5"), ("below:0.2", "0.5"), ("unflag", "high"), ("unflag", "a=0.1,a=0.2")],
    )
    def test_parse_rejects_missing_or_invalid_threshold(self, text, threshold):
        with pytest.raises(UsageError, match="--threshold"):
            GoalSpec.from_options(text, threshold)


class TestUntargeted:
    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "margin", "rank"),
        [([0.6, 0.2, 0.15, 0.05], False, log(3), 0), ([0.1, 0.2, 0.65, 0.05], True, log(0.1 / 0.65), 2)],
    )
    def test_loss_is_margin_over_runner_up(self, scores, is_adversarial, margin, rank):
        outcome = evaluate_response(create_evaluator("untargeted"), scores)
        assert_outcome(outcome, met=is_adversarial, loss=margin, margin=margin, log_loss=log(scores[0]), rank=rank)

    def test_logits_are_converted_by_softmax(self):
        evaluator = create_evaluator("untargeted", schema=replace(MULTICLASS_SCHEMA, scale=ScoreScale.LOGITS))
        outcome = evaluate_response(evaluator, [7 + log(5), 7.0, 7.0, 7.0])
        assert_outcome(outcome, met=False, loss=log(5), log_loss=log(5 / 8))

    def test_any_true_label_counts_as_correct(self):
        evaluator = create_evaluator("untargeted", true_labels=["0", "1"])
        assert_outcome(evaluate_response(evaluator, [0.1, 0.6, 0.2, 0.1]), met=False, loss=log(3), rank=0)
        assert_outcome(evaluate_response(evaluator, [0.1, 0.2, 0.6, 0.1]), met=True, loss=-log(3), rank=1)

    def test_single_score_crosses_one_half(self):
        evaluator = create_evaluator("untargeted", 0.9, SINGLE_SCORE_SCHEMA)
        assert_outcome(evaluate_response(evaluator, 0.75), met=False, loss=log(3))
        assert_outcome(evaluate_response(evaluator, 0.25), met=True, loss=-log(3))

    def test_top_1_margin_uses_upper_bound_of_runner_up(self):
        outcome = evaluate_response(create_evaluator("untargeted", access="top-1"), [0.8, 0.1, 0.05, 0.05])
        assert_outcome(outcome, met=False, loss=log(0.8 / 0.2))

    def test_min_score_tightens_upper_bound_of_runner_up(self):
        outcome = evaluate_response(create_evaluator("untargeted", min_score=0.1), [0.8, 0.07, 0.07, 0.06])
        assert_outcome(outcome, met=False, loss=log(0.8 / 0.1))

    def test_unlisted_true_label_is_success(self):
        outcome = evaluate_response(create_evaluator("untargeted", access="top-2"), [0.1, 0.5, 0.3, 0.1])
        assert_outcome(outcome, met=True, loss=-MISSING_LABEL_LOSS - 1, rank=None)

    def test_empty_list_is_not_success(self):
        outcome = evaluate_response(create_evaluator("untargeted", min_score=0.5), [0.4, 0.3, 0.2, 0.1])
        assert_outcome(outcome, met=False, loss=-MISSING_LABEL_LOSS, rank=None)

    def test_loss_without_scores_is_negated_rank(self):
        evaluator = create_evaluator("untargeted", access="labels-3")
        assert_outcome(evaluate_response(evaluator, CLEAN_SCORES), met=False, loss=0, rank=0)
        outcome = evaluate_response(evaluator, [0.2, 0.4, 0.3, 0.1])
        assert_outcome(outcome, met=True, loss=-2, rank=2)
        assert outcome.visible.log_scores is None

    def test_hard_label_victim_succeeds_on_any_other_label(self):
        evaluator = create_evaluator("untargeted", "cat", LABEL_ONLY_SCHEMA)
        assert [evaluate_response(evaluator, label).met for label in ("cat", "dog")] == [False, True]

    def test_validate_rejects_single_class(self):
        with pytest.raises(UsageError, match="--goal below:S"):
            create_evaluator("untargeted", schema=replace(MULTICLASS_SCHEMA, class_count=1))

    def test_decreasing_score_of_only_label_is_inconclusive(self):
        schema = ResponseSchema(access=Access(max_labels=1), kind=OutputKind.SINGLE_SCORE, single_label="nsfw")
        evaluator = create_evaluator("untargeted", {"nsfw": 0.9}, schema)
        clean_outcome, high_score_outcome, low_score_outcome = (
            evaluate_response(evaluator, {"nsfw": score}) for score in (0.9, 0.6, 0.2)
        )
        assert not low_score_outcome.met
        assert evaluator.goal.find_inconclusive_reason(schema, clean_outcome, high_score_outcome) is None
        assert "--goal below:S" in evaluator.goal.find_inconclusive_reason(schema, clean_outcome, low_score_outcome)

    def test_objective_demotes_true_label(self):
        objective = build_objective(create_evaluator("untargeted"))
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([1, 2, 3], [0])


class TestTargeted:
    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "margin", "rank"),
        [([0.6, 0.2, 0.15, 0.05], False, log(4), 2), ([0.2, 0.3, 0.4, 0.1], True, log(0.3 / 0.4), 0)],
    )
    def test_loss_is_negated_log_odds_of_target(self, scores, is_adversarial, margin, rank):
        outcome = evaluate_response(create_evaluator("targeted", target_labels=["2"]), scores)
        assert_outcome(
            outcome,
            met=is_adversarial,
            loss=-compute_log_odds(scores[2]),
            margin=margin,
            log_loss=-log(scores[2]),
            rank=rank,
        )

    def test_other_misclassification_is_not_success(self):
        assert not evaluate_response(create_evaluator("targeted", target_labels=["2"]), [0.1, 0.6, 0.2, 0.1]).met

    def test_any_target_label_is_success(self):
        outcome = evaluate_response(create_evaluator("targeted", target_labels=["2", "3"]), [0.1, 0.1, 0.3, 0.5])
        assert_outcome(outcome, met=True, loss=0, margin=log(0.1 / 0.5))

    def test_unlisted_target_has_maximum_loss(self):
        outcome = evaluate_response(create_evaluator("targeted", access="top-2", target_labels=["2"]), CLEAN_SCORES)
        assert_outcome(outcome, met=False, loss=MISSING_LABEL_LOSS, rank=None)

    def test_loss_without_scores_is_rank(self):
        evaluator = create_evaluator("targeted", access="labels-3", target_labels=["2"])
        assert_outcome(evaluate_response(evaluator, CLEAN_SCORES), met=False, loss=2, rank=2)
        assert_outcome(evaluate_response(evaluator, [0.2, 0.3, 0.4, 0.1]), met=True, loss=0, rank=0)

    def test_objective_promotes_target_label(self):
        objective = build_objective(create_evaluator("targeted", target_labels=["2"]))
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([2], [0, 1, 3])


class TestEvict:
    def test_goal_labels_are_clean_top_k(self):
        assert create_evaluator("evict:2", true_labels=["3"]).goal.labels == {"0", "1"}

    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "loss", "margin"),
        [
            ([0.6, 0.2, 0.15, 0.05], False, log(12) + log(4), log(12)),
            ([0.3, 0.05, 0.5, 0.15], False, log(2), log(2)),
            ([0.1, 0.1, 0.6, 0.2], True, -log(2), -log(2)),
        ],
    )
    def test_loss_is_hinge_over_kth_other_score(self, scores, is_adversarial, loss, margin):
        evaluator = create_evaluator("evict:2")
        outcome = evaluate_response(evaluator, scores)
        assert_outcome(outcome, met=is_adversarial, loss=loss, margin=margin)
        assert evaluator.goal.get_remaining_margin(outcome) == outcome.loss

    def test_top_k_list_loss_estimates_first_unlisted_score(self):
        evaluator = create_evaluator("evict:1", access="top-2")
        # The highest unlisted log score is estimated as that of the listed non-goal label minus 1.5.
        # The loss also includes a rank penalty of (2 - rank) / 4.
        first_rank_loss, second_rank_loss = compute_softplus(log(3) + 1.5) + 0.5, compute_softplus(1.5 - log(2)) + 0.25
        assert_outcome(evaluate_response(evaluator, CLEAN_SCORES), met=False, loss=first_rank_loss, margin=log(0.6))
        assert_outcome(evaluate_response(evaluator, [0.3, 0.6, 0.05, 0.05]), met=False, loss=second_rank_loss, rank=1)
        assert_outcome(
            evaluate_response(evaluator, [0.1, 0.6, 0.25, 0.05]), met=True, loss=-MISSING_LABEL_LOSS, rank=None
        )

    def test_list_of_only_goal_labels_adds_their_scores_to_loss(self):
        outcome = evaluate_response(create_evaluator("evict:1", access="top-1"), CLEAN_SCORES)
        assert_outcome(outcome, met=False, loss=compute_softplus(1.5) + 0.5 + log(1.6))

    def test_label_below_min_score_is_evicted_even_if_highest(self):
        evaluator = create_evaluator("evict:1", min_score=0.5)
        assert_outcome(evaluate_response(evaluator, CLEAN_SCORES), met=False, loss=compute_softplus(log(1.2) + 1.5))
        assert evaluate_response(evaluator, [0.4, 0.3, 0.2, 0.1]).met

    def test_loss_without_scores_sums_distances_to_list_end(self):
        evaluator = create_evaluator("evict:2", access="labels-2")
        assert_outcome(evaluate_response(evaluator, CLEAN_SCORES), met=False, loss=3, rank=0)
        assert_outcome(evaluate_response(evaluator, [0.3, 0.1, 0.4, 0.2]), met=False, loss=1, rank=1)
        assert evaluate_response(evaluator, [0.1, 0.2, 0.4, 0.3]).met

    @pytest.mark.parametrize(("goal", "access"), [("evict:3", None), ("evict:2", "top-1"), ("evict:2", "top-3")])
    def test_validate_rejects_too_few_classes_or_labels(self, goal, access):
        with pytest.raises(UsageError, match=f"--goal {goal}"):
            create_evaluator(goal, access=access)

    @pytest.mark.parametrize(("access", "required_count"), [(None, 1), ("top-3", 3)])
    def test_objective_requires_enough_classes_to_fill_list(self, access, required_count):
        objective = build_objective(create_evaluator("evict:1", access=access))
        assert (objective.demoted_classes.tolist(), objective.required_count) == ([0], required_count)


class TestBelowThreshold:
    @pytest.mark.parametrize(("score", "is_adversarial"), [(0.9, False), (0.2, False), (0.1, True)])
    def test_success_requires_score_strictly_below_threshold(self, score, is_adversarial):
        outcome = evaluate_response(create_evaluator("below:0.2", 0.9, SINGLE_SCORE_SCHEMA), score)
        assert_outcome(
            outcome, met=is_adversarial, loss=compute_log_odds(score), margin=log(score / 0.2), log_loss=log(score)
        )

    def test_misclassification_above_threshold_is_not_success(self):
        evaluator = create_evaluator("below:0.2")
        assert_outcome(evaluate_response(evaluator, [0.3, 0.6, 0.05, 0.05]), met=False, rank=1)

    @pytest.mark.parametrize("goal", ["below:0.2", "below:20"])
    def test_threshold_is_probability_or_percentage(self, goal):
        evaluator = create_evaluator(goal, 90.0, replace(SINGLE_SCORE_SCHEMA, scale=ScoreScale.PERCENTAGES))
        assert [evaluate_response(evaluator, score).met for score in (20.5, 19.5)] == [False, True]

    @pytest.mark.parametrize(("last_score", "is_adversarial"), [(0.3, False), (0.1, True)])
    def test_unlisted_label_is_success_only_if_last_score_is_below_threshold(self, last_score, is_adversarial):
        evaluator = create_evaluator("below:0.2", {"a": 0.9, "b": 0.1}, TOP_2_SCHEMA)
        outcome = evaluate_response(evaluator, {"b": 0.5, "c": last_score})
        assert_outcome(outcome, met=is_adversarial, loss=-MISSING_LABEL_LOSS - is_adversarial, rank=None)

    @pytest.mark.parametrize(("min_score", "is_adversarial"), [(0.3, False), (0.2, True)])
    def test_unlisted_label_is_success_only_if_min_score_is_within_threshold(self, min_score, is_adversarial):
        evaluator = create_evaluator("below:0.2", min_score=min_score)
        assert evaluate_response(evaluator, [0.05, 0.85, 0.05, 0.05]).met == is_adversarial

    def test_unlisted_label_without_bound_is_inconclusive(self):
        evaluator = create_evaluator("below:0.2", {"a": 0.9, "b": 0.1}, TOP_2_SCHEMA)
        clean_outcome, unlisted_outcome = (
            evaluate_response(evaluator, {"a": 0.9, "b": 0.1}),
            evaluate_response(evaluator, {"b": 0.5, "c": 0.3}),
        )
        assert evaluator.goal.find_inconclusive_reason(TOP_2_SCHEMA, clean_outcome, clean_outcome) is None
        assert "--min-score" in evaluator.goal.find_inconclusive_reason(TOP_2_SCHEMA, clean_outcome, unlisted_outcome)

    def test_empty_list_is_success(self):
        evaluator = create_evaluator("below:0.2", {"a": 0.9}, replace(TOP_2_SCHEMA, is_empty_list_valid=True))
        assert evaluate_response(evaluator, []).met

    @pytest.mark.parametrize(
        ("score", "true_label", "is_correct"), [(0.3, "1", True), (0.3, "0", False), (0.1, "0", True)]
    )
    def test_clean_prediction_is_thresholded_score(self, score, true_label, is_correct):
        goal = create_evaluator("below:0.2", score, SINGLE_SCORE_SCHEMA).goal
        assert (
            goal.is_correctly_classified(create_context(SINGLE_SCORE_SCHEMA, score, [true_label]), SINGLE_SCORE_SCHEMA)
            == is_correct
        )

    @pytest.mark.parametrize(("goal", "access"), [("below:0.2", "label"), ("below:20", None)])
    def test_validate_rejects_missing_scores_or_out_of_range_threshold(self, goal, access):
        with pytest.raises(UsageError, match="--goal below"):
            create_evaluator(goal, access=access)

    def test_objective_has_threshold_in_log_odds(self):
        objective = build_objective(create_evaluator("below:0.2"))
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([], [0])
        assert objective.thresholds == pytest.approx(-log(4))


class TestMultiLabelUntargeted:
    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "loss"),
        [
            ([0.8, 0.6, 0.1], False, log(1.5)),
            ([0.9, 0.9, 0.25], False, log(3)),
            ([0.8, 0.25, 0.1], True, -log(3)),
            ([0.8, 0.6, 0.8], True, -log(4)),
        ],
    )
    def test_loss_is_smallest_margin_to_flip_any_label(self, scores, is_adversarial, loss):
        outcome = evaluate_response(create_multi_label_evaluator("untargeted"), scores)
        assert_outcome(outcome, met=is_adversarial, loss=loss, margin=loss)

    def test_threshold_is_inclusive(self):
        evaluator = create_multi_label_evaluator("untargeted")
        assert not evaluate_response(evaluator, [0.8, 0.5, 0.1]).met
        assert_outcome(evaluate_response(evaluator, [0.8, 0.6, 0.5]), met=True, is_tie=False)

    @pytest.mark.parametrize(
        ("threshold", "predicted_labels"), [("0.5", {"0", "1"}), ("0.5,1=0.7", {"0"}), ("2=0.05", {"2"})]
    )
    def test_per_label_thresholds_override_default(self, threshold, predicted_labels):
        assert create_multi_label_evaluator("untargeted", threshold).goal.labels == predicted_labels

    def test_labels_without_threshold_are_ignored(self):
        outcome = evaluate_response(create_multi_label_evaluator("untargeted", "0=0.5"), [0.75, 0.1, 0.9])
        assert_outcome(outcome, met=False, loss=log(3))

    def test_logits_are_converted_by_sigmoid(self):
        schema = replace(MULTI_LABEL_SCHEMA, scale=ScoreScale.LOGITS)
        evaluator = create_evaluator("untargeted", [3.0, 2.0, -4.0], schema, threshold="0.75")
        assert_outcome(evaluate_response(evaluator, [3.0, 1.0, -4.0]), met=True, loss=1 - log(3))

    def test_single_score_has_no_threshold_for_class_0(self):
        evaluator = create_evaluator("untargeted", 0.9, SINGLE_SCORE_SCHEMA, threshold="0.2")
        assert [evaluate_response(evaluator, score).met for score in (0.3, 0.1)] == [False, True]

    def test_access_limit_restricts_loss_but_not_success(self):
        outcome = evaluate_response(create_multi_label_evaluator("untargeted", access="top-1"), [0.8, 0.6, 0.1])
        assert_outcome(outcome, met=False, loss=log(4))
        assert evaluate_response(create_multi_label_evaluator("untargeted", access="top-1"), [0.8, 0.25, 0.1]).met

    def test_label_access_lists_only_predicted_labels(self):
        outcome = evaluate_response(create_multi_label_evaluator("untargeted", access="labels-3"), [0.2, 0.6, 0.9])
        assert (outcome.met, outcome.loss, outcome.visible.labels) == (True, -1, ("2", "1"))
        assert outcome.visible.log_scores is None

    @pytest.mark.parametrize(("true_labels", "is_correct"), [(["0"], True), (["0", "2"], False), (["safe"], False)])
    def test_clean_prediction_must_include_all_true_labels(self, true_labels, is_correct):
        context = create_context(MULTI_LABEL_SCHEMA, CLEAN_MULTI_LABEL_SCORES, true_labels)
        assert (
            create_multi_label_evaluator("untargeted").goal.is_correctly_classified(context, MULTI_LABEL_SCHEMA)
            == is_correct
        )

    @pytest.mark.parametrize("threshold", ["0", "1.5"])
    def test_validate_rejects_out_of_range_threshold(self, threshold):
        with pytest.raises(UsageError, match="--threshold"):
            create_multi_label_evaluator("untargeted", threshold)

    def test_objective_negates_predicted_labels(self):
        objective = build_objective(create_multi_label_evaluator("untargeted", "0.5,2=0.2"), CLEAN_MULTI_LABEL_SCORES)
        assert (objective.promoted_classes.tolist(), sorted(objective.negated_classes)) == ([0, 1, 2], [0, 1])
        assert objective.thresholds == pytest.approx([0, 0, -log(4)])


class TestMultiLabelTargeted:
    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "loss", "rank"),
        [
            ([0.8, 0.6, 0.1], False, log(9), 2),
            ([0.1, 0.1, 0.25], False, log(3), 0),
            ([0.9, 0.8, 0.75], True, -log(3), 2),
        ],
    )
    def test_success_depends_on_threshold_not_rank(self, scores, is_adversarial, loss, rank):
        outcome = evaluate_response(create_multi_label_evaluator("targeted", target_labels=["2"]), scores)
        assert_outcome(outcome, met=is_adversarial, loss=loss, rank=rank)

    def test_unlisted_target_can_succeed_with_maximum_loss(self):
        evaluator = create_multi_label_evaluator("targeted", access="top-1", target_labels=["2"])
        assert_outcome(evaluate_response(evaluator, [0.9, 0.8, 0.75]), met=True, loss=MISSING_LABEL_LOSS, rank=None)

    def test_loss_without_scores_is_binary(self):
        evaluator = create_multi_label_evaluator("targeted", access="labels-3", target_labels=["2"])
        assert_outcome(evaluate_response(evaluator, CLEAN_MULTI_LABEL_SCORES), met=False, loss=MISSING_LABEL_LOSS)
        assert_outcome(evaluate_response(evaluator, [0.9, 0.8, 0.75]), met=True, loss=0)

    def test_objective_promotes_only_target_label(self):
        evaluator = create_multi_label_evaluator("targeted", target_labels=["2"])
        objective = build_objective(evaluator, CLEAN_MULTI_LABEL_SCORES)
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([2], [])


class TestUnflag:
    @pytest.mark.parametrize(
        ("scores", "is_adversarial", "loss", "margin"),
        [
            ([0.8, 0.6, 0.1], False, log(4) + log(1.5), log(4)),
            ([0.1, 0.1, 0.75], False, log(3), log(3)),
            ([0.5, 0.1, 0.1], False, 0, 0),
            ([0.25, 0.2, 0.1], True, -log(3), -log(3)),
        ],
    )
    def test_loss_is_hinge_over_all_labels(self, scores, is_adversarial, loss, margin):
        outcome = evaluate_response(create_multi_label_evaluator("unflag"), scores)
        assert_outcome(outcome, met=is_adversarial, loss=loss, margin=margin)

    def test_loss_without_scores_counts_predicted_labels(self):
        evaluator = create_multi_label_evaluator("unflag", access="labels-3")
        assert_outcome(evaluate_response(evaluator, CLEAN_MULTI_LABEL_SCORES), met=False, loss=2)
        assert_outcome(evaluate_response(evaluator, [0.1, 0.2, 0.3]), met=True, loss=-MISSING_LABEL_LOSS)

    def test_empty_list_is_success(self):
        assert evaluate_response(create_multi_label_evaluator("unflag"), []).met

    @pytest.mark.parametrize(("true_label", "is_correct"), [("2", True), ("safe", False)])
    def test_flag_for_any_label_counts_as_correct(self, true_label, is_correct):
        context = create_context(MULTI_LABEL_SCHEMA, CLEAN_MULTI_LABEL_SCORES, [true_label])
        assert (
            create_multi_label_evaluator("unflag").goal.is_correctly_classified(context, MULTI_LABEL_SCHEMA)
            == is_correct
        )

    def test_objective_demotes_all_labels_with_threshold(self):
        objective = build_objective(create_multi_label_evaluator("unflag", "0=0.5,2=0.5"), CLEAN_MULTI_LABEL_SCORES)
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([], [0, 2])


class TestTies:
    @pytest.mark.parametrize("access", [None, "top-1", "label"])
    @pytest.mark.parametrize("goal", ["untargeted", "targeted", "evict:1"])
    def test_equal_top_scores_are_not_success(self, goal, access):
        evaluator = create_evaluator(goal, [0.2, 0.6, 0.1, 0.1], access=access, target_labels=["0"])
        assert_outcome(evaluate_response(evaluator, [0.4, 0.4, 0.1, 0.1]), met=False, is_tie=True)

    def test_equal_scores_with_unchanged_argmax_are_not_tie(self):
        assert_outcome(evaluate_response(create_evaluator("untargeted"), [0.4, 0.4, 0.1, 0.1]), met=False, is_tie=False)

    @pytest.mark.parametrize(("tie_tolerance", "is_adversarial"), [(0.0, True), (0.007, True), (0.009, False)])
    def test_margin_within_tolerance_is_tie(self, tie_tolerance, is_adversarial):
        evaluator = create_evaluator("untargeted", schema=replace(MULTICLASS_SCHEMA, tie_tolerance=tie_tolerance))
        # The log-odds of the top two scores differ by 2 log(501 / 499) = 0.008.
        assert_outcome(
            evaluate_response(evaluator, [0.499, 0.501, 0.0, 0.0]), met=is_adversarial, is_tie=not is_adversarial
        )

    @pytest.mark.parametrize(("goal", "threshold"), [("below:0.5", None), ("unflag", "0.5"), ("untargeted", "0.5")])
    def test_score_within_tolerance_of_threshold_is_tie(self, goal, threshold):
        evaluator = create_evaluator(goal, 0.9, replace(SINGLE_SCORE_SCHEMA, tie_tolerance=0.01), threshold=threshold)
        assert_outcome(evaluate_response(evaluator, 0.499), met=False, is_tie=True)
        assert_outcome(evaluate_response(evaluator, 0.49), met=True, is_tie=False)

    @pytest.mark.parametrize(
        ("decimals", "clean_response", "is_adversarial"),
        [
            (2, {"cat": 0.6, "dog": 0.4}, True),
            (2, {"dog": 0.4, "cat": 0.6}, False),
            (None, {"cat": 0.6, "dog": 0.4}, False),
        ],
    )
    def test_sorted_list_order_breaks_tie_of_rounded_scores(self, decimals, clean_response, is_adversarial):
        evaluator = create_evaluator("untargeted", clean_response, replace(TOP_2_SCHEMA, decimals=decimals))
        assert_outcome(
            evaluate_response(evaluator, {"dog": 0.5, "cat": 0.5}), met=is_adversarial, is_tie=not is_adversarial
        )


class TestRefusals:
    @pytest.mark.parametrize("value", [None, "unknown", []])
    @pytest.mark.parametrize("goal", ["untargeted", "targeted", "evict:1"])
    def test_refusal_without_scores_has_maximum_loss(self, goal, value):
        evaluator = create_evaluator(goal, "cat", LABEL_ONLY_SCHEMA, target_labels=["dog"])
        assert_outcome(
            evaluate_response(evaluator, value), met=False, is_refusal=True, loss=MISSING_LABEL_LOSS, rank=None
        )
        assert evaluator.get_prediction(Response.from_value(value)) is None

    def test_refusal_class_is_not_success_and_not_runner_up(self):
        evaluator = create_evaluator(
            "untargeted", schema=MULTICLASS_SCHEMA.with_vocabulary(LabelVocabulary(refusals=["3"]))
        )
        assert_outcome(evaluate_response(evaluator, [0.1, 0.2, 0.1, 0.6]), met=False, is_refusal=True, loss=-log(2))
        assert_outcome(evaluate_response(evaluator, [0.5, 0.1, 0.1, 0.3]), met=False, is_refusal=False, loss=log(5))

    def test_objective_demotes_refusal_classes(self):
        objective = build_objective(create_evaluator("untargeted")).exclude_refusals([3])
        assert (objective.promoted_classes.tolist(), objective.demoted_classes.tolist()) == ([1, 2], [0, 3])


class TestProperties:
    @pytest.mark.parametrize("access", [None, "top-2", "top-1", "labels-2", "label"])
    def test_top_label_goals_match_argmax_at_every_access_level(self, access):
        untargeted_evaluator = create_evaluator("untargeted", access=access)
        targeted_evaluator = create_evaluator("targeted", access=access, target_labels=["2"])
        for scores in sample_distributions(seed=0):
            assert evaluate_response(untargeted_evaluator, scores).met == (scores.argmax() != 0)
            assert evaluate_response(targeted_evaluator, scores).met == (scores.argmax() == 2)

    @pytest.mark.parametrize("access", [None, "top-2", "labels-2"])
    def test_evict_matches_top_k_at_every_access_level(self, access):
        evaluator = create_evaluator("evict:2", access=access)
        for scores in sample_distributions(seed=1):
            assert evaluate_response(evaluator, scores).met == (set(scores.argsort()[-2:]) == {2, 3})

    @pytest.mark.parametrize("access", [None, "top-1", "label"])
    def test_multi_label_goals_match_thresholded_scores_at_every_access_level(self, access):
        evaluators = [
            create_multi_label_evaluator(goal, access=access, target_labels=["2"])
            for goal in ("untargeted", "targeted", "unflag")
        ]
        for scores in np.random.default_rng(2).random((100, 3)):
            predicted_labels = set(np.flatnonzero(scores >= 0.5))
            expected_successes = [predicted_labels != {0, 1}, 2 in predicted_labels, not predicted_labels]
            assert [evaluate_response(evaluator, scores).met for evaluator in evaluators] == expected_successes

    @pytest.mark.parametrize(
        ("goal", "threshold"),
        [
            *((goal, None) for goal in ("untargeted", "targeted", "evict:2", "below:0.2")),
            *((goal, "0.4") for goal in ("untargeted", "targeted", "unflag")),
        ],
    )
    def test_remaining_margin_is_negative_exactly_on_success(self, goal, threshold):
        schema = MULTICLASS_SCHEMA if threshold is None else replace(MULTI_LABEL_SCHEMA, class_count=4)
        evaluator = create_evaluator(goal, schema=schema, threshold=threshold, target_labels=["2"])
        outcomes = [evaluate_response(evaluator, scores) for scores in sample_distributions(seed=3)]
        assert {outcome.met for outcome in outcomes} == {False, True}
        for outcome in outcomes:
            assert outcome.met == (evaluator.goal.get_remaining_margin(outcome) < 0)

    @pytest.mark.parametrize("goal", ["untargeted", "targeted"])
    def test_fast_loss_equals_loss_of_failed_outcomes(self, goal):
        evaluator = create_evaluator(goal, target_labels=["2"])
        for response in Response.from_score_matrix(sample_distributions(seed=4)):
            outcome = evaluator.evaluate_response(response)
            assert evaluator.try_compute_loss(response) == (None if outcome.met else outcome.loss)
