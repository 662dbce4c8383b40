"""The decoded labels and scores of one response."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array

_MIN_COMPLEMENT_PROBABILITY = 1e-17  # lower bound on 1 - p, which keeps the log-odds finite at p = 1


@dataclass(slots=True, eq=False)
class VisibleScores:
    """Labels with their log-probabilities, or with raw scores if those cannot be converted to probabilities.

    The entries are in descending order of score, unless `is_indexed`. Indexed entries stay in class order, because
    sorting 1,000 scores per query would take longer than the attack's own computation.

    Thresholds are in the unit of the options: a probability if `has_probabilities`, and otherwise a raw score.
    """

    labels: tuple[str, ...]
    log_scores: Array | None  # one log-score for each label; None for a response without scores
    is_indexed: bool = False
    has_probabilities: bool = True  # `log_scores` are log-probabilities, not raw scores
    # The victim's probabilities, if it returned any. Unlike `log_scores`, they are not clamped to a lower bound.
    probabilities: Array | None = None
    full_scale: float = 1.0  # the victim's score for probability 1, such as 100 for percentages
    # The indices of the two highest scores. Set only if the response was decoded as part of a batch.
    top_two_indices: Sequence[int] = ()
    is_refusal: bool = False
    is_unparsed: bool = False  # `is_refusal` is set only because the text names no single class
    raw_text: str = ""  # a chat model's output, for the report

    def get_top_indices(self, label_count: int | None = None) -> list[int]:
        """Return the indices of the top `label_count` labels (all if None), sorted by descending score, then index."""
        if not self.is_indexed or self.log_scores is None:
            return list(range(len(self.labels))[:label_count])
        if label_count is not None and label_count <= len(self.top_two_indices):
            return list(self.top_two_indices[:label_count])
        if label_count == 1:
            return [int(self.log_scores.argmax())]
        candidate_indices = np.arange(len(self.log_scores))
        if label_count is not None and label_count < len(candidate_indices):
            candidate_indices = np.flatnonzero(
                self.log_scores >= np.partition(self.log_scores, -label_count)[-label_count]
            )
        return list(
            candidate_indices[np.argsort(-self.log_scores[candidate_indices], kind="stable")][:label_count].tolist()
        )

    def get_top_labels(self, label_count: int) -> list[str]:
        return [self.labels[index] for index in self.get_top_indices(label_count)]

    @property
    def top_label(self) -> str | None:
        return next(iter(self.get_top_labels(1)), None)

    def find_indices(self, labels: Collection[str]) -> list[int]:
        """Return the indices of `labels`, omitting labels that are not visible."""
        if self.is_indexed:
            return [int(label) for label in labels if label.isdecimal() and int(label) < len(self.labels)]
        return [index for index, label in enumerate(self.labels) if label in labels]

    def find_runner_up(self, excluded_indices: list[int], runner_up_rank: int = 1) -> int | None:
        """Return the index of the label with the one-based `runner_up_rank` outside `excluded_indices`, or None."""
        if runner_up_rank == 1:
            for top_index in self.top_two_indices:
                if top_index not in excluded_indices:
                    return top_index
        if len(self.labels) - len(excluded_indices) < runner_up_rank:
            return None
        if self.log_scores is None or runner_up_rank > 1:
            top_indices = self.get_top_indices(runner_up_rank + len(excluded_indices))
            return [index for index in top_indices if index not in excluded_indices][runner_up_rank - 1]
        masked_scores = self.log_scores.copy()
        masked_scores[excluded_indices] = -np.inf
        return int(masked_scores.argmax())

    def get_rank(self, index: int) -> int:
        """Return the zero-based rank of the label at `index`. If `is_indexed`, equal scores have the same rank."""
        if not self.is_indexed or self.log_scores is None:
            return index
        if self.top_two_indices and index == self.top_two_indices[0]:
            return 0
        return int(np.count_nonzero(self.log_scores > self.log_scores[index]))

    def select_entries(self, indices: Array, *, include_scores: bool) -> VisibleScores:
        """Return the entries at `indices`, which must be in descending order of score."""
        labels = tuple(self.labels[index] for index in indices.tolist())
        if not include_scores or self.log_scores is None:
            return VisibleScores(labels, None, has_probabilities=self.has_probabilities)
        probabilities = None if self.probabilities is None else self.probabilities[indices]
        return VisibleScores(
            labels, self.log_scores[indices], False, self.has_probabilities, probabilities, self.full_scale
        )

    def to_log_score(self, threshold: float) -> float:
        """Convert `threshold` to the scale of `log_scores`."""
        if not self.has_probabilities:
            return threshold
        return float(np.log(self._to_probability(threshold))) if threshold > 0 else -math.inf

    def to_log_odds(self, log_score: float) -> float:
        """Convert a log-probability to log-odds, which do not saturate near p = 1. A raw score is unchanged."""
        if not self.has_probabilities:
            return log_score
        return log_score - math.log(max(-math.expm1(log_score), _MIN_COMPLEMENT_PROBABILITY))

    def get_threshold_mask(self, thresholds: Array | float) -> Array:
        """Return for each label whether its score is at least its threshold, using `probabilities` if available."""
        assert self.log_scores is not None
        if not self.has_probabilities:
            return np.asarray(self.log_scores >= thresholds)
        if self.probabilities is None:
            with np.errstate(divide="ignore"):
                return np.asarray(self.log_scores >= np.log(thresholds))
        return np.asarray(self.probabilities >= self._to_probability(thresholds))

    def is_score_at_least(self, index: int, threshold: float) -> bool:
        return bool(self.get_threshold_mask(threshold)[index])

    def compute_threshold_margins(self, thresholds: Array) -> Array:
        """Return each label's score minus its threshold, in log-odds or, without probabilities, in raw scores."""
        assert self.log_scores is not None
        if not self.has_probabilities:
            return np.asarray(self.log_scores - thresholds)
        log_probabilities = np.stack([self.log_scores, np.log(self._to_probability(thresholds))])
        log_odds = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), _MIN_COMPLEMENT_PROBABILITY))
        return np.asarray(log_odds[0] - log_odds[1])

    def get_positive_labels(self) -> list[str]:
        """Return the labels with a probability of at least 0.5."""
        if self.log_scores is None or not self.has_probabilities:
            return []
        return [self.labels[index] for index in np.flatnonzero(self.get_threshold_mask(0.5)).tolist()]

    def get_top_scores(self, label_count: int) -> list[tuple[str, float | None]]:
        """Return the top `label_count` labels for display, each with its probability, its raw score or None."""
        scores = self.probabilities
        if scores is None and self.log_scores is not None:
            scores = np.exp(self.log_scores) if self.has_probabilities else self.log_scores
        return [
            (self.labels[index], None if scores is None else float(scores[index]))
            for index in self.get_top_indices(label_count)
        ]

    def _to_probability(self, threshold: Array | float) -> Array | float:
        """Rescale a threshold above 1, which is in the victim's unit, such as 80 for 80%."""
        return threshold if self.full_scale == 1 else np.where(threshold > 1, threshold / self.full_scale, threshold)
