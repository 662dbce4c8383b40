"""sweep.csv, sweep.json and the sweep's report.html, a self-contained page without scripts."""

import csv
import shlex
from typing import Any

from jinja2 import ChoiceLoader, PackageLoader

from blindprobe import __version__
from blindprobe.report.export import open_atomic, to_json
from blindprobe.report.page import REPORT_FILE, get_template_environment
from blindprobe.serialization import to_dict
from blindprobe.sweeping.charts import build_charts
from blindprobe.sweeping.conclusion import Heading
from blindprobe.sweeping.directory import SWEEP_SUMMARY_FILE, SWEEP_SUMMARY_SIGNATURE, SWEEP_TABLE_FILE
from blindprobe.sweeping.results import SweepResults
from blindprobe.sweeping.table import build_entries

# The keys of "findings" in sweep.json. They are part of the file format, so they do not follow the headings.
_FINDING_KEYS = {
    Heading.BASELINE: "Today",
    Heading.BENEFIT: "What it buys",
    Heading.COST: "What it costs",
    Heading.OTHER_EPS: "Against other attacks",
    Heading.NOT_RECOMMENDED: "Not recommended",
    Heading.QUERY_LIMIT: "A limit on queries",
    Heading.RESIDUAL_RISK: "What remains",
    Heading.NEXT: "Next",
}


def write_sweep(results: SweepResults) -> None:
    with open_atomic(results.folder / SWEEP_SUMMARY_FILE) as file:
        file.write(to_json(build_summary(results)) + "\n")
    _write_page(results)
    with open_atomic(results.folder / SWEEP_TABLE_FILE) as file:
        csv.writer(file).writerows([*results.table[:1], *(row.values() for row in results.table)])


def build_summary(results: SweepResults) -> dict[str, Any]:
    """Return the contents of sweep.json."""
    conclusion = results.conclusion
    configuration_summaries = [
        row
        | {
            "title": result.title,
            "curve": result.direct_metrics.curve,
            "carried_files": [to_dict(example) for example in result.transferred_examples],
        }
        for result, row in zip(results.cells, results.table, strict=True)
    ]
    return {
        **SWEEP_SUMMARY_SIGNATURE,
        "verdict": conclusion.headline,
        "findings": {_FINDING_KEYS[heading]: text for heading, text in conclusion.findings},
        "best": conclusion.best and conclusion.best.configuration.directory,
        "warnings": results.warnings,
        "complete": results.complete,
        "exit_status": results.exit_status,
        "sent": results.sent,
        "target": results.victim_description,
        "command": results.command,
        "version": __version__,
        "cells": configuration_summaries,
        "left_out": results.skipped,
        "not_reached": results.not_reached,
    }


def _write_page(results: SweepResults) -> None:
    loader = ChoiceLoader([PackageLoader("blindprobe.sweeping"), PackageLoader("blindprobe.report")])
    template = get_template_environment().overlay(loader=loader).get_template("sweep.html")
    with open_atomic(results.folder / REPORT_FILE) as file:
        chunks = template.generate(
            sweep=results,
            conclusion=results.conclusion,
            build_entries=build_entries,
            charts=build_charts(results.cells),
            command=shlex.join(results.command),
            version=__version__,
        )
        file.writelines(chunks)
