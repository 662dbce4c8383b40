"""Replay: test whether a run's saved adversarial examples transfer to a model."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from blindprobe.arrays import to_uint8
from blindprobe.auditing.auxiliary_queries import query_image_unbatched
from blindprobe.auditing.clean_evaluation import (
    CleanEvaluation,
    create_initial_row,
    evaluate_clean_image,
    join_label_names,
)
from blindprobe.auditing.consent import require_consent
from blindprobe.auditing.context import RunContext, open_run_context
from blindprobe.auditing.label_resolution import resolve_labels
from blindprobe.auditing.plan import AuditPlan
from blindprobe.auditing.positive_control import CONTROL_FAILED_REASON, CONTROL_PENDING_REASON, PositiveControl
from blindprobe.auditing.preflight.steps import PreflightResult, run_preflight
from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.engine.accounting import PROBE_BUDGET, get_control_budget
from blindprobe.engine.scheduler import Job
from blindprobe.engine.search_monitor import UNPARSED_REASON
from blindprobe.engine.trial import CLEAN_CHECK_REASON
from blindprobe.engine.verification import SavedExample, check_clean_image, verify_example
from blindprobe.engine.victim_properties import STOCHASTIC_REPEAT_COUNT
from blindprobe.errors import ImageError, RunAborted, UsageError, VictimError
from blindprobe.options.audit import AuditOptions
from blindprobe.options.replay import ReplayOptions
from blindprobe.report.api import Results
from blindprobe.report.replay_results import ReplayResults, has_adversarial_example
from blindprobe.store import metadata
from blindprobe.store.images import load_saved_image
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import ROBUST_STATUSES, Row, Status
from blindprobe.store.run_store import RunStore
from blindprobe.victims.factory import open_victim
from blindprobe.victims.geometry import Geometry

# Queries per saved example for a deterministic victim. Examples lie near the decision boundary, so repeats can detect
# randomness that clean images do not.
_DETERMINISTIC_REPEAT_COUNT = 2
_UNATTACKED_STATUSES = (Status.ALREADY_WRONG, Status.NOT_APPLICABLE)
_NOT_ATTACKED_REASON = Reason(
    ReasonCode.NOT_ATTACKED, "the audit did not attack this image, so there is no example to replay"
)


def run_replay(
    run: Results, victim_spec: Any, options: ReplayOptions, *, transform: Callable[..., Any] | None = None
) -> ReplayResults:
    """Replay the examples of `run` on `victim_spec`, which is a TARGET string, a callable or a torch module."""
    example_count = sum(map(has_adversarial_example, run.rows))
    if not example_count:
        return ReplayResults(run, options, [], 0)
    plan = _create_plan(run, options)
    pixel_format = plan.threat.pixels
    with (
        closing(open_victim(victim_spec, plan.options, pixel_format, transform=transform)) as victim,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        if not (pixel_format.is_quantized or victim.info.has_float_input):
            raise UsageError(f"{run.folder} contains float images, which only a local torch or ONNX model accepts")
        victim.info = replace(victim.info, geometry=_match_audit_geometry(victim.info.geometry, run))
        max_sent_count = (
            run.metrics.image_count * STOCHASTIC_REPEAT_COUNT
            + example_count * (_DETERMINISTIC_REPEAT_COUNT + 2 * STOCHASTIC_REPEAT_COUNT)
            + PROBE_BUDGET
        )
        max_sent_count += get_control_budget(plan.threat.budget)
        require_consent(victim, max_sent_count, options)
        with RunStore(Path(temporary_directory), write=True) as store, open_run_context(plan, victim, store) as context:
            return _replay_all_images(context, run, options)


def _create_plan(run: Results, options: ReplayOptions) -> AuditPlan:
    """Return a plan with the threat model and refusal strings of `run`, and no attacks."""
    with RunStore(run.folder) as store:
        settings = store.get_metadata(metadata.SETTINGS)
    overrides: dict[str, Any] = {
        "goal": str(run.record.threat.goal),
        "access": "scores" if settings["--access scores"] else None,
        "refusal": options.refusal or tuple(settings["--refusal"]),
    }
    return AuditPlan(AuditOptions(**vars(options) | overrides), run.record.threat, attacks={}, surrogates=[])


def _match_audit_geometry(geometry: Geometry, run: Results) -> Geometry:
    """Disable the crop of `geometry` if the audit sent uncropped images of the size that the new victim takes.

    That is the case under `--preprocess none`, for example.
    """
    resize, crop = (run.record.geometry.get(name) for name in ("resize", "crop"))
    if (
        isinstance(resize, list)
        and crop in (None, resize)
        and (geometry.crop or geometry.resize) in (None, tuple(resize))
    ):
        return replace(geometry, resize=(resize[0], resize[1]), crop=None)
    return geometry


def _replay_all_images(context: RunContext, run: Results, options: ReplayOptions) -> ReplayResults:
    rows_by_image: dict[str, list[Row]] = defaultdict(list)
    unreadable_rows = []
    for row in run.rows:
        if row.clean_file:
            rows_by_image[row.image].append(row)
        else:
            unreadable_rows.append(row)
    samples = [
        resolve_labels(sample, context.victim.info.class_names, context.plan.threat.goal)
        for sample in _load_samples(run, rows_by_image)
    ]
    replay_pass: _ReplayPass | None = None
    stop_reason = response_description = ""
    try:
        preflight = run_preflight(context, samples)
        previous_flags = None
        # If the victim turns out to be stochastic, restart with repeated queries
        while previous_flags != preflight.properties.flags:
            previous_flags, response_description = preflight.properties.flags, str(preflight.properties)
            replay_pass = _ReplayPass(context, preflight, run.folder)
            context.gather_results(replay_pass.replay_image(sample, rows_by_image[sample.name]) for sample in samples)
            context.run_coroutine(replay_pass.run_positive_control(samples))
    except (RunAborted, KeyboardInterrupt) as abort:
        stop_reason = str(abort) or "interrupted"
    replayed_rows = replay_pass.rows if replay_pass else {}
    rows = [replayed_rows[row.image, row.attack] for row in run.rows if (row.image, row.attack) in replayed_rows]
    has_resized = bool(replay_pass and replay_pass.has_resized)
    return ReplayResults(
        run, options, rows + unreadable_rows, context.counter.sent_count, stop_reason, has_resized, response_description
    )


def _load_samples(run: Results, rows_by_image: dict[str, list[Row]]) -> list[Sample]:
    """Return the samples of `run`. Labels are class names, because the new victim may use other class indices."""
    samples = []
    with RunStore(run.folder) as store:
        for image, (row, *_) in rows_by_image.items():
            detail = store.load_detail(row)
            source = _create_saved_source(run.folder, image, row.clean_file)
            samples.append(Sample(source, tuple(detail.true_labels), tuple(detail.target_labels)))
    return samples


def _create_saved_source(directory: Path, name: str, relative_path: str) -> ImageSource:
    def read_image() -> Image.Image:
        frame = to_uint8(load_saved_image(directory, relative_path))
        return Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame).convert("RGB")

    return ImageSource(name, read_image)


class _ReplayPass:
    """One pass over a run's images."""

    def __init__(self, context: RunContext, preflight: PreflightResult, run_directory: Path) -> None:
        self._context, self._preflight, self._run_directory = context, preflight, run_directory
        self._control = PositiveControl(context, preflight.threat, preflight.properties)
        self._rows_without_control: dict[str, list[tuple[Row, Row]]] = defaultdict(list)  # (pending row, final row)
        self.rows: dict[tuple[str, str], Row] = {}  # Replayed rows by (image name, attack)
        self.has_resized = False  # the new victim's input size differs from that of the saved files
        for clean_query in preflight.clean_queries:
            self._control.add_response(clean_query.response, is_repeated=False)

    def replay_image(self, sample: Sample, audited_rows: Sequence[Row]) -> Job:
        class_names = self._context.victim.info.class_names
        base_row, detail = create_initial_row(sample, class_names)
        try:
            clean_evaluation = yield from evaluate_clean_image(
                self._context, self._preflight.threat, self._preflight.properties, sample
            )
            clean_evaluation.populate_row(base_row, detail, class_names)
            self._control.add_clean_response(clean_evaluation)
        except (ImageError, VictimError) as error:
            clean_evaluation = None
            base_row.set_status(Status.ERROR, Reason.from_error(error))
        for audited_row in audited_rows:
            row = replace(base_row, attack=audited_row.attack, clean_file=audited_row.clean_file)
            if clean_evaluation is not None and clean_evaluation.status is None:
                yield from self._replay_row(clean_evaluation, audited_row, row)
                if row.status in ROBUST_STATUSES and not self._control.has_passed(sample, clean_evaluation):
                    self._rows_without_control[sample.name].append((row, replace(row)))
                    row.set_status(Status.PENDING, CONTROL_PENDING_REASON)
            self.rows[row.image, row.attack] = row

    def run_positive_control(self, samples: Sequence[Sample]) -> Job:
        """Resolve the pending rows.

        Every example fails on a victim with a constant response, which does not show robustness.
        """
        for sample in samples:
            if sample.name not in self._rows_without_control:
                continue
            clean_evaluation = yield from evaluate_clean_image(
                self._context, self._preflight.threat, self._preflight.properties, sample
            )
            if not self._control.has_passed(sample, clean_evaluation):
                yield from self._control.search_for_evidence(sample, clean_evaluation, ())
            for pending_row, final_row in self._rows_without_control[sample.name]:
                if self._control.has_passed(sample, clean_evaluation):
                    self.rows[sample.name, final_row.attack] = final_row
                else:
                    pending_row.set_status(Status.GAVE_UP, CONTROL_FAILED_REASON)

    def _replay_row(self, clean_evaluation: CleanEvaluation, audited_row: Row, row: Row) -> Job:
        if audited_row.status in _UNATTACKED_STATUSES:
            # An unattacked image counts in clean accuracy, but must not get the status `held`.
            row.set_status(Status.NOT_APPLICABLE, _NOT_ATTACKED_REASON)
            return
        if not has_adversarial_example(audited_row):
            status = Status.GAVE_UP if audited_row.status is Status.UNSTABLE else audited_row.status
            message = f"the audit saved no adversarial example: {audited_row.stop_reason}"
            row.set_status(status, Reason(ReasonCode(audited_row.reason_code or ReasonCode.UNRECORDED), message))
            return
        relative_path = audited_row.ceiling_file or audited_row.file
        try:
            yield from self._evaluate_example(
                clean_evaluation, self._load_example(relative_path, audited_row.clean_file, clean_evaluation), row
            )
        except (ImageError, VictimError) as error:
            row.set_status(Status.ERROR, Reason.from_error(error))
            return
        row.file, row.distance = relative_path, audited_row.distance
        if audited_row.ceiling_file and row.status in (Status.BROKEN, Status.UNSTABLE):
            row.status, row.ceiling_file = Status.HELD, relative_path  # a white-box example is not a black-box success

    def _load_example(self, relative_path: str, clean_file: str, clean_evaluation: CleanEvaluation) -> SavedExample:
        """Return the saved example, with the input that the new victim's resize and crop produce from it."""
        preprocessed_image, frame = (
            clean_evaluation.preprocessed_image,
            load_saved_image(self._run_directory, relative_path),
        )
        distance = self._preflight.threat.ball.compute_distance(
            frame, load_saved_image(self._run_directory, clean_file)
        )
        has_same_size = frame.shape == preprocessed_image.frame.shape
        if preprocessed_image.pixel_format.is_quantized:
            self.has_resized |= not has_same_size
            victim_input = self._context.preprocess_image(
                _create_saved_source(self._run_directory, relative_path, relative_path)
            ).clean_input
            return SavedExample(frame, distance, victim_input)
        if not has_same_size:
            raise ImageError(
                f"the model requires another size than the saved float image's {frame.shape}, and float images cannot "
                "be resized"
            )
        return SavedExample(frame, distance, preprocessed_image.crop_frame(frame))

    def _evaluate_example(self, clean_evaluation: CleanEvaluation, example: SavedExample, row: Row) -> Job:
        properties, baseline, ball = self._preflight.properties, clean_evaluation.baseline, self._preflight.threat.ball
        if not ball.contains_distance(example.distance):
            raise ImageError(
                f"the saved example's distance from the clean image is {example.distance:.4g}, which exceeds eps"
            )
        verification = yield from verify_example(
            example, ball, baseline, properties, query_image_unbatched, query_image_unbatched
        )
        responses = verification.responses
        missing_response_count = (
            STOCHASTIC_REPEAT_COUNT if properties.is_stochastic else _DETERMINISTIC_REPEAT_COUNT
        ) - len(responses)
        if missing_response_count > 0:
            responses = responses + (yield from query_image_unbatched(example.victim_input, missing_response_count))
        clean_check = verification.clean_check or (
            yield from check_clean_image(query_image_unbatched, baseline, properties)
        )

        outcomes = [baseline.evaluator.evaluate_response(response) for response in responses]
        adversarial_responses = [response for response, outcome in zip(responses, outcomes, strict=True) if outcome.met]
        final_response = (adversarial_responses or responses)[0]
        row.queries = len(responses)
        row.final_label = join_label_names(
            baseline.evaluator.get_prediction(final_response) or (), self._context.victim.info.class_names
        )
        message = f"the saved example met the goal in {len(adversarial_responses)} of {len(responses)} queries"
        if not clean_check.has_passed:
            row.set_status(Status.BLOCKED, CLEAN_CHECK_REASON)
        elif verification.is_verified and (properties.is_stochastic or len(adversarial_responses) == len(responses)):
            row.set_status(Status.BROKEN, Reason(ReasonCode.VERIFIED, message))
            self._control.add_response(final_response, is_repeated=True)
        elif adversarial_responses:
            row.set_status(Status.UNSTABLE, Reason(ReasonCode.NOT_REPEATABLE, message))
            properties.mark_stochastic()
        elif any(outcome.is_tie for outcome in outcomes):
            row.set_status(Status.GAVE_UP, Reason(ReasonCode.SCORE_TIE, "the saved example makes the scores tie"))
        elif any(properties.schema.decode_response(response).is_unparsed for response in responses):
            row.set_status(Status.GAVE_UP, UNPARSED_REASON)
        elif all(outcome.is_refusal for outcome in outcomes):
            row.set_status(Status.ABSTAINED, Reason(ReasonCode.REFUSAL_VERIFIED, message))
        else:
            row.set_status(Status.HELD, Reason(ReasonCode.EXAMPLE_FAILED, message))
