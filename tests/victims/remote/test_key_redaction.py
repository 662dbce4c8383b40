"""API keys in a URL path or in errors from user code are redacted in the run directory and the terminal."""

import json
import shlex
import threading
import traceback

import pytest
from support.mock_server import make_block_images, predict_top_three

from blindprobe.cli.app import run_cli
from blindprobe.engine.sender import RetryingSender
from blindprobe.errors import VictimError
from blindprobe.victims.error_redaction import redact_credentials
from blindprobe.victims.remote.key_patterns import hash_path_secrets

PATH_KEY = "Zq7xT2mW9vK4pL8nR3"
CREDENTIAL = "correct-horse-battery-staple-and-more"


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("/v2/{}/predict", PATH_KEY),
        ("/{}", "0123456789abcdef0123456789abcdef"),
        ("/hooks/{}", "123e4567-e89b-42d3-a456-426614174000"),
        ("/api-key/{}/classify", "opensesame"),
        ("/bot42:{}/classify", "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"),
    ],
)
def test_key_in_a_path_is_sent_and_not_recorded(path, key, start_server, open_service):
    server = start_server(lambda _: "cat")
    path = path.format(key)
    victim = open_service(server.url + path, poll_url=f"{server.url}{path}/{{id}}")
    assert key not in str((victim.info.description, victim.info.identity, victim.info.service_arguments))
    assert victim.build_request(make_block_images(1)).url == server.url + path
    assert victim.info.identity != open_service(server.url + path.replace(key, key[:-1] + "1")).info.identity
    assert hash_path_secrets(server.url + path) == hash_path_secrets(victim.info.identity["address"])


@pytest.mark.parametrize(
    "path", ["/predictions/mobilenetv3_small_100", "/v1/models/EfficientNetB0:predict", "/2024-05-01/vit-b16-224px-v2"]
)
def test_model_name_in_a_path_is_shown(path, open_service):
    victim = open_service(f"http://127.0.0.1:1{path}")
    assert victim.info.description == victim.info.identity["address"] == f"http://127.0.0.1:1{path}"


def test_recorded_command_resumes_with_the_path_variable(start_server, image_directory, tmp_path, monkeypatch, capsys):
    server, output_directory = start_server(predict_top_three), tmp_path / "run"
    arguments = ["audit", f"{server.url}/{PATH_KEY}", image_directory, "--out", str(output_directory), "--budget", "5"]
    assert run_cli(arguments) == 0
    command = json.loads((output_directory / "summary.json").read_text())["settings"]["command"]
    monkeypatch.setenv("URL_PATH", PATH_KEY)
    assert run_cli((shlex.split(command) if isinstance(command, str) else command)[1:]) == 0
    assert {request.path for request in server.requests} == {f"/{PATH_KEY}"}
    file_contents = [path.read_bytes().decode("latin-1") for path in output_directory.rglob("*") if path.is_file()]
    assert PATH_KEY not in "".join([*file_contents, *capsys.readouterr()])


def raise_error(error):
    raise error


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "predict_function",
    [
        lambda _: raise_error(KeyError(CREDENTIAL)),
        lambda _: raise_error(SystemExit(f"rejected {CREDENTIAL}")),
        lambda _: raise_error(VictimError(f"rejected {CREDENTIAL}")),
        lambda _: CREDENTIAL,
        lambda _: [{"error": CREDENTIAL}],
    ],
    ids=["exception", "exit", "blindprobe error", "returned text", "returned item"],
)
def test_function_error_has_no_credential(predict_function, is_remote, open_service, monkeypatch):
    victim = open_service(predict_function, remote=is_remote)
    monkeypatch.setenv("PETS_PASSWORD", CREDENTIAL)  # Simulates a .env file loaded after the victim is opened.
    (error,) = RetryingSender(victim, lambda _: None, None, threading.Event(), max_attempts=1).send_batch(
        make_block_images(1)
    )
    text = "".join(traceback.format_exception(error))
    assert "***" in text
    assert "correct" not in text
    assert "and-more" not in text


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("header Bearer abc.def-123 expired", "header Bearer *** expired"),
        ("cannot reach postgres://ann:pw@db/x", "cannot reach postgres://***@db/x"),
        ("401 for https://pets.example/v1?appid=abc", "401 for https://pets.example/v1?..."),
        (f"invalid {PATH_KEY}", "invalid ***"),
        ("{'api_key': 'hunter-two'}", "{'api_key': '***'}"),
    ],
)
def test_credential_outside_environment_is_recognized_by_format(text, expected_text):
    assert redact_credentials(text) == expected_text


def test_ordinary_error_text_is_unchanged():
    text = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (1x150528 and 768x10) in ResNet50V2.layer4_conv2d"
    assert redact_credentials(text) == text
