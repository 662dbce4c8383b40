import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps
from support.image_formats import REFERENCE_IMAGE, WRITERS_BY_FILENAME

from blindprobe.data import decoding
from blindprobe.data.decoding import convert_image, read_image
from blindprobe.errors import ImageError

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def read_pixels(path):
    image = read_image(path)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("name", WRITERS_BY_FILENAME)
def test_every_file_format_decodes_to_same_pixels(tmp_path, name):
    WRITERS_BY_FILENAME[name](tmp_path / name)
    is_lossy = name.lower().endswith((".jpg", ".heic"))
    assert np.abs(read_pixels(tmp_path / name) - np.asarray(REFERENCE_IMAGE.convert("RGB"))).max() <= (
        3 if is_lossy else 0
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_is_applied_once_and_removed(tmp_path, suffix, orientation):
    decoding._get_supported_formats()
    exif = Image.Exif()
    exif[0x0112] = orientation
    rotated_image = REFERENCE_IMAGE.rotate({3: 180, 6: 90, 8: -90}[orientation], expand=True)
    rotated_image.save(tmp_path / f"a{suffix}", exif=exif.tobytes(), quality=100 if suffix != ".tif" else None)
    oriented_image = read_image(tmp_path / f"a{suffix}")
    assert np.abs(np.asarray(oriented_image.convert("L")).astype(int) - np.asarray(REFERENCE_IMAGE)).max() <= 4
    assert ImageOps.exif_transpose(oriented_image).tobytes() == oriented_image.tobytes()


def test_transparency_is_composited_on_white(tmp_path):
    Image.fromarray(np.array([[[200, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert read_pixels(tmp_path / "a.png").tolist() == [[[255, 255, 255], [127, 127, 127], [9, 8, 7]]]


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_palette_is_expanded_and_transparent_entry_is_white(tmp_path, name):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([10, 200, 30, 0, 0, 0])
    image.save(tmp_path / name, transparency=1)
    assert read_pixels(tmp_path / name).tolist() == [[[10, 200, 30], [255, 255, 255]]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_values_are_scaled_not_clipped(tmp_path, name):
    Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)).save(tmp_path / name)
    assert read_pixels(tmp_path / name)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("profile", [None, SRGB_PROFILE], ids=bool)
def test_cmyk_is_not_inverted(tmp_path, profile):
    Image.new("RGB", (8, 8), (200, 30, 60)).convert("CMYK").save(tmp_path / "a.jpg", quality=100, icc_profile=profile)
    assert np.abs(read_pixels(tmp_path / "a.jpg") - (200, 30, 60)).max() <= 2


def test_cmyk_is_converted_with_icc_profile(tmp_path):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(
        tmp_path / "a.jpg", quality=100, icc_profile=create_gray_cmyk_profile()
    )
    assert np.abs(read_pixels(tmp_path / "a.jpg") - 119).max() <= 2


def create_gray_cmyk_profile():
    """Return a CMYK ICC profile that maps each single ink to mid-grey, L* = 50."""
    ramp, identity_matrix = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    lookup_grid = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity_matrix + ramp * 4 + lookup_grid + ramp * 3
    header = struct.pack(">I4x4s12s12x4s88x", 144 + len(table), b"\2\x10", b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["a.webp", "a.gif", "a.png"])
def test_animation_decodes_to_first_frame(tmp_path, name):
    first_frame, second_frame = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    first_frame.save(tmp_path / name, save_all=True, append_images=[second_frame], lossless=True)
    assert read_pixels(tmp_path / name)[0, 0].tolist() == [255, 0, 0]


def test_missing_heic_decoder_error_names_package(tmp_path, monkeypatch):
    WRITERS_BY_FILENAME["iphone.heic"](tmp_path / "a.HEIC")
    monkeypatch.setattr(decoding, "_get_supported_formats", lambda: ("PNG", "JPEG"))
    with pytest.raises(ImageError, match="pip install pillow-heif"):
        read_image(tmp_path / "a.HEIC")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".gif", ".bmp"])
def test_truncated_file_is_rejected_despite_pillow_setting(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ImageError):
        read_image(path)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.png", b"", "empty"),
        ("a.jpg", b"<html>", "not an image"),
        ("a.dng", b"II*\0", "export"),
        ("b.png", None, "no such"),
    ],
)
def test_unreadable_file_raises_specific_error(tmp_path, name, content, expected_message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ImageError, match=expected_message):
        read_image(tmp_path / name)


def write_png_with_false_size(path, width, height):
    """Write a PNG whose header declares a size that its data lack, so decoding it would raise a different error."""
    REFERENCE_IMAGE.save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    return path


@pytest.mark.parametrize(
    ("size", "expected_message"), [((60_000, 60_000), "250,000,000 pixels"), ((1, 50_000), "200 times")]
)
def test_excessive_dimensions_are_rejected_before_decoding(tmp_path, size, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        read_image(write_png_with_false_size(tmp_path / "a.png", *size))


def test_pillow_pixel_limit_is_bypassed_and_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    REFERENCE_IMAGE.save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").size == REFERENCE_IMAGE.size
    assert Image.MAX_IMAGE_PIXELS == 10


def test_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(decoding.MAX_FILE_BYTES + 1)
    with pytest.raises(ImageError, match="limit is 1,000,000,000"):
        read_image(tmp_path / "a.png")


def test_convert_image_does_not_modify_input():
    input_image = REFERENCE_IMAGE.convert("RGB")
    input_image.info["note"] = "kept"
    assert convert_image(input_image) is not input_image
    assert input_image.info == {"note": "kept"}


VALUES_12_BIT = np.array([[0, 1365, 4095]], np.uint16)


def write_16_bit_rgb_png(values, path):
    """Write `values` as a 16-bit RGB PNG of one row, which Pillow cannot encode."""

    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], 1, 16, 2, 0, 0, 0)
    row = b"\0" + np.repeat(values, 3).astype(">u2").tobytes()
    chunks = encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", zlib.compress(row)) + encode_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "colour.png"])
def test_12_bit_data_in_16_bit_file_requires_bit_depth(tmp_path, name):
    if name.startswith("colour"):
        write_16_bit_rgb_png(VALUES_12_BIT, tmp_path / name)
    else:
        Image.fromarray(VALUES_12_BIT).save(tmp_path / name)
    with pytest.raises(ImageError, match="nearly black; pass --bit-depth 12"):
        read_image(tmp_path / name)
    assert np.asarray(read_image(tmp_path / name, 12))[0, :, 1].tolist() == [0, 85, 255]
    assert np.asarray(read_image(tmp_path / name, 16))[0, :, 1].tolist() == [0, 5, 16]
    with pytest.raises(ImageError, match=r"in \[0, 1023\].*--bit-depth 12"):
        read_image(tmp_path / name, 10)
