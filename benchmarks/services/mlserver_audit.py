"""Audit a real model behind MLServer, then verify the adversarial examples on the same model in torch.

    python benchmarks/services/mlserver_audit.py [PHOTOS]

MLServer runs in a separate virtual environment, and listens on 127.0.0.1 only. That environment also has Triton's
client, the reference for the binary request encoding. PHOTOS defaults to scikit-image's sample images.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from servers import (
    NO_TELEMETRY_ENVIRONMENT,
    SERVICES_DIRECTORY,
    ensure_venv,
    export_model,
    find_free_ports,
    list_sample_images,
    run_server,
)

import blindprobe
from blindprobe.victims.remote.open_inference import JSON_LENGTH_HEADER, build_binary_request


def ensure_mlserver_venv() -> Path:
    python = os.environ.get("MLSERVER_PYTHON", "python3.12")  # the newest Python version that MLServer supports
    return ensure_venv("mlserver", "mlserver==1.7.1", "onnxruntime", python=python)


@contextmanager
def serve_model(directory: Path) -> Iterator[str]:
    """Start MLServer, and yield the model's URL once it is ready."""
    http_port, grpc_port, metrics_port = find_free_ports(3)
    server_settings = {
        "host": "127.0.0.1",
        "http_port": http_port,
        "grpc_port": grpc_port,
        "metrics_port": metrics_port,
    }
    model_settings = {
        "name": "classifier",
        "implementation": "mlserver_runtime.Classifier",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, 3, 224, 224]}],
        "outputs": [{"name": "logits", "datatype": "FP32", "shape": [-1, 1000]}],
    }
    (directory / "settings.json").write_text(json.dumps(server_settings | {"parallel_workers": 0, "debug": False}))
    (directory / "model-settings.json").write_text(json.dumps(model_settings))
    url = f"http://127.0.0.1:{http_port}/v2/models/classifier"
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT | {"PYTHONPATH": str(SERVICES_DIRECTORY)}
    with run_server([ensure_mlserver_venv() / "mlserver", "start", directory], f"{url}/ready", directory, environment):
        yield url


def audit_server(images: object, directory: Path) -> bool:
    model = export_model(directory)
    config = timm.data.resolve_model_data_config(model)
    preprocessing = {"mean": config["mean"], "std": config["std"], "input_range": (0, 1)}
    geometry = {"resize": int(224 / config["crop_pct"]), "interpolation": config["interpolation"]}
    with serve_model(directory) as url:
        results = blindprobe.audit(f"oip:{url}", images, directory / "run", limit=10, **preprocessing, **geometry)
    print(results.verdict)
    transform = timm.data.create_transform(**config)

    def predict_label(file: str) -> str:
        return str(int(model(transform(Image.open(results.folder / file))[None]).argmax()))

    successful_rows = [row for row in results.rows if row.status == "broken"]
    confirmed_count = sum(
        predict_label(row.clean_file) == row.clean_label != predict_label(row.file) for row in successful_rows
    )
    print(f"{confirmed_count} of {len(successful_rows)} adversarial examples are confirmed with timm's transform.")
    return results.exit_status == 0 and confirmed_count == len(successful_rows) > 0


def matches_triton_encoding() -> bool:
    rng = np.random.default_rng(0)
    tensors = {
        "FP32": rng.normal(size=(2, 3, 4, 5)).astype("<f4"),
        "FP16": rng.normal(size=(2, 4, 5, 3)).astype("<f2").transpose(0, 3, 1, 2),
        "UINT8": rng.integers(256, size=(2, 4, 5, 3), dtype=np.uint8),
        "BYTES": np.array([[rng.bytes(9)], [rng.bytes(300)]], dtype=object),
    }
    cases = [(datatype, tensor, output) for datatype, tensor in tensors.items() for output in (None, "scores")]
    serializable_cases = [(datatype, tensor.tolist(), output) for datatype, tensor, output in cases]
    command = [ensure_mlserver_venv() / "python", SERVICES_DIRECTORY / "triton_requests.py"]
    expected_requests = pickle.loads(
        subprocess.run(command, input=pickle.dumps(serializable_cases), stdout=subprocess.PIPE, check=True).stdout
    )
    agreement_count = 0
    for (datatype, tensor, output), expected_request in zip(cases, expected_requests, strict=True):
        body, headers = build_binary_request({"name": "x", "shape": tensor.shape, "datatype": datatype}, tensor, output)
        agreement_count += split_request_body(body, int(headers[JSON_LENGTH_HEADER])) == split_request_body(
            *expected_request
        )
    print(f"{agreement_count} of {len(cases)} binary requests equal tritonclient's.")
    return agreement_count == len(cases)


def split_request_body(body: bytes, json_length: int) -> tuple[object, bytes]:
    return json.loads(body[:json_length]), body[json_length:]


if __name__ == "__main__":
    input_images = sys.argv[1] if sys.argv[1:] else [Image.open(path) for path in list_sample_images()]
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(not all([matches_triton_encoding(), audit_server(input_images, Path(temporary_directory))]))
