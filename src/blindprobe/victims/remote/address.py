"""Parse a service's URL into the form that is requested and the redacted forms that are displayed and stored."""

import base64
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote, unquote_plus, urljoin

from urllib3.connection import port_by_scheme
from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from blindprobe.errors import UsageError
from blindprobe.victims.remote.key_patterns import hash_path_secrets
from blindprobe.victims.remote.secrets import ESCAPED_DOLLAR, VARIABLE_REFERENCE, SecretRegistry

# A %24 that would start a variable reference after percent-decoding.
_ENCODED_DOLLAR = re.compile(r"%24(?=[A-Z_][A-Z0-9_]+\b|(\{|%7[Bb])\w)")
_SIGNATURE_PARAMETER = re.compile(r"sig|.*signature", re.I)


@dataclass(frozen=True, repr=False)
class Address:
    url: Url  # the URL to request, without the userinfo (user and password)
    redacted_url: str  # the URL to display, without secrets or userinfo
    # The URL that is compared on resume: without the query, and with each secret path segment replaced by its digest.
    identity: str
    authorization: str | None = None  # the Authorization header derived from the userinfo
    redacted_userinfo: str = ""  # "USER:PASSWORD@", with a variable reference in place of each secret

    @classmethod
    def from_url(cls, raw_url: str, secrets: SecretRegistry) -> Address:
        """Parse `raw_url`, expand its environment variables, and register its secrets in `secrets`."""
        base, _, query = raw_url.strip().partition("?")
        scheme, _, remainder = base.partition("://")
        authority, slash, path = remainder.partition("/")
        userinfo, _, host = authority.rpartition("@")
        path, redacted_path = secrets.redact_path(path)
        location, redacted_url = f"{scheme}://{host}{slash}{path}", f"{scheme}://{host}{slash}{redacted_path}"
        identity = hash_path_secrets(location)
        try:
            url = parse_url(secrets.expand_variables(location))
        except LocationParseError:
            url = Url()
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError("the service address must be a URL such as https://HOST/PATH or http://127.0.0.1:8000/")
        if query:
            sent_query, redacted_query = register_query(query, secrets)
            url, redacted_url = url._replace(query=sent_query), f"{redacted_url}?{redacted_query}"
        if not userinfo:
            return cls(url, redacted_url, identity)
        user, _, password = (unquote(part) for part in userinfo.partition(":"))
        return cls(
            url,
            redacted_url,
            identity,
            build_basic_auth_header(user, password, secrets),
            _redact_userinfo(user, password, secrets),
        )

    @property
    def redacted_url_with_userinfo(self) -> str:
        return self.redacted_url.replace("://", f"://{self.redacted_userinfo}", 1)

    @property
    def host(self) -> str:
        return str(self.url.host).strip("[]")

    @property
    def path(self) -> str:
        return (self.url.path or "").rstrip("/")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def build_url(self, path: str, query: str = "") -> str:
        """Return the URL of `path` on the same server, with `query` followed by this address's query parameters."""
        queries = [part for part in (query, self.url.query) if part]
        return self.url._replace(path=path, query="&".join(queries) or None).url

    def resolve_link(self, link: str) -> str | None:
        """Return the absolute URL of `link`, or None if it has another origin, which must not receive the credentials.

        Query parameters of this address that `link` lacks are appended, because one of them may be the API key.
        """
        try:
            url = parse_url(urljoin(self.url.url, link))
        except ValueError:
            return None
        if _get_origin(url) != _get_origin(self.url):
            return None
        return url._replace(auth=None, query=_merge_queries(url.query or "", self.url.query or "") or None).url


def _merge_queries(link_query: str, default_query: str) -> str:
    """Append to `link_query` the parameters of `default_query` that it lacks.

    A signed `link_query` is returned unchanged, because another parameter would invalidate its signature.
    """
    parameters = link_query.split("&") if link_query else []
    names = {parameter.partition("=")[0] for parameter in parameters}
    if not default_query or any(map(_SIGNATURE_PARAMETER.fullmatch, names)):
        return link_query
    parameters += [parameter for parameter in default_query.split("&") if parameter.partition("=")[0] not in names]
    return "&".join(parameters)


def escape_encoded_dollars(query: str) -> str:
    """Escape each percent-encoded $ in `query` that would be parsed as a variable reference after decoding."""
    return _ENCODED_DOLLAR.sub(ESCAPED_DOLLAR, query)


def _get_origin(url: Url) -> tuple[object, ...]:
    return url.scheme, url.host, url.port or port_by_scheme.get(url.scheme or "")


def build_basic_auth_header(user: str, password: str, secrets: SecretRegistry) -> str:
    """Return the Authorization header for HTTP basic authentication, and register it as a credential."""
    user, password = secrets.expand_variables(user), secrets.expand_variables(password)
    header = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    secrets.add_credential(password or user)
    secrets.add_credential(header)
    return header


def _redact_userinfo(user: str, password: str, secrets: SecretRegistry) -> str:
    """Return "USER:PASSWORD@" with a variable for each part, because some services take the API key as the user."""

    def redact_part(name: str, raw_value: str) -> str:
        if not raw_value or VARIABLE_REFERENCE.fullmatch(raw_value):
            return raw_value
        return secrets.assign_variable(name, secrets.expand_variables(raw_value))

    return f"{redact_part('URL_USER', user)}:{redact_part('URL_PASSWORD', password)}@"


def register_query(
    query: str, secrets: SecretRegistry, is_template: Callable[[str], object] | None = None
) -> tuple[str, str]:
    """Register the parameters of `query` in `secrets`, and return the query to send and its redacted form.

    Parameters for which `is_template` is true are filled in later, and are left unchanged.
    """
    sent_parts, redacted_parts = [], []
    for part in query.split("&"):
        sent_part, redacted_part = (
            (part, part) if is_template and is_template(part) else _register_query_parameter(part, secrets)
        )
        sent_parts.append(sent_part)
        redacted_parts.append(redacted_part)
    return "&".join(sent_parts), "&".join(redacted_parts)


def _register_query_parameter(part: str, secrets: SecretRegistry) -> tuple[str, str]:
    """Return the NAME=VALUE `part` of a query in the form to send and in its redacted form."""
    name, equals_sign, raw_value = part.partition("=")
    if not equals_sign:
        name, raw_value = "", part
    raw_value = (
        secrets.expand_settings(raw_value).replace(" ", "%20") if VARIABLE_REFERENCE.search(raw_value) else raw_value
    )
    decoded_value = unquote_plus(escape_encoded_dollars(raw_value))
    sent_value, redacted_value = secrets.register_field(name, decoded_value)
    if sent_value == decoded_value:  # keep the original percent-encoding, which a signature may cover
        secrets.classify_value(name, raw_value)
        sent_value = raw_value
    else:
        sent_value = quote(sent_value, safe="")
    displayed_value = raw_value if redacted_value == decoded_value else redacted_value
    return name + equals_sign + sent_value, name + equals_sign + displayed_value
