"""Decode an image file to 8-bit RGB, with its EXIF orientation applied."""

import functools
import importlib.util
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from blindprobe.data.dataset import ImageSource
from blindprobe.data.high_bit_depth import decode_16_bit_channels, get_16_bit_raw_mode
from blindprobe.data.image_arrays import check_uses_16_bits, convert_array_to_image
from blindprobe.errors import ImageError

# Upper bound on width * height. It admits photographs from 200-megapixel phone cameras.
MAX_PIXEL_COUNT = 250_000_000
MAX_FILE_BYTES = 1_000_000_000
# Upper bound on long side / short side. Preprocessing resizes the short side, so this bounds the resized long side.
MAX_ASPECT_RATIO = 200
BACKGROUND_COLOR = "white"

_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
_HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
_SUPPORTED_SUFFIXES = _HEIF_SUFFIXES | {
    ".png",
    ".apng",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".webp",
    ".gif",
    ".bmp",
    ".avif",
}
_SUPPORTED_SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"}
# Image formats that cannot be decoded. Such a file is still a sample, so that the audit reports an error for it.
_UNSUPPORTED_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".dcm", ".jxl", ".psd", ".svg"}
_ALL_SUFFIXES = tuple(_SUPPORTED_SUFFIXES | _UNSUPPORTED_SUFFIXES)
_SCALABLE_CHANNELS = ("RGB", "RGBX", "RGBA", "LA")  # the 16-bit raw modes for which `bit_depth` may be under 16
_ICC_COLOR_SPACE_SLICE = slice(16, 20)  # the bytes of the colour space field in an ICC profile's header
_pillow_lock = threading.Lock()


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_ALL_SUFFIXES)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix or, failing that, the header of a supported format."""
    if has_image_suffix(path.name):
        return True
    try:
        with _configure_strict_decoding(), _open_image(path):
            return True
    except ImageError:
        return False


def create_file_source(path: Path, name: str, bit_depth: int | None = None) -> ImageSource:
    return ImageSource(name, functools.partial(read_image, path.absolute(), bit_depth))


def read_image(source: Path | bytes, bit_depth: int | None = None) -> Image.Image:
    """Decode `source`, which is the path or the content of an image file."""
    with _configure_strict_decoding(), _open_image(source) as image:
        raw_mode = get_16_bit_raw_mode(image)
        rgb_image = _to_oriented_rgb(image, bit_depth)
        if raw_mode is None:
            return rgb_image
        channels, byte_order = raw_mode
        values = decode_16_bit_channels(functools.partial(_open_image, source), channels, byte_order)
        if bit_depth is None:
            check_uses_16_bits(values if channels == "CMYK" else values[..., :3])
            return rgb_image
        if channels in _SCALABLE_CHANNELS:
            return _to_oriented_rgb(convert_array_to_image(values, bit_depth), None)
        if bit_depth != 16:
            raise ImageError(f"--bit-depth {bit_depth}: expected 16 for the channels {channels}; save the image as RGB")
        return rgb_image


def convert_image(image: Image.Image, bit_depth: int | None = None) -> Image.Image:
    """Return an 8-bit RGB copy of `image`, with its EXIF orientation applied."""
    with _configure_strict_decoding():
        return _to_oriented_rgb(image, bit_depth)


def check_image_size(width: int, height: int) -> None:
    """Raise `ImageError` if the pixel count or the aspect ratio exceeds its limit."""
    if width * height > MAX_PIXEL_COUNT:
        raise ImageError(f"the image is {width}x{height}, and the limit is {MAX_PIXEL_COUNT:,} pixels")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise ImageError(
            f"the image is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


@contextmanager
def _configure_strict_decoding() -> Iterator[None]:
    """Temporarily override Pillow's global settings, and convert decoder exceptions to `ImageError`.

    Training scripts often enable `LOAD_TRUNCATED_IMAGES`, and Pillow's size limit is lower than `MAX_PIXEL_COUNT`.
    """
    with _pillow_lock:
        previous_settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
        try:
            yield
        except ImageError:
            raise
        except Exception as error:  # decoders raise many exception types for corrupt files
            raise ImageError(f"cannot read the image: {getattr(error, 'strerror', None) or error}") from error
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = previous_settings


@contextmanager
def _open_image(source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    if isinstance(source, bytes):
        byte_count, suffix = len(source), ""
    elif source.is_file():
        byte_count, suffix = source.stat().st_size, source.suffix.lower()
    else:
        raise ImageError("not a file" if source.exists() else "no such file")
    if byte_count == 0:
        raise ImageError("the file is empty")
    if byte_count > MAX_FILE_BYTES:
        raise ImageError(f"the file has {byte_count:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    if suffix in _UNSUPPORTED_SUFFIXES:  # Pillow would decode the embedded thumbnail of a raw file
        raise ImageError(f"{suffix} files cannot be read; export the image as PNG or JPEG")
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and corrupts it if it is rotated.
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with file, Image.open(file, formats=_get_supported_formats()) as image:
            yield image
    except UnidentifiedImageError:
        if suffix in _HEIF_SUFFIXES and "HEIF" not in _get_supported_formats():
            raise ImageError("HEIC files need a decoder: pip install pillow-heif") from None
        raise ImageError("not an image, or a corrupt one") from None


@functools.cache
def _get_supported_formats() -> tuple[str, ...]:
    Image.init()
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    return tuple(name for name in _PILLOW_FORMATS if name in Image.OPEN)


def _to_oriented_rgb(image: Image.Image, bit_depth: int | None) -> Image.Image:
    check_image_size(*image.size)
    image = _to_rgb(ImageOps.exif_transpose(image), bit_depth)
    image.info.clear()
    return image


def _to_rgb(image: Image.Image, bit_depth: int | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `Image.convert` would clip integer and float pixels instead of scaling them
        values = np.asarray(image)
        if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
            values = values.astype(np.uint16)
        image = convert_array_to_image(values, bit_depth)
    profile = image.info.get("icc_profile") or b""
    # Converters often keep the original RGB profile in a CMYK file, so check the profile's colour space too.
    if image.mode == "CMYK" and profile[_ICC_COLOR_SPACE_SLICE] == b"CMYK":
        from PIL import ImageCms

        srgb_image = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        image = srgb_image or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND_COLOR), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
