"""The metrics of one configuration, and their paired changes against its reference configuration."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from blindprobe.report.api import Results
from blindprobe.results.comparison import Comparison
from blindprobe.results.estimates import Estimate
from blindprobe.results.metrics import Metrics
from blindprobe.results.paired import MetricChange, PairedCounts, RowPair
from blindprobe.results.rows import has_clean_prediction, is_correct
from blindprobe.store.row import Row, Status
from blindprobe.sweeping.configurations import Configuration
from blindprobe.sweeping.reference_labels import apply_reference_labels
from blindprobe.sweeping.transfer import TransferredExample

_ATTACKED_STATUSES = (Status.BROKEN, Status.UNSTABLE, Status.ABSTAINED, Status.HELD)


@dataclass(frozen=True, repr=False, eq=False)
class ConfigurationResult:
    """The metrics of one configuration, and their changes against `reference`, paired by image.

    A `_change` property is None without a reference, or if no image is decided in both runs.
    """

    configuration: Configuration
    title: str
    defense_title: str  # `title` without eps, which the defender cannot choose
    run: Results  # the configuration's audit, without the transferred examples
    transferred_examples: Sequence[TransferredExample]
    reference: ConfigurationResult | None  # the result of the configuration that `choose_reference` returns

    @cached_property
    def direct_metrics(self) -> Metrics:
        """The metrics of the attacks in `run`, with the undefended model's labels. Use them for query counts."""
        if self.reference is None or self.configuration.defense is None:
            return self.run.metrics
        return replace(
            self.run.metrics, rows=apply_reference_labels(self.run.rows, self.reference.run.metrics.worst_rows)
        )

    @cached_property
    def transferred_images(self) -> set[str]:
        """The images that count as `broken` by an adversarial example from a stricter configuration."""
        statuses = self.direct_metrics.statuses
        return {
            example.image
            for example in self.transferred_examples
            if statuses[example.image] not in (Status.ALREADY_WRONG, Status.PENDING)
        }

    @cached_property
    def metrics(self) -> Metrics:
        """`direct_metrics` with the transferred examples. Use them for image counts, not for query counts."""
        direct_metrics, transferred_images = self.direct_metrics, self.transferred_images
        rows = [
            replace(row, status=Status.BROKEN) if row.image in transferred_images else row
            for row in direct_metrics.rows
        ]
        return replace(direct_metrics, rows=rows)

    @property
    def robust_accuracy(self) -> Estimate:
        """The black-box robust accuracy. A defense cannot raise it by refusing or misclassifying more images."""
        return self.metrics.robust_accuracy_to_queries

    @cached_property
    def robust_accuracy_change(self) -> MetricChange | None:
        return self._compute_rate_change(
            (*_ATTACKED_STATUSES, Status.ALREADY_WRONG), lambda row: row.status is Status.HELD
        )

    @cached_property
    def success_rate_change(self) -> MetricChange | None:
        return self._compute_rate_change(_ATTACKED_STATUSES, lambda row: row.status is Status.BROKEN)

    @cached_property
    def clean_accuracy_change(self) -> MetricChange | None:
        return self.labeled_clean_counts.compute_change()

    @cached_property
    def labeled_clean_counts(self) -> PairedCounts:
        """The contingency table of the labeled images whose clean prediction is correct."""
        return PairedCounts.from_pairs([pair for pair in self._clean_pairs if pair[0].label], is_correct)

    @cached_property
    def unlabeled_clean_counts(self) -> PairedCounts:
        """The contingency table of the unlabeled images whose clean prediction equals the undefended model's."""
        return PairedCounts.from_pairs([pair for pair in self._clean_pairs if not pair[0].label], is_correct)

    @property
    def lost_clean_count(self) -> int:
        """The net decrease in the number of correct clean predictions."""
        return sum(
            counts.lost_count - counts.gained_count
            for counts in (self.labeled_clean_counts, self.unlabeled_clean_counts)
        )

    @cached_property
    def mean_queries_change(self) -> MetricChange | None:
        """The change in the mean query count, in which a failed direct attack counts as the budget."""
        if self.reference is None:
            return None
        return Comparison(self.reference.run, replace(self.run, rows=list(self.direct_metrics.rows))).mean_queries_all

    @property
    def query_limits(self) -> list[int]:
        """The powers of ten below the budget, and the budget."""
        budget = self.run.record.threat.budget
        return [*(10**exponent for exponent in range(1, len(str(budget - 1)))), budget]

    def count_successes_within(self, query_limit: int) -> int:
        return sum(row.queries <= query_limit for row in self.direct_metrics.breaks)

    @cached_property
    def _clean_pairs(self) -> list[RowPair]:
        """The reference's row and this configuration's, for each image with a clean prediction in both."""
        if self.reference is None:
            return []
        rows = self.metrics.worst_rows
        pairs = [(row, rows[image]) for image, row in self.reference.metrics.worst_rows.items() if image in rows]
        return [pair for pair in pairs if all(map(has_clean_prediction, pair))]

    def _compute_rate_change(
        self, statuses: Collection[Status], predicate: Callable[[Row], bool]
    ) -> MetricChange | None:
        """Return the change in the rate of `predicate`, over the images with one of `statuses` in both runs."""
        if self.reference is None:
            return None
        reference_metrics, configuration_metrics = self.reference.metrics, self.metrics
        images = [image for image, status in reference_metrics.statuses.items() if status in statuses]
        paired_images = [image for image in images if configuration_metrics.statuses.get(image) in statuses]
        return PairedCounts.from_pairs(
            [(reference_metrics.worst_rows[image], configuration_metrics.worst_rows[image]) for image in paired_images],
            predicate,
        ).compute_change()

    def __repr__(self) -> str:
        return (
            f"<ConfigurationResult {self.title!r}: attack succeeded on {self.metrics.broken_count} of "
            f"{self.metrics.eligible_count} images>"
        )
