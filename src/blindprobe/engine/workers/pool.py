"""Assign trials to workers, serve their requests, and reassign the trials of a failed worker."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from blindprobe.engine.accounting import QueryCounter
from blindprobe.engine.scheduler import QueryCoroutine, wait_for_future
from blindprobe.engine.trial import TrialResult
from blindprobe.engine.trial_runner import TrialEnvironment, TrialSpec
from blindprobe.engine.workers.messages import (
    STOP_MESSAGE,
    ChargeRequest,
    ClassImagesRequest,
    QueryRequest,
    TrialAssignment,
    TrialCompletion,
    TrialRequest,
    WorkerConnection,
    WorkerFailure,
)
from blindprobe.errors import RunAborted, summarize_error
from blindprobe.store.images import write_file
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import Status

type WorkerFactory = Callable[[], WorkerConnection]  # starts a worker and sends it its `WorkerSetup`
_PREPAID_QUERY_COUNT = 256  # queries granted in advance if there is no cap, to avoid a request per batch
# Maximum number of worker failures per trial, and of consecutive failures without a finished trial
_MAX_WORKER_FAILURES = 3
_SHUTDOWN_TIMEOUT = 10.0  # seconds for the workers to return their unused prepaid queries


@dataclass(eq=False)
class _Slot:
    connection: WorkerConnection
    request_id: int  # identifies the `TrialRequest` that an assignment responds to
    is_closed: bool = False
    next_request: Future[tuple[int, Any]] = field(default_factory=Future)  # a trial has at most one pending request


class WorkerPool:
    """A replacement for `TrialRunner` that runs trials in workers. Each worker has a listener thread."""

    def __init__(
        self, factories: Sequence[WorkerFactory], counter: QueryCounter, abort: Callable[[RunAborted], None]
    ) -> None:
        self._counter, self._abort_run, self._lock = counter, abort, threading.Lock()
        self._free_slots: deque[_Slot] = deque()
        self._slot_requests: deque[Future[_Slot]] = deque()
        self._connections: set[WorkerConnection] = set()
        self._is_closing = False
        self._listeners = [
            threading.Thread(target=self._run_supervisor, args=(factory,), daemon=True) for factory in factories
        ]
        for listener in self._listeners:
            listener.start()

    def run_trial(self, spec: TrialSpec, environment: TrialEnvironment) -> QueryCoroutine[TrialResult]:
        saved_content = (
            environment.example_path.read_bytes()
            if spec.should_reverify and environment.example_path.exists()
            else None
        )
        for _ in range(_MAX_WORKER_FAILURES):
            if completion := (yield from self._run_on_worker(spec, environment, saved_content)):
                break
        else:
            reason = Reason(ReasonCode.ATTACK_ERROR, f"{_MAX_WORKER_FAILURES} workers died while attacking this image")
            return TrialResult(Status.ERROR, reason, spec.problem.log)
        spec.properties.merge_flags(completion.properties)
        if completion.file_content is None:
            environment.example_path.unlink(missing_ok=True)
        else:
            write_file(environment.example_path, completion.file_content)
        return completion.result

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
        for connection in list(self._connections):
            connection.send(STOP_MESSAGE)
        for listener in self._listeners:
            listener.join(_SHUTDOWN_TIMEOUT / len(self._listeners))
        for connection in list(self._connections):
            connection.kill()
        for listener in self._listeners:
            listener.join(_SHUTDOWN_TIMEOUT)

    def _run_on_worker(
        self, spec: TrialSpec, environment: TrialEnvironment, saved_content: bytes | None
    ) -> QueryCoroutine[TrialCompletion | None]:
        """Run `spec` on a worker. Return None if the worker dies; a retry then replays the journalled responses."""
        while (slot := (yield from wait_for_future(self._acquire_slot()))).is_closed:
            continue
        channel, request_id = environment.open_channel(), slot.request_id
        response: object = TrialAssignment(spec, saved_content)
        while True:
            with self._lock:
                if slot.is_closed:
                    return None
                next_request = slot.next_request = Future()
            slot.connection.send((request_id, response))
            request_id, request = yield from wait_for_future(next_request)
            if isinstance(request, QueryRequest):
                response = yield from channel.query_images(
                    request.images, request.digests, is_unbatched=request.is_unbatched
                )
            elif isinstance(request, ClassImagesRequest):
                response = environment.load_class_images(request.label, request.max_image_count)
            elif isinstance(request, TrialCompletion):
                return request

    def _acquire_slot(self) -> Future[_Slot]:
        future: Future[_Slot] = Future()
        with self._lock:
            self._slot_requests.append(future)
            self._assign_slots()
        return future

    def _assign_slots(self) -> None:
        while self._slot_requests and self._free_slots:
            self._slot_requests.popleft().set_result(self._free_slots.popleft())

    def _run_supervisor(self, factory: WorkerFactory) -> None:
        """Keep one worker running, restarting it when it dies. Abort the run after repeated failures."""
        failure_count, reason = 0, "the process exited unexpectedly"
        try:
            while not self._is_closing and failure_count < _MAX_WORKER_FAILURES:
                has_finished_trial, reason = self._serve_worker(factory())
                failure_count = 0 if has_finished_trial else failure_count + 1
        except Exception as error:  # raised by process creation or by Ray
            reason = summarize_error(error)
        if not self._is_closing:
            self._abort_run(RunAborted(f"a worker cannot run: {reason}"))

    def _serve_worker(self, connection: WorkerConnection) -> tuple[bool, str]:
        """Serve `connection` until it closes. Return whether the worker finished a trial, and why it exited."""
        slots: dict[int, _Slot] = {}
        has_finished_trial, reason = False, "the process exited unexpectedly"
        with self._lock:
            self._connections.add(connection)
            if self._is_closing:
                connection.kill()
        with suppress(EOFError):
            while True:
                request_id, request = connection.receive()
                if isinstance(request, ChargeRequest):
                    self._charge_queries(connection, request_id, request.query_count)
                elif isinstance(request, TrialRequest):
                    with self._lock:
                        slots[request.slot] = _Slot(connection, request_id)
                        self._free_slots.append(slots[request.slot])
                        self._assign_slots()
                elif isinstance(request, WorkerFailure):
                    reason = request.reason
                else:
                    has_finished_trial |= isinstance(request, TrialCompletion)
                    slots[request.slot].next_request.set_result((request_id, request))
        connection.kill()
        with self._lock:
            self._connections.remove(connection)
            for slot in slots.values():
                slot.is_closed = True
                if not slot.next_request.done():
                    slot.next_request.set_result((0, None))
        return has_finished_trial, reason

    def _charge_queries(self, connection: WorkerConnection, request_id: int, query_count: int) -> None:
        granted_query_count = (
            query_count + _PREPAID_QUERY_COUNT if query_count > 0 and self._counter.cap is None else query_count
        )
        try:
            self._counter.charge_queries(granted_query_count)
        except RunAborted as error:
            self._abort_run(error)
            return
        if query_count > 0:
            connection.send((request_id, granted_query_count))
