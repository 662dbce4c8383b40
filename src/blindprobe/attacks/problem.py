"""The per-image input of an attack: the clean image, the threat model and the goal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from blindprobe.arrays import Array, to_unit_range
from blindprobe.attacks.surrogate import AttackResources
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import Goal, Outcome
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.norms import RADIUS_SAFETY_FACTOR, Norm, Projection

STEP_BIN_WIDTH = 100
_FLOAT32_SPACING = 1e-7  # approximate spacing of float32 values just below 1
CONFIDENCE_SIGMAS = 3  # noise standard deviations by which a stochastic victim's margin must be negative


@dataclass
class AttackLog:
    """Mutable state that an attack and the engine share during one search."""

    spent: int = 0  # queries used so far; written only by the engine
    method: str = ""
    notes: dict[str, Any] = field(default_factory=dict)  # JSON values, stored with the result row
    # Maps the first query index of each bin to [number of steps that lowered the loss, total number of steps].
    step_counts: dict[int, list[int]] = field(default_factory=dict)

    def record_step(self, is_effective: bool) -> None:
        """Record whether a step lowered the loss, for the step-effective rate metric."""
        counts = self.step_counts.setdefault(max(self.spent - 1, 0) // STEP_BIN_WIDTH * STEP_BIN_WIDTH, [0, 0])
        counts[0] += bool(is_effective)
        counts[1] += 1


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that an attack knows about one image."""

    pixels: Array  # the clean image (H, W, C): uint8, or float32 under `--pixels float`
    threat: ThreatModel
    goal: Goal
    clean: Outcome
    start: Array | None = None  # initial image (float32) that already satisfies a targeted goal
    loss_std: float = 0.0  # standard deviation of the loss over repeated queries of the clean image
    run_seed: int = 0  # seeds random values that all images of the run share
    # White-box access only: maps a float32 image to the gradient of `Outcome.log_loss`.
    gradient: Callable[[Array], Array] | None = None
    resources: AttackResources = field(default_factory=AttackResources)
    log: AttackLog = field(default_factory=AttackLog)
    previous_budgets: Sequence[int] = ()  # budgets before each extension of the run, in ascending order

    @property
    def planned_budget(self) -> int:
        """The query budget on which to base step schedules.

        In an extended run this is the previous budget until that is used up, so that the attack repeats its earlier
        queries and the stored responses can be reused.
        """
        for budget in self.previous_budgets:
            if self.log.spent < budget:
                return budget
        return self.threat.budget

    @cached_property
    def image(self) -> Array:
        """The clean image as float32 in [0, 1]."""
        return to_unit_range(self.pixels)

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width, channel_count = self.pixels.shape
        return height, width, channel_count

    @property
    def is_quantized(self) -> bool:
        """Whether candidates are rounded to 8-bit levels before they are sent."""
        return self.threat.pixels.is_quantized

    @property
    def norm(self) -> str:
        return self.threat.ball.norm

    @property
    def metric(self) -> Norm:
        """The `Norm` object; `norm` is its name."""
        return self.threat.ball.metric

    @property
    def is_targeted(self) -> bool:
        return self.threat.goal.is_targeted

    @cached_property
    def eps(self) -> float:
        """The usable radius: a multiple of 1/255 for linf on 8-bit pixels, and 0 under `--eps min`."""
        ball = self.threat.ball
        if ball.is_minimizing:
            return 0.0
        if not self.is_quantized:
            return ball.eps * RADIUS_SAFETY_FACTOR - _FLOAT32_SPACING
        return self.metric.quantize_radius(ball.eps)

    def project(self, image: Array) -> Array:
        """Return the float32 image nearest to `image` that is still inside the eps ball after quantization."""
        return self._projection(image)

    def distance(self, image: Array) -> float:
        """Return the distance from the clean image to `image` after quantization."""
        return self.threat.ball.compute_distance(self.threat.pixels.convert_images(image), self.pixels)

    def is_confidently_adversarial(self, outcome: Outcome) -> bool:
        """Return whether `outcome` meets the goal and, if scores are visible, by a margin above the victim's noise."""
        return outcome.met and (
            not self.threat.access.has_scores or outcome.margin <= -CONFIDENCE_SIGMAS * self.loss_std
        )

    def with_eps(self, eps: float) -> Problem:
        """Return a copy with radius `eps` that shares this problem's `log`."""
        return replace(self, threat=replace(self.threat, ball=Ball(self.norm, eps)))

    @cached_property
    def _projection(self) -> Projection:
        ball = self.threat.ball
        return self.metric.create_projection(self.pixels, ball.eps if ball.is_minimizing else self.eps)
