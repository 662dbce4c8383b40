"""Match a dataset's classes to the victim's classes."""

from collections.abc import Sequence
from dataclasses import replace

from blindprobe.data.class_list import expand_aliases
from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.victims.base import Victim
from blindprobe.victims.class_name_wrapper import ClassNameWrapper
from blindprobe.victims.class_names import ClassNames

_MAX_LISTED_NAMES = 4


def apply_dataset_class_names(dataset: Dataset, victim: Victim, notify: NoticeCallback) -> Victim:
    """Return `victim` with the dataset's class names, if it has none and their order is reliable."""
    if victim.info.class_names:
        return victim
    if dataset.class_names and not all(map(str.isdecimal, dataset.class_names)):
        class_names, source = dataset.class_names, "the dataset"
    elif dataset.class_directories and victim.info.has_directory_class_order:
        class_names, source = dataset.class_directories, "the class directories, sorted as by torchvision's ImageFolder"
    else:
        return victim
    notify(
        f"Class names are taken from {source}: {join_truncated(list(class_names), _MAX_LISTED_NAMES)}. Use --classes "
        "for another order."
    )
    aliases = {str(index): expand_aliases([name]) for index, name in enumerate(class_names)}
    return ClassNameWrapper(victim, ClassNames(aliases, is_from_dataset=True))


def translate_sample_labels(
    victim_classes: ClassNames, samples: Sequence[Sample], dataset_classes: Sequence[str], notify: NoticeCallback
) -> list[Sample]:
    """Replace the labels of `samples`, which index `dataset_classes`, with names that `victim_classes` resolves."""
    if not dataset_classes or not victim_classes:
        return list(samples)
    labels = _match_dataset_classes(victim_classes, dataset_classes, notify)
    return [
        replace(sample, true_labels=tuple(labels[int(index)] for index in sample.true_labels)) for sample in samples
    ]


def map_to_previous_classes(dataset: Dataset, class_names: ClassNames) -> dict[str, str]:
    """Map the class name of each label to that of the label minus 1, to detect labels that count from 1.

    The result is empty unless all labels are positive integers and the dataset has no class names.
    """
    labels = {label for sample in dataset.samples for label in sample.true_labels}
    if dataset.class_names or not all(label.isdecimal() and int(label) > 0 for label in labels):
        return {}
    return {
        class_names.get_display_name(label): class_names.get_display_name(str(int(label) - 1))
        for label in sorted(labels)
    }


def _match_dataset_classes(
    victim_classes: ClassNames, dataset_classes: Sequence[str], notify: NoticeCallback
) -> list[str]:
    """Return a label for each dataset class. A class that the victim lacks keeps its name, for the error message."""
    indices = [str(index) for index in range(len(dataset_classes))]
    victim_labels = [
        None if victim_classes.is_from_dataset else victim_classes.find_label(name) for name in dataset_classes
    ]
    if None in victim_labels and set(victim_classes.aliases) == set(indices):
        for name, index, label in zip(dataset_classes, indices, victim_labels, strict=True):
            if label not in (None, index):
                raise UsageError(
                    f"the dataset's class {index} is {name!r}, which is the model's class {label}, but the model has "
                    f"no class {dataset_classes[victim_labels.index(None)]!r}; pass --classes with the dataset's class "
                    "names in the model's order"
                )
        if not victim_classes.is_from_dataset:
            notify("The dataset and the model have different class names, so classes are matched by index.")
        return [victim_classes.get_display_name(index) for index in indices]
    return list(dataset_classes)
