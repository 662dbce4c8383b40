"""Enforce IEEE float32 on a GPU. By default cuDNN uses TF32, which makes scores depend on the batch size.

torch's precision flags are process-wide, so they are set while any caller is inside the context, and restored when the
last one exits. torch has a legacy and a new API for them. Reading a legacy flag raises once it disagrees with a new
one, so `torch.backends.cudnn.flags` cannot be used.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class _BackendFlag:
    getter: Callable[[], Any]
    setter: Callable[[Any], None]
    required_value: object

    @classmethod
    def from_backend_path(cls, path: str, required_value: object) -> _BackendFlag:
        owner_path, _, name = path.rpartition(".")
        return cls(
            lambda: operator.attrgetter(path)(torch.backends),
            lambda value: setattr(operator.attrgetter(owner_path)(torch.backends), name, value),
            required_value,
        )

    def get_value(self) -> object:
        """Return the flag's value, or None if this torch version lacks it or the program uses the other API."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return self.getter()
        return None


# The legacy flags come first, because setting them also sets the new ones.
_BACKEND_FLAGS = (
    _BackendFlag.from_backend_path("cudnn.benchmark", False),  # benchmarking selects kernels by timing
    _BackendFlag.from_backend_path("cudnn.deterministic", True),
    _BackendFlag.from_backend_path("cudnn.allow_tf32", False),
    _BackendFlag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    *(
        _BackendFlag.from_backend_path(f"{operation}.fp32_precision", "ieee")
        for operation in ("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul")
    ),
)


class _FullPrecision:
    def __init__(self) -> None:
        self._lock, self._caller_count = threading.Lock(), 0
        self._saved_values: dict[_BackendFlag, object] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._caller_count:
                self._saved_values = {flag: flag.get_value() for flag in _BACKEND_FLAGS if flag.get_value() is not None}
                _set_flags({flag: flag.required_value for flag in self._saved_values})
            self._caller_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if not self._caller_count:
                    _set_flags(self._saved_values)


def _set_flags(values: dict[_BackendFlag, object]) -> None:
    for flag, value in values.items():
        if flag.get_value() != value:
            flag.setter(value)


use_full_precision = _FullPrecision()
