"""Run one experiment, and write its tables and figure."""

import itertools
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from blindprobe.auditing.consent import compute_query_cap
from blindprobe.auditing.run import ProgressDisplayFactory, run_audit
from blindprobe.data.loading import load_samples
from blindprobe.errors import UsageError
from blindprobe.extras import require_modules
from blindprobe.options.reproduce import ReproduceOptions
from blindprobe.reproduce import ilyas, li
from blindprobe.reproduce.experiment import Experiment
from blindprobe.reproduce.plan import PlannedRun, plan_runs
from blindprobe.reproduce.table import MethodResult, format_victim_table

EXPERIMENTS = ilyas.EXPERIMENTS | li.EXPERIMENTS
_LEGEND = "Parentheses contain 95% confidence intervals. Images that the victim misclassifies are not attacked."


@dataclass(frozen=True)
class Reproduction:
    name: str
    experiment: Experiment
    images: str
    output_directory: Path
    runs: list[PlannedRun]

    @classmethod
    def from_name(
        cls,
        name: str,
        images: str,
        output_directory: Path,
        options: ReproduceOptions,
        *,
        victims: Sequence[str] = (),
        image_limit: int | None = None,
        methods: Sequence[str] = (),
    ) -> Reproduction:
        """Plan the experiment `name`. `victims` replaces the paper's models, and `methods` selects rows."""
        experiment = _select_methods(find_experiment(name), methods)
        if experiment.plot_kind:
            require_modules("plots", "matplotlib")
        if image_limit is not None and image_limit < 1:
            raise UsageError(f"-n must be at least 1, got {image_limit}")
        dataset_size = len(load_samples(images, options=options))
        victim_specs = dict.fromkeys(map(_to_victim_spec, victims or experiment.victims))
        runs = [
            run
            for victim in victim_specs
            for run in plan_runs(experiment, victim, options, image_limit, dataset_size, output_directory)
        ]
        return cls(name, experiment, images, output_directory, runs)

    def run_audits(self, display: ProgressDisplayFactory = nullcontext) -> list[MethodResult]:
        """Run or resume each audit, until one is stopped. The query and cost limits apply to their total."""
        method_results = []
        for run in self.runs:
            options = run.options
            if (max_queries := compute_query_cap(options)) is not None:
                other_runs_query_count = sum(
                    results.sent
                    for other_run in self.runs
                    if other_run is not run and (results := other_run.load_results())
                )
                options = replace(options, max_queries=max(max_queries - other_runs_query_count, 0))
            method_results.append(
                MethodResult(run, run_audit(run.victim, self.images, run.directory, options, display=display))
            )
            if method_results[-1].results.record.stopped:
                break
        return method_results

    def write_outputs(self, method_results: Sequence[MethodResult]) -> tuple[str, list[Path]]:
        """Write the Markdown tables and any figure. Return the Markdown text and the paths written."""
        experiment, markdown_path = self.experiment, self.output_directory / f"{self.name}.md"
        results_by_victim = [
            list(group) for _, group in itertools.groupby(method_results, lambda result: result.run.victim)
        ]
        tables = (format_victim_table(experiment, group) for group in results_by_victim)
        text = "\n\n".join([f"# {experiment.title}", *tables, f"{_LEGEND} {experiment.note}".strip()])
        markdown_path.write_text(text + "\n", "utf-8")
        if experiment.plot_kind is None:
            return text, [markdown_path]
        from blindprobe.reproduce.figure import draw_figure

        draw_figure(experiment, results_by_victim, markdown_path.with_suffix(".png"))
        return text, [markdown_path, markdown_path.with_suffix(".png")]


def find_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise UsageError(f"unknown experiment {name!r}; choose from {', '.join(EXPERIMENTS)}")
    return EXPERIMENTS[name]


def _select_methods(experiment: Experiment, methods: Sequence[str]) -> Experiment:
    setups = {setup.method.lower(): setup for setup in experiment.setups}
    if unknown_methods := [method for method in methods if method.lower() not in setups]:
        raise UsageError(
            f"--only {unknown_methods[0]}: expected one of {', '.join(setup.method for setup in experiment.setups)}"
        )
    selected_methods = {method.lower() for method in methods} or setups
    return replace(experiment, setups=tuple(setup for method, setup in setups.items() if method in selected_methods))


def _to_victim_spec(victim: str) -> str:
    """Add the prefix `timm:` to a timm name with a tag, such as resnet50.tv_in1k."""
    return f"timm:{victim}" if re.fullmatch(r"\w+\.\w*in\d+k\w*", victim) else victim
