"""Point estimates with 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from blindprobe.arrays import Array

_Z_95 = 1.959964
# Minimum number of values for a bootstrap interval: five paired differences have the same sign by chance with
# probability above 5%.
_MIN_BOOTSTRAP_SAMPLE_SIZE = 6
_RESAMPLE_COUNT = 1000
_RESAMPLE_BATCH_SIZE = 100  # bootstrap resamples drawn per batch, which bounds memory use


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval, from `low` to `high`.

    `value` is None without data or if it depends on undecided images. The interval is also None for a small sample.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Bounds:
    """The range of a rate or mean over all outcomes of `inconclusive_count` images, excluding sampling error."""

    lower: float
    upper: float
    inconclusive_count: int


def estimate_proportion(count: int, total_count: int) -> Estimate:
    """Return `count / total_count` with the Wilson score interval, which has a positive width even at 0 and at 1."""
    if not total_count:
        return Estimate()
    center = count + _Z_95**2 / 2
    half_width = _Z_95 * math.sqrt(count * (total_count - count) / total_count + _Z_95**2 / 4)
    lower_bound = (center - half_width) / (total_count + _Z_95**2) if count else 0.0
    upper_bound = (center + half_width) / (total_count + _Z_95**2) if count < total_count else 1.0
    return Estimate(count / total_count, lower_bound, upper_bound)


def compute_rate_bounds(count: int, inconclusive_count: int, total_count: int) -> Bounds | None:
    """Return the range of `count / total_count` if `count` may rise by `inconclusive_count`; None for a 0 total."""
    if not total_count:
        return None
    return Bounds(count / total_count, (count + inconclusive_count) / total_count, inconclusive_count)


def estimate_paired_difference(both_count: int, lost_count: int, gained_count: int, neither_count: int) -> Estimate:
    """Return the second proportion minus the first, with Newcombe's (1998) score interval for paired data.

    The arguments are the entries of the contingency table, as in `PairedCounts`.
    """
    total_count = both_count + lost_count + gained_count + neither_count
    if not total_count:
        return Estimate()
    first_lower_offset, first_upper_offset = _compute_interval_offsets(
        estimate_proportion(both_count + lost_count, total_count)
    )
    second_lower_offset, second_upper_offset = _compute_interval_offsets(
        estimate_proportion(both_count + gained_count, total_count)
    )
    correlation = _compute_phi_coefficient(both_count, lost_count, gained_count, neither_count)

    def combine_offsets(first_offset: float, second_offset: float) -> float:
        return math.sqrt(first_offset**2 - 2 * correlation * first_offset * second_offset + second_offset**2)

    difference = (gained_count - lost_count) / total_count
    return Estimate(
        difference,
        difference - combine_offsets(second_lower_offset, first_upper_offset),
        difference + combine_offsets(second_upper_offset, first_lower_offset),
    )


def estimate_mean(values: Sequence[float]) -> Estimate:
    return _estimate_by_bootstrap(np.mean, values)


def estimate_median(values: Sequence[float]) -> Estimate:
    return _estimate_by_bootstrap(np.median, values)


def estimate_censored_median(values: Sequence[float]) -> Estimate:
    """Return the smallest value that at least half of `values` do not exceed.

    It never interpolates, so right-censored values, which may be infinite, affect it only if they are the majority.
    """
    return _estimate_by_bootstrap(partial(np.quantile, q=0.5, method="inverted_cdf"), values, "inverted_cdf")


def _compute_interval_offsets(estimate: Estimate) -> tuple[float, float]:
    """Return the distances from the value of `estimate` to the lower and the upper end of its interval."""
    assert estimate.value is not None and estimate.low is not None and estimate.high is not None
    return estimate.value - estimate.low, estimate.high - estimate.value


def _compute_phi_coefficient(both_count: int, lost_count: int, gained_count: int, neither_count: int) -> float:
    """Return the phi coefficient of the table, with Newcombe's continuity correction if it is positive."""
    marginal_product = (
        (both_count + lost_count)
        * (gained_count + neither_count)
        * (both_count + gained_count)
        * (lost_count + neither_count)
    )
    if not marginal_product:
        return 0.0
    determinant: float = both_count * neither_count - lost_count * gained_count
    if determinant > 0:
        determinant = max(determinant - (both_count + lost_count + gained_count + neither_count) / 2, 0)
    return determinant / math.sqrt(marginal_product)


def _estimate_by_bootstrap(
    statistic: Callable[..., Array | np.floating],
    values: Sequence[float],
    quantile_method: Literal["linear", "inverted_cdf"] = "linear",
) -> Estimate:
    """Return `statistic` of `values` with a percentile bootstrap interval, since query counts are skewed."""
    if not values:
        return Estimate()
    sample = np.sort(values)
    value = float(statistic(sample))
    if len(sample) < _MIN_BOOTSTRAP_SAMPLE_SIZE:
        return Estimate(value)
    rng = np.random.default_rng(0)
    replicates = []
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        replicates.append(statistic(rng.choice(sample, (_RESAMPLE_BATCH_SIZE, len(sample))), axis=1))
    lower_bound, upper_bound = np.quantile(replicates, (0.025, 0.975), method=quantile_method).tolist()
    return Estimate(value, lower_bound, upper_bound)
