"""The label-only attack of Ilyas et al."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.common.gradient_estimation import LossQuery, iter_chunk_sizes
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps
from blindprobe.attacks.published.partial_info import (
    CODE_PRESET,
    PAPER_PRESET,
    QUANTIZED_OVERRIDES,
    ParameterValues,
    PartialInfo,
)
from blindprobe.threat.goal import Outcome
from blindprobe.threat.model import ThreatModel

_MAX_K = 5
_TAU = 0.15


@dataclass(frozen=True)
class LabelOnly(PartialInfo):
    """The partial-information attack, with the target class's robustness to noise as a proxy for its score.

    A probe's loss is 1 - S / k. S is the mean of r(x + mu xi) over `draws` samples of xi ~ U[-1, 1], and r is k if the
    target class ranks first, 1 if it ranks k-th, and 0 if it is not in the top k. The paper's r is smaller by one, and
    therefore always 0 at k = 1.

    On 8-bit pixels the probes are large enough to cross the boundary themselves, so one sample is enough. Ranks guide
    the estimate, but x moves only to points where the target class is still first. At lower ranks, its rank changes
    mostly because other labels are reordered.
    """

    draws: int | None = None  # noisy copies of each probe: the paper's m
    mu: float | None = None  # linf norm of the noise
    k: int | None = None  # number of ranks considered; by default the labels in a response, at most 5

    needs = replace(PartialInfo.needs, scores=False)
    presets: ClassVar[Mapping[str, ParameterValues]] = {
        "code": CODE_PRESET | {"sigma": 1e-3, "min_lr": 1e-4, "caution": 4.0, "tau": _TAU, "draws": 50, "mu": 0.002},
        "paper": PAPER_PRESET | {"min_lr": 1e-4, "draws": 50, "mu": 0.001},
    }
    quantized_overrides: ClassVar[ParameterValues] = QUANTIZED_OVERRIDES | {
        "n": 100,
        "sigma": 4 / MAX_LEVEL,
        "momentum": 0.9,
        "draws": 1,
        "mu": 1 / MAX_LEVEL,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("draws", "mu", "k")

    def get_defaults(self, threat: ThreatModel) -> Mapping[str, object]:
        k = self.k or min(threat.access.max_labels or _MAX_K, _MAX_K)
        values = {**super().get_defaults(threat), "k": k}
        if threat.pixels.is_quantized:
            values["tau"] = _TAU / k
        return values

    def step_cost(self, threat: ThreatModel) -> int:
        parameters = self.resolve_parameters(threat)
        return int(parameters.n * parameters.draws) + 1

    def make_loss_query(self, problem: Problem, rng: np.random.Generator) -> LossQuery:
        parameters = self.resolve_parameters(problem.threat)

        def query_proxy_losses(images: Array) -> Steps[Array]:
            source_indices = np.arange(len(images)).repeat(parameters.draws)
            ranks: list[int] = []
            for chunk_size in iter_chunk_sizes(len(source_indices), problem.image.size):
                noisy_images = rng.random((chunk_size, *problem.shape), dtype=np.float32)
                noisy_images -= 0.5
                noisy_images *= 2 * parameters.mu
                noisy_images += images[source_indices[len(ranks) : len(ranks) + chunk_size]]
                outcomes = yield noisy_images
                ranks += [_get_clipped_rank(outcome, parameters.k) for outcome in outcomes]
            losses: Array = np.reshape(ranks, (len(images), parameters.draws)).mean(axis=1) / parameters.k
            return losses

        return query_proxy_losses

    def is_target_listed(self, problem: Problem, outcome: Outcome) -> bool:
        k: int = 1 if problem.is_quantized else self.resolve_parameters(problem.threat).k
        return _get_clipped_rank(outcome, k) < k


def _get_clipped_rank(outcome: Outcome, k: int) -> int:
    """Return the zero-based rank of the target class, or `k` if it is not in the top `k`."""
    return k if outcome.rank is None else min(outcome.rank, k)
