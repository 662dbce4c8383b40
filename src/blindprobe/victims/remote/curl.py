"""Convert a curl example into service options. The example is only parsed; no shell or command is executed."""

import getopt
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote

from blindprobe.errors import UsageError
from blindprobe.options.service import CURL_VICTIM
from blindprobe.options.victim import VictimOptions
from blindprobe.victims.remote.curl_body import build_body_template, parse_multipart_body, require_form_text
from blindprobe.victims.remote.payloads import BASE64_PLACEHOLDER, URL_ENCODED, split_part_type
from blindprobe.victims.remote.secrets import escape_variables
from blindprobe.victims.remote.shell_words import convert_cmd_to_bash, expand_here_document, split_words

_LONG_OPTION_NAMES = {
    "H": "header",
    "F": "form",
    "d": "data",
    "u": "user",
    "X": "request",
    "T": "upload-file",
    "b": "cookie",
    "A": "user-agent",
}
_DATA_OPTIONS = ("data", "data-binary", "data-raw", "data-ascii", "data-urlencode", "json")
_SUPPORTED_OPTIONS = (*_LONG_OPTION_NAMES.values(), *_DATA_OPTIONS, "form-string", "url", "oauth2-bearer")
# These options affect curl's behavior, but not the request that it sends.
_IGNORED_SHORT_OPTIONS = "sSLkvifgN#46o:w:m:D:"
_IGNORED_LONG_OPTIONS = (
    "silent show-error location insecure verbose include fail fail-with-body globoff compressed no-buffer basic "
    "progress-bar no-progress-meter http1.1 http2 output= write-out= max-time= connect-timeout= retry= "
    "dump-header= cacert="
)
_CLIENT_MANAGED_HEADERS = ("content-length", "accept-encoding", "connection", "expect", "transfer-encoding")

_LINE_CONTINUATION = re.compile(r"(\\|\s[\^`])[ \t]*\r?\n")  # the line continuations of bash, cmd and PowerShell
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
# Typographic quotes are syntax only if one opens an argument or a JSON key. Otherwise they are data.
_TYPOGRAPHIC_SYNTAX = re.compile(r"(curl|\s--?[A-Za-z][\w-]*)\s+[\u2018\u201c]|\{\s*\u201c")
_COMMAND_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`")
_BASE64_VARIABLE = re.compile(r"\b(\w+)=\"?" + re.escape(BASE64_PLACEHOLDER))
_HERE_DOCUMENT = re.compile(
    r"""<<-?\s*(?P<quote>['"\\]?)(\w+)['"]?(?P<rest>[^\n]*)\n(?P<text>.*?)\n\s*\2\s*$""", re.S | re.M
)
_CURL_COMMAND = re.compile(r"(?<![^\s|;&(])curl(\.exe)?(?=\s)")
_CMD_QUOTE = re.compile(r'curl(\.exe)?\s[^\'"]*\^"')
_QUOTED_FORM_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"', re.S)
_BASE64_SUFFIXES = (".b64", ".base64")
# Replaces BASE64_PLACEHOLDER during tokenization, where < and > would be parsed as redirections.
_PLACEHOLDER_SENTINEL = "\ue000"


@dataclass
class _CurlCommand:
    url: str = ""
    method: str | None = None
    userinfo: str = ""
    headers: list[str] = field(default_factory=list)
    form: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    file: str = ""  # the FILE in -d @FILE or -T FILE
    is_upload: bool = False  # whether the command has -T (--upload-file)
    is_json: bool = False  # whether the command has --json
    stdin_text: str | None = None  # curl's standard input, if the example includes it

    @property
    def content_type(self) -> str:
        content_types = [
            header.partition(":")[2] for header in self.headers if header.lower().startswith("content-type")
        ]
        return content_types[-1].strip() if content_types else ""


def apply_curl_example(spec: str, options: VictimOptions, media_type: str) -> tuple[str, VictimOptions]:
    """Return the URL and `options` completed from --from-curl.

    An explicit TARGET in `spec`, and explicit options, override the example. `media_type` is the images' format.
    """
    example = _parse_command(_read_command_text(options.from_curl or ""))
    if not (example.form or example.data or example.file):
        raise UsageError("the curl example sends no image: expected -F, -d, --data-binary, --json or -T")
    overrides: dict[str, Any] = {"from_curl": None, "method": options.method or _get_method(example)}
    if not (options.form or options.body):
        overrides |= _build_payload_options(example, media_type)
    overrides["header"] = (*_build_header_options(example, options, overrides.get("body")), *options.header)
    url = example.url if spec == CURL_VICTIM else spec
    if not url:
        raise UsageError("the curl example has a placeholder for its host; pass the service's URL as TARGET")
    if example.userinfo:
        url = url.replace("://", f"://{example.userinfo}@", 1)
    return url, replace(options, **overrides)


def _read_command_text(text_or_path: str) -> str:
    """Return the value of --from-curl if it is a curl command, and otherwise the content of the file that it names."""
    if _CURL_COMMAND.search(text_or_path) and not os.path.isfile(text_or_path):  # noqa: PTH113 - Path may raise
        return text_or_path
    try:
        return Path(text_or_path).read_text("utf-8-sig")
    except OSError, ValueError:
        # The value is omitted from the message: it may be a command without its leading "curl", and contain an API key.
        raise UsageError(
            "--from-curl must be a command that starts with curl, or a UTF-8 file that contains one"
        ) from None


def _parse_command(text: str) -> _CurlCommand:
    arguments, stdin_text = _tokenize_command(text)
    short_options = "".join(f"{letter}:" for letter in _LONG_OPTION_NAMES) + _IGNORED_SHORT_OPTIONS
    try:
        parsed_options, urls = getopt.gnu_getopt(
            arguments,
            short_options,
            [*(f"{name}=" for name in set(_SUPPORTED_OPTIONS)), *_IGNORED_LONG_OPTIONS.split()],
        )
    except getopt.GetoptError as error:
        raise UsageError(f"--from-curl does not support the curl option {error.opt[:20]!r}; remove it") from None
    example = _CurlCommand(stdin_text=stdin_text)
    for option, value in parsed_options:
        name = option.lstrip("-")
        if name == "url":
            urls.append(value)
        else:
            _apply_option(example, _LONG_OPTION_NAMES.get(name, name), value)
    if len(urls) != 1:
        raise UsageError(f"the curl example must have one URL, got {len(urls)} positional arguments")
    example.url = _normalize_url(urls[0])
    if example.url and example.is_upload and example.file not in ("-", "."):
        example.url = _append_file_name(example.url, example.file)
    return example


def _tokenize_command(text: str) -> tuple[list[str], str | None]:
    """Return curl's arguments, and its standard input if the example includes it."""
    if _CMD_QUOTE.search(text):
        text = convert_cmd_to_bash(text)
    if _TYPOGRAPHIC_SYNTAX.search(text):
        text = text.translate(_TYPOGRAPHIC_TO_ASCII)
    text = _LINE_CONTINUATION.sub(" ", text)
    text = re.sub(r"(?m)^\s*(#|```).*$", "", text)  # remove comments and Markdown code fences
    text = _COMMAND_SUBSTITUTION.sub(lambda match: BASE64_PLACEHOLDER if "base64" in match[0] else match[0], text)
    for name in _BASE64_VARIABLE.findall(text):
        text = re.sub(rf"\$\{{{name}\}}|\${name}\b", BASE64_PLACEHOLDER, text)
    curl_match = _CURL_COMMAND.search(text)
    if curl_match is None:
        raise UsageError("the value of --from-curl contains no curl command")
    preamble, command = text[: curl_match.start()], text[curl_match.end() :]
    stdin_text = BASE64_PLACEHOLDER if re.search(r"\bbase64\b[^;\n]*\|\s*$", preamble) else None
    if here_document := _HERE_DOCUMENT.search(command):
        stdin_text = expand_here_document(here_document["text"], is_quoted=bool(here_document["quote"]))
        command = command[: here_document.start()] + here_document["rest"]
    words = split_words(command.replace(BASE64_PLACEHOLDER, _PLACEHOLDER_SENTINEL))
    return [word.replace(_PLACEHOLDER_SENTINEL, BASE64_PLACEHOLDER) for word in words], stdin_text


def _apply_option(example: _CurlCommand, option: str, value: str) -> None:
    """Update `example` with the curl `option`, given by its long name, and its `value`."""
    example.is_json |= option == "json"
    if header := _build_header(option, value):
        example.headers.append(header)
    elif option == "user":
        if ":" not in value:
            raise UsageError('the -u option of the curl example has no password; expected -u "USER:${PASSWORD}"')
        example.userinfo = quote(value, safe=":${}")
    elif option == "request":
        if value.upper() not in ("POST", "PUT", "PATCH"):
            raise UsageError("the -X option of the curl example must be POST, PUT or PATCH")
        example.method = value.upper()
    elif option == "upload-file":
        example.file, example.is_upload = value, True
    elif option == "form":
        example.form.append(_convert_form_field(value))
    elif option == "form-string":
        name, _, text = value.partition("=")
        example.form.append(f"{name}={require_form_text(text)}")
    elif option == "data-urlencode":
        example.data.append(_convert_urlencoded_field(value))
    elif option in _DATA_OPTIONS and option != "data-raw" and value.startswith("@"):
        if example.file:
            raise UsageError("the curl example concatenates several @FILE arguments; pass the entire body as --body")
        example.file = value[1:]
    elif option in _DATA_OPTIONS:
        example.data.append(value)


def _build_header(option: str, value: str) -> str | None:
    """Return the header that curl's `option` adds, if any."""
    if option == "header" and value.startswith("@"):
        raise UsageError("the curl example reads headers from a file; pass each as -H 'Name: value'")
    if option == "cookie" and "=" not in value and not re.fullmatch(r"\$\{\w+\}", value):
        raise UsageError('the curl example reads cookies from a file; pass them as -b "NAME=${VALUE}"')
    prefixes = {"header": "", "cookie": "Cookie: ", "user-agent": "User-Agent: "}
    prefixes["oauth2-bearer"] = "Authorization: Bearer "
    return prefixes[option] + value if option in prefixes else None


def _get_method(example: _CurlCommand) -> str | None:
    """Return the value of `--method`, which is None for its default."""
    method = example.method or ("PUT" if example.is_upload else "POST")
    return None if method == "POST" else method


def _build_payload_options(example: _CurlCommand, media_type: str) -> dict[str, Any]:
    """Return the values of `--form` and `--body`."""
    if example.data and example.content_type.lower().startswith("multipart/"):
        return {"form": tuple(parse_multipart_body("&".join(example.data), example.content_type, media_type))}
    return {"form": tuple(example.form), "body": _build_body_option(example, media_type)}


def _build_body_option(example: _CurlCommand, media_type: str) -> str | None:
    """Return the value of --body, or None if the image is sent as the raw body or in a multipart form."""
    if example.data and example.file:
        raise UsageError(
            "the curl example concatenates an @FILE argument with other data; pass the entire body as --body"
        )
    text = ("" if example.is_json else "&").join(example.data) or (example.stdin_text if example.file == "-" else None)
    name = example.file.lower()
    if (
        example.file
        and text is None
        and (name.endswith(".json") or "json" in example.content_type.lower() or example.is_json)
    ):
        text = _read_body_file(example.file)
    if text is None:
        return BASE64_PLACEHOLDER if name.endswith((*_BASE64_SUFFIXES, ".txt")) else None
    if (
        example.content_type.lower().startswith(("image/", "application/octet-stream"))
        and BASE64_PLACEHOLDER not in text
    ):
        return None  # the text is a placeholder such as "<file contents here>"
    return build_body_template(text, media_type)


def _read_body_file(path: str) -> str:
    try:
        return escape_variables(Path(path).read_text("utf-8-sig"))
    except OSError, ValueError:
        raise UsageError(
            """cannot read the curl example's @FILE body as UTF-8; pass it as --body '{"image": "<base64>"}'"""
        ) from None


def _convert_form_field(argument: str) -> str:
    """Convert the `argument` of curl's -F to a value of `--form`."""
    name, _, value = argument.partition("=")
    if value.startswith(("@", "<")):
        value = re.sub(r';\s*filename=("[^"]*"|[^;]*)', "", value)
    value, content_type = split_part_type(value)
    if value.startswith("@"):
        value = "@image"
    elif value.startswith("<") and not value.endswith(">"):
        if not value.endswith(_BASE64_SUFFIXES):
            raise UsageError(
                f"the curl example reads a form field from a file; replace it with its text, or {BASE64_PLACEHOLDER}"
            )
        value = BASE64_PLACEHOLDER
    # Curl's syntax for a quoted form value, which Postman's exports always use.
    elif quoted_value_match := _QUOTED_FORM_VALUE.fullmatch(value):
        value = require_form_text(re.sub(r'\\(["\\])', r"\1", quoted_value_match[1]))
    elif BASE64_PLACEHOLDER not in value:  # in an unquoted value, a semicolon starts a parameter
        value = value.partition(";")[0].strip()
    return f"{name}={value};type={content_type}" if content_type else f"{name}={value}"


def _convert_urlencoded_field(argument: str) -> str:
    """Convert the `argument` of curl's --data-urlencode to a NAME=VALUE field of --body."""
    name, equals_sign, value = argument.partition("=")
    if name and equals_sign:
        return f"{name}={quote(value, safe='${}<>')}"
    if not equals_sign and argument.find("@") > 0:  # NAME@FILE
        return f"{argument.partition('@')[0]}={BASE64_PLACEHOLDER}"
    raise UsageError("the curl example has a --data-urlencode without a name; expected NAME=VALUE or NAME@FILE")


def _build_header_options(example: _CurlCommand, options: VictimOptions, body: str | None) -> list[str]:
    """Return the example's headers as --header values.

    Headers that describe the example's image, that the HTTP client sets, or that `options` overrides are omitted.
    """
    excluded_names = {
        *_CLIENT_MANAGED_HEADERS,
        *(header.partition(":")[0].strip().lower() for header in options.header),
    }
    if options.token_url:
        excluded_names.add("authorization")
    default_headers = {}
    if body == BASE64_PLACEHOLDER:
        default_headers["content-type"] = f"Content-Type: {URL_ENCODED}"  # curl's default Content-Type for -d
    if example.is_json:
        default_headers |= {"content-type": "Content-Type: application/json", "accept": "Accept: application/json"}
    headers: dict[str, str] = {}
    for header in example.headers:
        name, colon, value = (part.strip() for part in header.partition(":"))
        key = name.lower()
        if not colon and name.endswith(";"):  # "Name;" is curl's syntax for a header with an empty value
            headers[key[:-1]] = f"{name[:-1]}: "
        elif not value:  # "Name:" is curl's syntax for removing a default header
            default_headers.pop(key, None)
        elif key == "content-type" and value.lower().startswith(("image/", "multipart/")):
            continue
        # Joining the values is equivalent to repeating the header.
        elif key in headers and key not in ("content-type", "user-agent"):
            headers[key] += f"; {value}" if key == "cookie" else f", {value}"
        else:
            headers[key] = header
    return [header for key, header in (default_headers | headers).items() if key not in excluded_names]


def _normalize_url(raw_url: str) -> str:
    """Return `raw_url` with a scheme, or an empty string if its host is a placeholder.

    A leading variable is expanded here: it contains the host, which is not secret and is needed for validation.
    """
    url = re.sub(r"^\$\{?\w+\}?", lambda variable: os.path.expandvars(variable[0]), raw_url)
    if url.startswith(("$", "<", "{", "[")):
        return ""
    return url if "://" in url else f"http://{url}"


def _append_file_name(url: str, file: str) -> str:
    """Append the name of `file` to a `url` whose path is empty or ends with a slash, as curl's -T does."""
    base, question_mark, query = url.partition("?")
    if not base.endswith("/") and "/" in base.partition("://")[2]:
        return url
    return f"{base.removesuffix('/')}/{quote(PureWindowsPath(file).name, safe='${}')}{question_mark}{query}"
