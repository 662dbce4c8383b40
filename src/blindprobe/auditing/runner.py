"""Attack every image that has unfinished rows, as far as the query cap allows."""

import itertools
from collections.abc import Iterator, Mapping

from blindprobe.attacks.protocol import StartUse
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.control_pass import PositiveControlPass
from blindprobe.auditing.image_job import ImageAuditor
from blindprobe.auditing.parallelism import open_trial_executor
from blindprobe.auditing.positive_control import PositiveControl
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.preflight.victim_identity import find_changed_outcomes, load_saved_examples
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.data.dataset import Sample
from blindprobe.engine.accounting import compute_max_query_count
from blindprobe.engine.scheduler import Job
from blindprobe.engine.trial_runner import TrialRunner
from blindprobe.engine.workers.cluster import Cluster
from blindprobe.errors import AccessBlocked
from blindprobe.store.row import Row, Status

_STOCHASTICITY_PROBE_COUNT = 8


class AuditRunner:
    def __init__(
        self, context: RunContext, preflight: PreflightResult, tracker: RowTracker, cluster: Cluster | None
    ) -> None:
        self._context, self._preflight, self._tracker, self._cluster = context, preflight, tracker, cluster
        self._reserved_query_count = 0  # Number of queries under the cap that are reserved for the images in progress
        self.image_sizes: set[str] = set()  # the sizes of the attacked images, such as "224x224"
        self.has_checked_victim = False  # Whether the victim's identity was checked after the last failed search
        self._has_check_failed = False
        self._control = PositiveControl(context, preflight.threat, preflight.properties)
        self._control_pass = PositiveControlPass(context, preflight, tracker, self._control)
        for clean_query in preflight.clean_queries:
            self._control.add_response(clean_query.response, is_repeated=False)

    def run_attacks(self) -> None:
        """Attack the pending images. A newly detected property of the victim reopens rows, which takes another pass."""
        properties = self._preflight.properties
        self._context.run_coroutine(self._control_pass.apply_received_evidence())
        while True:
            previous_flags = properties.flags
            try:
                self._attack_pending_images()
                self._probe_for_stochasticity()
            finally:
                self._tracker.save_properties()
            if properties.flags == previous_flags:
                return

    def _attack_pending_images(self) -> None:
        context, preflight = self._context, self._preflight
        self.has_checked_victim = False
        pending_samples = [
            (sample, self._tracker.get_pending_attacks(sample.name, context.plan.attacks))
            for sample in preflight.samples
        ]
        pending_samples = [(sample, attacks) for sample, attacks in pending_samples if attacks]
        labels = preflight.surrogate_config.to_run_labels(context.victim.info.prompt)
        trial_runner = TrialRunner(context.victim, context.plan.attacks, preflight.surrogates, labels)
        over_cap_query_counts: list[int] = []
        with open_trial_executor(context, trial_runner, self._cluster, len(pending_samples)) as (
            run_trial,
            job_concurrency,
        ):
            auditor = ImageAuditor(context, preflight, self._tracker, self._control, run_trial)
            try:
                context.scheduler.run_jobs(
                    self._iter_jobs(auditor, pending_samples, over_cap_query_counts), job_concurrency
                )
            except AccessBlocked as error:
                auditor.mark_trials_blocked(str(error))
                raise
            finally:
                self.image_sizes |= auditor.image_sizes
        self._has_check_failed |= not context.run_coroutine(auditor.check_failed_searches())
        self.has_checked_victim = not self._has_check_failed
        self._tracker.save_properties()
        context.run_coroutine(self._control_pass.apply_received_evidence())
        if over_cap_query_counts:
            raise context.counter.create_cap_error(over_cap_query_counts[0])
        context.run_coroutine(self._control_pass.search_for_evidence())

    def _iter_jobs(
        self,
        auditor: ImageAuditor,
        pending_samples: list[tuple[Sample, dict[str, Row | None]]],
        over_cap_query_counts: list[int],
    ) -> Iterator[Job | None]:
        """Yield each image's job once the cap covers its worst case, so that the cap interrupts no trial.

        The query count of the first image that the cap cannot cover is appended to `over_cap_query_counts`.
        """
        counter = self._context.counter
        for sample, attacks in pending_samples:
            max_query_count = 0 if counter.cap is None else self._estimate_max_query_count(auditor, sample, attacks)
            while max_query_count > counter.remaining_query_count - self._reserved_query_count:
                if not self._reserved_query_count:
                    over_cap_query_counts.append(max_query_count)
                    return
                yield None  # wait until a job ends and releases its unused reservation
            yield self._run_job_with_reservation(max_query_count, auditor.audit_image(sample, attacks))

    def _estimate_max_query_count(
        self, auditor: ImageAuditor, sample: Sample, attacks: Mapping[str, Row | None]
    ) -> int:
        threat = self._preflight.threat
        uses_initial_image = self._context.plan.get_start_use(threat) is not StartUse.UNUSED
        journaled_query_count = sum(
            auditor.open_channel(sample, attack, previous_row).unused_response_count
            for attack, previous_row in attacks.items()
        )
        return (
            compute_max_query_count(
                len(attacks),
                threat.budget,
                uses_initial_image=uses_initial_image,
                is_stochastic=self._preflight.properties.is_stochastic,
            )
            - journaled_query_count
        )

    def _run_job_with_reservation(self, max_query_count: int, job: Job) -> Job:
        self._reserved_query_count += max_query_count
        yield from job
        self._reserved_query_count -= max_query_count

    def _probe_for_stochasticity(self) -> None:
        """Query the saved examples again. Labels and rounded scores can hide randomness except near the boundary."""
        preflight = self._preflight
        if preflight.properties.is_stochastic or not preflight.properties.schema.has_rounded_scores:
            return
        samples = {sample.name: sample for sample in preflight.samples}
        examples = load_saved_examples(
            self._context,
            preflight.threat,
            preflight.properties,
            samples,
            self._tracker.get_rows_with_status(Status.BROKEN),
        )
        if find_changed_outcomes(
            self._context, list(itertools.islice(itertools.cycle(examples), _STOCHASTICITY_PROBE_COUNT))
        ):
            preflight.properties.mark_stochastic()
