"""Choose the surrogate configuration from the first responses. It is stored, so that a resumed run uses the same."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blindprobe.arrays import to_unit_range
from blindprobe.attacks.common.captions import is_yes_or_no
from blindprobe.attacks.surrogate import LabelInfo, Surrogate
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.probing import CleanQuery
from blindprobe.data.dataset import Sample
from blindprobe.devices import CPU_DEVICE
from blindprobe.responses.schema import ResponseSchema
from blindprobe.serialization import pin_key
from blindprobe.surrogates.catalog import IMAGE_ENCODERS, IMAGE_TEXT_ENCODER
from blindprobe.surrogates.loading import load_surrogates
from blindprobe.surrogates.words import are_descriptive_labels

_MAX_LABELS = 16
_MAX_CHECKED_IMAGES = 5
# Minimum image side in pixels for using the image encoders, which were not trained on smaller images
_MIN_IMAGE_SIDE = 96


@dataclass(frozen=True)
class SurrogateConfig:
    encoders: Sequence[str] = ()  # Names of the encoders that are added to the default surrogates
    # The victim's predictions for unlabelled images, by image name
    predictions: Mapping[str, str] = field(default_factory=dict, metadata=pin_key("answers"))
    frequent_labels: Sequence[str] = field(default=(), metadata=pin_key("commonest"))
    has_text_labels: bool = field(default=False, metadata=pin_key("are_words"))

    def to_run_labels(self, question: str) -> LabelInfo:
        return LabelInfo(tuple(self.frequent_labels), self.has_text_labels, question)

    def load_encoders(self, context: RunContext) -> list[Surrogate]:
        options = context.plan.options
        return load_surrogates(self.encoders, CPU_DEVICE if options.ray else options.device, fallback_option="imagenet")


def choose_surrogate_config(
    context: RunContext,
    samples: Sequence[Sample],
    clean_queries: Sequence[CleanQuery],
    schema: ResponseSchema,
    surrogates: Sequence[Surrogate],
) -> SurrogateConfig:
    """Return the run's most frequent labels, and the encoders to add if `surrogates` do not cover those labels."""
    if not surrogates:
        return SurrogateConfig()
    victim, can_add_encoders = context.victim, context.plan.can_add_encoders
    decoded_samples = [(query.sample, schema.decode_response(query.response)) for query in clean_queries]
    labeled_samples = [
        (sample, visible_scores.top_label)
        for sample, visible_scores in decoded_samples
        if visible_scores.top_label is not None and not visible_scores.is_refusal
    ]
    predictions = {sample.name: label for sample, label in labeled_samples if not sample.true_labels}
    label_counts = Counter(label for sample in samples for label in (*sample.true_labels, *sample.target_labels))
    label_counts.update(predictions.values())
    if len(victim.info.class_names) <= _MAX_LABELS:
        label_counts.update(list(victim.info.class_names.aliases))
    frequent_labels = [label for label, _ in label_counts.most_common(_MAX_LABELS)]

    has_uncovered_labels = can_add_encoders and not _are_labels_covered(
        context, labeled_samples[:_MAX_CHECKED_IMAGES], surrogates
    )
    names = [victim.info.class_names.get_display_name(label) for label in frequent_labels]
    has_text_labels = bool(victim.info.prompt) and any(map(is_yes_or_no, names))
    if not has_text_labels and (
        has_uncovered_labels or victim.info.prompt or any(surrogate.has_text_encoder for surrogate in surrogates)
    ):
        has_text_labels = are_descriptive_labels(names)
    encoders: list[str] = []
    if (
        has_uncovered_labels
        and min(context.preprocess_image(clean_queries[0].sample.source).clean_image.shape[:2]) >= _MIN_IMAGE_SIDE
    ):
        encoders += IMAGE_ENCODERS
    if (has_uncovered_labels and has_text_labels) or (can_add_encoders and victim.info.prompt):
        encoders.append(IMAGE_TEXT_ENCODER)
    loaded_names = {surrogate.name for surrogate in surrogates}
    return SurrogateConfig(
        [name for name in encoders if name not in loaded_names], predictions, frequent_labels, has_text_labels
    )


def _are_labels_covered(
    context: RunContext, labeled_samples: Sequence[tuple[Sample, str]], surrogates: Sequence[Surrogate]
) -> bool:
    """Return whether, for most of `labeled_samples`, some surrogate also predicts the victim's label."""

    def is_label_covered(sample: Sample, label: str) -> bool:
        image = to_unit_range(context.preprocess_image(sample.source).clean_image)
        class_indices = [
            (surrogate, surrogate.guess_class_index(label, context.victim.info.class_names.get_display_name(label)))
            for surrogate in surrogates
        ]
        return any(
            surrogate.is_plausible_class(surrogate.compute_outputs(image)[1], index)
            for surrogate, index in class_indices
            if index is not None
        )

    return 2 * sum(is_label_covered(sample, label) for sample, label in labeled_samples) > len(labeled_samples)
