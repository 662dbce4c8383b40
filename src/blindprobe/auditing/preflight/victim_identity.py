"""Before a run resumes, check that the victim is the model that produced the stored rows.

Clean responses barely distinguish models, but images near the decision boundary do: saved adversarial examples, and the
best attempts and boundary pairs of failed searches. Any difference rejects the run. Only the last two kinds can confirm
that the victim is unchanged.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from blindprobe.arrays import Array
from blindprobe.attacks.problem import CONFIDENCE_SIGMAS
from blindprobe.auditing.auxiliary_queries import query_image_unbatched
from blindprobe.auditing.clean_evaluation import evaluate_clean_image
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.probing import CleanQuery, repeat_clean_queries
from blindprobe.auditing.preflight.resume import CODE_DIGEST_KEY, create_mismatch_error
from blindprobe.data.dataset import Sample
from blindprobe.engine.baseline import DRIFT_TOLERANCE
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.verification import retry_unexpected_response
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT, VictimProperties
from blindprobe.errors import ImageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.store import metadata
from blindprobe.store.row import Row, Status
from blindprobe.threat.evaluator import GoalEvaluator
from blindprobe.threat.model import ThreatModel

_MAX_PROBED_IMAGES = 10
_MAX_DRIFT_IN_STANDARD_ERRORS = 6  # Maximum change of a stochastic victim's mean loss, in standard errors
_LOSS_TOLERANCE = 1e-3
_OTHER_MODEL_MESSAGE = "another model or other weights"


class IdentityStatus(Enum):
    """Whether the victim is confirmed to be the one that produced the run directory's failed searches."""

    CONFIRMED = auto()
    NO_EVIDENCE = auto()  # the run directory contains no evidence that could confirm it
    INCONCLUSIVE = auto()  # evidence exists, but the probes failed, varied, or exceeded the cap


@dataclass(frozen=True, eq=False)
class BoundaryImage:
    """A stored image near the decision boundary, with its earlier outcome."""

    image: Array  # The preprocessed pixels that are sent to the victim
    evaluator: GoalEvaluator
    is_adversarial: bool  # Whether the image met the goal when it was last queried
    response: Response | None = None  # The response to the image's last query, if it was stored

    def is_outcome_unchanged(self, response: Response) -> bool:
        try:
            outcome, schema = self.evaluator.evaluate_response(response), self.evaluator.schema
            if self.response is not None:
                # `are_equivalent` compares only the top scores, which need not include the goal labels.
                loss_change = abs(outcome.loss - self.evaluator.evaluate_response(self.response).loss)
                has_same_loss = schema.has_rounded_scores or loss_change <= DRIFT_TOLERANCE * max(abs(outcome.loss), 1)
                return has_same_loss and schema.are_responses_equivalent(self.response, response)
        except VictimError:
            return False
        return outcome.is_tie or outcome.met == self.is_adversarial


def check_victim_identity(
    context: RunContext,
    threat: ThreatModel,
    properties: VictimProperties,
    samples: Sequence[Sample],
    clean_queries: Sequence[CleanQuery],
) -> IdentityStatus:
    """Raise `UsageError` if the victim differs from the stored one. Otherwise return how strong the evidence is."""
    if context.victim.info.has_added_noise:
        return IdentityStatus.CONFIRMED
    if properties.is_stochastic:
        is_same_victim = context.run_coroutine(
            _has_same_mean_loss(context, threat, properties, clean_queries[0].sample)
        )
    else:
        is_same_victim = _has_same_clean_responses(context, properties, clean_queries)
    if not is_same_victim:
        raise create_mismatch_error(
            context.store,
            f"{_OTHER_MODEL_MESSAGE} (the responses to stored images have changed, or the service is blocking "
            "requests)",
        )
    if context.victim.has_weights_hash:
        is_code_unknown = (
            CODE_DIGEST_KEY in context.victim.info.identity
            and CODE_DIGEST_KEY not in context.store.get_metadata(metadata.VICTIM_IDENTITY)
        )
        return IdentityStatus.NO_EVIDENCE if is_code_unknown else IdentityStatus.CONFIRMED
    samples_by_name = {sample.name: sample for sample in samples}
    attempts = list(_load_best_attempts(context, threat, properties, samples_by_name))
    if properties.is_stochastic:
        return _check_stochastic_attempt(context, attempts[0]) if attempts else IdentityStatus.NO_EVIDENCE

    pairs = list(_load_boundary_pairs(context, threat, properties, samples_by_name))
    # Each evidence group confirms the victim's identity if the outcomes of all its images are unchanged.
    evidence_groups = [attempts] if attempts else [images for images, is_tight in pairs if is_tight]
    pair_images = [image for images, _ in pairs for image in images]
    examples = load_saved_examples(context, threat, properties, samples_by_name, context.store.load_rows())
    other_images = filter(None, itertools.chain.from_iterable(itertools.zip_longest(pair_images, examples)))
    first_group = evidence_groups[0] if evidence_groups else []
    images = [
        *first_group,
        *itertools.islice((probe for probe in other_images if probe not in first_group), _MAX_PROBED_IMAGES),
    ]
    images = images[:_MAX_PROBED_IMAGES]
    responses = context.run_coroutine(context.auxiliary_queries.send_probes([probe.image for probe in images]))
    probe_responses = [(probe, response) for probe, response in zip(images, responses, strict=True) if response]
    changed_probes = [probe for probe, response in probe_responses if not probe.is_outcome_unchanged(response)]
    if changed_probes:
        context.run_coroutine(
            retry_unexpected_response(
                query_image_unbatched, changed_probes[0].image, changed_probes[0].is_outcome_unchanged, properties
            )
        )
        if not properties.is_stochastic:
            raise create_mismatch_error(
                context.store,
                f"{_OTHER_MODEL_MESSAGE} (images near the stored model's decision boundary get different responses)",
            )
    if not evidence_groups:
        return IdentityStatus.NO_EVIDENCE
    return (
        IdentityStatus.CONFIRMED
        if all(responses[: len(first_group)]) and not changed_probes
        else IdentityStatus.INCONCLUSIVE
    )


def load_saved_examples(
    context: RunContext,
    threat: ThreatModel,
    properties: VictimProperties,
    samples: dict[str, Sample],
    rows: Sequence[Row],
) -> Iterator[BoundaryImage]:
    """Yield the saved adversarial example of each `broken` row in `rows`. `samples` is keyed by image name."""
    for row in rows:
        if row.status is not Status.BROKEN:
            continue
        try:
            clean_evaluation = context.run_coroutine(
                evaluate_clean_image(context, threat, properties, samples[row.image])
            )
            image = clean_evaluation.preprocessed_image.load_image(context.store.directory / row.file)
        except ImageError, VictimError, OSError:
            continue  # an unreadable example is no evidence about the victim
        if clean_evaluation.status is None:
            yield BoundaryImage(
                clean_evaluation.preprocessed_image.to_victim_inputs(image[None])[0],
                clean_evaluation.baseline.evaluator,
                is_adversarial=True,
            )


def find_changed_outcomes(context: RunContext, images: Sequence[BoundaryImage]) -> list[BoundaryImage]:
    """Probe `images` within the probe budget, and return those that have crossed the decision boundary."""
    responses = context.run_coroutine(context.auxiliary_queries.send_probes([probe.image for probe in images]))
    changed_probes = []
    for probe, response in zip(images, responses, strict=True):
        try:
            outcome = response and probe.evaluator.evaluate_response(response)
        except VictimError:
            continue
        if outcome and not outcome.is_tie and outcome.met != probe.is_adversarial:
            changed_probes.append(probe)
    return changed_probes


def _load_best_attempts(
    context: RunContext, threat: ThreatModel, properties: VictimProperties, samples: dict[str, Sample]
) -> Iterator[BoundaryImage]:
    for name, attempt in context.store.load_best_attempts().items():
        clean_evaluation = context.run_coroutine(evaluate_clean_image(context, threat, properties, samples[name]))
        victim_input = clean_evaluation.preprocessed_image.to_victim_inputs(attempt.image[None])[0]
        yield BoundaryImage(
            victim_input, clean_evaluation.baseline.evaluator, is_adversarial=False, response=attempt.response
        )


def _load_boundary_pairs(
    context: RunContext, threat: ThreatModel, properties: VictimProperties, samples: dict[str, Sample]
) -> Iterator[tuple[list[BoundaryImage], bool]]:
    """Yield the images of each stored boundary pair, and whether they are close enough to locate the boundary."""
    for name, pair in context.store.load_boundary_pairs().items():
        clean_evaluation = context.run_coroutine(evaluate_clean_image(context, threat, properties, samples[name]))
        images = [
            BoundaryImage(
                clean_evaluation.preprocessed_image.to_victim_inputs(image[None])[0],
                clean_evaluation.baseline.evaluator,
                is_adversarial,
            )
            for image, is_adversarial in ((pair.non_adversarial_image, False), (pair.adversarial_image, True))
            if image is not None
        ]
        yield images, pair.is_tight


def _check_stochastic_attempt(context: RunContext, attempt: BoundaryImage) -> IdentityStatus:
    """Compare the mean loss of `attempt` with its stored loss.

    The stored loss was the minimum of a noisy search, so an unchanged victim's mean is not significantly below it.
    """
    assert attempt.response is not None
    if context.counter.remaining_query_count < STOCHASTIC_REPEAT_COUNT:
        return IdentityStatus.INCONCLUSIVE
    try:
        losses = [
            attempt.evaluator.evaluate_response(response).loss
            for response in context.run_coroutine(query_image_unbatched(attempt.image, STOCHASTIC_REPEAT_COUNT))
        ]
    except VictimError:
        return IdentityStatus.INCONCLUSIVE
    loss_decrease = attempt.evaluator.evaluate_response(attempt.response).loss - statistics.fmean(losses)
    is_unchanged = loss_decrease <= CONFIDENCE_SIGMAS * statistics.pstdev(losses) + _LOSS_TOLERANCE
    return IdentityStatus.CONFIRMED if is_unchanged else IdentityStatus.NO_EVIDENCE


def _has_same_clean_responses(
    context: RunContext, properties: VictimProperties, clean_queries: Sequence[CleanQuery]
) -> bool:
    try:
        return all(
            properties.schema.are_responses_equivalent(stored_response, new_response)
            for stored_response, new_response in repeat_clean_queries(context, clean_queries)
        )
    except VictimError:
        return False


def _has_same_mean_loss(
    context: RunContext, threat: ThreatModel, properties: VictimProperties, sample: Sample
) -> QueryCoroutine[bool]:
    if context.counter.remaining_query_count < 2 * STOCHASTIC_REPEAT_COUNT:
        return True  # the cap allows no further queries anyway
    try:
        clean_evaluation = yield from evaluate_clean_image(context, threat, properties, sample)
        stored_responses = yield from context.auxiliary_queries.query_clean_image(
            clean_evaluation.preprocessed_image, STOCHASTIC_REPEAT_COUNT
        )
        new_responses = yield from query_image_unbatched(clean_evaluation.baseline.image, STOCHASTIC_REPEAT_COUNT)
        stored_losses, new_losses = (
            [clean_evaluation.baseline.evaluator.evaluate_response(response).loss for response in responses]
            for responses in (stored_responses, new_responses)
        )
    except ImageError, VictimError:
        return False
    variance = statistics.pvariance(stored_losses) + statistics.pvariance(new_losses)
    return (
        abs(statistics.fmean(stored_losses) - statistics.fmean(new_losses))
        <= _MAX_DRIFT_IN_STANDARD_ERRORS * math.sqrt(variance / STOCHASTIC_REPEAT_COUNT) + _LOSS_TOLERANCE
    )
