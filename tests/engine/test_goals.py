"""Goals, access levels, and the audits that are rejected before any attack query."""

import numpy as np
import pytest
from support.models import (
    FADE,
    LARGE_MARGIN,
    SHAPE,
    SMALL_MARGIN,
    RecordingModel,
    get_class_patterns,
    get_statuses,
    get_statuses_and_queries,
    load_saved_image,
    logits,
    make_image,
    make_labeled_images,
    predict_named_scores,
    predict_probabilities,
    predict_top_names,
    write_dataset,
)

from blindprobe import UsageError

pytestmark = pytest.mark.slow

INITIAL_IMAGE_ATTACK = "py:support.models:FromStart"


def create_image_with_logits(*logit_values):
    """Return an image for which the test model's first logits are `logit_values`."""
    return (128 + np.tensordot(logit_values, get_class_patterns(SHAPE)[: len(logit_values)], 1)).astype(np.uint8)


def predict_saved_example(results, row):
    return str(logits(load_saved_image(results, row.file)[None]).argmax())


@pytest.mark.parametrize("access", ["scores", "top-2", "label"])
def test_targeted_run_draws_target_classes_and_initial_images_from_dataset(run_audit, access):
    results = run_audit(
        logits, make_labeled_images(2, 2, 2), attack="auto", goal="targeted", access=access, budget=1000
    )
    assert get_statuses(results) == ["broken"] * 3
    for row in results.rows:
        assert predict_saved_example(results, row) == row.target == row.final_label
        assert row.target in {"0", "1", "2"} - {row.label}


def test_targeted_goal_is_not_met_by_other_wrong_class(run_audit, tmp_path):
    write_dataset(tmp_path / "starts", {"s.png": make_image(2, LARGE_MARGIN)})
    results = run_audit(
        logits,
        [create_image_with_logits(5, 4)],
        goal="targeted",
        target=2,
        starts=tmp_path / "starts",
        attack=INITIAL_IMAGE_ATTACK,
    )
    assert get_statuses_and_queries(results) == [("broken", 6)]
    assert get_statuses(
        run_audit(logits, [create_image_with_logits(5, 4)], goal="targeted", target=2, attack="square", eps="1/255")
    ) == ["held"]


def test_clean_image_that_meets_goal_is_not_applicable(run_audit):
    results = run_audit(
        logits, make_labeled_images(LARGE_MARGIN, LARGE_MARGIN), goal="targeted", target="1|4", attack="square"
    )
    assert get_statuses(results) == ["held", "not_applicable"]


def test_missing_initial_image_fails_only_its_row(run_audit, tmp_path):
    manifest = write_dataset(tmp_path / "set", {f"{index}.png": make_image(index) for index in range(5)})
    manifest.write_text("image,target,start\n0.png,4,4.png\n1.png,5,\n2.png,5,4.png\n3.png,4,gone.png")
    results = run_audit(logits, manifest, goal="targeted", attack=INITIAL_IMAGE_ATTACK)
    assert get_statuses_and_queries(results) == [("broken", 4), ("error", 0), ("error", 0), ("error", 0)]
    for row, message_pattern in zip(results.rows[1:], ["no initial image", "4.png", "gone.png"], strict=True):
        assert message_pattern in row.stop_reason


def test_initial_image_is_resized_to_clean_image(run_audit):
    images = [make_image(0, SMALL_MARGIN, (8, 16, 3)), make_image(1, SMALL_MARGIN, (24, 12, 3))]
    assert get_statuses(run_audit(logits, images, goal="targeted", attack=INITIAL_IMAGE_ATTACK)) == ["broken"] * 2


@pytest.mark.parametrize(
    ("access", "expected_query_count"), [("scores", 2), ("label", 2), ("top-2", 4), ("labels-3", 6)]
)
def test_evict_succeeds_once_label_is_unlisted(run_audit, access, expected_query_count):
    results = run_audit(logits, [create_image_with_logits(10, 9, 7, 5, -9, -9)], goal="evict:1", access=access)
    assert get_statuses_and_queries(results) == [("broken", expected_query_count)]


def test_evict_requires_removal_of_all_clean_top_k_labels(run_audit):
    clean_image = create_image_with_logits(3, 2, 1, 1)
    assert get_statuses(run_audit(logits, [clean_image], goal="evict:2")) == ["held"]
    results = run_audit(logits, [clean_image], goal="evict:2", attack="square", budget=300)
    assert not {0, 1} & set(np.argsort(-logits(load_saved_image(results, results.rows[0].file)[None])[0])[:2])


@pytest.mark.parametrize("model", [logits, predict_probabilities])
def test_below_succeeds_once_score_is_under_threshold(run_audit, model):
    # Logit margins of 4 and 3 give probabilities of 0.92 and 0.80.
    results = run_audit(model, make_labeled_images(7, 3, LARGE_MARGIN), goal="below:0.9")
    assert get_statuses_and_queries(results) == [("broken", 4), ("not_applicable", 0), ("held", 20)]


def test_unlisted_label_has_unknown_score_not_zero(run_audit):
    results = run_audit(logits, [create_image_with_logits(10, 9)], goal="below:0.0001", access="top-1")
    assert get_statuses(results) == ["gave_up"]


def test_score_thresholded_list_may_change_length(run_audit):
    def predict_above_threshold(images):
        return [
            {name: score for name, score in response.items() if score > 0.1}
            for response in predict_named_scores(images)
        ]

    assert get_statuses_and_queries(
        run_audit(
            predict_above_threshold,
            [make_image(0), create_image_with_logits(LARGE_MARGIN, LARGE_MARGIN - 1, LARGE_MARGIN - 1)],
            eps="4/255",
        )
    )[0] == ("broken", 4)


@pytest.mark.parametrize(
    ("model", "options", "message_pattern"),
    [
        (logits, {"attack": f"{FADE}:step=50"}, "one step takes 50 queries.*Usable attacks: auto, square"),
        (logits, {"attack": "square", "access": "label"}, "needs scores.*Usable attacks: auto.*rays"),
        (predict_top_names, {"attack": "square"}, "needs scores"),
        (predict_top_names, {"access": "scores"}, "labels without scores"),
        (predict_top_names, {"access": "top-3"}, "labels without scores"),
        (predict_top_names, {"goal": "evict:3"}, "needs 3 labels"),
        (logits, {"goal": "evict:3", "access": "top-1"}, "needs 3 labels"),
        (lambda images: logits(images)[:, :3], {"goal": "evict:3"}, "has 3"),
        (logits, {"goal": "evict:9"}, "has 6"),
        (predict_top_names, {"goal": "below:0.5"}, "needs scores"),
        (logits, {"goal": "below:50"}, "from 0 to 1"),
        (logits, {"goal": "targeted", "target": "6", "attack": "square"}, "no (label|class) '6'"),
        (logits, {"goal": "targeted", "target": "cat", "attack": "square"}, "classes="),
        (logits, {"goal": "targeted", "target": "5", "attack": INITIAL_IMAGE_ATTACK}, "starts="),
        (logits, {"goal": "targeted", "access": "top-2", "attack": "square"}, "target class's score"),
        (logits, {"attack": "bim"}, "gradients"),
        (logits, {"pixels": "float"}, "8-bit images"),
    ],
)
def test_unsupported_audit_is_rejected_before_any_attack_query(run_audit, model, options, message_pattern):
    model, images = RecordingModel(model), [make_image(0), make_image(1)]
    with pytest.raises(UsageError, match=message_pattern):
        run_audit(model, images, **options)
    perturbed_images = [
        sent_image
        for sent_image in model.images
        if not any(np.array_equal(sent_image, clean_image) for clean_image in images)
    ]
    # Besides the clean images, only the preflight's black and white probes were sent.
    assert all(set(np.unique(sent_image)) <= {0, 255} for sent_image in perturbed_images)
    assert model.image_count <= len(images) + 16


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (logits, ["ant"]),
        (logits, [0, 6]),
        (predict_top_names, [0, 1, 2]),
        (predict_top_names, ["Ant", "bee", "cat"]),
        (lambda images: logits(images).argmax(axis=1), ["ant"]),
    ],
)
def test_labels_that_model_never_returns_are_rejected(run_audit, model, labels):
    with pytest.raises(UsageError, match=r"classes=|count from 0|spells it 'ant'"):
        run_audit(model, ([make_image(index) for index in range(len(labels))], labels))


def test_rejected_run_leaves_directory_reusable(run_audit):
    with pytest.raises(UsageError):
        run_audit(logits, make_labeled_images(SMALL_MARGIN), "run", goal="evict:9")
    assert get_statuses(run_audit(logits, make_labeled_images(SMALL_MARGIN), "run")) == ["broken"]


@pytest.mark.parametrize("min_score", [0, 0.5])
@pytest.mark.parametrize("access", [None, "scores"])
def test_single_label_content_filter_is_not_reported_robust_under_top_label_goal(run_audit, min_score, access):
    def predict_nsfw(images):
        return [{"nsfw": score} if score > min_score else {} for score in predict_probabilities(images)[:, 0].tolist()]

    try:
        (row,) = run_audit(predict_nsfw, [make_image(0)], access=access).rows
        status, message = row.status, row.stop_reason
    except UsageError as error:
        status, message = "refused", str(error)
    assert status in ("refused", "gave_up")
    assert "below" in message
