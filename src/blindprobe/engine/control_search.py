"""Run the positive control's search. Unlike a trial, it saves no file and continues after a rejected image."""

import math

from blindprobe.arrays import Array
from blindprobe.attacks.common.driver import SearchDriver
from blindprobe.attacks.protocol import BackgroundTask, Search
from blindprobe.engine.accounting import TrialCounter
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.trial import MAX_IDLE_STEPS
from blindprobe.engine.verification import SavedExample, get_max_verification_cost, verify_example
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import Outcome

_UNBOUNDED_BALL = Ball("linf", math.inf)


def find_adversarial_response(
    search: Search,
    preprocessed_image: PreprocessedImage,
    baseline: CleanBaseline,
    properties: VictimProperties,
    counter: TrialCounter,
) -> QueryCoroutine[Response | None]:
    """Return the first response to an image of `search` that meets the goal and passes verification.

    Return None, with the budget of `counter` used up, if there is none. Verification counts against that budget.
    """
    driver, idle_step_count = SearchDriver(search), 0
    while driver.step is not None and idle_step_count < MAX_IDLE_STEPS:
        if isinstance(driver.step, BackgroundTask):
            yield driver.step
            driver.send_outcomes([])
            continue
        initial_query_count, outcomes = counter.used_query_count, []
        for image in preprocessed_image.pixel_format.convert_images(driver.step):
            if counter.remaining_query_count <= get_max_verification_cost(properties):
                counter.charge_queries(counter.remaining_query_count)
                return None
            outcome, response = yield from _evaluate_image(image, preprocessed_image, baseline, properties, counter)
            if response is not None:
                return response
            outcomes.append(outcome)
        idle_step_count = 0 if counter.used_query_count > initial_query_count else idle_step_count + 1
        driver.send_outcomes(outcomes)
    return None


def _evaluate_image(
    image: Array,
    preprocessed_image: PreprocessedImage,
    baseline: CleanBaseline,
    properties: VictimProperties,
    counter: TrialCounter,
) -> QueryCoroutine[tuple[Outcome, Response | None]]:
    """Return the outcome of `image`, and its response if that meets the goal and is verified."""
    victim_input, initial_query_count = preprocessed_image.to_victim_inputs(image[None])[0], counter.used_query_count
    try:
        (response,) = yield from counter.query_images([victim_input], properties)
        outcome = baseline.evaluator.evaluate_response(response)
        if not outcome.met:
            return outcome, None
        example = SavedExample(image, 0.0, victim_input)
        verification = yield from verify_example(
            example, _UNBOUNDED_BALL, baseline, properties, counter.query_image_uncached, counter.query_image_live
        )
        return outcome, verification.confirmations[-1] if verification.is_verified else None
    except VictimError:  # a service may reject a blank image
        counter.charge_queries(int(counter.used_query_count == initial_query_count))
        return baseline.evaluator.evaluate_response(Response.from_refusal("error")), None
    finally:
        counter.try_charge_checks()
