"""The HTTP client of all adapters: no retries, no redirects, and limits on each response's duration and size."""

import http.client
import io
import json
import logging
import math
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import urllib3
from urllib3.exceptions import DecodeError, HTTPError, ReadTimeoutError, SSLError

from blindprobe.errors import RunAborted, TransientError, UsageError, VictimError
from blindprobe.victims.call_context import get_call_context
from blindprobe.victims.remote.address import Address
from blindprobe.victims.remote.secrets import SecretRegistry

MAX_RESPONSE_BYTES = 16 * 2**20  # maximum size of a response body after decompression
_CHUNK_SIZE = 2**16  # bytes per read of a response body
_MAX_CONNECTIONS = 1024  # connection pool size; the engine limits the number of concurrent requests
_LIBRARY_LOGGER_NAMES = ("urllib3.connectionpool", "urllib3.connection", "urllib3.response", "botocore.auth")


# The exceptions that parsing a response with an unexpected structure may raise.
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, VictimError)


@dataclass(frozen=True, repr=False)
class HttpRequest:
    url: str
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    method: str = "POST"

    @classmethod
    def create_get_request(cls, url: str) -> HttpRequest:
        return cls(url, method="GET")

    @classmethod
    def from_json(cls, url: str, document: object) -> HttpRequest:
        return cls(url, json.dumps(document).encode(), {"Content-Type": "application/json"})


@dataclass(frozen=True, repr=False)
class HttpResponse:
    status: int
    headers: Mapping[str, str]
    body: bytes
    secrets: SecretRegistry

    @property
    def is_success(self) -> bool:
        """Whether the status is 200, 201 or 204. Status 202 is excluded: it only acknowledges a queued job."""
        return self.status in (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.NO_CONTENT)

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def excerpt(self) -> str:
        return self.secrets.format_excerpt(self.text)

    def parse_json(self, length: int | None = None) -> Any:
        """Parse the body, or its first `length` bytes, as JSON."""
        try:
            return json.loads(self.body[:length])
        except ValueError, RecursionError:
            raise self.build_format_error("JSON") from None

    def build_format_error(self, expected_format: str) -> VictimError:
        """Return an error that states `expected_format` and quotes a redacted excerpt of the body."""
        return VictimError(f"expected {expected_format}; the service sent {self.excerpt}")


class HttpClient:
    """A thread-safe client for one host. `timeout` is the maximum duration of a request, in seconds."""

    def __init__(self, address: Address, headers: Mapping[str, str], secrets: SecretRegistry, timeout: float) -> None:
        self.address, self.secrets, self.timeout = address, secrets, timeout
        self.require_secure_transport()
        self.headers = urllib3.HTTPHeaderDict(headers)
        self.headers["User-Agent"] = f"{self.headers.get('User-Agent', '')} blindprobe/{version('blindprobe')}".strip()
        self._pool_manager = _create_pool_manager(address)
        self._rate_limit_lock = threading.Lock()
        self._min_send_interval, self._last_send_time = 0.0, -math.inf
        pool = self._pool_manager.connection_from_url(address.url.url)
        pool.ConnectionCls = type("Connection", (pool.ConnectionCls,), {"response_class": _DeadlineResponse})
        for name in _LIBRARY_LOGGER_NAMES:
            logging.getLogger(name).addFilter(secrets)

    def require_secure_transport(self) -> None:
        """Raise `UsageError` if credentials would be sent without TLS to a host other than loopback."""
        if self.secrets.has_credentials and self.address.url.scheme != "https" and not self.address.is_loopback:
            raise UsageError(
                f"credentials would be sent unencrypted to {self.address.redacted_url}; use https://, or a tunnel to "
                "127.0.0.1"
            )

    def limit_rate(self, rate: float | None) -> None:
        """Limit this client to `rate` requests per second, or remove the limit if `rate` is None.

        The engine rate-limits only the first request of a query, so adapters that send several call this.
        """
        self._min_send_interval = 1 / rate if rate else 0.0

    def send_request(self, request: HttpRequest) -> HttpResponse:
        """Send `request` once. The client's headers, which include --header, override those of `request`."""
        all_headers = urllib3.HTTPHeaderDict(request.headers)
        all_headers.update(self.headers)
        stop_signal = get_call_context().stop_signal
        if self._min_send_interval:
            with self._rate_limit_lock:
                stop_signal.sleep(max(0.0, self._last_send_time + self._min_send_interval - time.monotonic()))
                self._last_send_time = time.monotonic()
        try:
            response = self._pool_manager.urlopen(
                request.method,
                request.url,
                body=request.body,
                headers=all_headers,
                timeout=urllib3.Timeout(total=stop_signal.limit_timeout(self.timeout)),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            return HttpResponse(response.status, response.headers, self._read_body(response), self.secrets)
        except HTTPError as error:
            reason = self.secrets.format_excerpt(str(error.__context__ or error))
            if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in reason:
                raise RunAborted(
                    f"the TLS certificate of {self.address.redacted_url} is not trusted; set SSL_CERT_FILE to its CA "
                    f"certificate: {reason}"
                ) from None
            raise TransientError(f"no response from {self.address.redacted_url}: {reason}") from None

    def _read_body(self, response: urllib3.BaseHTTPResponse) -> bytes:
        body = bytearray()
        try:
            while chunk := response.read1(_CHUNK_SIZE):
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise VictimError(f"the response body is larger than {MAX_RESPONSE_BYTES // 2**20} MiB")
        except ReadTimeoutError:
            if not body.strip():  # headers and keep-alive whitespace are not a response, so the request is retried
                raise
            raise VictimError(
                f"the response body was incomplete after the timeout of {self.timeout:g} s (see --timeout)"
            ) from None
        except DecodeError:
            raise VictimError(
                "the response body cannot be decompressed according to its Content-Encoding header"
            ) from None
        finally:
            if not response.closed:
                response.close()
            response.release_conn()
        return bytes(body)

    def close(self) -> None:
        self._pool_manager.clear()
        for name in _LIBRARY_LOGGER_NAMES:
            logging.getLogger(name).removeFilter(self.secrets)


def _create_pool_manager(address: Address) -> urllib3.PoolManager:
    """Return a connection pool that uses the proxy environment variables, as `requests` interprets them."""
    if address.is_loopback:  # a proxy would resolve a loopback address to its own host
        return urllib3.PoolManager(maxsize=_MAX_CONNECTIONS)
    from requests import adapters, utils  # imported lazily, because importing requests is slow

    url = address.url.url
    proxy = utils.select_proxy(url, utils.get_environ_proxies(url))
    if not proxy:
        return urllib3.PoolManager(maxsize=_MAX_CONNECTIONS)
    adapter = adapters.HTTPAdapter(pool_maxsize=_MAX_CONNECTIONS)
    try:
        manager: urllib3.PoolManager = adapter.proxy_manager_for(utils.prepend_scheme_if_needed(proxy, "http"))
    except ValueError:
        # The proxy URL is omitted from the message because it may contain a password.
        raise UsageError("the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be an http or socks URL") from None
    return manager


class _DeadlineResponse(http.client.HTTPResponse):
    """Applies the socket timeout to the entire response.

    A socket timeout restarts with each received byte, so a slow stream could otherwise block indefinitely.
    """

    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_DeadlineReader(self.fp.detach(), sock))


class _DeadlineReader(io.RawIOBase):
    def __init__(self, raw_stream: io.RawIOBase, sock: socket.socket) -> None:
        self._raw_stream, self._socket = raw_stream, sock
        self._deadline = time.monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(remaining_seconds)
        return self._raw_stream.readinto(buffer)

    def close(self) -> None:
        self._raw_stream.close()
        super().close()
