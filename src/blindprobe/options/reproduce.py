"""The options of `reproduce`. An omitted option takes the paper's value."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blindprobe.options.data import DataOptions
from blindprobe.options.spending import SpendingOptions
from blindprobe.options.victim import VictimOptions


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions(SpendingOptions, VictimOptions, DataOptions, heading="Basics"):
    budget: int | None = None
    """The query budget per image. Default: the paper's budget."""
    eps: str | None = None
    """Epsilon, the perturbation bound, for pixels in [0, 1]. Default: the paper's value."""
    pixels: str | None = None
    """The pixel format of the queries: float, 8bit or jpeg:Q. Default: float, but 8bit for Cloud Vision."""
    target: str | None = None
    """The target class, for a targeted experiment without a target column."""
    starts: Path | None = None
    """Initial images of the target classes, for a targeted experiment without a start column."""
    seed: int = 0
    """The random seed. The same seed gives the same result."""
    preprocess: Literal["published", "none"] = "none"
    """none resizes directly to the input size, as the papers do; published applies the model's resize and crop."""
