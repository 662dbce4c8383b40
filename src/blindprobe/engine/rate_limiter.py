"""An adaptive limit on the request rate: never above `--rate`, and lower while the service throttles requests.

Requests are evaluated in windows. When a quarter of a window is throttled, the rate decreases towards the accepted
rate. An isolated HTTP 429 is ignored, because a lower rate would not prevent it. Each consecutive unthrottled window
increases the rate by a larger factor.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from blindprobe.errors import RunAborted

_WINDOW_SIZE = 32  # requests per window
# Seconds without throttling after which a window ends early, so that a low rate also increases again
_RECOVERY_SECONDS = 5.0
_THROTTLE_THRESHOLD = 8  # throttled requests in one window that decrease the rate
_MAX_IGNORED_THROTTLES = 1  # Maximum number of throttled requests in a window that counts as unthrottled
_MIN_DECREASE_FACTOR = 0.5  # the smallest factor by which the rate is multiplied
_MAX_SEND_TIMES = 4096  # send times kept to measure the rate over the last second
_RATE_INCREASE = 0.1  # the relative increase per consecutive unthrottled window
_MIN_RATE = 0.25  # requests per second


def sleep_unless_stopped(seconds: float, stop_event: threading.Event) -> None:
    """Sleep for `seconds`. Raises `RunAborted` as soon as `stop_event` is set."""
    if stop_event.wait(max(seconds, 0)):
        raise RunAborted("the run was stopped")


class RateLimiter:
    """A thread-safe limiter. `max_rate` is in requests per second; None means no initial limit."""

    def __init__(
        self, max_rate: float | None, stop_event: threading.Event, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.rate = self._max_rate = max_rate or math.inf
        self._stop_event, self._clock = stop_event, clock
        self._wait_lock, self._state_lock = threading.Lock(), threading.Lock()
        self._send_times: deque[float] = deque(maxlen=_MAX_SEND_TIMES)
        self._next_send_time = self._pause_end_time = self._last_decrease_time = -math.inf
        self._unthrottled_window_count = 0
        self._start_window()

    def acquire_permit(self) -> float:
        """Block until a request may be sent. Return the send time, for `record_acceptance` or `record_throttling`."""
        with self._wait_lock:
            arrival_time = self._clock()
            while (delay := max(self._next_send_time, self._pause_end_time) - self._clock()) > 0:
                sleep_unless_stopped(delay, self._stop_event)
            self._next_send_time = max(self._next_send_time, self._pause_end_time, arrival_time) + 1 / self.rate
        with self._state_lock:
            now = self._clock()
            self._send_times.append(now)
        return now

    def record_acceptance(self, send_time: float) -> None:
        with self._state_lock:
            # Ignore a request that was sent before the last rate decrease, because it does not test the current rate.
            if send_time < self._last_decrease_time:
                return
            self._accepted_request_count += 1
            has_recovered = self._clock() - self._unthrottled_start_time > _RECOVERY_SECONDS
            if has_recovered or self._accepted_request_count + self._throttled_request_count >= _WINDOW_SIZE:
                is_unthrottled = has_recovered or self._throttled_request_count <= _MAX_IGNORED_THROTTLES
                self._unthrottled_window_count = self._unthrottled_window_count + 1 if is_unthrottled else 0
                self.rate = min(self._max_rate, self.rate * (1 + _RATE_INCREASE * self._unthrottled_window_count))
                self._start_window()

    def record_throttling(self, send_time: float, retry_after: float | None) -> None:
        """Record a throttled request. `retry_after` is the service's Retry-After value in seconds, if any."""
        with self._state_lock:
            if send_time < self._last_decrease_time:
                return
            self._throttled_request_count += 1
            self._unthrottled_start_time = self._clock()
            if self._throttled_request_count >= _THROTTLE_THRESHOLD:
                self._decrease_rate(self._unthrottled_start_time, retry_after or 0)

    def _decrease_rate(self, now: float, pause_seconds: float) -> None:
        last_second_request_count = sum(now - send_time <= 1 for send_time in self._send_times)
        actual_rate = min(self.rate, last_second_request_count)
        accepted_fraction = self._accepted_request_count / (
            self._accepted_request_count + self._throttled_request_count
        )
        self.rate = min(self._max_rate, max(_MIN_RATE, actual_rate * max(_MIN_DECREASE_FACTOR, accepted_fraction)))
        self._last_decrease_time, self._pause_end_time = now, now + pause_seconds
        self._unthrottled_window_count = 0
        self._start_window()

    def _start_window(self) -> None:
        self._accepted_request_count = self._throttled_request_count = 0
        self._unthrottled_start_time = self._clock()
