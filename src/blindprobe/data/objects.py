"""Load samples from Python objects: arrays, PIL images, paths, and datasets of those.

A sample is named by its path if it has one, and otherwise by its index.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from blindprobe.data.columns import find_image_columns, find_label_column, is_label_column
from blindprobe.data.dataset import Dataset, ImageSource, NoticeCallback, Sample
from blindprobe.data.decoding import convert_image, create_file_source, read_image
from blindprobe.data.directory import format_path
from blindprobe.data.image_arrays import CHANNEL_COUNTS, check_pixels, convert_array_to_image, to_numpy_array
from blindprobe.data.labels import create_sample
from blindprobe.data.libraries import get_class_names, get_scalar_columns, is_dataset_dict, read_samples_from_metadata
from blindprobe.data.split_column import select_split
from blindprobe.data.splits import are_split_names, get_candidate_splits, sort_splits, split_into_words
from blindprobe.errors import ImageError, UsageError
from blindprobe.options.data import ALL_SPLITS, DataOptions


def read_objects(value: Any, notify: NoticeCallback, options: DataOptions) -> Dataset:
    """Return the dataset in `value`: images, the pair (images, labels), or a mapping from split names to either."""
    if _is_split_mapping(value):
        return _read_preferred_split(value, notify, options)
    images, labels = value if _is_images_labels_pair(value) else (value, None)
    if _is_single_image(images, labels):
        images = [images]
        labels = None if labels is None else [labels]
    items = _to_sequence(images, "images")
    if labels is None:
        dataset = _read_dataset_with_embedded_labels(items, notify, options)
    else:
        dataset = _read_dataset_with_separate_labels(items, list(_to_sequence(labels, "labels")), options.bit_depth)
    seen_names: set[str] = set()
    for sample in dataset.samples:
        if sample.name in seen_names:
            raise UsageError(f"expected distinct image paths, got {sample.name} twice")
        seen_names.add(sample.name)
    return dataset


def _is_split_mapping(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    names = [str(key) for key in value]
    # For example, the key `y_test` names a label array and not a split.
    has_label_arrays = any(is_label_column(word) for name in names for word in split_into_words(name))
    return is_dataset_dict(value) or (are_split_names(names) and not has_label_arrays)


def _read_preferred_split(splits: Mapping[Any, Any], notify: NoticeCallback, options: DataOptions) -> Dataset:
    """Return the split that `--split` selects. The default is the first split with labels, test split first."""
    items_by_name = {str(key): items for key, items in splits.items()}
    names = list(dict.fromkeys([*sort_splits(items_by_name), *items_by_name]))
    candidate_splits = get_candidate_splits(names, options.split, "the dataset")
    datasets = {}
    for name in candidate_splits:
        datasets[name] = read_objects(items_by_name[name], notify, replace(options, split=ALL_SPLITS))
        if datasets[name].has_labels:
            break
    else:
        name = candidate_splits[0]
    notify(f"The dataset contains the splits {', '.join(names)}. The {name} split is audited.")
    return replace(datasets[name], has_splits=True)


def _is_images_labels_pair(value: Any) -> bool:
    """Return whether `value` is (images, labels), and not two images."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    first_element, second_element = value
    if (
        isinstance(first_element, str | os.PathLike)
        or isinstance(second_element, Image.Image)
        or getattr(second_element, "ndim", 0) > 2
    ):
        return False
    return isinstance(value, tuple) or getattr(first_element, "ndim", 0) == 4  # a batch from a DataLoader is a list


def _is_single_image(images: Any, labels: Any) -> bool:
    if isinstance(images, Image.Image):
        return True
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 2:
        return hasattr(images, "dtype") and _is_single_label(labels)
    if len(shape) != 3:
        return False
    if shape[2] in CHANNEL_COUNTS:
        return True
    if shape[0] != 3:
        return False
    if labels is None and not hasattr(images, "detach"):
        raise UsageError(
            f"an array of shape {shape} may be one colour image or three greyscale images; "
            "pass images[None] for one, or images[..., None] for three"
        )
    return _is_single_label(labels)


def _is_single_label(labels: Any) -> bool:
    return to_numpy_array(labels).size == 1


def _to_sequence(value: Any, argument_name: str) -> Any:
    """Return `value` with support for `len` and positional indexing. `argument_name` is "images" or "labels"."""
    if isinstance(value, Iterator):
        return list(value)
    if hasattr(value, "to_numpy"):  # pandas indexes by key, not by position
        is_image_data_frame = argument_name == "images" and hasattr(value, "columns")
        return value.to_dict("records") if is_image_data_frame else value.to_numpy()
    is_sequence = hasattr(value, "__getitem__") and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    if not is_sequence or isinstance(value, Mapping | str | bytes):
        advice = "; pass its .dataset" if hasattr(value, "dataset") else ""
        raise UsageError(
            f"expected the {argument_name} as an array, a list or a dataset, got {type(value).__name__}{advice}"
        )
    return value


def _read_dataset_with_separate_labels(items: Any, labels: list[Any], bit_depth: int | None) -> Dataset:
    if len(labels) != len(items):
        raise UsageError(f"expected one label for each image, got {len(items)} images but {len(labels)} labels")
    sources = [_validate_item(items, index, bit_depth)[0] for index in range(len(items))]
    return Dataset([create_sample(source, label) for source, label in zip(sources, labels, strict=True)])


def _read_dataset_with_embedded_labels(items: Any, notify: NoticeCallback, options: DataOptions) -> Dataset:
    if not len(items):
        return Dataset([])
    samples = read_samples_from_metadata(
        items, partial(_create_item_source, items, bit_depth=options.bit_depth), options.label_column
    )
    if samples is None:
        samples, columns = _read_items(items, options)
    else:  # the labels come from metadata, so a subset can be audited without decoding every image
        _validate_item(items, 0, options.bit_depth)  # rejects a transform that normalises the pixels
        columns = get_scalar_columns(items, options.label_column)
    dataset = select_split(samples, columns, "the dataset", notify, options)
    return dataset.with_class_names(get_class_names(items, options.label_column))


def _read_items(items: Any, options: DataOptions) -> tuple[list[Sample], dict[str, list[str]]]:
    """Return a sample for each item, and the items' other scalar fields as columns of text."""
    samples = []
    columns: defaultdict[str, list[str]] = defaultdict(lambda: [""] * len(items))
    for index in range(len(items)):
        source, label = _validate_item(items, index, options.bit_depth)
        if isinstance(label, Mapping):
            fields = {str(key): value for key, value in label.items()}
            label_key = find_label_column(list(fields), options.label_column, "the dataset", "key")
            label = fields.pop(label_key) if label_key else None
            for key, value in fields.items():
                if np.isscalar(value) and not isinstance(value, bytes):
                    columns[key][index] = str(value)
        samples.append(create_sample(source, label))
    return samples, columns


def _validate_item(items: Any, index: int, bit_depth: int | None) -> tuple[ImageSource, Any]:
    """Return the source and the label of `items[index]`.

    An invalid shape or pixel range raises `UsageError`, since it indicates a mistake that affects the entire dataset.
    """
    source = _create_item_source(items, index, bit_depth)
    try:
        image, label = _get_item(items, index)
    except ImageError:
        return source, None  # `source.read` raises the error again, and the audit records it for this image
    if isinstance(image, str | os.PathLike):
        return create_file_source(Path(image), format_path(image), bit_depth), label
    if not isinstance(image, Image.Image | bytes):
        try:
            check_pixels(to_numpy_array(image), bit_depth)
        except (ImageError, TypeError, ValueError) as error:
            raise UsageError(f"image {index}: {error}") from error
    return source, label


def _get_item(items: Any, index: int) -> tuple[Any, Any]:
    """Return the image and the label of `items[index]`. For a mapping, the label is a dict of all other fields."""
    try:
        item = items[index]
    except Exception as error:
        raise ImageError(f"the dataset raised {type(error).__name__}: {error}") from error
    item = _unwrap_encoded_image(item)
    if isinstance(item, Mapping):
        fields = {str(key): value for key, value in item.items()}
        # Prefer a field with pixels to one with a file name or an ID.
        image_keys = sorted(find_image_columns(fields), key=lambda key: isinstance(fields[key], str | int))
        if not image_keys:
            raise UsageError(f"expected the key image in each item of the dataset, got {list(item)}")
        return _unwrap_encoded_image(fields.pop(image_keys[0])), fields
    if isinstance(item, tuple | list) and item and not isinstance(item[0], list):
        return _unwrap_encoded_image(item[0]), item[1] if len(item) > 1 else None
    return item, None


def _unwrap_encoded_image(value: Any) -> Any:
    """Return the bytes or else the path of a Hugging Face `Image(decode=False)` value, and other values unchanged."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        return value["bytes"] or value["path"]
    return value


def _create_item_source(items: Any, index: int, bit_depth: int | None) -> ImageSource:
    return ImageSource(str(index), partial(_read_item_image, items, index, bit_depth))


def _read_item_image(items: Any, index: int, bit_depth: int | None) -> Image.Image:
    image, _ = _get_item(items, index)
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), bit_depth)
    if isinstance(image, bytes):
        return read_image(image, bit_depth)
    if not isinstance(image, Image.Image):
        image = convert_array_to_image(to_numpy_array(image), bit_depth)
    return convert_image(image, bit_depth)
