"""Dithered quantization to 8-bit levels, under which a fractional radius still affects the image."""

from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array


@dataclass(frozen=True, eq=False)
class Dither:
    """Rounds each value up at its own threshold, which is fixed for the duration of a search.

    Ordinary rounding would change all pixels at the same radius, and hide any improvement of less than one level. With
    offsets uniform in [0, 1), a radius of 8.3 levels moves 30% of the values by 9 and the rest by 8.
    """

    offsets: Array  # float32, in 8-bit levels

    def round_levels(self, levels: Array | float) -> Array:
        """Return floor(levels + offsets) as uint8, clipped to [0, 255]."""
        shifted_levels: Array = levels + self.offsets
        return shifted_levels.clip(0, MAX_LEVEL, out=shifted_levels).astype(np.uint8)
