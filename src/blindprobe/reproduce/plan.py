"""Plan the audits of an experiment, and estimate their query count and duration."""

import re
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blindprobe.auditing.plan import AuditPlan
from blindprobe.errors import UsageError
from blindprobe.formatting import format_count
from blindprobe.options.audit import AuditOptions
from blindprobe.options.reproduce import ReproduceOptions
from blindprobe.report.api import Results
from blindprobe.reproduce.experiment import Experiment, MethodSetup, Metric, MetricValues
from blindprobe.victims.base import Victim
from blindprobe.victims.factory import open_victim

_ASSUMED_QUERY_RATE = 10.0  # queries per second; used for a victim that is not timed, as its queries may cost money
_TIME_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))


@dataclass(frozen=True)
class PlannedRun:
    """The audit of one method on one victim."""

    setup: MethodSetup
    victim: str
    victim_name: str  # the victim's description, with secrets redacted
    options: AuditOptions
    directory: Path
    published_values: MetricValues
    image_count: int
    query_rate: float | None  # measured queries per second; None if the victim was not timed

    def load_results(self) -> Results | None:
        """Return the results in the run directory, or None if there are none."""
        try:
            return Results.load(self.directory)
        except UsageError:  # the run has not started; the audit itself reports any other cause
            return None

    def estimate_remaining_queries(self) -> tuple[float, float]:
        """Return the expected number of remaining queries, from the published values, and the maximum number."""
        results, budget = self.load_results(), self.options.budget
        remaining_image_count = self.image_count - (len(results.rows) if results else 0)
        expected_queries = (
            self.published_values.get(Metric.MEAN_QUERIES_ALL)
            or self.published_values.get(Metric.MEDIAN_QUERIES)
            or budget
        )
        return remaining_image_count * min(float(expected_queries), budget), remaining_image_count * budget


def plan_runs(
    experiment: Experiment,
    victim: str,
    options: ReproduceOptions,
    image_limit: int | None,
    dataset_size: int,
    output_directory: Path,
) -> list[PlannedRun]:
    """Return a run for each setup of `experiment`. `dataset_size` is the number of available images.

    A run directory's name encodes its settings, so that experiments reuse runs with equal settings.
    """
    overrides = {name: value for name, value in (vars(options) | {"limit": image_limit}).items() if value is not None}
    plans = [
        AuditPlan.from_options(
            AuditOptions.from_python({**setup.protocol, **overrides, "attack": setup.build_attack_spec(victim)})
        )
        for setup in experiment.setups
    ]
    with closing(open_victim(victim, plans[0].options, plans[0].threat.pixels)) as opened_victim:
        name, query_rate = opened_victim.info.description, _measure_query_rate(opened_victim)
    runs = []
    for setup, audit_plan in zip(experiment.setups, plans, strict=True):
        audit_options = audit_plan.options
        settings = (
            *audit_options.attack,
            audit_options.norm,
            audit_options.eps,
            audit_options.pixels,
            f"n{audit_options.limit}",
            f"budget{audit_options.budget}",
            f"seed{audit_options.seed}",
        )
        directory = (
            output_directory
            / _sanitize_file_name(name)
            / "_".join(_sanitize_file_name(str(setting)) for setting in settings)
        )
        published_values = setup.published_values.get(experiment.get_reference_victim(victim), {})
        image_count = min(audit_options.limit or dataset_size, dataset_size)
        runs.append(
            PlannedRun(setup, victim, name, audit_options, directory, published_values, image_count, query_rate)
        )
    return runs


def format_forecast(runs: Sequence[PlannedRun]) -> str:
    """Return the expected and maximum query count and duration of `runs`, as text."""
    remaining_queries = np.array([run.estimate_remaining_queries() for run in runs])
    query_rates = [run.query_rate or run.options.rate or _ASSUMED_QUERY_RATE for run in runs]
    expected_queries, max_queries = remaining_queries.sum(axis=0)
    expected_seconds, max_seconds = np.reciprocal(query_rates) @ remaining_queries
    rate_clause = (
        "at the measured query rate"
        if all(run.query_rate for run in runs)
        else f"at {min(query_rates):g} queries per second"
    )
    return (
        f"{format_count(len(runs), 'audit')} with about {expected_queries:,.0f} queries left to send, "
        f"and at most {max_queries:,.0f}. "
        f"That takes about {_format_duration(expected_seconds)} {rate_clause}, and at most "
        f"{_format_duration(max_seconds)}."
    )


def _measure_query_rate(victim: Victim) -> float | None:
    """Return the queries per second of an in-process network, or None for a victim whose queries may cost money."""
    if not victim.info.has_float_input or victim.info.geometry.size is None:
        return None
    images = np.zeros((victim.batch_size, *victim.info.geometry.size, victim.info.geometry.channels), np.uint8)
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        victim.query_images(images)
        durations.append(time.perf_counter() - start_time)
    return victim.batch_size * victim.concurrency / min(durations)


def _format_duration(seconds: float) -> str:
    unit, unit_seconds = next((pair for pair in _TIME_UNITS if seconds >= 2 * pair[1]), _TIME_UNITS[-1])
    return format_count(round(seconds / unit_seconds), unit)


def _sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.=]+", "-", text)[-80:].strip("-.")
