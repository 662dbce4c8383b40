"""Convolution and pooling, over one to three spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as functional

from blindprobe.whitebox.onnx_operators.definition import Numbers, Operator, Tensor, allow_any_value, allow_values

type Padding = list[tuple[int, int]]  # the (start, end) padding of each spatial axis, in elements


@dataclass(frozen=True)
class _Window:
    """The geometry of a sliding window. Each list has one entry for each spatial axis."""

    strides: list[int]
    dilations: list[int]
    padding: Padding
    ceil_padding: Padding  # the further padding that the last window needs under `ceil_mode`


def _resolve_window(
    tensor: Tensor,
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> _Window:
    rank = len(kernel_shape)
    window = _Window(strides or [1] * rank, dilations or [1] * rank, [], [])
    for axis, (size, stride) in enumerate(zip(tensor.shape[2:], window.strides, strict=True)):
        kernel_extent = (kernel_shape[axis] - 1) * window.dilations[axis] + 1
        start_padding, end_padding = (pads[axis], pads[rank + axis]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            total_padding = max((math.ceil(size / stride) - 1) * stride + kernel_extent - size, 0)
            start_padding = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
            end_padding = total_padding - start_padding
        padded_size = start_padding + size + end_padding
        last_window_start = math.ceil((padded_size - kernel_extent) / stride) * stride
        # ONNX omits a window that would start in the end padding.
        has_partial_window = ceil_mode and last_window_start < start_padding + size
        window.padding.append((start_padding, end_padding))
        window.ceil_padding.append((0, last_window_start + kernel_extent - padded_size if has_partial_window else 0))
    return window


def _pad_spatial_axes(tensor: Tensor, padding: Padding, value: float = 0.0) -> Tensor:
    pad_widths = [pad_width for pair in reversed(padding) for pad_width in pair]
    return functional.pad(tensor, pad_widths, value=value) if any(pad_widths) else tensor


def _compute_convolution(
    tensor: Tensor, weight: Tensor, bias: Tensor = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    window = _resolve_window(tensor, weight.shape[2:], **geometry)
    convolution = getattr(functional, f"conv{tensor.ndim - 2}d")
    # torch applies symmetric padding inside the convolution, without copying the input.
    if all(start_padding == end_padding for start_padding, end_padding in window.padding):
        symmetric_padding = [start_padding for start_padding, _ in window.padding]
        return convolution(tensor, weight, bias, window.strides, symmetric_padding, window.dilations, group)
    return convolution(
        _pad_spatial_axes(tensor, window.padding), weight, bias, window.strides, 0, window.dilations, group
    )


def _compute_max_pool(tensor: Tensor, *, kernel_shape: Numbers, **geometry: Any) -> Tensor:
    window = _resolve_window(tensor, kernel_shape, **geometry)
    padded_tensor = _pad_spatial_axes(tensor, window.padding, -math.inf)
    padded_tensor = _pad_spatial_axes(padded_tensor, window.ceil_padding, -math.inf)
    return getattr(functional, f"max_pool{tensor.ndim - 2}d")(
        padded_tensor, kernel_shape, window.strides, 0, window.dilations
    )


def _compute_average_pool(
    tensor: Tensor, *, kernel_shape: Numbers, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    window = _resolve_window(tensor, kernel_shape, **geometry)

    def compute_means(values: Tensor, pad_value: float) -> Tensor:
        padded_tensor = _pad_spatial_axes(_pad_spatial_axes(values, window.padding, pad_value), window.ceil_padding)
        return getattr(functional, f"avg_pool{tensor.ndim - 2}d")(padded_tensor, kernel_shape, window.strides)

    counted_fractions = compute_means(torch.ones_like(tensor[:1, :1]), pad_value=count_include_pad)
    return compute_means(tensor, pad_value=0) / counted_fractions


_GEOMETRY_ATTRIBUTES = allow_any_value("pads", "strides") | allow_values(
    "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"
)
_POOLING_ATTRIBUTES = _GEOMETRY_ATTRIBUTES | allow_any_value("kernel_shape") | allow_values("ceil_mode", 0, 1)
OPERATORS = {
    "AveragePool": Operator(
        _compute_average_pool,
        _POOLING_ATTRIBUTES
        | allow_values("count_include_pad", 0, 1)
        | allow_values("dilations", [1], [1, 1], [1, 1, 1]),
    ),
    "Conv": Operator(
        _compute_convolution,
        _GEOMETRY_ATTRIBUTES | allow_any_value("dilations", "group"),
        ignored_attributes=("kernel_shape",),
    ),
    "MaxPool": Operator(
        _compute_max_pool,
        _POOLING_ATTRIBUTES | allow_any_value("dilations"),
        ignored_attributes=("storage_order",),
        optional_output_count=1,
    ),
}
