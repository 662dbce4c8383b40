"""Select the device that runs models. On a machine without a GPU, the selection does not import torch."""

import contextlib
import itertools
import os
import shutil
from importlib.util import find_spec

from blindprobe.errors import UsageError
from blindprobe.extras import require_modules

CPU_DEVICE = "cpu"
_CUDA_DEVICE = "cuda"
_VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_CORES_PER_PROCESS = 4
# Upper bound on the worker processes that share one GPU. Each process generates about 1,000 queries per second.
MAX_PROCESSES_PER_GPU = 8
# Estimated GPU memory of one worker process: its CUDA context, the victim, the surrogates and one batch.
_GPU_BYTES_PER_PROCESS = 5 * 2**30


def choose_device(requested_device: str | None) -> str:
    """Return the torch device for the value of `--device`. For None, return cuda if it is available, or else cpu."""
    if requested_device == CPU_DEVICE or (
        requested_device is None and not (shutil.which("nvidia-smi") and find_spec("torch"))
    ):
        return CPU_DEVICE
    require_modules("torch", "torch")
    import torch

    if requested_device is None:
        return _CUDA_DEVICE if torch.cuda.is_available() else CPU_DEVICE
    try:
        torch.zeros(1, device=requested_device).cpu()
    except Exception as error:  # torch raises a different exception type for each backend
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"--device {requested_device} is not available: {reason}") from error
    return requested_device


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on a device.

    Only torch's CUDA allocator has an exception type for this. The driver, cuBLAS, cuDNN and MPS are recognised by
    their messages.
    """
    message = f"{type(error).__name__} {error}"
    return any(
        marker in message for marker in ("OutOfMemoryError", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    )


def choose_process_count(device: str, core_count: int) -> int:
    """Return the default number of worker processes: enough that query generation does not limit throughput."""
    if not device.startswith(_CUDA_DEVICE):
        return max(core_count // _CORES_PER_PROCESS, 1)
    return max(min(core_count - 1, len(_assign_gpu_indices(device))), 1)


def build_worker_environments(device: str, worker_count: int) -> list[dict[str, str]]:
    """Return each worker's environment variables. GPUs are assigned round-robin, unless `device` has an index."""
    gpu_indices = _assign_gpu_indices(device) if device == _CUDA_DEVICE else []
    if not gpu_indices:
        return [{}] * worker_count
    visible_gpus = os.environ.get(_VISIBLE_GPUS_VARIABLE)
    gpu_ids = [
        visible_gpus.split(",")[gpu_index].strip() if visible_gpus else str(gpu_index) for gpu_index in gpu_indices
    ]
    return [{_VISIBLE_GPUS_VARIABLE: gpu_id} for gpu_id in itertools.islice(itertools.cycle(gpu_ids), worker_count)]


def _assign_gpu_indices(device: str) -> list[int]:
    """Return one GPU index for each worker process that fits in free GPU memory, in round-robin order."""
    import torch

    requested_index = torch.device(device).index
    gpu_indices = range(torch.cuda.device_count()) if requested_index is None else [requested_index]
    process_capacities = dict.fromkeys(gpu_indices, 0)
    for gpu_index in gpu_indices:
        with contextlib.suppress(RuntimeError):  # the GPU has too little free memory to create a context
            process_capacities[gpu_index] = torch.cuda.mem_get_info(gpu_index)[0] // _GPU_BYTES_PER_PROCESS
    return [
        gpu_index
        for round_index in range(MAX_PROCESSES_PER_GPU)
        for gpu_index in gpu_indices
        if round_index < process_capacities[gpu_index]
    ]
