"""The paired comparison of two runs, whose rows are matched by image name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from blindprobe.results.estimates import estimate_mean
from blindprobe.results.paired import MetricChange, PairedCounts, RowPair
from blindprobe.results.prediction_shift import PredictionShift, measure_prediction_shift
from blindprobe.results.rows import has_clean_prediction, has_label_and_clean_prediction, is_correct
from blindprobe.results.stored_run import StoredRun
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.record import RunRecord
from blindprobe.store.row import Row, Status
from blindprobe.store.run_store import RunStore

_DECIDED_STATUSES = (Status.BROKEN, Status.UNSTABLE, Status.ABSTAINED, Status.HELD, Status.ALREADY_WRONG)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The change in each metric from the run `before` to the run `after`.

    A metric is None if no paired image contributes to it. As in a gate, `unstable` counts as a successful attack.
    """

    before: StoredRun
    after: StoredRun

    @cached_property
    def pairs(self) -> list[RowPair]:
        """The worst-case rows of each image that both runs have."""
        later_rows = self.after.metrics.worst_rows
        return [
            (row, later_rows[image]) for image, row in self.before.metrics.worst_rows.items() if image in later_rows
        ]

    @cached_property
    def undecided_images(self) -> list[str]:
        """The paired images that are undecided in either run."""
        resolved_statuses = (*_DECIDED_STATUSES, Status.NOT_APPLICABLE)
        earlier_statuses, later_statuses = self.before.metrics.statuses, self.after.metrics.statuses
        images = [row.image for row, _ in self.pairs]
        return [
            image
            for image in images
            if earlier_statuses[image] not in resolved_statuses or later_statuses[image] not in resolved_statuses
        ]

    @cached_property
    def unreadable_images(self) -> set[str]:
        """The images that neither run could load. They favor neither model."""
        return {pair[0].image for pair in self.pairs if all(map(_is_unreadable, pair))}

    @cached_property
    def unresolved_images(self) -> list[str]:
        """The readable images for which a run has no result: absent, undecided, or newly `not_applicable`."""
        earlier_statuses, later_statuses = self.before.metrics.statuses, self.after.metrics.statuses
        return [
            image
            for image in earlier_statuses | later_statuses
            if not (has_result(self.before, image) and has_result(self.after, image))
            and earlier_statuses.get(image) is not Status.NOT_APPLICABLE
            and image not in self.unreadable_images
        ]

    @cached_property
    def pixel_mismatches(self) -> list[str]:
        """The paired images with a clean prediction in both runs, but without equal pixel digests."""
        images = [pair[0].image for pair in self.pairs if all(map(has_clean_prediction, pair))]
        earlier_digests, later_digests = (_load_pixel_digests(run, images) for run in (self.before, self.after))
        return [
            image for image in images if not earlier_digests[image] or earlier_digests[image] != later_digests[image]
        ]

    @cached_property
    def label_mismatches(self) -> list[str]:
        """The paired images whose true label or target class differs between the runs."""
        return [
            earlier_row.image
            for earlier_row, later_row in self.pairs
            if (earlier_row.label, earlier_row.target) != (later_row.label, later_row.target)
        ]

    @cached_property
    def prediction_shift(self) -> PredictionShift:
        return measure_prediction_shift(self.pairs)

    @cached_property
    def success_counts(self) -> PairedCounts:
        return PairedCounts.from_pairs(self._attacked_pairs, lambda row: row.status in (Status.BROKEN, Status.UNSTABLE))

    @cached_property
    def robust_counts(self) -> PairedCounts:
        """The contingency table of robust images.

        White-box successes count only if both runs have complete white-box results.
        """
        if self.has_white_box_in_both_runs:
            return PairedCounts.from_pairs(
                self._decided_pairs, lambda row: row.status is Status.HELD and not row.ceiling_file
            )
        return PairedCounts.from_pairs(self._decided_pairs, lambda row: row.status is Status.HELD)

    @property
    def success_rate(self) -> MetricChange | None:
        return self.success_counts.compute_change()

    @property
    def robust_accuracy(self) -> MetricChange | None:
        return self.robust_counts.compute_change()

    @cached_property
    def clean_accuracy(self) -> MetricChange | None:
        labeled_pairs = [pair for pair in self.pairs if all(map(has_label_and_clean_prediction, pair))]
        return PairedCounts.from_pairs(labeled_pairs, is_correct).compute_change()

    @cached_property
    def mean_queries_all(self) -> MetricChange | None:
        """The change in the mean query count over the attacked images, or None under `--eps min`.

        Query counts are censored at the smaller budget, so that a larger budget is not mistaken for robustness.
        """
        if self.before.metrics.is_minimizing or self.after.metrics.is_minimizing:
            return None
        budget = min(self.before.record.threat.budget, self.after.record.threat.budget)
        return _compute_mean_change(
            self._attacked_pairs, lambda row: min(row.queries, budget) if row.status is Status.BROKEN else budget
        )

    @cached_property
    def mean_distance(self) -> MetricChange | None:
        """The mean perturbation size of two `--eps min` runs, over the images on which both attacks succeeded."""
        if (
            not (self.before.metrics.is_minimizing and self.after.metrics.is_minimizing)
            or "norm" in self.threat_model_differences
        ):
            return None
        successful_pairs = [pair for pair in self.pairs if all(row.status is Status.BROKEN for row in pair)]
        return _compute_mean_change(successful_pairs, lambda row: row.distance or 0.0)

    @cached_property
    def threat_model_differences(self) -> dict[str, tuple[Any, Any]]:
        """The earlier and the later value of each threat model setting that differs."""
        earlier_settings, later_settings = (
            _get_threat_model_settings(self.before.record),
            _get_threat_model_settings(self.after.record),
        )
        return {
            name: (value, later_settings[name])
            for name, value in earlier_settings.items()
            if value != later_settings[name]
        }

    def describe_threat_model_differences(self) -> str:
        earlier_record, later_record = self.before.record, self.after.record
        return "; ".join(
            f"{name} {_format_setting(earlier_record, name)} -> {_format_setting(later_record, name)}"
            for name in self.threat_model_differences
        )

    @cached_property
    def _decided_pairs(self) -> list[RowPair]:
        earlier_statuses, later_statuses = self.before.metrics.statuses, self.after.metrics.statuses
        return [
            pair
            for pair in self.pairs
            if earlier_statuses[pair[0].image] in _DECIDED_STATUSES
            and later_statuses[pair[0].image] in _DECIDED_STATUSES
        ]

    @property
    def has_white_box_in_both_runs(self) -> bool:
        """Whether every `held` image of both runs was also attacked white-box."""
        return not (self.before.metrics.white_box_missing_count or self.after.metrics.white_box_missing_count)

    @property
    def _attacked_pairs(self) -> list[RowPair]:
        return [pair for pair in self._decided_pairs if all(row.status is not Status.ALREADY_WRONG for row in pair)]


def has_result(run: StoredRun, image: str) -> bool:
    """Return whether the goal applies to `image` in `run`, and the run has decided it."""
    return run.metrics.statuses.get(image) in _DECIDED_STATUSES


def _is_unreadable(row: Row) -> bool:
    return row.reason_code == ReasonCode.IMAGE_ERROR and not row.clean_file


def _load_pixel_digests(run: StoredRun, images: list[str]) -> dict[str, bytes | None]:
    with RunStore(run.folder) as store:
        return {image: store.get_pixel_digest(image) for image in images}


def _compute_mean_change(pairs: list[RowPair], get_value: Callable[[Row], float]) -> MetricChange | None:
    if not pairs:
        return None
    earlier_values = [get_value(row) for row, _ in pairs]
    later_values = [get_value(row) for _, row in pairs]
    differences = [
        later_value - earlier_value for earlier_value, later_value in zip(earlier_values, later_values, strict=True)
    ]
    return MetricChange(len(pairs), fmean(earlier_values), fmean(later_values), estimate_mean(differences))


def _get_threat_model_settings(record: RunRecord) -> dict[str, Any]:
    """Return the settings that must be equal in both runs for a change to be attributable to the model."""
    return record.threat.to_settings() | {
        "attacks": record.attacks,
        "surrogates": record.surrogates,
        "sizes": record.image_sizes,
    }


def _format_setting(record: RunRecord, name: str) -> str:
    ball = record.threat.ball
    if name == "eps":
        return "min" if ball.is_minimizing else ball.metric.format_eps(ball.eps)
    if name == "attacks":
        return ", ".join(f"{attack} {parameters or ''}".strip() for attack, parameters in record.attacks.items())
    value = _get_threat_model_settings(record)[name]
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return str(value)
