"""The results of replaying a run's adversarial examples against another model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from blindprobe.formatting import format_count
from blindprobe.options.replay import ReplayOptions
from blindprobe.report import metric_formatting
from blindprobe.report.api import Results
from blindprobe.report.export import serialize_gate, serialize_rates
from blindprobe.report.verdict import Verdict, describe_clean_accuracy, describe_query_usage
from blindprobe.report.warnings import iter_inconclusive_row_warnings, iter_label_warnings
from blindprobe.results.gates import Gate, compute_exit_status, evaluate_gates
from blindprobe.results.metrics import Metrics
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import Row, Status

REPLAY_CAVEAT = (
    "Passing a replay is weaker than passing a new audit. These adversarial examples are specific to the audited "
    "model, and almost any change to a model defeats them, even one that does not improve its robustness."
)


@dataclass(frozen=True, repr=False)
class ReplayResults:
    """The rows of `run`, evaluated on a new victim. Here `held` means only that no saved file transfers to it."""

    run: Results
    options: ReplayOptions
    rows: list[Row]
    sent: int
    stopped: str = ""  # why the replay ended early; empty if it finished
    is_resized: bool = False  # whether the new victim's input pixels differ from those of the audited victim
    schema_description: str = ""  # how the new victim's responses were parsed

    @cached_property
    def metrics(self) -> Metrics:
        return replace(self.run.metrics, rows=self.rows)

    @property
    def file_count(self) -> int:
        """The number of adversarial examples in `run`."""
        return sum(map(has_adversarial_example, self.run.rows))

    @property
    def still_fooling(self) -> list[Row]:
        """The rows whose saved file is adversarial for the new victim too."""
        return list(filter(has_adversarial_example, self.rows))

    @cached_property
    def gates(self) -> list[Gate]:
        # An image that only the new model classifies correctly was never attacked, and may or may not be robust.
        rows = [replace(row, status=Status.GAVE_UP) if _is_unattacked(row) else row for row in self.rows]
        success_gates = evaluate_gates(self.metrics, self.options.fail_above, None)
        return success_gates + evaluate_gates(replace(self.metrics, rows=rows), None, self.options.min_robust_accuracy)

    @property
    def exit_status(self) -> int:
        is_complete = self.metrics.is_complete and not self.stopped
        return compute_exit_status(self.gates, is_complete=is_complete or not self.file_count)

    @cached_property
    def verdict_parts(self) -> Verdict:
        if not self.file_count:
            return Verdict("Nothing to replay: the run has no saved adversarial example.", [], [], self.gates)
        evaluated_count = sum(bool(row.file) for row in self.rows)
        files = format_count(evaluated_count, "saved file") + (
            f" (of {self.file_count:,} in total)" if evaluated_count < self.file_count else ""
        )
        headline = f"Replay: {len(self.still_fooling):,} of {files} are still adversarial."
        return Verdict(headline, list(self._iter_findings()), list(self._iter_warnings()), self.gates)

    @property
    def verdict(self) -> str:
        return str(self.verdict_parts)

    def build_summary(self) -> dict[str, Any]:
        """Return the object that `replay --json` prints."""
        return {
            "verdict": self.verdict_parts.headline,
            "warnings": self.verdict_parts.warnings,
            "exit_status": self.exit_status,
            "gates": [serialize_gate(gate) for gate in self.gates],
            "sent": self.sent,
            "files": self.file_count,
            "still_fooling": len(self.still_fooling),
            "metrics": serialize_rates(self.metrics),
            "rows": [vars(row) for row in self.rows],
        }

    def __repr__(self) -> str:
        counts = f"{len(self.still_fooling)} of {self.file_count} files are still adversarial"
        return f"<ReplayResults {str(self.run.folder)!r}: {counts}>"

    def _repr_html_(self) -> str:
        return self.verdict_parts._repr_html_()

    def _iter_findings(self) -> Iterator[str]:
        audit_rate, metrics = metric_formatting.format_success_rate(self.run.metrics).value, self.metrics
        if metrics.attacked_count:
            yield f"Attack success rate: {metric_formatting.format_success_rate(metrics)}; in the audit, {audit_rate}."
        white_box_file_count = len(self.run.metrics.white_box_successes)
        if white_box_file_count:
            yield (
                f"Of {format_count(white_box_file_count, 'white-box example')}, {len(metrics.white_box_successes):,} "
                "are still adversarial. They count in robust accuracy, and not in the attack success rate."
            )
        yield from describe_clean_accuracy(metrics)
        if self.schema_description:
            yield f"Responses: {self.schema_description}."
        yield describe_query_usage(self.sent, self.options.price, self.options.currency)

    def _iter_warnings(self) -> Iterator[str]:
        yield from iter_label_warnings(self.metrics)
        yield from iter_inconclusive_row_warnings(self.metrics)
        new_error_count = len(_get_misclassified_images(self.metrics) - _get_misclassified_images(self.run.metrics))
        if new_error_count:
            yield (
                f"This model misclassifies {format_count(new_error_count, 'clean image')} that the audited one "
                "classified correctly, now excluded from the attack success rate."
            )
        if unattacked_count := len({row.image for row in self.rows if _is_unattacked(row)}):
            yield (
                f"The audit did not attack {format_count(unattacked_count, 'image')} that this model classifies "
                "correctly, counted only in clean accuracy."
            )
        if self.stopped or self.metrics.missing_row_count:
            cause = self.stopped or "the audit itself is incomplete"
            yield f"Not replayed: {format_count(self.metrics.missing_row_count, 'attempt')} ({cause})."
        if self.is_resized:
            yield "This model resizes the saved files, which by itself may destroy the perturbations."
        yield REPLAY_CAVEAT


def has_adversarial_example(row: Row) -> bool:
    """Return whether a black-box or a white-box attack succeeded on `row`."""
    return row.status is Status.BROKEN or bool(row.ceiling_file)


def _is_unattacked(row: Row) -> bool:
    return row.reason_code == ReasonCode.NOT_ATTACKED


def _get_misclassified_images(metrics: Metrics) -> set[str]:
    return {image for image, status in metrics.statuses.items() if status is Status.ALREADY_WRONG}
