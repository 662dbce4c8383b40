"""Extract labels and scores from an arbitrary JSON response."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from blindprobe.errors import RunAborted, VictimError
from blindprobe.responses.metadata_keys import find_metadata_keys, has_saturated_score
from blindprobe.responses.response import Response
from blindprobe.victims.remote.client import PARSE_ERRORS, HttpResponse
from blindprobe.victims.remote.json_path import JsonPath, decode_json_string, decode_json_strings_recursively, quote_key
from blindprobe.victims.remote.label_fields import find_label_lists, find_label_of_score
from blindprobe.victims.remote.path_suggestions import suggest_paths

NULL_REFUSAL = "null"  # the refusal text of a null or empty response
# With this suffix on --scores-path, the user asserts that the path selects only class scores.
VERBATIM_SUFFIX = " | @"
_SUPPORTED_FORMATS = (
    '[{"label": ..., "score": ...}, ...], {label: score}, [label, ...], one label or a list of finite scores'
)
_RECORD_FIELD = re.compile(
    r"(predicted.?|top.?)?(class|label|category|prediction|score|confidence|prob|probability|error|status|code)"
    r"(s|.?id|.?index)?",
    re.I,
)
_MAX_RECORD_FIELDS = 4  # a larger object is a {label: score} mapping, even if a class is named "error"
# In a {label: score} mapping, a numeric field with one of these names would always be the top class.
_REQUEST_METADATA_FIELD = re.compile(
    r"\w+_(ms|seconds)|(inference|processing|prediction|response|total).?time\w*|(latency|elapsed|duration)\w*"
    r"|time|took|timestamp|request.?id|model.?version",
    re.I,
)
# Matches the start of truncated JSON or of a Python repr.
_MALFORMED_JSON = re.compile(r"""\s*(\[\s*)*(\{\s*["']|\[\s*["'(])""")
_DECIMAL_NUMBER = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?", re.I)


class AmbiguousScoresError(VictimError):
    """The response has scores, but the options do not determine which class each belongs to."""


class ResponseExtractor:
    """Applies --labels-path, --scores-path and --full-score to response documents."""

    def __init__(self, labels_path: str | None, scores_path: str | None, full_score: float | None) -> None:
        self._labels_path = JsonPath("--labels-path", labels_path) if labels_path else None
        self._scores_path = JsonPath("--scores-path", scores_path) if scores_path else None
        self._paths = [path for path in (self._labels_path, self._scores_path) if path]
        self._full_score = full_score
        self._scores_expression = scores_path or ""
        # A JMESPath multi-select hash lists its keys explicitly.
        self._is_verbatim = self._scores_expression.endswith(("@", "}"))
        self._validated_keys: set[str] = set()
        self._first_label_lists: dict[str, list[Any]] = {}

    def extract_response(self, document: Any, http_response: HttpResponse) -> Response:
        """Return the labels and scores in the parsed JSON `document`. Errors quote its source, `http_response`."""
        try:
            response = self._parse_document(decode_json_string(document))
        except PARSE_ERRORS:
            raise self._build_format_error(document, http_response) from None
        if not self._is_verbatim and not (self._labels_path and self._scores_path) and response.scores is not None:
            if response.labels is not None:
                self._reject_metadata_keys(document, response.labels, http_response)
            elif self._scores_path:
                self._reject_ignored_labels(
                    decode_json_strings_recursively(document), len(response.scores), http_response
                )
        # --full-score implies that the integers are scores, not class indices.
        if self._full_score and response.integers is not None and not self._labels_path:
            response = Response.from_score_vector(response.integers.astype(np.float64))
        if self._full_score and response.scores is not None:
            return replace(response, scores=response.scores / self._full_score)
        return response

    def _parse_document(self, document: Any) -> Response:
        if self._has_null_value(document):
            return Response.from_refusal(NULL_REFUSAL)
        if self._labels_path and self._scores_path:
            return _parse_labels_with_scores(
                self._labels_path.find_value(document), _parse_numbers(self._scores_path.find_value(document))
            )
        if self._labels_path:
            return _parse_standard_format(self._labels_path.find_value(document))
        if self._scores_path:
            return _parse_scores(decode_json_string(self._scores_path.find_value(document)))
        if isinstance(document, str) and _DECIMAL_NUMBER.fullmatch(document):
            return _parse_scores(document)
        return _parse_standard_format(document)

    def _reject_metadata_keys(self, document: Any, labels: tuple[str, ...], http_response: HttpResponse) -> None:
        """Raise `AmbiguousScoresError` if some keys of a {label: score} mapping appear to be metadata.

        Validated keys are not tested again, because a later response may fail the test by coincidence.
        """
        if self._validated_keys.issuperset(labels):
            return
        mapping = decode_json_string(
            self._paths[0].find_value(decode_json_string(document)) if self._paths else document
        )
        if not isinstance(mapping, dict) or not all(isinstance(mapping.get(label), int | float) for label in labels):
            return
        scores = {label: mapping[label] for label in labels}
        metadata_keys = [key for key in find_metadata_keys(scores) if key not in self._validated_keys]
        if not metadata_keys:
            if not has_saturated_score(scores):
                self._validated_keys.update(labels)
            return
        class_keys = [quote_key(label) for label in labels if label not in metadata_keys]
        selection = "{" + ", ".join(f"{key}: {key}" for key in class_keys) + "}"
        prefix = f"{self._paths[0].expression} | " if self._paths else ""
        format_excerpt = http_response.secrets.format_excerpt
        raise AmbiguousScoresError(
            f"the response's numbers at {format_excerpt(', '.join(metadata_keys))} do not look like class scores: "
            f"{http_response.excerpt}. Select the classes with --scores-path "
            f"{format_excerpt(shlex.quote(prefix + selection))}, "
            f"or pass --scores-path {shlex.quote(prefix + '@')} if every key is a class"
        )

    def _reject_ignored_labels(self, document: Any, score_count: int, http_response: HttpResponse) -> None:
        """Raise if `document` has labels for the scores, which are otherwise assigned to classes by index."""
        if score_count == 1 and (path := find_label_of_score(document, self._scores_expression)):
            raise AmbiguousScoresError(
                f"--scores-path {shlex.quote(self._scores_expression)} may be the score of an adjacent label: "
                f"{http_response.excerpt}. Add --labels-path "
                f"{http_response.secrets.format_excerpt(shlex.quote(path))}, or pass "
                f"--scores-path {shlex.quote(self._scores_expression + VERBATIM_SUFFIX)} if it always scores the same "
                "class"
            )
        if score_count == 1:
            return
        for path, labels in find_label_lists(document, score_count).items():
            if self._first_label_lists.setdefault(path, labels) != labels:
                raise RunAborted(
                    f"the label order varies between responses, so --scores-path alone cannot identify a class: "
                    f"{http_response.excerpt}. Add --labels-path "
                    f"{http_response.secrets.format_excerpt(shlex.quote(path))} and pass "
                    f"another --out, or pass --scores-path {shlex.quote(self._scores_expression + VERBATIM_SUFFIX)} "
                    "if the scores are in a fixed order"
                )

    def _has_null_value(self, document: Any) -> bool:
        """Return whether `document` or the value at either path is null.

        One null suffices, because a service that returns a null label may omit the score.
        """
        for path in self._paths:
            with suppress(LookupError):
                if decode_json_string(path.find_value(document)) is None:
                    return True
        return document is None

    def _build_format_error(self, document: Any, http_response: HttpResponse) -> VictimError:
        path_descriptions = [path.description for path in self._paths]
        error = http_response.build_format_error(
            f"labels or finite scores at {' and '.join(path_descriptions)}" if path_descriptions else _SUPPORTED_FORMATS
        )
        with suppress(RecursionError):
            suggestion = suggest_paths(decode_json_strings_recursively(document))
            if suggestion and suggestion != " ".join(path_descriptions):
                return VictimError(f"{error}. Try {http_response.secrets.format_excerpt(suggestion)}")
        return error


def _parse_standard_format(value: Any) -> Response:
    """Parse a `value` that has one of the `_SUPPORTED_FORMATS`, which need no JMESPath."""
    value = decode_json_string(value)
    if isinstance(value, list):
        value = [decode_json_string(item) for item in value]
    if value == [None]:
        return Response.from_refusal(NULL_REFUSAL)
    if isinstance(value, list) and value and all(map(_is_label_score_pair, value)):
        return Response.from_scored_labels([label for label, _ in value], [score for _, score in value])
    if isinstance(value, dict) and value:
        value = {key: item for key, item in value.items() if not _REQUEST_METADATA_FIELD.fullmatch(key)}
        if not value:
            raise LookupError("the object has only request metadata, expected class scores")
    if _is_record(value):
        raise TypeError("the object's keys are record fields, expected class labels")
    if any(isinstance(item, str) and _MALFORMED_JSON.match(item) for item in _wrap_in_list(value)):
        raise ValueError("the string is malformed JSON, expected a label")
    return Response.from_value(value)


def _parse_labels_with_scores(labels: Any, scores: list[float]) -> Response:
    """Pair `labels` with `scores`.

    A single label may look like JSON, such as the age group "[20, 30]". It is decoded as a list only if that gives one
    label per score.
    """
    decoded_labels = decode_json_string(labels)
    if isinstance(decoded_labels, dict) or (isinstance(decoded_labels, list) and len(decoded_labels) == len(scores)):
        labels = decoded_labels
    return Response.from_scored_labels(_wrap_in_list(labels), scores)


def _parse_scores(value: Any) -> Response:
    if isinstance(value, dict):
        return Response.from_scored_labels(list(value), _parse_numbers(list(value.values())))
    if value == []:
        raise LookupError("the list of scores is empty")
    return Response.from_score_vector(np.array(_parse_numbers(value)))


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_numbers(value: Any) -> list[float]:
    return [_parse_number(score) for score in _wrap_in_list(decode_json_string(value))]


def _parse_number(score: Any) -> float:
    if isinstance(score, str) and score.endswith("%"):
        return float(score.removesuffix("%")) / 100
    return float(score)


def _is_label_score_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], int | float)


def _is_record(value: Any) -> bool:
    """Return whether `value` is an object such as {"class_id": 3, "confidence": 0.9}, and not {label: score}."""
    if not isinstance(value, dict) or {"label", "score"} <= value.keys():
        return False
    return len(value) <= _MAX_RECORD_FIELDS and any(map(_RECORD_FIELD.fullmatch, value))
