"""Adapter for Google Cloud Vision label detection."""

import json
import re
from dataclasses import replace
from typing import Any

from blindprobe.arrays import Array
from blindprobe.errors import RunAborted, TransientError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.geometry import DEFAULT_MAX_SIDE, parse_size
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.service import ApiKeySpec, Service, ServiceLimits, expect_format

_MAX_REQUEST_FILE_BYTES = 10_000_000 * 0.74  # the 10 MB request limit, less the base64 overhead
_DEFAULT_BATCH_SIZE = 8

# The google.rpc.Code values of per-image errors.
_RESOURCE_EXHAUSTED_CODE = 8
_TRANSIENT_CODES = (1, 2, 4, 10, 13, 14)  # cancelled, unknown, deadline exceeded, aborted, internal, unavailable
_ACCESS_DENIED_CODES = (7, 16)  # permission denied, unauthenticated


class GoogleVision(Service):
    adapter_name = "google-vision"
    adapter_options = ("max_labels",)
    api_key_spec = ApiKeySpec("GOOGLE_API_KEY", "x-goog-api-key", (".googleapis.com",))
    limits = ServiceLimits(max_file_bytes=_MAX_REQUEST_FILE_BYTES, max_batch_size=16)

    def get_default_url(self) -> str:
        return "https://vision.googleapis.com"

    def configure_adapter(self) -> None:
        self.info = replace(self.info, is_multi_label=True, score_scale="probabilities")
        height, width = parse_size(self.options.size) or (DEFAULT_MAX_SIDE, DEFAULT_MAX_SIDE)
        self.batch_size = max(1, min(_DEFAULT_BATCH_SIZE, int(_MAX_REQUEST_FILE_BYTES / (3 * height * width))))
        path = self.address.path
        self._url = self.address.build_url(path if path.endswith(":annotate") else f"{path}/v1/images:annotate")

    def build_request(self, images: Array) -> HttpRequest:
        features = [{"type": "LABEL_DETECTION", "maxResults": self.options.max_labels or 10}]
        requests = [{"image": {"content": self.encode_base64(image)}, "features": features} for image in images]
        return HttpRequest.from_json(self._url, {"requests": requests})

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response | VictimError]:
        with expect_format(f'{image_count} "responses" with labelAnnotations', http_response):
            items = http_response.parse_json()["responses"]
            if len(items) != image_count:
                raise ValueError(f"expected {image_count} items, got {len(items)}")
            return [
                self._build_item_error(item["error"]) if "error" in item else _parse_label_annotations(item)
                for item in items
            ]

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        if http_response.status == 400 and re.search("API_KEY_INVALID|API key", http_response.text):
            return failures.build_credentials_error(http_response)
        return failures.build_status_error(http_response)

    def _build_item_error(self, error: dict[str, Any]) -> VictimError:
        code = error.get("code")
        message = f"Cloud Vision failed on this image: {self.secrets.format_excerpt(json.dumps(error))}"
        if code in _ACCESS_DENIED_CODES:
            raise RunAborted(message)
        if code == _RESOURCE_EXHAUSTED_CODE or code in _TRANSIENT_CODES:
            return TransientError(message, is_throttled=code == _RESOURCE_EXHAUSTED_CODE)
        return VictimError(message)


def _parse_label_annotations(item: dict[str, Any]) -> Response:
    """Parse one item of "responses". Protocol buffers omit an empty list and a score of 0."""
    annotations = item.get("labelAnnotations", [])
    return Response.from_scored_labels(
        [label["description"] for label in annotations], [label.get("score", 0.0) for label in annotations]
    )
