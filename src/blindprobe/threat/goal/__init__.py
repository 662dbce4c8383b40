"""Attack goals. A goal defines the success criterion and the losses that all attacks share.

To add a goal, subclass `Goal` in a new module of this package. The subclass is registered under its `kind`.
"""

import importlib
import pkgutil

from blindprobe.threat.goal.base import MISSING_LABEL_LOSS, Goal, GoalSpec, Outcome

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["MISSING_LABEL_LOSS", "Goal", "GoalSpec", "Outcome"]
