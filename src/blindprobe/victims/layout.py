"""Axis orders of image tensors. Images are (N, H, W, C) everywhere except in a network's input."""

from collections.abc import Sequence

from blindprobe.arrays import Array

CHANNELS_FIRST = "nchw"
CHANNELS_LAST = "nhwc"
LAYOUTS = (CHANNELS_FIRST, CHANNELS_LAST)
CHANNEL_COUNTS = (1, 3)  # greyscale and RGB


def get_axis_order(layout: str) -> tuple[int, ...]:
    """Return the permutation that converts (N, H, W, C) images to `layout`."""
    return tuple(CHANNELS_LAST.index(axis) for axis in layout)


def to_channels_last(batch: Array, layout: str) -> Array:
    return batch.transpose([layout.index(axis) for axis in CHANNELS_LAST])


def split_image_shape[Side](shape: Sequence[Side], layout: str) -> tuple[Side, Side, Side]:
    """Return the (channels, height, width) of `shape`, which may include a batch axis."""
    first_side, middle_side, last_side = shape[-3:]
    return (last_side, first_side, middle_side) if layout == CHANNELS_LAST else (first_side, middle_side, last_side)


def find_compatible_layouts(shape: Sequence[int | None]) -> list[str]:
    """Return the layouts in which `shape` has 1 or 3 channels."""
    return [layout for layout in LAYOUTS if split_image_shape(shape, layout)[0] in CHANNEL_COUNTS]
