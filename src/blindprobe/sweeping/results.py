"""The result type of `blindprobe.sweep`."""

import html
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blindprobe.formatting import format_count, to_printable
from blindprobe.report.verdict import describe_query_usage
from blindprobe.report.warnings import iter_label_warnings
from blindprobe.results.estimates import Estimate
from blindprobe.results.gates import compute_exit_status
from blindprobe.results.paired import MetricChange
from blindprobe.store.row import Status
from blindprobe.sweeping.conclusion import Conclusion, build_conclusion
from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.table import format_text_table


@dataclass(frozen=True, kw_only=True, repr=False)
class SweepResults:
    """The results of a sweep, which may be incomplete."""

    folder: Path  # the output directory
    victim_description: str
    command: Sequence[str]  # command line that repeats the sweep; empty if it was given Python objects
    cells: Sequence[ConfigurationResult]  # one per configuration that has started
    skipped: Mapping[str, str]  # the reason for each incompatible configuration, by title
    not_reached: Sequence[str]  # the titles of the configurations that have not started
    sent: int  # total query count of all configurations
    price: float | None  # cost of 1,000 queries
    currency: str | None
    stopped: str  # why the sweep ended early; empty if it finished

    @property
    def complete(self) -> bool:
        return not self.stopped and all(result.run.complete for result in self.cells)

    @property
    def exit_status(self) -> int:
        return compute_exit_status([], is_complete=self.complete)

    @cached_property
    def conclusion(self) -> Conclusion:
        if self.stopped:
            return Conclusion("The sweep is incomplete, so it recommends nothing yet", [])
        return build_conclusion(self.cells)

    @cached_property
    def warnings(self) -> list[str]:
        warnings = [f"The sweep stopped early: {self.stopped}."] if self.stopped else []
        if self.not_reached:
            warnings.append(f"Not reached: {'; '.join(self.not_reached)}.")
        for result in self.cells[:1]:
            warnings += iter_label_warnings(result.run.metrics, result.run.record.previous_classes)
        return [*warnings, *_describe_undecided_rows(self.cells)]

    @property
    def query_usage(self) -> str:
        return describe_query_usage(self.sent, self.price, self.currency)

    @property
    def verdict(self) -> str:
        lines = [f"{self.conclusion.headline}."]
        lines += [f"{heading}: {text}" for heading, text in self.conclusion.findings]
        notes = [f"Skipped: {title}, since {reason}." for title, reason in self.skipped.items()]
        notes += [self.query_usage, *(f"Warning: {warning}" for warning in self.warnings)]
        sections = [
            "\n".join(map(to_printable, lines)),
            format_text_table(self.cells),
            "\n".join(map(to_printable, notes)),
        ]
        return "\n\n".join(filter(None, sections))

    @cached_property
    def table(self) -> list[dict[str, Any]]:
        """The rows of sweep.csv, in a form that `pandas.DataFrame` accepts."""
        return [_build_table_row(result) for result in self.cells]

    def __repr__(self) -> str:
        return f"<SweepResults {str(self.folder)!r}: {self.conclusion.headline}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.verdict)}</pre>"


def _describe_undecided_rows(results: Sequence[ConfigurationResult]) -> Iterator[str]:
    """Yield a warning per configuration. A cause common to all, such as an unreadable image, is reported once."""
    reasons_by_title = {result.title: _list_undecided_reasons(result) for result in results}
    reason_counts = Counter(reason for reasons in reasons_by_title.values() for reason in reasons)
    common_reasons = [reason for reason, count in reason_counts.items() if count == len(results)]
    if common_reasons:
        image_count_text = format_count(len(common_reasons), "undecided image")
        yield f"Every configuration: {image_count_text}, such as {common_reasons[0]}."
    for title, reasons in reasons_by_title.items():
        if specific_reasons := [reason for reason in reasons if reason_counts[reason] < len(results)]:
            yield f"{title}: {format_count(len(specific_reasons), 'undecided image')}, such as {specific_reasons[0]}."


def _list_undecided_reasons(result: ConfigurationResult) -> list[str]:
    """Return "IMAGE: REASON" for each image that has an undecided row."""
    rows = [row for row in result.run.rows if row.status is Status.GAVE_UP or not row.status.is_final]
    return list({row.image: f"{row.image}: {row.stop_reason.rstrip('.')}" for row in rows}.values())


def _build_table_row(result: ConfigurationResult) -> dict[str, Any]:
    """Return the values of `result` by sweep.csv column. The column names are part of the file format."""
    configuration, metrics, direct_metrics = result.configuration, result.metrics, result.direct_metrics
    return {
        "defence": str(configuration.defense or "none"),
        "eps": configuration.ball.eps,
        "access": configuration.access.option_value,
        "folder": configuration.directory,
        "compared_with": result.reference and result.reference.configuration.directory,
        "complete": result.run.complete,
        "images": metrics.image_count,
        "eligible": metrics.eligible_count,
        "broken": metrics.broken_count,
        "carried": len(result.transferred_images),
        "unstable": metrics.counts[Status.UNSTABLE],
        "abstained": metrics.abstained_count,
        "held": metrics.held_count,
        "undecided": metrics.undecided_count,
        "not_reached": metrics.not_reached_count,
        **_build_estimate_columns("clean_accuracy", metrics.clean_accuracy),
        **_build_change_columns("clean_accuracy", result.clean_accuracy_change),
        **_build_estimate_columns("success_rate", metrics.success_rate),
        **_build_change_columns("success_rate", result.success_rate_change),
        **_build_estimate_columns("still_right", result.robust_accuracy),
        **_build_change_columns("still_right", result.robust_accuracy_change),
        **_build_estimate_columns("median_queries", direct_metrics.median_queries),
        **_build_estimate_columns("mean_queries_all", direct_metrics.mean_queries_all),
        **_build_change_columns("mean_queries_all", result.mean_queries_change),
        "cost_of_break": direct_metrics.cost_of_break,
        "clean_predictions_changed": result.unlabeled_clean_counts.lost_count,
    }


def _build_estimate_columns(name: str, estimate: Estimate) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _build_change_columns(name: str, change: MetricChange | None) -> dict[str, float | None]:
    return _build_estimate_columns(f"{name}_change", change.change if change else Estimate())
