"""Time entire processes, and the bare forward pass."""

import csv
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

import blindprobe
from blindprobe.options.victim import VictimOptions
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.factory import open_victim
from blindprobe.victims.local.onnx_sessions import OnnxSessions
from blindprobe.victims.local.torch_runtime import TorchRuntime

_PYTHON_API_SCRIPT = "import blindprobe, json, sys; blindprobe.audit(*sys.argv[1:4], **json.loads(sys.argv[4]))"
_FORWARD_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Timing:
    query_count: int
    misclassified_count: int  # number of images that are misclassified after the attack
    attack_seconds: float  # duration of the attacks, excluding process start-up and report generation
    process_seconds: float
    peak_megabytes: float  # maximum resident set size of any one process


@dataclass(frozen=True)
class TimingHarness:
    source_manifest: Path
    temporary_directory: Path
    device: str

    def write_manifest(self, image_count: int, columns: tuple[str, ...] = ("image", "label")) -> Path:
        """Return a manifest of symlinks to the source's last images, which no tuning used, repeated as needed."""
        directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        with self.source_manifest.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))[::-1]
        with (directory / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            for index, row in zip(range(image_count), itertools.cycle(rows)):
                image = self.source_manifest.resolve().parent / row["image"]
                (link := directory / f"{index}{image.suffix}").symlink_to(image)
                writer.writerow(row | {"image": link})
        return directory / "manifest.csv"

    def time_audit(
        self, victim: str, manifest: Path, *, should_use_python_api: bool = False, **options: object
    ) -> Timing:
        output_directory, options = (
            tempfile.mkdtemp(dir=self.temporary_directory),
            {"surrogates": "none", "device": self.device} | options,
        )
        options["ceiling"] = "off"  # the reference implementations have no white-box stage
        flags = [argument for name, value in options.items() for argument in (f"--{name}", value)]
        arguments = ["-m", "blindprobe", "audit", victim, manifest, "--out", output_directory, *flags]
        _, seconds, peak_megabytes = _time_process(
            ["-c", _PYTHON_API_SCRIPT, victim, manifest, output_directory, json.dumps(options)]
            if should_use_python_api
            else arguments
        )
        with Path(output_directory, "results.csv").open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        misclassified_count = sum(row["status"] in ("broken", "already_wrong") for row in rows)
        attack_seconds = json.loads(Path(output_directory, "summary.json").read_bytes())["settings"]["seconds"]
        return Timing(
            sum(int(row["queries"]) for row in rows), misclassified_count, attack_seconds, seconds, peak_megabytes
        )

    def measure_query_cost(self, model: str, manifest: Path, **options: object) -> tuple[float, float]:
        """Return the CPU seconds per query, and the fraction of them in the forward pass."""
        forward_pass_intervals: list[tuple[float, float]] = []
        # BIM needs gradients, so the model runs in torch
        runtime = TorchRuntime if options["attack"] == "bim" else OnnxSessions
        run_forward_pass = runtime.run_inference

        def time_forward_pass(*arguments: object) -> np.ndarray:
            start_time = time.process_time()
            scores = run_forward_pass(*arguments)
            forward_pass_intervals.append((start_time, time.process_time()))
            return scores

        options = {"surrogates": "none", "device": "cpu", "workers": 1, "ceiling": "off"} | options
        with mock.patch.object(runtime, "run_inference", time_forward_pass):
            blindprobe.audit(f"timm:{model}", manifest, tempfile.mkdtemp(dir=self.temporary_directory), **options)
        seconds = forward_pass_intervals[-1][1] - forward_pass_intervals[0][0]
        return seconds / len(forward_pass_intervals), sum(
            end_time - start_time for start_time, end_time in forward_pass_intervals
        ) / seconds

    def time_reference_attack(
        self,
        name: str,
        model: str,
        manifest: Path,
        eps_levels: int,
        budget: int,
        *,
        size: int = 0,
        max_queries: int = 0,
        is_single_core: bool = False,
    ) -> Timing:
        """Time the reference implementation `name`. With `is_single_core`, `attack_seconds` is CPU time."""
        device = "cpu" if is_single_core else self.device
        batch_size = 16 if device == "cpu" else 256
        arguments = [
            Path(__file__).with_name("reference_attacks.py"),
            name,
            model,
            manifest,
            eps_levels,
            budget,
            batch_size,
            device,
        ]
        arguments += ["--size", size, "--max-queries", max_queries]
        stdout, seconds, peak_megabytes = _time_process(
            [*arguments, "--is-single-core"] if is_single_core else arguments
        )
        return Timing(**json.loads(stdout.splitlines()[-1]), process_seconds=seconds, peak_megabytes=peak_megabytes)

    def measure_forward_rate(self, model: str, size: int | None = None) -> float:
        """Return forward passes per second on all cores, with the input preprocessed and already on the device."""
        victim = open_victim(f"timm:{model}", VictimOptions(device=self.device, size=size and str(size)), PixelFormat())
        inputs = victim.spec.create_probes()[0]
        if self.device != "cpu":
            return _measure_gpu_forward_rate(victim.runtime, inputs)
        deadline = time.perf_counter() + _FORWARD_TIMING_SECONDS

        def count_passes(_: int) -> int:
            return next(
                pass_count
                for pass_count in itertools.count(1)
                if victim.runtime.run_inference(inputs).size and time.perf_counter() > deadline
            )

        with ThreadPoolExecutor(victim.concurrency) as pool:
            return sum(pool.map(count_passes, range(victim.concurrency))) / (
                time.perf_counter() - deadline + _FORWARD_TIMING_SECONDS
            )

    @contextmanager
    def serve_model(self, model: str) -> Iterator[str]:
        arguments = ["-m", "blindprobe", "serve", f"timm:{model}", "--port", "0", "--preprocess", "none"]
        with subprocess.Popen([sys.executable, *arguments, "--device", self.device], stdout=subprocess.PIPE) as server:
            try:
                yield re.findall(r"http://[\d.:]+", server.stdout.readline().decode())[0]
            finally:
                server.terminate()


def _measure_gpu_forward_rate(runtime, inputs: np.ndarray) -> float:
    import torch

    batch = torch.tensor(inputs.repeat(256, axis=0), device=runtime.device)
    with runtime.use_eval_mode(), torch.no_grad():
        runtime.module(batch).cpu()
        start_time, image_count = time.perf_counter(), 0
        while time.perf_counter() < start_time + _FORWARD_TIMING_SECONDS:
            image_count += len(runtime.module(batch).cpu())
    return image_count / (time.perf_counter() - start_time)


def _time_process(arguments: list[object]) -> tuple[str, float, float]:
    """Run Python with `arguments`. Return its standard output, its duration in seconds and its peak memory in MB."""
    with tempfile.NamedTemporaryFile() as usage_file:
        start_time = time.perf_counter()
        # GNU time forks from a small process. A direct child would inherit the peak memory of this process.
        command = ["/usr/bin/time", "-f", "%M", "-o", usage_file.name, sys.executable, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stdout + process.stderr)
        return process.stdout, time.perf_counter() - start_time, int(usage_file.read().split()[-1]) / 1024
