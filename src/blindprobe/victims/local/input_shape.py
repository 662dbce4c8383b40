"""Infer preprocessing from a model's input shape, in which None is a dynamic axis."""

from collections.abc import Sequence

from blindprobe.errors import UsageError
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.layout import find_compatible_layouts, split_image_shape
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.normalization import Normalization

Shape = Sequence[int | None]


def infer_spec_from_shape(shape: Shape, layout_option: str | None, weights_hash: str = "") -> ModelSpec:
    layout = _resolve_layout(shape, layout_option)
    channels, height, width = split_image_shape(shape, layout)
    geometry = Geometry((height, width) if height and width else None, channels=channels or 3)
    return ModelSpec(weights_hash=weights_hash, geometry=geometry, normalization=Normalization(layout=layout))


def _resolve_layout(shape: Shape, layout_option: str | None) -> str:
    """Return `layout_option`, or the only layout in which `shape` has 1 or 3 channels, or "" if it is ambiguous."""
    layouts = find_compatible_layouts(shape)
    if layout_option and layouts and layout_option not in layouts:
        raise UsageError(
            f"--layout {layout_option} does not match the model's input shape {list(shape)}; expected {layouts[0]}"
        )
    if not layouts and shape[1] and shape[3]:
        raise UsageError(f"the model takes inputs of shape {list(shape)}; expected 1 (greyscale) or 3 (RGB) channels")
    return layout_option or (layouts[0] if len(layouts) == 1 else "")


def check_input_shape(spec: ModelSpec, shape: Shape, description: str) -> None:
    """Raise `UsageError` if the preprocessing of `spec` produces inputs that do not match `shape`."""
    for actual_shape in {probe.shape[1:] for probe in spec.create_probes()}:
        if any(side not in (None, actual_side) for side, actual_side in zip(shape[1:], actual_shape, strict=True)):
            raise UsageError(
                f"{description} takes inputs of {_format_shape(shape[1:])}, but the preprocessing produces "
                f"{_format_shape(actual_shape)}"
            )


def _format_shape(shape: Shape) -> str:
    return "x".join(str(side or "any") for side in shape)
