"""CGBA: a decision-based attack that searches the boundary along a semicircle on which the distance decreases."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, compute_l2_norm, normalize_l2
from blindprobe.attacks.common.base_attacks import SpaceAttack
from blindprobe.attacks.common.boundary import INITIALIZATION_FAILED_REASON, MAX_BISECTION_STEPS, DecisionBoundary
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Needs, Search, Steps

PIXEL_STD = 0.226  # the paper states its sizes for images divided by ImageNet's standard deviation
TOLERANCE = 1e-4 * PIXEL_STD
NOISE_STEP, MAX_NOISE_ATTEMPTS = 0.02, 50
_FREQUENCY_DIVISOR = 4  # probes use the lowest 1/4 of the frequencies along each side
_MIN_FREQUENCY_COUNT = 16


@dataclass(frozen=True)
class Cgba(SpaceAttack):
    """Iteration j estimates the boundary's normal from `probes` * sqrt(j) low-frequency queries.

    It then moves along the semicircle from the boundary point to the clean image, on the side of the normal. An
    untargeted search moves to where the semicircle crosses the boundary. A targeted one (CGBA-H) moves along a short
    arc, and then radially inwards. Quantisation would remove the paper's probes, so on 8-bit pixels their root mean
    square is `levels`.
    """

    needs = Needs(scores=False, minimises=True, start=True, norms=("l2",))
    paper = "Reza et al., CGBA: Curvature-aware Geometric Black-box Attack (2023)"

    space: str = "dct"
    probes: int = 30
    sigma: float = 2e-4 * PIXEL_STD  # float pixels: standard deviation of each coefficient of a probe
    levels: float = 1.0  # 8-bit pixels: root mean square of a probe

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("probes", "sigma", "levels")

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        boundary = DecisionBoundary(problem, rng)
        tolerance = boundary.get_tolerance(TOLERANCE)
        sample_probe = self._make_probe_sampler(problem, rng)
        delta = yield from _find_initial_perturbation(boundary)
        if delta is None:
            return INITIALIZATION_FAILED_REASON
        delta = yield from boundary.shrink_to_boundary(delta, tolerance)
        move_along_boundary = _rotate_and_shrink_delta if problem.is_targeted else _find_boundary_crossing
        iteration = 0
        while compute_l2_norm(delta) > 0:
            iteration += 1
            probe_count = int(self.probes * math.sqrt(iteration))
            normal = yield from boundary.estimate_normal(
                delta, sample_probe, probe_count, should_subtract_baseline=False
            )
            next_delta = yield from move_along_boundary(boundary, delta, normal, tolerance)
            delta = boundary.clip_to_pixel_range(next_delta)
        return "the clean image itself was adversarial"

    def _make_probe_sampler(self, problem: Problem, rng: np.random.Generator) -> Callable[[], Array]:
        row_count = max(problem.pixels.size // _FREQUENCY_DIVISOR**2, _MIN_FREQUENCY_COUNT**2 * problem.shape[2])
        space = self.make_search_space(problem, row_count)
        probe_rms = (
            self.levels / MAX_LEVEL if problem.is_quantized else self.sigma * math.sqrt(space.size / space.image_size)
        )
        return lambda: space.sample_noise(rng, 1, probe_rms)[0]


def _find_initial_perturbation(boundary: DecisionBoundary) -> Steps[Array | None]:
    """Return an adversarial perturbation or None. Without an initial image, first try increasing Gaussian noise."""
    problem = boundary.problem
    if problem.start is None:
        for attempt in range(1, MAX_NOISE_ATTEMPTS + 1):
            noise = boundary.rng.standard_normal(problem.shape, dtype=np.float32)
            delta = boundary.clip_to_pixel_range(NOISE_STEP * attempt * noise)
            if (yield from boundary.is_adversarial(delta)):
                return delta
    return (yield from boundary.find_initial_perturbation())


def _find_boundary_crossing(boundary: DecisionBoundary, delta: Array, normal: Array, tolerance: float) -> Steps[Array]:
    """Return the point at which the semicircle crosses the boundary, or `delta` if no crossing is found."""
    path = _make_semicircle_path(delta, normal)
    for halving_count in range(1, MAX_BISECTION_STEPS):
        angle = math.pi / 2 * (1 - 2**-halving_count)
        if not (yield from boundary.is_adversarial(path(angle))):
            crossing_angle = yield from boundary.bisect_path(path, 0.0, angle, tolerance / compute_l2_norm(delta))
            return path(crossing_angle)
    return delta


def _rotate_and_shrink_delta(boundary: DecisionBoundary, delta: Array, normal: Array, tolerance: float) -> Steps[Array]:
    """CGBA-H: halve the angle along the semicircle until the point is adversarial, then bisect it radially."""
    path = _make_semicircle_path(delta, normal)
    angle = math.acos(np.clip((normal * normalize_l2(delta)).sum(), -1, 1))
    for _ in range(MAX_BISECTION_STEPS):
        angle /= 2
        if angle * compute_l2_norm(delta) < tolerance:
            break
        candidate = path(angle)
        if (yield from boundary.is_adversarial(candidate)):
            return (yield from boundary.shrink_to_boundary(candidate, tolerance))
    return delta


def _make_semicircle_path(delta: Array, normal: Array) -> Callable[[float], Array]:
    """Return the map from an angle to a point in the plane of `delta` and `normal`: `delta` at 0, zero at pi / 2."""
    radial_direction = normalize_l2(delta)
    tangent_vector = normalize_l2(normal - (normal * radial_direction).sum() * radial_direction) * compute_l2_norm(
        delta
    )
    return lambda angle: math.cos(angle) ** 2 * delta + math.cos(angle) * math.sin(angle) * tangent_vector
