"""Poll an asynchronous service for the result of a job.

The image is submitted once. Failed polls are retried here, because submitting a new job would be billed again.
"""

import re
import time
from collections.abc import Callable
from enum import Enum, auto
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urljoin

from blindprobe.errors import RunAborted, TransientError, VictimError
from blindprobe.victims.call_context import get_call_context
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.address import register_query
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.json_path import JsonPath
from blindprobe.victims.remote.secrets import SecretRegistry
from blindprobe.victims.remote.service import Service

JOB_TIMEOUT_MULTIPLIER = 4  # a job's timeout, as a multiple of --timeout
# The intervals between polls are in seconds.
_INITIAL_POLL_INTERVAL, _MAX_POLL_INTERVAL, _POLL_BACKOFF_FACTOR = 0.02, 2.0, 1.5
# Matches a field such as {id} in --poll-url, but not a variable such as ${KEY}.
_TEMPLATE_FIELD = re.compile(r"(?<!\$)\{([^{}]+)\}")
_LINK_HEADERS = ("Operation-Location", "Location")
_STATUS_LINK_FIELD = re.compile(r"(status|poll|polling).?(url|uri)", re.I)
_RESULT_LINK_FIELD = re.compile(r"(result|response|output)s?.?(url|uri)", re.I)
_OTHER_LINK_FIELD = re.compile(r"(job|task).?(url|uri)|location|href", re.I)
_PROGRESS_FIELD = re.compile(r"progress.*|percent.?(completed?|done)", re.I)
_STATE_FIELD = re.compile(r"((job|task).?)?(status|state)|done|ready", re.I)
_PENDING_STATE = re.compile(
    r"pending|queued|in.?queue|waiting|accepted|submitted|received|created|scheduled|not.?started"
    r"|start(ing|ed)|running|processing|in.?progress|retry|false",
    re.I,
)
_FINISHED_STATE = re.compile(r"succe(ss|ssful|eded)|completed?|finished|done|ready|ok|true", re.I)
_FAILED_STATE = re.compile(r"fail(ed|ure)?|error(ed)?|cancell?ed|aborted|revoked|expired|timed?.?out", re.I)


class ContentKind(Enum):
    """What the body of a response contains, regardless of any job status in it."""

    NO_PREDICTION = auto()
    AMBIGUOUS = auto()  # the body parses as a prediction but may be a progress report, such as {"progress": 0.5}
    PREDICTION = auto()


class JobPoller:
    """Detects queued jobs of `service`, and polls them as --poll-url and --poll-until specify."""

    def __init__(self, service: Service, classify_content: Callable[[HttpResponse], ContentKind]) -> None:
        self._service, self._classify_content = service, classify_content
        self._url_template: str | None = None
        self.arguments: list[str] = []
        if service.options.poll_url:
            self._url_template, redacted_template = _register_url_template(service.options.poll_url, service.secrets)
            self.arguments = ["--poll-url", redacted_template]
        self._template_paths = {
            expression: JsonPath("--poll-url", expression)
            for expression in _TEMPLATE_FIELD.findall(self._url_template or "")
        }
        poll_until = service.options.poll_until
        self._completion_path = JsonPath("--poll-until", poll_until) if poll_until else None

    def is_job_queued(self, response: HttpResponse) -> bool:
        """Return whether `response` acknowledges a job whose result must be polled."""
        if response.status == HTTPStatus.ACCEPTED:
            return True
        if not response.is_success:
            return False
        if self._url_template or self._completion_path:
            return not (self._has_finished_status(response) and self._can_contain_prediction(response))
        if response.status == HTTPStatus.CREATED and "Location" in response.headers:
            is_ambiguous = self._classify_content(response) is ContentKind.AMBIGUOUS
            if is_ambiguous and not self._has_finished_status(response):
                return True
        # Without --poll-url or --poll-until, a status such as "pending" may be the predicted label.
        is_acknowledgment = _PENDING_STATE.fullmatch(_get_job_state(response)) or _find_link(
            response, _STATUS_LINK_FIELD
        )
        return bool(is_acknowledgment) and not self._can_contain_prediction(response)

    def wait_for_result(self, submission_response: HttpResponse) -> HttpResponse:
        """Poll the job in `submission_response`, and return its final response: a result or a failure."""
        service = self._service
        service.client.limit_rate(service.options.rate)
        deadline = time.monotonic() + JOB_TIMEOUT_MULTIPLIER * service.client.timeout
        status_url = self._resolve_same_origin_link(self._find_status_link(submission_response))
        response = self._poll_job(status_url, submission_response, deadline, is_result_url=False)
        if not response.is_success or self._can_contain_prediction(response):
            return response
        link = _find_link(response, _RESULT_LINK_FIELD) or _find_link(submission_response, _RESULT_LINK_FIELD)
        if link is None or self._resolve_same_origin_link(link) == status_url:
            return response
        return self._poll_job(self._resolve_same_origin_link(link), response, deadline, is_result_url=True)

    def _poll_job(self, url: str, response: HttpResponse, deadline: float, *, is_result_url: bool) -> HttpResponse:
        """Request `url` with exponential backoff until the job ends or `time.monotonic()` would exceed `deadline`.

        `response` is the previous response. `is_result_url` means that the service has already reported completion.
        """
        service, interval = self._service, _INITIAL_POLL_INTERVAL
        while True:
            delay = max(interval, failures.parse_retry_after(response) or 0)
            if time.monotonic() + delay > deadline:
                raise VictimError(
                    f"the job timed out after {JOB_TIMEOUT_MULTIPLIER * service.client.timeout:g} s; see --timeout and "
                    f"--poll-until (the last response was {failures.describe_response(response)})"
                )
            get_call_context().stop_signal.sleep(delay)
            interval = min(interval * _POLL_BACKOFF_FACTOR, _MAX_POLL_INTERVAL)
            try:
                response = service.send_request(HttpRequest.create_get_request(url))
            except TransientError:
                continue
            if response.status in (HTTPStatus.FOUND, HTTPStatus.SEE_OTHER):
                url = self._resolve_same_origin_link(urljoin(url, response.headers.get("Location", "")))
            elif self._has_job_ended(response, is_result_url):
                return response

    def _has_job_ended(self, response: HttpResponse, is_result_url: bool) -> bool:
        if response.status == HTTPStatus.ACCEPTED:
            return False
        if not response.is_success:
            return self._service.is_refusal(response) or not isinstance(
                self._service.build_error(response), TransientError
            )
        if self._has_finished_status(response):
            return True
        state = _get_job_state(response)
        if _FAILED_STATE.fullmatch(state):
            raise VictimError(f"the job failed: {response.excerpt}")
        if _PENDING_STATE.fullmatch(state) or (state and _has_partial_progress(response)):
            return False
        if is_result_url or self._completion_path:
            return is_result_url
        if state:  # an unknown status may accompany a partial result
            raise RunAborted(
                f"unknown job status; pass --poll-until \"status == 'WORD'\" with the final status: {response.excerpt}"
            )
        content_kind = self._classify_content(response)
        if content_kind is ContentKind.NO_PREDICTION:
            return False
        if content_kind is ContentKind.AMBIGUOUS or _has_partial_progress(response):
            raise RunAborted(
                f"the polled response has no job status, and may be a progress report: {response.excerpt}. Pass "
                "--poll-until with a JMESPath that is true only of a result, such as '!progress', or --poll-until @ if "
                "every response with status 200 is a result"
            )
        return True

    def _can_contain_prediction(self, response: HttpResponse) -> bool:
        return self._classify_content(response) is not ContentKind.NO_PREDICTION

    def _has_finished_status(self, response: HttpResponse) -> bool:
        if self._completion_path is None:
            state = _get_job_state(response)
            if state.lower() in ("ok", "success") and _has_partial_progress(response):
                return False  # this status describes the request, not the job
            return bool(_FINISHED_STATE.fullmatch(state))
        try:
            return bool(self._completion_path.find_value(_parse_body(response)))
        except LookupError:
            return False

    def _find_status_link(self, submission_response: HttpResponse) -> str:
        fields = _parse_fields(submission_response)
        if self._url_template:
            try:
                return _TEMPLATE_FIELD.sub(
                    lambda match: self._resolve_template_field(match, fields), self._url_template
                )
            except LookupError as path:
                raise submission_response.build_format_error(f"a job ID or URL at {path}") from None
        links = [submission_response.headers.get(name) for name in _LINK_HEADERS]
        links += [
            _find_link(submission_response, name)
            for name in (_STATUS_LINK_FIELD, _OTHER_LINK_FIELD, _RESULT_LINK_FIELD)
        ]
        if link := next(filter(None, links), None):
            return link
        id_field = next((name for name in fields if name.lower().endswith("id") and name.isidentifier()), "id")
        raise VictimError(
            f"the service accepted a job without a status URL ({failures.describe_response(submission_response)}). "
            f"Pass the URL to poll, as in --poll-url '/jobs/{{{id_field}}}'"
        )

    def _resolve_template_field(self, match: re.Match[str], fields: dict[str, Any]) -> str:
        """Return the value in `fields` for the {JMESPath} in `match`, percent-encoded unless it starts the URL."""
        path = self._template_paths[match[1]]
        value = path.find_value(fields)
        if not isinstance(value, str | int):
            raise LookupError(path.description)
        is_url = match.start() == 0
        return str(value) if is_url else quote(str(value))

    def _resolve_same_origin_link(self, link: str) -> str:
        url = self._service.address.resolve_link(link)
        if url is None:
            redacted_link = self._service.secrets.format_excerpt(link.partition("?")[0])
            raise RunAborted(
                f"the job's result is on another server, {redacted_link}, and only the server in TARGET is contacted; "
                "see --poll-url"
            )
        return url


def _register_url_template(raw_template: str, secrets: SecretRegistry) -> tuple[str, str]:
    """Return --poll-url in the form to request and in its redacted form. Its path or query may contain an API key."""
    path, separator, query = raw_template.partition("?")
    sent_query, redacted_query = register_query(query, secrets, _TEMPLATE_FIELD.search)
    origin = match[0] if (match := re.match(r"\w+://[^/]*", path)) else ""
    path, redacted_path = secrets.redact_path(path.removeprefix(origin))
    return secrets.expand_variables(
        origin + path
    ) + separator + sent_query, origin + redacted_path + separator + redacted_query


def is_pending_state(label: str) -> bool:
    return label.lower() != "false" and bool(_PENDING_STATE.fullmatch(label))


def _parse_body(response: HttpResponse) -> Any:
    try:
        return response.parse_json()
    except VictimError:
        return response.text.strip()


def _parse_fields(response: HttpResponse) -> dict[str, Any]:
    document = _parse_body(response)
    return document if isinstance(document, dict) else {}


def _find_link(response: HttpResponse, field_name_pattern: re.Pattern[str]) -> str | None:
    links = (value for name, value in _parse_fields(response).items() if field_name_pattern.fullmatch(name))
    return next((link for link in links if link and isinstance(link, str)), None)


def _has_partial_progress(response: HttpResponse) -> bool:
    values = [value for name, value in _parse_fields(response).items() if _PROGRESS_FIELD.fullmatch(name)]
    return any(value not in (None, 1, 100, "100%") for value in values)


def _get_job_state(response: HttpResponse) -> str:
    """Return the job status in `response`, or "" if it has none. `done` and `ready` fields give "True" or "False"."""
    values = [value for name, value in _parse_fields(response).items() if _STATE_FIELD.fullmatch(name)]
    states = [str(value) for value in values if isinstance(value, str | bool)]
    # In {"status": "ok", "state": "running"}, "ok" describes the request and not the job.
    for state_pattern in (_FAILED_STATE, _PENDING_STATE):
        for state in filter(state_pattern.fullmatch, states):
            return state
    return states[0] if states else ""
