import json
import re

import pytest
from support.synthetic_runs import make_row, make_run

from blindprobe.cli.app import run_cli
from blindprobe.errors import UsageError
from blindprobe.report.api import compare


def make_rows(*status_counts, **columns):
    """Return rows for the (status, count) pairs in `status_counts`, with consecutively numbered images."""
    statuses = [status for status, count in status_counts for _ in range(count)]
    return [make_row(index, status, **columns) for index, status in enumerate(statuses)]


@pytest.fixture
def compare_rows(tmp_path):
    def compare_rows(earlier_rows, later_rows, **settings):
        (comparison,) = compare(
            make_run(tmp_path / "a", earlier_rows), make_run(tmp_path / "b", later_rows, **settings)
        )
        return comparison

    return compare_rows


def test_compare_pairs_images_by_name(compare_rows):
    earlier_rows, later_rows = make_rows(("broken", 20), ("held", 20)), make_rows(("broken", 10), ("held", 30))
    comparison = compare_rows(earlier_rows, later_rows[::-1])
    rate_change = comparison.success_rate
    assert (rate_change.before, rate_change.after, rate_change.change.value, rate_change.direction) == (
        0.5,
        0.25,
        -0.25,
        -1,
    )
    assert "the attack success rate fell." in comparison.verdict
    assert "Attack success rate: 50% -> 25%, -25 points (95% interval -" in comparison.verdict


def test_small_change_is_not_significant(compare_rows):
    assert (
        "no significant difference"
        in compare_rows(make_rows(("broken", 10)), make_rows(("broken", 9), ("held", 1))).verdict
    )


def test_query_increase_is_reported_if_all_attacks_succeed(compare_rows):
    comparison = compare_rows(make_rows(("broken", 10), queries=10), make_rows(("broken", 10), queries=70))
    assert comparison.mean_queries_all.change.value == 60
    assert "attacks needed more queries" in comparison.verdict


def test_undecided_and_unpaired_images_are_excluded(compare_rows):
    comparison = compare_rows(
        make_rows(("broken", 30)), make_rows(("broken", 5), ("error", 10), ("gave_up", 10)), image_count=30
    )
    assert (comparison.success_rate.image_count, comparison.success_rate.after) == (5, 1)
    assert "only one run has them: 5 images" in comparison.verdict
    assert "or pending): 20 images" in comparison.verdict


def test_misclassified_images_do_not_count_as_robust(compare_rows):
    earlier_rows = make_rows(("broken", 20), label="cat", clean_label="cat")
    comparison = compare_rows(earlier_rows, make_rows(("already_wrong", 20), label="cat", clean_label="dog"))
    assert comparison.success_rate is None
    assert "Clean accuracy fell" in comparison.verdict


def test_verdict_lists_threat_model_differences(compare_rows):
    comparison = compare_rows(
        make_rows(("held", 9)), make_rows(("held", 9)), eps=4 / 255, budget=500, seed=1, victim="new.onnx"
    )
    assert "eps 8/255 -> 4/255; budget 100 -> 500." in comparison.verdict
    assert list(comparison.threat_model_differences) == ["eps", "budget"]
    assert comparison.mean_queries_all.change.value == 0


def test_verdict_warns_of_different_sources_and_labels(compare_rows):
    verdict = compare_rows(
        make_rows(("held", 2), label="cat"), make_rows(("held", 2), label="dog"), images="others"
    ).verdict
    assert re.search(r"come from \w+ and from others", verdict)
    assert "target class differs on 2 images" in verdict


def test_eps_min_runs_are_compared_by_distance(tmp_path):
    runs = [
        make_run(tmp_path / str(distance_levels), make_rows(("broken", 8), distance=distance_levels / 255), eps=None)
        for distance_levels in (2, 6)
    ]
    assert "attacks needed larger perturbations.\n" in compare(*runs)[0].verdict


def test_compare_rejects_runs_without_a_common_image(compare_rows):
    with pytest.raises(UsageError, match="no image in common"):
        compare_rows([make_row("a.png", "held")], [make_row("b.png", "held")])


def test_compare_command_pairs_each_later_run_with_the_first(tmp_path, capsys):
    runs = [
        make_run(tmp_path / str(robust_count), make_rows(("broken", 4 - robust_count), ("held", robust_count)))
        for robust_count in (0, 1, 4)
    ]
    assert run_cli(["compare", *(str(run.folder) for run in runs), "--json"]) == 0
    rate_changes = [
        summary["metrics"]["success_rate"]["change"]["value"] for summary in json.loads(capsys.readouterr().out)
    ]
    assert rate_changes == [-0.25, -1]
    assert run_cli(["compare", str(runs[0].folder)]) == 2
