"""Aggregate metrics of result rows. Every metric takes each image's worst case over the attacks."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from blindprobe.results.estimates import (
    Bounds,
    Estimate,
    compute_rate_bounds,
    estimate_censored_median,
    estimate_mean,
    estimate_median,
    estimate_proportion,
)
from blindprobe.results.rows import get_reason_code, has_changed_prediction, has_label_and_clean_prediction, is_correct
from blindprobe.results.white_box import WhiteBoxCoverage
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import Row, Status

_STATUSES_WORST_FIRST = (
    Status.BROKEN,
    Status.UNSTABLE,
    Status.ALREADY_WRONG,
    Status.NOT_APPLICABLE,
    Status.ERROR,
    Status.BLOCKED,
    Status.GAVE_UP,
    Status.PENDING,
    Status.ABSTAINED,
    Status.HELD,
)
_FAILED_ATTACK_STATUSES = (Status.ABSTAINED, Status.HELD)
_UNDECIDED_STATUSES = (Status.ERROR, Status.BLOCKED, Status.GAVE_UP, Status.PENDING, None)
_QUERIES_PER_PRICE_UNIT = 1000


@dataclass(frozen=True)
class Metrics:
    """The metrics of a sequence of rows, as in `Metrics(rows, budget=2000).success_rate`.

    An image is *undecided* if its status is `error`, `blocked`, `gave_up` or `pending`, or if one of its attacks has
    not run. It is *inconclusive* if it is undecided or not reached. A rate, mean or median that an inconclusive
    image could change has no value: use its `_bounds` property, or `decided_subset` to exclude those images.

    A `_count` property counts images, unless its name says rows.
    """

    rows: Sequence[Row]
    budget: int  # maximum query count per image and attack
    attack_count: int = 1  # number of attacks; an image needs a row for each to count as `held`
    planned_count: int = 0  # number of images in the run, including those that it has not reached
    price: float | None = None  # cost of 1,000 queries
    # Whether `--eps min` is set: the worst case is then the success with the smallest distance, not the fewest queries.
    is_minimizing: bool = False
    white_box: WhiteBoxCoverage = field(default_factory=WhiteBoxCoverage)
    class_sizes: Mapping[str, int] = field(default_factory=dict)  # `planned_count` by true label
    unassigned_count: int = 0  # in per-class metrics, the number of undecided or unreached images of unknown class
    missing_evidence: str = ""  # why the failed attacks cannot pass a gate; empty if they can

    @cached_property
    def worst_rows(self) -> dict[str, Row]:
        """The worst-case row of each image, which determines its status."""
        return {image: min(rows, key=self._get_severity_key) for image, rows in self._rows_by_image.items()}

    @cached_property
    def statuses(self) -> dict[str, Status | None]:
        """The status of each image, or None if all its attacks so far have failed and another has yet to run."""
        incomplete_images = {image for image, rows in self._rows_by_image.items() if len(rows) < self.attack_count}
        return {
            image: None if row.status in _FAILED_ATTACK_STATUSES and image in incomplete_images else row.status
            for image, row in self.worst_rows.items()
        }

    @cached_property
    def counts(self) -> Counter[Status | None]:
        return Counter(self.statuses.values())

    @cached_property
    def reason_codes(self) -> dict[str, str]:
        """The reason code of each image's status."""
        return {
            image: ReasonCode.SEARCH_PENDING if self.statuses[image] is None else get_reason_code(row)
            for image, row in self.worst_rows.items()
        }

    @cached_property
    def reason_counts(self) -> Counter[str]:
        return Counter(self.reason_codes.values())

    @cached_property
    def decided_subset(self) -> Metrics:
        """The metrics without the inconclusive images. Fast successes finish first, so this is not a random sample."""
        if not self.inconclusive_count:
            return self
        rows = [row for row in self.rows if self.statuses[row.image] not in _UNDECIDED_STATUSES]
        return replace(self, rows=rows, planned_count=0, class_sizes={}, unassigned_count=0)

    @cached_property
    def breaks(self) -> list[Row]:
        """The worst-case row of each image with a verified adversarial example (status `broken`)."""
        return [row for row in self.worst_rows.values() if row.status is Status.BROKEN]

    @property
    def image_count(self) -> int:
        return len(self.worst_rows)

    @property
    def applicable_count(self) -> int:
        """The number of images to which the goal applies."""
        return self.image_count - self.counts[Status.NOT_APPLICABLE]

    @property
    def eligible_count(self) -> int:
        """The number of applicable images that are not misclassified without an attack."""
        return self.applicable_count - self.counts[Status.ALREADY_WRONG]

    @property
    def attacked_count(self) -> int:
        """The number of eligible images without an error, which leaves eligibility unknown."""
        return self.eligible_count - self.counts[Status.ERROR]

    @property
    def broken_count(self) -> int:
        return self.counts[Status.BROKEN]

    @property
    def held_count(self) -> int:
        return self.counts[Status.HELD]

    @cached_property
    def white_box_successes(self) -> list[Row]:
        """The rows of `held` images on which the white-box attack succeeded."""
        return [
            row for image, row in self.worst_rows.items() if row.ceiling_file and self.statuses[image] is Status.HELD
        ]

    @cached_property
    def white_box_missing_count(self) -> int:
        """The number of `held` images without a completed white-box attack."""
        return sum(
            status is Status.HELD and image in self.white_box.unattacked_images
            for image, status in self.statuses.items()
        )

    @property
    def white_box_pending_count(self) -> int:
        """The number of `held` images that a resumed run would attack white-box."""
        return 0 if self.white_box.skip_reason else self.white_box_missing_count

    @cached_property
    def unmeasured_count(self) -> int:
        """The number of `held` images that require a valid white-box result and have none."""
        held_rows = (row for image, row in self.worst_rows.items() if self.statuses[image] is Status.HELD)
        return max(sum(map(self.white_box.is_undecided, held_rows)), self.white_box_pending_count)

    @property
    def robust_count(self) -> int:
        """The number of `held` images without a white-box success."""
        return self.held_count - len(self.white_box_successes)

    @property
    def abstained_count(self) -> int:
        return self.counts[Status.ABSTAINED]

    @property
    def undecided_count(self) -> int:
        return sum(self.counts[status] for status in _UNDECIDED_STATUSES)

    @property
    def not_reached_count(self) -> int:
        return max(self.planned_count - self.image_count, 0)

    @property
    def decided_count(self) -> int:
        """The number of eligible images whose attacks have a conclusive result."""
        return self.eligible_count - self.undecided_count

    @property
    def inconclusive_count(self) -> int:
        """The number of images on which an attack may still succeed or fail."""
        return self.undecided_count + self._rowless_image_count

    @property
    def pending_count(self) -> int:
        """The number of undecided images with outstanding work and no error."""
        return self.counts[Status.PENDING] + self.counts[None]

    @cached_property
    def never_attacked_count(self) -> int:
        """The number of inconclusive images for which no attack query got a response."""
        failed_images = [image for image, status in self.statuses.items() if status in (Status.ERROR, Status.BLOCKED)]
        return self.not_reached_count + sum(
            not any(row.queries for row in self._rows_by_image[image]) for image in failed_images
        )

    @cached_property
    def held_with_changed_prediction_count(self) -> int:
        """The number of `held` images whose best candidate changed the prediction without meeting the goal."""
        held_rows = [row for row in self.rows if self.statuses[row.image] is Status.HELD]
        return len({row.image for row in held_rows if has_changed_prediction(row)})

    @property
    def missing_row_count(self) -> int:
        return max(self.planned_count, self.image_count) * self.attack_count - len(self.rows)

    @property
    def is_complete(self) -> bool:
        """Whether every attack has a final status on every image, and no white-box attack is pending."""
        return not (self.missing_row_count or self.white_box_pending_count) and all(
            row.status.is_final for row in self.rows
        )

    @property
    def success_rate(self) -> Estimate:
        """The attack success rate: the fraction of eligible images that are `broken`."""
        return (
            estimate_proportion(self.broken_count, self.eligible_count) if not self.inconclusive_count else Estimate()
        )

    @property
    def success_bounds(self) -> Bounds | None:
        return compute_rate_bounds(
            self.broken_count, self.inconclusive_count, self.eligible_count + self._rowless_image_count
        )

    @property
    def robust_accuracy(self) -> Estimate:
        """The fraction of applicable images on which all attacks failed, including the white-box attack."""
        return Estimate() if self._reported_unmeasured_count else self._estimate_accuracy(self.robust_count)

    @property
    def robust_bounds(self) -> Bounds | None:
        return self.compute_robust_bounds(self._reported_unmeasured_count)

    def compute_robust_bounds(self, unmeasured_count: int) -> Bounds | None:
        """Return the range of robust accuracy if `unmeasured_count` of the `held` images are inconclusive too."""
        image_count = self.applicable_count + self._rowless_image_count
        return compute_rate_bounds(
            self.robust_count - unmeasured_count, self.inconclusive_count + unmeasured_count, image_count
        )

    @property
    def robust_accuracy_to_queries(self) -> Estimate:
        """The robust accuracy without the white-box attack."""
        return self._estimate_accuracy(self.held_count)

    @property
    def robust_bounds_to_queries(self) -> Bounds | None:
        return compute_rate_bounds(
            self.held_count, self.inconclusive_count, self.applicable_count + self._rowless_image_count
        )

    @cached_property
    def labeled_rows(self) -> list[Row]:
        """The worst-case rows of the images that have a true label and a clean prediction."""
        return [row for row in self.worst_rows.values() if has_label_and_clean_prediction(row)]

    @property
    def correct_count(self) -> int:
        return sum(map(is_correct, self.labeled_rows))

    @property
    def clean_accuracy(self) -> Estimate:
        return (
            Estimate()
            if self._missing_clean_prediction_count
            else estimate_proportion(self.correct_count, len(self.labeled_rows))
        )

    @property
    def clean_bounds(self) -> Bounds | None:
        if not self.labeled_rows:
            return None
        return compute_rate_bounds(
            self.correct_count,
            self._missing_clean_prediction_count,
            len(self.labeled_rows) + self._missing_clean_prediction_count,
        )

    @cached_property
    def mean_queries(self) -> Estimate:
        """The mean query count of the successful attacks."""
        return self._estimate_statistic_if_decided(estimate_mean, [row.queries for row in self.breaks])

    @cached_property
    def median_queries(self) -> Estimate:
        """The median query count of the successful attacks."""
        return self._estimate_statistic_if_decided(estimate_median, [row.queries for row in self.breaks])

    @cached_property
    def mean_queries_all(self) -> Estimate:
        """The mean query count over all eligible images. A failed attack counts as `budget`."""
        return self._estimate_statistic_if_decided(estimate_mean, self._censored_query_counts)

    @property
    def mean_queries_all_bounds(self) -> Bounds | None:
        """The range of `mean_queries_all` if each inconclusive image takes from 0 to `budget` queries."""
        image_count, query_count = self.decided_count + self.inconclusive_count, sum(self._censored_query_counts)
        if not image_count:
            return None
        max_query_count = query_count + self.inconclusive_count * self.budget
        return Bounds(query_count / image_count, max_query_count / image_count, self.inconclusive_count)

    @cached_property
    def median_queries_censored(self) -> Estimate:
        """The query count within which attacks succeed on half of the images, censored at `budget`.

        An `already_wrong` image counts as 0, so the value cannot rise when any one image becomes less robust.
        """
        misclassified_query_counts = [0] * self.counts[Status.ALREADY_WRONG]
        return self._estimate_statistic_if_decided(
            estimate_censored_median, misclassified_query_counts + self._censored_query_counts
        )

    @cached_property
    def median_distance(self) -> Estimate:
        """The median perturbation size of the successful attacks, for pixels in [0, 1]."""
        return self._estimate_statistic_if_decided(estimate_median, self._min_distances)

    @cached_property
    def median_distance_censored(self) -> Estimate:
        """The median perturbation size, in which a failed attack counts as infinity and `already_wrong` as 0."""
        misclassified_distances, failed_attack_distances = (
            [0.0] * self.counts[Status.ALREADY_WRONG],
            [math.inf] * (self.decided_count - self.broken_count),
        )
        return self._estimate_statistic_if_decided(
            estimate_censored_median, misclassified_distances + self._min_distances + failed_attack_distances
        )

    @property
    def smallest_distance(self) -> float | None:
        return min(self._min_distances, default=None)

    @property
    def cost_of_break(self) -> float | None:
        """The cost of `median_queries`. None under `--eps min`, where every attack uses its entire budget."""
        query_count = self.median_queries.value
        return None if query_count is None or self.is_minimizing else self.compute_cost(query_count)

    def compute_cost(self, query_count: float) -> float | None:
        """Return the cost of `query_count` queries in the currency of `price`, or None without a price."""
        return None if self.price is None else query_count * self.price / _QUERIES_PER_PRICE_UNIT

    @property
    def curve(self) -> list[tuple[float, float]] | None:
        """(query count, attack success rate within that count), at each point where the rate increases."""
        return None if self.inconclusive_count else self.curve_lower_bound

    @property
    def curve_lower_bound(self) -> list[tuple[float, float]]:
        """The lower bound of `curve`, which counts each undecided or unreached image as a failed attack."""
        return self._build_cumulative_curve(row.queries for row in self.breaks)

    @property
    def eps_curve(self) -> list[tuple[float, float]] | None:
        """(eps, attack success rate within that distance), at each point where the rate increases."""
        return None if self.inconclusive_count else self.eps_curve_lower_bound

    @property
    def eps_curve_lower_bound(self) -> list[tuple[float, float]]:
        """The lower bound of `eps_curve`, which counts each undecided or unreached image as a failed attack."""
        return self._build_cumulative_curve(self._min_distances)

    @property
    def area(self) -> float | None:
        """The sum of the attack success rate over the budgets 1 to `budget`, as in Li et al. (2020)."""
        sufficient_budget_count = sum(self.budget - max(row.queries, 1) + 1 for row in self.breaks)
        return (
            sufficient_budget_count / self.eligible_count
            if self.eligible_count and not self.inconclusive_count
            else None
        )

    @cached_property
    def by_attack(self) -> dict[str, Metrics]:
        groups = _group_rows(self.rows, lambda row: row.attack)
        return {attack: replace(self, rows=rows, attack_count=1) for attack, rows in groups.items()}

    @cached_property
    def by_class(self) -> dict[str, Metrics]:
        """The metrics by true label or, without one, by clean prediction. A class that was not reached has no rows."""
        groups = _group_rows(self.rows, lambda row: row.label or row.clean_label)
        classes = {
            name: replace(self, rows=groups.get(name, []), planned_count=self.class_sizes.get(name, 0), class_sizes={})
            for name in sorted({*groups, *self.class_sizes})
            if name
        }
        unassigned_count = len(
            {row.image for row in groups.get("", []) if self.statuses[row.image] in _UNDECIDED_STATUSES}
        )
        if self.not_reached_count:
            unassigned_count += max(
                self.not_reached_count - sum(metrics.not_reached_count for metrics in classes.values()), 0
            )
        return {name: replace(metrics, unassigned_count=unassigned_count) for name, metrics in classes.items()}

    @property
    def _reported_unmeasured_count(self) -> int:
        """The number of `held` images that make the reported robust accuracy a range.

        For a run of format version 1 or 2, only pending white-box attacks count, so it still reports its robust
        accuracy, although no gate accepts it.
        """
        return self.white_box_pending_count if self.white_box.is_legacy else self.unmeasured_count

    @property
    def _rowless_image_count(self) -> int:
        return self.not_reached_count + self.unassigned_count

    @cached_property
    def _missing_clean_prediction_count(self) -> int:
        """The number of images that have, or may have, a true label but no clean prediction."""
        return (
            sum(bool(row.label) for row in self.worst_rows.values())
            - len(self.labeled_rows)
            + self._rowless_image_count
        )

    @property
    def _censored_query_counts(self) -> list[int]:
        """The query count of each decided eligible image, with `budget` for a failed attack."""
        return [row.queries for row in self.breaks] + [self.budget] * (self.decided_count - self.broken_count)

    @cached_property
    def _rows_by_image(self) -> dict[str, list[Row]]:
        return _group_rows(self.rows, lambda row: row.image)

    @property
    def _min_distances(self) -> list[float]:
        """The smallest perturbation size of each `broken` image, over its attacks."""
        min_distances = []
        for rows in self._rows_by_image.values():
            distances = [row.distance for row in rows if row.status is Status.BROKEN and row.distance is not None]
            if distances:
                min_distances.append(min(distances))
        return min_distances

    def _get_severity_key(self, row: Row) -> tuple[int, float, int]:
        """Return a sort key that is smallest for the worst case."""
        distance = row.distance if self.is_minimizing else None
        return _STATUSES_WORST_FIRST.index(row.status), distance or 0.0, row.queries

    def _estimate_accuracy(self, count: int) -> Estimate:
        return Estimate() if self.inconclusive_count else estimate_proportion(count, self.applicable_count)

    def _estimate_statistic_if_decided(
        self, estimator: Callable[[Sequence[float]], Estimate], values: Sequence[float]
    ) -> Estimate:
        return Estimate() if self.inconclusive_count else estimator(values)

    def _build_cumulative_curve(self, values: Iterable[float]) -> list[tuple[float, float]]:
        counts, image_count = Counter(sorted(values)), self.decided_count + self.inconclusive_count
        return [
            (value, cumulative_count / image_count)
            for value, cumulative_count in zip(counts, accumulate(counts.values()), strict=True)
        ]


def _group_rows(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)
