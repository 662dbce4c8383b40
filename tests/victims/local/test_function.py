import numpy as np
import pytest
from support.victim_helpers import make_noise, open_test_victim

import blindprobe
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.inference import CleanResponse, SchemaHints, infer_schema

IMAGES = make_noise(2, 8, 8, 3)
WEIGHTS = np.random.default_rng(0).normal(size=(8 * 8 * 3, 3))


def query_constant_output(output, **options):
    return open_test_victim(lambda images: output, **options).query_images(IMAGES)


def compute_logits(images):
    return (images.reshape(len(images), -1) / 255 - 0.5) @ WEIGHTS


def compute_softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("output", "expected_labels", "expected_scores"),
    [
        (np.array([[1.0, 2.0, 3.0]] * 2), None, [1, 2, 3]),
        ([[1.0, 2.0, 3.0]] * 2, None, [1, 2, 3]),
        ([np.float32([1, 2, 3])] * 2, None, [1, 2, 3]),
        (np.array([0.25, 0.5]), None, [0.25]),
        (np.array([[0.25], [0.5]]), None, [0.25]),
        ([0.25, 0.5], None, [0.25]),
        ([[{"label": "a", "score": 0.25}, {"label": "b", "score": 0.5}]] * 2, ("b", "a"), [0.5, 0.25]),
        ([{"a": 0.5, "b": np.float32(0.5)}] * 2, ("a", "b"), [0.5, 0.5]),
        ([["b", "a"]] * 2, ("b", "a"), None),
        (["a", "b"], ("a",), None),
        (np.array(["a", "b"]), ("a",), None),
        (np.array([7, 1]), ("7",), None),
        (np.array([[7, 1], [1, 7]]), ("7", "1"), None),
    ],
)
def test_every_output_format_is_parsed(output, expected_labels, expected_scores):
    first_response, _ = query_constant_output(output)
    assert first_response.labels == expected_labels
    assert (None if first_response.scores is None else first_response.scores.tolist()) == expected_scores


@pytest.mark.parametrize(
    ("output", "output_pattern"),
    [
        (np.zeros((3, 5)), r"\(3, 5\)"),
        (np.zeros((2, 5, 4)), r"\(2, 5, 4\)"),
        (np.zeros((2, 0)), r"\(2, 0\)"),
        (["a"], "list of length 1"),
        ("ab", "'ab'"),
        (None, "None"),
    ],
)
def test_shape_error_names_the_expected_and_the_actual_output(output, output_pattern):
    with pytest.raises(VictimError, match=rf"expected scores of shape \(2, classes\).*{output_pattern}"):
        query_constant_output(output)


def test_nan_fails_only_its_image():
    invalid_response, valid_response = query_constant_output(np.array([[np.nan, 1], [0, 1]]))
    assert "NaN" in str(invalid_response)
    assert valid_response.scores.tolist() == [0, 1]


def test_one_hot_integers_are_parsed_as_scores():
    responses = query_constant_output(np.array([[0, 0, 1], [1, 0, 0]]))
    schema = infer_schema([CleanResponse(response) for response in responses], [], SchemaHints())
    assert [schema.decode_response(response).top_label for response in responses] == ["2", "0"]


def test_function_may_modify_its_input_and_reuse_its_output_buffer():
    buffer = np.zeros((2, 2))

    def mutate_input_and_reuse_buffer(images):
        images[:] = 0
        buffer[:] += 1
        return buffer

    victim, images = open_test_victim(mutate_input_and_reuse_buffer), IMAGES.copy()
    first_responses = victim.query_images(images)
    victim.query_images(images)
    assert first_responses[0].scores.tolist() == [1, 1]
    assert (images == IMAGES).all()


def test_function_concurrency_defaults_to_one():
    assert open_test_victim(compute_logits).concurrency == 1
    assert open_test_victim(compute_logits, workers=3).concurrency == 3


@pytest.mark.parametrize(
    ("two_score_head", "single_score_head"),
    [
        (lambda logits: logits, lambda logits: logits[:, 1] - logits[:, 0]),
        (compute_softmax, lambda logits: compute_softmax(logits)[:, 1:]),
    ],
)
def test_single_score_output_is_equivalent_to_two_scores(two_score_head, single_score_head, tmp_path):
    def get_row_summaries(head, run_name):
        results = blindprobe.audit(
            lambda images: head(compute_logits(images)[:, :2]),
            make_noise(4, 8, 8, 3),
            tmp_path / run_name,
            attack="square",
            eps="32/255",
            budget=60,
        )
        return [(row.status, row.queries, row.final_label) for row in results.rows]

    expected_summaries = get_row_summaries(lambda logits: logits, "logits")
    assert get_row_summaries(single_score_head, "one") == get_row_summaries(two_score_head, "two") == expected_summaries
    assert any(status == "broken" for status, _, _ in expected_summaries)


@pytest.mark.parametrize(
    "model",
    [
        compute_logits,
        lambda images: [("Cat", "dog", "EEL")[class_index] for class_index in compute_logits(images).argmax(1)],
        lambda images: compute_logits(images).argmax(1),
    ],
    ids=["scores", "names", "indices"],
)
def test_class_names_apply_to_scores_names_and_indices(model, tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog\neel\n")
    images = make_noise(6, 8, 8, 3)
    names = np.array(["cat", "dog", "eel"])[compute_logits(images).argmax(1)]
    np.savez(tmp_path / "data.npz", images=images, labels=names)
    results = blindprobe.audit(
        model, tmp_path / "data.npz", tmp_path / "run", classes=tmp_path / "names.txt", attack="rays", budget=20
    )
    assert sorted(row.clean_label for row in results.rows) == sorted(names)
    assert not any(row.status == "already_wrong" for row in results.rows)


def test_wrong_class_count_is_rejected(tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    with pytest.raises(UsageError, match="2 names, but the model has 3 classes"):
        blindprobe.audit(compute_logits, IMAGES, tmp_path / "run", classes=tmp_path / "names.txt")


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        (compute_logits, {"pixels": "float"}, "--pixels float requires a torch or ONNX"),
        (compute_logits, {"mean": "0.5"}, "--mean applies only to torch modules"),
        (compute_logits, {"weights": "a.pt"}, "--weights a.pt applies only to"),
        (compute_logits, {"device": "cuda:99"}, "--device cuda:99 is not available"),
        (compute_logits, {"workers": 0}, "--workers must be"),
        (compute_logits, {"size": "big"}, "HEIGHTxWIDTH"),
        (compute_logits, {"size": "99999"}, "from 1 to 4096"),
        (compute_logits, {"resize": "256"}, "requires --size"),
        (compute_logits, {"resize": "20", "size": "32"}, "smaller than the crop"),
        (dict, {}, "is a class"),
        ("model.pth", {}, "no such file: model.pth"),
        ("missing.onnx", {}, "no such file"),
        ("timm:", {}, "lacks a model name"),
    ],
)
def test_invalid_option_error_names_the_cause(source, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(source, **options)


def test_error_omits_a_mistyped_url():
    with pytest.raises(UsageError, match="unknown kind of TARGET") as error_info:
        open_test_victim("htps://127.0.0.1/?key=secret")
    assert "secret" not in str(error_info.value)


def test_missing_extra_error_names_the_install_command(monkeypatch):
    monkeypatch.setattr("blindprobe.extras.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r'pip install "\.\[torch\]"'):
        open_test_victim("timm:resnet18")
