"""The text and the JSON summary of a comparison of two runs."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from blindprobe.formatting import format_count, format_number, format_percent
from blindprobe.report.verdict import Verdict
from blindprobe.report.warnings import iter_gradient_masking_warnings, iter_label_warnings
from blindprobe.results.comparison import Comparison
from blindprobe.results.paired import MetricChange
from blindprobe.serialization import to_dict

ValueFormatter = Callable[[float], str]


@dataclass(frozen=True)
class FormattedChange:
    """A `MetricChange`, formatted for display."""

    name: str
    before: str
    after: str
    change: str
    image_count: int

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.before} -> {self.after}, {self.change}, on {format_count(self.image_count, 'image')}."
        )


class ComparisonReport(Comparison):
    """A `Comparison` with its verdict and JSON summary, as `blindprobe.compare` returns it."""

    @cached_property
    def verdict_parts(self) -> Verdict:
        headline = f"{self.before.folder} -> {self.after.folder}: {self.conclusion}."
        return Verdict(headline, [str(change) for change in self.format_changes()], list(self._iter_warnings()))

    @property
    def verdict(self) -> str:
        return str(self.verdict_parts)

    @property
    def conclusion(self) -> str:
        """A clause about the first metric that changed significantly."""
        if self.success_rate is None:
            return "no image has a completed attack in both runs"
        caveat = self._describe_confounder()
        for change, decrease_text, increase_text in (
            (self.success_rate, "the attack success rate fell", "the attack success rate rose"),
            (self.mean_distance, "attacks needed smaller perturbations", "attacks needed larger perturbations"),
            (self.robust_accuracy, "robust accuracy fell", "robust accuracy rose"),
            (self.mean_queries_all, "attacks needed fewer queries", "attacks needed more queries"),
        ):
            if change and change.direction:
                return (increase_text if change.direction > 0 else decrease_text) + caveat
        return "no significant difference in robustness" + caveat

    def format_changes(self) -> list[FormattedChange]:
        rates = {
            "Attack success rate": self.success_rate,
            "Robust accuracy": self.robust_accuracy,
            "Clean accuracy": self.clean_accuracy,
        }
        changes = [
            _format_change(name, change, format_percent, _format_percentage_points, " points")
            for name, change in rates.items()
            if change
        ]
        if self.mean_queries_all:
            changes.append(
                _format_change("Mean queries on all images", self.mean_queries_all, format_number, format_number)
            )
        if self.mean_distance:
            format_distance = self.before.record.threat.ball.metric.format_distance
            changes.append(
                _format_change("Mean minimal perturbation", self.mean_distance, format_distance, format_distance)
            )
        return changes

    def build_summary(self) -> dict[str, Any]:
        """Return the object that `compare --json` prints for this comparison."""
        metric_names = ("success_rate", "robust_accuracy", "clean_accuracy", "mean_queries_all", "mean_distance")
        changes = {name: getattr(self, name) for name in metric_names}
        return {
            "before": str(self.before.folder),
            "after": str(self.after.folder),
            "verdict": self.verdict_parts.headline,
            "warnings": self.verdict_parts.warnings,
            "paired_images": len(self.pairs),
            "pixel_mismatches": len(self.pixel_mismatches),
            "differences": self.threat_model_differences,
            "metrics": {name: _serialize_change(change) if change else None for name, change in changes.items()},
        }

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict_parts.to_lines()[0]}>"

    def _repr_html_(self) -> str:
        return self.verdict_parts._repr_html_()

    def _describe_confounder(self) -> str:
        """Return a headline clause that names a confounding difference between the runs, or "" if there is none."""
        if self.threat_model_differences:
            return ", under a different threat model"
        if self.pixel_mismatches:
            return ", on different pixels"
        return ", but the clean predictions changed" if self.prediction_shift.is_excessive else ""

    def _iter_warnings(self) -> Iterator[str]:
        runs = (self.before, self.after)
        if self.threat_model_differences:
            yield (
                "The threat models differ, so a change may not be due to the model: "
                f"{self.describe_threat_model_differences()}."
            )
        earlier_source, later_source = (run.record.images for run in runs)
        if earlier_source != later_source:
            yield f"Images are paired by name, but come from {earlier_source} and from {later_source}."
        if self.pixel_mismatches:
            yield f"The pixels differ on {format_count(len(self.pixel_mismatches), 'image')} of the same name."
        if self.label_mismatches:
            yield f"The true label or the target class differs on {format_count(len(self.label_mismatches), 'image')}."
        if self.prediction_shift.is_excessive:
            yield f"The runs are not comparable: {self.prediction_shift}."
        unpaired_count = sum(run.metrics.image_count for run in runs) - 2 * len(self.pairs)
        if unpaired_count:
            yield f"Excluded, since only one run has them: {format_count(unpaired_count, 'image')}."
        if self.undecided_images:
            image_count_text = format_count(len(self.undecided_images), "image")
            yield (
                f"Excluded, since they are undecided in a run (error, blocked, gave_up or pending): {image_count_text}."
            )
        if self.clean_accuracy and self.clean_accuracy.direction < 0:
            yield "Clean accuracy fell. The attack success rate excludes the images that either model misclassifies."
        if not self.has_white_box_in_both_runs and any(run.metrics.white_box_successes for run in runs):
            yield "Only one run has white-box results, so robust accuracy is compared on black-box attacks only."
        for run in runs:
            for warning in (*iter_label_warnings(run.metrics), *iter_gradient_masking_warnings(run.metrics)):
                yield f"In {run.folder}: {warning}"


def _serialize_change(change: MetricChange) -> dict[str, Any]:
    return to_dict(change) | {"change": asdict(change.change)}


def _format_change(
    name: str, change: MetricChange, format_value: ValueFormatter, format_difference: ValueFormatter, unit: str = ""
) -> FormattedChange:
    def format_signed_value(value: float) -> str:
        return f"+{format_difference(value)}" if value > 0 else format_difference(value)

    difference = change.change
    assert difference.value is not None
    text = format_signed_value(difference.value) + unit
    if difference.low is not None and difference.high is not None:
        text += f" (95% interval {format_signed_value(difference.low)} to {format_signed_value(difference.high)})"
    return FormattedChange(name, format_value(change.before), format_value(change.after), text, change.image_count)


def _format_percentage_points(difference: float) -> str:
    return format_number(round(100 * difference, 1))
