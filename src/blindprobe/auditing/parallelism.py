"""Decide whether trials run in the main process or in workers, and in how many."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from blindprobe.auditing.context import RunContext
from blindprobe.cores import count_usable_cores
from blindprobe.devices import CPU_DEVICE, build_worker_environments, choose_device, choose_process_count
from blindprobe.engine.scheduler import get_max_concurrent_jobs
from blindprobe.engine.trial_runner import RunTrial, TrialRunner
from blindprobe.engine.workers.cluster import Cluster
from blindprobe.engine.workers.messages import WorkerConnection, WorkerSetup
from blindprobe.engine.workers.pickling import serialize_setup
from blindprobe.engine.workers.pool import WorkerPool
from blindprobe.engine.workers.processes import WorkerProcess
from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions

# Minimum image count per worker process. Below it, the process start-up time exceeds the time saved.
_MIN_IMAGES_PER_PROCESS = 16
# Minimum query count per worker process for a small model, for the same start-up cost
_MIN_QUERIES_PER_PROCESS = 10_000
_SLOTS_PER_GPU_WORKER, _SLOTS_PER_CORE = 256, 8


@dataclass(frozen=True)
class _WorkerAllocation:
    worker_count: int
    cores_per_worker: int
    uses_gpu: bool


@contextmanager
def open_trial_executor(
    context: RunContext, runner: TrialRunner, cluster: Cluster | None, image_count: int
) -> Iterator[tuple[RunTrial, int]]:
    """Yield the function that runs trials for `image_count` images, and the number of trials to run concurrently."""
    options, job_concurrency = context.plan.options, context.scheduler.job_concurrency
    # A Python function, a service and any rate-limited victim stay in the main process.
    is_relayed = not context.victim.info.is_picklable or options.rate is not None
    allocation = (
        _allocate_cluster_workers(options, cluster, image_count)
        if cluster
        else _allocate_local_workers(options, runner, image_count, is_relayed)
    )
    if allocation.worker_count < (1 if cluster else 2):
        yield runner.run_trial, job_concurrency
        return
    if not is_relayed:
        slots_per_core = context.victim.batch_size if context.victim.info.is_small else _SLOTS_PER_CORE
        job_concurrency = allocation.worker_count * (
            _SLOTS_PER_GPU_WORKER if allocation.uses_gpu else slots_per_core * allocation.cores_per_worker
        )
    slot_count = min(
        math.ceil(min(image_count, job_concurrency) / allocation.worker_count), get_max_concurrent_jobs(context.victim)
    )
    try:
        setup = serialize_setup(
            WorkerSetup(runner, is_relayed, options.device, allocation.cores_per_worker, slot_count)
        )
    except UsageError:
        if cluster or options.processes:
            raise
        # The user did not request workers, so fall back to the main process
        yield runner.run_trial, context.scheduler.job_concurrency
        return
    factories: list[Callable[[], WorkerConnection]]
    if cluster:
        factories = [cluster.create_worker_factory(setup, allocation.worker_count)] * allocation.worker_count
    else:
        environments = build_worker_environments(choose_device(options.device), allocation.worker_count)
        factories = [
            functools.partial(WorkerProcess, setup, allocation.cores_per_worker, environment)
            for environment in environments
        ]
    with closing(WorkerPool(factories, context.counter, context.scheduler.abort_run)) as pool:
        yield pool.run_trial, slot_count * allocation.worker_count


def _allocate_cluster_workers(options: AuditOptions, cluster: Cluster, image_count: int) -> _WorkerAllocation:
    return _WorkerAllocation(
        min(options.processes or cluster.get_default_worker_count(), image_count),
        cores_per_worker=1,
        uses_gpu=bool(cluster.gpu_count),
    )


def _allocate_local_workers(
    options: AuditOptions, runner: TrialRunner, image_count: int, is_relayed: bool
) -> _WorkerAllocation:
    device = CPU_DEVICE if is_relayed else choose_device(options.device)
    if is_relayed or options.workers:
        default_worker_count = 1
    elif runner.victim.info.is_small and not runner.surrogates:  # the attacks' own computation then dominates
        default_worker_count = min(count_usable_cores(), image_count * options.budget // _MIN_QUERIES_PER_PROCESS)
    else:
        default_worker_count = choose_process_count(device, count_usable_cores())
    worker_count = min(
        options.processes or min(default_worker_count, image_count // _MIN_IMAGES_PER_PROCESS), image_count
    )
    return _WorkerAllocation(
        worker_count,
        cores_per_worker=max(count_usable_cores() // max(worker_count, 1), 1),
        uses_gpu=device != CPU_DEVICE,
    )
