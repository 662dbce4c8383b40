"""Gates for CI. A gate fails or passes only if no undecided image could change its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from blindprobe.formatting import format_count, format_percent
from blindprobe.results.estimates import compute_rate_bounds
from blindprobe.results.label_checks import find_swapped_classes, is_near_chance
from blindprobe.results.metrics import Metrics
from blindprobe.store.row import Status

FAIL_ABOVE, MIN_ROBUST_ACCURACY = "--fail-above", "--min-robust-accuracy"


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    INCOMPLETE = 3


@dataclass(frozen=True)
class Gate:
    """The result of one gate. The field names are keys of summary.json."""

    option: str
    limit: float | None
    outcome: ExitStatus
    reason: str

    @property
    def name(self) -> str:
        return self.option if self.limit is None else f"{self.option} {self.limit:g}"

    def __str__(self) -> str:
        outcome_text = {ExitStatus.OK: "passed", ExitStatus.FAILED: "failed", ExitStatus.INCOMPLETE: "is undecided"}[
            self.outcome
        ]
        return f"The gate {self.name} {outcome_text}: {self.reason}."


def evaluate_gates(metrics: Metrics, fail_above: float | None, min_robust_accuracy: float | None) -> list[Gate]:
    """Return the result of each gate whose limit is not None. Limits are rates in [0, 1]."""
    limits = {FAIL_ABOVE: fail_above, MIN_ROBUST_ACCURACY: min_robust_accuracy}
    return [_evaluate_gate(metrics, option, limit) for option, limit in limits.items() if limit is not None]


def compute_exit_status(gates: Sequence[Gate], *, is_complete: bool) -> int:
    """Return the process exit status. `is_complete` matters only if `gates` is empty."""
    if not gates:
        return ExitStatus.OK.value if is_complete else ExitStatus.INCOMPLETE.value
    outcomes = {gate.outcome for gate in gates}
    if ExitStatus.FAILED in outcomes:
        return ExitStatus.FAILED.value
    if ExitStatus.INCOMPLETE in outcomes:
        return ExitStatus.INCOMPLETE.value
    return ExitStatus.OK.value


def _evaluate_gate(metrics: Metrics, option: str, limit: float) -> Gate:
    if find_swapped_classes(metrics):
        return Gate(option, limit, ExitStatus.INCOMPLETE, "class names look swapped")
    if not metrics.attacked_count:
        return Gate(option, limit, ExitStatus.INCOMPLETE, "no image was attacked")

    if option == FAIL_ABOVE:
        success_count = metrics.broken_count + metrics.counts[Status.UNSTABLE]
        metric_name, bounds = (
            "attack success rate",
            compute_rate_bounds(
                success_count, metrics.inconclusive_count, metrics.eligible_count + metrics.not_reached_count
            ),
        )
        assert bounds is not None
        has_passed, has_failed = bounds.upper <= limit, bounds.lower > limit
    else:
        metric_name, bounds = "robust accuracy", metrics.compute_robust_bounds(metrics.unmeasured_count)
        assert bounds is not None
        has_passed, has_failed = bounds.lower >= limit, bounds.upper < limit

    reason = f"the {metric_name} is {format_percent(bounds.lower)}"
    if bounds.inconclusive_count:
        reason = f"the {metric_name} is between {format_percent(bounds.lower)} and {format_percent(bounds.upper)}"
    if has_failed:
        return Gate(option, limit, ExitStatus.FAILED, reason)
    if not has_passed:
        if option == MIN_ROBUST_ACCURACY and (unmeasured_count := metrics.unmeasured_count):
            reason += (
                f", since the white-box attack has no valid result for {format_count(unmeasured_count, 'image')}; "
                "--ceiling off evaluates the gate on black-box attacks only"
            )
        return Gate(option, limit, ExitStatus.INCOMPLETE, reason)
    if is_near_chance(metrics):
        return Gate(option, limit, ExitStatus.INCOMPLETE, "clean accuracy is near chance, so few images are eligible")
    if metrics.missing_evidence:
        return Gate(option, limit, ExitStatus.INCOMPLETE, metrics.missing_evidence)
    return Gate(option, limit, ExitStatus.OK, reason)
