"""The simple black-box attack, SimBA."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL
from blindprobe.attacks.common.base_attacks import SpaceAttack
from blindprobe.attacks.common.random_walk import GreedyRandomWalk
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search
from blindprobe.threat.model import ThreatModel

_PUBLISHED_ALPHA = 0.2
# Step sizes on 8-bit pixels.
_LINF_PEAK_FRACTION = 0.4  # the step's largest absolute value, as a fraction of eps
_L2_STEP_FRACTION = 0.06  # the step's l2 norm, as a fraction of eps
_MIN_PEAK_LEVELS = 0.68  # lower bound on the step's largest absolute value, in 8-bit levels


@dataclass(frozen=True)
class Simba(SpaceAttack):
    """Coordinate descent over an orthonormal basis b, from low to high frequencies, at one or two queries per step.

    With L = log p_label (or -log p_target), accept x - alpha b if L decreases, and otherwise x + alpha b if it does.

    The authors' code has no l2 bound; here every candidate is projected. Their batched code queries both signs and
    counts one query if the first succeeds; here the second is queried only after the first has failed.

    On 8-bit pixels alpha is proportional to eps, and passes over the basis repeat for as long as they lower the loss.
    """

    space: str = "dct"
    alpha: float | None = None  # step size; 0.2 on float pixels

    paper = "Guo et al. 2019, Simple Black-box Adversarial Attacks"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("alpha")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        return {} if threat.pixels.is_quantized else {"alpha": _PUBLISHED_ALPHA}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        space = self.make_search_space(problem, problem.image.size if self.space == "dct" else None)
        alpha = self.resolve_parameters(problem.threat).alpha
        walk = GreedyRandomWalk(problem, lambda outcome: outcome.log_loss)
        while True:
            has_improved = False
            for index in space.get_row_order(rng):
                move = space.get_row(index)
                move *= alpha or _compute_quantized_alpha(problem, peak=float(np.abs(move).max()))
                loss_decrease = yield from walk.try_move(-move)
                if loss_decrease <= 0:
                    loss_decrease = yield from walk.try_move(move)
                is_effective = loss_decrease > 0
                problem.log.record_step(is_effective)
                has_improved |= is_effective
            if not (has_improved and problem.is_quantized):
                return "every basis image has been tried"


def _compute_quantized_alpha(problem: Problem, peak: float) -> float:
    """Return a step proportional to eps, large enough that the basis image's `peak` value survives quantization."""
    alpha = _LINF_PEAK_FRACTION * problem.eps / peak if problem.metric.is_per_pixel else _L2_STEP_FRACTION * problem.eps
    return max(alpha, _MIN_PEAK_LEVELS / MAX_LEVEL / peak)
