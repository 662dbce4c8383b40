"""Multi-hot labels and negative examples."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, log_softmax, softmax

import blindprobe
from blindprobe.errors import UsageError

CLASSES = ["smoke", "fire", "person"]
# The model predicts smoke and fire for the first color, person for the second, and no label for the third.
COLORS = [(230, 230, 20), (20, 20, 230), (20, 20, 20)]
IMAGES = np.stack([np.full((8, 8, 3), color, np.uint8) for color in COLORS])
MULTI_HOT_LABELS = [[1, 1, 0], [0, 0, 1], [0, 0, 1]]


def predict_logits(images):
    return (images.mean(axis=(1, 2)) - 128) / 20


@pytest.fixture
def get_statuses(tmp_path):
    def run_audit(images, model=predict_logits, **options):
        results = blindprobe.audit(model, images, tmp_path / "run", attack="square", budget=3, surrogates=[], **options)
        return [row.status for row in sorted(results.rows, key=lambda row: row.image)]

    return run_audit


def write_manifest(directory, name, lines):
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(directory / f"{index}.png")
    (directory / name).write_text("\n".join(lines))
    return directory / name


@pytest.mark.parametrize("label_format", ["vectors", "columns", "lists", "word"])
def test_negative_example_with_predicted_label_is_misclassified(get_statuses, tmp_path, label_format):
    if label_format == "vectors":
        images = IMAGES, [[1, 1, 0], [0, 0, 0], [0, 0, 0]]
    elif label_format == "columns":
        images = write_manifest(tmp_path, "rows.csv", ["id,smoke,fire,person", "0,1,1,0", "1,0,0,0", "2,0,0,0"])
    elif label_format == "lists":
        records = [{"image": f"{index}.png", "labels": labels} for index, labels in enumerate([["fire"], [], []])]
        images = write_manifest(tmp_path, "rows.jsonl", map(json.dumps, records))
    else:
        images = IMAGES, ["fire", "Normal", "safe"]
    assert get_statuses(images, classes=CLASSES, threshold=0.5) == ["held", "already_wrong", "held"]


def test_blank_row_is_unlabeled_and_not_negative(get_statuses, tmp_path):
    manifest = write_manifest(tmp_path, "rows.csv", ["id,smoke,fire,person", "0,1,1,0", "1,,,", "2,0,0,1"])
    assert get_statuses(manifest, classes=CLASSES, threshold=0.5) == ["held", "held", "already_wrong"]


def test_malformed_class_column_cell_is_reported(get_statuses, tmp_path):
    manifest = write_manifest(tmp_path, "rows.csv", ["id,smoke,fire", "0,1,1", "1,0,-1", "2,0,0"])
    with pytest.raises(UsageError, match="'fire' is '-1' on line 3"):
        get_statuses(manifest)


def test_all_zero_vector_is_unlabeled_for_multiclass_model(get_statuses):
    assert get_statuses((IMAGES[:2], [[0, 0, 1], [0, 0, 0]])) == ["already_wrong", "held"]


def test_negative_label_is_rejected_for_multiclass_model(get_statuses):
    with pytest.raises(UsageError, match="no class 'safe'"):
        get_statuses((IMAGES, ["fire", "person", "safe"]), classes=CLASSES)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (MULTI_HOT_LABELS, {}),
        *((MULTI_HOT_LABELS, {"limit": 1, "seed": seed}) for seed in range(3)),
        ([["smoke", "person"], ["person"], ["fire"]], {"classes": CLASSES}),
        (["smoke|fire", "person", "person"], {"classes": CLASSES}),
    ],
)
def test_logits_with_several_true_labels_require_goal_or_threshold(get_statuses, labels, options):
    with pytest.raises(UsageError, match=r"--threshold.*--goal untargeted"):
        get_statuses((IMAGES, labels), **options)


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (np.positive, {"goal": "untargeted"}),
        (lambda logits: softmax(logits, axis=1), {}),
        (lambda logits: log_softmax(logits, axis=1), {}),
        (expit, {"threshold": 0.5}),
    ],
)
def test_multi_hot_labels_are_accepted_if_output_kind_is_known(get_statuses, activation, options):
    def predict_scores(images):
        return activation(predict_logits(images))

    assert get_statuses((IMAGES[:2], MULTI_HOT_LABELS[:2]), predict_scores, **options) == ["held", "held"]


def test_alternative_labels_of_multiclass_model_require_no_option(get_statuses):
    assert get_statuses((IMAGES[:2], ["0|2", "1|2"]))[1] == "held"
