"""Copy a torch module to a device without moving the user's instance."""

import copy
from typing import Any

import torch


def ensure_on_device(module: Any, device: str) -> Any:
    """Return `module` if all of its tensors are on `device`, otherwise a copy on `device`."""
    if isinstance(module, torch.nn.DataParallel):  # DataParallel would scatter inputs to its original GPUs
        module = module.module
    requested_device = torch.device(device)
    if requested_device.index is None:
        requested_device = torch.empty(0, device=device).device  # resolves "cuda" to the current GPU's index
    current_devices = {tensor.device for tensor in _list_tensors(module)}
    return module if current_devices <= {requested_device} else copy_to_device(module, device)


def copy_to_device(module: Any, device: str) -> Any:
    """Return a deep copy of `module` on `device`.

    Unlike `deepcopy(module).to(device)`, this also moves tensors that are neither parameters nor buffers, and copies
    non-leaf tensors, such as those of `weight_norm`, which `deepcopy` rejects.
    """
    memo = {
        id(weight): torch.nn.Parameter(weight.detach().to(device, copy=True), weight.requires_grad)
        for weight in module.parameters()
    }
    with _DeviceCopyMode(device):
        module_copy = copy.deepcopy(module, memo)
    return module_copy.to(device)  # a TorchScript module's own deepcopy bypasses `_DeviceCopyMode`


class _DeviceCopyMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].detach().to(self._device, copy=True)
        return function(*args, **(kwargs or {}))


def _list_tensors(module: Any) -> list[Any]:
    attributes = [value for submodule in module.modules() for value in vars(submodule).values()]
    return [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, attributes)]
