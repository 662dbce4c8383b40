"""Find the labels that a response pairs with its scores, which `--scores-path` alone would ignore."""

import re
from collections.abc import Iterator
from typing import Any

from blindprobe.victims.remote.json_path import quote_key

_LABEL_NAME = re.compile(r"label|class|categor|predict|verdict|decision|^(tag|name|result|output|description)s?$", re.I)
_METADATA_NAME = re.compile(r"id$|status|state|success|^ok$|model|version|time|date|file|url|message|error", re.I)
# Score field names that do not identify a class, unlike `nsfw` or `nsfw_score`.
_GENERIC_SCORE_NAME = re.compile(
    r"(top\d?|max|best|class|label|pred(icted|iction)?|conf(idence)?|certainty|score|prob(a|ability|abilitie)?"
    r"|likelihood|logit|value|percent(age)?|pct|level|p|s|[_ -])*",
    re.I,
)
_CONFIDENCE_NAME = re.compile(r"conf|certainty", re.I)
_MAX_DEPTH = 5


def find_label_of_score(document: Any, scores_path: str) -> str | None:
    """Return the JMESPath of a field that may be the label for the single score at `scores_path`, or None."""
    score_name = "".join(re.findall(r"[^\W\d]\w*", scores_path)[-1:])
    if not _GENERIC_SCORE_NAME.fullmatch(score_name):
        return None
    fields = [field for field in _iterate_fields(document, "", _MAX_DEPTH) if field[1] != score_name]
    for path, name, values in fields:
        if _LABEL_NAME.search(name) and len(values) == 1 and not _is_metadata_name(name):
            return path
    if not _CONFIDENCE_NAME.search(score_name):
        return None
    # A confidence always refers to a prediction, so accept any field name for the label.
    for path, name, values in fields:
        if len(values) == 1 and isinstance(values[0], str | bool) and not _is_metadata_name(name):
            return path
    return None


def find_label_lists(document: Any, score_count: int) -> dict[str, list[Any]]:
    """Return the lists in `document` that have a label for each of `score_count` scores, keyed by JMESPath."""
    return {
        path: values
        for path, name, values in _iterate_fields(document, "", _MAX_DEPTH)
        if len(values) == score_count
        and not _GENERIC_SCORE_NAME.fullmatch(re.sub(r"(?i)class|label", "name", name))
        and (_LABEL_NAME.search(name) or all(isinstance(value, str) for value in values))
        and not _is_metadata_name(name)
    }


def _is_metadata_name(name: str) -> bool:
    return bool(_METADATA_NAME.search(name)) and not re.search(r"label|class|categor", name, re.I)


def _iterate_fields(value: Any, path: str, remaining_depth: int) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the JMESPath, name and values of each field that holds strings, integers or Booleans."""
    if not remaining_depth:
        return
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        yield from _iterate_fields(value[0], f"{path}[0]", remaining_depth - 1)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        columns = {key: [item.get(key) for item in value] for key in value[0]}
        yield from _iterate_fields(columns, f"{path}[]", remaining_depth - 1)
    elif isinstance(value, dict):
        for key, item in value.items():
            item_path = f"{path}.{quote_key(key)}" if path else quote_key(key)
            values = item if isinstance(item, list) else [item]
            if values and all(isinstance(element, str | int) for element in values):
                yield item_path, key, values
            else:
                yield from _iterate_fields(item, item_path, remaining_depth - 1)
