"""`--max-time`: abort a run at a deadline as Ctrl-C would, so that the same command resumes it."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blindprobe.errors import RunAborted, UsageError

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class TimeLimit:
    text: str  # the duration with its unit, for messages
    deadline: float  # Expiry time in seconds, on the `time.monotonic` clock

    @classmethod
    def from_duration(cls, text: str | None) -> TimeLimit | None:
        """Return the limit that expires after the duration `text`, such as "90s", "15m" or "2h".

        None means no limit.
        """
        if text is None:
            return None
        match = re.fullmatch(r"(\d*\.?\d+) ?([smh]?)", text.strip().lower())
        if match is None or not float(match[1]):
            raise UsageError(
                f"--max-time must be a positive number of seconds or a duration such as 90s, 15m or 2h, got {text!r}"
            )
        return cls(match[1] + (match[2] or "s"), time.monotonic() + float(match[1]) * _SECONDS_PER_UNIT[match[2]])


@contextmanager
def enforce_time_limit(limit: TimeLimit | None, abort: Callable[[RunAborted], None]) -> Iterator[None]:
    """Call `abort` from a timer thread if `limit` expires within the block."""
    if limit is None:
        yield
        return
    reason = RunAborted(f"the time limit of {limit.text} was reached; run the same command again to resume")
    remaining_seconds = limit.deadline - time.monotonic()
    if remaining_seconds <= 0:
        raise reason
    timer = threading.Timer(min(remaining_seconds, threading.TIMEOUT_MAX), abort, [reason])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
