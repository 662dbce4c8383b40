"""Convert a raw response to the `Outcome` that the attack receives."""

from dataclasses import dataclass, replace

from blindprobe.responses.access import Access
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.goal import MISSING_LABEL_LOSS, Goal, Outcome


@dataclass(frozen=True)
class GoalEvaluator:
    """Evaluates responses against one image's goal, and applies the rules for refusals and ties."""

    schema: ResponseSchema
    goal: Goal
    # The limit from `--access` and `--min-score`. The schema's access level is not applied, because a later response
    # may list more labels than those used for schema inference.
    access_limit: Access
    is_clean_ranked: bool = False  # `Response.is_ranked` of the clean image

    def evaluate_response(self, response: Response) -> Outcome:
        """Return the outcome of `response`. Neither a refusal nor a tie satisfies the goal."""
        unrestricted_scores = self.schema.decode_response(response)
        if unrestricted_scores.is_refusal:
            return self._evaluate_refusal(unrestricted_scores)
        outcome = self.goal.evaluate_scores(self.goal.restrict_scores(unrestricted_scores, self.access_limit))
        is_goal_met = self.goal.is_goal_met(unrestricted_scores, outcome)
        if is_goal_met and self._is_tie(response, unrestricted_scores, outcome):
            return replace(outcome, met=False, is_tie=True)
        return outcome if is_goal_met == outcome.met else replace(outcome, met=is_goal_met)

    def try_compute_loss(self, response: Response) -> float | None:
        """Return the loss of `evaluate_response` if the precomputed top two scores prove failure; otherwise None."""
        visible_scores = self.schema.decode_response(response)
        return (
            self.goal.try_compute_loss(visible_scores)
            if visible_scores.top_two_indices and self.access_limit.has_all_scores
            else None
        )

    def get_prediction(self, response: Response) -> frozenset[str] | None:
        """Return the predicted labels of the complete response, or None for a refusal."""
        unrestricted_scores = self.schema.decode_response(response)
        return None if unrestricted_scores.is_refusal else self.goal.get_prediction(unrestricted_scores)

    def _is_tie(self, response: Response, unrestricted_scores: VisibleScores, outcome: Outcome) -> bool:
        success_margin = self.goal.compute_success_margin(unrestricted_scores, outcome)
        if success_margin is None or success_margin > self.schema.tie_tolerance:
            return False
        # If two labels with equal rounded scores swap ranks in a sorted list, the unrounded scores decided the order.
        is_ranked_by_victim = self.schema.has_rounded_scores and self.is_clean_ranked and response.is_ranked
        return not is_ranked_by_victim

    def _evaluate_refusal(self, unrestricted_scores: VisibleScores) -> Outcome:
        """Return a failed outcome, with the goal's loss if the refusal has scores and otherwise the maximum loss."""
        if unrestricted_scores.log_scores is not None and self.access_limit.has_scores:
            outcome = self.goal.evaluate_scores(self.goal.restrict_scores(unrestricted_scores, self.access_limit))
            if outcome.rank is not None:
                return replace(outcome, met=False, is_refusal=True)
        return Outcome(
            False,
            MISSING_LABEL_LOSS,
            MISSING_LABEL_LOSS,
            MISSING_LABEL_LOSS,
            None,
            VisibleScores((), None, is_refusal=True),
            is_refusal=True,
        )
