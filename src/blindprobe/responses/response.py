"""Parse a victim's response to one image from Python or JSON values. `schema.py` interprets the result."""

import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import VictimError
from blindprobe.responses.visible_scores import VisibleScores

_RESPONSE_FORMATS = (
    '[{"label": ..., "score": ...}, ...], {label: score}, [label, ...], one label, or a list of all scores'
)
_MASKED_LOGIT_OFFSET = 100  # a score of -inf is replaced by the minimum finite score minus this offset
# The value of `Response.refusal` for text that cannot be parsed as one class. Journals store this string.
UNPARSED_TEXT = "text that names no single class"


@dataclass(slots=True, eq=False)
class ScoreTable:
    """The score matrix of one batch, shared by its responses so that it is decoded once, in a vectorised pass."""

    scores: Array  # shape (batch size, class count)
    schema: object = None  # the `ResponseSchema` that produced `decoded_rows`
    decoded_rows: list[VisibleScores] | None = None  # None if the rows must be decoded individually


@dataclass(slots=True, eq=False)
class Response:
    """The labels and scores that a victim returned for one image, on the victim's scale.

    If `labels` is None, `scores` is indexed by class, and a single score is that of class 1 of a binary classifier.
    Otherwise `labels` are in descending order of score.
    """

    labels: tuple[str, ...] | None
    scores: Array | None
    refusal: str | None = None  # the form of the victim's refusal, such as "HTTP 422"
    is_ranked: bool = False  # the list arrived sorted by score, so the order of equal scores may be significant
    integers: Array | None = None  # set if the labels were integers, which the schema may interpret as scores
    raw_text: str = ""  # the chat model's output from which the labels were parsed
    # Set if `scores` is a row of a batch. `replace` and pickling reset both fields, since a copy may have other scores.
    table: ScoreTable | None = field(default=None, init=False, repr=False)
    row_index: int = field(default=0, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Response, tuple(getattr(self, attribute.name) for attribute in fields(self) if attribute.init)

    @classmethod
    def from_score_matrix(cls, scores: Array) -> list[Response]:
        """Return a response for each row of `scores`, which must be finite and have the shape (N, classes)."""
        table = ScoreTable(scores)
        responses = [cls(None, row) for row in scores]
        for row, response in enumerate(responses):
            response.table, response.row_index = table, row
        return responses

    @classmethod
    def from_score_vector(cls, scores: Array) -> Response:
        """Return a response with one score for each class index."""
        return cls(None, _ensure_finite(scores).reshape(-1))

    @classmethod
    def from_scored_labels(cls, labels: Sequence[object], scores: Sequence[object]) -> Response:
        """Return a response with `labels` in descending order of `scores`. The sort is stable."""
        if len(labels) != len(scores) or not all(map(_is_number, scores)):
            raise VictimError(f"expected one numeric score for each label, got {reprlib.repr(scores)}")
        values = _ensure_finite(np.array(scores, dtype=np.float64))
        sort_order = np.argsort(-values, kind="stable")
        indices = sort_order.tolist()
        is_ranked = indices == sorted(indices)
        return cls(tuple(_convert_label(labels[index]) for index in indices), values[sort_order], is_ranked=is_ranked)

    @classmethod
    def from_refusal(cls, description: str) -> Response:
        return cls((), None, refusal=description)

    @classmethod
    def from_unparsed_text(cls, text: str) -> Response:
        """Return a response for `text` that names no single class: neither a prediction nor an explicit refusal."""
        return cls((), None, refusal=UNPARSED_TEXT, raw_text=text)

    @classmethod
    def from_integers(cls, integers: Array) -> Response:
        """Return a response for `integers`, which are either ranked class indices or a score for each class."""
        integers = integers.reshape(-1)
        return cls(tuple(map(str, integers.tolist())), None, integers=integers)

    @classmethod
    def from_value(cls, value: object) -> Response:
        """Parse one response in any documented format. Raise `VictimError` for other values."""
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "iu" and value.ndim <= 1 and value.size:
                return cls.from_integers(np.asarray(value))
            value = value.tolist()
        if value is None:
            return cls.from_refusal("null")
        if isinstance(value, str):
            return cls._from_text(value)
        if isinstance(value, bool):
            return cls((str(value),), None)
        if isinstance(value, float | Real):
            return cls._from_list([value])
        if isinstance(value, list | tuple):
            return cls._from_list(value)
        if isinstance(value, Mapping):
            return cls._from_mapping(value)
        raise _create_format_error(value)

    @classmethod
    def _from_text(cls, text: str) -> Response:
        """Parse `text` as JSON if possible. As a label, a JSON string would change whenever a score in it changed."""
        if not text.lstrip().startswith(("[", "{")):
            return cls((text,), None)
        try:
            return cls.from_value(json.loads(text))
        except json.JSONDecodeError:
            return cls((text,), None)

    @classmethod
    def _from_mapping(cls, mapping: Mapping[object, object]) -> Response:
        if _is_label_score_record(mapping):
            if mapping["label"] is None:
                return cls.from_refusal("null")
            return cls.from_scored_labels([mapping["label"]], [mapping["score"]])
        if all(map(_is_number, mapping.values())):
            return cls.from_scored_labels(list(mapping), list(mapping.values()))
        raise _create_format_error(mapping)

    @classmethod
    def _from_list(cls, items: Sequence[object]) -> Response:
        records = [item for item in items if isinstance(item, Mapping) and _is_label_score_record(item)]
        if len(records) == len(items):
            if records and records[0]["label"] is None:
                return cls.from_refusal("null")
            return cls.from_scored_labels(
                [record["label"] for record in records], [record["score"] for record in records]
            )
        # A list of booleans is a multi-hot vector.
        if len(items) > 1 and all(isinstance(item, bool) for item in items):
            return cls.from_score_vector(np.array(items, dtype=np.float64))
        if all(isinstance(item, Integral) and _is_number(item) for item in items):
            return cls.from_integers(np.array(items))
        if all(isinstance(item, str | Integral) for item in items):
            return cls(tuple(map(_convert_label, items)), None)
        if all(map(_is_number, items)):
            return cls.from_score_vector(np.array(items, dtype=np.float64))
        raise _create_format_error(items)

    def is_identical_to(self, other_response: Response) -> bool:
        """Return whether the labels and scores are exactly equal, with no tolerance."""
        if self.labels != other_response.labels or self.scores is None or other_response.scores is None:
            return self.labels == other_response.labels and self.scores is other_response.scores
        if len(self.scores) and len(other_response.scores) and self.scores.item(0) != other_response.scores.item(0):
            return False  # fast path for the common case, 10 times faster than `array_equal`
        return np.array_equal(self.scores, other_response.scores)


@functools.cache
def get_index_labels(class_count: int) -> tuple[str, ...]:
    """Return the labels "0", "1", ... of a victim whose scores are indexed by class."""
    return tuple(map(str, range(class_count)))


def _create_format_error(value: object) -> VictimError:
    return VictimError(f"expected a response such as {_RESPONSE_FORMATS}; got {reprlib.repr(value)}")


def _is_label_score_record(mapping: Mapping[object, object]) -> bool:
    return "label" in mapping and "score" in mapping


def _is_number(value: object) -> bool:
    return isinstance(value, float | Real) and not isinstance(value, bool)


def _convert_label(label: object) -> str:
    if not isinstance(label, str | Integral):
        raise VictimError(f"expected a label to be text or an integer, got {reprlib.repr(label)}")
    return str(label)


def _ensure_finite(scores: Array) -> Array:
    """Replace -inf, which marks a masked class or log(0), by a very low score. Raise `VictimError` for NaN or +inf."""
    if np.isfinite(scores).all():
        return scores
    if not np.isfinite(scores.max()):
        raise VictimError("expected finite scores, got NaN or infinity")
    return np.asarray(np.maximum(scores, scores[np.isfinite(scores)].min() - _MASKED_LOGIT_OFFSET))
