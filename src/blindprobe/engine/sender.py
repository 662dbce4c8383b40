"""Send batches with retries; no other code retries a request. Each attempt is rate-limited and charged beforehand."""

import random
import threading
import time
import uuid
from collections.abc import Callable, Sequence

from blindprobe.arrays import Array
from blindprobe.engine.rate_limiter import RateLimiter, sleep_unless_stopped
from blindprobe.errors import BlindprobeError, RunAborted, TransientError, VictimError
from blindprobe.responses.response import Response
from blindprobe.seeding import hash_image
from blindprobe.victims.base import Victim
from blindprobe.victims.call_context import CallContext, StopSignal, use_call_context
from blindprobe.victims.error_redaction import redact_error, redact_item_errors

MAX_ATTEMPTS = 10
# Number of throttled requests that count as one failed attempt, because throttling is unrelated to the image
THROTTLES_PER_ATTEMPT = 4
INITIAL_BACKOFF, MAX_BACKOFF = 0.1, 5.0  # seconds; the backoff doubles after each attempt
MAX_RETRY_AFTER = 120.0  # seconds; a longer Retry-After aborts the run
# Seconds without a response after which the run is aborted. It exceeds the refill time of a per-minute quota.
NO_RESPONSE_TIMEOUT = 75.0
# Minimum attempt count before the timeout applies, because this process itself may have been suspended
_MIN_ATTEMPTS_BEFORE_TIMEOUT = 3
# The run is aborted after this many calls exhaust their attempts while no other call succeeds.
MAX_CONSECUTIVE_FAILED_CALLS = 5

SendResult = Response | VictimError | RunAborted


class RetryingSender:
    """A thread-safe sender. `charge` gets the image count of each attempt, and raises `RunAborted` at the cap."""

    def __init__(
        self,
        victim: Victim,
        charge: Callable[[int], None],
        rate: float | None,
        stop_event: threading.Event,
        max_attempts: int = MAX_ATTEMPTS,
    ) -> None:
        self._victim, self._charge_queries, self._stop_event, self._max_attempts = (
            victim,
            charge,
            stop_event,
            max_attempts,
        )
        self._rate_limiter = RateLimiter(rate, stop_event)
        self._jitter_rng = random.Random()
        self._last_response_time = time.monotonic()
        self._failure_messages: list[str] = []  # errors of the calls that failed since the last response
        self._stop_signal = StopSignal(stop_event)
        self._sent_digests: set[bytes] = set()  # digests of the images already sent to a remote victim

    def send_batch(self, images: Array, *, is_repeat: bool = False) -> list[SendResult]:
        """Return a response or an error for each of the (N, H, W, C) `images`.

        On an abort, unanswered images get the `RunAborted` as their result, so that no paid response is lost. A request
        that repeats pixels gets a nonce; `is_repeat` means that another process or run may have sent them.
        """
        if not self._victim.info.is_remote:
            return self._send_images(images)
        digests = set(map(hash_image, images))
        nonce = uuid.uuid4().hex if is_repeat or digests <= self._sent_digests else None
        self._sent_digests.update(digests)
        with use_call_context(CallContext(self._stop_signal, nonce)):
            return self._send_images(images)

    def _send_images(self, images: Array) -> list[SendResult]:
        results: dict[int, SendResult] = {}
        try:
            self._send_or_split_batch(images, list(range(len(images))), results)
        except RunAborted as abort:
            return [results.get(index, abort) for index in range(len(images))]
        return [results[index] for index in range(len(images))]

    def _send_or_split_batch(self, images: Array, indices: list[int], results: dict[int, SendResult]) -> None:
        """Store a result in `results` for each of `indices` into `images`. A failed batch is resent image by image."""
        failure_messages = self._failure_messages  # another thread may replace the list
        if len(failure_messages) >= MAX_CONSECUTIVE_FAILED_CALLS:
            raise RunAborted(f"the service is not responding: {failure_messages[-1]}")
        try:
            self._send_batch_with_retries(images, indices, results)
        except VictimError as error:
            unanswered_indices = [index for index in indices if index not in results]
            if len(unanswered_indices) == 1:
                results[unanswered_indices[0]] = error
            else:  # a single invalid image may have failed the whole batch
                for index in unanswered_indices:
                    self._send_or_split_batch(images, [index], results)

    def _send_batch_with_retries(self, images: Array, indices: list[int], results: dict[int, SendResult]) -> None:
        """Retry until all `indices` have a result. Raises `VictimError` if the call fails permanently."""
        start_time = time.monotonic()
        failure_count = throttle_count = 0
        while error := self._send_batch_once(images, indices, results):
            indices = [index for index in indices if index not in results]
            if error.is_throttled:
                throttle_count += 1
            else:
                failure_count += 1
            if failure_count >= self._max_attempts:
                if self._last_response_time < start_time:
                    self._failure_messages.append(str(error))
                raise VictimError(f"{error} (after {failure_count} attempts)")
            attempt_count = failure_count + throttle_count
            has_timed_out = time.monotonic() - max(start_time, self._last_response_time) > NO_RESPONSE_TIMEOUT
            is_persistently_throttled = throttle_count >= THROTTLES_PER_ATTEMPT * self._max_attempts
            if is_persistently_throttled or (has_timed_out and attempt_count >= _MIN_ATTEMPTS_BEFORE_TIMEOUT):
                raise RunAborted(f"the service is unavailable or overloaded, or its quota is exhausted: {error}")
            backoff = min(MAX_BACKOFF, INITIAL_BACKOFF * 2 ** (attempt_count - 1)) * self._jitter_rng.uniform(0.5, 1)
            sleep_unless_stopped(max(backoff, error.retry_after or 0), self._stop_event)

    def _send_batch_once(
        self, images: Array, indices: list[int], results: dict[int, SendResult]
    ) -> TransientError | None:
        """Make one rate-limited, charged call. Return the transient error if it must be retried."""
        send_time = self._rate_limiter.acquire_permit()
        if self._stop_event.is_set():
            raise RunAborted("the run was stopped")
        self._charge_queries(len(indices))
        error = self._collect_results(images, indices, results)
        if error and (error.retry_after or 0) > MAX_RETRY_AFTER:
            raise RunAborted(
                f"the service requests a wait of {error.retry_after:.0f} s; resume the run after that: {error}"
            )
        if error and error.is_throttled:
            self._rate_limiter.record_throttling(send_time, error.retry_after)
        else:
            self._rate_limiter.record_acceptance(send_time)
        return error

    def _collect_results(
        self, images: Array, indices: list[int], results: dict[int, SendResult]
    ) -> TransientError | None:
        """Call the victim and store its final results in `results`. Return one of the transient errors, if any."""
        try:
            query_results = self._query_victim(images if len(indices) == len(images) else images[indices])
        except TransientError as error:
            return error
        if len(query_results) != len(indices):
            raise VictimError(f"expected {len(indices)} responses, one for each image, got {len(query_results)}")
        transient_error = None
        for index, query_result in zip(indices, query_results, strict=True):
            if isinstance(query_result, TransientError):
                transient_error = query_result
            else:
                results[index] = query_result
        if any(index in results for index in indices):
            self._last_response_time, self._failure_messages = time.monotonic(), []
        return transient_error

    def _query_victim(self, images: Array) -> Sequence[Response | VictimError]:
        """Call the victim.

        A local victim's errors may quote the user's code, so they are redacted here. A remote victim redacts its
        own errors.
        """
        if self._victim.info.is_remote:
            return self._victim.query_images(images)
        try:
            return redact_item_errors(self._victim.query_images(images))
        except BlindprobeError as error:
            raise redact_error(error) from None
