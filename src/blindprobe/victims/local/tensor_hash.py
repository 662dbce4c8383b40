"""Hash a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash


def hash_tensors(tensors: Mapping[str, Any]) -> str:
    """Return a hexadecimal hash of the names, shapes and values of `tensors`, independent of their device."""
    digest = xxhash.xxh3_128()
    for name, value in tensors.items():
        digest.update(ascii((name, getattr(value, "shape", None))).encode())
        if isinstance(value, torch.Tensor):
            dense_tensor = value.dequantize() if value.is_quantized else value.detach().cpu().to_dense()
            digest.update(dense_tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(value, tuple):  # the packed weights of a quantised layer
            digest.update(hash_tensors({str(index): element for index, element in enumerate(value)}).encode())
    return digest.hexdigest()
