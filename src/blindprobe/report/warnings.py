"""Warnings about conditions that limit the validity of a run's metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping

from blindprobe.formatting import format_count, format_percent, join_truncated
from blindprobe.results.estimates import estimate_proportion
from blindprobe.results.label_checks import find_swapped_classes, has_one_based_labels, is_near_chance
from blindprobe.results.metrics import Metrics
from blindprobe.results.rows import get_reason_code
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Row, Status

_MAX_LISTED_CAUSES = 3
_MAX_LISTED_NAMES = 10
_STATUS_PHRASES = {
    Status.ERROR: "ended in an error",
    Status.BLOCKED: "ended in a block",
    Status.GAVE_UP: "ended inconclusively",
    Status.PENDING: "still pending",
}
_REASON_PHRASES: dict[str, str] = {
    ReasonCode.POSITIVE_CONTROL_FAILED: "could not have succeeded, since no response to any image met the goal",
}


def collect_run_warnings(record: RunRecord, metrics: Metrics) -> list[str]:
    label_warnings = iter_label_warnings(metrics, record.previous_classes)
    return [
        *label_warnings,
        *iter_inconclusive_row_warnings(metrics),
        *iter_gradient_masking_warnings(metrics),
        *_iter_reuse_warnings(metrics),
        *_iter_incomplete_run_warnings(record, metrics),
    ]


def iter_label_warnings(metrics: Metrics, previous_classes: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yield warnings about swapped class names, one-based labels and chance-level accuracy.

    `previous_classes` maps each numeric label to the name of the class one index below it.
    """
    cycles = [_format_class_cycle(cycle) for cycle in find_swapped_classes(metrics)]
    if cycles:
        yield (
            f"These class names look swapped: {join_truncated(cycles, _MAX_LISTED_NAMES, '; ')}. The model predicts "
            "the other class for most images of each. Check the order of --classes against the order in training."
        )
    accuracy = format_percent(estimate_proportion(metrics.correct_count, len(metrics.labeled_rows)).value)
    if has_one_based_labels(metrics, previous_classes or {}):
        yield (
            f"Clean accuracy is {accuracy}, likely because the labels count from 1 and the model's classes from 0: "
            "most predictions are one below the true label. Subtract 1 from each label."
        )
    elif is_near_chance(metrics):
        yield (
            f"Clean accuracy ({accuracy}) is near chance or below it. Check the labels, "
            "the class names and the preprocessing (--mean, --std, --input-range, --layout)."
        )


def iter_inconclusive_row_warnings(metrics: Metrics) -> Iterator[str]:
    """Yield warnings about undecided and unstable rows, grouped by reason code, with their most frequent messages."""
    for status, status_phrase in _STATUS_PHRASES.items():
        rows = [row for row in metrics.rows if row.status is status]
        for code, row_count in Counter(map(get_reason_code, rows)).most_common():
            summary = f"{format_count(row_count, 'attempt')} {_REASON_PHRASES.get(code, status_phrase)} ({code})"
            causes = _format_stop_reasons([row for row in rows if get_reason_code(row) == code])
            yield f"{summary}, which never counts as robust: {causes}."
    blocked_query_counts = [row.queries for row in metrics.rows if row.status is Status.BLOCKED and row.queries]
    if blocked_query_counts:
        yield f"The service blocked the audit within {min(blocked_query_counts):,} queries on one image."
    unstable_count = metrics.counts[Status.UNSTABLE]
    if unstable_count:
        yield (
            f"On {format_count(unstable_count, 'image')} the attack succeeded, but not reproducibly. "
            "A gate counts that as a success."
        )


def iter_gradient_masking_warnings(metrics: Metrics) -> Iterator[str]:
    white_box = metrics.white_box
    if white_box.has_masked_gradients:
        yield (
            f"The model's gradients are masked: the white-box attack failed on {white_box.missed_count} of "
            f"{format_count(white_box.sampled_count, 'image')} on which the black-box attack succeeded. Any "
            "gradient-based attack therefore overestimates its robustness."
        )


def _iter_reuse_warnings(metrics: Metrics) -> Iterator[str]:
    if metrics.missing_evidence:
        yield f"No gate passes on the failed attacks: {metrics.missing_evidence}."


def _format_class_cycle(cycle: list[str]) -> str:
    separator = " and " if len(cycle) == 2 else " -> "
    return join_truncated([f"'{name}'" for name in cycle], _MAX_LISTED_NAMES, separator)


def _format_stop_reasons(rows: list[Row]) -> str:
    """Return the most frequent stop reasons of `rows`, each with the first image that has it."""
    first_image_by_reason = {row.stop_reason: row.image for row in reversed(rows)}
    causes = []
    for reason, count in Counter(row.stop_reason for row in rows).most_common():
        suffix = f" and {count - 1:,} more" if count > 1 else ""
        causes.append(f"{reason.rstrip('.')} ({first_image_by_reason[reason]}{suffix})")
    return join_truncated(causes, _MAX_LISTED_CAUSES, "; ")


def _iter_incomplete_run_warnings(record: RunRecord, metrics: Metrics) -> Iterator[str]:
    stop_reason = record.stopped.rstrip(".")
    if metrics.white_box_pending_count:
        causes = [cause for cause, _ in Counter(metrics.white_box.error_messages).most_common()]
        if stop_reason and not metrics.missing_row_count:
            causes.insert(0, stop_reason)
        cause_note = f" ({join_truncated(causes, _MAX_LISTED_CAUSES, '; ')})" if causes else ""
        yield (
            f"The white-box attack is pending on {format_count(metrics.white_box_pending_count, 'image')}{cause_note}. "
            "The same command resumes it, and --ceiling off skips it."
        )
    if metrics.missing_row_count or (stop_reason and not metrics.white_box_pending_count):
        cause_note = f" ({stop_reason})" if stop_reason else ""
        row_count = len(metrics.rows) + metrics.missing_row_count
        resume_hint = "" if record.has_reached_cap else " The same command resumes it."
        yield (
            f"The run is incomplete{cause_note}: {metrics.missing_row_count:,} of {format_count(row_count, 'attempt')} "
            f"remain. Fast successes finish first, so the finished attempts are a biased sample.{resume_hint}"
        )
