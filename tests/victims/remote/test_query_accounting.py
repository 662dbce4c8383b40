"""Query limits, the journal and the run lock, verified against the requests that the mock server received."""

import random
import subprocess
import sys
import threading
from collections import Counter

import pytest
from PIL import Image
from support import vendors
from support.mock_server import MockResponse, RawResponse, decode_pixels, make_block_images, predict_top_three

import blindprobe
from blindprobe.cli.app import run_cli
from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

# Epsilon is too small for the attack to succeed, so every image uses its entire query budget.
FAILING_ATTACK_OPTIONS = {"attack": "square", "eps": "1/255", "budget": 10, "concurrency": 8}


def predict_robust_labels(request):
    """Predict "near" if all pixel values are in [90, 165], so that attacks fail but the positive control passes."""
    pixels = decode_pixels(request.body)
    top_label = "near" if 90 <= pixels.min() <= pixels.max() <= 165 else "far"
    runner_up_score = predict_top_three(request)[0]["score"] / 10
    return [{"label": top_label, "score": 0.9}, {"label": "runner-up", "score": runner_up_score}]


def add_random_faults(handle_request, fault_probability):
    rng = random.Random(0)
    faults = [MockResponse({}, 429), MockResponse({}, 503), RawResponse()]
    return lambda request: rng.choice(faults) if rng.random() < fault_probability else handle_request(request)


def summarize_rows(results):
    return [(row.image, row.status, row.queries, row.final_label) for row in results.rows]


@pytest.fixture
def six_image_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(make_block_images(6)):
        Image.fromarray(image).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def test_transient_faults_change_only_query_count(start_server, tmp_path):
    reliable_server, faulty_server = (
        start_server(predict_top_three),
        start_server(add_random_faults(predict_top_three, 0.2)),
    )
    options = {"attack": "square", "eps": "12/255", "budget": 30}
    expected_results, results = (
        blindprobe.audit(server.url, make_block_images(4), tmp_path / name, **options)
        for name, server in (("a", reliable_server), ("b", faulty_server))
    )
    assert summarize_rows(results) == summarize_rows(expected_results)
    assert expected_results.sent == len(reliable_server.requests) < len(faulty_server.requests) == results.sent


@pytest.mark.parametrize("limit_options", [{"max_queries": 60}, {"max_cost": 0.09, "price": 1.5}])
def test_cap_is_enforced_under_retries_and_can_be_raised(limit_options, start_server, tmp_path):
    server = start_server(add_random_faults(predict_robust_labels, 0.3))
    capped_results = blindprobe.audit(
        server.url, make_block_images(6), tmp_path, **FAILING_ATTACK_OPTIONS, **limit_options
    )
    assert capped_results.sent == len(server.requests) <= 60
    assert (capped_results.exit_status, "cap" in capped_results.record.stopped) == (3, True)
    results = blindprobe.audit(server.url, make_block_images(6), tmp_path, **FAILING_ATTACK_OPTIONS, max_queries=1000)
    assert [(row.status, row.queries) for row in results.rows] == [("held", 10)] * 6
    assert results.sent == len(server.requests)


def test_cap_counts_each_image_in_batch(start_server, tmp_path):
    server = start_server(add_random_faults(vendors.mock_google, 0.4))
    results = blindprobe.audit(
        f"google-vision:{server.url}", make_block_images(8), tmp_path, **FAILING_ATTACK_OPTIONS, max_queries=70
    )
    batch_sizes = [len(request.parse_json()["requests"]) for request in server.requests]
    assert max(batch_sizes) > 1
    assert results.sent == sum(batch_sizes) <= 70


def test_killed_run_keeps_counts_and_responses_and_lock_rejects_second_process(
    start_server, six_image_directory, tmp_path, capsys
):
    stall_event, kill_event, answered_bodies = threading.Event(), threading.Event(), []

    def handle_request(request):
        if len(answered_bodies) >= 30 and not kill_event.is_set():
            stall_event.set()
            kill_event.wait()
            return RawResponse()
        answered_bodies.append(request.body)
        return predict_robust_labels(request)

    server = start_server(handle_request)
    arguments = ["audit", server.url, str(six_image_directory), "--out", str(tmp_path / "run"), "--concurrency", "2"]
    arguments += ["--attack", "square", "--eps", "1/255", "--budget", "10", "--max-queries"]
    with subprocess.Popen([sys.executable, "-m", "blindprobe", *arguments, "60"], stdout=subprocess.DEVNULL) as process:
        try:
            assert stall_event.wait(120)
            assert run_cli([*arguments, "60"]) == 2
            assert "another" in capsys.readouterr().err
        finally:
            process.kill()
            kill_event.set()
    assert run_cli([*arguments, "60"]) == 3
    assert len(server.requests) <= 60
    assert run_cli([*arguments, "200"]) == 0
    # A resumed run repeats the first 9 requests (clean queries and probes) to verify that the model is unchanged.
    clean_bodies = {request.body for request in server.requests[:9]}
    assert (
        sum(request_count - 1 for body, request_count in Counter(answered_bodies).items() if body not in clean_bodies)
        <= 2
    )


def test_rejected_credentials_abort_run_and_new_key_resumes(start_server, tmp_path):
    def handle_request(request):
        is_expired = request.headers["X-Key"] == "old-key" and len(server.requests) > 30
        return MockResponse({}, 401) if is_expired else predict_robust_labels(request)

    server = start_server(handle_request)
    stopped_results = blindprobe.audit(
        server.url, make_block_images(6), tmp_path, **FAILING_ATTACK_OPTIONS, header="X-Key: old-key"
    )
    assert (stopped_results.exit_status, "credentials" in stopped_results.record.stopped) == (3, True)
    assert len(server.requests) <= 30 + FAILING_ATTACK_OPTIONS["concurrency"]
    results = blindprobe.audit(
        server.url, make_block_images(6), tmp_path, **FAILING_ATTACK_OPTIONS, header="X-Key: new-key"
    )
    assert [(row.status, row.queries) for row in results.rows] == [("held", 10)] * 6


def test_service_outage_gives_no_held_rows(start_server, tmp_path):
    server = start_server(
        lambda request: RawResponse() if len(server.requests) > 45 else predict_robust_labels(request)
    )
    results = blindprobe.audit(server.url, make_block_images(100), tmp_path, **FAILING_ATTACK_OPTIONS)
    assert {row.status for row in results.rows} == {"error"}
    assert (results.exit_status, "not responding" in results.record.stopped) == (3, True)
    assert len(server.requests) < 250


def test_paid_service_is_not_called_without_confirmation(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "blindprobe.victims.remote.client.HttpClient.send_request", lambda *_: pytest.fail("unexpected HTTP request")
    )
    with pytest.raises(UsageError, match=r"At worst this sends [\d,]+ images, costing"):
        blindprobe.audit("https://model.example/", make_block_images(2), tmp_path, price=1.5)
    Image.fromarray(make_block_images(1)[0]).save(tmp_path / "a.png")
    assert run_cli(["check", "https://model.example/", str(tmp_path / "a.png")]) == 2
