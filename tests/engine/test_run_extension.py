"""A run resumes with a higher budget or limit, and a time limit stops it cleanly."""

import threading

import numpy as np
import pytest
from support.models import (
    LARGE_MARGIN,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses,
    logits,
    make_image,
    make_labeled_images,
)

from blindprobe import Results, UsageError
from blindprobe.engine.accounting import PROBE_BUDGET
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow

LABELED_IMAGES = make_labeled_images(*[SMALL_MARGIN, LARGE_MARGIN, 6, LARGE_MARGIN, LARGE_MARGIN] * 4)


def make_distinct_images(images):
    """Return `images` with the same classes and margins, offset so that no two are identical."""
    pixels, labels = images
    return [image + np.uint8(index) for index, image in enumerate(pixels)], labels


def index_rows_by_image(results):
    return {row.image: row for row in results.rows}


@pytest.mark.parametrize("attack", ["square", "auto"])
def test_extended_run_keeps_examples_and_sends_only_new_queries(run_audit, attack):
    service, images = ToyVictim(is_remote=True, batch_size=1), make_distinct_images(LABELED_IMAGES)
    initial_run = run_audit(service, images, "run", attack=attack, limit=10, budget=200)
    example_bytes_by_file = {
        row.file: (initial_run.folder / row.file).read_bytes() for row in initial_run.metrics.breaks
    }
    assert example_bytes_by_file and initial_run.metrics.held_count

    extended_run = run_audit(service, images, "run", attack=attack, limit=20, budget=400)
    assert (extended_run.exit_status, [row.image for row in extended_run.rows]) == (
        0,
        [str(index) for index in range(20)],
    )
    assert all(index_rows_by_image(extended_run)[row.image] == row for row in initial_run.metrics.breaks)
    assert example_bytes_by_file == {file: (extended_run.folder / file).read_bytes() for file in example_bytes_by_file}
    assert {row.queries for row in extended_run.rows if row.status == "held"} == {400}

    new_query_count = sum(row.queries for row in extended_run.rows) - sum(row.queries for row in initial_run.rows)
    clean_query_count, check_count = 10, 2 * 20
    assert extended_run.sent == service.digest_counts.total()
    assert (
        new_query_count
        <= extended_run.sent - initial_run.sent
        <= new_query_count + clean_query_count + check_count + PROBE_BUDGET
    )


def test_higher_budget_continues_failed_search_to_success(run_audit):
    assert get_statuses(run_audit(logits, make_labeled_images(SMALL_MARGIN, 7), "run", budget=5)) == ["broken", "held"]
    extended_run = run_audit(logits, make_labeled_images(SMALL_MARGIN, 7), "run", budget=10)
    assert [(row.status, row.queries) for row in extended_run.rows] == [("broken", 4), ("broken", 8)]


def test_held_status_requires_exhausting_the_raised_budget(run_audit):
    service = ToyVictim(is_remote=True, batch_size=1)
    first_run = run_audit(service, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), "run", budget=10)
    with pytest.raises(UsageError, match="cap"):
        run_audit(
            service,
            make_labeled_images(LARGE_MARGIN, LARGE_MARGIN),
            "run",
            budget=30,
            max_queries=first_run.sent + 12,
        )
    assert (Results.load(first_run.folder).rows, service.digest_counts.total()) == (first_run.rows, first_run.sent)

    service.max_images = first_run.sent + 12
    stopped_run = run_audit(service, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), "run", budget=30)
    assert (stopped_run.record.threat.budget, get_statuses(stopped_run), stopped_run.exit_status) == (
        30,
        ["pending"] * 2,
        3,
    )
    service.max_images = np.inf
    assert get_statuses(run_audit(service, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), "run", budget=30)) == [
        "held",
        "held",
    ]


@pytest.mark.parametrize("reduced_options", [{"budget": 19}, {"limit": 2}])
def test_lower_budget_or_limit_is_rejected(run_audit, reduced_options):
    run_audit(logits, LABELED_IMAGES, "run", budget=19, limit=2)
    run_audit(logits, LABELED_IMAGES, "run", budget=20, limit=3)
    with pytest.raises(UsageError, match=next(iter(reduced_options))):
        run_audit(logits, LABELED_IMAGES, "run", **{"budget": 20, "limit": 3} | reduced_options)


@pytest.mark.parametrize("seed", range(3))
def test_extension_with_different_model_is_rejected(run_audit, seed):
    images = make_distinct_images(make_labeled_images(*[LARGE_MARGIN] * 20))
    first_run = run_audit(RecordingModel(), images, "run", limit=1, seed=seed)
    with pytest.raises(UsageError, match="other weights"):
        run_audit(RecordingModel(lambda images: 1.1 * logits(images)), images, "run", budget=30, seed=seed)
    reloaded_run = Results.load(first_run.folder)
    assert (reloaded_run.rows, reloaded_run.record) == (first_run.rows, first_run.record)


def test_target_assignments_persist_under_higher_limit(run_audit):
    service = ToyVictim(is_remote=True, batch_size=1)
    images = make_distinct_images(make_labeled_images(*[LARGE_MARGIN] * 30))
    options = {"goal": "targeted", "access": "label", "attack": "auto", "budget": 12}
    initial_run = run_audit(service, images[0], "run", limit=4, **options)
    extended_run = run_audit(service, images[0], "run", limit=16, **options | {"budget": 15})
    assert all(index_rows_by_image(extended_run)[row.image].target == row.target for row in initial_run.rows)
    assert extended_run.sent - initial_run.sent <= 4 * (3 + 1) + 12 * (15 + 2) + PROBE_BUDGET


def test_higher_budget_reduces_distance_under_eps_min(run_audit):
    options = {"attack": "square", "eps": "min"}
    (initial_row,) = run_audit(logits, [make_image(0, 5)], "run", budget=30, **options).rows
    extended_run = run_audit(logits, [make_image(0, 5)], "run", budget=600, **options)
    (row,) = extended_run.rows
    assert (initial_row.status, row.status, row.queries) == ("broken", "broken", 600)
    assert row.distance < initial_row.distance
    assert list(extended_run.folder.glob("adversarial/*/*")) == [extended_run.folder / row.file]


def test_time_limit_stops_run_and_run_resumes(run_audit, monkeypatch):
    timers = []

    class Timer(threading.Timer):
        def start(self):
            timers.append(self)

    def predict_and_fire_timer(images):
        if counting_model.image_count > 30 and timers:
            timer = timers.pop()
            assert 14 * 60 < timer.interval <= 15 * 60
            timer.function(*timer.args)
        return logits(images)

    monkeypatch.setattr(threading, "Timer", Timer)
    counting_model, images = (
        RecordingModel(predict_and_fire_timer),
        make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, LARGE_MARGIN, 5),
    )
    stopped_run = run_audit(counting_model, images, "run", max_time="15m")
    assert (stopped_run.exit_status, stopped_run.record.stopped[:33]) == (3, "the time limit of 15m was reached")
    assert (stopped_run.folder / "report.html").exists()
    assert run_audit(counting_model, images, "run").rows == run_audit(logits, images).rows


@pytest.mark.parametrize("duration", ["0", "-5", "soon", "1:30"])
def test_invalid_time_limit_is_rejected(run_audit, duration):
    with pytest.raises(UsageError, match="max_time"):
        run_audit(logits, make_labeled_images(SMALL_MARGIN), max_time=duration)
