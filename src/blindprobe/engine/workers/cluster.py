"""Run workers as Ray actors."""

import functools
import logging
import os
import pickle
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from blindprobe.devices import CPU_DEVICE, MAX_PROCESSES_PER_GPU
from blindprobe.engine.workers.worker import run_worker
from blindprobe.errors import UsageError, summarize_error
from blindprobe.extras import require_modules

FIRST_NODE_TIMEOUT = 600  # Timeout in seconds for the first node to join. A cloud provider takes minutes to start one.


@dataclass(frozen=True)
class Cluster:
    core_count: int
    gpu_count: int

    def get_default_worker_count(self) -> int:
        return min(self.core_count, self.gpu_count * MAX_PROCESSES_PER_GPU) if self.gpu_count else self.core_count

    def create_worker_factory(self, setup: bytes, worker_count: int) -> functools.partial[ActorConnection]:
        """Return a function that starts one of `worker_count` actors with the pickled `setup`."""
        import ray

        workers_per_gpu = -(-worker_count // self.gpu_count) if self.gpu_count else 0
        # Ray may round a fraction up, so keep the sum per GPU below 1
        gpu_fraction = 1 if workers_per_gpu == 1 else 0.999 / workers_per_gpu if workers_per_gpu else 0
        actor_class = ray.remote(num_cpus=1, num_gpus=gpu_fraction, max_concurrency=4, scheduling_strategy="SPREAD")(
            WorkerActor
        )
        return functools.partial(ActorConnection, actor_class, ray.put(setup))


@contextmanager
def configure_loopback_ray() -> Iterator[None]:
    """Set the environment for importing and starting Ray, so that it listens and connects only on loopback."""
    with tempfile.TemporaryDirectory(prefix="blindprobe-") as home_directory:
        # Without this file, Ray queries cloud metadata services even when usage reporting is disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment_variables = {
            "HOME": home_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        original_values = {name: os.environ[name] for name in environment_variables if name in os.environ}
        os.environ.update(environment_variables)
        try:
            yield
        finally:
            for name in environment_variables:
                del os.environ[name]
            os.environ.update(original_values)


@contextmanager
def join_cluster(address: str, device: str | None) -> Iterator[Cluster]:
    """Connect to the Ray cluster at `address`. An existing connection is reused and left open."""
    require_modules("ray", "ray")
    with ExitStack() as stack:
        with configure_loopback_ray() if address == "local" else nullcontext():
            import ray

            if not ray.is_initialized():
                local_arguments = (
                    {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
                )
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_arguments)
                except Exception as error:  # Ray's exceptions have no common base class
                    raise UsageError(f"cannot join the Ray cluster at {address}: {summarize_error(error)}") from error
                stack.callback(ray.shutdown)
        resources = ray.cluster_resources()
        required_resources = {"CPU": 1, "GPU": 1} if (device or CPU_DEVICE).startswith("cuda") else {"CPU": 1}
        if any(resources.get(resource, 0) < 1 for resource in required_resources):
            _wait_for_node(address, required_resources)
            resources = ray.cluster_resources()
        yield Cluster(int(resources["CPU"]), int(resources.get("GPU", 0)) if device != CPU_DEVICE else 0)


def _wait_for_node(address: str, required_resources: dict[str, int]) -> None:
    """Wait for a node with `required_resources`. An autoscaler starts its first node only on a pending request."""
    import ray

    missing_node_message = (
        f"the Ray cluster at {address} has no node with a {' and a '.join(required_resources)} for workers"
    )
    if address == "local":
        raise UsageError(missing_node_message)
    print(f"Waiting up to {FIRST_NODE_TIMEOUT} s, since {missing_node_message} yet.", file=sys.stderr, flush=True)
    placement_group = ray.util.placement_group([required_resources])
    try:
        deadline = time.monotonic() + FIRST_NODE_TIMEOUT
        while not placement_group.wait(1):  # poll each second, so that Ctrl-C is handled
            if time.monotonic() > deadline:
                raise UsageError(f"{missing_node_message}, and none joined in {FIRST_NODE_TIMEOUT} s")
    finally:
        ray.util.remove_placement_group(placement_group)


class WorkerActor:
    """The worker's end of a Ray connection. Messages are pickled when sent, because their arrays may change later."""

    def __init__(self, setup: bytes) -> None:
        self._incoming_messages: SimpleQueue[Any] = SimpleQueue()
        self._outgoing_messages: SimpleQueue[bytes | None] = SimpleQueue()
        self._incoming_messages.put(setup)
        threading.Thread(target=self._run_worker, daemon=True).start()

    def send(self, message: object) -> None:
        self._outgoing_messages.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return self._incoming_messages.get()

    def post(self, message: bytes) -> None:
        self._incoming_messages.put(pickle.loads(message))

    def collect(self) -> list[bytes | None]:
        messages = [self._outgoing_messages.get()]
        with suppress(Empty):
            while True:
                messages.append(self._outgoing_messages.get_nowait())
        return messages

    def _run_worker(self) -> None:
        run_worker(self)
        self._outgoing_messages.put(None)


class ActorConnection:
    """The main process's end of a Ray connection."""

    def __init__(self, actor_class: Any, setup: object) -> None:
        self._actor_handle = actor_class.remote(setup)
        self._collected_messages: deque[bytes | None] = deque()

    def send(self, message: object) -> None:
        self._actor_handle.post.remote(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        import ray
        from ray.exceptions import NodeDiedError, OutOfMemoryError, RayActorError, WorkerCrashedError

        try:
            if not self._collected_messages:
                self._collected_messages.extend(ray.get(self._actor_handle.collect.remote()))
        except (RayActorError, OutOfMemoryError, NodeDiedError, WorkerCrashedError) as error:
            if getattr(error, "actor_init_failed", False):
                raise
            raise EOFError from error
        if (message := self._collected_messages.popleft()) is None:
            raise EOFError
        return pickle.loads(message)

    def kill(self) -> None:
        import ray

        ray.kill(self._actor_handle)
