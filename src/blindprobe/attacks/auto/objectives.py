"""Objectives that decide whether the latest edit of a perturbation is an improvement, for each type of access.

Radii are in 8-bit levels, as in `Perturbation`. A `step` is a decrease of the log of the radius.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from blindprobe.arrays import MAX_LEVEL
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.common.driver import run_until
from blindprobe.attacks.problem import CONFIDENCE_SIGMAS
from blindprobe.attacks.protocol import Search, Steps, ask
from blindprobe.threat.goal import MISSING_LABEL_LOSS, Outcome
from blindprobe.threat.model import ThreatModel

_MIN_RADIUS = 0.01
_MAX_QUERIES_WITHOUT_SIGNAL = 15  # a score-based search stops if the loss is constant for this many queries
# Minimum loss decrease of a warm start, as a fraction of the clean margin. Random noise can cause a smaller decrease.
_MIN_WARM_START_PROGRESS = 0.3

# On a stochastic victim, `LossObjective` re-queries the current loss after this many consecutive rejected edits.
_LOSS_RESAMPLE_INTERVAL = 4

# Parameters of `MinRadiusObjective`.
_MIN_EDITS_PER_RADIUS = 6  # edits without a success before the radius is increased
_RADIUS_INCREASES_PER_BUDGET = 100
_RADIUS_GROWTH_FACTOR = 1.5
_INITIAL_SHRINK_STEP = 0.03
_MAX_SHRINK_STEP = 0.2
_REMAINING_MARGIN_WEIGHT = 0.01  # upper bound on the loss's contribution to the objective value
_LOSS_SCALE = 3

# Factor by which `MinRadiusObjective` and `TopKObjective` increase the step after a successful radius reduction.
_STEP_GROWTH_FACTOR = 1.5

# Parameters of `TopKObjective`.
_INITIAL_TOP_K_STEP = 0.2
_MIN_TOP_K_STEP = 0.02
_EDITS_BEFORE_RETRY = 3  # accepted edits between a failed minimum step and the next radius reduction
_MARGIN_WEIGHT = 0.02
_MAX_FLAT_TOP_K_EDITS = 30

# Parameters of `DecisionObjective`.
_INITIAL_DECISION_STEP = 0.04
_MIN_DECISION_STEP = 1e-4
_MAX_DECISION_STEP = 0.1
_NOMINAL_ACCEPTANCE_RATE = 0.2  # the step size is stationary at this acceptance rate
_ADAPTATION_RATE = 0.2  # log(step) changes by this times (is_accepted - _NOMINAL_ACCEPTANCE_RATE) per edit
_INITIALIZATION_GROWTH_FACTOR = 1.25
_RADIUS_RECHECK_INTERVAL = 6
_FULL_RADIUS_QUERY_INTERVAL = 3


@dataclass(frozen=True)
class EditResult:
    """The result of evaluating one edit."""

    is_accepted: bool
    improvement: float
    is_exact: bool = True  # if False, `improvement` is only an upper bound

    @property
    def accepted_improvement(self) -> float:
        return self.improvement if self.is_accepted else 0.0


class Objective(ABC):
    """Evaluates the edits of one perturbation, and controls its radius."""

    is_loss_based = False  # if True, `objective_value` is a loss that meets the goal at 0
    edits_per_observation = 1  # number of edits that give as much information as one exact loss measurement

    def __init__(self, perturbation: Perturbation, outcome: Outcome) -> None:
        self.perturbation = perturbation
        self.problem = perturbation.problem
        self.outcome = outcome  # the outcome of the current perturbation
        self.total_improvement = 0.0  # cumulative decrease of `objective_value` over the accepted edits
        self.has_no_signal = False  # True while no response has differed from the clean one in loss or decision

    @property
    def objective_value(self) -> float:
        """The value to minimize: a loss if `is_loss_based`, otherwise the log of the adversarial distance."""
        return math.inf if self.has_no_signal else math.log(self.perturbation.distance)

    @property
    def is_initializing(self) -> bool:
        """Whether the radius is still growing towards the decision boundary, so improvements are meaningless."""
        return False

    @abstractmethod
    def evaluate_edit(self) -> Steps[EditResult]:
        """Query the pending edit of the perturbation, and commit or undo it."""

    def are_scores_constant(self, query_count: int) -> bool:
        """Return whether the scores are considered constant, after `query_count` queries of a search."""
        return False

    def _query_at_radius(self, radius: float) -> Steps[Outcome]:
        return ask(self.perturbation.render_image(radius))

    def _compute_reduced_radius(self, step: float) -> float:
        """Return the radius times exp(-step), clamped to the ball's radius if the current radius is larger.

        The clamp ensures one query at exactly eps, the largest radius at which an adversarial example is a success.
        """
        radius, ball_radius = self.perturbation.radius, self.perturbation.ball_radius
        min_radius = ball_radius if radius > ball_radius else _MIN_RADIUS
        return max(radius * math.exp(-step), min_radius)


class LossObjective(Objective):
    """Score-based: minimizes the loss at the ball's radius."""

    is_loss_based = True

    def __init__(self, perturbation: Perturbation, outcome: Outcome) -> None:
        super().__init__(perturbation, outcome)
        self.has_no_signal = outcome.loss == self.problem.clean.loss
        self.flat_edit_count = 0  # consecutive edits that did not change the loss
        self._rejection_count = 0  # consecutive rejected edits

    @property
    def objective_value(self) -> float:
        return self.problem.goal.get_remaining_margin(self.outcome) + CONFIDENCE_SIGMAS * self.problem.loss_std

    def are_scores_constant(self, query_count: int) -> bool:
        return self.has_no_signal and query_count >= _MAX_QUERIES_WITHOUT_SIGNAL

    def evaluate_edit(self) -> Steps[EditResult]:
        outcome = yield from self._query_at_radius(self.perturbation.radius)
        improvement = self.outcome.loss - outcome.loss
        if improvement == 0:
            self.flat_edit_count += 1
        else:
            self.flat_edit_count = 0
            self.has_no_signal = False
        is_accepted = improvement >= 0  # ties are accepted, because rounded scores are piecewise constant
        if is_accepted:
            self.perturbation.commit_edit()
            self.outcome = outcome
            self._rejection_count = 0
        else:
            self.perturbation.undo_edit()
            yield from self._resample_loss()
        is_measurable = abs(improvement) < MISSING_LABEL_LOSS / 2  # false if a label entered or left the response
        if is_measurable and is_accepted:
            self.total_improvement += improvement
        yield from self._update_radius(outcome, is_accepted=is_accepted)
        return (
            EditResult(is_accepted, improvement)
            if is_measurable
            else EditResult(is_accepted, 0.0, is_exact=is_accepted)
        )

    def _resample_loss(self) -> Steps[None]:
        """On a stochastic victim, periodically re-query the current loss: a low outlier would reject all edits."""
        self._rejection_count += 1
        if self.problem.threat.is_stochastic and self._rejection_count % _LOSS_RESAMPLE_INTERVAL == 0:
            self.outcome = yield from self._query_at_radius(self.perturbation.radius)

    def _update_radius(self, outcome: Outcome, *, is_accepted: bool) -> Steps[None]:
        """Hook for subclasses to change the radius after an edit. This class keeps the ball's radius."""
        yield from ()


class MinRadiusObjective(LossObjective):
    """Score-based, for `--eps min`: increases the radius until the first success, then reduces it after each one."""

    is_loss_based = False

    def __init__(self, perturbation: Perturbation, outcome: Outcome) -> None:
        super().__init__(perturbation, outcome)
        self._edits_until_growth: float = _MIN_EDITS_PER_RADIUS
        self._min_adversarial_distance = math.inf

    @property
    def objective_value(self) -> float:
        """The log of the smallest adversarial distance, plus a small term for the remaining margin."""
        return math.log(self._min_adversarial_distance) + _REMAINING_MARGIN_WEIGHT * math.tanh(
            super().objective_value / _LOSS_SCALE
        )

    def _update_radius(self, outcome: Outcome, *, is_accepted: bool) -> Steps[None]:
        perturbation, problem = self.perturbation, self.problem
        self._edits_until_growth -= 1
        if not problem.is_confidently_adversarial(outcome) and self._edits_until_growth <= 0:
            self._edits_until_growth = max(
                _MIN_EDITS_PER_RADIUS, problem.planned_budget // _RADIUS_INCREASES_PER_BUDGET
            )
            outcome = yield from self._set_radius_and_query(min(_RADIUS_GROWTH_FACTOR * perturbation.radius, MAX_LEVEL))

        min_radius = 1 if perturbation.has_integer_radius else _MIN_RADIUS
        step = _INITIAL_SHRINK_STEP
        while problem.is_confidently_adversarial(outcome) and perturbation.radius > min_radius:
            self._min_adversarial_distance = min(self._min_adversarial_distance, perturbation.distance)
            self._edits_until_growth = math.inf  # after a success the radius never grows again
            step = min(_STEP_GROWTH_FACTOR * step, _MAX_SHRINK_STEP)
            radius = self._compute_reduced_radius(step)
            if perturbation.has_integer_radius:
                radius = max(math.floor(radius), min_radius)
            outcome = yield from self._set_radius_and_query(radius)

    def _set_radius_and_query(self, radius: float) -> Steps[Outcome]:
        self.perturbation.radius = radius
        self.outcome = yield from self._query_at_radius(radius)
        return self.outcome


class TopKObjective(LossObjective):
    """From an initial image: raises the target class's score, and shrinks the radius while that class stays listed."""

    is_loss_based = False

    def __init__(self, perturbation: Perturbation, outcome: Outcome) -> None:
        super().__init__(perturbation, outcome)
        self._step = _INITIAL_TOP_K_STEP
        self._edits_until_retry = 0

    @property
    def objective_value(self) -> float:
        margin_deficit = 0.0 if self.outcome.met else max(self.outcome.margin, 0)
        return math.log(self.perturbation.distance) + _MARGIN_WEIGHT * margin_deficit

    def are_scores_constant(self, query_count: int) -> bool:
        return self.flat_edit_count >= _MAX_FLAT_TOP_K_EDITS

    def _update_radius(self, outcome: Outcome, *, is_accepted: bool) -> Steps[None]:
        perturbation = self.perturbation
        if is_accepted:
            self._edits_until_retry -= 1
        while self._edits_until_retry <= 0 and perturbation.radius > max(perturbation.ball_radius, _MIN_RADIUS):
            radius = self._compute_reduced_radius(self._step)
            outcome = yield from self._query_at_radius(radius)
            if self._is_outcome_acceptable(outcome):
                perturbation.radius = radius
                self.outcome = outcome
                self._step *= _STEP_GROWTH_FACTOR
            else:
                self._step = max(self._step / 2, _MIN_TOP_K_STEP)
                self._edits_until_retry = _EDITS_BEFORE_RETRY if self._step == _MIN_TOP_K_STEP else 0

    def _is_outcome_acceptable(self, outcome: Outcome) -> bool:
        # Under --eps min only adversarial radii are reported, so the target class must remain the top label.
        if self.problem.threat.ball.is_minimizing:
            return outcome.met
        return outcome.met or outcome.rank is not None


class DecisionObjective(Objective):
    """Decision-based: minimizes the log of the smallest radius at which the perturbation is adversarial.

    An edit is queried one step below the current radius, so a useless edit costs one query. The step adapts so that
    about 20% of the edits are accepted.
    """

    edits_per_observation = 2

    def __init__(self, perturbation: Perturbation, outcome: Outcome) -> None:
        super().__init__(perturbation, outcome)
        self.has_no_signal = not outcome.met
        self._step = _INITIAL_DECISION_STEP
        self._rejection_count = 0  # consecutive rejected edits

    @property
    def is_initializing(self) -> bool:
        return self.has_no_signal

    def evaluate_edit(self) -> Steps[EditResult]:
        perturbation = self.perturbation
        if self.is_initializing:
            perturbation.commit_edit()
            yield from self._expand_until_adversarial()
            return EditResult(is_accepted=True, improvement=0.0)

        step, previous_radius = self._step, perturbation.radius
        radius = self._compute_reduced_radius(step)
        outcome = yield from self._query_at_radius(radius)
        if not outcome.met:
            perturbation.undo_edit()
            self._step = max(step * math.exp(-_ADAPTATION_RATE * _NOMINAL_ACCEPTANCE_RATE), _MIN_DECISION_STEP)
            yield from self._recheck_radius()
            return EditResult(is_accepted=False, improvement=step, is_exact=False)

        perturbation.commit_edit()
        perturbation.radius = radius
        self._rejection_count = 0
        yield from self.shrink_radius(2 * step)
        self._step = min(step * math.exp(_ADAPTATION_RATE * (1 - _NOMINAL_ACCEPTANCE_RATE)), _MAX_DECISION_STEP)
        improvement = math.log(previous_radius / perturbation.radius)
        self.total_improvement += improvement
        return EditResult(is_accepted=True, improvement=improvement)

    def shrink_radius(self, step: float) -> Steps[None]:
        """Shrink the radius, doubling `step` while the result is adversarial and halving it after the first failure."""
        min_step = min(step, 2 * self._step)
        has_overshot = False
        while step >= min_step and self.perturbation.radius > _MIN_RADIUS:
            radius = self._compute_reduced_radius(step)
            outcome = yield from self._query_at_radius(radius)
            if outcome.met:
                self.perturbation.radius = radius
            else:
                has_overshot = True
            step = step / 2 if has_overshot else step * 2

    def _expand_until_adversarial(self) -> Steps[None]:
        outcome = yield from self._query_at_radius(self.perturbation.radius)
        if outcome.met:
            self.has_no_signal = False
            yield from self.shrink_radius(_MAX_DECISION_STEP)
        else:
            self.perturbation.radius = min(self.perturbation.radius * _INITIALIZATION_GROWTH_FACTOR, MAX_LEVEL)

    def _recheck_radius(self) -> Steps[None]:
        """On a stochastic victim, increase a radius that is no longer adversarial, and query at the ball's radius.

        This also applies if the current radius is below eps: the search is then still running only because an
        adversarial example failed verification.
        """
        perturbation = self.perturbation
        self._rejection_count += 1
        if not self.problem.threat.is_stochastic and perturbation.radius >= perturbation.ball_radius:
            return
        if self._rejection_count % _RADIUS_RECHECK_INTERVAL == 0:
            outcome = yield from self._query_at_radius(perturbation.radius)
            if not outcome.met:
                perturbation.radius *= math.exp(2 * self._step)
        if perturbation.radius < perturbation.ball_radius and self._rejection_count % _FULL_RADIUS_QUERY_INTERVAL == 0:
            yield from self._query_at_radius(perturbation.ball_radius)


def can_target_be_unlisted(threat: ThreatModel) -> bool:
    """Return whether responses may omit the target class. It then has no loss, so an initial image is required."""
    return threat.goal.is_targeted and not threat.access.has_all_scores


def is_useful_warm_start(objective: Objective) -> bool:
    """Return whether to continue from the perturbation of `objective` instead of from the clean image."""
    if not objective.is_loss_based:
        return True
    problem = objective.problem
    clean_margin = abs(problem.goal.get_remaining_margin(problem.clean)) or 1.0
    return (problem.clean.loss - objective.outcome.loss) / clean_margin >= _MIN_WARM_START_PROGRESS


def make_score_objective(perturbation: Perturbation, outcome: Outcome) -> Objective:
    """Return the score-based objective, for a goal whose loss is visible in every response."""
    if perturbation.problem.threat.ball.is_minimizing:
        return MinRadiusObjective(perturbation, outcome)
    return LossObjective(perturbation, outcome)


class StallCriterion(NamedTuple):
    """A search has stalled if its last `query_count` queries gave at most `fraction` of its total improvement."""

    query_count: int
    fraction: float


def run_until_stalled(search: Search, objective: Objective, stall_criterion: StallCriterion) -> Steps[None]:
    """Run `search` until it meets `stall_criterion`, or until `objective` reports constant scores."""
    improvement_history: deque[float] = deque(
        maxlen=stall_criterion.query_count
    )  # total improvement after each recent query

    def has_stalled(*_: object) -> bool:
        improvement_history.append(objective.total_improvement)
        if objective.are_scores_constant(len(improvement_history)):
            return True
        return (
            len(improvement_history) == stall_criterion.query_count
            and improvement_history[-1] - improvement_history[0] <= stall_criterion.fraction * improvement_history[-1]
        )

    yield from run_until(search, has_stalled)
    objective.perturbation.undo_edit()  # the search was stopped before it evaluated its last edit
