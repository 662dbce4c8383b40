"""Conversion of dataclasses to and from dictionaries whose keys stay fixed when a field is renamed.

A field is serialised under its own name, unless it declares another key:

    is_stochastic: bool = field(default=False, metadata=pin_key("random"))
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_SERIALIZED_KEY = "serialized_key"


def pin_key(key: str) -> dict[str, str]:
    """Return the `metadata` argument of `dataclasses.field` that serialises the field under `key`."""
    return {_SERIALIZED_KEY: key}


def to_dict(instance: DataclassInstance) -> dict[str, Any]:
    """Return the field values of `instance` by serialised key, in field order. Values are not copied or converted."""
    return {key: getattr(instance, name) for key, name in _get_field_names(type(instance)).items()}


def from_dict[T: DataclassInstance](dataclass_type: type[T], values: Mapping[str, Any]) -> T:
    """Construct `dataclass_type` from `values`, which has serialised keys. Omitted fields take their defaults.

    Raises `KeyError` for an unknown key, and `TypeError` if a field without a default is omitted.
    """
    field_names = _get_field_names(dataclass_type)
    return dataclass_type(**{field_names[key]: value for key, value in values.items()})


@cache
def _get_field_names(dataclass_type: type[DataclassInstance]) -> dict[str, str]:
    """Return the field names by serialised key."""
    return {field.metadata.get(_SERIALIZED_KEY, field.name): field.name for field in fields(dataclass_type)}
