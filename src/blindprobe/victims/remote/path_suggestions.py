"""Suggest --labels-path and --scores-path values for a response that could not be parsed."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from blindprobe.victims.remote.json_path import quote_key

_LABEL_FIELD = re.compile(r"label|class|name|tag|categor|descr|predict|result", re.I)
_SCORE_FIELD = re.compile(r"score|conf|prob|logit|value|likel", re.I)
_MAX_DEPTH = 5  # maximum number of JSON nesting levels that are searched


def suggest_paths(document: Any) -> str | None:
    """Return the command-line options that are likeliest to parse `document`, or None."""
    return next(_iterate_suggestions(document, "", _MAX_DEPTH), None)


def _iterate_suggestions(value: Any, path: str, depth: int) -> Iterator[str]:
    """Yield candidate options for the `value` at `path`, likeliest first, searching `depth` nesting levels."""
    if not value or not depth:
        return
    if isinstance(value, list):
        if isinstance(value[0], dict):
            yield from _iterate_pair_suggestions(value[0], f"{path}[]")
        yield from _iterate_suggestions(value[0], f"{path}[0]", depth - 1)
        has_integer_scores = isinstance(value[0], int) and _SCORE_FIELD.search(path)
        if path and (isinstance(value[0], float) or has_integer_scores):
            yield _format_scores_option(path)
    elif isinstance(value, dict):
        yield from _iterate_pair_suggestions(value, path)
        for key, item in value.items():
            yield from _iterate_suggestions(item, _join_path(path, key), depth - 1)
        if path and all(isinstance(item, float) for item in value.values()):
            yield _format_scores_option(path)
        elif label_key := _find_field(value, _LABEL_FIELD, (str, int)):
            yield _format_labels_option(_join_path(path, label_key))
        elif score_key := _find_field(value, _SCORE_FIELD, (float,)):
            yield _format_scores_option(_join_path(path, score_key))


def _iterate_pair_suggestions(record: dict[str, Any], path: str) -> Iterator[str]:
    label_key = _find_field(record, _LABEL_FIELD, (str,)) or _find_field(record, _LABEL_FIELD, (int,))
    score_key = _find_field(record, _SCORE_FIELD, (float, int))
    if label_key and score_key and label_key != score_key:
        labels_path, scores_path = _join_path(path, label_key), _join_path(path, score_key)
        yield f"{_format_labels_option(labels_path)} {_format_scores_option(scores_path)}"


def _find_field(record: dict[str, Any], name_pattern: re.Pattern[str], value_types: tuple[type, ...]) -> str | None:
    """Return the first key that matches `name_pattern` and whose value, or first item, has one of `value_types`."""
    for key, item in record.items():
        first_value = item[0] if isinstance(item, list) and item else item
        if isinstance(first_value, value_types) and name_pattern.search(key):
            return key
    return None


def _join_path(path: str, key: str) -> str:
    identifier = quote_key(key)
    return f"{path}.{identifier}" if path else identifier


def _format_labels_option(path: str) -> str:
    return f"--labels-path {shlex.quote(path)}"


def _format_scores_option(path: str) -> str:
    return f"--scores-path {shlex.quote(path)}"
