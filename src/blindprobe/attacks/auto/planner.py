"""Decides which query-based searches `auto` starts from the clean image, and in what order.

Every decision uses only the responses for this image. A wrong decision costs queries but excludes no search, because
every type of search is started eventually.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy.ndimage import gaussian_filter

from blindprobe.arrays import Array
from blindprobe.attacks.auto.block_texture_search import search_block_textures
from blindprobe.attacks.auto.decision_gp_search import DecisionGpSearch
from blindprobe.attacks.auto.diagnostics import are_scores_falsified, is_nearly_linear
from blindprobe.attacks.auto.downsampled_grid import DownsampledGrid, is_small_image
from blindprobe.attacks.auto.gp_search import GpSearch
from blindprobe.attacks.auto.initial_image_search import create_initial_image_decision_search
from blindprobe.attacks.auto.local_refinement import refine_locally
from blindprobe.attacks.auto.margins import MarginExtractor, has_visible_loss
from blindprobe.attacks.auto.objectives import (
    DecisionObjective,
    Objective,
    StallCriterion,
    make_score_objective,
    run_until_stalled,
)
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.auto.portfolio import PausableSearch
from blindprobe.attacks.auto.score_gp_search import ScoreGpSearch
from blindprobe.attacks.common.driver import observe_steps
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Search, Steps, ask
from blindprobe.attacks.published.adba import Adba
from blindprobe.attacks.published.cgba import Cgba
from blindprobe.threat.goal import Outcome

_BLOCK_STALL_CRITERION = StallCriterion(query_count=60, fraction=0.03)
_TARGETED_BLOCK_STALL_CRITERION = StallCriterion(query_count=120, fraction=0.01)
_BOUNDARY_ATTACKS: dict[str, tuple[str, Attack]] = {"linf": ("adba", Adba()), "l2": ("cgba", Cgba())}
_DECISION_SEARCH_TYPE_COUNT = 3  # block texture search, GP search, and one of _BOUNDARY_ATTACKS
_BLOCK_SCORE_WARM_UP_QUERIES = 12  # queries of the score-based block texture search before the linearity test
# A decision-based search is scheduled first if, after its warm-up queries, its adversarial distance is below this
# multiple of eps.
_BLOCK_DECISION_WARM_UP_QUERIES, _BLOCK_MAX_EPS_RATIO = 20, 2.5
_GP_DECISION_WARM_UP_QUERIES, _GP_MAX_EPS_RATIO = 300, 2.0
# Surrogates are skipped on a nearly linear victim if every input size is at least this multiple of the image's side.
_MIN_SURROGATE_SIZE_RATIO = 3
_MIN_SIDE_FOR_LONG_TRANSFER = 96  # image side in pixels from which the transfer is never abandoned for the GP search
_LINEARITY_PROBE_COUNT = 2  # more than one, because a random probe may be almost orthogonal to the gradient
_PROBE_BLUR, _PROBE_RADIUS = 1.0, 3.0  # blur sigma of a probe in grid cells, and its maximum radius in 8-bit levels
# Values of `max_even_ratio` for `is_nearly_linear`. The bound is looser for a perturbation that was not optimized on
# the victim, because the odd (linear) component of its margin change is smaller.
_MAX_EVEN_RATIO_OPTIMIZED = 0.5
_MAX_EVEN_RATIO_UNOPTIMIZED = 0.9


class SearchPlanner:
    """Diagnoses the victim on one image, and creates the searches for the portfolio."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._problem, self._rng = problem, rng
        self._grid = DownsampledGrid.create(problem, rng.spawn(1)[0])
        # Prefer the GP search on a small image: textures have little effect there, and the GP has few dimensions to
        # estimate.
        self.should_prefer_gp = is_small_image(problem)
        self._has_scores = problem.threat.access.has_scores and has_visible_loss(problem.clean)
        self._observations: list[tuple[Array, Outcome]] = []  # perturbations on the grid, to initialize the score GP
        self._hints: list[Array] = []
        self._started_gp_names: set[str] = set()
        self._score_gp: ScoreGpSearch | None = None

    def record_observations(self, images: Array, outcomes: list[Outcome]) -> None:
        """Store queries made outside the GP search, so that it can learn from them when it starts."""
        if self._has_scores and not self._problem.threat.ball.is_minimizing:
            self._observations += zip(self._grid.compute_deltas(images), outcomes, strict=True)

    def should_use_surrogates(self) -> Steps[bool]:
        """Return False without surrogates, or if all are for much larger images and the victim is nearly linear.

        Such surrogates rarely lower the loss of a nearly linear victim, and account for most of the run time.
        """
        grid, side = self._grid, max(self._problem.shape[:2])
        surrogates = self._problem.resources.surrogates
        if any((surrogate.input_size or side) < _MIN_SURROGATE_SIZE_RATIO * side for surrogate in surrogates):
            return True
        if not (surrogates and self._has_scores and grid.ball_radius):
            return bool(surrogates)
        radius = np.full(1, min(grid.ball_radius, _PROBE_RADIUS))
        for _ in range(_LINEARITY_PROBE_COUNT):
            noise = gaussian_filter(self._rng.standard_normal(grid.shape, np.float32), _PROBE_BLUR, axes=(0, 1))
            (image,), _ = grid.render_images(grid.compute_steepest_directions(noise.reshape(1, -1)), radius)
            outcome = yield from observe_steps(ask(image), self.record_observations)
            if (yield from self._is_victim_linear(image, outcome, _MAX_EVEN_RATIO_UNOPTIMIZED)):
                return False
        return True

    def should_abandon_transfer(self, image: Array, outcome: Outcome) -> Steps[bool]:
        """Return whether the GP search should replace a transfer whose first attempt, `image`, made little progress."""
        # Skip the linearity test on a large image, where undefended models also pass it at a small eps.
        if max(self._problem.shape[:2]) >= _MIN_SIDE_FOR_LONG_TRANSFER:
            return False
        if not self._has_scores or not (yield from self._is_victim_linear(image, outcome, _MAX_EVEN_RATIO_UNOPTIMIZED)):
            return False
        self._hints = list(self._grid.compute_deltas(image[None]))
        return True

    def schedule_searches(self, warm_start: Objective | None) -> Steps[Iterator[PausableSearch]]:
        """Run the warm-ups that determine the order of the searches, and return an endless iterator over them.

        `warm_start` is the result of an earlier stage, or None to start from the clean image.
        """
        warm_start_searches = [_create_block_search(warm_start, self._rng)] if warm_start else []
        # Copy the RNG, so that the decision-based searches send the same queries whether or not a score-based search
        # ran first.
        decision_searches = self._iter_decision_searches(copy.deepcopy(self._rng))
        if not self._has_scores:
            return itertools.chain(
                warm_start_searches,
                decision_searches
                if warm_start_searches
                else (yield from self._rank_decision_searches(decision_searches)),
            )
        fallback_searches = self._iter_fallback_searches(decision_searches)
        if warm_start and not warm_start.is_loss_based:
            return itertools.chain(warm_start_searches, fallback_searches)
        cold_start_search = yield from self._start_score_search()
        if cold_start_search is None:
            self._problem.log.notes["scores"] = "constant or falsified, so a decision-based search was used"
            initial_searches = yield from self._rank_decision_searches(
                itertools.islice(decision_searches, _DECISION_SEARCH_TYPE_COUNT)
            )
            return itertools.chain(initial_searches, fallback_searches)
        # Sort by objective value: the warm start may have a higher loss than the first time slice from the clean image.
        return itertools.chain(
            sorted([*warm_start_searches, cold_start_search], key=lambda search: search.objective_value),
            fallback_searches,
        )

    def _start_score_search(self) -> Steps[PausableSearch | None]:
        """Run the first score-based search for one time slice. Return None if scores are constant or falsified."""
        if not self.should_prefer_gp:
            objective = make_score_objective(Perturbation.create(self._problem, self._rng), self._problem.clean)
            search = _create_block_search(objective, self._rng)
            yield from search.run_time_slice(_BLOCK_SCORE_WARM_UP_QUERIES)
            if objective.has_no_signal:
                return None
            accepted_perturbation = objective.perturbation.copy()
            accepted_perturbation.undo_edit()  # the search has already applied its next edit
            if not (
                yield from self._is_victim_linear(
                    accepted_perturbation.render_image(accepted_perturbation.radius),
                    objective.outcome,
                    _MAX_EVEN_RATIO_OPTIMIZED,
                )
            ):
                is_consistent = yield from self._are_scores_consistent(
                    lambda scale: accepted_perturbation.render_image(scale * accepted_perturbation.radius),
                    objective.outcome,
                )
                return search if is_consistent else None

        gp_search = self._create_score_gp()
        search = self._wrap_gp_search(gp_search)
        yield from search.run_time_slice()
        if gp_search.has_no_signal:
            return None
        is_consistent = yield from self._are_scores_consistent(
            gp_search.render_scaled_best_image, gp_search.best_outcome
        )
        return search if is_consistent else None

    def _rank_decision_searches(self, searches: Iterator[PausableSearch]) -> Steps[Iterator[PausableSearch]]:
        """If the GP search is preferred, run warm-ups of the block texture search and the GP search to order them.

        The first of the two whose adversarial distance falls below its maximum multiple of eps is scheduled first.
        """
        problem = self._problem
        if not self.should_prefer_gp or problem.start is not None or not problem.eps:
            return searches
        block_search = next(searches)
        yield from block_search.run_time_slice(_BLOCK_DECISION_WARM_UP_QUERIES)
        if block_search.objective_value < math.log(_BLOCK_MAX_EPS_RATIO * problem.eps):
            return itertools.chain([block_search], searches)
        gp_search = next(searches)
        yield from gp_search.run_time_slice(_GP_DECISION_WARM_UP_QUERIES)
        if gp_search.objective_value < math.log(_GP_MAX_EPS_RATIO * problem.eps):
            return itertools.chain([gp_search, block_search], searches)
        return itertools.chain([block_search, gp_search], searches)

    def _is_victim_linear(self, image: Array, outcome: Outcome, max_even_ratio: float) -> Steps[bool]:
        is_linear = yield from observe_steps(
            is_nearly_linear(self._problem, image, outcome, max_even_ratio), self.record_observations
        )
        self.should_prefer_gp |= is_linear
        return is_linear

    def _are_scores_consistent(self, render_scaled_image: Callable[[float], Array], outcome: Outcome) -> Steps[bool]:
        """Return False if the scores are shown to be falsified.

        The test needs a deterministic margin between the true label and a runner-up, which must cross 0 continuously
        along any perturbation. In other cases the scores are assumed to be consistent.
        """
        problem, threat = self._problem, self._problem.threat
        if (
            threat.is_stochastic
            or threat.ball.is_minimizing
            or problem.is_targeted
            or MarginExtractor(problem).is_loss_only
        ):
            return True
        return not (yield from are_scores_falsified(problem, render_scaled_image, outcome))

    def _iter_fallback_searches(self, decision_searches: Iterator[PausableSearch]) -> Iterator[PausableSearch]:
        """Yield the searches to start after the first. They include all that decision-based access would run."""
        problem = self._problem
        if self._score_gp is None:
            yield self._wrap_gp_search(self._create_score_gp())
        elif MarginExtractor(problem).is_loss_only and problem.start is None and not self._score_gp.has_no_signal:
            # A single score does not identify the runner-up class, so start a decision-based GP search with the
            # score-based gradient as a hint.
            yield self._wrap_gp_search(self._create_decision_gp(self._rng))
        for round_index in itertools.count():
            objective = make_score_objective(Perturbation.create(problem, self._rng), problem.clean)
            yield _create_block_search(objective, self._rng)
            if objective.has_no_signal:  # the portfolio has run that search's warm-up before this generator resumes
                break
            yield from itertools.islice(decision_searches, _count_decision_searches(round_index, problem))
        yield from decision_searches

    def _iter_decision_searches(self, rng: np.random.Generator) -> Iterator[PausableSearch]:
        """Yield decision-based searches. Each restarts from the clean image, and may reach a different class.

        A search from an initial image takes too many queries to restart, so it is yielded only once.
        """
        problem = self._problem
        if problem.start is not None:
            yield create_initial_image_decision_search(problem, rng)
            return
        for restart_index in itertools.count():
            yield _create_block_search(DecisionObjective(Perturbation.create(problem, rng), problem.clean), rng)
            if restart_index == 0 or self.should_prefer_gp:
                yield self._wrap_gp_search(self._create_decision_gp(rng))
            if restart_index == 0 and not problem.is_targeted:
                name, attack = _BOUNDARY_ATTACKS[problem.norm]
                yield PausableSearch(name, attack.search(problem, rng), problem)

    def _wrap_gp_search(self, gp_search: GpSearch) -> PausableSearch:
        search = PausableSearch(gp_search.name, gp_search.run_search(), gp_search.problem, gp_search)
        search.is_preferred = self.should_prefer_gp and gp_search.name not in self._started_gp_names
        self._started_gp_names.add(gp_search.name)
        return search

    def _create_score_gp(self) -> ScoreGpSearch:
        self._score_gp = gp_search = ScoreGpSearch(self._grid, self._rng, self._hints)
        if self._observations:
            deltas, outcomes = zip(*self._observations, strict=True)
            gp_search.add_observations(np.array(deltas), outcomes)
        return gp_search

    def _create_decision_gp(self, rng: np.random.Generator) -> DecisionGpSearch:
        """Use the score GP's gradient as a hint: even falsified scores may reveal it, with the wrong sign."""
        score_hints = [self._score_gp.gradient] if self._score_gp else []
        return DecisionGpSearch(self._grid, rng, self._hints + score_hints)


def _count_decision_searches(round_index: int, problem: Problem) -> int:
    """Return how many decision-based searches to start in this round, given that the scores are informative.

    For a targeted goal they are much slower than score-based searches, so only one is started.
    """
    if problem.is_targeted:
        return 1 if round_index == 0 else 0
    if round_index == 0:
        return _DECISION_SEARCH_TYPE_COUNT
    return 1 if round_index % 2 == 0 else 0


def _create_block_search(objective: Objective, rng: np.random.Generator) -> PausableSearch:
    name = "mosaic on labels" if isinstance(objective, DecisionObjective) else "mosaic"
    return PausableSearch(name, _search_blocks_then_refine(objective, rng), objective.problem, objective)


def _search_blocks_then_refine(objective: Objective, rng: np.random.Generator) -> Search:
    stall_criterion = _TARGETED_BLOCK_STALL_CRITERION if objective.problem.is_targeted else _BLOCK_STALL_CRITERION
    yield from run_until_stalled(search_block_textures(objective, rng), objective, stall_criterion)
    if objective.has_no_signal:
        return "no response differed from the clean image's"
    return (yield from refine_locally(objective, rng))
