"""Parse a class list from lines of text, which contain names in index order or names with explicit indices."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from blindprobe.data.columns import normalize_column_name
from blindprobe.data.labels import normalize_index
from blindprobe.data.text import SEPARATORS, split_cells

SYNSET_ID_PATTERN = re.compile(r"n\d{8}")

_HEADER_PATTERN = re.compile(r"(class|label|category|display)?(names?|id|index|idx)|class(es)?|labels?|category")
# Patterns for the name of the class index column, in order of precedence.
_INDEX_COLUMN_PATTERNS = (r"(class|label|category)?(index|idx)", r"(class|label|category)?(id|number|no)")
_LEADING_INDEX_PATTERN = re.compile(r"(?P<index>\d+)(?P<delimiter>\s*[:=]\s*|[.)]\s+|\s+-\s+|\s+)(?P<name>.+)")
_TRAILING_INDEX_PATTERN = re.compile(r"(?P<name>.+?)(?P<delimiter>\s*[:=]\s*|\s+-\s+|\s+)(?P<index>\d+)")
_MAX_TITLE_LINES_PER_ROW = 3
_MAX_INDEX_TO_COUNT_RATIO = 2  # upper bound on a class index, as a multiple of the line count

NamesByLabel = dict[str, list[str]]  # maps each label, usually a class index, to its class names


def parse_class_lines(lines: Sequence[str]) -> NamesByLabel:
    """Return the names of each class index. Raise `ValueError` if `lines` are ambiguous or inconsistent."""
    lines = [line.strip() for line in lines if line.strip(SEPARATORS + ' "') and not line.startswith(("# ", "sep="))]
    for separator in SEPARATORS:
        if table_classes := _parse_table([split_cells(line, separator) for line in lines]):
            return table_classes
    if len(lines) == 1:
        cells = max((split_cells(lines[0], separator) for separator in SEPARATORS), key=len)
        return _enumerate_names([cell for cell in cells if cell])
    names = [strip_quotes(line.rstrip(SEPARATORS)) for line in lines]
    if names and (classes := _parse_space_delimited_table(names[0], names[1:])):
        return classes
    if names and (_HEADER_PATTERN.fullmatch(normalize_column_name(names[0])) or names[0].endswith(":")):
        del names[0]
    return (
        _parse_numbered_lines(names, _LEADING_INDEX_PATTERN)
        or _parse_numbered_lines(names, _TRAILING_INDEX_PATTERN)
        or _enumerate_names(names)
    )


def strip_quotes(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip())


def _enumerate_names(names: Sequence[str]) -> NamesByLabel:
    return {str(index): [name] for index, name in enumerate(names)}


def _parse_table(rows: list[list[str]]) -> NamesByLabel | None:
    """Parse a table with an index column, below an optional title and header. Return None for any other layout."""
    nonempty_cells = [[normalize_index(cell) for cell in row if cell] for row in rows]
    index_row_mask = [len(row) > 1 and any(map(str.isdecimal, row)) for row in nonempty_cells]
    first_data_row_index = _find_first_data_row(index_row_mask)
    if first_data_row_index is None:
        return None
    previous_row_text = "".join(nonempty_cells[first_data_row_index - 1]) if first_data_row_index else ""
    if previous_row_text.isdecimal() and previous_row_text != "0":  # pandas writes the header 0 for an unnamed column
        first_data_row_index -= 1  # the previous row is a data row with a missing cell, not a title
    if False in index_row_mask[first_data_row_index:]:
        raise ValueError(
            f"expected an index and a name in each row, got "
            f"{nonempty_cells[index_row_mask.index(False, first_data_row_index)]}"
        )
    data_rows = nonempty_cells[first_data_row_index:]
    column_names = _get_column_names(
        rows[first_data_row_index], rows[first_data_row_index - 1] if first_data_row_index else []
    )
    index_column = _find_index_column(data_rows, column_names)
    name_columns = [column for column, column_name in enumerate(column_names) if "name" in column_name]
    entries = []
    for row in data_rows:
        name_mask = (
            not name_columns or column in name_columns or SYNSET_ID_PATTERN.fullmatch(cell)
            for column, cell in enumerate(row)
        )
        cells = [
            cell
            for column, (cell, is_name) in enumerate(zip(row, name_mask, strict=True))
            if is_name and column != index_column
        ]
        non_numeric_cells = [cell for cell in cells if not cell.isdecimal()]
        entries.append((row[index_column], non_numeric_cells or cells))
    return _build_class_mapping(entries)


def _get_column_names(first_row: list[str], header: list[str]) -> list[str]:
    """Return a name for each non-empty cell of `first_row`. All are empty if `header` is a title of a single cell."""
    if sum(map(bool, header)) < 2:
        header = []
    return [
        normalize_column_name(header[column]) if column < len(header) else ""
        for column, cell in enumerate(first_row)
        if cell
    ]


def _find_index_column(data_rows: list[list[str]], column_names: list[str]) -> int:
    column_count = min(map(len, data_rows))
    columns = {
        column: [row[column] for row in data_rows]
        for column in range(column_count)
        if "name" not in column_names[column]
    }
    numeric_columns = {column: cells for column, cells in columns.items() if all(map(str.isdecimal, cells))}
    if not numeric_columns:
        raise ValueError("expected a column with an index in every row, found none")
    zero_based_columns = [column for column, cells in numeric_columns.items() if _get_range_start(cells) == 0]
    named_columns = [
        column
        for pattern in _INDEX_COLUMN_PATTERNS
        for column in numeric_columns
        if re.fullmatch(pattern, column_names[column])
    ]
    if named_columns:
        return next((column for column in named_columns if column in zero_based_columns), named_columns[0])
    first_column, *other_columns = zero_based_columns or numeric_columns
    row_indices = [str(index) for index in range(len(data_rows))]
    if (
        zero_based_columns
        and numeric_columns[first_column] != row_indices
        and any(numeric_columns[column] != numeric_columns[first_column] for column in other_columns)
    ):
        raise ValueError("two columns may contain the class indices; add a header such as name,index")
    return first_column


def _parse_space_delimited_table(header: str, lines: list[str]) -> NamesByLabel | None:
    """Parse `lines` under the `header` "name index" or "index name", which also disambiguates numeric names."""
    words = [normalize_column_name(word) for word in header.split()]
    if len(words) != 2 or not all(map(_HEADER_PATTERN.fullmatch, words)):
        return None
    index_column_mask = [any(re.fullmatch(pattern, word) for pattern in _INDEX_COLUMN_PATTERNS) for word in words]
    if sum(index_column_mask) != 1:
        return None
    pattern = _LEADING_INDEX_PATTERN if index_column_mask[0] else _TRAILING_INDEX_PATTERN
    numbered_lines = [line for line in (_NumberedLine.from_line(text, pattern) for text in lines) if line]
    if len(numbered_lines) < len(lines):
        return None
    return _build_class_mapping([(line.index, [line.name]) for line in numbered_lines])


@dataclass(frozen=True)
class _NumberedLine:
    index: str
    name: str
    has_delimiter: bool  # punctuation separates the index from the name, as in `0: cat`

    @classmethod
    def from_line(cls, line: str, pattern: re.Pattern[str]) -> _NumberedLine | None:
        match = pattern.fullmatch(line)
        return cls(match["index"], strip_quotes(match["name"]), bool(match["delimiter"].strip())) if match else None


def _parse_numbered_lines(lines: list[str], pattern: re.Pattern[str]) -> NamesByLabel | None:
    """Parse lines such as `0 cat`, `0: cat` or `cat 0`. Return None if the numbers are not class indices."""
    parsed_lines = [_NumberedLine.from_line(line, pattern) for line in lines]
    numbered_lines = [line for line in parsed_lines if line]
    first_data_row_index = _find_first_data_row([line is not None for line in parsed_lines])
    if first_data_row_index is None or not _are_numbers_class_indices(numbered_lines):
        return None
    if None in parsed_lines[first_data_row_index:]:
        raise ValueError(
            f"expected an index and a name on each line, got {lines[parsed_lines.index(None, first_data_row_index)]!r}"
        )
    return _build_class_mapping([(line.index, [line.name]) for line in numbered_lines])


def _are_numbers_class_indices(lines: list[_NumberedLine]) -> bool:
    """Return whether the numbers are class indices, and not parts of names such as `30 km/h` or `grade 2`."""
    indices = [line.index for line in lines]
    if min(map(int, indices)) != 0 and _get_range_start(indices) != 1:
        return False
    if all(line.has_delimiter for line in lines):
        return True
    name_counts = Counter(line.name.lower().removesuffix("s") for line in lines)
    has_repeated_names = 2 * len(name_counts) <= len(lines) or 2 * max(name_counts.values()) > len(lines)
    return not has_repeated_names and max(map(int, indices)) <= _MAX_INDEX_TO_COUNT_RATIO * len(lines)


def _find_first_data_row(index_row_mask: list[bool]) -> int | None:
    """Return the index of the first numbered row, or None if too few rows are numbered to form an indexed list."""
    indexed_row_count = sum(index_row_mask)
    if indexed_row_count < 2 or len(index_row_mask) - indexed_row_count > _MAX_TITLE_LINES_PER_ROW * indexed_row_count:
        return None
    return index_row_mask.index(True)


def _build_class_mapping(entries: list[tuple[str, list[str]]]) -> NamesByLabel:
    """Convert (index, names) pairs to a mapping. Raise `ValueError` unless the indices are 0 to N - 1."""
    classes = {str(int(index)): names for index, names in entries}
    if entries and _get_range_start([index for index, _ in entries]) == 1:
        raise ValueError(
            "the classes are numbered from 1, but a model's outputs are indexed from 0; renumber them or, "
            'if the model does return these numbers as labels, use JSON such as {"1": "cat"}. '
            'If the numbers are part of the names, use a JSON list such as ["1 cat", "2 dogs"]'
        )
    if missing_indices := [index for index in range(len(entries)) if str(index) not in classes]:
        raise ValueError(f"{len(entries)} classes are listed, but none has the index {missing_indices[0]}")
    return classes


def _get_range_start(indices: list[str]) -> int | None:
    """Return the lowest index if `indices` are a permutation of consecutive integers, and otherwise None."""
    numbers = sorted(map(int, indices))
    return numbers[0] if numbers == list(range(numbers[0], numbers[0] + len(numbers))) else None
