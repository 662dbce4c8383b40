"""The gate `compare --fail-if-worse`. It fails or passes only if no undecided image could change its outcome."""

from collections.abc import Iterator

from blindprobe.errors import UsageError
from blindprobe.formatting import format_count, format_percent, to_printable
from blindprobe.results.comparison import Comparison
from blindprobe.results.gates import ExitStatus, Gate
from blindprobe.results.imputation import impute_missing_rows, impute_white_box_results
from blindprobe.results.label_checks import find_swapped_classes, is_near_chance
from blindprobe.results.paired import MetricChange
from blindprobe.store.row import Status

FAIL_IF_WORSE = "--fail-if-worse"
_MIN_PAIRED_FRACTION = 0.9


def evaluate_regression_gate(comparison: Comparison) -> Gate:
    """Return a gate that fails if the later model is significantly worse than the earlier one.

    Raises `UsageError` if the threat models differ, since a change could then not be attributed to the model.
    """
    if comparison.threat_model_differences:
        raise UsageError(
            f"{FAIL_IF_WORSE} needs the same threat model in {comparison.before.folder} and {comparison.after.folder}, "
            f"but they differ in {comparison.describe_threat_model_differences()}. Audit both with the same options"
        )
    outcome, reason = _determine_outcome(comparison)
    return Gate(FAIL_IF_WORSE, None, outcome, reason)


def _determine_outcome(comparison: Comparison) -> tuple[ExitStatus, str]:
    if mismatch := _find_input_mismatch(comparison):
        return ExitStatus.INCOMPLETE, mismatch
    inconclusive_image_count = _count_inconclusive_images(comparison)
    regression = next(_iter_regressions(comparison), None)
    if regression and (not inconclusive_image_count or _is_worse_in_best_case(comparison, inconclusive_image_count)):
        return ExitStatus.FAILED, regression
    if missing_evidence := _find_missing_evidence(comparison):
        return ExitStatus.INCOMPLETE, missing_evidence
    return ExitStatus.OK, "the model is not significantly worse"


def _find_input_mismatch(comparison: Comparison) -> str | None:
    """Return a message if the runs' pixels or labels differ, which would confound the comparison."""
    if images := comparison.pixel_mismatches:
        return (
            f"the pixels differ on {format_count(len(images), 'image')}, such as {to_printable(images[0])}. "
            "Audit both models on the same files, with the same --resize and --size"
        )
    if images := comparison.label_mismatches:
        return (
            f"the true label or the target class differs on {format_count(len(images), 'image')}, such as "
            f"{to_printable(images[0])}. Audit both models with the same labels, --classes, --target and --seed"
        )
    return None


def _find_missing_evidence(comparison: Comparison) -> str | None:
    """Return a message about the first unmet requirement for passing the gate, or None if all are met."""
    run_metrics = (comparison.before.metrics, comparison.after.metrics)
    if any(find_swapped_classes(metrics) or is_near_chance(metrics) for metrics in run_metrics):
        return "the labels or the preprocessing look wrong"
    if comparison.prediction_shift.is_excessive:
        return f"{comparison.prediction_shift}. Check the preprocessing and --classes, and audit labelled images"
    if comparison.success_rate is None:
        return "no image has a completed attack in both runs"
    if any(
        metrics.missing_row_count or metrics.white_box_pending_count or metrics.counts[Status.PENDING]
        for metrics in run_metrics
    ):
        return "a run is incomplete. Repeat its command to resume it"
    if missing_evidence := comparison.after.metrics.missing_evidence:
        return f"in the later run, {missing_evidence}"

    image_count = sum(metrics.image_count for metrics in run_metrics) - len(comparison.pairs)
    unresolved_count = len(comparison.unresolved_images)
    paired_count = image_count - unresolved_count - len(comparison.unreadable_images)
    if paired_count / image_count < _MIN_PAIRED_FRACTION:
        return (
            f"only {paired_count:,} of {format_count(image_count, 'image')} have a result in both runs, and a pass "
            f"needs {format_percent(_MIN_PAIRED_FRACTION)}. Audit the same images, and resolve the undecided rows"
        )
    if _is_worse_in_worst_case(comparison):
        return f"{format_count(unresolved_count, 'image')} without a result in both runs could change the outcome"
    if _is_worse_in_worst_case(impute_white_box_results(comparison)):
        return (
            "white-box results that only one run has could change the outcome. "
            "Run the white-box attack in both audits, or pass --ceiling off to both"
        )
    return None


def _iter_regressions(comparison: Comparison) -> Iterator[str]:
    """Yield a description of each adverse change whose confidence interval excludes zero."""
    if _get_direction(comparison.success_rate) > 0:
        yield "the attack success rate rose"
    if _get_direction(comparison.robust_accuracy) < 0:
        yield "robust accuracy fell"
    if _get_direction(comparison.robust_accuracy) > 0:
        return  # adversarial training may trade the metrics below for robust accuracy
    if _get_direction(comparison.mean_distance) < 0:
        yield "attacks needed smaller perturbations"
    if _get_direction(comparison.mean_queries_all) < 0:
        yield "attacks needed fewer queries"
    if _get_direction(comparison.clean_accuracy) < 0:
        yield "clean accuracy fell"


def _is_worse_in_worst_case(comparison: Comparison) -> bool:
    """Return whether any metric regressed, as measured or with every missing row imputed against the later model."""
    return any(any(_iter_regressions(scenario)) for scenario in (comparison, *impute_missing_rows(comparison)))


def _is_worse_in_best_case(comparison: Comparison, inconclusive_image_count: int) -> bool:
    """Return whether a rate is significantly worse even if every inconclusive image favors the later model."""
    success_change = comparison.success_counts.add_discordant_pairs(
        lost_count=inconclusive_image_count, gained_count=0
    ).compute_change()
    robust_change = comparison.robust_counts.add_discordant_pairs(
        lost_count=0, gained_count=inconclusive_image_count
    ).compute_change()
    return _get_direction(success_change) > 0 or _get_direction(robust_change) < 0


def _count_inconclusive_images(comparison: Comparison) -> int:
    """Count the undecided and unreached images that could favor either model."""
    undecided_images = set(comparison.undecided_images) - comparison.unreadable_images
    return len(undecided_images) + max(
        comparison.before.metrics.not_reached_count, comparison.after.metrics.not_reached_count
    )


def _get_direction(change: MetricChange | None) -> int:
    return 0 if change is None else change.direction
