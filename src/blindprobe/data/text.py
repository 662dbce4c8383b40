"""Read UTF-8 text files and delimiter-separated rows, with a size limit."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from blindprobe.errors import UsageError

MAX_TEXT_BYTES = 256_000_000  # the maximum text file size; sufficient for a manifest of two million images
SEPARATORS = ",;\t|"


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, without line endings or a BOM. Raise `UsageError` if it is unreadable."""
    try:
        byte_count = path.stat().st_size
        if byte_count > MAX_TEXT_BYTES:
            raise UsageError(f"{path} has {byte_count:,} bytes, and the limit is {MAX_TEXT_BYTES:,}")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)  # bounded, because `stat` reports size 0 for a pipe or device
        if len(text) > MAX_TEXT_BYTES:
            raise UsageError(f"{path} exceeds the limit of {MAX_TEXT_BYTES:,} bytes")
        return text.split("\n")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, or an empty list if it is not a valid CSV row."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def read_rows(
    path: Path, lines: Sequence[str], separator: str, skipped_line_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-empty row after the first `skipped_line_count` lines."""
    reader = csv.reader(
        (line.rstrip(" ") + "\n" for line in lines[skipped_line_count:]),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    line_number = skipped_line_count + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line_number, cells
            line_number = skipped_line_count + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line_number}: a quotation mark is not closed, or text follows it ({error})"
        ) from error
