"""Adapters for Azure Custom Vision and Azure Image Analysis."""

import re
from dataclasses import replace

from blindprobe.arrays import Array
from blindprobe.errors import RunAborted, UsageError
from blindprobe.responses.response import Response
from blindprobe.victims.remote import failures, payloads
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.service import ApiKeySpec, Service, ServiceLimits, expect_format, parse_scored_items

_DOMAINS = (".cognitiveservices.azure.com", ".api.cognitive.microsoft.com")
_DEFAULT_QUERY_PARAMETERS = {"api-version": "2023-10-01", "features": "tags"}


class CustomVision(Service):
    adapter_name = "azure-custom-vision"
    api_key_spec = ApiKeySpec("VISION_PREDICTION_KEY", "Prediction-Key", _DOMAINS)
    limits = ServiceLimits(1, 10_240, 4 * 2**20)

    def configure_adapter(self) -> None:
        iteration_match = re.match(r".*/prediction/[^/]+/classify/iterations/[^/]+", self.address.path, re.I)
        if not iteration_match:
            raise UsageError(
                "TARGET must be a prediction URL of the form "
                f"{self.adapter_name}:https://HOST/customvision/v3.1/prediction/PROJECT/classify/iterations/NAME/image"
            )
        # Without /nostore, the service would store every query image and offer it as training data.
        self._url = self.address.build_url(f"{iteration_match[0]}/image/nostore")
        self.info = replace(self.info, score_scale="probabilities")

    def build_request(self, images: Array) -> HttpRequest:
        body, content_type = payloads.build_file_upload_encoder("imageData")(
            self.encode_image(images[0]), self.pixels.media_type
        )
        return HttpRequest(self._url, body, {"Content-Type": content_type})

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        with expect_format('"predictions" with a tagName and a probability', http_response):
            return [parse_scored_items(http_response.parse_json()["predictions"], "tagName", "probability")]

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        if http_response.status == 400 and re.search(
            "BadRequest(Invalid)?(Iteration|Project|Publish)", http_response.text
        ):
            return RunAborted(
                "the Custom Vision project or iteration is invalid or unpublished "
                f"({failures.describe_response(http_response)})"
            )
        return failures.build_status_error(http_response)


class ImageAnalysis(Service):
    adapter_name = "azure-image-analysis"
    api_key_spec = ApiKeySpec("VISION_KEY", "Ocp-Apim-Subscription-Key", _DOMAINS)
    limits = ServiceLimits(51, 15_999, 20 * 2**20)

    def configure_adapter(self) -> None:
        self.info = replace(self.info, is_multi_label=True, score_scale="probabilities")
        root_path = self.address.path.partition("/computervision")[0]
        user_query = self.address.url.query or ""
        query = "&".join(
            f"{name}={value}" for name, value in _DEFAULT_QUERY_PARAMETERS.items() if f"{name}=" not in user_query
        )
        self._url = self.address.build_url(f"{root_path}/computervision/imageanalysis:analyze", query)

    def build_request(self, images: Array) -> HttpRequest:
        return HttpRequest(self._url, self.encode_image(images[0]), {"Content-Type": "application/octet-stream"})

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        with expect_format('"tagsResult" with values that have a name and a confidence', http_response):
            return [parse_scored_items(http_response.parse_json()["tagsResult"]["values"], "name", "confidence")]
