"""Bind an ONNX node to its torch function, or raise `NoGradientsError` if it is unsupported."""

import functools
from collections.abc import Callable, Set
from typing import Any

import onnx

from blindprobe.errors import NoGradientsError
from blindprobe.whitebox.onnx_operators import (
    attention,
    convolution,
    data_types,
    elementwise,
    normalization,
    reduction,
    resize,
    shapes,
)
from blindprobe.whitebox.onnx_operators.definition import Operator

STANDARD_DOMAINS = ("", "ai.onnx")
MAX_OPSET = 29  # a later opset may redefine an operator without changing its attributes
_OPERATOR_MODULES = (attention, convolution, data_types, elementwise, normalization, reduction, resize, shapes)
OPERATORS: dict[str, Operator] = {
    name: operator for module in _OPERATOR_MODULES for name, operator in module.OPERATORS.items()
}


def bind_node(node: Any, opset: int, used_names: Set[str]) -> Callable[..., Any]:
    """Return the function of `node`'s inputs. `used_names` are the values that the graph's output depends on."""
    operator = _get_operator(node, opset)
    _validate_outputs(node, operator, used_names)
    attributes = _read_attributes(node, operator)
    if operator.has_variadic_outputs:
        attributes.setdefault("num_outputs", len(node.output))
    return functools.partial(operator.function, **attributes)


def _get_operator(node: Any, opset: int) -> Operator:
    name = node.op_type
    if node.domain not in STANDARD_DOMAINS or name not in OPERATORS:
        raise NoGradientsError(f"blindprobe has no gradient for the ONNX operator {name}")
    if opset < normalization.SINGLE_AXIS_SOFTMAX_OPSET and name in normalization.LEGACY_OPERATORS:
        return normalization.LEGACY_OPERATORS[name]
    operator = OPERATORS[name]
    if not operator.min_opset <= opset <= MAX_OPSET:
        raise NoGradientsError(
            f"the ONNX operator {name} is implemented for opsets {operator.min_opset} to {MAX_OPSET}, got {opset}"
        )
    return operator


def _validate_outputs(node: Any, operator: Operator, used_names: Set[str]) -> None:
    if operator.has_variadic_outputs:
        return
    for index, name in enumerate(node.output[1:], start=1):
        if name in used_names or (name and index > operator.optional_output_count):
            raise NoGradientsError(f"output {index} of the ONNX operator {node.op_type} is not implemented")


def _read_attributes(node: Any, operator: Operator) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        name = attribute.name
        if name in operator.ignored_attributes:
            continue
        if name not in operator.attributes and name not in operator.fixed_attributes:
            raise NoGradientsError(f"the attribute {name} of the ONNX operator {node.op_type} is not implemented")
        value = _read_value(attribute)
        if name in operator.attributes and operator.attributes[name](value):
            attributes[name] = value
        elif name in operator.attributes or value != operator.fixed_attributes[name]:
            raise NoGradientsError(f"{name}={value!r} is not implemented for the ONNX operator {node.op_type}")
    return attributes


def _read_value(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode()
    return data_types.read_tensor(value) if isinstance(value, onnx.TensorProto) else value
