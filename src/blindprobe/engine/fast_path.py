"""The fast path of a trial, for steps whose response is clearly not adversarial.

Almost every step of a loss-only search queries one new image, whose response is clearly not adversarial. Such a step is
handled in the scheduler's callback, without resuming the trial's coroutine. All other steps return to the trial, which
handles every candidate, tie, refusal, repeated image and final query.
"""

from blindprobe.arrays import Array
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import LossCoroutine
from blindprobe.engine.accounting import TrialCounter, unwrap_responses
from blindprobe.engine.scheduler import Query, QueryCoroutine
from blindprobe.engine.search_monitor import SearchMonitor
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.responses.response import Response
from blindprobe.seeding import hash_image
from blindprobe.threat.evaluator import GoalEvaluator


class FastPath:
    def __init__(
        self,
        coroutine: LossCoroutine,
        problem: Problem,
        evaluator: GoalEvaluator,
        properties: VictimProperties,
        counter: TrialCounter,
        monitor: SearchMonitor,
    ) -> None:
        self._coroutine, self._evaluator, self._properties = coroutine, evaluator, properties
        self._counter, self._monitor = counter, monitor
        self._convert_pixels, self._clean_loss = problem.threat.pixels.convert_images, problem.clean.loss
        self._image, self._digest = problem.pixels, b""  # the current step's image and its digest
        self._response: Response | None = None
        self._error: Exception | None = None

    def run_steps(self, images: Array) -> QueryCoroutine[tuple[Array, list[Response]]]:
        """Run steps, starting with the (1, H, W, C) `images`, until one needs the trial.

        Return that step's images, and its response in a list if it has already been queried.
        """
        if not self._monitor.can_use_fast_path or self._begin_step(images[0]) is None:
            return images, []
        unwrap_responses((yield Query([self._image], get_next_image=self._handle_response)))
        if self._error:
            raise self._error
        return self._image[None], [self._response] if self._response else []

    def _begin_step(self, image: Array) -> Array | None:
        """Make `image` the current step. Return it if the fast path can send it, otherwise None."""
        self._image, self._digest, self._response = image, hash_image(image), None
        if (
            self._properties.is_stochastic
            or self._properties.is_batch_dependent
            or self._counter.is_response_cached(self._digest)
        ):
            return None
        return image

    def _handle_response(self, response: Response) -> Array | None:
        """Process the current step's `response`. Return the next image to send, or None to resume the trial."""
        counter, monitor = self._counter, self._monitor
        remaining_budget = counter.record_response(self._digest, response)
        try:
            loss = self._evaluator.try_compute_loss(response)
            if loss is None or loss == self._clean_loss or not remaining_budget:
                self._response = response
                return None
            if loss < monitor.losses.minimum:
                monitor.record_outcome(
                    self._image, response, self._evaluator.evaluate_response(response), counter.used_query_count
                )
            else:
                monitor.record_fast_step(response, counter.used_query_count)
            return self._begin_step(self._convert_pixels(self._coroutine.send(loss)))
        except Exception as error:  # re-raised in `run_steps`, so that it fails the trial, not the scheduler
            self._error = error
            return None
