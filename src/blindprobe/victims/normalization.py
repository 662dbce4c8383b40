"""Convert pixels to network inputs. Everything outside the network works in pixel space."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.errors import UsageError
from blindprobe.options.model import ModelOptions
from blindprobe.victims.layout import CHANNELS_FIRST, get_axis_order, to_channels_last

Transform = Callable[[Image.Image], Any]  # the user's preprocessing of one image
NORMALIZATION_OPTIONS = ("mean", "std", "input_range", "layout", "bgr")
_CHANNELS_FIRST_AXIS_ORDER = get_axis_order(CHANNELS_FIRST)
_NUMBER_SEPARATOR = re.compile(r"\s*(?:[,:\s]|\.\.|(?<=\d)-)\s*")  # a dash after a digit separates a range
_OPTION_HINTS = {
    "mean": "--mean (0 if nothing is subtracted)",
    "std": "--std (1 if nothing is divided)",
    "input_range": "--input-range (0,1 or 0,255, before mean and std)",
    "layout": "--layout (nchw or nhwc)",
}


@dataclass(frozen=True)
class Normalization:
    """Scales pixels to `input_range`, subtracts `mean` and divides by `std`. An empty field is unspecified.

    `str(normalization)` is part of the identity that run directories store.
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    input_range: tuple[float, ...] = ()
    layout: str = ""
    is_bgr: bool = False

    def __call__(self, images: Array) -> Array:
        """Return the float32 network input for uint8 or float32 (N, H, W, C) `images`."""
        scale, offset = self.affine_coefficients
        batch = images[..., ::-1] if self.is_bgr else images
        if self.layout == CHANNELS_FIRST:
            # Transpose before the conversion to float32, because transposing uint8 is faster.
            batch = np.ascontiguousarray(batch.transpose(_CHANNELS_FIRST_AXIS_ORDER))
        batch = batch.astype(np.float32, order="C")
        batch *= scale / np.float32(MAX_LEVEL) if images.dtype == np.uint8 else scale
        batch += offset
        return batch

    def backpropagate_gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to the network input to one with respect to (N, H, W, C) images in [0, 1]."""
        scale, _ = self.affine_coefficients
        gradient = to_channels_last(gradient * scale, self.layout)
        return np.ascontiguousarray(gradient[..., ::-1] if self.is_bgr else gradient)

    def apply_options(self, options: ModelOptions) -> Normalization:
        """Return a copy in which the values set in `options` override the model's."""
        return replace(
            self,
            mean=_parse_numbers("--mean", options.mean) or self.mean,
            std=_parse_numbers("--std", options.std) or self.std,
            input_range=_parse_numbers("--input-range", options.input_range) or self.input_range,
            layout=options.layout or self.layout,
            is_bgr=options.bgr or self.is_bgr,
        )

    def validate_fields(self, channel_count: int) -> None:
        """Raise `UsageError` if a field is unspecified, or invalid for images with `channel_count` channels."""
        if missing_option_hints := [hint for name, hint in _OPTION_HINTS.items() if not getattr(self, name)]:
            raise UsageError(
                "the model does not declare its preprocessing, and guessed values would audit a different model. "
                f"Pass {', '.join(missing_option_hints)}"
            )
        for option, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channel_count):
                raise UsageError(
                    f"{option} has {len(values)} values; expected 1, or one for each of the {channel_count} channels"
                )
        if min(self.std) <= 0:
            raise UsageError(f"--std must be above 0, not {_format_numbers(self.std)}")
        if len(self.input_range) != 2 or self.input_range[0] >= self.input_range[1]:
            raise UsageError(
                f"--input-range must be LOW,HIGH such as 0,1 or 0,255, not {_format_numbers(self.input_range)}"
            )
        if max(self.mean) > self.input_range[1]:
            raise UsageError(
                f"--mean {_format_numbers(self.mean)} lies outside --input-range {_format_numbers(self.input_range)}; "
                "both must use the same scale"
            )

    def __str__(self) -> str:
        parameters = (
            f"range {_format_numbers(self.input_range)}, mean {_format_numbers(self.mean)}, std "
            f"{_format_numbers(self.std)}"
        )
        order = f"{self.layout}, BGR" if self.is_bgr else self.layout
        return f"{parameters}, {order}"

    @cached_property
    def affine_coefficients(self) -> tuple[Array, Array]:
        """The (scale, offset) for which input = scale * pixel + offset, with pixels in [0, 1]."""
        shape = (-1, 1, 1) if self.layout == CHANNELS_FIRST else (-1,)
        mean, std = np.reshape(self.mean, shape), np.reshape(self.std, shape)
        range_min, range_max = self.input_range
        return ((range_max - range_min) / std).astype(np.float32), ((range_min - mean) / std).astype(np.float32)


@dataclass(frozen=True)
class TransformNormalization:
    """Applies the user's transform to every image, for transforms that no `Normalization` reproduces."""

    transform: Transform

    def __call__(self, images: Array) -> Array:
        pil_images = (Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image) for image in images)
        return np.stack([np.asarray(self.transform(pil_image)) for pil_image in pil_images])

    def __str__(self) -> str:
        return "its own transform"


AnyNormalization = Normalization | TransformNormalization


def _parse_numbers(option: str, text: str | None) -> tuple[float, ...]:
    """Parse a list such as `0.5,0.4` or `[0.5, 0.4]`, or a range such as `0-255` or `0..1`."""
    if text is None:
        return ()
    try:
        numbers = tuple(map(float, _NUMBER_SEPARATOR.split(text.strip("[](), "))))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise UsageError(f"{option} must be comma-separated numbers, not {text!r}")
    return numbers


def _format_numbers(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:.7g}" for number in numbers)
