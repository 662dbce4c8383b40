"""The transfer attack, and a query-based search along the gradients of individual surrogates.

Perturbations and radii are in 8-bit levels, as in `Perturbation`.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, normalize_l2
from blindprobe.attacks.auto.ensemble import SurrogateEnsemble
from blindprobe.attacks.auto.gradient_ascent import GradientAscent
from blindprobe.attacks.auto.objectives import (
    DecisionObjective,
    Objective,
    StallCriterion,
    TopKObjective,
    can_target_be_unlisted,
    is_useful_warm_start,
    make_score_objective,
    run_until_stalled,
)
from blindprobe.attacks.auto.perturbation import FULL_WINDOW, Perturbation, make_window
from blindprobe.attacks.auto.surrogate_weighting import can_estimate_weights, estimate_weights
from blindprobe.attacks.common.bandit_sampler import BanditSampler
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search, Steps, run_in_background
from blindprobe.threat.goal import Outcome

type AbandonCheck = Callable[[Array, Outcome], Steps[bool]]

_LATER_AUGMENTATION_COUNT = 2  # augmentations per step after the first round, to reduce gradient variance
_ATTEMPTS_BEFORE_WEIGHTING = 4  # transfer attempts before the surrogates are weighted; most images need no more
_MIN_ROUND_PROGRESS = 0.3  # another round runs if the loss fell by this fraction of the remaining margin


# Parameters of `run_gradient_search`.
_WINDOWS_PER_GRADIENT = 2
_STEP_FRACTIONS = (0.15, 0.35, 0.8)  # step sizes, as fractions of the radius
_SIDE_FRACTIONS = (1.0, 0.55, 0.3)  # window sides, as fractions of the image's side
_CENTER_RANGE = (0.15, 0.85)  # window centers, as fractions of the image's side
_REWARD_DECAY = 0.95  # reward decay of the bandits that sample the surrogate, step size and window side
_L2_WINDOW_STEP = 0.6


def create_ensemble(problem: Problem, rng: np.random.Generator) -> Steps[SurrogateEnsemble | None]:
    """Return the surrogate ensemble, or None if no surrogate has an embedding for the goal."""
    if not problem.resources.surrogates:
        return None
    ensemble = yield from run_in_background(lambda: SurrogateEnsemble(problem, rng))
    return ensemble if ensemble.members else None


def run_transfer_attack(
    ensemble: SurrogateEnsemble, rng: np.random.Generator, should_abandon: AbandonCheck
) -> Steps[Objective | None]:
    """Run the transfer attack. Return its result as a warm start, or None if it made too little progress.

    If the first attempt makes little progress, `should_abandon(image, outcome)` is called, and ends the transfer by
    returning True.
    """
    problem = ensemble.problem
    problem.log.method = "transfer"
    perturbation = Perturbation.create(problem, rng)
    ascent = GradientAscent(ensemble, perturbation.radius, perturbation.read_delta())
    first_outcome = yield from ascent.advance_and_query(perturbation, ensemble.schedule.initial_gradient_count)
    has_little_progress = not first_outcome.met and not is_useful_warm_start(
        make_score_objective(perturbation, first_outcome)
    )
    if has_little_progress and (
        yield from should_abandon(perturbation.render_image(perturbation.radius), first_outcome)
    ):
        return None
    objective = yield from _run_rounds(ascent, perturbation, first_outcome, rng)
    return objective if objective and is_useful_warm_start(objective) else None


def run_gradient_search(
    ensemble: SurrogateEnsemble, objective: Objective, rng: np.random.Generator, stall_criterion: StallCriterion
) -> Steps[None]:
    """Continue from a transfer by stepping along surrogate gradients, until `stall_criterion` is met."""
    ensemble.problem.log.method = "surrogate gradients"
    yield from run_until_stalled(_search_along_gradients(ensemble, objective, rng), objective, stall_criterion)


def _run_rounds(
    ascent: GradientAscent, perturbation: Perturbation, first_outcome: Outcome, rng: np.random.Generator
) -> Steps[Objective | None]:
    """Run transfer rounds while each gives a large loss decrease, or a success at a moderately larger radius."""
    problem = perturbation.problem
    has_scores, can_be_unlisted = problem.threat.access.has_scores, can_target_be_unlisted(problem.threat)
    best_objective: Objective | None = None
    for round_index, max_eps_ratio in enumerate([*ascent.ensemble.schedule.max_eps_ratios, 0]):
        best_outcome = yield from _run_round(ascent, perturbation, None if round_index else first_outcome)
        if has_scores and not can_be_unlisted and best_outcome.loss < problem.clean.loss:
            previous_outcome = (
                best_objective.outcome if best_objective and best_objective.is_loss_based else problem.clean
            )
            if best_outcome.loss < previous_outcome.loss:
                best_objective = make_score_objective(perturbation, best_outcome)
            has_sufficient_progress = (
                previous_outcome.loss - best_outcome.loss
                > _MIN_ROUND_PROGRESS * problem.goal.get_remaining_margin(best_outcome)
            )
        elif best_objective and best_objective.is_loss_based:
            break
        else:
            adversarial_outcome = (
                best_outcome if best_outcome.met else (yield from _expand_until_adversarial(ascent, perturbation))
            )
            if adversarial_outcome is None:
                break
            if best_objective is None or perturbation.radius <= best_objective.perturbation.radius:
                objective_class = TopKObjective if has_scores and can_be_unlisted else DecisionObjective
                best_objective = objective_class(perturbation, adversarial_outcome)
            has_sufficient_progress = perturbation.radius <= max_eps_ratio * perturbation.ball_radius
        # Unless the goal is targeted, reserve half of the budget for the photometric transforms, which can meet it.
        has_budget = problem.is_targeted or 2 * problem.log.spent < problem.planned_budget
        if not (has_sufficient_progress and has_budget) or problem.threat.ball.is_minimizing:
            break
        perturbation = Perturbation.create(problem, rng)
        ascent.augmentation_count = _LATER_AUGMENTATION_COUNT
    return best_objective


def _run_round(ascent: GradientAscent, perturbation: Perturbation, first_outcome: Outcome | None) -> Steps[Outcome]:
    """Run one round, leave its best result in `perturbation`, and return that outcome.

    The round ends early if the loss stops decreasing. `first_outcome` is the result of its first attempt, if that has
    already been queried.
    """
    problem, schedule = perturbation.problem, ascent.ensemble.schedule
    best_outcome, best_delta = problem.clean, np.zeros_like(ascent.delta)
    stalled_query_count = 0
    half_budget = math.ceil(problem.planned_budget / 2)  # reserves budget for photometric transforms
    for attempt_index in range(min(schedule.queries_per_round, half_budget)):
        if ascent.ensemble.attempt_count == _ATTEMPTS_BEFORE_WEIGHTING and can_estimate_weights(ascent.ensemble):
            yield from estimate_weights(ascent.ensemble, perturbation)
            stalled_query_count = 0
        if first_outcome and not attempt_index:
            outcome = first_outcome
        else:
            outcome = yield from ascent.advance_and_query(perturbation, schedule.gradients_per_query)
        stalled_query_count = 0 if outcome.loss < best_outcome.loss else stalled_query_count + 1
        if outcome.loss <= best_outcome.loss:
            best_outcome, best_delta = outcome, perturbation.read_delta()
        has_visible_score = problem.threat.access.has_scores and outcome.rank is not None
        if has_visible_score and stalled_query_count == schedule.max_stalled_queries:
            break
        if outcome.met and problem.threat.ball.is_minimizing:
            break
    perturbation.replace_delta(best_delta)
    return best_outcome


def _expand_until_adversarial(ascent: GradientAscent, perturbation: Perturbation) -> Steps[Outcome | None]:
    """Continue the ascent at increasing radii, and return the first adversarial outcome, or None.

    The result is much closer to the clean image than an initial image or adversarial random noise is.
    """
    for growth_factor in ascent.ensemble.schedule.radius_growth_factors:
        ascent = GradientAscent(
            ascent.ensemble, min(growth_factor * ascent.radius, MAX_LEVEL), growth_factor * ascent.delta
        )
        outcome = yield from ascent.advance_and_query(perturbation, ascent.ensemble.schedule.gradients_per_query)
        if outcome.met:
            return outcome
    return None


def _search_along_gradients(ensemble: SurrogateEnsemble, objective: Objective, rng: np.random.Generator) -> Search:
    """Step along one surrogate's gradient in a random window. Surrogates are sampled by their recent improvement."""
    perturbation, problem = objective.perturbation, objective.problem
    member_sampler = BanditSampler(ensemble.members, _REWARD_DECAY)
    step_sampler = BanditSampler(_STEP_FRACTIONS, _REWARD_DECAY)
    side_sampler = BanditSampler(_SIDE_FRACTIONS, _REWARD_DECAY)
    while True:
        member = member_sampler.sample_choice(rng)
        direction = yield from run_in_background(
            functools.partial(ensemble.compute_direction, member, perturbation.read_delta())
        )
        for _ in range(_WINDOWS_PER_GRADIENT):
            side_fraction = side_sampler.sample_choice(rng)
            window = (
                FULL_WINDOW
                if side_fraction == 1
                else make_window(problem.shape, side_fraction, rng.uniform(*_CENTER_RANGE, 2))
            )
            window_direction = direction[window]
            if problem.metric.is_per_pixel:
                step = window_direction / (abs(window_direction).mean() or 1) / side_fraction**0.5
            else:
                step = normalize_l2(window_direction) * (_L2_WINDOW_STEP * math.sqrt(direction.size * side_fraction))
            step = step * np.float32(step_sampler.sample_choice(rng) * perturbation.radius)
            perturbation.write_delta(window, perturbation.read_delta(window) + step)
            result = yield from objective.evaluate_edit()
            for sampler in (member_sampler, step_sampler, side_sampler):
                sampler.record_reward(result.accepted_improvement)
            if result.is_accepted:
                ensemble.record_contribution([member])
                ensemble.record_outcome(objective.outcome)
