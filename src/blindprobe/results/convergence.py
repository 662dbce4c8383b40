"""Statistics of attack progress over queries, computed from row details."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from blindprobe.store.row import Row, RowDetail, Status


@dataclass(frozen=True)
class ConvergencePoint:
    """The state of the `--eps min` attacks after `query_count` queries per image."""

    query_count: int
    success_count: int  # number of images with an adversarial example at any distance
    # Median of the minimal distances of all `broken` images; None until more than half of them have an adversarial
    # example.
    median_distance: float | None


def compute_step_effective_rate(details: Iterable[RowDetail]) -> list[tuple[int, float]]:
    """Return (first query of the bin, fraction of its steps that reduced the loss) per bin, pooled over images."""
    effective_counts: Counter[int] = Counter()
    step_counts: Counter[int] = Counter()
    for detail in details:
        for bin_start, (effective_count, step_count) in detail.step_counts.items():
            effective_counts[int(bin_start)] += effective_count
            step_counts[int(bin_start)] += step_count
    return [
        (bin_start, effective_counts[bin_start] / step_counts[bin_start])
        for bin_start in sorted(step_counts)
        if step_counts[bin_start]
    ]


def compute_distance_convergence(rows: Iterable[tuple[Row, RowDetail]], budget: int) -> list[ConvergencePoint]:
    """Return a point for each power of ten below `budget`, and for `budget`. Each image counts by its best attack."""
    query_limits = [10**exponent for exponent in range(1, math.ceil(math.log10(budget)))] + [budget]
    traces_by_image: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for row, detail in rows:
        if row.status is Status.BROKEN and row.distance is not None:
            # Clamp each distance to at least `row.distance`, since only the saved file was verified.
            traces_by_image[row.image] += [
                (query_count, max(distance, row.distance)) for query_count, distance in detail.distances
            ]
            traces_by_image[row.image].append((row.queries, row.distance))
    if not traces_by_image:
        return []
    points = []
    for query_limit in query_limits:
        min_distances = [_find_min_distance(trace, query_limit) for trace in traces_by_image.values()]
        median_distance = statistics.median(min_distances)
        success_count = sum(map(math.isfinite, min_distances))
        points.append(
            ConvergencePoint(query_limit, success_count, median_distance if math.isfinite(median_distance) else None)
        )
    return points


def find_curve_quantile(curve: Sequence[tuple[float, float]], fraction: float) -> tuple[float, float]:
    """Return the first (x, rate) point at which the cumulative `curve` reaches `fraction` of its final rate."""
    _, final_rate = curve[-1]
    return next((x, rate) for x, rate in curve if rate >= fraction * final_rate)


def _find_min_distance(trace: list[tuple[int, float]], query_limit: int) -> float:
    return min((distance for query_count, distance in trace if query_count <= query_limit), default=math.inf)
