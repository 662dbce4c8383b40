"""Find the keys of a {label: score} mapping whose numbers are not class scores, from the numbers alone."""

import math
from collections.abc import Mapping

_DISTRIBUTION_SUMS = (1, 100)  # the sum of a distribution, as probabilities and as percentages
_SUM_TOLERANCE = 1e-6  # relative tolerance for comparing a score sum with `_DISTRIBUTION_SUMS`
# Upper bound on the top score, as a fraction of the score sum. Above it, a multi-label model's scores may also sum to
# 1, so the sum does not identify a distribution.
_MAX_UNSATURATED_SCORE = 0.999
_MAX_ROUNDED_DECIMALS = 6


def find_metadata_keys(scores: Mapping[str, float]) -> list[str]:
    """Return the keys without which `scores` is a distribution, or whose values are outliers in type or range."""
    score_sum = math.fsum(scores.values())
    max_rounding_error = len(scores) * _estimate_rounding_step(scores) / 2
    if _is_distribution(scores) or any(
        abs(score_sum - expected_sum) <= max_rounding_error for expected_sum in _DISTRIBUTION_SUMS
    ):
        return []
    integer_keys = [key for key, value in scores.items() if isinstance(value, int)]
    out_of_range_keys = [key for key, value in scores.items() if not 0 <= value <= 1]
    low_precision_keys = [key for key, value in scores.items() if _is_rounded(value)]
    for keys in (integer_keys, out_of_range_keys, low_precision_keys):
        if _is_unsaturated_distribution(_omit_keys(scores, keys)):
            return keys
    for key, value in scores.items():
        if _is_distribution_sum(score_sum - value) and _is_unsaturated_distribution(_omit_keys(scores, [key])):
            return [key]
    return _find_integer_outliers(scores)


def has_saturated_score(scores: Mapping[str, float]) -> bool:
    """Return whether a score is so close to 1 or 100 that `find_metadata_keys` cannot detect every extra key."""
    return any(
        _MAX_UNSATURATED_SCORE * expected_sum <= value <= expected_sum
        for value in scores.values()
        for expected_sum in _DISTRIBUTION_SUMS
    )


def _find_integer_outliers(scores: Mapping[str, float]) -> list[str]:
    """Return the keys whose values are out of range among probabilities, or are integers among unrounded floats.

    JSON encoders may write the scores 0, 1 and 100 as integers, and other scores only if they are rounded.
    """
    float_scores = [value for value in scores.values() if isinstance(value, float)]
    are_probabilities = len(float_scores) > 1 and all(0 <= value <= 1 for value in float_scores)
    if are_probabilities:
        return [key for key, value in scores.items() if not 0 <= value <= 1]
    if all(map(_is_rounded, float_scores)):
        return []
    return [key for key, value in scores.items() if isinstance(value, int) and value not in (0, *_DISTRIBUTION_SUMS)]


def _omit_keys(scores: Mapping[str, float], keys: list[str]) -> dict[str, float]:
    omitted_keys = set(keys)
    return {key: value for key, value in scores.items() if key not in omitted_keys}


def _estimate_rounding_step(scores: Mapping[str, float]) -> float:
    for decimals in range(_MAX_ROUNDED_DECIMALS + 1):
        if all(round(value, decimals) == value for value in scores.values()):
            return 10.0**-decimals
    return 0.0


def _is_rounded(value: float) -> bool:
    return round(value, _MAX_ROUNDED_DECIMALS) == value


def _is_distribution_sum(value: float) -> bool:
    return any(math.isclose(value, expected_sum, rel_tol=_SUM_TOLERANCE) for expected_sum in _DISTRIBUTION_SUMS)


def _is_distribution(scores: Mapping[str, float]) -> bool:
    return min(scores.values(), default=0) >= 0 and _is_distribution_sum(math.fsum(scores.values()))


def _is_unsaturated_distribution(scores: Mapping[str, float]) -> bool:
    return _is_distribution(scores) and max(scores.values()) < _MAX_UNSATURATED_SCORE * math.fsum(scores.values())
