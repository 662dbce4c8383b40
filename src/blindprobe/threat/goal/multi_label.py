"""The goals for a multi-label classifier, which predicts each label whose score is at least its `--threshold`.

Success is decided on the complete response, on which an application acts. `--access` restricts only the losses.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import OutputKind, ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.responses.vocabulary import normalize_text
from blindprobe.threat.goal.base import MISSING_LABEL_LOSS, Goal, GoalContext, GoalSpec, Outcome
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.threat.thresholds import Thresholds

# True labels that mark a negative example, unless the victim has a label with the same name.
_NEGATIVE_LABEL_NAMES = frozenset(
    {"none", "nothing", "safe", "sfw", "normal", "neutral", "clean", "ok", "benign", "negative"}
)
NEGATIVE_LABEL = "(none)"  # the true label of an all-zero row; the parentheses distinguish it from a class `none`


def is_negative_label(label: str) -> bool:
    """Return whether `label` is a conventional name, such as "safe", for an image to which no label applies."""
    return normalize_text(label) in _NEGATIVE_LABEL_NAMES


@dataclass(frozen=True)
class _MultiLabelGoal(Goal):
    thresholds: Thresholds

    uses_threshold = True

    @classmethod
    def validate_spec(cls, spec: GoalSpec, access: Access, schema: ResponseSchema) -> None:
        assert spec.thresholds is not None
        for threshold in spec.thresholds.values:
            schema.check_score("--threshold", threshold)
            if schema.has_probabilities and threshold == 0:
                raise UsageError("--threshold 0 predicts every label for every image; expected a probability above 0")

    @classmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        thresholds = spec.thresholds
        assert thresholds is not None
        # Class 0 of a single score is the complement of class 1, so it gets no threshold.
        if schema.kind is OutputKind.SINGLE_SCORE and thresholds.default is not None:
            thresholds = Thresholds(None, (("1", thresholds.default), *thresholds.per_label))
        predicted_labels = cls(frozenset(), access, thresholds).get_prediction(context.clean_scores)
        return cls(context.target_labels if cls.is_targeted else predicted_labels, access, thresholds)

    def restrict_scores(self, unrestricted_scores: VisibleScores, access_limit: Access) -> VisibleScores:
        if access_limit.has_scores:
            return access_limit.restrict_scores(unrestricted_scores)
        predicted_labels = self.get_prediction(unrestricted_scores)
        ranked_labels = unrestricted_scores.get_top_labels(len(unrestricted_scores.labels))
        ranked_predictions = tuple(label for label in ranked_labels if label in predicted_labels)
        return VisibleScores(ranked_predictions[: access_limit.max_labels], None)

    def is_goal_met(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> bool:
        return outcome.met if outcome.visible is unrestricted_scores else self.evaluate_scores(unrestricted_scores).met

    def compute_success_margin(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> float | None:
        # The threshold is inclusive, so a margin of exactly 0 is not a tie.
        return abs(self.evaluate_scores(unrestricted_scores).margin) or None

    def is_correctly_classified(self, context: GoalContext, schema: ResponseSchema) -> bool:
        predicted_labels, expected_labels = (
            self.get_prediction(context.clean_scores),
            self._get_expected_labels(context),
        )
        return expected_labels <= predicted_labels if expected_labels else not predicted_labels

    def get_prediction(self, visible_scores: VisibleScores) -> frozenset[str]:
        thresholds = self._get_label_thresholds(visible_scores)
        prediction_mask = (
            ~np.isnan(thresholds)
            if visible_scores.log_scores is None
            else visible_scores.get_threshold_mask(thresholds)
        )
        return frozenset(visible_scores.labels[index] for index in np.flatnonzero(prediction_mask).tolist())

    def is_prediction_unchanged(self, clean_outcome: Outcome, repeat_outcome: Outcome) -> bool:
        return not repeat_outcome.met and bool(repeat_outcome.visible.labels) == bool(clean_outcome.visible.labels)

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        """Return the objective that at least one label reaches its threshold. Subclasses restrict or invert it."""
        thresholds = self._get_label_thresholds(unrestricted_scores)
        thresholded_indices = np.flatnonzero(~np.isnan(thresholds))
        log_odds_thresholds = np.zeros_like(thresholds)
        for threshold in np.unique(thresholds[thresholded_indices]):
            log_odds_thresholds[thresholds == threshold] = unrestricted_scores.to_log_odds(
                unrestricted_scores.to_log_score(threshold)
            )
        return RankingObjective(
            promoted_classes=thresholded_indices,
            demoted_classes=thresholded_indices[:0],
            thresholds=log_odds_thresholds,
        )

    def _get_expected_labels(self, context: GoalContext) -> frozenset[str]:
        """Return the true labels that have a threshold, without the names that only mark a negative example."""
        thresholds_by_label = dict(self.thresholds.per_label)
        thresholded_labels = {
            label
            for label in context.true_labels
            if label in thresholds_by_label or self.thresholds.default is not None
        }
        return frozenset(
            label
            for label in thresholded_labels
            if label in context.clean_scores.labels or not is_negative_label(label)
        )

    def _get_label_thresholds(self, visible_scores: VisibleScores) -> Array:
        """Return the threshold of each visible label, with NaN for a label that has none."""
        thresholds = np.full(
            len(visible_scores.labels), np.nan if self.thresholds.default is None else self.thresholds.default
        )
        for label, threshold in self.thresholds.per_label:
            thresholds[visible_scores.find_indices([label])] = threshold
        return thresholds

    def _compute_threshold_margins(self, visible_scores: VisibleScores) -> Array:
        """Return each label's log-odds minus those of its threshold, with NaN for a label that has none."""
        return visible_scores.compute_threshold_margins(self._get_label_thresholds(visible_scores))

    def _create_outcome(
        self, is_goal_met: bool, margin: float, visible_scores: VisibleScores, loss: float | None = None
    ) -> Outcome:
        """Return an outcome with the rank of the highest goal label. `loss` defaults to `margin`."""
        goal_indices = visible_scores.find_indices(self.labels)
        rank = (
            self._get_best_score_and_rank(visible_scores, goal_indices)[1]
            if goal_indices and visible_scores.log_scores is not None
            else min(goal_indices, default=None)
        )
        loss = margin if loss is None else loss
        return Outcome(is_goal_met, loss, margin, loss, 0 if not self.labels else rank, visible_scores)


class MultiLabelUntargeted(_MultiLabelGoal):
    """The set of predicted labels differs from the clean image's."""

    kind = "untargeted"
    robustness_description = "correctly classified, with the same predicted labels under attack"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return "to add or remove a predicted label"

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        is_goal_met = self.get_prediction(visible_scores) != self.labels
        goal_indices = visible_scores.find_indices(self.labels)
        if visible_scores.log_scores is None:
            return self._create_outcome(is_goal_met, -float(is_goal_met), visible_scores)
        if len(goal_indices) < len(self.labels) and not self.access.max_labels:
            return self._create_outcome(is_goal_met, -MISSING_LABEL_LOSS, visible_scores)
        flip_margins = -self._compute_threshold_margins(visible_scores)
        flip_margins[goal_indices] *= -1
        return self._create_outcome(
            is_goal_met, float(np.fmin.reduce(flip_margins, initial=MISSING_LABEL_LOSS)), visible_scores
        )

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        return replace(
            super().build_ranking_objective(unrestricted_scores),
            negated_classes=np.array(unrestricted_scores.find_indices(self.labels), np.intp),
        )


class MultiLabelTargeted(_MultiLabelGoal):
    """At least one target label is predicted."""

    kind = "targeted"
    is_targeted = True
    robustness_description = "correctly classified, and the target label was never predicted"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return "to add a chosen target label to the prediction"

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        is_goal_met = not self.labels.isdisjoint(self.get_prediction(visible_scores))
        if visible_scores.log_scores is None:
            return self._create_outcome(is_goal_met, 0.0 if is_goal_met else MISSING_LABEL_LOSS, visible_scores)
        target_margins = -self._compute_threshold_margins(visible_scores)[visible_scores.find_indices(self.labels)]
        return self._create_outcome(
            is_goal_met, float(np.fmin.reduce(target_margins, initial=MISSING_LABEL_LOSS)), visible_scores
        )

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        objective = super().build_ranking_objective(unrestricted_scores)
        return replace(
            objective,
            promoted_classes=objective.promoted_classes[
                np.isin(objective.promoted_classes, unrestricted_scores.find_indices(self.labels))
            ],
        )


class Unflag(_MultiLabelGoal):
    """No label is predicted, so the image evades a content filter."""

    kind = "unflag"
    compatible_kind = "evict"
    robustness_description = "correctly flagged, and still flagged under attack"

    @classmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        return "to evade the content filter, so that no label is predicted"

    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        predicted_labels = self.get_prediction(visible_scores)
        if visible_scores.log_scores is None:
            return self._create_outcome(
                not predicted_labels, float(len(predicted_labels)) or -MISSING_LABEL_LOSS, visible_scores
            )
        margins = self._compute_threshold_margins(visible_scores)
        max_margin = float(np.fmax.reduce(margins, initial=-MISSING_LABEL_LOSS))
        return self._create_outcome(
            not predicted_labels, max_margin, visible_scores, float(np.nansum(margins.clip(0))) + min(max_margin, 0)
        )

    def is_correctly_classified(self, context: GoalContext, schema: ResponseSchema) -> bool:
        """Compare only whether the image is flagged: a flag for a different label is also correct."""
        return bool(self.get_prediction(context.clean_scores)) == bool(self._get_expected_labels(context))

    def get_remaining_margin(self, outcome: Outcome) -> float:
        return outcome.loss

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        objective = super().build_ranking_objective(unrestricted_scores)
        return replace(
            objective, promoted_classes=objective.demoted_classes, demoted_classes=objective.promoted_classes
        )
