"""The victim's first response to a clean image, with which later responses are compared."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ScoreScale
from blindprobe.threat.evaluator import GoalEvaluator

# Maximum relative score difference of an unchanged model. It allows for replicas and nondeterministic kernels.
DRIFT_TOLERANCE = 0.02
_UNSATURATED_RANGE = (1e-6, 0.999)  # a probability outside this range may have been clipped
# Maps the number of decimals to the distance from 0 or 1 within which a rounded probability counts as saturated
_SATURATION_MARGINS = {0: 0.05, 1: 0.05, 2: 0.05, 3: 0.01, 4: 0.001}
_MAX_COARSE_DECIMALS = 2  # a score with at most this many decimals may not reflect a small perturbation
# Maximum drift of a stochastic victim's median loss, in standard deviations of the loss (about 7 standard errors of the
# drift)
_MAX_DRIFT_IN_STANDARD_DEVIATIONS = 4


@dataclass(frozen=True)
class CleanBaseline:
    """The result of the clean query."""

    image: Array  # The preprocessed pixels that are sent to the victim
    response: Response  # The clean response; for a stochastic victim, a response with the majority prediction
    evaluator: GoalEvaluator
    agreement_rate: float = 1.0  # the fraction of the clean query's responses that gave the majority prediction
    losses: Sequence[float] = ()  # the losses of the clean query's responses, excluding refusals

    def has_same_prediction(self, response: Response) -> bool:
        """Return whether a later `response` to the clean image still gives its prediction."""
        outcome = self.evaluator.evaluate_response(response)
        if outcome.is_refusal:
            return False
        return response.is_identical_to(self.response) or self.evaluator.goal.is_prediction_unchanged(
            self.evaluator.evaluate_response(self.response), outcome
        )

    def has_same_scores(self, responses: Sequence[Response]) -> bool:
        """Return whether later `responses` to the clean image give its first scores, within the measured noise."""
        schema = self.evaluator.schema
        if schema.scale is ScoreScale.LABELS or any(
            schema.are_responses_equivalent(self.response, response, DRIFT_TOLERANCE) for response in responses
        ):
            return True
        outcomes = map(self.evaluator.evaluate_response, responses)
        losses = [outcome.loss for outcome in outcomes if not outcome.is_refusal]
        if len(losses) < 2:
            return False
        first_losses = self.losses or [self.evaluator.evaluate_response(self.response).loss]
        loss_deviation = max(statistics.pstdev(first_losses), statistics.pstdev(losses))
        loss_drift = abs(statistics.median(losses) - statistics.median(first_losses))
        return loss_drift <= _MAX_DRIFT_IN_STANDARD_DEVIATIONS * loss_deviation

    @property
    def has_precise_scores(self) -> bool:
        """Whether some score has enough digits that any perturbation would change it."""
        schema = self.evaluator.schema
        if schema.scale is ScoreScale.LABELS or self.response.scores is None:
            return False
        if schema.decimals is not None and schema.decimals <= _MAX_COARSE_DECIMALS:
            return False
        scores = schema.decode_response(self.response).probabilities
        if scores is None:
            return True
        unsaturated_scores = _select_unsaturated_scores(scores, schema.decimals)
        return not np.allclose(unsaturated_scores, unsaturated_scores.round(_MAX_COARSE_DECIMALS), atol=0)

    @property
    def has_unsaturated_scores(self) -> bool:
        """Whether some score is unsaturated, so that a valid search must be observed to change it."""
        return self.has_precise_scores or self.is_response_unsaturated(self.response)

    def is_response_unsaturated(self, response: Response) -> bool:
        """Return whether `response` has a score that is at neither end of its scale."""
        schema = self.evaluator.schema
        visible_scores = schema.decode_response(response)
        if visible_scores.log_scores is None:
            return False
        if visible_scores.probabilities is not None:
            return _select_unsaturated_scores(visible_scores.probabilities, schema.decimals).size > 0
        # Unbounded scores cannot saturate, but integers may be a few fixed levels, such as ratings.
        return schema.decimals != 0


def _select_unsaturated_scores(probabilities: Array, decimals: int | None) -> Array:
    lower_bound, upper_bound = _UNSATURATED_RANGE
    if decimals is not None:
        lower_bound, upper_bound = _SATURATION_MARGINS[decimals], 1 - _SATURATION_MARGINS[decimals]
    return np.asarray(probabilities[(probabilities > lower_bound) & (probabilities < upper_bound)])
