"""The goal `evict:K`: remove the clean image's top K labels from the response."""

from dataclasses import replace
from typing import Self

import numpy as np

from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import OutputKind, ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.goal.base import (
    MISSING_LABEL_LOSS,
    Goal,
    GoalContext,
    GoalSpec,
    Outcome,
    build_threshold_objective,
    compute_runner_up_gap,
)
from blindprobe.threat.ranking_objective import RankingObjective

_UNLISTED_LOG_SCORE_GAP = 1.5  # the typical log-score gap between the last listed labels and the first unlisted one


class Evict(Goal):
    """None of the clean top K labels is listed or, if all scores are visible, in the top K."""

    kind = "evict"
    value_type = int
    robustness_description = "correctly classified, and a clean top label remained in the response"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        labels = "top label" if spec.value == 1 else f"top {spec.value} labels"
        return f"to remove the {labels} from the response"

    @classmethod
    def validate_spec(cls, spec: GoalSpec, access: Access, schema: ResponseSchema) -> None:
        evicted_label_count = int(spec.value or 1)
        if access.min_score is not None:
            return
        if access.max_labels is not None and access.max_labels < evicted_label_count:
            raise UsageError(
                f"--goal {spec} needs {evicted_label_count} labels in a response, but it contains {access}"
            )
        min_class_count = evicted_label_count + (access.max_labels or evicted_label_count)
        class_count = (
            schema.access.max_labels if schema.has_fixed_labels and schema.class_count is None else schema.class_count
        )
        if class_count is not None and class_count < min_class_count:
            hint = (
                ""
                if access.has_all_scores
                else ". If every response lists them all, pass --access scores or --threshold"
            )
            raise UsageError(
                f"--goal {spec} needs at least {min_class_count} classes at this access level, but the model has "
                f"{class_count}{hint}"
            )

    @classmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        return cls(frozenset(access.restrict_scores(context.clean_scores).get_top_labels(int(spec.value or 1))), access)

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        goal_indices = visible_scores.find_indices(self.labels)
        if visible_scores.log_scores is None or not goal_indices:
            loss = (
                float(sum(len(visible_scores.labels) - index for index in goal_indices))
                if goal_indices
                else -MISSING_LABEL_LOSS
            )
            return Outcome.from_loss(not goal_indices, loss, min(goal_indices, default=None), visible_scores)
        log_score, rank = self._get_best_score_and_rank(visible_scores, goal_indices)
        if not self.access.has_all_scores:
            return Outcome(
                False,
                self._compute_truncated_list_loss(visible_scores, goal_indices),
                log_score,
                log_score,
                rank,
                visible_scores,
            )
        kth_other_score = float(
            np.partition(np.delete(visible_scores.log_scores, goal_indices), -len(goal_indices))[-len(goal_indices)]
        )
        margin = log_score - kth_other_score
        loss = float((visible_scores.log_scores[goal_indices] - kth_other_score).clip(0).sum()) + min(margin, 0)
        is_goal_met = margin <= 0 and self.labels.isdisjoint(visible_scores.get_top_labels(len(goal_indices)))
        return Outcome(is_goal_met, loss, margin, log_score, rank, visible_scores)

    def compute_success_margin(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> float | None:
        if self.access.min_score is not None and len(outcome.visible.labels) != self.access.max_labels:
            return None  # the list is not full, so the goal labels fell below `min_score` and were not outranked
        list_length = len(self.labels) if self.access.has_all_scores else max(len(outcome.visible.labels), 1)
        return compute_runner_up_gap(unrestricted_scores, unrestricted_scores.find_indices(self.labels), list_length)

    def is_correctly_classified(self, context: GoalContext, schema: ResponseSchema) -> bool:
        if schema.kind is not OutputKind.MULTI_LABEL:
            return super().is_correctly_classified(context, schema)
        # If every label is always listed, being listed does not imply being predicted.
        are_all_labels_listed = schema.access.has_all_scores or schema.has_fixed_labels
        predicted_labels = (
            {*self.labels, *context.clean_scores.get_positive_labels()}
            if are_all_labels_listed
            else context.clean_scores.labels
        )
        return not context.true_labels.isdisjoint(predicted_labels)

    def is_prediction_unchanged(self, clean_outcome: Outcome, repeat_outcome: Outcome) -> bool:
        return not repeat_outcome.met

    def get_remaining_margin(self, outcome: Outcome) -> float:
        return outcome.loss

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        if self.access.min_score is not None:
            return build_threshold_objective(
                super().build_ranking_objective(unrestricted_scores), unrestricted_scores, self.access.min_score
            )
        return replace(
            super().build_ranking_objective(unrestricted_scores),
            required_count=self.access.max_labels or len(self.labels),
        )

    def _compute_truncated_list_loss(self, visible_scores: VisibleScores, goal_indices: list[int]) -> float:
        """Return the softplus excess of the goal labels over the estimated eviction score, plus a rank penalty."""
        assert visible_scores.log_scores is not None
        if self.access.min_score is not None:
            eviction_score, penalty = (
                visible_scores.to_log_score(self.access.min_score) - _UNLISTED_LOG_SCORE_GAP,
                -1e-3 * sum(goal_indices),
            )
        else:
            # The highest unlisted score is unknown, so it is estimated from the lowest listed non-goal labels.
            other_scores = np.delete(visible_scores.log_scores, goal_indices)[-len(goal_indices) :]
            eviction_score = (
                float(other_scores.mean() if other_scores.size else visible_scores.log_scores[-1])
                - _UNLISTED_LOG_SCORE_GAP
            )
            # The rank penalty changes with the label order, so the loss varies even if rounded scores stay constant.
            penalty = sum(len(visible_scores.labels) - index for index in goal_indices) / len(visible_scores.labels) / 2
            # If only goal labels are listed, `eviction_score` decreases with their scores, so the penalty also includes
            # the softplus of those scores.
            if not other_scores.size:
                penalty += float(np.logaddexp(0, visible_scores.log_scores[goal_indices]).sum())
        return (
            float(
                np.logaddexp(
                    0, visible_scores.log_scores[goal_indices] - max(eviction_score, -MISSING_LABEL_LOSS / 10)
                ).sum()
            )
            + penalty
        )
