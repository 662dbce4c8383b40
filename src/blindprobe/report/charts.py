"""The geometry of line charts. `templates/chart.svg` renders them, so an audit needs no plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from blindprobe.formatting import format_number, format_percent
from blindprobe.store.row import Row, RowDetail
from blindprobe.threat.goal import MISSING_LABEL_LOSS

Point = tuple[float, float]
_MAX_SERIES_POINTS = 400
_MAX_TICK_INTERVALS = 5
_MAX_SPARKLINE_POINTS = 24


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]  # in ascending order of x
    is_envelope: bool = False  # whether this series is the pointwise maximum of the chart's other series


@dataclass(frozen=True)
class Stroke:
    color: str
    dash_array: str


# Each color has a contrast ratio of at least 3:1 on both the light and the dark theme.
# The dash patterns distinguish the series without color.
_STROKES = (
    Stroke("#e0483d", "none"),
    Stroke("#3f7fe6", "9 5"),
    Stroke("#169a80", "2 4"),
    Stroke("#b8730a", "11 4 2 4"),
    Stroke("#9d68e0", "5 5"),
    Stroke("#d1509e", "18 5"),
    Stroke("#78869a", "8 3 2 3 2 3"),
    Stroke("#0e9bb5", "2 9"),
)
_ENVELOPE_STROKE = Stroke("currentColor", "none")


@dataclass(frozen=True)
class Chart:
    """A line chart of rates in [0, 1]. Positions are percentages of the plot area, from its top left corner."""

    x_title: str
    y_title: str
    series: Sequence[Series]
    min_x_limit: float = 0.0  # the x axis, and each cumulative series, extends at least to this value
    is_cumulative: bool = True  # whether each series is drawn as a step function that starts at y = 0
    is_log_x: bool = False  # whether the x axis is logarithmic and starts at 1; a linear axis starts at 0

    @cached_property
    def x_limit(self) -> float:
        """The value at the right end of the x axis."""
        max_x = max([self.min_x_limit, *(x for series in self.series for x, _ in series.points)])
        if self.is_log_x:
            return max(max_x, 10)
        return max_x or 1.0

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        """The position and the label of each tick."""
        values = _compute_log_ticks(self.x_limit) if self.is_log_x else _compute_linear_ticks(self.x_limit)
        return [(self._to_x_percent(value), format_number(value)) for value in values]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(100 - 100 * rate, format_percent(rate)) for rate in (0, 0.25, 0.5, 0.75, 1)]

    @property
    def lines(self) -> list[tuple[Series, Stroke]]:
        has_envelope = any(series.is_envelope for series in self.series)
        # `_STROKES[0]` is solid like `_ENVELOPE_STROKE`, so it is skipped in a chart that has an envelope series.
        strokes = cycle(_STROKES[1:] if has_envelope else _STROKES)
        return [(series, _ENVELOPE_STROKE if series.is_envelope else next(strokes)) for series in self.series]

    def build_path(self, series: Series) -> str:
        """Return the SVG path data of `series`."""
        positions = [
            (self._to_x_percent(x), 100 - 100 * y) for x, y in _downsample_points(series.points, _MAX_SERIES_POINTS)
        ]
        if self.is_cumulative:
            return _build_step_path([(0, 100), *positions], decimals=2)
        if not positions:
            return ""
        return "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in positions)

    def _to_x_percent(self, x: float) -> float:
        if self.is_log_x:
            return 100 * math.log(max(x, 1)) / math.log(self.x_limit)
        return 100 * x / self.x_limit


@dataclass(frozen=True)
class Sparkline:
    """The loss or distance of one attack on one image against queries, normalized to its own range."""

    quantity: str  # "loss" or "distance"
    path: str  # SVG path data
    first_success_x: float | None  # x position of the first successful query, as a percentage of the width

    @classmethod
    def from_row(cls, row: Row, detail: RowDetail, *, is_minimizing: bool) -> Sparkline | None:
        """Return the sparkline of `row`, or None if `detail` has no losses or distances."""
        should_plot_distance = bool(detail.distances) and (is_minimizing or len(detail.distances) > len(detail.losses))
        points = _downsample_points(detail.distances if should_plot_distance else detail.losses, _MAX_SPARKLINE_POINTS)
        if not points:
            return None
        values = [value for _, value in points]
        # A label that is absent from the response gets a large sentinel loss, which would flatten the other values.
        regular_values = [value for value in values if abs(value) < MISSING_LABEL_LOSS / 2] or values
        max_value = max(regular_values)
        value_range = max_value - min(regular_values) or 1.0
        last_query_count = max(row.queries, points[-1][0], 1)
        positions = [
            (_to_clamped_percent(query_count, last_query_count), _to_clamped_percent(max_value - value, value_range))
            for query_count, value in points
        ]
        first_success_x = (
            None
            if detail.first_success_query is None
            else _to_clamped_percent(detail.first_success_query, last_query_count)
        )
        return cls(
            "distance" if should_plot_distance else "loss", _build_step_path(positions, decimals=0), first_success_x
        )


def _to_clamped_percent(value: float, total: float) -> float:
    return min(max(100 * value / total, 0), 100)


def _compute_linear_ticks(x_limit: float) -> list[float]:
    """Return ticks from 0 to at most `x_limit`, in steps of 1, 2 or 5 times a power of ten."""
    power_of_ten = 10 ** math.floor(math.log10(x_limit / _MAX_TICK_INTERVALS))
    step = next(
        power_of_ten * factor for factor in (1, 2, 5, 10) if x_limit / (power_of_ten * factor) <= _MAX_TICK_INTERVALS
    )
    step_count = math.floor(round(x_limit / step, 6))
    return [step * index for index in range(step_count + 1)]


def _compute_log_ticks(x_limit: float) -> list[float]:
    """Return ticks at powers of ten, and at `x_limit` if its label would not overlap the previous one."""
    max_exponent = math.floor(math.log10(x_limit))
    ticks = [10.0**exponent for exponent in range(0, max_exponent + 1, math.ceil(max_exponent / _MAX_TICK_INTERVALS))]
    gap_fraction = math.log(x_limit / ticks[-1]) / math.log(x_limit)
    return [*ticks, x_limit] if gap_fraction >= 1 / _MAX_TICK_INTERVALS else ticks


def _downsample_points(points: Sequence[Point], max_count: int) -> Sequence[Point]:
    """Return at most `max_count` evenly spaced `points`, including the first and the last."""
    if len(points) <= max_count:
        return points
    return [points[round(index * (len(points) - 1) / (max_count - 1))] for index in range(max_count)]


def _build_step_path(positions: list[Point], decimals: int) -> str:
    """Return the SVG path data of a step function through `positions`, extended to the right edge."""
    (start_x, start_y), *other_positions = positions
    steps = "".join(f"H{x:.{decimals}f}V{y:.{decimals}f}" for x, y in other_positions)
    return f"M{start_x:.{decimals}f} {start_y:.{decimals}f}{steps}H100"
