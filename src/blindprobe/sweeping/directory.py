"""The output directory of a sweep: one run directory per configuration, and the combined table and report."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from blindprobe.errors import UsageError
from blindprobe.report.export import open_atomic
from blindprobe.store.run_store import COUNTER_FILE_NAME, DATABASE_FILE_NAME, read_sent_count

SWEEP_SUMMARY_FILE = "sweep.json"
SWEEP_TABLE_FILE = "sweep.csv"
SWEEP_SUMMARY_SIGNATURE = {"generator": "blindprobe"}  # identifies sweep.json, a file name that other programs use too
# The keys that identify a sweep.json of version 0.2.0, which has no signature.
_UNSIGNED_SUMMARY_KEYS = {"verdict", "findings", "best", "exit_status", "cells", "left_out", "not_reached"}
_LOCK_FILE = ".sweep.lock"


@contextmanager
def lock_sweep_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary, and lock it against other processes, since the configurations share a cap.

    Raises `UsageError` if it is locked, inaccessible, or neither empty nor the directory of a sweep.
    """
    with ExitStack() as resources:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if not _is_directory_empty(directory) and not _is_sweep_directory(directory):
                raise UsageError(
                    f"--out {directory} contains other files than a sweep's; expected a new or empty directory"
                )
            resources.enter_context(FileLock(directory / _LOCK_FILE, timeout=0))
            if _is_directory_empty(directory):
                with open_atomic(directory / SWEEP_SUMMARY_FILE) as file:
                    file.write(json.dumps(SWEEP_SUMMARY_SIGNATURE) + "\n")
        except Timeout:
            raise UsageError(f"--out {directory} is locked: another process is running the sweep") from None
        except OSError as error:
            raise UsageError(f"cannot open the directory --out {directory}: {error}") from error
        yield


def _is_directory_empty(directory: Path) -> bool:
    return not _list_visible_names(directory)


def _list_visible_names(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


def _is_sweep_directory(directory: Path) -> bool:
    """Return whether a sweep wrote the sweep.json in `directory`."""
    try:
        summary = json.loads((directory / SWEEP_SUMMARY_FILE).read_bytes())
    except FileNotFoundError, IsADirectoryError, ValueError:
        return False
    if summary == {}:  # the placeholder that version 0.2.0 wrote until its first configuration had finished
        return _list_visible_names(directory) == {SWEEP_SUMMARY_FILE, "cells"} and any(
            directory.glob(f"cells/*/{DATABASE_FILE_NAME}")
        )
    return isinstance(summary, dict) and (
        summary.items() >= SWEEP_SUMMARY_SIGNATURE.items() or summary.keys() >= _UNSIGNED_SUMMARY_KEYS
    )


def count_sent_queries(sweep_directory: Path, *, excluded_directory: str | None = None) -> int:
    """Count the queries of all runs in `sweep_directory`, including those of earlier sweeps with another `--vary`.

    `excluded_directory` is a run directory to omit, relative to `sweep_directory`.
    """
    run_directories = [path.parent for path in sweep_directory.glob(f"cells/*/{COUNTER_FILE_NAME}")]
    return sum(
        read_sent_count(directory)
        for directory in run_directories
        if excluded_directory is None or directory != sweep_directory / excluded_directory
    )
