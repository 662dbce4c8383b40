"""Redact secrets from text, including those escaped by any combination of JSON, HTML and URL encoding."""

import html
import re
from collections.abc import Collection, Iterator
from urllib.parse import unquote

REDACTED = "***"
_SENTINEL = "\ue000"  # replaces a secret during the search; REDACTED cannot, as a secret may contain asterisks
_MAX_ESCAPE_DEPTH = 8  # maximum number of nested encodings that are decoded, for each kind of escape
_MIN_SECRET_LENGTH = 4  # in characters; a shorter secret is indistinguishable from ordinary text
_BACKSLASH_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(["'\\/bfnrt]))""")
_CONTROL_CHARACTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def compile_secret_pattern(secrets: Collection[str]) -> re.Pattern[str] | None:
    """Return a pattern that matches any of `secrets`, or None if none is long enough to search for.

    A secret may contain what looks like an escape, which is decoded along with the surrounding text. The pattern
    therefore matches every decoding of each secret.
    """
    variants = {
        decoding for secret in secrets for decoding in _iterate_decodings(secret) if len(decoding) >= _MIN_SECRET_LENGTH
    }
    if not variants:
        return None
    sorted_variants = sorted(variants, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, sorted_variants))
    return re.compile(re.sub(r"\\[ +]", "[ +]", alternatives))  # form encoding writes a space as a plus


def redact_secrets(text: str, pattern: re.Pattern[str] | None) -> str:
    """Replace each match of `pattern` in `text` with `REDACTED`. Escapes are decoded only if they conceal a secret."""
    if pattern is None:
        return text
    while True:
        # Use the decoding with the most matched characters, because another may expose only part of a secret.
        decoding = max(_iterate_decodings(text), key=lambda decoding: sum(map(len, pattern.findall(decoding))))
        text, match_count = pattern.subn(_SENTINEL, decoding)
        if not match_count:
            return text.replace(_SENTINEL, REDACTED)


def _iterate_decodings(text: str) -> Iterator[str]:
    """Yield `text`, and then the result of each successive backslash, HTML or URL unescaping that changes it."""
    yield text
    for _ in range(_MAX_ESCAPE_DEPTH):
        previous_text = text
        for unescape_text in (_unescape_backslashes, html.unescape, unquote):
            decoded_text = unescape_text(text)
            if decoded_text != text:
                text = decoded_text
                yield text
        if text == previous_text:
            return


def _unescape_backslashes(text: str) -> str:
    def decode_escape(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        return chr(int(code, 16)) if code else _CONTROL_CHARACTERS.get(escape[3], escape[3])

    # JSON encodes a character above U+FFFF as a surrogate pair, which the UTF-16 round trip combines.
    return _BACKSLASH_ESCAPE.sub(decode_escape, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
