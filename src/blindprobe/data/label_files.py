"""Find the files beside the images that may contain true labels or a split, and reject unsupported ones.

Without true labels, a misclassified image counts as correct. So a file is ignored only if it is known to have none.
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from blindprobe.data import table
from blindprobe.data.columns import find_image_columns
from blindprobe.data.decoding import is_image_file
from blindprobe.data.splits import SPLIT_KEYWORDS, split_into_words
from blindprobe.data.text import SEPARATORS, read_lines, split_cells
from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.options.data import NO_LABELS, DataOptions

IGNORE_LABEL_FILES_ADVICE = f"To ignore such files, pass --label-column {NO_LABELS}"

# The manifest file names that Hugging Face and Roboflow exports use.
_STANDARD_MANIFEST_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
_TABULAR_SUFFIXES = (".csv", ".tsv", ".jsonl")
_DOCUMENTATION_STEM_PATTERN = re.compile(
    r"(read_?me|(un)?licen[cs]es?|copying|copyright|notice|citation|changelog|authors|credits|attributions?)([\W_].*)?",
    re.IGNORECASE,
)
_DOCUMENTATION_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf", ".html", ".rtf", ".cff", ".bib")
_CELL_DELIMITER_PATTERN = r"[,;\t|\"/\\]"

MANIFEST_ADVICE = (
    "Write the labels to a CSV file with the columns image and label, and pass that file as IMAGES. "
    f"To use the model's clean predictions as labels, pass --label-column {NO_LABELS}"
)

_PROGRAM_SUFFIXES = {".py", ".ipynb", ".sh", ".bat", ".ps1", ".log"}
_MODEL_SUFFIXES = {".onnx", ".pt2", ".pth", ".safetensors", ".ckpt", ".tflite", ".keras"}
_MEDIA_SUFFIXES = {".mp4", ".mov", ".avi", ".mkv", ".webm", ".mp3", ".wav", ".aae"}
_CHECKSUM_SUFFIXES = {".md5", ".sha1", ".sha256"}
_IGNORED_SUFFIXES = _PROGRAM_SUFFIXES | _MODEL_SUFFIXES | _MEDIA_SUFFIXES | _CHECKSUM_SUFFIXES
_IGNORED_NAME_PATTERN = re.compile(
    r"(md5|sha\d+)sums?(\.txt)?|requirements\.txt|pyproject\.toml|makefile", re.IGNORECASE
)
_NOTES_NAME_PATTERN = re.compile(r"notes?\.(txt|md)", re.IGNORECASE)
_ANNOTATION_WORDS = {"label", "labels", "annotation", "annotations", "truth", "metadata", "split", "splits"}
_DATASET_WORDS = {"image", "images", "img", "imgs", "jpegimages", "data", "set", "ground", *SPLIT_KEYWORDS}
_MAX_LISTED_FILES = 3


class UnreadLabelsError(UsageError):
    """A file may contain true labels or a split, and is not in a supported format."""


def is_standard_manifest(file: Path) -> bool:
    return file.name.lower() in _STANDARD_MANIFEST_NAMES


def is_documentation(file: Path) -> bool:
    """Return whether `file` is a README, a licence or similar documentation. `license_plates.csv` is not."""
    if not _DOCUMENTATION_STEM_PATTERN.fullmatch(file.stem):
        return False
    # For example, LICENSE-2.0, in which `.0` is a version and not a file type.
    has_versioned_name = file.stem.isupper() and file.suffix.lower() not in table.MANIFEST_SUFFIXES
    is_compound_word = "_" in file.stem and file.stem.islower() and not file.stem.startswith("read")
    return has_versioned_name or (file.suffix.lower() in _DOCUMENTATION_SUFFIXES and not is_compound_word)


def find_manifest_files(image_files: Collection[Path], files: Sequence[Path]) -> list[Path]:
    """Return the `files` that have a standard manifest name or refer to at least one of `image_files`."""
    names = {image_file.name for image_file in image_files}
    stems = {image_file.stem for image_file in image_files}
    candidate_files = [
        file for file in files if file.suffix.lower() in table.MANIFEST_SUFFIXES and file.stem not in stems
    ]
    candidate_files = [file for file in candidate_files if not is_documentation(file)]
    return [file for file in candidate_files if is_standard_manifest(file) or _contains_image_name(file, names, stems)]


def _contains_image_name(file: Path, names: set[str], stems: set[str]) -> bool:
    is_table = file.suffix.lower() in _TABULAR_SUFFIXES
    try:
        lines = read_lines(file)
    except UsageError:
        return is_table  # treat it as a manifest, so that `read_manifest` reports the error
    if not is_table:  # numeric stems such as `1` also occur in READMEs and as the indices of class lists
        stems = {stem for stem in stems if not stem.isdecimal()}
    for line in lines:
        cells = [cell.strip() for cell in re.split(_CELL_DELIMITER_PATTERN, line)]
        cell_prefixes = [cell.rpartition(" ")[0] for cell in cells]
        if not names.isdisjoint([*cells, *cell_prefixes, *cells[-1].split()[:1]]):
            return True
        if not stems.isdisjoint(cell_prefixes) or (len(cells) > 1 and not stems.isdisjoint(cells)):
            return True
    return False


def check_unread_files(image_files: Collection[Path], other_files: Sequence[Path], options: DataOptions) -> None:
    """Raise `UnreadLabelsError` unless each of `other_files` is known to contain neither labels nor a split."""
    option_files = _get_option_files(options)
    unknown_files = [
        file for file in other_files if file.resolve() not in option_files and not _has_no_labels(file, image_files)
    ]
    if unknown_files:
        listed_files = join_truncated([str(file) for file in unknown_files], _MAX_LISTED_FILES)
        raise UnreadLabelsError(
            f"{listed_files} may contain the true labels or a split of the images, which would not be read. "
            f"A list of the images to audit can be passed as IMAGES. {MANIFEST_ADVICE}"
        )


def find_sidecar_files(image_file: Path) -> list[Path]:
    """Return the files such as `1.json` and `1.png.json` for the image `1.png`."""
    names = (image_file.stem, image_file.name)
    siblings = [file for file in _list_directory(image_file.parent) if file.stem in names]
    return [file for file in siblings if file.is_file() and not is_image_file(file)]


def find_parent_annotations(directory: Path, image_files: Collection[Path]) -> list[Path]:
    """Return the annotations in the parent of `directory`, such as `labels/` or `val.csv` for `images/` or `val/`.

    The parent may contain unrelated files, so an entry needs a name that relates it to the images.
    """
    directory = Path(os.path.normpath(directory.absolute()))
    siblings = [entry for entry in _list_directory(directory.parent) if entry != directory]
    annotations = [entry for entry in siblings if _has_annotation_word(entry) and not is_image_file(entry)]
    same_name_entries = [entry for entry in siblings if directory.name in (entry.stem, f"{entry.stem}_images")]
    manifest_files = find_manifest_files(
        image_files, [entry for entry in annotations + same_name_entries if entry.is_file()]
    )
    if not _has_only_words(directory.name, _DATASET_WORDS):
        return manifest_files
    annotations = [entry for entry in annotations if _has_only_words(entry.stem, _DATASET_WORDS | _ANNOTATION_WORDS)]
    return list(dict.fromkeys(manifest_files + annotations))


def _has_annotation_word(path: Path) -> bool:
    return not _ANNOTATION_WORDS.isdisjoint(split_into_words(path.stem))


def _has_only_words(name: str, expected_words: set[str]) -> bool:
    words = split_into_words(name)
    return bool(words) and expected_words.issuperset(words)


def _list_directory(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.glob("*") if not entry.name.startswith("."))


def _get_option_files(options: DataOptions) -> set[Path]:
    """Return the files that have another purpose, being the value of an option such as `--classes` or `--weights`."""
    paths = [os.path.expanduser(value) for value in vars(options).values() if isinstance(value, str | Path)]  # noqa: PTH111
    return {Path(path).resolve() for path in paths if os.path.isfile(path)}  # noqa: PTH113 - `os.path.isfile` never raises


def _has_no_labels(file: Path, image_files: Collection[Path]) -> bool:
    if file.is_dir():
        return False
    if (
        not file.is_file()
        or file.stat().st_size == 0
        or is_documentation(file)
        or _IGNORED_NAME_PATTERN.fullmatch(file.name)
    ):
        return True
    if file.suffix.lower() in _IGNORED_SUFFIXES:
        return not _has_only_words(file.stem, _ANNOTATION_WORDS)
    is_notes_file = _NOTES_NAME_PATTERN.fullmatch(file.name)
    if not is_notes_file and file.suffix.lower() not in (".csv", ".tsv"):
        return False
    try:
        lines = [line for line in read_lines(file) if line.strip()]
    except UsageError:
        return False
    if is_notes_file:
        text = "\n".join(lines)
        return not any(image_file.name in text for image_file in image_files)
    return len(lines) == 1 and any(find_image_columns(split_cells(lines[0], separator)) for separator in SEPARATORS)
