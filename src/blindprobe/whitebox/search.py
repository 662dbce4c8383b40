"""The schedule of APGD runs for one image.

AutoAttack runs 100 steps on each of ten losses. A few steps already show which losses can succeed, so here each loss
gets a short run, and longer runs go only to losses whose margin is small or still decreasing.
"""

from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array
from blindprobe.threat.ball import Ball
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.whitebox.apgd import GradientCoroutine, run_apgd
from blindprobe.whitebox.loss import Loss
from blindprobe.whitebox.region import FeasibleRegion

MAX_TARGET_CLASSES = 9  # as in AutoAttack
CROSS_ENTROPY_STEP_COUNT = 5  # the number of APGD steps in the initial cross-entropy run
TARGETED_STEP_COUNT = 2 * MAX_TARGET_CLASSES  # the total APGD steps of the initial targeted runs
_RELATIVE_TEMPERATURE = 0.05  # the temperature of the targeted losses, as a fraction of the clean margin


@dataclass(frozen=True)
class _RestartRound:
    """One round of random restarts, on the losses with the smallest remaining fraction of the clean margin."""

    step_count: int
    max_runs: int
    max_margin_fraction: float
    decrease_factor: float

    def should_restart(self, progress: _LossProgress) -> bool:
        """Return whether the remaining margin is below `max_margin_fraction` or a multiple of its last decrease."""
        threshold = max(self.max_margin_fraction, self.decrease_factor * progress.last_margin_decrease)
        return progress.remaining_margin_fraction < threshold


RESTART_ROUNDS = (
    _RestartRound(12, 4, max_margin_fraction=0.3, decrease_factor=0),
    _RestartRound(30, 3, max_margin_fraction=0.08, decrease_factor=1),
    _RestartRound(100, 2, max_margin_fraction=0.025, decrease_factor=3),
)


@dataclass
class _LossProgress:
    loss: Loss
    clean_margin: float
    remaining_margin_fraction: float = 1.0  # the smallest margin so far, as a fraction of `clean_margin`
    last_margin_decrease: float = 0.0  # the decrease of `remaining_margin_fraction` in the last run

    def run_attack(self, region: FeasibleRegion, step_count: int, delta: Array) -> GradientCoroutine[None]:
        best_evaluation = yield from run_apgd(region, self.loss, step_count, delta)
        remaining_margin_fraction = min(
            self.loss.compute_margin(best_evaluation.logits) / self.clean_margin, self.remaining_margin_fraction
        )
        self.remaining_margin_fraction, self.last_margin_decrease = (
            remaining_margin_fraction,
            self.remaining_margin_fraction - remaining_margin_fraction,
        )


def search_image(
    clean_image: Array, objective: RankingObjective, ball: Ball, rng: np.random.Generator
) -> GradientCoroutine[None]:
    """Yield the iterates of all APGD runs on `clean_image`. The caller stops at the first adversarial example."""
    region, cross_entropy = FeasibleRegion(clean_image, ball), Loss(objective)
    logits = (yield clean_image, cross_entropy).logits

    def track_loss(loss: Loss) -> _LossProgress:
        return _LossProgress(loss, abs(loss.compute_margin(logits)) or 1.0)

    initial_progress = track_loss(cross_entropy)
    yield from initial_progress.run_attack(region, CROSS_ENTROPY_STEP_COUNT, region.make_zero_perturbation())
    temperature = _RELATIVE_TEMPERATURE * initial_progress.clean_margin
    targeted_losses = cross_entropy.make_targeted_losses(logits, MAX_TARGET_CLASSES, temperature)
    targeted_progress = list(map(track_loss, targeted_losses))
    for progress in targeted_progress:
        yield from progress.run_attack(
            region, TARGETED_STEP_COUNT // len(targeted_progress), region.make_zero_perturbation()
        )

    candidates = [initial_progress, *targeted_progress]
    for round_index, restart_round in enumerate(RESTART_ROUNDS):
        sorted_candidates = sorted(candidates, key=lambda progress: progress.remaining_margin_fraction)
        candidates = [progress for progress in sorted_candidates if restart_round.should_restart(progress)]
        candidates = candidates[: restart_round.max_runs]
        # Restart at least one loss, because the initial runs have too few steps to be evidence of robustness.
        if round_index == 0:
            candidates = candidates or sorted_candidates[:1]
        for progress in candidates:
            yield from progress.run_attack(region, restart_round.step_count, region.sample_perturbation(rng))
