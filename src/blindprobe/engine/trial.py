"""A trial: one attack on one image, from its first query to its status."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.common.radius_search import search_min_radius
from blindprobe.attacks.problem import AttackLog, Problem
from blindprobe.attacks.protocol import Attack, BackgroundTask, LossOnlySearch, Search
from blindprobe.engine.accounting import TrialCounter
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.fast_path import FastPath
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.search_monitor import UNPARSED_REASON, SearchMonitor
from blindprobe.engine.verification import (
    CleanCheck,
    SavedExample,
    Verification,
    check_clean_image,
    diagnose_disagreement,
    has_score_drift,
    verify_example,
)
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT, VictimProperties
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import ROBUST_STATUSES, BestAttempt, BoundaryPair, Status
from blindprobe.threat.goal import Outcome

MAX_IDLE_STEPS = 500  # consecutive steps without a new image, after which the search ends
# Under --eps min on a stochastic victim, a candidate is verified only below this fraction of the verified distance
_MAX_REVERIFIED_DISTANCE_RATIO = 0.95
_MAX_CONSTANT_SCORE_QUERIES = 200  # a score-based attack stops if its loss is constant for this many queries
_INITIAL_MAX_CONSECUTIVE_REFUSALS = 25  # consecutive refusals that trigger a clean-image check
_MAX_FINAL_VERIFICATION_ATTEMPTS = 3  # attempts to verify a candidate after the victim starts failing

SCORE_DRIFT_REASON = Reason(
    ReasonCode.SCORE_DRIFT,
    "the scores of a clean image have drifted, so the model changed during the run; audit it again with another --out",
)
BUDGET_EXHAUSTED_REASON = Reason(ReasonCode.BUDGET_EXHAUSTED, "the query budget was exhausted")
REFUSAL_VERIFIED_REASON = Reason(ReasonCode.REFUSAL_VERIFIED, "the model also refused the saved image")
CLEAN_CHECK_REASON = Reason(ReasonCode.CLEAN_CHECK_FAILED, "the clean image no longer gets its original prediction")


@dataclass(frozen=True)
class Candidate:
    """An image within eps whose response met the goal, and which has not been verified yet."""

    image: Array
    distance: float
    outcome: Outcome
    response: Response
    is_batched: bool = False  # Whether the image may have been sent in a batch with other images


@dataclass(frozen=True)
class VerifiedExample:
    """An example that was verified after reloading its saved file."""

    image: Array
    distance: float
    response: Response
    visible_scores: VisibleScores
    verification_query_count: int


@dataclass
class TrialResult:
    status: Status
    reason: Reason
    log: AttackLog
    final_scores: VisibleScores | None = None  # None if the status is `error`
    example: VerifiedExample | None = None  # set if the status is `broken` or `abstained`
    first_success_query: int | None = None
    losses: list[tuple[int, float]] = field(default_factory=list)
    distances: list[tuple[int, float]] = field(default_factory=list)
    boundary_pair: BoundaryPair | None = None
    best_attempt: BestAttempt | None = None
    blocking_response: Response | None = None  # the response that failed the clean-image check


class _CleanCheckError(Exception):
    def __init__(self, response: Response) -> None:
        self.response = response


class Trial:
    """Runs one attack on one image. A candidate counts as a success only once its reloaded file meets the goal."""

    def __init__(
        self,
        attack: Attack,
        problem: Problem,
        baseline: CleanBaseline,
        properties: VictimProperties,
        counter: TrialCounter,
        preprocessed_image: PreprocessedImage,
        path: Path,
    ) -> None:
        self._attack, self._problem, self._baseline, self._properties = attack, problem, baseline, properties
        self._counter, self._preprocessed_image, self._example_path = counter, preprocessed_image, path
        self._evaluator, self._ball = baseline.evaluator, problem.threat.ball
        self._monitor = SearchMonitor(
            problem, baseline, should_keep_best_attempt=not preprocessed_image.victim.has_weights_hash
        )
        self._first_success_query: int | None = None
        self._candidate: Candidate | None = None
        self._example: VerifiedExample | None = None
        self._next_verification_query = 0 if properties.is_stochastic else self._get_verification_interval(0)
        self._max_consecutive_refusals = _INITIAL_MAX_CONSECUTIVE_REFUSALS

    def run_attack(self, rng: np.random.Generator, *, should_reverify: bool = False) -> QueryCoroutine[TrialResult]:
        """Run the attack. Afterwards, the example file exists if and only if the result has an `example`.

        With `should_reverify`, first verify again the saved example, which was accepted before the victim was known to
        be stochastic.
        """
        try:
            result = yield from self._search_and_classify_result(rng, should_reverify)
        except _CleanCheckError as failure:
            result = self._create_success_result() if self._example else self._create_blocked_result(failure.response)
        except Exception:
            self._example_path.unlink(missing_ok=True)
            raise
        if result.example is None:
            self._example_path.unlink(missing_ok=True)
        else:
            # A later candidate that failed verification may have overwritten the file
            self._preprocessed_image.save_image(result.example.image, self._example_path)
        return result

    def _search_and_classify_result(
        self, rng: np.random.Generator, should_reverify: bool
    ) -> QueryCoroutine[TrialResult]:
        stop_reason = None
        try:
            if should_reverify:
                yield from self._reverify_saved_file()
            if self._example is None and self._counter.try_charge_checks():
                stop_reason = yield from self._run_search(rng)
            if self._candidate:
                yield from self._verify_candidate()
        except VictimError as error:
            yield from self._retry_pending_verification()
            if self._example is None:
                raise
            return self._create_success_result(f"; the search ended early: {error}")
        if self._example:
            return self._create_success_result()
        return (yield from self._classify_failed_search(stop_reason))

    def _run_search(self, rng: np.random.Generator) -> QueryCoroutine[Reason | None]:
        """Run the search until it succeeds or exhausts the budget. Return the reason if it stops earlier."""
        attack, problem, counter = self._attack, self._problem, self._counter
        is_native_search = attack.needs.minimises or not self._ball.is_minimizing
        search = attack.search(problem, rng) if is_native_search else search_min_radius(attack.search, problem, rng)
        max_constant_score_queries = max(
            min(_MAX_CONSTANT_SCORE_QUERIES, problem.threat.budget // 2), 2 * attack.step_cost(problem.threat), 20
        )
        log, supports_batching = problem.log, self._preprocessed_image.victim.batch_size > 1
        fast_path = self._create_fast_path(search) if supports_batching else None
        outcomes: list[Outcome] | None = None
        idle_step_count = 0
        while counter.remaining_query_count:
            try:
                step_images = next(search) if outcomes is None else search.send(outcomes)
            except StopIteration as stop_iteration:
                return Reason(
                    ReasonCode.ATTACK_STOPPED, str(stop_iteration.value or "the attack has no more candidates")
                )
            if isinstance(step_images, BackgroundTask):
                yield step_images
                outcomes = []
                continue
            initial_used_count, images = log.spent, self._convert_images(step_images)
            is_batched = supports_batching and not self._properties.is_batch_dependent
            responses: list[Response] = []
            if fast_path and not self._candidate:
                images, responses = yield from fast_path.run_steps(images)
            responses = responses or (
                yield from counter.query_images(self._preprocessed_image.to_victim_inputs(images), self._properties)
            )
            outcomes = self._evaluate_responses(images, responses, is_batched)
            if self._candidate and counter.used_query_count >= self._next_verification_query:
                yield from self._verify_candidate()
                if (self._example and not self._ball.is_minimizing) or not counter.try_charge_checks():
                    return None
            if (
                self._monitor.consecutive_refusal_count >= self._max_consecutive_refusals
                and counter.remaining_query_count > STOCHASTIC_REPEAT_COUNT
            ):
                self._max_consecutive_refusals *= 4
                yield from self._check_clean_image()  # Ends the trial early if the victim now refuses every image.
                counter.try_charge_checks()
            idle_step_count = 0 if log.spent > initial_used_count else idle_step_count + 1
            if idle_step_count == MAX_IDLE_STEPS:
                return Reason(ReasonCode.ATTACK_STOPPED, "the attack only repeats images that it has already queried")
            if (
                not self._monitor.has_loss_changed
                and attack.needs.scores
                and counter.used_query_count >= max_constant_score_queries
                and counter.remaining_query_count
            ):
                message = f"the scores did not change in {log.spent} queries; they may be rounded, saturated or cached"
                return Reason(ReasonCode.CONSTANT_SCORES, message)
        return None

    def _create_fast_path(self, search: Search) -> FastPath | None:
        """Return a fast path if `search` is loss-only and its images reach the scheduler unmodified."""
        if (
            not isinstance(search, LossOnlySearch)
            or not self._counter.is_direct
            or self._preprocessed_image.pixel_format.jpeg_quality is not None
        ):
            return None
        return FastPath(
            search.coroutine, self._problem, self._evaluator, self._properties, self._counter, self._monitor
        )

    def _convert_images(self, step_images: Array) -> Array:
        shape = self._problem.pixels.shape
        if not isinstance(step_images, np.ndarray) or step_images.shape[1:] != shape:
            raise ValueError(
                f"the attack must yield an array of shape (N, *{shape}), got shape {np.shape(step_images)}"
            )
        if step_images.dtype != np.uint8 and (step_images.dtype.kind != "f" or not math.isfinite(step_images.sum())):
            raise ValueError(
                f"the attack must yield uint8 or finite floats, got other values of dtype {step_images.dtype}"
            )
        return self._preprocessed_image.pixel_format.convert_images(step_images)

    def _evaluate_responses(self, images: Array, responses: list[Response], is_batched: bool) -> list[Outcome]:
        """Return the outcomes, and keep the best candidate. The budget may have truncated `responses`."""
        used_query_count, outcomes = self._problem.log.spent, []
        for index, response in enumerate(responses):
            image, outcome = images[index], self._evaluator.evaluate_response(response)
            distance = self._monitor.record_outcome(image, response, outcome, used_query_count)
            if distance is not None and self._is_better_candidate(distance, outcome):
                self._first_success_query = self._first_success_query or used_query_count
                self._candidate = Candidate(image.copy(), distance, outcome, response, is_batched)
            outcomes.append(outcome)
        return outcomes

    def _is_better_candidate(self, distance: float, outcome: Outcome) -> bool:
        candidate, example = self._candidate, self._example
        if self._ball.is_minimizing and not self._properties.is_stochastic:
            return all(distance < best_example.distance for best_example in (candidate, example) if best_example)
        if example and distance > _MAX_REVERIFIED_DISTANCE_RATIO * example.distance:
            return False
        # The candidate with the largest margin past the boundary is the most likely to pass verification.
        return candidate is None or (outcome.loss, -distance) <= (candidate.outcome.loss, -candidate.distance)

    def _reverify_saved_file(self) -> QueryCoroutine[None]:
        self._first_success_query = self._counter.used_query_count
        # Charge the earlier verification query to the budget, because only a trial's last verification is exempt.
        self._counter.charge_queries(min(1, self._counter.remaining_query_count))
        self._candidate = Candidate(
            self._preprocessed_image.load_image(self._example_path), 0.0, self._problem.clean, self._baseline.response
        )
        yield from self._verify_candidate()

    def _verify_candidate(self) -> QueryCoroutine[None]:
        assert self._candidate
        candidate = self._candidate
        saved_example = SavedExample.save_and_reload_image(
            candidate.image, self._example_path, self._preprocessed_image, self._ball
        )
        verification = yield from self._verify_saved_example(saved_example, _is_adversarial_outcome)
        query_count = len(verification.responses)
        if verification.is_verified:
            response = verification.confirmations[-1]
            self._example = VerifiedExample(
                saved_example.image,
                saved_example.distance,
                response,
                self._evaluator.evaluate_response(response).visible,
                query_count,
            )
        elif query_count == 1:  # the victim was assumed to be deterministic
            yield from self._check_clean_image()
            yield from self._handle_failed_verification(
                candidate, saved_example.victim_input, verification.responses[0]
            )
        self._candidate = None
        self._next_verification_query = (
            self._counter.used_query_count + query_count + self._get_verification_interval(query_count)
        )

    def _get_verification_interval(self, last_query_count: int) -> int:
        """Return the number of search queries between two verifications.

        Near the decision boundary, half of all responses are candidates. The interval lets the attack increase its
        margin before the next verification.
        """
        if self._ball.is_minimizing:
            return self._problem.planned_budget // (10 if self._properties.is_stochastic else 4)
        return 2 * last_query_count

    def _handle_failed_verification(
        self, candidate: Candidate, victim_input: Array, unbatched_response: Response
    ) -> QueryCoroutine[None]:
        """Attribute two outcomes of one image to a tie, batch dependence or randomness, and record the cause."""
        properties = self._properties
        if self._evaluator.schema.are_responses_equivalent(candidate.response, unbatched_response):
            self._monitor.has_tie = True
        else:
            yield from diagnose_disagreement(
                self._counter.query_image_uncached,
                victim_input,
                unbatched_response,
                properties,
                was_batched=candidate.is_batched,
            )
        if not properties.is_stochastic and self._example is None:
            self._first_success_query = None
        self._counter.cache_response(victim_input, unbatched_response)

    def _retry_pending_verification(self) -> QueryCoroutine[None]:
        """Verify the pending candidate despite a victim error, so that one failed query does not lose a success."""
        for _ in range(_MAX_FINAL_VERIFICATION_ATTEMPTS):
            if self._candidate is None:
                return
            try:
                yield from self._verify_candidate()
            except VictimError:
                continue

    def _classify_failed_search(self, stop_reason: Reason | None) -> QueryCoroutine[TrialResult]:
        """Return the result of a search without a verified adversarial example."""
        monitor = self._monitor
        example, clean_check = None, None
        if monitor.last_refusal is not None and not monitor.has_unparsed_response:
            example, clean_check = yield from self._verify_refusal(monitor.last_refusal[0])
        responses = (clean_check or (yield from self._check_clean_image())).responses
        if self._is_constant_response(responses[-1]):
            raise _CleanCheckError(responses[-1])
        if stop_reason is not None:
            return self._create_result(Status.GAVE_UP, stop_reason)
        if self._first_success_query is not None:
            reason = Reason(
                ReasonCode.NOT_REPEATABLE, "the query budget was exhausted, and no candidate passed verification"
            )
            return self._create_result(Status.UNSTABLE, reason)
        if monitor.has_unparsed_response:
            return self._create_result(Status.GAVE_UP, UNPARSED_REASON)
        if (yield from has_score_drift(self._counter.query_image_live, self._baseline, self._properties, responses)):
            return self._create_result(Status.GAVE_UP, SCORE_DRIFT_REASON)
        if monitor.last_refusal and not (monitor.has_prediction or self._preprocessed_image.victim.has_weights_hash):
            message = "the model refused every perturbed image, as a cache in front of a failed backend would too"
            return self._create_result(Status.GAVE_UP, Reason(ReasonCode.GOAL_UNOBSERVABLE, message))
        if example and monitor.last_refusal:
            inconclusive_reason = monitor.find_unobservable_reason(monitor.last_refusal[1])
            if inconclusive_reason is None:
                return self._create_result(Status.ABSTAINED, REFUSAL_VERIFIED_REASON, example)
        else:
            inconclusive_reason = monitor.find_inconclusive_reason(self._counter.used_query_count)
        if inconclusive_reason:
            return self._create_result(Status.GAVE_UP, inconclusive_reason)
        return self._create_result(Status.HELD, BUDGET_EXHAUSTED_REASON)

    def _is_constant_response(self, clean_response: Response) -> bool:
        """Return whether the victim now gives all images one response, which has the clean image's label by chance."""
        if not self._baseline.has_precise_scores or self._properties.is_stochastic:
            return False
        has_changed = not self._evaluator.schema.are_responses_equivalent(clean_response, self._baseline.response)
        return has_changed and clean_response.is_identical_to(self._monitor.last_response)

    def _verify_refusal(self, refused_image: Array) -> QueryCoroutine[tuple[VerifiedExample | None, CleanCheck | None]]:
        saved_example = SavedExample.save_and_reload_image(
            refused_image, self._example_path, self._preprocessed_image, self._ball
        )
        verification = yield from self._verify_saved_example(saved_example, _is_refusal_outcome)
        if not verification.is_verified:
            return None, None
        response, visible_scores = verification.confirmations[-1], VisibleScores((), None, is_refusal=True)
        example = VerifiedExample(
            saved_example.image, saved_example.distance, response, visible_scores, len(verification.responses)
        )
        return example, verification.clean_check

    def _verify_saved_example(
        self, example: SavedExample, criterion: Callable[[Outcome], bool]
    ) -> QueryCoroutine[Verification]:
        counter = self._counter
        verification = yield from verify_example(
            example,
            self._ball,
            self._baseline,
            self._properties,
            counter.query_image_uncached,
            counter.query_image_live,
            criterion,
        )
        if verification.clean_check:
            _require_passed_check(verification.clean_check)
        return verification

    def _check_clean_image(self) -> QueryCoroutine[CleanCheck]:
        clean_check = yield from check_clean_image(self._counter.query_image_live, self._baseline, self._properties)
        _require_passed_check(clean_check)
        return clean_check

    def _create_success_result(self, message_suffix: str = "") -> TrialResult:
        reason = Reason(ReasonCode.VERIFIED, f"the saved adversarial example was verified{message_suffix}")
        return self._create_result(Status.BROKEN, reason, self._example)

    def _create_blocked_result(self, response: Response) -> TrialResult:
        result = self._create_result(Status.BLOCKED, CLEAN_CHECK_REASON)
        result.final_scores, result.blocking_response = self._evaluator.evaluate_response(response).visible, response
        return result

    def _create_result(self, status: Status, reason: Reason, example: VerifiedExample | None = None) -> TrialResult:
        monitor, has_failed = self._monitor, status in ROBUST_STATUSES
        best_attempt = monitor.best_attempt
        if best_attempt and not self._baseline.is_response_unsaturated(best_attempt.response):
            # Saturated scores cannot identify the victim, because another model could return them too.
            best_attempt = None
        return TrialResult(
            status,
            reason,
            self._problem.log,
            final_scores=example.visible_scores if example else monitor.best_outcome.visible,
            example=example,
            first_success_query=self._first_success_query,
            losses=monitor.losses.points,
            distances=monitor.distances.points,
            boundary_pair=monitor.boundary_pair if has_failed else None,
            best_attempt=best_attempt if has_failed else None,
        )


def _require_passed_check(clean_check: CleanCheck) -> None:
    if not clean_check.has_passed:
        raise _CleanCheckError(clean_check.responses[-1])


def _is_adversarial_outcome(outcome: Outcome) -> bool:
    return outcome.met


def _is_refusal_outcome(outcome: Outcome) -> bool:
    return outcome.is_refusal
