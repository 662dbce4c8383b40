"""The last stage of an audit: run the white-box attack on the `held` images, and save its verified examples.

It calls the local victim directly. These calls are outside the black-box threat model, so they count towards neither
`queries` nor `sent`.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from blindprobe.arrays import Array
from blindprobe.auditing.clean_evaluation import create_evaluator, join_label_names, list_top_scores
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.progress import RunProgress
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.data.dataset import Sample
from blindprobe.engine.baseline import CleanBaseline
from blindprobe.engine.preprocessed_image import PreprocessedImage
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.verification import SavedExample, verify_example
from blindprobe.errors import ImageError, VictimError
from blindprobe.options.audit import AuditOptions
from blindprobe.responses.response import Response
from blindprobe.responses.schema import OutputKind, ScoreScale
from blindprobe.seeding import derive_key
from blindprobe.store import metadata
from blindprobe.store.images import build_image_path, hash_file, is_white_box_file_intact
from blindprobe.store.row import Row, Status
from blindprobe.store.run_store import RunStore
from blindprobe.victims.base import Victim
from blindprobe.whitebox.gradient_attack import (
    WhiteBoxResult,
    WhiteBoxTask,
    get_unsupported_reason,
    has_model_weights,
    open_gradient_attack,
)

# Number of black-box successes on which the white-box attack also runs. A white-box failure on them indicates gradient
# masking.
MASKING_SAMPLE_SIZE = 8
_DIRECTORY_NAME = "ceiling"


def get_white_box_skip_reason(plan: AuditPlan, victim: Victim) -> str:
    """Return why the white-box attack will not run, as far as is known before any query, or "" if it should run."""
    if plan.options.ceiling == "off":
        return "--ceiling is off"
    if plan.options.attack != AuditOptions.attack:
        return "it runs only with the default --attack"
    return get_unsupported_reason(victim, plan.threat)


def is_white_box_applicable(plan: AuditPlan, victim: Victim) -> bool:
    """Return whether robust accuracy requires the white-box attack, whether or not that attack can run."""
    is_enabled = plan.options.ceiling == "on" and plan.options.attack == AuditOptions.attack
    return is_enabled and has_model_weights(victim) and not plan.threat.ball.is_minimizing


def discard_legacy_results(store: RunStore) -> None:
    """Reset the unsuccessful white-box attacks of version 0.2.0, which did not validate their gradients."""
    image_indices = {name: index for index, name in enumerate(store.get_metadata(metadata.IMAGES))}
    for row in store.load_rows():
        detail = store.load_detail(row)
        if detail.is_white_box_success is False:
            store.save_row(image_indices[row.image], row, replace(detail, is_white_box_success=None))


@dataclass(frozen=True)
class _TaskContext:
    row: Row
    preprocessed: PreprocessedImage
    baseline: CleanBaseline


class WhiteBoxPass:
    def __init__(self, context: RunContext, preflight: PreflightResult, tracker: RowTracker) -> None:
        self._context, self._preflight, self._tracker = context, preflight, tracker
        self._store, self._schema = context.store, preflight.properties.schema
        self._task_contexts: dict[WhiteBoxTask, _TaskContext] = {}

    def run_attack(self, progress: RunProgress) -> str:
        """Run the white-box attack.

        Return why it cannot run on some `held` images, or "" if it completed or can be retried.
        """
        robust_rows, masking_rows = (
            self._select_rows(Status.HELD),
            self._select_rows(Status.BROKEN)[:MASKING_SAMPLE_SIZE],
        )
        # Without `robust_rows`, no metric needs the white-box attack, so skip it if it would have to import torch.
        if not robust_rows and "torch" not in sys.modules:
            return ""
        pending_rows = [
            (sample, row) for sample, row in robust_rows + masking_rows if not self._has_white_box_result(row)
        ]
        if not pending_rows:
            return ""
        if self._preflight.properties.is_stochastic:
            return "the model is stochastic, so a single gradient is uninformative"
        if self._schema.scale is ScoreScale.LABELS:
            return "the model returns labels without scores"
        is_multi_label = self._schema.kind is OutputKind.MULTI_LABEL or not self._schema.has_probabilities
        attack = open_gradient_attack(
            self._context.victim,
            self._preflight.threat,
            self._schema.scale.bounds,
            has_independent_scores=is_multi_label,
            image_size=self._get_image_size(pending_rows[0][0]),
        )
        if isinstance(attack, str):
            return attack
        progress.white_box_remaining_count = len(pending_rows)
        errors = []
        for result in attack.run_tasks(self._iter_tasks(pending_rows), self._context.scheduler.raise_if_stopped):
            task_context = self._task_contexts.pop(result.task)
            self._record_result(result, task_context)
            if result.has_gradient_defect and result.failure_reason and task_context.row.status is Status.HELD:
                errors.append(result.failure_reason)
            progress.white_box_remaining_count -= 1
        unmeasured_row_count = sum(not self._has_white_box_result(row) for _, row in robust_rows)
        return "; ".join(sorted(set(errors))) if len(errors) == unmeasured_row_count else ""

    def _select_rows(self, status: Status) -> list[tuple[Sample, Row]]:
        """Return the rows with `status` in the samples' seeded order, so that any prefix is an unbiased sample."""
        rows_by_image = {row.image: row for row in self._tracker.get_rows_with_status(status)}
        return [
            (sample, rows_by_image[sample.name]) for sample in self._preflight.samples if sample.name in rows_by_image
        ]

    def _get_image_size(self, sample: Sample) -> tuple[int, int] | None:
        try:
            height, width, _ = self._context.preprocess_image(sample.source).clean_image.shape
        except ImageError:
            return None
        return height, width

    def _has_white_box_result(self, row: Row) -> bool:
        detail = self._store.load_detail(row)
        return detail.is_white_box_success is not None and is_white_box_file_intact(self._store.directory, row, detail)

    def _iter_tasks(self, pending_rows: Sequence[tuple[Sample, Row]]) -> Iterator[WhiteBoxTask]:
        for sample, row in pending_rows:
            try:
                yield self._create_task(sample, row)
            except (ImageError, VictimError) as error:
                self._record_result_without_example(row, error_message=str(error))

    def _create_task(self, sample: Sample, row: Row) -> WhiteBoxTask:
        preprocessed_image = self._context.preprocess_image(sample.source)
        clean_response = self._query_victim(preprocessed_image.clean_image)
        evaluator, goal_context = create_evaluator(
            sample, clean_response, self._preflight.threat, self._schema, self._context.victim.info.class_names
        )
        refusal_indices = goal_context.clean_scores.find_indices(self._schema.vocabulary.refusal_labels)
        objective = evaluator.goal.build_ranking_objective(goal_context.clean_scores).exclude_refusals(refusal_indices)
        seed = derive_key(self._context.plan.options.seed, sample.seed_key)
        task = WhiteBoxTask(
            preprocessed_image.clean_image, objective, lambda response: evaluator.evaluate_response(response).met, seed
        )
        self._task_contexts[task] = _TaskContext(
            row, preprocessed_image, CleanBaseline(preprocessed_image.clean_image, clean_response, evaluator)
        )
        return task

    def _record_result(self, result: WhiteBoxResult, task_context: _TaskContext) -> None:
        if result.has_gradient_defect and task_context.row.status is Status.BROKEN:
            # A black-box attack succeeded where the white-box attack failed, which indicates gradient masking
            self._record_result_without_example(task_context.row, is_success=False)
        elif result.failure_reason is not None:
            self._record_result_without_example(task_context.row, error_message=result.failure_reason)
        elif result.image is None or task_context.row.status is Status.BROKEN:
            self._record_result_without_example(task_context.row, is_success=result.image is not None)
        else:
            try:
                self._record_example(task_context, *self._save_and_verify_example(result.image, task_context))
            except VictimError as error:
                self._record_result_without_example(task_context.row, error_message=str(error))

    def _save_and_verify_example(self, candidate: Array, task_context: _TaskContext) -> tuple[str, Response]:
        """Save and verify `candidate`. Return its path within the run directory, and its response."""
        ball, properties = self._preflight.threat.ball, replace(self._preflight.properties)
        relative_path = build_image_path(task_context.row.image, _DIRECTORY_NAME, task_context.preprocessed.suffix)
        path = self._store.directory / relative_path
        example = SavedExample.save_and_reload_image(candidate, path, task_context.preprocessed, ball)
        query = self._query_victim_directly
        verification = self._context.run_coroutine(
            verify_example(example, ball, task_context.baseline, properties, query, query)
        )
        if not verification.is_verified:
            path.unlink()
            raise VictimError("the white-box attack succeeded, but its saved example failed verification")
        return relative_path, verification.confirmations[-1]

    def _query_victim_directly(self, image: Array, query_count: int) -> QueryCoroutine[list[Response]]:
        """Return `query_count` responses to `image`. They bypass the scheduler, and so the query counter."""
        yield from ()
        return [self._query_victim(image) for _ in range(query_count)]

    def _query_victim(self, image: Array) -> Response:
        (result,) = self._context.victim.query_images(image[None])
        if isinstance(result, VictimError):
            raise result
        return result

    def _record_example(self, task_context: _TaskContext, relative_path: str, response: Response) -> None:
        row, evaluator, class_names = (
            task_context.row,
            task_context.baseline.evaluator,
            self._context.victim.info.class_names,
        )
        detail = self._store.load_detail(row)
        row.ceiling_file, detail.is_white_box_success, detail.white_box_error = relative_path, True, ""
        detail.white_box_file_hash = hash_file(self._store.directory / relative_path)
        detail.white_box_label = join_label_names(evaluator.get_prediction(response) or (), class_names)
        detail.white_box_scores = list_top_scores(
            self._schema.decode_response(response), evaluator.goal.labels, class_names
        )
        self._tracker.update_row(row, detail)

    def _record_result_without_example(
        self, row: Row, *, is_success: bool | None = None, error_message: str = ""
    ) -> None:
        """Store a white-box result that has no file. `is_success` is None if the attack did not complete."""
        detail = self._store.load_detail(row)
        row.ceiling_file, detail.white_box_file_hash = "", ""
        detail.is_white_box_success, detail.white_box_error = is_success, error_message
        self._tracker.update_row(row, detail)
