"""Worst-case imputation of a comparison's missing results, so that no passing gate depends on them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from blindprobe.results.comparison import Comparison, has_result
from blindprobe.results.rows import has_clean_prediction
from blindprobe.results.stored_run import StoredRun
from blindprobe.results.white_box import WhiteBoxCoverage
from blindprobe.store.row import Row, Status

_IMPUTED_FILE = "imputed"


def impute_missing_rows(comparison: Comparison) -> Iterator[Comparison]:
    """Yield two worst cases for the later model. In both, the earlier run's missing images are `held`.

    In the first, the later run's missing images are `broken` with 0 queries. In the second, those of them without a
    clean prediction are `already_wrong` instead.
    """
    earlier_run, later_run = comparison.before, comparison.after
    held_rows, broken_rows, misclassified_rows = {}, {}, {}
    for image in comparison.unresolved_images:
        earlier_row, later_row = earlier_run.metrics.worst_rows.get(image), later_run.metrics.worst_rows.get(image)
        template_row = earlier_row or later_run.metrics.worst_rows[image]
        if not has_result(earlier_run, image):
            held_rows[image] = replace(template_row, status=Status.HELD, ceiling_file="")
        if not has_result(later_run, image):
            broken_rows[image] = replace(template_row, status=Status.BROKEN, queries=0, distance=0.0)
            is_prediction_known = later_row is not None and has_clean_prediction(later_row)
            status = Status.BROKEN if is_prediction_known else Status.ALREADY_WRONG
            misclassified_rows[image] = replace(broken_rows[image], status=status)
    for later_rows in (broken_rows, misclassified_rows):
        yield Comparison(_replace_rows(earlier_run, held_rows), _replace_rows(later_run, later_rows))


def impute_white_box_results(comparison: Comparison) -> Comparison:
    """If either run has white-box results, assume that each missing one is a success on the later model only."""
    earlier_run, later_run = comparison.before, comparison.after
    if not (_get_white_box_images(earlier_run) or _get_white_box_images(later_run)):
        return comparison
    is_only_later_unvalidated = later_run.white_box.is_legacy and not earlier_run.white_box.is_legacy
    attacked_images = set() if is_only_later_unvalidated else _get_white_box_images(later_run)
    later_rows = [
        row
        if row.image in attacked_images or row.status is not Status.HELD
        else replace(row, ceiling_file=_IMPUTED_FILE)
        for row in later_run.rows
    ]
    return Comparison(
        replace(earlier_run, white_box=WhiteBoxCoverage()),
        replace(later_run, rows=later_rows, white_box=WhiteBoxCoverage()),
    )


def _get_white_box_images(run: StoredRun) -> set[str]:
    """Return the `held` images with a valid white-box result. With masked gradients, no result is valid."""
    if run.white_box.has_masked_gradients:
        return set()
    return {
        image for image, status in run.metrics.statuses.items() if status is Status.HELD
    } - run.white_box.unattacked_images


def _replace_rows(run: StoredRun, rows_by_image: Mapping[str, Row]) -> StoredRun:
    """Return a copy of `run` in which each row of `rows_by_image` is the result of every attack on its image."""
    kept_rows = [row for row in run.rows if row.image not in rows_by_image]
    imputed_rows = [replace(row, attack=attack) for row in rows_by_image.values() for attack in run.record.attacks]
    return replace(run, rows=kept_rows + imputed_rows)
