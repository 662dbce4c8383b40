"""The base class of service adapters, which build requests, parse responses and classify errors."""

import base64
import math
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from blindprobe.arrays import Array
from blindprobe.errors import ImageError, UsageError, VictimError
from blindprobe.options.victim import VictimOptions
from blindprobe.responses.response import Response
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.base import Victim, VictimInfo
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.address import Address
from blindprobe.victims.remote.client import PARSE_ERRORS, HttpClient, HttpRequest, HttpResponse
from blindprobe.victims.remote.extraction import NULL_REFUSAL, VERBATIM_SUFFIX
from blindprobe.victims.remote.nonces import add_nonce_to_image
from blindprobe.victims.remote.oauth import OAuthSession
from blindprobe.victims.remote.secrets import SecretRegistry, unescape_dollars

DEFAULT_TIMEOUT = 30.0  # the default of --timeout, in seconds
# These options describe the request format, and do not identify the model. Settings inside --form or --body enter the
# identity through their digest.
_NON_IDENTITY_OPTIONS = ("form", "body", "method", "poll_url", "poll_until", "api_name")
_PUBLIC_HEADERS = ("accept", "content-type", "host", "user-agent")


@dataclass(frozen=True)
class ApiKeySpec:
    """A vendor's standard API key: its environment `variable`, and the `header` and `prefix` that carry it.

    The key is sent only to the vendor's `domains` or to loopback. Other hosts require --header.
    """

    variable: str
    header: str
    domains: tuple[str, ...]
    prefix: str = ""
    is_required: bool = True


@dataclass(frozen=True)
class ServiceLimits:
    """The documented input limits of a service. Sides are in pixels."""

    min_side: int = 1
    max_side: float = math.inf
    max_file_bytes: float = math.inf
    max_batch_size: float = 1  # maximum number of images per request


class Service(Victim):
    adapter_name: ClassVar[str] = ""  # the prefix of TARGET
    # Names of the options that the adapter supports besides the common ones.
    adapter_options: ClassVar[tuple[str, ...]] = ()
    api_key_spec: ClassVar[ApiKeySpec | None] = None
    has_tensor_input: ClassVar[bool] = False  # supports --mean and the other normalization options
    default_images_in_flight: ClassVar[int] = 16
    limits = ServiceLimits()

    def __init__(self, url: str, options: VictimOptions, pixels: PixelFormat) -> None:
        """`url` is the part of TARGET after the adapter name, and may be empty. No request is sent."""
        self.options, self.pixels = options, pixels
        self.secrets = SecretRegistry(options.setting_variable)
        self._success_counter = failures.SuccessCounter()
        self.address = Address.from_url(url or self.get_default_url(), self.secrets)
        description = self._add_adapter_prefix(self.address.redacted_url_with_userinfo) if url else self.adapter_name
        is_paid = options.remote or not self.address.is_loopback
        super().__init__(info=VictimInfo(description=description, is_remote=True, is_paid=is_paid))
        self.arguments: list[str] = []  # the redacted options that `open_service` copies to `info.service_arguments`
        self.configure_adapter()
        identity = {name: getattr(options, name) for name in self.adapter_options if name not in _NON_IDENTITY_OPTIONS}
        if options.scores_path:  # `VERBATIM_SUFFIX` only disables validation, so it is excluded from the identity
            identity["scores_path"] = options.scores_path.removesuffix(VERBATIM_SUFFIX)
        identity["address"] = self._add_adapter_prefix(self.address.identity) if url else self.adapter_name
        identity["request parameters"] = self.secrets.settings_digest
        self.info = replace(self.info, identity=identity)
        timeout = options.timeout or DEFAULT_TIMEOUT
        self.oauth_session = OAuthSession(options, self.secrets, timeout) if options.uses_oauth else None
        if self.oauth_session:
            self.arguments += self.oauth_session.arguments
        self.client = HttpClient(self.address, self._build_headers(), self.secrets, timeout)

    def get_default_url(self) -> str:
        raise UsageError(f"TARGET must include the service's URL, as in {self.adapter_name}:URL")

    def configure_adapter(self) -> None:
        """Validate the adapter's options, and set the documented properties of the service's responses."""

    def connect_to_server(self) -> None:
        """Fetch the model's metadata from the server, if the protocol has any. No image is sent."""

    @abstractmethod
    def build_request(self, images: Array) -> HttpRequest:
        """Return the HTTP request for the (N, H, W, C) `images`."""

    @abstractmethod
    def parse_responses(self, http_response: HttpResponse, image_count: int) -> Sequence[Response | VictimError]:
        """Return a response or an error for each of the `image_count` images in a successful `http_response`."""

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        """Return the error for an unsuccessful `http_response`."""
        return failures.build_status_error(http_response)

    def is_refusal(self, http_response: HttpResponse) -> bool:
        """Return whether `http_response` is a refusal to classify the image, rather than an error."""
        return http_response.status in self.options.refusal_statuses and not failures.is_budget_exhausted(http_response)

    def send_request(self, request: HttpRequest) -> HttpResponse:
        return (
            self.oauth_session.send_request(self.client, request)
            if self.oauth_session
            else self.client.send_request(request)
        )

    def fetch_metadata(self, path: str) -> HttpResponse:
        """GET `path` on the same server, and raise unless the response is successful."""
        http_response = self.send_request(HttpRequest.create_get_request(self.address.build_url(path)))
        if not http_response.is_success:
            raise self.build_error(http_response)
        return http_response

    def send_images(self, images: Array) -> HttpResponse:
        """Send `images`, and return the final HTTP response, whether it is a result or a failure."""
        return self.send_request(self.build_request(images))

    def query_images(self, images: Array) -> Sequence[Response | VictimError]:
        http_response = self.send_images(images)
        if self.is_refusal(http_response):
            return failures.build_refusal_responses(f"HTTP {http_response.status}", len(images))
        if not http_response.is_success:
            failure = self._success_counter.refine_failure(self.build_error(http_response), http_response.status)
            raise failures.add_size_hint(failure, self.info.geometry, images)
        if http_response.body.strip() in (b"", b"null"):
            return failures.build_refusal_responses(NULL_REFUSAL, len(images))
        responses = self.parse_responses(http_response, len(images))
        if any(
            isinstance(response, Response) and self.secrets.is_secret_in_labels(response.labels or ())
            for response in responses
        ):
            raise http_response.build_format_error("labels that contain no secret from the request")
        self._success_counter.record_responses(responses)
        return responses

    def check_shape(self, shape: tuple[int, ...]) -> None:
        height, width = shape[:2]
        limits, size_hint = self.limits, f"got a {height}x{width} image; set --size"
        if min(height, width) < limits.min_side or max(height, width) > limits.max_side:
            raise ImageError(
                f"{self.adapter_name} accepts sides from {limits.min_side} to {limits.max_side} px, {size_hint}"
            )
        # Adversarial perturbations make a PNG nearly incompressible, so assume the uncompressed size.
        if self.pixels.jpeg_quality is None and math.prod(shape) > limits.max_file_bytes:
            raise ImageError(
                f"{self.adapter_name} accepts files of up to {limits.max_file_bytes / 1e6:.3g} MB, {size_hint}"
            )

    def close(self) -> None:
        self.client.close()
        if self.oauth_session:
            self.oauth_session.close()

    def encode_image(self, image: Array) -> bytes:
        """Return the file to send. Adapters must use this method, which adds the nonce of a repeated request."""
        return add_nonce_to_image(self.pixels.encode_image(image))

    def encode_base64(self, image: Array) -> str:
        return base64.b64encode(self.encode_image(image)).decode()

    def _add_adapter_prefix(self, url: str) -> str:
        """Return `url` in the syntax of TARGET."""
        return f"{self.adapter_name}:{url}" if self.adapter_name else url

    def _build_headers(self) -> dict[str, str]:
        """Return the headers of every request, and append the redacted --header options to `arguments`."""
        headers = {"authorization": self.address.authorization} if self.address.authorization else {}
        for header in self.options.header:
            name, _, raw_value = (part.strip() for part in header.partition(":"))
            if name.lower() in _PUBLIC_HEADERS:
                sent_value, redacted_value = unescape_dollars(raw_value), raw_value
            else:
                sent_value, redacted_value = self.secrets.register_field(name, raw_value)
            headers[name.lower()] = sent_value
            self.arguments += ["--header", f"{name}: {redacted_value}"]
        if self.oauth_session and "authorization" in headers:
            raise UsageError(
                "--token-url sets the Authorization header; remove it from --header, and any user and password from "
                "the URL"
            )
        if (
            self.api_key_spec
            and not self.oauth_session
            and not {self.api_key_spec.header.lower(), "authorization"} & headers.keys()
        ):
            headers |= self._build_api_key_header(self.api_key_spec)
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"the value of the header {name} must be printable ASCII, on one line")
        return headers

    def _build_api_key_header(self, key_spec: ApiKeySpec) -> dict[str, str]:
        value_template = f"{key_spec.prefix}${{{key_spec.variable}}}"
        is_trusted_host = self.address.is_loopback or self.address.host.endswith(key_spec.domains)
        if is_trusted_host and os.environ.get(key_spec.variable):
            return {key_spec.header: self.secrets.expand_variables(value_template)}
        if self.address.is_loopback or not key_spec.is_required:
            return {}
        if is_trusted_host:
            raise UsageError(f"{self.adapter_name} requires an API key; set {key_spec.variable}")
        raise UsageError(
            f"{self.adapter_name} requires an API key; set {key_spec.variable} "
            f"and pass --header '{key_spec.header}: {value_template}'"
        )


@contextmanager
def expect_format(expected_format: str, http_response: HttpResponse) -> Iterator[None]:
    """Replace any parsing error with one that states `expected_format` and quotes `http_response`.

    The original exception is dropped because its message may contain a secret.
    """
    try:
        yield
    except PARSE_ERRORS:
        raise http_response.build_format_error(expected_format) from None


def parse_scored_items(items: Any, label_key: str, score_key: str, full_score: float = 1) -> Response:
    """Parse a list of objects that each have `label_key` and `score_key`. Scores are divided by `full_score`."""
    if not isinstance(items, list):
        raise TypeError(f"items must be a list, got {type(items).__name__}")
    return Response.from_scored_labels(
        [item[label_key] for item in items], [item[score_key] / full_score for item in items]
    )
