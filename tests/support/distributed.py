"""Fixtures for multi-process runs: a small ONNX model, its images, and an attack that kills its worker."""

import csv
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from blindprobe.attacks.published.square import Square

PREPROCESSING_OPTIONS = {"mean": "0", "std": "1", "input_range": "0,1", "layout": "nchw"}
WEIGHTS = np.random.default_rng(0).normal(size=(3 * 12 * 12, 5)).astype(np.float32)
IMAGES = np.random.default_rng(1).integers(256, size=(10, 12, 12, 3), dtype=np.uint8)


def predict_logits(images):
    return np.stack([(image.transpose(2, 0, 1).ravel() / 255) @ WEIGHTS for image in images])


def save_model(path):
    """Save the model to `path`, with its weights in an external data file, and return the path as a string."""
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["logits"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 12, 12])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 5])],
        [numpy_helper.from_array(WEIGHTS, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return str(path)


def read_run_contents(run_directory):
    """Return each row of the run's results.csv, paired with the bytes of its adversarial example."""
    with (run_directory / "results.csv").open(encoding="utf-8-sig") as file:
        return [(row, row["file"] and (run_directory / row["file"]).read_bytes()) for row in csv.DictReader(file)]


@dataclass(frozen=True)
class WorkerKillingAttack(Square):
    """A Square attack that, if the file `kill_marker_path` exists at query 30, deletes it and kills its process."""

    kill_marker_path: str = ""

    def search(self, problem, rng):
        search = super().search(problem, rng)
        step = next(search)
        while True:
            outcomes = yield step
            if problem.log.spent == 30:
                try:
                    Path(self.kill_marker_path).unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileNotFoundError:
                    pass
            step = search.send(outcomes)
