"""Norms of perturbations, and projections onto their balls. To add a norm, subclass `Norm` and add it to `NORMS`.

Sizes are for pixels in [0, 1], unless they are stated to be in 8-bit levels.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, compute_l2_norm, normalize_l2, to_unit_range
from blindprobe.errors import UsageError
from blindprobe.formatting import format_number

RADIUS_SAFETY_FACTOR = 1 - 1e-5  # scales a radius so that float32 rounding error cannot exceed the original radius
_ROUNDING_VARIANCE = 1 / 12  # the variance of the quantisation error of one value, in squared levels
_MAX_SHRINK_FACTOR = 0.995  # each iteration of `_QuantizedL2Projection` reduces the scale by at least 0.5%


def floor_to_levels(eps: float) -> int:
    """Return `eps` in 8-bit levels, rounded down and limited to 255."""
    return math.floor(min(eps, 1.0) * MAX_LEVEL + 1e-9)


def compute_linf_bounds(pixels: Array, eps: float) -> tuple[Array, Array]:
    """Return the elementwise bounds of the valid images within linf distance `eps` of `pixels`, in its dtype."""
    if pixels.dtype != np.uint8:
        return (pixels - eps).clip(0), (pixels + eps).clip(None, 1)
    return compute_level_bounds(pixels, np.uint8(floor_to_levels(eps)))


def compute_level_bounds(pixels: Array, radius: Array | np.uint8) -> tuple[Array, Array]:
    """Return `pixels - radius` and `pixels + radius` in uint8, saturating at 0 and 255."""
    return np.maximum(pixels, radius) - radius, np.minimum(pixels, MAX_LEVEL - radius) + radius


class Projection(ABC):
    """The projection onto the ball around one clean image."""

    @abstractmethod
    def __call__(self, image: Array) -> Array:
        """Return the nearest float32 image to `image` that is still inside the ball after quantisation."""


class Norm(ABC):
    name: ClassVar[str]
    default_eps: ClassVar[str]
    # The norm bounds each value separately. A radius is then independent of the image size, is a multiple of 1/255
    # for 8-bit pixels, and is displayed in levels.
    is_per_pixel: ClassVar[bool] = False

    def check_eps(self, eps: float, option_value: object) -> None:  # noqa: B027 - most norms accept any positive eps
        """Raise `UsageError` if the positive `eps`, parsed from `option_value`, is invalid for this norm."""

    @abstractmethod
    def size(self, change: Array) -> float:
        """Return the norm of the perturbation `change`."""

    @abstractmethod
    def compute_size_in_levels(self, absolute_delta: Array) -> float:
        """Return the exact norm, in levels, of a perturbation with the uint8 magnitudes `absolute_delta`."""

    @abstractmethod
    def compute_size_of_ones(self, element_count: int) -> float:
        """Return the norm of a vector of `element_count` ones."""

    @abstractmethod
    def steepest(self, gradient: Array) -> Array:
        """Return the steepest ascent direction: the unit-norm vector with the largest dot product with `gradient`."""

    @abstractmethod
    def within(self, change: Array, radius: float) -> Array:
        """Return the projection of the perturbation `change` onto the ball of `radius` around zero."""

    @abstractmethod
    def create_projection(self, clean_image: Array, eps: float) -> Projection:
        """Return the projection onto the ball of radius `eps`. A uint8 `clean_image` selects 8-bit quantisation."""

    def compute_distance(self, image: Array, clean_image: Array) -> float:
        """Return the norm of `image - clean_image`. It is exact for two uint8 images."""
        if image.dtype == clean_image.dtype == np.uint8:
            return (
                self.compute_size_in_levels(np.maximum(image, clean_image) - np.minimum(image, clean_image)) / MAX_LEVEL
            )
        return self.size(np.subtract(to_unit_range(image), to_unit_range(clean_image), dtype=np.float64))

    def quantize_radius(self, eps: float) -> float:
        """Return the effective radius of the ball of radius `eps` for 8-bit images."""
        return eps

    def format_distance(self, distance: float | None) -> str:
        """Format `distance` for display, with three significant digits."""
        return format_number(distance)

    def format_eps(self, eps: float) -> str:
        """Format `eps` as a value of `--eps`. The result is stored, and compared when a run resumes."""
        return f"{eps:g}"


class Linf(Norm):
    """The maximum absolute value of the perturbation."""

    name = "linf"
    default_eps = "8/255"
    is_per_pixel = True

    def check_eps(self, eps: float, option_value: object) -> None:
        if eps >= 1:
            raise UsageError(
                f"--eps {option_value} allows any image, since pixels lie in [0, 1]; did you mean {eps:g}/255?"
            )

    def size(self, change: Array) -> float:
        return float(np.abs(change).max())

    def compute_size_in_levels(self, absolute_delta: Array) -> float:
        return int(absolute_delta.max())

    def compute_size_of_ones(self, element_count: int) -> float:
        return 1.0

    def steepest(self, gradient: Array) -> Array:
        return np.asarray(np.sign(gradient))

    def within(self, change: Array, radius: float) -> Array:
        return change.clip(-radius, radius)

    def create_projection(self, clean_image: Array, eps: float) -> Projection:
        return _LinfProjection(clean_image, eps)

    def quantize_radius(self, eps: float) -> float:
        return floor_to_levels(eps) / MAX_LEVEL

    def format_distance(self, distance: float | None) -> str:
        return f"{distance * MAX_LEVEL:.3g}/255" if distance else format_number(distance)

    def format_eps(self, eps: float) -> str:
        levels = floor_to_levels(eps)
        return f"{levels}/255" if math.isclose(eps * MAX_LEVEL, levels) else super().format_eps(eps)


class _LinfProjection(Projection):
    def __init__(self, clean_image: Array, eps: float) -> None:
        self._lower_bound, self._upper_bound = map(to_unit_range, compute_linf_bounds(clean_image, eps))

    def __call__(self, image: Array) -> Array:
        projected_image: Array = np.minimum(np.maximum(image, self._lower_bound, dtype=np.float32), self._upper_bound)
        return projected_image


class L2(Norm):
    """The Euclidean norm of the flattened perturbation."""

    name = "l2"
    default_eps = "5"

    def size(self, change: Array) -> float:
        return compute_l2_norm(change)

    def compute_size_in_levels(self, absolute_delta: Array) -> float:
        return math.sqrt(np.square(absolute_delta, dtype=np.uint16).sum(dtype=np.int64))

    def compute_size_of_ones(self, element_count: int) -> float:
        return math.sqrt(element_count)

    def steepest(self, gradient: Array) -> Array:
        return normalize_l2(gradient)

    def within(self, change: Array, radius: float) -> Array:
        delta_norm = compute_l2_norm(change)
        return change if delta_norm <= radius else change * (radius / delta_norm)

    def create_projection(self, clean_image: Array, eps: float) -> Projection:
        return (
            _QuantizedL2Projection(clean_image, eps)
            if clean_image.dtype == np.uint8
            else _L2Projection(clean_image, eps)
        )


class _L2Projection(Projection):
    def __init__(self, clean_image: Array, eps: float) -> None:
        self._clean_image, self._eps = to_unit_range(clean_image), eps

    def __call__(self, image: Array) -> Array:
        delta: Array = np.subtract(image, self._clean_image, dtype=np.float32)
        delta *= min(1.0, self._eps / (compute_l2_norm(delta) or 1.0))
        delta += self._clean_image
        return delta.clip(0, 1, out=delta)


class _QuantizedL2Projection(Projection):
    """Shrinks the perturbation until it is inside the ball after rounding to 8 bits, which can increase its norm."""

    def __init__(self, clean_image: Array, eps: float) -> None:
        clean_levels = clean_image.astype(np.float32)
        self._clean_image = to_unit_range(clean_image)
        self._min_delta, self._max_delta = -clean_levels, MAX_LEVEL - clean_levels
        self._radius_in_levels = eps * MAX_LEVEL * RADIUS_SAFETY_FACTOR

    def __call__(self, image: Array) -> Array:
        delta = np.subtract(image, self._clean_image, dtype=np.float32) * MAX_LEVEL
        scale = self._estimate_scale(delta)
        while True:
            rounded_delta = np.rint(delta * np.float32(scale))
            np.maximum(rounded_delta, self._min_delta, out=rounded_delta)
            np.minimum(rounded_delta, self._max_delta, out=rounded_delta)
            delta_norm = compute_l2_norm(rounded_delta)
            if delta_norm <= self._radius_in_levels:
                rounded_delta -= self._min_delta
                return to_unit_range(rounded_delta.astype(np.uint8))
            scale *= min(self._radius_in_levels / delta_norm, _MAX_SHRINK_FACTOR)

    def _estimate_scale(self, delta: Array) -> float:
        """Return the factor for `delta`, in levels, that reserves part of the squared radius for the rounding error."""
        squared_rounding_error = min(delta.size * _ROUNDING_VARIANCE, self._radius_in_levels**2 / 2)
        max_squared_norm = self._radius_in_levels**2 - squared_rounding_error
        delta_norm = compute_l2_norm(delta)
        return 1.0 if delta_norm**2 <= max_squared_norm else math.sqrt(max_squared_norm) / delta_norm


LINF = Linf()
NORMS: dict[str, Norm] = {norm.name: norm for norm in (LINF, L2())}


def get_norm(name: str) -> Norm:
    if name not in NORMS:
        raise UsageError(f"--norm must be {' or '.join(NORMS)}")
    return NORMS[name]


def format_distance(distance: float | None, norm: str) -> str:
    """Format `distance` for display, in the unit of the norm named `norm`."""
    return NORMS[norm].format_distance(distance)
