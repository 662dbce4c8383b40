"""Tensor types, casts and quantisation. Every floating-point type is computed in float32."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto

from blindprobe.errors import NoGradientsError
from blindprobe.whitebox.onnx_operators.definition import Operator, Tensor, allow_any_value, allow_values

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_QUANTIZED_TYPES = {
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT16: torch.int16,
}
_TORCH_TYPES = {
    **dict.fromkeys(_FLOAT_TYPES, torch.float32),
    **_QUANTIZED_TYPES,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def read_tensor(proto: Any) -> Tensor:
    """Convert a `TensorProto`. Raise `NoGradientsError` if its type is not implemented."""
    if proto.data_type not in _TORCH_TYPES:
        raise NoGradientsError(f"the ONNX type {TensorProto.DataType.Name(proto.data_type)} is not implemented")
    array = onnx.numpy_helper.to_array(proto)
    return torch.tensor(array.astype(np.float32) if proto.data_type in _FLOAT_TYPES else array)


def _reshape_parameter(parameter: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """Reshape a per-tensor or per-axis `parameter` so that it broadcasts against `tensor`."""
    if parameter.numel() == 1:
        return parameter.float().squeeze()
    return parameter.float().reshape(-1, *[1] * (tensor.ndim - 1 - axis % tensor.ndim))


def _quantize_tensor(
    tensor: Tensor, scale: Tensor, zero_point: Tensor = None, *, axis: int = 1, output_dtype: int = 0
) -> Tensor:
    """Return the quantised `tensor` as floats, with a straight-through gradient for the rounding."""
    if zero_point is None:
        zero_point = torch.zeros((), dtype=_QUANTIZED_TYPES[output_dtype or TensorProto.UINT8])
    dtype_limits, scaled_tensor = torch.iinfo(zero_point.dtype), tensor / _reshape_parameter(scale, tensor, axis)
    rounded_tensor = scaled_tensor.detach().round() + (scaled_tensor - scaled_tensor.detach())
    return (rounded_tensor + _reshape_parameter(zero_point, tensor, axis)).clamp(dtype_limits.min, dtype_limits.max)


def _dequantize_tensor(tensor: Tensor, scale: Tensor, zero_point: Tensor = None, *, axis: int = 1) -> Tensor:
    centered_tensor = (
        tensor.float() if zero_point is None else tensor.float() - _reshape_parameter(zero_point, tensor, axis)
    )
    return centered_tensor * _reshape_parameter(scale, tensor, axis)


_FLOAT8_ATTRIBUTES = ("saturate", "round_mode")  # apply only to float8 types, which are unsupported
OPERATORS = {
    "Cast": Operator(
        lambda tensor, *, to: tensor.to(_TORCH_TYPES[to]),
        allow_values("to", *_TORCH_TYPES),
        ignored_attributes=_FLOAT8_ATTRIBUTES,
    ),
    "CastLike": Operator(
        lambda tensor, reference_tensor: tensor.to(reference_tensor.dtype), ignored_attributes=_FLOAT8_ATTRIBUTES
    ),
    "DequantizeLinear": Operator(
        _dequantize_tensor,
        allow_any_value("axis"),
        fixed_attributes={"block_size": 0},
        ignored_attributes=("output_dtype",),  # every floating-point output type is computed in float32
    ),
    "QuantizeLinear": Operator(
        _quantize_tensor,
        allow_any_value("axis") | allow_values("output_dtype", 0, *_QUANTIZED_TYPES),
        fixed_attributes={"block_size": 0, "precision": 0},
        ignored_attributes=("saturate",),
    ),
}
