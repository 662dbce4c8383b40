"""Execution of a sweep. Each configuration is a complete audit with its own run directory."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from blindprobe.auditing.context import open_run_context
from blindprobe.auditing.preflight.resume import has_run_started
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.preparation import PreparedAudit, prepare_audit
from blindprobe.auditing.progress import RunProgress
from blindprobe.auditing.run import run_prepared_audit
from blindprobe.auditing.time_limit import enforce_time_limit
from blindprobe.errors import RunAborted, UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.report.api import Results
from blindprobe.responses.schema import OutputKind
from blindprobe.store.run_store import RunStore
from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.configurations import Configuration, build_configurations, build_titles, choose_reference
from blindprobe.sweeping.defended_victim import DefendedVictim
from blindprobe.sweeping.directory import count_sent_queries, lock_sweep_directory
from blindprobe.sweeping.export import write_sweep
from blindprobe.sweeping.hooks import SweepHooks
from blindprobe.sweeping.results import SweepResults
from blindprobe.sweeping.transfer import find_transfer_candidates, load_transferred_examples, transfer_examples
from blindprobe.threat.model import ThreatModel

# Takes a configuration's heading and its `RunProgress`, and returns a context manager that displays them.
ConfigurationDisplay = Callable[[str, RunProgress], AbstractContextManager[object]]


def run_sweep(
    victim: Any,
    images: Any,
    output_directory: Path | None,
    vary: Sequence[str],
    options: AuditOptions,
    *,
    transform: Callable[..., Any] | None = None,
    objects_by_name: Mapping[str, object] | None = None,
    display: ConfigurationDisplay = lambda heading, progress: nullcontext(),
) -> SweepResults:
    """Audit `victim` in each configuration that the `--vary` values in `vary` select, and write the sweep's files.

    Without an `output_directory`, the files go to a new temporary directory.
    """
    if options.has_gate:
        raise UsageError("a sweep has no gate; remove --fail-above and --min-robust-accuracy, which apply to an audit")
    configurations = build_configurations(vary, options)
    transfer_check_count = sum(
        source.is_stricter_than(destination) for source in configurations for destination in configurations
    )
    with prepare_audit(
        victim,
        images,
        options,
        transform=transform,
        objects_by_name=objects_by_name,
        run_count=len(configurations),
        transfer_check_count=transfer_check_count,
    ) as audit:
        output_directory = output_directory or Path(tempfile.mkdtemp(prefix="blindprobe-"))
        with lock_sweep_directory(output_directory):
            return _SweepRunner(audit, configurations, output_directory, vary, display).run_configurations()


@dataclass(frozen=True)
class _ConfigurationRun:
    audit: PreparedAudit
    preflight: PreflightResult
    results: Results


class _SweepRunner:
    def __init__(
        self,
        audit: PreparedAudit,
        configurations: list[Configuration],
        output_directory: Path,
        vary: Sequence[str],
        display: ConfigurationDisplay,
    ) -> None:
        self._audit = audit
        self._configurations = configurations
        self._output_directory = output_directory
        self._display = display
        # If `--vary` selected the configurations, an incompatible one raises `UsageError` instead of being skipped.
        self._is_user_selected = bool(vary)
        self._command = audit.build_command(
            "sweep", output_directory, *(argument for value in vary for argument in ("--vary", value))
        )
        self._titles = build_titles(configurations)
        self._defense_titles = build_titles(configurations, should_include_eps=False)
        self._runs: dict[Configuration, _ConfigurationRun] = {}
        self._skip_reasons: dict[Configuration, str] = {}

    def run_configurations(self) -> SweepResults:
        stop_reason = ""
        try:
            for configuration in self._configurations:
                if configuration not in self._skip_reasons:
                    self._run_configuration(configuration)
                    write_sweep(self._build_results("it was still running when this file was written"))
            for configuration in self._runs:
                self._transfer_examples_to(configuration)
        except RunAborted as error:
            stop_reason = str(error)
        except KeyboardInterrupt:
            stop_reason = "interrupted"
        results = self._build_results(stop_reason)
        write_sweep(results)
        return results

    def _run_configuration(self, configuration: Configuration) -> None:
        audit, run_directory = self._build_audit(configuration), self._output_directory / configuration.directory
        earlier_preflights = {other_configuration: run.preflight for other_configuration, run in self._runs.items()}
        hooks = SweepHooks(
            self._output_directory, configuration, earlier_preflights, self._skip_incompatible_configurations
        )
        heading = (
            f"Configuration {self._configurations.index(configuration) + 1} of {len(self._configurations)}: "
            f"{self._titles[configuration]}"
        )
        try:
            results = run_prepared_audit(run_directory, audit, self._command, partial(self._display, heading), hooks)
        except UsageError as error:
            if configuration == self._configurations[0]:
                raise
            if self._is_user_selected or _has_run_started(run_directory):
                raise UsageError(f"in the configuration {self._titles[configuration]!r}: {error}") from error
            self._skip_reasons[configuration] = str(error)
            return
        if hooks.preflight is not None:
            self._runs[configuration] = _ConfigurationRun(audit, hooks.preflight, results)
        if results.record.stopped:
            raise RunAborted(results.record.stopped)

    def _build_audit(self, configuration: Configuration) -> PreparedAudit:
        """Adapt the sweep's audit to `configuration`. A defended one inherits the undefended goal and target labels."""
        audit, options = self._audit, configuration.options
        if configuration.defense is None:
            # All configurations need the same target labels, and the decision-based ones an initial image for each.
            has_random_targets = not all(sample.target_labels for sample in audit.samples)
            plan = replace(
                audit.plan,
                options=options,
                threat=ThreatModel.from_options(options),
                requires_initial_images=has_random_targets,
            )
            return replace(audit, plan=plan)
        undefended_preflight = self._runs[configuration.undefended_configuration].preflight
        schema = undefended_preflight.properties.schema
        if schema.kind is not OutputKind.SINGLE_SCORE and not audit.plan.has_explicit_goal:
            # The default goal depends on the output kind, which a defense may hide.
            options = replace(options, goal=str(undefended_preflight.threat.goal))
        target_labels = {sample.name: sample.target_labels for sample in undefended_preflight.samples}
        return replace(
            audit,
            plan=replace(audit.plan, options=options, threat=ThreatModel.from_options(options)),
            victim=DefendedVictim(audit.victim, configuration.defense, schema, options.seed),
            samples=[replace(sample, target_labels=target_labels[sample.name]) for sample in audit.samples],
        )

    def _skip_incompatible_configurations(self, preflight: PreflightResult) -> None:
        """Find the configurations that cannot run, after the first preflight and before any attack."""
        if self._runs:
            return
        self._skip_reasons = {
            configuration: reason
            for configuration in self._configurations
            if (reason := self._find_incompatibility(configuration, preflight))
        }
        runnable_defenses = {
            configuration.defense for configuration in self._configurations if configuration not in self._skip_reasons
        }
        for configuration, reason in self._skip_reasons.items():
            if self._is_user_selected and (
                configuration.defense is None or configuration.defense not in runnable_defenses
            ):
                raise UsageError(f"the --vary configuration {self._titles[configuration]!r} cannot be run: {reason}")

    def _find_incompatibility(self, configuration: Configuration, preflight: PreflightResult) -> str | None:
        """Return why `configuration` is incompatible with the victim or an attack, or None if it can run."""
        schema = preflight.properties.schema
        try:
            threat = replace(preflight.threat, ball=configuration.ball, access_limit=configuration.access).with_schema(
                schema
            )
            if configuration.defense is not None:
                if reason := configuration.defense.find_incompatibility(schema, threat):
                    return reason
                access_limit = ThreatModel.from_options(configuration.options).access_limit
                threat = replace(threat, access_limit=access_limit, has_gradients=False).with_schema(schema)
        except UsageError as error:
            return str(error)
        for spec, attack in self._audit.plan.attacks.items():
            if reason := attack.refusal(threat):
                return f"--attack {spec} does not support it: {reason}"
        return None

    def _transfer_examples_to(self, configuration: Configuration) -> None:
        run = self._runs[configuration]
        stricter_runs = [
            other_run.results
            for other_configuration, other_run in self._runs.items()
            if other_configuration.is_stricter_than(configuration)
        ]
        candidates = find_transfer_candidates(run.results, stricter_runs)
        if not candidates:
            return
        audit = run.audit
        external_sent_count = count_sent_queries(self._output_directory, excluded_directory=configuration.directory)
        with (
            RunStore(self._output_directory / configuration.directory, write=True) as store,
            open_run_context(audit.plan, audit.victim, store, external_sent_count) as context,
            enforce_time_limit(audit.time_limit, context.scheduler.abort_run),
        ):
            transfer_examples(context, run.preflight, candidates)

    def _build_results(self, stop_reason: str) -> SweepResults:
        results: dict[Configuration, ConfigurationResult] = {}
        for configuration, configuration_run in self._runs.items():
            reference = results.get(choose_reference(configuration, self._configurations))
            run = configuration_run.results
            results[configuration] = ConfigurationResult(
                configuration,
                self._titles[configuration],
                self._defense_titles[configuration],
                run,
                load_transferred_examples(run),
                reference,
            )
        unreached_configurations = [
            configuration
            for configuration in self._configurations
            if configuration not in results and configuration not in self._skip_reasons
        ]
        return SweepResults(
            folder=self._output_directory,
            victim_description=self._audit.victim.info.description,
            command=self._command,
            cells=list(results.values()),
            skipped={self._titles[configuration]: reason for configuration, reason in self._skip_reasons.items()},
            not_reached=[self._titles[configuration] for configuration in unreached_configurations],
            sent=count_sent_queries(self._output_directory),
            price=self._audit.plan.options.price,
            currency=self._audit.plan.options.currency,
            stopped=stop_reason,
        )


def _has_run_started(run_directory: Path) -> bool:
    with RunStore(run_directory) as store:
        return has_run_started(store)
