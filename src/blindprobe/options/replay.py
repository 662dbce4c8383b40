"""The options of a replay. The threat model is read from the replayed run."""

from dataclasses import dataclass

from blindprobe.options.spending import GateOptions, SpendingOptions
from blindprobe.options.victim import VictimOptions


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(GateOptions, SpendingOptions, VictimOptions):
    pass
