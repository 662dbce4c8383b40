"""Map a failed request to an error that retries it, fails the image, or aborts the run."""

import email.utils
import re
import threading
import time
from collections.abc import Iterable

from blindprobe.arrays import Array
from blindprobe.errors import AccessBlocked, RunAborted, TransientError, VictimError
from blindprobe.formatting import format_count
from blindprobe.responses.response import Response
from blindprobe.victims.geometry import Geometry, append_size_hint
from blindprobe.victims.remote.client import HttpResponse

Failure = VictimError | RunAborted

_QUOTA_EXCEEDED_PATTERN = re.compile(
    r"insufficient.?(quota|credit|fund)|quota.{0,9}(exceed|exhaust|spent)|per.?(day|month)|daily|monthly", re.I
)
# Matches Hugging Face's error message for a paused endpoint, which is the same for every protocol that it hosts.
_ENDPOINT_PAUSED_PATTERN = re.compile(r"(endpoint|space) is paused", re.I)
_SHORT_QUOTA_WINDOW = re.compile(r"second|minute", re.I)
# Google sends a short retryDelay even where the violated quota is a daily one.
_DAILY_QUOTA_ID = re.compile(r"quota_?id\W{1,9}\w*Per(Day|Month)", re.I)
# Gateways and vendors send these budget errors with HTTP status 400, 402, 422 or 429.
_BUDGET_EXHAUSTED_PATTERN = re.compile(
    r"budget_exceeded|budget has been exceeded|insufficient.?(quota|credit|fund|balance)|billing_hard_limit"
    r"|credit balance is too low",
    re.I,
)
_RETRY_DELAY_PATTERN = re.compile(
    r"(?:retry_?delay|(?:retry|try again) in)\W{1,9}((?:\d+(?:\.\d+)?(?:ms|h|m|s))+)\b", re.I
)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
FAILURE_STATUSES = range(400, 600)
_ACCESS_DENIED_STATUSES = (401, 402, 403)


class SuccessCounter:
    """Counts successful responses, after which a failure is not due to the credentials or the request format."""

    def __init__(self) -> None:
        self._success_count = 0
        self._lock = threading.Lock()

    def record_responses(self, responses: Iterable[Response | VictimError]) -> None:
        with self._lock:
            self._success_count += sum(isinstance(response, Response) for response in responses)

    def refine_failure(self, failure: Failure, status: int) -> Failure:
        """Reinterpret a `failure` with the HTTP `status` if earlier responses succeeded.

        An access denial then means that the client is blocked, and a rejected request may be a refusal.
        """
        if not self._success_count:
            return failure
        if status in _ACCESS_DENIED_STATUSES and isinstance(failure, RunAborted):
            return AccessBlocked(
                f"blocked after {format_count(self._success_count, 'successful response', 'successful responses')}: "
                f"{failure}"
            )
        if status in FAILURE_STATUSES and not isinstance(failure, TransientError | RunAborted):
            return VictimError(
                f"{failure}. If the service uses this status to refuse an image, pass --refusal {status}"
            )
        return failure


def build_refusal_responses(reason: str, image_count: int) -> list[Response]:
    """Return the refusal response for a request with one image.

    Raise if `image_count` exceeds 1, so that the sender retries each image individually.
    """
    if image_count > 1:
        raise VictimError(f"the service refused a batch of {image_count} images ({reason})")
    return [Response.from_refusal(reason)]


def add_size_hint(failure: Failure, geometry: Geometry, images: Array) -> Failure:
    """Append a hint about --size to `failure`, unless it is transient or fatal and so unrelated to `images`."""
    if isinstance(failure, TransientError | RunAborted):
        return failure
    return VictimError(append_size_hint(str(failure), geometry, images))


def build_status_error(response: HttpResponse) -> Failure:
    """Return the error for the status of `response` under standard HTTP semantics, which adapters may override."""
    status = response.status
    if status in (400, 503) and _ENDPOINT_PAUSED_PATTERN.search(response.text):
        return build_paused_error(response)
    if status in (401, 407):
        return build_credentials_error(response)
    if 400 <= status < 500 and status != 429 and is_budget_exhausted(response):
        return build_budget_error(response)
    if status in (402, 403) or (status == 429 and _is_quota_exhausted(response)):
        return RunAborted(
            f"the service denied access; check the credentials and the quota ({describe_response(response)})"
        )
    if 300 <= status < 400:
        location = response.secrets.format_excerpt(response.headers.get("Location", "").partition("?")[0])
        return RunAborted(
            f"the service redirects to {location} (HTTP {status}). Redirects are not followed; pass that URL as TARGET"
        )
    if status in (404, 405, 410, 501):
        return RunAborted(
            f"the service has no such endpoint or model; check the URL in TARGET ({describe_response(response)})"
        )
    if status == 429:
        return build_throttling_error(response)
    if status == 408 or status >= 500:
        return build_transient_error(response)
    return build_rejection_error(response)


def build_credentials_error(response: HttpResponse) -> RunAborted:
    return RunAborted(f"the service rejected the credentials ({describe_response(response)})")


def is_budget_exhausted(response: HttpResponse) -> bool:
    """Return whether the error in `response` reports that the account's budget or credit is exhausted."""
    return _BUDGET_EXHAUSTED_PATTERN.search(response.text) is not None


def build_budget_error(response: HttpResponse) -> RunAborted:
    return RunAborted(
        f"the account's budget or quota is exhausted; increase it and rerun the command ({describe_response(response)})"
    )


def build_paused_error(response: HttpResponse) -> RunAborted:
    return RunAborted(f"the endpoint is paused; restart it and rerun the command ({describe_response(response)})")


def build_rejection_error(response: HttpResponse) -> VictimError:
    return VictimError(f"the service rejected the request ({describe_response(response)})")


def build_throttling_error(response: HttpResponse) -> TransientError:
    delay = parse_retry_after(response)
    if delay is None:
        delay = _parse_retry_delay(response.text)
    return TransientError(describe_response(response), retry_after=delay, is_throttled=True)


def build_transient_error(response: HttpResponse) -> TransientError:
    return TransientError(describe_response(response), retry_after=parse_retry_after(response))


def describe_response(response: HttpResponse) -> str:
    return f"HTTP {response.status}: {response.excerpt}"


def parse_retry_after(response: HttpResponse) -> float | None:
    """Return the delay in seconds from the Retry-After header, which is a number or a date, or None."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    date = email.utils.parsedate_tz(value)
    return None if date is None else max(0.0, email.utils.mktime_tz(date) - time.time())


def _parse_retry_delay(body: str) -> float | None:
    """Return the seconds in a delay such as `"retryDelay": "37s"` or "try again in 1m12.5s"."""
    delay_match = _RETRY_DELAY_PATTERN.search(body)
    if delay_match is None:
        return None
    parts = re.findall(r"([\d.]+)([a-z]+)", delay_match[1].lower())
    return sum(float(value) * _SECONDS_PER_UNIT[unit] for value, unit in parts)


def _is_quota_exhausted(response: HttpResponse) -> bool:
    """Return whether a 429 `response` reports a quota that will not reset in time for a retry.

    The entire body is searched for a short quota window, because it may occur after the excerpt.
    """
    body = response.text
    if parse_retry_after(response) is not None:
        return False
    if _DAILY_QUOTA_ID.search(body):
        return True
    if _SHORT_QUOTA_WINDOW.search(body) or _parse_retry_delay(body) is not None:
        return False
    return is_budget_exhausted(response) or _QUOTA_EXCEEDED_PATTERN.search(response.excerpt) is not None
