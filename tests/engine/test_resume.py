"""Repeating an audit resumes it. A different audit in its directory raises an error that names the changed option."""

import csv
import itertools

import numpy as np
import pytest
from support.models import (
    FADE,
    LARGE_MARGIN,
    NOISE,
    SMALL_MARGIN,
    Noise,
    RecordingModel,
    get_statuses,
    logits,
    make_image,
    make_labeled_images,
    predict_top_names,
    write_dataset,
)

from blindprobe import Results, UsageError
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow

IMAGES = make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, 5, LARGE_MARGIN)


class InterruptingModel(RecordingModel):
    max_images_before_interrupt = float("inf")

    def __call__(self, images):
        if self.image_count >= self.max_images_before_interrupt:
            raise KeyboardInterrupt
        return super().__call__(images)


@pytest.mark.parametrize("max_images", [0, 2, 6, 20, 45])
@pytest.mark.parametrize("goal", ["untargeted", "targeted"])
def test_interrupted_run_resumes_to_same_rows_as_uninterrupted_run(run_audit, max_images, goal):
    model, options = InterruptingModel(), {"attack": ["square", "auto"], "goal": goal, "batch_size": 2}
    model.max_images_before_interrupt = max_images
    first_run = run_audit(model, IMAGES, "run", **options)
    assert (first_run.record.stopped, first_run.exit_status) == ("interrupted", 3)
    model.max_images_before_interrupt = float("inf")
    results = run_audit(model, IMAGES, "run", **options)
    assert (results.rows, results.exit_status) == (run_audit(logits, IMAGES, **options).rows, 0)
    with (results.folder / "results.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 8


def test_finished_rows_are_not_attacked_again(run_audit):
    model = RecordingModel()
    first_run = run_audit(model, IMAGES, "run")
    resumed_run = run_audit(model, IMAGES, "run", fail_above=0.1, batch_size=2, workers=2, price=1, max_queries=1000)
    assert (resumed_run.rows, resumed_run.exit_status) == (first_run.rows, 1)
    assert resumed_run.sent == model.image_count <= first_run.sent + 8


@pytest.mark.parametrize("max_images", [1, 9, 30])
def test_resumed_run_replays_journaled_service_responses(run_audit, max_images):
    reference_service, service = (
        ToyVictim(is_remote=True, batch_size=1),
        ToyVictim(is_remote=True, batch_size=1, max_images=max_images),
    )
    expected_rows = run_audit(reference_service, IMAGES, attack=f"{NOISE}:step=3").rows
    assert run_audit(service, IMAGES, "run", attack=f"{NOISE}:step=3").exit_status == 3
    service.max_images = float("inf")
    assert run_audit(service, IMAGES, "run", attack=f"{NOISE}:step=3").rows == expected_rows
    # The 3 extra queries are the probes that check the model's identity.
    assert service.digest_counts.total() <= reference_service.digest_counts.total() + 3


def test_diverging_search_uses_full_budget_after_resume(run_audit):
    class NondeterministicAttack(Noise):
        def search(self, problem, rng):
            return super().search(problem, np.random.default_rng(next(seeds)))

    seeds, service = itertools.count(), ToyVictim(is_remote=True, batch_size=1, max_images=12)
    run_audit(service, make_labeled_images(LARGE_MARGIN), "run", attack=NondeterministicAttack())
    service.max_images = float("inf")
    (row,) = run_audit(service, make_labeled_images(LARGE_MARGIN), "run", attack=NondeterministicAttack()).rows
    assert (row.status, row.queries) == ("held", 20)
    assert service.digest_counts.total() >= 12 + 20  # the first search's queries are not charged to the second


def test_concurrent_runs_in_one_directory_are_rejected(run_audit):
    errors = []

    def predict_and_start_second_run(images):
        if not errors:
            with pytest.raises(UsageError) as error:
                run_audit(logits, IMAGES, "run")
            errors.append(error)
        return logits(images)

    assert run_audit(predict_and_start_second_run, IMAGES, "run").exit_status == 0
    assert "another process" in str(errors[0].value)


def test_error_row_is_retried_on_resume(run_audit, tmp_path):
    manifest = write_dataset(tmp_path / "set", {"a.png": make_image(0), "b.png": make_image(1)})
    (tmp_path / "set/b.png").rename(tmp_path / "b.png")
    assert get_statuses(run_audit(logits, manifest, "run")) == ["broken", "error"]
    (tmp_path / "b.png").rename(tmp_path / "set/b.png")
    assert get_statuses(run_audit(logits, manifest, "run")) == ["broken", "broken"]


@pytest.mark.parametrize(
    ("changed_arguments", "message_pattern"),
    [
        ({"eps": "4/255"}, "--eps '8/255', not '4/255'"),
        ({"norm": "l2"}, "norm="),
        ({"budget": 19}, "--budget 20, not 19"),
        ({"seed": 1}, "seed="),
        ({"goal": "evict:1"}, "goal="),
        ({"access": "label"}, "access="),
        ({"min_score": 0.1}, "min_score="),
        ({"pixels": "jpeg:90"}, "pixels="),
        ({"attack": f"{FADE}:step=2"}, "attack: "),
        ({"limit": 2}, "limit="),
        ({"size": 12}, "resize"),
        ({"images": (IMAGES[0], [0, 1, 2, 4])}, r"label \['3'\], not \['4'\]"),
        ({"images": make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, 5)}, "3, which is now missing"),
        ({"images": make_labeled_images(SMALL_MARGIN, LARGE_MARGIN, 6, LARGE_MARGIN)}, "pixels of 2 have changed"),
        ({"model": RecordingModel(lambda images: logits(images) * 1.1)}, "other weights"),
    ],
)
def test_different_audit_in_same_directory_is_rejected_without_data_loss(run_audit, changed_arguments, message_pattern):
    arguments = {"model": RecordingModel(), "images": IMAGES, "directory_name": "run"}
    first_run = run_audit(**arguments)
    with pytest.raises(UsageError, match=message_pattern):
        run_audit(**arguments | changed_arguments)
    reloaded_run = Results.load(first_run.folder)
    assert (reloaded_run.rows, reloaded_run.record) == (first_run.rows, first_run.record)
    assert run_audit(**arguments).rows == first_run.rows


def test_robust_model_with_same_clean_labels_is_rejected(run_audit):
    def predict_constant_label(images):
        return ["ant"] * len(images)

    run_audit(RecordingModel(predict_top_names), [make_image(0)], "run")
    with pytest.raises(UsageError, match="other weights"):
        run_audit(RecordingModel(predict_constant_label), [make_image(0)], "run")


def test_directory_with_unrelated_files_is_not_modified(run_audit, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.csv").write_text("precious")
    with pytest.raises(UsageError, match="other files"):
        run_audit(logits, IMAGES, "mine")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]
