"""Which images of a run have a white-box result. The successes themselves are in the rows, as `ceiling_file`."""

from collections.abc import Iterable
from dataclasses import dataclass

from blindprobe.store.record import RunRecord
from blindprobe.store.row import Row, RowDetail, Status

# Number of white-box failures on black-box successes that indicates gradient masking. A single failure can be an image
# whose minimal perturbation is almost exactly eps.
_MIN_FAILURES_FOR_GRADIENT_MASKING = 2
# Values stored in run records that lack the key `white_box_applies`. They are part of those file formats, and must not
# change.
_LEGACY_DEFAULT_ATTACKS = ["auto"]
_LEGACY_DISABLED_REASON = "--ceiling is off"


@dataclass(frozen=True)
class WhiteBoxCoverage:
    skip_reason: str = ""  # why `unattacked_images` will not be attacked; empty if their attacks are pending
    unattacked_images: frozenset[str] = frozenset()  # `held` images without a completed attack on valid gradients
    error_messages: tuple[str, ...] = ()  # errors raised by the white-box attacks on `unattacked_images`
    sampled_count: int = 0  # number of black-box successes also attacked white-box, to detect gradient masking
    missed_count: int = 0  # number of those `sampled_count` images on which the white-box attack failed
    is_applicable: bool = False  # whether robust accuracy requires the white-box attack, even if it could not run
    is_legacy: bool = False  # whether the results were stored by a version that did not validate gradients

    @classmethod
    def from_record(cls, record: RunRecord, rows: Iterable[tuple[Row, RowDetail]]) -> WhiteBoxCoverage:
        unattacked_images, error_messages, sampled_results = set(), [], []
        for row, detail in rows:
            if row.status is Status.BROKEN and detail.is_white_box_success is not None:
                sampled_results.append(detail.is_white_box_success)
            is_file_missing = detail.is_white_box_success and not row.ceiling_file
            if row.status is Status.HELD and (detail.is_white_box_success is None or is_file_missing):
                unattacked_images.add(row.image)
                error_messages.append(detail.white_box_error)
        is_legacy = record.is_white_box_applicable is None
        return cls(
            skip_reason=record.white_box_skip_reason,
            unattacked_images=frozenset(unattacked_images),
            error_messages=tuple(filter(None, error_messages)),
            sampled_count=len(sampled_results),
            missed_count=sampled_results.count(False),
            is_applicable=_infer_applicability(record) if is_legacy else bool(record.is_white_box_applicable),
            is_legacy=is_legacy,
        )

    @property
    def has_masked_gradients(self) -> bool:
        """Whether black-box attacks outperformed the white-box attack, which indicates gradient masking."""
        return self.missed_count >= _MIN_FAILURES_FOR_GRADIENT_MASKING or 0 < self.missed_count == self.sampled_count

    def is_undecided(self, row: Row) -> bool:
        """Return whether the `held` `row` requires white-box evidence of robustness and has none."""
        if not self.is_applicable or row.ceiling_file:
            return False
        return row.image in self.unattacked_images or self.has_masked_gradients or self.is_legacy


def _infer_applicability(record: RunRecord) -> bool:
    """Derive `is_white_box_applicable` for a record without it. Only a local network has `weights` in its identity."""
    is_enabled = (
        record.white_box_skip_reason != _LEGACY_DISABLED_REASON and list(record.attacks) == _LEGACY_DEFAULT_ATTACKS
    )
    return is_enabled and "weights" in record.identity and not record.threat.ball.is_minimizing
