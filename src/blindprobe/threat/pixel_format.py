"""The format in which images are sent to the victim and saved: 8-bit, float or JPEG."""

import io
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

from blindprobe.arrays import Array, to_uint8, to_unit_range
from blindprobe.errors import UsageError
from blindprobe.threat.png import encode_png


@dataclass(frozen=True)
class PixelFormat:
    """The parsed value of `--pixels`."""

    is_quantized: bool = True  # True for uint8 pixels, False for float32 pixels
    jpeg_quality: int | None = None

    @classmethod
    def from_text(cls, text: str) -> PixelFormat:
        if text in ("8bit", "float"):
            return cls(is_quantized=text == "8bit")
        match = re.fullmatch(r"jpeg:(\d+)", text)
        if match and 1 <= int(match[1]) <= 100:
            return cls(jpeg_quality=int(match[1]))
        raise UsageError(f"--pixels must be 8bit, float or jpeg:Q with Q from 1 to 100, got {text!r}")

    def convert_images(self, images: Array) -> Array:
        """Return `images` clipped to the valid range, as uint8 if `is_quantized` and otherwise as float32."""
        return to_uint8(images) if self.is_quantized else to_unit_range(images).clip(0, 1)

    @property
    def media_type(self) -> str:
        return "image/png" if self.jpeg_quality is None else "image/jpeg"

    def encode_image(self, image: Array) -> bytes:
        """Return the PNG or JPEG file for a uint8 image of shape (H, W, C), as it is sent to a service."""
        if self.jpeg_quality is None:
            return encode_png(image)
        pil_image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
        buffer = io.BytesIO()
        pil_image.save(buffer, "JPEG", quality=self.jpeg_quality)
        return buffer.getvalue()

    def __str__(self) -> str:
        if self.jpeg_quality is not None:
            return f"jpeg:{self.jpeg_quality}"
        return "8bit" if self.is_quantized else "float"


def decode_image(content: bytes) -> Array:
    """Decode the result of `PixelFormat.encode_image` to a uint8 array of shape (H, W, C)."""
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(content))))
