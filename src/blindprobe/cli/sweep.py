"""`blindprobe sweep`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blindprobe.options.audit import AuditOptions
from blindprobe.options.base import assign_group

_DEFAULT_OPTIONS = AuditOptions()


def run_sweep_command(
    model: Annotated[str, Parameter(name="TARGET")],
    images: str,
    /,
    *,
    out: Annotated[Path, assign_group("Basics")],
    vary: Annotated[tuple[str, ...], assign_group("Basics")] = (),
    options: Annotated[AuditOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    json: Annotated[bool, assign_group("Basics")] = False,
) -> int:
    """Audit the same images under several defences, and compare their effects. Takes audit's options, except gates.

    Parameters
    ----------
    model
        As for audit.
    images
        As for audit.
    out
        The output directory. Repeating the command resumes the sweep.
    vary
        eps=A,B,... or access=A,B,... or defence=A,B,... Repeat it for every combination. The default is
        defence=label,round:2,noise:0.02,jpeg:75,abstain:0.5, plus the undefended baseline.
    json
        Print sweep.json, and send all other output to standard error.
    """
    from blindprobe.cli.display import SweepProgressDisplay
    from blindprobe.formatting import to_printable
    from blindprobe.report.export import to_json
    from blindprobe.sweeping.export import build_summary
    from blindprobe.sweeping.run import run_sweep

    with redirect_stdout(sys.stderr if json else sys.stdout):
        results = run_sweep(model, images, out, vary, options, display=SweepProgressDisplay().show_configuration)
        print(f"\n{results.verdict}\nReport: {to_printable(str(results.folder / 'report.html'))}")
    if json:
        print(to_json(build_summary(results)))
    return results.exit_status
