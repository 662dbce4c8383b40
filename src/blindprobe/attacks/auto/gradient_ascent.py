"""Projected gradient ascent on the surrogates. Perturbations and radii are in 8-bit levels, as in `Perturbation`."""

from collections.abc import Sequence

import numpy as np

from blindprobe.arrays import Array, normalize_l2
from blindprobe.attacks.auto.ensemble import SurrogateEnsemble
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.common.label_mapping import LabelMapper
from blindprobe.attacks.protocol import Steps, ask, run_in_background
from blindprobe.threat.goal import Outcome

_L2_STEP = 0.35  # l2 norm of one step, as a fraction of the radius
_MAX_AVERAGE_DECAY = 0.92  # upper bound on the decay factor of the perturbation's running average
_WARM_UP_STEPS = 5  # the decay of the running average reaches 0.5 after this many steps
_AVERAGE_SCALE = 2.0  # multiplies the running average before projection, because averaging reduces its norm


class GradientAscent:
    """Momentum ascent in which each step follows one surrogate's gradient.

    The step is proportional to the gradient, because its sign alone discards most of the information. With large
    steps the iterates oscillate, so the queried perturbation is their running average, scaled to the ball's surface.
    """

    def __init__(self, ensemble: SurrogateEnsemble, radius: float, delta: Array) -> None:
        self.ensemble, self.radius, self.delta = ensemble, radius, delta
        self.augmentation_count = 1  # augmented copies of the image per step
        self._norm = ensemble.problem.metric
        self._momentum = np.zeros_like(delta)
        self._average_delta = delta
        self._step_count = 0

    def advance_and_query(self, perturbation: Perturbation, gradient_count: int) -> Steps[Outcome]:
        """Compute `gradient_count` gradients, store the result in `perturbation`, and query it."""
        ensemble = self.ensemble
        delta = yield from run_in_background(
            lambda: self.run_steps(ensemble.select_members(gradient_count // self.augmentation_count))
        )
        perturbation.radius = self.radius
        perturbation.replace_delta(delta)
        ensemble.record_contribution(ensemble.members)
        outcome = yield from ask(perturbation.render_image(self.radius))
        ensemble.record_outcome(outcome)
        return outcome

    def run_steps(self, members: Sequence[LabelMapper]) -> Array:
        """Take one step per entry of `members`, and return the perturbation to query. Slow: it runs the surrogates."""
        ensemble = self.ensemble
        for member in members:
            self._momentum *= ensemble.schedule.momentum
            self._momentum += ensemble.compute_direction(member, self.delta, self.augmentation_count)
            self.delta = self._project_onto_ball(self.delta + self._compute_step())
            self._step_count += 1
            decay = min(self._step_count / (self._step_count + _WARM_UP_STEPS), _MAX_AVERAGE_DECAY)
            self._average_delta = decay * self._average_delta + (1 - decay) * self.delta
        return self._project_onto_ball(_AVERAGE_SCALE * self._average_delta)

    def _compute_step(self) -> Array:
        if self._norm.is_per_pixel:
            step = self.ensemble.schedule.linf_step * self.radius
            return self._momentum * np.float32(step / (abs(self._momentum).mean() or 1))
        return _L2_STEP * self._scale_to_radius(self._momentum)

    def _project_onto_ball(self, delta: Array) -> Array:
        """Project `delta` onto the ball. In l2 a shorter perturbation is scaled up to the surface too."""
        return self._norm.within(delta, self.radius) if self._norm.is_per_pixel else self._scale_to_radius(delta)

    def _scale_to_radius(self, direction: Array) -> Array:
        return self.radius * self._norm.compute_size_of_ones(direction.size) * normalize_l2(direction)
