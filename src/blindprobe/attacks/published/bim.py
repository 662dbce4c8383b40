"""The basic iterative method (BIM): a white-box check that a subspace contains adversarial examples."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blindprobe.attacks.common.base_attacks import SpaceAttack
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Needs, Search, ask
from blindprobe.threat.model import ThreatModel

_STEPS_PER_EPS = 20


@dataclass(frozen=True)
class Bim(SpaceAttack):
    """Projected gradient descent on the exact gradient g of log p_label, or of -log p_target, in a subspace A.

        x <- project(x - lr unit(A^T A g)) in l2, or project(x - lr sign(A^T A g)) in linf

    Li et al. publish neither code nor a step size. The default here is eps / 20, with and without their matrix. Each
    step computes one gradient, which does not count as a query, and sends one query to test the result.
    """

    lr: float | None = None

    needs = Needs(gradients=True, goals=("untargeted", "targeted", "below"))
    paper = "Kurakin et al. 2017, Adversarial Examples in the Physical World"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lr")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        return {"lr": threat.ball.eps / _STEPS_PER_EPS}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        assert problem.gradient is not None
        lr, space = self.resolve_parameters(problem.threat).lr, self.make_search_space(problem)
        x, delta = problem.image, np.zeros_like(problem.image)
        while True:
            gradient = space.expand_coefficients(space.compress_image(problem.gradient(x)))
            if not gradient.any():
                return "the gradient is zero"
            delta = problem.metric.within(delta - lr * problem.metric.steepest(gradient), problem.eps)
            x = problem.project(problem.image + delta)
            yield from ask(x)
