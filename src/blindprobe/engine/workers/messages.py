"""The protocol between a worker and the main process.

The main process first sends a `WorkerSetup`. The worker then sends `(request_id, request)` tuples, and the main process
responds to each with `(request_id, value)`, in any order. `STOP_MESSAGE` terminates the worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from blindprobe.arrays import Array
from blindprobe.engine.trial import TrialResult
from blindprobe.engine.trial_runner import TrialRunner, TrialSpec
from blindprobe.engine.victim_properties import VictimProperties

STOP_MESSAGE = (-1, None)


class Connection(Protocol):
    """One end of a connection. Any thread may send, but only one may receive."""

    def send(self, message: object) -> None:
        """Send `message`. It is dropped if the other end has closed."""

    def receive(self) -> Any:
        """Block until a message arrives, and return it. Raises `EOFError` if the other end has closed."""


class WorkerConnection(Connection, Protocol):
    def kill(self) -> None: ...


@dataclass(frozen=True)
class WorkerSetup:
    trial_runner: TrialRunner
    is_relayed: bool  # Whether queries are forwarded to the victim in the main process
    device: str | None
    core_count: int
    max_slots: int  # the maximum number of concurrent trials


@dataclass(frozen=True)
class TrialRequest:
    """Announces that `slot` is idle. The response is a `TrialAssignment`."""

    slot: int


@dataclass(frozen=True)
class TrialAssignment:
    spec: TrialSpec
    file_content: bytes | None  # the saved example, if `spec.should_reverify`


@dataclass(frozen=True)
class QueryRequest:
    """A relayed query. The response is a list with a `QueryResult` for each image."""

    slot: int
    images: Sequence[Array]
    digests: Sequence[bytes] | None
    is_unbatched: bool


@dataclass(frozen=True)
class ClassImagesRequest:
    """Requests up to `max_image_count` images of the class `label`. The response is a list of arrays."""

    slot: int
    label: str
    max_image_count: int


@dataclass(frozen=True)
class TrialCompletion:
    slot: int
    result: TrialResult
    file_content: bytes | None
    properties: VictimProperties  # the worker's copy, including what the trial detected


@dataclass(frozen=True)
class ChargeRequest:
    """Charges `query_count` images that the worker will send to its own copy of the victim.

    The response is the number granted. A negative `query_count` returns unused queries.
    """

    query_count: int


@dataclass(frozen=True)
class WorkerFailure:
    reason: str
