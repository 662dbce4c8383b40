"""Infer the geometry and normalisation of a Hugging Face image processor."""

from typing import Any

from PIL import Image

from blindprobe.victims.geometry import Geometry
from blindprobe.victims.local.infer_preprocessing import get_declared_geometry, infer_preprocessing
from blindprobe.victims.normalization import AnyNormalization

_CONVNEXT_MIN_WARP_SIZE = 384  # ConvNeXt's processor crops only if its size is below this many pixels
_LEVIT_RESIZE_FACTOR = 256 / 224  # LeViT's processor resizes to this multiple of its configured size

_Sides = int | tuple[int, int]


def infer_hf_preprocessing(processor: Any, channel_count: int) -> tuple[Geometry, AnyNormalization]:
    def transform_image(image: Image.Image) -> Any:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return infer_preprocessing(transform_image, _get_declared_geometry(processor, channel_count))


def _get_declared_geometry(processor: Any, channel_count: int) -> Geometry:
    """Return the geometry in the processor's settings, which `infer_preprocessing` then verifies."""
    if hasattr(processor, "val_transforms"):  # the processor wraps a timm transform
        return get_declared_geometry(processor.val_transforms)
    size = _parse_processor_size(processor.size) if getattr(processor, "do_resize", False) else None
    crop = _parse_processor_size(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    crop = crop if isinstance(crop, tuple) else None
    if size is None:
        return Geometry(crop=crop, channels=channel_count)
    resize, crop = _get_resize_and_crop(processor, size, crop)
    resample = getattr(processor.resample, "name", None) or Image.Resampling(processor.resample).name
    return Geometry(resize, crop, resample.lower().removesuffix("_exact"), channels=channel_count)


def _get_resize_and_crop(
    processor: Any, size: _Sides, crop: tuple[int, int] | None
) -> tuple[_Sides, tuple[int, int] | None]:
    """Return the effective (resize, crop).

    Most processors resize to `size` and crop to `crop_size`, but some model families interpret them differently.
    """
    family = type(processor).__name__
    crop_fraction = getattr(processor, "crop_pct", None)
    if family.startswith("PoolFormer") and crop_fraction and isinstance(size, tuple) and size[0] == size[1]:
        size = size[0]
    if isinstance(size, tuple):
        # Perceiver's processor crops the fraction size / crop_size of the short side, and then resizes.
        if family.startswith("Perceiver") and crop:
            return max(crop), size
        return size, crop
    if family.startswith("Levit"):
        return int(_LEVIT_RESIZE_FACTOR * size), crop
    if not crop_fraction:
        return size, crop
    if size >= _CONVNEXT_MIN_WARP_SIZE and not family.startswith("PoolFormer"):
        return (size, size), crop
    return int(size / crop_fraction), crop or (size, size)


def _parse_processor_size(size: Any) -> _Sides | None:
    """Return the short side or the (height, width) in a processor's size dict, or None if it has neither."""
    fields = dict(size or {})
    if fields.get("shortest_edge"):
        return int(fields["shortest_edge"])
    return (fields["height"], fields["width"]) if fields.get("height") else None
