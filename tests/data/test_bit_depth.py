"""Data with fewer than 16 bits in a 16-bit image is not scaled without `--bit-depth`."""

import struct
import zlib

import numpy as np
import pytest

from blindprobe.data.decoding import read_image
from blindprobe.data.loading import load_samples
from blindprobe.errors import ImageError
from blindprobe.options.data import DataOptions

PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # maps the channel count to the PNG color type
OPAQUE_ALPHA = 2**16 - 1


def write_png(path, values):
    """Write a 16-bit PNG of one row, with `values` of shape (W, C)."""
    header = struct.pack(">IIBBBBB", len(values), 1, 16, PNG_COLOR_TYPES[values.shape[1]], 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes()), b"IEND"]
    encoded_chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks))
    return path


def create_ramp(bit_depth, channel_count, alpha=OPAQUE_ALPHA):
    white_level = 2**bit_depth - 1
    values = np.repeat(np.uint16([[0], [white_level // 3], [white_level]]), channel_count, axis=1)
    if channel_count in (2, 4):
        values[:, -1] = alpha
    return values


def get_pixel_values(image):
    return np.asarray(image)[0, :, 1].tolist()


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 15])
@pytest.mark.parametrize("channel_count", PNG_COLOR_TYPES)
def test_png_with_unused_high_bits_requires_bit_depth(tmp_path, bit_depth, channel_count):
    path = write_png(tmp_path / "scan.png", create_ramp(bit_depth, channel_count))
    with pytest.raises(ImageError, match=f"--bit-depth {bit_depth}"):
        read_image(path)
    assert get_pixel_values(read_image(path, bit_depth)) == [0, 85, 255]


@pytest.mark.parametrize("channel_count", PNG_COLOR_TYPES)
def test_png_that_uses_16_bits_requires_no_option(tmp_path, channel_count):
    assert get_pixel_values(read_image(write_png(tmp_path / "scan.png", create_ramp(16, channel_count)))) == [
        0,
        85,
        255,
    ]


def test_dark_image_scaled_from_8_bits_requires_no_option(tmp_path):
    assert get_pixel_values(read_image(write_png(tmp_path / "night.png", np.uint16([[3], [90]]) * 257))) == [3, 90]


@pytest.mark.parametrize("opaque_alpha", [4095, OPAQUE_ALPHA])
def test_alpha_channel_accepts_data_bit_depth_or_16_bits(tmp_path, opaque_alpha):
    values = create_ramp(12, 4, alpha=[0, opaque_alpha, opaque_alpha])
    assert get_pixel_values(read_image(write_png(tmp_path / "scan.png", values), 12)) == [255, 85, 255]


def test_ppm_with_unused_high_bits_requires_bit_depth(tmp_path):
    (tmp_path / "scan.ppm").write_bytes(b"P6 3 1 65535\n" + create_ramp(12, 3).astype(">u2").tobytes())
    with pytest.raises(ImageError, match="--bit-depth 12"):
        read_image(tmp_path / "scan.ppm")
    assert get_pixel_values(read_image(tmp_path / "scan.ppm", 12)) == [0, 85, 255]


def test_array_with_alpha_requires_bit_depth():
    images = create_ramp(14, 4)[None, None]
    with pytest.raises(ImageError, match="--bit-depth 14"):
        load_samples(images)[0].source.read()
    assert get_pixel_values(load_samples(images, options=DataOptions(bit_depth=14))[0].source.read()) == [0, 85, 255]
