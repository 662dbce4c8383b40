"""Refusals of single images, and access denials that block the client."""

import base64
import threading

import pytest
from support import vendors
from support.mock_server import MockResponse, decode_pixels, make_block_images

from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import AccessBlocked, RunAborted, VictimError

IMAGES = make_block_images(3)
ADAPTER_SPECS = ["{}", "torchserve:{}/predictions/m", "hf-endpoint:{}", "rekognition:{}", "azure-image-analysis:{}"]


def send_images_with_retries(victim, images):
    return RetryingSender(victim, lambda _: None, None, threading.Event()).send_batch(images)


@pytest.mark.parametrize("status", [403, 422, 429, 503])
@pytest.mark.parametrize("spec", ADAPTER_SPECS)
def test_refusal_status_is_response_and_is_not_retried(spec, status, start_server, open_service):
    server = start_server(lambda _: MockResponse({"detail": "not sure"}, status))
    (response,) = send_images_with_retries(
        open_service(spec.format(server.url), refusal=("unsure", str(status))), IMAGES[:1]
    )
    assert (response.refusal, len(server.requests)) == (f"HTTP {status}", 1)


def test_batch_refusal_applies_only_to_refused_image(start_server, open_service):
    def handle_request(request):
        files = [base64.b64decode(item["image"]["content"]) for item in request.parse_json()["requests"]]
        has_refused_image = any((decode_pixels(file) == IMAGES[1]).all() for file in files)
        return MockResponse({}, 422) if has_refused_image else vendors.mock_google(request)

    responses = send_images_with_retries(
        open_service(f"google-vision:{start_server(handle_request).url}", refusal=("422",)), IMAGES
    )
    assert [response.refusal for response in responses] == [None, "HTTP 422", None]


LABEL_AND_SCORE_PATHS = {"labels_path": "top.name", "scores_path": "top.p"}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (None, {}),
        (MockResponse(b""), {}),
        (MockResponse(b"", 204), {"labels_path": "name"}),
        ({"name": None}, {"labels_path": "name"}),
        ({"p": [None]}, {"scores_path": "p[0]"}),
        ({"top": None}, LABEL_AND_SCORE_PATHS),
        ({"top": {"name": None, "p": 0.3}}, LABEL_AND_SCORE_PATHS),
        ({"top": {"name": None}}, LABEL_AND_SCORE_PATHS),
        ({"tags": None}, {"labels_path": "tags[].name"}),
        ({"tags": [{"name": None}]}, {"labels_path": "tags[].name"}),
        ({"body": '{"name": null}'}, {"labels_path": "body.name"}),
        ({"body": "null"}, {"labels_path": "body"}),
    ],
)
def test_null_value_is_refusal(content, options, start_server, open_service):
    (response,) = open_service(start_server(lambda _: content).url, **options).query_images(IMAGES[:1])
    assert response.refusal == "null"


@pytest.mark.parametrize("path", ["nmae", "top.nmae", "tags[].nmae", "tags[1]"])
def test_mistyped_path_is_error_not_refusal(path, start_server, open_service):
    server = start_server(lambda _: {"name": None, "top": {"name": None}, "tags": [{"name": None}]})
    with pytest.raises(VictimError, match="expected labels"):
        open_service(server.url, labels_path=path).query_images(IMAGES[:1])


@pytest.mark.parametrize("status", [401, 402, 403])
def test_access_denial_is_block_only_after_successful_responses(status, start_server, open_service):
    server = start_server(lambda _: "cat" if 2 <= len(server.requests) <= 4 else MockResponse("no", status))
    victim = open_service(server.url)
    responses = [send_images_with_retries(victim, IMAGES[:1])[0] for _ in range(5)]
    assert (type(responses[0]), type(responses[4])) == (RunAborted, AccessBlocked)
    assert "after 3 successful responses" in str(responses[4])


def test_rejection_after_successful_responses_suggests_refusal_option(start_server, open_service):
    server = start_server(lambda _: "cat" if len(server.requests) == 2 else MockResponse("not sure", 422))
    victim = open_service(server.url)
    responses = [send_images_with_retries(victim, IMAGES[:1])[0] for _ in range(3)]
    assert ["--refusal 422" in str(mock_response) for mock_response in responses] == [False, False, True]
