"""Local refinement: a random search that adds small patches to an existing perturbation."""

import math

import numpy as np

from blindprobe.arrays import Array, normalize_l2
from blindprobe.attacks.auto.objectives import Objective
from blindprobe.attacks.auto.patterns import REFERENCE_SIDE, TexturePattern, sample_pattern_families
from blindprobe.attacks.auto.perturbation import Perturbation, Window, make_window
from blindprobe.attacks.common.bandit_sampler import BanditSampler
from blindprobe.attacks.protocol import Search

# Patch parameters, each sampled by a `BanditSampler` whose reward is the improvement of the objective.
_SIDE_FRACTIONS = (0.035, 0.06, 0.1, 0.17, 0.28)  # patch sides, as fractions of the image's side
# On an image smaller than REFERENCE_SIDE, _SIDE_FRACTIONS are multiplied by (REFERENCE_SIDE / side) to this power.
_SIDE_SCALE_EXPONENT = 0.3
_AMPLITUDE_FACTORS = (0.3, 0.6, 1.2, 2.4)
_POSITIONS_PER_SIDE = 7
_POSITION_REWARD_DECAY, _POSITION_REWARD_EXPONENT = 0.999, 1.5
_ATTENUATION_FAMILY: list[TexturePattern] = []  # sentinel family: the patch attenuates the existing perturbation

# A rejected patch may be retried with the opposite sign if it worsened the objective by more than this fraction of the
# mean absolute improvement.
_MIN_RELATIVE_REGRESSION = 0.7
_MAGNITUDE_AVERAGING_RATE = 0.05
_NEW_PATCH, _NEGATED_PATCH = 0, 1

# Patch magnitudes, before multiplication by one of _AMPLITUDE_FACTORS.
_ATTENUATION_FRACTION = 0.35
_PERIOD_JITTER = 0.2  # standard deviation of the log period
_MIN_AMPLITUDE_FRACTION = 0.35  # linf: minimum amplitude as a fraction of the radius; applies far above eps
# l2: after n queries, the patch's fraction of the perturbation's norm is _INITIAL_NORM_FRACTION / sqrt(1 + n /
# _NORM_DECAY_QUERIES) + _MIN_NORM_FRACTION.
_INITIAL_NORM_FRACTION, _NORM_DECAY_QUERIES, _MIN_NORM_FRACTION = 0.13, 100, 0.005


def refine_locally(objective: Objective, rng: np.random.Generator) -> Search:
    """Random search in which bandits sample each patch's position, size, amplitude and pattern.

    The reward is the improvement of `objective`. A patch that worsened it by a large amount may be retried with the
    opposite sign; another bandit decides this by comparing the rewards of retries and of new patches.
    """
    perturbation, shape = objective.perturbation, objective.problem.shape
    family_sampler = BanditSampler([_ATTENUATION_FAMILY, *sample_pattern_families(objective.problem.image, rng)])
    side_sampler = BanditSampler(_SIDE_FRACTIONS)
    amplitude_sampler = BanditSampler(_AMPLITUDE_FACTORS)
    position_sampler = BanditSampler(
        list(np.ndindex(_POSITIONS_PER_SIDE, _POSITIONS_PER_SIDE)), _POSITION_REWARD_DECAY, _POSITION_REWARD_EXPONENT
    )
    retry_sampler = BanditSampler((_NEW_PATCH, _NEGATED_PATCH))
    side_scale = max(REFERENCE_SIDE / math.sqrt(shape[0] * shape[1]), 1) ** _SIDE_SCALE_EXPONENT
    mean_absolute_improvement = 0.0
    while True:
        side_fraction = side_sampler.sample_choice(rng) * side_scale
        center = (position_sampler.sample_choice(rng) + rng.random(2)) / _POSITIONS_PER_SIDE
        window = make_window(shape, side_fraction, center)
        delta = perturbation.read_delta(window)
        patch = _sample_patch(perturbation, window, delta, family_sampler.sample_choice(rng), rng) * np.float32(
            amplitude_sampler.sample_choice(rng)
        )
        perturbation.write_delta(window, delta + patch)
        result = yield from objective.evaluate_edit()
        improvement = result.accepted_improvement
        retry_sampler.record_reward(improvement, arm=_NEW_PATCH)

        mean_absolute_improvement += _MAGNITUDE_AVERAGING_RATE * (abs(result.improvement) - mean_absolute_improvement)
        is_regression = not result.is_accepted and (
            not result.is_exact or -result.improvement > _MIN_RELATIVE_REGRESSION * mean_absolute_improvement
        )
        if is_regression and retry_sampler.sample_choice(rng) == _NEGATED_PATCH:
            perturbation.write_delta(window, delta - patch)
            result = yield from objective.evaluate_edit()
            retry_sampler.record_reward(result.accepted_improvement, arm=_NEGATED_PATCH)
            improvement = result.accepted_improvement / 2  # reward per edit: the patch and its negation
        for sampler in (family_sampler, side_sampler, amplitude_sampler, position_sampler):
            sampler.record_reward(improvement)


def _sample_patch(
    perturbation: Perturbation, window: Window, delta: Array, family: list[TexturePattern], rng: np.random.Generator
) -> Array:
    """Return an unscaled patch from `family`, to add to `delta`, the perturbation inside `window`."""
    if family is _ATTENUATION_FAMILY:
        return delta * np.float32(-_ATTENUATION_FRACTION)
    problem, radius = perturbation.problem, perturbation.radius
    pattern = _sample_pattern(family, rng)
    if problem.metric.is_per_pixel:
        amplitude = min(radius, max(perturbation.ball_radius, _MIN_AMPLITUDE_FRACTION * radius))
        # An amplitude of twice the radius can move a value from -radius to +radius.
        return pattern.render_window(window, should_binarize=True) * np.float32(2 * amplitude)
    height, width = delta.shape[:2]
    tapered_pattern = (
        pattern.render_window(window, should_binarize=False)
        * np.outer(_build_sine_window(height), _build_sine_window(width))[..., None]
    )
    norm_fraction = _INITIAL_NORM_FRACTION / math.sqrt(1 + problem.log.spent / _NORM_DECAY_QUERIES) + _MIN_NORM_FRACTION
    return normalize_l2(tapered_pattern) * (norm_fraction * radius * math.sqrt(problem.pixels.size))


def _sample_pattern(family: list[TexturePattern], rng: np.random.Generator) -> TexturePattern:
    """Return a random member of `family`. Stripes get a new period, orientation and phase."""
    pattern = family[rng.integers(len(family))]
    if not pattern.is_striped:
        return pattern
    period = pattern.period * math.exp(_PERIOD_JITTER * rng.standard_normal())
    return TexturePattern(pattern.color, period=period, angle=rng.random() * math.pi, phase=rng.random() * 2 * math.pi)


def _build_sine_window(size: int) -> Array:
    """Return half a period of a sine, without its zero endpoints."""
    return np.sin(np.linspace(0, math.pi, size + 2, dtype=np.float32)[1:-1])
