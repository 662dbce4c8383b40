"""Make the bytes of a repeated request unique without changing its pixels.

A clean-image check tests whether the model still responds. A cache keyed by the request body would answer it during an
outage, and the outage's fallback label would count as an adversarial example. Each function returns its input unchanged
unless the current call has a nonce.
"""

import struct
import zlib

from blindprobe.victims.call_context import get_call_context

_PNG_HEADER_LENGTH = 33  # byte count of the PNG signature and the IHDR chunk
_JPEG_START, _JPEG_COMMENT_MARKER = b"\xff\xd8", b"\xff\xfe"
_BITS_TO_WHITESPACE = str.maketrans("01", " \t")


def add_nonce_to_image(file: bytes) -> bytes:
    """Insert a comment, which decoders ignore, into a `file` from `PixelFormat.encode`."""
    nonce = get_call_context().nonce
    if nonce is None:
        return file
    comment = f"blindprobe health check {nonce}".encode()
    if file.startswith(_JPEG_START):
        return _insert_jpeg_comment(file, comment)
    return _insert_png_comment(file, comment)


def add_nonce_to_json(body: bytes) -> bytes:
    """Append the nonce as whitespace, for a protocol that has no field for it."""
    nonce = get_call_context().nonce
    if nonce is None:
        return body
    return body + f"{int(nonce, 16):b}".translate(_BITS_TO_WHITESPACE).encode()


def _insert_png_comment(file: bytes, comment: bytes) -> bytes:
    chunk_type, data = b"tEXt", b"Comment\0" + comment
    chunk = struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
    return file[:_PNG_HEADER_LENGTH] + chunk + file[_PNG_HEADER_LENGTH:]


def _insert_jpeg_comment(file: bytes, comment: bytes) -> bytes:
    """Insert a COM segment after APP0, which JFIF requires to be first. A segment's length includes its own 2 bytes."""
    (app0_length,) = struct.unpack_from(">H", file, 4)
    offset = 4 + app0_length
    segment = _JPEG_COMMENT_MARKER + struct.pack(">H", 2 + len(comment)) + comment
    return file[:offset] + segment + file[offset:]
