"""Parse the metadata of an exported model: ONNX's standard keys, blindprobe's keys, and those of Ultralytics."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from blindprobe.errors import UsageError
from blindprobe.options.model import ModelOptions
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.layout import CHANNELS_FIRST
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.normalization import Normalization

# ONNX's own "Image.NominalPixelRange" values, from docs/MetadataProps.md.
_NOMINAL_RANGES = {"nominalrange_0_255": (0, 255), "normalized_0_1": (0, 1), "normalized_1_1": (-1, 1)}


def apply_metadata(spec: ModelSpec, metadata: Mapping[str, object], *, has_float_input: bool = True) -> ModelSpec:
    """Return `spec`, as inferred from the input shape, with the normalisation and class names in `metadata`."""
    entries = {key.lower(): str(value) for key, value in metadata.items()}
    layout = spec.normalization.layout if isinstance(spec.normalization, Normalization) else ""
    normalization = replace(_parse_normalization(entries, has_float_input), layout=layout)
    spec = replace(spec, normalization=normalization, class_names=_parse_class_names(entries))
    if entries.get("author", "").lower() == "ultralytics" and "task" in entries:
        return _apply_ultralytics_metadata(spec, normalization, entries)
    return spec


def _parse_normalization(entries: Mapping[str, str], has_float_input: bool) -> Normalization:
    is_bgr = entries.get("image.bitmappixelformat", "").lower() == "bgr8"
    if not has_float_input:  # any mean and std in the metadata are applied inside the graph
        return Normalization((0,), (1,), (0, 255), is_bgr=is_bgr)
    pixel_range = _NOMINAL_RANGES.get(entries.get("image.nominalpixelrange", "").lower())
    normalization = (
        Normalization((0,), (1,), pixel_range, is_bgr=is_bgr) if pixel_range else Normalization(is_bgr=is_bgr)
    )
    try:
        return normalization.apply_options(
            ModelOptions(mean=entries.get("mean"), std=entries.get("std"), input_range=entries.get("input_range"))
        )
    except UsageError:  # another tool may use the same keys with a different meaning
        return normalization


def _parse_class_names(entries: Mapping[str, str]) -> dict[str, list[str]]:
    """Parse the entry `names`: a list, or a mapping from class indices as Ultralytics writes it."""
    names = _parse_literal(entries.get("names"))
    if isinstance(names, list):
        names = dict(enumerate(names))
    return {str(index): [str(name)] for index, name in names.items()} if isinstance(names, dict) else {}


def _apply_ultralytics_metadata(spec: ModelSpec, normalization: Normalization, entries: Mapping[str, str]) -> ModelSpec:
    """Reproduce Ultralytics' `classify_transforms`.

    A square size resizes the short side and crops the centre. Any other size stretches the image.
    """
    if entries["task"] != "classify":
        raise UsageError(f"this Ultralytics model's task is {entries['task']}; only classify can be audited")
    size = spec.geometry.size or _parse_literal(entries.get("imgsz"))
    if not isinstance(size, list | tuple) or len(size) != 2:
        return spec
    height, width = size
    channels = 1 if entries.get("channels") == "1" else spec.geometry.channels
    geometry = Geometry(height if height == width else (height, width), (height, width), channels=channels)
    if not normalization.input_range:
        normalization = Normalization((0,), (1,), (0, 1), normalization.layout or CHANNELS_FIRST)
    return replace(spec, geometry=geometry, normalization=normalization, score_scale="probabilities")


def _parse_literal(text: str | None) -> Any:
    try:
        return ast.literal_eval(text or "None")
    except ValueError, SyntaxError, TypeError:
        return None
