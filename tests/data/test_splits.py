"""Training images are not audited together with held-out images."""

import numpy as np
import pandas as pd
import pytest
from support.image_formats import REFERENCE_IMAGE, save_reference_images

from blindprobe.data.loading import load_samples
from blindprobe.errors import UsageError
from blindprobe.options.data import DataOptions

IMAGES = np.random.default_rng(0).integers(256, size=(3, 5, 6, 3), dtype=np.uint8)
FILE_NAMES = ["a.png", "b.png", "c.png"]
LABELS = ["cat", "dog", "eel"]


def get_labels(images, **options):
    return ["|".join(sample.true_labels) for sample in load_samples(images, options=DataOptions(**options))]


def write_manifest(directory, names=FILE_NAMES, **columns):
    save_reference_images(directory, *names)
    pd.DataFrame({"image": names, **columns}).to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


@pytest.mark.parametrize(
    ("column_name", "cells"),
    [
        ("split", ["train", "test", "val"]),
        ("Usage", ["Training", "PublicTest", "Training"]),
        ("phase", ["TRAIN", "VALIDATION", "unassigned"]),
        ("is_training_image", [1, 0, 1]),
        ("train", [1.0, 0.0, 1.0]),
        ("is_val", ["F", "T", "unknown"]),
        ("isTest", ["no", "yes", "no"]),
    ],
)
def test_split_column_selects_held_out_rows(tmp_path, column_name, cells):
    manifest = write_manifest(tmp_path, label=LABELS, **{column_name: cells})
    columns = {"label": LABELS, column_name: cells}
    np.savez(tmp_path / "arrays.npz", images=IMAGES, **columns)
    data_frame = pd.DataFrame({"path": [str(tmp_path / name) for name in FILE_NAMES], **columns})
    for images in (manifest, tmp_path, tmp_path / "arrays.npz", data_frame):
        assert get_labels(images) == ["dog"]
        assert get_labels(images, split="all") == LABELS


def test_numbered_folds_require_split_option(tmp_path):
    manifest = write_manifest(tmp_path, label=LABELS, kfold=[0, 1, 0])
    with pytest.raises(UsageError, match=r"--split '0'.*--split all"):
        load_samples(manifest)
    assert get_labels(manifest, split="0") == ["cat", "eel"]
    with pytest.raises(UsageError, match="--split '7'"):
        get_labels(manifest, split="7")


def test_split_option_is_rejected_for_data_without_splits(tmp_path):
    with pytest.raises(UsageError, match="--split 'val'"):
        get_labels(write_manifest(tmp_path, label=LABELS), split="val")


def test_split_option_accepts_the_only_split(tmp_path):
    assert get_labels(write_manifest(tmp_path, label=LABELS, split=["val"] * 3), split="val") == LABELS


@pytest.mark.parametrize("cells", [["train"] * 3, ["val", "test", "val"]])
def test_rows_are_kept_unless_training_and_held_out_rows_are_mixed(tmp_path, cells):
    assert get_labels(write_manifest(tmp_path, label=LABELS, split=cells)) == LABELS


@pytest.mark.parametrize("name", ["train", "freight_train", "test tube"])
def test_class_column_with_split_keyword_is_not_split(tmp_path, name):
    assert get_labels(write_manifest(tmp_path, bus=[1, 0, 0], **{name: [0, 1, 1]})) == ["bus", name, name]


def test_class_columns_accept_exponent_notation(tmp_path):
    manifest = write_manifest(tmp_path, cat=["1E+00", "0E+00", "0E+00"], dog=[0, 1, 1])
    assert get_labels(manifest) == ["cat", "dog", "dog"]


def test_split_column_among_class_columns_is_not_a_class(tmp_path):
    assert get_labels(write_manifest(tmp_path, cat=[1, 0, 1], dog=[0, 1, 0], is_val=[0, 1, 1])) == ["dog", "cat"]


def test_paths_from_several_splits_require_split_option(tmp_path):
    manifest = write_manifest(tmp_path, ["train/x/a.png", "val2017/b.png", "train/c.png"], label=LABELS)
    with pytest.raises(UsageError, match="--split val"):
        load_samples(manifest)
    assert get_labels(manifest, split="val") == ["dog"]


def test_split_column_applies_to_class_directories(tmp_path):
    write_manifest(tmp_path, ["cat/a.png", "dog/b.png", "dog/c.png"], split=["train", "test", "train"])
    assert [sample.name for sample in load_samples(tmp_path)] == ["dog/b.png"]


@pytest.mark.parametrize(
    ("directories", "expected_directory"),
    [
        (["training", "evaluation"], "evaluation"),
        (["train_set", "test_set"], "test_set"),
        (["seg_pred", "seg_test", "seg_train"], "seg_test"),
        (["train2017", "val2017"], "val2017"),
        (["train", "test", "extra", "unlabelled"], "test"),
    ],
)
def test_split_directories_are_not_classes(tmp_path, directories, expected_directory):
    save_reference_images(tmp_path, *(f"{directory}/cat/1.png" for directory in directories))
    with pytest.raises(UsageError, match=rf"such as \S+/{expected_directory}$"):
        load_samples(tmp_path)


@pytest.mark.parametrize(
    "classes",
    [["bullet_train", "test_tube"], ["negative_test", "positive_test"], ["invalid", "valid"], ["bus", "train"]],
)
def test_class_directories_can_contain_split_keywords(tmp_path, classes):
    save_reference_images(tmp_path, *(f"{name}/1.png" for name in classes))
    assert get_labels(tmp_path) == classes


def test_split_option_selects_the_arrays_of_an_archive(tmp_path):
    np.savez(tmp_path / "arrays.npz", x_train=IMAGES, y_train=[1] * 3, x_test=IMAGES, y_test=[2] * 3)
    assert get_labels(tmp_path / "arrays.npz", split="train") == ["1"] * 3


def test_label_arrays_of_a_mapping_are_not_splits():
    with pytest.raises(UsageError, match="got dict"):
        load_samples({"x_train": IMAGES, "y_train": np.eye(3), "x_test": IMAGES, "y_test": np.eye(3)})


def create_hugging_face_dataset(**columns):
    import datasets

    return datasets.Dataset.from_dict({"image": [REFERENCE_IMAGE] * 2, **columns})


def test_dataset_dict_accepts_custom_split_names():
    import datasets

    train_split, test_split, extra_split = (create_hugging_face_dataset(label=[index] * 2) for index in range(3))
    assert get_labels(datasets.DatasetDict(train=train_split, extra=extra_split, test=test_split)) == ["1"] * 2
    splits_without_test = datasets.DatasetDict(train=train_split, extra=extra_split)
    with pytest.raises(UsageError, match="--split 'extra'"):
        load_samples(splits_without_test)
    assert get_labels(splits_without_test, split="extra") == ["2"] * 2


def test_hugging_face_split_column_selects_held_out_rows():
    dataset = create_hugging_face_dataset(label=[4, 5], subset=["train", "test"])
    assert get_labels(dataset) == get_labels(dataset.class_encode_column("subset")) == ["5"]


@pytest.mark.parametrize("should_decode", [True, False])
def test_hugging_face_images_load_from_dataset_or_column(should_decode):
    import datasets

    dataset = create_hugging_face_dataset(label=[4, 5]).cast_column("image", datasets.Image(decode=should_decode))
    for images in (dataset, dataset["image"], (dataset["image"], dataset["label"])):
        assert [sample.source.read().tobytes() for sample in load_samples(images)] == [
            REFERENCE_IMAGE.convert("RGB").tobytes()
        ] * 2
