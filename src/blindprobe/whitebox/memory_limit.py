"""Bound the memory that autograd holds between a forward and a backward pass."""

from typing import Any

import torch

MAX_ACTIVATION_BYTES = 4 * 2**30


def limit_activation_memory() -> Any:
    """Return a context manager that raises `torch.OutOfMemoryError` once saved activations exceed the limit.

    On a CPU, the operating system would otherwise kill the process instead of failing an allocation.
    """
    # The byte size of each saved storage, keyed by its address so that views of one storage are counted once.
    storage_sizes: dict[int, int] = {}

    def count_activation(tensor: Any) -> Any:
        if tensor.grad_fn is not None:  # skip model weights, which are allocated even without autograd
            storage = tensor.untyped_storage()
            storage_sizes[storage.data_ptr()] = storage.nbytes()
            if sum(storage_sizes.values()) > MAX_ACTIVATION_BYTES:
                raise torch.OutOfMemoryError(
                    f"the backward pass needs more than the limit of {MAX_ACTIVATION_BYTES / 2**30:g} GiB of "
                    "activations on a CPU; use a smaller input size or a GPU"
                )
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(count_activation, lambda tensor: tensor)
