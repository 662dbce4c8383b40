import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, make_noise_image, open_test_victim, query_scores

from blindprobe.cli.app import run_cli
from blindprobe.errors import UsageError
from blindprobe.victims.local import onnx_sessions

IMAGES = make_noise(5, 6, 8, 3)
UNIT_RANGE_OPTIONS = {"mean": "0", "std": "1", "input_range": "0,1"}


@pytest.fixture
def save_identity_model(tmp_path):
    """A function that saves an ONNX model whose scores are its flattened input times `weight`."""

    def save_model(shape, input_type=TensorProto.FLOAT, weight=1.0, metadata=None, outputs=("y",), **save_options):
        nodes = [
            helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("Flatten", ["floats"], ["flat"]),
            *(helper.make_node("Mul", ["flat", "weight"], [name]) for name in outputs),
        ]
        graph = helper.make_graph(
            nodes,
            "identity",
            [helper.make_tensor_value_info("x", input_type, shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(np.float32([weight]), "weight")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "model.onnx", **save_options)
        return str(tmp_path / "model.onnx")

    return save_model


def flatten_channels_first(pixels):
    return pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)


@pytest.mark.parametrize(
    ("shape", "options", "expected_scores"),
    [
        (["n", 3, 6, 8], UNIT_RANGE_OPTIONS, flatten_channels_first(IMAGES / 255)),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"input_range": "0-255"}, flatten_channels_first(IMAGES)),
        ([4, 3, 6, 8], UNIT_RANGE_OPTIONS | {"input_range": "-1..1"}, flatten_channels_first(IMAGES / 127.5 - 1)),
        (["n", 6, 8, 3], UNIT_RANGE_OPTIONS, IMAGES.reshape(5, -1) / 255),
        (
            ["n", 3, "h", "w"],
            {"mean": "[104, 117, 123]", "std": "1 2 4", "input_range": "0,255", "bgr": True},
            flatten_channels_first((IMAGES[..., ::-1] - [104, 117, 123]) / [1, 2, 4]),
        ),
    ],
)
def test_pixels_are_normalized_once(save_identity_model, shape, options, expected_scores):
    victim = open_test_victim(save_identity_model(shape), **options)
    np.testing.assert_allclose(query_scores(victim, IMAGES), expected_scores, atol=1e-4)
    np.testing.assert_allclose(query_scores(victim, IMAGES / np.float32(255)), expected_scores, atol=1e-4)


def test_uint8_input_implies_the_range_and_rejects_floats(save_identity_model):
    path = save_identity_model(["n", 6, 8, 3], TensorProto.UINT8)
    assert (query_scores(open_test_victim(path), IMAGES) == IMAGES.reshape(5, -1)).all()
    with pytest.raises(UsageError, match="8-bit"):
        open_test_victim(path, pixels="float")


def test_input_shape_determines_the_size_and_the_channels(save_identity_model):
    assert open_test_victim(save_identity_model([1, 1, 6, 8]), **UNIT_RANGE_OPTIONS).info.geometry.create_frame(
        make_noise_image()
    ).shape == (6, 8, 1)


def test_normalizing_transform_keeps_the_input_size(save_identity_model):
    victim = open_test_victim(save_identity_model([1, 6, 8, 3]), transform=lambda image: np.float32(image) / 127.5 - 1)
    assert victim.info.geometry.size == (6, 8)
    np.testing.assert_allclose(query_scores(victim, IMAGES), IMAGES.reshape(5, -1) / 127.5 - 1, atol=1e-5)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_single_caller_of_a_slow_model_gets_a_multi_threaded_session_with_equal_scores(
    save_identity_model, monkeypatch, worker_count
):
    monkeypatch.setattr(onnx_sessions, "SLOW_CALL_SECONDS", -1)
    victim = open_test_victim(save_identity_model([1, 3, 6, 8]), workers=worker_count, **UNIT_RANGE_OPTIONS)
    assert len({query_scores(victim, IMAGES).tobytes() for _ in range(onnx_sessions.MIN_SEQUENTIAL_CALLS)}) == 1
    assert (victim.runtime.sessions.multi_threaded_session is not None) == (worker_count > 1)


def test_cli_accepts_a_negative_input_range(save_identity_model, tmp_path, capsys):
    make_noise_image().save(tmp_path / "a.png")
    arguments = ["--input-range", "-1,1", "--mean", "0", "--std", "1", "--budget", "2", "--out", str(tmp_path / "run")]
    arguments += ["--scores", "logits"]  # 144 unnamed outputs would otherwise be rejected as an embedding
    assert run_cli(["audit", save_identity_model([1, 3, 6, 8]), str(tmp_path / "a.png"), *arguments]) == 0
    assert "range -1,1" in "".join(capsys.readouterr())


def test_metadata_sets_the_normalization_and_class_names(save_identity_model):
    metadata = {"Image.NominalPixelRange": "Normalized_0_1", "Image.BitmapPixelFormat": "Bgr8", "names": "{0: 'cat'}"}
    victim = open_test_victim(save_identity_model([1, 3, 6, 8], metadata=metadata))
    np.testing.assert_allclose(query_scores(victim, IMAGES), flatten_channels_first(IMAGES[..., ::-1] / 255), atol=1e-6)
    assert victim.info.class_names.resolve_label("cat") == "0"


@pytest.mark.parametrize(
    ("shape", "options", "expected_message"),
    [
        ([1, 3, 6, 8], {}, r"Pass --mean .*--std .*--input-range [^-]*$"),
        ([1, 3, 3, 3], UNIT_RANGE_OPTIONS, "Pass --layout"),
        ([1, 6, 8, 3], IDENTITY_PREPROCESSING, "expected nhwc"),
        (
            [1, 3, 6, 8],
            UNIT_RANGE_OPTIONS | {"size": "32"},
            "takes inputs of 3x6x8, but the preprocessing produces 3x32x32",
        ),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"mean": "124,116,104"}, "same scale"),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"mean": "0,5"}, "2 values"),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"mean": "nan"}, "must be comma-separated numbers"),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"std": "0"}, "above 0"),
        ([1, 3, 6, 8], UNIT_RANGE_OPTIONS | {"input_range": "255"}, "LOW,HIGH"),
        ([1, 4, 6, 8], UNIT_RANGE_OPTIONS, r"1 \(greyscale\) or 3 \(RGB\)"),
        ([1, 48], UNIT_RANGE_OPTIONS, "one batch of float or uint8 images"),
    ],
)
def test_incomplete_or_invalid_preprocessing_is_rejected(save_identity_model, shape, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(save_identity_model(shape), **options)


def test_score_output_is_selected_by_name(save_identity_model):
    assert query_scores(
        open_test_victim(save_identity_model([1, 3, 6, 8], outputs=("a", "logits")), **UNIT_RANGE_OPTIONS), IMAGES
    ).shape == (
        5,
        144,
    )
    with pytest.raises(UsageError, match=r"several outputs \(a, b\)"):
        open_test_victim(save_identity_model([1, 3, 6, 8], outputs=("a", "b")), **UNIT_RANGE_OPTIONS)


@pytest.mark.parametrize("weights_filename", ["weights.bin", "w" * 200])
def test_identity_includes_external_weights(save_identity_model, tmp_path, weights_filename):
    path = save_identity_model([1, 3, 6, 8], save_as_external_data=True, location=weights_filename, size_threshold=0)
    original_identity = open_test_victim(path, **UNIT_RANGE_OPTIONS).info.identity
    (tmp_path / weights_filename).write_bytes(np.float32(2).tobytes())
    assert open_test_victim(path, **UNIT_RANGE_OPTIONS).info.identity["weights"] != original_identity["weights"]


def test_invalid_onnx_file_is_rejected(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match="cannot load"):
        open_test_victim(tmp_path / "model.onnx", **UNIT_RANGE_OPTIONS)
