"""Each adapter sends the same request and parses the same result as the vendor's SDK, against a mock server."""

import io
from urllib.parse import parse_qs, urlsplit

import pytest
from support import vendors
from support.mock_server import make_block_images

from blindprobe.threat.pixel_format import PixelFormat

IMAGES = make_block_images(1, 80)
PNG_BYTES = PixelFormat().encode_image(IMAGES[0])


def assert_matches_sdk(server, response, expected_pairs, *header_names):
    adapter_request, sdk_request = server.requests
    assert urlsplit(adapter_request.path).path == urlsplit(sdk_request.path).path
    assert [adapter_request.headers[name] for name in header_names] == [
        sdk_request.headers.get(name, "absent") for name in header_names
    ]
    assert response.labels == tuple(label for label, _ in expected_pairs) != ()
    assert response.scores == pytest.approx([score for _, score in expected_pairs])


def test_google_vision_adapter_matches_sdk(start_server, open_service):
    from google.auth.api_key import Credentials
    from google.cloud import vision_v1 as vision
    from google.cloud.vision_v1.services.image_annotator.transports import ImageAnnotatorRestTransport

    server = start_server(vendors.mock_google)
    (response,) = open_service(f"google-vision:{server.url}").query_images(IMAGES)
    transport = ImageAnnotatorRestTransport(host=server.url, credentials=Credentials("dummy-google_api_key"))
    request = {"image": {"content": PNG_BYTES}, "features": [{"type_": "LABEL_DETECTION", "max_results": 10}]}
    (item,) = vision.ImageAnnotatorClient(transport=transport).batch_annotate_images(requests=[request]).responses
    assert_matches_sdk(
        server, response, [(label.description, label.score) for label in item.label_annotations], "x-goog-api-key"
    )
    adapter_request, sdk_request = (
        vision.BatchAnnotateImagesRequest.from_json(request.body) for request in server.requests
    )
    assert adapter_request == sdk_request


@pytest.mark.parametrize("is_custom", [False, True])
def test_rekognition_adapter_matches_sdk(is_custom, start_server, open_service):
    import botocore.session

    server = start_server(vendors.mock_rekognition)
    options = {"region": "eu-west-1", "max_labels": 9, "min_confidence": 0.3} | (
        {"model_arn": vendors.REKOGNITION_MODEL_ARN} if is_custom else {}
    )
    (response,) = open_service(f"rekognition{'-custom' * is_custom}:{server.url}", **options).query_images(IMAGES)
    sdk_client = botocore.session.get_session().create_client("rekognition", "eu-west-1", endpoint_url=server.url)
    request = {"Image": {"Bytes": PNG_BYTES}, "MinConfidence": 30}
    if is_custom:
        labels = sdk_client.detect_custom_labels(
            **request, MaxResults=9, ProjectVersionArn=vendors.REKOGNITION_MODEL_ARN
        )["CustomLabels"]
    else:
        labels = sdk_client.detect_labels(**request, MaxLabels=9)["Labels"]
    expected_pairs = [(label["Name"], label["Confidence"] / 100) for label in labels]
    assert_matches_sdk(server, response, expected_pairs, "X-Amz-Target", "Content-Type")
    adapter_request, sdk_request = server.requests
    assert adapter_request.parse_json() == sdk_request.parse_json()
    assert (
        "/eu-west-1/rekognition/aws4_request, SignedHeaders=content-type;host;x-amz-date;x-amz-target"
        in adapter_request.headers["Authorization"]
    )


def test_azure_custom_vision_adapter_matches_sdk(start_server, open_service):
    from azure.cognitiveservices.vision.customvision.prediction import CustomVisionPredictionClient
    from msrest.authentication import ApiKeyCredentials

    server = start_server(vendors.mock_custom_vision)
    (response,) = open_service(
        f"azure-custom-vision:{server.url}{vendors.CUSTOM_VISION_ITERATION_PATH}/image"
    ).query_images(IMAGES)
    sdk_client = CustomVisionPredictionClient(
        server.url, ApiKeyCredentials({"Prediction-Key": "dummy-vision_prediction_key"})
    )
    predictions = sdk_client.classify_image_with_no_store("project", "one", io.BytesIO(PNG_BYTES)).predictions
    assert_matches_sdk(server, response, [(tag.tag_name, tag.probability) for tag in predictions], "Prediction-Key")
    assert server.requests[0].parse_form() == server.requests[1].parse_form()


def test_azure_image_analysis_adapter_matches_sdk(start_server, open_service):
    from azure.ai.vision.imageanalysis import ImageAnalysisClient
    from azure.core.credentials import AzureKeyCredential

    server = start_server(vendors.mock_image_analysis)
    (response,) = open_service(f"azure-image-analysis:{server.url}").query_images(IMAGES)
    tags = (
        ImageAnalysisClient(server.url, AzureKeyCredential("dummy-vision_key")).analyze(PNG_BYTES, ["tags"]).tags.list
    )
    assert_matches_sdk(
        server, response, [(tag.name, tag.confidence) for tag in tags], "Ocp-Apim-Subscription-Key", "Content-Type"
    )
    adapter_request, sdk_request = (
        (parse_qs(urlsplit(request.path).query), request.body) for request in server.requests
    )
    assert adapter_request == sdk_request


def test_hugging_face_adapter_matches_sdk(start_server, open_service):
    from huggingface_hub import InferenceClient

    server = start_server(vendors.mock_hugging_face)
    (response,) = open_service(f"hf-endpoint:{server.url}", max_labels=3).query_images(IMAGES)
    predictions = InferenceClient(server.url, token="dummy-hf_token").image_classification(PNG_BYTES, top_k=3)
    assert_matches_sdk(
        server, response, [(item.label, item.score) for item in predictions], "Authorization", "Content-Type"
    )
    assert server.requests[0].parse_json() == server.requests[1].parse_json()
