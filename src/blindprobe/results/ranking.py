"""Ranking of rows and classes by robustness, in ascending order."""

import math
import statistics
from collections.abc import Iterable

from blindprobe.results.metrics import Metrics
from blindprobe.store.row import Row, Status

_MIN_CLASS_SIZE = 5
_SIGNIFICANCE_LEVEL = 0.05
_STATUSES_BY_ROBUSTNESS = (
    Status.BROKEN,
    Status.UNSTABLE,
    Status.ABSTAINED,
    Status.BLOCKED,
    Status.GAVE_UP,
    Status.ERROR,
    Status.PENDING,
    Status.HELD,
    Status.ALREADY_WRONG,
    Status.NOT_APPLICABLE,
)


def sort_rows_by_robustness(rows: Iterable[Row], *, is_minimizing: bool) -> list[Row]:
    """Return `rows`, least robust first.

    Black-box successes are ordered by queries or, if `is_minimizing`, by distance. White-box successes follow them.
    """

    def get_sort_key(row: Row) -> tuple[int, float]:
        if row.ceiling_file:
            return _STATUSES_BY_ROBUSTNESS.index(Status.UNSTABLE), math.inf
        attack_cost = _get_attack_cost(row, is_minimizing) if row.status is Status.BROKEN else 0
        return _STATUSES_BY_ROBUSTNESS.index(row.status), attack_cost

    return sorted(rows, key=get_sort_key)


def sort_classes_by_robustness(metrics: Metrics) -> list[tuple[str, Metrics]]:
    """Return each class's name and metrics, by descending attack success rate and then ascending median attack cost.

    Classes without a decided image come last.
    """

    def get_sort_key(entry: tuple[str, Metrics]) -> tuple[float, float, float]:
        _, class_metrics = entry
        if not class_metrics.decided_count:
            return math.inf, 0, 0
        attack_costs = [_get_attack_cost(row, class_metrics.is_minimizing) for row in class_metrics.breaks]
        median_cost = statistics.median(attack_costs) if attack_costs else math.inf
        return (
            -class_metrics.broken_count / class_metrics.decided_count,
            median_cost,
            class_metrics.robust_count / class_metrics.decided_count,
        )

    return sorted(metrics.by_class.items(), key=get_sort_key)


def find_vulnerable_class(metrics: Metrics) -> tuple[str, Metrics] | None:
    """Return the least robust class if its attack success rate is significantly above the run's, or else None.

    The test uses the normal approximation, with a Bonferroni correction for the number of classes.
    """
    classes, rate = sort_classes_by_robustness(metrics.decided_subset), metrics.decided_subset.success_rate.value
    if not classes or rate is None or not 0 < rate < 1:
        return None
    name, class_metrics = classes[0]
    if class_metrics.eligible_count < _MIN_CLASS_SIZE:
        return None
    null_distribution = statistics.NormalDist(
        class_metrics.eligible_count * rate, math.sqrt(class_metrics.eligible_count * rate * (1 - rate))
    )
    p_value = 1 - null_distribution.cdf(class_metrics.broken_count - 0.5)  # one-sided, with a continuity correction
    return (name, class_metrics) if p_value * len(classes) < _SIGNIFICANCE_LEVEL else None


def _get_attack_cost(row: Row, is_minimizing: bool) -> float:
    return (row.distance or 0.0) if is_minimizing else row.queries
