import onnx
import onnx.parser
import pytest
import torch
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, open_test_victim, query_scores

from blindprobe import UsageError
from blindprobe.errors import VictimError

pytestmark = pytest.mark.slow

IMAGES = make_noise(2, 4, 4, 3)
TOP_K_NODE = "values, indices = TopK(means, k)"


@pytest.fixture
def open_graph(tmp_path):
    def open_graph(outputs, nodes):
        source = f"""
            <ir_version: 9, opset_import: ["" : 17]>
            graph (float[N, 3, 4, 4] x) => ({outputs}) <int64[1] k = {{3}}, float percent = {{100}}> {{
                means = ReduceMean<axes = [2, 3], keepdims = 0>(x)
                {nodes}
            }}
        """
        onnx.save(onnx.parser.parse_model(source), tmp_path / "model.onnx")
        return open_test_victim(tmp_path / "model.onnx", **IDENTITY_PREPROCESSING)

    return open_graph


@pytest.mark.parametrize(
    ("outputs", "nodes", "operator"),
    [
        ("float[N, 3] y", f"{TOP_K_NODE} p = Softmax(values) y = Mul(percent, p)", "TopK"),
        ("float[N, 3] y", f"{TOP_K_NODE} y = GatherElements<axis = 1>(means, indices)", "TopK"),
        ("float[N, 3] y", f"{TOP_K_NODE} y = Cast<to = 1>(indices)", "TopK"),
        (
            "int64[N, 1] label, float[N, 1] y",
            "label = ArgMax<axis = 1>(means) y = ReduceMax<axes = [1]>(means)",
            "ReduceMax",
        ),
    ],
)
def test_sorted_or_selected_scores_are_rejected(open_graph, outputs, nodes, operator):
    with pytest.raises(UsageError, match=rf"'y' of .* comes from {operator}"):
        open_graph(outputs, nodes)


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("float[N, 3] values, float[N, 3] logits", f"{TOP_K_NODE} logits = Identity(means)"),
        ("float[N, 3] y", f"{TOP_K_NODE} y = ScatterElements<axis = 1>(means, indices, values)"),
        (
            "int64[N, 1] label, float[N, 3] y",
            "label = ArgMax<axis = 1>(means) top = ReduceMax<axes = [1]>(means) y = Sub(means, top)",
        ),
    ],
)
def test_scores_by_class_are_read_from_a_graph_that_also_ranks(open_graph, outputs, nodes):
    scores, expected_scores = query_scores(open_graph(outputs, nodes), IMAGES), IMAGES.mean(axis=(1, 2)) / 255
    assert scores - scores[:, :1] == pytest.approx(expected_scores - expected_scores[:, :1], abs=1e-5)


def test_ranked_indices_are_read_as_labels(open_graph):
    (response,) = open_graph("int64[N, 3] indices", TOP_K_NODE).query_images(IMAGES[:1])
    assert list(map(int, response.labels)) == list((-IMAGES[0].mean(axis=(0, 1))).argsort())


@pytest.mark.parametrize("pack_outputs", [lambda scores: scores.topk(2), lambda scores: {"out": scores, "aux": scores}])
def test_module_with_several_outputs_is_rejected_with_a_hint(pack_outputs):
    class Classifier(torch.nn.Module):
        def forward(self, images):
            return pack_outputs(images.mean(dim=(2, 3)))

    with pytest.raises(UsageError, match="Wrap it in a module"):
        open_test_victim(Classifier(), size="4", **IDENTITY_PREPROCESSING)


def test_function_with_several_outputs_is_rejected_with_a_hint():
    with pytest.raises(VictimError, match="Return only the scores"):
        open_test_victim(lambda images: (images.mean(axis=(1, 2)), images)).query_images(IMAGES[:1])
