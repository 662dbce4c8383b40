"""Input means and standard deviations that a checkpoint stores with its model, such as a wrapper's buffers."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from blindprobe.arrays import MAX_LEVEL
from blindprobe.errors import UsageError
from blindprobe.options.model import ModelOptions
from blindprobe.victims.normalization import Normalization

_KEY_PATTERN = re.compile(
    r"(.*\.)?((pixel|img|image|input|data|dataset|rgb|channel|norm\w*)?_)?((?P<mean>mean|mu)|std|sigma)s?",
    re.IGNORECASE,
)
_STATISTIC_TOLERANCE = 1e-3  # absolute tolerance of a stored mean or std; it covers float16 rounding


def get_statistic_name(key: str) -> str | None:
    """Return "mean" or "std" if the checkpoint key `key` names that statistic of the input."""
    match = _KEY_PATTERN.fullmatch(key)
    return match and ("mean" if match["mean"] else "std")


def format_values(values: Sequence[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def check_stored_normalization(
    stored_statistics: Mapping[str, Sequence[float]], normalization: Normalization, options: ModelOptions
) -> None:
    """Raise `UsageError` if one of `stored_statistics` differs from `normalization` and no option overrides it.

    A checkpoint does not record how its forward pass applies these values, so they are never applied implicitly.
    """
    statistic_names = {key: str(get_statistic_name(key)) for key in stored_statistics}
    if all(
        getattr(options, name) or _are_values_equivalent(stored_statistics[key], getattr(normalization, name))
        for key, name in statistic_names.items()
    ):
        return
    stored_values = ", ".join(f"{key} = {format_values(values)}" for key, values in stored_statistics.items())
    suggested_options = {f"--{name}": format_values(stored_statistics[key]) for key, name in statistic_names.items()}
    if max(map(max, stored_statistics.values())) > 1:
        suggested_options["--input-range"] = "0,255"
    arguments = " ".join(f"{option} {value}" for option, value in suggested_options.items())
    raise UsageError(
        f"{options.weights} stores {stored_values}, but the preprocessing would be {normalization}. "
        f"If the model normalises its input with the stored values, pass {arguments}; otherwise pass the --mean and "
        "--std that it uses"
    )


def _are_values_equivalent(stored_values: Sequence[float], applied_values: Sequence[float]) -> bool:
    """Return whether `stored_values`, on a scale of 0 to 1 or 0 to 255, equal `applied_values`."""
    if not applied_values:
        return False
    return any(
        np.allclose(np.divide(stored_values, scale), applied_values, rtol=0, atol=_STATISTIC_TOLERANCE)
        for scale in (1, MAX_LEVEL)
    )
