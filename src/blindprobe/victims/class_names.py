"""Map between a victim's labels and human-readable class names."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from blindprobe.errors import UsageError, VictimError

_MAX_LISTED_NAMES = 6


@dataclass(frozen=True)
class ClassNames:
    """`aliases` maps each label, as the victim returns it, to its names. The first name is the display name."""

    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_from_dataset: bool = False  # the names come from the dataset, so the victim may have other classes

    @property
    def declared_aliases(self) -> Mapping[str, Sequence[str]]:
        """`aliases` if the model or the user declared them, otherwise empty."""
        return {} if self.is_from_dataset else self.aliases

    def __len__(self) -> int:
        """Return the number of classes, or 0 if it is unknown."""
        return len(self.aliases)

    def resolve_label(self, text: str) -> str:
        """Return the victim's label for a class name or label. Raise `UsageError` if `text` is unknown or ambiguous."""
        if not self.aliases:
            return text
        labels = self._find_labels(text)
        if len(labels) > 1:
            raise UsageError(f"the class name {text!r} is ambiguous; use one of {self._format_labels(labels)}")
        if not labels:
            raise UsageError(f"the model has no class {text!r}; {self._suggest_classes(text)}")
        return labels[0]

    def find_label(self, text: str) -> str | None:
        """Return the label of the class that `text` names, or None unless exactly one class matches."""
        labels = self._find_labels(text)
        return labels[0] if len(labels) == 1 else None

    def get_display_name(self, label: str) -> str:
        """Return a unique class name for `label`, which resolves back to `label`."""
        names = self.aliases.get(label)
        if not names:
            return label
        return names[0] if self._find_labels(names[0]) == [label] else _qualify_name(names[0], label)

    def normalize_label(self, raw_label: str) -> str:
        """Return the label for `raw_label` from a response, which may be a class name. Unknown text is unchanged."""
        if raw_label in self.aliases:
            return raw_label
        if self._has_ambiguous_numeric_names:
            raise VictimError(
                f"the model returned the label {raw_label!r}; expected a class index from 0 to {len(self) - 1}. The "
                "label cannot be resolved as a class name, because some names in --classes equal the indices of other "
                "classes. If the model returns class names, remove --classes"
            )
        return self.find_label(raw_label) or raw_label

    @cached_property
    def _has_ambiguous_numeric_names(self) -> bool:
        return any(name != label and name in self.aliases for label, names in self.aliases.items() for name in names)

    def _find_labels(self, text: str) -> list[str]:
        labels_by_exact_name, labels_by_normalized_name = self._lookup_tables
        return labels_by_exact_name.get(text) or labels_by_normalized_name.get(_normalize_name(text), [])

    @cached_property
    def _lookup_tables(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The labels by exact name and by normalised name. Precedence: display names, then synonyms, then labels."""
        named_labels = [(label, names) for label, names in self.aliases.items() if names]
        display_names = [
            (name, label) for label, names in named_labels for name in (names[0], _qualify_name(names[0], label))
        ]
        synonyms = [(name, label) for label, names in named_labels for name in names[1:]]
        labels = [(label, label) for label in self.aliases]
        labels_by_exact_name: dict[str, list[str]] = {}
        labels_by_normalized_name: dict[str, list[str]] = {}
        for name_label_pairs in (labels, synonyms, display_names):
            labels_by_exact_name |= _group_labels_by_name(name_label_pairs)
            labels_by_normalized_name |= _group_labels_by_name(
                (_normalize_name(name), label) for name, label in name_label_pairs
            )
        return labels_by_exact_name, labels_by_normalized_name

    def _suggest_classes(self, text: str) -> str:
        if hint := get_off_by_one_hint(text, self.aliases):
            return hint
        labels_by_normalized_name = self._lookup_tables[1]
        similar_labels = [
            label
            for name in difflib.get_close_matches(_normalize_name(text), labels_by_normalized_name)
            for label in labels_by_normalized_name[name]
        ]
        if similar_labels:
            return f"did you mean {self._format_labels(similar_labels)}?"
        return f"its {len(self)} classes include {self._format_labels(list(self.aliases)[:_MAX_LISTED_NAMES])}"

    def _format_labels(self, labels: Iterable[str]) -> str:
        return ", ".join(repr(self.get_display_name(label)) for label in dict.fromkeys(labels))


def get_off_by_one_hint(label: str, labels: Collection[str]) -> str | None:
    """Return a hint about 1-based labels if `label` is K and `labels` are 0 to K - 1."""
    class_count = len(labels)
    if label == str(class_count) and all(str(index) in labels for index in range(class_count)):
        return f"its {class_count} classes count from 0, so if your labels count from 1, subtract 1 from each"
    return None


def _qualify_name(name: str, label: str) -> str:
    return f"{name} ({label})"


def _normalize_name(name: str) -> str:
    """Remove the differences that directory names introduce: case, separators, and macOS's decomposed accents."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).rstrip()


def _group_labels_by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, label in dict.fromkeys(pairs):
        groups.setdefault(name, []).append(label)
    return groups
