"""results.csv and summary.json."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TextIO

from blindprobe.errors import UsageError
from blindprobe.formatting import to_printable, to_valid_unicode
from blindprobe.report.api import Results
from blindprobe.results.estimates import Bounds
from blindprobe.results.gates import Gate
from blindprobe.results.label_checks import find_swapped_classes
from blindprobe.results.metrics import Metrics
from blindprobe.serialization import to_dict
from blindprobe.store.row import Row, Status
from blindprobe.store.schema import FORMAT_VERSION

RESULTS_FILE = "results.csv"
FALLBACK_RESULTS_FILE = "results-new.csv"  # written while another program has locked `RESULTS_FILE`
SUMMARY_FILE = "summary.json"
_CSV_ENCODING = "utf-8-sig"  # without a byte order mark, Excel decodes non-ASCII names incorrectly
_COLUMNS = [column.name for column in fields(Row)]
_PATH_COLUMNS = {"image", "file", "sent_file", "clean_file", "ceiling_file"}
# A spreadsheet formula begins with +, -, = or @, or their full-width forms. A negative number is not a formula.
_FORMULA_PATTERN = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[-+=@\uff0b\uff0d\uff1d\uff20]")


def write_csv_and_summary(results: Results) -> None:
    try:
        _write_rows(results.folder / RESULTS_FILE, results.rows)
        (results.folder / FALLBACK_RESULTS_FILE).unlink(missing_ok=True)
    except UsageError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        _write_rows(results.folder / FALLBACK_RESULTS_FILE, results.rows)
        print(
            f"{RESULTS_FILE} is locked by another program, so the rows are in {FALLBACK_RESULTS_FILE}.", file=sys.stderr
        )
    with open_atomic(results.folder / SUMMARY_FILE) as file:
        file.write(to_json(build_summary(results)) + "\n")


def append_row(run_directory: Path, row: Row) -> None:
    """Append `row` to results.csv during a run. Do nothing if the file is locked, as by a spreadsheet on Windows."""
    with (
        suppress(PermissionError),
        (run_directory / RESULTS_FILE).open("a", encoding=_CSV_ENCODING, newline="") as file,
    ):
        csv.writer(file).writerows([_to_csv_fields(row)] if file.tell() else [_COLUMNS, _to_csv_fields(row)])


def _write_rows(path: Path, rows: list[Row]) -> None:
    with open_atomic(path, _CSV_ENCODING) as file:
        csv.writer(file).writerows([_COLUMNS, *map(_to_csv_fields, rows)])


@contextmanager
def open_atomic(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a temporary text file that atomically replaces `path` on success. An `OSError` becomes a `UsageError`."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("w", encoding=encoding, newline="") as file:
            yield file
        temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def to_json(value: object) -> str:
    """Serialize `value` as strict JSON (no NaN), in ASCII so that it decodes identically in every locale."""
    return json.dumps(_sanitize_strings(value), indent=2, allow_nan=False)


def build_summary(results: Results) -> dict[str, Any]:
    """Return the contents of summary.json."""
    metrics, effective_eps = results.metrics, results.record.threat.effective_eps
    summaries_by_attack = {
        attack: _serialize_metrics(attack_metrics) | {"step_effective_rate": results.step_effective_rate(attack)}
        for attack, attack_metrics in metrics.by_attack.items()
    }
    summaries_by_class = {name: serialize_rates(class_metrics) for name, class_metrics in metrics.by_class.items()}
    return {
        "format_version": FORMAT_VERSION,
        "verdict": results.verdict_parts.headline,
        "warnings": results.verdict_parts.warnings,
        "complete": results.complete,
        "exit_status": results.exit_status,
        "gates": [serialize_gate(gate) for gate in results.gates],
        "next_steps": [to_dict(step) for step in results.next_steps],
        "sent": results.sent,
        "ceiling": _serialize_white_box(metrics),
        "settings": results.record.to_settings() | {"effective_eps": None if metrics.is_minimizing else effective_eps},
        "metrics": _serialize_metrics(metrics)
        | {
            "swapped_classes": find_swapped_classes(metrics),
            "by_attack": summaries_by_attack,
            "by_class": summaries_by_class,
        },
    }


def serialize_gate(gate: Gate) -> dict[str, Any]:
    return asdict(gate) | {"outcome": gate.outcome.value}


def serialize_rates(metrics: Metrics) -> dict[str, Any]:
    """Return the image counts and the rates of `metrics`, with their intervals and ranges, by JSON key."""
    counts = {status.value: metrics.counts[status] for status in Status}
    counts |= {"unfinished": metrics.counts[None], "not_reached": metrics.not_reached_count}
    estimates = _serialize_estimates(
        metrics, "success_rate", "robust_accuracy", "robust_accuracy_to_queries", "clean_accuracy"
    )
    ranges = {
        "success_rate_range": _get_range(metrics.success_bounds),
        "robust_accuracy_range": _get_range(metrics.robust_bounds),
        "robust_accuracy_to_queries_range": _get_range(metrics.robust_bounds_to_queries),
        "clean_accuracy_range": _get_range(metrics.clean_bounds),
    }
    totals = {
        "images": metrics.image_count,
        "eligible": metrics.eligible_count,
        "inconclusive_images": metrics.inconclusive_count,
    }
    return (
        totals | {"counts": counts, "reason_counts": dict(sorted(metrics.reason_counts.items()))} | estimates | ranges
    )


def _get_range(bounds: Bounds | None) -> list[float] | None:
    return None if bounds is None else [bounds.lower, bounds.upper]


def _serialize_white_box(metrics: Metrics) -> dict[str, Any]:
    white_box = metrics.white_box
    return {
        "broken": len(metrics.white_box_successes),
        "not_measured": metrics.white_box_missing_count,
        "reason": white_box.skip_reason if metrics.white_box_missing_count and white_box.skip_reason else None,
        "gradients_masked": white_box.has_masked_gradients if white_box.sampled_count else None,
    }


def _serialize_metrics(metrics: Metrics) -> dict[str, Any]:
    attack_costs = _serialize_estimates(
        metrics, "mean_queries", "median_queries", "mean_queries_all", "median_queries_censored", "median_distance"
    )
    attack_costs["mean_queries_all_range"] = _get_range(metrics.mean_queries_all_bounds)
    metric_names = ("smallest_distance", "cost_of_break", "area", "curve", "eps_curve")
    return serialize_rates(metrics) | attack_costs | {name: getattr(metrics, name) for name in metric_names}


def _serialize_estimates(metrics: Metrics, *names: str) -> dict[str, Any]:
    """Return the keys NAME and NAME_interval for each of `names`, which are `Estimate` properties of `metrics`."""
    values = {}
    for name in names:
        estimate = getattr(metrics, name)
        values[name] = estimate.value
        values[f"{name}_interval"] = None if estimate.low is None else [estimate.low, estimate.high]
    return values


def _to_csv_fields(row: Row) -> list[object]:
    return [
        _escape_csv_field(value, column) if isinstance(value, str) else value for column, value in vars(row).items()
    ]


def _escape_csv_field(text: str, column: str) -> str:
    """Escape control characters and prevent formula injection. A path still refers to the same file."""
    text = to_printable(text)
    if not _FORMULA_PATTERN.match(text):
        return text
    return f"./{text}" if column in _PATH_COLUMNS else f"'{text}"


def _sanitize_strings(value: object) -> object:
    """Convert every string in the nested `value` to valid Unicode."""
    if isinstance(value, dict):
        return {_sanitize_strings(key): _sanitize_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_sanitize_strings(item) for item in value]
    return to_valid_unicode(value) if isinstance(value, str) else value
