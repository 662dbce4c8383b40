"""One gray reference image, and writers for the file formats that cameras and image editors produce."""

import numpy as np
import pillow_heif
from PIL import Image

REFERENCE_IMAGE = Image.fromarray(np.kron([[40, 128, 200], [90, 170, 60]], np.ones((16, 16))).astype(np.uint8))


def _save_exif_rotated_jpeg(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    REFERENCE_IMAGE.convert("RGB").rotate(90, expand=True).save(path, exif=exif, quality=100)


WRITERS_BY_FILENAME = {
    "plain.Png": REFERENCE_IMAGE.convert("RGB").save,
    "lossless.webp": lambda path: REFERENCE_IMAGE.convert("RGB").save(path, lossless=True),
    "palette.gif": REFERENCE_IMAGE.convert("RGB").quantize(8).save,
    "grey.png": REFERENCE_IMAGE.save,
    "alpha.png": REFERENCE_IMAGE.convert("RGBA").save,
    "deep.png": Image.fromarray(np.asarray(REFERENCE_IMAGE).astype(np.uint16) * 257).save,
    "print.jpg": lambda path: REFERENCE_IMAGE.convert("RGB").convert("CMYK").save(path, quality=100),
    "phone.JPG": _save_exif_rotated_jpeg,
    "iphone.heic": lambda path: pillow_heif.from_pillow(REFERENCE_IMAGE.convert("RGB")).save(path, quality=-1),
}


def save_reference_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        REFERENCE_IMAGE.save(directory / name, "PNG")
