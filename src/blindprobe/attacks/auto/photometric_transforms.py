"""Photometric transforms within the eps ball: brightness, blur, sharpening, contrast and tints.

They rarely succeed against a neural network. They do succeed against simple detectors, where a search designed for
networks is slow to find them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.auto.objectives import LossObjective, Objective
from blindprobe.attacks.auto.patterns import BLUE, GREEN, RED, Color
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps, ask
from blindprobe.threat.goal import MISSING_LABEL_LOSS

_BLUR_SIGMA = 1.0  # standard deviation of the Gaussian blur, in pixels
_AMPLIFICATION_FACTOR = 64  # gain of sharpening and of increased contrast; large enough that only eps limits them
_MIN_DELTA = 0.5 / MAX_LEVEL
# A negated tint is queried only if the tint increased the loss by at least this fraction of the clean margin.
_MIN_TINT_PROGRESS = 0.25

# Parameters of the radius search under --eps min.
_MAX_RADIUS = 64.0  # in 8-bit levels
_RADIUS_LIMIT_FRACTION = 0.9  # later transforms are tried at this fraction of the smallest adversarial radius
_RELATIVE_TOLERANCE = 0.02  # bisection tolerance, as a fraction of the radius
_MAX_BISECTION_STEPS = 12


@dataclass(frozen=True, eq=False)
class _Transform:
    name: str
    delta: Array  # perturbation before projection into the ball, for pixels in [0, 1]
    tint: Color | None = None


def try_photometric_transforms(problem: Problem) -> Steps[Objective | None]:
    """Query each transform once, projected into the ball. Return the one with the largest loss decrease, if any.

    Under `--eps min`, the radius of each adversarial transform is bisected instead, and the result is None.
    """
    if problem.threat.ball.is_minimizing:
        yield from _find_smallest_transform(problem)
        return None
    best_objective: Objective | None = None
    best_decrease = 0.0
    skipped_tints: set[Color] = set()
    for transform, perturbation in _iter_perturbations(problem):
        if transform.tint in skipped_tints:
            continue
        problem.log.method = transform.name
        perturbation.radius = min(perturbation.radius, perturbation.ball_radius)
        outcome = yield from ask(perturbation.render_image(perturbation.radius))
        loss_decrease = problem.clean.loss - outcome.loss
        if not problem.threat.access.has_scores or not 0 < abs(loss_decrease) < MISSING_LABEL_LOSS / 2:
            continue  # no measurable change of the loss
        # The negated tint should change the loss by about -loss_decrease, so skip it unless that is a large decrease.
        # If this estimate is wrong, the block texture search still tries every tint.
        if transform.tint and -loss_decrease < _MIN_TINT_PROGRESS * problem.goal.get_remaining_margin(problem.clean):
            skipped_tints.add(_negate_color(transform.tint))
        if loss_decrease > best_decrease and perturbation.radius == perturbation.ball_radius:
            best_objective, best_decrease = LossObjective(perturbation, outcome), loss_decrease
    return best_objective


def _iter_transforms(image: Array) -> Iterator[_Transform]:
    yield _Transform("brighter", np.ones_like(image))
    yield _Transform("darker", -np.ones_like(image))
    detail = image - gaussian_filter(image, _BLUR_SIGMA, axes=(0, 1))
    yield _Transform("blur", -detail)
    yield _Transform("sharpening", _AMPLIFICATION_FACTOR * detail)
    contrast = image - image.mean()
    yield _Transform("less contrast", -contrast)
    yield _Transform("more contrast", _AMPLIFICATION_FACTOR * contrast)
    if image.shape[2] == len(RED):
        for color in (RED, GREEN, BLUE):
            for tint in (color, _negate_color(color)):
                yield _Transform("tint", np.array(tint, np.float32), tint)


def _negate_color(color: Color) -> Color:
    return tuple(-sign for sign in color)


def _iter_perturbations(problem: Problem) -> Iterator[tuple[_Transform, Perturbation]]:
    """Yield each transform that changes this image, with its perturbation before projection into the ball."""
    rng = np.random.default_rng(problem.run_seed)  # only for dithering; leaves the searches' RNG untouched
    for transform in _iter_transforms(problem.image):
        transformed_image = problem.image + transform.delta
        if abs(transformed_image.clip(0, 1) - problem.image).max() >= _MIN_DELTA:
            perturbation = Perturbation.create(problem, rng)
            perturbation.reset_to_image(transformed_image)
            yield transform, perturbation


def _find_smallest_transform(problem: Problem) -> Steps[None]:
    max_radius = _MAX_RADIUS
    for transform, perturbation in _iter_perturbations(problem):
        radius = min(perturbation.radius, max_radius)
        if perturbation.has_integer_radius:
            radius = math.floor(radius)
        if radius == 0:
            continue
        problem.log.method = transform.name
        outcome = yield from ask(perturbation.render_image(radius))
        if problem.is_confidently_adversarial(outcome):
            min_radius = yield from _bisect_radius(perturbation, radius)
            max_radius = _RADIUS_LIMIT_FRACTION * min_radius


def _bisect_radius(perturbation: Perturbation, adversarial_radius: float) -> Steps[float]:
    """Return the smallest radius found to be adversarial, given that `adversarial_radius` is."""
    benign_radius = 0.0
    for _ in range(_MAX_BISECTION_STEPS):
        midpoint_radius = (adversarial_radius + benign_radius) / 2
        if perturbation.has_integer_radius:
            midpoint_radius = math.floor(midpoint_radius)
        if (
            midpoint_radius == benign_radius
            or adversarial_radius - benign_radius <= _RELATIVE_TOLERANCE * adversarial_radius
        ):
            break
        outcome = yield from ask(perturbation.render_image(midpoint_radius))
        if perturbation.problem.is_confidently_adversarial(outcome):
            adversarial_radius = midpoint_radius
        else:
            benign_radius = midpoint_radius
    return adversarial_radius
