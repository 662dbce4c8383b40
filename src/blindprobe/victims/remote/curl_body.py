"""Locate the image field in the request body of a curl example."""

import email
import email.policy
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode

from blindprobe.errors import UsageError
from blindprobe.victims.remote.address import escape_encoded_dollars
from blindprobe.victims.remote.payloads import BASE64_PLACEHOLDER, is_json, split_part_type

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_BASE64_IMAGE_PREFIX = re.compile(r"iVBOR|/9j/|R0lGOD|UklGR")  # PNG, JPEG, GIF and WebP, in base64
# Matches placeholders for the image, such as YOUR_BASE64_IMAGE.
_IMAGE_PLACEHOLDER_TEXT = re.compile(r"base.?64.|.base.?64|b64.|.b64|encoded|\.\.\.", re.I)
_IMAGE_FIELD_NAME = re.compile(
    r"image|img|photo|picture|base.?64|b64|^(file|data|content|bytes|inputs?|instances)$", re.I
)
_FORM_FIELD = re.compile(r"[\w.\[\]%$+-]{1,64}=[^=]")
_BARE_IMAGE_BODY = re.compile(r"[\w+/=.\s-]*|<[\w\s.-]+>|\$\{\w+\}")  # matches base64 text, or a placeholder for it
_UNQUOTED_PLACEHOLDER = re.compile(rf"(?<=[:\[])\s*{BASE64_PLACEHOLDER}")

# A JSON object or array, the key or index of a string in it, and the name of the enclosing field.
StringLocation = tuple[Any, Any, str]


def build_body_template(data: str, media_type: str) -> str:
    """Return the example's body `data` as a --body value, with the base64 placeholder in the image field."""
    if is_json(data):
        try:
            document = json.loads(_UNQUOTED_PLACEHOLDER.sub(f'"{BASE64_PLACEHOLDER}"', data))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the body of the curl example is not JSON: {error}") from None
        _insert_image_placeholder(document, media_type)
        return json.dumps(document)
    if _BARE_IMAGE_BODY.fullmatch(data.strip()) and not _FORM_FIELD.match(data):
        return BASE64_PLACEHOLDER
    if not _FORM_FIELD.match(data):
        raise UsageError(
            "the body of the curl example is not JSON, a form or base64; for another format, write a Python function "
            "that sends it and pass --remote"
        )
    fields = _mark_image_field(parse_qsl(escape_encoded_dollars(data), keep_blank_values=True), media_type)
    return urlencode(fields, safe="${}<>")


def parse_multipart_body(data: str, content_type: str, media_type: str) -> list[str]:
    """Return the --form values for a literal multipart body, as exported by a browser."""
    source = f"Content-Type: {content_type}\r\n\r\n{data}".encode()
    parts = list(email.message_from_bytes(source, policy=email.policy.HTTP).iter_parts())
    fields, suffixes = [], []
    for part in parts:
        name = part.get_param("name", header="Content-Disposition")
        content = part.get_payload(decode=True)
        if not isinstance(name, str) or not isinstance(content, bytes):
            raise UsageError("a part of the curl example's multipart body has no name; pass the fields as --form")
        is_file = part.get_filename() is not None
        fields.append((name, "@image" if is_file else require_form_text(content.decode(errors="replace"))))
        suffixes.append(f";type={part['Content-Type']}" if "Content-Type" in part else "")
    if not any(value == "@image" for _, value in fields):
        fields = _mark_image_field(fields, media_type)
    return [f"{name}={value}{suffix}" for (name, value), suffix in zip(fields, suffixes, strict=True)]


def require_form_text(text: str) -> str:
    """Return `text`, or raise `UsageError` if --form would not send it literally."""
    if text.startswith("@") or split_part_type(text)[1]:
        raise UsageError(
            'a text field of the curl example starts with @ or ends with ;type=; pass it as "name=${NAME}"'
        )
    return text


def _mark_image_field(fields: list[tuple[str, str]], media_type: str) -> list[tuple[str, str]]:
    """Return the (name, value) `fields`, whose names may repeat, with the placeholder as the image field's value."""
    records = [{name: value} for name, value in fields]
    _insert_image_placeholder(records, media_type)
    return [field for record in records for field in record.items()]


def _insert_image_placeholder(document: Any, media_type: str) -> None:
    """Replace the string in `document` that is the likeliest image with the base64 placeholder, in place."""
    scored_fields = [
        (container, key, _score_image_field(name, container[key]))
        for container, key, name in _iterate_strings(document, "")
    ]
    max_score = max((score for _, _, score in scored_fields), default=0)
    best_fields = [(container, key) for container, key, score in scored_fields if score == max_score]
    if not max_score or len(best_fields) > 1:
        raise UsageError(
            f"cannot identify a unique image field in the curl example; set that field to {BASE64_PLACEHOLDER}. A "
            "service that only fetches images from URLs cannot be audited"
        )
    container, key = best_fields[0]
    container[key] = (
        f"data:{media_type};base64,{BASE64_PLACEHOLDER}" if _DATA_URL.match(container[key]) else BASE64_PLACEHOLDER
    )


def _score_image_field(name: str, value: str) -> int:
    """Return the strength of the evidence that the field contains the image, from 0 (none) to 4 (certain)."""
    if BASE64_PLACEHOLDER in value:
        return 4
    if _DATA_URL.match(value) or _BASE64_IMAGE_PREFIX.match(value):
        return 3
    if "://" in value:
        return 0
    return bool(_IMAGE_PLACEHOLDER_TEXT.search(value)) + bool(_IMAGE_FIELD_NAME.search(name))


def _iterate_strings(container: Any, parent_name: str) -> Iterator[StringLocation]:
    if isinstance(container, dict):
        fields = [(key, key) for key in container]
    else:
        fields = [(index, parent_name) for index in range(len(container))]
    for key, field_name in fields:
        if isinstance(container[key], str):
            yield container, key, field_name
        elif isinstance(container[key], dict | list):
            yield from _iterate_strings(container[key], field_name)
