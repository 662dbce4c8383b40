"""Diagnostic queries that test whether the victim is nearly linear, and whether its scores are falsified."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blindprobe.arrays import Array, compute_l2_norm, to_unit_range
from blindprobe.attacks.auto.margins import MarginExtractor, has_visible_loss
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps, ask
from blindprobe.threat.goal import Outcome

# A probe whose absolute margin is below this fraction of the clean margin shows that the margin is continuous.
_ZERO_MARGIN_FRACTION = 0.15
_PROBES_PER_DIRECTION = 3
_INITIAL_REVERSE_SCALE = 6.0
# Bounds on the ratio between successive perturbation scales, until a probe is adversarial.
_SCALE_GROWTH_RANGE = (1.3, 3.0)
_BISECTION_STEPS = 4
# The margin is considered continuous if bisection reduces its difference across the bracket to below this fraction of
# the initial difference.
_MIN_JUMP_FRACTION = 0.3
_SPLIT_FRACTION_RANGE = (0.3, 0.7)  # bounds on a bisection probe's position, as fractions of the bracket width


def is_nearly_linear(problem: Problem, image: Array, outcome: Outcome, max_even_ratio: float) -> Steps[bool]:
    """Query the negation of the perturbation in `image`, and return whether the margins change in the opposite way.

    An adversarially trained network passes this test. An undefended one responds to texture energy, which is equal for
    both signs. `max_even_ratio` bounds the even component of the margin changes, relative to the odd component.
    """
    reverse_outcome = yield from ask((2 * problem.image - to_unit_range(image)).clip(0, 1))
    if not (has_visible_loss(outcome) and has_visible_loss(reverse_outcome)):
        return False
    extractor = MarginExtractor(problem)
    forward_change, reverse_change = extractor.extract_margins([outcome, reverse_outcome]) - extractor.extract_margins(
        [problem.clean]
    )
    return compute_l2_norm(forward_change + reverse_change) < max_even_ratio * compute_l2_norm(
        forward_change - reverse_change
    )


class _Probe(NamedTuple):
    scale: float
    margin: float
    is_adversarial: bool


def are_scores_falsified(
    problem: Problem, render_scaled_image: Callable[[float], Array], outcome: Outcome
) -> Steps[bool]:
    """Scale a perturbation until it is adversarial, and bisect to test whether the margin jumps at the boundary.

    A genuine margin passes through 0 there. Falsified scores preserve the label order, so their margin must be
    discontinuous. `render_scaled_image(scale)` returns the image with the perturbation multiplied by `scale`, and
    `outcome` is the outcome at scale 1.
    """
    clean_margin = problem.clean.margin

    def query_probe(scale: float) -> Steps[_Probe | None]:
        """Query the perturbation at `scale`. Return None if the margin is near 0 or the response has no loss."""
        probe_outcome = yield from ask(render_scaled_image(scale))
        if not has_visible_loss(probe_outcome) or abs(probe_outcome.margin) < _ZERO_MARGIN_FRACTION * clean_margin:
            return None
        return _Probe(scale, probe_outcome.margin, probe_outcome.met)

    clean_probe = _Probe(0.0, clean_margin, False)
    inner_probe, outer_probe = clean_probe, _Probe(1.0, outcome.margin, outcome.met)
    for probe_index in range(2 * _PROBES_PER_DIRECTION):
        if outer_probe.is_adversarial:
            break
        # Falsified scores may have reversed the gradient, so try the negated perturbation.
        if probe_index == _PROBES_PER_DIRECTION:
            inner_probe, scale = clean_probe, -_INITIAL_REVERSE_SCALE
        else:
            inner_probe, scale = (
                outer_probe,
                outer_probe.scale
                * float(
                    np.clip(_estimate_zero_crossing(inner_probe, outer_probe) / outer_probe.scale, *_SCALE_GROWTH_RANGE)
                ),
            )
        new_probe = yield from query_probe(scale)
        if new_probe is None:
            return False
        outer_probe = new_probe
    if not outer_probe.is_adversarial:
        return False

    initial_jump = inner_probe.margin - outer_probe.margin
    for _ in range(_BISECTION_STEPS):
        bracket_width = outer_probe.scale - inner_probe.scale
        split_fraction = float(
            np.clip(
                (_estimate_zero_crossing(inner_probe, outer_probe) - inner_probe.scale) / bracket_width,
                *_SPLIT_FRACTION_RANGE,
            )
        )
        new_probe = yield from query_probe(inner_probe.scale + split_fraction * bracket_width)
        if new_probe is None:
            return False
        inner_probe, outer_probe = (inner_probe, new_probe) if new_probe.is_adversarial else (new_probe, outer_probe)
        if inner_probe.margin - outer_probe.margin < _MIN_JUMP_FRACTION * initial_jump:
            return False
    return True


def _estimate_zero_crossing(inner_probe: _Probe, outer_probe: _Probe) -> float:
    """Return the scale at which the line through two probes reaches 0, or infinity if the margin does not fall."""
    margin_decrease = inner_probe.margin - outer_probe.margin
    if margin_decrease <= 0:
        return math.copysign(math.inf, outer_probe.scale)
    return inner_probe.scale + (outer_probe.scale - inner_probe.scale) * inner_probe.margin / margin_decrease
