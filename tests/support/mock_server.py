"""A mock HTTP server on 127.0.0.1, and a small model for it to serve."""

import io
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email import message_from_bytes
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image
from scipy.special import softmax

CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@dataclass
class RecordedRequest:
    method: str
    path: str
    headers: Message
    body: bytes

    def parse_json(self):
        return json.loads(self.body)

    def parse_form(self):
        message = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + self.body)
        parts = message.get_payload()
        return {part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True) for part in parts}


@dataclass
class MockResponse:
    content: object = None  # bytes are sent unchanged; any other value is encoded as JSON
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class RawResponse:
    """Raw byte chunks to write in place of an HTTP response, before closing the connection."""

    chunks: object = ()


class MockServer(ThreadingHTTPServer):
    """Records each request, and responds with `respond(request)`: a `MockResponse`, a `RawResponse` or content."""

    request_queue_size = 256

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.respond, self.requests = respond, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class MockRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content_length = int(self.headers.get("Content-Length", 0))
        request = RecordedRequest(self.command, self.path, self.headers, self.rfile.read(content_length))
        if len(request.body) < content_length:
            return
        self.server.requests.append(request)
        response = self.server.respond(request)
        if isinstance(response, RawResponse):
            self.close_connection = True
            for chunk in response.chunks:
                self.wfile.write(chunk)
        else:
            self.write_response(response if isinstance(response, MockResponse) else MockResponse(response))

    do_GET = do_PUT = do_POST

    def write_response(self, response):
        body = response.content if isinstance(response.content, bytes) else json.dumps(response.content).encode()
        self.send_response(response.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **response.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def serve_in_background(server):
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def decode_pixels(encoded_image):
    return np.asarray(Image.open(io.BytesIO(encoded_image)).convert("RGB"))


def compute_logits(image):
    """Return logits that are linear in the mean colors of a 4x4 grid over `image`, which may have any size.

    A perturbation of a few 8-bit levels changes the top class.
    """
    cell_height, cell_width = image.shape[0] // 4, image.shape[1] // 4
    cell_means = (
        image[: 4 * cell_height, : 4 * cell_width].reshape(4, cell_height, 4, cell_width, 3).mean(axis=(1, 3)) / 255
        - 0.5
    )
    return np.random.default_rng(0).normal(0, 2, (len(CLASS_NAMES), 48)) @ cell_means.ravel()


def rank_classes(encoded_image):
    """Return (name, probability) pairs for `encoded_image`, in descending order of probability."""
    return sorted(
        zip(CLASS_NAMES, softmax(compute_logits(decode_pixels(encoded_image))).tolist(), strict=True),
        key=lambda pair: -pair[1],
    )


def predict_multi_label(encoded_image, min_score=0.5):
    """Return the (name, sigmoid score) pairs at or above `min_score`, so that the list length varies."""
    scores = 1 / (1 + np.exp(-compute_logits(decode_pixels(encoded_image))))
    name_score_pairs = sorted(zip(CLASS_NAMES, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    return [(name, score) for name, score in name_score_pairs if score >= min_score]


def predict_top_three(request):
    return [{"label": name, "score": score} for name, score in rank_classes(request.body)[:3]]


def make_block_images(image_count, image_size=16):
    cell_colors = np.random.default_rng(1).integers(100, 156, (image_count, 4, 4, 3), dtype=np.uint8)
    return cell_colors.repeat(image_size // 4, axis=1).repeat(image_size // 4, axis=2)
