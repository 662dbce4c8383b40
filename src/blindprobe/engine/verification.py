"""The verification of a saved example, and the clean-image check. Every image here is sent unbatched.

Audits, the white-box attack, replays and sweeps all establish a success through `verify_example`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from blindprobe.arrays import Array
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT, VictimProperties
from blindprobe.responses.response import Response
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import Outcome

MIN_CONFIRMATIONS = 20  # adversarial responses required out of `STOCHASTIC_REPEAT_COUNT`
_RETRY_COUNT = 2  # retries after an unexpected response from a victim that is assumed to be deterministic
# A stochastic victim passes the clean-image check if the fraction of responses with the clean prediction is at least
# this ratio times `agreement_rate` squared. That is 13 of 25 responses at `agreement_rate=1`, and fewer at a lower,
# less certain rate.
_MIN_AGREEMENT_RATIO = 0.5

# Maps (image, count) to `count` responses
type QueryRepeatedly = Callable[[Array, int], QueryCoroutine[list[Response]]]


@dataclass(frozen=True)
class SavedExample:
    """An example as it was read back from its file."""

    image: Array
    distance: float  # distance from the clean image, in the run's norm
    victim_input: Array  # the pixels that the victim receives

    @classmethod
    def save_and_reload_image(
        cls, image: Array, path: Path, preprocessed_image: PreprocessedImage, ball: Ball
    ) -> SavedExample:
        preprocessed_image.save_image(image, path)
        reloaded_image = preprocessed_image.load_image(path)
        return cls(
            reloaded_image,
            ball.compute_distance(reloaded_image, preprocessed_image.clean_image),
            preprocessed_image.to_victim_inputs(reloaded_image[None])[0],
        )


@dataclass(frozen=True)
class CleanCheck:
    has_passed: bool  # Whether the clean image still gets its original prediction
    responses: list[Response]


@dataclass(frozen=True)
class Verification:
    responses: list[Response]  # all responses to the example
    confirmations: list[Response]  # those of `responses` that satisfy the criterion
    clean_check: CleanCheck | None = None  # None if the example failed verification before the clean-image check

    @property
    def is_verified(self) -> bool:
        return self.clean_check is not None and self.clean_check.has_passed


def verify_example(
    example: SavedExample,
    ball: Ball,
    baseline: CleanBaseline,
    properties: VictimProperties,
    query_example: QueryRepeatedly,
    query_clean: QueryRepeatedly,
    criterion: Callable[[Outcome], bool] = lambda outcome: outcome.met,
) -> QueryCoroutine[Verification]:
    """Verify that `example` lies in `ball` and satisfies `criterion`, and that the clean image keeps its prediction.

    A stochastic victim must confirm it `MIN_CONFIRMATIONS` times in `STOCHASTIC_REPEAT_COUNT`; the repeats stop as soon
    as that is impossible. `query_example` may use a journal, but `query_clean` must reach the victim.
    """
    repeat_count = properties.repeat_count
    required_match_count = MIN_CONFIRMATIONS if properties.is_stochastic else 1
    responses: list[Response] = []
    confirmations: list[Response] = []
    while len(responses) < repeat_count:
        allowed_failure_count = repeat_count - required_match_count - (len(responses) - len(confirmations))
        if allowed_failure_count < 0:
            break
        query_count = min(allowed_failure_count + 1, repeat_count - len(responses))
        new_responses = yield from query_example(example.victim_input, query_count)
        responses += new_responses
        confirmations += [
            response for response in new_responses if criterion(baseline.evaluator.evaluate_response(response))
        ]
    if len(confirmations) < required_match_count or not ball.contains_distance(example.distance):
        return Verification(responses, confirmations)
    clean_check = yield from check_clean_image(query_clean, baseline, properties)
    if clean_check.has_passed and properties.repeat_count > repeat_count:  # the victim has turned out to be stochastic
        return (yield from verify_example(example, ball, baseline, properties, query_example, query_clean, criterion))
    return Verification(responses, confirmations, clean_check)


def get_max_verification_cost(properties: VictimProperties) -> int:
    """Return the query count of `verify_example` at worst, for a victim whose known properties do not change."""
    return 2 * properties.repeat_count + _RETRY_COUNT


def check_clean_image(
    query: QueryRepeatedly, baseline: CleanBaseline, properties: VictimProperties
) -> QueryCoroutine[CleanCheck]:
    """Check that the clean image still gets its original prediction, which shows that the victim is responding."""
    if properties.is_stochastic:
        return (yield from _check_stochastic_victim(query, baseline))
    responses = yield from query(baseline.image, 1)
    if baseline.has_same_prediction(responses[0]):
        return CleanCheck(True, responses)
    responses += yield from retry_unexpected_response(query, baseline.image, baseline.has_same_prediction, properties)
    return CleanCheck(baseline.has_same_prediction(responses[-1]), responses)


def has_score_drift(
    query: QueryRepeatedly, baseline: CleanBaseline, properties: VictimProperties, responses: list[Response]
) -> QueryCoroutine[bool]:
    """Return whether the latest `responses` to the clean image show that the victim has changed since its first."""
    if baseline.has_same_scores(responses):
        return False
    if properties.is_stochastic:
        return True
    schema, first_response = baseline.evaluator.schema, responses[0]
    retry_responses = yield from retry_unexpected_response(
        query,
        baseline.image,
        lambda response: not schema.are_responses_equivalent(first_response, response),
        properties,
    )
    return not (properties.is_stochastic and baseline.has_same_scores(responses + retry_responses))


def retry_unexpected_response(
    query: QueryRepeatedly, image: Array, is_expected: Callable[[Response], bool], properties: VictimProperties
) -> QueryCoroutine[list[Response]]:
    """Query `image` again after an unexpected response, to distinguish a changed victim from a stochastic one.

    Return the new responses. If the last one is expected, the victim is recorded as stochastic.
    """
    responses: list[Response] = []
    for _ in range(_RETRY_COUNT):
        responses += yield from query(image, 1)
        if is_expected(responses[-1]):
            properties.mark_stochastic()
            break
    return responses


def diagnose_disagreement(
    query: QueryRepeatedly, image: Array, response: Response, properties: VictimProperties, *, was_batched: bool
) -> QueryCoroutine[None]:
    """Record why the unbatched `response` to `image` differs from an earlier one: batch dependence, or randomness.

    `was_batched` is whether the earlier response may have been batched with other images.
    """
    schema = properties.schema
    if was_batched and schema.has_rounded_scores:
        # Rounded scores may agree by chance, so record both batch dependence and randomness.
        properties.mark_batch_dependent()
    elif was_batched and schema.are_responses_equivalent(response, (yield from query(image, 1))[0]):
        properties.mark_batch_dependent()
        return
    properties.mark_stochastic()


def _check_stochastic_victim(query: QueryRepeatedly, baseline: CleanBaseline) -> QueryCoroutine[CleanCheck]:
    required_match_count = math.ceil(_MIN_AGREEMENT_RATIO * baseline.agreement_rate**2 * STOCHASTIC_REPEAT_COUNT)
    responses: list[Response] = []
    missing_match_count = required_match_count
    while 0 < missing_match_count <= STOCHASTIC_REPEAT_COUNT - len(responses):
        new_responses = yield from query(baseline.image, missing_match_count)
        responses += new_responses
        missing_match_count -= sum(map(baseline.has_same_prediction, new_responses))
    return CleanCheck(missing_match_count <= 0, responses)
