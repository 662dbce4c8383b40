"""Metrics that depend on undecided or unreached images."""

import itertools

import pytest
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe.report.export import build_summary
from blindprobe.results.estimates import Estimate
from blindprobe.results.metrics import Metrics
from blindprobe.store.row import RowDetail

UNDECIDED_STATUSES = ("error", "blocked", "gave_up", "pending")
ESTIMATE_NAMES = (
    "success_rate",
    "robust_accuracy",
    "robust_accuracy_to_queries",
    "mean_queries",
    "median_queries",
    "mean_queries_all",
    "median_queries_censored",
    "median_distance",
)


def make_rows(label, statuses):
    columns = {"label": label, "clean_label": label, "distance": 0.01}
    return [make_row(f"{label}{index}", status, 20, **columns) for index, status in enumerate(statuses)]


@pytest.mark.parametrize("undecided_status", [*UNDECIDED_STATUSES, None])
def test_metrics_are_none_while_an_image_is_undecided(tmp_path, undecided_status):
    cat_statuses = ["broken"] * 6 + ["held"] + ([undecided_status] if undecided_status else [])
    rows = make_rows("cat", cat_statuses) + make_rows("dog", ["broken", "held"])
    results = make_run(tmp_path, rows, image_count=10, class_sizes={"cat": 8, "dog": 2}, price=2)
    exported_metrics = build_summary(results)["metrics"]

    for name in ESTIMATE_NAMES:
        assert getattr(results.metrics, name) == getattr(results.metrics.by_class["cat"], name) == Estimate()
        for group_metrics in (exported_metrics, exported_metrics["by_attack"]["square"]):
            assert (group_metrics[name], group_metrics[f"{name}_interval"]) == (None, None)
    assert [exported_metrics[name] for name in ("area", "cost_of_break", "curve", "eps_curve")] == [None] * 4
    assert (exported_metrics["success_rate_range"], exported_metrics["robust_accuracy_range"]) == (
        [0.7, 0.8],
        [0.2, 0.3],
    )
    assert exported_metrics["mean_queries_all_range"] == [34, 44]
    assert [exported_metrics["by_class"][name]["success_rate"] for name in ("cat", "dog")] == [None, 0.5]
    assert results.metrics.curve_lower_bound == [(20, 0.7)]


@pytest.mark.parametrize("status", UNDECIDED_STATUSES)
def test_decided_subset_excludes_undecided_images_from_query_counts(status):
    metrics = Metrics(
        [make_row(0, "broken", 10), make_row(1, "held"), make_row(2, status, 3)], 100, planned_count=9
    ).decided_subset
    assert (metrics.mean_queries_all.value, metrics.success_rate.value) == (55, 0.5)


def test_success_rate_is_none_only_for_the_attack_with_undecided_rows():
    rows = [make_row(0, "broken", attack="first"), make_row(0, "gave_up", attack="second")]
    metrics = Metrics(rows, 100, attack_count=2)
    assert metrics.success_rate.value == 1
    assert {name: group_metrics.success_rate.value for name, group_metrics in metrics.by_attack.items()} == {
        "first": 1,
        "second": None,
    }


@pytest.mark.parametrize("extra_rows", [[], [make_row("unreadable", "error", 0)]])
def test_undecided_image_of_unknown_class_is_undecided_in_every_class(extra_rows):
    rows = [make_row(0, "held", clean_label="cat"), make_row(1, "broken", clean_label="dog"), *extra_rows]
    for group_metrics in Metrics(rows, 100, planned_count=3).by_class.values():
        assert group_metrics.success_rate == group_metrics.robust_accuracy == Estimate()
        assert group_metrics.success_bounds.upper - group_metrics.success_bounds.lower == 0.5


def test_clean_accuracy_is_undecided_only_without_a_clean_prediction():
    rows = make_rows("cat", ["held", "gave_up", "already_wrong", "error"])
    assert Metrics(rows, 100).clean_accuracy.value == 0.75
    for metrics in (
        Metrics(rows, 100, planned_count=5),
        Metrics([*rows, make_row("unreadable", "error", label="cat")], 100),
    ):
        assert metrics.clean_accuracy == Estimate()
        assert (metrics.clean_bounds.lower, metrics.clean_bounds.upper) == (0.6, 0.8)


def test_robust_accuracy_is_undecided_until_the_white_box_attack_has_run(tmp_path):
    metrics = make_run(tmp_path, make_rows_by_status(held=2), RowDetail(), white_box_skip_reason="").metrics
    assert (metrics.robust_accuracy.value, metrics.robust_accuracy_to_queries.value) == (None, 1)


def test_censored_medians_are_monotonic_in_robustness():
    outcomes_by_robustness = [("already_wrong", 0), ("broken", 5), ("broken", 60), ("held", 100)]
    medians = {}
    for ranks in itertools.product(range(4), repeat=4):
        outcomes = [outcomes_by_robustness[rank] for rank in ranks]
        rows = [make_row(index, *outcome, distance=outcome[1] / 255) for index, outcome in enumerate(outcomes)]
        metrics = Metrics(rows, 100)
        medians[ranks] = (metrics.median_queries_censored.value, metrics.median_distance_censored.value)
    for ranks, (median_queries, median_distance) in medians.items():
        reduced_queries, reduced_distance = medians[max(ranks[0] - 1, 0), *ranks[1:]]
        assert reduced_queries <= median_queries and reduced_distance <= median_distance
    assert [medians[ranks][0] for ranks in ((1, 2, 2, 2), (1, 2, 3, 3), (1, 3, 3, 3))] == [60, 60, 100]


def test_summary_counts_images_by_reason_code(tmp_path):
    rows = [
        make_row(0, "gave_up", reason_code="score_tie"),
        make_row(1, "gave_up", reason_code="score_tie"),
        make_row(2, "pending", reason_code="verification_pending"),
        make_row(3, "broken", reason_code="verified", file="deleted.png"),
    ]
    exported_metrics = build_summary(make_run(tmp_path, rows, RowDetail(file_hash="0" * 64)))["metrics"]
    assert exported_metrics["reason_counts"] == {"file_missing": 1, "score_tie": 2, "verification_pending": 1}
    assert (exported_metrics["counts"]["pending"], exported_metrics["counts"]["error"]) == (1, 1)
