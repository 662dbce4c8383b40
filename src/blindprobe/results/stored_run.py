"""A run, loaded from its run directory."""

import os
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from blindprobe.errors import UsageError
from blindprobe.results.convergence import compute_step_effective_rate
from blindprobe.results.gates import Gate, compute_exit_status, evaluate_gates
from blindprobe.results.metrics import Metrics
from blindprobe.results.white_box import WhiteBoxCoverage
from blindprobe.store.images import is_example_file_intact, is_white_box_file_intact
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.record import RunRecord
from blindprobe.store.row import ROBUST_STATUSES, Row, Status, is_failed_search
from blindprobe.store.run_store import RunStore


@dataclass(frozen=True, repr=False)
class StoredRun:
    """The rows, metrics and gates of a run, which may be incomplete. The subclass `Results` adds the verdict's text."""

    folder: Path  # the run directory
    record: RunRecord
    rows: list[Row]
    sent: int  # total query count, including probes, retries and verification
    white_box: WhiteBoxCoverage = field(default_factory=WhiteBoxCoverage)
    # Whether the run has `held` rows of format version 1 or 2 for which no positive control has been run since.
    lacks_positive_control: bool = False

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load the run directory `folder`. A success counts only if its saved file is intact."""
        with RunStore(Path(folder)) as store:
            record, rows = store.load_record(), [_check_saved_files(store, row) for row in store.load_rows()]
            white_box = WhiteBoxCoverage.from_record(record, ((row, store.load_detail(row)) for row in rows))
            return cls(
                store.directory, record, rows, store.get_sent_count(), white_box, _lacks_positive_control(store, rows)
            )

    @cached_property
    def metrics(self) -> Metrics:
        record = self.record
        return Metrics(
            self.rows,
            budget=record.threat.budget,
            attack_count=len(record.attacks),
            planned_count=record.image_count,
            price=record.price,
            is_minimizing=record.threat.ball.is_minimizing,
            white_box=self.white_box,
            class_sizes=record.class_sizes,
            missing_evidence=self._describe_missing_evidence(),
        )

    @cached_property
    def gates(self) -> list[Gate]:
        return evaluate_gates(self.metrics, self.record.fail_above, self.record.min_robust_accuracy)

    @property
    def complete(self) -> bool:
        return self.metrics.is_complete and not self.record.stopped

    @property
    def exit_status(self) -> int:
        return compute_exit_status(self.gates, is_complete=self.complete)

    def step_effective_rate(self, attack: str) -> list[tuple[int, float]]:
        """Return (first query, fraction of the steps of `attack` that reduced the loss) per bin of 100 queries."""
        with RunStore(self.folder) as store:
            return compute_step_effective_rate(store.load_detail(row) for row in self.rows if row.attack == attack)

    def to_frame(self) -> Any:
        """Return the rows as a pandas data frame with the columns of results.csv."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_frame() requires pandas, which is not installed: pip install pandas") from None
        rows = [vars(row) | {"status": row.status.value} for row in self.rows]
        return pandas.DataFrame(rows, columns=[column.name for column in fields(Row)])

    def _describe_missing_evidence(self) -> str:
        if self.lacks_positive_control:
            return "an older version stored the failed attacks without a positive control; repeat its command"
        return self.record.missing_evidence if any(map(is_failed_search, self.rows)) else ""


def _lacks_positive_control(store: RunStore, rows: list[Row]) -> bool:
    """Return whether a robust row has no recorded positive control, and the other rows show no second prediction."""
    predictions = {label for row in rows if row.clean_label for label in (row.clean_label, row.final_label)}
    if len(predictions) > 1 or any(row.status is Status.BROKEN or row.ceiling_file for row in rows):
        return False
    return any(row.status in ROBUST_STATUSES and not store.load_detail(row).has_positive_control for row in rows)


def _check_saved_files(store: RunStore, row: Row) -> Row:
    """Return `row`, or a copy without the success if its adversarial example is missing or has a different hash."""
    if row.ceiling_file and not is_white_box_file_intact(store.directory, row, store.load_detail(row)):
        return replace(row, ceiling_file="")
    if not row.file or is_example_file_intact(store.directory, row, store.load_detail(row)):
        return row
    reason = "the saved adversarial example is missing or modified; repeat the audit command to regenerate it"
    return replace(
        row,
        status=Status.ERROR,
        reason_code=ReasonCode.FILE_MISSING,
        stop_reason=reason,
        file="",
        sent_file="",
        distance=None,
    )
