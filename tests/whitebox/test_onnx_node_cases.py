"""Each operator reproduces the node test cases of the `onnx` package, or raises `NoGradientsError`."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from blindprobe.errors import NoGradientsError
from blindprobe.whitebox.onnx_graph import OnnxGraph
from blindprobe.whitebox.onnx_operators.registry import OPERATORS

pytestmark = pytest.mark.slow

# The graph computes in float32, so it cannot reproduce the rounding of narrower types.
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
DEFAULT_TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def cases_by_operator():
    """Return the single-node test cases whose inputs are all tensors, keyed by operator name."""
    with warnings.catch_warnings(action="ignore"):  # some cases overflow intentionally
        cases = collect_testcases()
    grouped_cases = defaultdict(list)
    for case in cases:
        graph = case.model.graph
        if len(graph.node) == 1 and all(value.type.HasField("tensor_type") for value in graph.input):
            grouped_cases[graph.node[0].op_type].append(case)
    return grouped_cases


def convert_to_proto(value, name):
    proto = onnx.TensorProto()
    proto.CopyFrom(value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value)))
    proto.name = name
    return proto


def run_case(case, path):
    """Yield (actual, expected) for each supported graph output. The inputs are stored as initializers."""
    ((inputs, outputs),) = case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    graph.initializer.extend(map(convert_to_proto, inputs, [value.name for value in graph.input], strict=True))
    onnx.save(model, path)
    for output, expected_output in zip(graph.output, outputs, strict=True):
        try:
            actual_output = OnnxGraph(path, "unused", output.name)(None)
        except NoGradientsError:
            continue
        yield actual_output.numpy(), onnx.numpy_helper.to_array(convert_to_proto(expected_output, output.name))


def are_outputs_close(actual_output, expected_output):
    if actual_output.shape != expected_output.shape:
        return False
    tolerance = TOLERANCES.get(expected_output.dtype.name, DEFAULT_TOLERANCE)
    return np.allclose(
        actual_output, expected_output.astype(np.float64), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_operator_matches_or_rejects_each_node_case(tmp_path, cases_by_operator, name):
    comparisons = [
        (case.name, are_outputs_close(actual_output, expected_output))
        for case in cases_by_operator[name]
        for actual_output, expected_output in run_case(case, tmp_path / "case.onnx")
    ]
    assert comparisons, f"every node case of operator {name} raised NoGradientsError"
    assert [case_name for case_name, is_match in comparisons if not is_match] == []


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_allow_list_contains_only_attributes_of_the_schema(name):
    operator = OPERATORS[name]
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.name == name]
    schema_attributes = {attribute for schema in schemas for attribute in schema.attributes}
    assert {*operator.attributes, *operator.fixed_attributes, *operator.ignored_attributes} <= schema_attributes
