"""Each configuration's saved files and metrics, checked against a reference implementation of its defense."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from support.models import (
    CLASS_NAMES,
    FADE,
    load_saved_image,
    logits,
    make_image,
    make_labeled_images,
    predict_named_scores,
    predict_probabilities,
    predict_top_names,
)
from support.sweep_attacks import BoundedFade

from blindprobe import UsageError
from blindprobe.testing.toy import ToySurrogate, ToyVictim

pytestmark = pytest.mark.slow


def compute_probabilities(image):
    return softmax(logits(image[None])[0])


def compress_jpeg(image):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(file))


def add_noise(image, rng=np.random.default_rng(0)):  # noqa: B008
    return (image + rng.normal(0, 0.02 * 255, image.shape)).round().clip(0, 255).astype(np.uint8)


REFERENCE_PREDICTORS = {
    "none": lambda image: compute_probabilities(image).argmax(),
    "label": lambda image: compute_probabilities(image).argmax(),
    "round:2": lambda image: compute_probabilities(image).round(2).argmax(),
    "noise:0.02": lambda image: compute_probabilities(add_noise(image)).argmax(),
    "jpeg:75": lambda image: compute_probabilities(compress_jpeg(image)).argmax(),
    "abstain:0.5": lambda image: (
        compute_probabilities(image).argmax() if compute_probabilities(image).max() >= 0.5 else None
    ),
}


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "service"])
def test_saved_files_are_adversarial_for_each_reference_defense(sweep, images, is_remote):
    results = sweep(ToyVictim(is_remote=is_remote), (images[0][:3], images[1][:3]), budget=120)
    assert [row["defence"] for row in results.table] == list(REFERENCE_PREDICTORS)
    assert results.exit_status == 0
    for result, (defense, reference_predictor) in zip(results.cells, REFERENCE_PREDICTORS.items(), strict=True):
        files = [(row.image, row.file) for row in result.run.metrics.breaks]
        assert files
        assert result.run.record.is_stochastic == defense.startswith("noise")
        for name, file in files + [(example.image, example.file) for example in result.transferred_examples]:
            image, label = load_saved_image(result.run, file), images[1][int(name)]
            assert abs(image.astype(int) - images[0][int(name)]).max() <= 8
            assert np.mean([reference_predictor(image) not in (label, None) for _ in range(40)]) > 0.6, defense


def test_jpeg_is_applied_before_the_crop(sweep):
    received_images = []

    def record_and_predict(batch):
        received_images.extend(batch)
        return logits(batch)

    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    sweep(record_and_predict, [image], vary="defence=jpeg", resize=20, size=8, budget=3, attack=FADE)
    assert any(np.array_equal(received_image, compress_jpeg(image)[6:14, 6:14]) for received_image in received_images)


def test_identical_surrogate_is_excluded_behind_a_defense(sweep, images):
    def predict_scaled_logits(batch):
        return logits(batch) / 2

    surrogates = [ToySurrogate(0, noise=0), ToySurrogate(1)]
    results = sweep(predict_scaled_logits, images[0][:2], vary="defence=round:1,noise", surrogates=surrogates, budget=4)
    assert [result.run.record.surrogates for result in results.cells] == [["likeness 1"]] * 3


def predict_percentages(batch):
    return 100 * predict_probabilities(batch)


def predict_single_logit(batch):
    return logits(batch)[:, :1] / 4


@pytest.mark.parametrize(
    "model", [logits, predict_probabilities, predict_percentages, predict_named_scores, predict_single_logit]
)
def test_rounding_applies_to_probabilities_on_any_score_scale(sweep, model):
    undefended_result, rounding_result = sweep(model, [make_image(0, 3)], vary="defence=round:1", attack=FADE).cells
    assert "rounded to 1 decimals" in rounding_result.run.record.response_description
    assert rounding_result.run.rows[0].clean_label == undefended_result.run.rows[0].clean_label


def test_abstention_lowers_clean_and_robust_accuracy(sweep):
    undefended_result, abstention_result = sweep(
        logits, make_labeled_images(2, 10, 40), vary="defence=abstain:0.9", attack=BoundedFade()
    ).cells
    assert [row.status for row in undefended_result.run.rows] == ["broken", "held", "held"]
    assert [row.status for row in abstention_result.run.rows] == ["already_wrong", "abstained", "held"]
    assert (abstention_result.clean_accuracy_change.before, abstention_result.clean_accuracy_change.after) == (1, 2 / 3)
    assert (undefended_result.robust_accuracy.value, abstention_result.robust_accuracy.value) == (2 / 3, 1 / 3)


def test_defense_that_refuses_every_image_has_a_table_row(sweep):
    results = sweep(logits, make_labeled_images(2, 2, 2), vary="defence=abstain:0.99")
    assert [row["clean_accuracy"] for row in results.table] == [1, 0]
    assert results.conclusion.best is None


def test_incompatible_default_configurations_are_skipped_with_a_reason(sweep, images):
    results = sweep(predict_top_names, (images[0], CLASS_NAMES), budget=20)
    assert [row["defence"] for row in results.table] == ["none", "noise:0.02", "jpeg:75"]
    assert results.exit_status == 0
    assert "Skipped: Round scores to 2 decimals, since a response contains no scores." in results.verdict


@pytest.mark.parametrize(
    ("model", "options", "expected_message"),
    [
        (predict_top_names, {"vary": "defence=abstain"}, "returns no probabilities"),
        (logits, {"vary": "defence=label", "attack": "square"}, "square does not support"),
        (logits, {"vary": "access=scores,label", "attack": "square"}, "square does not support"),
    ],
)
def test_incompatible_selected_configuration_is_rejected_before_any_attack(
    sweep, tmp_path, images, model, options, expected_message
):
    with pytest.raises(UsageError, match=expected_message):
        sweep(model, images[0], "sweep", **options)
    assert not list(tmp_path.glob("sweep/cells/*/adversarial"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"vary": "budget=1,2"}, "eps=, access= or defence="),
        ({"vary": "defence="}, "eps=, access= or defence="),
        ({"vary": "defence=blur"}, "defence= expects none, label"),
        ({"vary": "defence=noise:5"}, "between 0 and 1"),
        ({"vary": "defence=jpeg:0"}, "from 1 to 100"),
        ({"vary": "defence=round:1.5"}, "decimals"),
        ({"vary": "defence=abstain:nan"}, "between 0 and 1"),
        ({"vary": {"eps": ["4/255", "min"]}}, "fixed"),
        ({"vary": {"eps": [n / 255 for n in range(1, 102)]}}, "at most 100"),
        ({"fail_above": 0.1}, "no gate"),
    ],
)
def test_invalid_vary_is_rejected_before_the_victim_is_opened(sweep, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        sweep("timm:never-loaded", "never-read", **options)
