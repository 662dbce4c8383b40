"""The feasible set of the white-box attack: valid images within eps of a clean image."""

import functools
import math

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_unit_range
from blindprobe.threat.ball import Ball
from blindprobe.threat.norms import RADIUS_SAFETY_FACTOR

_FLOAT32_ROUNDING_ERROR = 2.0**-22  # bounds the float32 rounding error of a perturbed pixel in [0, 1]
# Bisection interval for the factor that scales a perturbation before rounding. Rounding at most doubles a value, so
# the factor 0.5 always stays within eps. Only a nearly zero perturbation would need a factor above the upper bound.
_SCALE_BOUNDS = (0.5, 32.0)
_BISECTION_STEP_COUNT = 11
_TIE_BREAK_SPREAD = 0.05


class FeasibleRegion:
    """A perturbation `delta` is float32 with the image's shape, in units of 8-bit levels, and may be fractional."""

    def __init__(self, clean_image: Array, ball: Ball) -> None:
        self._clean_image, self._norm, self._is_quantized = clean_image, ball.metric, clean_image.dtype == np.uint8
        if self._is_quantized:
            self.radius = self._norm.quantize_radius(ball.eps) * MAX_LEVEL
        else:
            rounding_error = _FLOAT32_ROUNDING_ERROR * self._norm.compute_size_of_ones(clean_image.size)
            self.radius = max(ball.eps * RADIUS_SAFETY_FACTOR - rounding_error, 0) * MAX_LEVEL
        self._clean_levels = clean_image if self._is_quantized else clean_image * MAX_LEVEL

    def make_zero_perturbation(self) -> Array:
        return np.zeros(self._clean_image.shape, np.float32)

    def sample_perturbation(self, rng: np.random.Generator) -> Array:
        """Return uniform noise, scaled to the radius and projected."""
        noise = 2 * rng.random(self._clean_image.shape, np.float32) - 1
        return self.project_perturbation(noise * (self.radius / self._norm.size(noise)))

    def compute_steepest_direction(self, gradient: Array) -> Array:
        """Return the direction of steepest ascent for `gradient`, with norm 1."""
        max_magnitude = np.abs(gradient).max()  # rescaling prevents underflow in the squares of a tiny gradient
        return self._norm.steepest(gradient / (max_magnitude or 1))

    def project_perturbation(self, delta: Array) -> Array:
        """Clip `delta` to the valid pixel range, and project it onto the ball."""
        return self._norm.within(self._clip_to_pixel_range(delta), self.radius)

    def apply_perturbation(self, delta: Array) -> Array:
        """Return the clean image plus the projected `delta`, in the clean image's dtype."""
        if not self._is_quantized:
            return np.asarray(to_unit_range(self._clean_image) + delta / MAX_LEVEL).clip(0, 1)
        rounded_delta = np.rint(delta) if self._norm.is_per_pixel else self._quantize_perturbation(delta)
        return np.asarray((self._clean_image + rounded_delta).astype(np.uint8))

    def _clip_to_pixel_range(self, delta: Array) -> Array:
        clipped_delta: Array = delta + self._clean_levels
        clipped_delta.clip(0, MAX_LEVEL, out=clipped_delta)
        clipped_delta -= self._clean_levels
        return clipped_delta

    def _quantize_perturbation(self, delta: Array) -> Array:
        """Round `delta` at the largest scale that stays within the radius. Unscaled values below 0.5 round to 0."""
        delta = delta * _make_tie_break_factors(delta.shape)
        low_scale, high_scale = _SCALE_BOUNDS
        for _ in range(_BISECTION_STEP_COUNT):
            scale = math.sqrt(low_scale * high_scale)
            if self._norm.size(np.rint(delta * scale)) <= self.radius * RADIUS_SAFETY_FACTOR:
                low_scale = scale
            else:
                high_scale = scale
        return self._clip_to_pixel_range(np.rint(delta * low_scale))


@functools.lru_cache(maxsize=1)
def _make_tie_break_factors(shape: tuple[int, ...]) -> Array:
    """Return distinct factors near 1, so that equal perturbation values do not all round up at the same scale."""
    return np.linspace(1, 1 - _TIE_BREAK_SPREAD, math.prod(shape), dtype=np.float32).reshape(shape)
