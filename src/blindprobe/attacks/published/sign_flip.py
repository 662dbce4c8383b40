"""Sign Flip: a decision-based attack that alternates between shrinking the linf radius and flipping random signs."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from blindprobe.arrays import Array
from blindprobe.attacks.common.boundary import (
    INITIALIZATION_FAILED_REASON,
    DecisionBoundary,
    get_grid_shape,
    sample_signs,
    upsample_cells,
)
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search

ADAPTATION_INTERVAL = 10  # steps between step-size adaptations
MIN_ALPHA = 1e-6  # a smaller step would vanish in float32, and the search would stall permanently
_INITIAL_TOLERANCE = 2**-10  # tolerance of the first bisection, as a fraction of the initial distance
_MIN_ACCEPTANCE_RATE, _MAX_ACCEPTANCE_RATE = 0.3, 0.7
_ALPHA_FACTOR = 1.5
# The probability that a cell is flipped.
_INITIAL_FLIP_PROBABILITY = 0.001
_FLIP_PROBABILITY_RANGE = (1e-4, 0.01)
_PROBABILITY_STEP_PER_FLIP = 1e-4
_PROBABILITY_STEP_PER_INTERVAL = 0.001


@dataclass(frozen=True)
class SignFlip(Attack):
    """Two moves per step, each accepted if it is adversarial, and each adapted to an acceptance rate of 30 to 70%.

    Shrink: add +-alpha at random, and clip to the radius minus alpha. Flip: negate each cell with a small probability,
    which an accepted flip lowers for the flipped cells and raises for the others.
    """

    needs = Needs(scores=False, minimises=True, start=True, norms=("linf",))
    paper = "Chen et al., Boosting Decision-based Black-box Adversarial Attacks with Random Sign Flip (2020)"

    alpha: float = 0.004  # initial radius decrement, for pixels in [0, 1]
    cell: int = 2  # side length of a cell, in pixels

    def __post_init__(self) -> None:
        self.require(self.alpha > 0, f"alpha must be above 0, not {self.alpha}")
        self.require(self.cell >= 1, f"cell must be at least 1, not {self.cell}")

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        boundary = DecisionBoundary(problem, rng)
        delta = yield from boundary.find_initial_perturbation()
        if delta is None:
            return INITIALIZATION_FAILED_REASON
        delta = yield from boundary.shrink_to_boundary(delta, boundary.compute_norm(delta) * _INITIAL_TOLERANCE)
        height, width, _ = problem.shape
        grid_shape = get_grid_shape(problem.shape, self.cell)
        radius = boundary.compute_norm(delta)
        alpha = self.alpha
        flip_probabilities = np.full(grid_shape, _INITIAL_FLIP_PROBABILITY, np.float32)
        while True:
            shrink_count = flip_count = 0
            for _ in range(ADAPTATION_INTERVAL):
                alpha = min(max(alpha, MIN_ALPHA), radius / 2)
                candidate = delta + alpha * _resize_bilinear(sample_signs(rng, grid_shape), height, width)
                candidate.clip(alpha - radius, radius - alpha, out=candidate)
                if (yield from boundary.is_adversarial(candidate)):
                    delta = candidate
                    radius -= alpha
                    shrink_count += 1

                signs = _sample_flips(flip_probabilities, rng)
                candidate = delta * upsample_cells(signs, self.cell, problem.shape)
                if (yield from boundary.is_adversarial(candidate)):
                    delta = candidate
                    flip_probabilities = (flip_probabilities + _PROBABILITY_STEP_PER_FLIP * signs).clip(
                        *_FLIP_PROBABILITY_RANGE
                    )
                    flip_count += 1
            alpha *= _ALPHA_FACTOR ** _get_adjustment_sign(shrink_count)
            flip_probabilities = (
                flip_probabilities + _PROBABILITY_STEP_PER_INTERVAL * _get_adjustment_sign(flip_count)
            ).clip(*_FLIP_PROBABILITY_RANGE)


def _sample_flips(flip_probabilities: Array, rng: np.random.Generator) -> Array:
    """Return -1 for the cells to flip, of which there is at least one, and 1 for the rest."""
    is_flipped = rng.random(flip_probabilities.shape, dtype=np.float32) < flip_probabilities
    # On a small image the sample often flips no cell, so flip one at random.
    if not is_flipped.any():
        is_flipped.flat[rng.integers(is_flipped.size)] = True
    return np.subtract(0.5, is_flipped, dtype=np.float32) * 2


def _get_adjustment_sign(accepted_count: int) -> int:
    """Return 1 to enlarge a move, -1 to reduce it or 0, given how many were accepted in the last interval."""
    if accepted_count / ADAPTATION_INTERVAL > _MAX_ACCEPTANCE_RATE:
        return 1
    return -1 if accepted_count / ADAPTATION_INTERVAL < _MIN_ACCEPTANCE_RATE else 0


def _resize_bilinear(cells: Array, height: int, width: int) -> Array:
    planes = (Image.fromarray(plane) for plane in cells.transpose(2, 0, 1))
    return np.stack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes], -1)
