"""Detect an ONNX output that is indexed by rank and not by class, without the onnx package."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Field numbers of ModelProto, GraphProto and NodeProto in onnx.proto.
_GRAPH_FIELD, _NODE_FIELD = 7, 1
_INPUT_FIELD, _OUTPUT_FIELD, _OPERATOR_FIELD = 1, 2, 4
# Wire types of protobuf.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTE_COUNTS = {1: 8, 5: 4}

# The output of these operators is indexed by rank if their first input is.
_FIRST_INPUT_OPERATORS = {
    *("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Softmax", "LogSoftmax", "Sigmoid", "Exp", "Log", "Neg", "Round", "Floor", "Clip", "Relu", "Sub", "Div", "Pow"),
}
# The output of these operators is indexed by rank if any input is.
_ANY_INPUT_OPERATORS = {"Add", "Mul", "Concat", "Gather", "GatherElements", "GatherND"}


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]


def find_ranking_operator(path: Path, output_name: str) -> str | None:
    """Return the operator, such as TopK, that sorts or selects the values of `output_name`, if there is one."""
    nodes = list(_read_nodes(path))
    producers = {name: node for node in nodes for name in node.outputs}
    # The maximum of one of these tensors is the confidence of the predicted class.
    score_names = {node.inputs[0] for node in nodes if node.operator == "ArgMax"}
    score_names |= {node.outputs[0] for node in nodes if node.operator in ("Softmax", "LogSoftmax")}
    pending_names = [output_name]
    while pending_names:
        node = producers.pop(pending_names.pop(), None)
        if node is None:
            continue
        if node.operator in ("TopK", "ArgMax") or (node.operator == "ReduceMax" and node.inputs[0] in score_names):
            return node.operator
        if node.operator in _FIRST_INPUT_OPERATORS:
            pending_names.append(node.inputs[0])
        elif node.operator in _ANY_INPUT_OPERATORS:
            pending_names += node.inputs
    return None


def _read_nodes(path: Path) -> Iterator[_Node]:
    for graph in _read_fields(memoryview(path.read_bytes()))[_GRAPH_FIELD]:
        for node in _read_fields(graph)[_NODE_FIELD]:
            fields = _read_fields(node)
            operators, inputs, outputs = (
                [str(value, "utf-8", "replace") for value in fields[field_number]]
                for field_number in (_OPERATOR_FIELD, _INPUT_FIELD, _OUTPUT_FIELD)
            )
            yield _Node(operators[0], inputs, outputs)


def _read_fields(message: memoryview) -> defaultdict[int, list[memoryview]]:
    """Return the length-delimited fields of a valid protobuf `message`, by field number."""
    fields = defaultdict(list)
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, offset = _read_varint(message, offset)
            fields[field_number].append(message[offset : offset + length])
            offset += length
        elif wire_type == _VARINT:
            _, offset = _read_varint(message, offset)
        else:
            offset += _FIXED_BYTE_COUNTS[wire_type]
    return fields


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = shift = 0
    while True:
        byte = message[offset]
        value |= (byte & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
        if byte < 0x80:
            return value, offset
