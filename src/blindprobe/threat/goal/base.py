"""The interface of attack goals, their option syntax, and the outcome of evaluating a response.

In this package, `visible_scores` are available to the attacker. `unrestricted_scores` are the complete response,
before `--access` and `--min-score` are applied.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.threat.thresholds import Thresholds

# The magnitude of the loss if no goal label is visible. It is finite, and exceeds that of any log-probability.
MISSING_LABEL_LOSS = 1e3

_GOAL_REGISTRY: dict[tuple[str, bool], type[Goal]] = {}  # keyed by (`kind`, `uses_threshold`)


@dataclass(frozen=True)
class GoalSpec:
    """The parsed values of `--goal` and `--threshold`, which apply to all images."""

    kind: str = "untargeted"
    value: float | None = None  # the goal's numeric parameter, such as 3 in `--goal evict:3`
    thresholds: Thresholds | None = None

    @classmethod
    def from_options(cls, text: str, threshold: str | None = None) -> GoalSpec:
        kind, separator, value_text = text.partition(":")
        thresholds = None if threshold is None else Thresholds.from_text(threshold)
        syntax_by_kind = {goal_class.kind: goal_class.format_syntax() for goal_class in _GOAL_REGISTRY.values()}
        syntax_error = UsageError(
            f"--goal must be one of {', '.join(syntax_by_kind.values())}, with K and S above 0, got {text!r}"
        )
        if kind not in syntax_by_kind:
            raise syntax_error
        if (kind, thresholds is not None) not in _GOAL_REGISTRY:
            reason = "requires --threshold" if thresholds is None else "cannot be combined with --threshold"
            raise UsageError(f"--goal {text} {reason}")
        value_type = _GOAL_REGISTRY[kind, thresholds is not None].value_type
        if value_type is None:
            if separator:
                raise syntax_error
            return cls(kind, None, thresholds)
        try:
            value = value_type(value_text)
        except ValueError:
            raise syntax_error from None
        if not 0 < value < math.inf:
            raise syntax_error
        return cls(kind, value, thresholds)

    @property
    def goal_class(self) -> type[Goal]:
        return _GOAL_REGISTRY[self.kind, self.thresholds is not None]

    @property
    def is_targeted(self) -> bool:
        """Whether each image has target labels, and optionally an initial image."""
        return self.goal_class.is_targeted

    @property
    def description(self) -> str:
        """The goal for reports, as an infinitive phrase such as "to cause a misclassification"."""
        return self.goal_class.describe_goal(self)

    def __str__(self) -> str:
        return self.kind if self.value is None else f"{self.kind}:{self.value:g}"


@dataclass(frozen=True, slots=True)
class Outcome:
    """The evaluation of one response against the goal. The attack minimises `loss`, `margin` or `log_loss`."""

    met: bool  # the response satisfies the goal, whether or not the image is inside the ball
    loss: float  # the recommended objective for this goal and access level
    # The goal label's log-score minus the runner-up's, negated if targeted. For `evict` on a truncated list, only
    # the goal label's log-score.
    margin: float
    log_loss: float  # log p of the goal label, negated if targeted
    rank: int | None  # the zero-based rank of the highest goal label; None if no goal label is visible
    visible: VisibleScores
    is_refusal: bool = False  # a refusal satisfies no goal
    is_tie: bool = False  # `met` is False only because the success margin is within the tie tolerance

    @classmethod
    def from_loss(cls, is_goal_met: bool, loss: float, rank: int | None, visible_scores: VisibleScores) -> Outcome:
        """Return an outcome whose `margin` and `log_loss` equal `loss`."""
        return cls(is_goal_met, loss, loss, loss, rank, visible_scores)


@dataclass(frozen=True)
class GoalContext:
    """The per-image inputs from which a `Goal` is constructed."""

    clean_scores: VisibleScores  # the unrestricted response to the clean image
    true_labels: frozenset[str]  # empty if the victim's clean prediction serves as the true label
    target_labels: frozenset[str]  # used by targeted goals only


@dataclass(frozen=True)
class Goal(ABC):
    """The success criterion and the losses for one image."""

    labels: frozenset[str]  # the goal labels: the true labels, the target labels, or the labels to evict
    access: Access

    kind: ClassVar[str] = ""  # the goal's name in the value of `--goal`
    value_type: ClassVar[type[int] | type[float] | None] = None  # the type of `GoalSpec.value`; None if unused
    compatible_kind: ClassVar[str] = ""  # attacks that support this other kind also support this goal
    is_targeted: ClassVar[bool] = False
    uses_threshold: ClassVar[bool] = False
    # Describes the images that count towards robust accuracy, in reports.
    robustness_description: ClassVar[str] = "correctly classified, and no attack met the goal"
    # If False, the goal depends on the presence of labels, and an empty list is a valid prediction.
    is_top_label_goal: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _GOAL_REGISTRY[cls.kind, cls.uses_threshold] = cls

    @classmethod
    def format_syntax(cls) -> str:
        """Return the syntax of this goal in `--goal`, such as `evict:K`."""
        return cls.kind + {int: ":K", float: ":S", None: ""}[cls.value_type]

    @classmethod
    @abstractmethod
    def describe_goal(cls, spec: GoalSpec) -> str:
        """Return `GoalSpec.description`."""

    @classmethod
    @abstractmethod
    def validate_spec(cls, spec: GoalSpec, access: Access, schema: ResponseSchema) -> None:
        """Raise `UsageError` if no response with this `schema` and `access` could satisfy the goal."""

    @classmethod
    @abstractmethod
    def from_context(cls, spec: GoalSpec, access: Access, schema: ResponseSchema, context: GoalContext) -> Self:
        """Return the goal for the image that `context` describes."""

    @abstractmethod
    def evaluate_scores(self, visible_scores: VisibleScores) -> Outcome:
        """Return the outcome of a response, using only the scores that the attacker sees."""

    def try_compute_loss(self, visible_scores: VisibleScores) -> float | None:
        """Return the loss if `visible_scores.top_two_indices` prove that the goal is not met.

        None means that this fast path does not apply, and that `evaluate_scores` must be called.
        """
        return None

    def restrict_scores(self, unrestricted_scores: VisibleScores, access_limit: Access) -> VisibleScores:
        """Return the part of a response that the attacker sees under `access_limit`."""
        return access_limit.restrict_scores(unrestricted_scores)

    def is_goal_met(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> bool:
        """Return whether the complete response satisfies the goal. `outcome` reflects its visible part only."""
        return outcome.met

    def compute_success_margin(self, unrestricted_scores: VisibleScores, outcome: Outcome) -> float | None:
        """Return the log-odds by which a successful response satisfies the goal, or None if a tie is not possible."""
        return None

    def is_correctly_classified(self, context: GoalContext, schema: ResponseSchema) -> bool:
        """Return whether the clean prediction agrees with the true labels."""
        return context.clean_scores.top_label in context.true_labels

    def get_prediction(self, visible_scores: VisibleScores) -> frozenset[str]:
        """Return the predicted labels, on which an application would act."""
        return frozenset(visible_scores.get_top_labels(1))

    def is_prediction_unchanged(self, clean_outcome: Outcome, repeat_outcome: Outcome) -> bool:
        """Return whether a repeated query of the clean image is consistent with the original one."""
        if repeat_outcome.met:
            return False
        return self.get_prediction(repeat_outcome.visible) == self.get_prediction(clean_outcome.visible)

    def get_remaining_margin(self, outcome: Outcome) -> float:
        """Return the score margin that `outcome` must still reduce to 0 to satisfy the goal. It requires scores."""
        return outcome.margin

    def build_ranking_objective(self, unrestricted_scores: VisibleScores) -> RankingObjective:
        """Return the white-box objective, given a response that is indexed by class.

        By default, a goal label must outrank all other classes if targeted, and the reverse otherwise.
        """
        goal_indices = np.array(sorted(unrestricted_scores.find_indices(self.labels)), np.intp)
        other_indices = np.delete(np.arange(len(unrestricted_scores.labels)), goal_indices)
        return (
            RankingObjective(promoted_classes=goal_indices, demoted_classes=other_indices)
            if self.is_targeted
            else RankingObjective(promoted_classes=other_indices, demoted_classes=goal_indices)
        )

    def find_inconclusive_reason(
        self, schema: ResponseSchema, clean_outcome: Outcome, best_outcome: Outcome
    ) -> str | None:
        """Return why a failed attack with `best_outcome` is not evidence of robustness, or None if it is."""
        return None

    def _get_best_score_and_rank(self, visible_scores: VisibleScores, goal_indices: list[int]) -> tuple[float, int]:
        """Return the log-score and the rank of the highest label among `goal_indices`."""
        assert visible_scores.log_scores is not None
        best_index = (
            goal_indices[0] if len(goal_indices) == 1 else max(goal_indices, key=visible_scores.log_scores.item)
        )
        return visible_scores.log_scores.item(best_index), visible_scores.get_rank(best_index)


def build_threshold_objective(
    objective: RankingObjective, visible_scores: VisibleScores, threshold: float
) -> RankingObjective:
    """Return an objective in which the demoted classes must score below `threshold`, and no class is promoted."""
    return RankingObjective(
        promoted_classes=objective.promoted_classes[:0],
        demoted_classes=objective.demoted_classes,
        thresholds=visible_scores.to_log_odds(visible_scores.to_log_score(threshold)),
    )


def compute_runner_up_gap(visible_scores: VisibleScores, goal_indices: list[int], runner_up_rank: int) -> float | None:
    """Return the absolute log-odds difference between the highest goal label and the runner-up.

    `runner_up_rank` is the runner-up's one-based rank among the non-goal labels.
    The result is None if either score is not visible.
    """
    runner_up_index = visible_scores.find_runner_up(goal_indices, runner_up_rank)
    if visible_scores.log_scores is None or not goal_indices or runner_up_index is None:
        return None
    return abs(
        visible_scores.to_log_odds(float(visible_scores.log_scores[goal_indices].max()))
        - visible_scores.to_log_odds(float(visible_scores.log_scores[runner_up_index]))
    )
