"""Load samples from a manifest: a table of images with their true labels, target labels and initial images."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blindprobe.data.columns import (
    find_column,
    find_label_column,
    is_label_candidate,
    is_label_column,
    normalize_column_name,
)
from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.data.decoding import create_file_source
from blindprobe.data.labels import normalize_index, split_labels
from blindprobe.data.locator import ImageLocator
from blindprobe.data.split_column import parse_split_column, select_split
from blindprobe.data.splits import SPLIT_KEYWORDS
from blindprobe.data.table import EXPECTED_FORMAT, ManifestTable, is_nested_json_value, read_table
from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.options.data import NO_LABELS, DataOptions

_ROLE_ALIAS_PATTERNS = {"target": r"target(label|class|id|index)", "start": r"start(ing)?(image|file|path|photo)"}
_MIN_TYPO_SIMILARITY = 0.8
_BOOLEAN_VALUES = {"1": True, "true": True, "0": False, "false": False, "": False}
_UNLABELED_COLUMN = "unlabeled"  # Roboflow sets this column for images without a class
_MAX_LISTED_COLUMNS = 6

_Labels = tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    samples_by_file: dict[Path, Sample]  # the samples of all splits, in row order
    unused_columns: dict[str, list[str]]  # the cells of the columns that may define a split
    notices: Sequence[str] = ()  # messages about how the columns are interpreted

    def select_split(self, path: Path, notify: NoticeCallback, options: DataOptions) -> Dataset:
        return select_split(list(self.samples_by_file.values()), self.unused_columns, str(path), notify, options)

    def create_dataset(self, path: Path, notify: NoticeCallback, options: DataOptions) -> Dataset:
        """Return the samples of the audited split, and pass `notices` to `notify`."""
        for notice in self.notices:
            notify(notice)
        return self.select_split(path, notify, options)


def read_manifest(path: Path, options: DataOptions) -> Manifest:
    """Read the CSV, text or JSON manifest at `path`. Raise `UsageError` if its rows or columns are ambiguous."""
    locator = ImageLocator(path)
    table = read_table(path, locator.is_image)
    if not table.rows:
        return Manifest({}, {})
    _reject_duplicate_columns(path, table)
    image_column, roots = _find_image_column(path, table, locator)
    other_columns = [name for name in table.column_names if name and name != image_column]
    requested_column = options.label_column and find_column(options.label_column, other_columns)
    role_columns = {
        role: _find_role_column(path, role, [column for column in other_columns if column != requested_column])
        for role in _ROLE_ALIAS_PATTERNS
    }
    other_columns = [name for name in other_columns if name not in role_columns.values()]
    split_columns = [name for name in other_columns if name != requested_column and _is_split_column(table, name)]
    label_candidates = [name for name in other_columns if options.label_column or name not in split_columns]
    label_columns = _find_label_columns(path, table, label_candidates, options.label_column)
    unused_columns = {name: table.get_column(name) for name in other_columns if name not in label_columns}
    notices = []
    if unused_names := [name for name in unused_columns if name not in split_columns and table.has_header]:
        notices.append(f"Columns of {path.name} that are not used: {', '.join(unused_names).lower()}.")
    if table.has_header and label_columns and normalize_column_name(label_columns[0]) != "label":
        notices.append(
            f"The true labels are read from {join_truncated(label_columns, _MAX_LISTED_COLUMNS)} in {path.name}."
        )

    empty_cells = [""] * len(table.rows)
    target_cells, initial_cells = (
        table.get_column(role_column) if role_column else empty_cells for role_column in role_columns.values()
    )
    columns = (table.get_column(image_column), _read_labels(table, label_columns), target_cells, initial_cells)
    vector_mask = _find_label_vectors(path, table, label_columns)
    samples: dict[Path, Sample] = {}
    locations: dict[Path, str] = {}
    for row, has_vector, image_cell, labels, target_cell, initial_cell in zip(
        table.rows, vector_mask, *columns, strict=True
    ):
        if not image_cell:
            raise UsageError(f"{path}, {row.location}: the image cell is empty")
        file = locator.find_file(image_cell, roots)
        if file in locations:
            raise UsageError(
                f"{path}, {row.location}: {image_cell} is on {locations[file]} too; "
                "list it once, with its labels as a|b"
            )
        locations[file] = row.location
        initial_source = (
            create_file_source(locator.find_file(initial_cell, roots), initial_cell, options.bit_depth)
            if initial_cell
            else None
        )
        sample = Sample(
            create_file_source(file, image_cell, options.bit_depth), labels, split_labels(target_cell), initial_source
        )
        samples[file] = replace(sample, is_negative=not labels, is_multi_hot=len(labels) > 1) if has_vector else sample
    return Manifest(samples, unused_columns, notices)


def _is_split_column(table: ManifestTable, name: str) -> bool:
    """Return whether the column `name` defines splits. A name such as `train` is excluded, as it may be a class."""
    return name.lower() not in SPLIT_KEYWORDS and parse_split_column(name, table.get_column(name)) is not None


def _find_label_vectors(path: Path, table: ManifestTable, label_columns: list[str]) -> list[bool]:
    """Return for each row whether it lists all classes of its image, as a JSON list or in a column for each class."""
    if len(label_columns) == 1 and table.json_values:
        values = table.json_values[label_columns[0]]
        if any(map(is_nested_json_value, values)):
            raise UsageError(f"{path} has nested annotations under the key {label_columns[0]!r}; {EXPECTED_FORMAT}")
        return [isinstance(value, list) for value in values]
    if len(label_columns) < 2:
        return [False] * len(table.rows)
    return [any(cells) for cells in zip(*map(table.get_column, label_columns), strict=True)]


def _reject_duplicate_columns(path: Path, table: ManifestTable) -> None:
    casefolded_names = [name.casefold() for name in table.column_names if name]
    for name in casefolded_names:
        if casefolded_names.count(name) > 1 and (is_label_candidate(name) or name == "image"):
            raise UsageError(f"{path} has more than one column named {name}")


def _find_image_column(path: Path, table: ManifestTable, locator: ImageLocator) -> tuple[str, list[Path]]:
    """Return the first image column whose files exist, and the directories to which its cells are relative."""
    for name in table.image_columns:
        if roots := locator.find_roots(table.get_column(name)):
            return name, roots
    first_cell = next(filter(None, table.get_column(table.image_columns[0])), None)
    if first_cell is None:
        raise UsageError(f"{path}: the column {table.image_columns[0]} is empty")
    example_file = locator.find_file(first_cell, [])
    raise UsageError(
        f"none of the images in {path} exists, such as {example_file}; {EXPECTED_FORMAT}, "
        "with paths relative to the CSV"
    )


def _find_role_column(path: Path, role: str, column_names: list[str]) -> str | None:
    """Return the column for `role`, "target" or "start". Reject a similar name, which would be silently ignored."""
    if column := find_column(role, column_names):
        return column
    for name in column_names:
        normalized_name = normalize_column_name(name)
        is_typo = bool(difflib.get_close_matches(role, [normalized_name], cutoff=_MIN_TYPO_SIMILARITY))
        if is_typo or re.match(_ROLE_ALIAS_PATTERNS[role], normalized_name):
            raise UsageError(
                f"{path} has a column {name!r} but none named {role}; rename or remove it or, "
                f"if it contains the true labels, pass --label-column {name!r}"
            )
    return None


def _find_label_columns(
    path: Path, table: ManifestTable, column_names: list[str], requested_name: str | None
) -> list[str]:
    """Return no column, one column of labels, or a binary column for each class.

    `requested_name` is the value of `--label-column`.
    """
    if requested_name and "," in requested_name and not find_column(requested_name, column_names):
        class_columns = [
            find_label_column(column_names, part.strip(), str(path)) or part for part in requested_name.split(",")
        ]
        for name in class_columns:
            if invalid_cell_description := _describe_first_non_boolean_cell(table, name):
                raise UsageError(
                    f"--label-column: expected a column of 0 and 1 for each class, but in {path}, "
                    f"{invalid_cell_description}"
                )
        return class_columns
    if requested_name is None:
        column_names = [name for name in column_names if any(table.get_column(name))]
        if not table.has_header:
            return _find_headerless_label_columns(path, table, column_names)
        if class_columns := _find_class_columns(path, table, column_names):
            return class_columns
    column = find_label_column(column_names, requested_name, str(path))
    return [column] if column else []


def _find_headerless_label_columns(path: Path, table: ManifestTable, column_numbers: list[str]) -> list[str]:
    if len(column_numbers) > 1 or (column_numbers and _is_row_index_candidate(table, column_numbers[0])):
        raise UsageError(
            f"{path} has no header, so select the column with the true labels, "
            f"as in --label-column {column_numbers[0]}, or audit without labels: --label-column {NO_LABELS}"
        )
    return column_numbers


def _is_row_index_candidate(table: ManifestTable, column_number: str) -> bool:
    """Return whether the column precedes the image column and contains distinct integers, like a row index."""
    cells = table.get_column(column_number)
    is_before_images = int(column_number) < int(table.image_columns[0])
    return is_before_images and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _find_class_columns(path: Path, table: ManifestTable, column_names: list[str]) -> list[str]:
    """Return the binary columns, one for each class, if there are several and no other column may contain labels."""
    if any(map(is_label_column, column_names)):
        return []
    class_columns = [name for name in column_names if not _describe_first_non_boolean_cell(table, name)]
    label_candidates = [name for name in column_names if is_label_candidate(name)]
    # A class may have a metadata name such as `note`. Such a column counts as metadata, like a binary `fold`, only if
    # an image would otherwise have several classes.
    if any(len(labels) > 1 for labels in _read_flagged_classes(table, class_columns)):
        class_columns = [name for name in class_columns if name in label_candidates]
    other_candidates = [name for name in label_candidates if name not in class_columns]
    malformed_columns = [name for name in other_candidates if _has_mostly_boolean_cells(table, name)]
    if len(class_columns) + len(malformed_columns) < 2:
        return []
    if other_candidates:
        raise UsageError(
            f"{path} may have a column of 0 and 1 for each class, but "
            f"{_describe_first_non_boolean_cell(table, other_candidates[0])}. Select the columns of all classes, as in "
            f"--label-column {','.join(class_columns + malformed_columns)!r}; or the one column with the true labels, "
            f"as in --label-column {other_candidates[0]!r}; or audit without labels: --label-column {NO_LABELS}"
        )
    return class_columns


def _has_mostly_boolean_cells(table: ManifestTable, name: str) -> bool:
    return 2 * sum(_parse_boolean(cell) is not None for cell in table.get_column(name)) > len(table.rows)


def _describe_first_non_boolean_cell(table: ManifestTable, name: str) -> str | None:
    """Return the value and location of the first non-boolean cell in the column `name`, or None if there is none."""
    for row, cell in zip(table.rows, table.get_column(name), strict=True):
        if _parse_boolean(cell) is None:
            return f"{name!r} is {cell!r} on {row.location}"
    return None


def _parse_boolean(cell: str) -> bool | None:
    return _BOOLEAN_VALUES.get(normalize_index(cell).lower())


def _read_flagged_classes(table: ManifestTable, class_columns: list[str]) -> list[_Labels]:
    """Return for each row the names of the `class_columns` that are set."""
    indices = {name: table.column_names.index(name) for name in class_columns if name.lower() != _UNLABELED_COLUMN}
    return [tuple(name for name, index in indices.items() if _parse_boolean(row.cells[index])) for row in table.rows]


def _read_labels(table: ManifestTable, label_columns: list[str]) -> list[_Labels]:
    if len(label_columns) == 1:
        return [split_labels(cell) for cell in table.get_column(label_columns[0])]
    return _read_flagged_classes(table, label_columns)
