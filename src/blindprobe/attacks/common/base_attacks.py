"""Base classes for attacks whose defaults depend on the threat model.

Float pixels use the published values. 8-bit pixels use larger steps, which survive quantization.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

from blindprobe.attacks.common.spaces import SPACES, SearchSpace, make_space
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack
from blindprobe.threat.model import ThreatModel

PUBLISHED_EPS = {"linf": 0.05, "l2": 5}  # the eps for which Ilyas et al. chose their step sizes


@dataclass(frozen=True)
class SpaceAttack(Attack):
    """An attack that runs in any `SearchSpace`. A parameter that is None takes its value from `get_defaults`."""

    space: str | None = "pixels"  # pixels, tiles, dct or gaussian
    m: int | None = None  # dimension of the subspace; by default it depends on the image size

    def __post_init__(self) -> None:
        self.require_one_of("space", SPACES)
        self.require_positive("m")
        self.require(self.m is None or self.space != "pixels", f"m={self.m} requires a space other than pixels")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        """Return the default parameter values under `threat`."""
        return {}

    def resolve_parameters(self, threat: ThreatModel) -> SimpleNamespace:
        """Return all parameters as attributes, with defaults substituted for None."""
        explicit_values = super().get_parameters(threat)
        defaults = {name: value for name, value in self.get_defaults(threat).items() if explicit_values[name] is None}
        return SimpleNamespace(**explicit_values | defaults)

    def get_parameters(self, threat: ThreatModel) -> dict[str, object]:
        # A parameter that is proportional to eps has no single value under `--eps min`.
        return {
            name: None if value == math.inf else value for name, value in vars(self.resolve_parameters(threat)).items()
        }

    def make_search_space(self, problem: Problem, m: int | None = None) -> SearchSpace:
        """Return the configured subspace and log its dimension. The argument `m` is used if the field `m` is None."""
        space = make_space(self.resolve_parameters(problem.threat).space, problem.shape, self.m or m, problem.run_seed)
        problem.log.notes["m"] = space.size
        return space

    def require_one_of(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        self.require(value is None or value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(value is None or value > 0, f"{name} must be above 0, not {value}")


@dataclass(frozen=True)
class NesAttack(SpaceAttack):
    """Parameters common to the three attacks of Ilyas et al.: NES gradient estimation and momentum descent."""

    n: int | None = None  # probes per step
    sigma: float | None = None  # root mean square of a probe
    lr: float | None = None
    min_lr: float | None = None
    momentum: float | None = None
    window: int | None = None  # lr is halved if the loss rises over this many steps; 0 keeps lr constant

    paper = "Ilyas et al. 2018, Black-box Adversarial Attacks with Limited Queries and Information"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("n", "sigma", "lr", "min_lr")
        self.require(self.n is None or self.n % 2 == 0, f"n must be even, not {self.n}")
        self.require(0 <= (self.momentum or 0) < 1, f"momentum must be at least 0 and below 1, not {self.momentum}")
        self.require((self.window or 0) >= 0, f"window must be at least 0, not {self.window}")

    def step_cost(self, threat: ThreatModel) -> int:
        return int(self.resolve_parameters(threat).n) + 1
