"""Image arrays have the shape (H, W, C) or (N, H, W, C), and are uint8 in [0, 255] or float32 in [0, 1]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_LEVEL = 255


def to_unit_range(pixels: Array) -> Array:
    """Return `pixels` as float32 in [0, 1]."""
    if pixels.dtype == np.uint8:
        return np.divide(pixels, MAX_LEVEL, dtype=np.float32)
    return pixels.astype(np.float32, copy=False)


def to_uint8(pixels: Array) -> Array:
    """Return `pixels` as uint8, rounded to the nearest level."""
    if pixels.dtype == np.uint8:
        return pixels
    levels: Array = np.multiply(pixels, MAX_LEVEL, dtype=np.float32)
    np.rint(levels, out=levels)
    return levels.clip(0, MAX_LEVEL, out=levels).astype(np.uint8)


def compute_l2_norm(vector: Array) -> float:
    """Return the l2 norm of the flattened `vector`."""
    flat_vector = vector.ravel()
    return math.sqrt(flat_vector @ flat_vector)


def normalize_l2(vector: Array) -> Array:
    """Return `vector` scaled to an l2 norm of 1. A zero vector is returned unchanged."""
    return vector / (compute_l2_norm(vector) or 1.0)
