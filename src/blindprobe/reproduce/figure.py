"""Plot the papers' figures from the reproduced runs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from blindprobe.reproduce.experiment import Experiment, PlotKind
from blindprobe.reproduce.table import MethodResult

MethodResults = Sequence[MethodResult]


def draw_figure(experiment: Experiment, results_by_victim: Sequence[MethodResults], path: Path) -> None:
    """Save the figure of `experiment` to `path`, with one panel for each victim."""
    assert experiment.plot_kind is not None
    figure = Figure(figsize=(6 * len(results_by_victim), 4.2), layout="constrained")
    figure.suptitle(experiment.title, fontsize="medium")
    for panel, method_results in zip(
        figure.subfigures(1, len(results_by_victim), squeeze=False)[0], results_by_victim, strict=True
    ):
        attacked_count = max(result.metrics.eligible_count for result in method_results)
        panel.suptitle(
            f"{method_results[0].run.victim_name[-50:]}, n = {attacked_count:,}", fontsize="small", parse_math=False
        )
        _PLOT_FUNCTIONS[experiment.plot_kind](panel, method_results)
    figure.savefig(path, dpi=120)


def _plot_query_histograms(panel: Any, method_results: MethodResults) -> None:
    for axes, result in zip(panel.subplots(len(method_results), squeeze=False)[:, 0], method_results, strict=True):
        axes.hist([row.queries for row in result.metrics.breaks], bins=20)
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.set(xlabel=f"Queries, {result.run.setup.method}", ylabel="Images")


def _plot_success_curves(panel: Any, method_results: MethodResults) -> None:
    axes = _configure_percent_axes(panel.subplots(), "Queries", "Success")
    for result in method_results:
        points = [
            (0, 0.0),
            *result.metrics.curve_lower_bound,
            (result.run.options.budget, result.metrics.success_rate.value or 0.0),
        ]
        axes.step(*zip(*points, strict=True), where="post", label=result.run.setup.method)
    axes.legend()


def _plot_dimension_sweep(panel: Any, method_results: MethodResults) -> None:
    success_axes, query_axes = panel.subplots(2, sharex=True)
    dimensions = [int(result.run.setup.method.removeprefix("m=")) for result in method_results]
    _configure_percent_axes(success_axes, "", "Success").plot(
        dimensions, [result.metrics.success_rate.value for result in method_results], "o-"
    )
    query_axes.plot(dimensions, [result.metrics.mean_queries_all.value for result in method_results], "o-")
    query_axes.set(xlabel="Dimension m", ylabel="Mean queries, all")


def _plot_effective_rates(panel: Any, method_results: MethodResults) -> None:
    axes = _configure_percent_axes(panel.subplots(), "Queries", "Steps that lower the loss")
    for result in method_results:
        rates = dict(result.effective_rates)
        axes.plot(list(rates), list(rates.values()), ".-", label=result.run.setup.method)
    axes.legend()


def _configure_percent_axes(axes: Any, x_label: str, y_label: str) -> Any:
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 1.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


_PLOT_FUNCTIONS: dict[PlotKind, Callable[[Any, MethodResults], None]] = {
    PlotKind.HISTOGRAM: _plot_query_histograms,
    PlotKind.SUCCESS_CURVE: _plot_success_curves,
    PlotKind.DIMENSION: _plot_dimension_sweep,
    PlotKind.EFFECTIVE_RATE: _plot_effective_rates,
}
