"""report.html: a self-contained page without scripts, which works offline."""

import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from blindprobe import __version__, formatting
from blindprobe.arrays import MAX_LEVEL
from blindprobe.report import metric_formatting, page_text, taxonomy
from blindprobe.report.api import Results
from blindprobe.report.charts import Chart, Point, Series, Sparkline
from blindprobe.report.checksums import CHECKSUMS_FILE, write_checksums
from blindprobe.report.export import open_atomic
from blindprobe.report.gallery import select_examples, select_featured_example
from blindprobe.report.intervals import format_interval
from blindprobe.report.row_view import RowView, format_score
from blindprobe.report.verdict import classify_verdict, describe_inconclusive_images, has_median_queries
from blindprobe.results.convergence import ConvergencePoint, compute_distance_convergence
from blindprobe.results.metrics import Metrics
from blindprobe.results.ranking import sort_classes_by_robustness, sort_rows_by_robustness
from blindprobe.results.rows import get_reason_code, has_changed_prediction
from blindprobe.store.row import Row, Status
from blindprobe.store.run_store import RunStore
from blindprobe.threat.norms import format_distance

REPORT_FILE = "report.html"
MAX_TABLE_ROWS = 10_000  # maximum row count of an HTML table; results.csv is not truncated
# Factor by which the eps axis exceeds the largest eps, so that a curve's last step is not hidden by the edge.
_EPS_AXIS_PADDING_FACTOR = 1.1


def write_report(results: Results) -> Path:
    """Write report.html and the checksum file that it cites to the run directory, and return the page's path."""
    record, metrics, path = results.record, results.metrics, results.folder / REPORT_FILE
    rows = sort_rows_by_robustness(results.rows, is_minimizing=metrics.is_minimizing)
    with RunStore(results.folder) as store, open_atomic(path) as file:
        examples = select_examples(store, results)
        template = get_template_environment().get_template("report.html")
        chunks = template.generate(
            results=results,
            record=record,
            threat=record.threat,
            metrics=metrics,
            verdict=results.verdict_parts,
            verdict_kind=classify_verdict(metrics),
            inconclusive_images_note=describe_inconclusive_images(metrics),
            has_median_queries=has_median_queries(metrics),
            page_text=page_text,
            metric_formatting=metric_formatting,
            queries_chart=_build_queries_chart(results),
            eps_chart=_build_eps_chart(results),
            convergence_points=_compute_convergence_points(store, results),
            examples=examples,
            featured_example=select_featured_example(examples, is_minimizing=metrics.is_minimizing),
            classes=sort_classes_by_robustness(metrics),
            rows=rows,
            rows_with_files=[row for row in rows if row.file or row.ceiling_file],
            other_rows=[row for row in rows if row.status not in (Status.BROKEN, Status.HELD)],
            iter_row_views=functools.partial(_iter_row_views, store),
            hashes=write_checksums(results),
            checksums_file=CHECKSUMS_FILE,
            techniques=taxonomy.list_tested_techniques(record, metrics),
            max_rows=MAX_TABLE_ROWS,
            command=shlex.join(record.command),
            version=__version__,
        )
        file.writelines(chunks)
    return path


def render_chart_svg(chart: Chart) -> str:
    """Return `chart` as an SVG element that is also a valid standalone file."""
    return get_template_environment().get_template("chart.svg").render(chart=chart)


@functools.cache
def get_template_environment() -> Environment:
    """Return the Jinja environment. It escapes all output, and raises an error for an undefined name."""
    environment = Environment(
        loader=PackageLoader("blindprobe.report"),
        autoescape=True,
        finalize=_sanitize_output,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_cost": formatting.format_cost,
        "format_count": formatting.format_count,
        "format_currency": formatting.format_currency,
        "format_distance": format_distance,
        "format_interval": format_interval,
        "format_money": formatting.format_money,
        "format_number": formatting.format_number,
        "format_score": format_score,
        "format_timestamp": _format_timestamp,
        "to_printable": formatting.to_printable,
    }
    environment.globals |= {
        "Sparkline": Sparkline,
        "format_number": formatting.format_number,
        "get_reason_code": get_reason_code,
        "has_changed_prediction": has_changed_prediction,
    }
    return environment


def _build_queries_chart(results: Results) -> Chart:
    series = _build_series(results.metrics, lambda metrics: metrics.curve_lower_bound)
    return Chart("Queries (log scale)", "Attack success rate", series, results.record.threat.budget, is_log_x=True)


def _build_eps_chart(results: Results) -> Chart:
    threat = results.record.threat
    ball = threat.ball
    max_eps = (
        max((eps for eps, _ in results.metrics.eps_curve_lower_bound), default=0)
        if ball.is_minimizing
        else threat.effective_eps
    )
    title, scale = f"Perturbation size ({ball.norm})", 1
    if ball.metric.is_per_pixel:
        title, scale = f"{title}, in units of 1/{MAX_LEVEL}", MAX_LEVEL
    series = _build_series(
        results.metrics, lambda metrics: [(scale * eps, rate) for eps, rate in metrics.eps_curve_lower_bound]
    )
    return Chart(title, "Attack success rate", series, _EPS_AXIS_PADDING_FACTOR * scale * max_eps)


def _build_series(metrics: Metrics, get_curve: Callable[[Metrics], list[Point]]) -> list[Series]:
    """Return one series per attack, preceded by their upper envelope if there are several."""
    series = [Series(name, get_curve(attack_metrics)) for name, attack_metrics in metrics.by_attack.items()]
    if len(series) > 1:
        series.insert(0, Series("any attack", get_curve(metrics), is_envelope=True))
    return series


def _compute_convergence_points(store: RunStore, results: Results) -> list[ConvergencePoint]:
    if not results.metrics.is_minimizing:
        return []
    return compute_distance_convergence(((row, store.load_detail(row)) for row in results.rows), results.metrics.budget)


def _iter_row_views(store: RunStore, rows: Sequence[Row]) -> Iterator[RowView]:
    """Load the row details lazily, since those of a long run are too large to hold in memory together."""
    for row in rows[:MAX_TABLE_ROWS]:
        yield RowView(row, store.load_detail(row))


def _format_timestamp(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time):%Y-%m-%d %H:%M %Z}"


def _sanitize_output(value: object) -> object:
    """Escape control characters in every string that a template expression produces."""
    return formatting.to_printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
