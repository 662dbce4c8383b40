"""The partial-information attack of Ilyas et al."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_unit_range
from blindprobe.attacks.common.base_attacks import NesAttack
from blindprobe.attacks.common.dither import Dither
from blindprobe.attacks.common.gradient_estimation import (
    LossQuery,
    MomentumDescent,
    estimate_gradient,
    query_log_losses,
)
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Needs, Search, ask
from blindprobe.threat.goal import Outcome
from blindprobe.threat.model import ThreatModel

ParameterValues = Mapping[str, object]
_COMMON_DEFAULTS = {"lr": 0.01, "min_lr": 1e-3, "momentum": 0.9, "rest": 0}
PAPER_PRESET = _COMMON_DEFAULTS | {
    "n": 50,
    "sigma": 1e-3,
    "window": 0,
    "eps0": 0.5,
    "delta": 1e-3,
    "regrow": 1e-3,
    "caution": 1.0,
}
CODE_PRESET = _COMMON_DEFAULTS | {
    "n": 100,
    "sigma": 1e-5,
    "window": 20,
    "eps0": 1.0,
    "delta": 0.5,
    "regrow": 0.1,
    "caution": 2.0,
}
QUANTIZED_OVERRIDES = {"n": 50, "momentum": 0.7, "min_lr": 0.002, "regrow": 0.01, "caution": 2.0}
_MIN_RADIUS_DECREMENT = 0.002
_SPECTRUM_DIVISOR = 15  # on 8-bit pixels, probes use the lowest 1/15 of the frequencies
_MIN_ROW_COUNT = 1500
_MAX_UNLISTED_FRACTION = 0.1  # shrinking pauses if a larger fraction of the probes does not list the target class
# Loss penalty for a probe whose response omits the target class, in standard deviations of the known losses.
_PENALTY_SIGMAS = 8


@dataclass(frozen=True)
class PartialInfo(NesAttack):
    """Project an image of the target class towards the clean image, while that class stays in the top k.

    Each step estimates the gradient g with NES, from the probes that list the target class. With e the current radius,
    it then queries

        x' = x - lr sign g, clipped to the radius e - s

    halving first lr and then the radius decrement s, until the target class is listed at x'. Then x <- x' and e <- e -
    s / caution. The radius shrinks only when `tau` and `rest` allow it. Only the target class's score is read, so
    scores need not sum to 1, the number of listed labels may vary, and no other label need be known.

    The paper's Algorithm 2 steps in the wrong direction, omits the sign and lets e fall below eps; this follows the
    authors' code. `preset=paper` uses the paper's Table 2, and the code only for values that the table omits.

    On 8-bit pixels the probes have a root mean square of two levels, and lie in the lowest 1/15 of the spectrum. The
    radius shrinks only while they list the target class, a criterion that is independent of the score scale. A probe
    that does not list it is penalised in g, and after a failed step the gradient is estimated again.
    """

    space: str | None = None  # default: pixels, or dct on 8-bit pixels
    preset: str = "code"  # code or paper
    eps0: float | None = None  # initial radius
    delta: float | None = None  # initial radius decrement
    regrow: float | None = None  # lower bound on the first radius decrement tried after an accepted decrement
    caution: float | None = None  # the radius decreases by the accepted decrement divided by this
    tau: float | None = None  # shrink the radius only while the probes' mean loss is below this
    rest: int | None = None  # steps without shrinking after too many probes did not list the target class

    needs = Needs(start=True, norms=("linf",), goals=("targeted",))
    presets: ClassVar[Mapping[str, ParameterValues]] = {"code": CODE_PRESET | {"tau": 0.2}, "paper": PAPER_PRESET}
    quantized_overrides: ClassVar[ParameterValues] = QUANTIZED_OVERRIDES | {
        "sigma": 2 / MAX_LEVEL,
        "tau": None,
        "rest": 10,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_one_of("preset", self.presets)
        self.require_positive("eps0", "delta", "regrow", "tau")
        self.require(self.caution is None or self.caution >= 1, f"caution must be at least 1, not {self.caution}")
        self.require((self.rest or 0) >= 0, f"rest must be at least 0, not {self.rest}")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        is_quantized = threat.pixels.is_quantized
        space = "dct" if is_quantized or self.m else "pixels"
        return {"space": space, **self.presets[self.preset], **(self.quantized_overrides if is_quantized else {})}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        assert problem.start is not None
        parameters = self.resolve_parameters(problem.threat)
        row_count = None if self.space else max(problem.image.size // _SPECTRUM_DIVISOR, _MIN_ROW_COUNT)
        space = self.make_search_space(problem, row_count)
        descent = MomentumDescent(parameters.lr, parameters.min_lr, parameters.momentum, parameters.window)
        query_losses = self.make_loss_query(problem, rng)
        projector = _LinfProjector(problem, rng)

        x, radius = problem.start, problem.distance(problem.start)
        if parameters.eps0 < radius:
            projected_image = projector.clip(x, parameters.eps0)
            outcome = yield from ask(projected_image)
            if self.is_target_listed(problem, outcome):
                x, radius = projected_image, parameters.eps0

        initial_decrement = parameters.delta
        penalty = 0.0
        cooldown_steps = 0
        while True:
            gradient, losses = yield from estimate_gradient(
                problem, x, space, rng, parameters.n, parameters.sigma, query_losses, penalty
            )
            if problem.is_quantized:
                penalty = _update_penalty(losses, penalty)
            loss = descent.update_velocity(gradient, losses)
            cooldown_steps = parameters.rest if np.isnan(losses).mean() > _MAX_UNLISTED_FRACTION else cooldown_steps - 1
            can_shrink = loss < (parameters.tau or np.inf) and cooldown_steps <= 0
            decrements = (
                list(_iter_halvings(initial_decrement, _MIN_RADIUS_DECREMENT))
                if can_shrink and radius > problem.eps
                else []
            )
            descent_direction = -np.sign(descent.velocity)
            for decrement, lr in itertools.product([*decrements, 0.0], _iter_halvings(descent.lr, parameters.min_lr)):
                candidate = projector.clip(x + lr * descent_direction, radius - decrement)
                outcome = yield from ask(candidate)
                if self.is_target_listed(problem, outcome):
                    x = candidate
                    radius = max(radius - decrement / parameters.caution, problem.eps)
                    if decrement:
                        initial_decrement = max(decrement, parameters.regrow)
                        descent.recent_losses = []  # losses at the previous radius are not comparable
                    break
            else:
                if not problem.is_quantized:
                    return "even the smallest step removes the target class from the response"
            problem.log.notes["radius"] = radius

    def make_loss_query(self, problem: Problem, rng: np.random.Generator) -> LossQuery:
        """Return the function that queries probes and returns their losses."""
        return query_log_losses

    def is_target_listed(self, problem: Problem, outcome: Outcome) -> bool:
        return outcome.rank is not None


class _LinfProjector:
    """Projects onto linf balls of any radius around the clean image."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem = problem
        self.dither = Dither(rng.random(problem.shape, dtype=np.float32))

    def clip(self, image: Array, radius: float) -> Array:
        problem = self.problem
        if radius <= problem.eps:
            return problem.project(image)
        bound = to_unit_range(self.dither.round_levels(radius * MAX_LEVEL)) if problem.is_quantized else radius
        return image.clip(problem.image - bound, problem.image + bound).clip(0, 1)


def _update_penalty(losses: Array, previous_penalty: float) -> float:
    """Return the loss penalty for unlisted probes. It is unchanged while the known losses have zero variance."""
    loss_std = float(np.ma.masked_invalid(losses).std() or 0)
    return _PENALTY_SIGMAS * loss_std or previous_penalty or 1.0


def _iter_halvings(initial_value: float, min_value: float) -> Iterator[float]:
    """Yield `initial_value`, then its successive halves down to `min_value`."""
    yield initial_value
    size = initial_value / 2
    while size >= min_value:
        yield size
        size /= 2
