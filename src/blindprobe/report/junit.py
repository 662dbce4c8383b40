"""JUnit XML for CI systems. If a run has gates, the document has a failure or an error only if one does not pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from xml.etree import ElementTree

from blindprobe.formatting import format_count, to_printable
from blindprobe.report.api import Results
from blindprobe.report.comparison import ComparisonReport
from blindprobe.report.verdict import VerdictKind, classify_verdict
from blindprobe.results.gates import ExitStatus, Gate
from blindprobe.results.rows import get_reason_code
from blindprobe.store.row import Row, Status

_INVALID_XML_REPLACEMENTS = {0xFFFE: "\ufffd", 0xFFFF: "\ufffd"}  # `to_printable` escapes other invalid characters


class _JUnitResult(StrEnum):
    """The outcome of a test case that did not pass. Each value is the name of a JUnit XML element."""

    FAILURE = "failure"
    ERROR = "error"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class _TestCase:
    name: str
    result: _JUnitResult | None  # None if the test case passed
    message: str = ""
    reason_code: str = ""


_GATE_RESULTS = {
    ExitStatus.OK: None,
    ExitStatus.FAILED: _JUnitResult.FAILURE,
    ExitStatus.INCOMPLETE: _JUnitResult.ERROR,
}
_IMAGE_RESULTS = {
    Status.HELD: None,
    Status.BROKEN: _JUnitResult.FAILURE,
    Status.UNSTABLE: _JUnitResult.FAILURE,
    Status.ERROR: _JUnitResult.ERROR,
    Status.BLOCKED: _JUnitResult.ERROR,
    Status.GAVE_UP: _JUnitResult.ERROR,
    Status.PENDING: _JUnitResult.SKIPPED,
    Status.ABSTAINED: _JUnitResult.SKIPPED,
    Status.ALREADY_WRONG: _JUnitResult.SKIPPED,
    Status.NOT_APPLICABLE: _JUnitResult.SKIPPED,
}


def format_run_junit(results: Results) -> str:
    """Return a document with one test case per image, and one per gate or, without gates, one for the verdict."""
    image_cases = list(_iter_image_cases(results))
    if results.gates and results.exit_status == ExitStatus.OK:
        image_cases = [_skip_tolerated_failure(case) for case in image_cases]
    verdict_cases = [_build_gate_case(gate) for gate in results.gates] or [_build_verdict_case(results)]
    return _serialize_suites({"verdict": verdict_cases, "images": image_cases})


def format_comparisons_junit(comparisons: Sequence[ComparisonReport], gates: Sequence[Gate]) -> str:
    """Return a document with one test case per comparison. `gates` has one gate per comparison."""
    cases = [
        _TestCase(f"{comparison.after.folder} is no worse than {comparison.before.folder}", *_get_gate_result(gate))
        for comparison, gate in zip(comparisons, gates, strict=True)
    ]
    return _serialize_suites({"compare": cases})


def _build_gate_case(gate: Gate) -> _TestCase:
    return _TestCase(gate.name, *_get_gate_result(gate))


def _get_gate_result(gate: Gate) -> tuple[_JUnitResult | None, str]:
    return _GATE_RESULTS[gate.outcome], str(gate)


def _build_verdict_case(results: Results) -> _TestCase:
    has_verdict = results.complete and classify_verdict(results.metrics) not in (
        VerdictKind.UNDECIDED,
        VerdictKind.NONE,
    )
    message = " ".join([results.verdict_parts.headline, *results.verdict_parts.warnings])
    return _TestCase("the audit came to a verdict", None if has_verdict else _JUnitResult.ERROR, message)


def _iter_image_cases(results: Results) -> Iterator[_TestCase]:
    """Yield one test case per image, from its worst-case row."""
    metrics = results.metrics
    for image, row in metrics.worst_rows.items():
        status, reason_code = metrics.statuses[image], metrics.reason_codes[image]
        if status is None:
            yield _TestCase(
                image, _JUnitResult.SKIPPED, f"pending ({reason_code}): not every attack has run yet", reason_code
            )
        elif row.ceiling_file:
            yield _TestCase(
                image, _JUnitResult.FAILURE, f"held, but the white-box attack succeeded: {row.ceiling_file}"
            )
        # Under `--eps min` a success is not a test failure, since every attack succeeds at some eps.
        elif status is Status.BROKEN and metrics.is_minimizing:
            yield _TestCase(image, _JUnitResult.SKIPPED, _describe_row(row, results), reason_code)
        else:
            yield _TestCase(image, _IMAGE_RESULTS[status], _describe_row(row, results), reason_code)
    if metrics.not_reached_count:
        yield _TestCase(
            "images not reached",
            _JUnitResult.SKIPPED,
            f"{format_count(metrics.not_reached_count, 'image')} not reached",
        )


def _describe_row(row: Row, results: Results) -> str:
    query_count_text = format_count(row.queries, "query", "queries")
    if row.status is Status.HELD:
        return f"held ({get_reason_code(row)}): the attack failed within {query_count_text}"
    if row.status is not Status.BROKEN:
        true_label = f" (true label: {row.label})" if row.status is Status.ALREADY_WRONG and row.label else ""
        return f"{row.status} ({get_reason_code(row)}): {row.stop_reason}{true_label}"
    ball = results.record.threat.ball
    predictions_text = f"{row.clean_label or 'no label'} -> {row.final_label or 'no label'}"
    perturbation_text = f"a perturbation of {ball.norm} {ball.metric.format_distance(row.distance)}"
    return (
        f"broken: {row.attack} succeeded in {query_count_text}, with {perturbation_text} ({predictions_text}): "
        f"{row.file}"
    )


def _skip_tolerated_failure(case: _TestCase) -> _TestCase:
    """Mark a failure or an error that the gates tolerate as skipped, so that it neither fails the build nor passes."""
    if case.result in (_JUnitResult.FAILURE, _JUnitResult.ERROR):
        return replace(case, result=_JUnitResult.SKIPPED, message=f"tolerated by the gates; {case.message}")
    return case


def _serialize_suites(suites: Mapping[str, Sequence[_TestCase]]) -> str:
    all_cases = [case for cases in suites.values() for case in cases]
    root = ElementTree.Element("testsuites", _count_results(all_cases), name="blindprobe")
    del root.attrib["skipped"]  # junit-10.xsd allows the `skipped` attribute on `testsuite` only
    for name, cases in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", _count_results(cases), name=f"blindprobe.{name}")
        for case in cases:
            element = ElementTree.SubElement(
                suite, "testcase", classname=f"blindprobe.{name}", name=_sanitize_text(case.name)
            )
            message = _sanitize_text(case.message)
            if case.result is None:
                ElementTree.SubElement(element, "system-out").text = message
            else:
                attributes = {"message": message} | (
                    {"type": _sanitize_text(case.reason_code)} if case.reason_code else {}
                )
                ElementTree.SubElement(element, case.result.value, attributes).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _count_results(cases: Sequence[_TestCase]) -> dict[str, str]:
    results = [case.result for case in cases]
    return {
        "tests": str(len(results)),
        "failures": str(results.count(_JUnitResult.FAILURE)),
        "errors": str(results.count(_JUnitResult.ERROR)),
        "skipped": str(results.count(_JUnitResult.SKIPPED)),
    }


def _sanitize_text(text: str) -> str:
    return to_printable(text).translate(_INVALID_XML_REPLACEMENTS)
