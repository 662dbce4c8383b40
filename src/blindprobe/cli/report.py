"""`blindprobe report`."""

from pathlib import Path


def run_report_command(run: Path, /, *, json: bool = False) -> int:
    """Rebuild a run's report and summaries, and print its verdict. The run may be unfinished.

    Parameters
    ----------
    run
        The run directory of an audit.
    json
        Print summary.json instead of the verdict.
    """
    from blindprobe.report.api import Results
    from blindprobe.report.export import build_summary, to_json
    from blindprobe.report.outputs import format_terminal_summary, write_outputs

    results = Results.load(run)
    write_outputs(results)
    print(to_json(build_summary(results)) if json else format_terminal_summary(results))
    return 0
