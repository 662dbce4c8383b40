"""The objects through which a run queries its victim: query counter, retrying sender, scheduler and signal handling."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from blindprobe.auditing.auxiliary_queries import AuxiliaryQueries
from blindprobe.auditing.consent import compute_query_cap
from blindprobe.auditing.plan import AuditPlan
from blindprobe.data.dataset import ImageSource
from blindprobe.engine.accounting import QueryCounter
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import Job, QueryCoroutine, Scheduler
from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import RunAborted
from blindprobe.store.run_store import COUNTER_FILE_NAME, RunStore
from blindprobe.victims.base import Victim


@dataclass(frozen=True)
class RunContext:
    plan: AuditPlan
    victim: Victim
    store: RunStore
    counter: QueryCounter
    scheduler: Scheduler
    auxiliary_queries: AuxiliaryQueries

    def preprocess_image(
        self, source: ImageSource, size_reference: PreprocessedImage | None = None
    ) -> PreprocessedImage:
        return PreprocessedImage.from_source(source, self.victim, self.plan.threat.pixels, size_reference)

    def gather_results[T](self, coroutines: Iterable[QueryCoroutine[T]]) -> list[T]:
        """Run `coroutines` concurrently, and return their results in order."""
        results: dict[int, T] = {}

        def store_result(index: int, coroutine: QueryCoroutine[T]) -> Job:
            results[index] = yield from coroutine

        self.scheduler.run_jobs(store_result(index, coroutine) for index, coroutine in enumerate(coroutines))
        return [results[index] for index in sorted(results)]

    def run_coroutine[T](self, coroutine: QueryCoroutine[T]) -> T:
        return self.gather_results([coroutine])[0]


@contextmanager
def open_run_context(
    plan: AuditPlan, victim: Victim, store: RunStore, external_sent_count: int = 0
) -> Iterator[RunContext]:
    """Yield the context of a run. `external_sent_count` is what other runs have charged to the same cap."""
    stop_event, counter_path = threading.Event(), store.directory / COUNTER_FILE_NAME
    sent_count = store.get_sent_count()
    counter_path.touch()
    # The attacks' matrix products are too small to benefit from BLAS threads, which would compete with the victim.
    with (
        counter_path.open("r+b", buffering=0) as counter_file,
        _handle_stop_signals(stop_event),
        threadpool_limits(1, user_api="blas"),
    ):
        counter = QueryCounter(counter_file, sent_count, compute_query_cap(plan.options), external_sent_count)
        sender = RetryingSender(victim, counter.charge_queries, plan.options.rate, stop_event)
        try:
            yield RunContext(
                plan, victim, store, counter, Scheduler(victim, sender, stop_event), AuxiliaryQueries(store, counter)
            )
        finally:
            with suppress(RunAborted):  # raised if the disk is full
                store.save_sent_count(counter.sent_count)


@contextmanager
def _handle_stop_signals(stop_event: threading.Event) -> Iterator[None]:
    """On the first SIGINT or SIGTERM, set `stop_event` so that requests in flight complete. On the second, raise."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_signal(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
