"""The response schema is inferred correctly, or the run stops and names the option that resolves the ambiguity."""

import json

import numpy as np
import pytest
from scipy.special import expit
from support.color_models import (
    CHANNELS,
    HIGH_MARGIN_GREEN,
    HIGH_MARGIN_RED,
    LOW_MARGIN_RED,
    compute_channel_means,
    make_batch_model,
    make_solid_images,
    predict_sigmoid,
    predict_softmax,
    predict_top_channel,
    rank_channels,
)
from support.models import get_statuses

from blindprobe import UsageError
from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow

INTEGER_FORMATS = {
    "bytes": (lambda images: (predict_softmax(images) * 255).astype(np.uint8), "as bytes"),
    "signed bytes": (lambda images: (predict_softmax(images) * 255 - 128).round().astype(np.int8), "as signed bytes"),
    "bytes in lists": (lambda images: (predict_softmax(images) * 255).round().astype(int).tolist(), "as bytes"),
    "percentages": (lambda images: (predict_softmax(images) * 100).round().astype(int).tolist(), "as percentages"),
    "quantized logits": (lambda images: (compute_channel_means(images) - 128).round().astype(np.int16), "as logits"),
    "one-hot": (lambda images: np.eye(3, dtype=int)[compute_channel_means(images).argmax(axis=1)], "as probabilities"),
    "ranking": (lambda images: np.argsort(-compute_channel_means(images)), "without scores"),
    "ranking in bytes": (lambda images: np.argsort(-compute_channel_means(images)).astype(np.uint8), "without scores"),
    "top two": (lambda images: np.argsort(-compute_channel_means(images))[:, :2].tolist(), "without scores"),
}


@pytest.mark.parametrize("response_format", INTEGER_FORMATS)
@pytest.mark.parametrize("labels", [None, [0, 0]])
def test_integer_response_format_is_inferred(run_audit, response_format, labels):
    model, expected_description = INTEGER_FORMATS[response_format]
    images = make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED)
    results = run_audit(model, images if labels is None else (images, labels))
    assert get_statuses(results) == ["broken", "held"]
    assert expected_description in results.record.response_description


@pytest.mark.parametrize(
    "model",
    [
        lambda images: (compute_channel_means(images) * 40).astype(np.int32),
        lambda images: compute_channel_means(images)[:, 0].astype(np.uint8),
    ],
    ids=["three", "one"],
)
def test_ambiguous_integer_scores_are_rejected(run_audit, model):
    with pytest.raises(UsageError, match="--scores bytes"):
        run_audit(model, make_solid_images(HIGH_MARGIN_RED))


def test_scores_option_resolves_ambiguous_integers(run_audit):
    def predict_red_level(images):
        return compute_channel_means(images)[:, 0].astype(np.uint8)

    assert get_statuses(
        run_audit(predict_red_level, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), scores="bytes")
    ) == ["broken", "held"]
    assert get_statuses(
        run_audit(
            predict_red_level, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), scores="bytes", goal="below:155"
        )
    ) == ["not_applicable", "broken"]


def test_logits_within_unit_interval_are_inferred_as_logits(run_audit):
    # The clean logit is 0.5, and no perturbation within eps lowers it below 0.42.
    results = run_audit(
        lambda images: (compute_channel_means(images)[:, 0] - 110) / 100, make_solid_images(HIGH_MARGIN_RED)
    )
    assert (get_statuses(results), "as logits" in results.record.response_description) == (["held"], True)


@pytest.mark.parametrize(
    "model",
    [predict_sigmoid, make_batch_model(lambda image: rank_channels(image, predict_sigmoid))],
    ids=["array", "list"],
)
@pytest.mark.parametrize("color", [(200, 198, 40), (60, 58, 40), (255, 20, 20)], ids=["two", "none", "one"])
def test_multi_label_victim_requires_threshold(run_audit, model, color):
    with pytest.raises(UsageError, match="threshold="):
        run_audit(model, make_solid_images(color))


def test_truncated_multi_label_list_defaults_to_evict_goal(run_audit):
    model = make_batch_model(
        lambda image: [record for record in rank_channels(image, predict_sigmoid) if record["score"] >= 0.5]
    )
    results = run_audit(model, make_solid_images((200, 198, 40), (132, 40, 40)))
    assert (str(results.record.threat.goal), get_statuses(results)) == ("evict:1", ["held", "broken"])


def test_evict_goal_rejects_list_of_all_labels(run_audit):
    with pytest.raises(UsageError, match="--access scores"):
        run_audit(make_batch_model(rank_channels), make_solid_images(LOW_MARGIN_RED), goal="evict:1")


def test_stored_clean_scores_are_unmodified(run_audit):
    results = run_audit(lambda images: predict_softmax(images * 1.5).round(1), make_solid_images((160, 60, 60)))
    with RunStore(results.folder) as store:
        assert store.load_detail(results.rows[0]).clean_scores == [["0", 1.0], ["1", 0.0], ["2", 0.0]]


def test_json_string_response_is_parsed(run_audit):
    assert get_statuses(
        run_audit(
            make_batch_model(lambda image: json.dumps(rank_channels(image))),
            make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED),
        )
    ) == ["broken", "held"]


SENTENCE_TEMPLATES = ["{}", "{}.", "It looks {}!", "The picture is mostly {}."]


def describe_top_channel(image):
    text = SENTENCE_TEMPLATES[int(image.sum()) % len(SENTENCE_TEMPLATES)].format(predict_top_channel(image))
    return text.upper() if image.sum() % 3 == 1 else text


@pytest.mark.parametrize("classes", [CHANNELS, None])
def test_paraphrased_label_is_not_adversarial(run_audit, classes):
    assert get_statuses(
        run_audit(
            make_batch_model(describe_top_channel),
            make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN, LOW_MARGIN_RED),
            classes=classes,
        )
    ) == ["held", "held", "broken"]


def test_sentence_responses_require_classes_option(run_audit):
    with pytest.raises(UsageError, match="--classes FILE"):
        run_audit(
            make_batch_model(lambda image: f"I would call that {predict_top_channel(image)}."),
            make_solid_images(HIGH_MARGIN_RED),
        )


@pytest.mark.parametrize("text", ["I cannot say.", "Red or green.", "That is not green.", "It isn't green"])
def test_text_without_single_class_is_unparsed(run_audit, text):
    model = make_batch_model(
        lambda image: text if 140 < compute_channel_means(image)[0] < 157 else predict_top_channel(image)
    )
    assert [row.reason_code for row in run_audit(model, make_solid_images(HIGH_MARGIN_RED), classes=CHANNELS).rows] == [
        "unparsed_response"
    ]


@pytest.mark.parametrize("scale", [1e-7, 1, 1e4])
def test_margin_is_scale_invariant(run_audit, scale):
    assert get_statuses(
        run_audit(
            lambda images: (compute_channel_means(images) - 128) * scale,
            make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED),
            scores="logits",
        )
    ) == ["broken", "held"]


def test_near_saturated_scores_can_swap_rank(run_audit):
    assert get_statuses(
        run_audit(
            lambda images: expit(compute_channel_means(images) / 8),
            make_solid_images(LOW_MARGIN_RED),
            goal="untargeted",
        )
    ) == ["broken"]


def test_response_order_breaks_ties_between_rounded_scores(run_audit):
    def predict_rounded_scores(image):
        return [
            record | {"score": round(record["score"], 1)}
            for record in rank_channels(image, lambda pixels: predict_sigmoid(pixels * 1.5))
        ]

    assert get_statuses(
        run_audit(make_batch_model(predict_rounded_scores), make_solid_images(LOW_MARGIN_RED), goal="untargeted")
    ) == ["broken"]


@pytest.mark.parametrize("options", [{}, {"goal": "below:0.5"}], ids=str)
def test_single_percentage_score_is_not_inferred_as_logit(run_audit, options):
    def predict_percentage(images):
        return 100 * predict_sigmoid(images)[:, 0]

    with pytest.raises(UsageError, match="--scores percentages"):
        run_audit(predict_percentage, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), **options)
    assert get_statuses(
        run_audit(
            predict_percentage, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), scores="percentages", **options
        )
    ) == ["broken", "held"]


def test_binary_one_hot_integers_are_not_inferred_as_ranking(run_audit):
    results = run_audit(
        lambda images: np.eye(2, dtype=int)[compute_channel_means(images)[:, :2].argmax(axis=1)],
        (make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), [0, 0]),
    )
    assert get_statuses(results) == ["broken", "held"]
