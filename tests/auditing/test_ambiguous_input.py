"""Ambiguous input raises `UsageError`, and an option selects each interpretation."""

import logging

import numpy as np
import pytest
from PIL import Image
from support import tints
from support.models import (
    LARGE_MARGIN,
    SMALL_MARGIN,
    get_statuses,
    logits,
    make_image,
    make_labeled_images,
    predict_named_scores,
)

import blindprobe
from blindprobe import UsageError
from blindprobe.store.reason_code import ReasonCode

pytestmark = pytest.mark.slow


def compute_embeddings(images, dimension):
    features = images.reshape(len(images), -1) / 255 - 0.5
    return features @ np.random.default_rng(0).normal(size=(features.shape[1], dimension))


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


@pytest.mark.parametrize("target_classes", [[1, 2], (1, 2, 3), np.array([1, 1])], ids=str)
def test_target_option_rejects_multiple_values(run_audit, target_classes):
    with pytest.raises(UsageError, match="ambiguous"):
        run_audit(logits, make_labeled_images(SMALL_MARGIN, SMALL_MARGIN), goal="targeted", target=target_classes)


@pytest.mark.parametrize(("target", "expected_target"), [("4|5", "4|5"), ([4], "4")])
def test_target_option_accepts_unambiguous_values(run_audit, target, expected_target):
    assert {
        row.target
        for row in run_audit(
            logits, make_labeled_images(SMALL_MARGIN, SMALL_MARGIN), goal="targeted", target=target
        ).rows
    } == {expected_target}


@pytest.mark.parametrize("options", [{"goal": "below:0.4"}, {"min_score": 0.2}], ids=str)
def test_score_threshold_on_cosine_similarities_requires_scores_option(run_audit, options):
    def compute_similarities(images):
        return np.tanh(logits(images) / 20 - 0.1)

    with pytest.raises(UsageError, match="--scores raw"):
        run_audit(compute_similarities, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), **options)
    assert get_statuses(
        run_audit(compute_similarities, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), scores="raw", **options)
    ) == ["held", "held"]


@pytest.mark.parametrize(
    "victim",
    [lambda images: normalize_vectors(compute_embeddings(images, 10)), lambda images: compute_embeddings(images, 384)],
    ids=["unit", "384"],
)
def test_embedding_output_is_rejected_unless_declared_as_logits(run_audit, victim):
    with pytest.raises(UsageError, match="embedding"):
        run_audit(victim, [make_image(0, LARGE_MARGIN)])
    assert run_audit(victim, [make_image(0, LARGE_MARGIN)], scores="logits", budget=5).metrics.attacked_count == 1


def test_python_api_logs_inferred_response_schema(run_audit, caplog):
    with caplog.at_level(logging.WARNING, "blindprobe"):
        run_audit(lambda images: compute_embeddings(images, 10), [make_image(0, LARGE_MARGIN)], budget=5)
    assert "as logits" in caplog.text
    assert "embedding" in caplog.text


def test_non_class_key_among_probabilities_is_rejected_by_name(run_audit):
    def predict_batch(images):
        return [scores | {"temperature": 0.7} for scores in predict_named_scores(images)]

    with pytest.raises(UsageError, match="temperature"):
        run_audit(predict_batch, [make_image(0, 2)], goal="untargeted")


@pytest.mark.parametrize("unparsed_level", [100, 108], ids=["clean image", "perturbed image"])
def test_unparsed_text_response_leaves_row_undecided(run_audit, unparsed_level):
    def describe_brightness(images):
        levels = images.mean(axis=(1, 2, 3))
        return [
            "Hard to tell, really" if level == unparsed_level else "dark" if level < 128 else "light"
            for level in levels
        ]

    images = [np.full((8, 8, 3), level, np.uint8) for level in (100, 200)]
    results = run_audit(describe_brightness, images, classes="dark,light", fail_above=0)
    assert [row.reason_code for row in results.rows] == [ReasonCode.UNPARSED_RESPONSE, ReasonCode.BUDGET_EXHAUSTED]
    assert results.exit_status == 3


@pytest.mark.parametrize("limit", [None, 9])
def test_run_resumes_after_unreadable_image_is_deleted(run_audit, tmp_path, limit):
    directory = tints.save_dataset(tmp_path / "images")
    (directory / "green" / "0.png").write_bytes(b"not an image")
    first_run = run_audit(tints.model, directory, "run", limit=limit)
    (directory / "green" / "0.png").unlink()
    resumed_run = run_audit(tints.model, directory, "run", limit=limit)
    assert [row.reason_code for row in first_run.rows].count(ReasonCode.IMAGE_ERROR) == 1
    assert resumed_run.rows == [row for row in first_run.rows if row.status != "error"]
    assert resumed_run.exit_status == 0


def test_resume_is_rejected_after_attacked_image_is_deleted(run_audit, tmp_path):
    directory = tints.save_dataset(tmp_path / "images")
    run_audit(tints.model, directory, "run")
    (directory / "green" / "0.png").unlink()
    with pytest.raises(UsageError, match="other images"):
        run_audit(tints.model, directory, "run")


def test_replay_measures_clean_accuracy_on_new_victim(run_audit, tmp_path):
    directory = tints.save_dataset(tmp_path / "images")
    misclassified_image = np.asarray(Image.open(directory / "red" / "2.png"))

    def misclassify_one_image(images):
        return tints.model(
            np.stack(
                [np.roll(image, 1, -1) if np.array_equal(image, misclassified_image) else image for image in images]
            )
        )

    audit_results = run_audit(misclassify_one_image, directory)
    replay_results = blindprobe.replay(audit_results, tints.model, min_robust_accuracy=0.24)
    assert (audit_results.metrics.clean_accuracy.value, replay_results.metrics.clean_accuracy.value) == (8 / 9, 1)
    # The robust accuracy is bounded by 2/9 and 3/9, so the gate at 0.24 is undecided (exit status 3).
    assert (replay_results.metrics.held_count, replay_results.exit_status) == (2, 3)
