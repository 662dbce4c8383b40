"""The disagreement between two runs' clean predictions, which exposes a model that is robust by being constant."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from blindprobe.formatting import format_percent
from blindprobe.results.rows import has_clean_prediction, is_correct
from blindprobe.store.row import Row

MAX_CHANGED_FRACTION = 0.25
# Maximum weight of a class in the class-balanced mean, in images. Larger classes have equal weights, and a class with a
# single image has less.
_MAX_CLASS_WEIGHT = 5


@dataclass(frozen=True)
class PredictionShift:
    changed_fraction: float  # fraction of changed predictions: the larger of its per-image and class-balanced means
    has_collapsed: bool  # the later model gives one prediction for all images, and the earlier one gave several

    @property
    def is_excessive(self) -> bool:
        return self.has_collapsed or self.changed_fraction > MAX_CHANGED_FRACTION

    def __str__(self) -> str:
        if self.has_collapsed:
            return "the later model gives the same clean prediction for every image"
        changed_percent, max_percent = format_percent(self.changed_fraction), format_percent(MAX_CHANGED_FRACTION)
        return f"{changed_percent} of the clean predictions changed, by image or by class (limit {max_percent})"


def measure_prediction_shift(pairs: Sequence[tuple[Row, Row]]) -> PredictionShift:
    """Compare the earlier and the later row of each of `pairs`, ignoring those that lack a clean prediction."""
    predicted_pairs = [pair for pair in pairs if all(map(has_clean_prediction, pair))]
    if not predicted_pairs:
        return PredictionShift(0.0, has_collapsed=False)

    distances_by_class = defaultdict(list)
    for earlier_row, later_row in predicted_pairs:
        distances_by_class[earlier_row.clean_label].append(_compute_prediction_distance(earlier_row, later_row))
    class_means = [fmean(distances) for distances in distances_by_class.values()]
    class_sizes = [len(distances) for distances in distances_by_class.values()]
    image_mean = fmean(class_means, class_sizes)
    balanced_mean = fmean(class_means, [min(size, _MAX_CLASS_WEIGHT) for size in class_sizes])

    later_predictions = {later_row.clean_label for _, later_row in predicted_pairs}
    has_collapsed = len(later_predictions) == 1 and len(distances_by_class) > 1 and image_mean > 0
    return PredictionShift(max(image_mean, balanced_mean), has_collapsed)


def _compute_prediction_distance(earlier_row: Row, later_row: Row) -> float:
    """Return the Jaccard distance or, given true labels, 1 for a correct prediction that became wrong and else 0."""
    if earlier_row.label and later_row.label:
        return float(is_correct(earlier_row) and not is_correct(later_row))
    earlier_labels, later_labels = set(earlier_row.clean_label.split("|")), set(later_row.clean_label.split("|"))
    return len(earlier_labels ^ later_labels) / len(earlier_labels | later_labels)
