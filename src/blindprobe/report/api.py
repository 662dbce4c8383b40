"""The public API for results: classes that add verdict text to the statistics of the `results` package."""

import os
from functools import cached_property

from blindprobe.errors import UsageError
from blindprobe.report.advice import Advisor, NextStep
from blindprobe.report.command_builder import CommandBuilder
from blindprobe.report.comparison import ComparisonReport
from blindprobe.report.verdict import Verdict
from blindprobe.results.stored_run import StoredRun


class Results(StoredRun):
    """A run with its verdict and next steps, as `blindprobe.audit` returns it. The run may be incomplete."""

    @cached_property
    def verdict_parts(self) -> Verdict:
        return Verdict.from_run(self.record, self.metrics, self.sent, self.gates)

    @property
    def verdict(self) -> str:
        return str(self.verdict_parts)

    @cached_property
    def next_steps(self) -> list[NextStep]:
        return Advisor(self.record, self.metrics, CommandBuilder(self.record, self.folder, self.sent)).list_steps()

    def __repr__(self) -> str:
        metrics = self.metrics
        undecided_note = f", {metrics.inconclusive_count} undecided" if metrics.inconclusive_count else ""
        counts_text = f"attack succeeded on {metrics.broken_count} of {metrics.decided_count} images"
        return f"<Results {str(self.folder)!r}: {counts_text}{undecided_note}>"

    def _repr_html_(self) -> str:
        return self.verdict_parts._repr_html_()


def to_results(run: Results | str | os.PathLike[str]) -> Results:
    """Return `run`, loading it first if it is the path of a run directory."""
    return run if isinstance(run, Results) else Results.load(run)


def compare(*runs: Results | str | os.PathLike[str]) -> list[ComparisonReport]:
    """Compare each later run with the first, pairing images by name. A run is a `Results` or a run directory.

    Raises `UsageError` for fewer than two runs, or if a later run has no image in common with the first.
    """
    if len(runs) < 2:
        raise UsageError(f"compare needs at least two runs, got {len(runs)}")
    first_run, *later_runs = map(to_results, runs)
    comparisons = [ComparisonReport(first_run, run) for run in later_runs]
    for comparison in comparisons:
        if not comparison.pairs:
            raise UsageError(
                f"{first_run.folder} and {comparison.after.folder} have no image in common. Images are paired by "
                "name, so audit the same IMAGES, with the same --limit and --seed"
            )
    return comparisons
