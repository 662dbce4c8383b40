"""Resize, one axis at a time. `torch.nn.functional.interpolate` samples other pixels for most attribute values."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from blindprobe.arrays import Array
from blindprobe.whitebox.onnx_operators.definition import (
    Numbers,
    Operator,
    Tensor,
    allow_any_value,
    allow_values,
    convert_to_list,
)

# A coordinate within this distance of a half-integer, in pixels, is rounded as a tie. It covers float32 error.
_TIE_TOLERANCE = 1e-6
_ROUNDING_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates.astype(float) - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates.astype(float) + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATE_TRANSFORMATIONS = (
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)
_MAX_KERNEL_RADIUS = 2  # the support radius of the cubic kernel, in input pixels


def _resize_tensor(
    tensor: Tensor,
    roi: Tensor = None,  # used only by the unsupported mode tf_crop_and_resize
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    antialias: int = 0,
    axes: Numbers = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    kernel = (
        _evaluate_linear_kernel
        if mode == "linear"
        else functools.partial(_evaluate_cubic_kernel, coefficient=cubic_coeff_a)
    )
    for index, axis in enumerate(axes or range(tensor.ndim)):
        input_size = tensor.shape[axis]
        if convert_to_list(sizes):
            output_size = int(sizes[index])
            scale = np.float32(output_size) / np.float32(input_size)
        else:
            scale = np.float32(scales[index].item())
            output_size = math.floor(scale * np.float32(input_size))
        if scale == 1:
            continue
        coordinates = _compute_coordinates(coordinate_transformation_mode, input_size, output_size, scale)
        if mode == "nearest":
            indices = _ROUNDING_FUNCTIONS[nearest_mode](coordinates).clip(0, input_size - 1)
            tensor = tensor.index_select(axis, torch.from_numpy(indices).long())
        else:
            kernel_scale = min(float(scale), 1.0) if antialias else 1.0
            matrix = _build_interpolation_matrix(coordinates, input_size, kernel, kernel_scale, bool(exclude_outside))
            tensor = (tensor.movedim(axis, -1) @ torch.from_numpy(matrix).T).movedim(-1, axis)
    return tensor


def _compute_coordinates(transformation: str, input_size: int, output_size: int, scale: np.float32) -> Array:
    """Return the input coordinate of each output index, in float32 so that ties round as in ONNX Runtime."""
    indices = np.arange(output_size, dtype=np.float32)
    if output_size == 1 and transformation in ("align_corners", "pytorch_half_pixel"):
        return indices
    if transformation == "align_corners":
        return indices * np.float32(input_size - 1) / np.float32(output_size - 1)
    if transformation == "asymmetric":
        return indices / scale
    centers = (indices + np.float32(0.5)) / scale
    return centers if transformation == "tf_half_pixel_for_nn" else centers - np.float32(0.5)


def _build_interpolation_matrix(
    coordinates: Array, input_size: int, kernel: Callable[[Array], Array], kernel_scale: float, exclude_outside: bool
) -> Array:
    """Return the (output size, `input_size`) interpolation weights. A `kernel_scale` below 1 widens `kernel`."""
    radius = math.ceil(_MAX_KERNEL_RADIUS / kernel_scale)
    indices = np.floor(coordinates).astype(int)[:, None] + np.arange(-radius, radius + 1)
    weights = kernel(np.abs(indices - coordinates[:, None]) * kernel_scale)
    clamped_indices = indices.clip(0, input_size - 1)
    if exclude_outside:
        weights[indices != clamped_indices] = 0
    matrix = np.zeros((len(coordinates), input_size), np.float32)
    row_indices = np.arange(len(coordinates))[:, None]
    np.add.at(matrix, (row_indices, clamped_indices), weights / weights.sum(axis=1, keepdims=True))
    return matrix


def _evaluate_linear_kernel(distances: Array) -> Array:
    return np.asarray(np.maximum(1 - distances, 0))


def _evaluate_cubic_kernel(distances: Array, coefficient: float) -> Array:
    """Return the weights of Keys' cubic convolution kernel at `distances`. `coefficient` is `cubic_coeff_a`."""
    inner_weights = np.polyval([coefficient + 2, -(coefficient + 3), 0, 1], distances)
    outer_weights = coefficient * np.polyval([1, -5, 8, -4], distances)
    return np.select([distances <= 1, distances < 2], [inner_weights, outer_weights])


OPERATORS = {
    "Resize": Operator(
        _resize_tensor,
        allow_any_value("axes", "cubic_coeff_a")
        | allow_values("antialias", 0, 1)
        | allow_values("coordinate_transformation_mode", *_COORDINATE_TRANSFORMATIONS)
        | allow_values("exclude_outside", 0, 1)
        | allow_values("mode", "nearest", "linear", "cubic")
        | allow_values("nearest_mode", *_ROUNDING_FUNCTIONS),
        fixed_attributes={"keep_aspect_ratio_policy": "stretch"},
        ignored_attributes=("extrapolation_value",),
        min_opset=11,
    )
}
