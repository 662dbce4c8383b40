"""The `serve` and `check` commands."""

import re
from contextlib import ExitStack

import numpy as np
import pytest
import urllib3
from PIL import Image
from scipy.special import softmax
from support.mock_server import (
    MockResponse,
    compute_logits,
    make_block_images,
    predict_multi_label,
    serve_in_background,
)

import blindprobe
from blindprobe.cli.app import run_cli
from blindprobe.cli.mock_server import ModelServer, ServerConfig
from blindprobe.options.victim import VictimOptions
from blindprobe.responses.access import Access
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.factory import open_victim

PNG_BYTES = PixelFormat().encode_image(make_block_images(1)[0])


def predict_logits(images):
    return np.array([compute_logits(image) for image in images])


@pytest.fixture
def serve_model():
    with ExitStack() as stack:

        def start_model_server(access, function=predict_logits, **config):
            victim = open_victim(function, VictimOptions(), PixelFormat())
            return stack.enter_context(
                serve_in_background(ModelServer(victim, ServerConfig(Access.from_options(access), **config), 0))
            )

        yield start_model_server


@pytest.fixture
def run_check(tmp_path, capsys):
    Image.fromarray(make_block_images(1)[0]).save(tmp_path / "a.png")

    def run_check(url, expected_exit_status=0):
        assert run_cli(["check", url, str(tmp_path / "a.png")]) == expected_exit_status
        return re.sub(" +", " ", "".join(capsys.readouterr()))

    return run_check


def post_image(server, body=PNG_BYTES):
    return urllib3.request("POST", server.url, body=body, retries=False)


def test_serve_response_respects_access_and_decimals(serve_model):
    scores = softmax(compute_logits(make_block_images(1)[0]))
    top_indices = np.argsort(-scores)[:2]
    assert post_image(serve_model("labels-2")).json() == [str(index) for index in top_indices]
    assert post_image(serve_model("top-2", decimals=2)).json() == [
        {"label": str(index), "score": round(scores[index], 2)} for index in top_indices
    ]
    assert len(post_image(serve_model("scores")).json()) == 6


def test_serve_binds_loopback_limits_rate_and_rejects_invalid_image(serve_model):
    server = serve_model("label", rate=0.001)
    assert server.server_address[0] == "127.0.0.1"
    invalid_response, rate_limited_response = post_image(server, b"junk"), post_image(server)
    assert (invalid_response.status, rate_limited_response.status) == (400, 429)
    assert 900 < int(rate_limited_response.headers["Retry-After"]) <= 1000


@pytest.mark.parametrize("arguments", [["--latency", "-1"], ["--rate", "0"], ["--access", "all"], []])
def test_serve_rejects_invalid_options_and_remote_victims(arguments):
    assert run_cli(["serve", "http://127.0.0.1:1/", *arguments]) == 2


def test_served_model_gives_same_rows_as_local_model(serve_model, tmp_path):
    options = {"attack": "square", "eps": "12/255", "budget": 40, "access": "top-3"}
    local_results = blindprobe.audit(predict_logits, make_block_images(3), tmp_path / "local", **options)
    served_results = blindprobe.audit(serve_model("top-3").url, make_block_images(3), tmp_path / "served", **options)
    assert [(row.status, row.queries) for row in served_results.rows] == [
        (row.status, row.queries) for row in local_results.rows
    ]


def test_serve_supports_cloud_vision_protocol(serve_model, open_service):
    server = serve_model("top-3")
    responses = open_service(f"google-vision:{server.url}", max_labels=2).query_images(make_block_images(2))
    expected_labels = [tuple(map(str, np.argsort(-scores)[:2])) for scores in predict_logits(make_block_images(2))]
    assert [response.labels for response in responses] == expected_labels
    invalid_request = {"requests": [{"image": {"content": ""}, "features": [{}]}]}
    assert (
        "error"
        in urllib3.request("POST", f"{server.url}v1/images:annotate", json=invalid_request).json()["responses"][0]
    )


def test_check_reports_scores_rounding_and_applicable_attacks(serve_model, run_check):
    output = run_check(serve_model("top-3", decimals=2).url)
    assert f"Label 1 {compute_logits(make_block_images(1)[0]).argmax()} " in output
    for expected_text in (
        "Sent 5 images of 16x16",
        "the top 3 labels with scores",
        "rounded to 2 decimals",
        "Randomness none",
    ):
        assert expected_text in output
    assert re.search("untargeted, linf .*square", output)
    assert not re.search("\ntargeted, linf .*square", output)


def test_check_omits_score_based_attacks_for_hard_labels(serve_model, run_check):
    output = run_check(serve_model("label").url)
    assert ("rays" in output, "square" in output) == (True, False)


def test_check_detects_stochastic_model(serve_model, run_check):
    rng = np.random.default_rng(0)
    assert "different responses" in run_check(
        serve_model("scores", lambda images: predict_logits(images) + rng.normal(size=6)).url
    )


def test_check_detects_multi_label_model(start_server, run_check):
    output = run_check(start_server(lambda request: dict(predict_multi_label(request.body))).url)
    assert ("multi-label" in output, "evict:1, linf" in output) == (True, True)


def test_toml_config_sets_request_and_response_options(start_server, tmp_path, capsys):
    server = start_server(lambda request: {"tags": [{"name": "+".join(request.parse_form()), "confidence": 0.9}]})
    Image.fromarray(make_block_images(1)[0]).save(tmp_path / "a.png")
    (tmp_path / "service.toml").write_text(
        """header = ["Authorization: Bearer ${HF_TOKEN}"]
        form = ["file=@image", "model=pets"]
        labels-path = "tags[].name"
        scores-path = "tags[].confidence"
        """
    )
    assert run_cli(["check", server.url, str(tmp_path / "a.png"), "--config", str(tmp_path / "service.toml")]) == 0
    assert "model+file  0.9" in capsys.readouterr().out
    assert server.requests[0].headers["Authorization"] == "Bearer dummy-hf_token"


def test_check_strips_terminal_escapes_from_responses(start_server, run_check):
    assert "\x1b" not in run_check(start_server(lambda _: "\x1b[2Jcat").url)


def test_check_reports_error_after_four_attempts(start_server, run_check):
    server = start_server(lambda _: MockResponse("out of order", 500))
    assert 'HTTP 500: "out of order"' in run_check(server.url, expected_exit_status=3)
    assert len(server.requests) == 4
