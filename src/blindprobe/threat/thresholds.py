"""The decision thresholds of a multi-label classifier or content filter, from `--threshold`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from blindprobe.errors import UsageError


@dataclass(frozen=True)
class Thresholds:
    default: float | None  # applies to labels that are not in `per_label`; if None, the goal ignores those labels
    per_label: tuple[tuple[str, float], ...] = ()

    @classmethod
    def from_text(cls, text: str) -> Thresholds:
        """Parse a value such as `0.5`, `gore=0.6` or `0.5,gore=0.6`."""
        thresholds_by_name: dict[str, float] = {}
        for entry in text.split(","):
            name, _, value_text = (part.strip() for part in entry.rpartition("="))
            try:
                value = float(value_text)
            except ValueError:
                value = math.nan
            if not math.isfinite(value) or name in thresholds_by_name:
                raise UsageError(
                    f"--threshold must be a score such as 0.5, or NAME=T,... with each name once, got {text!r}"
                )
            thresholds_by_name[name] = value
        return cls(thresholds_by_name.pop("", None), tuple(sorted(thresholds_by_name.items())))

    @property
    def values(self) -> list[float]:
        default_values = [] if self.default is None else [self.default]
        return default_values + [value for _, value in self.per_label]

    def resolve_names(self, resolve_label: Callable[[str], str]) -> Thresholds:
        """Return a copy in which `resolve_label` has mapped each class name to the victim's label."""
        return Thresholds(self.default, tuple((resolve_label(name), value) for name, value in self.per_label))

    def __str__(self) -> str:
        default_entries = [] if self.default is None else [repr(self.default)]
        return ",".join(default_entries + [f"{name}={value!r}" for name, value in self.per_label])
