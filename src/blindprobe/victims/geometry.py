"""The resize and centre crop of a model's preprocessing.

An image is resized once, to a *frame*, for which the model's own resize is the identity. Attacks perturb only the
*crop* of the frame, so a saved frame is adversarial for the user's unmodified pipeline.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from blindprobe.arrays import Array
from blindprobe.errors import ImageError, UsageError
from blindprobe.options.model import ModelOptions

DEFAULT_MAX_SIDE = 512
MAX_FRAME_SIDE = 4096
_MAX_FRAME_PIXELS = MAX_FRAME_SIDE**2


@dataclass(frozen=True)
class Geometry:
    """Resize and crop parameters. The field names and `str(geometry)` are stored in run directories."""

    # The resized short side or (height, width), in pixels. If None, only the limit `DEFAULT_MAX_SIDE` applies.
    resize: int | tuple[int, int] | None = None
    crop: tuple[int, int] | None = None  # the (height, width) of the centre crop, in pixels
    interpolation: str = "bilinear"
    crop_rounds_down: bool = False  # transformers floors an odd margin, where torchvision rounds it to even
    channels: int = 3
    fit: Literal["stretch", "cover", "contain"] = "stretch"  # how an image is fitted to a (height, width)
    fill: tuple[int, ...] = (0, 0, 0)  # the padding colour for an image that is smaller than the crop

    @property
    def size(self) -> tuple[int, int] | None:
        """The (height, width) of the model's input, or None if it depends on the image."""
        return self.crop or (self.resize if isinstance(self.resize, tuple) else None)

    @property
    def has_default_size_limit(self) -> bool:
        """Whether neither a resize nor a crop is set, so that images are downscaled to `DEFAULT_MAX_SIDE`."""
        return self.resize is None and self.crop is None

    def create_frame(self, image: Image.Image) -> Array:
        """Resize an RGB `image`, pad it to the crop size if needed, and return it as a uint8 (H, W, C) array."""
        width, height = self._compute_resized_size(*image.size)
        if width * height > _MAX_FRAME_PIXELS:
            if self.resize is None:
                raise ImageError(
                    f"the image has {width} x {height} pixels; expected at most {_MAX_FRAME_PIXELS:,} in all"
                )
            raise ImageError(
                f"the image is too narrow: the model's resize would make it {width} x {height} pixels; expected at "
                f"most {_MAX_FRAME_PIXELS:,} in all"
            )
        image = image.convert("L" if self.channels == 1 else "RGB")
        resized_image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop and (height < self.crop[0] or width < self.crop[1]):
            padded_size = (max(width, self.crop[1]), max(height, self.crop[0]))
            padded_image = Image.new(image.mode, padded_size, self.fill[: self.channels])
            padded_image.paste(resized_image, ((padded_image.width - width) // 2, (padded_image.height - height) // 2))
            resized_image = padded_image
        return np.atleast_3d(np.asarray(resized_image))

    def get_crop_window(self, frame: Array) -> tuple[slice, slice]:
        """Return the row and column slices of the crop in `frame`."""
        height, width = self.crop or frame.shape[:2]
        round_offset = math.floor if self.crop_rounds_down else round
        top, left = round_offset((frame.shape[0] - height) / 2), round_offset((frame.shape[1] - width) / 2)
        return slice(top, top + height), slice(left, left + width)

    def apply_options(self, options: ModelOptions) -> Geometry:
        """Return a copy in which the values set in `options` override the model's."""
        geometry = replace(
            self,
            interpolation=options.interpolation or self.interpolation,
            channels=options.channels or self.channels,
        )
        size = parse_size(options.size) or self.size
        if options.resize:
            return replace(geometry, resize=_parse_resize(options.resize, size, options), crop=size, fit="stretch")
        if size is None or (size == self.size and options.preprocess == "published"):
            return geometry
        if options.preprocess == "none" or self.crop is None or self.resize is None:
            return replace(geometry, resize=size, crop=None, fit="stretch")
        # Scale the resize with --size, so that the crop covers the same fraction of the image.
        old_height, old_width = _expand_to_pair(self.resize)
        height, width = old_height * size[0] // self.crop[0], old_width * size[1] // self.crop[1]
        resize = max(height, width) if isinstance(self.resize, int) else (height, width)
        return replace(geometry, resize=resize, crop=size)

    def __str__(self) -> str:
        if self.has_default_size_limit:
            resize_step = f"shrink to at most {DEFAULT_MAX_SIDE} px"
        elif self.resize is None:
            resize_step = ""
        elif isinstance(self.resize, int):
            resize_step = f"resize the short side to {self.resize}"
        else:
            verb = "resize" if self.fit == "stretch" else self.fit
            resize_step = f"{verb} to {_format_size(self.resize)}"
        steps = [f"{resize_step} ({self.interpolation})" if resize_step else "keep the original size"]
        if self.crop:
            steps.append(f"crop to {_format_size(self.crop)}")
        if self.channels == 1:
            steps.append("grey")
        return ", ".join(steps)

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) of an image after the resize."""
        if isinstance(self.resize, int):
            long_side = int(self.resize * max(width, height) / min(width, height))
            return (self.resize, long_side) if width <= height else (long_side, self.resize)
        if self.resize is None:
            downscale_factor = max(1.0, max(width, height) / DEFAULT_MAX_SIDE) if self.has_default_size_limit else 1.0
        elif self.fit == "stretch":
            return self.resize[1], self.resize[0]
        else:
            ratios = (height / self.resize[0], width / self.resize[1])
            downscale_factor = min(ratios) if self.fit == "cover" else max(ratios)
        return max(1, round(width / downscale_factor)), max(1, round(height / downscale_factor))


class OriginalSizeGeometry(Geometry):
    """The geometry of a transform whose result depends on the resolution of its input."""

    @property
    def has_default_size_limit(self) -> bool:
        return False


def append_size_hint(message: str, geometry: Geometry, images: Array) -> str:
    """Append a hint about `--size` to an error `message` if the (N, H, W, C) `images` may have been downscaled."""
    height, width = images.shape[1:3]
    if not geometry.has_default_size_limit or max(height, width) != DEFAULT_MAX_SIDE:
        return message
    return (
        f"{message}. Images over {DEFAULT_MAX_SIDE} px are downscaled, and this one was sent as {height}x{width}; "
        "--size sets another size"
    )


def parse_size(text: str | None) -> tuple[int, int] | None:
    """Parse the value of `--size` as (height, width)."""
    return None if text is None else _expand_to_pair(_parse_sides("--size", text))


def _parse_resize(text: str, crop: tuple[int, int] | None, options: ModelOptions) -> int | tuple[int, int]:
    if options.preprocess == "none":
        raise UsageError(
            f"--resize {text} implies a crop, which --preprocess none disables; remove one of the two options"
        )
    resize = _parse_sides("--resize", text)
    if crop is None:
        raise UsageError(f"--resize {text} requires --size, the size of the crop that follows the resize")
    if any(side < crop_side for side, crop_side in zip(_expand_to_pair(resize), crop, strict=True)):
        raise UsageError(f"--resize {text} is smaller than the crop, {_format_size(crop)}")
    return resize


def _parse_sides(option: str, text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX,\u00d7]\s*(\d{1,9})\s*)?", text)
    if not match or not all(1 <= int(side) <= MAX_FRAME_SIDE for side in match.groups() if side):
        raise UsageError(f"{option} must be a number from 1 to {MAX_FRAME_SIDE} or HEIGHTxWIDTH, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _expand_to_pair(sides: int | tuple[int, int]) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else sides


def _format_size(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"
