"""The Open Inference Protocol and TensorFlow Serving adapters, against mock servers."""

import base64
import json
import struct
import threading

import numpy as np
import pytest
from support.mock_server import MockResponse, compute_logits, decode_pixels, make_block_images

import blindprobe
from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import RunAborted, TransientError, UsageError, VictimError
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.remote.tensors import TENSOR_PLACEHOLDER, serialize_with_tensor

NORMALIZATION_OPTIONS = {"mean": "0.5,0.4,0.3", "std": "0.25", "input_range": "0,1"}
IMAGES = make_block_images(3)
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


def predict_logits(batch):
    """Return logits for image files, uint8 NHWC pixels, or NCHW/NHWC floats scaled by `NORMALIZATION_OPTIONS`."""
    if batch.dtype == object:
        batch = np.stack([decode_pixels(file_bytes) for file_bytes in batch.flat])
    elif batch.dtype != np.uint8:
        nhwc_batch = batch.transpose(0, 2, 3, 1) if batch.shape[1] == 3 else batch
        batch = (nhwc_batch * 0.25 + [0.5, 0.4, 0.3]) * 255
    return np.array([compute_logits(image) for image in batch], "<f4")


def build_oip_handler(
    shape=(-1, 3, 16, 16), datatype="FP32", extensions=(), outputs=("logits",), infer_response=None, name="triton"
):
    documents = {
        "/v2": {"name": name, "extensions": extensions},
        "/v2/models/m/config": {"max_batch_size": 2},
        "/v2/models/m": {
            "inputs": [{"name": "x", "datatype": datatype, "shape": shape}] if shape else None,
            "outputs": [{"name": output} for output in outputs],
        },
    }

    def handle_request(request):
        if request.method == "GET":
            return documents.get(request.path, MockResponse({"error": "unknown model"}, 404))
        if infer_response:
            return infer_response
        assert request.path == "/v2/models/m/infer"
        header_length = int(request.headers.get(JSON_LENGTH_HEADER, len(request.body)))
        (tensor_header,), tensor_bytes = (
            json.loads(request.body[:header_length])["inputs"],
            request.body[header_length:],
        )
        if tensor_header["datatype"] == "FP16" and name != "mlserver":
            if not tensor_bytes:
                return MockResponse({"error": "Receiving FP16 data via JSON is not supported."}, 400)
        else:
            assert bool(tensor_bytes) == ("binary_tensor_data" in extensions)
        dtype = {"FP16": "<f2", "FP32": "<f4", "UINT8": "u1", "BYTES": object}[tensor_header["datatype"]]
        if dtype is object:
            values = np.array(
                list(iterate_files(tensor_bytes) if tensor_bytes else map(base64.b64decode, tensor_header["data"])),
                object,
            )
        else:
            values = np.frombuffer(tensor_bytes, dtype) if tensor_bytes else np.array(tensor_header["data"], dtype)
        batch = values.reshape(tensor_header["shape"])
        if tensor_header["datatype"] == "UINT8" and batch.ndim < 3:
            batch = np.array([file_bytes.tobytes() for file_bytes in np.atleast_2d(batch)], object)
        scores = predict_logits(batch[None] if batch.ndim == 3 else batch)
        output = {"name": "logits", "datatype": "FP32", "shape": [*scores.shape, 1, 1]}
        if not tensor_bytes:
            return {"outputs": [output | {"data": scores.ravel().tolist()}]}
        json_header = json.dumps({"outputs": [output | {"parameters": {"binary_data_size": scores.nbytes}}]}).encode()
        return MockResponse(json_header + scores.tobytes(), headers={JSON_LENGTH_HEADER: len(json_header)})

    return handle_request


def iterate_files(tensor_bytes):
    while tensor_bytes:
        (size,) = struct.unpack_from("<I", tensor_bytes)
        yield tensor_bytes[4 : 4 + size]
        tensor_bytes = tensor_bytes[4 + size :]


def build_tf_serving_handler(shape=(-1, 16, 16, 3), dtype="DT_FLOAT", outputs=("logits",), predict_response=None):
    signature = {
        "inputs": {"x": {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size)} for size in shape]}}},
        "outputs": {name: {"dtype": "DT_FLOAT"} for name in outputs},
    }

    def handle_request(request):
        if request.path == "/v1/models/m/metadata":
            return {"metadata": {"signature_def": {"signature_def": {"serving_default": signature}}}}
        if predict_response:
            return predict_response
        assert request.path == "/v1/models/m:predict"
        data = request.parse_json()["inputs"]["x"]
        batch = (
            np.array([base64.b64decode(item["b64"]) for item in data], object)
            if dtype == "DT_STRING"
            else np.array(data)
        )
        scores = predict_logits(batch).tolist()
        return {"outputs": scores if len(outputs) == 1 else {"other": [0], "logits": scores}}

    return handle_request


OIP_SPEC, TF_SERVING_SPEC = "oip:{}/v2/models/m", "tf-serving:{}/v1/models/m"
BINARY_EXTENSIONS = ("binary_tensor_data", "model_configuration")
SERVER_CASES = {
    "json": (OIP_SPEC, build_oip_handler(), NORMALIZATION_OPTIONS),
    "binary": (OIP_SPEC + "/infer", build_oip_handler(extensions=BINARY_EXTENSIONS), NORMALIZATION_OPTIONS),
    "no metadata": (
        OIP_SPEC,
        build_oip_handler(shape=None, outputs=()),
        NORMALIZATION_OPTIONS | {"size": "16", "layout": "nhwc"},
    ),
    "no batch axis": (OIP_SPEC, build_oip_handler(shape=(3, 16, 16)), NORMALIZATION_OPTIONS),
    "uint8": (OIP_SPEC, build_oip_handler(shape=(1, 16, 16, 3), datatype="UINT8"), {}),
    "files as json": (OIP_SPEC, build_oip_handler(shape=(-1,), datatype="BYTES"), {}),
    "files as binary": (OIP_SPEC, build_oip_handler(shape=(-1, 1), datatype="BYTES", extensions=BINARY_EXTENSIONS), {}),
    "dali": (OIP_SPEC, build_oip_handler(shape=(-1, -1), datatype="UINT8", extensions=BINARY_EXTENSIONS), {}),
    "dali without batches": (OIP_SPEC, build_oip_handler(shape=(-1,), datatype="UINT8"), {}),
    "tf": (TF_SERVING_SPEC + ":predict", build_tf_serving_handler(), NORMALIZATION_OPTIONS),
    "tf with two outputs": (
        TF_SERVING_SPEC,
        build_tf_serving_handler(outputs=("other", "logits")),
        NORMALIZATION_OPTIONS | {"output_name": "logits"},
    ),
    "tf files": (TF_SERVING_SPEC, build_tf_serving_handler(shape=(-1,), dtype="DT_STRING"), {}),
}


@pytest.mark.parametrize("pixels", ["8bit", "jpeg:50"])
@pytest.mark.parametrize("name", SERVER_CASES)
def test_server_receives_expected_pixels(name, pixels, start_server, open_service):
    spec, handle_request, options = SERVER_CASES[name]
    victim = open_service(spec.format(start_server(handle_request).url), pixels, **options)
    for images in (IMAGES[:1], IMAGES[: victim.batch_size]):
        expected_logits = [
            compute_logits(decode_pixels(PixelFormat.from_text(pixels).encode_image(image))) for image in images
        ]
        assert np.allclose([response.scores for response in victim.query_images(images)], expected_logits, atol=1e-4)


@pytest.mark.parametrize("name", ["json", "binary", "tf"])
def test_audit_saves_adversarial_examples_at_model_input_size(name, start_server, tmp_path):
    spec, handle_request, options = SERVER_CASES[name]
    results = blindprobe.audit(
        spec.format(start_server(handle_request).url),
        make_block_images(3, 32),
        tmp_path,
        attack="square",
        eps="64/255",
        **options,
    )
    assert [row.status for row in results.rows] == ["broken"] * 3
    for row in results.rows:
        image = decode_pixels((tmp_path / row.file).read_bytes())
        assert image.shape == (16, 16, 3)
        assert str(compute_logits(image).argmax()) != row.clean_label


@pytest.mark.parametrize(("name", "expected_attempts"), [("kserve", 1), ("mlserver", 1), ("gateway", 2)])
def test_fp16_uses_encoding_that_server_accepts(name, expected_attempts, start_server, open_service):
    victim = open_service(
        OIP_SPEC.format(start_server(build_oip_handler(datatype="FP16", name=name)).url), **NORMALIZATION_OPTIONS
    )
    billed_image_counts = []
    (response,) = RetryingSender(victim, billed_image_counts.append, None, threading.Event()).send_batch(IMAGES[:1])
    assert np.allclose(response.scores, compute_logits(IMAGES[0]), atol=0.01)
    assert len(billed_image_counts) == expected_attempts


def test_tf_serving_rejects_fp16_signature(start_server, open_service):
    with pytest.raises(UsageError, match=r"DT_HALF.*float32"):
        open_service(
            TF_SERVING_SPEC.format(start_server(build_tf_serving_handler(dtype="DT_HALF")).url), **NORMALIZATION_OPTIONS
        )


def test_batch_size_respects_triton_max_batch_size(start_server, open_service):
    assert (
        open_service(
            OIP_SPEC.format(start_server(build_oip_handler(extensions=BINARY_EXTENSIONS)).url), **NORMALIZATION_OPTIONS
        ).batch_size
        == 2
    )


@pytest.mark.parametrize(
    ("handle_request", "options", "expected_message"),
    [
        (build_oip_handler(), {}, "--mean .*--std .*--input-range"),
        (build_oip_handler(), NORMALIZATION_OPTIONS | {"size": "32"}, "contradicts"),
        (build_oip_handler(), NORMALIZATION_OPTIONS | {"layout": "nhwc"}, "contradicts"),
        (
            build_oip_handler(),
            NORMALIZATION_OPTIONS | {"input_name": "y"},
            "inputs are x; select one with --input-name",
        ),
        (
            build_oip_handler(outputs=("a", "b")),
            NORMALIZATION_OPTIONS,
            "outputs are a, b; select one with --output-name",
        ),
        (build_oip_handler(shape=(-1, 3, -1, -1)), NORMALIZATION_OPTIONS, "pass --size"),
        (build_oip_handler(shape=(8, 3, 16, 16)), NORMALIZATION_OPTIONS, "batch size is fixed at 8"),
        (build_oip_handler(shape=(-1, 784)), NORMALIZATION_OPTIONS, "3 or 4 axes"),
        (build_oip_handler(shape=(-1,), datatype="BYTES"), NORMALIZATION_OPTIONS, "takes image files"),
    ],
)
def test_ambiguous_or_conflicting_input_spec_is_rejected(
    handle_request, options, expected_message, start_server, open_service
):
    with pytest.raises(UsageError, match=expected_message):
        open_service(OIP_SPEC.format(start_server(handle_request).url), **options)


def test_unknown_model_is_reported_on_connect(start_server, open_service):
    with pytest.raises(RunAborted, match="unknown model"):
        open_service(f"oip:{start_server(build_oip_handler()).url}/v2/models/other", **NORMALIZATION_OPTIONS)


@pytest.mark.parametrize(
    ("mock_response", "expected_type"),
    [(MockResponse({"error": "no"}, status), VictimError) for status in (400, 422)]
    + [(MockResponse({"error": "no"}, status), TransientError) for status in (429, 500, 503, 504)]
    + [({"outputs": [[0.5, 0.5]]}, VictimError), ({"error": "no"}, VictimError)],
)
def test_request_error_fails_entire_batch(mock_response, expected_type, start_server, open_service):
    for spec, handle_request in (
        (OIP_SPEC, build_oip_handler(infer_response=mock_response)),
        (TF_SERVING_SPEC, build_tf_serving_handler(predict_response=mock_response)),
    ):
        with pytest.raises(VictimError) as error_info:
            open_service(spec.format(start_server(handle_request).url), **NORMALIZATION_OPTIONS).query_images(IMAGES)
        assert type(error_info.value) is expected_type


def test_nan_score_fails_only_its_image(start_server, open_service):
    server = start_server(build_tf_serving_handler(predict_response=MockResponse(b'{"outputs": [[0, 1], [NaN, 1]]}')))
    valid_response, error = open_service(TF_SERVING_SPEC.format(server.url), **NORMALIZATION_OPTIONS).query_images(
        IMAGES[:2]
    )
    assert valid_response.scores.tolist() == [0, 1]
    assert "finite" in str(error)


def test_binary_string_output_is_parsed_as_labels(start_server, open_service):
    output = {"name": "logits", "datatype": "BYTES", "shape": [2, 1], "parameters": {"binary_data_size": 15}}
    json_header = json.dumps({"outputs": [output]}).encode()
    server = start_server(
        build_oip_handler(
            infer_response=MockResponse(
                json_header + b"\3\0\0\0cat\4\0\0\0wolf", headers={JSON_LENGTH_HEADER: len(json_header)}
            )
        )
    )
    responses = open_service(OIP_SPEC.format(server.url), **NORMALIZATION_OPTIONS).query_images(IMAGES[:2])
    assert [response.labels for response in responses] == [("cat",), ("wolf",)]


@pytest.mark.parametrize("dtype", ["f2", "f4", "u1"])
def test_tensor_json_round_trip_is_exact(dtype):
    tensor = (np.random.default_rng(0).random((2, 3, 4)) ** 9 * 200).astype(dtype)
    for is_nested, expected_tensor in ((True, tensor), (False, tensor.ravel())):
        assert np.array_equal(
            np.array(
                json.loads(serialize_with_tensor({"a": TENSOR_PLACEHOLDER}, tensor, is_nested=is_nested))["a"], dtype
            ),
            expected_tensor,
        )
