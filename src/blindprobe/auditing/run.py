"""Run one audit, from its options to its report."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from blindprobe.auditing.context import RunContext, open_run_context
from blindprobe.auditing.preflight import resume
from blindprobe.auditing.preflight.steps import PreflightResult, run_preflight
from blindprobe.auditing.preparation import PreparedAudit, prepare_audit
from blindprobe.auditing.progress import RunProgress
from blindprobe.auditing.reuse import confirm_reused_results
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.auditing.run_record import (
    UNCHECKED_VICTIM_MESSAGE,
    add_preflight_results,
    create_record,
    get_library_versions,
    get_timestamp,
    restore_record,
    save_record,
)
from blindprobe.auditing.runner import AuditRunner
from blindprobe.auditing.time_limit import enforce_time_limit
from blindprobe.auditing.white_box_pass import WhiteBoxPass
from blindprobe.engine.workers.cluster import Cluster
from blindprobe.errors import RunAborted, SpendingLimitReached
from blindprobe.options.audit import AuditOptions
from blindprobe.report.api import Results
from blindprobe.report.export import write_csv_and_summary
from blindprobe.report.outputs import write_outputs
from blindprobe.seeding import derive_key
from blindprobe.store.record import RunRecord
from blindprobe.store.run_store import RunStore

_UNCONFIRMED_REUSE_MESSAGE = "nothing confirms that the reused results are from this model; pass a new --out"

ProgressDisplayFactory = Callable[[RunProgress], AbstractContextManager[object]]


class RunHooks:
    """Lets a run use the same cap and clean queries as other runs, as in a sweep. The base class does nothing."""

    sweep_directory = ""
    external_sent_count = 0  # images that other runs have charged to the same cap
    # The preflight of another run, whose surrogate selection this run reuses
    reference_preflight: PreflightResult | None = None

    def on_preflight_start(self, context: RunContext) -> None:
        pass

    def on_attack_start(self, preflight: PreflightResult) -> None:
        pass


def run_audit(
    victim_spec: Any,
    images: Any,
    output_directory: Path | None,
    options: AuditOptions,
    *,
    transform: Callable[..., Any] | None = None,
    objects_by_name: Mapping[str, object] | None = None,
    display: ProgressDisplayFactory = nullcontext,
) -> Results:
    """Audit `victim_spec` on `images`. With `output_directory=None`, the results go to a new temporary directory."""
    with prepare_audit(victim_spec, images, options, transform=transform, objects_by_name=objects_by_name) as audit:
        output_directory = output_directory or Path(tempfile.mkdtemp(prefix="blindprobe-"))
        return run_prepared_audit(
            output_directory, audit, audit.build_command("audit", output_directory), display, RunHooks()
        )


def run_prepared_audit(
    output_directory: Path, audit: PreparedAudit, command: list[str], display: ProgressDisplayFactory, hooks: RunHooks
) -> Results:
    """Run or resume `audit` in `output_directory`, and write its reports. `command` is recorded to reproduce it."""
    plan, victim = audit.plan, audit.victim
    record = create_record(audit)
    record.command, record.previous_classes = command, audit.previous_classes
    record.sweep_directory = hooks.sweep_directory
    with (
        RunStore(output_directory, write=True) as store,
        open_run_context(plan, victim, store, hooks.external_sent_count) as context,
    ):
        start_time, initial_token_counts = time.monotonic(), Counter(victim.token_counts)
        resume.check_run_directory(context, audit.samples, audit.surrogates)
        restore_record(store, record)
        # With a seeded order, a run that a cap stops early is still an unbiased sample.
        samples = sorted(audit.samples, key=lambda sample: derive_key(plan.options.seed, sample.seed_key))
        preflight = None
        try:
            with enforce_time_limit(audit.time_limit, context.scheduler.abort_run):
                hooks.on_preflight_start(context)
                images = resume.describe_images(audit.samples)
                preflight = run_preflight(
                    context, samples, audit.initial_pool, audit.surrogates, images, hooks.reference_preflight
                )
                hooks.on_attack_start(preflight)
                _run_attacks(context, preflight, record, audit.cluster, display)
        except RunAborted as abort:
            record.stopped, record.has_reached_cap = str(abort), isinstance(abort, SpendingLimitReached)
        except KeyboardInterrupt:
            record.stopped = "interrupted"
        record.end_time, record.versions = get_timestamp(), get_library_versions()
        record.elapsed_seconds += time.monotonic() - start_time
        record.token_counts = dict(Counter(record.token_counts) + Counter(victim.token_counts) - initial_token_counts)
        save_record(store, record, preflight)
        results = Results.load(output_directory)
        write_outputs(results)
    return results


def _run_attacks(
    context: RunContext,
    preflight: PreflightResult,
    record: RunRecord,
    cluster: Cluster | None,
    display: ProgressDisplayFactory,
) -> None:
    store = context.store
    tracker = RowTracker(store, preflight.properties)
    reuse_message = "" if confirm_reused_results(context, preflight, tracker) else _UNCONFIRMED_REUSE_MESSAGE
    record.missing_evidence = reuse_message or ("" if context.victim.has_weights_hash else UNCHECKED_VICTIM_MESSAGE)
    add_preflight_results(record, context, preflight, tracker.status_counts.total())
    save_record(store, record, preflight)
    write_csv_and_summary(Results.load(store.directory))  # removes a partial CSV line from a killed process
    runner, progress = (
        AuditRunner(context, preflight, tracker, cluster),
        RunProgress(record, context.counter, tracker.status_counts),
    )
    try:
        with display(progress):
            runner.run_attacks()
            record.white_box_skip_reason = record.white_box_skip_reason or WhiteBoxPass(
                context, preflight, tracker
            ).run_attack(progress)
    finally:
        record.image_sizes = sorted({*record.image_sizes, *runner.image_sizes})
        if runner.has_checked_victim:
            record.missing_evidence = reuse_message
