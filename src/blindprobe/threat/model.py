"""The threat model of a run, with its parsing, serialisation and description."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from blindprobe.errors import UsageError
from blindprobe.formatting import format_count
from blindprobe.options.audit import ThreatOptions
from blindprobe.responses.access import Access
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale
from blindprobe.serialization import from_dict, to_dict
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.pixel_format import PixelFormat


@dataclass(frozen=True)
class ThreatModel:
    ball: Ball
    access: Access = field(default_factory=Access)  # the victim's access level, restricted by `access_limit`
    goal: GoalSpec = field(default_factory=GoalSpec)
    pixels: PixelFormat = field(default_factory=PixelFormat)
    budget: int = 2000  # queries per image and attack
    access_limit: Access = field(default_factory=Access)  # from `--access` and `--min-score`
    is_stochastic: bool = False  # the victim's responses to the same image vary
    has_gradients: bool = False  # the victim is a local torch model
    has_surrogates: bool = False  # surrogate models are available to the attacks

    @classmethod
    def from_options(cls, options: ThreatOptions) -> ThreatModel:
        """Return the threat model that `options` specify. `with_schema` completes it after the first queries."""
        pixel_format = PixelFormat.from_text(options.pixels)
        access_limit = Access.from_options(options.access, options.min_score)
        return cls(
            ball=Ball.from_options(options.norm, options.eps, is_quantized=pixel_format.is_quantized),
            access=access_limit,
            goal=GoalSpec.from_options(options.goal or "untargeted", options.threshold),
            pixels=pixel_format,
            budget=options.budget,
            access_limit=access_limit,
        )

    @property
    def score_bounds(self) -> list[float]:
        """The values of `--goal below:S` and `--min-score`, if specified."""
        goal_threshold = self.goal.value if self.goal.goal_class.value_type is float else None
        return [score for score in (goal_threshold, self.access_limit.min_score) if score is not None]

    def with_schema(self, schema: ResponseSchema) -> ThreatModel:
        """Return a copy with the effective `access`. Raise `UsageError` if no response could satisfy the goal."""
        if self.access_limit.min_score is not None:
            schema.check_score("--min-score", self.access_limit.min_score)
        access = schema.get_effective_access(self.access_limit)
        self.goal.goal_class.validate_spec(self.goal, access, schema)
        return replace(self, access=access)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values for the run directory. The victim's properties are stored separately."""
        return {
            "goal": str(self.goal),
            "threshold": self.goal.thresholds and str(self.goal.thresholds),
            "norm": self.ball.norm,
            "eps": None if self.ball.is_minimizing else self.ball.eps,
            "pixels": str(self.pixels),
            "budget": self.budget,
            "access": to_dict(self.access),
            "hidden": to_dict(self.access_limit),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ThreatModel:
        return cls(
            ball=Ball(values["norm"], values["eps"] or math.inf),
            access=from_dict(Access, values["access"]),
            goal=GoalSpec.from_options(values["goal"], values["threshold"]),
            pixels=PixelFormat.from_text(values["pixels"]),
            budget=values["budget"],
            access_limit=from_dict(Access, values["hidden"]),
        )

    def to_settings(self) -> dict[str, Any]:
        """Return each setting as a JSON scalar, for summary.json and for comparing runs."""
        settings = self.to_dict() | {"access": str(self.access)}
        del settings["hidden"]
        return settings

    def to_options(self) -> dict[str, object]:
        """Return the equivalent command-line options by flag. Resuming a run compares them with the stored ones."""
        eps = "min" if self.ball.is_minimizing else self.ball.metric.format_eps(self.ball.eps)
        values = self.to_dict()
        options = {f"--{name}": values[name] for name in ("goal", "threshold", "norm", "pixels", "budget")}
        return options | {
            "--eps": eps,
            "--access": self.access_limit.option_value,
            "--min-score": self.access_limit.min_score,
        }

    @property
    def effective_eps(self) -> float:
        """The usable radius: for 8-bit pixels, a per-pixel norm rounds `ball.eps` down to a multiple of 1/255."""
        if self.ball.is_minimizing or not self.pixels.is_quantized:
            return self.ball.eps
        return self.ball.metric.quantize_radius(self.ball.eps)

    def describe(self) -> dict[str, str]:
        """Return a human-readable description of each component, keyed by its display name."""
        goal = str(self.goal)
        if self.goal.thresholds is not None:
            goal += f", with a decision threshold of {self.goal.thresholds}"
        metric = self.ball.metric
        radius = (
            "the smallest found" if self.ball.is_minimizing else f"at most {metric.format_distance(self.effective_eps)}"
        )
        if not math.isclose(self.effective_eps, self.ball.eps):
            radius += f" (--eps {self.ball.eps:.10g}, rounded down to a multiple of 1/255)"
        return {
            "access": str(self.access),
            "goal": goal,
            "perturbation": f"{self.ball.norm}, {radius}, on {self.pixels} pixels",
            "budget": f"{format_count(self.budget, 'query', 'queries')} for each image and attack",
        }


def choose_default_goal(schema: ResponseSchema, *, is_multi_label_service: bool, is_content_filter: bool) -> GoalSpec:
    """Return the goal of a run without `--goal` and `--threshold`. Raise `UsageError` if there is no safe default."""
    if is_content_filter:
        raise UsageError(
            "the service is a content filter, which has no default goal; pass --goal unflag, with the --threshold at "
            "which you flag an image"
        )
    if schema.kind is not OutputKind.MULTI_LABEL:
        return GoalSpec()
    if not is_multi_label_service and (schema.access.has_all_scores or schema.has_fixed_labels):
        raise UsageError(
            "the model's scores are independent, so its top label may not be a prediction. For a multi-label "
            "classifier or a content filter, pass the decision threshold as --threshold T. To attack only the top "
            "label, pass --goal untargeted"
        )
    return GoalSpec("evict", 1)


def check_score_bounds_scale(threat: ThreatModel, schema: ResponseSchema, *, is_scale_explicit: bool) -> None:
    """Raise `UsageError` if a score bound in (0, 1), probably a probability, applies to scores of an unknown scale."""
    fractional_bounds = [score for score in threat.score_bounds if 0 < score < 1]
    if fractional_bounds and schema.scale is ScoreScale.RAW and not is_scale_explicit:
        raise UsageError(
            f"the score limit {fractional_bounds[0]:g} looks like a probability, but the model's scores are not "
            "probabilities. Pass it on the model's scale, or specify that scale: --scores percentages or --scores raw"
        )
