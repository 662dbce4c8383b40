"""A request with repeated pixels has unique bytes, so that a cache cannot answer a clean-image check."""

import base64
import threading

import numpy as np
import pytest
from support.mock_server import MockResponse, decode_pixels, make_block_images

import blindprobe
from blindprobe.engine.sender import RetryingSender
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.call_context import CallContext, use_call_context
from blindprobe.victims.remote.open_inference import build_binary_request
from blindprobe.victims.remote.tensors import TENSOR_PLACEHOLDER, serialize_with_tensor

IMAGES = make_block_images(1)
CHAT_OPTIONS = {"model": "mock", "prompt": "Cat or dog?", "classes": "cat,dog"}


def create_sender(victim):
    return RetryingSender(victim, lambda _: None, None, threading.Event())


def decode_data_url(request):
    return base64.b64decode(request.parse_json()["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2])


@pytest.mark.parametrize("pixels", ["8bit", "jpeg:80"])
@pytest.mark.parametrize(
    ("prefix", "options", "get_image_bytes"),
    [
        ("", {}, lambda request: request.body),
        ("", {"form": ("f=@image",), "classes": "cat,dog"}, lambda request: request.parse_form()["f"]),
        ("", {"body": '{"image": "<base64>"}'}, lambda request: base64.b64decode(request.parse_json()["image"])),
        ("hf-endpoint:", {}, lambda request: request.body),
        ("azure-image-analysis:", {}, lambda request: request.body),
        ("rekognition:", {}, lambda request: base64.b64decode(request.parse_json()["Image"]["Bytes"])),
        ("chat:", CHAT_OPTIONS, decode_data_url),
    ],
)
def test_only_repeated_requests_have_nonce(prefix, options, get_image_bytes, pixels, start_server, open_service):
    server = start_server(lambda _: "cat")
    sender = create_sender(open_service(prefix + server.url, pixels, **options))
    for _ in range(3):
        sender.send_batch(IMAGES)
    encoded_images = [get_image_bytes(request) for request in server.requests]
    assert encoded_images[0] == PixelFormat.from_text(pixels).encode_image(IMAGES[0])
    assert len(set(encoded_images)) == 3
    assert all(
        np.array_equal(decode_pixels(encoded_image), decode_pixels(encoded_images[0]))
        for encoded_image in encoded_images
    )


def test_retry_has_the_bytes_of_its_first_attempt(start_server, open_service):
    server = start_server(lambda _: MockResponse({}, 503) if len(server.requests) == 1 else "cat")
    create_sender(open_service(server.url)).send_batch(IMAGES)
    assert [request.body for request in server.requests] == [PixelFormat().encode_image(IMAGES[0])] * 2


def test_declared_repeats_differ_between_senders(start_server, open_service):
    server = start_server(lambda _: "cat")
    create_sender(open_service(server.url)).send_batch(IMAGES)
    for _ in range(2):
        create_sender(open_service(server.url)).send_batch(IMAGES, is_repeat=True)
    assert len({request.body for request in server.requests}) == 3


def test_tensor_requests_differ_only_in_whitespace():
    tensor, json_bodies, binary_bodies = np.arange(6, dtype="<f4"), set(), set()
    for nonce in (None, "a1", "a2"):
        with use_call_context(CallContext(nonce=nonce)):
            json_bodies.add(serialize_with_tensor({"inputs": TENSOR_PLACEHOLDER}, tensor, is_nested=True))
            body, headers = build_binary_request({"name": "x"}, tensor, None)
        header_length = int(headers["Inference-Header-Content-Length"])
        assert body[header_length:] == tensor.tobytes()
        binary_bodies.add(body[:header_length])
    for bodies in (json_bodies, binary_bodies):
        assert (len(bodies), len({body.rstrip() for body in bodies})) == (3, 1)


@pytest.mark.parametrize("pixels", ["8bit", "jpeg:90"])
def test_outage_behind_a_cache_is_blocked(pixels, start_server, tmp_path):
    cache = {}

    def handle_request(request):
        if len(cache) < 25:
            cache.setdefault(request.body, "light" if decode_pixels(request.body).mean() > 128 else "dark")
        return cache.get(request.body, "unknown")

    images = np.stack([np.full((16, 16, 3), brightness, np.uint8) for brightness in (40, 220)])
    options = {"budget": 80, "pixels": pixels, "surrogates": "none", "concurrency": 1}
    statuses = {
        row.status for row in blindprobe.audit(start_server(handle_request).url, images, tmp_path, **options).rows
    }
    assert "blocked" in statuses
    assert not statuses & {"broken", "held"}
