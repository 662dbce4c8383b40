"""Helpers for auditing real servers: a separate virtual environment, a port on 127.0.0.1, a model and images."""

import csv
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path

import timm
import torch
import urllib3

import blindprobe  # noqa: F401 - bounds the hub's timeouts for timm and for child processes

SERVICES_DIRECTORY = Path(__file__).resolve().parent
MODEL = "mobilenetv3_small_100.lamb_in1k"
NO_TELEMETRY_ENVIRONMENT = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}
_SAMPLE_IMAGE_NAMES = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
_STARTUP_TIMEOUT_SECONDS = 300


def ensure_venv(name: str, *packages: str, python: str = sys.executable, should_inherit_packages: bool = False) -> Path:
    """Create `.venv-NAME` on first use, and return its bin directory. It may inherit this environment's packages."""
    directory = SERVICES_DIRECTORY.parent.parent / f".venv-{name}"
    if not (directory / "installed").exists():
        # `--upgrade-deps` updates pip, since an old version cannot resolve MLServer's dependencies.
        subprocess.run([python, "-m", "venv", "--upgrade-deps", directory], check=True)
        if should_inherit_packages:
            (site_packages_directory,) = directory.glob("lib/python*/site-packages")
            (site_packages_directory / "inherited.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([directory / "bin/pip", "install", "--quiet", *packages], check=True)
        (directory / "installed").touch()
    return directory / "bin"


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_server(
    command: Sequence[object], ready_url: str, directory: Path, environment: Mapping[str, str]
) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), cwd=directory, env=environment) as process:
        try:
            _wait_until_ready(ready_url, process)
            yield
        finally:
            process.terminate()


def _wait_until_ready(url: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", url, retries=False).status == 200:
                return
        time.sleep(0.2)
    sys.exit(f"{url} was not ready before the server exited or {_STARTUP_TIMEOUT_SECONDS} s elapsed")


def export_model(directory: Path) -> torch.nn.Module:
    """Save the model as model.onnx, so that a server needs no torch."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    example_inputs = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(model, example_inputs, dynamic_shapes=({0: "batch"},), verbose=False).save(
        directory / "model.onnx"
    )
    return model


def list_sample_images() -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in _SAMPLE_IMAGE_NAMES]


def prepare_image_directory(temporary_directory: Path) -> Path:
    """Return the directory given on the command line, or else a new one with the sample images."""
    if sys.argv[1:]:
        return Path(sys.argv[1])
    directory = temporary_directory / "images"
    directory.mkdir()
    for image_path in list_sample_images():
        shutil.copy(image_path, directory)
    return directory


def read_rows(run_directory: Path) -> list[dict[str, str]]:
    with (run_directory / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
