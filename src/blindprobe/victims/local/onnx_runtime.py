"""Run an ONNX file with one calling thread per core."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.cores import count_usable_cores
from blindprobe.errors import UsageError
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.local.onnx_sessions import OnnxSessions, find_external_data_files
from blindprobe.victims.local.runtime import Runtime
from blindprobe.victims.normalization import AnyNormalization

_DTYPES = {f"tensor({name})": np.dtype(name) for name in ("float16", "double", "uint8")}
_DTYPES["tensor(float)"] = np.dtype(np.float32)
_SCORE_OUTPUT_NAMES = ("logits", "probabilities", "probs", "scores", "output")

# Call overhead dominates the time of a small model, so it is batched. Larger models are fastest unbatched.
_MAX_SMALL_INPUT_SIZE = 64 * 64 * 3  # maximum element count of one input image of a small model
_MAX_SMALL_WEIGHT_BYTES = 16 * 2**20
_SMALL_MODEL_BATCH_SIZE = 32
# Batch sizes that are tested for batch invariance. Odd sizes cover the kernels' code paths for remainder rows.
_VERIFIED_BATCH_SIZES = (2, 3, 5, 8, _SMALL_MODEL_BATCH_SIZE)


def is_small_model(input_size: int, weight_bytes: int) -> bool:
    return input_size <= _MAX_SMALL_INPUT_SIZE and weight_bytes <= _MAX_SMALL_WEIGHT_BYTES


class OnnxRuntime(Runtime):
    load_torch_runtime: Callable[[], Runtime] | None = None  # loads the torch module from which the file was exported

    def __init__(self, path: Path) -> None:
        self.sessions = OnnxSessions(path)
        inputs = self.sessions.single_threaded_session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _DTYPES:
            actual_inputs = ", ".join(f"{graph_input.type} {graph_input.shape}" for graph_input in inputs)
            raise UsageError(
                f"expected {path} to take one batch of float or uint8 images, but it takes {actual_inputs}"
            )
        self.input_shape: list[int | None] = [
            side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape
        ]
        self._chunk_size = self.input_shape[0] or 1  # max images per forward pass
        self.input_dtype = _DTYPES[inputs[0].type]
        self.has_float_input = self.input_dtype.kind == "f"
        self.concurrency = count_usable_cores()
        self.input_name: str = inputs[0].name
        self.output_name = self._select_score_output(path)

    def __getstate__(self) -> dict[str, object]:
        """Omit the loader of the torch module, because a worker needs only the ONNX file."""
        return vars(self) | {"load_torch_runtime": None}

    def configure_batch_size(self, spec: ModelSpec) -> None:
        size, path = spec.geometry.size, self.sessions.path
        if (
            self.input_shape[0]
            or size is None
            or not is_small_model(math.prod(size) * spec.geometry.channels, path.stat().st_size)
        ):
            return
        # A model that raises during the batch invariance test runs unbatched, and its first query reports the error.
        with contextlib.suppress(Exception):
            if not find_external_data_files(path) and self._is_batch_invariant(spec, size):
                self.is_small = True
                self.batch_size = self._chunk_size = _SMALL_MODEL_BATCH_SIZE

    def compute_scores(self, images: Array, normalization: AnyNormalization) -> Array:
        """Normalise each chunk just before its forward pass, while it is still in the CPU cache."""
        return self._run_in_chunks(images, lambda chunk: self._run_chunk(normalization(chunk)))

    def run_inference(self, inputs: Array) -> Array:
        return self._run_in_chunks(inputs, self._run_chunk)

    def _run_in_chunks(self, batch: Array, run_chunk: Callable[[Array], Array]) -> Array:
        chunk_size = self._chunk_size
        return np.concatenate(
            [run_chunk(batch[start : start + chunk_size]) for start in range(0, len(batch), chunk_size)]
        )

    def _run_chunk(self, inputs: Array) -> Array:
        inputs = (inputs if self.has_float_input else inputs.round().clip(0, 255)).astype(self.input_dtype, copy=False)
        batch_size = self.input_shape[0] or len(inputs)
        padded_inputs = inputs if len(inputs) == batch_size else np.resize(inputs, (batch_size, *inputs.shape[1:]))
        output = self.sessions.run_inference(self.output_name, {self.input_name: padded_inputs}, self.concurrency)
        if batch_size == 1 and output.ndim == 1 and len(output) > 1:  # the model squeezed the batch axis
            return output[None]
        return output if padded_inputs is inputs else output[: len(inputs)]

    def _is_batch_invariant(self, spec: ModelSpec, size: tuple[int, int]) -> bool:
        """Return whether batched and unbatched scores are bitwise equal.

        Exact equality is required because thread timing decides which images share a batch. The black and the white
        image shift any statistic that is computed over the batch.
        """
        black_image = np.zeros((1, *size, spec.geometry.channels), np.uint8)
        inputs = np.concatenate(
            [*spec.create_probes(), spec.normalization(black_image), spec.normalization(black_image + MAX_LEVEL)]
        )
        unbatched_scores = self.run_inference(inputs)
        index_batches = (np.arange(batch_size) % len(inputs) for batch_size in _VERIFIED_BATCH_SIZES)
        return all(
            np.array_equal(self._run_chunk(inputs[indices]), unbatched_scores[indices]) for indices in index_batches
        )

    def _select_score_output(self, path: Path) -> str:
        outputs = self.sessions.single_threaded_session.get_outputs()
        float_outputs = [output for output in outputs if "float" in output.type or "double" in output.type]
        outputs_by_name = (
            [output for output in outputs if output.name.lower() == name] for name in _SCORE_OUTPUT_NAMES
        )
        for candidates in (outputs, float_outputs, *outputs_by_name):
            if len(candidates) == 1:
                return str(candidates[0].name)
        output_names = ", ".join(output.name for output in outputs)
        raise UsageError(f"{path} has several outputs ({output_names}); name the output that holds the scores 'logits'")
