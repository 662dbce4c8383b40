"""Convert the labels of the input data to the victim's own labels."""

from dataclasses import replace

from blindprobe.data.dataset import Sample
from blindprobe.errors import UsageError
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.goal.multi_label import NEGATIVE_LABEL, is_negative_label
from blindprobe.victims.class_names import ClassNames


def resolve_labels(sample: Sample, class_names: ClassNames, goal: GoalSpec) -> Sample:
    """Return `sample` with the victim's labels. Raise `UsageError` for a name that matches no class, or several."""
    try:
        labels = {_resolve_true_label(label, class_names, goal) for label in sample.true_labels}
        target_labels = set(map(class_names.resolve_label, sample.target_labels))
    except UsageError as error:
        raise UsageError(f"{sample.name}: {error}") from None
    if sample.is_negative and goal.goal_class.uses_threshold:
        labels = {NEGATIVE_LABEL}
    return replace(sample, true_labels=tuple(sorted(labels)), target_labels=tuple(sorted(target_labels)))


def _resolve_true_label(label: str, class_names: ClassNames, goal: GoalSpec) -> str:
    """Under a multi-label goal, a label such as `none` that is not a class marks a negative example."""
    if not goal.goal_class.is_top_label_goal and is_negative_label(label):
        return class_names.find_label(label) or label
    return class_names.resolve_label(label)
