"""Building blocks of decision-based (hard-label) attacks.

They operate on a perturbation `delta`: a float32 (H, W, C) array that is added to the clean image in [0, 1].
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, normalize_l2, to_unit_range
from blindprobe.attacks.common.dither import Dither
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps, ask

MAX_INITIALIZATION_ATTEMPTS = 200
INITIALIZATION_FAILED_REASON = (
    f"none of {MAX_INITIALIZATION_ATTEMPTS} noise images was adversarial, so the search has no starting point"
)
MAX_BISECTION_STEPS = 24  # the precision of float32, in bits
_ATTEMPTS_PER_CELL_SIZE = 5
_PROBE_BATCH_SIZE = 10
_DITHER_RANGE = (0.001, 0.999)  # excludes 0 and 1, so that float32 error cannot alter an integer perturbation
_ROUND_TO_NEAREST_OFFSET = 0.5


class DecisionBoundary:
    """Queries and searches the boundary of the adversarial region of one problem."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, self.rng = problem, rng
        is_dithered = problem.is_quantized and problem.metric.is_per_pixel
        offsets = rng.uniform(*_DITHER_RANGE, problem.shape) if is_dithered else _ROUND_TO_NEAREST_OFFSET
        self._dither = Dither(np.add(problem.pixels, offsets, dtype=np.float32))  # the offsets include the clean image

    def render_image(self, delta: Array) -> Array:
        """Return the clean image plus `delta`, clipped and quantized as it will be sent."""
        if not self.problem.is_quantized:
            return (self.problem.image + delta).clip(0, 1)
        return self._dither.round_levels(delta * MAX_LEVEL)

    def is_adversarial(self, delta: Array) -> Steps[bool]:
        """Query the clean image plus `delta`, and return whether the response meets the goal."""
        outcome = yield from ask(self.render_image(delta))
        return outcome.met

    def compute_norm(self, delta: Array) -> float:
        return self.problem.metric.size(delta)

    def clip_to_pixel_range(self, delta: Array) -> Array:
        """Return `delta` clipped so that the perturbed image stays in [0, 1]."""
        clipped_delta: Array = (self.problem.image + delta).clip(0, 1) - self.problem.image
        return clipped_delta

    def get_tolerance(self, published_tolerance: float) -> float:
        """Return the tolerance for bisecting the radius: `published_tolerance` on floats, else one level in l2."""
        if not self.problem.is_quantized:
            return published_tolerance
        if self.problem.metric.is_per_pixel:
            return 1 / MAX_LEVEL / math.sqrt(self.problem.pixels.size)
        return 1 / MAX_LEVEL

    def find_initial_perturbation(self) -> Steps[Array | None]:
        """Return an adversarial perturbation, to the initial image or else to uniform noise. None if none is found.

        A model may assign the clean label to all high-frequency noise, so later attempts use larger constant cells.
        """
        problem = self.problem
        if problem.start is not None:
            return problem.start - problem.image
        cell_size_count = max(problem.shape[:2]).bit_length()  # the number of powers of two up to the longer side
        for attempt_index in range(MAX_INITIALIZATION_ATTEMPTS):
            cell_size = 2 ** (attempt_index // _ATTEMPTS_PER_CELL_SIZE % cell_size_count)
            cells = self.rng.random(get_grid_shape(problem.shape, cell_size), dtype=np.float32)
            delta: Array = upsample_cells(cells, cell_size, problem.shape) - problem.image
            if (yield from self.is_adversarial(delta)):
                return delta
        return None

    def bisect_path(
        self, path: Callable[[float], Array], adversarial_end: float, benign_end: float, tolerance: float
    ) -> Steps[float]:
        """Return the value nearest to `benign_end` for which the perturbation `path(value)` was adversarial."""
        for _ in range(MAX_BISECTION_STEPS):
            if abs(adversarial_end - benign_end) <= tolerance:
                break
            midpoint = (adversarial_end + benign_end) / 2
            if (yield from self.is_adversarial(path(midpoint))):
                adversarial_end = midpoint
            else:
                benign_end = midpoint
        return adversarial_end

    def find_min_radius(self, path: Callable[[float], Array], radius: float, tolerance: float) -> Steps[float]:
        """Bisect for the smallest radius at which `path` is adversarial, given that `path(radius)` is.

        On 8-bit pixels the first query is at exactly eps, which bisection could miss because of quantization.
        """
        problem, benign_end = self.problem, 0.0
        if problem.is_quantized and 0 < problem.eps < radius:
            projected_image = problem.project(problem.image + path(problem.eps))
            outcome = yield from ask(projected_image)
            if not outcome.met:
                benign_end = problem.eps
        return (yield from self.bisect_path(path, radius, benign_end, tolerance))

    def shrink_to_boundary(self, delta: Array, tolerance: float) -> Steps[Array]:
        """Shrink an adversarial `delta` to the decision boundary: by clipping in linf, and by scaling in l2."""
        project_to_radius = functools.partial(self.problem.metric.within, delta)
        radius = yield from self.find_min_radius(project_to_radius, self.compute_norm(delta), tolerance)
        return project_to_radius(radius)

    def estimate_normal(
        self, delta: Array, sample_probe: Callable[[], Array], probe_count: int, *, should_subtract_baseline: bool
    ) -> Steps[Array]:
        """Estimate the boundary's unit normal at `delta` as the sum of `probe_count` probes, signed by decision.

        Each probe is counted as it was sent, after clipping and quantization. `should_subtract_baseline` subtracts the
        mean sign, which reduces variance.
        """
        center = self.render_image(delta)
        float_center = to_unit_range(center)
        convert = self.problem.threat.pixels.convert_images
        sum_dtype = np.int32 if self.problem.is_quantized else np.float64
        # Row 0 sums the non-adversarial probes, and row 1 the adversarial ones.
        probe_sums = np.zeros((2, *center.shape), sum_dtype)
        adversarial_count = 0
        for offset in range(0, probe_count, _PROBE_BATCH_SIZE):
            batch_size = min(_PROBE_BATCH_SIZE, probe_count - offset)
            probes = np.stack([convert(float_center + sample_probe()) for _ in range(batch_size)])
            outcomes = yield probes
            for probe, outcome in zip(probes, outcomes, strict=True):
                probe_sums[int(outcome.met)] += probe
                adversarial_count += outcome.met
        probe_counts: Array = np.array([probe_count - adversarial_count, adversarial_count], sum_dtype)
        benign_sum, adversarial_sum = (probe_sums - np.multiply.outer(probe_counts, center)).astype(np.float32)
        mean_sign = (
            2 * adversarial_count / probe_count - 1
            if should_subtract_baseline and 0 < adversarial_count < probe_count
            else 0.0
        )
        return normalize_l2((1 - mean_sign) * adversarial_sum - (1 + mean_sign) * benign_sum)


def sample_signs(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return float32 Rademacher noise: -1 or 1 with equal probability."""
    half_signs: Array = np.subtract(rng.integers(2, size=shape, dtype=bool), 0.5, dtype=np.float32)
    return half_signs * 2


def get_grid_shape(shape: tuple[int, int, int], cell_size: int) -> tuple[int, int, int]:
    """Return the shape of the grid of square cells, `cell_size` pixels wide, that covers an image of `shape`."""
    height, width, channel_count = shape
    return math.ceil(height / cell_size), math.ceil(width / cell_size), channel_count


def upsample_cells(cells: Array, cell_size: int, shape: tuple[int, int, int]) -> Array:
    """Repeat each value over a square of side `cell_size`, and crop the result to `shape`."""
    return cells.repeat(cell_size, 0).repeat(cell_size, 1)[: shape[0], : shape[1]]


def iter_blocks(shape: tuple[int, int, int]) -> Iterator[Array]:
    """Yield the flat indices of the full image, then of its halves, and so on to single values, in CHW order."""
    flat_indices = np.arange(math.prod(shape)).reshape(shape).transpose(2, 0, 1).ravel()
    for level in range((len(flat_indices) - 1).bit_length() + 1):
        block_size = math.ceil(len(flat_indices) / 2**level)
        for offset in range(0, len(flat_indices), block_size):
            yield flat_indices[offset : offset + block_size]


def flip_block(signs: Array, block: Array) -> Array:
    """Return a copy of `signs` that is negated at the flat indices `block`."""
    flipped_signs = signs.copy()
    flipped_signs.ravel()[block] *= -1
    return flipped_signs
