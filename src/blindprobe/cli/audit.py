"""`blindprobe audit`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blindprobe.options.audit import AuditOptions
from blindprobe.options.base import assign_group

_DEFAULT_OPTIONS = AuditOptions()


def run_audit_command(
    model: Annotated[str, Parameter(name="TARGET")],
    images: str,
    /,
    *,
    out: Annotated[Path, assign_group("Basics")],
    options: Annotated[AuditOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    json: Annotated[bool, assign_group("Basics")] = False,
) -> int:
    """Attack a model or service on a set of images, and report the verdict.

    Parameters
    ----------
    model
        timm:NAME, hf:REPO_OR_DIR, model.onnx, py:FILE:NAME, a URL, or a service.
    images
        A file, a directory, a directory of class directories, an .npz, or a CSV.
    out
        The run directory. Repeating the command resumes the run.
    json
        Print summary.json, and send all other output to standard error.
    """
    from blindprobe.auditing.run import run_audit
    from blindprobe.cli.display import show_progress
    from blindprobe.report.export import build_summary, to_json
    from blindprobe.report.outputs import format_terminal_summary

    with redirect_stdout(sys.stderr if json else sys.stdout):
        results = run_audit(model, images, out, options, display=show_progress)
        print(f"\n{format_terminal_summary(results)}")
    if json:
        print(to_json(build_summary(results)))
    return results.exit_status
