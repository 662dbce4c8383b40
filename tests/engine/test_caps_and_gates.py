"""Query caps and gates, and the exit statuses that they produce."""

import contextlib
import io

import pytest
from support.models import (
    CLASS_NAMES,
    LARGE_MARGIN,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses,
    get_statuses_and_queries,
    logits,
    make_image,
    make_labeled_images,
)

from blindprobe import UsageError
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("max_queries", [0, 1, 24, 25, 30, 50, 70, 90])
def test_cap_is_never_exceeded_and_leaves_only_finished_rows(run_audit, max_queries):
    model = RecordingModel()
    results = run_audit(model, make_labeled_images(*[LARGE_MARGIN] * 5), max_queries=max_queries)
    assert results.sent == model.image_count <= max_queries
    assert set(get_statuses_and_queries(results)) <= {("held", 20)}
    assert model.image_count <= 22 * len(results.rows) + 16
    assert len(results.rows) >= (max_queries - 16) // 23
    assert (results.exit_status, "cap" in results.record.stopped) == (3, True)


def test_unused_reservation_is_available_to_later_images(run_audit):
    results = run_audit(logits, make_labeled_images(*[SMALL_MARGIN] * 6), max_queries=70)
    assert (get_statuses(results), results.exit_status) == (["broken"] * 6, 0)


def test_price_is_per_thousand_images(run_audit):
    model = RecordingModel()
    results = run_audit(model, make_labeled_images(*[LARGE_MARGIN] * 5), price=2, max_cost=0.12)
    assert (len(results.rows), model.image_count <= 60) == (2, True)
    with pytest.raises(UsageError, match="max_cost=, price="):
        run_audit(model, make_labeled_images(LARGE_MARGIN), max_cost=1)


def test_raised_cap_resumes_and_counts_earlier_queries(run_audit):
    model, images = RecordingModel(), make_labeled_images(*[LARGE_MARGIN] * 5)
    run_audit(model, images, "run", max_queries=50)
    assert run_audit(model, images, "run", max_queries=80).sent == model.image_count <= 80
    assert run_audit(model, images, "run").rows == run_audit(logits, images).rows


def test_finished_run_resumes_under_exhausted_cap(run_audit):
    first_run = run_audit(logits, make_labeled_images(LARGE_MARGIN), "run")
    resumed_run = run_audit(logits, make_labeled_images(LARGE_MARGIN), "run", max_queries=first_run.sent)
    assert (resumed_run.rows, resumed_run.exit_status) == (first_run.rows, 0)


def test_paid_service_requires_consent(run_audit):
    service = ToyVictim(is_remote=True, is_paid=True)
    with pytest.raises(UsageError, match=r"At worst this sends \d+ images, costing .*--yes"):
        run_audit(service, make_labeled_images(SMALL_MARGIN), price=1.5)
    assert not service.digest_counts
    for consent_options in {"yes": True}, {"max_queries": 100}, {"price": 1, "max_cost": 1}:
        assert get_statuses(run_audit(service, make_labeled_images(SMALL_MARGIN), **consent_options)) == ["broken"]


@pytest.mark.parametrize(("user_input", "should_send"), [("y\n", True), ("\n", False), ("", False)])
def test_terminal_consent_requires_yes(run_audit, monkeypatch, user_input, should_send):
    terminal, service = io.StringIO(user_input), ToyVictim(is_remote=True, is_paid=True)
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    with contextlib.suppress(UsageError):
        run_audit(service, make_labeled_images(SMALL_MARGIN))
    assert bool(service.digest_counts) == should_send


def test_multi_label_service_defaults_to_evict_goal(run_audit):
    assert (
        str(
            run_audit(
                ToyVictim(is_remote=True, is_multi_label=True), make_labeled_images(SMALL_MARGIN)
            ).record.threat.goal
        )
        == "evict:1"
    )


def predict_with_nan(images):
    scores = logits(images)
    scores[scores.max(axis=1) == 99] = float("nan")
    return scores


@pytest.mark.parametrize(
    ("margins", "gate_options", "expected_exit_status"),
    [
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {}, 0),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"fail_above": 0.25}, 0),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"fail_above": 0.24}, 1),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"min_robust_accuracy": 0.75}, 0),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"min_robust_accuracy": 0.76}, 1),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"fail_above": 1, "min_robust_accuracy": 0.76}, 1),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 99), {}, 3),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 99), {"fail_above": 0.5}, 0),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 99), {"fail_above": 0.4}, 3),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 99), {"fail_above": 0.2}, 1),
        ((SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 99), {"min_robust_accuracy": 0.6}, 3),
        ((LARGE_MARGIN, LARGE_MARGIN), {"fail_above": 0, "budget": 200}, 3),  # `Fade` stops below the budget
        ((LARGE_MARGIN, LARGE_MARGIN, LARGE_MARGIN), {"fail_above": 0, "max_queries": 30}, 3),
        ((-LARGE_MARGIN,), {"fail_above": 1}, 3),  # the only image is misclassified
    ],
)
def test_gate_is_undecided_unless_bounds_determine_it(run_audit, margins, gate_options, expected_exit_status):
    assert (
        run_audit(predict_with_nan, make_labeled_images(*margins), **gate_options).exit_status == expected_exit_status
    )


def test_swapped_class_names_are_reported_and_gate_is_undecided(run_audit, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(["bee", "ant", *CLASS_NAMES[2:]]))
    images = [make_image(index % 6, LARGE_MARGIN + index) for index in range(18)]
    results = run_audit(logits, (images, CLASS_NAMES * 3), classes=tmp_path / "classes.txt", fail_above=0.5, budget=2)
    assert "look swapped: 'ant' and 'bee'" in results.verdict
    assert results.exit_status == 3


def test_clean_accuracy_near_chance_gives_warning(run_audit):
    results = run_audit(logits, ([make_image(0, LARGE_MARGIN + index) for index in range(6)], range(6)), budget=2)
    assert "near chance" in results.verdict
