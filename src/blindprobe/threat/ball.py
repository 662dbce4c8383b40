"""The perturbation constraint: a norm ball of radius eps around the clean image."""

import math
from dataclasses import dataclass
from fractions import Fraction

from blindprobe.arrays import Array
from blindprobe.errors import UsageError
from blindprobe.threat.norms import Norm, floor_to_levels, get_norm

_DISTANCE_TOLERANCE = 1e-12  # the floating-point error by which a distance may exceed eps


@dataclass(frozen=True)
class Ball:
    norm: str  # a key of `NORMS`; `metric` is the corresponding `Norm`
    eps: float  # the radius, for pixels in [0, 1]; infinite under `--eps min`

    @classmethod
    def from_options(cls, norm: str, eps: str | float | None, *, is_quantized: bool) -> Ball:
        """Parse `--norm` and `--eps`. If pixels are 8-bit (`is_quantized`), `eps` must be at least one level."""
        metric = get_norm(norm)
        if eps == "min":
            return cls(norm, math.inf)
        try:
            radius = float(Fraction(metric.default_eps if eps is None else str(eps).replace(" ", "")))
        except ValueError, ZeroDivisionError, OverflowError:
            raise UsageError(f"--eps must be a fraction such as 8/255, a decimal, or min, got {eps!r}") from None
        ball = cls(norm, radius)
        if radius <= 0:
            raise UsageError(f"--eps must be above 0, got {eps}")
        metric.check_eps(radius, eps)
        if is_quantized and ball.eps_levels < 1:
            raise UsageError(
                f"--eps {eps} is under one grey level (1/255), so it allows no perturbation of an 8-bit image"
            )
        return ball

    @property
    def metric(self) -> Norm:
        return get_norm(self.norm)

    @property
    def is_minimizing(self) -> bool:
        """Whether the attack minimises the perturbation (`--eps min`) instead of respecting a fixed radius."""
        return math.isinf(self.eps)

    @property
    def eps_levels(self) -> int:
        """The maximum perturbation of one pixel value, in 8-bit levels."""
        return floor_to_levels(self.eps)

    def compute_distance(self, image: Array, clean_image: Array) -> float:
        """Return the norm of `image - clean_image` for pixels in [0, 1]. It is exact for two uint8 images."""
        return self.metric.compute_distance(image, clean_image)

    def contains_distance(self, distance: float) -> bool:
        return distance <= self.eps + _DISTANCE_TOLERANCE

    def __str__(self) -> str:
        if self.is_minimizing:
            return f"the smallest {self.norm} perturbation found"
        return f"{self.norm} {self.metric.format_eps(self.eps)}"
