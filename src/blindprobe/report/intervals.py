"""Formatting of confidence intervals."""

from collections.abc import Callable

from blindprobe.formatting import format_percent
from blindprobe.results.estimates import Estimate


def format_interval(estimate: Estimate, format_value: Callable[[float | None], str] = format_percent) -> str:
    """Return "LOW to HIGH", or an empty string if `estimate` has no interval."""
    return "" if estimate.low is None else f"{format_value(estimate.low)} to {format_value(estimate.high)}"
