"""RayS: a decision-based search over the vertices of the linf ball."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from blindprobe.attacks.common.boundary import DecisionBoundary, flip_block, iter_blocks
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search


@dataclass(frozen=True)
class Rays(Attack):
    """Flip progressively smaller blocks of a sign pattern, and accept flips that are adversarial at a smaller radius.

    A flip costs one query at the best radius so far, and a bisection if that query is adversarial.
    """

    needs = Needs(scores=False, minimises=True, norms=("linf",), goals=("untargeted", "evict", "below"))
    paper = "Chen and Gu, RayS: A Ray Searching Method for Hard-label Adversarial Attack (2020)"

    tolerance: float = 0.001  # bisection tolerance, as an l2 norm

    def __post_init__(self) -> None:
        self.require(self.tolerance > 0, f"tolerance must be above 0, not {self.tolerance}")

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        boundary = DecisionBoundary(problem, rng)
        signs, radius = np.ones(problem.shape, np.float32), math.inf
        tolerance = boundary.get_tolerance(self.tolerance / math.sqrt(signs.size))
        if (yield from boundary.is_adversarial(signs)):
            radius = yield from boundary.find_min_radius(partial(np.multiply, signs), 1.0, tolerance)
        while True:
            previous_radius = radius
            for block in iter_blocks(problem.shape):
                candidate = flip_block(signs, block)
                max_radius = min(radius, 1.0)
                if (yield from boundary.is_adversarial(candidate * max_radius)):
                    candidate_radius = yield from boundary.find_min_radius(
                        partial(np.multiply, candidate), max_radius, tolerance
                    )
                    if candidate_radius < radius:
                        signs, radius = candidate, candidate_radius
            if radius == previous_radius:
                return "no block flip is adversarial at a smaller radius"
