"""State that the sender passes to a service for one batch of queries, through any wrappers."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from blindprobe.errors import RunAborted

GRACE_PERIOD_SECONDS = (
    3.0  # seconds for which a call may continue after the stop signal, because it may already be billed
)


@dataclass
class StopSignal:
    """Bounds the waits inside a call once `event` is set. All calls of a run share one grace period."""

    event: threading.Event = field(default_factory=threading.Event)
    _deadline: float = math.inf

    def limit_timeout(self, timeout: float) -> float:
        """Return `timeout`, reduced to the rest of the grace period. Raise `RunAborted` if that period has ended."""
        if not self.event.is_set():
            return timeout
        now = time.monotonic()
        self._deadline = min(self._deadline, now + GRACE_PERIOD_SECONDS)
        if self._deadline <= now:
            raise RunAborted("the run was stopped")
        return min(timeout, self._deadline - now)

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`. Once `event` is set, raise `RunAborted` if the sleep would exceed the grace period."""
        end_time = time.monotonic() + seconds
        if not self.event.wait(seconds):
            return
        remaining_seconds = max(end_time - time.monotonic(), 0.0)
        if self.limit_timeout(remaining_seconds) < remaining_seconds:
            raise RunAborted("the run was stopped")
        time.sleep(remaining_seconds)


@dataclass(frozen=True)
class CallContext:
    stop_signal: StopSignal = field(default_factory=StopSignal)
    # A hexadecimal string that makes the request body unique if the call resends an earlier image.
    nonce: str | None = None


_DEFAULT_CONTEXT = CallContext()
_current_context: ContextVar[CallContext] = ContextVar("call_context")


def get_call_context() -> CallContext:
    return _current_context.get(_DEFAULT_CONTEXT)


@contextmanager
def use_call_context(context: CallContext) -> Iterator[None]:
    with _current_context.set(context):
        yield
