"""Losses on a model's logits, derived from a goal's `RankingObjective`. The attack minimises them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from blindprobe.arrays import Array
from blindprobe.threat.ranking_objective import RankingObjective


@dataclass(frozen=True, eq=False)
class Loss:
    """smooth_max(demoted scores) - smooth_max(promoted scores), where smooth_max(s) = T log sum exp(s / T).

    At the temperature T = 1, for one label against all others, this is the label's log-odds. Its gradient is parallel
    to that of the cross-entropy, and never vanishes. A small T gives the margin loss of Carlini and Wagner. If several
    classes must be promoted, the second term is the smooth minimum of the highest ones.
    """

    objective: RankingObjective
    temperature: float = 1.0

    @property
    def uses_log_odds(self) -> bool:
        return self.objective.thresholds is not None

    def __call__(self, logits: Array) -> tuple[float, Array]:
        """Return the loss, and its gradient with respect to `logits` (or log-odds), of shape (classes,)."""
        objective, signed_scores = self.objective, self._compute_signed_scores(logits)
        promoted_classes, inverse_temperature = objective.promoted_classes, 1 / self.temperature
        demoted_classes = objective.demoted_classes
        demoted_score, demoted_weights = _compute_smooth_max(signed_scores[demoted_classes], inverse_temperature)
        if objective.required_count > 1:
            promoted_classes = _select_top_classes(signed_scores, promoted_classes, objective.required_count)
            inverse_temperature = -inverse_temperature
        promoted_score, promoted_weights = _compute_smooth_max(signed_scores[promoted_classes], inverse_temperature)
        gradient = np.zeros_like(logits)
        gradient[demoted_classes] = demoted_weights
        gradient[promoted_classes] = -promoted_weights
        if objective.negated_classes is not None:
            gradient[objective.negated_classes] *= -1
        return demoted_score - promoted_score, gradient

    def compute_margin(self, logits: Array) -> float:
        """Return the loss at temperature 0: the margin by which `logits` violate the objective."""
        objective, signed_scores = self.objective, self._compute_signed_scores(logits)
        promoted_classes, demoted_classes, rank = (
            objective.promoted_classes,
            objective.demoted_classes,
            objective.required_count,
        )
        demoted_score = signed_scores[demoted_classes].max() if len(demoted_classes) else 0.0
        promoted_score = np.partition(signed_scores[promoted_classes], -rank)[-rank] if len(promoted_classes) else 0.0
        return float(demoted_score - promoted_score)

    def make_targeted_losses(self, logits: Array, max_losses: int, temperature: float) -> list[Loss]:
        """Return up to `max_losses` losses, each targeting one set of classes, in order of increasing margin."""
        objective = self.objective
        if len(objective.promoted_classes) <= objective.required_count:
            return [Loss(objective, temperature)]
        signed_scores, fixed_class_count = self._compute_signed_scores(logits), objective.required_count - 1
        nearest_classes = _select_top_classes(signed_scores, objective.promoted_classes, fixed_class_count + max_losses)
        fixed_classes, candidate_classes = nearest_classes[:fixed_class_count], nearest_classes[fixed_class_count:]
        return [
            Loss(replace(objective, promoted_classes=np.append(fixed_classes, class_index)), temperature)
            for class_index in candidate_classes
        ]

    def _compute_signed_scores(self, logits: Array) -> Array:
        """Return `logits`, or their signed distances from the objective's thresholds if it has any."""
        if self.objective.thresholds is None:
            return logits
        signed_scores: Array = logits - self.objective.thresholds
        if self.objective.negated_classes is not None:
            signed_scores[self.objective.negated_classes] *= -1
        return signed_scores


def _select_top_classes(signed_scores: Array, classes: Array, class_count: int) -> Array:
    return classes[np.argsort(-signed_scores[classes], kind="stable")[:class_count]]


def _compute_smooth_max(values: Array, inverse_temperature: float) -> tuple[float, Array | float]:
    """Return the smooth maximum of `values` and its gradient. A negative `inverse_temperature` gives the minimum."""
    if len(values) <= 1:
        return float(values.sum()), 1.0
    scaled_values = values * inverse_temperature
    max_value = scaled_values.max()
    weights = np.exp(scaled_values - max_value)
    weight_sum = weights.sum()
    return float(max_value + math.log(weight_sum)) / inverse_temperature, weights / weight_sum
