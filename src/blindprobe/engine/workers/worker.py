"""A stateless worker that runs the trials assigned to it."""

import functools
import itertools
import pickle
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from blindprobe.arrays import Array
from blindprobe.devices import choose_device
from blindprobe.engine.journal import QueryChannel
from blindprobe.engine.scheduler import Job, QueryCoroutine, QueryResult, Scheduler, wait_for_future
from blindprobe.engine.sender import RetryingSender
from blindprobe.engine.trial_runner import TrialEnvironment, TrialSpec
from blindprobe.engine.workers.messages import (
    STOP_MESSAGE,
    ChargeRequest,
    ClassImagesRequest,
    Connection,
    QueryRequest,
    TrialAssignment,
    TrialCompletion,
    TrialRequest,
    WorkerFailure,
    WorkerSetup,
)
from blindprobe.errors import RunAborted, summarize_error
from blindprobe.responses.schema import ResponseSchema


def run_worker(connection: Connection) -> None:
    """Run trials until the main process sends `STOP_MESSAGE` or closes `connection`."""
    try:
        worker = _Worker(connection, pickle.loads(connection.receive()))
        with (
            tempfile.TemporaryDirectory(prefix="blindprobe-") as temporary_directory,
            threadpool_limits(1, user_api="blas"),
        ):
            worker.run(Path(temporary_directory))
    except Exception as error:
        connection.send((0, WorkerFailure(summarize_error(error))))


class _Worker:
    def __init__(self, connection: Connection, setup: WorkerSetup) -> None:
        self._connection, self._setup, self._trial_runner = connection, setup, setup.trial_runner
        self._pending_requests: dict[int, Future[Any]] = {}
        self._schema: ResponseSchema | None = None
        self._request_ids = itertools.count(1)
        self._stop_event, self._charge_lock, self._prepaid_query_count = threading.Event(), threading.Lock(), 0
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def run(self, temporary_directory: Path) -> None:
        setup, victim = self._setup, self._trial_runner.victim
        if victim.info.is_picklable:
            victim.move_to_device(choose_device(setup.device), setup.core_count)
        for surrogate in self._trial_runner.surrogates:
            surrogate.move_to_device(choose_device(setup.device))
        scheduler = Scheduler(
            victim,
            RetryingSender(victim, self._charge_queries, None, self._stop_event),
            self._stop_event,
            setup.core_count,
        )
        slot_count = setup.max_slots if setup.is_relayed else min(setup.max_slots, scheduler.job_concurrency)
        with suppress(RunAborted):
            scheduler.run_jobs(
                (self._run_slot(slot_index, temporary_directory / str(slot_index)) for slot_index in range(slot_count)),
                slot_count,
            )
        self._connection.send((0, ChargeRequest(-self._prepaid_query_count)))

    def send_request(self, request: object) -> Future[Any]:
        """Send `request` to the main process, and return a future of its response."""
        request_id = next(self._request_ids)
        future = self._pending_requests[request_id] = Future()
        if self._stop_event.is_set():
            future.cancel()
        self._connection.send((request_id, request))
        return future

    def _receive_messages(self) -> None:
        with suppress(EOFError):
            while (message := self._connection.receive())[0] != STOP_MESSAGE[0]:
                self._pending_requests.pop(message[0]).set_result(message[1])
        self._stop_event.set()
        for future in list(self._pending_requests.values()):
            future.cancel()

    def _run_slot(self, slot_index: int, directory: Path) -> Job:
        directory.mkdir()
        while True:
            assignment: TrialAssignment = yield from wait_for_future(self.send_request(TrialRequest(slot_index)))
            path = directory / ("file.png" if assignment.spec.problem.is_quantized else "file.npy")
            if assignment.file_content is not None:
                path.write_bytes(assignment.file_content)
            open_channel = (
                functools.partial(_RelayChannel, self, slot_index) if self._setup.is_relayed else QueryChannel
            )
            environment = TrialEnvironment(path, open_channel, functools.partial(self._fetch_class_images, slot_index))
            result = yield from self._trial_runner.run_trial(self._apply_cached_schema(assignment.spec), environment)
            file_content = path.read_bytes() if result.example else None
            self._connection.send((0, TrialCompletion(slot_index, result, file_content, assignment.spec.properties)))

    def _apply_cached_schema(self, spec: TrialSpec) -> TrialSpec:
        """Return `spec` with the worker's single schema instance.

        Each spec is unpickled with its own copy, and a batch's scores would be decoded again for every copy.
        """
        evaluator = spec.baseline.evaluator
        if evaluator.schema != self._schema:
            self._schema = evaluator.schema
        return replace(spec, baseline=replace(spec.baseline, evaluator=replace(evaluator, schema=self._schema)))

    def _fetch_class_images(self, slot_index: int, label: str, max_image_count: int) -> list[Array]:
        return list(self.send_request(ClassImagesRequest(slot_index, label, max_image_count)).result())

    def _charge_queries(self, query_count: int) -> None:
        with self._charge_lock:
            if self._prepaid_query_count < query_count:
                try:
                    self._prepaid_query_count += self.send_request(
                        ChargeRequest(query_count - self._prepaid_query_count)
                    ).result()
                except CancelledError:
                    raise RunAborted("the run was stopped") from None
            self._prepaid_query_count -= query_count


class _RelayChannel(QueryChannel):
    """Forwards a slot's queries to the victim in the main process."""

    is_direct = False

    def __init__(self, worker: _Worker, slot_index: int) -> None:
        self._worker, self._slot = worker, slot_index

    def query_images(
        self, images: Sequence[Array], digests: Sequence[bytes] | None, *, is_unbatched: bool
    ) -> QueryCoroutine[list[QueryResult]]:
        return list(
            (
                yield from wait_for_future(
                    self._worker.send_request(QueryRequest(self._slot, images, digests, is_unbatched))
                )
            )
        )
