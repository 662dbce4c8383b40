"""Options that specify how IMAGES is read."""

from dataclasses import dataclass
from typing import Annotated

from blindprobe.options.base import Options, RangeConstraint

NO_LABELS = "none"
ALL_SPLITS = "all"
_BIT_DEPTH_RANGE = RangeConstraint(lambda bits: 1 <= bits <= 16, "must be from 1 to 16")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options, heading="Images"):
    label_column: str | None = None
    """The column, key or array with the true labels; a,b,c for one column of 0 and 1 for each class; or none."""
    split: str | None = None
    """The split to audit, such as val or a fold's number; or all, for every row of a table. Default: the test split."""
    bit_depth: Annotated[int | None, _BIT_DEPTH_RANGE] = None
    """The number of significant bits in 16-bit images, such as 12."""
