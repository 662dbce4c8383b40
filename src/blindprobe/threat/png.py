"""A fast encoder for 8-bit PNG files.

Pillow tries five filters on each row and has no option to select one. At 224 px that limits a run to a few hundred
requests per second. This encoder is 6 times faster, and its files of natural images are about 7% larger.
"""

import struct

import numpy as np
from isal import isal_zlib

from blindprobe.arrays import Array

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BIT_DEPTH = 8
_COLOR_TYPES = {1: 0, 3: 2}  # maps the channel count to the PNG colour type: greyscale or RGB
_UP_FILTER = 2  # PNG filter type that subtracts the previous row


def encode_png(image: Array) -> bytes:
    """Return the PNG file for a uint8 image of shape (H, W, C), with 1 or 3 channels."""
    height, width, channel_count = image.shape
    rows = image.reshape(height, -1)
    scanlines = np.empty((height, 1 + width * channel_count), np.uint8)
    scanlines[:, 0] = _UP_FILTER
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:], casting="no")
    header = struct.pack(">IIBBxxx", width, height, _BIT_DEPTH, _COLOR_TYPES[channel_count])
    compressed_scanlines = isal_zlib.compress(scanlines.data, level=1)
    return b"".join(
        [
            _PNG_SIGNATURE,
            _encode_chunk(b"IHDR", header),
            _encode_chunk(b"IDAT", compressed_scanlines),
            _encode_chunk(b"IEND", b""),
        ]
    )


def _encode_chunk(chunk_type: bytes, content: bytes) -> bytes:
    body = chunk_type + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", isal_zlib.crc32(body))
