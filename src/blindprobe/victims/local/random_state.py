"""The state of the global random generators of Python, NumPy and, where it is imported, torch."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator

import numpy as np


def get_random_state() -> bytes:
    torch = sys.modules.get("torch")
    return pickle.dumps((random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()))


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
