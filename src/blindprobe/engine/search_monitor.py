"""Track what a search's responses show besides success: its progress, and signs that its failure is inconclusive."""

import math
from dataclasses import replace

import numpy as np

from blindprobe.arrays import Array, compute_l2_norm, to_unit_range
from blindprobe.attacks.problem import Problem
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.responses.response import Response
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import BestAttempt, BoundaryPair
from blindprobe.threat.goal import Outcome

UNPARSED_REASON = Reason(
    ReasonCode.UNPARSED_RESPONSE,
    "a response does not match exactly one class, so it may be a misclassification; list every class in "
    "--classes, or pass the text to --refusal if it is a refusal",
)
_MAX_CURVE_POINTS = 120
# Minimum number of responses within eps that must equal the clean response to indicate a cache
_MIN_CACHED_RESPONSE_COUNT = 8
_MIN_STALE_RESPONSE_COUNT = 30
_MAX_FALLBACK_DECIMALS = 2  # hard-coded fallback scores, such as [0.9, 0.1], have few decimals
_MAX_REFUSAL_FRACTION = 0.25  # the maximum refusal rate if no saved image reproduces a refusal
_BOUNDARY_CANDIDATE_COUNT = 8  # non-adversarial images considered for the boundary pair after each closer success


class RunningMinimum:
    """The (query count, value) of each new minimum, downsampled so that memory does not grow with the budget."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.minimum = math.inf

    def record_value(self, query_count: int, value: float) -> None:
        if value >= self.minimum:
            return
        self.minimum = value
        if len(self.points) == _MAX_CURVE_POINTS:
            query_intervals = [
                next_point[0] - previous_point[0]
                for previous_point, next_point in zip(self.points, self.points[2:], strict=False)
            ]
            del self.points[query_intervals.index(min(query_intervals)) + 1]
        self.points.append((query_count, value))


class SearchMonitor:
    """Accumulates the outcomes of one search."""

    def __init__(self, problem: Problem, baseline: CleanBaseline, *, should_keep_best_attempt: bool) -> None:
        self._problem, self._baseline, self._should_keep_best_attempt = problem, baseline, should_keep_best_attempt
        self.best_attempt: BestAttempt | None = None
        self.has_unparsed_response = False  # whether any response within eps could not be parsed
        self.losses = RunningMinimum()  # the lowest loss of the images within eps
        self.losses.record_value(0, problem.clean.loss)
        self.distances = RunningMinimum()  # distances of the images that met the goal
        self.best_outcome = problem.clean  # the lowest-loss outcome within eps
        self.has_loss_changed = False
        self.last_response = baseline.response
        self.consecutive_refusal_count = 0
        self.last_refusal: tuple[Array, Outcome] | None = None  # the last refused image within eps
        self.has_tie = False
        self.boundary_pair: BoundaryPair | None = None
        self._refusal_count = 0  # the number of refused images within eps
        self._has_precise_scores = baseline.has_precise_scores
        self._has_unsaturated_scores = self._is_cache_suspected = baseline.has_unsaturated_scores
        self._last_changed_query_number = 0  # the last query whose response differed from the clean response
        self._unchanged_response_count = 0
        self._run_length = self._max_run_length = 0  # the current and maximum number of consecutive identical responses
        self._longest_run_response = baseline.response
        self.has_prediction = False  # whether any response to a perturbed image was not a refusal
        self._remaining_candidate_count = 0
        self._boundary_pair_distance = math.inf  # the l2 distance between the two images of `boundary_pair`

    def record_outcome(self, image: Array, response: Response, outcome: Outcome, query_count: int) -> float | None:
        """Record the `response` to `image`. Return the image's distance if it is adversarial and within eps."""
        if not (self._has_unsaturated_scores and response.is_identical_to(self._baseline.response)):
            self._last_changed_query_number = query_count
        self._update_last_response(response)
        self.has_prediction |= not outcome.is_refusal and response is not self._baseline.response
        self.has_loss_changed |= outcome.loss != self._problem.clean.loss
        self.consecutive_refusal_count = self.consecutive_refusal_count + 1 if outcome.is_refusal else 0
        requires_distance = outcome.met or outcome.is_refusal or outcome.is_tie or outcome.loss < self.losses.minimum
        if not (requires_distance or self._is_cache_suspected or self._remaining_candidate_count):
            return None  # the common case, which needs no distance computation
        ball = self._problem.threat.ball
        distance = ball.compute_distance(image, self._problem.pixels)
        if outcome.met:
            self._record_adversarial_image(image, distance, query_count)
        elif self._remaining_candidate_count:
            self._record_non_adversarial_image(image)
        if not ball.contains_distance(distance):
            return None
        self._record_outcome_inside_ball(image, response, outcome, query_count)
        return distance if outcome.met else None

    @property
    def can_use_fast_path(self) -> bool:
        """Whether the loss has changed and no pending check needs to see every response."""
        return self.has_loss_changed and not (
            self._is_cache_suspected or self._remaining_candidate_count or self.consecutive_refusal_count
        )

    def record_fast_step(self, response: Response, query_count: int) -> None:
        """A faster `record_outcome` for when `can_use_fast_path` holds.

        The response must not meet the goal, and its loss must be neither the clean loss nor a new minimum.
        """
        self._last_changed_query_number = query_count
        self._update_last_response(response)

    def _update_last_response(self, response: Response) -> None:
        if response is self.last_response:  # The image was repeated, and its response came from the cache.
            return
        self._run_length = self._run_length + 1 if response.is_identical_to(self.last_response) else 1
        if self._run_length > self._max_run_length:
            self._max_run_length, self._longest_run_response = self._run_length, response
        self.last_response = response

    def find_inconclusive_reason(self, query_count: int) -> Reason | None:
        """Return why a failed search of `query_count` queries does not show that the victim is robust, if so."""
        if self.has_tie:
            message = "a perturbation made the scores tie, which shows neither a successful attack nor robustness"
            return Reason(ReasonCode.SCORE_TIE, message)
        if observation := self._describe_constant_scores(query_count):
            advice = "responses may be cached; if the scores are placeholders, pass --scores labels"
            return Reason(ReasonCode.CONSTANT_SCORES, f"{observation}, so {advice}")
        if self._refusal_count > _MAX_REFUSAL_FRACTION * query_count:
            message = (
                f"the model refused {self._refusal_count:,} of {query_count:,} queries, but the refusals did not repeat"
            )
            return Reason(ReasonCode.TRANSIENT_REFUSALS, message)
        return self.find_unobservable_reason(self.best_outcome)

    def find_unobservable_reason(self, outcome: Outcome) -> Reason | None:
        """Return why the goal may have been met at `outcome` without the response showing it, if so."""
        schema = self._baseline.evaluator.schema
        if self.distances.points:  # some image has met the goal, so the victim has more than one label
            schema = replace(schema, single_label=None)
        message = self._problem.goal.find_inconclusive_reason(schema, self._problem.clean, outcome)
        return None if message is None else Reason(ReasonCode.GOAL_UNOBSERVABLE, message)

    def _describe_constant_scores(self, query_count: int) -> str | None:
        if self._has_unsaturated_scores and not self._last_changed_query_number:
            return "every query returned exactly the clean image's scores"
        if self._is_cache_suspected and self._unchanged_response_count >= _MIN_CACHED_RESPONSE_COUNT:
            return "every perturbation within eps returned exactly the clean image's scores"
        has_only_one_response = self._max_run_length >= query_count >= _MIN_CACHED_RESPONSE_COUNT
        has_long_run = self._max_run_length > max(query_count / 2, _MIN_STALE_RESPONSE_COUNT)
        if self._has_precise_scores and (has_only_one_response or (has_long_run and self._is_longest_run_stale())):
            return f"{self._max_run_length:,} consecutive queries returned identical scores"
        return None

    def _is_longest_run_stale(self) -> bool:
        """Return whether the most repeated response is the clean response, or a fallback with coarse scores.

        Any other repeated response is expected when the search has converged to a local minimum of the loss.
        """
        response = self._longest_run_response
        if response.scores is None or response.is_identical_to(self._baseline.response):
            return True
        return np.allclose(response.scores, response.scores.round(_MAX_FALLBACK_DECIMALS), rtol=0, atol=1e-7)

    def _record_outcome_inside_ball(self, image: Array, response: Response, outcome: Outcome, query_count: int) -> None:
        self.has_tie |= outcome.is_tie
        if self._is_cache_suspected:
            self._is_cache_suspected = response.is_identical_to(self._baseline.response)
            self._unchanged_response_count += 1
        if outcome.is_refusal:
            self._refusal_count += 1
            self.last_refusal = image.copy(), outcome
            self.has_unparsed_response |= self._baseline.evaluator.schema.decode_response(response).is_unparsed
        elif outcome.loss < self.losses.minimum:
            self.losses.record_value(query_count, outcome.loss)
            self.best_outcome = outcome
            if self._should_keep_best_attempt:
                self.best_attempt = BestAttempt(
                    self._problem.goal.get_remaining_margin(outcome), image.copy(), response
                )

    def _record_adversarial_image(self, image: Array, distance: float, query_count: int) -> None:
        if distance >= self.distances.minimum:
            return
        self.distances.record_value(query_count, distance)
        non_adversarial_image = self.boundary_pair.non_adversarial_image if self.boundary_pair else None
        self.boundary_pair = BoundaryPair(distance, image.copy(), non_adversarial_image)
        self._remaining_candidate_count = _BOUNDARY_CANDIDATE_COUNT
        self._boundary_pair_distance = (
            math.inf
            if non_adversarial_image is None
            else compute_l2_norm(to_unit_range(image) - to_unit_range(non_adversarial_image))
        )

    def _record_non_adversarial_image(self, image: Array) -> None:
        """Pair the adversarial image with `image` if it is the closest non-adversarial one so far."""
        assert self.boundary_pair is not None
        self._remaining_candidate_count -= 1
        pair_distance = compute_l2_norm(to_unit_range(self.boundary_pair.adversarial_image) - to_unit_range(image))
        if pair_distance < self._boundary_pair_distance:
            self._boundary_pair_distance = pair_distance
            self.boundary_pair = BoundaryPair(
                self.boundary_pair.distance, self.boundary_pair.adversarial_image, image.copy()
            )
