"""Helpers that step a search generator from outside, in order to pause, stop or observe it."""

from collections.abc import Callable
from typing import Any, cast

from blindprobe.arrays import Array
from blindprobe.attacks.protocol import BackgroundTask, Search, Steps
from blindprobe.threat.goal import Outcome


class SearchDriver:
    """Starts a search and holds its pending step: the candidates or the `BackgroundTask` that it last yielded."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.step: Array | BackgroundTask[Any] | None = None  # None once the search has given up
        self.stop_reason: str | None = None  # the reason that the search returned
        self._advance_search(lambda: next(search))

    def send_outcomes(self, outcomes: list[Outcome]) -> None:
        """Send the outcomes of `step` (an empty list for a `BackgroundTask`) and advance to the next step."""
        self._advance_search(lambda: self._search.send(outcomes))

    def _advance_search(self, get_next_step: Callable[[], Array | BackgroundTask[Any]]) -> None:
        try:
            step = get_next_step()
        except StopIteration as stop_iteration:
            self.step = None
            self.stop_reason = str(stop_iteration.value or "the attack ran out of candidates")
            return
        if step is None:  # a bare `yield` must not be mistaken for giving up
            raise ValueError("the attack must yield an array of images, not None")
        self.step = step


def run_until(search: Search, should_stop: Callable[[Array, list[Outcome]], bool]) -> Steps[str | None]:
    """Forward the steps of `search` until `should_stop(candidates, outcomes)` is true.

    Returns None, or the search's stop reason if it gives up first.
    """
    driver = SearchDriver(search)
    while driver.step is not None:
        outcomes = yield driver.step
        if not isinstance(driver.step, BackgroundTask) and should_stop(driver.step, outcomes):
            return None
        driver.send_outcomes(outcomes)
    return driver.stop_reason


def observe_steps[T](steps: Steps[T], observer: Callable[[Array, list[Outcome]], None]) -> Steps[T]:
    """Forward `steps` unchanged, and call `observer(candidates, outcomes)` after each batch of queries."""
    try:
        step = next(steps)
        while True:
            outcomes = yield step
            if not isinstance(step, BackgroundTask):
                observer(step, outcomes)
            step = steps.send(outcomes)
    except StopIteration as stop_iteration:
        return cast("T", stop_iteration.value)
