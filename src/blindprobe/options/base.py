"""Declare an option's type, default, help text and valid range in one dataclass field."""

import math
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cyclopts import Group, Parameter

from blindprobe.errors import UsageError

# The sections of --help, in order.
_GROUP_HEADINGS = (
    "Basics",
    "Threat model",
    "Images",
    "Response parsing",
    "Local models",
    "Services",
    "Cost limits",
    "Gates",
    "Speed",
)
_GROUPS = {heading: Group(heading, sort_key=index) for index, heading in enumerate(_GROUP_HEADINGS)}


def assign_group(heading: str) -> Parameter:
    """Return an annotation that lists an option in the section `heading` of --help."""
    return Parameter(group=_GROUPS[heading])


@dataclass(frozen=True)
class RangeConstraint:
    """An annotation that restricts a numeric option. `requirement` follows the flag in the error message."""

    is_satisfied: Callable[[float], bool]
    requirement: str


@dataclass(frozen=True)
class JoinedBy:
    """An annotation for the separator that joins a Python sequence into a text option. The default is a comma."""

    separator: str


@dataclass(frozen=True)
class SingleValue:
    """An annotation for a text option that rejects a Python sequence of several values."""

    ambiguity_message: str  # error message text that gives the syntax for each interpretation of the sequence


POSITIVE_RANGE = RangeConstraint(lambda value: value > 0, "must be greater than 0")
NON_NEGATIVE_RANGE = RangeConstraint(lambda value: value >= 0, "must be at least 0")
FRACTION_RANGE = RangeConstraint(lambda value: 0 <= value <= 1, "must be a fraction from 0 to 1, such as 0.05 for 5%")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Subclass as a frozen dataclass. The class keyword `heading` is the default section of --help for its fields."""

    def __init_subclass__(cls, heading: str | None = None) -> None:
        if heading is None:
            return
        for name, hint in cls.__annotations__.items():
            annotations = getattr(hint, "__metadata__", ())
            if not any(isinstance(annotation, Parameter) and annotation.group for annotation in annotations):
                cls.__annotations__[name] = Annotated[hint, assign_group(heading)]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                continue
            if isinstance(value, float) and not math.isfinite(value):
                raise UsageError(f"{to_flag(name)} must be a finite number, got {value}")
            for constraint in _get_annotations(type(self), name, RangeConstraint):
                if not constraint.is_satisfied(value):
                    raise UsageError(f"{to_flag(name)} {constraint.requirement}, got {value:g}")

    @classmethod
    def from_python(cls, values: Mapping[str, object]) -> Self:
        """Convert and validate Python values, such as `eps=8 / 255`, `mean=(0.5, 0.5, 0.5)` and `attack="square"`."""
        option_names = sorted(field.name for field in fields(cls))
        for name in values:
            if name not in option_names:
                raise UsageError(f"unknown option {name!r}; the options are {', '.join(option_names)}")
        converted_values = {
            name: _convert_value(cls, name, value) for name, value in values.items() if value is not None
        }
        return cls(**converted_values)


def to_flag(name: str) -> str:
    """Return the command-line flag of the option `name`: `--max-cost` for `max_cost`."""
    return "--" + name.replace("_", "-")


def get_value_type(options_class: type, name: str) -> Any:
    """Return the type of the option `name`, without `Annotated` metadata and without None."""
    hint = _get_type_hints(options_class)[name]
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    return hint


@cache
def _get_type_hints(options_class: type) -> dict[str, Any]:
    return typing.get_type_hints(options_class, include_extras=True)


def _get_annotations(options_class: type, name: str, annotation_type: type) -> list[Any]:
    return [
        annotation
        for annotation in getattr(_get_type_hints(options_class)[name], "__metadata__", ())
        if isinstance(annotation, annotation_type)
    ]


def _convert_value(options_class: type, name: str, value: Any) -> object:
    """Coerce `value` to the type of the option `name`. Raise `UsageError` if that is impossible or loses precision."""
    hint = get_value_type(options_class, name)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        if value not in choices:
            raise UsageError(f"{name} must be {' or '.join(map(str, choices))}, got {value!r}")
        return value
    if typing.get_origin(hint) is tuple:
        return tuple(map(str, value if is_collection else [value]))
    if hint is str and isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if hint is str and is_collection:
        items = list(map(str, value))
        for single_value in _get_annotations(options_class, name, SingleValue):
            if len(items) > 1:
                raise UsageError(f"{name}={reprlib.repr(value)} is ambiguous: {single_value.ambiguity_message}")
        (separator_annotation,) = _get_annotations(options_class, name, JoinedBy) or [JoinedBy(",")]
        return separator_annotation.separator.join(items)
    if hint not in (str, int, float, bool, Path):
        return value
    try:
        converted_value = hint(value)
    except TypeError, ValueError, OverflowError:
        converted_value = None
    if converted_value is None or (hint in (int, bool) and converted_value != value):
        raise UsageError(f"{name} must be of type {hint.__name__}, got {value!r}")
    return converted_value
