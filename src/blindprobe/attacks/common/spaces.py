"""Search subspaces. Each is an implicit m x d matrix A, whose rows are basis images of d = H * W * C values."""

import functools
import math
from abc import ABC, abstractmethod

import numpy as np

from blindprobe.arrays import Array

Shape = tuple[int, int, int]

_MAX_TILES_PER_SIDE = 50
_CORNER_DIVISOR = 8  # the low-frequency corner of the DCT spectrum spans 1/8 of each side
_MIN_CORNER_SIZE = 16  # lower bound on the corner's frequencies per side, for small images
_BANDS_PER_CORNER = 4
_PAPER_ROW_COUNT, _PAPER_CORNER_COEFFICIENTS = 1500, 28 * 28 * 3  # Li et al.'s values for 224 px images
_MIN_ROW_COUNT = 256


class SearchSpace(ABC):
    """A subspace whose rows are approximately orthonormal. If `m` is None, the default size for `shape` is used."""

    size: int  # m, the number of rows

    def __init__(self, shape: Shape, m: int | None, seed: int) -> None:
        self.shape = shape
        self.image_size = math.prod(shape)  # d, the number of values in an image

    @abstractmethod
    def expand_coefficients(self, z: Array) -> Array:
        """Return A^T z, mapping (..., m) to (..., H, W, C). The result may share memory with `z`."""

    @abstractmethod
    def compress_image(self, image: Array) -> Array:
        """Return A g for the image g, mapping (H, W, C) to (m,)."""

    def get_row(self, index: int) -> Array:
        """Return basis image `index`, of shape (H, W, C)."""
        z = np.zeros(self.size, np.float32)
        z[index] = 1
        return self.expand_coefficients(z)

    def get_row_order(self, rng: np.random.Generator) -> Array:
        """Return all row indices, in the order in which an attack should try them."""
        return rng.permutation(self.size)

    def sample_noise(self, rng: np.random.Generator, count: int, sigma: float) -> Array:
        """Return `count` Gaussian noise images in this subspace, with a per-value root mean square of `sigma`."""
        z = rng.standard_normal((count, self.size), dtype=np.float32)
        z *= sigma * math.sqrt(self.image_size / self.size)
        return self.expand_coefficients(z)


class PixelSpace(SearchSpace):
    """The full pixel space: A is the identity matrix."""

    def __init__(self, shape: Shape, m: int | None, seed: int) -> None:
        super().__init__(shape, m, seed)
        self.size = self.image_size

    def expand_coefficients(self, z: Array) -> Array:
        return z.reshape(*z.shape[:-1], *self.shape)

    def compress_image(self, image: Array) -> Array:
        return image.reshape(-1)


class TileSpace(SearchSpace):
    """Nearest-neighbor upsampling of a coarse grid, 50 x 50 on large images: the data prior of Bandits."""

    def __init__(self, shape: Shape, m: int | None, seed: int) -> None:
        super().__init__(shape, m, seed)
        height, width, channel_count = shape

        def count_tiles(side: int) -> int:
            requested_count = math.isqrt(m // channel_count) if m else min(_MAX_TILES_PER_SIDE, math.ceil(side / 2))
            return min(max(requested_count, 1), side)

        self.grid_shape = (count_tiles(height), count_tiles(width), channel_count)
        self.size = math.prod(self.grid_shape)
        # The size of each tile in pixels, along the vertical and the horizontal axis.
        self.tile_sizes = [
            np.bincount(np.arange(shape[axis]) * self.grid_shape[axis] // shape[axis]) for axis in (0, 1)
        ]
        self.scale = math.sqrt(self.size / self.image_size)

    def expand_coefficients(self, z: Array) -> Array:
        tiles = (z * self.scale).reshape(*z.shape[:-1], *self.grid_shape)
        return tiles.repeat(self.tile_sizes[1], axis=-2).repeat(self.tile_sizes[0], axis=-3)

    def compress_image(self, image: Array) -> Array:
        for axis, tile_sizes in enumerate(self.tile_sizes):
            image = np.add.reduceat(image, tile_sizes.cumsum() - tile_sizes, axis=axis)
        return image.reshape(-1) * self.scale


class DctSpace(SearchSpace):
    """The sensing matrix of Li et al.: each row is one low-frequency DCT-II basis image in one channel.

    As in their code, the rows are the first m of a shuffled corner of the spectrum (28 x 28 at 224 px, 38 x 38 at
    299 px) followed by shuffled bands a quarter as wide. A A^T = I.
    """

    def __init__(self, shape: Shape, m: int | None, seed: int) -> None:
        super().__init__(shape, m, seed)
        self.size = _get_low_frequency_row_count(shape, m)
        self.vertical_frequencies, self.horizontal_frequencies, self.channel_indices = np.unravel_index(
            _shuffle_frequencies(shape, seed)[: self.size], shape
        )
        self.vertical_basis = _build_dct_matrix(shape[0])[: self.vertical_frequencies.max() + 1]
        self.horizontal_basis = _build_dct_matrix(shape[1])[: self.horizontal_frequencies.max() + 1]

    def expand_coefficients(self, z: Array) -> Array:
        height, width, channel_count = self.shape
        batch_shape = z.shape[:-1]
        spectrum = np.zeros(
            (*batch_shape, len(self.vertical_basis), channel_count, len(self.horizontal_basis)), np.float32
        )
        spectrum[..., self.vertical_frequencies, self.channel_indices, self.horizontal_frequencies] = z
        # The separable inverse DCT: one matrix product along the rows, then one along the columns.
        partial_transform = spectrum.reshape(-1, len(self.horizontal_basis)) @ self.horizontal_basis
        partial_transform = partial_transform.reshape(*batch_shape, -1, channel_count, width).swapaxes(-1, -2)
        images: Array = self.vertical_basis.T @ partial_transform.reshape(*batch_shape, -1, width * channel_count)
        return images.reshape(*batch_shape, height, width, channel_count)

    def compress_image(self, image: Array) -> Array:
        partial_transform = (self.vertical_basis @ image.reshape(len(image), -1)).reshape(-1, *self.shape[1:])
        z: Array = (self.horizontal_basis @ partial_transform)[
            self.vertical_frequencies, self.horizontal_frequencies, self.channel_indices
        ]
        return z

    def get_row(self, index: int) -> Array:
        horizontal_profile = np.zeros(self.shape[1:], np.float32)
        horizontal_profile[:, self.channel_indices[index]] = self.horizontal_basis[self.horizontal_frequencies[index]]
        return np.outer(self.vertical_basis[self.vertical_frequencies[index]], horizontal_profile).reshape(self.shape)

    def get_row_order(self, rng: np.random.Generator) -> Array:
        return np.arange(self.size)


class GaussianSpace(SearchSpace):
    """The random baseline of Li et al.: as many rows as `DctSpace`, each sampled from N(0, I / d).

    Independent rows would need 0.9 GB at 224 px. Instead, the rows are shifts of one long Gaussian vector, multiplied
    by a random sign per pixel. Entries remain Gaussian and uncorrelated, and a matrix product is a convolution.
    """

    def __init__(self, shape: Shape, m: int | None, seed: int) -> None:
        super().__init__(shape, m, seed)
        self.size = _get_low_frequency_row_count(shape, m)
        rng = np.random.default_rng(seed)
        self.fft_length = 3 * 2 ** math.ceil(math.log2((self.image_size + self.size) / 3))  # an efficient FFT length
        self.spectrum = np.fft.rfft(rng.standard_normal(self.fft_length, dtype=np.float32) / math.sqrt(self.image_size))
        self.signs = rng.choice(np.array([-1, 1], np.float32), shape)

    def expand_coefficients(self, z: Array) -> Array:
        flat_images = self._convolve_signal(z, self.spectrum)[..., : self.image_size]
        return np.asarray(flat_images.reshape(*z.shape[:-1], *self.shape) * self.signs)

    def compress_image(self, image: Array) -> Array:
        return self._convolve_signal((image * self.signs).reshape(-1), self.spectrum.conj())[: self.size]

    def _convolve_signal(self, signal: Array, spectrum: Array) -> Array:
        return np.fft.irfft(np.fft.rfft(signal, self.fft_length) * spectrum, self.fft_length)


SPACES: dict[str, type[SearchSpace]] = {
    "pixels": PixelSpace,
    "tiles": TileSpace,
    "dct": DctSpace,
    "gaussian": GaussianSpace,
}


@functools.lru_cache(maxsize=8)
def make_space(name: str, shape: Shape, m: int | None, seed: int) -> SearchSpace:
    """Return the subspace `name` for images of `shape`, with `m` clamped to the number of values in an image.

    The result is cached: as in the authors' code, all images of one shape share one random matrix.
    """
    return SPACES[name](shape, m, seed)


def _get_corner_size(side: int) -> int:
    """Return the number of frequencies in the low-frequency corner along a side of `side` pixels."""
    return min(side, max(math.ceil(side / _CORNER_DIVISOR), _MIN_CORNER_SIZE))


def _get_low_frequency_row_count(shape: Shape, m: int | None) -> int:
    """Return `m`, or by default the fraction of the corner that the paper uses at 224 px (all of a tiny corner)."""
    corner_coefficient_count = _get_corner_size(shape[0]) * _get_corner_size(shape[1]) * shape[2]
    default_count = max(
        round(corner_coefficient_count * _PAPER_ROW_COUNT / _PAPER_CORNER_COEFFICIENTS),
        min(corner_coefficient_count, _MIN_ROW_COUNT),
    )
    return min(m or default_count, math.prod(shape))


def _get_band_indices(side: int) -> Array:
    """Return the band index of each frequency along a side: -1 inside the corner, then 0, 1, and so on."""
    band_width = max(_get_corner_size(side) // _BANDS_PER_CORNER, 1)
    return ((np.arange(side) - _get_corner_size(side)) // band_width).clip(-1)


def _shuffle_frequencies(shape: Shape, seed: int) -> Array:
    """Return the flat indices of the DCT spectrum, sorted by band and shuffled within each band."""
    band = np.maximum.outer(_get_band_indices(shape[0]), _get_band_indices(shape[1]))
    return np.argsort(band[..., None] + np.random.default_rng(seed).random(shape), axis=None)


def _build_dct_matrix(side: int) -> Array:
    """Return the orthonormal DCT-II matrix, with one frequency per row."""
    matrix = np.cos(np.pi / side * np.outer(np.arange(side), np.arange(side) + 0.5)) * math.sqrt(2 / side)
    matrix[0] /= math.sqrt(2)
    return np.asarray(matrix, np.float32)
