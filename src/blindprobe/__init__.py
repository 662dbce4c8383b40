"""Black-box robustness audits of image classifiers: the queries and cost needed to find adversarial examples."""

import importlib
import os
from typing import TYPE_CHECKING

from blindprobe.errors import BlindprobeError, UsageError
from blindprobe.hub import limit_hub_timeouts

if TYPE_CHECKING:
    from blindprobe.attacks.problem import Problem
    from blindprobe.attacks.protocol import Attack, Needs, Search, StartUse, ask
    from blindprobe.auditing.api import audit, replay
    from blindprobe.report.api import Results, compare
    from blindprobe.sweeping.api import sweep

# Disable ONNX Runtime's telemetry in the process that loads the user's model. Workers inherit the setting.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Called at import time, because a py:FILE:NAME victim may also load a model from the Hugging Face Hub.
limit_hub_timeouts()

__version__ = "0.3.0"
__all__ = [
    "Attack",
    "BlindprobeError",
    "Needs",
    "Problem",
    "Results",
    "Search",
    "StartUse",
    "UsageError",
    "ask",
    "audit",
    "compare",
    "replay",
    "sweep",
]

# Exports are imported lazily, so that `blindprobe --help` does not import NumPy.
_MODULES_BY_EXPORT = {
    "Attack": "attacks.protocol",
    "Needs": "attacks.protocol",
    "Problem": "attacks.problem",
    "Results": "report.api",
    "Search": "attacks.protocol",
    "StartUse": "attacks.protocol",
    "compare": "report.api",
    "replay": "auditing.api",
    "sweep": "sweeping.api",
    "ask": "attacks.protocol",
    "audit": "auditing.api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'blindprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"blindprobe.{_MODULES_BY_EXPORT[name]}"), name)
