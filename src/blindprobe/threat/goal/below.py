"""The goal `below:S`: reduce one label's score below a content filter's threshold."""

import math
from dataclasses import dataclass
from typing import Self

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
)
from blindprobe.threat.ranking_objective import RankingObjective


@dataclass(frozen=True)
class BelowThreshold(Goal):
    """Every goal label scores below `threshold`.

    A label that is missing from a truncated list satisfies the goal only if the list bounds its score accordingly.
    """

    threshold: float

    kind = "below"
    value_type = float
    robustness_description = "correctly classified, and the score never fell below the threshold"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return f"to reduce the true label's score below {spec.value:g}"

    @classmethod
    def validate_spec(cls, spec: GoalSpec, access: Access, schema: ResponseSchema) -> None:
        assert spec.value is not None
        if not access.has_scores:
            raise UsageError(f"--goal {spec} needs scores, but a response contains {access}; use untargeted or evict:1")
        schema.check_score("--goal below", spec.value)

    @classmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        assert spec.value is not None
        if schema.kind is OutputKind.SINGLE_SCORE:
            return cls(frozenset([schema.single_label or "1"]), access, spec.value)
        return cls(context.true_labels or frozenset(context.clean_scores.get_top_labels(1)), access, spec.value)

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        goal_indices = visible_scores.find_indices(self.labels)
        if visible_scores.log_scores is None or not goal_indices:
            is_goal_met = self._is_below_threshold_if_unlisted(visible_scores)
            return Outcome.from_loss(is_goal_met, -MISSING_LABEL_LOSS - is_goal_met, None, visible_scores)
        log_score, rank = self._get_best_score_and_rank(visible_scores, goal_indices)
        margin = log_score - visible_scores.to_log_score(self.threshold)
        is_goal_met = not any(visible_scores.is_score_at_least(index, self.threshold) for index in goal_indices)
        return Outcome(is_goal_met, visible_scores.to_log_odds(log_score), margin, log_score, rank, visible_scores)

    def is_goal_met(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> bool:
        return outcome.met or not unrestricted_scores.labels

    def compute_success_margin(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> float | None:
        if outcome.rank is None:
            return None
        return unrestricted_scores.to_log_odds(unrestricted_scores.to_log_score(self.threshold)) - outcome.loss

    def is_correctly_classified(self, context: GoalContext, schema: ResponseSchema) -> bool:
        if schema.kind is OutputKind.MULTICLASS:
            return super().is_correctly_classified(context, schema)
        outcome = self.evaluate_scores(context.clean_scores)
        is_flagged = outcome.rank is not None and not outcome.met
        return is_flagged == (not self.labels.isdisjoint(context.true_labels))

    def is_prediction_unchanged(self, clean_outcome: Outcome, repeat_outcome: Outcome) -> bool:
        return not repeat_outcome.met and (repeat_outcome.rank is None) == (clean_outcome.rank is None)

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        return build_threshold_objective(
            super().build_ranking_objective(unrestricted_scores), unrestricted_scores, self.threshold
        )

    def find_inconclusive_reason(
        self, schema: ResponseSchema, clean_outcome: Outcome, best_outcome: Outcome
    ) -> str | None:
        if best_outcome.rank is None and not best_outcome.is_refusal:
            return "the label is no longer listed, so its score is unknown; pass the model's cut-off as --min-score"
        return None

    def _is_below_threshold_if_unlisted(self, visible_scores: VisibleScores) -> bool:
        """Return whether the last listed score, or the cut-off of a list that is not full, is within the threshold."""
        if visible_scores.labels and not visible_scores.is_score_at_least(
            len(visible_scores.labels) - 1, self.threshold
        ):
            return True
        min_score = self.access.min_score
        is_truncated_by_score = len(visible_scores.labels) < (self.access.max_labels or math.inf)
        return (
            is_truncated_by_score
            and min_score is not None
            and visible_scores.to_log_score(min_score) <= visible_scores.to_log_score(self.threshold)
        )
