"""Run a torch module on an accelerator, in large batches that are uploaded as pixels and normalised on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.devices import CPU_DEVICE, is_out_of_memory
from blindprobe.errors import UsageError, summarize_error
from blindprobe.victims.layout import get_axis_order
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.local.module_copy import ensure_on_device
from blindprobe.victims.local.precision import use_full_precision
from blindprobe.victims.local.runtime import Runtime
from blindprobe.victims.local.torch_runtime import TorchRuntime
from blindprobe.victims.normalization import AnyNormalization, Normalization

MAX_BATCH_SIZE = 64
_BATCH_TOLERANCE = 1e-3


def move_runtime(runtime: Runtime, device: str, spec: ModelSpec) -> tuple[TorchRuntime, list[str]]:
    """Return a copy of the torch `runtime` on `device`, or on the CPU if that fails, and notices that say which."""
    assert isinstance(runtime, TorchRuntime)
    model, should_apply_sigmoid, notices = runtime.module.model, runtime.module.should_apply_sigmoid, []
    if device != CPU_DEVICE:
        try:
            return DeviceRuntime(model, should_apply_sigmoid, device, spec.create_probes()[0]), [
                f"The model runs on {device}."
            ]
        except Exception as error:  # a user-defined module may raise any exception
            notices.append(f"The model runs on the CPU, since it failed on {device} ({summarize_error(error)}).")
    try:
        return TorchRuntime(ensure_on_device(model, CPU_DEVICE), should_apply_sigmoid), notices
    except Exception as error:
        raise UsageError(f"the module cannot be copied to the CPU: {summarize_error(error)}") from error


class DeviceRuntime(TorchRuntime):
    """Runs the model in its own dtype and without TF32, so that the results apply to the user's model."""

    concurrency = 2  # one thread uploads a batch to the device while the other runs a forward pass

    def __init__(self, model: Any, should_apply_sigmoid: bool, device: str, probe: Array) -> None:
        super().__init__(ensure_on_device(model, device), should_apply_sigmoid)
        self.device = device
        self.batch_size = self._chunk_size = MAX_BATCH_SIZE if self._supports_batching(probe) else 1

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        with super().use_eval_mode(), use_full_precision():
            yield

    def compute_scores(self, images: Array, normalization: AnyNormalization) -> Array:
        if not isinstance(normalization, Normalization):
            return self._run_in_chunks(torch.tensor(normalization(images), device=self.device), lambda inputs: inputs)
        scale, offset = (
            torch.tensor(coefficient, device=self.device) for coefficient in normalization.affine_coefficients
        )
        scale = scale / MAX_LEVEL if images.dtype == np.uint8 else scale

        def preprocess_pixels(pixels: Any) -> Any:
            pixels = pixels.flip(3) if normalization.is_bgr else pixels
            pixels = pixels.permute(get_axis_order(normalization.layout)).contiguous()
            return pixels * scale + offset

        return self._run_in_chunks(torch.tensor(images, device=self.device), preprocess_pixels)

    def _run_in_chunks(self, images: Any, preprocess_pixels: Callable[[Any], Any]) -> Array:
        """Return the scores of `images`, halving the chunk size whenever the device runs out of memory."""
        with self.use_eval_mode(), torch.no_grad():
            while True:
                try:
                    return np.concatenate(
                        [self._run_forward_pass(preprocess_pixels(chunk)) for chunk in images.split(self._chunk_size)]
                    )
                except RuntimeError as error:
                    if not is_out_of_memory(error) or min(self._chunk_size, len(images)) == 1:
                        raise
                    self._chunk_size = min(self._chunk_size, len(images)) // 2

    def _run_forward_pass(self, inputs: Any) -> Array:
        scores = self.module(inputs).cpu().numpy()
        # `ScoreAdapter` treats a 1-D output as the scores of one image; here it has one score per image.
        return np.array(scores[0] if len(inputs) > 1 and len(scores) == 1 else scores)

    def _supports_batching(self, probe: Array) -> bool:
        """Return whether a batch of two gives the same scores as unbatched inputs.

        Some modules assume a batch size of 1, or mix the images of a batch. Errors on unbatched inputs propagate.
        """
        probe_pair = [probe, (probe / 2).astype(probe.dtype)]
        unbatched_scores = np.concatenate([self.run_inference(inputs) for inputs in probe_pair])
        try:
            with self.use_eval_mode(), torch.no_grad():
                batched_scores = self._run_forward_pass(torch.tensor(np.concatenate(probe_pair), device=self.device))
        except Exception:  # a user-defined module may raise any exception
            return False
        return batched_scores.shape == unbatched_scores.shape and np.allclose(
            batched_scores, unbatched_scores, _BATCH_TOLERANCE, _BATCH_TOLERANCE
        )
