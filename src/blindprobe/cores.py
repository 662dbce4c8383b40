"""Detect the number of CPU cores available to this process."""

import math
import os
from pathlib import Path

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """Return the number of cores in the process's CPU affinity, limited by the cgroup's CPU quota."""
    core_count = os.process_cpu_count() or 1
    quota, period = _CPU_QUOTA_PATH.read_text().split() if _CPU_QUOTA_PATH.exists() else ("max", "")
    return core_count if quota == "max" else min(core_count, math.ceil(int(quota) / int(period)))
