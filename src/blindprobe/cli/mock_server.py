"""Serve a local model over HTTP on 127.0.0.1, to test the audit of a service without cost."""

import base64
import contextlib
import io
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from blindprobe.data.decoding import convert_image
from blindprobe.errors import BlindprobeError, ImageError, UsageError
from blindprobe.options.responses import ResponseOptions
from blindprobe.responses.access import Access
from blindprobe.responses.inference import CleanResponse, infer_schema
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema
from blindprobe.victims.base import Victim

MAX_REQUEST_BYTES = 20 * 2**20
CLOUD_VISION_PATH = "/v1/images:annotate"
_INVALID_ARGUMENT_CODE = 3  # The value of INVALID_ARGUMENT in google.rpc.Code


@dataclass(frozen=True)
class ServerConfig:
    """The server's response content, its added `latency` in seconds, and its `rate` limit in requests per second."""

    access: Access = field(default_factory=Access)
    decimals: int | None = None
    latency: float = 0.0
    rate: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.latency < math.inf or (self.decimals or 0) < 0:
            raise UsageError(
                f"--latency and --decimals must be finite and at least 0, got {self.latency} and {self.decimals}"
            )
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise UsageError(f"--rate must be finite and above 0, got {self.rate}")


class TokenBucket:
    """A thread-safe token bucket that refills at `rate` tokens per second, with a capacity of one second."""

    def __init__(self, rate: float) -> None:
        self._rate, self._lock = rate, threading.Lock()
        self._capacity = self._token_count = max(rate, 1)
        self._last_refill_time = time.monotonic()

    def try_acquire_token(self) -> float:
        """Take a token and return 0, or return the seconds until one is available."""
        with self._lock:
            now = time.monotonic()
            self._token_count = min(self._capacity, self._token_count + (now - self._last_refill_time) * self._rate)
            self._last_refill_time = now
            if self._token_count < 1:
                return (1 - self._token_count) / self._rate
            self._token_count -= 1
            return 0


class ModelServer(ThreadingHTTPServer):
    """Serves `victim` to raw image POSTs, and to Cloud Vision requests at `CLOUD_VISION_PATH`."""

    request_queue_size = 256

    def __init__(self, victim: Victim, config: ServerConfig, port: int) -> None:
        self.config, self.token_bucket = config, TokenBucket(config.rate) if config.rate else None
        self._victim, self._executor = victim, ThreadPoolExecutor(victim.concurrency)
        self._schema: ResponseSchema | None = None
        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on --port {port}: {error}") from error

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"

    def build_default_response(self, image_bytes: bytes) -> list[object]:
        return [
            name if score is None else {"label": name, "score": score}
            for name, score in self._classify_image(image_bytes)
        ]

    def build_cloud_vision_response(self, body: bytes) -> dict[str, object]:
        try:
            requests = [
                (base64.b64decode(request["image"]["content"]), int(request["features"][0].get("maxResults", 10)))
                for request in json.loads(body)["requests"]
            ]
        except ValueError, LookupError, TypeError, AttributeError:
            raise ImageError('expected Cloud Vision "requests", each with image.content and features') from None
        return {"responses": [self._annotate_image(image_bytes, max_results) for image_bytes, max_results in requests]}

    def _annotate_image(self, image_bytes: bytes, max_results: int) -> dict[str, object]:
        if not self.config.access.has_scores:
            raise UsageError(
                f"Cloud Vision responses require scores, but --access is {self.config.access}; use --access top-K"
            )
        try:
            ranked_labels = self._classify_image(image_bytes)[:max_results]
        except ImageError as error:
            return {"error": {"code": _INVALID_ARGUMENT_CODE, "message": str(error)}}
        return {"labelAnnotations": [{"description": name, "score": score} for name, score in ranked_labels]}

    def _classify_image(self, image_bytes: bytes) -> list[tuple[str, float | None]]:
        """Return the visible (class name, score) pairs for a PNG or JPEG image, in descending order of score."""
        try:
            image = Image.open(io.BytesIO(image_bytes), formats=("PNG", "JPEG"))
        except OSError, Image.DecompressionBombError:
            raise ImageError("expected the bytes of a PNG or JPEG file") from None
        resized_image = self._victim.info.geometry.create_frame(convert_image(image))
        crop = resized_image[self._victim.info.geometry.get_crop_window(resized_image)]
        (response,) = self._executor.submit(self._victim.query_images, crop[None]).result()
        if not isinstance(response, Response):
            raise response
        self._schema = self._schema or infer_schema(
            [CleanResponse(response)], [], self._victim.get_schema_hints(ResponseOptions())
        )
        visible_scores, decimals = (
            self.config.access.restrict_scores(self._schema.decode_response(response)),
            self.config.decimals,
        )
        return [
            (
                self._victim.info.class_names.get_display_name(label),
                score if score is None or decimals is None else round(score, decimals),
            )
            for label, score in visible_scores.get_top_scores(len(visible_scores.labels))
        ]

    def server_close(self) -> None:
        super().server_close()
        self._executor.shutdown()


class _RequestHandler(BaseHTTPRequestHandler):
    server: ModelServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        content_length = self.headers.get("Content-Length", "")
        if not content_length.isdecimal() or int(content_length) > MAX_REQUEST_BYTES:
            error = f"expected a Content-Length header of at most {MAX_REQUEST_BYTES:,} bytes"
            return self._send_json(HTTPStatus.BAD_REQUEST, {"error": error}, Connection="close")
        body = self.rfile.read(int(content_length))
        if self.server.token_bucket and (retry_delay := self.server.token_bucket.try_acquire_token()):
            headers = {"Retry-After": str(math.ceil(retry_delay))}
            return self._send_json(HTTPStatus.TOO_MANY_REQUESTS, {"error": "too many requests"}, **headers)
        time.sleep(self.server.config.latency)
        build_response = (
            self.server.build_cloud_vision_response
            if self.path == CLOUD_VISION_PATH
            else self.server.build_default_response
        )
        try:
            return self._send_json(HTTPStatus.OK, build_response(body))
        except BlindprobeError as error:
            status = HTTPStatus.BAD_REQUEST if isinstance(error, ImageError) else HTTPStatus.UNPROCESSABLE_ENTITY
            return self._send_json(status, {"error": str(error)})

    def _send_json(self, status: HTTPStatus, content: object, **headers: str) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # an interrupted audit closes the connection
            super().handle()

    def log_message(self, *_: object) -> None:
        """Disable request logging, which would print one line per query."""
