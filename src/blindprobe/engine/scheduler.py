"""Run many query coroutines concurrently, and merge their queries into batches for the victim."""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.protocol import BackgroundTask
from blindprobe.cores import count_usable_cores
from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import RunAborted, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.base import Victim
from blindprobe.victims.geometry import DEFAULT_MAX_SIDE

_MAX_TASK_THREADS = 8  # Maximum number of background task threads. Each may hold the memory of a backward pass.
# Maximum total pixel count of the large images that are attacked concurrently. `auto` uses 150 bytes per pixel.
_MAX_CONCURRENT_PIXELS = 2048**2
_STOP_POLL_SECONDS = 0.2  # interval for checking the stop event while waiting for other processes
type QueryResult = Response | VictimError


@dataclass(slots=True)
class Query:
    """A job's request for the victim's responses to `images`, each of shape (H, W, C)."""

    images: Sequence[Array]
    is_unbatched: bool = False  # send each image in a separate call
    on_response: Callable[[int, Response], None] | None = None  # called with the image's index and its response
    # For a single image: maps its response to the next image to send, or to None to resume the job with that response.
    get_next_image: Callable[[Response], Array | None] | None = None
    is_repeat: bool = False  # an earlier process may have sent these pixels, so add a nonce to bypass caches


WAIT_FOR_RESPONSES = Query(())  # suspends a job that depends on another job until the next responses arrive
type QueryCoroutine[T] = Generator[Query | BackgroundTask[Any] | Future[Any], list[QueryResult], T]
type Job = QueryCoroutine[None]


def wait_for_future[T](future: Future[T]) -> QueryCoroutine[T]:
    """Suspend the job until another thread completes `future`, and return its result."""
    yield future
    return future.result()


@dataclass(slots=True)
class _PendingQuery:
    job: Job
    query: Query
    results: list[Any]  # One result for each of `query.images`, in the same order
    missing_result_count: int


type _QueuedImage = tuple[_PendingQuery, int, Array]  # the query, the image's index in it, and the image
type _Batch = list[_QueuedImage]
type _BatchResults = list[Response | VictimError | RunAborted]


def get_max_concurrent_jobs(victim: Victim) -> int:
    """Return how many images may be attacked at once within the memory bound. Only large input sizes are limited."""
    pixel_count = math.prod(victim.info.geometry.size or ())
    return sys.maxsize if pixel_count <= DEFAULT_MAX_SIDE**2 else max(_MAX_CONCURRENT_PIXELS // pixel_count, 1)


class Scheduler:
    """Resumes each job on the calling thread when its responses have arrived.

    Only calls to the victim and `BackgroundTask`s run on other threads.
    """

    def __init__(
        self, victim: Victim, sender: RetryingSender, stop_event: threading.Event, core_count: int | None = None
    ) -> None:
        self._victim, self._sender, self._stop_event = victim, sender, stop_event
        self._is_threaded = victim.concurrency > 1 or victim.info.is_remote
        # Queue a second batch for each thread of a local victim, so that no thread waits for an attack's step.
        self._max_batches_in_flight = victim.concurrency * (2 if self._is_threaded and not victim.info.is_remote else 1)
        self._core_count = core_count or count_usable_cores()
        # The number of concurrent jobs that saturates the victim
        self.job_concurrency = min(self._max_batches_in_flight * victim.batch_size, get_max_concurrent_jobs(victim))
        self._send_queue: deque[_QueuedImage] = deque()
        self._completions: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._paused_jobs: list[Job] = []
        self._running_jobs: set[Job] = set()
        self._jobs_awaiting_tasks: set[Job] = set()  # Jobs that are waiting for a `BackgroundTask`
        self._jobs_awaiting_futures: set[Job] = set()  # Jobs that are waiting for another process
        self._in_flight_batch_count = 0
        self._abort_reason: RunAborted | None = None

    def run_jobs(self, jobs: Iterator[Job | None], job_concurrency: int | None = None) -> None:
        """Run `jobs` to completion, at most `job_concurrency` at once.

        `jobs` may yield None to wait until a running job ends. After an abort, responses in flight are still processed
        before `RunAborted` is raised.
        """
        with (
            ThreadPoolExecutor(self._victim.concurrency, "blindprobe-target") as self._query_executor,
            ThreadPoolExecutor(min(self._core_count, _MAX_TASK_THREADS), "blindprobe-work") as self._task_executor,
        ):
            try:
                while self._run_iteration(jobs, job_concurrency or self.job_concurrency):
                    pass
            except BaseException:
                self._stop_event.set()
                raise
            finally:
                while self._running_jobs:  # the garbage collector would close nested generators out of order
                    self._running_jobs.pop().close()
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise self._abort_reason or RunAborted("interrupted")

    def abort_run(self, reason: RunAborted) -> None:
        """Stop the run. It is thread-safe, and only the first `reason` is kept."""
        if not self._stop_event.is_set():
            self._abort_reason = reason
            self._stop_event.set()

    def _run_iteration(self, jobs: Iterator[Job | None], job_concurrency: int) -> bool:
        """Start jobs, send queued images and process one completion. Return whether any work may remain."""
        while self._jobs_awaiting_futures and not self._completions.empty():
            self._completions.get()()
        while len(self._running_jobs) < job_concurrency and not self._stop_event.is_set():
            if (job := next(jobs, None)) is None:
                break
            self._running_jobs.add(job)
            self._advance_job(job, None)
        # A Python callable may use all cores, and slows down severely if background tasks compete for them.
        can_send = self._is_threaded or not self._jobs_awaiting_tasks
        while (
            can_send
            and self._send_queue
            and self._in_flight_batch_count < self._max_batches_in_flight
            and not self._stop_event.is_set()
        ):
            batch = self._pop_batch()
            images = np.array([image for _, _, image in batch])
            if not self._is_threaded:
                self._dispatch_results(batch, self._sender.send_batch(images))
                return True
            self._submit_batch(batch, images)
        if not (
            self._in_flight_batch_count
            or self._jobs_awaiting_tasks
            or (self._jobs_awaiting_futures and not self._stop_event.is_set())
        ):
            return False
        try:
            on_completion = self._completions.get(timeout=_STOP_POLL_SECONDS if self._jobs_awaiting_futures else None)
        except Empty:
            return True
        on_completion()
        return True

    def _submit_batch(self, batch: _Batch, images: Array) -> None:
        def on_completion() -> None:
            self._in_flight_batch_count -= 1
            self._dispatch_results(batch, future.result())

        self._in_flight_batch_count += 1
        is_repeat = all(pending_query.query.is_repeat for pending_query, _, _ in batch)
        future = self._query_executor.submit(self._sender.send_batch, images, is_repeat=is_repeat)
        future.add_done_callback(lambda _: self._completions.put(on_completion))

    def _submit_task(self, job: Job, task: BackgroundTask[Any]) -> None:
        future = self._task_executor.submit(lambda: None if self._stop_event.is_set() else task.run_function())
        self._resume_job_after_future(future, job, self._jobs_awaiting_tasks)

    def _resume_job_after_future(self, future: Future[Any], job: Job, waiting_jobs: set[Job]) -> None:
        def on_completion() -> None:
            waiting_jobs.remove(job)
            if not self._stop_event.is_set():
                self._advance_job(job, [])

        waiting_jobs.add(job)
        future.add_done_callback(lambda _: self._completions.put(on_completion))

    def _pop_batch(self) -> _Batch:
        """Dequeue the oldest consecutive images of one shape, divided evenly among the idle threads."""
        idle_thread_count = (
            1 if self._victim.info.is_remote else max(self._victim.concurrency - self._in_flight_batch_count, 1)
        )
        batch_size = min(self._victim.batch_size, math.ceil(len(self._send_queue) / idle_thread_count))
        batch = [self._send_queue.popleft()]
        pending_query, _, first_image = batch[0]
        if pending_query.query.is_unbatched:
            return batch
        for _ in range(batch_size - 1):
            pending_query, _, image = self._send_queue[0]
            if pending_query.query.is_unbatched or image.shape != first_image.shape:
                break
            batch.append(self._send_queue.popleft())
        return batch

    def _dispatch_results(self, batch: _Batch, results: _BatchResults) -> None:
        for (pending_query, index, _), result in zip(batch, results, strict=True):
            if isinstance(result, RunAborted):
                self.abort_run(result)
                continue
            query = pending_query.query
            if query.on_response and isinstance(result, Response):
                query.on_response(index, result)
            if query.get_next_image and isinstance(result, Response):
                image = query.get_next_image(result)
                if image is not None:
                    self._send_queue.append((pending_query, index, image))
                    continue
            pending_query.results[index] = result
            pending_query.missing_result_count -= 1
            if not pending_query.missing_result_count:
                self._advance_job(pending_query.job, pending_query.results)
        paused_jobs, self._paused_jobs = self._paused_jobs, []
        for job in paused_jobs:
            self._advance_job(job, [])

    def _advance_job(self, job: Job, results: list[QueryResult] | None) -> None:
        """Resume `job` with `results`, or start it if they are None, and register the request that it yields."""
        try:
            query = next(job) if results is None else job.send(results)
        except StopIteration:
            self._running_jobs.remove(job)
            return
        if query is WAIT_FOR_RESPONSES:
            self._paused_jobs.append(job)
        elif isinstance(query, Query):
            image_count = len(query.images)
            pending_query = _PendingQuery(job, query, [None] * image_count, image_count)
            for index, image in enumerate(query.images):
                self._send_queue.append((pending_query, index, image))
        elif isinstance(query, BackgroundTask):
            self._submit_task(job, query)
        else:
            self._resume_job_after_future(query, job, self._jobs_awaiting_futures)
