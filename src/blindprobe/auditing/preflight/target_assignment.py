"""Draw a target class and an initial image for each sample of a targeted run that lacks them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from blindprobe.attacks.protocol import StartUse
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight import resume
from blindprobe.data.dataset import Sample
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.errors import ImageError, UsageError, VictimError
from blindprobe.responses.schema import ResponseSchema
from blindprobe.seeding import create_rng
from blindprobe.store import metadata
from blindprobe.store.run_store import RunStore
from blindprobe.threat.goal.multi_label import is_negative_label

_MAX_POOL_IMAGES_PER_LABEL = 3


def assign_targets(
    context: RunContext,
    schema: ResponseSchema,
    samples: Sequence[Sample],
    initial_pool: Sequence[Sample],
    start_use: StartUse,
) -> list[Sample]:
    """Return `samples` with target classes and, unless `start_use` is UNUSED, initial images.

    `initial_pool` contains images that are not audited. A required initial image must be classified as the target class
    by the victim.
    """
    uses_initial_images, requires_initial_images = start_use is not StartUse.UNUSED, start_use is StartUse.REQUIRED
    if all(sample.target_labels and (sample.initial_source or not uses_initial_images) for sample in samples):
        return list(samples)
    pool = _filter_initial_pool(initial_pool, samples)
    if not context.plan.options.starts:
        pool += samples
    samples_to_query = [
        sample for sample in dict.fromkeys([*samples, *pool]) if requires_initial_images or not sample.true_labels
    ]
    predictions = dict(
        zip(
            samples_to_query,
            context.gather_results(_query_top_label(context, schema, sample) for sample in samples_to_query),
            strict=True,
        )
    )

    pool_by_label = defaultdict(list)
    for sample in sorted(pool, key=lambda sample: sample.seed_key):
        for label in predictions.get(sample, sample.true_labels):
            pool_by_label[label].append(sample)
    if context.plan.threat.goal.goal_class.uses_threshold:
        # A negative example's label is not a class, so it cannot be a target class.
        pool_by_label = defaultdict(
            list, {label: group for label, group in pool_by_label.items() if not is_negative_label(label)}
        )
    assigned_samples = []
    for sample in samples:
        rng = create_rng(context.plan.options.seed, sample.seed_key, "pairing")
        target_labels, initial_source = sample.target_labels, sample.initial_source
        other_labels = sorted(pool_by_label.keys() - set(sample.true_labels or predictions[sample]))
        if not target_labels and other_labels:
            target_labels = (other_labels[rng.integers(len(other_labels))],)
        candidates = [candidate for label in target_labels for candidate in pool_by_label.get(label, [])]
        if uses_initial_images and initial_source is None and candidates:
            initial_source = candidates[rng.integers(len(candidates))].source
        assigned_samples.append(replace(sample, target_labels=target_labels, initial_source=initial_source))

    if not any(sample.target_labels for sample in assigned_samples):
        raise UsageError("a targeted run requires --target, a target column, or images of at least two classes")
    if requires_initial_images and not any(sample.initial_source for sample in assigned_samples):
        raise UsageError(
            "this targeted attack requires an initial image that the model classifies as the target class, and "
            "none of the images qualifies; pass --starts DIR or add a start column"
        )
    return assigned_samples


def save_assignments(store: RunStore, samples: Sequence[Sample]) -> None:
    assignments = {
        sample.name: [sample.target_labels, sample.initial_source and sample.initial_source.name] for sample in samples
    }
    store.set_metadata(metadata.TARGET_ASSIGNMENTS, assignments)


def restore_assignments(context: RunContext, samples: Sequence[Sample], initial_pool: Sequence[Sample]) -> list[Sample]:
    """Return `samples` with their stored assignments, which must not change when `--limit` enlarges the pool."""
    store = context.store
    if not store.has_metadata(metadata.TARGET_ASSIGNMENTS):
        if resume.has_run_started(store) and len(resume.select_stored_samples(store, samples)) < len(samples):
            limit = store.get_metadata(metadata.SETTINGS)["--limit"]
            raise UsageError(f"{store.directory} is from an older version; run it once more with --limit {limit} first")
        return list(samples)
    assignments = store.get_metadata(metadata.TARGET_ASSIGNMENTS)
    pool = initial_pool if context.plan.options.starts else [*initial_pool, *samples]
    sources = {sample.name: sample.source for sample in pool}
    assigned_samples = []
    for sample in samples:
        target_labels, initial_name = assignments.get(sample.name, ((), None))
        assigned_samples.append(
            replace(
                sample,
                target_labels=sample.target_labels or tuple(target_labels),
                initial_source=sample.initial_source or sources.get(initial_name),
            )
        )
    return assigned_samples


def _filter_initial_pool(initial_pool: Sequence[Sample], samples: Sequence[Sample]) -> list[Sample]:
    """Return the pool images to query: a few for each relevant label, and all unlabelled ones."""
    target_labels = {label for sample in samples for label in sample.target_labels}
    has_unassigned_targets = not all(sample.target_labels for sample in samples)
    label_counts: Counter[tuple[str, ...]] = Counter()
    selected_samples = []
    for pool_sample in initial_pool:
        label_counts[pool_sample.true_labels] += 1
        is_relevant = has_unassigned_targets or not target_labels.isdisjoint(pool_sample.true_labels)
        if not pool_sample.true_labels or (
            is_relevant and label_counts[pool_sample.true_labels] <= _MAX_POOL_IMAGES_PER_LABEL
        ):
            selected_samples.append(pool_sample)
    return selected_samples


def _query_top_label(context: RunContext, schema: ResponseSchema, sample: Sample) -> QueryCoroutine[tuple[str, ...]]:
    """Return the top label of `sample` in a tuple, or () on a refusal or an error, which the image's row reports."""
    try:
        (response,) = yield from context.auxiliary_queries.query_clean_image(context.preprocess_image(sample.source))
        visible_scores = schema.decode_response(response)
    except ImageError, VictimError:
        return ()
    return () if visible_scores.is_refusal else tuple(visible_scores.get_top_labels(1))
