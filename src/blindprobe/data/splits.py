"""Recognise the names of a dataset's splits, and choose the split to audit."""

import re
from collections.abc import Collection, Iterable, Sequence

from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.options.data import ALL_SPLITS

_HELD_OUT_KEYWORDS = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout")
_TRAINING_KEYWORDS = ("trainval", "train", "training")
SPLIT_KEYWORDS = _HELD_OUT_KEYWORDS + _TRAINING_KEYWORDS  # in descending priority for the audit
_MAX_LISTED_SPLITS = 6


def split_into_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, which are separated by digits, punctuation or camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def get_split_keyword(name: str) -> str | None:
    """Return the split keyword in a name such as `val2017`, or None. For several, return the lowest-priority one."""
    words = split_into_words(name)
    return next((keyword for keyword in reversed(SPLIT_KEYWORDS) if keyword in words), None)


def is_training_split(name: str) -> bool:
    return get_split_keyword(name) in _TRAINING_KEYWORDS


def is_held_out_split(name: str) -> bool:
    return get_split_keyword(name) in _HELD_OUT_KEYWORDS


def has_training_and_held_out_splits(names: Collection[str]) -> bool:
    return any(map(is_training_split, names)) and any(map(is_held_out_split, names))


def are_split_names(names: Collection[str]) -> bool:
    """Return whether `names` are splits. Class names such as `bullet_train` and `test_tube` contain keywords too."""
    keyword_only_names = [name for name in names if name.lower() in SPLIT_KEYWORDS]
    if len(keyword_only_names) == len(names) or has_training_and_held_out_splits(keyword_only_names):
        return bool(names)
    keywords = {name: keyword for name in names if (keyword := get_split_keyword(name))}
    affixes = {frozenset(split_into_words(name)) - {keyword} for name, keyword in keywords.items()}
    has_common_affix = len(affixes - {frozenset()}) <= 1  # for example, `seg` in `seg_train` and `seg_test`
    return has_common_affix and len(set(keywords.values())) > 1 and 2 * len(keywords) > len(names)


def sort_splits(names: Iterable[str]) -> list[str]:
    """Return the names that have a split keyword, in order of preference."""
    keywords = {name: keyword for name in names if (keyword := get_split_keyword(name))}
    return sorted(keywords, key=lambda name: SPLIT_KEYWORDS.index(keywords[name]))


def get_candidate_splits(names: Sequence[str], requested_split: str | None, input_name: str) -> list[str]:
    """Return the splits that may be audited, in order of preference. `requested_split` is the value of `--split`."""
    listed_names = join_truncated([repr(name) for name in names], _MAX_LISTED_SPLITS)
    if requested_split not in (None, ALL_SPLITS):
        if matches := [name for name in names if name.casefold() == requested_split.casefold()]:
            return matches
        raise UsageError(f"--split {requested_split!r}: expected one of the splits of {input_name}: {listed_names}")
    if len(names) == 1:
        return list(names)
    candidate_splits = sort_splits(names)
    if len(candidate_splits) < len(names) and not any(map(is_held_out_split, names)):
        example_split = next(name for name in names if name not in candidate_splits)
        raise UsageError(
            f"{input_name} has the splits {listed_names}, and none is named as a test or validation split. "
            f"Choose the one that the model was not trained on, as in --split {example_split!r}"
        )
    return candidate_splits
