"""Element-wise arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional

from blindprobe.whitebox.onnx_operators.definition import Operator, Tensor, allow_any_value, allow_values


def _divide_tensors(dividend: Tensor, divisor: Tensor) -> Tensor:
    return dividend / divisor if dividend.is_floating_point() else torch.div(dividend, divisor, rounding_mode="trunc")


def _clip_values(tensor: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return tensor if min is None and max is None else tensor.clamp(min, max)


def _apply_dropout(tensor: Tensor, ratio: Tensor = None, training_mode: Tensor = None) -> Tensor:
    if training_mode is not None and training_mode:
        raise NotImplementedError("training_mode must be false, got true")
    return tensor


def _apply_selu(tensor: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * functional.elu(tensor, alpha)


def _make_variadic_function(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


_TORCH_EQUIVALENTS = (
    *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "Less", "Log", "Mul", "Neg"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
)
OPERATORS = {name: Operator(getattr(torch, name.lower())) for name in _TORCH_EQUIVALENTS} | {
    "And": Operator(torch.logical_and),
    "Celu": Operator(functional.celu, allow_any_value("alpha")),
    "Clip": Operator(_clip_values, allow_any_value("min", "max")),
    "Div": Operator(_divide_tensors),
    "Dropout": Operator(_apply_dropout, ignored_attributes=("ratio", "seed"), optional_output_count=1, min_opset=7),
    "Elu": Operator(functional.elu, allow_any_value("alpha")),
    "Equal": Operator(torch.eq),
    "Gelu": Operator(functional.gelu, allow_values("approximate", "none", "tanh")),
    "GreaterOrEqual": Operator(torch.ge),
    "HardSigmoid": Operator(
        lambda tensor, alpha=0.2, beta=0.5: (alpha * tensor + beta).clamp(0, 1), allow_any_value("alpha", "beta")
    ),
    "HardSwish": Operator(functional.hardswish),
    "Identity": Operator(lambda tensor: tensor),
    "LeakyRelu": Operator(lambda tensor, alpha=0.01: functional.leaky_relu(tensor, alpha), allow_any_value("alpha")),
    "LessOrEqual": Operator(torch.le),
    "Max": Operator(_make_variadic_function(torch.maximum)),
    "Mean": Operator(lambda *inputs: sum(inputs) / len(inputs)),
    "Min": Operator(_make_variadic_function(torch.minimum)),
    "Mish": Operator(functional.mish),
    "Mod": Operator(
        lambda dividend, divisor, fmod=0: torch.fmod(dividend, divisor) if fmod else torch.remainder(dividend, divisor),
        allow_values("fmod", 0, 1),
    ),
    "Not": Operator(torch.logical_not),
    "Or": Operator(torch.logical_or),
    "Pow": Operator(lambda tensor, exponent: torch.pow(tensor, exponent).to(tensor.dtype)),
    "PRelu": Operator(lambda tensor, slope: torch.where(tensor < 0, tensor * slope, tensor), min_opset=7),
    "Selu": Operator(_apply_selu, allow_any_value("alpha", "gamma")),
    "Softplus": Operator(functional.softplus),
    "Sum": Operator(_make_variadic_function(torch.add)),
    "Swish": Operator(lambda tensor, alpha=1.0: tensor * torch.sigmoid(alpha * tensor), allow_any_value("alpha")),
}
