"""HopSkipJump: a decision-based attack that follows the estimated normal of the decision boundary."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, normalize_l2
from blindprobe.attacks.common.boundary import (
    INITIALIZATION_FAILED_REASON,
    MAX_BISECTION_STEPS,
    DecisionBoundary,
    sample_signs,
)
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search

MAX_PROBES = 10_000
_BLEND_TOLERANCE = 0.001  # tolerance of the initial bisection between noise and the clean image
_INITIAL_PROBE_SIZE = 0.1


@dataclass(frozen=True)
class _NormVariant:
    """The parts of the algorithm that depend on the norm."""

    theta_power: float  # the relative bisection tolerance is gamma / d ** theta_power, for an image of d values
    get_step_direction: Callable[[Array], Array]  # maps the unit normal to the step direction
    sample_noise: Callable[[np.random.Generator, tuple[int, ...]], Array]  # probe distribution on float pixels


_VARIANTS = {
    "linf": _NormVariant(2, np.sign, lambda rng, shape: rng.random(shape, dtype=np.float32) - 0.5),
    "l2": _NormVariant(1.5, lambda normal: normal, lambda rng, shape: rng.standard_normal(shape, dtype=np.float32)),
}


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """Iteration j bisects to the boundary, estimates its normal from `probes` * sqrt(j) queries, and steps along it.

    The step size is distance / sqrt(j), halved until the result is adversarial. Quantisation would remove the paper's
    probes, so on 8-bit pixels each probe moves every value up or down by `levels`.
    """

    needs = Needs(scores=False, minimises=True, start=True, norms=tuple(_VARIANTS))
    paper = "Chen, Jordan and Wainwright, HopSkipJumpAttack: A Query-Efficient Decision-Based Attack (2020)"

    probes: int = 100
    gamma: float = 1.0  # float pixels: scales the probes and the bisection's tolerance
    levels: int = 1  # 8-bit pixels: probe amplitude

    def __post_init__(self) -> None:
        self.require(self.probes >= 1, f"probes must be at least 1, not {self.probes}")
        self.require(self.gamma > 0, f"gamma must be above 0, not {self.gamma}")
        self.require(self.levels >= 1, f"levels must be at least 1, not {self.levels}")

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        boundary = DecisionBoundary(problem, rng)
        variant = _VARIANTS[problem.norm]
        value_count = problem.pixels.size
        delta = yield from boundary.find_initial_perturbation()
        if delta is None:
            return INITIALIZATION_FAILED_REASON
        if problem.start is None:
            blend_factor = yield from boundary.bisect_path(partial(np.multiply, delta), 1.0, 0.0, _BLEND_TOLERANCE)
            delta = delta * blend_factor
        theta = self.gamma / value_count**variant.theta_power
        iteration = 0
        while True:
            iteration += 1
            distance = boundary.compute_norm(delta)
            tolerance = boundary.get_tolerance(theta * distance)
            delta = yield from boundary.shrink_to_boundary(delta, tolerance)
            probe_size = _INITIAL_PROBE_SIZE if iteration == 1 else self.gamma * distance / value_count
            sample_probe = partial(self._sample_probe, problem, rng, probe_size)
            probe_count = min(int(self.probes * math.sqrt(iteration)), MAX_PROBES)
            normal = yield from boundary.estimate_normal(
                delta, sample_probe, probe_count, should_subtract_baseline=True
            )
            step = variant.get_step_direction(normal) * (boundary.compute_norm(delta) / math.sqrt(iteration))
            for _ in range(MAX_BISECTION_STEPS):
                candidate = boundary.clip_to_pixel_range(delta + step)
                if (yield from boundary.is_adversarial(candidate)):
                    delta = candidate
                    break
                step /= 2
                if boundary.compute_norm(step) < tolerance:
                    break

    def _sample_probe(self, problem: Problem, rng: np.random.Generator, size: float) -> Array:
        if problem.is_quantized:
            return sample_signs(rng, problem.shape) * (self.levels / MAX_LEVEL)
        return size * normalize_l2(_VARIANTS[problem.norm].sample_noise(rng, problem.shape))
