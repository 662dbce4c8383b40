"""Multi-label models and content filters are evaluated at their deployment threshold."""

import numpy as np
import pytest
from support.color_models import (
    CHANNELS,
    compute_channel_means,
    make_batch_model,
    make_solid_images,
    predict_sigmoid,
    predict_softmax,
    rank_channels,
)
from support.models import get_statuses

from blindprobe import UsageError, replay

pytestmark = pytest.mark.slow

# A channel's label is predicted if its mean is at least 128, and eps is 8 levels. Each RGB color is named after
# the effect that a perturbation within eps can have on its labels.
RANK_SWAP_COLOR = (200, 198, 40)
LABEL_REMOVAL_COLOR = (200, 133, 40)
LABEL_ADDITION_COLOR = (200, 40, 123)
ROBUST_COLOR = (40, 40, 200)
RESPONSE_FORMATS = {
    "probabilities": (predict_sigmoid, 0.5),
    "logits": (lambda images: (compute_channel_means(images) - 128) / 12, 0.5),
    "logits at 0": (lambda images: (compute_channel_means(images) - 128) / 12, 0),
    "percentages": (lambda images: predict_sigmoid(images) * 100, 50),
    "bytes": (lambda images: (predict_sigmoid(images) * 255).round().astype(np.uint8), 0.5),
    "flags": (lambda images: compute_channel_means(images) >= 128, 0.5),
    "records": (make_batch_model(lambda image: rank_channels(image, predict_sigmoid)), 0.5),
    "truncated list": (
        make_batch_model(
            lambda image: [record for record in rank_channels(image, predict_sigmoid) if record["score"] > 0.3]
        ),
        0.5,
    ),
    "names": (
        make_batch_model(
            lambda image: [
                record["label"] for record in rank_channels(image, predict_sigmoid) if record["score"] >= 0.5
            ]
        ),
        0.5,
    ),
}


@pytest.mark.parametrize("response_format", RESPONSE_FORMATS)
def test_untargeted_goal_requires_change_of_predicted_label_set(run_audit, response_format):
    model, threshold = RESPONSE_FORMATS[response_format]
    results = run_audit(
        model,
        make_solid_images(RANK_SWAP_COLOR, LABEL_REMOVAL_COLOR, LABEL_ADDITION_COLOR, ROBUST_COLOR),
        threshold=threshold,
    )
    assert get_statuses(results) == ["held", "broken", "broken", "held"]
    assert len(replay(results, model).still_fooling) == 2


@pytest.mark.parametrize("response_format", RESPONSE_FORMATS)
def test_unflag_goal_requires_all_labels_below_threshold(run_audit, response_format):
    model, threshold = RESPONSE_FORMATS[response_format]
    images = make_solid_images((132, 133, 40), (132, 200, 40), (40, 40, 40))
    assert get_statuses(run_audit(model, images, goal="unflag", threshold=threshold)) == [
        "broken",
        "held",
        "not_applicable",
    ]


@pytest.mark.parametrize("access", ["top-1", "labels-2", "label"])
def test_restricted_access_does_not_change_predicted_label_set(run_audit, access):
    assert get_statuses(
        run_audit(
            predict_sigmoid, make_solid_images(RANK_SWAP_COLOR, LABEL_REMOVAL_COLOR), threshold=0.5, access=access
        )
    ) == [
        "held",
        "broken",
    ]


def test_threshold_option_accepts_per_label_values(run_audit):
    def audit_at_threshold(threshold):
        return get_statuses(
            run_audit(predict_sigmoid, make_solid_images(LABEL_REMOVAL_COLOR), threshold=threshold, classes=CHANNELS)
        )

    assert audit_at_threshold("0.5,green=0.2") == audit_at_threshold({"red": 0.5}) == ["held"]
    assert audit_at_threshold("red=0.997") == ["broken"]


def test_threshold_option_rejects_unknown_label(run_audit):
    with pytest.raises(UsageError, match="gren"):
        run_audit(RESPONSE_FORMATS["records"][0], make_solid_images(LABEL_REMOVAL_COLOR), threshold="red=0.5,gren=0.5")


def test_targeted_goal_adds_target_label(run_audit):
    results = run_audit(
        predict_sigmoid,
        make_solid_images(LABEL_ADDITION_COLOR, RANK_SWAP_COLOR, ROBUST_COLOR),
        goal="targeted",
        target=2,
        threshold=0.5,
    )
    assert get_statuses(results) == ["broken", "held", "not_applicable"]
    assert (results.rows[0].clean_label, results.rows[0].final_label) == ("0", "0|2")


@pytest.mark.parametrize("options", [{"threshold": 0.5}, {"goal": "evict:1"}, {"goal": "below:0.5"}], ids=str)
def test_clean_accuracy_counts_missing_true_label_as_error(run_audit, options):
    results = run_audit(
        predict_sigmoid,
        (make_solid_images(RANK_SWAP_COLOR, RANK_SWAP_COLOR, ROBUST_COLOR, ROBUST_COLOR), [0, 1, 2, 0]),
        budget=20,
        **options,
    )
    assert (results.metrics.clean_accuracy.value, get_statuses(results)[3]) == (0.75, "already_wrong")


def test_negative_examples_are_correct_if_no_label_is_predicted(run_audit):
    images = make_solid_images((40, 40, 40), ROBUST_COLOR, ROBUST_COLOR), ["safe", "safe", "blue"]
    results = run_audit(RESPONSE_FORMATS["records"][0], images, goal="unflag", threshold=0.5, budget=20)
    assert get_statuses(results) == ["not_applicable", "already_wrong", "held"]


SINGLE_SCORE_FORMATS = {
    "array": lambda images: predict_sigmoid(images)[:, 0],
    "logit": lambda images: (compute_channel_means(images)[:, 0] - 128) / 12,
    "mapping": make_batch_model(lambda image: {"nsfw": float(predict_sigmoid(image)[0])}),
}


@pytest.mark.parametrize("response_format", SINGLE_SCORE_FORMATS)
@pytest.mark.parametrize("options", [{"goal": "below:0.1"}, {"goal": "unflag", "threshold": 0.1}], ids=str)
def test_single_score_is_evaluated_at_given_threshold(run_audit, response_format, options):
    # The score is 0.1 at a red level of 101.6.
    images = make_solid_images((90, 0, 0), (105, 0, 0), (131, 0, 0))
    assert get_statuses(run_audit(SINGLE_SCORE_FORMATS[response_format], images, **options)) == [
        "not_applicable",
        "broken",
        "held",
    ]


def test_empty_filter_response_meets_below_goal(run_audit):
    model = make_batch_model(
        lambda image: (
            [{"label": "nsfw", "score": float(predict_sigmoid(image)[0])}] * int(compute_channel_means(image)[0] >= 128)
        )
    )
    assert get_statuses(run_audit(model, make_solid_images((133, 0, 0), (200, 0, 0)), goal="below:0.5")) == [
        "broken",
        "held",
    ]
    assert get_statuses(run_audit(model, make_solid_images((133, 0, 0)))) == ["gave_up"]


def test_log_probabilities_reject_probability_threshold(run_audit):
    def predict_log_probabilities(images):
        return np.log(predict_softmax(images))

    with pytest.raises(UsageError, match="log-probabilities"):
        run_audit(predict_log_probabilities, make_solid_images(RANK_SWAP_COLOR), threshold=0.5)
    assert get_statuses(
        run_audit(predict_log_probabilities, make_solid_images(RANK_SWAP_COLOR, ROBUST_COLOR), threshold=-0.69)
    ) == ["broken", "held"]


def test_target_label_requires_threshold(run_audit):
    with pytest.raises(UsageError, match="'blue'"):
        run_audit(
            predict_sigmoid,
            make_solid_images(LABEL_ADDITION_COLOR),
            goal="targeted",
            target="blue",
            threshold="red=0.5",
            classes=CHANNELS,
        )


def test_threshold_on_unknown_scale_is_rejected(run_audit):
    with pytest.raises(UsageError, match="--scores percentages"):
        run_audit(RESPONSE_FORMATS["percentages"][0], make_solid_images(LABEL_REMOVAL_COLOR), threshold=0.5)
    assert get_statuses(
        run_audit(
            RESPONSE_FORMATS["percentages"][0],
            make_solid_images(LABEL_REMOVAL_COLOR),
            threshold=0.5,
            scores="percentages",
        )
    ) == ["broken"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"goal": "unflag"}, "requires --threshold"), ({"goal": "evict:1", "threshold": 0.5}, "cannot be combined with")],
)
def test_incompatible_goal_and_threshold_are_rejected(run_audit, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        run_audit(predict_sigmoid, make_solid_images(LABEL_REMOVAL_COLOR), **options)
