"""Validate an image array of any common dtype and channel order, and convert it to an 8-bit PIL image."""

from typing import Any

import numpy as np
from PIL import Image

from blindprobe.arrays import MAX_LEVEL, Array, to_uint8
from blindprobe.errors import ImageError

CHANNEL_COUNTS = (1, 3, 4)
_MAX_16_BIT_VALUE = 2**16 - 1
_8_TO_16_BIT_FACTOR = 257
_COMMON_BIT_DEPTHS = (8, 10, 12, 14, 15, 16)
_MAX_NORMALIZED_VALUE = 20  # upper bound on a pixel value after a typical mean and std normalisation
_RANGE_TOLERANCE = 1e-4  # floating-point error by which a pixel may exceed [0, 1]


def to_numpy_array(value: Any) -> Array:
    """Convert `value` to a NumPy array. It may be a torch tensor on any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def check_pixels(image: Array, bit_depth: int | None = None) -> None:
    """Raise `ImageError` unless `image` has the shape and value range of a single image. NaN is not checked."""
    has_channels = image.ndim == 3 and (image.shape[0] in CHANNEL_COUNTS or image.shape[2] in CHANNEL_COUNTS)
    if not image.size or not (image.ndim == 2 or has_channels):
        raise ImageError(
            f"expected an image as (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels, got {image.shape}"
        )
    if image.dtype.kind not in "buif":
        raise ImageError(f"expected pixels to be numbers, got {image.dtype}")
    image = _get_color_channels(image)
    min_value, max_value = float(np.fmin.reduce(image, axis=None)), float(np.fmax.reduce(image, axis=None))
    white_level = _get_white_level(image, bit_depth)
    if min_value < -_RANGE_TOLERANCE or max_value > white_level + _RANGE_TOLERANCE:
        raise ImageError(
            f"expected {image.dtype} pixels in [0, {white_level}], got {min_value:.4g} to {max_value:.4g}; "
            f"{_get_range_advice(image, min_value, max_value)}"
        )


def convert_array_to_image(image: Array, bit_depth: int | None = None) -> Image.Image:
    """Return `image` as a greyscale, RGB or RGBA PIL image, rounded to 8 bits. `bit_depth` is `--bit-depth`."""
    check_pixels(image, bit_depth)
    if np.isnan(image).any():
        raise ImageError("expected finite pixels, got NaN")
    if bit_depth is None and image.dtype.name == "uint16":
        check_uses_16_bits(_get_color_channels(image))
    if image.ndim == 3:
        image = _move_channels_last(image)
        image = image[..., 0] if image.shape[-1] == 1 else image
    if image.dtype == np.uint8:
        return Image.fromarray(image)
    white_level = _get_white_level(image, bit_depth)
    unit_range_pixels = image / np.float32(white_level)
    # The alpha channel often uses all 16 bits, even if the colour channels have a lower bit depth.
    if _has_16_bit_alpha(image) and image[..., 3].max() > white_level:
        unit_range_pixels[..., 3] = image[..., 3] / np.float32(_MAX_16_BIT_VALUE)
    return Image.fromarray(to_uint8(unit_range_pixels))


def check_uses_16_bits(values: Array) -> None:
    """Raise `ImageError` unless `values` use the highest of 16 bits, or are 8-bit levels scaled to 16 bits."""
    max_value = int(values.max())
    if max_value.bit_length() == 16 or not (values % _8_TO_16_BIT_FACTOR).any():
        return
    bit_depth = _infer_bit_depth(max_value)
    appearance = "nearly black" if bit_depth <= 12 else "darkened"
    raise ImageError(
        f"the image has 16 bits, but its maximum value is {max_value}, so it would be {appearance}; pass "
        f"--bit-depth {bit_depth} if that is the bit depth of its data, or else --bit-depth 16"
    )


def _move_channels_last(image: Array) -> Array:
    return image if image.shape[-1] in CHANNEL_COUNTS else np.moveaxis(image, 0, -1)


def _has_16_bit_alpha(image: Array) -> bool:
    return image.dtype.name == "uint16" and image.ndim == 3 and _move_channels_last(image).shape[-1] == 4


def _get_color_channels(image: Array) -> Array:
    """Return `image` without a 16-bit alpha channel, whose range does not depend on the bit depth of the data."""
    return _move_channels_last(image)[..., :3] if _has_16_bit_alpha(image) else image


def _get_white_level(image: Array, bit_depth: int | None) -> int:
    """Return the maximum valid pixel value for the dtype of `image` and `bit_depth`."""
    if image.dtype.kind in "bf":
        return 1
    if bit_depth is not None and image.dtype.itemsize > 1:
        return (1 << bit_depth) - 1
    return _MAX_16_BIT_VALUE if image.dtype.name == "uint16" else MAX_LEVEL


def _infer_bit_depth(max_value: float) -> int:
    return next((depth for depth in _COMMON_BIT_DEPTHS if max_value < 2**depth), _COMMON_BIT_DEPTHS[-1])


def _get_range_advice(image: Array, min_value: float, max_value: float) -> str:
    if min_value >= 0 and image.dtype.kind in "ui":
        return f"if the data has {_infer_bit_depth(max_value)} bits, pass --bit-depth {_infer_bit_depth(max_value)}"
    if min_value >= 0 and _MAX_NORMALIZED_VALUE < max_value <= MAX_LEVEL:
        return "divide by 255, or convert to uint8"
    return "if they are already normalised, pass the unnormalised images and use --mean and --std"
