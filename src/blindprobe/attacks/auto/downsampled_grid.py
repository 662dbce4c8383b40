"""Perturbations on a grid of bounded resolution, independent of the image size.

A perturbation is a row vector with one value per cell and channel. A direction is a perturbation of radius 1. As in
`Perturbation`, radii are in 8-bit levels: the maximum absolute value in linf, and the root mean square in l2.
"""

import itertools
import math
from abc import ABC, abstractmethod

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.problem import Problem
from blindprobe.threat.norms import RADIUS_SAFETY_FACTOR

_MAX_CELLS_PER_SIDE = 64
_MAX_VALUES_PER_BATCH = 2**22  # bounds memory: maximum N * H * W * C of one rendered batch
_THRESHOLD_LEVELS = 256  # number of distinct dither offsets; at 256, level + offset is exact in float32
_MIN_RMS = 1e-20
# Parameters of the l2 rescaling.
_THRESHOLD_JITTER = 0.4  # width of the uniform noise added to each rounding threshold, in 8-bit levels
# The norm ratio is the root mean square of the quantized perturbation divided by the radius. The perturbation is
# rescaled towards the nominal ratio until its ratio is between this minimum and 1.
_MIN_ACCEPTED_NORM_RATIO = 0.994
_NOMINAL_NORM_RATIO = 0.998
_MAX_RESCALE_ATTEMPTS = 8
_MIN_ASSUMED_NORM_RATIO = 0.5  # clamps the measured norm ratio, so one attempt at most doubles the scale


class DownsampledGrid(ABC):
    """Converts between perturbations on the grid and full-resolution images. Each norm has a subclass."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem = problem
        height, width, channel_count = problem.shape
        self.shape = min(height, _MAX_CELLS_PER_SIDE), min(width, _MAX_CELLS_PER_SIDE), channel_count
        self.size = math.prod(self.shape)
        self.max_batch_size = max(_MAX_VALUES_PER_BATCH // problem.pixels.size, 1)
        # The value of eps in 8-bit levels, or 0 under --eps min.
        self.ball_radius = problem.eps * MAX_LEVEL / problem.metric.compute_size_of_ones(problem.pixels.size)
        self._has_integer_radius = problem.is_quantized and problem.metric.is_per_pixel
        if self._has_integer_radius:
            self.ball_radius = round(self.ball_radius)
        self._cell_edges = [
            np.arange(self.shape[axis] + 1) * problem.shape[axis] // self.shape[axis] for axis in (0, 1)
        ]
        self._clean_levels = problem.pixels if problem.is_quantized else problem.pixels * np.float32(MAX_LEVEL)
        self._thresholds = rng.integers(_THRESHOLD_LEVELS, size=problem.shape, dtype=np.uint8)
        self.clean_cells = self.average_cells(self._clean_levels[None].astype(np.float32))[0]

    @staticmethod
    def create(problem: Problem, rng: np.random.Generator) -> DownsampledGrid:
        """Return the grid for the problem's norm."""
        return GRID_TYPES[problem.norm](problem, rng)

    def to_distance(self, radius: float) -> float:
        """Convert `radius` from 8-bit levels to the units of eps."""
        return radius / MAX_LEVEL * self.problem.metric.compute_size_of_ones(self._clean_levels.size)

    def round_radius_down(self, radius: float) -> float:
        """Return the largest radius, at most `radius`, that a quantized image can have."""
        return max(math.floor(radius), 1) if self._has_integer_radius else radius

    def compute_deltas(self, images: Array) -> Array:
        """Return the grid perturbations, (N, size), of `images` after quantization."""
        quantized_images = self.problem.threat.pixels.convert_images(images)
        return self.average_cells(
            quantized_images * np.float32(1 if self.problem.is_quantized else MAX_LEVEL) - self._clean_levels
        )

    def average_cells(self, images: Array) -> Array:
        """Return the mean of each cell, (N, size), for float32 `images` of shape (N, H, W, C)."""
        if not is_small_image(self.problem):
            rows, columns = self._cell_edges
            # Along the row axis, `reduceat` is eight times slower than these sums.
            row_sums = np.stack([images[:, top:bottom].sum(axis=1) for top, bottom in itertools.pairwise(rows)], axis=1)
            areas = np.outer(np.diff(rows), np.diff(columns)).astype(np.float32)
            images = np.add.reduceat(row_sums, columns[:-1], axis=2) / areas[..., None]
        return images.reshape(len(images), -1)

    def upsample_deltas(self, deltas: Array) -> Array:
        """Return `deltas` at full resolution, (N, H, W, C), constant within each cell."""
        images = deltas.reshape(-1, *self.shape)
        for axis in (2, 1):
            if images.shape[axis] < self._clean_levels.shape[axis - 1]:
                images = images.repeat(np.diff(self._cell_edges[axis - 1]), axis)
        return images

    def clip_to_pixel_range(self, deltas: Array) -> Array:
        """Clip `deltas` so that the perturbed cell means stay in [0, 255]."""
        return np.asarray(np.minimum(np.maximum(deltas, -self.clean_cells), MAX_LEVEL - self.clean_cells))

    def render_images(self, deltas: Array, radii: Array | None = None) -> tuple[Array, Array]:
        """Return the images to query, and their actual grid perturbations after clipping and quantization.

        If `radii` is given, `deltas` are directions, and each is scaled to reach its radius without exceeding it.
        """
        if radii is not None and self._has_integer_radius:
            scaled_deltas = deltas * radii.astype(np.float32)[:, None]
            if np.array_equal(scaled_deltas, np.rint(scaled_deltas)):
                return self._render_integer_deltas(scaled_deltas)
        upsampled_deltas = self.upsample_deltas(deltas)
        if radii is None:
            scaled_deltas = self._quantize_and_clip_deltas(upsampled_deltas)
        else:
            scaled_deltas = self._scale_to_radii(upsampled_deltas, radii.astype(np.float32).reshape(-1, 1, 1, 1))
        levels = scaled_deltas + self._clean_levels
        images = levels.astype(np.uint8) if self.problem.is_quantized else levels / np.float32(MAX_LEVEL)
        return images, self.average_cells(scaled_deltas)

    @abstractmethod
    def compute_steepest_directions(self, gradients: Array) -> Array:
        """Return the direction of radius 1 that maximizes the dot product with each gradient."""

    @abstractmethod
    def _scale_to_radii(self, directions: Array, radii: Array) -> Array: ...

    @abstractmethod
    def _round_deltas(self, scaled_deltas: Array) -> Array: ...

    def _render_integer_deltas(self, scaled_deltas: Array) -> tuple[Array, Array]:
        """Fast path for the common linf case: no rounding is needed, and integer arithmetic halves the time."""
        levels = self.upsample_deltas(scaled_deltas.astype(np.int16))
        levels += self._clean_levels
        images = levels.clip(np.int16(0), np.int16(MAX_LEVEL), out=levels).astype(np.uint8)
        levels -= self._clean_levels
        return images, self.average_cells(levels.astype(np.float32))

    def _quantize_and_clip_deltas(self, scaled_deltas: Array) -> Array:
        levels: Array = self._clean_levels + (
            self._round_deltas(scaled_deltas) if self.problem.is_quantized else scaled_deltas
        )
        levels.clip(0, MAX_LEVEL, out=levels)
        levels -= self._clean_levels
        return levels


class _LinfGrid(DownsampledGrid):
    """The linf grid. Rounding is dithered, so that a fractional radius still affects the image."""

    def compute_steepest_directions(self, gradients: Array) -> Array:
        return np.copysign(np.float32(1), gradients)

    def _scale_to_radii(self, directions: Array, radii: Array) -> Array:
        return self._quantize_and_clip_deltas(directions * radii)

    def _round_deltas(self, scaled_deltas: Array) -> Array:
        return np.asarray(np.floor(scaled_deltas + self._thresholds / np.float32(_THRESHOLD_LEVELS)))


class _L2Grid(DownsampledGrid):
    """The l2 grid. Rounding thresholds are jittered only slightly, because rounding noise adds to the l2 norm."""

    def compute_steepest_directions(self, gradients: Array) -> Array:
        return gradients / compute_rms(gradients)[:, None]

    def _scale_to_radii(self, directions: Array, radii: Array) -> Array:
        """Search for the scale factors that compensate for the effect of clipping and quantization on the norm."""
        max_radii = radii.ravel() * np.float32(RADIUS_SAFETY_FACTOR)
        best_deltas = np.zeros_like(directions)
        scales, lower_bounds, upper_bounds = max_radii.copy(), np.zeros_like(max_radii), np.full_like(max_radii, np.inf)
        pending_indices = np.arange(len(max_radii))
        for _ in range(_MAX_RESCALE_ATTEMPTS):
            scaled_deltas = self._quantize_and_clip_deltas(
                directions[pending_indices] * scales[pending_indices, None, None, None]
            )
            norm_ratios = compute_rms(scaled_deltas) / max_radii[pending_indices]
            feasible_indices, infeasible_indices = pending_indices[norm_ratios <= 1], pending_indices[norm_ratios > 1]
            best_deltas[feasible_indices] = scaled_deltas[norm_ratios <= 1]
            lower_bounds[feasible_indices], upper_bounds[infeasible_indices] = (
                scales[feasible_indices],
                scales[infeasible_indices],
            )
            scales[pending_indices] *= _NOMINAL_NORM_RATIO / np.maximum(norm_ratios, _MIN_ASSUMED_NORM_RATIO)
            is_bracketed = (lower_bounds < scales) & (scales < upper_bounds)
            scales = np.where(is_bracketed, scales, (lower_bounds + upper_bounds) / 2)
            pending_indices = pending_indices[(norm_ratios > 1) | (norm_ratios < _MIN_ACCEPTED_NORM_RATIO)]
            if not pending_indices.size:
                break
        return best_deltas

    def _round_deltas(self, scaled_deltas: Array) -> Array:
        return np.asarray(
            np.rint(
                scaled_deltas + (self._thresholds / np.float32(_THRESHOLD_LEVELS) - 0.5) * np.float32(_THRESHOLD_JITTER)
            )
        )


def is_small_image(problem: Problem) -> bool:
    """Return whether the image is small enough that each grid cell is one pixel."""
    return max(problem.shape[:2]) <= _MAX_CELLS_PER_SIDE


def compute_rms(deltas: Array) -> Array:
    """Return the root mean square of each of `deltas`, bounded away from 0."""
    rows = deltas.reshape(len(deltas), -1)
    return np.asarray(np.maximum(np.sqrt(np.vecdot(rows, rows) / rows.shape[1]), _MIN_RMS))


GRID_TYPES: dict[str, type[_LinfGrid | _L2Grid]] = {"linf": _LinfGrid, "l2": _L2Grid}
