"""Reductions and matrix products."""

import functools
from collections.abc import Callable

import torch

from blindprobe.whitebox.onnx_operators.definition import (
    Numbers,
    Operator,
    Tensor,
    allow_any_value,
    allow_values,
    convert_to_list,
)


def _reduce_axes(
    function: Callable[..., Tensor],
    tensor: Tensor,
    axes: Numbers = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    reduced_axes = convert_to_list(axes)
    # With `noop_with_empty_axes`, each element is reduced separately, so ReduceL2 returns its absolute value.
    if not reduced_axes and noop_with_empty_axes:
        return function(tensor[None], dim=[0], keepdim=False)
    return function(tensor, dim=reduced_axes or list(range(tensor.ndim)), keepdim=bool(keepdims))


def _compute_product(tensor: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in dim:
        tensor = tensor.prod(axis, keepdim=True)
    return tensor if keepdim else tensor.squeeze(dim)


def _compute_gemm(
    left_matrix: Tensor,
    right_matrix: Tensor,
    bias: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left_matrix, right_matrix = left_matrix.mT if transA else left_matrix, right_matrix.mT if transB else right_matrix
    return (
        alpha * (left_matrix @ right_matrix)
        if bias is None
        else torch.addmm(bias, left_matrix, right_matrix, beta=beta, alpha=alpha)
    )


_REDUCTIONS = {
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _compute_product,
    "ReduceSum": torch.sum,
}
_REDUCTION_ATTRIBUTES = (
    allow_any_value("axes") | allow_values("keepdims", 0, 1) | allow_values("noop_with_empty_axes", 0, 1)
)
OPERATORS = {
    **{
        name: Operator(functools.partial(_reduce_axes, reducer), _REDUCTION_ATTRIBUTES)
        for name, reducer in _REDUCTIONS.items()
    },
    "Einsum": Operator(lambda *inputs, equation: torch.einsum(equation, *inputs), allow_any_value("equation")),
    "Gemm": Operator(_compute_gemm, allow_any_value("alpha", "beta", "transA", "transB")),
    "GlobalAveragePool": Operator(lambda tensor: _reduce_axes(torch.mean, tensor, range(2, tensor.ndim))),
    "GlobalMaxPool": Operator(lambda tensor: _reduce_axes(torch.amax, tensor, range(2, tensor.ndim))),
    "MatMul": Operator(torch.matmul),
}
