"""Reject labels that the victim never returns: every image would count as misclassified, or no goal could be met."""

import reprlib
from collections.abc import Sequence

from blindprobe.auditing.preflight.probing import CleanQuery
from blindprobe.data.dataset import Sample
from blindprobe.errors import UsageError
from blindprobe.responses.schema import OutputKind, ResponseSchema
from blindprobe.responses.vocabulary import normalize_text
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.goal.multi_label import is_negative_label
from blindprobe.victims.class_names import ClassNames, get_off_by_one_hint

_MIN_LABELED_SAMPLE_COUNT = 3


def check_labels(
    samples: Sequence[Sample],
    clean_queries: Sequence[CleanQuery],
    schema: ResponseSchema,
    goal: GoalSpec,
    class_names: ClassNames,
) -> None:
    """Raise `UsageError` if the true, target or threshold labels do not match those in the victim's responses."""
    observed_labels = {
        label for query in clean_queries for label in schema.decode_response(query.response).labels
    } | set(schema.observed_labels)
    if not observed_labels:
        return
    advice = (
        f"it returns labels such as {reprlib.repr(sorted(observed_labels))}. Use those, or name its classes with "
        "--classes FILE"
    )
    are_all_labels_listed = schema.access.has_all_scores or (
        schema.has_fixed_labels and schema.kind is OutputKind.MULTI_LABEL
    )
    can_omit_labels = schema.kind is not OutputKind.MULTICLASS and not goal.goal_class.is_top_label_goal

    def get_expected_labels(labels: Sequence[str]) -> set[str]:
        """Return `labels` without negative labels such as "safe", for which a content filter returns nothing."""
        return {
            label for label in labels if label in observed_labels or not (can_omit_labels and is_negative_label(label))
        }

    if not can_omit_labels:
        _check_negative_labels(samples, class_names)
    if schema.access.has_all_scores:
        for sample in samples:
            if unknown_labels := sorted(
                get_expected_labels([*sample.true_labels, *sample.target_labels])
                - observed_labels
                - schema.vocabulary.refusal_labels
            ):
                cause = get_off_by_one_hint(unknown_labels[0], observed_labels) or advice
                raise UsageError(f"{sample.name}: the model has no label {unknown_labels[0]!r}; {cause}")
    true_labels = get_expected_labels([label for sample in samples for label in sample.true_labels])
    target_labels = {label for sample in samples for label in sample.target_labels}
    threshold_labels = (
        {class_names.resolve_label(name) for name, _ in goal.thresholds.per_label} if goal.thresholds else set()
    )
    _check_spelling(true_labels | target_labels | threshold_labels, observed_labels)
    if (
        threshold_labels - observed_labels
        and (are_all_labels_listed or threshold_labels.isdisjoint(observed_labels))
        and not class_names
    ):
        raise UsageError(
            f"--threshold names the label {min(threshold_labels - observed_labels)!r}, which the model has not "
            f"returned; {advice}"
        )
    if goal.thresholds and goal.thresholds.default is None and target_labels - threshold_labels:
        raise UsageError(
            "--threshold sets no threshold for the target class "
            f"{class_names.get_display_name(min(target_labels - threshold_labels))!r}"
        )
    labeled_sample_count = sum(bool(get_expected_labels(query.sample.true_labels)) for query in clean_queries)
    has_index_name_mismatch = all(map(str.isdecimal, observed_labels)) and not all(map(str.isdecimal, true_labels))
    if (labeled_sample_count >= _MIN_LABELED_SAMPLE_COUNT or has_index_name_mismatch) and true_labels.isdisjoint(
        observed_labels
    ):
        raise UsageError(
            f"the model returned none of the images' true labels, {reprlib.repr(sorted(true_labels))}; {advice}"
        )


def _check_negative_labels(samples: Sequence[Sample], class_names: ClassNames) -> None:
    """For a multiclass victim, raise `UsageError` for a label such as `none` that is not one of its classes."""
    for sample in samples:
        for label in sample.true_labels:
            if class_names and label not in class_names.aliases and is_negative_label(label):
                raise UsageError(
                    f"{sample.name}: the model has no class {label!r}. If the label marks a negative example of a "
                    "multi-label model, pass --threshold"
                )


def _check_spelling(input_labels: set[str], observed_labels: set[str]) -> None:
    spellings = {normalize_text(label): label for label in observed_labels}
    for label in sorted(input_labels - observed_labels):
        if spelling := spellings.get(normalize_text(label)):
            raise UsageError(f"the images or options have the label {label!r}, but the model spells it {spelling!r}")
