"""Markdown tables that compare the reproduced results with the published ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from blindprobe.formatting import format_count, format_number, format_percent, to_printable
from blindprobe.report.api import Results
from blindprobe.report.intervals import format_interval
from blindprobe.reproduce.experiment import VICTIM_TITLES, Experiment, Metric
from blindprobe.reproduce.plan import PlannedRun
from blindprobe.results.estimates import Estimate, estimate_mean, estimate_median
from blindprobe.results.metrics import Metrics
from blindprobe.store.row import Status


@dataclass(frozen=True)
class MethodResult:
    run: PlannedRun
    results: Results

    @cached_property
    def metrics(self) -> Metrics:
        """The metrics of the finished rows. `gave_up` counts as a failure, since the papers evaluate the attack."""
        finished_rows = [row for row in self.results.rows if row.status.is_final]
        rows = [replace(row, status=Status.HELD) if row.status is Status.GAVE_UP else row for row in finished_rows]
        return Metrics(rows, self.run.options.budget)

    @property
    def effective_rates(self) -> list[tuple[int, float]]:
        return self.results.step_effective_rate(self.run.options.attack[0])


_METRIC_GETTERS: dict[Metric, Callable[[MethodResult], Estimate]] = {
    Metric.SUCCESS_RATE: lambda result: result.metrics.success_rate,
    Metric.MEAN_QUERIES: lambda result: result.metrics.mean_queries,
    Metric.MEAN_QUERIES_ALL: lambda result: result.metrics.mean_queries_all,
    Metric.AUC: lambda result: Estimate(result.metrics.area),
    Metric.MEDIAN_QUERIES: lambda result: result.metrics.median_queries,
    Metric.MEAN_L2: lambda result: estimate_mean([row.distance or 0.0 for row in result.metrics.breaks]),
    Metric.EFFECTIVE_RATE: lambda result: estimate_median([rate for _, rate in result.effective_rates]),
}


def format_victim_table(experiment: Experiment, method_results: Sequence[MethodResult]) -> str:
    """Return the heading, table and caveats for `method_results`, which must all be for one victim."""
    run = method_results[0].run
    columns = [
        ["Method", *(result.run.setup.method for result in method_results)],
        ["Attacked", *(f"{result.metrics.eligible_count:,}" for result in method_results)],
    ]
    for metric in experiment.metrics:
        format_value = format_percent if metric in (Metric.SUCCESS_RATE, Metric.EFFECTIVE_RATE) else format_number
        columns.append(
            [metric, *(_format_estimate(_METRIC_GETTERS[metric](result), format_value) for result in method_results)]
        )
        published_values = [result.run.published_values.get(metric, "") for result in method_results]
        if any(published_values):
            columns.append(
                ["Paper", *(value if isinstance(value, str) else format_value(value) for value in published_values)]
            )
    options, reference_title = run.options, VICTIM_TITLES[experiment.get_reference_victim(run.victim)]
    budgets = " or ".join(dict.fromkeys(f"{result.run.options.budget:,}" for result in method_results))
    protocol = f"{options.norm} {options.eps}, {options.pixels} pixels, a budget of {budgets}"
    heading = f"{run.victim_name}, {protocol}. Paper: {reference_title}."
    return "\n\n".join(
        [to_printable(heading), _format_markdown_table(columns), *filter(None, map(_format_caveat, method_results))]
    )


def _format_estimate(estimate: Estimate, format_value: Callable[[float | None], str]) -> str:
    interval_text = format_interval(estimate, format_value)
    return format_value(estimate.value) + (f" ({interval_text})" if interval_text else "")


def _format_caveat(result: MethodResult) -> str:
    run, results = result.run, result.results
    errors = [row.stop_reason for row in results.rows if not row.status.is_final]
    remarks = []
    if errors:
        remarks.append(
            f"{format_count(len(errors), 'image')} excluded after an error or interruption, such as: {errors[0]}"
        )
    if results.record.stopped:
        remarks.append(f"unfinished: {results.record.stopped}")
    return to_printable(f"{run.setup.method}: {'; '.join(remarks)}.") if remarks else ""


def _format_markdown_table(columns: list[list[str]]) -> str:
    for column in columns:
        width = max(map(len, column))
        column[:] = [text.ljust(width) for text in (column[0], "-" * width, *column[1:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
