"""Bandits with time and data priors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, compute_l2_norm, normalize_l2
from blindprobe.attacks.common.base_attacks import PUBLISHED_EPS, SpaceAttack
from blindprobe.attacks.common.gradient_estimation import query_antithetic_pairs, query_log_losses, take_descent_step
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Needs, Search, Steps, ask
from blindprobe.threat.model import ThreatModel

PUBLISHED_PARAMETERS = {
    "linf": {"phi": 0.1, "lr": 0.01, "kappa": 1.0, "prior_lr": 100.0},
    "l2": {"phi": 0.01, "lr": 0.5, "kappa": 0.01, "prior_lr": 0.1},
}
_PRIOR_TRANSFORMS: dict[str, Callable[[Array], Array]] = {"linf": np.tanh, "l2": lambda accumulator: accumulator}


@dataclass(frozen=True)
class Bandits(SpaceAttack):
    """Maintain a prior v on the descent direction, and update it with two probes per step.

    With U the subspace's expansion, L = log p_label (or -log p_target) and xi ~ N(0, kappa^2 I / m):

        G = [L(x + phi unit(U(v - xi))) - L(x + phi unit(U(v + xi)))] xi / (phi kappa)
        v <- tanh(artanh v + prior_lr G) in linf, v + prior_lr G in l2
        x <- project(x + lr sign Uv), or project(x + lr unit(Uv)) in l2

    `space=tiles` is Bandits-TD and `space=pixels` is Bandits-T. The authors' code reports two queries per step and
    omits the third, which tests x.

    The two probes differ by much less than one 8-bit level. On 8-bit pixels, the same directional derivative is
    therefore measured between two images at `sigma` on either side of x, and lr is proportional to eps.
    """

    space: str = "tiles"
    phi: float | None = None  # l2 norm of a probe
    lr: float | None = None
    kappa: float | None = None  # l2 norm of the exploration noise
    prior_lr: float | None = None
    sigma: float | None = None  # root mean square of the enlarged probe on 8-bit pixels

    needs = Needs(norms=tuple(PUBLISHED_PARAMETERS))
    paper = "Ilyas et al. 2019, Prior Convictions: Black-Box Adversarial Attacks with Bandits and Priors"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("phi", "lr", "kappa", "prior_lr", "sigma")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        ball = threat.ball
        values = PUBLISHED_PARAMETERS[ball.norm]
        if not threat.pixels.is_quantized:
            return values
        return values | {"sigma": 1 / MAX_LEVEL, "lr": values["lr"] * ball.eps / PUBLISHED_EPS[ball.norm]}

    def step_cost(self, threat: ThreatModel) -> int:
        return 3

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        parameters, space = self.resolve_parameters(problem.threat), self.make_search_space(problem)
        x, loss = problem.image, problem.clean.log_loss
        accumulator = np.zeros(space.size, np.float32)  # the sum of prior_lr G: v in l2, and artanh v in linf
        # Uv: the prior v, expanded to the image's shape.
        prior = np.zeros_like(x)
        while True:
            xi = rng.standard_normal(space.size, dtype=np.float32) * (parameters.kappa / math.sqrt(space.size))
            exploration = space.expand_coefficients(xi)
            plus_probe = _scale_to_length(prior + exploration, parameters.phi)
            minus_probe = _scale_to_length(prior - exploration, parameters.phi)
            loss_difference = yield from _measure_loss_difference(problem, x, plus_probe, minus_probe, parameters.sigma)
            accumulator += xi * (parameters.prior_lr * loss_difference / (parameters.phi * parameters.kappa))
            prior = space.expand_coefficients(_PRIOR_TRANSFORMS[problem.norm](accumulator))
            x = take_descent_step(problem, x, -prior, parameters.lr)
            outcome = yield from ask(problem.project(x))
            problem.log.record_step(outcome.log_loss < loss)
            loss = outcome.log_loss


def _scale_to_length(vector: Array, new_length: float) -> Array:
    return vector * (new_length / (compute_l2_norm(vector) or 1.0))


def _measure_loss_difference(
    problem: Problem, x: Array, first_probe: Array, second_probe: Array, sigma: float | None
) -> Steps[float]:
    """Return L(x + second_probe) - L(x + first_probe), or 0 if a loss is unknown.

    If `sigma` is given, the difference is measured with probes of that root mean square, and rescaled.
    """
    if sigma is None:
        losses = yield from query_log_losses(np.stack([x + first_probe, x + second_probe]))
        scale = 1.0
    else:
        difference = first_probe - second_probe
        probe_norm = sigma * math.sqrt(x.size)
        (losses,) = yield from query_antithetic_pairs(problem, x, (normalize_l2(difference) * probe_norm)[None])
        scale = compute_l2_norm(difference) / (2 * probe_norm)
    return float(np.nan_to_num(losses[1] - losses[0])) * scale
