"""Formatting of metrics. A rate becomes a range if undecided or unreached images could change it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from blindprobe.formatting import format_count, format_money, format_number, format_percent
from blindprobe.report.intervals import format_interval
from blindprobe.results.estimates import Bounds, Estimate
from blindprobe.results.metrics import Metrics


@dataclass(frozen=True)
class FormattedMetric:
    value: str
    interval: str = ""  # the 95% confidence interval; empty if `value` is a range
    inconclusive_count: int = 0  # number of undecided or unreached images; if nonzero, `value` is a range

    @property
    def note(self) -> str:
        if self.inconclusive_count:
            return f"{format_count(self.inconclusive_count, 'image')} undecided"
        return f"95% interval {self.interval}" if self.interval else ""

    def __str__(self) -> str:
        return f"{self.value} ({self.note})" if self.note else self.value


def format_success_rate(metrics: Metrics) -> FormattedMetric:
    return _format_rate(metrics.success_rate, metrics.success_bounds)


def format_robust_accuracy(metrics: Metrics) -> FormattedMetric:
    return _format_rate(metrics.robust_accuracy, metrics.robust_bounds)


def format_black_box_robust_accuracy(metrics: Metrics) -> FormattedMetric:
    return _format_rate(metrics.robust_accuracy_to_queries, metrics.robust_bounds_to_queries)


def format_clean_accuracy(metrics: Metrics) -> FormattedMetric:
    return _format_rate(metrics.clean_accuracy, metrics.clean_bounds)


def format_median_queries(metrics: Metrics) -> FormattedMetric:
    """Return the censored median over the decided images. A trailing + marks a value that is censored at the budget."""

    def format_queries(query_count: float | None) -> str:
        return format_number(query_count) + ("+" if query_count == metrics.budget else "")

    return _format_median(metrics, metrics.decided_subset.median_queries_censored, format_queries)


def format_median_cost(metrics: Metrics) -> str | None:
    """Return the cost of the censored median query count as text, or None if the run has no price."""
    query_count = metrics.decided_subset.median_queries_censored.value
    cost = None if query_count is None else metrics.compute_cost(query_count)
    return None if cost is None else format_money(cost) + ("+" if query_count == metrics.budget else "")


def format_median_distance(metrics: Metrics, format_distance: Callable[[float | None], str]) -> FormattedMetric:
    """Return the censored median perturbation size over the decided images, for `--eps min`."""

    def format_censored_distance(distance: float | None) -> str:
        return "none found" if distance == math.inf else format_distance(distance)

    return _format_median(metrics, metrics.decided_subset.median_distance_censored, format_censored_distance)


def describe_median_population(metrics: Metrics) -> str:
    """Return a phrase that states which images the censored medians cover."""
    subset = metrics.decided_subset
    image_count_text = format_count(subset.applicable_count, "decided image" if metrics.inconclusive_count else "image")
    misclassified_count = subset.applicable_count - subset.eligible_count
    return (
        f"{image_count_text}, with {misclassified_count:,} misclassified counted as 0"
        if misclassified_count
        else image_count_text
    )


def _format_median(
    metrics: Metrics, estimate: Estimate, format_value: Callable[[float | None], str]
) -> FormattedMetric:
    """Format the median `estimate`, omitting its interval if that has zero width or any image is undecided.

    With undecided images, the decided ones are not a random sample, so the interval would be invalid.
    """
    has_interval = not metrics.inconclusive_count and estimate.low != estimate.high
    return FormattedMetric(
        format_value(estimate.value), format_interval(estimate, format_value) if has_interval else ""
    )


def _format_rate(estimate: Estimate, bounds: Bounds | None) -> FormattedMetric:
    if bounds is None or not bounds.inconclusive_count:
        return FormattedMetric(format_percent(estimate.value), format_interval(estimate))
    return FormattedMetric(
        f"{format_percent(bounds.lower)} to {format_percent(bounds.upper)}",
        inconclusive_count=bounds.inconclusive_count,
    )
