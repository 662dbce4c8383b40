"""A perturbation that can be edited one window at a time, and rendered at any radius.

Perturbations and radii are in 8-bit levels. The radius is the maximum absolute value in linf, and the root mean square
in l2.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, compute_l2_norm
from blindprobe.attacks.common.dither import Dither
from blindprobe.attacks.problem import Problem
from blindprobe.threat.norms import RADIUS_SAFETY_FACTOR, compute_level_bounds

Window = tuple[slice, slice]
FULL_WINDOW: Window = (slice(None), slice(None))

# Parameters of the linf representation.
_STEPS_PER_LEVEL = 256  # the linf radius is rounded down to a multiple of 1/256 of an 8-bit level
_SATURATION_FRACTION = 0.999  # a value above this fraction of the radius is on the surface of the ball
_SATURATION_OFFSET = 2 * MAX_LEVEL
# Parameters of the l2 rescaling.
_THRESHOLD_JITTER = 0.4  # width of the uniform noise added to each rounding threshold, in 8-bit levels
# The norm ratio is the norm of the quantized perturbation divided by the maximum norm. The perturbation is rescaled
# towards the nominal ratio until its ratio is between this minimum and 1.
_MIN_ACCEPTED_NORM_RATIO = 0.985
_NOMINAL_NORM_RATIO = 0.995
_MAX_RESCALE_ATTEMPTS = 5  # after this many attempts, any norm ratio up to 1 is accepted
_MIN_ASSUMED_NORM_RATIO = 0.5  # clamps the measured norm ratio, so one attempt at most doubles the scale
_MAX_SCALE_CORRECTION = 4.0


def make_window(shape: tuple[int, ...], side_fraction: float, center: Array) -> Window:
    """Return a square window with `side_fraction` of the image's side, shifted to fit inside the image.

    `center` is (row, column), as fractions of the height and width.
    """
    side = max(round(side_fraction * math.sqrt(shape[0] * shape[1])), 1)

    def make_slice(center_fraction: float, size: int) -> slice:
        start = max(min(round(center_fraction * size - side / 2), size - side), 0)
        return slice(start, min(start + side, size))

    return make_slice(center[0], shape[0]), make_slice(center[1], shape[1])


class Perturbation(ABC):
    """An editable perturbation, initially zero, with one level of undo. Each norm has its own representation."""

    initial_radius: ClassVar[float]  # starting radius under --eps min, in 8-bit levels
    _state: Array

    def __init__(self, problem: Problem, ball_radius: float) -> None:
        self.problem = problem
        self.ball_radius = ball_radius  # eps in 8-bit levels; 0 under --eps min
        self.radius = ball_radius or self.initial_radius
        self._clean_levels = problem.image * np.float32(MAX_LEVEL)
        self._undo_state: tuple[Window, Array] | None = None

    @staticmethod
    def create(problem: Problem, rng: np.random.Generator) -> Perturbation:
        """Return a zero perturbation of the subclass for the problem's norm."""
        return PERTURBATION_TYPES[problem.norm](problem, rng)

    @property
    def distance(self) -> float:
        """The radius, converted to the units of eps."""
        return self.radius / MAX_LEVEL * self.problem.metric.compute_size_of_ones(self._clean_levels.size)

    @property
    def has_integer_radius(self) -> bool:
        """Whether the distance of a rendered image is always an integer number of levels."""
        return self.problem.is_quantized and self.problem.metric.is_per_pixel

    @abstractmethod
    def render_image(self, radius: float) -> Array:
        """Return the perturbed image at `radius`, clipped and quantized as it will be sent."""

    @abstractmethod
    def read_delta(self, window: Window = FULL_WINDOW) -> Array:
        """Return the perturbation inside `window`, at the current radius."""

    def write_delta(self, window: Window, delta: Array) -> None:
        """Set the perturbation inside `window` to `delta`. It is pending until `commit_edit` or `undo_edit`."""
        self._undo_state = window, self._state[window].copy()
        self._state[window] = self._to_state(window, delta)

    def commit_edit(self) -> None:
        self._undo_state = None

    def undo_edit(self) -> None:
        """Revert the pending edit, if there is one."""
        if self._undo_state:
            window, state = self._undo_state
            self._state[window] = state
        self._undo_state = None

    def copy(self) -> Perturbation:
        clone = copy.copy(self)
        clone._state = self._state.copy()
        return clone

    def replace_delta(self, delta: Array) -> None:
        """Replace the entire perturbation with `delta`, and commit."""
        self.write_delta(FULL_WINDOW, delta)
        self.commit_edit()

    def reset_to_image(self, image: Array) -> None:
        """Set the perturbation to `image` minus the clean image, and the radius to the size of that difference."""
        delta = image * np.float32(MAX_LEVEL) - self._clean_levels
        self.radius = self._compute_radius(delta)
        self.replace_delta(delta)

    @abstractmethod
    def _compute_radius(self, delta: Array) -> float: ...

    @abstractmethod
    def _to_state(self, window: Window, delta: Array) -> Array: ...


class _LinfPerturbation(Perturbation):
    """The state is the unconstrained image, which is clipped to the radius when it is rendered."""

    initial_radius = 8.0

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        has_integer_eps = problem.is_quantized and not problem.threat.ball.is_minimizing
        super().__init__(problem, problem.threat.ball.eps_levels if has_integer_eps else problem.eps * MAX_LEVEL)
        thresholds = rng.integers(_STEPS_PER_LEVEL, size=problem.shape, dtype=np.uint8)
        self._dither = Dither(np.divide(_STEPS_PER_LEVEL - 1 - thresholds, _STEPS_PER_LEVEL, dtype=np.float32))
        self._state = problem.pixels.copy()
        self._bounds_radius = 0.0
        self._bounds = problem.pixels, problem.pixels

    def render_image(self, radius: float) -> Array:
        pixels = self.problem.pixels
        if not self.problem.is_quantized:
            return self._state.clip(pixels - radius / MAX_LEVEL, pixels + radius / MAX_LEVEL)
        if radius != self._bounds_radius:
            float32_radius = math.floor(radius * _STEPS_PER_LEVEL) / _STEPS_PER_LEVEL
            self._bounds = compute_level_bounds(pixels, self._dither.round_levels(float32_radius))
            self._bounds_radius = radius
        lower_bounds, upper_bounds = self._bounds
        image: Array = np.maximum(self._state, lower_bounds)
        return np.asarray(np.minimum(image, upper_bounds, out=image))

    def read_delta(self, window: Window = FULL_WINDOW) -> Array:
        levels = self._state[window] * np.float32(1 if self.problem.is_quantized else MAX_LEVEL)
        delta: Array = (levels - self._clean_levels[window]).clip(-self.radius, self.radius)
        return delta

    def _compute_radius(self, delta: Array) -> float:
        return round(self.problem.metric.size(delta), 3)  # removes float32 error from integer radii

    def _to_state(self, window: Window, delta: Array) -> Array:
        # Scale values at +-radius until they saturate the pixel range, so that clipping to any other radius also gives
        # +-radius.
        is_saturated = abs(delta) >= self.radius * _SATURATION_FRACTION
        # Fast path: every value saturates to 0 or 255.
        if is_saturated.all() and self.problem.is_quantized:
            return (delta > 0).view(np.uint8) * np.uint8(MAX_LEVEL)
        saturation_factor = np.float32(_SATURATION_OFFSET / self.radius)
        levels: Array = self._clean_levels[window] + delta * (is_saturated * saturation_factor + 1)
        levels.clip(0, MAX_LEVEL, out=levels)
        return np.asarray(np.rint(levels, out=levels) if self.problem.is_quantized else levels / MAX_LEVEL)


class _L2Perturbation(Perturbation):
    """The state is a direction, which is scaled until the clipped and quantized image has the requested radius."""

    initial_radius = 3.0

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._sqrt_size = math.sqrt(problem.pixels.size)
        super().__init__(problem, problem.eps * MAX_LEVEL / self._sqrt_size)
        # Jittered rounding thresholds let a uniform perturbation below one level change a fraction of the pixels,
        # instead of all or none. The rounding noise of a full `Dither` would account for much of the l2 norm.
        self._jittered_levels = (
            self._clean_levels + _THRESHOLD_JITTER * rng.random(problem.shape, dtype=np.float32) - _THRESHOLD_JITTER / 2
        )
        self._state = np.zeros(problem.shape, np.float32)
        self._state_norm = self._state_norm_before_edit = 0.0
        self._scale_correction = 1.0  # scale factor that compensated for clipping and quantization in the last image

    def write_delta(self, window: Window, delta: Array) -> None:
        super().write_delta(window, delta)
        self._state_norm_before_edit = self._state_norm
        self._state_norm = compute_l2_norm(self._state)

    def undo_edit(self) -> None:
        if self._undo_state:
            self._state_norm = self._state_norm_before_edit
        super().undo_edit()

    def render_image(self, radius: float) -> Array:
        max_norm = radius * self._sqrt_size * RADIUS_SAFETY_FACTOR
        scale = max_norm / (self._state_norm or 1.0)
        if not self.problem.is_quantized:
            return np.asarray(self.problem.image + self._state * np.float32(scale / MAX_LEVEL)).clip(0, 1)
        lower_bound, upper_bound = 0.0, math.inf  # bisection bounds on `_scale_correction`
        attempt_count = 0
        while True:
            attempt_count += 1
            image, norm = self._render_quantized_image(scale * self._scale_correction)
            norm_ratio = norm / max_norm
            is_past_max_attempts = attempt_count > _MAX_RESCALE_ATTEMPTS
            if norm_ratio > 1:
                upper_bound = self._scale_correction
            elif norm_ratio > _MIN_ACCEPTED_NORM_RATIO or is_past_max_attempts:
                return image
            else:
                lower_bound = self._scale_correction
            proposed_correction = min(
                self._scale_correction * _NOMINAL_NORM_RATIO / max(norm_ratio, _MIN_ASSUMED_NORM_RATIO),
                _MAX_SCALE_CORRECTION,
            )
            if lower_bound < proposed_correction < upper_bound or is_past_max_attempts:
                self._scale_correction = proposed_correction
            else:
                self._scale_correction = (lower_bound + min(upper_bound, _MAX_SCALE_CORRECTION)) / 2

    def read_delta(self, window: Window = FULL_WINDOW) -> Array:
        return self._state[window] * np.float32(self._get_levels_per_unit())

    def _render_quantized_image(self, scale: float) -> tuple[Array, float]:
        """Return the 8-bit image for `scale` times the state, and the l2 norm of its perturbation."""
        levels: Array = self._state * np.float32(scale)
        levels += self._jittered_levels
        np.rint(levels, out=levels).clip(0, MAX_LEVEL, out=levels)
        image = levels.astype(np.uint8)
        levels -= self._clean_levels
        return image, compute_l2_norm(levels)

    def _compute_radius(self, delta: Array) -> float:
        return compute_l2_norm(delta) / self._sqrt_size

    def _to_state(self, window: Window, delta: Array) -> Array:
        return delta / np.float32(self._get_levels_per_unit())

    def _get_levels_per_unit(self) -> float:
        return self.radius * self._sqrt_size / self._state_norm if self._state_norm else 1.0


PERTURBATION_TYPES: dict[str, type[_LinfPerturbation | _L2Perturbation]] = {
    "linf": _LinfPerturbation,
    "l2": _L2Perturbation,
}
