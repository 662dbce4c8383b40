"""Resolve the image cells of a manifest to files."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from blindprobe.data.decoding import has_image_suffix
from blindprobe.errors import UsageError

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # replaces spaces in text copied from documents or web pages
_MAX_SAMPLED_CELLS = 100  # the maximum number of cells that are looked up in each sibling directory


class ImageLocator:
    """Resolves a cell relative to the manifest's directory or, failing that, to a directory beside the manifest.

    A cell may omit the file's suffix.
    """

    def __init__(self, manifest_path: Path) -> None:
        self._manifest_path = manifest_path
        self._manifest_directory = manifest_path.absolute().parent
        self._listing_cache: dict[Path, dict[str, list[Path]]] = {}

    def is_image(self, cell: str) -> bool:
        """Return whether `cell` has an image suffix or matches an existing file."""
        if has_image_suffix(cell):
            return True
        return bool(cell) and any(
            self._find_matches(root, cell) for root in (self._manifest_directory, *self._get_conventional_directories())
        )

    def find_roots(self, cells: Sequence[str]) -> list[Path]:
        """Return the directories to which `cells` are relative, or an empty list if none of the files exists."""
        if any(self._find_matches(self._manifest_directory, cell) for cell in cells):
            return [self._manifest_directory]
        sampled_cells = cells[:: len(cells) // _MAX_SAMPLED_CELLS + 1]
        candidate_directories = [
            directory
            for directory in self._list_sibling_directories()
            if any(self._find_matches(directory, cell) for cell in sampled_cells)
        ]
        return [
            directory for directory in candidate_directories if directory in self._get_conventional_directories()
        ] or candidate_directories

    def find_file(self, cell: str, roots: Sequence[Path]) -> Path:
        """Return the file that matches `cell`, or its expected path if it is missing. Several matches are an error."""
        matches = [file for root in roots for file in self._find_matches(root, cell)]
        if len(matches) > 1:
            first_path, second_path = (os.path.relpath(file, self._manifest_directory) for file in matches[:2])
            raise UsageError(
                f"{self._manifest_path}: {cell} may be {first_path} or {second_path}; write the complete relative path"
            )
        return matches[0] if matches else _join_path(roots[0] if roots else self._manifest_directory, cell)

    def _list_sibling_directories(self) -> list[Path]:
        entries = _list_entries(self._manifest_directory)
        return [entry for entry in entries if not entry.name.startswith(".") and os.path.isdir(entry)]  # noqa: PTH112

    def _get_conventional_directories(self) -> list[Path]:
        """Return the directories named after the manifest, such as `train/` and `train_images/` for `train.csv`."""
        names = (self._manifest_path.stem, f"{self._manifest_path.stem}_images")
        return [self._manifest_directory / name for name in names]

    def _find_matches(self, root: Path, cell: str) -> list[Path]:
        if not cell:
            return []
        file = _join_path(root, cell)
        for variant in _get_path_variants(file):
            if os.path.lexists(variant) and not os.path.isdir(variant):  # noqa: PTH112 - `Path.is_dir` raises for an overlong name
                return [variant]
        return self._get_images_by_stem(file.parent).get(_normalize_stem(file.name), [])

    def _get_images_by_stem(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listing_cache:
            listing = self._listing_cache[directory] = {}
            for entry in _list_entries(directory):
                if has_image_suffix(entry.name):
                    listing.setdefault(_normalize_stem(entry.stem), []).append(entry)
        return self._listing_cache[directory]


def _join_path(root: Path, cell: str) -> Path:
    return root / cell.replace("\\", "/")


def _normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).replace(_NO_BREAK_SPACE, " ")


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError, ValueError:
        return []


def _get_path_variants(file: Path) -> list[Path]:
    """Return the on-disk variants of `file`: UTF-8 in any locale, NFC or NFD (macOS), and with ordinary spaces."""
    normalized_forms = [unicodedata.normalize(form, str(file)) for form in ("NFC", "NFD")]
    variants = dict.fromkeys([str(file), *normalized_forms, str(file).replace(_NO_BREAK_SPACE, " ")])
    return [Path(os.fsdecode(variant.encode("utf-8", "surrogateescape"))) for variant in variants]
