"""Audit one image: query the clean image, run a trial for each attack, and store the results as rows."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from blindprobe.arrays import Array, to_unit_range
from blindprobe.attacks.problem import AttackLog, Problem
from blindprobe.attacks.protocol import StartUse
from blindprobe.auditing.boundary_pair import BoundaryPairRecorder
from blindprobe.auditing.clean_evaluation import (
    CleanEvaluation,
    create_initial_row,
    evaluate_clean_image,
    join_label_names,
    list_top_scores,
)
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.cross_check import CrossCheck
from blindprobe.auditing.positive_control import PositiveControl
from blindprobe.auditing.preflight.resume import get_initial_image_key, record_pixel_digest
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.engine.journal import Journal, QueryChannel, derive_trial_key
from blindprobe.engine.scheduler import Job, QueryCoroutine
from blindprobe.engine.trial import TrialResult
from blindprobe.engine.trial_runner import RunTrial, TrialEnvironment, TrialSpec
from blindprobe.errors import ImageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.store import metadata
from blindprobe.store.images import build_image_path, hash_file, write_file
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import ROBUST_STATUSES, Row, RowDetail, Status, is_failed_search

_MAX_CROSS_CHECKED_PREDICTIONS = 2
_CLASS_IMAGE_CACHE_SIZE = 32  # Maximum number of decoded images in the LRU cache
_PROBE_SUCCEEDED_REASON = Reason(
    ReasonCode.ATTACK_STOPPED,
    "the query budget was exhausted, but a later probe within eps met the goal; pass a higher --budget",
)


@dataclass(frozen=True)
class _FailedSearch:
    row: Row
    journal_key: str


class ImageAuditor:
    def __init__(
        self,
        context: RunContext,
        preflight: PreflightResult,
        tracker: RowTracker,
        control: PositiveControl,
        run_trial: RunTrial,
    ) -> None:
        self._context, self._threat, self._properties = context, preflight.threat, preflight.properties
        self._tracker, self._control, self._run_trial = tracker, control, run_trial
        self._class_names, self._store = context.victim.info.class_names, context.store
        self._earlier_budgets = context.store.get_metadata(metadata.EARLIER_BUDGETS)
        self._cross_check, self._boundary_pairs = CrossCheck(context, preflight), BoundaryPairRecorder(context)
        self._active_trials: dict[tuple[str, str], tuple[Row, RowDetail, AttackLog]] = {}
        # Maps each clean prediction to one clean response with that prediction and to its failed searches.
        self._failed_searches: dict[str, tuple[Response, list[_FailedSearch]]] = {}
        self._sources_by_label: dict[str, list[ImageSource]] = defaultdict(list)
        for sample in preflight.samples:
            prediction = preflight.surrogate_config.predictions.get(sample.name)
            for label in sample.true_labels if prediction is None else [prediction]:
                self._sources_by_label[label].append(sample.source)
            if sample.initial_source and len(sample.target_labels) == 1:
                self._sources_by_label[sample.target_labels[0]].append(sample.initial_source)
        self._load_class_image = functools.lru_cache(_CLASS_IMAGE_CACHE_SIZE)(
            lambda source: context.preprocess_image(source).clean_image
        )
        self.image_sizes: set[str] = set()

    def audit_image(self, sample: Sample, attacks: Mapping[str, Row | None]) -> Job:
        """Run `attacks` on `sample`. Each maps to its previous row if that row's example must be verified again."""
        base_row, base_detail = create_initial_row(sample, self._class_names)
        try:
            clean_evaluation = yield from self._evaluate_clean_image(sample, base_row, base_detail)
        except (ImageError, VictimError) as error:
            clean_evaluation = None
            base_row.set_status(Status.ERROR, Reason.from_error(error))
        for attack, previous_row in attacks.items():
            row, detail = replace(base_row, attack=attack), replace(base_detail)
            if clean_evaluation is not None and clean_evaluation.status is None:
                yield from self._run_attack(sample, clean_evaluation, previous_row, row, detail)
            self._tracker.finish_row(row, detail)

    def open_channel(self, sample: Sample, attack: str, previous_row: Row | None) -> QueryChannel:
        """Return the channel for a trial. Only a service's responses are journalled, because only they are costly."""
        if not self._context.victim.info.is_remote:
            return QueryChannel()
        return Journal(self._store, self._get_journal_key(sample, attack, previous_row))

    def mark_trials_blocked(self, reason: str) -> None:
        """Give the status `blocked` to the trials that were in progress when the service denied access."""
        for row, detail, attack_log in self._active_trials.values():
            if attack_log.spent:
                row.set_status(Status.BLOCKED, Reason(ReasonCode.ACCESS_DENIED, reason))
                row.queries = attack_log.spent
                self._tracker.finish_row(row, detail)

    def check_failed_searches(self) -> QueryCoroutine[bool]:
        """Invalidate this pass's failed searches if the victim has changed or now returns a constant response.

        Return False if a query of this check failed, or the cap did not cover it.
        """
        groups = sorted(self._failed_searches.values(), key=lambda group: -len(group[1]))
        for response, failed_searches in groups[:_MAX_CROSS_CHECKED_PREDICTIONS]:
            try:
                reason = yield from self._cross_check.find_victim_change(response)
            except VictimError:
                return False
            if reason is None:
                continue
            if reason.code is ReasonCode.SCORE_DRIFT:
                rows = [failed_search.row for _, group in groups for failed_search in group]
                self._tracker.set_status(filter(is_failed_search, rows), Status.GAVE_UP, reason)
                break
            for failed_search in failed_searches:
                self._store.delete_responses(failed_search.journal_key)
            rows = [failed_search.row for failed_search in failed_searches]
            self._tracker.set_status(filter(is_failed_search, rows), Status.BLOCKED, reason)
        return True

    def _get_journal_key(self, sample: Sample, attack: str, previous_row: Row | None) -> str:
        is_unbatched = self._properties.is_batch_dependent
        return derive_trial_key(sample.name, attack, is_unbatched, is_reverification=previous_row is not None)

    def _evaluate_clean_image(self, sample: Sample, row: Row, detail: RowDetail) -> QueryCoroutine[CleanEvaluation]:
        clean_evaluation = yield from evaluate_clean_image(self._context, self._threat, self._properties, sample)
        preprocessed_image = clean_evaluation.preprocessed_image
        record_pixel_digest(self._store, sample.name, preprocessed_image)
        self.image_sizes.add("{}x{}".format(*preprocessed_image.clean_image.shape))
        row.clean_file = build_image_path(sample.name, None, preprocessed_image.suffix)
        preprocessed_image.save_image(preprocessed_image.clean_image, self._store.directory / row.clean_file)
        if clean_evaluation.status is not None and not (
            yield from self._cross_check.validate_clean_query(clean_evaluation)
        ):
            self._context.auxiliary_queries.discard_clean_responses(preprocessed_image)
            message = "the model was not responding normally when the clean image was queried"
            row.set_status(Status.BLOCKED, Reason(ReasonCode.CLEAN_CHECK_FAILED, message))
            return replace(clean_evaluation, status=Status.BLOCKED)
        clean_evaluation.populate_row(row, detail, self._class_names)
        self._control.add_clean_response(clean_evaluation)
        self._cross_check.add_reference(
            clean_evaluation.baseline.image,
            clean_evaluation.baseline.response,
            is_repeated=len(clean_evaluation.baseline.losses) > 1,
        )
        return clean_evaluation

    def _run_attack(
        self, sample: Sample, clean_evaluation: CleanEvaluation, previous_row: Row | None, row: Row, detail: RowDetail
    ) -> Job:
        attack, key = row.attack, (row.image, row.attack)
        suffix = clean_evaluation.preprocessed_image.suffix
        if self._tracker.has_example_to_refine(row):  # the previous example's file must not be overwritten
            suffix = f"-{self._threat.budget}{suffix}"
        relative_path = previous_row.file if previous_row else build_image_path(sample.name, attack, suffix)
        journal_key = self._get_journal_key(sample, attack, previous_row)
        attack_log = AttackLog(spent=previous_row.queries if previous_row else 0)
        detail.is_batched = self._context.victim.batch_size > 1 and not self._properties.is_batch_dependent
        self._active_trials[key] = row, detail, attack_log
        try:
            result = yield from self._dispatch_trial(
                sample, clean_evaluation, attack, previous_row, attack_log, relative_path
            )
        except (ImageError, VictimError) as error:
            result = TrialResult(Status.ERROR, Reason.from_error(error), attack_log)
        del self._active_trials[key]
        if result.status in ROBUST_STATUSES:
            failed_search = _FailedSearch(row, journal_key)
            self._failed_searches.setdefault(row.clean_label, (clean_evaluation.baseline.response, []))[1].append(
                failed_search
            )
        if result.blocking_response is not None:
            self._store.delete_responses(journal_key, matching=result.blocking_response)
        if result.boundary_pair is not None and not self._context.victim.has_weights_hash:
            can_probe = result.best_attempt is None and not self._properties.is_stochastic
            pair = yield from self._boundary_pairs.record_pair(
                sample.name, result.boundary_pair, clean_evaluation, can_probe=can_probe
            )
            if pair.distance < result.boundary_pair.distance and self._threat.ball.contains_distance(pair.distance):
                result = replace(result, status=Status.GAVE_UP, reason=_PROBE_SUCCEEDED_REASON)
        if result.best_attempt is not None:
            self._store.save_best_attempt(sample.name, result.best_attempt)
        self._populate_row(result, clean_evaluation, relative_path, row, detail)
        if result.status is Status.BROKEN and result.example:
            example = result.example
            victim_input = clean_evaluation.preprocessed_image.to_victim_inputs(example.image[None])[0]
            self._add_evidence(victim_input, example.response, is_repeated=example.verification_query_count > 1)
        elif is_failed_search(row):
            detail.has_positive_control = self._control.has_passed(sample, clean_evaluation)

    def _add_evidence(self, image: Array, response: Response, *, is_repeated: bool) -> None:
        """Record an unbatched `response` that meets a goal in the positive control and the cross-check."""
        self._control.add_response(response, is_repeated=is_repeated)
        self._cross_check.add_reference(image, response, is_repeated=is_repeated)

    def _dispatch_trial(
        self,
        sample: Sample,
        clean_evaluation: CleanEvaluation,
        attack: str,
        previous_row: Row | None,
        attack_log: AttackLog,
        relative_path: str,
    ) -> QueryCoroutine[TrialResult]:
        initial_image = yield from self._get_initial_image(
            sample, clean_evaluation, self._context.plan.attacks[attack].start_use(self._threat)
        )
        problem = Problem(
            clean_evaluation.preprocessed_image.clean_image,
            replace(self._threat, is_stochastic=self._properties.is_stochastic),
            clean_evaluation.baseline.evaluator.goal,
            clean_evaluation.outcome,
            start=initial_image,
            loss_std=clean_evaluation.loss_deviation,
            run_seed=self._context.plan.options.seed,
            log=attack_log,
            previous_budgets=self._earlier_budgets.get(sample.name, ()),
        )
        frame, should_reverify = clean_evaluation.preprocessed_image.frame, previous_row is not None
        spec = TrialSpec(
            attack, sample.seed_key, problem, clean_evaluation.baseline, self._properties, frame, should_reverify
        )
        open_channel = functools.partial(self.open_channel, sample, attack, previous_row)
        environment = TrialEnvironment(
            self._store.directory / relative_path, open_channel, functools.partial(self._load_class_images, sample)
        )
        return (yield from self._run_trial(spec, environment))

    def _get_initial_image(
        self, sample: Sample, clean_evaluation: CleanEvaluation, start_use: StartUse
    ) -> QueryCoroutine[Array | None]:
        """Return the initial image in [0, 1], or None if it is unused, or optional and unavailable."""
        if start_use is StartUse.UNUSED:
            return None
        try:
            return (yield from self._load_and_verify_initial_image(sample, clean_evaluation))
        except ImageError, VictimError:
            if start_use is StartUse.REQUIRED:
                raise
            return None

    def _load_and_verify_initial_image(
        self, sample: Sample, clean_evaluation: CleanEvaluation
    ) -> QueryCoroutine[Array]:
        if sample.initial_source is None:
            raise ImageError(
                f"no initial image for target class {join_label_names(sample.target_labels, self._class_names)!r}; "
                "pass --starts DIRECTORY or add a start column"
            )
        try:
            initial_image = self._context.preprocess_image(
                sample.initial_source, size_reference=clean_evaluation.preprocessed_image
            )
        except ImageError as error:
            raise ImageError(f"the initial image {sample.initial_source.name}: {error}") from error
        evaluator = clean_evaluation.baseline.evaluator
        responses = yield from self._context.auxiliary_queries.query_clean_image(
            initial_image, self._properties.repeat_count
        )
        if 2 * sum(evaluator.evaluate_response(response).met for response in responses) <= len(responses):
            prediction = join_label_names(evaluator.get_prediction(responses[0]) or (), self._class_names)
            raise ImageError(
                f"the model classifies the initial image {sample.initial_source.name} as {prediction!r}, not as the "
                "target class"
            )
        adversarial_response = next(response for response in responses if evaluator.evaluate_response(response).met)
        self._add_evidence(initial_image.clean_input, adversarial_response, is_repeated=len(responses) > 1)
        record_pixel_digest(
            self._store, get_initial_image_key(sample), self._context.preprocess_image(sample.initial_source)
        )
        return to_unit_range(initial_image.clean_image)

    def _load_class_images(self, sample: Sample, label: str, max_image_count: int) -> list[Array]:
        """Return up to `max_image_count` images of the class `label` for the surrogates, skipping unreadable ones.

        They are never sent to the victim.
        """
        initial_sources = [sample.initial_source] if sample.initial_source and label in sample.target_labels else []
        sources = {source.name: source for source in [*initial_sources, *self._sources_by_label.get(label, [])]}
        images = []
        for source in itertools.islice(sources.values(), max_image_count):
            with contextlib.suppress(ImageError):
                images.append(to_unit_range(self._load_class_image(source)))
        return images

    def _populate_row(
        self, result: TrialResult, clean_evaluation: CleanEvaluation, relative_path: str, row: Row, detail: RowDetail
    ) -> None:
        attack_log, example, preprocessed_image = result.log, result.example, clean_evaluation.preprocessed_image
        row.set_status(result.status, result.reason)
        row.queries = attack_log.spent
        row.method = attack_log.method or (row.attack if row.attack.startswith("py:") else row.attack.partition(":")[0])
        detail.step_counts = {str(first_query): counts for first_query, counts in attack_log.step_counts.items()}
        detail.notes, detail.first_success_query = attack_log.notes, result.first_success_query
        detail.losses, detail.distances = result.losses, result.distances
        if result.final_scores is not None:
            row.final_label = join_label_names(
                clean_evaluation.baseline.evaluator.goal.get_prediction(result.final_scores), self._class_names
            )
            detail.final_scores = list_top_scores(
                result.final_scores, clean_evaluation.baseline.evaluator.goal.labels, self._class_names
            )
            detail.final_text = result.final_scores.raw_text
        if example is None:
            return
        row.file, row.distance, detail.verification_query_count = (
            relative_path,
            example.distance,
            example.verification_query_count,
        )
        detail.file_hash = hash_file(self._store.directory / relative_path)
        if preprocessed_image.pixel_format.jpeg_quality is not None:
            row.sent_file = relative_path.removesuffix(preprocessed_image.suffix) + ".jpg"
            write_file(self._store.directory / row.sent_file, preprocessed_image.encode_sent_file(example.image))
