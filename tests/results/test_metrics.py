import itertools

import numpy as np
import pytest
from scipy import stats
from support.synthetic_runs import make_row, make_rows_by_status

from blindprobe.results.convergence import compute_step_effective_rate
from blindprobe.results.estimates import (
    Estimate,
    estimate_mean,
    estimate_median,
    estimate_paired_difference,
    estimate_proportion,
)
from blindprobe.results.metrics import Metrics
from blindprobe.store.row import RowDetail, Status


def test_metrics_of_a_single_attack_match_manual_calculation():
    rows = [
        make_row(0, "broken", 10),
        make_row(1, "broken", 20),
        make_row(2, "broken", 90),
        make_row(3, "held"),
        make_row(4, "already_wrong", 0),
    ]
    metrics = Metrics(rows, budget=100, price=1.5)
    assert (metrics.success_rate.value, metrics.robust_accuracy.value) == (3 / 4, 1 / 5)
    assert (metrics.mean_queries.value, metrics.median_queries.value, metrics.mean_queries_all.value) == (40, 20, 55)
    assert metrics.curve == [(10, 0.25), (20, 0.5), (90, 0.75)]
    assert metrics.cost_of_break == pytest.approx(0.03)


def test_area_is_the_sum_of_the_success_rate_over_budgets():
    query_counts = np.random.default_rng(0).integers(1, 101, 30)
    rows = [
        make_row(index, "broken", query_count) for index, query_count in enumerate(query_counts.tolist())
    ] + make_rows_by_status(held=10)
    metrics = Metrics(rows, budget=100)
    assert metrics.area == pytest.approx(sum((query_counts <= budget).sum() / 40 for budget in range(1, 101)))
    assert metrics.area == pytest.approx(100 - metrics.mean_queries_all.value, abs=1)


@pytest.mark.parametrize("statuses", list(itertools.product(Status, repeat=2)))
def test_image_is_robust_if_all_attacks_fail_and_vulnerable_if_any_succeeds(statuses):
    metrics = Metrics(
        [make_row(0, status, attack=str(index)) for index, status in enumerate(statuses)], 100, attack_count=2
    )
    assert metrics.held_count == (statuses == ("held", "held"))
    assert metrics.broken_count == ("broken" in statuses)


def test_worst_row_has_fewest_queries_or_smallest_distance():
    rows = [make_row(0, "broken", 50, "a", distance=0.1), make_row(0, "broken", 5, "b", distance=0.3)]
    assert Metrics(rows, 100, 2).worst_rows["0"].attack == "b"
    assert Metrics(rows, 100, 2, is_minimizing=True).worst_rows["0"].attack == "a"
    assert Metrics(rows, 100, 2).eps_curve == [(0.1, 1.0)]
    assert {
        name: group_metrics.mean_queries.value for name, group_metrics in Metrics(rows, 100, 2).by_attack.items()
    } == {
        "a": 50,
        "b": 5,
    }


def test_image_with_a_missing_attack_is_undecided():
    metrics = Metrics(make_rows_by_status(held=1), 100, attack_count=2, planned_count=3)
    assert (metrics.held_count, metrics.undecided_count, metrics.not_reached_count, metrics.missing_row_count) == (
        0,
        1,
        2,
        5,
    )


def test_clean_accuracy_uses_true_labels_and_ignores_the_goal():
    rows = [
        make_row(0, "held", label="cat|tiger", clean_label="tiger"),
        make_row(1, "not_applicable", label="cat", clean_label="cat"),  # already predicted as the target class
        make_row(2, "already_wrong", label="cat", clean_label="dog"),
        make_row(3, "error", clean_label="dog"),
        make_row(4, "held", clean_label="dog"),
    ]
    metrics = Metrics(rows, 100)
    assert metrics.clean_accuracy.value == 2 / 3
    assert [(name, group_metrics.clean_accuracy.value) for name, group_metrics in metrics.by_class.items()] == [
        ("cat", 0.5),
        ("cat|tiger", 1),
        ("dog", None),
    ]


@pytest.mark.parametrize("rows", [[], make_rows_by_status(already_wrong=2)])
def test_metrics_are_none_without_eligible_images(rows):
    metrics = Metrics(rows, 100, price=1)
    assert metrics.success_rate == metrics.mean_queries == metrics.mean_queries_all == Estimate()
    assert (metrics.area, metrics.cost_of_break, metrics.curve) == (None, None, [])


def test_step_effective_rate_pools_images():
    details = [
        RowDetail(step_counts={"0": [5, 10], "100": [1, 10], "200": [0, 0]}),
        RowDetail(step_counts={"0": [0, 40]}),
    ]
    assert compute_step_effective_rate(details) == [(0, 0.1), (100, 0.1)]


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 1), (0, 50), (17, 50), (50, 50)])
def test_estimate_proportion_matches_wilson_interval(success_count, trial_count):
    expected_interval = stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    estimate = estimate_proportion(success_count, trial_count)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected_interval), abs=1e-6)


def test_paired_difference_interval_has_nominal_coverage():
    contingency_tables = np.random.default_rng(0).multinomial(40, [0.5, 0.25, 0.05, 0.2], 1000).tolist()
    coverage_flags = [
        estimate.low <= -0.2 <= estimate.high
        for estimate in itertools.starmap(estimate_paired_difference, contingency_tables)
    ]
    assert 0.93 <= np.mean(coverage_flags) <= 0.98


@pytest.mark.parametrize(("estimator", "true_value"), [(estimate_mean, 1.0), (estimate_median, np.log(2))])
def test_bootstrap_interval_has_nominal_coverage_on_skewed_data(estimator, true_value):
    estimates = [estimator(sample) for sample in np.random.default_rng(0).exponential(size=(150, 40)).tolist()]
    assert 0.88 <= np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates]) <= 0.99


def test_small_sample_has_no_bootstrap_interval():
    assert estimate_mean([3, 5]) == Estimate(4.0)
