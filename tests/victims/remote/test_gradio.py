"""The Gradio adapter, against a mock app. `make frameworks` audits a real app."""

import json
import time

import pytest
from support.mock_server import MockResponse, RawResponse, decode_pixels, make_block_images

from blindprobe.errors import RunAborted, UsageError, VictimError

IMAGES = make_block_images(1)
LABEL_OUTPUT = {
    "label": "cat",
    "confidences": [{"label": "cat", "confidence": 0.75}, {"label": "dog", "confidence": 0.25}],
}
COMPONENT_TYPES = {1: "slider", 2: "image", 3: "textbox", 4: "label", 5: "json"}


def build_function(name, output_ids=(3, 4), **extra_fields):
    return {"api_name": name, "inputs": [1, 2], "outputs": list(output_ids), **extra_fields}


def build_app(
    output_data,
    functions=(build_function("predict"),),  # noqa: B008
    event="complete",
    prefix="/gradio_api",
    delay_seconds=0,
):
    components = [
        {"id": component_id, "type": component_type, "props": {"value": component_id}}
        for component_id, component_type in COMPONENT_TYPES.items()
    ]

    def generate_events():
        yield b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n"
        yield b"event: heartbeat\ndata: null\n\n"
        time.sleep(delay_seconds)
        yield f"event: {event}\ndata: {json.dumps(output_data)}\n\n".encode()

    def handle_request(request):
        if request.path == "/config":
            return {"components": components, "dependencies": functions} | ({"api_prefix": prefix} if prefix else {})
        if request.path == f"{prefix}/upload":
            return ["/tmp/gradio/image.png"]
        if request.path.startswith(f"{prefix}/call/"):
            return {"event_id": "e1"} if request.method == "POST" else RawResponse(generate_events())
        return MockResponse({"detail": "Method Not Allowed"}, 405)

    return handle_request


@pytest.mark.parametrize("prefix", ["/gradio_api", ""])
def test_image_is_uploaded_and_other_inputs_use_defaults(prefix, start_server, open_service):
    server = start_server(build_app(["took 3 ms", LABEL_OUTPUT], prefix=prefix))
    (response,) = open_service(f"gradio:{server.url}/").query_images(IMAGES)
    _, upload_request, request, result_request = server.requests
    assert (decode_pixels(upload_request.parse_form()["files"]) == IMAGES[0]).all()
    slider_value, image = request.parse_json()["data"]
    assert (slider_value, image["path"], result_request.path) == (
        1,
        "/tmp/gradio/image.png",
        f"{prefix}/call/predict/e1",
    )
    assert (response.labels, response.scores.tolist()) == (("cat", "dog"), [0.75, 0.25])


@pytest.mark.parametrize(
    ("output_id", "value", "options", "expected_labels"),
    [
        (4, {"label": "cat", "confidences": None}, {}, ("cat",)),
        (4, {}, {}, ()),
        (3, "cat", {}, ("cat",)),
        (3, '{"dog": 0.1, "cat": 0.9}', {}, ("cat", "dog")),
        (5, {"best": "cat"}, {"labels_path": "best"}, ("cat",)),
    ],
)
def test_output_component_types_are_parsed(output_id, value, options, expected_labels, start_server, open_service):
    server = start_server(build_app([value], [build_function("predict", [output_id])]))
    assert open_service(f"gradio:{server.url}", **options).query_images(IMAGES)[0].labels == expected_labels


def test_event_stream_delay_within_timeout_succeeds(start_server, open_service):
    server = start_server(build_app(["", LABEL_OUTPUT], delay_seconds=1.1))
    assert open_service(f"gradio:{server.url}", timeout=3).query_images(IMAGES)[0].labels[0] == "cat"


def test_error_event_raises_victim_error(start_server, open_service):
    with pytest.raises(VictimError, match=r"failed on this image.*too dark"):
        open_service(f"gradio:{start_server(build_app({'error': 'too dark'}, event='error')).url}").query_images(IMAGES)


def test_multiple_functions_require_api_name(start_server, open_service):
    ineligible_functions = [
        build_function("flag", api_visibility="private"),
        build_function("clear", show_api=False),
        build_function("edit", [2]),
    ]
    server = start_server(
        build_app(["", LABEL_OUTPUT], [build_function("pets"), build_function("birds"), *ineligible_functions])
    )
    with pytest.raises(UsageError, match="are pets, birds; select one with --api-name"):
        open_service(f"gradio:{server.url}")
    open_service(f"gradio:{server.url}", api_name="/birds").query_images(IMAGES)
    assert server.requests[-1].path == "/gradio_api/call/birds/e1"


def test_url_without_adapter_prefix_suggests_gradio_adapter(start_server, open_service):
    server = start_server(build_app(None))
    with pytest.raises(RunAborted, match=f"TARGET as gradio:{server.url}"):
        open_service(server.url).query_images(IMAGES)


@pytest.mark.parametrize(
    ("output_id", "value", "options", "expected_labels"),
    [
        (4, LABEL_OUTPUT, {}, ("cat", "dog")),
        (3, "cat", {}, ("cat",)),
        (5, {"label": "cat"}, {"labels_path": "label"}, ("cat",)),
    ],
)
def test_update_is_read_from_its_value(output_id, value, options, expected_labels, start_server, open_service):
    update = {"__type__": "update", "label": "Species", "visible": True, "value": value}
    server = start_server(build_app([update], [build_function("predict", [output_id])]))
    assert open_service(f"gradio:{server.url}", **options).query_images(IMAGES)[0].labels == expected_labels


def test_update_without_a_value_is_an_error(start_server, open_service):
    server = start_server(build_app(["", {"__type__": "update", "label": "Species"}]))
    with pytest.raises(VictimError, match="expected a value"):
        open_service(f"gradio:{server.url}").query_images(IMAGES)
