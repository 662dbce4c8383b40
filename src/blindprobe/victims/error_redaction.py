"""Remove credentials from the text of an error that the user's code raised or caused."""

import os
import re
from collections.abc import Sequence

from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.remote.key_patterns import is_key_like
from blindprobe.victims.remote.redaction import REDACTED
from blindprobe.victims.remote.secrets import SecretRegistry, select_credentials

_URL_QUERY = re.compile(r"\?[^\s=?]+=\S*")
_URL_USERINFO = re.compile(r"(?<=://)[^\s/@]+(?=@)")
_NAMED_CREDENTIAL = re.compile(
    r"""(\bBearer |\bBasic |(?:api.?key|token|secret|password)['"]?(?:=['"]?|: ?['"]))"""
    r"(?=[a-z]*[^a-z\s])[\w.~+/=-]{8,}"
)
_LONG_WORD_PATTERN = re.compile(r"[\w+-]{8,}")


def redact_credentials(text: str) -> str:
    """Return `text` without the environment's credentials, and without anything that has the form of a credential.

    The environment is read at each call, because the user's code may load a .env file at any time.
    """
    credentials = select_credentials(os.environ)
    secrets = SecretRegistry()
    for credential in credentials:
        secrets.add_credential(credential)

    def redact_word(match: re.Match[str]) -> str:
        word = match[0]
        is_truncated_credential = any(value.startswith(word) or value.endswith(word) for value in credentials)
        return REDACTED if is_truncated_credential or is_key_like(word) else word

    text = _URL_QUERY.sub("?...", secrets.redact_text(text))
    text = _URL_USERINFO.sub(REDACTED, text)
    text = _NAMED_CREDENTIAL.sub(rf"\1{REDACTED}", text)
    return _LONG_WORD_PATTERN.sub(redact_word, text)


def redact_error[E: BaseException](error: E) -> E:
    """Redact the message of `error` in place, and keep its cause out of tracebacks."""
    error.args = (redact_credentials(str(error)),)
    error.__cause__ = None
    return error


def redact_item_errors(items: Sequence[Response | VictimError]) -> list[Response | VictimError]:
    return [redact_error(item) if isinstance(item, VictimError) else item for item in items]
