"""Track the request values that must not appear in any output.

A *credential* comes from the environment or has a name such as `api_key`. It is sent only over TLS or loopback, and may
change when a run resumes. Any other value is a *setting*, which must not change. A long setting is also redacted,
because it may be a secret with an unrecognized name.

The recorded command has a variable in place of each redacted value, and lists the variables that are settings.
"""

import itertools
import logging
import os
import re
import threading
from collections.abc import Iterable, Mapping

import xxhash

from blindprobe.errors import UsageError
from blindprobe.victims.remote.key_patterns import is_secret_segment
from blindprobe.victims.remote.redaction import compile_secret_pattern, redact_secrets

VARIABLE_REFERENCE = re.compile(r"\$\{\w+\}|\$[A-Z_][A-Z0-9_]+\b")
ESCAPED_DOLLAR = "${$}"  # the escape sequence for a literal $ that would otherwise start a variable reference
_VARIABLE_OR_ESCAPE = re.compile(rf"{re.escape(ESCAPED_DOLLAR)}|{VARIABLE_REFERENCE.pattern}")
_CREDENTIAL_NAME = re.compile(r"key|token|secret|passw|pwd|auth|credential|cookie|session|signature|^(sig|code)$", re.I)
_ONLY_VARIABLES = re.compile(rf"(Bearer |Basic |Key |Token )?({VARIABLE_REFERENCE.pattern})+", re.I)
_MIN_REDACTED_LENGTH = 8  # in characters; a shorter setting, such as top_k=5, is displayed unredacted
_MAX_EXCERPT_LENGTH = 300  # characters of a response that an error message quotes
_MAX_SCAN_LENGTH = 100_000  # characters of a response that are searched for secrets; the remainder is dropped


class SecretRegistry(logging.Filter):
    """The credentials and settings of one service. It is also a logging filter that redacts them."""

    def __init__(self, setting_variables: Iterable[str] = ()) -> None:
        super().__init__()
        self.has_credentials = False
        self._redacted_values: set[str] = set()
        self._values_forbidden_in_labels: set[str] = set()
        self._redaction_pattern: re.Pattern[str] | None = None
        self._label_pattern: re.Pattern[str] | None = None
        self._lock = threading.Lock()  # OAuth tokens are added while other threads send requests
        self._digest = xxhash.xxh3_64()
        # The values of the settings, keyed by variable name.
        self._settings = {name: _read_variable(name) for name in setting_variables}
        self._assigned_variables = dict(self._settings)

    @property
    def settings_digest(self) -> str:
        """The hash of the settings registered so far, which may affect the service's responses."""
        return self._digest.hexdigest()

    @property
    def arguments(self) -> list[str]:
        """The --setting-variable arguments that mark the recorded command's variables as settings."""
        return [argument for name in self._settings for argument in ("--setting-variable", name)]

    def register_field(self, name: str, raw_value: str) -> tuple[str, str]:
        """Register the header, form field or parameter `name`, and return the value to send and its redacted form."""
        raw_value = self.expand_settings(raw_value)
        self.classify_value(name, raw_value)
        sent_value = self.expand_variables(raw_value)
        if _ONLY_VARIABLES.fullmatch(raw_value) or not raw_value:
            return sent_value, raw_value
        if _CREDENTIAL_NAME.search(name):
            return sent_value, self.assign_variable(name, sent_value)
        segments = re.split(f"({VARIABLE_REFERENCE.pattern})", raw_value)
        return sent_value, "".join(self._redact_setting(name, segment) for segment in segments)

    def classify_value(self, name: str, raw_value: str) -> None:
        """Record `raw_value` as a credential or a setting, depending on `name`, and redact it if required."""
        if _ONLY_VARIABLES.fullmatch(raw_value) or not raw_value:
            return
        if _CREDENTIAL_NAME.search(name):
            self.add_credential(self.expand_variables(raw_value))
            return
        self.record_setting(name, raw_value)
        if len(raw_value) >= _MIN_REDACTED_LENGTH:
            self._add_redacted_value(self.expand_variables(raw_value))

    def record_setting(self, name: str, value: object) -> None:
        self._digest.update(ascii((name, value)).encode())

    def assign_variable(self, name: str, value: str) -> str:
        """Return a variable reference to display for `value`, derived from `name` and bound to no other value."""
        stem = re.sub(r"[^A-Z0-9]", "_", name.upper())
        if not stem.isidentifier():
            stem = f"VALUE_{stem}".rstrip("_")
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        bound_variables = {**os.environ, **self._assigned_variables}
        variable = next(candidate for candidate in candidates if bound_variables.get(candidate, value) == value)
        self._assigned_variables[variable] = value
        return f"${{{variable}}}"

    def expand_settings(self, raw_value: str) -> str:
        """Replace the references to setting variables in `raw_value` with their literal values."""
        return VARIABLE_REFERENCE.sub(
            lambda match: self._settings.get(_get_variable_name(match[0]), match[0]), raw_value
        )

    def expand_variables(self, raw_value: str) -> str:
        """Expand the environment variables in `raw_value`, and register their values as credentials."""

        def expand_reference(match: re.Match[str]) -> str:
            return "$" if match[0] == ESCAPED_DOLLAR else self._read_credential(_get_variable_name(match[0]))

        return _VARIABLE_OR_ESCAPE.sub(expand_reference, raw_value)

    def add_credential(self, value: str) -> None:
        self.has_credentials = True
        token = value.rpartition(" ")[2]
        self._add_redacted_value(value, [token] if len(token) >= _MIN_REDACTED_LENGTH else [])

    def redact_path(self, path: str) -> tuple[str, str]:
        """Return a URL's `path` with its secret segments as literals, and with a setting variable for each of them."""
        literal_segments, redacted_segments = [], []
        previous_segment = ""
        for segment in path.split("/"):
            literal = self.expand_settings(segment)
            is_secret = is_secret_segment(literal, previous_segment)
            literal_segments.append(literal if is_secret else segment)
            redacted_segments.append(self._redact_setting("URL_PATH", literal) if is_secret else segment)
            previous_segment = literal
        return "/".join(literal_segments), "/".join(redacted_segments)

    def redact_text(self, text: str) -> str:
        return redact_secrets(text, self._redaction_pattern)

    def format_excerpt(self, text: str) -> str:
        """Return the start of `text` as one printable line. Redaction precedes truncation, which can split a secret."""
        prefix = self.redact_text(text[:_MAX_SCAN_LENGTH])[: _MAX_EXCERPT_LENGTH * 10]
        printable_text = "".join(character if character.isprintable() else " " for character in prefix)
        line = " ".join(printable_text.split()) or "nothing"
        return line if len(line) <= _MAX_EXCERPT_LENGTH else f"{line[:_MAX_EXCERPT_LENGTH]}..."

    def is_secret_in_labels(self, labels: Iterable[str]) -> bool:
        """Return whether any of `labels` contains a registered secret."""
        text = "\n".join(labels)
        return redact_secrets(text, self._label_pattern) != text

    def filter(self, record: logging.LogRecord) -> bool:
        """Redact a library's log `record` in place."""
        record.msg, record.args = self.redact_text(record.getMessage()), None
        return True

    def _redact_setting(self, name: str, literal: str) -> str:
        """Return a setting variable to display for `literal`, unless it is short or already a variable."""
        if len(literal) < _MIN_REDACTED_LENGTH or VARIABLE_REFERENCE.fullmatch(literal):
            return literal
        self._add_redacted_value(literal)
        for variable, value in self._settings.items():
            if value == literal:
                return f"${{{variable}}}"
        reference = self.assign_variable(name, literal)
        self._settings[_get_variable_name(reference)] = literal
        return reference

    def _add_redacted_value(self, value: str, tokens: Iterable[str] = ()) -> None:
        """Add `value` and its parts to the redacted values, and forbid `tokens` in labels.

        A service may echo a single part, such as a token without "Bearer", or one cookie of several.
        """
        parts = {part for part in re.split(r"[\s;=,]+", value) if len(part) >= _MIN_REDACTED_LENGTH}
        redacted_values = {value, *value.split()[-1:], *parts}
        # A part without a digit may be a legitimate class name.
        forbidden_values = {*tokens, *(part for part in parts if re.search(r"\d", part))}
        with self._lock:
            if redacted_values <= self._redacted_values and forbidden_values <= self._values_forbidden_in_labels:
                return
            self._redacted_values |= redacted_values
            self._values_forbidden_in_labels |= forbidden_values
            self._redaction_pattern = compile_secret_pattern(self._redacted_values)
            self._label_pattern = compile_secret_pattern(self._values_forbidden_in_labels)

    def _read_credential(self, variable: str) -> str:
        value = _read_variable(variable).strip()
        self.add_credential(value)
        return value


def select_credentials(variables: Mapping[str, str]) -> list[str]:
    """Return the values of those environment `variables` whose names indicate a credential."""
    return [
        value
        for name, value in variables.items()
        if _CREDENTIAL_NAME.search(name) and len(value) >= _MIN_REDACTED_LENGTH and name not in ("PWD", "OLDPWD")
    ]


def escape_variables(text: str) -> str:
    """Return an option value that expands to exactly `text`."""
    return _VARIABLE_OR_ESCAPE.sub(lambda match: ESCAPED_DOLLAR + match[0][1:], text)


def unescape_dollars(text: str) -> str:
    """Undo `escape_variables`, for text in which variables are not expanded."""
    return text.replace(ESCAPED_DOLLAR, "$")


def _get_variable_name(reference: str) -> str:
    return reference.strip("${}")


def _read_variable(name: str) -> str:
    value = os.environ.get(name, "")
    if not value.strip():
        raise UsageError(f"the environment variable {name} is not set")
    return value
