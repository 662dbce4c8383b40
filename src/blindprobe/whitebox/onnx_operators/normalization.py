"""Normalisation layers and softmax."""

import functools

import torch.nn.functional as functional

from blindprobe.whitebox.onnx_operators.definition import Operator, Tensor, allow_any_value

SINGLE_AXIS_SOFTMAX_OPSET = 13  # earlier opsets normalise over all axes from `axis` on


def _normalize_batch(
    tensor: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return functional.batch_norm(tensor, mean, variance, scale, bias, eps=epsilon)


def _normalize_layer(
    tensor: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    return functional.layer_norm(tensor, tensor.shape[axis:], scale, bias, epsilon)


def _apply_rms_normalization(tensor: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return functional.rms_norm(tensor, tensor.shape[axis:], eps=epsilon) * scale


def _normalize_groups(tensor: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    repeat_count = tensor.shape[1] // len(scale)  # before opset 21, `scale` and `bias` have one value for each group
    scale, bias = scale.repeat_interleave(repeat_count), bias.repeat_interleave(repeat_count)
    return functional.group_norm(tensor, num_groups, scale, bias, epsilon)


def _normalize_instance(tensor: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(tensor, tensor.shape[1], scale, bias, epsilon)


def _normalize_local_response(
    tensor: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return functional.local_response_norm(tensor, size, alpha, beta, bias)


def _apply_softmax(method: str, tensor: Tensor, *, axis: int = -1) -> Tensor:
    return getattr(tensor, method)(axis)


def _apply_flat_softmax(method: str, tensor: Tensor, *, axis: int = 1) -> Tensor:
    return _apply_softmax(method, tensor.flatten(axis)).reshape(tensor.shape)


_SOFTMAX_METHODS = {"Softmax": "softmax", "LogSoftmax": "log_softmax"}
_PRECISION_ATTRIBUTES = ("stash_type",)  # selects the floating-point type of intermediate values
LEGACY_OPERATORS = {
    name: Operator(functools.partial(_apply_flat_softmax, method), allow_any_value("axis"))
    for name, method in _SOFTMAX_METHODS.items()
}
OPERATORS = {
    name: Operator(functools.partial(_apply_softmax, method), allow_any_value("axis"))
    for name, method in _SOFTMAX_METHODS.items()
} | {
    # Before opset 14, a node with several outputs is in training mode, so no optional output is allowed.
    "BatchNormalization": Operator(
        _normalize_batch,
        allow_any_value("epsilon"),
        fixed_attributes={"spatial": 1, "training_mode": 0},
        ignored_attributes=("momentum",),
        min_opset=7,
    ),
    "GroupNormalization": Operator(
        _normalize_groups, allow_any_value("num_groups", "epsilon"), ignored_attributes=_PRECISION_ATTRIBUTES
    ),
    "InstanceNormalization": Operator(_normalize_instance, allow_any_value("epsilon")),
    "LayerNormalization": Operator(
        _normalize_layer,
        allow_any_value("axis", "epsilon"),
        ignored_attributes=_PRECISION_ATTRIBUTES,
        optional_output_count=2,
    ),
    # torch and ONNX centre a window of even `size` on different channels.
    "LRN": Operator(
        _normalize_local_response, allow_any_value("alpha", "beta", "bias") | {"size": lambda size: size % 2 == 1}
    ),
    "RMSNormalization": Operator(
        _apply_rms_normalization, allow_any_value("axis", "epsilon"), ignored_attributes=_PRECISION_ATTRIBUTES
    ),
}
