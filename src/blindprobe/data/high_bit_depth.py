"""Decode all 16 bits of a multi-channel image file, of which Pillow keeps only the high byte."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import Image, ImageFile, ImageOps

from blindprobe.arrays import Array

_NATIVE_BYTE_ORDER = "L" if sys.byteorder == "little" else "B"
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B"}
_MAX_16_BIT_VALUE = 2**16 - 1

ImageOpener = Callable[[], AbstractContextManager[ImageFile.ImageFile]]


def get_16_bit_raw_mode(image: ImageFile.ImageFile) -> tuple[str, str] | None:
    """Return the channels and byte order of a 16-bit multi-channel image that is not loaded yet, or else None."""
    if not image.tile or len(image.getbands()) == 1:
        return None
    tile = image.tile[0]
    arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
    if tile.codec_name == "ppm":
        return (image.mode, "B") if arguments[-1] == _MAX_16_BIT_VALUE else None
    channels, _, byte_order = str(arguments[0] if arguments else "").partition(";16")
    if byte_order not in ("B", "L", "N"):  # `BGR;16`, without a byte order, has 16 bits per pixel
        return None
    return channels, byte_order.replace("N", _NATIVE_BYTE_ORDER)


def decode_16_bit_channels(open_image: ImageOpener, channels: str, byte_order: str) -> Array:
    """Return a `uint16` array of shape (H, W, C), with the EXIF orientation applied. Grey with alpha becomes RGBA."""
    if channels == "LA":  # Pillow has no `LA;16L`, but the 4 bytes of a pixel fit the 8-bit raw mode `RGBA`
        pixel_bytes = _decode_with_raw_mode(open_image, "RGBA")
        high_bytes, low_bytes = pixel_bytes[..., [0, 0, 0, 2]], pixel_bytes[..., [1, 1, 1, 3]]
    else:  # with the opposite byte order, Pillow keeps the low byte
        channels = channels.upper()  # `RGBa` would divide each byte by alpha
        high_bytes = _decode_with_raw_mode(open_image, f"{channels};16{byte_order}")
        low_bytes = _decode_with_raw_mode(open_image, f"{channels};16{_OPPOSITE_BYTE_ORDER[byte_order]}")
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _decode_with_raw_mode(open_image: ImageOpener, raw_mode: str) -> Array:
    with open_image() as image:
        image.tile = [_replace_raw_mode(tile, raw_mode) for tile in image.tile]
        oriented_image: Image.Image = ImageOps.exif_transpose(image)
        return np.asarray(oriented_image)


def _replace_raw_mode(tile: ImageFile._Tile, raw_mode: str) -> ImageFile._Tile:
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=raw_mode)
    return tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
