"""The generic HTTP adapter: request encoding and response parsing."""

import base64
import json
import re
import shlex
from urllib.parse import parse_qsl

import numpy as np
import pytest
from support.mock_server import MockResponse, decode_pixels, make_block_images

from blindprobe.errors import UsageError, VictimError

IMAGES = make_block_images(1)


@pytest.fixture
def query_endpoint(start_server, open_service):
    def query_endpoint(content, **options):
        server = start_server(lambda _: content)
        (response,) = open_service(f"{server.url}/classify", **options).query_images(IMAGES)
        return response, server.requests[0]

    return query_endpoint


def test_default_request_is_png_with_blindprobe_user_agent(query_endpoint):
    _, request = query_endpoint("cat", header=("User-Agent: ours",))
    assert (request.method, request.path, request.headers["Content-Type"]) == ("POST", "/classify", "image/png")
    assert re.fullmatch(r"ours blindprobe/\S+", request.headers["User-Agent"])
    assert np.array_equal(decode_pixels(request.body), IMAGES[0])


def test_form_option_uses_curl_syntax(query_endpoint):
    _, request = query_endpoint("cat", form=("upload=@cat.jpg", "model=größer"), pixels="jpeg:80")
    assert request.parse_form()["model"] == "größer".encode()
    assert request.parse_form()["upload"].startswith(b"\xff\xd8")


def test_json_body_contains_base64_and_escaped_variables(query_endpoint, monkeypatch):
    monkeypatch.setenv("TOKEN", 'with "quotes"')
    _, request = query_endpoint("cat", body='{"images": ["data:image/png;base64,<base64>"], "key": "${TOKEN}", "k": 3}')
    request_body = request.parse_json()
    assert (request_body["key"], request_body["k"], request.headers["Content-Type"]) == (
        'with "quotes"',
        3,
        "application/json",
    )
    assert np.array_equal(decode_pixels(base64.b64decode(request_body["images"][0].partition(",")[2])), IMAGES[0])


def test_base64_is_sent_in_urlencoded_and_multipart_forms(query_endpoint):
    _, request = query_endpoint("cat", body="mode=a+b&image=<base64>")
    fields = dict(parse_qsl(request.body.decode()))
    assert (fields["mode"], request.headers["Content-Type"]) == ("a b", "application/x-www-form-urlencoded")
    assert np.array_equal(decode_pixels(base64.b64decode(fields["image"])), IMAGES[0])
    _, request = query_endpoint("cat", form=("image=<base64>",))
    assert request.parse_form()["image"].decode() == fields["image"]


def test_bare_base64_body_uses_custom_content_type(query_endpoint):
    _, request = query_endpoint("cat", body="<base64>", header=("content-type: application/x-www-form-urlencoded",))
    assert request.headers.get_all("Content-Type") == ["application/x-www-form-urlencoded"]
    assert np.array_equal(decode_pixels(base64.b64decode(request.body)), IMAGES[0])


PREDICTION_RECORDS = {"p": [{"name": "dog", "conf": 20}, {"name": "cat", "conf": "80"}]}


@pytest.mark.parametrize(
    ("content", "options", "expected_labels", "expected_scores"),
    [
        ([], {}, (), []),
        ({"dog": 0.2, "cat": 0.8}, {}, ("cat", "dog"), [0.8, 0.2]),
        (MockResponse(b'\xef\xbb\xbf["cat"]'), {}, ("cat",), None),
        (
            PREDICTION_RECORDS,
            {"labels_path": "p[].name", "scores_path": "p[].conf", "full_score": 100},
            ("cat", "dog"),
            [0.8, 0.2],
        ),
        (PREDICTION_RECORDS, {"labels_path": "p[].name"}, ("dog", "cat"), None),
        ({"p": []}, {"labels_path": "p[].name", "scores_path": "p[].conf"}, (), []),
        ({"id": 3, "p": 0.9}, {"labels_path": "id", "scores_path": "p"}, ("3",), [0.9]),
        ({"p": [[0, 1, 0]]}, {"scores_path": "p[0]"}, None, [0, 1, 0]),
        ({"nsfw": 1}, {"scores_path": "nsfw"}, None, [1]),
        ({"error": 0.3, "fine": 0.7}, {"scores_path": "@"}, ("fine", "error"), [0.7, 0.3]),
        ({"class0": 0.9, "class1": 0.1}, {}, ("class0", "class1"), [0.9, 0.1]),
        ({"p": [3, 250, 2]}, {"scores_path": "p"}, None, [3, 250, 2]),
        ([20, 80], {"full_score": 100}, None, [0.2, 0.8]),
        ('{"dog": 0.2, "cat": 0.8}', {}, ("cat", "dog"), [0.8, 0.2]),
        ([["dog", 0.2], ["cat", 0.8]], {}, ("cat", "dog"), [0.8, 0.2]),
        ({"cat": 0.8, "dog": 0.2, "inference_time": 12.5, "latency_ms": 40}, {}, ("cat", "dog"), [0.8, 0.2]),
        ({"id": "cat", "p": "75%"}, {"labels_path": "id", "scores_path": "p"}, ("cat",), [0.75]),
        (MockResponse(b"dog\n"), {"classes": "cat,dog"}, ("1",), None),
        ("0.93", {}, None, [0.93]),
        ({"body": json.dumps(json.dumps({"cat": 0.8}))}, {"labels_path": "body"}, ("cat",), [0.8]),
        ({"body": '"cat"'}, {"labels_path": "body"}, ("cat",), None),
        ({"body": ['{"label": "cat", "score": 0.8}']}, {"labels_path": "body"}, ("cat",), [0.8]),
        ({"body": "[0.25, 0.75]"}, {"scores_path": "body"}, None, [0.25, 0.75]),
        ({"body": json.dumps(PREDICTION_RECORDS)}, {"labels_path": "body.p[].name"}, ("dog", "cat"), None),
        ({"age": "[20, 30]", "p": 0.9}, {"labels_path": "age", "scores_path": "p"}, ("[20, 30]",), [0.9]),
        ({"name": "[other]"}, {"labels_path": "name"}, ("[other]",), None),
    ],
)
def test_response_formats_are_parsed_to_labels_and_scores(
    content, options, expected_labels, expected_scores, query_endpoint
):
    response, _ = query_endpoint(content, **options)
    assert response.labels == expected_labels
    assert (None if response.scores is None else response.scores.tolist()) == expected_scores


@pytest.mark.parametrize(
    ("content", "options", "expected_excerpt"),
    [
        (MockResponse(b"<html>\x1b[2Jhello"), {}, "<html> [2Jhello"),
        ({"body": '{"class_id": 3, "confidence": 0.9}'}, {"labels_path": "body"}, "class_id"),
        ({"body": "[{'label': 'cat', 'score': 0.9}]"}, {"labels_path": "body"}, "cat"),
        ({"body": '{"cat": 0.9, "do'}, {"labels_path": "body"}, "cat"),
        (MockResponse(b"[" * 100_000), {}, "[[["),
        (MockResponse(b'{"cat": NaN}'), {}, "NaN"),
        ({"error": "overloaded"}, {}, "overloaded"),
        (MockResponse(b"dog"), {}, "dog. If the service responds in plain text"),
        ({"code": 500}, {}, "500"),
        (PREDICTION_RECORDS, {"labels_path": "p[].nmae"}, "dog"),
        (PREDICTION_RECORDS, {"labels_path": "q[].name"}, "dog"),
        ({"p": []}, {"scores_path": "p"}, "[]"),
    ],
)
def test_unexpected_format_error_quotes_response(content, options, expected_excerpt, query_endpoint):
    with pytest.raises(
        VictimError, match=f"expected .*; the service sent .*{re.escape(expected_excerpt)}"
    ) as error_info:
        query_endpoint(content, **options)
    assert type(error_info.value) is VictimError
    assert len(str(error_info.value)) < 600


@pytest.mark.parametrize(
    ("content", "expected_top_label"),
    [
        ({"id": "x", "result": {"tags": [{"tag": "cat", "confidence": 0.9}]}}, "cat"),
        ({"class_id": 3, "confidence": 0.9}, "3"),
        ({"prediction": 3}, "3"),
        ({"class name": "cat"}, "cat"),
        ({"labels": ["cat", "dog"], "scores": [0.9, 0.1]}, "cat"),
        ([[{"label": "cat", "score": 0.9}]], "cat"),
        ({"ms": 12, "probabilities": {"cat": 0.9, "dog": 0.1}}, "cat"),
        ({"predictions": [[0.9, 0.1]]}, None),
        ({"scores": [3, 250]}, None),
        ({"statusCode": 200, "body": '{"tags": [{"name": "cat", "confidence": 0.9}]}'}, "cat"),
    ],
)
def test_format_error_suggests_valid_paths(content, expected_top_label, query_endpoint):
    with pytest.raises(VictimError) as error_info:
        query_endpoint(content)
    arguments = shlex.split(str(error_info.value).partition(". Try ")[2])
    response, _ = query_endpoint(
        content,
        **{flag[2:].replace("-", "_"): path for flag, path in zip(arguments[::2], arguments[1::2], strict=True)},
    )
    assert (response.labels and response.labels[0]) == expected_top_label


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"form": ("a=b",)}, "one --form field"),
        ({"form": ("file",)}, "NAME=@image"),
        ({"form": ("a=@b",), "body": "<base64>"}, "--form and --body"),
        ({"body": "{}"}, "<base64> once"),
        ({"body": "{image: <base64>}"}, "not JSON"),
        ({"header": ("no colon",)}, "Name: value"),
        ({"header": ("A: b\r\nInjected: c",)}, "one line"),
        ({"header": ("A: ${NEVER_SET}",)}, "NEVER_SET is not set"),
        ({"labels_path": "a[["}, "not a JMESPath"),
        ({"timeout": 0}, "--timeout"),
        ({"batch_size": 2}, "at most 1"),
        ({"pixels": "float"}, "8-bit"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message, open_service):
    with pytest.raises(UsageError, match=expected_message):
        open_service("http://127.0.0.1:1/", **options)


@pytest.mark.parametrize("url", ["http://", "http:/host", "http://host:port/", "hf-endpoint:ftp://host"])
def test_invalid_urls_are_rejected(url, open_service):
    with pytest.raises(UsageError, match="must be a URL"):
        open_service(url)
