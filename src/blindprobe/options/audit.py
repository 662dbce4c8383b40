"""The options of an audit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from blindprobe.options.base import POSITIVE_RANGE, Options, SingleValue, assign_group
from blindprobe.options.data import DataOptions
from blindprobe.options.spending import GateOptions, SpendingOptions
from blindprobe.options.victim import VictimOptions

_SINGLE_TARGET_CLASS = SingleValue(
    "to accept any of several classes for every image, write target='a|b'; for one class per image, pass a manifest "
    "or a data frame with a target column"
)


@dataclass(frozen=True, kw_only=True)
class ThreatOptions(Options, heading="Threat model"):
    attack: tuple[str, ...] = ("auto",)
    """NAME[:key=value,...] or py:FILE:NAME. Repeatable; `blindprobe attacks` lists them."""
    goal: Annotated[str | None, assign_group("Basics")] = None
    """untargeted, targeted, evict:K, below:S or unflag. Default: untargeted, but evict:1 for a multi-label service."""
    threshold: Annotated[str | None, Parameter(allow_leading_hyphen=True), assign_group("Response parsing")] = None
    """For a multi-label model or a content filter: the decision threshold of the scores, as T or NAME=T,..."""
    target: Annotated[str | None, _SINGLE_TARGET_CLASS] = None
    """The target class, for a targeted run without a target column. Separate alternatives as a|b."""
    starts: Path | None = None
    """Initial images of the target classes, where there is no start column; or positive controls of another class."""
    access: str | None = None
    """Restrict each response to scores, top-K, label (hard-label) or labels-K. Default: the complete response."""
    min_score: float | None = None
    """Hide the labels whose score is below this value."""
    norm: str = "linf"
    """The norm of the perturbation: linf or l2."""
    eps: Annotated[str | None, assign_group("Basics")] = None
    """Epsilon, the perturbation bound for pixels in [0, 1]; or min to minimise it. Default: 8/255, and 5 for l2."""
    budget: Annotated[int, POSITIVE_RANGE, assign_group("Basics")] = 2000
    """The query budget per image and attack. It may be increased when a run resumes."""
    pixels: str = "8bit"
    """The pixel format of the queries: 8bit, float or jpeg:Q."""
    surrogates: str | None = None
    """Surrogate models for auto: default, imagenet, none, or a list of timm names, hf:NAME and py:FILE:NAME."""
    ceiling: Literal["on", "off"] = "on"
    """After the default attack on a local model, run a white-box attack (APGD) on the images with the status held."""
    seed: int = 0
    """The random seed. The same seed gives the same result."""
    limit: Annotated[int | None, POSITIVE_RANGE, assign_group("Basics")] = None
    """Audit a seeded, class-stratified sample of this many images. It may be increased when a run resumes."""


@dataclass(frozen=True, kw_only=True)
class ScaleOptions(Options, heading="Speed"):
    processes: Annotated[int | None, POSITIVE_RANGE] = None
    """The number of attack processes. Default: one per four cores, up to 8 per GPU, and one per Ray CPU."""
    ray: str | None = None
    """Distribute the images over a Ray cluster: its address, or local to start one."""
    max_time: str | None = None
    """Stop cleanly after this duration, such as 90s, 15m or 2h. The same command resumes the run."""


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ScaleOptions, GateOptions, SpendingOptions, VictimOptions, DataOptions, ThreatOptions):
    pass
