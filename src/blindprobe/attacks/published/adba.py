"""ADBA: the sign search of RayS, with approximate comparisons in place of exact bisections."""

from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.common.boundary import DecisionBoundary, flip_block, iter_blocks
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search, Steps
from blindprobe.threat.model import ThreatModel

MAX_COMPARISON_ROUNDS = 8
MIN_COMPARISON_ROUNDS = 5  # bisection rounds before a comparison may end in a tie
TIE_TOLERANCE = 0.0002  # radii that differ by at most this are tied

# The authors' fitted distribution of a candidate direction's boundary distance, as a fraction of the current radius.
_RADIUS_FRACTIONS = np.linspace(0, 1, 4097)
_BOUNDARY_CDF = np.cumsum(0.0313 / (1.134 - _RADIUS_FRACTIONS) ** 3.066 + 0.168)


@dataclass(frozen=True)
class Adba(Attack):
    """Flip each half of a block of signs, and search for a radius at which only one of the two is adversarial."""

    needs = Needs(scores=False, minimises=True, norms=("linf",), goals=("untargeted", "evict", "below"))
    paper = "Wang et al., ADBA: Approximation Decision Boundary Approach for Black-Box Adversarial Attacks (2025)"

    median: bool = True  # ADBA-md: query at the median of the fitted distribution, not at the midpoint

    def step_cost(self, threat: ThreatModel) -> int:
        return 2

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        boundary = DecisionBoundary(problem, rng)
        signs, radius = np.ones(problem.shape, np.float32), 1.0
        while True:
            previous_radius = radius
            for block in iter_blocks(problem.shape):
                directions = [flip_block(signs, half_block) for half_block in np.array_split(block, 2)]
                adversarial_directions = yield from _filter_adversarial_directions(boundary, directions, radius)
                if adversarial_directions:
                    signs, radius = yield from self._compare_directions(boundary, adversarial_directions, radius)
            if radius == previous_radius:
                return "no block flip is adversarial at a smaller radius"

    def _compare_directions(
        self, boundary: DecisionBoundary, directions: list[Array], radius: float
    ) -> Steps[tuple[Array, float]]:
        """Return the better of `directions`, all adversarial at `radius`, and its smallest known adversarial radius."""
        lower_bound, upper_bound = 0.0, radius
        for round_index in range(MAX_COMPARISON_ROUNDS):
            is_tied = round_index >= MIN_COMPARISON_ROUNDS and upper_bound - lower_bound <= TIE_TOLERANCE
            if len(directions) == 1 or is_tied or upper_bound == 0:
                break
            query_radius = (
                radius * _compute_median_fraction(lower_bound / radius, upper_bound / radius)
                if self.median
                else (lower_bound + upper_bound) / 2
            )
            adversarial_directions = yield from _filter_adversarial_directions(boundary, directions, query_radius)
            if adversarial_directions:
                directions, upper_bound = adversarial_directions, query_radius
            else:
                lower_bound = query_radius
        return directions[0], upper_bound


def _filter_adversarial_directions(
    boundary: DecisionBoundary, directions: list[Array], radius: float
) -> Steps[list[Array]]:
    """Query each sign pattern in `directions` at `radius`, and return the adversarial ones."""
    outcomes = yield np.stack([boundary.render_image(signs * radius) for signs in directions])
    return [signs for signs, outcome in zip(directions, outcomes, strict=True) if outcome.met]


def _compute_median_fraction(lower_bound: float, upper_bound: float) -> float:
    """Return the median of the fitted distribution between two fractions of the current radius."""
    median_mass = np.interp([lower_bound, upper_bound], _RADIUS_FRACTIONS, _BOUNDARY_CDF).mean()
    return float(np.interp(median_mass, _BOUNDARY_CDF, _RADIUS_FRACTIONS))
