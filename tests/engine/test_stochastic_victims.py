"""A stochastic model is detected, and its adversarial examples are verified with repeated queries."""

import numpy as np
import pytest
from support.models import (
    LARGE_MARGIN,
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

from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow


def create_noisy_model(noise_std, seed=0):
    rng = np.random.default_rng(seed)
    return lambda images: logits(images) + rng.normal(0, noise_std, (len(images), 6))


def to_hard_label_model(model):
    return lambda images: model(images).argmax(axis=1)


def create_intermittent_model(misclassification_pattern):
    """Return a noisy model that misclassifies query i of each perturbed image if `misclassification_pattern[i]` is 1.

    The pattern repeats cyclically.
    """
    model, query_counts = create_noisy_model(0.1), {}

    def predict_scores(images):
        scores = model(images)
        for row, sent_image in zip(scores, images, strict=True):
            if not np.array_equal(sent_image, make_image(0, LARGE_MARGIN)):
                query_counts[sent_image.tobytes()] = query_counts.get(sent_image.tobytes(), -1) + 1
                row[1] += (
                    100 * misclassification_pattern[query_counts[sent_image.tobytes()] % len(misclassification_pattern)]
                )
        return scores

    return predict_scores


def test_stochastic_model_is_detected_and_example_is_verified_25_times(run_audit):
    model = RecordingModel(create_noisy_model(0.2))
    results = run_audit(model, make_labeled_images(SMALL_MARGIN), budget=200)
    assert results.record.is_stochastic
    assert get_statuses(results) == ["broken"]
    assert model.count_occurrences(load_saved_image(results, results.rows[0].file)) == 1 + 25
    assert results.sent == model.image_count <= results.rows[0].queries + 3 * 25 + 16


@pytest.mark.parametrize(("confirmation_count", "expected_status"), [(20, "broken"), (19, "unstable")])
def test_verification_requires_20_of_25_confirmations(run_audit, confirmation_count, expected_status):
    misclassification_pattern = [1] + [1] * confirmation_count + [0] * (25 - confirmation_count)
    assert get_statuses(
        run_audit(create_intermittent_model(misclassification_pattern), make_labeled_images(LARGE_MARGIN), budget=1)
    ) == [expected_status]


def test_unrepeatable_successes_are_unstable_and_fail_gate(run_audit):
    model = RecordingModel(create_intermittent_model([1, 0]))
    results = run_audit(model, make_labeled_images(LARGE_MARGIN), budget=100, fail_above=0.5)
    (row,) = results.rows
    assert (row.status, row.queries, row.file, results.exit_status) == ("unstable", 100, "", 1)
    assert not list(results.folder.glob("adversarial/*/*"))
    assert results.sent == model.image_count <= 100 + 3 * 25 + 16


def test_rounding_noise_is_not_detected_as_stochastic(run_audit):
    results = run_audit(create_noisy_model(1e-6), make_labeled_images(SMALL_MARGIN, LARGE_MARGIN))
    assert (get_statuses_and_queries(results), results.record.is_stochastic) == ([("broken", 4), ("held", 20)], False)


@pytest.mark.parametrize("seed", range(5))
def test_stochastic_hard_label_model_gives_no_spurious_success(run_audit, seed):
    results = run_audit(to_hard_label_model(create_noisy_model(1, seed)), make_labeled_images(*[9] * 6), budget=40)
    assert results.record.is_stochastic
    assert "unstable" in get_statuses(results)
    # At eps 8/255 the logit margin is still 1, and the noise causes a misclassification with probability 0.55.
    assert results.metrics.broken_count <= 1


@pytest.mark.parametrize("max_images", range(20, 200, 30))
def test_interrupted_run_on_stochastic_model_reports_no_spurious_success(run_audit, max_images):
    model = RecordingModel(to_hard_label_model(create_noisy_model(1)))

    def predict_until_interrupt(images):
        if model.image_count >= max_images:
            raise KeyboardInterrupt
        return model(images)

    results = run_audit(predict_until_interrupt, make_labeled_images(*[9] * 6), budget=12, batch_size=1)
    successful_rows = [row for row in results.rows if row.status == "broken"]
    assert all((results.folder / row.file).exists() for row in successful_rows)
    assert not (successful_rows and results.record.is_stochastic)

    max_images = np.inf
    resumed_run = run_audit(
        predict_until_interrupt, make_labeled_images(*[9] * 6), results.folder, budget=12, batch_size=1
    )
    assert set(get_statuses(resumed_run)) <= {"unstable", "held", "broken"}
    # About 1% of the 25-query verifications pass by chance, so a `broken` row is possible.
    with RunStore(resumed_run.folder) as store:
        assert all(store.load_detail(row).verification_query_count == 25 for row in resumed_run.metrics.breaks)
    assert resumed_run.metrics.broken_count <= 1
    assert max(row.queries for row in resumed_run.rows) <= 12
    assert resumed_run.sent == model.image_count + 1  # the interrupted query is counted but never reaches `model`


def test_duplicate_label_is_not_detected_as_stochastic(run_audit):
    def predict_duplicate_labels(images):
        return [
            [{"label": label, "score": score} for label, score in zip("aab", row, strict=False)]
            for row in predict_probabilities(images).tolist()
        ]

    assert not run_audit(predict_duplicate_labels, [make_image(0)]).record.is_stochastic


def test_eps_min_finds_repeatable_example_on_stochastic_model(run_audit):
    (row,) = run_audit(create_noisy_model(0.3), make_labeled_images(5), eps="min", attack="square", budget=1000).rows
    assert row.status == "broken"
    assert row.distance > 5 / 255
