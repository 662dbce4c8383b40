"""The configurations of a sweep, as `--vary` selects them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.responses.access import Access
from blindprobe.sweeping.defenses import DEFAULT_DEFENSES, Defense, is_access_subset, parse_defense
from blindprobe.threat.ball import Ball
from blindprobe.threat.model import ThreatModel

_AXES = ("eps", "access", "defence")
_MAX_CONFIGURATION_COUNT = 100


@dataclass(frozen=True)
class Configuration:
    """The settings of one audit of a sweep."""

    ball: Ball
    access: Access  # the value of `--access`, before any defense restricts it further
    defense: Defense | None
    # The audit options with this configuration's eps and access, before `defense` is applied.
    base_options: AuditOptions = field(compare=False, repr=False)

    @property
    def undefended_configuration(self) -> Configuration:
        return replace(self, defense=None)

    @property
    def options(self) -> AuditOptions:
        """The audit options. A defense does not change the weights, so only an undefended run attacks white-box."""
        return (
            self.base_options
            if self.defense is None
            else replace(self.defense.apply_to_options(self.base_options), ceiling="off")
        )

    @property
    def formatted_eps(self) -> str:
        return self.ball.metric.format_eps(self.ball.eps)

    @property
    def directory(self) -> str:
        """The run directory, relative to the sweep's. It depends on no other configuration, so any sweep reuses it."""
        name = f"{self.defense or 'none'}_{self.ball.norm}-{self.formatted_eps}_{self.access.option_value}"
        return "cells/" + re.sub("[:/]", "-", name)

    def is_stricter_than(self, other_configuration: Configuration) -> bool:
        """Return whether `other_configuration` differs, and gives the attacker every capability that this one does."""
        if self == other_configuration or self.ball.eps > other_configuration.ball.eps:
            return False
        has_access_subset = is_access_subset(
            Access.from_options(self.options.access), Access.from_options(other_configuration.options.access)
        )
        if other_configuration.defense is None or not (
            other_configuration.defense.is_input_transform or other_configuration.defense.is_output_transform
        ):
            return has_access_subset
        return (
            has_access_subset and self.defense is not None and self.defense.is_as_strict_as(other_configuration.defense)
        )


def build_configurations(vary: Sequence[str], options: AuditOptions) -> list[Configuration]:
    """Return the Cartesian product of the values in `vary`. An undefended configuration precedes its defended ones."""
    values_by_axis = _parse_vary_arguments(vary)
    defenses = (
        [parse_defense(text) for text in values_by_axis.get("defence", [])] if values_by_axis else DEFAULT_DEFENSES
    )
    eps_values: Sequence[str | None] = values_by_axis.get("eps", [options.eps])
    access_values: Sequence[str | None] = sorted(values_by_axis.get("access", []), key=_get_access_sort_key) or [
        options.access
    ]
    configuration_count = len(set(eps_values)) * len(set(access_values)) * len({None, *defenses})
    if configuration_count > _MAX_CONFIGURATION_COUNT:
        raise UsageError(
            f"--vary gives {configuration_count:,} configurations, including the undefended ones; "
            f"expected at most {_MAX_CONFIGURATION_COUNT}"
        )
    configurations = []
    for eps in eps_values:
        for access in access_values:
            base_options = replace(options, eps=eps, access=access)
            threat = ThreatModel.from_options(base_options)
            if threat.ball.is_minimizing:
                raise UsageError(
                    f"a sweep needs a fixed --eps, got {eps!r}; for several, pass --vary eps=2/255,4/255,8/255"
                )
            configurations += [
                Configuration(threat.ball, threat.access_limit, defense, base_options) for defense in (None, *defenses)
            ]
    configurations = list(dict.fromkeys(configurations))
    if len({configuration.directory for configuration in configurations}) < len(configurations):
        raise UsageError(
            f"--vary {' '.join(vary)!r} has values that round to the same directory name; "
            "expected values that are further apart"
        )
    return configurations


def choose_reference(configuration: Configuration, configurations: Sequence[Configuration]) -> Configuration:
    """Return the reference of `configuration`, which differs in the defense, or else in the access, or else in eps."""
    if configuration.defense is not None:
        return configuration.undefended_configuration
    same_eps_reference = next(
        other_configuration for other_configuration in configurations if other_configuration.ball == configuration.ball
    )
    return configurations[0] if configuration == same_eps_reference else same_eps_reference


def build_titles(
    configurations: Sequence[Configuration], *, should_include_eps: bool = True
) -> dict[Configuration, str]:
    """Return a title for each configuration, which names only the settings that vary among `configurations`."""
    varied_fields = {
        name
        for name in ("ball", "access", "defense")
        if len({getattr(configuration, name) for configuration in configurations}) > 1
    }
    if not should_include_eps:
        varied_fields.discard("ball")
    titles = {}
    for configuration in configurations:
        parts = []
        if "defense" in varied_fields or not varied_fields:
            parts.append(configuration.defense.action if configuration.defense else "no defence")
        if "ball" in varied_fields:
            parts.append(f"eps {configuration.formatted_eps}")
        if "access" in varied_fields:
            parts.append(f"access {configuration.access.option_value}")
        title = ", ".join(parts)
        titles[configuration] = title[0].upper() + title[1:]
    return titles


def _get_access_sort_key(access_value: str) -> tuple[bool, float]:
    """Sort the most informative access first, since it is the reference of the others."""
    access = Access.from_options(access_value)
    return not access.has_scores, -(access.max_labels or math.inf)


def _parse_vary_arguments(vary: Sequence[str]) -> dict[str, list[str]]:
    """Parse arguments of the form AXIS=VALUE,VALUE into the values of each axis."""
    values_by_axis: dict[str, list[str]] = {}
    for argument in vary:
        axis, _, value_list = argument.lower().partition("=")
        axis = axis.strip().replace("defense", "defence")
        items = [item.strip() for item in value_list.split(",") if item.strip()]
        if axis not in _AXES or not items:
            raise UsageError(
                "--vary expects eps=, access= or defence= with comma-separated values, as in eps=4/255,8/255; "
                f"got {argument!r}"
            )
        values_by_axis.setdefault(axis, []).extend(items)
    return values_by_axis
