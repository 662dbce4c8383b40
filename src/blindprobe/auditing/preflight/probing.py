"""Detect the victim's response schema and properties, from the clean queries that the run needs anyway and a few
probes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from blindprobe.auditing.context import RunContext
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.preflight.multi_label import check_is_multiclass
from blindprobe.data.dataset import Sample
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import ImageError, RunAborted, UsageError, VictimError
from blindprobe.responses.inference import (
    CleanResponse,
    SchemaHints,
    calibrate_tie_tolerance,
    create_extreme_images,
    create_probe_images,
    infer_schema,
    is_refusal,
)
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema
from blindprobe.victims.base import Victim

MAX_PREFLIGHT_SAMPLES = 32
REPEAT_PROBE_COUNT = 3
# Number of clean images in the batch-dependence probe, if responses have only labels or rounded scores
_MIXED_BATCH_IMAGE_COUNT = 3


@dataclass(frozen=True)
class CleanQuery:
    sample: Sample
    response: Response


def build_schema_hints(plan: AuditPlan, victim: Victim, samples: Sequence[Sample]) -> SchemaHints:
    """Return what the options, the victim's adapter and the dataset declare about the responses."""
    goal, hints = plan.threat.goal, victim.get_schema_hints(plan.options)
    true_labels = frozenset(label for sample in samples for label in (*sample.true_labels, *sample.target_labels))
    return replace(
        hints,
        vocabulary=replace(hints.vocabulary, true_labels=true_labels),
        has_all_scores=plan.options.access == "scores",
        is_top_label_goal=plan.has_explicit_goal and goal.goal_class.is_top_label_goal,
        is_empty_list_valid=not goal.goal_class.is_top_label_goal,
        thresholds=goal.thresholds.values if goal.thresholds else (),
        score_bounds=plan.threat.score_bounds,
    )


def query_first_samples(
    context: RunContext, samples: Sequence[Sample], batch_size: int, hints: SchemaHints
) -> list[CleanQuery]:
    """Query the first `batch_size` samples, and further batches while all responses are refused or empty.

    Refused and empty responses are sorted last.
    """
    clean_queries: list[CleanQuery] = []
    read_errors: list[str] = []
    victim_errors: list[VictimError] = []

    def query_sample(sample: Sample) -> QueryCoroutine[CleanQuery | None]:
        try:
            (response,) = yield from context.auxiliary_queries.query_clean_image(
                context.preprocess_image(sample.source)
            )
        except ImageError as error:
            read_errors.append(f"{sample.name}: {error}")
            return None
        except VictimError as error:
            victim_errors.append(error)
            return None
        return CleanQuery(sample, response)

    def is_empty_or_refused(query: CleanQuery) -> bool:
        return is_refusal(query.response, hints) or query.response.labels == ()

    for batch in itertools.batched(samples, batch_size, strict=False):
        clean_queries += filter(None, context.gather_results(map(query_sample, batch)))
        if not all(map(is_empty_or_refused, clean_queries)) or len(victim_errors) >= MAX_PREFLIGHT_SAMPLES:
            break
    if clean_queries:
        return sorted(clean_queries, key=is_empty_or_refused)
    if victim_errors:
        error_type = RunAborted if context.victim.info.is_remote else UsageError
        raise error_type(f"the model returned an error for every image: {victim_errors[0]}")
    raise UsageError(f"none of the images can be used; {read_errors[0]}")


def detect_schema(context: RunContext, clean_queries: Sequence[CleanQuery], hints: SchemaHints) -> ResponseSchema:
    """Infer the response schema from `clean_queries` and from any probe images that the inference requires."""
    clean_responses = [CleanResponse(query.response, frozenset(query.sample.true_labels)) for query in clean_queries]
    preprocessed_image = context.preprocess_image(clean_queries[0].sample.source)
    probes = [
        preprocessed_image.to_victim_inputs(image[None])[0]
        for image in create_probe_images(preprocessed_image.clean_image, clean_responses, hints)
    ]
    schema = infer_schema(clean_responses, context.run_coroutine(context.auxiliary_queries.send_probes(probes)), hints)
    if not context.plan.has_explicit_goal:
        check_is_multiclass(clean_responses, schema, has_multi_hot_labels=clean_queries[0].sample.is_multi_hot)
    return schema


def detect_properties(
    context: RunContext, clean_queries: Sequence[CleanQuery], schema: ResponseSchema
) -> VictimProperties:
    """Detect whether the victim is stochastic or batch-dependent, and measure the precision of its scores."""
    repeated_pairs = [] if context.victim.info.has_added_noise else repeat_clean_queries(context, clean_queries)
    if context.victim.info.has_added_noise or not all(
        schema.are_responses_equivalent(*pair) for pair in repeated_pairs
    ):
        return VictimProperties(schema, is_stochastic=True)
    batched_pairs = _query_in_mixed_batch(
        context, clean_queries[: _MIXED_BATCH_IMAGE_COUNT if schema.has_rounded_scores else 1], schema
    )
    if not all(schema.are_responses_equivalent(*pair) for pair in batched_pairs):
        return VictimProperties(calibrate_tie_tolerance(schema, repeated_pairs), is_batch_dependent=True)
    return VictimProperties(calibrate_tie_tolerance(schema, repeated_pairs + batched_pairs))


def repeat_clean_queries(context: RunContext, clean_queries: Sequence[CleanQuery]) -> list[tuple[Response, Response]]:
    """Repeat a few of `clean_queries`, and return (first response, new response) pairs."""
    selected_queries = list(itertools.islice(itertools.cycle(clean_queries), REPEAT_PROBE_COUNT))
    images = [context.preprocess_image(query.sample.source).clean_input for query in selected_queries]
    return _pair_responses(selected_queries, context.run_coroutine(context.auxiliary_queries.send_probes(images)))


def _query_in_mixed_batch(
    context: RunContext, clean_queries: Sequence[CleanQuery], schema: ResponseSchema
) -> list[tuple[Response, Response]]:
    """Return (unbatched, batched) response pairs. The batch includes extreme images, to shift any batch statistic.

    The built-in runtimes process images independently, so they are not probed.
    """
    if context.victim.batch_size == 1 or context.victim.has_weights_hash:
        return []
    preprocessed_images = [context.preprocess_image(query.sample.source) for query in clean_queries]
    black_image, white_image, _ = create_extreme_images(preprocessed_images[0].clean_input)
    images = [black_image, white_image, *(preprocessed_image.clean_input for preprocessed_image in preprocessed_images)]
    if context.victim.batch_size < len(images):
        images = [black_image, preprocessed_images[0].clean_input]
    responses = context.run_coroutine(context.auxiliary_queries.send_probes(images, is_unbatched=False))
    pairs = _pair_responses(clean_queries, responses[2:] or responses[1:])
    # The extreme images may have another prediction than the clean ones, so they also reveal a fallback response.
    for image, response in zip(images[:2], responses, strict=False):
        history = context.auxiliary_queries.probe_history
        extreme_pairs = [
            (unbatched_response, response)
            for probe, unbatched_response in history
            if response and np.array_equal(probe, image)
        ]
        pairs += [pair for pair in extreme_pairs if _can_decode_responses(pair, schema)]
    return pairs


def _can_decode_responses(responses: Sequence[Response], schema: ResponseSchema) -> bool:
    """Return whether all `responses` match `schema`. An invalid response to a probe image must not reject the audit."""
    try:
        for response in responses:
            schema.decode_response(response)
    except VictimError:
        return False
    return True


def _pair_responses(
    clean_queries: Sequence[CleanQuery], new_responses: Sequence[Response | None]
) -> list[tuple[Response, Response]]:
    return [
        (query.response, response)
        for query, response in zip(clean_queries, new_responses, strict=False)
        if response is not None
    ]
