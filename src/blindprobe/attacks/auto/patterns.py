"""Texture patterns to which classifiers are sensitive, and the prior covariance of their effects.

At realistic eps, a network responds mostly to the energy of a texture, not to its phase. The orientation matters for
fine gray stripes and hardly at all for colored ones, and the two types act independently. Uniform tints and the image's
own high-frequency detail act linearly, so each is included with its negation.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.auto.perturbation import Window

Color = tuple[int, ...]  # +1 or -1 for each RGB channel
GRAY, GREEN, RED, BLUE = (1, 1, 1), (-1, 1, -1), (1, -1, -1), (-1, -1, 1)
REFERENCE_SIDE = 224


class _StripeSpec(NamedTuple):
    hue: Color
    period: float  # in pixels, on an image of `REFERENCE_SIDE`
    orientation_count: int
    effect_std: float  # prior standard deviation of the pattern's effect on the objective


_STRIPE_SPECS = (
    _StripeSpec(GRAY, 2.6, 8, 1.4),
    _StripeSpec(GRAY, 4, 6, 1.2),
    _StripeSpec(GRAY, 7, 4, 1.0),
    _StripeSpec(GRAY, 12, 4, 0.8),
    _StripeSpec(GREEN, 6, 2, 0.65),
    _StripeSpec(GREEN, 13, 3, 0.85),
    _StripeSpec(GREEN, 26, 3, 1.05),
    _StripeSpec(RED, 12, 2, 0.8),
    _StripeSpec(BLUE, 12, 2, 0.8),
)
_TINT_EFFECT_STDS = {GREEN: 1.0, RED: 0.7, BLUE: 0.7, GRAY: 0.3}
_DETAIL_EFFECT_STD = 0.9

# Stripe periods and the effects of tints are multiplied by (image side / REFERENCE_SIDE) ** exponent, with separate
# exponents for larger and smaller images. Periods up to the fixed period, in pixels, are not scaled.
_LARGE_IMAGE_EXPONENT, _LARGE_IMAGE_FIXED_PERIOD = 0.8, 3
_SMALL_IMAGE_EXPONENT, _SMALL_IMAGE_FIXED_PERIOD = 0.3, 5
_SMALL_IMAGE_TINT_EXPONENT = -0.3

# Parameters of the pattern that is the high-pass filtered image, normalized by its local contrast.
_DETAIL_KERNEL_SIZE = 3  # side of the box filter, in pixels
_CONTRAST_KERNEL_SIZE = 9
_MIN_CONTRAST = 0.3  # in 8-bit levels; added to the local contrast to avoid division by zero

# The correlation between the effects of two patterns.
_SAME_HUE_COSINE = 0.9  # two colors have the same hue if their absolute cosine exceeds this
_GRAY_COLOR_CORRELATION = 0.1
_DIFFERENT_COLOR_CORRELATION = 0.4
# The orientation correlation of gray stripes is the base value if they are orthogonal, and the sum if they are
# parallel.
_GRAY_BASE_CORRELATION, _GRAY_ALIGNED_CORRELATION = 0.45, 0.55
_ORIENTATION_LENGTH_SCALE = 0.35  # kernel length scale for the sine of the angle between two stripe patterns
_COLOR_ORIENTATION_CORRELATION = 0.85
_PERIOD_LENGTH_SCALE = 1.6  # kernel length scale for the log ratio of two stripe periods
_OPPOSITE_SIGN_CORRELATION = -0.4
_INDEPENDENT_VARIANCE = 0.2


@dataclass(frozen=True, eq=False)
class TexturePattern:
    """Sinusoidal stripes, a uniform tint if `period` is infinite, or the array `plane`, (H, W) or (H, W, C)."""

    color: Array
    effect_std: float = 1.0
    period: float = math.inf
    angle: float = 0.0
    phase: float = 0.0
    plane: Array | None = None

    @property
    def is_striped(self) -> bool:
        return math.isfinite(self.period)

    def render_window(self, window: Window, *, should_binarize: bool) -> Array:
        """Return float32 values that broadcast to `window`: of mean square about 1, or signs if `should_binarize`."""
        if self.plane is not None:
            plane = self.plane[window]
        elif not self.is_striped:
            return self.color
        else:
            plane = self._render_stripes(window)
        plane = np.sign(plane) if should_binarize else plane
        if plane.ndim == 3:
            return plane
        return np.asarray(np.dot(plane.reshape(-1, 1), self.color[None])).reshape(*plane.shape, -1)

    def _render_stripes(self, window: Window) -> Array:
        rows, columns = (np.arange(axis_slice.start, axis_slice.stop, dtype=np.float32) for axis_slice in window)
        frequency = 2 * math.pi / self.period
        row_phases = rows * (frequency * math.cos(self.angle)) + self.phase
        column_phases = columns * (frequency * math.sin(self.angle))
        return np.asarray(np.cos(np.add.outer(row_phases, column_phases)) * math.sqrt(2))


def sample_pattern_families(image: Array, rng: np.random.Generator) -> list[list[TexturePattern]]:
    """Return the patterns for `image`, grouped into families that differ only in orientation or sign.

    Each call samples new angles and phases.
    """
    height, width, channel_count = image.shape
    side_ratio = math.sqrt(height * width) / REFERENCE_SIDE
    families = []
    for spec in _STRIPE_SPECS:
        if channel_count == 3 or spec.hue == GRAY:
            families.append(_sample_stripe_family(spec, channel_count, side_ratio, rng))
    for hue, effect_std in _TINT_EFFECT_STDS.items():
        if channel_count == 3 or hue == GRAY:
            color = np.array(hue[:channel_count], np.float32)
            families.append(
                _pair_with_negation(
                    TexturePattern(color, effect_std * min(side_ratio, 1) ** _SMALL_IMAGE_TINT_EXPONENT)
                )
            )
    detail_pattern = TexturePattern(
        np.ones(channel_count, np.float32), _DETAIL_EFFECT_STD, plane=_compute_normalized_detail(image)
    )
    return [*families, _pair_with_negation(detail_pattern)]


def _sample_stripe_family(
    spec: _StripeSpec, channel_count: int, side_ratio: float, rng: np.random.Generator
) -> list[TexturePattern]:
    # The period scales sublinearly with the image side: the victim may downscale a large image, and a long period does
    # not fit in a small one.
    exponent, fixed_period = (
        (_LARGE_IMAGE_EXPONENT, _LARGE_IMAGE_FIXED_PERIOD)
        if side_ratio > 1
        else (_SMALL_IMAGE_EXPONENT, _SMALL_IMAGE_FIXED_PERIOD)
    )
    period = spec.period * side_ratio**exponent if spec.period > fixed_period else spec.period
    color = np.array(spec.hue[:channel_count], np.float32)
    offset = 0.0 if spec.hue == GRAY else rng.random()
    angles = [(index + offset) * math.pi / spec.orientation_count for index in range(spec.orientation_count)]
    return [TexturePattern(color, spec.effect_std, period, angle, phase=rng.random() * 2 * math.pi) for angle in angles]


def _pair_with_negation(pattern: TexturePattern) -> list[TexturePattern]:
    return [pattern, replace(pattern, color=-pattern.color)]


def _compute_normalized_detail(image: Array) -> Array:
    """Return the high-pass filtered gray image, normalized to a uniform local contrast."""
    gray_image = image.mean(axis=2) * MAX_LEVEL
    detail = gray_image - uniform_filter(gray_image, _DETAIL_KERNEL_SIZE)
    contrast = np.sqrt(abs(uniform_filter(detail * detail, _CONTRAST_KERNEL_SIZE)))
    return np.asarray(detail / (contrast + _MIN_CONTRAST))


def build_pattern_covariance(patterns: list[TexturePattern]) -> Array:
    """Return the prior covariance, (patterns, patterns), of the patterns' effects within one cell."""
    colors = np.array([pattern.color for pattern in patterns])
    cosines = colors @ colors.T / colors.shape[1]
    is_same_hue = abs(cosines) > _SAME_HUE_COSINE

    # A pattern without stripes is correlated only with its negation.
    has_plane = np.array([pattern.plane is not None for pattern in patterns])
    is_related = is_same_hue & (has_plane[:, None] == has_plane)
    unstriped_correlation = is_related * np.where(cosines > 0, 1, _OPPOSITE_SIGN_CORRELATION)

    is_striped = np.array([pattern.is_striped for pattern in patterns])
    correlation = np.where(is_striped, _compute_stripe_correlation(patterns, is_same_hue), unstriped_correlation)
    correlation[is_striped[:, None] != is_striped] = 0
    correlation += _INDEPENDENT_VARIANCE * np.eye(len(patterns))
    effect_stds = np.array([pattern.effect_std for pattern in patterns])
    return np.asarray(correlation * np.outer(effect_stds, effect_stds), np.float32)


def _compute_stripe_correlation(patterns: list[TexturePattern], is_same_hue: Array) -> Array:
    """Return the product of three correlation matrices: by hue, by orientation and by period."""
    is_gray = np.array([np.ptp(pattern.color) == 0 for pattern in patterns])
    hue_correlation = np.where(is_gray[:, None] | is_gray, _GRAY_COLOR_CORRELATION, _DIFFERENT_COLOR_CORRELATION)
    hue_correlation[is_same_hue] = 1

    angles = np.array([pattern.angle for pattern in patterns])
    alignment = np.exp(-((np.sin(angles[:, None] - angles) / _ORIENTATION_LENGTH_SCALE) ** 2))
    gray_correlation = _GRAY_BASE_CORRELATION + _GRAY_ALIGNED_CORRELATION * alignment
    orientation_correlation = np.where(is_gray[:, None] & is_gray, gray_correlation, _COLOR_ORIENTATION_CORRELATION)
    np.fill_diagonal(orientation_correlation, 1)

    log_periods = np.log([pattern.period if pattern.is_striped else 1 for pattern in patterns])
    period_correlation = np.exp(-abs(log_periods[:, None] - log_periods) / _PERIOD_LENGTH_SCALE)
    return np.asarray(hue_correlation * orientation_correlation * period_correlation)
