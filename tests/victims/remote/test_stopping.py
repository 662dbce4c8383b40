"""Stopping a run interrupts every wait inside a call, after a grace period for billed responses."""

import threading

import pytest
from support.mock_server import MockResponse, make_block_images

from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import RunAborted
from blindprobe.victims import call_context


@pytest.fixture
def send_image_and_stop(start_server, open_service):
    """Return a function that sends one image, and stops the run when the server accepts the job."""

    def send_image_and_stop(submission_headers, poll_response, **options):
        stop_event = threading.Event()

        def handle_request(request):
            stop_event.set()
            return (
                poll_response
                if request.method == "GET"
                else MockResponse({}, 202, {"Location": "/1"} | submission_headers)
            )

        server = start_server(handle_request)
        victim = open_service(server.url, labels_path="result", timeout=3600, classes="cat,dog", **options)
        (response,) = RetryingSender(victim, lambda _: None, None, stop_event).send_batch(make_block_images(1))
        return response

    return send_image_and_stop


@pytest.mark.parametrize(
    ("submission_headers", "poll_response", "options"),
    [
        ({}, {"status": "running"}, {}),
        ({}, MockResponse({}, 503), {}),
        ({"Retry-After": "3000"}, {"status": "running"}, {}),
        ({}, {"status": "running"}, {"rate": 0.001}),
    ],
)
def test_stop_interrupts_stalled_job(submission_headers, poll_response, options, send_image_and_stop, monkeypatch):
    monkeypatch.setattr(call_context, "GRACE_PERIOD_SECONDS", 0.1)
    assert type(send_image_and_stop(submission_headers, poll_response, **options)) is RunAborted


def test_job_that_ends_in_the_grace_period_is_kept(send_image_and_stop, monkeypatch):
    monkeypatch.setattr(call_context, "GRACE_PERIOD_SECONDS", 600)
    assert send_image_and_stop({}, {"status": "done", "result": "dog"}).labels == ("1",)


def test_request_timeout_is_limited_after_a_stop():
    stop_signal = call_context.StopSignal()
    assert stop_signal.limit_timeout(3600) == 3600
    stop_signal.event.set()
    assert stop_signal.limit_timeout(3600) == pytest.approx(call_context.GRACE_PERIOD_SECONDS)
