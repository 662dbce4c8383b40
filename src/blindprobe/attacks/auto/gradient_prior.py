"""The Gaussian prior on the victim's input gradient.

    gradient = weights * inverse_dct(spectrum * x) + hints' x',    with x and x' standard normal

The DCT runs over rows, columns and channels. The spectrum favors low frequencies, in color more than in gray. The
spatial weights favor the center of the image and its edges. `update_variances` adapts both to the
responses. A hint is a direction with which the gradient may be correlated, with either sign.
"""

from collections.abc import Sequence

import numpy as np
from scipy.fft import dct
from scipy.ndimage import gaussian_filter

from blindprobe.arrays import Array, normalize_l2

_MAX_COEFFICIENTS = 2048  # maximum number of DCT features; a few thousand queries cannot estimate more
_MAX_FREQUENCIES_PER_SIDE = 40
_GRAY_CUTOFF, _COLOR_CUTOFF = 10.0, 3.0  # DCT index at which the spectrum begins to decay
_DECAY_EXPONENT = 1.5  # exponent of the amplitude's decay above the cutoff
_COLOR_POWER = 2.0  # prior variance of the lowest color frequencies, relative to that of gray ones
_CENTER_STD = 0.3  # standard deviation of the Gaussian center weighting, as a fraction of the image's side
_BORDER_WEIGHT = 0.2
_EDGE_EXPONENT = 0.5
_DETAIL_OFFSET = 0.3  # added to the normalized local detail, so that flat regions have a nonzero weight
_SPATIAL_BLUR = 1 / 21  # sigma of the blur on the spatial energy map, as a fraction of the image's side
_SPECTRAL_BLUR = 5.0  # sigma of the blur on the spectral energy map, in DCT indices
_SPATIAL_RATE, _SPECTRAL_RATE = 0.6, 0.8  # one update multiplies each variance by its energy ratio to this power
_RATE_DECAY = 0.85  # multiplies both rates after each update, because later updates reuse the same responses
_MAX_ENERGY_RATIO = 4
_HINT_WEIGHT = 1.0  # prior standard deviation of a hint's coefficient, relative to the norm of the DCT spectrum
_EPSILON = 1e-12


class GradientPrior:
    """A feature map for perturbations of `image`, scaled so that a typical smooth direction has a norm of about 1."""

    def __init__(self, image: Array, hints: Sequence[Array] = ()) -> None:
        self._shape = height, width, channel_count = image.shape
        self._vertical_basis, horizontal_basis, channel_basis = (
            _build_dct_matrix(height),
            _build_dct_matrix(width),
            _build_dct_matrix(channel_count),
        )
        self._horizontal_basis = np.kron(horizontal_basis, channel_basis)
        self._dct_shape = len(self._vertical_basis), len(horizontal_basis), channel_count
        spectrum = _build_initial_spectrum(self._dct_shape).ravel()
        self._dct_indices = np.sort(np.argsort(-spectrum, kind="stable")[:_MAX_COEFFICIENTS])
        self._spectrum = spectrum[self._dct_indices]
        self._feature_indices = np.full(
            len(spectrum), len(self._dct_indices)
        )  # The feature index of each DCT coefficient, or one past the end if it is not a feature.
        self._feature_indices[self._dct_indices] = np.arange(len(self._dct_indices))
        self._spatial_weights = np.repeat(_build_initial_weights(image).ravel(), channel_count)
        self._hints = np.array([normalize_l2(hint) for hint in hints], np.float32).reshape(len(hints), image.size)
        self._update_count = 0
        self.dct_feature_count = len(self._dct_indices)  # the DCT features come first, then one per hint
        self.feature_count = self.dct_feature_count + len(hints)
        self._normalize_variances()

    def compute_features(self, deltas: Array) -> Array:
        """Map `deltas`, (N, image.size), to features whose dot products are the covariances under a linear victim."""
        rows = (deltas * self._spatial_weights).reshape(len(deltas), self._shape[0], -1)
        coefficients = (self._vertical_basis @ rows).reshape(
            -1, self._horizontal_basis.shape[1]
        ) @ self._horizontal_basis.T
        selected_coefficients = coefficients.reshape(len(deltas), -1).take(self._dct_indices, axis=1)
        return np.hstack([selected_coefficients * self._spectrum, deltas @ self._hints.T * self._hint_scale])

    def to_pixel_gradients(self, slopes: Array) -> Array:
        """Convert gradients with respect to the features into gradients with respect to the perturbation."""
        coefficients = self._expand_coefficients(slopes[:, : self.dct_feature_count] * self._spectrum)
        rows = (coefficients.reshape(-1, len(self._horizontal_basis)) @ self._horizontal_basis).reshape(
            len(slopes), len(self._vertical_basis), -1
        )
        gradients: Array = (self._vertical_basis.T @ rows).reshape(len(slopes), -1) * self._spatial_weights
        if len(self._hints):
            gradients += slopes[:, self.dct_feature_count :] * self._hint_scale @ self._hints
        return gradients

    def weight_by_spectrum(self, slopes: Array) -> Array:
        """Scale `slopes` by the prior spectrum, at constant expected norm, to favor its high-variance frequencies."""
        power = self._spectrum**2
        factors = self._spectrum * np.sqrt(power.sum() / (power @ power))
        return np.asarray(slopes * np.concatenate([factors, np.ones(len(self._hints), np.float32)]))

    def update_variances(self, fitted_slopes: Array, reference_slopes: Array) -> None:
        """Scale the prior variance of each region and frequency by the energy ratio of two sets of slopes.

        `fitted_slopes` are fitted to the responses, and `reference_slopes` to samples from the prior. This is MacKay's
        evidence update of prior variances, smoothed over neighboring cells and frequencies.
        """
        height, width, _ = self._shape
        spectral_blur, spatial_blur = (
            (_SPECTRAL_BLUR, _SPECTRAL_BLUR, 0),
            (_SPATIAL_BLUR * height, _SPATIAL_BLUR * width),
        )
        spectral_ratio = _compute_energy_ratio(
            self._compute_spectral_energy(fitted_slopes), self._compute_spectral_energy(reference_slopes), spectral_blur
        ).ravel()[self._dct_indices]
        spatial_ratio = _compute_energy_ratio(
            self._compute_spatial_energy(fitted_slopes), self._compute_spatial_energy(reference_slopes), spatial_blur
        ).ravel()
        decay = _RATE_DECAY**self._update_count
        self._update_count += 1
        self._spectrum *= spectral_ratio ** (decay * _SPECTRAL_RATE / 2)
        self._spatial_weights *= np.repeat(spatial_ratio ** (decay * _SPATIAL_RATE / 2), self._shape[2])
        self._normalize_variances()

    def _compute_spectral_energy(self, slopes: Array) -> Array:
        energy = np.sum(slopes[:, : self.dct_feature_count] ** 2, axis=0, keepdims=True)
        return self._expand_coefficients(energy).reshape(self._dct_shape)

    def _compute_spatial_energy(self, slopes: Array) -> Array:
        return np.asarray(np.sum(self.to_pixel_gradients(slopes).reshape(-1, *self._shape) ** 2, axis=(0, 3)))

    def _expand_coefficients(self, selected_coefficients: Array) -> Array:
        return np.hstack(
            [selected_coefficients, np.zeros((len(selected_coefficients), 1), np.float32)], dtype=np.float32
        ).take(self._feature_indices, axis=1)

    def _normalize_variances(self) -> None:
        self._spatial_weights /= np.sqrt(np.mean(self._spatial_weights**2))
        power = self._spectrum**2
        self._spectrum /= np.sqrt(power @ power / power.sum() * len(self._spatial_weights))
        self._hint_scale = np.float32(_HINT_WEIGHT * np.linalg.norm(self._spectrum))


def _build_dct_matrix(size: int) -> Array:
    """Return the lowest-frequency rows of the orthonormal DCT matrix."""
    return np.asarray(dct(np.eye(size), axis=0, norm="ortho")[:_MAX_FREQUENCIES_PER_SIDE], np.float32)


def _build_initial_spectrum(shape: tuple[int, int, int]) -> Array:
    vertical_index, horizontal_index, channel = np.indices(shape)
    is_gray = channel == 0
    relative_frequency = np.hypot(vertical_index, horizontal_index) / np.where(is_gray, _GRAY_CUTOFF, _COLOR_CUTOFF)
    return np.asarray(
        np.sqrt(np.where(is_gray, 1, _COLOR_POWER) / (1 + relative_frequency**2) ** _DECAY_EXPONENT), np.float32
    )


def _build_initial_weights(image: Array) -> Array:
    row_offsets, column_offsets = ((np.arange(size) + 0.5) / size - 0.5 for size in image.shape[:2])
    center_weights = np.exp(-np.add.outer(row_offsets**2, column_offsets**2) / (2 * _CENTER_STD**2))
    gray_image = image.mean(axis=2)
    detail = np.sqrt(gaussian_filter((gray_image - gaussian_filter(gray_image, 1)) ** 2, 1))
    edge_weights = (detail / (detail.mean() + _EPSILON) + _DETAIL_OFFSET) ** _EDGE_EXPONENT
    return np.asarray((_BORDER_WEIGHT + (1 - _BORDER_WEIGHT) * center_weights) * edge_weights, np.float32)


def _compute_energy_ratio(fitted_energy: Array, reference_energy: Array, blur_sigmas: tuple[float, ...]) -> Array:
    """Return the clipped ratio of two energy maps, each normalized to sum to 1 and then blurred."""
    fitted_energy, reference_energy = (
        gaussian_filter(energy / (energy.sum() + _EPSILON), blur_sigmas) + _EPSILON
        for energy in (fitted_energy, reference_energy)
    )
    return np.asarray(fitted_energy / reference_energy, np.float32).clip(1 / _MAX_ENERGY_RATIO, _MAX_ENERGY_RATIO)
