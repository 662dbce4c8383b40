"""Encode an image file as a request body: raw, in a multipart form, or as base64."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from urllib3 import encode_multipart_formdata
from urllib3.fields import RequestField

from blindprobe.errors import UsageError
from blindprobe.victims.remote.address import register_query
from blindprobe.victims.remote.secrets import SecretRegistry, unescape_dollars

BASE64_PLACEHOLDER = "<base64>"
URL_ENCODED = "application/x-www-form-urlencoded"
_PART_TYPE = re.compile(r";\s*type=([\w.+-]+/[\w.+-]+(?:;\s*charset=[\w-]+)?)$")

# Maps (file bytes, media type) to (request body, content type).
PayloadEncoder = Callable[[bytes, str], tuple[bytes, str]]


def encode_raw(file: bytes, media_type: str) -> tuple[bytes, str]:
    return file, media_type


def get_file_name(media_type: str) -> str:
    """Return a name such as "image.png", for services that detect the format from the file extension."""
    return media_type.replace("/", ".")


@dataclass(frozen=True)
class FormPart:
    """A multipart form field: the image file if `text` is None, or else text that may have a base64 placeholder."""

    name: str
    text: str | None = None
    content_type: str | None = None

    @property
    def is_image(self) -> bool:
        return self.text is None or BASE64_PLACEHOLDER in self.text


def build_file_upload_encoder(image_field: str) -> PayloadEncoder:
    """Return an encoder for a multipart form whose only part is the image file, named `image_field`."""
    return _build_multipart_encoder([FormPart(image_field)])


def _build_multipart_encoder(parts: Sequence[FormPart]) -> PayloadEncoder:
    def build_field(part: FormPart, file: bytes, media_type: str) -> RequestField:
        if part.text is None:
            field = RequestField(part.name, file, get_file_name(media_type))
            field.make_multipart(content_type=part.content_type or media_type)
        else:
            field = RequestField(part.name, _fill_template(part.text, file) if part.is_image else part.text)
            field.make_multipart(content_type=part.content_type)
        return field

    return lambda file, media_type: encode_multipart_formdata([build_field(part, file, media_type) for part in parts])


def split_part_type(value: str) -> tuple[str, str | None]:
    """Split a form field's `value` from its `;type=` suffix."""
    match = _PART_TYPE.search(value)
    return (value[: match.start()], match[1]) if match else (value, None)


def split_field(field: str, error_message: str) -> tuple[str, str]:
    """Split a NAME=VALUE `field`. Raise `UsageError` with `error_message` if it has another format."""
    name, equals_sign, value = field.partition("=")
    if not name or not equals_sign:
        raise UsageError(error_message)
    return name, value


def build_form_encoder(form_fields: Sequence[str], secrets: SecretRegistry) -> tuple[PayloadEncoder, list[str]]:
    """Return the encoder for the --form values in `form_fields`, and their redacted command-line arguments."""
    parts, arguments = [], []
    for form_field in form_fields:
        name, value = split_field(form_field, "--form must be NAME=@image or NAME=VALUE")
        value, content_type = split_part_type(value)
        text: str | None
        if value.startswith("@"):
            text, redacted_value = None, "@image"
            if content_type and content_type.startswith("image/"):  # --pixels determines the format
                content_type = None
        elif BASE64_PLACEHOLDER in value:
            text, redacted_value = unescape_dollars(value), value
        else:
            text, redacted_value = secrets.register_field(name, value)
        parts.append(FormPart(unescape_dollars(name), text, content_type))
        arguments += [
            "--form",
            f"{name}={redacted_value};type={content_type}" if content_type else f"{name}={redacted_value}",
        ]
    # The image goes last, because a server that streams the upload needs the other fields first.
    parts.sort(key=lambda part: part.is_image)
    image_count = sum(part.is_image for part in parts)
    if image_count != 1:
        raise UsageError(f"exactly one --form field must contain the image, as in file=@image; got {image_count}")
    return _build_multipart_encoder(parts), arguments


def build_body_encoder(body_template: str, secrets: SecretRegistry) -> tuple[PayloadEncoder, list[str]]:
    """Return the encoder for the --body value `body_template`, and its redacted command-line arguments."""
    if body_template.count(BASE64_PLACEHOLDER) != 1:
        raise UsageError(
            f"""--body must contain {BASE64_PLACEHOLDER} once, as in '{{"image": "{BASE64_PLACEHOLDER}"}}'"""
        )
    if body_template == BASE64_PLACEHOLDER:
        return lambda file, _: (base64.b64encode(file), "text/plain"), ["--body", body_template]
    if "=" in body_template and not is_json(body_template):
        return _build_urlencoded_encoder(body_template, secrets)
    try:
        sent_template, redacted_template = map(json.dumps, _register_json_value("", json.loads(body_template), secrets))
    except json.JSONDecodeError as error:
        raise UsageError(f"--body is not JSON: {error}") from None
    arguments = ["--body", redacted_template]
    return lambda file, _: (_fill_template(sent_template, file).encode(), "application/json"), arguments


def is_json(body: str) -> bool:
    """Return whether `body` starts like JSON. It is not validated."""
    return body.lstrip().startswith(("{", "[", '"'))


def _build_urlencoded_encoder(body_template: str, secrets: SecretRegistry) -> tuple[PayloadEncoder, list[str]]:
    sent_template, redacted_template = register_query(body_template, secrets, lambda part: BASE64_PLACEHOLDER in part)
    prefix, _, suffix = sent_template.partition(BASE64_PLACEHOLDER)

    def encode_payload(file: bytes, _: str) -> tuple[bytes, str]:
        return (prefix + quote(base64.b64encode(file), safe="") + suffix).encode(), URL_ENCODED

    return encode_payload, ["--body", redacted_template]


def _fill_template(template: str, file: bytes) -> str:
    return template.replace(BASE64_PLACEHOLDER, base64.b64encode(file).decode())


def _register_json_value(name: str, value: Any, secrets: SecretRegistry) -> tuple[Any, Any]:
    """Register the JSON `value` of the field `name`, and return the value to send and its redacted form."""
    if isinstance(value, dict):
        sent_value, redacted_value = {}, {}
        for key, item in value.items():
            sent_value[unescape_dollars(key)], redacted_value[key] = _register_json_value(key, item, secrets)
        return sent_value, redacted_value
    if isinstance(value, list):
        pairs = [_register_json_value(name, item, secrets) for item in value]
        return [sent_value for sent_value, _ in pairs], [redacted_value for _, redacted_value in pairs]
    if isinstance(value, str) and BASE64_PLACEHOLDER not in value:
        return secrets.register_field(name, value)
    secrets.record_setting(name, value)
    return unescape_dollars(value) if isinstance(value, str) else value, value
