"""Natural evolution strategies: the query-limited attack of Ilyas et al."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL
from blindprobe.attacks.common.base_attacks import PUBLISHED_EPS, NesAttack
from blindprobe.attacks.common.gradient_estimation import MomentumDescent, estimate_gradient, take_descent_step
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Needs, Search, ask
from blindprobe.threat.model import ThreatModel

_CODE_DEFAULTS = {"n": 50, "sigma": 1e-3, "lr": 0.01, "min_lr": 5e-5, "momentum": 0.9, "window": 5}
_BASELINE_DEFAULTS = {"phi": 0.1, "min_lr": 5e-5, "momentum": 0.0, "window": 0}
PRESETS = {
    "code": {"linf": _CODE_DEFAULTS, "l2": _CODE_DEFAULTS | {"lr": 0.3}},
    "paper": {"linf": _CODE_DEFAULTS | {"window": 0}, "l2": _CODE_DEFAULTS | {"lr": 0.3, "window": 0}},
    "baseline": {"linf": _BASELINE_DEFAULTS | {"n": 100, "lr": 0.01}, "l2": _BASELINE_DEFAULTS | {"n": 10, "lr": 0.3}},
}
_DEFAULT_PRESET = {"linf": "code", "l2": "baseline"}


@dataclass(frozen=True)
class Nes(NesAttack):
    """Projected gradient descent on a gradient that is estimated from n antithetic Gaussian probes.

    With L = -log p_target, or log p_label, and n / 2 noise samples u from the subspace:

        g <- momentum g + (1 - momentum) sum [L(x + sigma u) - L(x - sigma u)] u / (n sigma)
        x <- project(x - lr sign g), or project(x - lr g / |g|) in l2

    The paper's step lowers p_target, and its Algorithm 1 uses 2n queries; this follows the authors' code in both
    respects. Only the code halves lr on a plateau, which `preset=paper` disables. `preset=baseline` is the NES that Li
    et al. compare with. It has no momentum, and is the default in l2, for which Ilyas et al. give no settings.

    On 8-bit pixels a probe has a root mean square of one level, and lr is proportional to eps.
    """

    preset: str | None = None  # code, paper or baseline
    phi: float | None = None  # l2 norm of a probe; an alternative to sigma

    needs = Needs(norms=tuple(_DEFAULT_PRESET))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_one_of("preset", PRESETS)
        self.require_positive("phi")
        self.require(not (self.sigma and self.phi), f"set only one of sigma={self.sigma} and phi={self.phi}")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        norm = threat.ball.norm
        preset = self.preset or _DEFAULT_PRESET[norm]
        values = dict(PRESETS[preset][norm])
        if threat.pixels.is_quantized:
            values.pop("phi", None)
            values |= {"sigma": 1 / MAX_LEVEL, "lr": values["lr"] * threat.ball.eps / PUBLISHED_EPS[norm]}
        if self.sigma or self.phi:
            values = {name: value for name, value in values.items() if name not in ("sigma", "phi")}
        return {"preset": preset, **values}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        parameters, space = self.resolve_parameters(problem.threat), self.make_search_space(problem)
        sigma = parameters.sigma or parameters.phi / math.sqrt(space.image_size)
        descent = MomentumDescent(parameters.lr, parameters.min_lr, parameters.momentum, parameters.window)
        x, loss = problem.image, problem.clean.log_loss
        while True:
            gradient, probe_losses = yield from estimate_gradient(problem, x, space, rng, parameters.n, sigma)
            descent.update_velocity(gradient, probe_losses)
            x = take_descent_step(problem, x, descent.velocity, descent.lr)
            outcome = yield from ask(problem.project(x))
            problem.log.record_step(outcome.log_loss < loss)
            loss = outcome.log_loss
