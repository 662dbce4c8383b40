"""The evidence that a sweep needs before it recommends a defense."""

import numpy as np
import pytest
from support.models import logits, make_labeled_images, write_dataset
from support.sweep_attacks import BoundedFade, DelayedHardLabelFade, ScoreBasedFade
from support.synthetic_runs import make_row, make_run

from blindprobe.options.audit import AuditOptions
from blindprobe.sweeping.conclusion import build_conclusion
from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.configurations import build_configurations, build_titles, choose_reference

pytestmark = pytest.mark.slow


def make_rows(query_count=10, label="cat", **status_counts):
    statuses = [status for status, count in status_counts.items() for _ in range(count)]
    return [
        make_row(index, status, query_count, label=label, clean_label="dog" if status == "already_wrong" else "cat")
        for index, status in enumerate(statuses)
    ]


@pytest.fixture
def make_results(tmp_path):
    def make_results(*rows_per_configuration, vary=("defence=noise",)):
        configurations = build_configurations(vary, AuditOptions())
        results = {}
        for configuration, rows in zip(configurations, rows_per_configuration, strict=True):
            run = make_run(tmp_path / configuration.directory, rows)
            titles = (
                build_titles(configurations)[configuration],
                build_titles(configurations, should_include_eps=False)[configuration],
            )
            results[configuration] = ConfigurationResult(
                configuration, *titles, run, [], results.get(choose_reference(configuration, configurations))
            )
        return list(results.values())

    return make_results


@pytest.mark.parametrize(
    ("undefended_rows", "defended_rows", "is_recommended"),
    [
        (make_rows(broken=20), make_rows(held=12, broken=8), True),
        (make_rows(broken=20), make_rows(held=2, broken=18), False),
        (make_rows(broken=20), make_rows(90, broken=20), True),
        (make_rows(broken=20), make_rows(20, broken=20), False),
        # The defense increases the query count, but decreases robust accuracy.
        (make_rows(broken=19, held=1), make_rows(90, broken=20), False),
        (make_rows(broken=20), make_rows(100, abstained=20), False),
        (make_rows(broken=20), make_rows(100, unstable=20), False),
        (make_rows(broken=20), make_rows(100, gave_up=20), False),
        (make_rows(broken=20), make_rows(100, broken=9, abstained=11), False),
        (make_rows(broken=20), make_rows(90, broken=19, already_wrong=1), True),
        (make_rows(broken=20), make_rows(90, broken=15, already_wrong=5), False),
        (make_rows(broken=30), make_rows(held=10, already_wrong=20), False),
        (make_rows(broken=30), make_rows(held=10, not_applicable=20), False),
        (make_rows(broken=20), make_rows(held=19, gave_up=1), True),
        (make_rows(broken=8, gave_up=12), make_rows(held=8, gave_up=12), False),
    ],
)
def test_recommendation_needs_more_correct_images_or_a_higher_attack_cost(
    make_results, undefended_rows, defended_rows, is_recommended
):
    undefended_result, defended_result = make_results(undefended_rows, defended_rows)
    assert build_conclusion([undefended_result, defended_result]).best is (defended_result if is_recommended else None)


@pytest.mark.parametrize(
    ("label", "expected_suffix"),
    [("cat", "clean accuracy falls from 100% to 95%"), ("", "changes 1 of 20 clean predictions")],
)
def test_headline_mentions_any_clean_accuracy_decrease(make_results, label, expected_suffix):
    results = make_results(make_rows(label=label, broken=20), make_rows(label=label, held=19, already_wrong=1))
    conclusion = build_conclusion(results)
    assert conclusion.best is results[1]
    assert conclusion.headline.endswith(expected_suffix)


@pytest.mark.parametrize("status", ["gave_up", "blocked", "error", "pending"])
def test_undecided_rows_prevent_a_recommendation(make_results, status):
    defended_rows = [
        make_row(index, status, label="cat", clean_label="cat", clean_file="clean.png") for index in range(12)
    ]
    conclusion = build_conclusion(make_results(make_rows(broken=12), defended_rows))
    assert (conclusion.best, conclusion.headline) == (None, "No recommendation: it depends on 12 undecided images")


def test_image_without_an_undefended_prediction_is_undecided(make_results):
    _, defended_result = make_results([make_row(0, "error")], make_rows(label="", held=1))
    assert (defended_result.metrics.held_count, defended_result.metrics.undecided_count) == (0, 1)


def test_defense_that_is_worse_at_another_eps_is_not_recommended(make_results):
    small_eps_rows = make_rows(held=20), make_rows(held=10, broken=10)
    large_eps_rows = make_rows(broken=20), make_rows(held=10, broken=10)
    assert (
        build_conclusion(make_results(*small_eps_rows, *large_eps_rows, vary=["eps=2/255,8/255", "defence=noise"])).best
        is None
    )


@pytest.mark.parametrize("defender_axis", ["defence=label", "access=scores,label"])
def test_recommendation_never_includes_eps(sweep, defender_axis):
    sweep_axes = ["eps=2/255,8/255,7/255", defender_axis]
    results = sweep(logits, make_labeled_images(*[5] * 8), budget=12, attack=ScoreBasedFade(), vary=sweep_axes)
    recommendation, _, evidence = results.conclusion.headline.partition(": ")
    assert recommendation in ("Return only the top label", "Access label")
    assert evidence == "8 of 8 images stay right under attacks at epsilon 8/255, up from 0"
    assert results.conclusion.recommended_configurations == results.cells[1::2]


def test_higher_attack_cost_is_recommended(sweep):
    results = sweep(
        logits, make_labeled_images(*[4] * 8), budget=60, attack=DelayedHardLabelFade(), vary="defence=label"
    )
    assert results.conclusion.headline == "Return only the top label: attacks take 9 times the queries on average"


def test_unreadable_image_does_not_change_the_recommendation(sweep, tmp_path):
    images, _ = make_labeled_images(*[5, 6] * 4, 5)
    manifest = write_dataset(tmp_path / "images", {f"{index}.png": image for index, image in enumerate(images)})
    (tmp_path / "images/8.png").write_bytes(b"not an image")
    results = sweep(logits, manifest, budget=12, attack=ScoreBasedFade(), vary="defence=round:4,label")
    assert results.conclusion.headline == "Return only the top label: 8 of 8 images stay right under attack, up from 0"
    assert (results.exit_status, len(results.warnings)) == (3, 1)


def test_unlabeled_images_use_undefended_predictions_as_labels(sweep):
    def predict_class_5_for_noisy_images(images):
        is_noisy = np.array([len(np.unique(image)) > 12 for image in images])
        return logits(images) + 100 * is_noisy[:, None] * (np.arange(6) == 5)

    images, _ = make_labeled_images(*[4] * 12)
    results = sweep(
        predict_class_5_for_noisy_images, images, budget=10, attack=BoundedFade(), vary="defence=noise:0.05"
    )
    defended_row = results.table[1]
    assert (defended_row["clean_predictions_changed"], defended_row["eligible"]) == (10, 2)
    assert results.conclusion.best is None
