"""`blindprobe reproduce`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blindprobe.errors import UsageError
from blindprobe.options.reproduce import ReproduceOptions

_DEFAULT_OPTIONS = ReproduceOptions()


def run_reproduce_command(
    name: str | None = None,
    /,
    *,
    images: str | None = None,
    victim: tuple[str, ...] = (),
    n: Annotated[int | None, Parameter(name="-n")] = None,
    only: tuple[str, ...] = (),
    out: Path = Path("reproduced"),
    dry_run: bool = False,
    options: Annotated[ReproduceOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
) -> int:
    """Reproduce a table or figure of the two papers, and compare with the published values.

    Parameters
    ----------
    name
        The experiment, such as li-table3. Omit it to list the experiments.
    images
        A directory, a directory of class directories, an .npz, or a CSV.
    victim
        Any TARGET, instead of the paper's models. Repeatable.
    n
        The number of images to sample for each row. Default: the paper's.
    only
        Run only this row, such as PPBA. Repeatable.
    out
        The output directory for the audits, tables and figures. Repeating the command resumes the audits.
    dry_run
        Print the estimated query count and duration, and exit.
    """
    from blindprobe.cli.display import show_progress
    from blindprobe.formatting import to_printable
    from blindprobe.reproduce.plan import format_forecast
    from blindprobe.reproduce.reproduction import EXPERIMENTS, Reproduction, find_experiment

    if name is None:
        print(
            "\n".join(f"{experiment_name:20}{experiment.title}" for experiment_name, experiment in EXPERIMENTS.items())
        )
        return 0
    title = find_experiment(name).title
    if images is None:
        raise UsageError("--images is required: a directory, a directory of class directories, an .npz or a CSV")
    reproduction = Reproduction.from_name(name, images, out, options, victims=victim, image_limit=n, methods=only)
    print(f"{title}\n{format_forecast(reproduction.runs)}", flush=True)
    if dry_run:
        return 0
    with redirect_stdout(sys.stderr):
        method_results = reproduction.run_audits(show_progress)
    text, paths = reproduction.write_outputs(method_results)
    print(f"\n{text}\n\nWritten: {to_printable(', '.join(map(str, paths)))}")
    return max(result.results.exit_status for result in method_results)
