"""Adapter for Gradio 4 and later. The app's configuration identifies the image function and its other inputs.

A query takes three requests: the upload, the call, and an event stream that ends with the result. A data URL would
avoid the upload, but Gradio then ignores the component's color mode and may save the image as lossy WebP.
"""

import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from blindprobe.arrays import Array
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.remote import payloads
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.extraction import NULL_REFUSAL, ResponseExtractor
from blindprobe.victims.remote.service import Service, expect_format

Component = dict[str, Any]

_FILE_INPUT_TYPES = ("image", "file")
_PREDICTION_OUTPUT_TYPES = ("label", "json", "number", "textbox", "markdown")  # in order of preference
_TERMINAL_EVENT = re.compile(r"^event: (?P<name>complete|error)\r?\ndata: (?P<data>.*)$", re.M)


class GradioApp(Service):
    adapter_name = "gradio"
    adapter_options = ("api_name", "labels_path", "scores_path", "full_score")
    default_images_in_flight = 4  # by default an app runs one call at a time and queues the others

    def connect_to_server(self) -> None:
        options = self.options
        self._extractor = ResponseExtractor(options.labels_path, options.scores_path, options.full_score)
        http_response = self.fetch_metadata(f"{self.address.path}/config")
        with expect_format("the configuration of a Gradio app", http_response):
            config = http_response.parse_json()
            self._api_root = self.address.path + config.get("api_prefix", "")
            components = {component["id"]: component for component in config["components"]}
            function = self._select_function(config["dependencies"], components)
            self._call_path = f"{self._api_root}/call/{quote(function['api_name'])}"
            inputs = [components[key] for key in function["inputs"]]
            self._default_arguments = [component["props"].get("value") for component in inputs]
            self._image_input_index = _find_component_index(_FILE_INPUT_TYPES, inputs)
            outputs = [components[key] for key in function["outputs"]]
            self._prediction_output_index = _find_component_index(_PREDICTION_OUTPUT_TYPES, outputs)
            self._has_label_output = outputs[self._prediction_output_index]["type"] == "label"
        self.info = replace(self.info, identity={**self.info.identity, "function": function["api_name"]})
        self.client.limit_rate(options.rate)

    def build_request(self, images: Array) -> HttpRequest:
        body, content_type = payloads.build_file_upload_encoder("files")(
            self.encode_image(images[0]), self.pixels.media_type
        )
        return HttpRequest(self.address.build_url(f"{self._api_root}/upload"), body, {"Content-Type": content_type})

    def send_images(self, images: Array) -> HttpResponse:
        upload_response = super().send_images(images)
        if not upload_response.is_success:
            return upload_response
        with expect_format("the path of an uploaded file", upload_response):
            (path,) = upload_response.parse_json()
        file_name = payloads.get_file_name(self.pixels.media_type)
        arguments = list(self._default_arguments)
        arguments[self._image_input_index] = {
            "path": path,
            "orig_name": file_name,
            "meta": {"_type": "gradio.FileData"},
        }
        call_response = self.send_request(
            HttpRequest.from_json(self.address.build_url(self._call_path), {"data": arguments})
        )
        if not call_response.is_success:
            return call_response
        with expect_format("an event_id", call_response):
            url = self.address.build_url(f"{self._call_path}/{quote(call_response.parse_json()['event_id'])}")
        return self.send_request(HttpRequest.create_get_request(url))

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        event = _TERMINAL_EVENT.search(http_response.text)
        if event is None:
            raise http_response.build_format_error('an event stream that ends with a "complete" or "error" event')
        result_response = replace(http_response, body=event["data"].encode())
        if event["name"] == "error":
            raise VictimError(f"the Gradio app failed on this image: {result_response.excerpt}")
        with expect_format("a value in the function's outputs", result_response):
            output = _unwrap_update(json.loads(event["data"])[self._prediction_output_index])
        if self._has_label_output and not (self.options.labels_path or self.options.scores_path):
            return [self._parse_label_output(output, result_response)]
        return [self._extractor.extract_response(output, result_response)]

    def _parse_label_output(self, output: Any, result_response: HttpResponse) -> Response:
        if not output:
            return Response.from_refusal(NULL_REFUSAL)
        with expect_format("a label, or labels with confidences", result_response):
            confidences = output.get("confidences") or ()
            scored_labels = [{"label": item["label"], "score": item["confidence"]} for item in confidences]
            prediction = scored_labels or output["label"]
        return self._extractor.extract_response(prediction, result_response)

    def _select_function(self, functions: list[dict[str, Any]], components: dict[int, Component]) -> dict[str, Any]:
        def has_component_type(component_types: tuple[str, ...], component_ids: list[int]) -> bool:
            return any(
                components.get(component_id, {}).get("type") in component_types for component_id in component_ids
            )

        eligible_functions = {
            function["api_name"]: function
            for function in functions
            if _is_public_function(function)
            and has_component_type(_FILE_INPUT_TYPES, function["inputs"])
            and has_component_type(_PREDICTION_OUTPUT_TYPES, function["outputs"])
        }
        if not eligible_functions:
            raise UsageError(
                "the Gradio app has no public function with an image input and a label, JSON or text output"
            )
        requested_name = (self.options.api_name or "").lstrip("/")
        if requested_name in eligible_functions:
            return eligible_functions[requested_name]
        if not requested_name and len(eligible_functions) == 1:
            return next(iter(eligible_functions.values()))
        raise UsageError(
            f"the Gradio app's classifier functions are {self.secrets.format_excerpt(', '.join(eligible_functions))}; "
            "select one with --api-name"
        )


def _unwrap_update(output: Any) -> Any:
    """Return the component's value. Raise `KeyError` for an update that sets none, such as `gr.skip()`.

    If the function returns a component or `gr.update(...)`, `output` holds properties, and `label` is the caption.
    """
    is_update = isinstance(output, dict) and output.get("__type__") == "update"
    return output["value"] if is_update else output


def _is_public_function(function: dict[str, Any]) -> bool:
    """Return whether `function` is in the app's public API. Gradio 6 uses `api_visibility`, earlier ones `show_api`."""
    is_listed = function.get("api_visibility", "public") == "public" and function.get("show_api", True)
    return bool(is_listed and function.get("api_name") and function.get("backend_fn", True))


def _find_component_index(component_types: tuple[str, ...], components: list[Component]) -> int:
    """Return the index in `components` of the first component of the most preferred type in `component_types`."""
    available_types = [component["type"] for component in components]
    return next(
        available_types.index(component_type) for component_type in component_types if component_type in available_types
    )
