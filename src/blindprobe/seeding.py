"""Stable hashes and random generators: equal inputs give equal values, in any process and in any order."""

import json

import numpy as np
import xxhash

from blindprobe.arrays import Array


def derive_key(*parts: object) -> str:
    """Return a 128-bit hexadecimal hash of `parts`, which must be JSON-serialisable."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def create_rng(*parts: object) -> np.random.Generator:
    """Return a random generator that is seeded by `parts`."""
    return np.random.default_rng(int(derive_key(*parts), 16))


def hash_image(image: Array) -> bytes:
    """Return a 16-byte hash of the pixel data and the height of `image`."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(image).data, seed=len(image))
