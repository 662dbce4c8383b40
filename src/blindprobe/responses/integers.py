"""Determine whether an integer response is a ranked list of class indices or a score for each class."""

from collections.abc import Sequence

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_uint8, to_unit_range
from blindprobe.errors import UsageError
from blindprobe.responses.response import Response

_DISTRIBUTION_SUMS = (100, 255)  # the sum of a probability distribution in percent and in 8-bit levels
_BRIGHTNESS_SHIFT = 8 / MAX_LEVEL


def are_integers_scores(labeled_rows: Sequence[tuple[Array, frozenset[str]]], class_count: int) -> bool | None:
    """Return True for scores, False for class indices, or None if the responses are ambiguous.

    `labeled_rows` pairs the integers of each clean response with its true labels. `class_count` is 0 if unknown.
    """
    rows = [row for row, _ in labeled_rows]
    row_lengths = {len(row) for row in rows}
    if len(row_lengths) > 1:
        return False
    (row_length,) = row_lengths
    if row_length == 1:
        are_valid_indices = all(0 <= row[0] < class_count for row in rows)
        return False if are_valid_indices or _count_rows_with_true_top_label(labeled_rows) else None
    if any(row.min() < 0 or len(set(row.tolist())) < row_length for row in rows):
        return True
    correct_argmax_count = sum(str(row.argmax()) in true_labels for row, true_labels in labeled_rows)
    if correct_argmax_count != _count_rows_with_true_top_label(labeled_rows):
        return correct_argmax_count > _count_rows_with_true_top_label(labeled_rows)
    if all(sorted(row.tolist()) == list(range(row_length)) for row in rows):
        return False
    is_distribution = any(
        all(abs(int(row.sum()) - expected_sum) <= row_length for row in rows) for expected_sum in _DISTRIBUTION_SUMS
    )
    if is_distribution or row_length == class_count or rows[0].dtype.itemsize == 1:
        return True
    return None


def create_brightness_probes(image: Array) -> list[Array]:
    """Return two copies of `image`, darker and brighter by `_BRIGHTNESS_SHIFT`."""
    probes = [(to_unit_range(image) + shift).clip(0, 1) for shift in (-_BRIGHTNESS_SHIFT, _BRIGHTNESS_SHIFT)]
    return [to_uint8(probe) for probe in probes] if image.dtype == np.uint8 else probes


def reject_score_like_integers(clean_response: Response, probe_responses: Sequence[Response | None]) -> None:
    """Raise `UsageError` if the first integer is strictly monotonic in the brightness, which suggests a score.

    `probe_responses` are the responses to `create_brightness_probes`, with None for a failed query.
    """
    if clean_response.integers is None or len(probe_responses) < 2:
        return
    first_values = [
        int(response.integers[0])
        for response in probe_responses
        if response is not None and response.integers is not None
    ]
    if len(first_values) < 2 or set(first_values) & set(clean_response.integers.tolist()):
        return
    if min(first_values) < clean_response.integers[0] < max(first_values):
        raise UsageError(
            f"the model returns integers, such as {clean_response.integers[:5].tolist()}, that vary like scores. "
            "Specify their scale: --scores bytes, --scores percentages, --scores raw, or --scores labels for class "
            "indices"
        )


def _count_rows_with_true_top_label(labeled_rows: Sequence[tuple[Array, frozenset[str]]]) -> int:
    """Return the number of rows whose first integer is a true label."""
    return sum(str(row[0]) in true_labels for row, true_labels in labeled_rows)
