"""Extracts from score responses the margins that the GP search models."""

from collections.abc import Sequence

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.goal import MISSING_LABEL_LOSS, Outcome

_MAX_RUNNER_UPS = 9


class MarginExtractor:
    """Computes one margin per runner-up class, and one for all other labels, for goals on the top label.

    Each margin is nearly linear in the perturbation, whereas the loss has a kink wherever the runner-up changes. An
    untargeted goal is met if any margin is below 0, and a targeted goal if all are. For other goals the loss is the
    only margin (`is_loss_only`).
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._runner_up_labels = _find_runner_ups(problem)
        visible_scores = problem.clean.visible
        has_every_class = problem.threat.access.has_all_scores and len(self._runner_up_labels) + len(
            problem.goal.labels
        ) >= len(visible_scores.labels)
        self.is_loss_only = not self._runner_up_labels
        self.margin_count = len(self._runner_up_labels) + (self.is_loss_only or not has_every_class)
        self._clean_indices = self._find_indices(visible_scores)

    def extract_margins(self, outcomes: Sequence[Outcome]) -> Array:
        """Return the margins, (len(outcomes), margin_count). Every outcome must satisfy `has_visible_loss`."""
        if self.is_loss_only:
            return np.array([[outcome.loss] for outcome in outcomes])
        scores_per_outcome = [outcome.visible for outcome in outcomes]
        if all(visible_scores.is_indexed for visible_scores in scores_per_outcome):
            return self._compute_margins(
                np.array([visible_scores.log_scores for visible_scores in scores_per_outcome]), self._clean_indices
            )
        return np.concatenate(
            [
                self._compute_margins(np.array([visible_scores.log_scores]), self._find_indices(visible_scores))
                for visible_scores in scores_per_outcome
            ]
        )

    def _compute_margins(self, log_scores: Array, indices: tuple[list[int], list[int], Array]) -> Array:
        goal_indices, runner_up_indices, other_indices = indices
        # Append the minimum listed score, which is an upper bound on the score of any unlisted label.
        log_scores = np.hstack([log_scores, log_scores.min(axis=1, keepdims=True)])
        max_other_score = log_scores[:, np.append(other_indices, -1)].max(axis=1, keepdims=True)
        competing_scores = np.hstack([log_scores[:, runner_up_indices], max_other_score])[:, : self.margin_count]
        margins = log_scores[:, goal_indices].max(axis=1, keepdims=True) - competing_scores
        return np.asarray(-margins if self._problem.is_targeted else margins)

    def _find_indices(self, visible_scores: VisibleScores) -> tuple[list[int], list[int], Array]:
        """Return the indices of the goal labels, of the runner-up labels, and of all other labels.

        A runner-up that is not listed gets the index `len(visible_scores.labels)`.
        """
        goal_indices, label_count = visible_scores.find_indices(self._problem.goal.labels), len(visible_scores.labels)
        runner_up_indices = [
            min(visible_scores.find_indices([label]), default=label_count) for label in self._runner_up_labels
        ]
        return goal_indices, runner_up_indices, np.setdiff1d(np.arange(label_count), goal_indices + runner_up_indices)


def has_visible_loss(outcome: Outcome) -> bool:
    """Return whether the response has scores and lists the labels that the loss needs."""
    return outcome.visible.log_scores is not None and abs(outcome.loss) < MISSING_LABEL_LOSS / 2


def _find_runner_ups(problem: Problem) -> list[str]:
    """Return the best non-goal labels of the clean response, except those whose scores are rounded to the minimum."""
    visible_scores = problem.clean.visible
    if not problem.goal.is_top_label_goal or visible_scores.log_scores is None:
        return []
    goal_indices = visible_scores.find_indices(problem.goal.labels)
    runner_up_indices = [
        index
        for index in visible_scores.get_top_indices(_MAX_RUNNER_UPS + len(goal_indices))
        if index not in goal_indices
    ]
    min_score = visible_scores.log_scores.min()
    if (visible_scores.log_scores == min_score).sum() > 1:
        runner_up_indices = [index for index in runner_up_indices if visible_scores.log_scores[index] > min_score]
    return [visible_scores.labels[index] for index in runner_up_indices]
