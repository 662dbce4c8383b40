"""Adapter for the Open Inference Protocol of Triton, KServe and MLServer: JSON, or binary tensors if supported."""

import base64
import json
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.nonces import add_nonce_to_json
from blindprobe.victims.remote.service import expect_format
from blindprobe.victims.remote.tensors import (
    FILE_DTYPE,
    TENSOR_PLACEHOLDER,
    InputSpec,
    TensorService,
    serialize_with_tensor,
)

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_DTYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "BYTES": FILE_DTYPE} | {
    f"{name}{8 * size}": f"<{code}{size}" for name, code in (("INT", "i"), ("UINT", "u")) for size in (1, 2, 4, 8)
}
_LENGTH_PREFIX = struct.Struct("<I")  # the byte count that precedes each element of a BYTES tensor


class OpenInference(TensorService):
    adapter_name = "oip"

    def connect_to_server(self) -> None:
        path_match = re.fullmatch(r"((.*/v2)/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?", self.address.path)
        if not path_match:
            raise UsageError("TARGET must name a model, as in oip:http://HOST:PORT/v2/models/MODEL")
        model_path, server_path = path_match.groups()
        self._url = self.address.build_url(f"{model_path}/infer")
        http_response = self.fetch_metadata(model_path)
        with expect_format("a model's metadata, with inputs of a known datatype", http_response):
            metadata = http_response.parse_json()
            inputs, outputs = (
                _index_tensors_by_name(metadata.get("inputs")),
                _index_tensors_by_name(metadata.get("outputs")),
            )
            input_spec, self._datatype = InputSpec(self.options.input_name or "input"), "FP32"
            if inputs:
                input_metadata = inputs[self.select_tensor_name(inputs, "input")]
                self._datatype = input_metadata["datatype"]
                input_spec = InputSpec(
                    input_metadata["name"], _DTYPES[self._datatype], tuple(map(int, input_metadata["shape"]))
                )
        self._output_name = self.select_tensor_name(outputs, "output") if outputs else self.options.output_name
        server_name, extensions = self._fetch_server_metadata(server_path)
        has_fp16_tensor = any(tensor.get("datatype") == "FP16" for tensor in (*inputs.values(), *outputs.values()))
        # KServe rejects FP16 in JSON, and accepts binary tensors without advertising the extension.
        self._is_binary = "binary_tensor_data" in extensions or (has_fp16_tensor and server_name == "kserve")
        self.configure_input(
            input_spec, self._fetch_max_batch_size(model_path) if "model_configuration" in extensions else math.inf
        )

    def build_request(self, images: Array) -> HttpRequest:
        tensor = self.build_input_tensor(images)
        tensor_header = {"name": self.input_spec.name, "shape": tensor.shape, "datatype": self._datatype}
        if self._is_binary:
            return HttpRequest(self._url, *build_binary_request(tensor_header, tensor, self._output_name))
        outputs = {"outputs": [{"name": self._output_name}]} if self._output_name else {}
        if self.input_spec.dtype == FILE_DTYPE:
            data = [base64.b64encode(file).decode() for file in tensor.flat]
            body = json.dumps({"inputs": [tensor_header | {"data": data}]} | outputs).encode()
        else:
            body = serialize_with_tensor(
                {"inputs": [tensor_header | {"data": TENSOR_PLACEHOLDER}]} | outputs, tensor, is_nested=False
            )
        return HttpRequest(self._url, body, {"Content-Type": "application/json"})

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> Sequence[Response | VictimError]:
        with expect_format(
            f'"outputs" with scores for {image_count} images (if there are several outputs, pass --output-name)',
            http_response,
        ):
            outputs = parse_outputs(http_response)
            (output,) = [outputs[self._output_name]] if self._output_name else outputs.values()
            return self.parse_output_tensor(output, image_count)

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        # The server requires binary tensors although its metadata does not declare this, so retry in binary.
        if "FP16 data via JSON" in http_response.text:
            self._is_binary = True
            return failures.build_transient_error(http_response)
        return failures.build_status_error(http_response)

    def _fetch_server_metadata(self, path: str) -> tuple[str, list[str]]:
        """Return the name and the protocol extensions of the server at `path`."""
        http_response = self.send_request(HttpRequest.create_get_request(self.address.build_url(path)))
        if not http_response.is_success:  # a gateway may forward only the model's paths
            return "", []
        with expect_format("a server's metadata", http_response):
            metadata = http_response.parse_json()
            return metadata.get("name", ""), list(metadata.get("extensions") or ())

    def _fetch_max_batch_size(self, model_path: str) -> float:
        """Return Triton's max_batch_size, or infinity. It is in the model's configuration, but not in its metadata."""
        http_response = self.fetch_metadata(f"{model_path}/config")
        with expect_format("a model's configuration", http_response):
            return int(http_response.parse_json().get("max_batch_size", 0)) or math.inf


def build_binary_request(
    tensor_header: dict[str, Any], tensor: Array, output_name: str | None
) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers of a binary inference request: JSON, followed by the bytes of `tensor`.

    `tensor_header` has the input's name, shape and datatype. If `output_name` is None, all outputs are requested.
    """
    if tensor.dtype == FILE_DTYPE:
        tensor_bytes = b"".join(_LENGTH_PREFIX.pack(len(file)) + file for file in tensor.flat)
    else:
        tensor_bytes = tensor.tobytes()
    document: dict[str, Any] = {"inputs": [tensor_header | {"parameters": {"binary_data_size": len(tensor_bytes)}}]}
    if output_name:
        document["outputs"] = [{"name": output_name, "parameters": {"binary_data": True}}]
    else:
        document["parameters"] = {"binary_data_output": True}
    json_bytes = add_nonce_to_json(json.dumps(document).encode())
    return json_bytes + tensor_bytes, {
        "Content-Type": "application/octet-stream",
        JSON_LENGTH_HEADER: str(len(json_bytes)),
    }


def parse_outputs(http_response: HttpResponse) -> dict[str, Array]:
    """Return the output tensors of a JSON or binary inference response, keyed by name."""
    offset = int(http_response.headers.get(JSON_LENGTH_HEADER, len(http_response.body)))
    outputs = {}
    for output in http_response.parse_json(offset)["outputs"]:
        dtype = _DTYPES[output["datatype"]]
        byte_count = (output.get("parameters") or {}).get("binary_data_size")
        if byte_count is None:
            values = np.array(output["data"], dtype)
        else:
            tensor_bytes = http_response.body[offset : offset + byte_count]
            offset += byte_count
            values = (
                np.array(_decode_strings(tensor_bytes), FILE_DTYPE)
                if dtype == FILE_DTYPE
                else np.frombuffer(tensor_bytes, dtype)
            )
        outputs[output["name"]] = values.reshape(output["shape"])
    return outputs


def _decode_strings(tensor_bytes: bytes) -> list[str]:
    strings, end_offset = [], 0
    while end_offset < len(tensor_bytes):
        start_offset = end_offset + _LENGTH_PREFIX.size
        end_offset = start_offset + int.from_bytes(tensor_bytes[end_offset:start_offset], "little")
        strings.append(tensor_bytes[start_offset:end_offset].decode())
    return strings


def _index_tensors_by_name(tensors: list[dict[str, Any]] | None) -> dict[str, dict[str, Any]]:
    return {tensor["name"]: tensor for tensor in tensors or ()}
