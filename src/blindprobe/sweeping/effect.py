"""The effect of a defense at one eps: a configuration against its reference, paired by image."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from statistics import fmean

from blindprobe.results.estimates import estimate_mean
from blindprobe.results.metrics import Metrics
from blindprobe.results.paired import PairedCounts
from blindprobe.store.row import Status
from blindprobe.sweeping.configuration_result import ConfigurationResult

_MIN_ATTACK_COST_RATIO = 3
# Fraction of the images whose correct clean prediction a defense may lose without an equal gain under attack.
_MAX_CLEAN_LOSS_FRACTION = 0.1
_UNDECIDED_STATUSES = (Status.ERROR, Status.BLOCKED, Status.GAVE_UP, Status.PENDING, None)


class Benefit(IntEnum):
    """The grounds for recommending a defense, in ascending order of precedence."""

    NONE = 0
    HIGHER_ATTACK_COST = 1
    MORE_IMAGES_CORRECT = 2


@dataclass(frozen=True)
class DefenseEffect:
    """The effect of the defense in `result`, relative to `reference`.

    Undecided images count against the defense, or in its favor if `is_best_case`.
    """

    result: ConfigurationResult
    reference: ConfigurationResult
    is_best_case: bool = False

    @cached_property
    def images(self) -> list[str]:
        """The images to which the goal applies, except those whose clean query failed in both configurations."""
        results = (self.reference, self.result)
        return [
            image
            for image, status in self.reference.metrics.statuses.items()
            if status is not Status.NOT_APPLICABLE
            and not all(_has_clean_query_error(result, image) for result in results)
        ]

    @cached_property
    def undecided_images(self) -> list[str]:
        both_statuses = (self.reference.metrics.statuses, self.result.metrics.statuses)
        return [
            image
            for image in self.images
            if any(statuses.get(image) in _UNDECIDED_STATUSES for statuses in both_statuses)
        ]

    @cached_property
    def correct_counts(self) -> PairedCounts:
        """The contingency table of the images classified correctly under attack, without and with the defense."""
        reference_correct_images = {
            image for image in self.images if _is_image_held(self.reference.metrics, image, not self.is_best_case)
        }
        defended_correct_images = {
            image for image in self.images if _is_image_held(self.result.metrics, image, self.is_best_case)
        }
        neither_count = len(self.images) - len(reference_correct_images | defended_correct_images)
        return PairedCounts(
            len(reference_correct_images & defended_correct_images),
            len(reference_correct_images - defended_correct_images),
            len(defended_correct_images - reference_correct_images),
            neither_count,
        )

    @property
    def correct_count(self) -> int:
        return self.correct_counts.both_count + self.correct_counts.gained_count

    @property
    def net_correct_change(self) -> int:
        return self.correct_counts.gained_count - self.correct_counts.lost_count

    @property
    def direction(self) -> int:
        """The sign of `net_correct_change`, or 0 if its 95% interval includes zero."""
        change = self.correct_counts.compute_change()
        return change.direction if change else 0

    @property
    def cost_ratio(self) -> float:
        """The ratio of the mean query counts, or 1 unless the counts rose significantly and on most images."""
        increases = [defended_queries - reference_queries for reference_queries, defended_queries in self._query_pairs]
        lower_bound = estimate_mean(increases).low
        if lower_bound is None or lower_bound <= 0 or 2 * sum(increase > 0 for increase in increases) <= len(increases):
            return 1.0
        reference_queries, defended_queries = zip(*self._query_pairs, strict=True)
        return fmean(defended_queries) / max(fmean(reference_queries), 1)

    @cached_property
    def benefit(self) -> Benefit:
        if self.result.lost_clean_count > max(self.net_correct_change, _MAX_CLEAN_LOSS_FRACTION * len(self.images)):
            return Benefit.NONE
        if self.direction > 0:
            return Benefit.MORE_IMAGES_CORRECT
        if self.net_correct_change >= 0 and self.cost_ratio >= _MIN_ATTACK_COST_RATIO:
            return Benefit.HIGHER_ATTACK_COST
        return Benefit.NONE

    @cached_property
    def _query_pairs(self) -> list[tuple[int, int]]:
        """The query counts without and with the defense, for each image that the reference does not misclassify."""
        statuses = self.reference.metrics.statuses
        return [
            (self._get_reference_queries(image), self._get_defended_queries(image))
            for image in self.images
            if statuses[image] is not Status.ALREADY_WRONG
        ]

    def _get_reference_queries(self, image: str) -> int:
        metrics = self.reference.direct_metrics
        if metrics.statuses[image] is Status.BROKEN:
            return metrics.worst_rows[image].queries
        return 0 if self.is_best_case and metrics.statuses[image] in _UNDECIDED_STATUSES else metrics.budget

    def _get_defended_queries(self, image: str) -> int:
        """Return the query count, or 0 for `already_wrong`, `abstained`, `unstable` or a transferred example."""
        metrics = self.result.direct_metrics
        if metrics.statuses.get(image) is Status.BROKEN:
            return metrics.worst_rows[image].queries
        return metrics.budget if _is_image_held(self.result.metrics, image, self.is_best_case) else 0


def _is_image_held(metrics: Metrics, image: str, value_if_undecided: bool) -> bool:
    status = metrics.statuses.get(image)
    return value_if_undecided if status in _UNDECIDED_STATUSES else status is Status.HELD


def _has_clean_query_error(result: ConfigurationResult, image: str) -> bool:
    row = result.metrics.worst_rows.get(image)
    return row is not None and row.status is Status.ERROR and not row.clean_file
