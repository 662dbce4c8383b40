import json
from xml.etree import ElementTree

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from support import tints
from support.synthetic_runs import make_row, make_rows_by_status, make_run

import blindprobe
from blindprobe.cli.app import run_cli
from blindprobe.report.outputs import write_outputs

pytestmark = pytest.mark.slow

MARKUP_INJECTION = "`a``` | <b>@all #1 [x](http://y) ]]> &amp; \x00\x1b\uffff\udce9\n# 猫"


def make_rows(*status_counts, **columns):
    statuses = [status for status, count in status_counts for _ in range(count)]
    return [make_row(index, status, **columns) for index, status in enumerate(statuses)]


def parse_junit_results(path):
    """Return the result class of each test case by name, or None for a pass."""
    document = JUnitXml.fromfile(str(path))
    case_results = {case.name: type(case.result[0]) if case.result else None for suite in document for case in suite}
    result_counts = [list(case_results.values()).count(result_class) for result_class in (Failure, Error, Skipped)]
    assert [document.tests, document.failures, document.errors, document.skipped] == [len(case_results), *result_counts]
    return case_results


def write_and_parse_junit(run_directory, rows, **settings):
    write_outputs(make_run(run_directory, rows, **settings))
    return parse_junit_results(run_directory / "junit.xml")


def render_markdown(path):
    return MarkdownIt("commonmark").enable("table").render(path.read_text("utf-8"))


def test_audit_writes_junit_and_markdown(tmp_path):
    image_directory = tints.save_dataset(tmp_path / "images", (tints.SMALL_MARGIN, tints.LARGE_MARGIN))
    blindprobe.audit(tints.model, image_directory, tmp_path / "run", budget=60, fail_above=0.1)
    case_results = parse_junit_results(tmp_path / "run/junit.xml")
    assert (case_results["--fail-above 0.1"], case_results["red/0.png"], case_results["red/1.png"]) == (
        Failure,
        Failure,
        None,
    )
    page = render_markdown(tmp_path / "run/summary.md")
    assert "<td>Attack success rate</td>\n<td>50% (95% interval" in page
    assert "The gate --fail-above 0.1 failed" in page


def test_junit_passes_only_robust_images(tmp_path):
    expected_results = {
        "held": None,
        "broken": Failure,
        "unstable": Failure,
        "error": Error,
        "blocked": Error,
        "gave_up": Error,
    }
    expected_results |= dict.fromkeys(("abstained", "already_wrong", "not_applicable", "pending"), Skipped)
    case_results = write_and_parse_junit(
        tmp_path, [make_row(status, status) for status in expected_results], image_count=12
    )
    assert case_results == expected_results | {"images not reached": Skipped, "the audit came to a verdict": Error}


def test_junit_has_reason_codes_and_valid_root_attributes(tmp_path):
    tie_row = make_row("tie", "gave_up", reason_code="score_tie", stop_reason="two scores are equal")
    write_and_parse_junit(
        tmp_path, [tie_row, make_row("wrong", "already_wrong", label="cat", reason_code="clean_misclassified")]
    )
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert set(root.attrib) <= {"name", "time", "tests", "failures", "errors"}
    error = root.find(".//testcase[@name='tie']/error")
    assert error.attrib == {"type": "score_tie", "message": "gave_up (score_tie): two scores are equal"}
    assert "true label: cat" in root.find(".//testcase[@name='wrong']/skipped").text


def test_pending_row_is_skipped_and_leaves_the_gate_undecided(tmp_path):
    pending_row = make_row("pending", "pending", reason_code="search_pending")
    case_results = write_and_parse_junit(tmp_path, [pending_row, make_row("done", "held")], fail_above=0)
    assert case_results == {"--fail-above 0": Error, "pending": Skipped, "done": None}
    markdown = (tmp_path / "summary.md").read_text("utf-8")
    assert "| Pending | 1 image |" in markdown and "error" not in markdown.replace(str(tmp_path), "")


def test_junit_skips_successes_that_the_gate_tolerates(tmp_path):
    case_results = write_and_parse_junit(tmp_path, make_rows_by_status(broken=1, held=1), fail_above=0.5)
    assert case_results == {"--fail-above 0.5": None, "broken0.png": Skipped, "held0.png": None}


def test_junit_and_markdown_escape_user_text(tmp_path):
    rows = [
        make_row(MARKUP_INJECTION, "broken", clean_label=MARKUP_INJECTION, final_label=MARKUP_INJECTION),
        make_row(1, "error", stop_reason=MARKUP_INJECTION),
    ]
    settings = {"victim": MARKUP_INJECTION, "images": MARKUP_INJECTION, "price": 1, "currency": "<b>"}
    assert any("<b>@all" in name and "猫" in name for name in write_and_parse_junit(tmp_path, rows, **settings))
    page = render_markdown(tmp_path / "summary.md")
    assert "<b>" not in page and "<a " not in page and "<h1>" not in page
    text_outside_code = [part.split("</code>")[-1] for part in page.split("<code")]
    assert page.count("@all") == 6 and not any("@all" in part for part in text_outside_code)


HALF_SUCCESS_COUNTS = (("broken", 20), ("held", 20))


@pytest.mark.parametrize(
    ("earlier_counts", "later_counts", "expected_status"),
    [
        (HALF_SUCCESS_COUNTS, HALF_SUCCESS_COUNTS, 0),
        (HALF_SUCCESS_COUNTS, (("broken", 21), ("held", 19)), 0),
        (HALF_SUCCESS_COUNTS, (("broken", 5), ("held", 35)), 0),
        (HALF_SUCCESS_COUNTS, (("broken", 32), ("held", 8)), 1),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("unstable", 12), ("held", 8)), 1),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("already_wrong", 20)), 1),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("abstained", 20)), 1),
        (HALF_SUCCESS_COUNTS, (("broken", 38), ("error", 2)), 1),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("held", 19), ("error", 1)), 0),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("held", 8), ("error", 12)), 3),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("held", 8), ("blocked", 12)), 3),
        (HALF_SUCCESS_COUNTS, (("broken", 20), ("held", 19)), 3),
        ((("held", 30), ("gave_up", 10)), (("held", 30), ("gave_up", 10)), 3),
        ((("held", 2), ("error", 38)), (("held", 2), ("error", 38)), 3),
        ((("held", 10), ("broken", 30)), (("broken", 10),), 3),  # successful attacks finish first
    ],
)
def test_fail_if_worse_sets_exit_status_and_writes_outputs(tmp_path, earlier_counts, later_counts, expected_status):
    for name, status_counts in (("a", earlier_counts), ("b", later_counts)):
        make_run(tmp_path / name, make_rows(*status_counts), image_count=40)
    output_options = ["--junit", str(tmp_path / "out/junit.xml"), "--markdown", str(tmp_path / "out/pr.md")]
    assert (
        run_cli(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--fail-if-worse", *output_options])
        == expected_status
    )
    assert list(parse_junit_results(tmp_path / "out/junit.xml").values()) == [
        {0: None, 1: Failure, 3: Error}[expected_status]
    ]
    assert "<td>Robust accuracy</td>" in render_markdown(tmp_path / "out/pr.md")


@pytest.mark.parametrize(
    ("earlier_columns", "later_columns", "settings"),
    [({"queries": 70}, {"queries": 10}, {}), ({"distance": 6 / 255}, {"distance": 2 / 255}, {"eps": None})],
)
def test_fail_if_worse_detects_lower_attack_cost(tmp_path, earlier_columns, later_columns, settings):
    run_directories = [str(tmp_path / name) for name in "ab"]
    for name, columns in zip("ab", (earlier_columns, later_columns), strict=True):
        make_run(tmp_path / name, make_rows(("broken", 10), **columns), **settings)
    assert run_cli(["compare", *run_directories, "--fail-if-worse"]) == 1
    assert run_cli(["compare", *reversed(run_directories), "--fail-if-worse"]) == 0


def test_fail_if_worse_distinguishes_a_degraded_from_an_unchanged_model(tmp_path, capsys):
    def predict_with_reduced_margin(images):
        """Return the scores of `tints.model` after reducing the highest channel mean by 55 8-bit levels."""
        channel_means = images.mean(axis=(1, 2))
        return tints.model(
            (channel_means - 55 * (channel_means == channel_means.max(axis=1, keepdims=True)))[:, None, None]
        )

    image_directory = tints.save_dataset(tmp_path / "images", [tints.SMALL_MARGIN, *[tints.LARGE_MARGIN] * 4])
    for name, model, seed in (
        ("old", tints.model, 0),
        ("same", tints.model, 1),
        ("worse", predict_with_reduced_margin, 0),
    ):
        blindprobe.audit(model, image_directory, tmp_path / name, budget=60, seed=seed)
    baseline_directory, unchanged_directory, degraded_directory = (
        str(tmp_path / name) for name in ("old", "same", "worse")
    )
    assert run_cli(["compare", baseline_directory, unchanged_directory, "--fail-if-worse"]) == 0
    assert run_cli(["compare", baseline_directory, degraded_directory]) == 0
    capsys.readouterr()
    assert (
        run_cli(["compare", baseline_directory, unchanged_directory, degraded_directory, "--fail-if-worse", "--json"])
        == 1
    )
    assert [summary["gate"]["outcome"] for summary in json.loads(capsys.readouterr().out)] == [0, 1]


@pytest.mark.parametrize(
    "settings",
    [{"eps": 4 / 255}, {"budget": 50}, {"access": "label"}, {"goal": "targeted"}, {"surrogates": ["resnet"]}],
)
def test_fail_if_worse_rejects_a_different_threat_model(tmp_path, capsys, settings):
    make_run(tmp_path / "a", make_rows(*HALF_SUCCESS_COUNTS))
    make_run(tmp_path / "b", make_rows(*HALF_SUCCESS_COUNTS), **settings)
    assert run_cli(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--fail-if-worse"]) == 2
    assert f"they differ in {next(iter(settings))} " in capsys.readouterr().err
