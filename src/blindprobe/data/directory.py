"""Load a dataset from a directory of images, of class directories, or of images with a manifest."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blindprobe.data.dataset import Dataset, NoticeCallback, Sample
from blindprobe.data.decoding import create_file_source, is_image_file
from blindprobe.data.label_files import (
    IGNORE_LABEL_FILES_ADVICE,
    MANIFEST_ADVICE,
    UnreadLabelsError,
    check_unread_files,
    find_manifest_files,
    find_parent_annotations,
    is_standard_manifest,
)
from blindprobe.data.manifest import Manifest, read_manifest
from blindprobe.data.splits import are_split_names, sort_splits
from blindprobe.errors import UsageError
from blindprobe.formatting import format_count, join_truncated
from blindprobe.options.data import NO_LABELS, DataOptions

_SYSTEM_FILE_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
# File names that identify an output directory, which is skipped if --out is inside IMAGES.
_OUTPUT_MARKER_FILES = ("run.db", "sweep.json")
_MAX_LISTED_FILES = 3


def read_directory(directory: Path, notify: NoticeCallback, options: DataOptions) -> Dataset:
    """Return the images under `directory`, labelled by a manifest or, as in torchvision, by top-level subdirectory."""
    samples, other_files = _scan_directory(directory, options.bit_depth)
    if not samples:
        return Dataset([])
    subdirectories = sorted({label for sample in samples.values() for label in sample.true_labels})
    are_all_in_subdirectories = all(sample.true_labels for sample in samples.values())
    has_split_directories = are_all_in_subdirectories and are_split_names(subdirectories)
    has_class_directories = are_all_in_subdirectories and len(subdirectories) > 1 and not has_split_directories

    label_files = [] if options.label_column == NO_LABELS else other_files
    if has_split_directories:  # a manifest inside a split directory describes only that split
        label_files = [file for file in label_files if file.parent == directory]
    manifest_files = find_manifest_files(samples, label_files)
    if has_class_directories and not options.label_column and not any(map(is_standard_manifest, manifest_files)):
        manifests = _read_auxiliary_manifests(manifest_files, samples, notify)
    else:
        manifests = _read_manifests(directory, manifest_files, options)
        if labeled_manifest_files := [path for path, manifest in manifests.items() if _has_labels(manifest)]:
            if len(labeled_manifest_files) > 1:
                raise _create_multiple_manifests_error(directory, labeled_manifest_files)
            (path,) = labeled_manifest_files
            return _create_dataset_from_manifest(directory, path, manifests[path], samples, notify, options)
    if has_split_directories:
        preferred_split = directory / sort_splits(subdirectories)[0]
        raise UsageError(
            f"{directory} contains the splits of a dataset, not classes; pass one, such as {preferred_split}"
        )
    if not has_class_directories and options.label_column != NO_LABELS:
        # A manifest that lists only some of the images may define a split.
        complete_manifest_files = [
            path for path in manifests if samples.keys() <= manifests[path].samples_by_file.keys()
        ]
        unread_files = [file for file in label_files if file not in complete_manifest_files]
        check_unread_files(samples, unread_files + find_parent_annotations(directory, samples), options)

    if other_files:
        skipped_names = [_format_relative_path(file, directory) for file in other_files]
        notify(f"Skipped, as they are not images: {join_truncated(skipped_names, _MAX_LISTED_FILES)}.")
    dataset = _exclude_other_splits(samples, manifests, notify, options)
    return replace(dataset, class_directories=list_class_directories(directory) if has_class_directories else ())


def list_class_directories(directory: Path) -> tuple[str, ...]:
    """Return the names of the subdirectories of `directory`, in the class index order of torchvision's ImageFolder."""
    names = sorted(entry.name for entry in _list_entries(directory) if entry.is_dir())
    return tuple(unicodedata.normalize("NFC", format_path(name)) for name in names)


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as locale-independent text that can be encoded as UTF-8. Undecodable bytes are escaped."""
    return os.fspath(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _scan_directory(directory: Path, bit_depth: int | None) -> tuple[dict[Path, Sample], list[Path]]:
    """Return the samples by absolute path, and the files that are not images."""
    samples, other_files = {}, []
    for path in _iter_files(directory, ()):
        if not is_image_file(path):
            other_files.append(path)
            continue
        name = _format_relative_path(path, directory)
        subdirectory, separator, _ = name.partition("/")
        labels = (unicodedata.normalize("NFC", subdirectory),) if separator else ()
        samples[path.absolute()] = Sample(create_file_source(path, name, bit_depth), labels)
    return samples, other_files


def _format_relative_path(path: Path, directory: Path) -> str:
    return format_path(path.relative_to(directory).as_posix())


def _read_manifests(directory: Path, manifest_files: Sequence[Path], options: DataOptions) -> dict[Path, Manifest]:
    try:
        return {path: read_manifest(path, options) for path in manifest_files}
    except UsageError as error:
        if len(manifest_files) > 1:
            raise _create_multiple_manifests_error(directory, manifest_files) from error
        if "--label-column" in str(error):
            raise
        raise UnreadLabelsError(f"{error}. {IGNORE_LABEL_FILES_ADVICE}") from error


def _has_labels(manifest: Manifest) -> bool:
    return any(
        sample.true_labels or sample.target_labels or sample.is_negative for sample in manifest.samples_by_file.values()
    )


def _create_dataset_from_manifest(
    directory: Path,
    path: Path,
    manifest: Manifest,
    samples: Mapping[Path, Sample],
    notify: NoticeCallback,
    options: DataOptions,
) -> Dataset:
    notify(f"The images and their labels are read from {_format_relative_path(path, directory)}.")
    dataset = manifest.create_dataset(path, notify, options)
    if unlisted_image_count := len(samples.keys() - manifest.samples_by_file.keys()):
        notify(f"Skipped, as {path.name} does not list them: {format_count(unlisted_image_count, 'image')}.")
    return dataset


def _exclude_other_splits(
    samples: Mapping[Path, Sample], manifests: Mapping[Path, Manifest], notify: NoticeCallback, options: DataOptions
) -> Dataset:
    """Return the samples sorted by name, restricted to one split if one of `manifests` defines splits."""
    has_splits = False
    for path, manifest in manifests.items():
        split = manifest.select_split(path, notify, options)
        if split.has_splits:
            names = {sample.name for sample in split.samples}
            files = {file for file, sample in manifest.samples_by_file.items() if sample.name in names}
            samples = {file: sample for file, sample in samples.items() if file in files}
            has_splits = True
    return Dataset(sorted(samples.values(), key=lambda sample: sample.name), has_splits=has_splits)


def _create_multiple_manifests_error(directory: Path, manifest_files: Sequence[Path]) -> UsageError:
    names = join_truncated([str(path) for path in manifest_files], _MAX_LISTED_FILES)
    return UnreadLabelsError(
        f"several files may contain the labels of {directory}: {names}. If one is a manifest, pass it as IMAGES. "
        f"Otherwise: {MANIFEST_ADVICE}"
    )


def _read_auxiliary_manifests(
    manifest_files: Sequence[Path], samples: Mapping[Path, Sample], notify: NoticeCallback
) -> dict[Path, Manifest]:
    """Return the readable manifests of a dataset with class directories. Raise `UsageError` if one contradicts them."""
    manifests = {}
    for path in manifest_files:
        with suppress(UsageError):
            manifests[path] = read_manifest(path, DataOptions(label_column=NO_LABELS))
            manifests[path] = read_manifest(path, DataOptions())
        if path in manifests:
            _check_class_directories(path, manifests[path], samples)
        notify(f"The directory names are the labels. To use the labels in {path.name}, pass that file as IMAGES.")
    return manifests


def _check_class_directories(path: Path, manifest: Manifest, samples: Mapping[Path, Sample]) -> None:
    """Raise `UsageError` if `manifest` assigns different labels to the images of one class directory."""
    labels_by_directory: dict[str, tuple[str, ...]] = {}
    for file, sample in manifest.samples_by_file.items():
        if file in samples and sample.true_labels:
            subdirectory = samples[file].true_labels[0]
            if set(labels_by_directory.setdefault(subdirectory, sample.true_labels)).isdisjoint(sample.true_labels):
                raise UsageError(
                    f"{path} assigns different labels to the images in {subdirectory}, so the directories may not be "
                    f"classes. Pass that file as IMAGES. {IGNORE_LABEL_FILES_ADVICE}"
                )


def _iter_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files under `directory` recursively, following symbolic links."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return  # stop the recursion at a cycle of symbolic links
    for entry in _list_entries(directory):
        if entry.is_dir():
            yield from _iter_files(entry, (*ancestors, resolved_directory))
        else:
            yield entry


def _is_output_directory(path: Path) -> bool:
    return path.is_dir() and any((path / marker).exists() for marker in _OUTPUT_MARKER_FILES)


def _list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden files, system files and output directories."""
    try:
        entries = sorted(directory.iterdir())
        visible_entries = [
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILE_NAMES
        ]
        return [entry for entry in visible_entries if not _is_output_directory(entry)]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
