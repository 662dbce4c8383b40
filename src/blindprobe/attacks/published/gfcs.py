"""GFCS (gradient first, coimage second): a score-based attack that steps along surrogate gradients."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from blindprobe.arrays import Array, normalize_l2
from blindprobe.attacks.common.label_mapping import (
    NO_SHARED_CLASSES_REASON,
    LabelMapper,
    select_mappers_with_victim_classes,
)
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search, ask, run_in_background
from blindprobe.threat.goal import Outcome


@dataclass(frozen=True)
class Gfcs(Attack):
    """Try each surrogate's loss gradient first, and random directions in the span of its logit gradients second.

    With g the next surrogate's unit gradient of f_c - f_y, where c is the model's runner-up class (targeted: of log
    p_t), query project(x + step * g), then project(x - step * g), and accept the first that lowers the loss. Once every
    surrogate has failed at x, g is the gradient of w . f on a random surrogate, with w uniform in [-1, 1].
    """

    paper = "Lord et al. 2022, Attacking deep networks with surrogate-based adversarial black-box methods is easy"
    needs = Needs(norms=("l2",), goals=("untargeted", "targeted"), surrogates=True)

    step: float = 2.0

    def __post_init__(self) -> None:
        self.require(self.step > 0, f"step must be above 0, not {self.step}")

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        mappers = yield from select_mappers_with_victim_classes(problem)
        if not mappers:
            return NO_SHARED_CLASSES_REASON
        x, current_outcome = problem.image, problem.clean
        untried_indices = rng.permutation(len(mappers)).tolist()  # surrogates not yet tried at this x
        while True:
            if untried_indices:
                mapper = mappers[untried_indices.pop()]
                output_gradient = functools.partial(_compute_goal_output_gradient, mapper, problem, current_outcome)
            else:
                mapper = mappers[rng.integers(len(mappers))]
                output_gradient = functools.partial(_sample_output_gradient, rng)
            gradient = yield from run_in_background(
                functools.partial(mapper.surrogate.compute_gradient, x, output_gradient)
            )
            direction = normalize_l2(gradient)
            for sign in (1, -1):
                candidate = problem.project(x + sign * self.step * direction)
                outcome = yield from ask(candidate)
                if outcome.loss < current_outcome.loss:
                    x, current_outcome = candidate, outcome
                    untried_indices = rng.permutation(len(mappers)).tolist()
                    break


def _compute_goal_output_gradient(
    mapper: LabelMapper, problem: Problem, current_outcome: Outcome, features: Array, logits: Array
) -> tuple[Array, Array]:
    goal_mask = mapper.build_class_mask(problem.goal.labels)
    if problem.is_targeted:
        return np.zeros_like(features), goal_mask - softmax(logits)
    visible = current_outcome.visible
    runner_up_index = visible.find_runner_up(visible.find_indices(problem.goal.labels))
    runner_ups = [] if runner_up_index is None else [visible.labels[runner_up_index]]
    return np.zeros_like(features), mapper.build_class_mask(runner_ups) - goal_mask


def _sample_output_gradient(rng: np.random.Generator, features: Array, logits: Array) -> tuple[Array, Array]:
    return np.zeros_like(features), rng.uniform(-1, 1, len(logits))
