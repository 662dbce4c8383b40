"""Convert a user's transform to an equivalent `Geometry` and `Normalization`, if they exist."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.errors import UsageError, summarize_error
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.layout import LAYOUTS, to_channels_last
from blindprobe.victims.local.model_spec import ModelSpec, create_probe_frames
from blindprobe.victims.local.transform_geometry import select_geometry
from blindprobe.victims.normalization import AnyNormalization, Normalization, Transform, TransformNormalization

# Maximum difference between equal network inputs, as a fraction of their range. One 8-bit level is 4e-3.
_RELATIVE_INPUT_TOLERANCE = 1e-5


def infer_preprocessing(transform: Transform, declared_geometry: Geometry) -> tuple[Geometry, AnyNormalization]:
    """Return a geometry and a normalisation that reproduce `transform` on the probe frames.

    If no `Normalization` does, the result runs `transform` on each frame, which is slower but always correct.
    """
    reference_normalization = TransformNormalization(transform)
    try:
        declared_geometry = select_geometry(reference_normalization, declared_geometry)
        frames = create_probe_frames(declared_geometry)
        expected_inputs = [reference_normalization(frame[None]) for frame in frames]
        normalizations = list(_iter_candidate_normalizations(reference_normalization, frames[0].shape))
    except Exception as error:
        raise UsageError(f"the transform failed on a PIL image: {summarize_error(error)}") from error
    if expected_inputs[0].ndim != 4 or expected_inputs[0].dtype.kind not in "fu":
        raise UsageError(
            f"expected the transform to return one image as a tensor, got shape {expected_inputs[0].shape[1:]}"
        )
    for normalization in normalizations:
        for geometry in (declared_geometry, replace(declared_geometry, crop_rounds_down=True)):
            inputs = [normalization(frame[geometry.get_crop_window(frame)][None]) for frame in frames]
            if all(map(_are_inputs_close, inputs, expected_inputs, strict=True)):
                return geometry, normalization
    return (
        declared_geometry if declared_geometry.resize is None else replace(declared_geometry, crop=None)
    ), reference_normalization


def apply_transform(spec: ModelSpec, transform: Transform) -> ModelSpec:
    """Return `spec` with the preprocessing of `transform`, keeping its input size if `transform` only normalises."""
    geometry, normalization = infer_preprocessing(transform, get_declared_geometry(transform))
    if geometry.resize is None and geometry.crop is None and isinstance(normalization, Normalization):
        geometry = spec.geometry if spec.geometry.resize else replace(geometry, channels=spec.geometry.channels)
    return replace(spec, geometry=geometry, normalization=normalization)


def get_declared_geometry(transform: Any) -> Geometry:
    """Return the resize, crop and channel count of a torchvision transform, or of `weights.transforms()`."""
    if type(transform).__name__ == "ImageClassification":
        return _set_resize_and_crop(Geometry(), transform.resize_size, transform.crop_size, transform.interpolation)
    steps = {type(step).__name__: step for step in getattr(transform, "transforms", [transform])}
    is_grayscale = getattr(steps.get("Grayscale"), "num_output_channels", None) == 1
    geometry = Geometry(channels=1 if is_grayscale else 3)
    resize, crop = steps.get("Resize"), steps.get("CenterCrop")
    if crop is not None and (resize is None or list(steps).index("CenterCrop") < list(steps).index("Resize")):
        return replace(geometry, crop=(crop.size[0], crop.size[-1]))
    if resize is None or not getattr(resize, "size", None) or getattr(resize, "max_size", None):
        return geometry
    return _set_resize_and_crop(geometry, resize.size, crop.size if crop else None, resize.interpolation)


def _set_resize_and_crop(geometry: Geometry, resize: Any, crop: Any, interpolation: Any) -> Geometry:
    """Set `resize` and `crop` from torchvision's size format: an integer, or a list of one or two."""
    sides = np.ravel(resize).tolist()
    return replace(
        geometry,
        resize=sides[0] if len(sides) == 1 else tuple(sides),
        crop=None if crop is None else (crop[0], crop[-1]),
        interpolation=getattr(interpolation, "value", interpolation).removesuffix("-exact"),
    )


def _are_inputs_close(actual_inputs: Array, expected_inputs: Array) -> bool:
    return actual_inputs.shape == expected_inputs.shape and bool(
        np.abs(actual_inputs - expected_inputs).max() <= _RELATIVE_INPUT_TOLERANCE * np.ptp(expected_inputs)
    )


def _iter_candidate_normalizations(
    transform: TransformNormalization, shape: tuple[int, ...]
) -> Iterator[Normalization]:
    """Yield the normalisations that agree with `transform` on a black and a white image of `shape`."""
    black_and_white_inputs = transform(np.stack([np.full(shape, level, np.uint8) for level in (0, MAX_LEVEL)]))
    if black_and_white_inputs.ndim != 4 or black_and_white_inputs.dtype != np.float32:
        return
    for layout in LAYOUTS:
        black, white = to_channels_last(black_and_white_inputs, layout)[:, 0, 0].astype(np.float64)
        if len(black) == shape[-1] and (black < white).all() and (white >= 0).all():
            # black = (0 - mean) / std, and white = (1 - mean) / std
            mean, std = _round_values(-black / (white - black)), _round_values(1 / (white - black))
            for is_bgr in (False, True):
                yield Normalization(mean, std, (0, 1), layout, is_bgr)


def _round_values(values: Array) -> tuple[float, ...]:
    """Round to 6 significant digits to remove float32 error, and replace -0.0 with 0.0."""
    return tuple(float(f"{value:.6g}") or 0.0 for value in values)
