"""`blindprobe compare`."""

from pathlib import Path


def run_compare_command(
    *runs: Path,
    fail_if_worse: bool = False,
    junit: Path | None = None,
    markdown: Path | None = None,
    json: bool = False,
) -> int:
    """Compare each later run with the first, image by image.

    Parameters
    ----------
    runs
        Two or more run directories.
    fail_if_worse
        Exit with 1 if a later run's model is significantly less robust. The runs must have the same threat model.
    junit
        Write the outcome of --fail-if-worse to this file, as JUnit XML.
    markdown
        Write a summary for a pull request to this file.
    json
        Print the metrics as JSON.
    """
    from blindprobe.errors import UsageError
    from blindprobe.report.api import compare as compare_runs
    from blindprobe.report.export import serialize_gate, to_json
    from blindprobe.report.junit import format_comparisons_junit
    from blindprobe.report.markdown import format_comparisons_markdown
    from blindprobe.results.gates import compute_exit_status
    from blindprobe.results.regression_gate import evaluate_regression_gate

    if junit and not fail_if_worse:
        raise UsageError("--junit requires --fail-if-worse, whose outcome it records")
    comparisons = compare_runs(*runs)
    gates = [evaluate_regression_gate(comparison) for comparison in comparisons] if fail_if_worse else []
    if junit:
        _write_file(junit, format_comparisons_junit(comparisons, gates))
    if markdown:
        _write_file(markdown, format_comparisons_markdown(comparisons, gates))

    summaries = [comparison.build_summary() for comparison in comparisons]
    verdicts = [comparison.verdict for comparison in comparisons]
    for index, gate in enumerate(gates):
        summaries[index]["gate"] = serialize_gate(gate)
        verdicts[index] += f"\n{gate}"
    print(to_json(summaries) if json else "\n\n".join(verdicts))
    return compute_exit_status(gates, is_complete=True)


def _write_file(path: Path, text: str) -> None:
    """Write `path` directly, without a temporary file, since it may be a pipe or a file that CI created."""
    from blindprobe.errors import UsageError

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
