"""Query a clean image and decide whether it is eligible for attack. Audits and replays both use this."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from blindprobe.auditing.context import RunContext
from blindprobe.data.dataset import Sample
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.search_monitor import UNPARSED_REASON
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import ImageError
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import Row, RowDetail, Status
from blindprobe.threat.evaluator import GoalEvaluator
from blindprobe.threat.goal import Outcome
from blindprobe.threat.goal.base import GoalContext
from blindprobe.threat.model import ThreatModel
from blindprobe.victims.class_names import ClassNames

_MAX_LISTED_LABELS = 5


@dataclass(frozen=True)
class CleanEvaluation:
    """The victim's prediction for a clean image, evaluated against the goal."""

    preprocessed_image: PreprocessedImage
    baseline: CleanBaseline
    outcome: Outcome  # on a stochastic victim, the outcome with the median loss
    loss_deviation: float  # the standard deviation of the loss over repeated queries
    status: Status | None = None  # set only if the image is not to be attacked
    reason: Reason | None = None

    def populate_row(self, row: Row, detail: RowDetail, class_names: ClassNames) -> None:
        """Write the clean prediction, and the status if there is one, to `row` and `detail`."""
        evaluator, response = self.baseline.evaluator, self.baseline.response
        row.clean_label = row.final_label = join_label_names(evaluator.get_prediction(response) or (), class_names)
        detail.clean_scores = list_top_scores(
            evaluator.evaluate_response(response).visible, evaluator.goal.labels, class_names
        )
        detail.clean_text = response.raw_text or response.refusal or ""
        detail.goal_labels = sorted(map(class_names.get_display_name, evaluator.goal.labels))
        if self.status and self.reason:
            row.set_status(self.status, self.reason)


def evaluate_clean_image(
    context: RunContext, threat: ThreatModel, properties: VictimProperties, sample: Sample
) -> QueryCoroutine[CleanEvaluation]:
    """Query and evaluate the clean image of `sample`. Raises `ImageError` or `VictimError` if that fails."""
    preprocessed_image = context.preprocess_image(sample.source)
    responses = yield from context.auxiliary_queries.query_clean_image(preprocessed_image, properties.repeat_count)
    schema, class_names = properties.schema, context.victim.info.class_names
    initial_evaluator, _ = create_evaluator(sample, responses[0], threat, schema, class_names)
    predictions = [initial_evaluator.get_prediction(response) for response in responses]
    majority_prediction, majority_count = Counter(predictions).most_common(1)[0]
    majority_response = responses[predictions.index(majority_prediction)]
    evaluator, goal_context = create_evaluator(sample, majority_response, threat, schema, class_names)

    outcomes = [evaluator.evaluate_response(response) for response in responses]
    accepted_outcomes = (
        sorted((outcome for outcome in outcomes if not outcome.is_refusal), key=lambda outcome: outcome.loss)
        or outcomes
    )
    losses = [outcome.loss for outcome in accepted_outcomes]
    baseline = CleanBaseline(
        preprocessed_image.clean_input, majority_response, evaluator, majority_count / len(responses), losses
    )
    clean_evaluation = CleanEvaluation(
        preprocessed_image, baseline, accepted_outcomes[len(accepted_outcomes) // 2], statistics.pstdev(losses)
    )
    if goal_context.clean_scores.is_unparsed:
        return replace(clean_evaluation, status=Status.GAVE_UP, reason=UNPARSED_REASON)
    if majority_prediction is None:
        reason = Reason(ReasonCode.CLEAN_REFUSED, "the model refuses the clean image")
        return replace(clean_evaluation, status=Status.ALREADY_WRONG, reason=reason)
    if goal_context.true_labels and not evaluator.goal.is_correctly_classified(goal_context, schema):
        reason = Reason(ReasonCode.CLEAN_MISCLASSIFIED, "the clean image is misclassified")
        return replace(clean_evaluation, status=Status.ALREADY_WRONG, reason=reason)
    if threat.goal.is_targeted and not goal_context.target_labels:
        raise ImageError("no target class can be drawn, because no other image has a different label; pass --target")
    if 2 * sum(outcome.met for outcome in outcomes) > len(outcomes):
        reason = Reason(ReasonCode.CLEAN_MEETS_GOAL, "the clean image already meets the goal")
        return replace(clean_evaluation, status=Status.NOT_APPLICABLE, reason=reason)
    return clean_evaluation


def create_initial_row(sample: Sample, class_names: ClassNames) -> tuple[Row, RowDetail]:
    """Return a row and detail with the labels of `sample`. The status is `error` until it is overwritten."""
    row = Row(image=sample.name, attack="", status=Status.ERROR)
    row.label, row.target = (
        join_label_names(sample.true_labels, class_names),
        join_label_names(sample.target_labels, class_names),
    )
    return row, RowDetail(
        true_labels=sorted(map(class_names.get_display_name, sample.true_labels)),
        target_labels=sorted(map(class_names.get_display_name, sample.target_labels)),
    )


def join_label_names(labels: Iterable[str], class_names: ClassNames) -> str:
    return "|".join(sorted(map(class_names.get_display_name, labels)))


def list_top_scores(
    visible_scores: VisibleScores, goal_labels: frozenset[str], class_names: ClassNames
) -> list[tuple[str, float | None]]:
    """Return (class name, score) of the top `_MAX_LISTED_LABELS` classes, and of `goal_labels` at any rank."""
    ranked_scores = visible_scores.get_top_scores(len(visible_scores.labels))
    listed_scores = ranked_scores[:_MAX_LISTED_LABELS] + [
        (label, score) for label, score in ranked_scores[_MAX_LISTED_LABELS:] if label in goal_labels
    ]
    return [(class_names.get_display_name(label), score) for label, score in listed_scores]


def create_evaluator(
    sample: Sample, response: Response, threat: ThreatModel, schema: ResponseSchema, class_names: ClassNames
) -> tuple[GoalEvaluator, GoalContext]:
    """Return the goal evaluator for `sample` given its clean `response`, and the context that it was built from."""
    goal_spec = threat.goal
    if goal_spec.thresholds is not None:
        goal_spec = replace(goal_spec, thresholds=goal_spec.thresholds.resolve_names(class_names.resolve_label))
    goal_context = GoalContext(
        schema.decode_response(response), frozenset(sample.true_labels), frozenset(sample.target_labels)
    )
    goal = goal_spec.goal_class.from_context(goal_spec, threat.access, schema, goal_context)
    return GoalEvaluator(schema, goal, threat.access_limit, response.is_ranked), goal_context
