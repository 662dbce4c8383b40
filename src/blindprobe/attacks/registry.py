"""The built-in attacks by name, and the parser of the `NAME:key=value,...` syntax."""

import dataclasses
import importlib
import math
import typing

from blindprobe.attacks.protocol import Attack
from blindprobe.errors import UsageError
from blindprobe.loading import load_object

# Modules are imported lazily. An entry here also adds the attack to the contract tests.
ATTACKS = {
    "auto": "auto.search.Auto",
    "square": "published.square.Square",
    "ppba": "published.ppba.Ppba",
    "prba": "published.ppba.Prba",
    "nes": "published.nes.Nes",
    "bandits": "published.bandits.Bandits",
    "simba": "published.simba.Simba",
    "bim": "published.bim.Bim",
    "partial-info": "published.partial_info.PartialInfo",
    "label-only": "published.label_only.LabelOnly",
    "rays": "published.rays.Rays",
    "adba": "published.adba.Adba",
    "sign-flip": "published.sign_flip.SignFlip",
    "hopskipjump": "published.hopskipjump.HopSkipJump",
    "cgba": "published.cgba.Cgba",
    "gfcs": "published.gfcs.Gfcs",
    "bases": "published.bases.Bases",
}


def load_attack_class(name: str) -> type[Attack]:
    """Import and return the class of the built-in attack `name`."""
    if name not in ATTACKS:
        raise UsageError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}, or py:FILE:NAME")
    module, _, attribute = ATTACKS[name].rpartition(".")
    attack_class: type[Attack] = getattr(importlib.import_module(f"blindprobe.attacks.{module}"), attribute)
    return attack_class


def make_attack(spec: str) -> Attack:
    """Build an attack from an `--attack` value: `NAME` or `py:FILE:NAME`, optionally followed by `:key=value,...`."""
    name, separator, assignments = spec.rpartition(":")
    if not separator or (spec.startswith("py:") and "=" not in assignments):
        name, assignments = spec, ""
    loaded_object = load_object(name) if name.startswith("py:") else load_attack_class(name)
    attack_class = type(loaded_object) if isinstance(loaded_object, Attack) else loaded_object
    if not (isinstance(attack_class, type) and issubclass(attack_class, Attack)):
        raise UsageError(f"{name} is not a subclass or an instance of blindprobe.Attack")
    try:
        values = dict(_parse_parameter(attack_class, assignment) for assignment in assignments.split(",") if assignment)
        return (
            dataclasses.replace(loaded_object, **values)
            if isinstance(loaded_object, Attack)
            else attack_class(**values)
        )
    except (UsageError, TypeError) as error:
        raise UsageError(f"--attack {spec}: {error}") from error


def _parse_parameter(attack_class: type[Attack], assignment: str) -> tuple[str, object]:
    """Parse `key=value` into the key and a value of the field's type. A float may be written as a fraction."""
    key, _, text = (part.strip() for part in assignment.partition("="))
    field_names = [field.name for field in dataclasses.fields(attack_class)]
    if key not in field_names:
        raise UsageError(f"unknown parameter {key!r}; the attack's parameters are: {', '.join(field_names) or 'none'}")
    type_hint = typing.get_type_hints(attack_class)[key]
    types = typing.get_args(type_hint) or (type_hint,)
    try:
        if bool in types:
            return key, {"true": True, "false": False}[text.lower()]
        if float in types:
            numerator, _, denominator = text.partition("/")
            if not math.isfinite(value := float(numerator) / float(denominator or 1)):
                raise ValueError(text)
            return key, value
        return key, int(text) if int in types else text
    except KeyError, ValueError, ZeroDivisionError:
        raise UsageError(f"{key} must be of type {types[0].__name__}, not {text!r}") from None
