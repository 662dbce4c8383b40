"""Recognize an API key by its format, where no field name identifies it."""

import hashlib
import re

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_PREFIXED_KEY = re.compile(r"(?<![a-z0-9])(sk|pk|rk|hf|key|token|secret)[-_=](?=[\w-]*[\dA-Z])[\w-]{12,}")
_LONG_HEXADECIMAL_PATTERN = re.compile(r"[0-9a-f]{24,}", re.I)
_CHARACTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_LONG_ALPHANUMERIC_PATTERN = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16,}|[A-Za-z]{24,}")
_KEY_NAME = re.compile(r"[\w-]*(key|token|secret|auth)s?", re.I)
_MIN_KEY_LENGTH, _MIN_NAMED_KEY_LENGTH = 12, 8
# Maximum mean length, in characters, of the same-case or digit runs in an API key. Random text has shorter runs than
# words.
_MAX_MEAN_RUN_LENGTH = 2.5


def is_key_like(word: str) -> bool:
    """Return whether `word` has a known API key prefix, or looks like random text."""
    if _PREFIXED_KEY.search(word) or _LONG_HEXADECIMAL_PATTERN.search(word):
        return True
    parts = [part for part in re.split(r"[^A-Za-z\d]+", word) if part]
    character_count = sum(map(len, parts))
    if character_count < _MIN_KEY_LENGTH:
        return False
    transition_count = sum(len(_CHARACTER_RUN.findall(part)) - 1 for part in parts)
    return character_count <= _MAX_MEAN_RUN_LENGTH * (transition_count + 1)


def is_secret_segment(segment: str, previous_segment: str) -> bool:
    """Return whether a URL path `segment` may be an API key. Variables and template fields never are."""
    if re.search(r"\$[A-Z_{]|[{}]", segment):
        return False
    if _KEY_NAME.fullmatch(previous_segment) and len(segment) >= _MIN_NAMED_KEY_LENGTH:
        return True
    return bool(is_key_like(segment) or _UUID.search(segment) or _LONG_ALPHANUMERIC_PATTERN.search(segment))


def hash_path_secrets(url: str) -> str:
    """Replace each secret segment in the path of `url`, which has no query, with its digest. It is idempotent."""
    segments = url.split("/")
    for index in range(3, len(segments)):  # the first three segments are the scheme, "" and the host
        if is_secret_segment(segments[index], segments[index - 1]):
            segments[index] = f"{{sha256:{hashlib.sha256(segments[index].encode()).hexdigest()[:12]}}}"
    return "/".join(segments)
