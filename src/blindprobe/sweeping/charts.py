"""The sweep's charts. SVG text does not wrap, so a legend names one axis of `--vary` and the caption the others."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

from blindprobe.report.charts import Chart, Series
from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.configurations import Configuration

_MAX_SERIES_COUNT = 8  # series per chart; equals the number of distinct line styles in `Chart`


def build_charts(results: Sequence[ConfigurationResult]) -> list[tuple[str, Chart]]:
    """Return each chart with its caption. The series differ in the defense, or else in the access, or else in eps."""
    axis_labels = [_get_axis_labels(result.configuration) for result in results]
    varied_axes = [axis for axis in ("defence", "access", "eps") if len({labels[axis] for labels in axis_labels}) > 1]
    legend_axis, *caption_axes = varied_axes or ["defence"]

    series_by_caption = defaultdict(list)
    for result, labels in zip(results, axis_labels, strict=True):
        caption = ", ".join(labels[axis] for axis in caption_axes)
        series_by_caption[caption].append(Series(labels[legend_axis], result.direct_metrics.curve_lower_bound))
    budget = max((result.run.record.threat.budget for result in results), default=0)
    charts = []
    for caption, series in series_by_caption.items():
        for batch in batched(series, _MAX_SERIES_COUNT, strict=False):
            # A chart with one series has no legend, so its caption names the series.
            caption_parts = [batch[0].name, caption] if len(batch) == 1 else [caption]
            chart = Chart("Queries (log scale)", "Attack success rate", batch, budget, is_log_x=True)
            charts.append((", ".join(filter(None, caption_parts)), chart))
    return charts


def _get_axis_labels(configuration: Configuration) -> dict[str, str]:
    return {
        "defence": str(configuration.defense or "no defence"),
        "access": f"access {configuration.access.option_value}",
        "eps": f"eps {configuration.formatted_eps}",
    }
