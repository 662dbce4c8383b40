"""Classification of errors as rate limits or exhausted quotas, based on the response body."""

import json

import pytest
from support.mock_server import MockResponse, make_block_images

from blindprobe.errors import RunAborted, TransientError

IMAGES = make_block_images(1)


def build_quota_error(quota_ids, retry_delay):
    """Return a Google API error body whose `details` lie beyond the prefix that error messages quote."""
    details = [{"violations": [{"quotaId": quota_id} for quota_id in quota_ids]}, {"retryDelay": retry_delay}]
    error = {"code": 429, "message": "Quota exceeded for metric " + "requests/" * 50, "details": details}
    return json.dumps([{"error": error}], indent=2).encode()


@pytest.mark.parametrize(
    ("body", "headers", "expected_delay"),
    [
        (build_quota_error(["RequestsPerMinutePerProject"], "37s"), {}, 37),
        (build_quota_error(["Requests"], "0.5s"), {}, 0.5),
        (build_quota_error(["RequestsPerMinutePerProject"], "37s"), {"Retry-After": "2"}, 2),
        (build_quota_error(["RequestsPerMinutePerProject"], None), {}, None),
        ({"error": "Quota exceeded. Please retry in 800ms."}, {}, 0.8),
        ({"error": "Limit of tokens per day reached. Please try again in 1m12.5s."}, {}, 72.5),
    ],
    ids=["per minute", "delay only", "header first", "window only", "milliseconds", "minutes"],
)
def test_short_rate_limit_is_retried_after_its_delay(body, headers, expected_delay, start_server, open_service):
    with pytest.raises(TransientError) as error_info:
        open_service(start_server(lambda _: MockResponse(body, 429, headers)).url).query_images(IMAGES)
    assert (error_info.value.is_throttled, error_info.value.retry_after) == (True, pytest.approx(expected_delay))


@pytest.mark.parametrize("quota_ids", [["RequestsPerDayPerProject"], ["TokensPerMinute", "RequestsPerDay-FreeTier"]])
def test_daily_quota_aborts_run_despite_short_delay(quota_ids, start_server, open_service):
    with pytest.raises(RunAborted):
        open_service(start_server(lambda _: MockResponse(build_quota_error(quota_ids, "12s"), 429)).url).query_images(
            IMAGES
        )


@pytest.mark.parametrize("status", [400, 422, 429])
@pytest.mark.parametrize("error_code", ["budget_exceeded", "insufficient_quota", "billing_hard_limit_reached"])
def test_exhausted_budget_aborts_run_with_any_status(error_code, status, start_server, open_service):
    error = MockResponse({"error": {"message": "details " * 50, "type": error_code}}, status)
    server = start_server(lambda _: "cat" if len(server.requests) == 1 else error)
    victim = open_service(server.url)
    victim.query_images(IMAGES)
    with pytest.raises(RunAborted) as error_info:
        victim.query_images(IMAGES)
    assert "--refusal" not in str(error_info.value)
