"""Auto-PGD on one image, as a generator without I/O: it yields (image, loss) and receives an `Evaluation`.

Croce and Hein 2020, Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse Parameter-free Attacks.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array
from blindprobe.whitebox.loss import Loss
from blindprobe.whitebox.region import FeasibleRegion

_UPDATE_WEIGHT = 0.75  # the paper's alpha; the momentum term has the weight 1 - alpha
# The paper's rho: the step size is halved if a smaller fraction of the steps since the last checkpoint lowered the
# loss.
_MIN_IMPROVING_STEP_FRACTION = 0.75
# The initial interval between checkpoints, its decrement and its lower bound, in percent of the step count.
_FIRST_PERIOD_PERCENT, _PERIOD_DECREASE_PERCENT, _MIN_PERIOD_PERCENT = 22, 3, 6


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of a forward and a backward pass on one image."""

    scores: Array  # the model's unmodified output
    logits: Array  # the class logits, or the class log-odds if `Loss.uses_log_odds`
    loss: float
    gradient: Array  # the gradient of the loss with respect to the pixels
    is_gradient_finite: bool  # if False, the non-finite entries of `gradient` were replaced by 0


type GradientCoroutine[T] = Generator[tuple[Array, Loss], Evaluation, T]


def run_apgd(region: FeasibleRegion, loss: Loss, step_count: int, delta: Array) -> GradientCoroutine[Evaluation]:
    """Run the paper's Algorithm 1 from the perturbation `delta`. Return the evaluation with the lowest loss.

    With P the projection, and eta at first 2 eps:

        z <- P(x - eta steepest(gradient))
        x <- P(x + alpha (z - x) + (1 - alpha) (x - previous x))

    At a checkpoint, eta is halved and x is reset to the lowest-loss iterate if the fraction of steps since the last
    checkpoint that lowered the loss is below rho, or if neither eta nor the best loss has changed. Unlike the paper,
    this takes each gradient at the valid image nearest to x, so an adversarial example needs no further quantisation.
    """
    step_size, checkpoints = 2 * region.radius, _compute_checkpoints(step_count)
    evaluation = yield region.apply_perturbation(delta), loss
    best_evaluation, best_delta, previous_delta = evaluation, delta, delta
    last_checkpoint, checkpoint_loss, is_step_halved, improving_step_count = 0, best_evaluation.loss, False, 0
    for step in range(1, step_count + 1):
        next_delta = region.project_perturbation(
            delta - step_size * region.compute_steepest_direction(evaluation.gradient)
        )
        if step > 1:
            next_delta = region.project_perturbation(_apply_momentum(previous_delta, delta, next_delta))
        previous_delta, previous_loss, delta = delta, evaluation.loss, next_delta
        evaluation = yield region.apply_perturbation(delta), loss
        improving_step_count += evaluation.loss < previous_loss
        if evaluation.loss < best_evaluation.loss:
            best_evaluation, best_delta = evaluation, delta
        if step in checkpoints:
            is_oscillating = improving_step_count < _MIN_IMPROVING_STEP_FRACTION * (step - last_checkpoint)
            is_stalled = not is_step_halved and best_evaluation.loss == checkpoint_loss
            is_step_halved = is_oscillating or is_stalled
            if is_step_halved:
                step_size, evaluation, delta = step_size / 2, best_evaluation, best_delta
            last_checkpoint, checkpoint_loss, improving_step_count = step, best_evaluation.loss, 0
    return best_evaluation


def _apply_momentum(previous_delta: Array, current_delta: Array, next_delta: Array) -> Array:
    return np.asarray(
        current_delta
        + _UPDATE_WEIGHT * (next_delta - current_delta)
        + (1 - _UPDATE_WEIGHT) * (current_delta - previous_delta)
    )


def _compute_checkpoints(step_count: int) -> set[int]:
    checkpoints = set()
    progress_percent = period_percent = _FIRST_PERIOD_PERCENT
    while progress_percent < 100:
        checkpoints.add(math.ceil(progress_percent * step_count / 100))
        period_percent = max(period_percent - _PERIOD_DECREASE_PERCENT, _MIN_PERIOD_PERCENT)
        progress_percent += period_percent
    return checkpoints
