"""Resolve the text labels that a victim returns to classes, and recognise refusals."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from blindprobe.responses import assertions

REFUSAL_WORDS = frozenset(
    {
        *("", "null", "n a", "unknown", "unsure", "not sure", "uncertain", "undecided", "undetermined", "inconclusive"),
        *("unclassified", "unrecognized", "unrecognised", "abstain", "abstained", "refused", "low confidence"),
        *("no answer", "no prediction", "no match", "error", "rate limited", "too many requests", "try again later"),
    }
)
_YES_NO_NAMES = frozenset({"yes", "no"})
# Negative lookahead that rejects "yes" or "no" as a class name before a noun, as in "no idea" or "no dog".
_NO_NOUN_LOOKAHEAD = rf"(?! +(?!because\b|{assertions.EXPLANATION_START})\w)"


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_text(text: str) -> str:
    """Return the case-folded words of `text`, without punctuation. Text without words, such as an emoji, is kept."""
    casefolded_text = _fold_case(text)
    return " ".join(re.findall(r"[^\W_]+", casefolded_text)) or casefolded_text.strip()


def is_sentence(text: str) -> bool:
    return (_has_final_punctuation(text) and len(text.split()) >= 3) or assertions.has_leading_clause(_fold_case(text))


def _has_final_punctuation(text: str) -> bool:
    return text.rstrip().endswith((".", "!", "?"))


@dataclass(frozen=True)
class LabelVocabulary:
    """The known labels of a run, with a cache of the victim's labels that have been resolved."""

    # The class names of each label. Empty if the classes are unknown.
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    true_labels: Collection[str] = ()  # the true labels that occur in the dataset
    refusals: Collection[str] = ()  # the values of `--refusal`
    observed_labels: Collection[str] = ()  # see `ResponseSchema.observed_labels`
    is_closed_set: bool = False  # if True, text that asserts none of `classes` resolves to None
    _resolved_labels: dict[str, str | None] = field(default_factory=dict, init=False, compare=False)
    _canonical_labels: set[str] = field(default_factory=set, init=False, compare=False)

    def resolve_labels(self, labels: tuple[str, ...]) -> Sequence[str | None]:
        """Return the class of each label, with None for a refusal or unparsed text.

        If every label is already known to resolve to itself, the result is the object `labels`.
        """
        if self._canonical_labels.issuperset(labels):
            return labels
        for label in labels:
            if label not in self._resolved_labels:
                self._resolved_labels[label] = self._resolve_label(label)
                if self._resolved_labels[label] == label:
                    self._canonical_labels.add(label)
        return [self._resolved_labels[label] for label in labels]

    def is_explicit_refusal(self, text: str) -> bool:
        """Return whether `text`, which resolves to None, is a known refusal and not merely unparsed."""
        words = normalize_text(text)
        if text in self.refusal_labels or words in self._normalized_refusals or words in REFUSAL_WORDS:
            return True
        return self._find_asserted_class(text) in self.refusal_labels

    @cached_property
    def refusal_labels(self) -> frozenset[str]:
        """The values of `refusals`, and the labels of the classes that they name."""
        refusal_classes = {
            label
            for label, names in self.classes.items()
            if self._normalized_refusals & set(map(normalize_text, names))
        }
        return frozenset({*self.refusals, *refusal_classes})

    @cached_property
    def _normalized_refusals(self) -> set[str]:
        return set(map(normalize_text, self.refusals))

    def _resolve_label(self, label: str) -> str | None:
        words = normalize_text(label)
        if label in self.refusal_labels or words in self._normalized_refusals:
            return None
        if label in self.classes or label in self.true_labels:
            return label
        if words in REFUSAL_WORDS and words not in self._labels_by_name:
            return None
        if self.classes:
            return self._parse_text(label) if self.is_closed_set else label
        if words in self._labels_by_name:
            return self._labels_by_name[words][0]
        is_sentence_with_label = _has_final_punctuation(label) and bool(self._find_names(label))
        if self.observed_labels and (is_sentence(label) or is_sentence_with_label):
            return self._parse_text(label)
        return label

    @cached_property
    def _labels_by_name(self) -> dict[str, list[str]]:
        """The labels for each normalised name. Among observed variants, true labels come first, then shorter ones."""
        variants = sorted(self.observed_labels, key=lambda label: (label not in self.true_labels, len(label), label))
        aliases_by_label = self.classes or {label: [label] for label in variants if not is_sentence(label)}
        labels: dict[str, list[str]] = {}
        for label, aliases in aliases_by_label.items():
            for words in dict.fromkeys(map(normalize_text, aliases)):
                if self.classes or words not in REFUSAL_WORDS:
                    labels.setdefault(words, []).append(label)
        return labels

    def _parse_text(self, text: str) -> str | None:
        label = self._find_asserted_class(text)
        return None if label in self.refusal_labels else label

    def _find_asserted_class(self, text: str) -> str | None:
        """Return the label of the only class that `text` names, if the text also asserts that class."""
        if assertions.CLASS_NAME_PLACEHOLDER in text:
            return None
        template = _fold_case(text)
        matched_names: set[str] = set()
        labels: set[str] = set()
        for name in self._find_names(text):
            template, match_count = re.subn(self._build_name_pattern(name), assertions.CLASS_NAME_PLACEHOLDER, template)
            if match_count:
                matched_names.add(name)
                labels.update(self._labels_by_name[name] if self.classes else self._labels_by_name[name][:1])
        if len(labels) != 1:
            return None
        is_assertion = (
            assertions.is_yes_no_assertion if matched_names <= _YES_NO_NAMES else assertions.is_class_assertion
        )
        return labels.pop() if is_assertion(template, len(self.classes)) else None

    def _find_names(self, text: str) -> list[str]:
        """Return the class names in `text`, longest first, so that "hot dog" is matched before "dog"."""
        padded_words = f" {normalize_text(text)} "
        return sorted((name for name in self._labels_by_name if f" {name} " in padded_words), key=len, reverse=True)

    def _build_name_pattern(self, name: str) -> str:
        """Return a regular expression for `name` in its original form, such as "c++", or with any word separators."""
        aliases = [alias for label in self._labels_by_name[name] for alias in self.classes.get(label, [label])]
        alternatives = [re.escape(_fold_case(alias)) for alias in aliases if normalize_text(alias) == name]
        alternatives.append(r"[\W_]+".join(map(re.escape, name.split())))
        pattern = rf"(?<![^\W_])(?:{'|'.join(alternatives)})(?![^\W_])"
        return pattern + _NO_NOUN_LOOKAHEAD if name in _YES_NO_NAMES else pattern
