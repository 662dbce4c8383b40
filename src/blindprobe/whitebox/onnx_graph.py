"""Convert an ONNX file to a differentiable torch module."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import torch

from blindprobe.devices import is_out_of_memory
from blindprobe.errors import NoGradientsError, summarize_error
from blindprobe.whitebox.onnx_operators.data_types import read_tensor
from blindprobe.whitebox.onnx_operators.registry import STANDARD_DOMAINS, bind_node


@dataclass(frozen=True)
class _BoundNode:
    operator_name: str
    operator: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]


class OnnxGraph(torch.nn.Module):  # type: ignore[misc]
    """Computes in float32 for all floating-point types. Callers must validate its output against ONNX Runtime."""

    def __init__(self, path: Path, input_name: str, output_name: str) -> None:
        super().__init__()
        model = onnx.load(path)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        opset = max(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
        self._input_name, self._output_name = input_name, output_name
        nodes = _find_required_nodes(output_name, model.graph.node)
        used_names = {output_name, *(name for node in nodes for name in node.input if name)}
        initializers = (tensor for tensor in model.graph.initializer if tensor.name in used_names)
        self._constants = {tensor.name: read_tensor(tensor) for tensor in initializers} | {"": None}
        self._nodes: list[_BoundNode] = []
        for node in nodes:
            bound_node = _BoundNode(
                node.op_type, bind_node(node, opset, used_names), list(node.input), list(node.output)
            )
            if all(name in self._constants for name in bound_node.inputs):
                _run_node(bound_node, self._constants)
            else:
                self._nodes.append(bound_node)
        self._last_consumers = {name: bound_node for bound_node in self._nodes for name in bound_node.inputs}

    def forward(self, inputs: Any) -> Any:
        values = self._constants | {self._input_name: inputs}
        for bound_node in self._nodes:
            _run_node(bound_node, values)
            for name in set(bound_node.inputs):
                if self._last_consumers[name] is bound_node:
                    del values[name]
        return values[self._output_name]


def _run_node(bound_node: _BoundNode, values: dict[str, Any]) -> None:
    try:
        results = bound_node.operator(*(values[name] for name in bound_node.inputs))
    except Exception as error:
        if is_out_of_memory(error):  # the caller retries with a smaller batch
            raise
        raise NoGradientsError(
            f"the ONNX operator {bound_node.operator_name} failed in torch ({summarize_error(error)})"
        ) from error
    values.update(zip(bound_node.outputs, results if isinstance(results, tuple) else [results], strict=False))


def _find_required_nodes(output_name: str, nodes: Any) -> list[Any]:
    """Return the nodes that `output_name` depends on. Other outputs often use non-differentiable operators."""
    required_names, required_nodes = {output_name}, []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(name for name in node.input if name)
            required_nodes.append(node)
    return required_nodes[::-1]
