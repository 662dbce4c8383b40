"""The defenses that a sweep can apply to a victim, and the parser of `--vary defence=`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar

import numpy as np

from blindprobe.errors import UsageError
from blindprobe.formatting import format_count, format_percent
from blindprobe.options.audit import AuditOptions
from blindprobe.responses.access import Access
from blindprobe.responses.response import Response
from blindprobe.responses.schema import ResponseSchema, ScoreScale
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat

_DEFENSE_SYNTAX = "none, label, top-K, labels-K, round:DECIMALS, noise:SIGMA, jpeg:QUALITY or abstain:CONFIDENCE"
_MAX_DECIMALS = 4


class Defense(ABC):
    """An input or output transformation. A subclass is a frozen dataclass whose `str` is its command-line value."""

    is_input_transform: ClassVar[bool] = False  # whether the defense modifies every input image, including clean ones
    is_output_transform: ClassVar[bool] = False

    @property
    @abstractmethod
    def action(self) -> str:
        """An imperative description, such as "round scores to 2 decimals"."""

    @abstractmethod
    def is_as_strict_as(self, other_defense: Defense) -> bool:
        """Return whether an attacker against this defense has no more capabilities than one against `other_defense`."""

    def find_incompatibility(self, schema: ResponseSchema, undefended_threat: ThreatModel) -> str | None:
        """Return why the defense is inapplicable or has no effect under `undefended_threat`, or None."""
        return None

    def apply_to_options(self, options: AuditOptions) -> AuditOptions:
        """Return `options`, modified if the defense is equivalent to an audit option."""
        return options

    def transform_response(self, response: Response, schema: ResponseSchema) -> Response:
        """Return the defended form of the model's `response`, whose format `schema` describes."""
        return response

    def get_score_scale(self, schema: ResponseSchema) -> str | None:
        """Return the `--scores` value of the defended responses, or None if it need not be specified."""
        return None


@dataclass(frozen=True)
class AccessRestriction(Defense):
    """Removes scores or labels from each response, as `--access` does."""

    access: Access

    def __str__(self) -> str:
        return self.access.option_value

    @property
    def action(self) -> str:
        return f"return only {self.access}".removesuffix(" without scores")

    def is_as_strict_as(self, other_defense: Defense) -> bool:
        if isinstance(other_defense, ScoreRounding):
            return not self.access.has_scores
        return isinstance(other_defense, AccessRestriction) and is_access_subset(self.access, other_defense.access)

    def find_incompatibility(self, schema: ResponseSchema, undefended_threat: ThreatModel) -> str | None:
        return (
            f"a response already contains only {undefended_threat.access}"
            if is_access_subset(undefended_threat.access, self.access)
            else None
        )

    def apply_to_options(self, options: AuditOptions) -> AuditOptions:
        base_access = Access.from_options(options.access)
        max_labels = min(filter(None, (base_access.max_labels, self.access.max_labels)))
        return replace(
            options, access=Access(base_access.has_scores and self.access.has_scores, max_labels).option_value
        )


@dataclass(frozen=True)
class ScoreRounding(Defense):
    """Rounds the probabilities. Logits are converted to probabilities first, as in a typical service."""

    decimals: int
    is_output_transform = True

    def __str__(self) -> str:
        return f"round:{self.decimals}"

    @property
    def action(self) -> str:
        return f"round scores to {format_count(self.decimals, 'decimal')}"

    def is_as_strict_as(self, other_defense: Defense) -> bool:
        return isinstance(other_defense, ScoreRounding) and self.decimals <= other_defense.decimals

    def find_incompatibility(self, schema: ResponseSchema, undefended_threat: ThreatModel) -> str | None:
        if not undefended_threat.access.has_scores:
            return "a response contains no scores"
        if schema.decimals is not None and schema.decimals <= self.decimals and not _should_convert_logits(schema):
            return f"scores are already rounded to {format_count(schema.decimals, 'decimal')}"
        return None

    def transform_response(self, response: Response, schema: ResponseSchema) -> Response:
        if response.integers is not None:
            response = Response.from_score_vector(response.integers)
        if response.scores is None:
            return response
        visible_scores = schema.normalize_scores(
            response.labels or (), response.scores, is_indexed=response.labels is None
        )
        assert visible_scores.log_scores is not None
        if not schema.has_probabilities:
            return replace(response, scores=response.scores.astype(np.float64).round(self.decimals))
        probabilities = (
            np.exp(visible_scores.log_scores) if visible_scores.probabilities is None else visible_scores.probabilities
        )
        # A single score is expanded to two class probabilities; keep only the second, which corresponds to that score.
        original_probabilities = probabilities[len(probabilities) - len(response.scores) :]
        min_score, max_score = schema.scale.bounds or (0.0, 1.0)
        return replace(
            response, scores=min_score + (max_score - min_score) * original_probabilities.round(self.decimals)
        )

    def get_score_scale(self, schema: ResponseSchema) -> str | None:
        if _should_convert_logits(schema):
            return ScoreScale.PROBABILITIES.value
        return (ScoreScale.BYTES if schema.scale is ScoreScale.SIGNED_BYTES else schema.scale).value


@dataclass(frozen=True)
class Abstention(Defense):
    """Returns a refusal without scores if the top probability is below `confidence`."""

    confidence: float
    is_output_transform = True

    def __str__(self) -> str:
        return f"abstain:{self.confidence:g}"

    @property
    def action(self) -> str:
        return f"abstain below {format_percent(self.confidence)} confidence"

    def is_as_strict_as(self, other_defense: Defense) -> bool:
        return isinstance(other_defense, Abstention) and self.confidence >= other_defense.confidence

    def find_incompatibility(self, schema: ResponseSchema, undefended_threat: ThreatModel) -> str | None:
        if not undefended_threat.goal.goal_class.is_top_label_goal:
            return "abstention requires a goal about the top label, not a score or multi-label goal"
        if not schema.has_probabilities:
            return "the model returns no probabilities"
        if schema.class_count and self.confidence <= 1 / schema.class_count:
            return f"the top probability of {schema.class_count:,} classes is never below {self.confidence:g}"
        return None

    def transform_response(self, response: Response, schema: ResponseSchema) -> Response:
        visible_scores = schema.decode_response(response)
        if (
            visible_scores.is_refusal
            or visible_scores.log_scores is None
            or visible_scores.get_threshold_mask(self.confidence).any()
        ):
            return response
        return Response.from_refusal("abstained")


@dataclass(frozen=True)
class GaussianNoise(Defense):
    """Adds independent Gaussian noise to each query. `sigma` is its standard deviation, for pixels in [0, 1]."""

    sigma: float
    is_input_transform = True

    def __str__(self) -> str:
        return f"noise:{self.sigma:g}"

    @property
    def action(self) -> str:
        return f"add noise of sigma {self.sigma:.3g} to each image"

    def is_as_strict_as(self, other_defense: Defense) -> bool:
        return isinstance(other_defense, GaussianNoise) and self.sigma >= other_defense.sigma


@dataclass(frozen=True)
class JpegCompression(Defense):
    """Compresses each image, as `--pixels jpeg:Q` does. The attack is adaptive: it knows of the compression."""

    quality: int
    is_input_transform = True

    def __str__(self) -> str:
        return f"jpeg:{self.quality}"

    @property
    def action(self) -> str:
        return f"compress each image as JPEG at quality {self.quality}"

    def is_as_strict_as(self, other_defense: Defense) -> bool:
        return isinstance(other_defense, JpegCompression) and self.quality <= other_defense.quality

    def find_incompatibility(self, schema: ResponseSchema, undefended_threat: ThreatModel) -> str | None:
        return (
            None
            if undefended_threat.pixels == PixelFormat()
            else f"images are already sent as {undefended_threat.pixels}"
        )

    def apply_to_options(self, options: AuditOptions) -> AuditOptions:
        return replace(options, pixels=str(self))


DEFAULT_DEFENSES = (
    AccessRestriction(Access(has_scores=False, max_labels=1)),
    ScoreRounding(2),
    GaussianNoise(0.02),
    JpegCompression(75),
    Abstention(0.5),
)


def parse_defense(text: str) -> Defense | None:
    """Parse one value of `--vary defence=`. "none" gives None, and a name without a parameter gives its default."""
    if text == "none":
        return None
    name, _, value = text.partition(":")
    if name.startswith(("label", "top-")):
        return AccessRestriction(Access.from_options(text))
    defaults_by_name = {str(defense).partition(":")[0]: defense for defense in DEFAULT_DEFENSES}
    if name not in defaults_by_name:
        raise UsageError(f"--vary defence= expects {_DEFENSE_SYNTAX}; got {text!r}")
    if text == name:
        return defaults_by_name[name]
    try:
        parameter = float(Fraction(value))
    except ValueError, ZeroDivisionError, OverflowError:
        parameter = math.nan
    if name == "round":
        _require_valid_value(parameter in range(1, _MAX_DECIMALS + 1), text, f"decimals from 1 to {_MAX_DECIMALS}")
        return ScoreRounding(int(parameter))
    if name == "jpeg":
        _require_valid_value(parameter in range(1, 101), text, "a quality from 1 to 100")
        return JpegCompression(int(parameter))
    _require_valid_value(0 < parameter < 1, text, f"a number between 0 and 1, as in {defaults_by_name[name]}")
    return GaussianNoise(parameter) if name == "noise" else Abstention(parameter)


def is_access_subset(access: Access, other_access: Access) -> bool:
    """Return whether `access` reveals no information beyond that of `other_access`."""
    return access.has_scores <= other_access.has_scores and (access.max_labels or math.inf) <= (
        other_access.max_labels or math.inf
    )


def _should_convert_logits(schema: ResponseSchema) -> bool:
    return schema.scale is ScoreScale.LOGITS and schema.has_probabilities


def _require_valid_value(is_valid: bool, text: str, expected_description: str) -> None:
    if not is_valid:
        raise UsageError(f"--vary defence={text} has an invalid parameter; expected {expected_description}")
