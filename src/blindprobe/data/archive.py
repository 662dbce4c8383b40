"""Load a dataset from an .npz file."""

import math
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from blindprobe.arrays import Array
from blindprobe.data.columns import (
    create_ambiguous_label_error,
    find_column,
    find_label_column,
    is_label_column,
    normalize_column_name,
)
from blindprobe.data.dataset import Dataset, NoticeCallback
from blindprobe.data.decoding import MAX_FILE_BYTES as MAX_IMAGE_BYTES
from blindprobe.data.decoding import check_image_size
from blindprobe.data.image_arrays import CHANNEL_COUNTS
from blindprobe.data.labels import parse_labels
from blindprobe.data.objects import read_objects
from blindprobe.data.split_column import select_split
from blindprobe.data.splits import SPLIT_KEYWORDS, get_candidate_splits, sort_splits
from blindprobe.errors import ImageError, UsageError
from blindprobe.options.data import DataOptions

MAX_UNPACKED_BYTES = 32_000_000_000
_CLASS_KEYS = ("classes", "classnames", "labelnames")
_SPLIT_PATTERN = "|".join(sorted(SPLIT_KEYWORDS, key=len, reverse=True))
# Array names that may follow a split name without a separator, as in the key `testX`.
_ARRAY_NAME_PATTERN = "x|y|images|labels|data"
_SPLIT_IN_KEY_PATTERN = re.compile(
    rf"^({_SPLIT_PATTERN})(?:[\W_]+|(?=(?:{_ARRAY_NAME_PATTERN})$))|(?:[\W_]+|(?<=^[xy]))({_SPLIT_PATTERN})$",
    re.IGNORECASE,
)

_Shapes = dict[str, tuple[int, ...]]  # array shapes by key


def read_archive(path: Path, notify: NoticeCallback, options: DataOptions) -> Dataset:
    """Return the dataset in the .npz file `path`. Size limits are checked before any array is unpacked."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
            return _read_arrays(path, archive, notify, options)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot read {path} as an .npz file of numeric or string arrays: {error}") from error


def _read_arrays(path: Path, archive: zipfile.ZipFile, notify: NoticeCallback, options: DataOptions) -> Dataset:
    member_names = {name.removesuffix(".npy"): name for name in archive.namelist()}
    headers = {key: _read_header(archive.open(name)) for key, name in member_names.items()}
    declared_sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, _, dtype) in headers.items()}
    _check_unpacked_size(path, sum(declared_sizes.values()))
    all_shapes = {key: shape for key, (shape, _, _) in headers.items()}
    shapes = _select_split_arrays(path, all_shapes, options.split, notify)
    image_key = _find_image_key(path, shapes)
    _check_image_shape(path, shapes[image_key], headers[image_key][2].itemsize)
    for key, declared_size in declared_sizes.items():
        stored_size = archive.getinfo(member_names[key]).file_size
        if declared_size > stored_size and not headers[key][2].hasobject:
            raise UsageError(f"{path} is truncated: {key} declares {declared_size:,} bytes, but has {stored_size:,}")
    image_count = shapes[image_key][0]
    non_image_shapes = {key: shape for key, shape in shapes.items() if len(shape) <= 2}
    label_key = _find_label_key(path, non_image_shapes, image_count, options.label_column)
    per_image_keys = [
        key for key, shape in non_image_shapes.items() if key != label_key and shape[:1] == (image_count,)
    ]
    target_key = find_column("targets", per_image_keys) or find_column("target", per_image_keys)
    string_keys = [
        key
        for key, shape in non_image_shapes.items()
        if key != label_key and len(shape) == 1 and headers[key][2].kind == "U"
    ]
    class_key = next(
        (key for key in string_keys if normalize_column_name(key) in _CLASS_KEYS and key not in per_image_keys), None
    )
    if unused_keys := [key for key in shapes if key not in (image_key, label_key, target_key, class_key)]:
        notify(f"Arrays of {path.name} that are not used: {', '.join(unused_keys)}.")

    def load_array(key: str) -> Array:
        return np.lib.format.read_array(archive.open(member_names[key]))

    images_and_labels = (
        _FileBackedArray(archive.open(member_names[image_key])),
        load_array(label_key) if label_key else None,
    )
    samples = read_objects(images_and_labels, notify, options).samples
    if target_key:
        samples = [
            replace(sample, target_labels=parse_labels(target))
            for sample, target in zip(samples, load_array(target_key), strict=True)
        ]
    has_splits = len(shapes) < len(all_shapes)
    column_keys = [key for key in per_image_keys if key != target_key and len(shapes[key]) == 1 and not has_splits]
    columns = {key: load_array(key).astype(str).tolist() for key in column_keys if headers[key][2].kind in "biufSU"}
    dataset = (
        Dataset(samples, has_splits=True) if has_splits else select_split(samples, columns, str(path), notify, options)
    )
    return dataset.with_class_names(load_array(class_key).tolist() if class_key else [])


def _check_unpacked_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTES:
        raise UsageError(f"{path} unpacks to {byte_count:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}")


def _check_image_shape(path: Path, shape: tuple[int, ...], item_size: int) -> None:
    """Apply the per-image limits to the `shape` of the image array, before it is unpacked."""
    is_single_image = len(shape) == 3 and shape[2] in CHANNEL_COUNTS
    image_shape = shape if is_single_image else shape[1:]
    height, width = image_shape[:2] if image_shape[-1] in CHANNEL_COUNTS else image_shape[-2:]
    try:
        check_image_size(width, height)
    except ImageError as error:
        raise UsageError(f"{path}: {error}") from error
    byte_count = math.prod(image_shape) * item_size
    if byte_count > MAX_IMAGE_BYTES:
        raise UsageError(f"{path}: each image has {byte_count:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}")


def _get_split_name(key: str) -> str | None:
    match = _SPLIT_IN_KEY_PATTERN.search(key)
    return (match[1] or match[2]).lower() if match else None


def _remove_split_name(key: str) -> str:
    return _SPLIT_IN_KEY_PATTERN.sub("", key).lower()


def _select_split_arrays(path: Path, shapes: _Shapes, requested_split: str | None, notify: NoticeCallback) -> _Shapes:
    """Return the `shapes` of the audited split and of arrays without a split. A labelled split is preferred."""
    image_splits = [_get_split_name(key) for key, shape in shapes.items() if len(shape) > 2]
    splits = sort_splits({split for split in image_splits if split})
    if len(splits) < 2 or None in image_splits:
        return shapes
    labeled_splits = {_get_split_name(key) for key in shapes if is_label_column(_remove_split_name(key))}
    candidate_splits = get_candidate_splits(splits, requested_split, str(path))
    selected_split = next((split for split in candidate_splits if split in labeled_splits), candidate_splits[0])
    notify(f"{path.name} contains the splits {', '.join(splits)}. The {selected_split} split is audited.")
    return {key: shape for key, shape in shapes.items() if _get_split_name(key) in (selected_split, None)}


def _find_image_key(path: Path, shapes: _Shapes) -> str:
    keys = [key for key, shape in shapes.items() if len(shape) > 2]
    for normalize_key in (str.lower, _remove_split_name):
        keys = [key for key in keys if normalize_key(key) in ("images", "x")] or keys
    if len(keys) != 1:
        contents = ", ".join(f"{key} {shape}" for key, shape in shapes.items()) or "no arrays"
        raise UsageError(
            f"{path} contains {contents}; expected one array named images, and optionally one named labels"
        )
    return keys[0]


def _find_label_key(path: Path, shapes: _Shapes, image_count: int, requested_key: str | None) -> str | None:
    """Return the key of the true labels, or None if there is none. `requested_key` is the value of `--label-column`."""
    if requested_key == "target" and requested_key not in shapes and "targets" in shapes:
        return "targets"
    if requested_key is not None:
        return find_label_column(list(shapes), requested_key, str(path), "array")
    for normalize_key in (str.lower, _remove_split_name):
        if keys := [key for key in shapes if normalize_key(key) in ("labels", "label", "y", "arr_1")]:
            return next((key for key in keys if shapes[key][:1] == (image_count,)), keys[0])
    per_image_keys = [
        key for key, shape in shapes.items() if image_count in shape and key.lower() not in ("target", "targets")
    ]
    # An array such as `classes` of length `image_count` is ambiguous: it may be the labels or the class list.
    if any(normalize_column_name(key) in _CLASS_KEYS for key in per_image_keys) and len(per_image_keys) == 1:
        raise create_ambiguous_label_error(per_image_keys, str(path), "array")
    return find_label_column(per_image_keys, None, str(path), "array")


class _FileBackedArray:
    """An array unpacked to a temporary file, and memory-mapped only during indexing to bound memory use."""

    def __init__(self, member: IO[bytes]) -> None:
        self.shape, self._is_fortran_order, self._dtype = _read_header(member)
        if self._dtype.hasobject:
            raise ValueError("the image array contains Python objects")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finaliser below
        weakref.finalize(self, self._file.close)
        shutil.copyfileobj(member, self._file)
        self._file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> Array:
        memory_map = np.memmap(
            self._file, self._dtype, "r", shape=self.shape, order="F" if self._is_fortran_order else "C"
        )
        return np.array(memory_map[index])


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """Return `(shape, is_fortran_order, dtype)` from the header of an .npy file."""
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)
