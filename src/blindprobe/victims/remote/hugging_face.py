"""Adapter for a Hugging Face image classification endpoint."""

from blindprobe.arrays import Array
from blindprobe.errors import TransientError
from blindprobe.responses.response import Response
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.service import ApiKeySpec, Service, expect_format, parse_scored_items


class HuggingFace(Service):
    adapter_name = "hf-endpoint"
    adapter_options = ("max_labels",)
    api_key_spec = ApiKeySpec(
        "HF_TOKEN", "Authorization", (".huggingface.cloud", ".huggingface.co"), "Bearer ", is_required=False
    )

    def build_request(self, images: Array) -> HttpRequest:
        url = self.address.url.url
        if self.options.max_labels is None:
            return HttpRequest(url, self.encode_image(images[0]), {"Content-Type": self.pixels.media_type})
        body = {"inputs": self.encode_base64(images[0]), "parameters": {"top_k": self.options.max_labels}}
        return HttpRequest.from_json(url, body)

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        with expect_format('[{"label": ..., "score": ...}, ...]', http_response):
            return [parse_scored_items(http_response.parse_json(), "label", "score")]

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        # "Invalid state" is Hugging Face's legacy error message for a paused endpoint.
        if http_response.status == 400 and "Invalid state" in http_response.text:
            return failures.build_paused_error(http_response)
        failure = failures.build_status_error(http_response)
        # Status 503 indicates a cold start, which may take minutes, so it is retried like throttling.
        if http_response.status == 503 and isinstance(failure, TransientError):
            return failures.build_throttling_error(http_response)
        return failure
