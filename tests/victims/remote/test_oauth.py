"""The OAuth client credentials grant, with tokens that expire during a run."""

import base64
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote_plus

import pytest
from support.mock_server import MockResponse, make_block_images, predict_top_three

import blindprobe
from blindprobe.errors import RunAborted, TransientError, UsageError
from blindprobe.victims.remote import oauth

SECRET = "canary+se:cret/1"


class MockOAuthService:
    """Issues tokens at /token, each of which is valid for `uses_per_token` images."""

    def __init__(self, uses_per_token, credentials_location="header", rejection_status=401, **token_fields):
        self.uses_per_token, self.credentials_location, self.rejection_status, self.token_fields = (
            uses_per_token,
            credentials_location,
            rejection_status,
            token_fields,
        )
        self.remaining_uses, self.image_count, self.lock = {}, 0, threading.Lock()

    def __call__(self, request):
        with self.lock:
            return self.create_token(request) if request.path == "/token" else self.classify_image(request)

    def create_token(self, request):
        self.token_request_form = dict(parse_qsl(request.body.decode()))
        credentials = [self.token_request_form.get("client_id"), self.token_request_form.get("client_secret")]
        if self.credentials_location == "header":
            userinfo = base64.b64decode(request.headers.get("Authorization", "Basic ")[6:]).decode()
            credentials = [unquote_plus(part) for part in userinfo.split(":")]
        if credentials != ["audit", SECRET]:
            return MockResponse({"error": "invalid_client", "got": credentials}, 401)
        token = f"minted-{len(self.remaining_uses):04}"
        self.remaining_uses[token] = self.uses_per_token
        return {"access_token": token, "token_type": "bearer", **self.token_fields}

    def classify_image(self, request):
        self.image_count += 1
        token = request.headers["Authorization"].removeprefix("Bearer ")
        self.remaining_uses[token] -= 1
        return (
            predict_top_three(request)
            if self.remaining_uses[token] >= 0
            else MockResponse(f"{token} has expired", self.rejection_status)
        )


def build_oauth_options(server, secret=SECRET):
    return {"token_url": f"{server.url}/token", "client_id": "audit", "client_secret": secret}


@pytest.mark.parametrize(("credentials_location", "rejection_status"), [("header", 401), ("form", 403)])
def test_run_renews_expired_tokens_and_stores_none(credentials_location, rejection_status, start_server, tmp_path):
    oauth_service = MockOAuthService(15, credentials_location, rejection_status)
    server = start_server(oauth_service)
    options = {
        "attack": "square",
        "eps": "1/255",
        "budget": 30,
        "token_field": "scope=classify",
        **build_oauth_options(server),
    }
    results = blindprobe.audit(server.url, make_block_images(3), tmp_path, **options)
    assert {row.status for row in results.rows} <= {"held", "broken"}
    assert len(oauth_service.remaining_uses) > 3
    assert (oauth_service.token_request_form["grant_type"], oauth_service.token_request_form["scope"]) == (
        "client_credentials",
        "classify",
    )
    assert int((tmp_path / "sent.txt").read_text()) == oauth_service.image_count
    stored_bytes = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"minted" not in stored_bytes
    assert b"canary" not in stored_bytes


def test_token_is_renewed_before_expiry(start_server, open_service, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: current_time)
    monkeypatch.setattr(oauth, "time", clock)
    oauth_service, current_time = MockOAuthService(99, expires_in="100"), 0
    server = start_server(oauth_service)
    victim = open_service(server.url, **build_oauth_options(server))
    for current_time in (1, 70, 90):  # noqa: B007 - read by `clock.monotonic`
        victim.query_images(make_block_images(1))
    assert oauth_service.remaining_uses == {"minted-0000": 97, "minted-0001": 98}


def test_invalid_client_secret_aborts_on_connect(start_server, open_service):
    server = start_server(MockOAuthService(9, "form"))
    with pytest.raises(RunAborted, match=r"--token-url.*invalid_client") as error_info:
        open_service(server.url, **build_oauth_options(server, "canary-wrong"))
    assert "canary" not in str(error_info.value)


def test_repeated_token_rejection_aborts_run(start_server, open_service):
    server = start_server(MockOAuthService(0))
    victim = open_service(server.url, **build_oauth_options(server))
    for expected_type in (TransientError, TransientError, RunAborted):
        with pytest.raises(expected_type, match=r"\*\*\* has expired"):
            victim.query_images(make_block_images(1))


def test_forbidden_status_does_not_renew_token(start_server, open_service):
    oauth_service = MockOAuthService(9)
    server = start_server(
        lambda request: oauth_service(request) if request.path == "/token" else MockResponse("too many tries", 403)
    )
    with pytest.raises(RunAborted):
        open_service(server.url, **build_oauth_options(server)).query_images(make_block_images(1))
    assert len(oauth_service.remaining_uses) == 1


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"client_secret": None}, "--client-id and --client-secret"),
        ({"token_url": "http://login.example/token"}, "unencrypted"),
        ({"header": ("Authorization: Bearer abc",)}, "--token-url sets the Authorization"),
        ({"token_field": ("scope",)}, "NAME=VALUE"),
    ],
)
def test_invalid_oauth_options_are_rejected(overrides, expected_message, open_service):
    with pytest.raises(UsageError, match=expected_message):
        open_service(
            "http://127.0.0.1:1/", **build_oauth_options(SimpleNamespace(url="http://127.0.0.1:1")) | overrides
        )
