"""The HTTP client: size limits, timeouts, malformed responses, status codes, TLS and proxies."""

import email.utils
import gzip
import itertools
import ssl
import time

import pytest
import trustme
from support.mock_server import (
    MockRequestHandler,
    MockResponse,
    MockServer,
    RawResponse,
    make_block_images,
    serve_in_background,
)

from blindprobe.errors import RunAborted, TransientError, UsageError, VictimError
from blindprobe.victims.remote.client import MAX_RESPONSE_BYTES

pytestmark = pytest.mark.slow

OK_STATUS_LINE = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def capture_error(start_server, open_service):
    def capture_error(mock_response, **options):
        with pytest.raises((RunAborted, VictimError)) as error_info:
            open_service(start_server(lambda _: mock_response).url, **options).query_images(make_block_images(1))
        return error_info.value

    return capture_error


def generate_slow_stream(prefix):
    yield prefix
    while True:
        time.sleep(0.01)
        yield b"1"


@pytest.mark.parametrize(
    "build_mock_response",
    [
        lambda: RawResponse(itertools.chain([OK_STATUS_LINE + b"\r\n"], itertools.repeat(b" " * 2**16))),
        lambda: MockResponse(b" " * (MAX_RESPONSE_BYTES + 1)),
        lambda: MockResponse(gzip.compress(bytes(4 * MAX_RESPONSE_BYTES), 1), headers={"Content-Encoding": "gzip"}),
    ],
    ids=["endless", "huge", "compressed"],
)
def test_oversized_response_is_permanent_error(build_mock_response, capture_error):
    error = capture_error(build_mock_response())
    assert (type(error), "larger than 16 MiB" in str(error)) == (VictimError, True)


def test_slow_body_is_permanent_error_at_timeout(capture_error):
    error = capture_error(RawResponse(generate_slow_stream(OK_STATUS_LINE + b"\r\n")), timeout=2)
    assert (type(error), "--timeout" in str(error)) == (VictimError, True)


@pytest.mark.parametrize(
    "chunks",
    [
        generate_slow_stream(OK_STATUS_LINE + b"Endless: "),
        [],
        [OK_STATUS_LINE + b"Content-Length: 99\r\n\r\n0.5"],
        [b"not HTTP\r\n"],
    ],
)
def test_missing_or_truncated_response_is_transient_error(chunks, capture_error):
    assert type(capture_error(RawResponse(chunks), timeout=0.3)) is TransientError


def test_gzip_response_is_decompressed(start_server, open_service):
    server = start_server(lambda _: MockResponse(gzip.compress(b'"cat"'), headers={"Content-Encoding": "gzip"}))
    assert open_service(server.url).query_images(make_block_images(1))[0].labels == ("cat",)


def test_connection_is_reused_across_requests(start_server, open_service, monkeypatch):
    server = start_server(lambda _: "cat")
    connections = []
    monkeypatch.setattr(server, "verify_request", lambda _, address: not connections.append(address))
    victim = open_service(server.url)
    for _ in range(3):
        victim.query_images(make_block_images(1))
    assert len(connections) == 1


@pytest.mark.parametrize(
    ("statuses", "expected_type"),
    [
        ((301, 401, 402, 403, 404, 405), RunAborted),
        ((408, 429, 500, 502, 503, 504), TransientError),
        ((202, 400, 413, 422), VictimError),
    ],
)
def test_http_status_maps_to_error_type(statuses, expected_type, capture_error):
    for status in statuses:
        error = capture_error(MockResponse("cat", status))
        assert (type(error), f"HTTP {status}" in str(error)) == (expected_type, True)


@pytest.mark.parametrize(
    ("error_text", "headers", "expected_type"),
    [
        ("Quota exceeded", {}, RunAborted),
        ("insufficient_quota", {}, RunAborted),
        ("Quota exceeded: 60 per minute", {}, TransientError),
        ("Slow down, or buy a monthly plan", {"Retry-After": "1"}, TransientError),
    ],
)
def test_exhausted_quota_is_distinguished_from_rate_limit(error_text, headers, expected_type, capture_error):
    assert type(capture_error(MockResponse({"error": error_text}, 429, headers))) is expected_type


def test_tls_requires_trusted_certificate(open_service, tmp_path, monkeypatch):
    certificate_authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert("127.0.0.1").configure_cert(context)
    server = MockServer(lambda _: "cat")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with serve_in_background(server):
        url = server.url.replace("http:", "https:")
        with pytest.raises(RunAborted, match="SSL_CERT_FILE"):
            open_service(url).query_images(make_block_images(1))
        certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert open_service(url).query_images(make_block_images(1))[0].labels == ("cat",)


def test_retry_after_is_parsed_as_seconds_or_date(capture_error):
    def get_retry_delay(value):
        return capture_error(MockResponse({}, 429, {"Retry-After": value})).retry_after

    assert [
        get_retry_delay("7"),
        get_retry_delay("0.5"),
        get_retry_delay("soon"),
        get_retry_delay("-1"),
        get_retry_delay("nan"),
    ] == [7, 0.5, None, None, None]
    assert get_retry_delay(email.utils.formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=100)
    assert get_retry_delay(email.utils.formatdate(0, usegmt=True)) == 0


def test_loopback_bypasses_proxy(start_server, open_service, monkeypatch):
    proxy, server = start_server(lambda _: "proxy"), start_server(lambda _: "direct")
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert open_service(server.url).query_images(make_block_images(1))[0].labels == ("direct",)
    assert open_service("http://model.invalid/").client._pool_manager.proxy.port == proxy.server_port


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("192.0.2.0/24", "http://192.0.2.7/", True),
        ("192.0.2.0/24", "http://198.51.100.7/", False),
        ("a.invalid, model.invalid:8000", "http://model.invalid:8000/", True),
        ("model.invalid:8000", "http://model.invalid:9000/", False),
        (".invalid", "http://model.invalid/", True),
    ],
)
def test_no_proxy_supports_networks_and_ports(no_proxy, url, is_direct, open_service, monkeypatch):
    monkeypatch.setenv("http_proxy", "127.0.0.1:1")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (open_service(url).client._pool_manager.proxy is None) == is_direct


def test_request_is_sent_through_socks_proxy(open_service, monkeypatch):
    class SocksHandler(MockRequestHandler):
        """Performs the SOCKS 5 handshake, and then handles the HTTP request itself."""

        def handle(self):
            self.rfile.read(self.rfile.read(2)[1])
            self.wfile.write(b"\5\0")
            self.server.requested_host = self.rfile.read(self.rfile.read(5)[4] + 2)[:-2]
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            super().handle()

    proxy = MockServer(lambda _: "cat")
    proxy.RequestHandlerClass = SocksHandler
    monkeypatch.setenv("http_proxy", f"socks5h://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "")
    with serve_in_background(proxy):
        assert open_service("http://model.invalid/").query_images(make_block_images(1))[0].labels == ("cat",)
    assert proxy.requested_host == b"model.invalid"


@pytest.mark.parametrize("proxy", ["gopher://ann:s3cret@127.0.0.1:1", "socks9://127.0.0.1:1", "http://127.0.0.1:port"])
def test_invalid_proxy_url_raises_usage_error(proxy, open_service, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(UsageError, match=r"must be an http or socks URL$"):
        open_service("http://model.invalid/")


@pytest.mark.parametrize(
    ("spec", "status", "error_text"),
    [
        ("hf-endpoint:{}", 400, "Bad Request: The endpoint is paused, ask a maintainer to restart it"),
        ("hf-endpoint:{}", 400, "Bad Request: Invalid state"),
        ("hf-endpoint:{}", 503, "The space is paused, ask a maintainer to restart it"),
        ("{}", 400, "Bad Request: The endpoint is paused, ask a maintainer to restart it"),
    ],
)
def test_paused_endpoint_aborts_run(spec, status, error_text, start_server, open_service):
    with pytest.raises(RunAborted, match="endpoint is paused; restart"):
        open_service(spec.format(start_server(lambda _: MockResponse({"error": error_text}, status)).url)).query_images(
            make_block_images(1)
        )


@pytest.mark.parametrize(
    ("side_length", "options", "has_size_hint"), [(512, {}, True), (16, {}, False), (512, {"size": "512"}, False)]
)
def test_rejection_of_downscaled_image_suggests_size_option(
    side_length, options, has_size_hint, start_server, open_service
):
    def predict_images(_):
        raise ValueError("expected 600x600")

    for victim in (start_server(lambda _: MockResponse("expected 600x600", 400)).url, predict_images):
        with pytest.raises(VictimError) as error_info:
            open_service(victim, **options).query_images(make_block_images(1, side_length))
        assert ("--size" in str(error_info.value)) == has_size_hint


@pytest.mark.parametrize(
    ("host", "is_paid"),
    [
        ("127.0.0.1", False),
        ("LOCALHOST:8000", False),
        ("[::1]", False),
        ("127.0.0.1.example", True),
        ("localhost.example", True),
        ("127.0.0.1@model.example", True),
        ("192.0.2.1", True),
    ],
)
def test_only_loopback_hosts_are_unpaid(host, is_paid, open_service):
    assert open_service(f"https://{host}/").info.is_paid is is_paid


def test_keep_alive_whitespace_does_not_shorten_the_timeout(start_server, open_service):
    def generate_chunks():
        yield OK_STATUS_LINE + b"\r\n\n"
        time.sleep(1.1)
        yield b'"cat"'

    server = start_server(lambda _: RawResponse(generate_chunks()))
    assert open_service(server.url, timeout=3).query_images(make_block_images(1))[0].labels == ("cat",)


def test_timeout_after_only_keep_alive_whitespace_is_transient(capture_error):
    def generate_chunks():
        yield OK_STATUS_LINE + b"\r\n"
        while True:
            time.sleep(0.01)
            yield b" \n"

    assert type(capture_error(RawResponse(generate_chunks()), timeout=0.3)) is TransientError
