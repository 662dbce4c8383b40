"""Detect whether labels are English words that an image-text encoder can embed meaningfully."""

import functools
import re
from collections.abc import Collection

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")  # as in "HotDog"
_WORD_PATTERN = re.compile(r"\b[a-z]{3,}\b")  # letters adjacent to digits are part of an identifier
# Generic words that do not describe the content of an image.
_GENERIC_WORDS = frozenset(
    {
        *("class", "label", "category", "cluster", "group", "type", "index", "tag", "code", "output", "other", "none"),
        *("yes", "not", "true", "false", "positive", "negative"),
    }
)


def are_descriptive_labels(labels: Collection[str]) -> bool:
    """Return whether at least half of `labels` contain an English word that is not generic or common to all."""
    word_sets = [_extract_words(label) for label in set(labels)]
    if not word_sets:
        return False
    common_words = set.intersection(*word_sets) if len(word_sets) > 1 else set()
    distinctive_words = [label_words - common_words - _GENERIC_WORDS for label_words in word_sets]
    descriptive_count = sum(any(map(_is_english_word, label_words)) for label_words in distinctive_words)
    return 2 * descriptive_count >= len(word_sets)


def _extract_words(label: str) -> set[str]:
    return set(_WORD_PATTERN.findall(_CAMEL_CASE_BOUNDARY.sub(" ", label).replace("_", " ").lower()))


def _is_english_word(word: str) -> bool:
    return word in _load_dictionary() or word.removesuffix("s") in _load_dictionary()


@functools.cache
def _load_dictionary() -> frozenset[str]:
    """Return the words in the WordNet names and definitions of the 21,841 ImageNet-22k classes, bundled with timm."""
    from timm.data import ImageNetInfo

    descriptions = ImageNetInfo("imagenet22k").label_descriptions(detailed=True)
    return frozenset(_WORD_PATTERN.findall(" ".join(descriptions).lower()))
