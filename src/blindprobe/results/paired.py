"""Paired statistics: one metric in two runs, on the same images."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from blindprobe.results.estimates import Estimate, estimate_paired_difference
from blindprobe.serialization import pin_key
from blindprobe.store.row import Row

RowPair = tuple[Row, Row]  # the rows of one image in the earlier and the later run


@dataclass(frozen=True)
class MetricChange:
    """A metric's value in both runs, and the estimate of `after - before`."""

    image_count: int = field(metadata=pin_key("images"))
    before: float
    after: float
    change: Estimate

    @property
    def direction(self) -> int:
        """1 for a significant increase, -1 for a significant decrease, and 0 if the interval includes zero."""
        if self.change.low is not None and self.change.low > 0:
            return 1
        if self.change.high is not None and self.change.high < 0:
            return -1
        return 0


@dataclass(frozen=True)
class PairedCounts:
    """A 2x2 contingency table of images by the runs in which a predicate is true."""

    both_count: int
    lost_count: int  # number of images for which the predicate is true in the earlier run only
    gained_count: int  # number of images for which the predicate is true in the later run only
    neither_count: int

    @classmethod
    def from_pairs(cls, pairs: list[RowPair], predicate: Callable[[Row], bool]) -> PairedCounts:
        counts = Counter((predicate(earlier_row), predicate(later_row)) for earlier_row, later_row in pairs)
        return cls(counts[True, True], counts[True, False], counts[False, True], counts[False, False])

    def add_discordant_pairs(self, *, lost_count: int, gained_count: int) -> PairedCounts:
        """Return a copy with `lost_count` and `gained_count` added to the two discordant counts."""
        return replace(self, lost_count=self.lost_count + lost_count, gained_count=self.gained_count + gained_count)

    def compute_change(self) -> MetricChange | None:
        """Return the change in the proportion of images for which the predicate is true, or None without images."""
        image_count = self.both_count + self.lost_count + self.gained_count + self.neither_count
        if not image_count:
            return None
        earlier_rate, later_rate = (
            (self.both_count + self.lost_count) / image_count,
            (self.both_count + self.gained_count) / image_count,
        )
        return MetricChange(
            image_count,
            earlier_rate,
            later_rate,
            estimate_paired_difference(self.both_count, self.lost_count, self.gained_count, self.neither_count),
        )
