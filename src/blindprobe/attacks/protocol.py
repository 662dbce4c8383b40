"""The attack interface: a generator, `outcomes = yield candidates`, with no model, query counter, file or clock.

Candidates have shape (N, H, W, C), as uint8 or as float32 in [0, 1]. The engine clips and quantizes them according to
`--pixels`. It keeps no reference once it has sent the outcomes, so an attack may then modify a yielded array.
Candidates may lie outside the eps ball, but only one inside it counts as a success. The engine ends the search after a
verified success or when the budget is exhausted, so a search must continue after an adversarial outcome. To give up, it
returns the reason as a string.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, ClassVar, NoReturn

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from blindprobe.errors import UsageError
from blindprobe.threat.goal import Outcome
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.norms import NORMS


class BackgroundTask[T]:
    """A slow local computation, which an attack yields in place of candidates.

    The engine runs it on another thread while other images are queried, then resumes the attack with no outcomes.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self.future: Future[T] = Future()

    def run_function(self) -> None:
        """Call the function and store its result or exception in `future`."""
        try:
            self.future.set_result(self._function())
        except Exception as error:
            self.future.set_exception(error)


type Steps[T] = Generator[Array | BackgroundTask[Any], list[Outcome], T]  # a sub-generator, used with `yield from`
type Search = Steps[str]
GOALS = ("untargeted", "targeted", "evict", "below")


def ask(image: Array) -> Steps[Outcome]:
    """Query one image of shape (H, W, C) and return its outcome. Use with `yield from`."""
    (outcome,) = yield image[None]
    return outcome


type LossCoroutine = Generator[Array, float, NoReturn]  # an endless loop of `loss = yield image`


class LossOnlySearch(Generator[Array, list[Outcome], str]):
    """Adapts a `LossCoroutine` to `Search`. It reads only the loss, so the engine can step it on a fast path."""

    def __init__(self, coroutine: LossCoroutine) -> None:
        self.coroutine = coroutine

    def send(self, outcomes: list[Outcome] | None) -> Array:
        image = next(self.coroutine) if outcomes is None else self.coroutine.send(outcomes[0].loss)
        return image[None]

    def throw(self, *error: Any) -> Array:
        return self.coroutine.throw(*error)[None]


def run_in_background[T](function: Callable[[], T]) -> Steps[T]:
    """Run `function` as a `BackgroundTask` and return its result. Use with `yield from`."""
    task = BackgroundTask(function)
    yield task
    return task.future.result()


class StartUse(Enum):
    """How an attack uses `problem.start`, an initial image that already satisfies a targeted goal."""

    REQUIRED = auto()  # the attack cannot run without an initial image
    OPTIONAL = auto()  # the attack receives an initial image if one is available, and runs either way
    UNUSED = auto()


@dataclass(frozen=True)
class Needs:
    """An attack's requirements on the threat model. The field names are keys of `blindprobe attacks --json`."""

    scores: bool = True
    # A targeted search begins at an image of the target class, so the clean response need not list that class.
    start: bool = False
    norms: tuple[str, ...] = tuple(NORMS)
    goals: tuple[str, ...] = GOALS
    gradients: bool = False
    surrogates: bool = False
    minimises: bool = False  # the attack minimizes the distance itself, as `--eps min` requires


@dataclass(frozen=True)
class Attack(ABC):
    """Base class of attacks. Subclass as a frozen dataclass, whose fields are the keys of `--attack NAME:key=value`."""

    needs: ClassVar[Needs] = Needs()
    paper: ClassVar[str] = ""

    @abstractmethod
    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        """Return the generator that attacks `problem`. All randomness must come from `rng`."""

    def step_cost(self, threat: ThreatModel) -> int:
        """Return the number of queries in one step. A smaller budget is rejected."""
        return 1

    def start_use(self, threat: ThreatModel) -> StartUse:
        """Return how the attack uses an initial image under `threat`."""
        return StartUse.REQUIRED if self.needs.start and threat.goal.is_targeted else StartUse.UNUSED

    @property
    def uses_surrogates(self) -> bool:
        return self.needs.surrogates

    def get_parameters(self, threat: ThreatModel) -> dict[str, object]:
        """Return the effective parameter values for the run record. Override it if defaults depend on `threat`."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def refusal(self, threat: ThreatModel) -> str | None:
        """Return the reason why this attack does not support `threat`, or None if it does."""
        needs, goal_kind = self.needs, threat.goal.kind
        if threat.ball.norm not in needs.norms:
            return f"it supports only --norm {' or '.join(needs.norms)}, not {threat.ball.norm}"
        if goal_kind not in needs.goals and threat.goal.goal_class.compatible_kind not in needs.goals:
            return f"it supports only --goal {' or '.join(needs.goals)}, not {goal_kind}"
        if needs.gradients and threat.goal.thresholds is not None:
            return "it needs the gradient of a multiclass loss, and does not support multi-label scores (--threshold)"
        if needs.gradients and not threat.has_gradients:
            return "it needs the gradients of a local torch model"
        if needs.surrogates and not threat.has_surrogates:
            return "it needs --surrogates"
        if needs.scores and not threat.access.has_scores:
            return f"it needs scores, but the access is {threat.access}"
        if goal_kind == "targeted" and not needs.start and not threat.access.has_all_scores:
            return f"it needs the target class's score in every response, but the access is {threat.access}"
        if threat.budget < self.step_cost(threat):
            return f"one step takes {self.step_cost(threat)} queries, but --budget is {threat.budget}"
        return None

    def require(self, is_valid: bool, message: str) -> None:
        """Raise `UsageError(message)` unless `is_valid`. For validating parameters in `__post_init__`."""
        if not is_valid:
            raise UsageError(message)
