"""Adapter for a generic HTTP endpoint that takes one image and returns JSON, synchronously or by polling."""

import re
from contextlib import suppress
from http import HTTPStatus

from blindprobe.arrays import Array
from blindprobe.data.class_list import read_class_list
from blindprobe.errors import RunAborted, UsageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.remote import failures, payloads
from blindprobe.victims.remote.client import PARSE_ERRORS, HttpRequest, HttpResponse
from blindprobe.victims.remote.extraction import AmbiguousScoresError, ResponseExtractor
from blindprobe.victims.remote.jobs import ContentKind, JobPoller, is_pending_state
from blindprobe.victims.remote.json_path import decode_json_string
from blindprobe.victims.remote.service import Service

_BARE_TEXT = re.compile(r"[^<{\[]{1,300}")  # matches a short plain-text body, but not HTML or malformed JSON


class Endpoint(Service):
    adapter_options = ("form", "body", "method", "poll_url", "poll_until", "labels_path", "scores_path", "full_score")

    def configure_adapter(self) -> None:
        options = self.options
        self._encode_payload: payloads.PayloadEncoder = payloads.encode_raw
        if options.form and options.body:
            raise UsageError("--form and --body are mutually exclusive; pass only one")
        if options.form:
            self._encode_payload, self.arguments = payloads.build_form_encoder(options.form, self.secrets)
        if options.body:
            self._encode_payload, self.arguments = payloads.build_body_encoder(options.body, self.secrets)
        self._extractor = ResponseExtractor(options.labels_path, options.scores_path, options.full_score)
        self._class_names = ClassNames(read_class_list(options.classes)) if options.classes else None
        self._job_poller = JobPoller(self, self._classify_content)
        self.arguments += self._job_poller.arguments

    def build_request(self, images: Array) -> HttpRequest:
        body, content_type = self._encode_payload(self.encode_image(images[0]), self.pixels.media_type)
        return HttpRequest(self.address.url.url, body, {"Content-Type": content_type}, self.options.method or "POST")

    def send_images(self, images: Array) -> HttpResponse:
        http_response = super().send_images(images)
        return (
            self._job_poller.wait_for_result(http_response)
            if self._job_poller.is_job_queued(http_response)
            else http_response
        )

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        try:
            document = http_response.parse_json()
        except VictimError as error:
            if not _BARE_TEXT.fullmatch(http_response.text.strip()):
                raise
            if not self.options.classes:  # a proxy's error text would otherwise be parsed as a new label
                raise VictimError(
                    f"{error}. If the service responds in plain text, list its classes with --classes"
                ) from None
            document = http_response.text.strip()
        return [self._extractor.extract_response(document, http_response)]

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        if http_response.status == HTTPStatus.METHOD_NOT_ALLOWED and self._is_gradio_app():
            return RunAborted(f"the URL is a Gradio app; pass TARGET as gradio:{self.info.description}")
        return failures.build_status_error(http_response)

    def _classify_content(self, http_response: HttpResponse) -> ContentKind:
        """Return whether the body of `http_response` is a prediction, is not one, or is ambiguous.

        A prediction requires evidence: a match with --labels-path, --scores-path or --classes, or a structure that only
        predictions have.
        """
        try:
            (response,) = self.parse_responses(http_response, 1)
        except AmbiguousScoresError:
            return ContentKind.AMBIGUOUS
        except VictimError:
            return ContentKind.NO_PREDICTION
        if response.labels == ():
            return ContentKind.NO_PREDICTION
        if self._has_only_known_classes(response):
            return ContentKind.PREDICTION
        if response.scores is None and any(map(is_pending_state, response.labels or ())):
            return ContentKind.AMBIGUOUS
        if {self.options.labels_path, self.options.scores_path} - {None, "@"}:
            return ContentKind.PREDICTION
        if response.scores is None:
            return ContentKind.AMBIGUOUS
        if response.labels is None:
            return ContentKind.PREDICTION if len(response.scores) > 1 else ContentKind.AMBIGUOUS
        document = decode_json_string(http_response.parse_json())
        is_score_mapping = isinstance(document, dict) and not {"label", "score"} <= document.keys()
        return ContentKind.AMBIGUOUS if is_score_mapping else ContentKind.PREDICTION

    def _has_only_known_classes(self, response: Response) -> bool:
        class_names = self._class_names
        if class_names is None or response.labels is None or response.integers is not None:
            return False
        try:
            return all(class_names.normalize_label(label) in class_names.aliases for label in response.labels)
        except VictimError:
            return False

    def _is_gradio_app(self) -> bool:
        with suppress(*PARSE_ERRORS):
            config = self.send_request(
                HttpRequest.create_get_request(self.address.build_url(f"{self.address.path}/config"))
            ).parse_json()
            return "components" in config and "dependencies" in config
        return False
