"""The access level of a threat model: which labels and scores of a response the attacker sees."""

import re
from dataclasses import dataclass, field

import numpy as np

from blindprobe.errors import UsageError
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.serialization import pin_key


@dataclass(frozen=True)
class Access:
    """An access level, from all scores (score-based) to the top label only (decision-based)."""

    has_scores: bool = field(default=True, metadata=pin_key("scores"))
    max_labels: int | None = field(default=None, metadata=pin_key("shown"))  # K of a top-K list; None for no limit
    min_score: float | None = None  # labels with a lower score are omitted, so the list length varies

    @classmethod
    def from_options(cls, text: str | None, min_score: float | None = None) -> Access:
        """Parse the values of `--access` and `--min-score`."""
        if text in (None, "scores"):
            return cls(min_score=min_score)
        if text == "label":
            return cls(False, 1, min_score)
        if match := re.fullmatch(r"(top|labels)-([1-9]\d*)", str(text)):
            return cls(match[1] == "top", int(match[2]), min_score)
        raise UsageError(f"--access must be scores, top-K, label or labels-K, got {text!r}")

    @property
    def has_all_scores(self) -> bool:
        """Whether the score of every class is visible."""
        return self.has_scores and self.max_labels is None and self.min_score is None

    def restrict_scores(self, visible_scores: VisibleScores) -> VisibleScores:
        """Return the labels and scores of `visible_scores` that this access level exposes."""
        if self.has_all_scores:
            return visible_scores
        indices = np.array(visible_scores.get_top_indices(self.max_labels), dtype=np.intp)
        if self.min_score is not None and visible_scores.log_scores is not None:
            indices = indices[visible_scores.get_threshold_mask(self.min_score)[indices]]
        return visible_scores.select_entries(indices, include_scores=self.has_scores)

    @property
    def option_value(self) -> str:
        """The equivalent value of `--access`."""
        if self.has_scores:
            return "scores" if self.max_labels is None else f"top-{self.max_labels}"
        return "label" if self.max_labels == 1 else f"labels-{self.max_labels}"

    def __str__(self) -> str:
        """Return the description that summary.json stores as `access`; its wording is part of that format."""
        if self.has_all_scores:
            return "all scores"
        label_description = {None: "labels", 1: "the top label"}.get(
            self.max_labels, f"the top {self.max_labels} labels"
        )
        score_description = " with scores" if self.has_scores else " without scores"
        return (
            label_description
            + score_description
            + ("" if self.min_score is None else f", cut off near {self.min_score:.3g}")
        )
