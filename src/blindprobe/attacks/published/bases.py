"""BASES: a search over the weights of an ensemble of surrogates."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.common.label_mapping import (
    NO_SHARED_CLASSES_REASON,
    LabelMapper,
    select_mappers_with_victim_classes,
)
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, Needs, Search, ask, run_in_background

_MIN_MARGIN = -200
_STEP_FRACTION = 0.3  # step size, as a fraction of eps


class _Evaluation(NamedTuple):
    margin: float
    weights: Array
    image: Array


@dataclass(frozen=True)
class Bases(Attack):
    """Coordinate search over the weights of a surrogate ensemble.

    The perturbation machine PM(w) takes `steps` projected sign steps of 0.3 eps from the current image, to minimise
    sum_i w_i max(M_i, -200), where M_i is surrogate i's margin. Query PM at equal weights. Then, for each i in turn,
    query PM(w + rate e_i) and PM(w - rate e_i), and move to the better of the two even if it is worse than the current
    point. As in the authors' code, the weights are never normalised and the rate never decays.
    """

    paper = "Cai et al. 2022, Blackbox attacks via surrogate ensemble search"
    needs = Needs(norms=("linf",), goals=("untargeted", "targeted"), surrogates=True)

    steps: int = 10
    rate: float = 0.005

    def __post_init__(self) -> None:
        self.require(
            self.steps > 0 and self.rate > 0, f"steps and rate must be above 0, not {self.steps} and {self.rate}"
        )

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        mappers = yield from select_mappers_with_victim_classes(problem)
        if not mappers:
            return NO_SHARED_CLASSES_REASON
        perturb_image = functools.partial(self._perturb_image, problem, mappers)
        weights = np.full(len(mappers), 1 / len(mappers))
        x = yield from run_in_background(functools.partial(perturb_image, weights, problem.image))
        yield from ask(x)
        axes = itertools.cycle(self.rate * np.eye(len(mappers)))
        unchanged_axis_count = 0  # consecutive axes along which neither direction changed the image
        while unchanged_axis_count < len(mappers):
            axis = next(axes)
            evaluations = []
            for candidate_weights in (weights + axis, weights - axis):
                image = yield from run_in_background(functools.partial(perturb_image, candidate_weights, x))
                outcome = yield from ask(image)
                evaluations.append(_Evaluation(outcome.margin, candidate_weights, image))
            unchanged_axis_count = (
                unchanged_axis_count + 1
                if all(np.array_equal(evaluation.image, x) for evaluation in evaluations)
                else 0
            )
            best_evaluation = min(evaluations, key=lambda evaluation: evaluation.margin)
            weights, x = best_evaluation.weights, best_evaluation.image
        return "no update of the ensemble weights changes the image"

    def _perturb_image(self, problem: Problem, mappers: Sequence[LabelMapper], weights: Array, x: Array) -> Array:
        for _ in range(self.steps):
            descent_direction = sum(
                weight
                * mapper.surrogate.compute_gradient(x, functools.partial(_compute_output_gradient, mapper, problem))
                for weight, mapper in zip(weights.tolist(), mappers, strict=True)
            )
            x = problem.project(x + _STEP_FRACTION * problem.eps * np.sign(descent_direction))
        return x


def _compute_output_gradient(
    mapper: LabelMapper, problem: Problem, features: Array, logits: Array
) -> tuple[Array, Array]:
    """Return the descent direction of the margin between the best goal class and the best other class.

    It is zero once the margin has reached `_MIN_MARGIN`.
    """
    is_goal_class = mapper.build_class_mask(problem.goal.labels) > 0
    sign = 1 if problem.is_targeted else -1
    descent_direction = np.zeros_like(logits)
    descent_direction[np.where(is_goal_class, logits, -np.inf).argmax()] = sign
    descent_direction[np.where(is_goal_class, -np.inf, logits).argmax()] = -sign
    margin = -(descent_direction * logits).sum()
    return np.zeros_like(features), descent_direction if margin > _MIN_MARGIN else np.zeros_like(logits)
