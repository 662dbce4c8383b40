"""Errors in OpenAI's protocols. A gateway reports those that occur during generation in a body with status 200."""

import json
import re
from dataclasses import replace
from typing import Any

from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import PARSE_ERRORS, HttpResponse

_FAILED_FINISH_REASONS = ("error", "abort")
_CONTENT_FILTER = re.compile(
    "content_policy_violation|content_filter|ResponsibleAIPolicyViolation|flagged_input|input was flagged"
)


def apply_error_status(response: HttpResponse) -> HttpResponse:
    """Return `response` with the HTTP status that the error in its successful body states, if there is one."""
    error = _find_error(response) if response.is_success else None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return replace(response, status=int(code)) if re.fullmatch("[45][0-9][0-9]", code) else response


def raise_for_error(response: HttpResponse) -> None:
    """Raise for an error in a successful body that states no HTTP status. Only an exhausted budget is not retried."""
    if _find_error(response) is None:
        return
    if failures.is_budget_exhausted(response):
        raise failures.build_budget_error(response)
    raise failures.build_transient_error(response)


def is_content_filter(response: HttpResponse) -> bool:
    """Return whether `response` is a content filter's error. A 403 from a proxy or a firewall has no error object."""
    if response.status == 400:
        return _CONTENT_FILTER.search(response.text) is not None
    if response.is_success or response.status == 403:
        return _CONTENT_FILTER.search(json.dumps(_find_error(response))) is not None
    return False


def _find_error(response: HttpResponse) -> Any:
    """Return the error of the body or of its first choice, or None if there is none."""
    try:
        document = response.parse_json()
        if document.get("error"):
            return document["error"]
        choice = document["choices"][0]
        if choice.get("error"):
            return choice["error"]
        return choice["finish_reason"] if choice["finish_reason"] in _FAILED_FINISH_REASONS else None
    except PARSE_ERRORS:
        return None
