"""Targeted search that shrinks the perturbation from an initial image of the target class."""

import itertools
from dataclasses import replace

import numpy as np

from blindprobe.arrays import Array, to_unit_range
from blindprobe.attacks.auto.decision_gp_search import DecisionGpSearch
from blindprobe.attacks.auto.downsampled_grid import DownsampledGrid, is_small_image
from blindprobe.attacks.auto.local_refinement import refine_locally
from blindprobe.attacks.auto.objectives import (
    DecisionObjective,
    Objective,
    StallCriterion,
    TopKObjective,
    run_until_stalled,
)
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.auto.portfolio import PausableSearch
from blindprobe.attacks.common.driver import run_until
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search, Steps, ask
from blindprobe.threat.goal import Outcome

_TOP_K_STALL_CRITERION = StallCriterion(query_count=300, fraction=0.0)
_DECISION_STALL_CRITERION = StallCriterion(query_count=1000, fraction=0.0)
_DECISION_METHOD_NAME = "ripples on labels"
_REFINEMENT_QUERIES_BEFORE_GP = 150
# The GP search has stalled if the log radius does not decrease by `fraction` within `query_count` queries.
_GP_STALL_CRITERION = StallCriterion(query_count=300, fraction=0.02)
_INITIAL_LOG_RADIUS_STEP = 0.2  # first decrease of the log radius that `shrink_radius` tries


def search_from_initial_image(problem: Problem, warm_start: Objective | None, rng: np.random.Generator) -> Search:
    """Alternate between top-k and decision-based search, each from the smallest perturbation that is valid for it.

    Restarting from the initial image would take too many queries. Decision-based search requires an adversarial
    perturbation, so it does not adopt a top-k result in which the target class is listed but not the top label.
    """
    score_perturbation = _create_initial_perturbation(problem, rng)
    if warm_start and warm_start.perturbation.radius < score_perturbation.radius:
        score_perturbation = warm_start.perturbation
    decision_perturbation = score_perturbation.copy()
    while True:
        if problem.threat.access.has_scores:
            outcome = yield from _run_top_k_search(score_perturbation, rng)
            if outcome.met and score_perturbation.radius < decision_perturbation.radius:
                decision_perturbation = score_perturbation.copy()
        problem.log.method = _DECISION_METHOD_NAME
        objective = _make_decision_objective(decision_perturbation)
        yield from run_until_stalled(_run_decision_search(objective, rng), objective, _DECISION_STALL_CRITERION)
        if decision_perturbation.radius < score_perturbation.radius:
            score_perturbation = decision_perturbation.copy()


def create_initial_image_decision_search(problem: Problem, rng: np.random.Generator) -> PausableSearch:
    """Return a decision-based search from the initial image, for the portfolio."""
    objective = _make_decision_objective(_create_initial_perturbation(problem, rng))
    return PausableSearch(_DECISION_METHOD_NAME, _run_decision_search(objective, rng), problem, objective)


def _create_initial_perturbation(problem: Problem, rng: np.random.Generator) -> Perturbation:
    assert problem.start is not None
    perturbation = Perturbation.create(problem, rng)
    perturbation.reset_to_image(problem.start)
    return perturbation


def _run_top_k_search(perturbation: Perturbation, rng: np.random.Generator) -> Steps[Outcome]:
    """Shrink `perturbation` while the target class stays listed, and return its final outcome."""
    problem = perturbation.problem
    assert problem.start is not None
    problem.log.method = "ripples"
    outcome = yield from ask(perturbation.render_image(perturbation.radius))
    if outcome.rank is None:  # a stochastic victim may not list the target class again
        perturbation.reset_to_image(problem.start)
        outcome = yield from ask(perturbation.render_image(perturbation.radius))
    objective = TopKObjective(perturbation, outcome)
    yield from run_until_stalled(refine_locally(objective, rng), objective, _TOP_K_STALL_CRITERION)
    return objective.outcome


def _make_decision_objective(perturbation: Perturbation) -> DecisionObjective:
    """Return the decision-based objective for a `perturbation` that is known to be adversarial."""
    return DecisionObjective(perturbation, replace(perturbation.problem.clean, met=True))


def _run_decision_search(objective: DecisionObjective, rng: np.random.Generator) -> Search:
    """Run local refinement. On a small image, run the GP search after `_REFINEMENT_QUERIES_BEFORE_GP` queries."""
    problem, perturbation = objective.problem, objective.perturbation
    yield from objective.shrink_radius(_INITIAL_LOG_RADIUS_STEP)
    if is_small_image(problem):
        query_counter = itertools.count(1)
        yield from run_until(
            refine_locally(objective, rng), lambda *_: next(query_counter) >= _REFINEMENT_QUERIES_BEFORE_GP
        )
        perturbation.undo_edit()
        yield from _run_gp_until_stalled(objective, rng)
    return (yield from refine_locally(objective, rng))


def _run_gp_until_stalled(objective: DecisionObjective, rng: np.random.Generator) -> Steps[None]:
    """Run the decision-based GP search, and store each closer adversarial example in the objective's perturbation."""
    problem, perturbation = objective.problem, objective.perturbation
    gp_search = DecisionGpSearch.from_adversarial_image(
        DownsampledGrid.create(problem, rng), rng, perturbation.render_image(perturbation.radius)
    )
    best_value, stalled_query_count = gp_search.objective_value, 0

    def has_stalled(images: Array, outcomes: list[Outcome]) -> bool:
        nonlocal best_value, stalled_query_count
        problem.log.method = gp_search.name
        for image, outcome in zip(images, outcomes, strict=True):
            if outcome.met and problem.distance(image) < perturbation.distance:
                perturbation.reset_to_image(to_unit_range(image))
        stalled_query_count += len(outcomes)
        if gp_search.objective_value < best_value - _GP_STALL_CRITERION.fraction:
            objective.total_improvement += best_value - gp_search.objective_value
            best_value, stalled_query_count = gp_search.objective_value, 0
        return stalled_query_count >= _GP_STALL_CRITERION.query_count

    yield from run_until(gp_search.run_search(), has_stalled)
    problem.log.method = _DECISION_METHOD_NAME
