"""Load a training checkpoint without executing code from it."""

import argparse
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from blindprobe.errors import UsageError, summarize_error
from blindprobe.victims.local.model_files import detect_saved_format

# Exponential moving averages of the weights take precedence, as in timm's loader.
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model_state", "model", "net")
_CLASS_NAME_KEYS = ("class_to_idx", "classes", "class_names", "idx_to_class")
_NUMPY_SCALAR = np.float64().__reduce__()[0]
_NUMPY_ARRAY = np.zeros(1).__reduce__()[0]
# Types that training scripts save with the weights: their arguments, and metrics as NumPy values.
_SAFE_GLOBALS = [
    argparse.Namespace,
    type(Path()),
    _NUMPY_SCALAR,
    _NUMPY_ARRAY,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # the qualified names before NumPy 2
    (_NUMPY_ARRAY, "numpy.core.multiarray._reconstruct"),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Any]  # the state dict; its keys may have a prefix, and it may include other tensors
    contents: Mapping[str, Any]  # the top-level object of the file
    state_keys: tuple[Any, ...]  # the path of keys from `contents` to `tensors`

    @classmethod
    def from_file(cls, path: Path) -> Checkpoint:
        contents = _load_contents(path)
        state_keys, tensors = _find_tensors(contents)
        if not tensors:
            raise UsageError(f"cannot find a unique state dict in {path}; save only model.state_dict()")
        return cls(path, tensors, contents, state_keys)

    @property
    def training_arguments(self) -> Mapping[str, Any]:
        """The command-line arguments of the training script, or an empty mapping if they were not saved."""
        namespace = self.contents.get("args")
        return vars(namespace) if isinstance(namespace, argparse.Namespace) else {}

    def list_other_values(self) -> dict[str, Any]:
        """Return the values of the file other than `tensors`, by their dotted keys."""
        return {
            ".".join(map(str, keys)): value
            for keys, value in _flatten_values(self.contents, ())
            if keys[:-1] != self.state_keys or keys[-1] not in self.tensors
        }

    def get_class_names(self, class_count: int) -> dict[str, list[str]]:
        """Return the saved class names by label, or an empty dict unless there are exactly `class_count`."""
        for key in _CLASS_NAME_KEYS:
            names = self.contents.get(key)
            if isinstance(names, list | tuple):
                names = dict(enumerate(names))
            elif isinstance(names, Mapping) and key == "class_to_idx":
                names = {index: name for name, index in names.items() if isinstance(index, int)}
            if isinstance(names, Mapping) and set(names) == set(range(class_count)):
                return {str(index): [str(names[index])] for index in range(class_count)}
        return {}


def _load_contents(path: Path) -> Any:
    if detect_saved_format(path):
        raise UsageError(
            f"--weights {path} is a serialised model, not a state dict; pass it as TARGET, without --weights"
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL ultralytics." in str(error):
            hint = f"Export it with `yolo export model={path} format=onnx`, and pass the .onnx file as TARGET"
        else:
            hint = "Save it with torch.save(model.state_dict(), FILE), or load it yourself in py:FILE:NAME"
        raise UsageError(
            f"{path} contains objects other than weights, and unpickling them could run code. {hint}"
        ) from error
    except Exception as error:
        raise UsageError(f"cannot read the checkpoint {path}: {summarize_error(error)}") from error


def _find_tensors(contents: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the key path and the tensors of the state dict in `contents`.

    Precedence: a state dict under one of `_STATE_DICT_KEYS`, tensors at the top level, the only nested state dict.
    """
    if not isinstance(contents, Mapping):
        return (), {}
    nested_state_dicts = {}
    for key, value in contents.items():
        inner_keys, tensors = _find_tensors(value)
        if tensors:
            nested_state_dicts[key] = (key, *inner_keys), tensors
    for key in _STATE_DICT_KEYS:
        if key in nested_state_dicts:
            return nested_state_dicts[key]
    top_level_tensors = {
        key: value for key, value in contents.items() if isinstance(key, str) and isinstance(value, torch.Tensor)
    }
    if any(key.endswith("weight") and "." in key for key in top_level_tensors):
        return (), top_level_tensors
    return next(iter(nested_state_dicts.values())) if len(nested_state_dicts) == 1 else ((), {})


def _flatten_values(value: object, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], object]]:
    """Yield each value with the keys that lead to it. A list of numbers is one value."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif isinstance(value, list | tuple) and not all(isinstance(item, Number) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_values(item, (*keys, key))
    else:
        yield keys, value
