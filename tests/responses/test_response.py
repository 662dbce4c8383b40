"""Parsing of response formats, and decoding under a schema."""

from dataclasses import replace

import numpy as np
import pytest

from blindprobe.errors import VictimError
from blindprobe.responses.access import Access
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale

SCHEMA = ResponseSchema(access=Access(), class_count=3)


@pytest.mark.parametrize(
    ("value", "expected_labels", "expected_scores"),
    [
        ({"dog": 0.25, "cat": 0.75}, ("cat", "dog"), [0.75, 0.25]),
        ([{"label": "dog", "score": 0.25}, {"label": 7, "score": 0.75}], ("7", "dog"), [0.75, 0.25]),
        ({"label": "cat", "score": 0.75}, ("cat",), [0.75]),
        ('{"dog": 0.25, "cat": 0.75}', ("cat", "dog"), [0.75, 0.25]),
        (["cat", "dog"], ("cat", "dog"), None),
        ("cat", ("cat",), None),
        ("[unterminated", ("[unterminated",), None),
        (True, ("True",), None),
        (np.int64(7), ("7",), None),
        ([0.25, 0.75], None, [0.25, 0.75]),
        (np.float32([0.25, 0.75]), None, [0.25, 0.75]),
        (0.75, None, [0.75]),
        ([True, False], None, [1, 0]),
        ([2.0, -np.inf, 5.0], None, [2, -98, 5]),
        ([], (), []),
    ],
)
def test_parse_accepts_documented_formats(value, expected_labels, expected_scores):
    response = Response.from_value(value)
    assert (response.labels, response.refusal) == (expected_labels, None)
    assert (None if response.scores is None else response.scores.tolist()) == expected_scores


@pytest.mark.parametrize("value", [None, {"label": None, "score": 0.0}, [{"label": None, "score": 0.0}]])
def test_parse_treats_null_as_refusal(value):
    assert Response.from_value(value).refusal == "null"


@pytest.mark.parametrize(
    "value", [object(), {"cat": "high"}, [{"label": "cat", "score": "high"}], [[0.5]], [0.5, np.nan], [0.5, np.inf]]
)
def test_parse_rejects_invalid_value(value):
    with pytest.raises(VictimError):
        Response.from_value(value)


def test_parse_records_whether_list_was_sorted():
    assert Response.from_value({"cat": 0.5, "dog": 0.5, "eel": 0.0}).is_ranked
    assert not Response.from_value({"eel": 0.0, "cat": 0.5, "dog": 0.5}).is_ranked


@pytest.mark.parametrize(
    ("scale", "value"),
    [
        (ScoreScale.PROBABILITIES, [0.2, 0.6, 0.2]),
        (ScoreScale.PERCENTAGES, [20, 60, 20]),
        (ScoreScale.BYTES, [51, 153, 51]),
        (ScoreScale.SIGNED_BYTES, [-77, 25, -77]),
        (ScoreScale.LOGITS, [-4.0, -4 + np.log(3), -4.0]),
    ],
)
def test_decode_converts_scale_to_log_probabilities(scale, value):
    visible_scores = replace(SCHEMA, scale=scale).decode_response(Response.from_value(value))
    assert (visible_scores.labels, visible_scores.top_label) == (("0", "1", "2"), "1")
    assert np.exp(visible_scores.log_scores) == pytest.approx([0.2, 0.6, 0.2])


@pytest.mark.parametrize("value", [[0.5, 0.5], [0.5, 1.5, -1.0], {"cat": 1.0}, "cat"])
def test_decode_rejects_response_that_violates_schema(value):
    with pytest.raises(VictimError):
        SCHEMA.decode_response(Response.from_value(value))


@pytest.mark.parametrize(
    ("option_value", "min_score", "expected_top_scores"),
    [
        ("scores", None, [("1", 0.6), ("2", 0.3), ("0", 0.1)]),
        ("top-2", None, [("1", 0.6), ("2", 0.3)]),
        ("scores", 0.3, [("1", 0.6), ("2", 0.3)]),
        ("labels-2", None, [("1", None), ("2", None)]),
        ("label", None, [("1", None)]),
    ],
)
def test_access_restricts_labels_and_scores(option_value, min_score, expected_top_scores):
    access = Access.from_options(option_value, min_score)
    assert access.option_value == option_value
    assert (
        access.restrict_scores(SCHEMA.decode_response(Response.from_value([0.1, 0.6, 0.3]))).get_top_scores(3)
        == expected_top_scores
    )


def test_schema_serializes_under_run_directory_keys():
    schema = ResponseSchema(access=Access(max_labels=5), kind=OutputKind.MULTI_LABEL, class_count=9, tie_tolerance=0.5)
    assert schema.to_dict() == {
        "reveals": {"scores": True, "shown": 5, "min_score": None},
        "kind": "tags",
        "scale": "probabilities",
        "classes": 9,
        "decimals": None,
        "tie": 0.5,
        "empty_is_answer": False,
        "fixed_labels": False,
        "lone_label": None,
        "spellings": (),
    }
    assert ResponseSchema.from_dict(schema.to_dict()) == schema
