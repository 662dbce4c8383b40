"""After the searches, decide the rows whose positive control has not passed yet."""

import itertools
from collections.abc import Iterator, Sequence

from blindprobe.arrays import Array
from blindprobe.auditing.clean_evaluation import CleanEvaluation, evaluate_clean_image
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.positive_control import PositiveControl
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.engine.scheduler import Job, QueryCoroutine
from blindprobe.errors import ImageError, VictimError
from blindprobe.store.reason_code import Reason
from blindprobe.store.row import Row, Status


class PositiveControlPass:
    def __init__(
        self, context: RunContext, preflight: PreflightResult, tracker: RowTracker, control: PositiveControl
    ) -> None:
        self._context, self._preflight, self._tracker, self._control = context, preflight, tracker, control

    def apply_received_evidence(self) -> Job:
        """Decide the rows for which a response that was already received is evidence."""
        for sample, rows in self._group_rows():
            clean_evaluation = yield from self._evaluate_clean_image(sample, rows)
            if clean_evaluation and self._control.has_passed(sample, clean_evaluation):
                self._tracker.record_control(rows, has_passed=True)

    def search_for_evidence(self) -> Job:
        """Decide all remaining rows, with the unconstrained attack where necessary."""
        for sample, rows in self._group_rows():
            clean_evaluation = yield from self._evaluate_clean_image(sample, rows)
            if clean_evaluation is None:
                continue
            if not self._control.has_passed(sample, clean_evaluation):
                yield from self._control.search_for_evidence(
                    sample, clean_evaluation, self._iter_initial_images(sample, rows[0])
                )
            self._tracker.record_control(rows, has_passed=self._control.has_passed(sample, clean_evaluation))

    def _group_rows(self) -> list[tuple[Sample, list[Row]]]:
        rows_by_image = self._tracker.get_rows_without_control()
        return [
            (sample, rows_by_image[sample.name]) for sample in self._preflight.samples if sample.name in rows_by_image
        ]

    def _evaluate_clean_image(self, sample: Sample, rows: Sequence[Row]) -> QueryCoroutine[CleanEvaluation | None]:
        try:
            clean_evaluation = yield from evaluate_clean_image(
                self._context, self._preflight.threat, self._preflight.properties, sample
            )
        except (ImageError, VictimError) as error:
            self._tracker.set_status(rows, Status.ERROR, Reason.from_error(error))
            return None
        self._control.add_clean_response(clean_evaluation)
        return clean_evaluation

    def _iter_initial_images(self, sample: Sample, row: Row) -> Iterator[ImageSource | Array]:
        """Yield the images that are likely to meet the goal, the likeliest first."""
        yield from (pair.adversarial_image for pair in self._context.store.load_boundary_pairs().values())
        other_names = {
            other_row.image
            for other_row in self._tracker.get_rows()
            if other_row.clean_label not in ("", row.clean_label)
        }
        yield from itertools.islice(
            (other_sample.source for other_sample in self._preflight.samples if other_sample.name in other_names), 2
        )
        yield from (
            other_sample.source for other_sample in self._preflight.initial_pool if other_sample.name != sample.name
        )
