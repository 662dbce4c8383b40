"""Run a torch module in eval mode, and restore its training mode afterwards."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from blindprobe.arrays import Array
from blindprobe.devices import CPU_DEVICE
from blindprobe.errors import VictimError
from blindprobe.victims.local.module_copy import ensure_on_device
from blindprobe.victims.local.runtime import Runtime


class ScoreAdapter(torch.nn.Module):  # type: ignore[misc]
    """Wraps a model so that it accepts float32 inputs and returns one tensor of scores with a batch axis."""

    def __init__(self, model: Any, *, should_apply_sigmoid: bool = False) -> None:
        super().__init__()
        self.model = model
        self.should_apply_sigmoid = should_apply_sigmoid
        weight_dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self.input_dtype = next(weight_dtypes, torch.float32)

    def forward(self, inputs: Any) -> Any:
        output = self.model(inputs.to(self.input_dtype) if inputs.is_floating_point() else inputs)
        scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if isinstance(scores, tuple | list) and len(scores) == 1:
            scores = scores[0]
        if not isinstance(scores, torch.Tensor):
            raise VictimError(
                f"expected the module to return a tensor of scores, got a {type(output).__name__}. Wrap it in a "
                "module whose forward() returns only the scores of all classes, such as self.model(images)[0]"
            )
        if scores.ndim == 0 or (scores.ndim == 1 and len(scores) > 1):  # the model squeezed the batch axis
            scores = scores[None]
        if self.should_apply_sigmoid:
            # In float32, the sigmoid of a large logit saturates at 1. Use the CPU, because Apple's GPUs lack float64.
            return (scores if scores.is_cpu else scores.cpu()).double().sigmoid()
        return scores.float() if scores.dtype in (torch.float16, torch.bfloat16) else scores


class TorchRuntime(Runtime):
    is_torch = True
    device = CPU_DEVICE

    def __init__(self, model: Any, should_apply_sigmoid: bool = False) -> None:
        self.module = ScoreAdapter(model, should_apply_sigmoid=should_apply_sigmoid)
        # Serialises forward passes: each uses all CPU cores, and the module's training mode is shared state.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a CPU copy, because the receiving process may have a different device."""
        return TorchRuntime, (ensure_on_device(self.module.model, CPU_DEVICE), self.module.should_apply_sigmoid)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        with self._lock:
            model = self.module.model
            training_modes = [(submodule, submodule.training) for submodule in model.modules()]
            self.module.training = False
            if not any(is_training for _, is_training in training_modes):
                yield
                return
            model.eval()
            try:
                yield
            finally:
                model.train(training_modes[0][1])
                for submodule, is_training in training_modes:
                    submodule.training = is_training

    def run_inference(self, inputs: Array) -> Array:
        with self.use_eval_mode(), torch.no_grad():
            scores = (self.module(torch.tensor(image[None], device=self.device)) for image in inputs)
            return np.concatenate([row.cpu().numpy().copy() for row in scores])

    def compute_gradient(self, inputs: Array, class_indices: list[int], score_scale: str | None) -> Array:
        with self.use_eval_mode(), torch.enable_grad():
            tensor = torch.tensor(inputs, device=self.device, requires_grad=True)
            scores = self.module(tensor.clone()).flatten()
            are_probabilities = (
                score_scale == "probabilities" if score_scale else bool(((scores >= 0) & (scores <= 1)).all())
            )
            if len(scores) == 1:
                scores = torch.cat([1 - scores if are_probabilities else torch.zeros_like(scores), scores])
            log_probabilities = scores.clamp_min(1e-30).log() if are_probabilities else scores.log_softmax(0)
            return np.asarray(torch.autograd.grad(log_probabilities[class_indices].max(), tensor)[0].cpu().numpy())
