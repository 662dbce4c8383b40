"""A user's Python function that wraps a service's SDK. With --remote, it is treated as a paid service."""

from collections.abc import Callable, Sequence

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import BlindprobeError, TransientError, UsageError, VictimError
from blindprobe.options.victim import VictimOptions
from blindprobe.responses.response import Response
from blindprobe.threat.pixel_format import PixelFormat, decode_image
from blindprobe.victims.base import Victim, VictimInfo
from blindprobe.victims.batch_output import parse_batch_output
from blindprobe.victims.error_redaction import redact_credentials, redact_error, redact_item_errors
from blindprobe.victims.geometry import Geometry, append_size_hint
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.adapters import format_option_arguments, reject_unsupported_options
from blindprobe.victims.remote.client import HttpResponse
from blindprobe.victims.remote.secrets import SecretRegistry
from blindprobe.victims.remote.service import Service

_SUPPORTED_OPTIONS = ("remote", "concurrency", "rate")
# These exceptions indicate programming errors, so a retry would be billed and would fail again.
_NON_RETRYABLE_ERRORS = (TypeError, NameError, AttributeError, ImportError, SystemExit)


class RemoteFunction(Victim):
    def __init__(
        self, function: Callable[[Array], object], description: str, options: VictimOptions, pixels: PixelFormat
    ) -> None:
        reject_unsupported_options(options, _SUPPORTED_OPTIONS, "a function")
        if options.workers:
            raise UsageError(
                f"--workers {options.workers} does not apply to a remote function; use --concurrency for parallel calls"
            )
        # The default is one image per call, because a failure within a batch would lose responses that were billed.
        batch_size = options.batch_size or 1
        info = VictimInfo(
            description=description,
            service_arguments=format_option_arguments(options, _SUPPORTED_OPTIONS),
            geometry=Geometry().apply_options(options),
            is_remote=True,
            is_paid=True,
        )
        concurrency = options.concurrency or max(1, Service.default_images_in_flight // batch_size)
        super().__init__(info=info, batch_size=batch_size, concurrency=concurrency)
        self._function, self._pixels, self._refusal_statuses = function, pixels, options.refusal_statuses
        self._success_counter = failures.SuccessCounter()
        self._secrets = SecretRegistry()

    def query_images(self, images: Array) -> Sequence[Response | VictimError]:
        try:
            output = self._function(self._apply_compression(images))
        except BlindprobeError as error:
            raise redact_error(error) from None
        except (Exception, SystemExit) as error:
            return self._handle_exception(error, images)
        try:
            responses = redact_item_errors(parse_batch_output(output, len(images)))
        except VictimError as error:
            raise redact_error(error) from None
        self._success_counter.record_responses(responses)
        return responses

    def _apply_compression(self, images: Array) -> Array:
        """Return a copy of the (N, H, W, C) `images`, after a JPEG round trip if --pixels selects JPEG."""
        if self._pixels.jpeg_quality is None:
            return images.copy()
        return np.stack([decode_image(self._pixels.encode_image(image)) for image in images])

    def _handle_exception(self, error: BaseException, images: Array) -> list[Response]:
        """Return a refusal if `error` has a --refusal status. Otherwise raise the corresponding redacted error."""
        error_text = f"{type(error).__name__}: {redact_credentials(str(error))}"
        http_response = _extract_http_response(error, error_text, self._secrets)
        if http_response is None:
            error_type = VictimError if isinstance(error, _NON_RETRYABLE_ERRORS) else TransientError
            message = f"the model function raised {self._secrets.format_excerpt(error_text)}"
            raise error_type(append_size_hint(message, self.info.geometry, images)) from None
        if http_response.status in self._refusal_statuses and not failures.is_budget_exhausted(http_response):
            return failures.build_refusal_responses(f"HTTP {http_response.status}", len(images))
        failure = self._success_counter.refine_failure(failures.build_status_error(http_response), http_response.status)
        raise failures.add_size_hint(failure, self.info.geometry, images) from None


def _extract_http_response(error: BaseException, error_text: str, secrets: SecretRegistry) -> HttpResponse | None:
    """Return the HTTP error status and headers of `error` or `error.response`, with `error_text` as the body."""
    for source in (getattr(error, "response", None), error):
        for attribute_name in ("status_code", "status", "code"):
            status = getattr(source, attribute_name, None)
            if isinstance(status, int) and status in failures.FAILURE_STATUSES:
                return HttpResponse(int(status), getattr(source, "headers", None) or {}, error_text.encode(), secrets)
    return None
