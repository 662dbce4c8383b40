"""Implements `--eps min` for a fixed-radius attack by rerunning it at different radii."""

import math
from collections.abc import Callable

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.common.driver import run_until
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search, Steps
from blindprobe.threat.goal import Outcome

SearchFactory = Callable[[Problem, np.random.Generator], Search]

_LEVEL_SIZE = 1 / MAX_LEVEL
_INITIAL_RADIUS_LEVELS = 16  # first radius, as the perturbation of each value in 8-bit levels
_RADII_PER_BUDGET = 5  # until the first success, each radius gets the budget divided by this
_SHRINK_FACTOR = 0.75


def search_min_radius(search: SearchFactory, problem: Problem, rng: np.random.Generator) -> Search:
    """Double the radius until `search` succeeds, then rerun it at 3/4 of the smallest adversarial distance so far."""
    max_radius = problem.metric.compute_size_of_ones(problem.pixels.size)
    radius = _INITIAL_RADIUS_LEVELS * _LEVEL_SIZE * max_radius
    max_queries = problem.planned_budget / _RADII_PER_BUDGET
    min_distance = math.inf
    while math.isinf(min_distance):
        min_distance = yield from _run_until_success(search, problem.with_eps(radius), rng, max_queries)
        radius = min(2 * radius, max_radius)
    min_radius = _LEVEL_SIZE if problem.is_quantized else 0.0
    while not problem.is_quantized or min_distance > min_radius:
        radius = max(_SHRINK_FACTOR * min_distance, min_radius)
        distance = yield from _run_until_success(search, problem.with_eps(radius), rng, math.inf)
        min_distance = min(min_distance, distance)
    return "no smaller 8-bit perturbation exists"


def _run_until_success(
    search: SearchFactory, problem: Problem, rng: np.random.Generator, max_queries: float
) -> Steps[float]:
    """Return the distance of the first adversarial example in the ball, or infinity if `max_queries` find none."""
    query_limit = problem.log.spent + max_queries
    distance = math.inf

    def should_stop(candidates: Array, outcomes: list[Outcome]) -> bool:
        nonlocal distance
        adversarial_images = [
            image
            for image, outcome in zip(candidates, outcomes, strict=True)
            if problem.is_confidently_adversarial(outcome)
        ]
        distances = map(problem.distance, adversarial_images)
        distance = min(filter(problem.threat.ball.contains_distance, distances), default=math.inf)
        return math.isfinite(distance) or problem.log.spent >= query_limit

    reason = yield from run_until(search(problem, rng), should_stop)
    if reason is not None:
        # A search that always gives up immediately would loop forever. A query of the clean image uses no budget, and
        # lets the engine detect the loop.
        yield problem.pixels[None]
    return distance
