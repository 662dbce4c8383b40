"""Select the rows of one split from a table, so that training images are not audited with held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from blindprobe.data.columns import find_image_columns, is_label_column
from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.data.labels import normalize_index
from blindprobe.data.splits import (
    get_candidate_splits,
    get_split_keyword,
    has_training_and_held_out_splits,
    is_held_out_split,
    is_training_split,
    sort_splits,
    split_into_words,
)
from blindprobe.errors import UsageError
from blindprobe.options.data import ALL_SPLITS, NO_LABELS, DataOptions

_SPLIT_COLUMN_WORDS = frozenset({"split", "splits", "fold", "folds", "kfold", "partition"})
_FLAG_COLUMN_WORDS = frozenset({"is", "in", "for", "use", "set", "split", "data", "image", "img", "flag"})
_TRUE_VALUES = ("1", "true", "t", "yes", "y")
_FALSE_VALUES = ("0", "false", "f", "no", "n", "")

Columns = Mapping[str, Sequence[str]]  # maps each column name to its cell values


def parse_split_column(column_name: str, cells: Sequence[str]) -> list[str] | None:
    """Return the split of each row, or None if neither `column_name` nor `cells` indicate a split column."""
    if is_label_column(column_name) or find_image_columns([column_name]):
        return None
    values = {cell: normalize_index(cell) for cell in set(cells)}
    name_words, name_keyword = set(split_into_words(column_name)), get_split_keyword(column_name)
    # A boolean split column such as `is_train`. Any other word, as in `test_tube`, indicates a class name.
    if name_keyword and name_words - _FLAG_COLUMN_WORDS == {name_keyword}:
        complement_split = "test" if is_training_split(column_name) else "train"
        splits = dict.fromkeys(_TRUE_VALUES, name_keyword) | dict.fromkeys(_FALSE_VALUES, complement_split)
        if 2 * sum(values[cell].lower() in splits for cell in cells) > len(cells):
            return [splits.get(values[cell].lower(), cell) for cell in cells]
    keywords = {cell: keyword for cell in values if (keyword := get_split_keyword(cell))}
    has_split_values = has_training_and_held_out_splits(keywords) and 2 * sum(cell in keywords for cell in cells) > len(
        cells
    )
    if has_split_values or not _SPLIT_COLUMN_WORDS.isdisjoint(name_words):
        return [keywords.get(cell, values[cell]) for cell in cells]
    return None


def select_split(
    samples: Sequence[Sample], columns: Columns, input_name: str, notify: NoticeCallback, options: DataOptions
) -> Dataset:
    """Return the samples of one split, or all if no split is defined. Each column has one cell per sample."""
    dataset = Dataset(list(samples))
    if options.split == ALL_SPLITS or (options.split is None and options.label_column == NO_LABELS):
        return dataset
    split_columns = {
        column_name: splits
        for column_name, cells in columns.items()
        if (splits := parse_split_column(column_name, cells))
    }
    if split_columns:
        column_name = max(
            split_columns, key=lambda column_name: _get_column_sort_key(split_columns[column_name], options.split)
        )
        splits, input_name = split_columns[column_name], f"the column {column_name!r} of {input_name}"
    elif splits := _get_path_splits(samples, input_name, options.split):
        input_name = f"the paths in {input_name}"
    else:
        return dataset

    split_names = sorted(set(splits))
    if options.split is None and (len(split_names) == 1 or all(map(is_held_out_split, split_names))):
        return dataset
    try:
        candidate_splits = get_candidate_splits(split_names, options.split, input_name)
    except UsageError as error:
        raise UsageError(f"{error}. To audit every row, pass --split {ALL_SPLITS}") from None
    labeled_splits = {split for split, sample in zip(splits, samples, strict=True) if sample.true_labels}
    selected_split = next((name for name in candidate_splits if name in labeled_splits), candidate_splits[0])
    selected_samples = [sample for split, sample in zip(splits, samples, strict=True) if split == selected_split]
    notify(
        f"The {selected_split} split is audited, according to {input_name}: {len(selected_samples):,} of "
        f"{len(samples):,} images. --split selects another, or {ALL_SPLITS}."
    )
    return replace(dataset, samples=selected_samples, has_splits=True)


def _get_column_sort_key(splits: Sequence[str], requested_split: str | None) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers the column with `requested_split`, then one with named splits."""
    split_names = set(splits)
    return requested_split in split_names, has_training_and_held_out_splits(split_names), len(split_names) > 1


def _get_path_splits(samples: Sequence[Sample], input_name: str, requested_split: str | None) -> list[str]:
    """Return the split of each sample if the paths lie in training and held-out directories, or else an empty list."""
    splits = []
    for sample in samples:
        keyword = get_split_keyword(str(PurePosixPath(sample.seed_key).parent))
        if keyword is None:
            return []
        splits.append(keyword)
    split_names = sort_splits(set(splits))
    if not has_training_and_held_out_splits(split_names):
        return []
    # Require `--split`, because the manifest may define a split that differs from the directory layout.
    if requested_split is None:
        raise UsageError(
            f"{input_name} lists images from the directories of several splits: {', '.join(split_names)}. Pass "
            f"--split {split_names[0]} or, if the model was trained on none of them, --split {ALL_SPLITS}"
        )
    return splits
