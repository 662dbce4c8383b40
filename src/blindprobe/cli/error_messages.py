"""Format command-line errors without echoing arguments that may be secrets."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import fields

from cyclopts import CoercionError, CycloptsError, UnknownOptionError, UnusedCliTokensError

from blindprobe.options.base import to_flag
from blindprobe.options.service import ServiceOptions
from blindprobe.victims.error_redaction import redact_credentials
from blindprobe.victims.remote.key_patterns import is_secret_segment
from blindprobe.victims.remote.redaction import compile_secret_pattern, redact_secrets

_MIN_SECRET_LENGTH = 8  # Minimum length in characters of a value that is redacted
_OPTION_PATTERN = re.compile(r"--[a-z][a-z_-]*(?=$|[=\s])|-[A-Za-z]")
_URL_PATTERN = re.compile(r"https?:/+(?:(?P<login>[^/]*)@)?[^?]*(?:\?(?P<query>.*))?", re.I | re.S)
_QUOTING_HINT = "Quote a value that contains spaces, as in --header 'Authorization: Bearer ${TOKEN}'"


def describe_error(error: Exception, arguments: Sequence[str]) -> str:
    """Return the message for `error`, with possible secrets from the command-line `arguments` redacted."""
    if isinstance(error, UnusedCliTokensError):
        return f"too many positional arguments. {_QUOTING_HINT}"
    if isinstance(error, UnknownOptionError):
        return _describe_unknown_option(error)
    if isinstance(error, CoercionError) and error.argument is not None and _is_sensitive_option(error.argument.name):
        return f"{error.argument.name} must be a quoted string"
    possible_secrets = _find_url_secrets(arguments)
    if isinstance(error, CycloptsError):
        possible_secrets += _find_possible_secrets(arguments, error)
    # The message of a wrapped exception may quote the user's code, including credentials.
    message = redact_credentials(str(error)) if error.__cause__ else str(error)
    return redact_secrets(
        message, compile_secret_pattern([secret for secret in possible_secrets if len(secret) >= _MIN_SECRET_LENGTH])
    )


def _describe_unknown_option(error: UnknownOptionError) -> str:
    """Name only the option, since the parser's message would include a value that is attached to it."""
    token = error.token
    if token.source != "cli":  # a key of a TOML file, as [key]
        argument_text, location = "--" + (token.keyword or "").strip("[]"), f" in {token.source}"
    else:
        argument_text, location = token.keyword or token.value, ""
    match = _OPTION_PATTERN.match(argument_text)
    if match is None:
        return f"Unknown option{location}. {_QUOTING_HINT}"
    option_names = [name for argument in error.argument_collection if argument.parse for name in argument.names]
    close_matches = difflib.get_close_matches(match[0], option_names, n=1)
    hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
    return f"Unknown option{location}: {match[0]}.{hint}"


def _is_sensitive_option(option: str) -> bool:
    return any(not field.repr for field in fields(ServiceOptions) if to_flag(field.name) == option)


def _find_url_secrets(arguments: Sequence[str]) -> list[str]:
    """Return the credentials in URL arguments. A URL passed as a path would be echoed as a file name."""
    secrets: list[str] = []
    for url_match in filter(None, map(_URL_PATTERN.search, arguments)):
        secrets += (url_match["login"] or "").split(":")
        segments = url_match[0].partition("?")[0].split("/")[2:]
        secrets += [
            segment
            for parent_segment, segment in itertools.pairwise(segments)
            if is_secret_segment(segment, parent_segment)
        ]
        secrets += [parameter.split("=", 1)[-1] for parameter in (url_match["query"] or "").split("&")]
    return [secret for secret in secrets if not secret.startswith("$")]


def _find_possible_secrets(arguments: Sequence[str], error: CycloptsError) -> list[str]:
    """Return all argument values except short lower-case words, since a misplaced argument may be a secret."""
    values = [argument.partition("=")[2] if _OPTION_PATTERN.match(argument) else argument for argument in arguments]
    if error.argument is not None:
        values += [token.value for token in error.argument.tokens]  # includes values from a TOML file
    return [value for value in values if not re.fullmatch(r"[a-z]{,12}", value)]
