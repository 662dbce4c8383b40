"""A canary secret is sent to the service, and appears in no output."""

import base64
import html
import json
import logging
import random
from urllib.parse import quote, quote_plus

import pytest
from PIL import Image
from support.mock_server import MockResponse, make_block_images, predict_top_three

from blindprobe.cli.app import run_cli
from blindprobe.errors import RunAborted, UsageError, VictimError
from blindprobe.victims.remote.secrets import SecretRegistry

SECRET = "canary/7f3a9+c41d2e"
SECRET_FRAGMENTS = ("canary", "c41d2e", base64.b64encode(f"user:{SECRET}".encode()).decode())
SECRET_LOCATIONS = {
    "header": ["{url}/", "--header", f"Authorization: Bearer {SECRET}"],
    "custom header": ["{url}/", "--header", f"X-Tenant: {SECRET}"],
    "variable": ["{url}/", "--header", "X-Tenant: $PLANTED"],
    "query": ["{url}/?k=5&api_key=canary%2F7f3a9%2Bc41d2e"],
    "bare query": [f"{{url}}/?{SECRET}"],
    "path": ["{url}/${{PLANTED}}"],
    "user": ["http://user:canary%2F7f3a9+c41d2e@{host}/"],
    "form": ["{url}/", "--form", "file=@image", "--form", f"tenant={SECRET}"],
    "body": ["{url}/", "--body", f'{{"image": "<base64>", "login": {{"token": "{SECRET}"}}}}'],
}


def format_request(request):
    return f"{request.path} {request.headers.values()} {SECRET if SECRET.encode() in request.body else ''}"


@pytest.mark.parametrize("location", SECRET_LOCATIONS)
def test_echoed_secret_appears_in_no_output(location, start_server, tmp_path, monkeypatch, capsys, caplog):
    def handle_request(request):
        request_count = len(server.requests)
        if request_count <= 9:  # The first 9 requests are the clean queries and the preflight probes.
            return [{"label": "cat", "score": 0.9}]
        return MockResponse({"error": format_request(request)}, {10: 400, 11: 200, 12: 503}.get(request_count, 401))

    server = start_server(handle_request)
    monkeypatch.setenv("PLANTED", SECRET)
    caplog.set_level(logging.DEBUG, "urllib3")
    for index, image in enumerate(make_block_images(3)):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    url, *arguments = SECRET_LOCATIONS[location]
    url = url.format(url=server.url, host=server.url.removeprefix("http://"))
    output_directory = tmp_path / "run"
    assert (
        run_cli(
            [
                "audit",
                url,
                str(tmp_path),
                "--out",
                str(output_directory),
                "--attack",
                "square",
                "--concurrency",
                "1",
                *arguments,
            ]
        )
        == 3
    )

    assert any(fragment in format_request(server.requests[0]) for fragment in SECRET_FRAGMENTS)
    file_contents = [file.read_bytes().decode("latin-1") for file in output_directory.rglob("*") if file.is_file()]
    all_output = "".join([*file_contents, *capsys.readouterr(), caplog.text])
    assert "HTTP 400" in all_output
    assert "rejected the credentials" in all_output
    assert not [fragment for fragment in SECRET_FRAGMENTS if fragment in all_output]


@pytest.mark.parametrize(
    "mock_response",
    [
        f"bad key {SECRET}",
        MockResponse(b"x" * 290 + SECRET.encode(), 400),
        MockResponse(SECRET.replace("/", "\\/").encode()),
    ],
    ids=["as a label", "where the excerpt is cut", "escaped"],
)
@pytest.mark.parametrize("header", [f"X-Key: {SECRET}", f"X-Tenant: Bearer {SECRET}", f"Cookie: id={SECRET}; a=b"])
def test_secret_is_redacted_in_labels_and_truncated_or_escaped_bodies(
    mock_response, header, start_server, open_service
):
    with pytest.raises(VictimError) as error_info:
        open_service(start_server(lambda _: mock_response).url, header=(header,)).query_images(make_block_images(1))
    assert "canary" not in str(error_info.value)


def test_aws_credentials_are_redacted(start_server, open_service, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    server = start_server(lambda request: MockResponse(request.headers["X-Amz-Security-Token"], 400))
    with pytest.raises(VictimError, match=r'"\*\*\*"'):
        open_service(f"rekognition:{server.url}").query_images(make_block_images(1))


@pytest.mark.parametrize("status", [302, 307])
def test_redirect_is_not_followed(status, start_server, open_service):
    other_server = start_server(predict_top_three)
    server = start_server(lambda _: MockResponse({}, status, {"Location": f"{other_server.url}/?key={SECRET}"}))
    with pytest.raises(RunAborted, match=f"redirects to {other_server.url}/ "):
        open_service(server.url, header=(f"X-Key: {SECRET}",)).query_images(make_block_images(1))
    assert other_server.requests == []


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("http://model.example/?key=abc", {}),
        ("http://user:abc@model.example/", {}),
        ("http://model.example/", {"header": ("Authorization: abc",)}),
        ("http://model.example/", {"form": ("f=@image", "api_secret=abc")}),
        ("rekognition:http://model.example/", {}),
    ],
)
def test_credentials_require_tls(spec, options, open_service):
    with pytest.raises(UsageError, match="unencrypted"):
        open_service(spec, **options)
    assert open_service(spec.replace("http:", "https:"), **options).info.is_paid


def test_recorded_command_replaces_secrets_with_variables(open_service):
    headers = ("Host: pets.models.example", "Authorization: Bearer ${HF_TOKEN}", f"X-Api-Key: {SECRET}")
    victim = open_service(f"https://model.example/a?top_k=5&key={SECRET}", header=headers)
    assert victim.info.description == "https://model.example/a?top_k=5&key=${KEY}"
    assert victim.info.service_arguments[1::2] == [*headers[:2], "X-Api-Key: ${X_API_KEY}"]


def test_identity_ignores_credentials_and_includes_settings(open_service):
    def get_identity(query, path="a"):
        return open_service(f"http://127.0.0.1:1/{path}?{query}").info.identity

    assert get_identity("key=old&model=resnet50-v1") == get_identity("key=new&model=resnet50-v1")
    assert get_identity("model=resnet50-v1") != get_identity("model=resnet50-v2")
    assert get_identity("k=1") != get_identity("k=1", "b")


SECRET_WITH_ESCAPES = 'ca+nary/"k&y"%41 \\n=c41d2e'
ESCAPE_FUNCTIONS = {
    "json": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "json by code": lambda text: "".join(f"\\u{ord(character):04X}" for character in text),
    "html": html.escape,
    "html by code": lambda text: "".join(f"&#x{ord(character):x};" for character in text),
    "html by name": lambda text: html.escape(text).replace("+", "&plus;").replace("=", "&#0061;"),
    "url": lambda text: quote(text, safe=""),
    "form": quote_plus,
}


@pytest.mark.parametrize("outer_encoding", ESCAPE_FUNCTIONS)
@pytest.mark.parametrize("inner_encoding", ESCAPE_FUNCTIONS)
@pytest.mark.parametrize("secret", [SECRET, SECRET_WITH_ESCAPES])
def test_secret_is_redacted_under_nested_escapes(secret, inner_encoding, outer_encoding):
    secret_registry = SecretRegistry()
    secret_registry.add_credential(secret)
    escaped_secret = ESCAPE_FUNCTIONS[inner_encoding](secret)
    redacted_text = secret_registry.redact_text(
        f"bad key {ESCAPE_FUNCTIONS[outer_encoding](escaped_secret)}, or {escaped_secret}."
    )
    assert redacted_text.replace("*** ***", "***") == "bad key ***, or ***."  # each word may be redacted separately


def test_secret_is_redacted_under_mixed_per_character_escapes():
    secret_registry, rng = SecretRegistry(), random.Random(0)
    secret_registry.add_credential(SECRET)
    for _ in range(100):
        echoed_secret = "".join(rng.choice(list(ESCAPE_FUNCTIONS.values()))(character) for character in SECRET)
        assert secret_registry.format_excerpt(f"<p>{echoed_secret}</p>") == "<p>***</p>"
        assert secret_registry.is_secret_in_labels([f"no such key: {echoed_secret}"])


def test_text_without_secret_keeps_escapes():
    secret_registry = SecretRegistry()
    secret_registry.add_credential("********")
    assert secret_registry.redact_text(r"50%25 &amp; \u00e9") == r"50%25 &amp; \u00e9"
    assert secret_registry.redact_text("a ******** b") == "a *** b"


URL = "http://127.0.0.1:1/"


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (f"{URL} . --header X-Api-Key: {SECRET}", "quotes"),
        (f"{URL} --header X-Api-Key: {SECRET}", "quotes"),
        (f"{URL} --header Authorization:Bearer {SECRET}", "quotes"),
        (f"{URL} . --header X-Api-Key: -{SECRET}", "quotes"),
        (f"{URL} . --haeder=X-Key:{SECRET}", "Did you mean --header"),
        (f"{URL} . --heder X-Key:{SECRET}", "Did you mean --header"),
        (f"{URL} . -uuser:{SECRET}", "Unknown option: -u"),
        (f"{URL} . --timeout {SECRET}", "--timeout"),
        (f"{URL} . --norm={SECRET}", "--norm"),
        (f"{URL} . --body {{'key': '{SECRET}'}}", "Quote a value"),
        (f"model.onnx {URL}?key={SECRET}", "127.0.0.1"),
    ],
)
def test_usage_error_omits_secret(arguments, expected_hint, tmp_path, capsys):
    assert run_cli(["audit", *arguments.split(), "--out", str(tmp_path)]) == 2
    error_output = capsys.readouterr().err
    assert expected_hint in error_output
    assert "nary" not in error_output


def test_unknown_command_error_omits_secret(capsys):
    assert run_cli([f"{URL}?key={SECRET}", "images"]) == 2
    assert "nary" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config_line", "expected_hint"),
    [
        (f'heder = ["X-Key: {SECRET}"]', "Did you mean --header"),
        (f"header = X-Key: {SECRET}", "line 1"),
        (f'rate = "{SECRET}"', "rate"),
        (f'header = [{{X-Key = "{SECRET}"}}]', "header"),
        (f'body = ["a", "{SECRET}"]', "body"),
        (f'"X-Key: {SECRET}" = 1', "Unknown option"),
    ],
)
def test_config_file_error_omits_secret(config_line, expected_hint, tmp_path, capsys):
    (tmp_path / "s.toml").write_text(config_line)
    assert run_cli(["audit", URL, ".", "--out", str(tmp_path), "--config", str(tmp_path / "s.toml")]) == 2
    error_output = capsys.readouterr().err
    assert expected_hint in error_output
    assert "nary" not in error_output
