"""The user's options, parsed and validated before any model is loaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from blindprobe.attacks.auto.search import Auto
from blindprobe.attacks.protocol import Attack, StartUse
from blindprobe.attacks.registry import make_attack
from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.options.base import to_flag
from blindprobe.options.service import ServiceOptions
from blindprobe.surrogates.catalog import SURROGATES_ENV_VAR, has_default_surrogates, parse_surrogate_names
from blindprobe.threat.model import ThreatModel


@dataclass(frozen=True)
class AuditPlan:
    options: AuditOptions
    # The threat model from the options, without the properties detected from the victim's responses
    threat: ThreatModel
    attacks: dict[str, Attack]
    surrogates: Sequence[object]  # Surrogate names or objects; empty if no attack uses surrogates
    # Whether to draw only target classes that have an initial image, even if no attack requires one
    requires_initial_images: bool = False

    @classmethod
    def from_options(cls, options: AuditOptions, objects_by_name: Mapping[str, Any] | None = None) -> AuditPlan:
        """Validate `options`.

        `objects_by_name` has the attack and surrogate objects that `options` refers to by name.
        """
        objects_by_name = objects_by_name or {}
        if not options.attack:
            raise UsageError("--attack requires at least one attack")
        threat = ThreatModel.from_options(options)
        if threat.ball.is_minimizing and options.has_gate:
            raise UsageError(
                "a gate requires a fixed --eps: with --eps min, every image has an adversarial example at some distance"
            )
        if options.target and not threat.goal.is_targeted:
            raise UsageError(f"--target {options.target} requires --goal targeted, but the goal is {threat.goal}")
        attacks = {spec: objects_by_name.get(spec) or make_attack(spec) for spec in options.attack}
        # The recorded command must reproduce the run without the environment variable.
        options = replace(options, surrogates=options.surrogates or os.environ.get(SURROGATES_ENV_VAR))
        surrogate_names = parse_surrogate_names(options.surrogates)
        if not any(attack.uses_surrogates for attack in attacks.values()):
            surrogate_names = []
        return cls(options, threat, attacks, [objects_by_name.get(name, name) for name in surrogate_names])

    @property
    def has_explicit_goal(self) -> bool:
        return self.options.goal is not None or self.options.threshold is not None

    @property
    def can_add_encoders(self) -> bool:
        """Whether encoders may be added to the default surrogates once the labels are known. Only `auto` uses them."""
        has_auto_attack = any(isinstance(attack, Auto) for attack in self.attacks.values())
        return has_auto_attack and has_default_surrogates(self.options.surrogates)

    def get_start_use(self, threat: ThreatModel) -> StartUse:
        """Return the strongest requirement for an initial image among the attacks."""
        start_uses = {attack.start_use(threat) for attack in self.attacks.values()}
        return next((use for use in (StartUse.REQUIRED, StartUse.OPTIONAL) if use in start_uses), StartUse.UNUSED)

    def to_arguments(self) -> list[str]:
        """Return the non-default options as command-line arguments.

        Service options are omitted: the victim formats those itself, because it knows which of them are secret.
        """
        excluded_names = {field.name for field in fields(ServiceOptions)} | {"yes"}
        arguments = []
        for field in fields(self.options):
            value = getattr(self.options, field.name)
            if field.name in excluded_names or value == field.default:
                continue
            for item in value if isinstance(value, tuple) else [value]:
                arguments += [to_flag(field.name)] if item is True else [to_flag(field.name), str(item)]
        return arguments
