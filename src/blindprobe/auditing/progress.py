"""The progress of a run, which a display may read at any time."""

import time
from collections import Counter
from dataclasses import dataclass, field

from blindprobe.engine.accounting import QueryCounter
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Status


@dataclass
class RunProgress:
    record: RunRecord
    counter: QueryCounter
    status_counts: Counter[Status]
    white_box_remaining_count: int = 0  # images that the white-box attack has yet to process
    _start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._initial_sent_count, self._initial_finished_count = self.counter.sent_count, self.finished_row_count

    @property
    def total_row_count(self) -> int:
        return self.record.image_count * len(self.record.attacks)

    @property
    def finished_row_count(self) -> int:
        return self.status_counts.total()

    @property
    def remaining_seconds(self) -> float | None:
        """The estimated remaining time, or None before the first query.

        Rows that need few queries finish first, so the estimated query count per row includes the queries of
        unfinished rows.
        """
        sent_count, finished_row_count = (
            self.counter.sent_count - self._initial_sent_count,
            self.finished_row_count - self._initial_finished_count,
        )
        if not sent_count:
            return None
        queries_per_row = (
            min(sent_count / finished_row_count, self.record.threat.budget)
            if finished_row_count > 0
            else self.record.threat.budget
        )
        return (
            (self.total_row_count - self.finished_row_count)
            * queries_per_row
            * (time.monotonic() - self._start_time)
            / sent_count
        )
