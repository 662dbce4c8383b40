"""Inference of the response schema from example responses, without the engine."""

import numpy as np
import pytest

from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.inference import (
    CleanResponse,
    SchemaHints,
    calibrate_tie_tolerance,
    create_probe_images,
    infer_schema,
)
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ScoreScale


def create_clean_responses(values):
    return [CleanResponse(Response.from_value(value)) for value in values]


def infer_schema_from_values(values, probe_values=(), **hints):
    return infer_schema(
        create_clean_responses(values), list(map(Response.from_value, probe_values)), SchemaHints(**hints)
    )


@pytest.mark.parametrize(
    ("values", "expected_kind", "expected_scale"),
    [
        ([[0.7, 0.2, 0.1]], OutputKind.MULTICLASS, ScoreScale.PROBABILITIES),
        ([[70.5, 19.5, 10.0]], OutputKind.MULTICLASS, ScoreScale.PERCENTAGES),
        ([[200, 55, 0, 0]], OutputKind.MULTICLASS, ScoreScale.BYTES),
        ([[72, -73, -128, -128]], OutputKind.MULTICLASS, ScoreScale.SIGNED_BYTES),
        ([[3.5, -2.0, 0.5]], OutputKind.MULTICLASS, ScoreScale.LOGITS),
        ([{"cat": 3.5, "dog": -2.0}], OutputKind.MULTICLASS, ScoreScale.RAW),
        (["cat", "dog"], OutputKind.MULTICLASS, ScoreScale.LABELS),
        ([[2, 0, 1], [0, 1, 2]], OutputKind.MULTICLASS, ScoreScale.LABELS),
        ([[0.9, 0.8, 0.1]], OutputKind.MULTI_LABEL, ScoreScale.PROBABILITIES),
        ([[0.25, 0.01, 0.01]], OutputKind.MULTI_LABEL, ScoreScale.PROBABILITIES),
        ([0.9, 0.2], OutputKind.SINGLE_SCORE, ScoreScale.PROBABILITIES),
        ([{"nsfw": 0.9}, {"nsfw": 0.2}], OutputKind.SINGLE_SCORE, ScoreScale.PROBABILITIES),
    ],
)
def test_infer_schema_detects_kind_and_scale(values, expected_kind, expected_scale):
    schema = infer_schema_from_values(values)
    assert (schema.kind, schema.scale) == (expected_kind, expected_scale)


@pytest.mark.parametrize(
    ("values", "expected_access", "expected_class_count"),
    [
        ([[0.7, 0.2, 0.1]], Access(), 3),
        ([0.9], Access(), 2),
        ([{"cat": 0.7, "dog": 0.2}, {"eel": 0.6, "cat": 0.3}], Access(max_labels=2), None),
        ([{"cat": 0.7, "dog": 0.2}, {"eel": 0.9}], Access(max_labels=2, min_score=0.2), None),
        (["cat", None, "dog"], Access(has_scores=False, max_labels=1), None),
    ],
)
def test_infer_schema_detects_access_and_class_count(values, expected_access, expected_class_count):
    schema = infer_schema_from_values(values)
    assert (schema.access, schema.class_count) == (expected_access, expected_class_count)


@pytest.mark.parametrize(
    ("scores", "expected_decimals"), [([0.75, 0.25], 2), ([0.125, 0.875], 3), ([1 / 3, 2 / 3], None)]
)
def test_infer_schema_detects_rounding(scores, expected_decimals):
    assert infer_schema_from_values([scores]).decimals == expected_decimals


def test_probe_response_outside_unit_range_indicates_logits():
    assert infer_schema_from_values([[0.9, 0.4]], probe_values=[[4.0, -3.0]]).scale is ScoreScale.LOGITS


def test_hints_override_inferred_kind_and_scale():
    assert infer_schema_from_values([[0.9, 0.8]], is_top_label_goal=True).kind is OutputKind.MULTICLASS
    assert infer_schema_from_values([[0.7, 0.3]], thresholds=[0.5]).kind is OutputKind.MULTI_LABEL
    assert infer_schema_from_values([[0.7, 0.3]], scale="logits").scale is ScoreScale.LOGITS


@pytest.mark.parametrize(
    ("values", "options", "expected_option"),
    [
        ([3.5, 12.0], {}, "--scores logits"),
        ([100], {"probe_values": [90, 110]}, "--scores labels"),
        ([[0.6, -0.8, 0.0]], {}, "--scores raw"),
        ([[3.5, 0.5]], {"thresholds": [0.5]}, "--threshold"),
        (["cat (0.97)"], {}, "--scores-path"),
        (["This is a cat."], {}, "--classes"),
        ([{"cat": 0.7, "dog": 0.2}, {"eel": 0.9}], {"has_all_scores": True}, "--access scores"),
    ],
)
def test_ambiguous_responses_raise_error_with_option(values, options, expected_option):
    with pytest.raises(UsageError, match=expected_option):
        infer_schema_from_values(values, **options)


@pytest.mark.parametrize(
    ("values", "probe_count"),
    [([[0.7, 0.3]], 0), ([[3.5, -2.0]], 0), (["cat", "dog"], 0), ([[0.9, 0.4]], 3), (["cat", "cat"], 3), ([100], 5)],
)
def test_probe_images_are_created_only_for_ambiguous_responses(values, probe_count):
    image = np.full((4, 4, 3), 128, np.uint8)
    assert len(create_probe_images(image, create_clean_responses(values), SchemaHints())) == probe_count


@pytest.mark.parametrize(("log_score_noise", "expected_tolerance"), [(0.0, 0.0), (1e-6, 2e-5), (1e-3, 1e-3)])
def test_tie_tolerance_is_capped_multiple_of_observed_noise(log_score_noise, expected_tolerance):
    scores = np.array([1 / 3, 2 / 3])
    response_pair = Response.from_value(scores), Response.from_value(scores * np.exp(-log_score_noise))
    assert calibrate_tie_tolerance(infer_schema_from_values([scores]), [response_pair]).tie_tolerance == pytest.approx(
        expected_tolerance
    )
