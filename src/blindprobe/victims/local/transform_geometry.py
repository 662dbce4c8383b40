"""Choose how images are resized before a transform, by testing that the transform's result stays the same."""

from dataclasses import replace

import numpy as np
from PIL import Image

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.victims.geometry import Geometry, OriginalSizeGeometry
from blindprobe.victims.local.random_state import preserve_random_state
from blindprobe.victims.normalization import TransformNormalization

_LARGE_IMAGE_SIZE = (1024, 768)
# Shapes of the random grids in a test image. The low-frequency grid remains after strong downscaling, and the
# high-frequency grid varies within a small crop.
_GRID_SHAPES = ((3, 4, 3), (24, 32, 3))
_NOISE_AMPLITUDE_LEVELS = 8
# Upper bounds on the mean absolute error of the transform's output, as fractions of its range. A different resize
# filter causes an error of up to 0.09, and a different crop one of 0.2.
_MAX_DECLARED_RESIZE_ERROR = 0.1
_MAX_DOWNSCALING_ERROR = 0.02
# (width, height) in pixels that test images add to the crop size. They cover each rounding of an odd margin, and
# padding.
_CROP_MARGINS = ((0, 0), (1, 3), (3, 1), (2, 600), (-1, -3))


def select_geometry(transform: TransformNormalization, declared_geometry: Geometry) -> Geometry:
    """Return `declared_geometry` if `transform` agrees with it, else the default size limit, else no resize."""
    default_geometry = Geometry(channels=declared_geometry.channels)
    if declared_geometry.resize is None and declared_geometry.crop:
        candidates = [declared_geometry, replace(declared_geometry, crop_rounds_down=True)]
        geometry = next((geometry for geometry in candidates if _is_crop_exact(transform, geometry)), None)
    else:
        geometry = declared_geometry if _is_resize_equivalent(transform, declared_geometry) else None
    if geometry is not None:
        return geometry
    return (
        default_geometry
        if _is_resize_equivalent(transform, default_geometry)
        else OriginalSizeGeometry(channels=declared_geometry.channels)
    )


def _is_resize_equivalent(transform: TransformNormalization, geometry: Geometry) -> bool:
    image = _create_test_image(_LARGE_IMAGE_SIZE, geometry.channels)
    max_error = _MAX_DOWNSCALING_ERROR if geometry.has_default_size_limit else _MAX_DECLARED_RESIZE_ERROR
    return _compute_relative_error(transform, image, geometry.create_frame(image)) <= max_error


def _is_crop_exact(transform: TransformNormalization, geometry: Geometry) -> bool:
    assert geometry.crop is not None
    height, width = geometry.crop
    for added_width, added_height in _CROP_MARGINS:
        image = _create_test_image((max(width + added_width, 1), max(height + added_height, 1)), geometry.channels)
        frame = geometry.create_frame(image)
        if _compute_relative_error(transform, image, frame[geometry.get_crop_window(frame)]) != 0:
            return False
    return True


def _compute_relative_error(transform: TransformNormalization, image: Image.Image, frame: Array) -> float:
    """Return the mean difference between the results for `image` and `frame`, as a fraction of their range."""
    with preserve_random_state():  # so that a random transform draws the same parameters twice
        expected_output = transform(np.atleast_3d(np.asarray(image))[None]).astype(np.float64)
    with preserve_random_state():
        actual_output = transform(frame[None])
    if actual_output.shape != expected_output.shape:
        return np.inf
    return float(np.abs(actual_output - expected_output).mean() / (np.ptp(expected_output) or 1))


def _create_test_image(size: tuple[int, int], channel_count: int) -> Image.Image:
    """Return a smooth random image of (width, height) `size`, with weak per-pixel noise."""
    generator = np.random.default_rng(0)
    grids = [Image.fromarray(generator.integers(MAX_LEVEL + 1, size=shape, dtype=np.uint8)) for shape in _GRID_SHAPES]
    smooth_pixels = np.mean([np.asarray(grid.resize(size, Image.Resampling.BICUBIC)) for grid in grids], axis=0)
    noise = generator.integers(
        -_NOISE_AMPLITUDE_LEVELS, _NOISE_AMPLITUDE_LEVELS + 1, smooth_pixels.shape, dtype=np.int16
    )
    image = Image.fromarray((smooth_pixels + noise).clip(0, MAX_LEVEL).astype(np.uint8))
    return image.convert("L") if channel_count == 1 else image
