"""`--from-curl` sends the request that bash and curl send for the same example."""

import os
import shutil
import subprocess
from email import message_from_bytes
from urllib.parse import parse_qsl, urlsplit

import pytest
from support.mock_server import make_block_images

from blindprobe.errors import UsageError
from blindprobe.threat.pixel_format import PixelFormat

IMAGES = make_block_images(1)
PNG_BYTES = PixelFormat().encode_image(IMAGES[0])
COMPARED_HEADERS = ("X-Note", "Cookie", "Authorization")
UPLOAD_ARGUMENTS = "-H 'Content-Type: image/png' --data-binary @cat.png"
SHELL_BASE64 = '"$(base64 < cat.png | tr -d "\\n")"'


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIVATE", "from-the-environment")
    (tmp_path / "cat.png").write_bytes(PNG_BYTES)


def parse_body(request):
    content_type = request.headers.get("Content-Type", "")
    if content_type.startswith("multipart/"):
        parts = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + request.body).get_payload()
        parts.sort(key=lambda part: part.get_filename() is not None)  # blindprobe sends the image part last
        return [
            (part.get_param("name", header="Content-Disposition"), part["Content-Type"], part.get_payload(decode=True))
            for part in parts
        ]
    if "json" in content_type:
        return request.parse_json()
    return parse_qsl(request.body.decode()) if "urlencoded" in content_type else request.body


def describe_request(request):
    url = urlsplit(request.path)
    return {
        "method": request.method,
        "url": (url.path, parse_qsl(url.query)),
        "headers": [", ".join(request.headers.get_all(name, ["absent"])) for name in COMPARED_HEADERS],
        "accept": request.headers.get("Accept", "*/*"),
        "body": parse_body(request),
    }


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("bash")), reason="needs curl and bash")
@pytest.mark.parametrize(
    "arguments",
    [
        f"HOST -d check=faces -d check=text --data-urlencode image={SHELL_BASE64} -d check=faces",
        f"HOST -d 'a=$PRIVATE' -d \"b=$PRIVATE\" -d c=%24PRIVATE --data-urlencode image={SHELL_BASE64}",
        f"""HOST --json '{{"$PRIVATE": "${{PRIVATE}} `id` $(id) \u201ca\u201d", "image": "'{SHELL_BASE64}'"}}'""",
        f"""HOST -H 'Accept: text/plain' --json $'{{"q": "it\\'s\\u0021 \\xc3\\xa9", "image": "'{SHELL_BASE64}'"}}'""",
        f"HOST -b $'id=a\\u0021b' -H 'X-Note: $PRIVATE' {UPLOAD_ARGUMENTS}",
        f'HOST -H "X-Note: \\$PRIVATE $PRIVATE \\d" {UPLOAD_ARGUMENTS}',
        f"HOST -H 'X-Note: one' -H 'x-note: two' {UPLOAD_ARGUMENTS}",
        f"HOST -H 'X-Note;' {UPLOAD_ARGUMENTS}",
        f"'HOST/$PRIVATE/x?q=$PRIVATE&r=%24PRIVATE' -u 'ann:$PRIVATE' {UPLOAD_ARGUMENTS}",
        """HOST -F 'options={"k": 3};type=application/json' -F file=@cat.png -F tag=a -F tag=b""",
        "HOST -F 'file=@cat.png;type=application/octet-stream;filename=x.png' -F 'a=>b' -F 'c=$PRIVATE'",
        """HOST -F file=@cat.png --form-string 'a="b;c"' -F 'd="e;f"' -F 'g=h;i'""",
        "-T cat.png HOST/uploads/",
        "-T ./cat.png HOST",
        "-X POST -T cat.png HOST/uploads",
    ],
)
def test_request_equals_that_of_curl(arguments, start_server, open_service):
    server = start_server(lambda _: "cat")
    example = "curl -s " + arguments.replace("HOST", server.url)
    subprocess.run(["bash", "-c", example], check=True, capture_output=True, env=os.environ | {"no_proxy": "*"})
    open_service("curl", from_curl=example).query_images(IMAGES)
    expected_request, actual_request = map(describe_request, server.requests)
    assert actual_request == expected_request


@pytest.fixture
def send_example(start_server, open_service):
    def send_example(example):
        server = start_server(lambda _: "cat")
        open_service("curl", from_curl=example.replace("HOST", server.url)).query_images(IMAGES)
        return server.requests[0]

    return send_example


MULTIPART_LINES = [
    *("--B1", 'Content-Disposition: form-data; name="mode"', "", "50% $PRIVATE"),
    *("--B1", 'Content-Disposition: form-data; name="upload"; filename="a.jpg"', "Content-Type: image/jpeg", "", ""),
    *("--B1--", ""),
]
BASH_BODY = "\\r\\n".join(MULTIPART_LINES)
CMD_BODY = "^\n\n".join(MULTIPART_LINES).replace('"', '^\\^"').replace("%", "^%").replace("$", "^$")


@pytest.mark.parametrize(
    "example",
    [
        f"curl 'HOST/?a=1&b=2' \\\n -H 'content-type: multipart/form-data; boundary=B1' \\\n --data-raw $'{BASH_BODY}'",
        'curl ^"HOST/?a=1^&b=2^" ^\n -H ^"content-type: multipart/form-data; boundary=B1^" ^\n'
        f' --data-raw ^"{CMD_BODY}^"',
    ],
    ids=["bash", "cmd"],
)
def test_browser_multipart_export_is_converted_to_form(example, send_example):
    request = send_example(example)
    assert request.path == "/?a=1&b=2"
    assert parse_body(request) == [("mode", None, b"50% $PRIVATE"), ("upload", "image/png", PNG_BYTES)]


def test_user_agent_option_is_prepended_to_default(send_example):
    assert (
        send_example(f"curl HOST -A 'pets/1.0' {UPLOAD_ARGUMENTS}")
        .headers["User-Agent"]
        .startswith("pets/1.0 blindprobe/")
    )


@pytest.mark.parametrize(("delimiter", "expected_note"), [("END", "from-the-environment"), ("'END'", "$PRIVATE")])
def test_here_document_expands_variables_unless_quoted(delimiter, expected_note, send_example):
    request = send_example(f'curl HOST -d @- <<{delimiter}\n{{"note": "$PRIVATE", "image": "<base64>"}}\nEND')
    assert request.parse_json()["note"] == expected_note


def test_body_file_variables_are_not_expanded(send_example, tmp_path):
    (tmp_path / "body.json").write_text('{"note": "${PRIVATE}", "image": "<base64>"}')
    assert send_example("curl HOST --json @body.json").parse_json()["note"] == "${PRIVATE}"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (f"-b jar.txt {UPLOAD_ARGUMENTS}", "cookies from a file"),
        (f"-H @headers.txt {UPLOAD_ARGUMENTS}", "headers from a file"),
        ("-F file=@cat.png -F 'note=<note.txt'", "form field from a file"),
        ("-F file=@cat.png --form-string handle=@ann", "starts with @"),
        ("-d mode=fast -d @cat.b64", "concatenates an @FILE"),
        ("-d '<request><image>iVBOR</image></request>'", "not JSON, a form or base64"),
    ],
)
def test_example_that_cannot_be_reproduced_is_rejected(arguments, expected_message, send_example):
    with pytest.raises(UsageError, match=expected_message):
        send_example(f"curl HOST {arguments}")
