"""The OAuth 2 client credentials grant (RFC 6749, section 4.4), with automatic token renewal."""

import math
import threading
import time
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import quote_plus, urlencode

from blindprobe.errors import RunAborted, TransientError, UsageError
from blindprobe.options.service import ServiceOptions
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.address import Address, build_basic_auth_header
from blindprobe.victims.remote.client import PARSE_ERRORS, HttpClient, HttpRequest, HttpResponse
from blindprobe.victims.remote.payloads import URL_ENCODED, split_field
from blindprobe.victims.remote.secrets import SecretRegistry

# Fraction of a token's lifetime after which it is renewed, so that it does not expire during a request.
_RENEWAL_LIFETIME_FRACTION = 0.8
# After this many consecutively rejected tokens, the cause is not expiry, so the request is not retried.
_MAX_CONSECUTIVE_REJECTIONS = 3


class OAuthSession:
    """Obtains and renews an access token. Thread-safe: all threads share one token."""

    def __init__(self, options: ServiceOptions, secrets: SecretRegistry, timeout: float) -> None:
        if not (options.token_url and options.client_id and options.client_secret):
            raise UsageError("OAuth requires all of --token-url, --client-id and --client-secret")
        self._secrets = secrets
        self._address = Address.from_url(options.token_url, secrets)
        self._client_id, redacted_id = secrets.register_field("client_id", options.client_id)
        self._client_secret, redacted_secret = secrets.register_field("client_secret", options.client_secret)
        self.arguments = [
            "--token-url",
            self._address.redacted_url,
            "--client-id",
            redacted_id,
            "--client-secret",
            redacted_secret,
        ]
        self._fields = {"grant_type": "client_credentials"}
        for item in options.token_field:
            name, raw_value = split_field(item, "--token-field must be NAME=VALUE")
            self._fields[name], redacted_value = secrets.register_field(name, raw_value)
            self.arguments += ["--token-field", f"{name}={redacted_value}"]
        self._client = HttpClient(self._address, {}, secrets, timeout)
        self._lock = threading.Lock()
        self._token, self._renewal_time = "", -math.inf
        self._rejection_count = 0
        self._has_credentials_in_body = False

    def send_request(self, client: HttpClient, request: HttpRequest) -> HttpResponse:
        """Send `request` through `client` with the current token.

        A rejected token is discarded and raises `TransientError`, so that the engine counts the retry as a query.
        """
        token = self.get_token()
        response = client.send_request(
            replace(request, headers={**request.headers, "Authorization": f"Bearer {token}"})
        )
        with self._lock:
            if not _is_token_rejected(response):
                self._rejection_count = 0
                return response
            if token == self._token:
                self._token, self._renewal_time = "", -math.inf
                self._rejection_count += 1
            if self._rejection_count >= _MAX_CONSECUTIVE_REJECTIONS:
                return response
        raise TransientError(f"the OAuth access token was rejected ({failures.describe_response(response)})")

    def get_token(self) -> str:
        """Return the access token, renewing it first if it is missing or close to expiry."""
        with self._lock:
            if time.monotonic() >= self._renewal_time:
                self._renew_token()
            return self._token

    def close(self) -> None:
        self._client.close()

    def _renew_token(self) -> None:
        request_time = time.monotonic()
        response = self._request_token()
        if response.status in (400, 401, 403, 422) and not self._has_credentials_in_body:
            # RFC 6749 prefers the Authorization header, but many servers read only the form body.
            self._has_credentials_in_body = True
            response = self._request_token()
        if not response.is_success:
            failure = failures.build_status_error(response)
            if isinstance(failure, TransientError):
                raise failure
            raise RunAborted(
                f"the token request to --token-url {self._address.redacted_url} failed "
                f"({failures.describe_response(response)})"
            )
        try:
            grant = response.parse_json()
            token, lifetime_seconds = grant["access_token"], float(grant.get("expires_in") or math.inf)
            if not (token.isascii() and token.isprintable()):
                raise ValueError("access_token must be printable ASCII")
        except PARSE_ERRORS:
            # The body is omitted from the message because it may contain a token under another key.
            raise RunAborted(
                f"expected JSON with an access_token from --token-url {self._address.redacted_url}"
            ) from None
        self._secrets.add_credential(token)
        self._token, self._renewal_time = token, request_time + _RENEWAL_LIFETIME_FRACTION * lifetime_seconds

    def _request_token(self) -> HttpResponse:
        fields, headers = dict(self._fields), {"Content-Type": URL_ENCODED, "Accept": "application/json"}
        if self._has_credentials_in_body:
            fields |= {"client_id": self._client_id, "client_secret": self._client_secret}
        else:
            headers["Authorization"] = build_basic_auth_header(
                quote_plus(self._client_id), quote_plus(self._client_secret), self._secrets
            )
        return self._client.send_request(HttpRequest(self._address.url.url, urlencode(fields).encode(), headers))


def _is_token_rejected(response: HttpResponse) -> bool:
    """Return whether `response` is a 401, or a 403 that reports an expired token.

    Any other 403 denies the client itself, and must not be circumvented with a new token.
    """
    if response.status == HTTPStatus.FORBIDDEN:
        return "expired" in response.text.lower()
    return response.status == HTTPStatus.UNAUTHORIZED
