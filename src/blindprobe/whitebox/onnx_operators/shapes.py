"""Operators that create, reshape, index or pad tensors."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional

from blindprobe.whitebox.onnx_operators.definition import (
    Numbers,
    Operator,
    Tensor,
    allow_any_value,
    allow_values,
    convert_to_list,
)


def _create_constant(**attributes: Any) -> Tensor:
    (value,) = attributes.values()
    return torch.as_tensor(value)


def _create_constant_of_shape(shape: Tensor, *, value: Tensor = None) -> Tensor:
    sizes = convert_to_list(shape)
    return torch.zeros(sizes) if value is None else value.squeeze().expand(sizes)


def _reshape_tensor(tensor: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    sizes = convert_to_list(shape)
    return tensor.reshape(sizes if allowzero else [size or tensor.shape[axis] for axis, size in enumerate(sizes)])


def _flatten_to_matrix(tensor: Tensor, *, axis: int = 1) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:]))


def _transpose_axes(tensor: Tensor, *, perm: Numbers = None) -> Tensor:
    return tensor.permute(perm or list(reversed(range(tensor.ndim))))


def _squeeze_axes(tensor: Tensor, axes: Numbers = None) -> Tensor:
    return tensor.squeeze() if axes is None else tensor.squeeze(convert_to_list(axes))


def _unsqueeze_axes(tensor: Tensor, axes: Numbers) -> Tensor:
    new_axes = convert_to_list(axes)
    rank = tensor.ndim + len(new_axes)
    for axis in sorted(axis % rank for axis in new_axes):
        tensor = tensor.unsqueeze(axis)
    return tensor


def _gather_along_axis(tensor: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tensor[(*[slice(None)] * (axis % tensor.ndim), indices.long())]


def _slice_tensor(
    tensor: Tensor, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None
) -> Tensor:
    starts, ends = convert_to_list(starts), convert_to_list(ends)
    axes, steps = convert_to_list(axes) or range(len(starts)), convert_to_list(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = tensor.shape[axis]
        indices = range(size)[max(start, -size) : end : step]  # ONNX clamps `start` to index 0 for a negative step too
        if step == 1:
            tensor = tensor.narrow(axis, indices.start, len(indices))
        else:
            tensor = tensor.index_select(axis, torch.tensor(indices, dtype=torch.int64))
    return tensor


def _split_tensor(tensor: Tensor, split: Numbers = None, *, num_outputs: int, axis: int = 0) -> tuple[Tensor, ...]:
    if sizes := convert_to_list(split):
        return tuple(tensor.split(sizes, axis))
    size = math.ceil(tensor.shape[axis] / num_outputs)
    return tuple(tensor.tensor_split([size * index for index in range(1, num_outputs)], axis))


def _pad_tensor(
    tensor: Tensor, pads: Numbers, value: Any = None, axes: Numbers = None, *, mode: str = "constant"
) -> Tensor:
    """Pad `tensor`. `pads` lists the start padding of each of `axes`, followed by the end padding of each."""
    pad_widths = convert_to_list(pads)
    padded_axes = [axis % tensor.ndim for axis in convert_to_list(axes) or range(tensor.ndim)]
    padding = {axis: pad_widths[index :: len(padded_axes)] for index, axis in enumerate(padded_axes)}
    if mode == "constant":
        torch_pad_widths = [
            pad_width for axis in reversed(range(tensor.ndim)) for pad_width in padding.get(axis, (0, 0))
        ]
        return functional.pad(tensor, torch_pad_widths, value=0 if value is None else float(value))
    numpy_mode: Any = mode
    for axis, pair in padding.items():
        if any(pair):
            tensor = tensor.index_select(
                axis, torch.from_numpy(np.pad(np.arange(tensor.shape[axis]), pair, numpy_mode))
            )
    return tensor


OPERATORS = {
    "Concat": Operator(lambda *inputs, axis: torch.cat(inputs, axis), allow_any_value("axis")),
    "Constant": Operator(
        _create_constant, allow_any_value("value", "value_float", "value_floats", "value_int", "value_ints")
    ),
    "ConstantOfShape": Operator(_create_constant_of_shape, allow_any_value("value")),
    "Expand": Operator(
        lambda tensor, shape: tensor.expand(torch.broadcast_shapes(tensor.shape, convert_to_list(shape)))
    ),
    "Flatten": Operator(_flatten_to_matrix, allow_any_value("axis")),
    "Gather": Operator(_gather_along_axis, allow_any_value("axis")),
    "GatherND": Operator(lambda tensor, indices: tensor[indices.unbind(-1)], fixed_attributes={"batch_dims": 0}),
    "Pad": Operator(
        _pad_tensor, allow_any_value("pads", "value") | allow_values("mode", "constant", "reflect", "edge", "wrap")
    ),
    "Range": Operator(lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item())),
    "Reshape": Operator(_reshape_tensor, allow_values("allowzero", 0, 1)),
    "Shape": Operator(
        lambda tensor, start=0, end=None: torch.tensor(tensor.shape[start:end], dtype=torch.int64),
        allow_any_value("start", "end"),
    ),
    "Slice": Operator(_slice_tensor, allow_any_value("starts", "ends", "axes")),
    "Split": Operator(_split_tensor, allow_any_value("axis", "split", "num_outputs"), has_variadic_outputs=True),
    "Squeeze": Operator(_squeeze_axes, allow_any_value("axes")),
    "Tile": Operator(lambda tensor, repeats: tensor.repeat(convert_to_list(repeats))),
    "Transpose": Operator(_transpose_axes, allow_any_value("perm")),
    "Unsqueeze": Operator(_unsqueeze_axes, allow_any_value("axes")),
}
