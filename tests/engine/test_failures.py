"""An error never gives the status `held`, and an attack that stops early records a `stop_reason`."""

import json

import numpy as np
import pytest
from support.models import (
    FADE,
    LARGE_MARGIN,
    NOISE,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses,
    get_statuses_and_queries,
    logits,
    make_image,
    make_labeled_images,
    write_dataset,
)

from blindprobe import UsageError
from blindprobe.store.run_store import RunStore
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow


def create_nan_model(label, margins):
    def predict_with_nan(images):
        scores = logits(images)
        scores[np.isin(scores[:, label], margins)] = np.nan
        return scores

    return predict_with_nan


def predict_with_runtime_error(images):
    if (logits(images)[:, 1] == LARGE_MARGIN - 5).any():
        raise RuntimeError("out of memory")
    return logits(images)


@pytest.mark.parametrize(
    ("model", "expected_query_count", "message_pattern"),
    [
        (create_nan_model(1, [LARGE_MARGIN]), 0, "NaN"),
        (create_nan_model(1, [LARGE_MARGIN - 5]), 4, "NaN"),
        (predict_with_runtime_error, 4, "RuntimeError: out of memory"),
    ],
)
def test_victim_error_affects_only_its_image(run_audit, model, expected_query_count, message_pattern):
    model = RecordingModel(model)
    results = run_audit(model, make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN))
    assert get_statuses_and_queries(results) == [("broken", 4), ("error", expected_query_count), ("held", 20)]
    assert message_pattern in results.rows[1].stop_reason
    assert (results.sent, results.exit_status) == (model.image_count, 3)
    assert results.metrics.robust_accuracy.value is None
    assert (results.metrics.robust_bounds.lower, results.metrics.robust_bounds.upper) == (1 / 3, 2 / 3)


@pytest.mark.parametrize("label", range(3))
def test_nan_response_does_not_abort_capped_run(run_audit, label):
    results = run_audit(
        create_nan_model(label, [SMALL_MARGIN]),
        make_labeled_images(SMALL_MARGIN, SMALL_MARGIN, SMALL_MARGIN),
        max_queries=54,
    )
    assert sorted(get_statuses(results)) == ["broken", "broken", "error"]


def test_unreadable_files_are_reported_and_other_images_are_attacked(run_audit, tmp_path):
    write_dataset(tmp_path / "set", {"a.png": make_image(0), "cut.png": make_image(1)}).unlink()
    truncated_path = tmp_path / "set/cut.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:50])
    (tmp_path / "set/empty.jpg").touch()
    (tmp_path / "set/notes.txt").touch()
    results = run_audit(logits, tmp_path / "set")
    assert get_statuses_and_queries(results) == [("broken", 4), ("error", 0), ("error", 0)]
    assert all(name in results.verdict for name in ("cut.png", "empty.jpg"))
    assert any("notes.txt" in notice for notice in results.record.notices)


@pytest.mark.parametrize(
    ("model", "message_pattern"),
    [
        (lambda images: logits(images) * np.nan, "expected finite scores, got NaN"),
        (
            lambda images: logits(images)[..., None, None],
            r"expected scores of shape.*got an array of shape \(\d, 6, 1, 1\)",
        ),
        (lambda images: logits(images).T, r"got an array of shape \(6, \d\)"),
        (lambda images: None, "got None"),
    ],
)
def test_invalid_model_output_error_states_expected_and_actual(run_audit, model, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        run_audit(model, make_labeled_images(SMALL_MARGIN, SMALL_MARGIN))


def test_changed_output_shape_gives_error_row(run_audit):
    def predict_variable_length(images):
        return [row if row.max() == LARGE_MARGIN else row[:4] for row in logits(images)]

    (row,) = run_audit(predict_variable_length, make_labeled_images(LARGE_MARGIN)).rows
    assert (row.status, row.stop_reason) == ("error", "expected 6 scores as in earlier responses, got 4")


def test_misclassified_image_is_excluded_from_success_rate(run_audit):
    results = run_audit(logits, ([make_image(0), make_image(1), make_image(2, LARGE_MARGIN)], [0, 5, 2]))
    assert get_statuses_and_queries(results) == [("broken", 4), ("already_wrong", 0), ("held", 20)]
    assert (results.metrics.success_rate.value, results.metrics.robust_accuracy.value) == (1 / 2, 1 / 3)


def test_success_requires_prediction_outside_all_true_labels(run_audit):
    results = run_audit(logits, ([make_image(0), make_image(0)], ["1|0", "0|1|2|3|4|5"]), attack="square", budget=300)
    assert results.rows[0].final_label in "2345"
    assert [row.reason_code for row in results.rows] == ["verified", "positive_control_failed"]


@pytest.mark.parametrize(("labels", "expected_success_rate"), [([0, 1], 1.0), ([3, 4], None)])
def test_report_is_written_if_all_attacks_succeed_or_no_image_is_eligible(run_audit, labels, expected_success_rate):
    results = run_audit(logits, ([make_image(0), make_image(1)], labels))
    assert json.loads((results.folder / "summary.json").read_text())["metrics"]["success_rate"] == expected_success_rate
    assert (results.folder / "report.html").stat().st_size > 0
    assert results.exit_status == 0


def predict_constant_scores(images):
    return np.tile([0.7, 0.2, 0.1], (len(images), 1))


@pytest.mark.parametrize("attack", ["square", "ppba", "nes", "simba", "bandits"])
def test_score_based_attack_stops_early_on_constant_scores(run_audit, attack):
    (row,) = run_audit(
        predict_constant_scores, [make_image(0, LARGE_MARGIN, (16, 16, 3))], attack=attack, budget=1000
    ).rows
    assert (row.status, bool(row.stop_reason)) == ("gave_up", True)
    assert row.queries <= 300


def test_zero_gradient_stops_attack_with_reason(run_audit):
    victim = ToyVictim()
    victim.compute_gradient = lambda image, labels: np.zeros_like(image)
    (row,) = run_audit(victim, make_labeled_images(SMALL_MARGIN), attack="bim").rows
    assert (row.status, row.stop_reason) == ("gave_up", "the gradient is zero")


def test_auto_falls_back_to_decision_based_search_on_saturated_scores(run_audit):
    def predict_one_hot(images):
        return np.eye(6)[logits(images).argmax(axis=1)]

    results = run_audit(
        predict_one_hot,
        [make_image(0, 5, (32, 32, 3)), make_image(1, LARGE_MARGIN, (32, 32, 3))],
        attack="auto",
        budget=600,
    )
    assert get_statuses_and_queries(results)[0][0] == "broken"
    assert get_statuses_and_queries(results)[1] == ("held", 600)


def test_attack_that_stops_early_gives_gave_up_status(run_audit):
    (row,) = run_audit(logits, make_labeled_images(LARGE_MARGIN), budget=500).rows
    assert (row.status, row.queries, row.stop_reason) == ("gave_up", 127, "faded out")


def test_one_hot_scores_give_finite_losses(run_audit):
    results = run_audit(lambda images: np.eye(6)[logits(images).argmax(axis=1)], make_labeled_images(SMALL_MARGIN))
    with RunStore(results.folder) as store:
        losses = [loss for _, loss in store.load_detail(results.rows[0]).losses]
    assert np.isfinite(losses).all()
    assert losses[0] > 0 > losses[-1]


def test_metrics_use_worst_case_over_attacks(run_audit):
    results = run_audit(logits, make_labeled_images(7, LARGE_MARGIN), attack=[FADE, NOISE])
    assert get_statuses(results) == ["broken", "held", "held", "held"]
    assert results.metrics.robust_accuracy.value == results.metrics.success_rate.value == 0.5
