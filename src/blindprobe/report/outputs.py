"""The output files and the terminal summary at the end of a run."""

from blindprobe.formatting import to_printable
from blindprobe.report.api import Results
from blindprobe.report.export import open_atomic, write_csv_and_summary
from blindprobe.report.junit import format_run_junit
from blindprobe.report.markdown import format_run_markdown
from blindprobe.report.page import REPORT_FILE, write_report

JUNIT_FILE, MARKDOWN_FILE = "junit.xml", "summary.md"


def write_outputs(results: Results) -> None:
    """Write the CSV, JSON, JUnit, Markdown, checksum and HTML files to the run directory."""
    write_csv_and_summary(results)
    for name, text in ((JUNIT_FILE, format_run_junit(results)), (MARKDOWN_FILE, format_run_markdown(results))):
        with open_atomic(results.folder / name) as file:
            file.write(text)
    write_report(results)


def format_terminal_summary(results: Results) -> str:
    """Return the verdict, the first of the next steps, and the path of the report."""
    first_step = [f"Next: {step}" for step in results.next_steps[:1]]
    return "\n".join([results.verdict, *first_step, f"Report: {to_printable(str(results.folder / REPORT_FILE))}"])
