"""The recorded command resumes its run once its variables are set, and only with the same settings."""

import json
import shlex

import pytest
from support.mock_server import MockResponse, make_block_images

from blindprobe.cli.app import run_cli

pytestmark = pytest.mark.slow

BODY_TEMPLATE = '{"image": "<base64>", "models": ["pets-large", "wild-large"], "k": 3, "token": "s3cret"}'
REQUEST_CASES = {
    "form": (["{url}/", "--form", "f=@image", "--form", "edition=pets-large"], {"EDITION": "pets-large"}),
    "query": (["{url}/?edition=org/pets%20large&key=abc"], {"EDITION": "org/pets large", "KEY": "abc"}),
    "body": (
        ["{url}/", "--body", BODY_TEMPLATE],
        {"MODELS": "pets-large", "MODELS_2": "wild-large", "TOKEN": "s3cret"},
    ),
    "name in use": (["{url}/?path=pets-large"], {"PATH_2": "pets-large"}),
    "partly a variable": (["{url}/?edition=pets-large-${{HF_TOKEN}}"], {"EDITION": "pets-large-"}),
    "login": (
        ["http://ann:s3cret@{host}/?v=pets-large"],
        {"V": "pets-large", "URL_USER": "ann", "URL_PASSWORD": "s3cret"},
    ),
}


@pytest.mark.parametrize("case_name", REQUEST_CASES)
def test_recorded_command_resumes_only_with_unchanged_settings(
    case_name, start_server, image_directory, tmp_path, monkeypatch, capsys
):
    def handle_request(request):
        first_request = server.requests[0]
        is_same_request = (request.path, request.headers["Authorization"]) == (
            first_request.path,
            first_request.headers["Authorization"],
        )
        return "cat" if is_same_request else MockResponse({}, 401)

    server = start_server(handle_request)
    (url, *arguments), variables = REQUEST_CASES[case_name]
    for variable in variables:
        monkeypatch.delenv(variable, raising=False)
    url = url.format(url=server.url, host=server.url.removeprefix("http://"))
    original_command = ["audit", url, image_directory, "--out", str(tmp_path / "run"), "--budget", "5", *arguments]
    assert run_cli(original_command) == 0
    recorded_command = json.loads((tmp_path / "run/summary.json").read_text())["settings"]["command"]
    recorded_command = shlex.split(recorded_command) if isinstance(recorded_command, str) else recorded_command
    assert "large" not in str(recorded_command)

    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert run_cli(recorded_command[1:]) == 0
    assert run_cli(original_command) == 0
    monkeypatch.setenv(next(iter(variables)), "pets-small")
    assert run_cli(recorded_command[1:]) == 2
    assert "request parameters" in capsys.readouterr().err


def test_setting_variable_does_not_require_tls(open_service, monkeypatch):
    monkeypatch.setenv("EDITION", "pets-large")
    victim = open_service("http://model.example/?edition=${EDITION}", setting_variable=("EDITION",))
    assert victim.build_request(make_block_images(1)).url == "http://model.example/?edition=pets-large"


def test_identity_matches_first_release(open_service):
    victim = open_service(
        "http://ann:pw@127.0.0.1:1/a?model=pets%2Flarge&k=5&key=abc", body=BODY_TEMPLATE, labels_path="tags"
    )
    assert victim.info.identity == {
        "address": "http://127.0.0.1:1/a",
        "labels_path": "tags",
        "scores_path": None,
        "full_score": None,
        "request parameters": "c5f0b5a9d47d5028",
    }
