"""Markdown summaries for a pull request. User-supplied text appears only as code, so it cannot link or mention."""

import re
from collections.abc import Iterator, Sequence

from blindprobe.formatting import format_count, format_currency, format_number, to_printable
from blindprobe.report import metric_formatting
from blindprobe.report.api import Results
from blindprobe.report.comparison import ComparisonReport
from blindprobe.report.verdict import Verdict
from blindprobe.results.gates import Gate
from blindprobe.results.ranking import sort_rows_by_robustness

_MAX_LISTED_EXAMPLES = 5
_MAX_WARNING_LENGTH = 2000  # in characters; GitHub limits a pull request comment to 65,536 characters


def format_run_markdown(results: Results) -> str:
    record, verdict = results.record, results.verdict_parts
    blocks = [
        f"### {verdict.headline}",
        f"Audit of {_format_code_span(record.victim)} on {format_count(record.image_count, 'image')} from "
        f"{_format_code_span(record.images)}.",
        *_format_gates(verdict.gates),
        _format_table(["Metric", "Value"], list(_iter_metric_rows(results))),
        *_format_warnings(verdict),
        *_format_vulnerable_images(results),
    ]
    step_lines = "\n".join(map(str, results.next_steps)).splitlines()
    if step_lines:
        blocks += ["**Next**", _format_code_block(step_lines)]
    return "\n\n".join(blocks) + "\n"


def format_comparisons_markdown(comparisons: Sequence[ComparisonReport], gates: Sequence[Gate] = ()) -> str:
    """Return one section per comparison. `gates` is empty, or has one gate per comparison."""
    blocks = []
    for index, comparison in enumerate(comparisons):
        earlier_run_text, later_run_text = (
            _format_code_span(str(run.folder)) for run in (comparison.before, comparison.after)
        )
        rows = [
            [metric.name, metric.before, metric.after, metric.change, format_number(metric.image_count)]
            for metric in comparison.format_changes()
        ]
        blocks += [
            f"### {earlier_run_text} → {later_run_text}: {comparison.conclusion}",
            *_format_gates(gates[index : index + 1]),
            _format_table(["Metric", "Before", "After", "Change", "Images"], rows),
            *_format_warnings(comparison.verdict_parts),
        ]
    return "\n\n".join(blocks) + "\n"


def _iter_metric_rows(results: Results) -> Iterator[list[str]]:
    """Yield the name and the formatted value of each metric that applies to the run."""
    metrics, record = results.metrics, results.record
    population_text = metric_formatting.describe_median_population(metrics)
    if metrics.is_minimizing and metrics.broken_count:
        format_distance = record.threat.ball.metric.format_distance
        yield ["Smallest perturbation", format_distance(metrics.smallest_distance)]
        yield [
            f"Median perturbation, over {population_text}",
            str(metric_formatting.format_median_distance(metrics, format_distance)),
        ]
    elif metrics.attacked_count:
        yield ["Attack success rate", str(metric_formatting.format_success_rate(metrics))]
        yield ["Robust accuracy", str(metric_formatting.format_robust_accuracy(metrics))]
        if metrics.broken_count:
            yield [
                f"Median queries until success, over {population_text}",
                str(metric_formatting.format_median_queries(metrics)),
            ]
            if cost := metric_formatting.format_median_cost(metrics):
                yield ["Median attack cost", _format_code_span(f"{cost} {format_currency(record.currency)}")]
    if metrics.pending_count:
        yield ["Pending", format_count(metrics.pending_count, "image")]
    if metrics.abstained_count:
        yield ["Forced to refuse", format_count(metrics.abstained_count, "image")]
    if metrics.labeled_rows:
        yield ["Clean accuracy", str(metric_formatting.format_clean_accuracy(metrics))]
    yield ["Total queries", format_number(results.sent)]


def _format_vulnerable_images(results: Results) -> list[str]:
    metrics, ball = results.metrics, results.record.threat.ball
    lines = [
        f"- {_format_code_span(row.image)}: {_format_code_span(row.clean_label or 'no label')} → "
        f"{_format_code_span(row.final_label or 'no label')}, in {format_count(row.queries, 'query', 'queries')} at "
        f"{ball.norm} {ball.metric.format_distance(row.distance)}"
        for row in sort_rows_by_robustness(metrics.breaks, is_minimizing=metrics.is_minimizing)[:_MAX_LISTED_EXAMPLES]
    ]
    return ["**Least robust images**", "\n".join(lines)] if lines else []


def _format_gates(gates: Sequence[Gate]) -> list[str]:
    return [f"**{gate}**" for gate in gates]


def _format_warnings(verdict: Verdict) -> list[str]:
    if not verdict.warnings:
        return []
    return ["**Warnings**", _format_code_block([warning[:_MAX_WARNING_LENGTH] for warning in verdict.warnings])]


def _format_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_code_span(text: str) -> str:
    delimiter = _build_backtick_delimiter(text, 1)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{to_printable(text)}{padding}{delimiter}"


def _format_code_block(lines: Sequence[str]) -> str:
    text = "\n".join(map(to_printable, lines))
    fence = _build_backtick_delimiter(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _build_backtick_delimiter(text: str, min_length: int) -> str:
    """Return a backtick sequence longer than any in `text`, so that `text` cannot close it."""
    max_run_length = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, max_run_length + 1)
