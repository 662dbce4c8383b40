"""The projection and probability-driven black-box attack (PPBA) of Li et al., and its uniform variant PRBA."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.common.base_attacks import SpaceAttack
from blindprobe.attacks.common.random_walk import GreedyRandomWalk
from blindprobe.attacks.common.spaces import SearchSpace
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search
from blindprobe.threat.model import ThreatModel

_RHO = 0.01  # default step size on float pixels
_RHO_BY_GOAL = {"evict": 0.1}

# Step sizes on 8-bit pixels. A size in levels is the step's root mean square.
_LINF_STEPS_PER_EPS, _LINF_MIN_LEVELS = 6, 0.5
_L2_STEPS_PER_EPS, _L2_MIN_INITIAL_LEVELS, _L2_MIN_LEVELS = 10, 0.28, 0.15
_L2_MAX_GROWTH = 2.5
_LOG_RHO_INCREASE, _LOG_RHO_DECREASE = 0.07, -0.03


class MoveCounts:
    """For each coordinate, how often the moves -1, 0 and +1 were in a step that lowered the loss, or did not.

    These are the effective and ineffective counts of the paper's equations 9 and 10.
    """

    def __init__(self, size: int) -> None:
        self.effective_counts = np.ones((3, size), np.float32)
        self.ineffective_counts = np.ones((3, size), np.float32)

    def sample_moves(self, rng: np.random.Generator) -> Array:
        """Return a move of -1, 0 or +1 for each coordinate, sampled in proportion to its effective rate."""
        minus_rate, zero_rate, plus_rate = self.effective_counts / (self.effective_counts + self.ineffective_counts)
        threshold = rng.random(len(minus_rate), dtype=np.float32) * (minus_rate + zero_rate + plus_rate)
        moves: Array = np.subtract(threshold >= minus_rate + zero_rate, threshold < minus_rate, dtype=np.float32)
        return moves

    def record_moves(self, moves: Array, is_effective: bool) -> None:
        counts = self.effective_counts if is_effective else self.ineffective_counts
        counts += moves == np.array([[-1], [0], [1]], np.float32)


class _QuantizedStepSize:
    """The step size rho on 8-bit pixels, where quantization would remove most of the paper's step.

    In linf the step's root mean square is eps / 6. In l2 no constant works well: the step starts at eps / 10, and
    adapts so that 30% of the steps do not increase the loss.
    """

    def __init__(self, problem: Problem, space: SearchSpace) -> None:
        rho_per_length = 1 / math.sqrt(space.size * 2 / 3)  # on average, 2/3 of the coordinates of a step are nonzero
        # Value of rho at which a step has a root mean square of one 8-bit level.
        rho_per_level = rho_per_length * math.sqrt(space.image_size) / MAX_LEVEL
        if problem.metric.is_per_pixel:
            levels = max(problem.eps * MAX_LEVEL / _LINF_STEPS_PER_EPS, _LINF_MIN_LEVELS)
            self.rho = self._min_rho = self._max_rho = levels * rho_per_level
        else:
            self.rho = max(rho_per_length * problem.eps / _L2_STEPS_PER_EPS, _L2_MIN_INITIAL_LEVELS * rho_per_level)
            self._min_rho = _L2_MIN_LEVELS * rho_per_level
            self._max_rho = _L2_MAX_GROWTH * self.rho

    def adapt_rho(self, loss_decrease: float) -> None:
        factor = math.exp(_LOG_RHO_INCREASE if loss_decrease >= 0 else _LOG_RHO_DECREASE)
        self.rho = min(max(self.rho * factor, self._min_rho), self._max_rho)


@dataclass(frozen=True)
class Ppba(SpaceAttack):
    """A random walk on the low-frequency coefficients z of the perturbation A^T z, with learned move probabilities.

    Sample each v_j from {-1, 0, +1} in proportion to e / (e + i), its counts of effective and ineffective steps. Query
    z + rho v, scaled into the l2 ball or with its pixels clipped to the linf ball, and accept it if the margin
    decreases. For eviction from a top-k response, the loss is the highest remaining score of the labels to evict.

    The authors' ImageNet script never increments e, which `preset=code` reproduces. Their margin masks the true label's
    logit with 0, which is wrong for negative logits; here that logit is excluded. On 8-bit pixels, rho is derived from
    eps.
    """

    space: str = "dct"
    preset: str = "paper"  # paper or code
    rho: float | None = None  # step size: 0.01 on float pixels (0.1 for eviction); derived from eps on 8-bit pixels

    paper = "Li et al. 2020, Projection & Probability-Driven Black-Box Attack"
    is_adaptive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_one_of("preset", ("paper", "code"))
        self.require_positive("rho")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        if threat.pixels.is_quantized:
            return {}
        return {"rho": _RHO_BY_GOAL.get(threat.goal.kind, _RHO)}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        space = self.make_search_space(problem)
        rho = self.resolve_parameters(problem.threat).rho
        quantized_step_size = _QuantizedStepSize(problem, space)
        walk = GreedyRandomWalk(problem, lambda outcome: outcome.margin)
        counts = MoveCounts(space.size)
        while True:
            moves = counts.sample_moves(rng)
            loss_decrease = yield from walk.try_move(
                space.expand_coefficients((rho or quantized_step_size.rho) * moves)
            )
            is_effective = loss_decrease > 0
            problem.log.record_step(is_effective)
            quantized_step_size.adapt_rho(loss_decrease)
            if self.is_adaptive and not (is_effective and self.preset == "code"):
                counts.record_moves(moves, is_effective)


@dataclass(frozen=True)
class Prba(Ppba):
    """PPBA with uniform move probabilities."""

    is_adaptive = False
