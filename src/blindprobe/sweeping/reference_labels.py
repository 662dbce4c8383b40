"""The undefended model's clean predictions as labels for a defended run, for images without a true label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from blindprobe.results.rows import has_clean_prediction
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import Row, Status


def apply_reference_labels(rows: Sequence[Row], reference_rows: Mapping[str, Row]) -> list[Row]:
    """Return `rows` with statuses relative to `reference_rows`, the undefended run's worst-case row of each image.

    A defended run uses its own clean prediction as the label, so a defense that changes it would appear robust.
    """
    return [_apply_reference_label(row, reference_rows.get(row.image)) for row in rows]


def _apply_reference_label(row: Row, reference: Row | None) -> Row:
    if not has_clean_prediction(row) or row.status is Status.ALREADY_WRONG:
        return row
    if reference is None or not has_clean_prediction(reference):
        if row.label:
            return row
        reason = "the undefended model has no clean prediction to serve as the label"
        return replace(row, status=Status.PENDING, reason_code=ReasonCode.VERIFICATION_PENDING, stop_reason=reason)
    if not row.label and row.clean_label != reference.clean_label:
        reason = "the defence changes the clean prediction"
        return replace(row, status=Status.ALREADY_WRONG, reason_code=ReasonCode.CLEAN_MISCLASSIFIED, stop_reason=reason)
    if row.status is Status.NOT_APPLICABLE and reference.status is not Status.NOT_APPLICABLE:
        reason = "the clean image meets the goal only with the defence"
        return replace(row, status=Status.ALREADY_WRONG, reason_code=ReasonCode.CLEAN_MEETS_GOAL, stop_reason=reason)
    return row
