"""Read labels and class names from the metadata of torchvision and Hugging Face datasets, without decoding images.

In this module, `label_column` is the value of `--label-column`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from blindprobe.data.columns import find_image_columns, find_label_column
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.data.labels import create_sample

_UNLABELED_INDEX = -1  # the value of a Hugging Face ClassLabel for an unlabelled image


def read_samples_from_metadata(
    items: Any, create_source: Callable[[int], ImageSource], label_column: str | None
) -> list[Sample] | None:
    """Return a sample for each item, or None if the labels can only be obtained by loading the items."""
    if _is_hugging_face(items):
        return _get_hugging_face_samples(items, create_source, label_column)
    labels = getattr(items, "targets", None)
    if not type(items).__module__.startswith("torchvision.") or labels is None or len(labels) != len(items):
        return None
    if _has_target_transform(items):
        return None
    return [create_sample(create_source(index), label) for index, label in enumerate(labels)]


def get_scalar_columns(items: Any, label_column: str | None) -> dict[str, list[str]]:
    """Return the scalar columns of a Hugging Face dataset as text, except for the label column."""
    if not _is_hugging_face(items):
        return {}
    excluded_column = _find_hugging_face_label_column(items, label_column)
    columns = {}
    for column, feature in items.features.items():
        is_scalar = type(feature).__name__ in ("Value", "ClassLabel") and "binary" not in feature.dtype
        if is_scalar and column != excluded_column:
            names = dict(enumerate(_get_class_label_names(feature)))
            columns[column] = [str(names.get(value, value)) for value in items.with_format(None)[column][:]]
    return columns


def is_dataset_dict(value: Any) -> bool:
    """Return whether `value` is a Hugging Face `DatasetDict`, whose keys are splits regardless of their names."""
    return isinstance(value, Mapping) and type(value).__module__.startswith("datasets.")


def get_class_names(items: Any, label_column: str | None) -> list[str]:
    """Return the class names in index order, or an empty list if the dataset does not define them."""
    if _is_hugging_face(items):
        column = _find_hugging_face_label_column(items, label_column)
        return _get_class_label_names(items.features[column]) if column else []
    while hasattr(items, "indices") and hasattr(items, "dataset"):  # a torch `Subset`, as from `random_split`
        items = items.dataset
    indices_by_name = getattr(items, "class_to_idx", None)
    if not isinstance(indices_by_name, Mapping) or _has_target_transform(items):
        return []
    names_by_index = {index: str(name) for name, index in indices_by_name.items()}
    if set(names_by_index) != set(range(len(indices_by_name))):
        return []
    return [names_by_index[index] for index in range(len(names_by_index))]


def _has_target_transform(items: Any) -> bool:
    return getattr(items, "target_transform", None) is not None


def _is_hugging_face(items: Any) -> bool:
    """Return whether `items` is a Hugging Face dataset without a custom transform, which could change the labels."""
    is_dataset = type(items).__module__.startswith("datasets.") and hasattr(items, "format")  # excludes a `Column`
    return is_dataset and items.format["type"] != "custom"


def _find_hugging_face_label_column(items: Any, label_column: str | None) -> str | None:
    image_columns = find_image_columns(items.features)[:1]
    columns = [column for column in items.features if column not in image_columns]
    class_label_columns = [column for column in columns if _get_class_label_names(items.features[column])]
    if label_column is None and len(class_label_columns) == 1 and "label" not in columns:
        return str(class_label_columns[0])
    return find_label_column(columns, label_column, "the dataset")


def _get_hugging_face_samples(
    items: Any, create_source: Callable[[int], ImageSource], label_column: str | None
) -> list[Sample]:
    column = _find_hugging_face_label_column(items, label_column)
    values = items.with_format(None)[column] if column else [None] * len(items)
    has_class_labels = column is not None and _get_class_label_names(items.features[column])
    samples = []
    for index, value in enumerate(values):
        label = _convert_class_indices(value) if has_class_labels else value
        samples.append(create_sample(create_source(index), label))
    return samples


def _convert_class_indices(value: int | list[int] | None) -> list[str] | None:
    """Return the indices as text, since the list [0, 1] would be read as a one-hot vector; or None if unlabelled."""
    indices = value if isinstance(value, list) else [value]
    labels = [str(index) for index in indices if index not in (None, _UNLABELED_INDEX)]
    return None if indices and not labels else labels


def _get_class_label_names(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel` or `List(ClassLabel)` feature, or an empty list for other features."""
    return list(getattr(getattr(feature, "feature", feature), "names", None) or [])
