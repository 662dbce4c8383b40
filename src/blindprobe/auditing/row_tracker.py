"""Track a run's rows: which are finished, and which a newly detected property of the victim has invalidated."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from blindprobe.auditing.positive_control import CONTROL_FAILED_REASON, CONTROL_PENDING_REASON
from blindprobe.engine.trial import BUDGET_EXHAUSTED_REASON, REFUSAL_VERIFIED_REASON
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.report.export import append_row
from blindprobe.store import metadata
from blindprobe.store.images import is_example_file_intact
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import ROBUST_STATUSES, Row, RowDetail, Status, is_failed_search
from blindprobe.store.run_store import RunStore

_VERIFICATION_PENDING_REASON = Reason(
    ReasonCode.VERIFICATION_PENDING,
    "the model turned out to be stochastic, and this example has not been verified with repeated queries yet",
)
_VICTIM_UNCONFIRMED_REASON = Reason(
    ReasonCode.SEARCH_PENDING, "the stored result may be from another model, and this search has not been repeated yet"
)
_BATCH_DEPENDENCE_REASON = Reason(
    ReasonCode.SEARCH_PENDING,
    "the model's responses turned out to depend on their batch, and this search has not been repeated yet",
)


class RowTracker:
    def __init__(self, store: RunStore, properties: VictimProperties) -> None:
        self._store, self._properties = store, properties
        self._image_indices = {name: index for index, name in enumerate(store.get_metadata(metadata.IMAGES))}
        self._finished_rows: dict[tuple[str, str], Row] = {}
        self._rows_to_reverify: dict[tuple[str, str], Row] = {}
        # Successful rows that are kept until the search finds a smaller perturbation
        self._rows_to_refine: dict[tuple[str, str], Row] = {}
        self.status_counts: Counter[Status] = Counter()  # Number of finished rows by status
        for row in store.load_rows():
            detail = store.load_detail(row)
            if detail.is_verification_pending and is_example_file_intact(store.directory, row, detail):
                self._rows_to_reverify[row.image, row.attack] = row
            elif detail.is_refinement_pending and is_example_file_intact(store.directory, row, detail):
                self._rows_to_refine[row.image, row.attack] = row
            elif is_failed_search(row) and is_example_file_intact(store.directory, row, detail):
                self._save_row(row, detail)  # rows of format versions 1 and 2 have had no positive control
            elif row.status.is_final and is_example_file_intact(store.directory, row, detail):
                self._add_finished_row(row)
        self.save_properties()

    def get_rows_with_status(self, status: Status) -> list[Row]:
        return [row for _, row in sorted(self._finished_rows.items()) if row.status is status]

    def get_rows(self) -> list[Row]:
        return list(self._finished_rows.values())

    def get_failed_searches(self) -> list[Row]:
        return list(filter(is_failed_search, self._finished_rows.values()))

    def get_rows_without_control(self) -> dict[str, list[Row]]:
        """Return, by image name, the failed searches whose positive control is pending or has failed."""
        rows_by_image = defaultdict(list)
        for row in self.get_failed_searches():
            if row.status not in ROBUST_STATUSES:
                rows_by_image[row.image].append(row)
        return dict(rows_by_image)

    def record_control(self, rows: Iterable[Row], *, has_passed: bool) -> None:
        """Give the failed searches `rows` their final status. Only a verified refusal has a file."""
        for row in rows:
            self._remove_finished_row(row)
            if not has_passed:
                row.set_status(Status.GAVE_UP, CONTROL_FAILED_REASON)
            elif row.file:
                row.set_status(Status.ABSTAINED, REFUSAL_VERIFIED_REASON)
            else:
                row.set_status(Status.HELD, BUDGET_EXHAUSTED_REASON)
            self._save_row(row, replace(self._store.load_detail(row), has_positive_control=has_passed))

    def get_pending_attacks(self, image_name: str, attacks: Iterable[str]) -> dict[str, Row | None]:
        """Return the unfinished `attacks` of the image, each with its previous row if that must be verified again."""
        keys = {attack: (image_name, attack) for attack in attacks}
        return {
            attack: self._rows_to_reverify.get(key) for attack, key in keys.items() if key not in self._finished_rows
        }

    def has_example_to_refine(self, row: Row) -> bool:
        return (row.image, row.attack) in self._rows_to_refine

    def finish_row(self, row: Row, detail: RowDetail) -> None:
        """Store the result of a trial, and append it to results.csv."""
        self.save_properties()
        self._rows_to_reverify.pop((row.image, row.attack), None)
        previous_row = self._rows_to_refine.pop((row.image, row.attack), None)
        if previous_row is None:
            self._save_row(row, detail)
        else:
            row = self._save_smaller_perturbation(previous_row, row, detail)
        append_row(self._store.directory, row)

    def update_row(self, row: Row, detail: RowDetail) -> None:
        """Store changes to a finished `row` and its `detail`, without re-evaluating its status."""
        self._store.save_row(self._image_indices[row.image], row, detail)

    def reopen_rows(self, rows: Iterable[Row]) -> None:
        """Mark `rows` as pending, so that their images are attacked again."""
        for row in rows:
            self._remove_finished_row(row)
            row.set_status(Status.PENDING, _VICTIM_UNCONFIRMED_REASON)
            row.file = row.sent_file = row.ceiling_file = ""
            self.update_row(row, self._store.load_detail(row))

    def set_status(self, rows: Iterable[Row], status: Status, reason: Reason) -> None:
        for row in list(rows):
            self._remove_finished_row(row)
            row.set_status(status, reason)
            self._save_row(row, self._store.load_detail(row))

    def save_properties(self) -> None:
        """If the victim's properties have changed, store them and reopen every row that the change invalidates."""
        stored_properties = VictimProperties.from_store(self._store)
        if stored_properties.flags == self._properties.flags:
            return
        is_newly_stochastic = self._properties.is_stochastic and not stored_properties.is_stochastic
        with self._store.open_transaction():
            self._properties.save_to_store(self._store)
            for row in [*self.get_rows_with_status(Status.BROKEN), *self.get_failed_searches()]:
                detail = self._store.load_detail(row)
                if is_newly_stochastic:  # a single response was accepted as evidence, and may have been noise
                    detail.has_positive_control = False
                self._remove_finished_row(row)
                self._save_row(row, detail)

    def _save_smaller_perturbation(self, previous_row: Row, row: Row, detail: RowDetail) -> Row:
        """Store and return the row with the smaller adversarial distance, and delete the other row's files."""
        kept_row, discarded_row = row, previous_row
        if row.status is not Status.BROKEN or (row.distance or 0.0) > (previous_row.distance or 0.0):
            kept_row, discarded_row = replace(previous_row, queries=max(previous_row.queries, row.queries)), row
            detail = replace(self._store.load_detail(previous_row), is_refinement_pending=not row.status.is_final)
        self._save_row(kept_row, detail)
        for relative_path in filter(None, (discarded_row.file, discarded_row.sent_file)):
            (self._store.directory / relative_path).unlink(missing_ok=True)
        return kept_row

    def _save_row(self, row: Row, detail: RowDetail) -> None:
        """Store `row`, as pending if the victim's properties or a missing positive control leave it undecided."""
        if row.status is Status.BROKEN and self._properties.is_stochastic and detail.verification_query_count == 1:
            row.set_status(Status.PENDING, _VERIFICATION_PENDING_REASON)
            detail.is_verification_pending = True
            self._rows_to_reverify[row.image, row.attack] = row
        elif is_failed_search(row) and not row.file and self._properties.is_batch_dependent and detail.is_batched:
            row.set_status(Status.PENDING, _BATCH_DEPENDENCE_REASON)
        else:
            if row.status in ROBUST_STATUSES and not detail.has_positive_control:
                row.set_status(Status.PENDING, CONTROL_PENDING_REASON)
            self._add_finished_row(row)
        self._store.save_row(self._image_indices[row.image], row, detail)

    def _add_finished_row(self, row: Row) -> None:
        self._finished_rows[row.image, row.attack] = row
        self.status_counts[row.status] += 1

    def _remove_finished_row(self, row: Row) -> None:
        del self._finished_rows[row.image, row.attack]
        self.status_counts[row.status] -= 1
