"""Predicates and accessors for one row of results.csv."""

from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import Row, Status


def get_reason_code(row: Row) -> str:
    return row.reason_code or ReasonCode.UNRECORDED


def has_label_and_clean_prediction(row: Row) -> bool:
    return bool(row.label) and has_clean_prediction(row)


def is_correct(row: Row) -> bool:
    """Return whether the clean prediction was correct. `row` must have a clean prediction."""
    return row.status is not Status.ALREADY_WRONG


def has_changed_prediction(row: Row) -> bool:
    """Return whether the final prediction has a label that is neither a clean prediction nor a true label.

    A label that has disappeared does not count, since `--access` may only have hidden it.
    """
    expected_labels = {"", *row.clean_label.split("|"), *row.label.split("|")}
    return not expected_labels.issuperset(row.final_label.split("|"))


def has_clean_prediction(row: Row) -> bool:
    """Return whether the clean image got a response. A refusal or an empty label list counts as a prediction."""
    return bool(row.clean_label) or row.status.is_final
