"""The definition of an operator: its function, and the allow-list of what that function implements."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

type Tensor = Any
type Numbers = Any  # a list of numbers from a node attribute, or a tensor from a node input
type Validator = Callable[[Any], bool]  # returns whether an attribute value is implemented


@dataclass(frozen=True)
class Operator:
    """An ONNX operator's implementation. A node is rejected if it has an unlisted attribute or an invalid value."""

    function: Callable[..., Any]
    # Validators of the attributes passed to `function`.
    attributes: Mapping[str, Validator] = field(default_factory=dict)
    _: KW_ONLY
    # The only supported value of each attribute. These attributes are not passed to `function`.
    fixed_attributes: Mapping[str, Any] = field(default_factory=dict)
    # Attributes that are accepted but not passed to `function`, because they do not affect a supported output.
    ignored_attributes: tuple[str, ...] = ()
    # The number of additional outputs that a node may declare, provided that the graph does not use them.
    optional_output_count: int = 0
    has_variadic_outputs: bool = False  # `function` takes `num_outputs` and returns a tuple of that length
    min_opset: int = 1


def allow_any_value(*names: str) -> dict[str, Validator]:
    """Return allow-list entries for attributes of which every value is implemented."""
    return dict.fromkeys(names, lambda value: True)


def allow_values(name: str, *values: Any) -> dict[str, Validator]:
    return {name: lambda value: value in values}


def convert_to_list(numbers: Numbers) -> list[Any]:
    if isinstance(numbers, torch.Tensor):
        return list(numbers.flatten().tolist())
    return list(numbers or ())
