"""A success is an adversarial example that was saved, reloaded and verified."""

import numpy as np
import pytest
from PIL import Image
from support.models import (
    FADE,
    LARGE_MARGIN,
    NOISE,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses,
    get_statuses_and_queries,
    load_saved_image,
    logits,
    make_image,
    make_labeled_images,
    predict_probabilities,
)

from blindprobe import UsageError
from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow


def load_detail(results, index=0):
    with RunStore(results.folder) as store:
        return store.load_detail(results.rows[index])


@pytest.mark.parametrize(("norm", "eps", "norm_order"), [("linf", 8 / 255, np.inf), ("l2", 0.5, 2)])
@pytest.mark.parametrize("attack", ["auto", "square"])
def test_saved_png_is_within_eps_and_misclassified(run_audit, attack, norm, eps, norm_order):
    images, labels = make_labeled_images(SMALL_MARGIN, SMALL_MARGIN, LARGE_MARGIN)
    results = run_audit(logits, (images, labels), attack=attack, norm=norm, eps=eps, budget=300)
    assert get_statuses(results) == ["broken", "broken", "held"]
    for row, clean_image, label in zip(results.rows[:2], images, labels, strict=False):
        adversarial_image = load_saved_image(results, row.file)
        assert np.array_equal(load_saved_image(results, row.clean_file), clean_image)
        assert str(logits(adversarial_image[None]).argmax()) == row.final_label != str(label)
        assert row.distance == pytest.approx(
            np.linalg.norm((adversarial_image / 255 - clean_image / 255).ravel(), norm_order)
        )
        assert row.distance <= eps
    assert (results.rows[2].file, results.rows[2].distance) == ("", None)


def test_verification_queries_the_model(run_audit):
    model = RecordingModel()
    results = run_audit(model, make_labeled_images(SMALL_MARGIN))
    assert model.count_occurrences(load_saved_image(results, results.rows[0].file)) >= 2


def test_eps_005_allows_12_levels_not_13(run_audit):
    assert get_statuses_and_queries(run_audit(logits, make_labeled_images(11, 13), eps=0.05)) == [
        ("broken", 12),
        ("held", 20),
    ]


@pytest.mark.parametrize("access", ["scores", "top-2", "top-1", "labels-3", "label"])
def test_tie_is_not_success_and_is_inconclusive_if_top_label_changes(run_audit, access):
    assert get_statuses_and_queries(run_audit(logits, make_labeled_images(8, 8, 7), access=access)) == [
        ("held", 20),
        ("gave_up", 20),
        ("broken", 8),
    ]


@pytest.mark.parametrize("access", [None, "scores"])
def test_tie_in_label_list_is_not_success(run_audit, access):
    def predict_reversed_list(images):
        return [
            [{"label": index, "score": row[index]} for index in range(5, -1, -1)]
            for row in predict_probabilities(images).tolist()
        ]

    assert get_statuses(run_audit(predict_reversed_list, make_labeled_images(8, 7), access=access)) == [
        "gave_up",
        "broken",
    ]


def test_perturbation_removed_by_quantization_is_not_success(run_audit, tmp_path):
    (tmp_path / "faint.py").write_text(
        "from blindprobe import Attack\n"
        "class Faint(Attack):\n"
        "    def search(self, problem, rng):\n"
        "        while True:\n"
        "            yield problem.image[None] + rng.uniform(-0.4, 0.4, problem.shape) / 255\n"
    )
    model = RecordingModel()
    results = run_audit(model, make_labeled_images(1), attack=f"py:{tmp_path / 'faint.py'}:Faint")
    assert get_statuses_and_queries(results) == [("gave_up", 0)]
    assert {sent_image.dtype for sent_image in model.images} == {np.dtype(np.uint8)}


def test_best_candidate_of_step_is_kept_if_later_ones_exceed_eps(run_audit):
    (row,) = run_audit(logits, make_labeled_images(SMALL_MARGIN), attack=f"{FADE}:step=12").rows
    assert (row.status, row.queries, row.distance) == ("broken", 12, 8 / 255)


def test_success_in_truncated_step_is_kept(run_audit):
    assert get_statuses_and_queries(
        run_audit(logits, make_labeled_images(5, 8), attack=f"{FADE}:step=5", budget=7)
    ) == [
        ("broken", 7),
        ("held", 7),
    ]


def test_detail_records_first_success_and_loss_curve(run_audit):
    detail = load_detail(run_audit(logits, make_labeled_images(SMALL_MARGIN)))
    assert detail.first_success_query == 4
    assert [query_count for query_count, _ in detail.losses] == [0, 1, 2, 3, 4]
    assert [loss for _, loss in detail.losses] == pytest.approx([3, 2, 1, 0, -1])


def test_jpeg_outcome_is_that_of_sent_bytes(run_audit):
    model, clean_image = RecordingModel(), make_image(0, SMALL_MARGIN, (32, 32, 3))
    results = run_audit(model, [clean_image], pixels="jpeg:60")
    (row,) = results.rows
    sent_image = load_saved_image(results, row.sent_file)
    assert Image.open(results.folder / row.sent_file).format == "JPEG"
    assert model.count_occurrences(sent_image) >= 2
    assert logits(sent_image[None]).argmax() != 0
    assert np.abs(load_saved_image(results, row.file).astype(int) - clean_image).max() == round(row.distance * 255) <= 8


def test_perturbation_removed_by_jpeg_is_not_success(run_audit):
    def predict_from_high_frequencies(images):
        checkerboard = np.indices(images.shape[1:3]).sum(axis=0) % 2 * 2 - 1
        return np.abs((images[..., 2] * checkerboard).mean(axis=(1, 2))) - 1.5

    gray_images = [np.full((8, 8, 3), 128, np.uint8)]
    assert get_statuses(run_audit(predict_from_high_frequencies, gray_images, attack=NOISE, budget=100)) == ["broken"]
    assert get_statuses(
        run_audit(predict_from_high_frequencies, gray_images, attack=NOISE, budget=100, pixels="jpeg:30")
    ) != ["broken"]


def test_eps_min_keeps_smallest_perturbation(run_audit):
    results = run_audit(logits, make_labeled_images(SMALL_MARGIN, 11, LARGE_MARGIN), eps="min")
    assert [(row.status, row.distance) for row in results.rows] == [
        ("broken", 4 / 255),
        ("broken", 12 / 255),
        ("held", None),
    ]
    assert np.array_equal(load_saved_image(results, results.rows[0].file), make_image(0, -1))


@pytest.mark.parametrize("access", ["scores", "label"])
def test_eps_min_with_auto_approaches_true_distance(run_audit, access):
    (row,) = run_audit(logits, make_labeled_images(10), eps="min", attack="auto", access=access, budget=600).rows
    assert 10 < round(row.distance * 255) <= 20


@pytest.mark.parametrize(
    ("eps", "message_pattern"), [(8, "did you mean 8/255"), (0.003, "under one grey level"), (0, "above 0")]
)
def test_invalid_eps_is_rejected_before_any_query(run_audit, eps, message_pattern):
    model = RecordingModel()
    with pytest.raises(UsageError, match=message_pattern):
        run_audit(model, make_labeled_images(SMALL_MARGIN), eps=eps)
    assert model.image_count == 0
