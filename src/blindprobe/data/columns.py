"""Identify the image and label columns by name. The keys of an .npz file or a dataset item count as columns too.

An audit without true labels still runs, and reports every image as correctly classified. So if no column is known to
contain the labels, any column that might contain them causes a `UsageError`.
"""

import re
from collections.abc import Iterable, Sequence

from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.options.data import NO_LABELS

# These patterns match the result of `normalize_column_name`. The image patterns are in order of precedence.
_IMAGE_COLUMN_PATTERNS = (
    r"image",
    r"(image|img|photo|picture|file|rel|relative|full)?(file)?(path|file|filename)s?",
    r"(image|img|photo|picture|pic|f|file)(s|names?)?|pixelvalues",
    r"(image|img|photo|picture|file)?ids?|idcode|name",
)
_LABEL_COLUMN_PATTERN = re.compile(
    r"(true|gt)?(labels?|class(es)?|category)(names?|ids?|index|idx)?|y|ytrue|gt|truth|groundtruth"
)
_METADATA_COLUMN_PATTERN = re.compile(
    r"|unnamed\d*|index|idx|row|(image|img)?(width|height|size|url)|urls?|link|licen[cs]e|author|photographer|source"
    r"|date|time|timestamp|split|subset|fold|usage|caption|notes?|comments?|md5|sha\d+|hash|checksum"
)
_MAX_LISTED_COLUMNS = 6


def normalize_column_name(name: str) -> str:
    """Remove case and separators, so that `File Name` equals `file_name`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_image_columns(column_names: Iterable[str]) -> list[str]:
    """Return the columns with a conventional name for images, the most likely first."""
    column_names = list(column_names)
    matches = [
        name
        for pattern in _IMAGE_COLUMN_PATTERNS
        for name in column_names
        if re.fullmatch(pattern, normalize_column_name(name))
    ]
    return list(dict.fromkeys(matches))


def is_label_column(name: str) -> bool:
    """Return whether `name` is a conventional name for true labels."""
    return _LABEL_COLUMN_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_label_candidate(name: str) -> bool:
    """Return whether the column `name` may contain labels, being neither an image column nor known metadata."""
    normalized_name = normalize_column_name(name)
    is_image_column = normalized_name != "name" and bool(find_image_columns([name]))
    return not is_image_column and not _METADATA_COLUMN_PATTERN.fullmatch(normalized_name)


def find_column(requested_name: str, column_names: Iterable[str]) -> str | None:
    """Return the column that matches `requested_name` exactly or, failing that, after normalisation."""
    column_names = list(column_names)
    if requested_name in column_names:
        return requested_name
    return next(
        (name for name in column_names if normalize_column_name(name) == normalize_column_name(requested_name)), None
    )


def find_label_column(
    column_names: Sequence[str], requested_name: str | None, input_name: str, column_noun: str = "column"
) -> str | None:
    """Return the column of true labels, or None if no column can contain them. Raise `UsageError` if it is ambiguous.

    `requested_name` is the value of `--label-column`. `input_name` and `column_noun` are used in error messages.
    """
    if requested_name == NO_LABELS:
        return None
    if requested_name is not None:
        if column := find_column(requested_name, column_names):
            return column
        available_names = _format_column_names(column_names) or "its images"
        raise UsageError(
            f"--label-column: {input_name} has no {column_noun} {requested_name!r}, only {available_names}"
        )
    if column := find_column("label", column_names):
        return column
    conventional_names = [name for name in column_names if is_label_column(name)]
    if len(conventional_names) == 1:
        return conventional_names[0]
    if candidate_columns := conventional_names or [name for name in column_names if is_label_candidate(name)]:
        raise create_ambiguous_label_error(candidate_columns, input_name, column_noun)
    return None


def create_ambiguous_label_error(candidate_columns: Sequence[str], input_name: str, column_noun: str) -> UsageError:
    return UsageError(
        f"{input_name} has no {column_noun} named label, but it has {_format_column_names(candidate_columns)}. "
        f"Select the one with the true labels, as in --label-column {candidate_columns[0]!r}, "
        f"or audit without labels: --label-column {NO_LABELS}"
    )


def _format_column_names(column_names: Sequence[str]) -> str:
    return join_truncated([repr(name) for name in column_names], _MAX_LISTED_COLUMNS)
