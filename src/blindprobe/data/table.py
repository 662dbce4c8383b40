"""Parse a manifest file into column names and rows, from CSV, whitespace-separated text or JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blindprobe.data.columns import find_image_columns, is_label_column, normalize_column_name
from blindprobe.data.decoding import has_image_suffix
from blindprobe.data.text import SEPARATORS, read_lines, read_rows, split_cells
from blindprobe.errors import UsageError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *JSON_SUFFIXES)
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")

EXPECTED_FORMAT = "expected a table with one row for each image, such as a CSV file with the columns image and label"

_MAX_TITLE_LINES = 50
_WHITESPACE_SEPARATOR = " "  # matches any run of whitespace


@dataclass(frozen=True)
class TableRow:
    location: str  # the row's position in the file for error messages, such as "line 3"
    cells: list[str]  # one value for each entry of `ManifestTable.column_names`


@dataclass(frozen=True)
class ManifestTable:
    column_names: list[str]  # "1", "2", ... if there is no header
    rows: list[TableRow]
    image_columns: list[str]  # the columns that may identify the images, the most likely first
    has_header: bool = True
    # The parsed JSON values of each column, by column name. Empty unless the manifest is JSON.
    json_values: dict[str, list[object]] = field(default_factory=dict)

    def get_column(self, name: str) -> list[str]:
        index = self.column_names.index(name)
        return [row.cells[index] for row in self.rows]


def read_table(path: Path, is_image: Callable[[str], bool]) -> ManifestTable:
    """Read the manifest at `path`. `is_image(cell)` locates the first data row if no header is recognised."""
    lines = read_lines(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return _build_table_from_records(path, list(_iter_json_records(path, lines)), is_image)
    return _parse_table_with_header(path, lines, is_image) or _parse_table_from_first_image(path, lines, is_image)


def _parse_table_with_header(path: Path, lines: list[str], is_image: Callable[[str], bool]) -> ManifestTable | None:
    """Use the line with the most recognised column names as the header, or return None. Title lines may precede it."""
    header_candidates = []
    for line_number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for separator in SEPARATORS:
            cells = _clean_header_cells(split_cells(line, separator))
            if find_image_columns(cells) and not _is_data_row(cells, is_image):
                header_candidates.append((line_number, separator, cells))
    if not header_candidates:
        return None
    line_number, separator, column_names = max(
        header_candidates, key=lambda candidate: _score_header_candidate(candidate[2])
    )
    rows = _build_rows(path, column_names, _split_rows(path, lines, separator, line_number), separator)
    return ManifestTable(column_names, rows, find_image_columns(column_names))


def _is_data_row(cells: list[str], is_image: Callable[[str], bool]) -> bool:
    """Return whether `cells` refer to an image. A label such as `photo` would otherwise suggest a header."""
    has_leading_image_id = not find_image_columns(cells[:1]) and is_image(cells[0])
    return has_leading_image_id or any(map(has_image_suffix, cells))


def _score_header_candidate(cells: list[str]) -> tuple[int, int]:
    """Return a sort key: the number of recognised column names, then the number of non-empty cells."""
    recognized_column_count = len(find_image_columns(cells)) + sum(map(is_label_column, cells))
    return recognized_column_count, sum(map(bool, cells))


def _parse_table_from_first_image(path: Path, lines: list[str], is_image: Callable[[str], bool]) -> ManifestTable:
    """Parse the rows from the first line with an image. The preceding line is the header if it has matching cells."""
    leading_lines = lines[:_MAX_TITLE_LINES]

    def count_image_rows(separator: str) -> int:
        rows = (_split_line(line, separator) for line in leading_lines)
        return sum(len(cells) > 1 and any(map(is_image, cells)) for cells in rows)

    separator = max(SEPARATORS + _WHITESPACE_SEPARATOR, key=count_image_rows)
    leading_rows = [_split_line(line, separator) for line in leading_lines]
    first_data_row_index = next((index for index, cells in enumerate(leading_rows) if any(map(is_image, cells))), None)
    if first_data_row_index is None:
        first_line = next((line for line in lines if line.strip()), "")
        raise UsageError(
            f"{path} needs a header with the column image, such as image,label; it begins {first_line[:80]!r}"
        )
    image_index = next(index for index, cell in enumerate(leading_rows[first_data_row_index]) if is_image(cell))
    data_rows = list(_split_rows(path, lines, separator, first_data_row_index))
    column_count = max(len(_strip_trailing_blanks(cells)) for _, cells in data_rows)
    previous_row = next(
        (_clean_header_cells(cells) for cells in reversed(leading_rows[:first_data_row_index]) if any(cells)), []
    )
    has_header = (
        len(previous_row) == column_count and sum(map(bool, previous_row)) > 1 and bool(previous_row[image_index])
    )
    column_names = previous_row if has_header else [str(column_number) for column_number in range(1, column_count + 1)]
    return ManifestTable(
        column_names, _build_rows(path, column_names, data_rows, separator), [column_names[image_index]], has_header
    )


def _split_rows(
    path: Path, lines: list[str], separator: str, skipped_line_count: int
) -> Iterable[tuple[int, list[str]]]:
    """Return the line number and the cells of each non-empty row after the first `skipped_line_count` lines."""
    if separator != _WHITESPACE_SEPARATOR:
        return read_rows(path, lines, separator, skipped_line_count)
    return [
        (line_number, _split_line(line, _WHITESPACE_SEPARATOR))
        for line_number, line in enumerate(lines[skipped_line_count:], skipped_line_count + 1)
        if line.strip()
    ]


def _split_line(line: str, separator: str) -> list[str]:
    if separator != _WHITESPACE_SEPARATOR:
        return split_cells(line, separator)
    # File names and class names may contain spaces, so the file name ends at its suffix and the label at the line end.
    line = line.strip()
    suffix_end_indices = (word.end() for word in re.finditer(r"\S+", line) if has_image_suffix(word[0].strip('"')))
    name_end_index = next(suffix_end_indices, None)
    if name_end_index is None:
        return line.split()
    file_name, remainder = line[:name_end_index].strip('"'), line[name_end_index:].strip()
    if all(word.isdecimal() for word in remainder.split()):
        return [file_name, *remainder.split()]
    return [file_name, remainder.strip('"')]


def _build_rows(
    path: Path, column_names: list[str], data_rows: Iterable[tuple[int, list[str]]], separator: str
) -> list[TableRow]:
    rows = []
    normalized_header = list(map(normalize_column_name, column_names))
    for line_number, cells in data_rows:
        cells = _strip_trailing_blanks(cells)
        if len(cells) > len(column_names):
            raise UsageError(
                f"{path}, line {line_number}: expected at most {len(column_names)} cells as in the header, got "
                f"{len(cells)}; put quotes around text that contains {separator!r}"
            )
        if list(map(normalize_column_name, cells)) != normalized_header:  # concatenated files repeat the header
            rows.append(TableRow(f"line {line_number}", cells + [""] * (len(column_names) - len(cells))))
    return rows


def _clean_header_cells(cells: list[str]) -> list[str]:
    return _strip_trailing_blanks([cell.lstrip("\ufeff# ") for cell in cells])


def _strip_trailing_blanks(cells: list[str]) -> list[str]:
    end_index = len(cells)
    while end_index and not cells[end_index - 1]:
        end_index -= 1
    return cells[:end_index]


def _iter_json_records(path: Path, lines: list[str]) -> Iterator[tuple[str, object]]:
    """Yield (location, record) for a JSON Lines file, a JSON list, or a JSON mapping from images to labels."""
    if path.suffix.lower() != ".json":
        for item_number, line in enumerate(lines, 1):
            if line.strip():
                yield f"line {item_number}", _parse_json(line, f"{path}, line {item_number}")
        return
    value = _parse_json("\n".join(lines), str(path))
    if isinstance(value, dict):
        if nested_keys := [key for key, label in value.items() if is_nested_json_value(label)]:
            raise UsageError(f"{path} has nested annotations under the key {nested_keys[0]!r}; {EXPECTED_FORMAT}")
        value = [{"image": image, "label": label} for image, label in value.items()]
    for item_number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"item {item_number}", record


def is_nested_json_value(value: object) -> bool:
    """Return whether a JSON value is an object, or a list that contains objects or lists."""
    items = value if isinstance(value, list) else []
    return isinstance(value, dict) or any(isinstance(item, dict | list) for item in items)


def _parse_json(text: str, location: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{location} is not valid JSON: {error}") from error


def _build_table_from_records(
    path: Path, records: list[tuple[str, object]], is_image: Callable[[str], bool]
) -> ManifestTable:
    json_objects = []
    for location, record in records:
        if not isinstance(record, dict):
            raise UsageError(
                f'{path}, {location}: expected an object such as {{"file_name": "1.jpg", "label": "cat"}}, '
                f"got {type(record).__name__}"
            )
        json_objects.append(record)
    if not json_objects:
        raise UsageError(f"there are no images in {path}")
    column_names = list(dict.fromkeys(key for record in json_objects for key in record))
    json_values = {name: [record.get(name) for record in json_objects] for name in column_names}
    columns = {name: _convert_to_cells(values) for name, values in json_values.items()}
    image_columns = find_image_columns(column_names) or [name for name in column_names if is_image(columns[name][0])]
    if not image_columns:
        raise UsageError(
            f"{path} needs the key file_name or image; it has {', '.join(column_names)}; {EXPECTED_FORMAT}"
        )
    rows = [
        TableRow(location, [cells[index] for cells in columns.values()]) for index, (location, _) in enumerate(records)
    ]
    return ManifestTable(column_names, rows, image_columns, json_values=json_values)


def _convert_to_cells(values: Sequence[object]) -> list[str]:
    """Convert a JSON column to CSV cells. Lists are multi-hot if all have the same length and contain only 0 and 1."""
    list_values = [value for value in values if isinstance(value, list)]
    lengths = {len(items) for items in list_values}
    is_multi_hot = (
        len(lengths) == 1 and min(lengths) > 1 and all(item in (0, 1) for items in list_values for item in items)
    )
    cells = []
    for value in values:
        items = value if isinstance(value, list) else [value]
        if is_multi_hot and isinstance(value, list):
            items = [index for index, flag in enumerate(value) if flag]
        cells.append("|".join(map(_convert_to_text, items)))
    return cells


def _convert_to_text(value: object) -> str:
    if value is None or value != value:  # pandas writes a missing number as NaN
        return ""
    return str(int(value)) if isinstance(value, bool) else str(value).strip()
