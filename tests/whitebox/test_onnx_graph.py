"""Compare each operator with ONNX Runtime, and run the white-box attack on complete ONNX files."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_node, make_tensor_value_info
from support.models import SHAPE, make_image
from support.victim_helpers import IDENTITY_PREPROCESSING, open_test_victim

from blindprobe.errors import NoGradientsError
from blindprobe.testing.toy import GRAY, get_class_patterns
from blindprobe.threat.ball import Ball
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.whitebox.gradient_attack import WhiteBoxTask, open_gradient_attack
from blindprobe.whitebox.onnx_graph import OnnxGraph
from blindprobe.whitebox.onnx_operators.definition import Operator
from blindprobe.whitebox.onnx_operators.registry import OPERATORS

pytestmark = pytest.mark.slow

FLOAT, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8
RNG = np.random.default_rng(0)
INPUT_TENSOR = RNG.normal(size=(2, 4, 7, 6)).astype(np.float32)
THREAT_MODEL = ThreatModel(Ball("linf", 8 / 255))


def make_random_floats(*shape):
    return RNG.uniform(0.2, 1, shape).astype(np.float32)


def make_ints(*values):
    return np.array(values, np.int64)


def make_node_spec(operator, *constants, **attributes):
    """Describe a node that reads the previous output, then `constants`: "x" is the graph input, and None is absent."""
    return operator, constants, attributes


def write_model(path, chain, opset=20, input_type=FLOAT, shape=INPUT_TENSOR.shape, batch_size=None):
    nodes, constants, previous_output = [], [], "x"
    for index, (operator, inputs, attributes) in enumerate(chain):
        input_names = [previous_output]
        for value in inputs:
            if value is None or isinstance(value, str):
                input_names.append(value or "")
            else:
                constants.append(onnx.numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
                input_names.append(constants[-1].name)
        previous_output = "y" if index == len(chain) - 1 else f"v{index}"
        outputs = [f"unused{index}", previous_output] if operator == "Split" else [previous_output]
        nodes.append(make_node(operator, input_names, outputs, **attributes))
    graph_interface = (
        [make_tensor_value_info("x", input_type, [batch_size, *shape[1:]])],
        [make_tensor_value_info("y", FLOAT, None)],
    )
    graph = onnx.helper.make_graph(nodes, "test", *graph_interface, constants)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10), path)
    return path


UNARY_OPERATORS = "Abs Ceil Celu Cos Dropout Elu Erf Exp Flatten Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid"
UNARY_OPERATORS += (
    " HardSwish Identity LeakyRelu LogSoftmax Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax"
)
UNARY_OPERATORS += " Softplus Tanh Transpose ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum"
FLOAT_CAST_NODE = make_node_spec("Cast", to=FLOAT)
POOLING_ATTRIBUTES = {"kernel_shape": [3, 2], "strides": [2, 2]}
NODE_CHAINS = [
    *([make_node_spec(name)] for name in UNARY_OPERATORS.split()),
    *(
        [make_node_spec(name, make_random_floats(4, 1, 1))]
        for name in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu", "CastLike"]
    ),
    *(
        [make_node_spec(name, make_random_floats(6)), FLOAT_CAST_NODE]
        for name in ["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"]
    ),
    [
        make_node_spec("Abs"),
        make_node_spec("Sqrt"),
        make_node_spec("Log"),
        make_node_spec("Pow", np.float32(2)),
        make_node_spec("Mean", "x"),
    ],
    [
        make_node_spec("Less", make_random_floats(6)),
        make_node_spec("Not"),
        make_node_spec("Or", make_random_floats(6) > 0.7),
        make_node_spec("And", make_random_floats(7, 1) > 0.4),
        FLOAT_CAST_NODE,
    ],
    [make_node_spec("Less", make_random_floats(6)), make_node_spec("Where", "x", make_random_floats(1))],
    [
        make_node_spec(
            "Conv",
            make_random_floats(6, 2, 3, 3),
            make_random_floats(6),
            group=2,
            pads=[1, 2, 1, 2],
            dilations=[1, 2],
            strides=[2, 1],
        )
    ],
    [make_node_spec("Conv", make_random_floats(6, 4, 3, 3), pads=[0, 2, 1, 0])],
    [make_node_spec("Conv", make_random_floats(6, 4, 2, 3), auto_pad="SAME_UPPER", strides=[2, 2])],
    [make_node_spec("Conv", make_random_floats(6, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2])],
    [
        make_node_spec("Reshape", make_ints(0, 4, -1)),
        make_node_spec("Conv", make_random_floats(2, 4, 3), pads=[1, 1], strides=[2], dilations=[1]),
    ],
    [make_node_spec("Reshape", make_ints(0, 4, -1)), make_node_spec("Conv", make_random_floats(2, 4, 3))],
    [make_node_spec("MaxPool", pads=[1, 1, 1, 1], ceil_mode=1, **POOLING_ATTRIBUTES)],
    [make_node_spec("MaxPool", auto_pad="SAME_UPPER", kernel_shape=[3, 3], strides=[2, 2])],
    [make_node_spec("MaxPool", pads=[2, 0, 2, 0], **POOLING_ATTRIBUTES)],
    [make_node_spec("AveragePool", pads=[1, 1, 1, 1], **POOLING_ATTRIBUTES)],
    [make_node_spec("AveragePool", pads=[1, 1, 1, 1], count_include_pad=1, **POOLING_ATTRIBUTES)],
    [make_node_spec("AveragePool", pads=[0, 0, 2, 1], **POOLING_ATTRIBUTES)],
    [make_node_spec("AveragePool", pads=[0, 0, 2, 1], count_include_pad=1, **POOLING_ATTRIBUTES)],
    [make_node_spec("Resize", None, np.float32([1, 1, 2, 2]), mode="nearest")],
    [make_node_spec("Resize", None, None, make_ints(2, 4, 10, 9), mode="linear")],
    [
        make_node_spec(
            "Resize", None, None, make_ints(2, 4, 5, 9), mode="cubic", coordinate_transformation_mode="align_corners"
        )
    ],
    [
        make_node_spec(
            "BatchNormalization",
            make_random_floats(4),
            make_random_floats(4),
            make_random_floats(4),
            make_random_floats(4),
            epsilon=0.1,
            momentum=0.5,
        )
    ],
    [make_node_spec("InstanceNormalization", make_random_floats(4), make_random_floats(4), epsilon=0.1)],
    [make_node_spec("LayerNormalization", make_random_floats(7, 6), make_random_floats(7, 6), axis=2)],
    [make_node_spec("LRN", size=3, alpha=0.5)],
    [
        make_node_spec("Flatten", axis=3),
        make_node_spec("Gemm", make_random_floats(5, 6), make_random_floats(5), transB=1, alpha=2.0, beta=0.5),
    ],
    [
        make_node_spec("Flatten"),
        make_node_spec("Gemm", make_random_floats(2, 3), transA=1),
        make_node_spec("MatMul", make_random_floats(3, 2)),
    ],
    [make_node_spec("Einsum", make_random_floats(6, 2), equation="nchw,wk->nck")],
    [
        make_node_spec("Clip", None, np.float32(0.5)),
        make_node_spec("Gelu", approximate="tanh"),
        make_node_spec("HardSigmoid", alpha=2.0, beta=0.3),
    ],
    [
        make_node_spec("ReduceMean", make_ints(-1, 2), keepdims=0),
        make_node_spec("Unsqueeze", make_ints(-1, 1)),
        make_node_spec("Squeeze", make_ints(1)),
    ],
    [make_node_spec("ReduceProd", make_ints(1))],
    [make_node_spec("ReduceProd", make_ints(0, -1), keepdims=0)],
    [make_node_spec("Selu", alpha=2.0, gamma=3.0)],
    [make_node_spec("Pad", make_ints(0, 1, 0, 0, 0, 2, 0, 1), mode="edge")],
    [make_node_spec("MaxPool", pads=[0, 1, 2, 0], ceil_mode=1, dilations=[2, 1], **POOLING_ATTRIBUTES)],
    [make_node_spec("AveragePool", pads=[1, 0, 0, 1], ceil_mode=1, kernel_shape=[3, 3], strides=[2, 3])],
    [make_node_spec("Mul", np.float32(30)), make_node_spec("Cast", to=onnx.TensorProto.INT8), FLOAT_CAST_NODE],
    [
        make_node_spec("QuantizeLinear", np.float32(0.01), np.uint8(99)),
        make_node_spec("DequantizeLinear", np.float32(0.01), np.uint8(99)),
    ],
    [
        make_node_spec("QuantizeLinear", make_random_floats(4), np.int8([1, 2, 3, 4])),
        make_node_spec("DequantizeLinear", make_random_floats(4)),
    ],
    [
        make_node_spec("Concat", "x", axis=-1),
        make_node_spec("Split", axis=1, num_outputs=2),
        make_node_spec("Split", make_ints(2, 5), axis=2),
    ],
    [make_node_spec("Slice", make_ints(1, -1), make_ints(2**62, -(2**62)), make_ints(1, -1), make_ints(1, -2))],
    [
        make_node_spec("Gather", make_ints(2, -1), axis=1),
        make_node_spec("Gather", np.int64(1), axis=-1),
        make_node_spec("Tile", make_ints(1, 2, 3)),
    ],
    [make_node_spec("GatherND", np.int64([[1, 2], [0, 3]])), make_node_spec("Transpose", perm=[1, 2, 0])],
    [
        make_node_spec("Pad", make_ints(0, 1, 2, 0, 0, 0, 1, 3), np.float32(5)),
        make_node_spec("Expand", make_ints(2, 1, 1, 1, 1)),
    ],
    [make_node_spec("Pad", make_ints(0, 0, 2, 1, 0, 0, 1, 3), mode="reflect")],
    [make_node_spec("Pad", make_ints(1, 2), None, make_ints(-1), mode="edge")],
    [
        make_node_spec("Shape", start=1),
        make_node_spec("Div", make_ints(-3)),
        make_node_spec("Mod", make_ints(3)),
        FLOAT_CAST_NODE,
    ],
    [
        make_node_spec("Shape"),
        make_node_spec("ConstantOfShape", value=onnx.numpy_helper.from_array(make_random_floats(1))),
    ],
    [
        make_node_spec("Shape"),
        make_node_spec("Gather", np.int64(0)),
        make_node_spec("Range", np.int64(9), np.int64(3)),
        FLOAT_CAST_NODE,
    ],
]
LEGACY_NODE_CHAINS = [
    [make_node_spec("Softmax"), make_node_spec("Clip", min=0.005, max=0.01)],
    [
        make_node_spec("Pad", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=3.0),
        make_node_spec("Slice", starts=[1], ends=[-1], axes=[2]),
    ],
    [
        make_node_spec("ReduceMean", axes=[2, 3]),
        make_node_spec("Squeeze", axes=[2, 3]),
        make_node_spec("Unsqueeze", axes=[0]),
    ],
    [make_node_spec("Split", axis=1, split=[1, 3]), make_node_spec("Dropout", ratio=0.5)],
]
OPERATOR_CASES = [
    *((20, chain) for chain in NODE_CHAINS),
    *((9, chain) for chain in LEGACY_NODE_CHAINS),
    (21, [make_node_spec("GroupNormalization", make_random_floats(4), make_random_floats(4), num_groups=2)]),
    (23, [make_node_spec("Attention", "x", "x", make_random_floats(7, 7), scale=0.3)]),
    (
        23,
        [
            make_node_spec("Reshape", make_ints(2, 28, 6)),
            make_node_spec("Attention", *[make_random_floats(2, 5, 6)] * 2, q_num_heads=2, kv_num_heads=2),
        ],
    ),
    (24, [make_node_spec("Swish", alpha=2.0)]),
]


@pytest.mark.parametrize(
    ("opset", "chain"), OPERATOR_CASES, ids=[f"{opset}-{chain[0][0]}" for opset, chain in OPERATOR_CASES]
)
def test_operator_output_matches_onnx_runtime(tmp_path, opset, chain):
    path = write_model(tmp_path / "model.onnx", chain, opset)
    (expected_output,) = onnxruntime.InferenceSession(path).run(None, {"x": INPUT_TENSOR})
    np.testing.assert_allclose(
        OnnxGraph(path, "x", "y")(torch.tensor(INPUT_TENSOR)), expected_output, 1e-4, 1e-4, strict=True
    )


def open_classifier(tmp_path, *preprocessing_nodes, input_type=FLOAT, batch_size=None, flat_shape=(0, -1)):
    """Open the toy model as an ONNX file, whose input is (N, H, W, C) in [0, 255]."""
    weights = (get_class_patterns(SHAPE).reshape(6, -1).T / np.prod(SHAPE)).astype(np.float32)
    chain = [
        *preprocessing_nodes,
        make_node_spec("Sub", np.float32(GRAY)),
        make_node_spec("Reshape", make_ints(*flat_shape)),
        make_node_spec("MatMul", weights),
    ]
    path = write_model(
        tmp_path / "model.onnx", chain, input_type=input_type, shape=(None, *SHAPE), batch_size=batch_size
    )
    return open_test_victim(str(path), **IDENTITY_PREPROCESSING | {"input_range": "0,255", "layout": "nhwc"})


def find_vulnerable_margins(victim, margins):
    objective = RankingObjective(np.arange(1, 6), np.array([0]))
    tasks = [
        WhiteBoxTask(make_image(0, margin), objective, lambda response: response.scores.argmax() != 0, str(margin))
        for margin in margins
    ]
    return {
        int(result.task.seed)
        for result in open_gradient_attack(victim, THREAT_MODEL).run_tasks(tasks)
        if result.image is not None
    }


@pytest.mark.parametrize(
    ("preprocessing_nodes", "options"),
    [
        ([], {}),
        ([], {"batch_size": 1, "flat_shape": (1, -1)}),
        ([], {"batch_size": 3, "flat_shape": (3, -1)}),
        ([FLOAT_CAST_NODE], {"input_type": UINT8}),
        (
            [
                make_node_spec("QuantizeLinear", np.float32(1), np.uint8(0)),
                make_node_spec("DequantizeLinear", np.float32(1)),
            ],
            {},
        ),
    ],
    ids=["any batch", "one image", "three images", "bytes", "quantised"],
)
def test_attack_on_an_onnx_file_succeeds_exactly_on_vulnerable_images(tmp_path, preprocessing_nodes, options):
    assert find_vulnerable_margins(open_classifier(tmp_path, *preprocessing_nodes, **options), [2, 5, 7, 9]) == {
        2,
        5,
        7,
    }


def test_reason_names_the_unsupported_operator(tmp_path):
    assert "operator Softsign" in open_gradient_attack(
        open_classifier(tmp_path, make_node_spec("Softsign")), THREAT_MODEL
    )


def test_conversion_with_different_scores_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", Operator(torch.neg))
    assert "scores differ" in open_gradient_attack(open_classifier(tmp_path, make_node_spec("Relu")), THREAT_MODEL)


INTERPOLATIONS = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1, "antialias": 1},
]
RESIZE_INPUTS = [
    *((None, np.float32([1, 1, *scales])) for scales in [(0.5, 0.5), (2, 1 / 3), (1.3, 0.7)]),
    *((None, None, make_ints(2, 4, *sizes)) for sizes in [(4, 3), (14, 4), (7, 9)]),
]


@pytest.mark.parametrize("interpolation", INTERPOLATIONS, ids=str)
def test_resize_samples_the_same_pixels_as_onnx_runtime(tmp_path, interpolation):
    transformations = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    for transformation, inputs in itertools.product(transformations, RESIZE_INPUTS):
        resize_node = make_node_spec("Resize", *inputs, coordinate_transformation_mode=transformation, **interpolation)
        path = write_model(tmp_path / "model.onnx", [resize_node])
        (expected_output,) = onnxruntime.InferenceSession(path).run(None, {"x": INPUT_TENSOR})
        actual_output = OnnxGraph(path, "x", "y")(torch.tensor(INPUT_TENSOR))
        np.testing.assert_allclose(actual_output, expected_output, 1e-4, 1e-4, strict=True, err_msg=str(resize_node))


@pytest.mark.parametrize(
    ("opset", "unsupported_node", "expected_text"),
    [
        (20, make_node_spec("Relu", future_attribute=1), "future_attribute"),
        (6, make_node_spec("Add", make_random_floats(4), broadcast=1, axis=1), "axis"),
        (20, make_node_spec("Gelu", approximate="sigmoid"), "approximate='sigmoid'"),
        (20, make_node_spec("GatherND", np.int64([[1], [0]]), batch_dims=1), "batch_dims=1"),
        (20, make_node_spec("LRN", size=4), "size=4"),
        (20, make_node_spec("Cast", to=onnx.TensorProto.FLOAT8E5M2), "to=19"),
        (10, make_node_spec("Resize", np.float32([1, 1, 2, 2])), "got 10"),
        (99, make_node_spec("Relu"), "got 99"),
    ],
)
def test_node_outside_the_allow_list_is_rejected(tmp_path, opset, unsupported_node, expected_text):
    with pytest.raises(NoGradientsError, match=expected_text):
        OnnxGraph(write_model(tmp_path / "model.onnx", [unsupported_node], opset), "x", "y")


def test_conversion_that_matches_only_on_smooth_images_is_rejected(tmp_path, monkeypatch):
    image_size = 128
    weights = RNG.normal(size=(3, 2)).astype(np.float32)
    chain = [
        make_node_spec("Identity"),
        make_node_spec("Mul", "x"),
        make_node_spec("ReduceMean", make_ints(2, 3), keepdims=0),
        make_node_spec("MatMul", weights),
    ]
    path = write_model(tmp_path / "model.onnx", chain, shape=(None, 3, image_size, image_size))
    victim = open_test_victim(str(path), **IDENTITY_PREPROCESSING)
    assert not isinstance(open_gradient_attack(victim, THREAT_MODEL), str)
    monkeypatch.setitem(OPERATORS, "Identity", Operator(lambda x: x.roll(1, 3)))
    assert "scores differ" in open_gradient_attack(victim, THREAT_MODEL)
