"""An algorithm portfolio: divides one query budget among searches by their estimated queries to success."""

import math
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

from blindprobe.arrays import Array
from blindprobe.attacks.common.driver import SearchDriver
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import BackgroundTask, Search, Steps
from blindprobe.threat.goal import Outcome

_QUERIES_PER_SLICE = 20  # queries between scheduling decisions
_MAX_HISTORY_LENGTH = 200
_MIN_REMAINING_MARGIN = 0.01
# Under --eps min, remaining queries are estimated for reaching this fraction of the smallest adversarial distance.
_GOAL_DISTANCE_FRACTION = 0.8
# The remaining-query estimate of a preferred search is divided by this while it has the lowest objective value.
_PREFERENCE_FACTOR = 4

# Parameters for starting another search. A new search first runs for a warm-up period without preemption.
_MAX_REMAINING_QUERY_RATIO = 3  # the best search has stalled if its remaining / used queries exceed this
_MIN_WARM_UP_QUERIES = 80
_PREFERRED_WARM_UP_QUERIES = 300
_WARM_UP_FRACTION = 0.25  # minimum length of a warm-up, as a fraction of the queries used so far
# The next search starts no earlier than this multiple of the query count at the end of the last warm-up.
_START_INTERVAL_GROWTH = 1.6
_MAX_RETAINED_SEARCHES = 2


class SearchProgress(Protocol):
    """The progress measure of an `Objective` or a `GpSearch`."""

    @property
    def is_loss_based(self) -> bool:
        """Whether `objective_value` is a loss that meets the goal at 0."""

    @property
    def objective_value(self) -> float:
        """The value to minimize: a loss if `is_loss_based`, otherwise the log of the adversarial distance."""


class PausableSearch:
    """A search that runs in time slices, with a history of its progress.

    Its objective value is that of `objective`, or without one the log of its smallest adversarial distance. `name` is
    written to the `method` column.
    """

    def __init__(self, name: str, search: Search, problem: Problem, objective: SearchProgress | None = None) -> None:
        self.name = name
        self.is_preferred = False  # True if the diagnostics favor this search; it gets a longer warm-up
        self.is_finished = False
        self._search, self._problem, self._objective = search, problem, objective
        self._query_count = 0
        self._min_adversarial_distance = math.inf
        # (query count, objective value) after each time slice.
        self._history: deque[tuple[int, float]] = deque(maxlen=_MAX_HISTORY_LENGTH)

    @property
    def objective_value(self) -> float:
        return self._objective.objective_value if self._objective else math.log(self._min_adversarial_distance)

    @property
    def is_loss_based(self) -> bool:
        return self._objective is not None and self._objective.is_loss_based

    def run_time_slice(self, max_queries: int = _QUERIES_PER_SLICE) -> Steps[int]:
        """Run for about `max_queries` queries, and return the number used."""
        log, initial_query_count = self._problem.log, self._query_count
        log.method = self.name
        driver = self._driver
        while driver.step is not None and self._query_count < initial_query_count + max_queries:
            outcomes = yield driver.step
            self._query_count += len(outcomes)
            if self._objective is None and not isinstance(driver.step, BackgroundTask):
                self._record_successes(driver.step, outcomes)
            driver.send_outcomes(outcomes)
        if driver.step is None:
            self.is_finished = True
            log.notes[f"{self.name} stopped"] = driver.stop_reason
        self._history.append((self._query_count, self.objective_value))
        return self._query_count - initial_query_count

    def estimate_remaining_queries(self, goal_distance: float) -> float:
        """Estimate the queries needed to reach a loss of 0, or `goal_distance` if the search is not loss-based.

        The estimate is a linear extrapolation of the second half of the history.
        """
        midpoint_query_count, midpoint_value = self._history[(len(self._history) - 1) // 2]
        if not self.objective_value < midpoint_value < math.inf:
            return math.inf
        goal_value = 0.0 if self.is_loss_based else math.log(goal_distance)
        remaining_margin = max(self.objective_value - goal_value, _MIN_REMAINING_MARGIN)
        return remaining_margin * (self._query_count - midpoint_query_count) / (midpoint_value - self.objective_value)

    @cached_property
    def _driver(self) -> SearchDriver:
        """Created lazily, so that the search starts in its first time slice."""
        return SearchDriver(self._search)

    def _record_successes(self, images: Array, outcomes: list[Outcome]) -> None:
        for image, outcome in zip(images, outcomes, strict=True):
            if outcome.met:
                self._min_adversarial_distance = min(self._min_adversarial_distance, self._problem.distance(image))


def run_portfolio(searches: Iterator[PausableSearch], problem: Problem) -> Search:
    """Run the search with the fewest estimated remaining queries, and start the next of `searches` when it stalls.

    A new search gets a warm-up proportional to the queries used so far. The interval between starts grows
    geometrically, so that the best search still receives most of a large budget.
    """
    active_searches: list[PausableSearch] = []
    query_count = 0
    next_start_query = 0.0
    while True:
        active_searches = [search for search in active_searches if not search.is_finished]
        slice_end_query: float = query_count + _QUERIES_PER_SLICE
        is_stalled = not active_searches or _has_stalled(
            _sort_by_remaining_queries(active_searches, problem), query_count, next_start_query
        )
        new_search = next(searches, None) if is_stalled else None
        if new_search:
            active_searches = [new_search, *active_searches[:_MAX_RETAINED_SEARCHES]]
            slice_end_query = query_count + max(
                _PREFERRED_WARM_UP_QUERIES if new_search.is_preferred else _MIN_WARM_UP_QUERIES,
                query_count * _WARM_UP_FRACTION,
            )
            next_start_query = _START_INTERVAL_GROWTH * slice_end_query
        if not active_searches:
            return "every search gave up"
        while query_count < slice_end_query and not active_searches[0].is_finished:
            query_count += yield from active_searches[0].run_time_slice()


def _sort_by_remaining_queries(active_searches: list[PausableSearch], problem: Problem) -> float:
    """Sort `active_searches` in place by estimated remaining queries, and return the smallest estimate."""
    goal_distance = problem.eps
    if problem.threat.ball.is_minimizing:
        goal_distance = _GOAL_DISTANCE_FRACTION * math.exp(min(search.objective_value for search in active_searches))

    def get_sort_key(search: PausableSearch) -> tuple[float, float]:
        has_lowest_objective = all(
            search.objective_value <= other_search.objective_value
            for other_search in active_searches
            if other_search.is_loss_based == search.is_loss_based
        )
        return search.estimate_remaining_queries(goal_distance) / (
            _PREFERENCE_FACTOR if search.is_preferred and has_lowest_objective else 1
        ), search.objective_value

    active_searches.sort(key=get_sort_key)
    return min(search.estimate_remaining_queries(goal_distance) for search in active_searches)


def _has_stalled(remaining_queries: float, query_count: int, next_start_query: float) -> bool:
    # No search is improving, so halve the query count at which the next one starts.
    if math.isinf(remaining_queries):
        return query_count >= next_start_query / 2
    return query_count >= next_start_query and remaining_queries > _MAX_REMAINING_QUERY_RATIO * query_count
