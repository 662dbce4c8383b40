"""Adapter for the TensorFlow Serving REST API, using the model's default signature."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.service import expect_format
from blindprobe.victims.remote.tensors import (
    FILE_DTYPE,
    TENSOR_PLACEHOLDER,
    InputSpec,
    TensorService,
    serialize_with_tensor,
)

_DTYPES = {
    "DT_FLOAT": "<f4",
    "DT_DOUBLE": "<f8",
    "DT_UINT8": "<u1",
    "DT_INT32": "<i4",
    "DT_INT64": "<i8",
    "DT_STRING": FILE_DTYPE,
}


class TensorFlowServing(TensorService):
    adapter_name = "tf-serving"

    def connect_to_server(self) -> None:
        model_path = self.address.path.removesuffix(":predict")
        if not re.search(r"/v1/models/[^/]", model_path):
            raise UsageError("TARGET must name a model, as in tf-serving:http://HOST:8501/v1/models/MODEL")
        self._url = self.address.build_url(f"{model_path}:predict")
        http_response = self.fetch_metadata(f"{model_path}/metadata")
        with expect_format("metadata with a serving_default signature", http_response):
            signature = http_response.parse_json()["metadata"]["signature_def"]["signature_def"]["serving_default"]
            input_name = self.select_tensor_name(signature["inputs"], "input")
            self._output_name = self.select_tensor_name(signature["outputs"], "output")
            self._output_dtype = _get_dtype(signature["outputs"][self._output_name], "output")
            dtype = _get_dtype(signature["inputs"][input_name], "input")
            shape = tuple(int(axis["size"]) for axis in signature["inputs"][input_name]["tensor_shape"].get("dim", ()))
        # An empty shape is either a scalar string with one file, or a pixel tensor of unknown rank.
        self.configure_input(
            InputSpec(input_name, dtype, shape) if shape or dtype == FILE_DTYPE else InputSpec(input_name, dtype)
        )

    def build_request(self, images: Array) -> HttpRequest:
        tensor = self.build_input_tensor(images)
        if self.input_spec.dtype == FILE_DTYPE:
            files = np.frompyfunc(lambda file: {"b64": base64.b64encode(file).decode()}, 1, 1)(tensor).tolist()
            body = json.dumps({"inputs": {self.input_spec.name: files if self.input_spec.shape else files[0]}}).encode()
        else:
            body = serialize_with_tensor({"inputs": {self.input_spec.name: TENSOR_PLACEHOLDER}}, tensor, is_nested=True)
        return HttpRequest(self._url, body, {"Content-Type": "application/json"})

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> Sequence[Response | VictimError]:
        with expect_format(f'"outputs" with scores for {image_count} images', http_response):
            outputs = http_response.parse_json()["outputs"]
            output = outputs[self._output_name] if isinstance(outputs, dict) else outputs
            return self.parse_output_tensor(np.array(output, self._output_dtype), image_count)


def _get_dtype(tensor: dict[str, Any], role: str) -> str:
    if tensor["dtype"] in ("DT_HALF", "DT_BFLOAT16"):
        raise UsageError(
            f"the model's {role} is {tensor['dtype']}, which TensorFlow Serving's REST API does not support; "
            "export it with a float32 signature"
        )
    return _DTYPES[tensor["dtype"]]
