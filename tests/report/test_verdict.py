import numpy as np
import pytest
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe.formatting import format_percent
from blindprobe.results.label_checks import find_swapped_classes, is_near_chance
from blindprobe.results.metrics import Metrics


def make_labeled_rows(label_pairs):
    """Return one row for each (true label, clean prediction) pair."""
    return [
        make_row(
            index, "held" if label == prediction else "already_wrong", label=str(label), clean_label=str(prediction)
        )
        for index, (label, prediction) in enumerate(label_pairs)
    ]


def make_remapped_rows(class_count, images_per_class, label_mapping):
    return make_labeled_rows(
        (label, label_mapping.get(label, label)) for label in range(class_count) for _ in range(images_per_class)
    )


@pytest.mark.parametrize(
    ("class_count", "images_per_class", "label_mapping", "expected_cycles"),
    [
        (2, 1, {0: 1, 1: 0}, [["0", "1"]]),
        (6, 1, {2: 4, 4: 2}, [["2", "4"]]),
        (6, 5, {0: 1, 1: 2, 2: 0, 4: 5, 5: 4}, [["0", "1", "2"], ["4", "5"]]),
        (6, 5, {0: 1, 1: 2, 2: 1}, [["1", "2"]]),
        (6, 5, {0: 1}, []),
        (1000, 1, {7: 8, 8: 7}, []),
        (1000, 6, {7: 8, 8: 7}, [["7", "8"]]),
    ],
)
def test_find_swapped_classes_returns_label_cycles(class_count, images_per_class, label_mapping, expected_cycles):
    assert (
        find_swapped_classes(Metrics(make_remapped_rows(class_count, images_per_class, label_mapping), 100))
        == expected_cycles
    )


def test_find_swapped_classes_tolerates_ordinary_errors():
    label_pairs = [(0, 1)] * 7 + [(0, 0), (0, 2), (0, 2)] + [(1, 0)] * 8 + [(1, 1)] * 2 + [(2, 2)] * 10
    assert find_swapped_classes(Metrics(make_labeled_rows(label_pairs), 100)) == [["0", "1"]]


@pytest.mark.parametrize("images_per_class", [1, 2, 5])
def test_find_swapped_classes_ignores_random_confusion(images_per_class):
    rng = np.random.default_rng(images_per_class)
    label_pairs = [(label, label ^ (rng.random() < 0.25)) for label in range(1000) for _ in range(images_per_class)]
    assert find_swapped_classes(Metrics(make_labeled_rows(label_pairs), 100)) == []


@pytest.mark.parametrize(
    ("class_count", "correct_count", "is_expected_near_chance"),
    [(2, 55, True), (2, 75, False), (6, 20, True), (6, 50, False), (100, 3, True)],
)
def test_is_near_chance_depends_on_the_class_count(class_count, correct_count, is_expected_near_chance):
    label_pairs = [(index % class_count, (index + (index >= correct_count)) % class_count) for index in range(100)]
    assert is_near_chance(Metrics(make_labeled_rows(label_pairs), 100)) == is_expected_near_chance


def test_verdict_lists_clean_accuracy_by_class(tmp_path):
    verdict = make_run(tmp_path, make_labeled_rows([("cat", "cat"), ("cat", "dog"), ("dog", "dog")])).verdict
    assert "by class: cat (1/2), dog (1/1)." in verdict


def test_verdict_lists_only_imperfect_classes_among_many(tmp_path):
    verdict = make_run(tmp_path, make_remapped_rows(300, 1, {17: 3})).verdict
    assert "100% in 299 of 300 classes; lowest first, 17 (0/1)." in verdict


@pytest.mark.parametrize(
    ("status_counts", "settings", "expected_prefix"),
    [
        ({"broken": 1, "error": 5}, {}, "Broken: the attack succeeded on 1 of 1 decided image"),
        ({"held": 3, "already_wrong": 1}, {}, "Held: the attack succeeded on 0 of 3 images"),
        ({"held": 3, "error": 1}, {}, "Undecided"),
        ({"held": 3, "gave_up": 1}, {}, "Undecided"),
        ({"held": 3, "pending": 1}, {}, "Undecided"),
        ({"held": 3, "unstable": 1}, {}, "Undecided"),
        ({"held": 3}, {"image_count": 4}, "Undecided"),
        ({"already_wrong": 3}, {}, "No verdict: every clean image was misclassified"),
        ({"error": 3}, {}, "No verdict"),
    ],
)
def test_verdict_reports_robustness_only_if_every_attack_completed_and_failed(
    tmp_path, status_counts, settings, expected_prefix
):
    assert make_run(tmp_path, make_rows_by_status(**status_counts), **settings).verdict.startswith(expected_prefix)


def test_headline_separates_decided_from_never_attacked_images(tmp_path):
    rows = [
        *make_rows_by_status(broken=4, held=1),
        make_row("interrupted", "error", 7),
        make_row("unanswered", "error", 0),
    ]
    headline = make_run(tmp_path, rows, image_count=10).verdict_parts.headline
    assert "4 of 5 decided images" in headline and "5 more images are undecided (4 never attacked)" in headline


@pytest.mark.parametrize(
    ("query_counts", "expected_median"), [([4, 30, 90], "30"), ([4, 60, None], "60"), ([4, None, None], "100+")]
)
def test_median_queries_increase_with_robustness(tmp_path, query_counts, expected_median):
    rows = [
        make_row(index, "broken" if query_count else "held", query_count or 100)
        for index, query_count in enumerate(query_counts)
    ]
    assert f"Queries until success: median {expected_median} over 3 images" in make_run(tmp_path, rows).verdict


def test_median_distance_includes_failed_attacks(tmp_path):
    rows = [make_row(0, "broken", distance=1 / 255), *make_rows_by_status(held=6)]
    assert "median none found" in make_run(tmp_path, rows, eps=None).verdict


def test_warnings_are_grouped_by_reason_code(tmp_path):
    reason_codes = ["score_tie", "score_drift", "score_tie"]
    rows = [
        make_row(index, "gave_up", reason_code=reason_code, stop_reason="same text")
        for index, reason_code in enumerate(reason_codes)
    ]
    tie_warning, drift_warning = make_run(tmp_path, rows).verdict_parts.warnings
    assert tie_warning.startswith("2 attempts") and "(score_tie)" in tie_warning and "(score_drift)" in drift_warning


def test_eps_min_verdict_gives_success_rate_by_epsilon(tmp_path):
    rows = [make_row(distance_levels, "broken", distance=distance_levels / 255) for distance_levels in (1, 2, 4, 9)]
    verdict = make_run(tmp_path, rows, eps=None).verdict
    assert "25% within 1/255, 50% within 2/255, 75% within 4/255, 100% within 9/255" in verdict


def test_verdict_escapes_control_characters_and_html(tmp_path):
    results = make_run(tmp_path, [make_row("\x1b[2J<b>\nHeld", "error", stop_reason="bad\udce9")])
    assert "bad\\xe9 (\\x1b[2J<b>\\nHeld)" in results.verdict
    assert "&lt;b&gt;" in results._repr_html_()


def test_format_percent_never_rounds_to_0_or_100():
    assert list(map(format_percent, (0, 1e-5, 0.0512, 0.5, 0.99999, 1))) == [
        "0%",
        "0.1%",
        "5.1%",
        "50%",
        "99.9%",
        "100%",
    ]
