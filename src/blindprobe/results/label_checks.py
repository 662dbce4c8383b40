"""Detection of wrong labels or preprocessing, which would invalidate every other metric."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist

from blindprobe.results.metrics import Metrics

_MIN_IMAGE_COUNT = 5
# Number of misclassified images from which a constant prediction counts as chance level, at any class balance.
_MIN_ERRORS_OF_CONSTANT_PREDICTION = 3
_SMALL_CLASS_COUNT = 8  # with at most this many classes, one image per class is enough to detect a swap
# Accuracy is near chance if it exceeds chance level by at most this fraction of the range from chance level to 100%.
_NEAR_CHANCE_FRACTION = 0.2


def is_near_chance(metrics: Metrics) -> bool:
    """Return whether clean accuracy is near or below chance level, or the clean prediction is constant."""
    rows = metrics.labeled_rows
    if len(rows) < _MIN_IMAGE_COUNT:
        return False
    predictions = {row.clean_label for row in rows}
    is_constant = len(predictions) == 1 and len(rows) - metrics.correct_count >= _MIN_ERRORS_OF_CONSTANT_PREDICTION
    chance_accuracy = 1 / max(len({row.label for row in rows} | predictions), 2)
    return is_constant or metrics.correct_count / len(rows) <= chance_accuracy + _NEAR_CHANCE_FRACTION * (
        1 - chance_accuracy
    )


def has_one_based_labels(metrics: Metrics, previous_classes: Mapping[str, str]) -> bool:
    """Return whether most images are predicted as `previous_classes[label]`, the class one index below the label."""
    rows = metrics.labeled_rows
    shifted_count = sum(row.clean_label == previous_classes.get(row.label) for row in rows)
    return 2 * shifted_count > len(rows)


def find_swapped_classes(metrics: Metrics) -> list[list[str]]:
    """Return the cycles of classes in which most images of each class are predicted as the next class."""
    prediction_counts = {
        name: Counter(row.clean_label for row in class_metrics.labeled_rows)
        for name, class_metrics in metrics.by_class.items()
        if class_metrics.labeled_rows
    }
    modal_predictions = {name: counts.most_common(1)[0][0] for name, counts in prediction_counts.items()}
    majority_predictions = {
        name: prediction
        for name, prediction in modal_predictions.items()
        if 2 * prediction_counts[name][prediction] > prediction_counts[name].total()
    }
    # A multiple-comparison correction: among many classes, some are similar enough to be confused by chance.
    max_p_value = 2 / max(len(prediction_counts), _SMALL_CLASS_COUNT)
    swapped_cycles = []
    for cycle in _find_cycles(majority_predictions):
        swapped_count = sum(prediction_counts[name][majority_predictions[name]] for name in cycle)
        correct_count = sum(prediction_counts[name][name] for name in cycle)
        if _compute_sign_test_p_value(swapped_count, correct_count) <= max_p_value:
            swapped_cycles.append(cycle)
    return swapped_cycles


def _compute_sign_test_p_value(swapped_count: int, correct_count: int) -> float:
    """Return the one-sided p-value, by normal approximation, of a model that cannot distinguish the classes."""
    return NormalDist().cdf((correct_count - swapped_count + 1) / math.sqrt(swapped_count + correct_count))


def _find_cycles(successors: dict[str, str]) -> list[list[str]]:
    """Return the cycles of at least two nodes in the graph that maps each node to one successor."""
    unvisited_successors, cycles = dict(successors), []
    for name in successors:
        path = []
        while name in unvisited_successors:
            path.append(name)
            name = unvisited_successors.pop(name)
        if name in path[:-1]:
            cycles.append(path[path.index(name) :])
    return cycles
