"""How an audit matches a dataset's labels and class names with the victim's."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import blindprobe
from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

CHANNEL_BY_CLASS = {"blue": 2, "green": 1, "red": 0}
FAST_OPTIONS = {"attack": "square", "budget": 2, "surrogates": []}


def create_tinted_image(channel):
    image = np.full((8, 8, 3), 60, np.uint8)
    image[..., channel] = 200
    return image


def predict_rgb_means(images):
    return images.mean(axis=(1, 2))


def predict_bgr_means(images):
    return predict_rgb_means(images)[:, ::-1]


@pytest.fixture
def dataset_directory(tmp_path):
    for name, channel in CHANNEL_BY_CLASS.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(create_tinted_image(channel)).save(tmp_path / "data" / name / "1.png")
    return tmp_path / "data"


@pytest.fixture
def run_audit(tmp_path):
    return lambda victim, images, **options: blindprobe.audit(
        victim, images, tmp_path / "run", **FAST_OPTIONS | options
    )


def get_labels_and_predictions(results):
    return [(row.label, row.clean_label) for row in sorted(results.rows, key=lambda row: row.image)]


CORRECT_LABEL_PAIRS = [(name, name) for name in CHANNEL_BY_CLASS]


def test_victim_without_class_names_uses_dataset_names(run_audit, dataset_directory):
    results = run_audit(predict_bgr_means, torchvision.datasets.ImageFolder(dataset_directory))
    assert get_labels_and_predictions(results) == CORRECT_LABEL_PAIRS


def test_victim_with_class_names_is_matched_by_name(run_audit, dataset_directory):
    results = run_audit(
        predict_rgb_means, torchvision.datasets.ImageFolder(dataset_directory), classes=["red", "green", "blue"]
    )
    assert get_labels_and_predictions(results) == CORRECT_LABEL_PAIRS


def test_different_class_names_match_by_index_unless_contradictory(run_audit, dataset_directory):
    dataset = torchvision.datasets.ImageFolder(dataset_directory)
    with pytest.raises(UsageError, match="class 0 is 'blue', which is the model's class 2"):
        run_audit(predict_rgb_means, dataset, classes=["rot", "green", "blue"])
    results = run_audit(predict_bgr_means, dataset, classes=["blau", "green", "rot"])
    assert get_labels_and_predictions(results) == [("blau", "blau"), ("green", "green"), ("rot", "rot")]


def test_label_missing_from_dataset_is_valid_prediction(run_audit, dataset_directory):
    def predict_color_names(images):
        return [["red", "green", "violet"][index] for index in predict_rgb_means(images).argmax(1)]

    results = run_audit(predict_color_names, torchvision.datasets.ImageFolder(dataset_directory), attack="auto")
    assert get_labels_and_predictions(results) == [("blue", "violet"), *CORRECT_LABEL_PAIRS[1:]]


def test_torchvision_checkpoint_uses_class_directory_names(run_audit, dataset_directory, tmp_path):
    state_dict = torchvision.models.squeezenet1_1(num_classes=3).state_dict()
    state_dict["classifier.1.bias"] = torch.tensor([0.0, 0.0, 99.0])
    torch.save(state_dict, tmp_path / "best.pt")
    results = run_audit(
        "torchvision:squeezenet1_1", dataset_directory, weights=tmp_path / "best.pt", size=32, attack="bim"
    )
    assert get_labels_and_predictions(results) == [(name, "red") for name in CHANNEL_BY_CLASS]


@pytest.mark.parametrize("name", ["set.csv", "set.npz"])
def test_true_labels_in_target_column_require_label_column(run_audit, dataset_directory, name):
    (dataset_directory / "set.csv").write_text("image,target\nred/1.png,0\nblue/1.png,1")
    np.savez(dataset_directory / "set.npz", data=[create_tinted_image(0), create_tinted_image(2)], targets=[0, 1])
    with pytest.raises(UsageError, match=r"label.column.'?target"):
        run_audit(predict_rgb_means, dataset_directory / name)
    results = run_audit(predict_rgb_means, dataset_directory / name, label_column="target")
    assert sorted(get_labels_and_predictions(results)) == [("0", "0"), ("1", "2")]


@pytest.mark.parametrize("classes", [None, ["red", "green", "blue"]])
def test_one_based_labels_are_diagnosed(run_audit, classes):
    channels = np.array([0, 1, 0, 1, 0, 2])
    images = np.stack([create_tinted_image(channel) for channel in channels])
    with pytest.raises(UsageError, match="count from 1"):
        run_audit(predict_rgb_means, (images, channels + 1), classes=classes)
    results = run_audit(predict_rgb_means, (images[:5], channels[:5] + 1), classes=classes)
    assert "labels count from 1" in results.verdict


def test_other_label_mismatch_is_not_diagnosed_as_one_based(run_audit):
    assert "count from 1" not in run_audit(predict_rgb_means, (np.stack([create_tinted_image(0)] * 5), [2] * 5)).verdict
