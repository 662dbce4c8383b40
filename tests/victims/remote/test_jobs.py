"""Asynchronous services, which are polled for the result of a job."""

import pytest
from support.mock_server import MockResponse, RawResponse, make_block_images

from blindprobe.errors import RunAborted, TransientError, VictimError
from blindprobe.victims.remote import jobs

JOB_FINISHED_RESPONSE = {"status": "SUCCEEDED", "result": "cat"}
JOB_ACCEPTED_RESPONSE = MockResponse({}, 202, {"Location": "/jobs/7"})


@pytest.fixture
def query_job_service(start_server, open_service, monkeypatch):
    """Return a function that queries a server which sends `mock_responses` in order, and repeats the last."""
    monkeypatch.setattr(jobs, "_INITIAL_POLL_INTERVAL", 0.001)

    def query_job_service(*mock_responses, **options):
        server = start_server(lambda _: mock_responses[min(len(server.requests), len(mock_responses)) - 1])
        (response,) = open_service(f"{server.url}/jobs", labels_path="result", **options).query_images(
            make_block_images(1)
        )
        return response, [(request.method, request.path) for request in server.requests]

    return query_job_service


@pytest.mark.parametrize(
    ("submission_response", "options"),
    [
        (JOB_ACCEPTED_RESPONSE, {}),
        (MockResponse(b"", 202, {"Operation-Location": "jobs/7"}), {}),
        (MockResponse({"status_url": "/jobs/7"}, 202), {}),
        ({"status": "queued", "result": None, "resultUrl": "/jobs/7"}, {}),
        ({"job": {"id": 7}}, {"poll_url": "/jobs/{job.id}"}),
        ({"status": "ok", "id": "7"}, {"poll_url": "/jobs/{id}"}),
        (MockResponse({"urls": {"get": "/jobs/7"}}, 201), {"poll_url": "{urls.get}"}),
    ],
)
def test_status_url_is_found_in_submission_response(submission_response, options, query_job_service):
    response, requests = query_job_service(submission_response, JOB_FINISHED_RESPONSE, **options)
    assert (response.labels, requests) == (("cat",), [("POST", "/jobs"), ("GET", "/jobs/7")])


@pytest.mark.parametrize(
    "interim_response",
    [
        MockResponse({}, 202),
        {"status": "IN_PROGRESS", "result": "dog"},
        {"status": "ok", "state": "running", "result": None},
        {"done": False},
        {"result": None},
        MockResponse({}, 429),
        MockResponse({}, 502),
        RawResponse(),
        MockResponse({}, 303, {"Location": "/results/7"}),
    ],
)
def test_interim_response_continues_polling_without_resubmitting(interim_response, query_job_service):
    response, requests = query_job_service(
        JOB_ACCEPTED_RESPONSE, interim_response, interim_response, JOB_FINISHED_RESPONSE
    )
    assert (response.labels, [method for method, _ in requests]) == (("cat",), ["POST", "GET", "GET", "GET"])


def test_finished_job_can_be_refusal(query_job_service):
    assert query_job_service(JOB_ACCEPTED_RESPONSE, {"status": "done", "result": None})[0].refusal == "null"
    assert query_job_service(JOB_ACCEPTED_RESPONSE, MockResponse({}, 500), refusal=("500",))[0].refusal == "HTTP 500"


def test_unknown_job_status_requires_poll_until(query_job_service):
    mock_responses = (
        JOB_ACCEPTED_RESPONSE,
        {"status": "baking", "result": "dog"},
        {"status": "baked", "result": "cat"},
    )
    with pytest.raises(RunAborted, match="--poll-until"):
        query_job_service(*mock_responses)
    assert query_job_service(*mock_responses, poll_until="status == 'baked'")[0].labels == ("cat",)


def test_label_named_pending_is_not_job_status(query_job_service):
    assert query_job_service({"status": "pending", "result": "pending"})[0].labels == ("pending",)


@pytest.mark.parametrize(
    ("mock_responses", "options", "expected_message"),
    [
        ([{"task_id": "7", "status": "queued", "result": None}], {}, "--poll-url '/jobs/{task_id}'"),
        ([{"task_id": "7"}], {"poll_url": "/jobs/{id}"}, "a job ID or URL at --poll-url id"),
        ([JOB_ACCEPTED_RESPONSE, {"status": "failed", "result": None}], {}, "the job failed"),
        (
            [JOB_ACCEPTED_RESPONSE, {"status": "running"}],
            {"timeout": 0.1},
            "timed out after|no response|incomplete after",
        ),
    ],
)
def test_job_without_result_raises_error(mock_responses, options, expected_message, query_job_service):
    with pytest.raises(VictimError, match=expected_message) as error_info:
        query_job_service(*mock_responses, **options)
    assert "timeout" in options or not isinstance(error_info.value, TransientError)


def test_cross_origin_link_is_not_requested(query_job_service, start_server):
    other_server = start_server(lambda _: JOB_FINISHED_RESPONSE)
    redirect_headers = {"Location": f"{other_server.url}/7"}
    for mock_responses in (
        [MockResponse({}, 202, redirect_headers)],
        [JOB_ACCEPTED_RESPONSE, MockResponse({}, 303, redirect_headers)],
    ):
        with pytest.raises(RunAborted, match="another server"):
            query_job_service(*mock_responses)
    assert other_server.requests == []


def test_key_in_poll_url_is_sent_and_redacted(start_server, open_service):
    server = start_server(lambda request: {"id": "a b"} if request.method == "POST" else JOB_FINISHED_RESPONSE)
    victim = open_service(server.url, labels_path="result", poll_url="/jobs?job={id}&token=canary")
    victim.query_images(make_block_images(1))
    assert server.requests[1].path == "/jobs?job=a%20b&token=canary"
    assert "canary" not in str(victim.info.service_arguments)


@pytest.fixture
def poll_job(start_server, open_service, monkeypatch):
    """Return a function that queries a server which sends `responses`, and returns (response, request paths)."""
    monkeypatch.setattr(jobs, "_INITIAL_POLL_INTERVAL", 0.001)

    def poll_job(*responses, query="", **options):
        server = start_server(lambda _: responses[min(len(server.requests), len(responses)) - 1])
        (response,) = open_service(f"{server.url}/jobs{query}", **options).query_images(make_block_images(1))
        return response, [request.path for request in server.requests]

    return poll_job


PREDICTION_RECORDS = [{"label": "cat", "score": 0.75}]


@pytest.mark.parametrize(
    "submission_response", [JOB_ACCEPTED_RESPONSE, MockResponse({"position": 3}, 201, {"Location": "/jobs/7"})]
)
@pytest.mark.parametrize(
    "document",
    [
        {"eta": 12},
        {"completed": 0.25, "remaining": 0.75},
        "hold on",
        ["queued"],
        0.4,
        [3, 10],
        {"label": "none", "score": 0.0, "percent_complete": 40},
    ],
)
def test_ambiguous_polled_document_aborts_run(submission_response, document, poll_job):
    with pytest.raises(RunAborted, match="--poll-until"):
        poll_job(submission_response, document, PREDICTION_RECORDS)


@pytest.mark.parametrize(
    ("responses", "options", "expected_label"),
    [
        ([PREDICTION_RECORDS], {}, "cat"),
        ([{"dog": 0.25, "cat": 0.75}], {"classes": "dog,cat"}, "1"),
        (["cat"], {"poll_until": "@"}, "cat"),
        ([{"progress": 0}, PREDICTION_RECORDS], {"poll_until": "!progress"}, "cat"),
        ([{"status": "ok", "progress": 0.2, "result": "dog"}, JOB_FINISHED_RESPONSE], {"labels_path": "result"}, "cat"),
    ],
)
def test_polled_document_with_evidence_of_completion_is_result(responses, options, expected_label, poll_job):
    assert poll_job(JOB_ACCEPTED_RESPONSE, *responses, **options)[0].labels[0] == expected_label


@pytest.mark.parametrize("status_fields", [{}, {"status": "IN_QUEUE"}])
def test_result_is_fetched_from_its_own_url(status_fields, poll_job):
    submission_response = {"request_id": "r", "response_url": "/r", "status_url": "/r/status", **status_fields}
    poll_responses = [
        MockResponse({"status": "IN_PROGRESS"}, 202),
        {"status": "COMPLETED"},
        MockResponse({}, 503),
        {"cat": 0.75},
    ]
    response, paths = poll_job(submission_response, *poll_responses)
    assert (response.labels, paths) == (("cat",), ["/jobs", "/r/status", "/r/status", "/r", "/r"])


@pytest.mark.parametrize(
    ("link", "expected_path"),
    [
        ("/7", "/7?appid=abc&v=1"),
        ("/7?v=2", "/7?v=2&appid=abc"),
        ("/7?X-Amz-Signature=f0", "/7?X-Amz-Signature=f0"),
    ],
)
def test_poll_request_inherits_query_parameters(link, expected_path, poll_job):
    _, paths = poll_job(MockResponse({}, 202, {"Location": link}), PREDICTION_RECORDS, query="?appid=abc&v=1")
    assert paths[1] == expected_path
