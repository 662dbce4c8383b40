"""A torch module as a surrogate."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from blindprobe.arrays import Array
from blindprobe.attacks.surrogate import Augmentation, OutputGradient, Surrogate
from blindprobe.devices import CPU_DEVICE, is_out_of_memory
from blindprobe.errors import UsageError, summarize_error
from blindprobe.seeding import hash_image
from blindprobe.surrogates.backbones import Backbone, ModuleBackbone, TimmBackbone
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.local.module_copy import copy_to_device, ensure_on_device
from blindprobe.victims.local.tensor_hash import hash_tensors
from blindprobe.victims.local.timm_model import get_timm_class_names

_MAX_CACHED_IMAGES = 2000  # the cached features and logits take about 10 KB per image
_MIN_BFLOAT16_CAPABILITY = (8, 0)  # the lowest CUDA compute capability with bfloat16 instructions
_thread_state = threading.local()


def create_module_surrogate(source: object, name: str | None) -> Surrogate:
    """Return a surrogate with a copy of the user's torch module `source`."""
    if not isinstance(source, torch.nn.Module):
        raise UsageError(
            f"the surrogate {name or type(source).__name__} is neither a timm model name nor a torch module"
        )
    return TorchSurrogate.from_module(copy_to_device(source, CPU_DEVICE), name or type(source).__name__)


@dataclass(frozen=True)
class _DeviceModule:
    module: Any
    device: str
    dtype: Any


class TorchSurrogate(Surrogate):
    def __init__(self, backbone: Backbone, name: str, identity: str) -> None:
        self.name, self.identity = name, identity
        self.input_size = backbone.input_size[-1] if backbone.input_size else None
        self._class_names = ClassNames()
        self._device_module = _DeviceModule(backbone.eval().requires_grad_(False).float(), CPU_DEVICE, torch.float32)
        # (features, logits) keyed by pixel digest, because many attacks reuse the dataset's images as class examples.
        self._output_cache: dict[bytes, tuple[Array, Array]] = {}

    @staticmethod
    def from_module(module: Any, name: str, *, has_classes: bool = True) -> TorchSurrogate:
        """Wrap `module`, using its timm preprocessing if it has one.

        Any other module must take (N, C, H, W) images in [0, 1] at their original size.
        """
        identity = hash_tensors(module.state_dict())
        if not getattr(module, "pretrained_cfg", None):
            return TorchSurrogate(ModuleBackbone(module), name, identity)
        has_classes = has_classes and module.num_classes > 0
        surrogate = TorchSurrogate(TimmBackbone(module, has_classes=has_classes), name, identity)
        surrogate.has_classes = has_classes
        if has_classes:
            surrogate._class_names = ClassNames(get_timm_class_names(module.pretrained_cfg))
        return surrogate

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a CPU copy, because a worker may have a different device."""
        device_module = self._device_module
        return vars(self) | {
            "_device_module": _DeviceModule(
                ensure_on_device(device_module.module, CPU_DEVICE), CPU_DEVICE, device_module.dtype
            )
        }

    def move_to_device(self, device: str) -> None:
        try:
            self._move_module(device)
        except (RuntimeError, TypeError) as error:  # out of memory, or a dtype that the device does not support
            self._move_to_cpu_after_error(device, error)

    def guess_class_index(self, label: str, name: str) -> int | None:
        try:
            return super().guess_class_index(self._class_names.resolve_label(name), name)
        except UsageError:
            return super().guess_class_index(label, name)

    def compute_outputs(self, image: Array) -> tuple[Array, Array]:
        def run_forward_pass(device_module: _DeviceModule) -> tuple[Array, Array]:
            with torch.no_grad():
                outputs = device_module.module(
                    torch.tensor(image, device=device_module.device), [Augmentation()], device_module.dtype
                )
            features, logits = (output[0].cpu().numpy().copy() for output in outputs)
            return features, logits

        digest = hash_image(image)
        outputs = self._output_cache.get(digest)
        if outputs is None:
            limit_torch_threads()
            outputs = self._run_with_cpu_fallback(run_forward_pass, image)
            if len(self._output_cache) >= _MAX_CACHED_IMAGES:
                self._output_cache.clear()
            self._output_cache[digest] = outputs
        return outputs

    def compute_gradient(
        self, image: Array, output_gradient: OutputGradient, augmentation: Augmentation | None = None
    ) -> Array:
        return self.compute_mean_gradient(image, output_gradient, [augmentation or Augmentation()])

    def compute_mean_gradient(
        self, image: Array, output_gradient: OutputGradient, augmentations: Sequence[Augmentation]
    ) -> Array:
        def run_backward_pass(device_module: _DeviceModule) -> Array:
            with torch.enable_grad():
                pixels = torch.tensor(image, device=device_module.device, requires_grad=True)
                outputs = device_module.module(pixels, augmentations, device_module.dtype)
                output_gradients = map(
                    output_gradient, *(output.detach().cpu().numpy() for output in outputs), strict=True
                )
                weights = [pixels.new_tensor(np.stack(gradients)) for gradients in zip(*output_gradients, strict=True)]
                objective = sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))
                (gradient_sum,) = torch.autograd.grad(objective, pixels)
            gradient: Array = gradient_sum.nan_to_num(0, 0, 0).cpu().numpy() / len(augmentations)
            return gradient

        limit_torch_threads()
        return self._run_with_cpu_fallback(run_backward_pass, image)

    def _run_with_cpu_fallback[T](self, compute_result: Callable[[_DeviceModule], T], image: Array) -> T:
        """Return the result of `compute_result`. If it fails on an accelerator, retry with the module on the CPU."""
        device_module = self._device_module  # read once, because another thread may replace the attribute
        try:
            return compute_result(device_module)
        except Exception as error:  # a user-defined module may raise any exception
            if device_module.device == CPU_DEVICE:
                raise UsageError(
                    f"the surrogate {self.name} fails on images of shape {image.shape}: {summarize_error(error)}"
                ) from error
            if self._device_module is device_module:
                self._move_to_cpu_after_error(device_module.device, error)
        return self._run_with_cpu_fallback(compute_result, image)

    def _move_module(self, device: str) -> None:
        dtype = (
            torch.bfloat16
            if self._device_module.module.should_use_bfloat16 and _supports_bfloat16(device)
            else torch.float32
        )
        self._device_module = _DeviceModule(
            ensure_on_device(self._device_module.module, device).to(dtype), device, dtype
        )

    def _move_to_cpu_after_error(self, device: str, error: Exception) -> None:
        self._move_module(CPU_DEVICE)
        reason = "is out of memory" if is_out_of_memory(error) else f"cannot run it ({summarize_error(error)})"
        print(f"The surrogate {self.name} runs on the CPU from now on: {device} {reason}.", file=sys.stderr)


def limit_torch_threads() -> None:
    """Limit torch to one OpenMP thread in the calling worker thread, since each image has its own thread.

    `torch.set_num_threads` is unsuitable: the count is per thread, but new threads inherit the last value set.
    """
    if threading.current_thread() is not threading.main_thread() and not hasattr(_thread_state, "limit"):
        from threadpoolctl import threadpool_limits

        torch.get_num_threads()  # torch sets its thread count on first use, which would override the limit
        _thread_state.limit = threadpool_limits(1, user_api="openmp")


def _supports_bfloat16(device: str) -> bool:
    """Return whether `device` has bfloat16 instructions, without which bfloat16 is slower than float32."""
    device_type = torch.device(device).type
    if device_type != CPU_DEVICE:
        return device_type == "cuda" and bool(torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CAPABILITY)
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
