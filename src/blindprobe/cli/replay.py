"""`blindprobe replay`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blindprobe.options.replay import ReplayOptions

_DEFAULT_OPTIONS = ReplayOptions()


def run_replay_command(
    run: Path,
    model: Annotated[str, Parameter(name="TARGET")],
    /,
    *,
    options: Annotated[ReplayOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    json: bool = False,
) -> int:
    """Test whether a run's adversarial examples transfer to another model. This is a weaker test than a new audit.

    Parameters
    ----------
    run
        The run directory of an audit. It is not modified.
    model
        The model to evaluate on the adversarial examples, specified as for audit.
    json
        Print the metrics and rows as JSON.
    """
    from blindprobe.auditing.replay import run_replay
    from blindprobe.report.api import Results
    from blindprobe.report.export import to_json

    with redirect_stdout(sys.stderr if json else sys.stdout):
        results = run_replay(Results.load(run), model, options)
    print(to_json(results.build_summary()) if json else results.verdict)
    return results.exit_status
