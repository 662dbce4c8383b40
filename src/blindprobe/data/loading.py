"""Load a dataset from the argument IMAGES, by dispatching on its type or file suffix."""

import os
from dataclasses import replace
from pathlib import Path

from blindprobe.data import table
from blindprobe.data.archive import read_archive
from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.data.decoding import create_file_source, is_image_file
from blindprobe.data.directory import format_path, read_directory
from blindprobe.data.label_files import UnreadLabelsError, check_unread_files, find_sidecar_files
from blindprobe.data.manifest import read_manifest
from blindprobe.data.objects import read_objects
from blindprobe.errors import UsageError
from blindprobe.options.data import ALL_SPLITS, NO_LABELS, DataOptions

_CONVERSION_ADVICE = {
    **dict.fromkeys(table.UNSUPPORTED_SUFFIXES, "save the sheet as CSV UTF-8"),
    ".parquet": 'in Python, pass datasets.load_dataset("parquet", data_files=FILE) to blindprobe.audit',
    **dict.fromkeys(
        (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "extract it, and pass the directory"
    ),
    **dict.fromkeys(
        (".npy", ".h5", ".hdf5", ".mat", ".pkl", ".pt"), "save it with numpy.savez(FILE, images=..., labels=...)"
    ),
}


def load_samples(
    images: object, notify: NoticeCallback = lambda _: None, options: DataOptions | None = None
) -> list[Sample]:
    """Return the samples of `load_dataset`."""
    return load_dataset(images, notify, options or DataOptions()).samples


def load_dataset(images: object, notify: NoticeCallback, options: DataOptions) -> Dataset:
    """Return a non-empty dataset with unique sample names in a deterministic order, or raise `UsageError`.

    `images` is a path or a Python object. `notify` receives messages about what is selected or skipped.
    """
    if isinstance(images, str | os.PathLike):
        dataset, input_name = _read_path(images, notify, options), format_path(images)
    else:
        dataset, input_name = read_objects(images, notify, options), f"the {type(images).__name__}"
    if not dataset.samples:
        raise UsageError(f"there are no images in {input_name}")
    negative_sample_count = sum(sample.is_negative for sample in dataset.samples)
    if options.label_column not in (None, NO_LABELS) and not dataset.has_labels and not negative_sample_count:
        raise UsageError(f"--label-column {options.label_column}: {input_name} has no labels under that name")
    if options.split not in (None, ALL_SPLITS) and not dataset.has_splits:
        raise UsageError(f"--split {options.split!r}: expected data with several splits, but {input_name} defines none")
    unlabeled_sample_count = sum(not sample.true_labels and not sample.is_negative for sample in dataset.samples)
    if dataset.has_labels and unlabeled_sample_count:
        notify(
            f"{unlabeled_sample_count:,} of the {len(dataset.samples):,} images have no label, so the model's clean "
            "prediction serves as their true label."
        )
    if negative_sample_count:
        notify(
            f"{negative_sample_count:,} of the {len(dataset.samples):,} images have no label set to 1. "
            "With --threshold they are negative examples; otherwise the model's clean prediction serves as their "
            "true label."
        )
    # Flag every sample, so that the flag survives `--limit` even if the multi-hot samples are not selected.
    if any(sample.is_multi_hot for sample in dataset.samples):
        return replace(dataset, samples=[replace(sample, is_multi_hot=True) for sample in dataset.samples])
    return dataset


def load_initial_images(path: Path, options: DataOptions) -> Dataset:
    """Return the initial-image pool at `path`, the value of `--starts`, with all its splits.

    `--label-column` describes IMAGES, so it is applied to the pool only if loading fails without it.
    """
    pool_options = DataOptions(bit_depth=options.bit_depth, split=ALL_SPLITS)
    try:
        return load_dataset(path, lambda _: None, pool_options)
    except UnreadLabelsError:  # initial images need no true labels
        label_column = NO_LABELS
    except UsageError:
        if options.label_column is None:
            raise
        label_column = options.label_column
    return load_dataset(path, lambda _: None, replace(pool_options, label_column=label_column))


def reject_unused_target_column(dataset: Dataset, options: DataOptions) -> None:
    """Raise `UsageError` if an untargeted run has only target labels: many datasets name their true labels `target`."""
    has_targets_without_initial_image = any(
        sample.target_labels and not sample.initial_source for sample in dataset.samples
    )
    if has_targets_without_initial_image and not dataset.has_labels and options.label_column is None:
        raise UsageError(
            "the images have no true labels but a column named target, which only --goal targeted uses. If it contains "
            f"the true labels, pass --label-column 'target'; to audit without labels, pass --label-column {NO_LABELS}"
        )


def _read_path(raw_path: str | os.PathLike[str], notify: NoticeCallback, options: DataOptions) -> Dataset:
    path = Path(os.path.expanduser(raw_path))  # noqa: PTH111 - `Path.expanduser` raises for an unknown user
    if not os.fspath(raw_path) or not os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for an overlong name
        raise UsageError(f"no such file or directory: {format_path(raw_path)}")
    suffix = path.suffix.lower()
    if path.is_dir():
        return read_directory(path, notify, options)
    if suffix in table.MANIFEST_SUFFIXES:
        return read_manifest(path, options).create_dataset(path, notify, options)
    if suffix == ".npz":
        return read_archive(path, notify, options)
    if is_image_file(path):
        if options.label_column != NO_LABELS:
            check_unread_files([path], find_sidecar_files(path), options)
        return Dataset([Sample(create_file_source(path, format_path(raw_path), options.bit_depth))])
    advice = f"; {_CONVERSION_ADVICE[suffix]}" if suffix in _CONVERSION_ADVICE else ""
    raise UsageError(f"{format_path(raw_path)} is not an image, a directory, an .npz, a CSV or a JSON file{advice}")
