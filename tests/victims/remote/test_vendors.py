"""Vendor adapters, against mock servers that follow the documented protocols. No real service is tested."""

import pytest
from support import vendors
from support.mock_server import MockResponse, make_block_images, predict_multi_label, rank_classes

import blindprobe
from blindprobe.errors import ImageError, RunAborted, TransientError, UsageError, VictimError
from blindprobe.threat.pixel_format import PixelFormat

pytestmark = pytest.mark.slow

# Adapter name -> (TARGET template, options, mock request handler, model that the handler serves, default goal).
ADAPTERS = {
    "google": ("google-vision:{}", {}, vendors.mock_google, predict_multi_label, "evict:1"),
    "labels": ("rekognition:{}", {"min_confidence": 0.5}, vendors.mock_rekognition, predict_multi_label, "evict:1"),
    "custom": (
        "rekognition-custom:{}",
        {"model_arn": vendors.REKOGNITION_MODEL_ARN},
        vendors.mock_rekognition,
        rank_classes,
        "untargeted",
    ),
    "custom-vision": (
        f"azure-custom-vision:{{}}{vendors.CUSTOM_VISION_ITERATION_PATH}/url",
        {},
        vendors.mock_custom_vision,
        rank_classes,
        "untargeted",
    ),
    "analysis": ("azure-image-analysis:{}", {}, vendors.mock_image_analysis, predict_multi_label, "evict:1"),
    "hf": ("hf-endpoint:{}", {}, vendors.mock_hugging_face, rank_classes, "untargeted"),
    "hf-top-k": ("hf-endpoint:{}", {"max_labels": 2}, vendors.mock_hugging_face, rank_classes, "untargeted"),
    "torchserve": ("torchserve:{}/predictions/pets", {}, vendors.mock_torchserve, rank_classes, "untargeted"),
}
IMAGES = make_block_images(3, 80)


@pytest.fixture
def open_adapter(start_server, open_service):
    def open_adapter_with_server(adapter_name, handle_request=None):
        spec, options, default_handler, *_ = ADAPTERS[adapter_name]
        server = start_server(handle_request or default_handler)
        return open_service(spec.format(server.url), **options), server

    return open_adapter_with_server


@pytest.mark.parametrize("adapter_name", ADAPTERS)
def test_audit_saves_examples_that_are_adversarial_for_backing_model(adapter_name, start_server, tmp_path):
    spec, options, handle_request, model, goal = ADAPTERS[adapter_name]
    server = start_server(handle_request)
    results = blindprobe.audit(
        spec.format(server.url), IMAGES, tmp_path / "run", attack="square", budget=500, eps="64/255", **options
    )
    assert str(results.record.threat.goal) == goal
    assert [row.status for row in results.rows] == ["broken"] * 3
    for row in results.rows:
        labels = [label for label, _ in model((results.folder / row.file).read_bytes())]
        assert row.clean_label not in (labels if model is predict_multi_label else labels[:1])
    assert results.sent == sum(
        len(request.parse_json()["requests"]) if adapter_name == "google" else 1 for request in server.requests
    )


@pytest.mark.parametrize("adapter_name", ADAPTERS)
def test_scores_are_scaled_to_unit_interval(adapter_name, open_adapter):
    (response,) = open_adapter(adapter_name)[0].query_images(IMAGES[:1])
    expected_scores = dict(ADAPTERS[adapter_name][3](PixelFormat().encode_image(IMAGES[0])))
    assert response.labels == tuple(expected_scores)[: len(response.labels)] != ()
    assert response.scores == pytest.approx([expected_scores[label] for label in response.labels])


def build_google_error(status, code, message=""):
    return MockResponse({"error": {"code": status, "status": code, "message": message}}, status)


def build_aws_error(status, exception_name):
    return MockResponse({"__type": f"com.amazonaws.rekognition#{exception_name}", "Message": "no"}, status)


ERROR_CASES = [
    ("google", build_google_error(400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."), "abort"),
    ("google", build_google_error(400, "INVALID_ARGUMENT", "Request payload size exceeds the limit"), "permanent"),
    ("google", build_google_error(401, "UNAUTHENTICATED"), "abort"),
    ("google", build_google_error(403, "PERMISSION_DENIED", "This API method requires billing to be enabled"), "abort"),
    ("google", build_google_error(429, "RESOURCE_EXHAUSTED", "Quota exceeded for 'Requests per minute'"), "throttled"),
    ("google", build_google_error(429, "RESOURCE_EXHAUSTED", "Quota exceeded for 'Requests per day'"), "abort"),
    ("google", build_google_error(503, "UNAVAILABLE"), "transient"),
    ("google", {"responses": [{"error": {"code": 7}}]}, "abort"),
    ("google", {"responses": []}, "permanent"),
    ("labels", build_aws_error(400, "ProvisionedThroughputExceededException"), "throttled"),
    ("labels", build_aws_error(500, "ThrottlingException"), "throttled"),
    ("labels", MockResponse({}, 400, {"x-amzn-ErrorType": "ThrottlingException:"}), "throttled"),
    ("labels", build_aws_error(500, "InternalServerError"), "transient"),
    ("labels", build_aws_error(400, "InvalidImageFormatException"), "permanent"),
    ("labels", build_aws_error(400, "ImageTooLargeException"), "permanent"),
    ("labels", build_aws_error(400, "InvalidParameterException"), "permanent"),
    ("labels", build_aws_error(400, "AccessDeniedException"), "abort"),
    ("labels", build_aws_error(400, "UnrecognizedClientException"), "abort"),
    ("labels", build_aws_error(400, "InvalidSignatureException"), "abort"),
    ("labels", build_aws_error(400, "ExpiredTokenException"), "abort"),
    ("labels", {"Labels": [{"Name": "cat"}]}, "permanent"),
    ("custom", build_aws_error(400, "LimitExceededException"), "throttled"),
    ("custom", build_aws_error(400, "ResourceNotReadyException"), "abort"),
    ("custom", build_aws_error(400, "ResourceNotFoundException"), "abort"),
    ("custom-vision", MockResponse({"code": "BadRequestImageSizeBytes"}, 400), "permanent"),
    ("custom-vision", MockResponse({"code": "BadRequestIterationNotPublished"}, 400), "abort"),
    ("custom-vision", MockResponse({"code": "NotFoundIteration"}, 404), "abort"),
    ("custom-vision", MockResponse({"error": {"code": "429"}}, 429), "throttled"),
    ("analysis", MockResponse({"error": {"code": "InvalidRequest"}}, 400), "permanent"),
    ("analysis", MockResponse({"error": {"code": "401"}}, 401), "abort"),
    ("analysis", MockResponse({"error": {"message": "Out of call volume quota"}}, 403), "abort"),
    ("analysis", MockResponse({"error": {"code": "InternalServerError"}}, 500), "transient"),
    ("analysis", {"modelVersion": "2023-10-01"}, "permanent"),
    ("hf", MockResponse({"error": "cannot identify image file"}, 400), "permanent"),
    ("hf", MockResponse({"error": "Service Unavailable"}, 503), "throttled"),
    ("hf", {"error": "inside a 200"}, "permanent"),
    ("torchserve", MockResponse({"code": 400, "type": "InvalidKeyException"}, 400), "abort"),
    ("torchserve", MockResponse({"code": 404, "type": "ModelNotFoundException"}, 404), "abort"),
    ("torchserve", MockResponse({"code": 503, "type": "ServiceUnavailableException"}, 503), "throttled"),
    ("torchserve", MockResponse({"code": 503, "type": "InternalServerException"}, 503), "transient"),
    ("torchserve", MockResponse({"code": 507, "type": "InternalServerException"}, 507), "transient"),
]


def classify_error(error):
    if isinstance(error, TransientError):
        return "throttled" if error.is_throttled else "transient"
    return {RunAborted: "abort", VictimError: "permanent"}[type(error)]


@pytest.mark.parametrize(("adapter_name", "mock_response", "expected_category"), ERROR_CASES)
def test_documented_errors_map_to_error_types(adapter_name, mock_response, expected_category, open_adapter):
    with pytest.raises((RunAborted, VictimError)) as error_info:
        open_adapter(adapter_name, lambda _: mock_response)[0].query_images(IMAGES[:1])
    assert classify_error(error_info.value) == expected_category


def test_item_error_in_successful_response_is_not_empty_label_list(open_adapter):
    error_with_labels = {
        "error": {"code": 3, "message": "Bad image data."},
        "labelAnnotations": [{"description": "cat"}],
    }
    items = [{}, error_with_labels, {"error": {"code": 14}}, {"error": {"code": 8}}]
    empty_response, *errors = open_adapter("google", lambda _: {"responses": items})[0].query_images(
        make_block_images(4)
    )
    assert empty_response.labels == ()
    assert list(map(classify_error, errors)) == ["permanent", "transient", "throttled"]


@pytest.mark.parametrize(
    ("adapter_name", "shape"),
    [
        ("labels", (79, 200, 3)),
        ("custom", (64, 4097, 3)),
        ("analysis", (50, 99, 3)),
        ("custom-vision", (1300, 1300, 3)),
    ],
)
def test_image_exceeding_service_limit_is_rejected_before_sending(adapter_name, shape, open_adapter):
    with pytest.raises(ImageError, match="--size"):
        open_adapter(adapter_name)[0].check_shape(shape)


def test_google_batch_size_fits_request_limit(open_service):
    assert open_service("google-vision").batch_size == 8
    assert open_service("google-vision", size="1024").batch_size == 2


@pytest.mark.parametrize(
    ("spec", "options", "expected_message"),
    [
        ("google-vision", {"batch_size": 17}, "at most 16"),
        ("google-vision", {"labels_path": "a"}, "--labels-path does not apply"),
        ("google-vision", {"mean": "0.5"}, "--mean"),
        ("hf-endpoint", {}, "hf-endpoint:URL"),
        ("rekognition", {"min_confidence": 55}, "from 0 to 1"),
        ("rekognition", {"region": "example.com/"}, "region"),
        ("rekognition-custom", {}, "--model-arn"),
        ("azure-custom-vision:http://127.0.0.1:1", {}, "prediction URL"),
        ("torchserve:http://127.0.0.1:1", {}, "predictions/MODEL"),
        ("google-vision:https://vision.example", {}, "--header"),
    ],
)
def test_invalid_adapter_options_are_rejected(spec, options, expected_message, open_service):
    with pytest.raises(UsageError, match=expected_message):
        open_service(spec, **options)


def test_vendor_api_key_is_sent_only_to_vendor_domains(open_service):
    assert "Authorization" in open_service("hf-endpoint:https://a.endpoints.huggingface.cloud").client.headers
    assert "Authorization" not in open_service("hf-endpoint:https://huggingface.cloud.example").client.headers


@pytest.mark.parametrize(
    ("spec", "variable"), [("google-vision", "GOOGLE_API_KEY"), ("rekognition", "AWS_ACCESS_KEY_ID")]
)
def test_missing_credentials_are_named_before_any_request(spec, variable, open_service, monkeypatch):
    monkeypatch.delenv(variable)
    with pytest.raises(UsageError, match=r"GOOGLE_API_KEY|AWS credentials"):
        open_service(spec)


def test_rekognition_custom_uses_region_of_model_arn(open_service):
    assert (
        open_service("rekognition-custom", model_arn=vendors.REKOGNITION_MODEL_ARN).address.host
        == "rekognition.eu-west-1.amazonaws.com"
    )
