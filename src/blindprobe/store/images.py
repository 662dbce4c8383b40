"""Paths, hashes and I/O of the image files in a run directory."""

import hashlib
import re
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from blindprobe.arrays import Array
from blindprobe.errors import ImageError, RunAborted
from blindprobe.seeding import derive_key
from blindprobe.store.row import Row, RowDetail
from blindprobe.threat.pixel_format import decode_image


def load_saved_image(directory: Path, relative_path: str) -> Array:
    """Load the (H, W, C) image at `relative_path` in `directory`: uint8 from a PNG, float32 from an `.npy` file.

    Raises `ImageError` if the file is unreadable or outside `directory`.
    """
    path = directory / relative_path
    if not path.resolve().is_relative_to(directory.resolve()):
        raise ImageError(f"the image path {relative_path} is outside the run directory {directory}")
    try:
        frame: Array = np.load(path) if path.suffix == ".npy" else decode_image(path.read_bytes())
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageError(f"cannot read {relative_path}: {getattr(error, 'strerror', None) or error}") from error
    return frame


def build_image_path(image_name: str, attack: str | None, suffix: str) -> str:
    """Return the path, relative to the run directory, of the adversarial example of `attack`.

    With `attack=None`, return that of the clean image. A digest of `image_name` distinguishes similar names.
    """
    stem = f"{_sanitize_file_name(PurePosixPath(image_name).stem)}-{derive_key(image_name)[:12]}{suffix}"
    if attack is None:
        return f"clean/{stem}"
    directory = (
        attack if _sanitize_file_name(attack) == attack else f"{_sanitize_file_name(attack)}-{derive_key(attack)[:8]}"
    )
    return f"adversarial/{directory}/{stem}"


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, creating its directories. Raises `RunAborted` on an I/O error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise RunAborted(f"cannot write {path}: {error.strerror}") from error


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hex."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def is_example_file_intact(directory: Path, row: Row, detail: RowDetail) -> bool:
    """Return whether `row.file` exists with its recorded hash, or is empty."""
    return not row.file or _is_file_unchanged(directory / row.file, detail.file_hash)


def is_white_box_file_intact(directory: Path, row: Row, detail: RowDetail) -> bool:
    """Return whether `row.ceiling_file` exists with its recorded hash, or is empty."""
    return not row.ceiling_file or _is_file_unchanged(directory / row.ceiling_file, detail.white_box_file_hash)


def _is_file_unchanged(path: Path, expected_hash: str) -> bool:
    return path.is_file() and expected_hash in ("", hash_file(path))


def _sanitize_file_name(text: str) -> str:
    """Reduce `text` to at most 40 characters that are valid in a file name on any system and in any locale."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:40].strip("-") or "image"
