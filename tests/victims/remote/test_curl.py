"""`--from-curl`, with examples in the formats that services' documentation uses."""

import base64
import json
import subprocess
from urllib.parse import parse_qsl

import pytest
from support.mock_server import make_block_images, predict_top_three

from blindprobe.cli.app import run_cli
from blindprobe.errors import UsageError
from blindprobe.threat.pixel_format import PixelFormat

IMAGES = make_block_images(1)
PNG_BYTES = PixelFormat.from_text("8bit").encode_image(IMAGES[0])
PNG_BASE64 = base64.b64encode(PNG_BYTES).decode()


@pytest.fixture
def send_example(start_server, open_service, monkeypatch):
    monkeypatch.setenv("api_key", "from-the-environment")
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a command was run"))

    def send_example(example, **options):
        server = start_server(lambda _: "cat")
        open_service("curl", from_curl=example.replace("HOST", server.url), **options).query_images(IMAGES)
        return server.requests[0]

    return send_example


@pytest.mark.parametrize(
    "example",
    [
        'curl -X POST "HOST/v1?a=1&b=2" -H "X-Key: $api_key" -H "Content-Type: image/jpeg" --data-binary @a.jpg',
        '# Tag\n$ curl -sSL -XPOST \\\r\n  --url "HOST/v1?a=1&b=2" \\ \n  --header="X-Key: ${api_key}" -d@x | jq .',
        'curl.exe HOST/v1?a=1&b=2 ^\n -H "X-Key: $api_key" ^\n --data-binary "@cat.jpg" > reply.json',
        "curl \u2018HOST/v1?a=1&b=2\u2019 -H \u201cX-Key: $api_key\u201d --data-binary @cat.jpg -o out.json; ls",
        "```sh\ncurl 'HOST/v1?a=1&b=2'\n  -H X-Key:$api_key\n  -d @cat.jpg\n\nIt prints a label.\n```",
        "curl 'HOST/v1?a=1&b=2' -H X-Key:$api_key -H 'Content-Type: image/jpeg' -d '<file contents here>'",
        "cat cat.jpg | curl 'HOST/v1?a=1&b=2' -H X-Key:$api_key --data-binary @-",
    ],
)
def test_example_sends_header_and_raw_file(example, send_example):
    request = send_example(example)
    assert (request.method, request.path, request.body) == ("POST", "/v1?a=1&b=2", PNG_BYTES)
    assert (request.headers["X-Key"], request.headers["Content-Type"]) == ("from-the-environment", "image/png")


@pytest.mark.parametrize(
    "fields",
    [
        "-F file=@cat.jpg -F model=pets",
        "-H 'Content-Type: multipart/form-data' -F 'file=@cat.jpg;type=image/jpeg' -F 'model=pets;type=text/plain'",
        """--location --form 'file=@"/home/me/cat.jpg"' --form 'model="pets"'""",
    ],
)
def test_example_sends_multipart_form(fields, send_example):
    assert send_example(f"curl HOST {fields}").parse_form() == {"file": PNG_BYTES, "model": b"pets"}


@pytest.mark.parametrize(
    "example",
    [
        """curl HOST -d '{"k": 3, "in": [{"x": "iVBORw0KGgo..."}], "image_id": "one"}'""",
        """curl HOST --json '{"k": 3, "in": [{"x": "<BASE64_ENCODED_IMAGE>"}], "name": "one"}'""",
        """curl HOST -d '{"k": 3, "in": [{"x": "'"$(base64 -w 0 "my cat.jpg")"'"}], "name": "one"}'""",
        """curl HOST -d '{"k": 3, "in": [{"x": "'$(cat cat.jpg | base64)'"}], "name": "one"}'""",
        r"""X=$(base64 cat.jpg); curl HOST -d "{\"k\": 3, \"in\": [{\"x\": \"$X\"}], \"name\": \"one\"}" """,
        """curl HOST -d @- <<EOF\n{"k": 3, "in": [{"x": "`base64 cat.jpg`"}],\n "name": "one"}\nEOF""",
    ],
)
def test_example_sends_base64_in_json(example, send_example):
    request = send_example(example)
    assert list(request.parse_json().values()) == [3, [{"x": PNG_BASE64}], "one"]
    assert request.headers["Content-Type"] == "application/json"


def test_example_body_is_read_from_file(send_example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "request.json").write_text('{"image": {"content": "BASE64_ENCODED_IMAGE"}, "type": "LABELS"}')
    assert send_example("curl HOST -d @request.json").parse_json() == {
        "image": {"content": PNG_BASE64},
        "type": "LABELS",
    }


def test_base64_is_sent_in_data_url_named_field_stdin_or_form(send_example):
    request = send_example("""curl HOST -d '{"url": "data:image/jpeg;base64,/9j/4AAQ", "encoding": "base64"}'""")
    assert request.parse_json() == {"url": f"data:image/png;base64,{PNG_BASE64}", "encoding": "base64"}
    assert send_example("""curl HOST -d '{"image": "string", "mode": "fast"}'""").parse_json()["image"] == PNG_BASE64
    assert send_example('base64 cat.jpg | curl -d @- "HOST"').body.decode() == PNG_BASE64
    request = send_example("curl HOST -d key=$api_key --data-urlencode 'tag=a&b' --data-urlencode image@cat.b64")
    assert dict(parse_qsl(request.body.decode())) == {"key": "from-the-environment", "tag": "a&b", "image": PNG_BASE64}


@pytest.mark.parametrize(
    ("user_option", "expected_userinfo"),
    [("'ann:p@ss/w?rd:%41'", "ann:p@ss/w?rd:%41"), ("$api_key:", "from-the-environment:")],
)
def test_user_option_sets_basic_authentication(user_option, expected_userinfo, send_example):
    request = send_example(f"curl -u {user_option} -T cat.jpg HOST")
    assert (request.method, request.headers["Authorization"]) == (
        "PUT",
        "Basic " + base64.b64encode(expected_userinfo.encode()).decode(),
    )


def test_explicit_options_override_example(send_example):
    request = send_example(
        "curl HOST -H 'X-Key: $NEVER_SET' -d @request.json", header=("x-key: mine",), form=("f=@image",)
    )
    assert (request.headers["X-Key"], request.parse_form()) == ("mine", {"f": PNG_BYTES})


@pytest.mark.parametrize(
    ("example", "expected_message"),
    [
        ('curl HOST -H "Authorization: Bearer $(touch canary)" -d @cat.jpg', "command substitution"),
        ("curl HOST -H X-Key:`canary` -d @cat.jpg", "command substitution"),
        ("curl HOST -H 'X-Key: canary", "unterminated quote"),
        ("curl HOST -H 'X-Key: canary'", "sends no image"),
        ("curl HOST -H X-Key: canary -d @cat.jpg", "one URL"),
        ("curl HOST --digest -d @cat.jpg", "'digest'"),
        ("curl HOST -u canary -d @cat.jpg", "password"),
        ("curl HOST -d @request.json", "@FILE body.*--body"),
        ("""curl HOST -d '{"image_url": "https://pets.example/cat.jpg", "key": "canary"}'""", "fetches images"),
        ("""curl HOST -d '{"front_image": "a", "back_image": "b"}'""", "unique image field"),
        ("curl $NEVER_SET/classify -d @cat.jpg", "as TARGET"),
        ("HOST -H 'X-Key: canary'", "starts with curl"),
    ],
)
def test_unsupported_example_raises_error_without_secret(example, expected_message, send_example):
    with pytest.raises(UsageError, match=expected_message) as error_info:
        send_example(example)
    assert "canary" not in str(error_info.value)


def test_audit_accepts_example_file_without_target_argument(start_server, image_directory, tmp_path):
    server = start_server(predict_top_three)
    example_path, output_directory = tmp_path / "example.txt", tmp_path / "run"
    example_path.write_text(f"curl {server.url}/v1 \\\n -H 'X-Key: canary' --data-binary @cat.jpg\n", "utf-8-sig")
    assert (
        run_cli(
            [
                "audit",
                "--from-curl",
                str(example_path),
                image_directory,
                "--out",
                str(output_directory),
                "--budget",
                "5",
            ]
        )
        == 0
    )
    command = str(json.loads((output_directory / "summary.json").read_text())["settings"]["command"])
    assert f"{server.url}/v1" in command
    assert "X-Key: ${X_KEY}" in command
