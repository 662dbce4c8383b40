"""The untargeted and targeted goals for a multiclass classifier, which depend on its top label."""

import math
from typing import Self

from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.goal.base import MISSING_LABEL_LOSS, Goal, GoalContext, GoalSpec, Outcome, compute_runner_up_gap


class _TopLabelGoal(Goal):
    is_top_label_goal = True

    @classmethod
    def validate_spec(cls, spec: GoalSpec, access: Access, schema: ResponseSchema) -> None:
        if schema.class_count == 1:
            raise UsageError(f"--goal {spec} needs at least two classes, but the model has one; use --goal below:S")

    def compute_success_margin(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> float | None:
        return compute_runner_up_gap(unrestricted_scores, unrestricted_scores.find_indices(self.labels), 1)

    def _compute_margin(self, visible_scores: VisibleScores, goal_indices: list[int], log_score: float) -> float:
        """Return `log_score` minus the runner-up's log-score, or minus its upper bound if it is not visible."""
        runner_up_index = visible_scores.find_runner_up(goal_indices)
        if runner_up_index is not None and visible_scores.log_scores is not None:
            return log_score - float(visible_scores.log_scores.item(runner_up_index))
        log_min_score = (
            math.inf if self.access.min_score is None else visible_scores.to_log_score(self.access.min_score)
        )
        return max(visible_scores.to_log_odds(log_score), log_score - log_min_score)


class Untargeted(_TopLabelGoal):
    """The top label is not a true label. The loss is the margin loss."""

    kind = "untargeted"
    robustness_description = "still correctly classified under attack"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return "to cause a misclassification"

    @classmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        return cls(context.true_labels or frozenset(context.clean_scores.get_top_labels(1)), access)

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        goal_indices = visible_scores.find_indices(self.labels)
        if visible_scores.log_scores is None or not goal_indices:
            is_goal_met = bool(visible_scores.labels) and 0 not in goal_indices
            loss = -float(goal_indices[0]) if goal_indices else -MISSING_LABEL_LOSS - is_goal_met
            return Outcome.from_loss(is_goal_met, loss, min(goal_indices, default=None), visible_scores)
        log_score, rank = self._get_best_score_and_rank(visible_scores, goal_indices)
        margin = self._compute_margin(visible_scores, goal_indices, log_score)
        is_goal_met = margin <= 0 and visible_scores.top_label not in self.labels
        return Outcome(is_goal_met, margin, margin, log_score, rank, visible_scores)

    def try_compute_loss(self, visible_scores: VisibleScores) -> float | None:
        assert visible_scores.log_scores is not None
        top_index, second_index = visible_scores.top_two_indices
        if visible_scores.labels[top_index] not in self.labels or visible_scores.labels[second_index] in self.labels:
            return None
        return float(visible_scores.log_scores.item(top_index) - visible_scores.log_scores.item(second_index))

    def is_prediction_unchanged(self, clean_outcome: Outcome, repeat_outcome: Outcome) -> bool:
        return repeat_outcome.visible.top_label in self.labels

    def find_inconclusive_reason(
        self, schema: ResponseSchema, clean_outcome: Outcome, best_outcome: Outcome
    ) -> str | None:
        has_single_label = schema.single_label in self.labels and len(best_outcome.visible.labels) <= 1
        if has_single_label and (best_outcome.is_refusal or best_outcome.loss < min(clean_outcome.loss, 0)):
            return (
                "the score of the model's only label fell, but it returned no other label; for a content filter, use "
                "--goal below:S"
            )
        return None


class Targeted(_TopLabelGoal):
    """The top label is a target label. The loss is the target label's negated log-odds."""

    kind = "targeted"
    is_targeted = True
    robustness_description = "correctly classified, and never classified as the target class"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return "to cause a misclassification as a chosen target class"

    @classmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        return cls(context.target_labels, access)

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        goal_indices = visible_scores.find_indices(self.labels)
        if visible_scores.log_scores is None or not goal_indices:
            return Outcome.from_loss(
                0 in goal_indices,
                float(goal_indices[0]) if goal_indices else MISSING_LABEL_LOSS,
                min(goal_indices, default=None),
                visible_scores,
            )
        log_score, rank = self._get_best_score_and_rank(visible_scores, goal_indices)
        is_goal_met = rank == 0 and visible_scores.top_label in self.labels
        return Outcome(
            is_goal_met,
            -visible_scores.to_log_odds(log_score),
            -self._compute_margin(visible_scores, goal_indices, log_score),
            -log_score,
            rank,
            visible_scores,
        )

    def try_compute_loss(self, visible_scores: VisibleScores) -> float | None:
        assert visible_scores.log_scores is not None
        goal_indices = visible_scores.find_indices(self.labels)
        if not goal_indices or visible_scores.top_two_indices[0] in goal_indices:
            return None
        return -visible_scores.to_log_odds(max(map(visible_scores.log_scores.item, goal_indices)))
