"""The formatted table of a sweep, for the terminal, a notebook and the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from blindprobe.formatting import NOT_AVAILABLE_TEXT, format_money, format_number, to_printable
from blindprobe.report.metric_formatting import (
    FormattedMetric,
    format_black_box_robust_accuracy,
    format_clean_accuracy,
    format_success_rate,
)
from blindprobe.results.estimates import Estimate
from blindprobe.results.paired import MetricChange
from blindprobe.store.row import Status
from blindprobe.sweeping.configuration_result import ConfigurationResult


@dataclass(frozen=True)
class TableEntry:
    value: str
    change: str = ""  # formatted difference from the reference configuration's value
    interval: str = ""  # the 95% confidence interval of `change`
    direction: int = 0  # 1 if `change` is significantly better for the defender, and -1 if significantly worse
    notes: Sequence[str] = ()


def build_entries(result: ConfigurationResult) -> dict[str, TableEntry]:
    """Return the table row of `result`, by column header."""
    metrics, direct_metrics = result.metrics, result.direct_metrics.decided_subset
    success_entry = _build_rate_entry(
        format_success_rate(metrics),
        metrics.broken_count,
        metrics.eligible_count,
        result.success_rate_change,
        improvement_sign=-1,
    )
    entries = {
        "Clean accuracy": _build_rate_entry(
            format_clean_accuracy(metrics),
            metrics.correct_count,
            len(metrics.labeled_rows),
            result.clean_accuracy_change,
        ),
        "Attack success rate": replace(success_entry, notes=list_outcome_notes(result)),
        "Robust accuracy": _build_rate_entry(
            format_black_box_robust_accuracy(metrics),
            metrics.held_count,
            metrics.applicable_count,
            result.robust_accuracy_change,
        ),
        "Median queries": _build_queries_entry(direct_metrics.median_queries, result.mean_queries_change),
    }
    record = result.run.record
    if record.price is not None:
        cost = (
            NOT_AVAILABLE_TEXT
            if direct_metrics.cost_of_break is None
            else f"{format_money(direct_metrics.cost_of_break)} {record.currency}".strip()
        )
        entries["Median attack cost"] = TableEntry(cost)
    return entries


def list_outcome_notes(result: ConfigurationResult) -> list[str]:
    """Return a phrase for each nonzero count that qualifies the number of successful attacks."""
    metrics = result.metrics
    counts = {
        "of them transferred from a stricter configuration": len(result.transferred_images),
        "more with unstable successes": metrics.counts[Status.UNSTABLE],
        "more forced to refuse": metrics.abstained_count,
        "with a changed clean prediction": result.unlabeled_clean_counts.lost_count,
        "undecided": metrics.undecided_count,
        "not reached": metrics.not_reached_count,
    }
    return [f"{count:,} {phrase}" for phrase, count in counts.items() if count]


def format_text_table(results: Sequence[ConfigurationResult]) -> str:
    """Return the table as aligned text. It omits the changes and their intervals, which exceed a terminal's width."""
    if not results:
        return ""
    rows = [["", *build_entries(results[0]), ""]]
    for result in results:
        values = [entry.value for entry in build_entries(result).values()]
        rows.append([to_printable(result.title), *values, "; ".join(list_outcome_notes(result))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def format_change_in_points(change: MetricChange) -> str:
    """Return the change of a rate and its interval in percentage points."""
    return " ".join(_format_change(change, _format_percentage_points, "points"))


def _build_rate_entry(
    rate: FormattedMetric, count: int, total_count: int, change: MetricChange | None, *, improvement_sign: int = 1
) -> TableEntry:
    """Return the table entry for `rate`. `improvement_sign` is the sign of a `change` that benefits the defender."""
    value = (
        f"{rate.value} ({count:,} of {total_count:,})" if total_count and not rate.inconclusive_count else rate.value
    )
    if change is None:
        return TableEntry(value)
    return TableEntry(
        value, *_format_change(change, _format_percentage_points, "points"), improvement_sign * change.direction
    )


def _build_queries_entry(median: Estimate, change: MetricChange | None) -> TableEntry:
    value = format_number(median.value)
    if change is None:
        return TableEntry(value)
    return TableEntry(value, *_format_change(change, _format_signed_integer, "on average"), change.direction)


def _format_change(change: MetricChange, format_difference: Callable[[float], str], unit: str) -> tuple[str, str]:
    """Return the formatted change and its interval, which is empty if the sample is too small."""
    lower_bound, upper_bound = change.change.low, change.change.high
    interval = (
        ""
        if lower_bound is None or upper_bound is None
        else f"({format_difference(lower_bound)} to {format_difference(upper_bound)})"
    )
    return f"{format_difference(change.after - change.before)} {unit}", interval


def _format_percentage_points(difference: float) -> str:
    return _format_signed_integer(100 * difference)


def _format_signed_integer(value: float) -> str:
    return f"{round(value):+,d}" if round(value) else "0"
