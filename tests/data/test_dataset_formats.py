"""Common formats of published datasets. Each either loads with its true labels, or raises a specific error."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.image_formats import REFERENCE_IMAGE, save_reference_images

from blindprobe.data.loading import load_dataset, load_samples
from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.options.data import DataOptions

FILE_STEMS = ["007", "my cat", "b.2"]
LABELS = ["photo", "hot dog", "photo"]
IMAGES = np.random.default_rng(0).integers(256, size=(3, 5, 6, 3), dtype=np.uint8)


def format_table(header, row_template):
    return "\n".join(
        [header, *(row_template.format(stem, label) for stem, label in zip(FILE_STEMS, LABELS, strict=True))]
    )


MANIFESTS = {
    "metadata.csv": format_table("file_name,label", "{}.JPG,{}"),
    "metadata.jsonl": format_table("", '{{"file_name": "{}.JPG", "label": "{}", "width": 48}}'),
    "list.json": json.dumps(
        [{"path": f"{stem}.JPG", "class": label} for stem, label in zip(FILE_STEMS, LABELS, strict=True)]
    ),
    "mapping.json": json.dumps({f"{stem}.JPG": label for stem, label in zip(FILE_STEMS, LABELS, strict=True)}),
    "ids.csv": format_table("ImageId;Category", "{};{}"),
    "id and file.csv": format_table("id,File Name,labels", "x,{}.JPG,{}"),
    "unusual header.csv": format_table("Scans of May\nscan,label", "{}.JPG,{}"),
    "no header.csv": format_table("", "{}.JPG,{}"),
    "no header or suffix.tsv": format_table("", "{}\t{}"),
    "label first.csv": format_table("", "{1},{0}.JPG"),
    "titled.csv": format_table("Validation set,", "{}.JPG,{}"),
    "spaces.txt": format_table("", "{}.JPG  {}"),
    "spaces and header.txt": format_table("image label", "{}.JPG {}"),
    "_classes.csv": "filename, Unlabeled, hot dog, photo\n007.JPG, 0, 0, 1\nmy cat.JPG, 0, 1, 0\nb.2.JPG, 0, 0, 1",
    "floats.csv": "image,hot dog,photo,url\n007,0.0,1.0,x\nmy cat,1.0,0.0,y\nb.2,0.0,1.0,z",
    "booleans.csv": "image;hot dog;photo\n007;FALSE;TRUE\nmy cat;TRUE;FALSE\nb.2;FALSE;TRUE",
}


@pytest.fixture
def image_directory(tmp_path):
    save_reference_images(tmp_path, *(f"{stem}.JPG" for stem in FILE_STEMS))
    return tmp_path


def load_labels(images, notices=None, **options):
    samples = load_samples(images, [].append if notices is None else notices.append, DataOptions(**options))
    return ["|".join(sample.true_labels) for sample in samples]


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifest_labels_load_from_file_or_directory(image_directory, name):
    (image_directory / name).write_text(MANIFESTS[name])
    assert load_labels(image_directory / name) == LABELS
    assert [sample.source.read().size for sample in load_samples(image_directory / name)] == [REFERENCE_IMAGE.size] * 3
    notices = []
    assert load_labels(image_directory, notices) == LABELS
    assert name in notices[0]
    assert load_labels(image_directory, label_column="none") == [""] * 3


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (format_table("image,Verdict", "{}.JPG,{}"), "Verdict"),
        (format_table("id,breed,age", "{},{},3"), "breed"),
        (format_table("image,class_name,class_id", "{}.JPG,{},4"), "class_name"),
        (format_table("image,kind,blurry,indoors", "{}.JPG,{},0,1"), "kind"),
        (format_table("", "{}.JPG,{},4"), "2"),
    ],
)
def test_ambiguous_label_column_requires_option(image_directory, text, column):
    (image_directory / "set.csv").write_text(text)
    for images in (image_directory / "set.csv", image_directory):
        with pytest.raises(UsageError, match=f"--label-column '?{column}"):
            load_samples(images)
        assert load_labels(images, label_column=column.lower()) == LABELS
        assert load_labels(images, label_column="none") == [""] * 3
    with pytest.raises(UsageError, match=f"no column 'other', only '{column}'"):
        load_labels(image_directory / "set.csv", label_column="other")


def test_label_column_option_selects_class_columns(image_directory):
    (image_directory / "set.csv").write_text("image,age,ill,well\n007,61,1,0\nb.2,33,1,1\nmy cat,5,0,0")
    with pytest.raises(UsageError, match="--label-column 'ill,well'"):
        load_samples(image_directory / "set.csv")
    notices = []
    assert load_labels(image_directory / "set.csv", notices, label_column="well, ill") == ["ill", "well|ill", ""]
    assert "1 of the 3 images have no label" in notices[-1]
    with pytest.raises(UsageError, match="'age' is '61' on line 2"):
        load_labels(image_directory / "set.csv", label_column="age,ill")


def test_row_index_column_is_not_used_as_label(image_directory):
    (image_directory / "set.csv").write_text("1,007.JPG\n2,b.2.JPG")
    with pytest.raises(UsageError, match="--label-column 1"):
        load_samples(image_directory / "set.csv")


@pytest.mark.parametrize(
    ("values", "expected_labels"),
    [([[0, 1], [1, 0]], ["1", "0"]), ([[0, 1], [2]], ["0|1", "2"]), ([True, None], ["1", ""]), ([2.0, 0], ["2", "0"])],
)
def test_json_label_values_are_parsed(image_directory, values, expected_labels):
    records = [json.dumps({"image": stem, "labels": value}) for stem, value in zip(FILE_STEMS, values, strict=False)]
    (image_directory / "set.jsonl").write_text("\n".join(records))
    assert load_labels(image_directory / "set.jsonl") == expected_labels


def test_images_are_located_in_sibling_directory(tmp_path):
    save_reference_images(tmp_path, "train_images/1.png", "train_images/2.png", "test_images/1.png")
    (tmp_path / "train.csv").write_text("id,label\n1,a\n2,b")
    assert [sample.source.read.args[0].parent.name for sample in load_samples(tmp_path / "train.csv")] == [
        "train_images"
    ] * 2
    (tmp_path / "train.csv").rename(tmp_path / "answers.csv")
    with pytest.raises(UsageError, match=r"1 may be test_images/1\.png or train_images/1\.png"):
        load_samples(tmp_path / "answers.csv")


def test_images_subdirectory_is_not_class(tmp_path):
    save_reference_images(tmp_path, "images/1.png", "images/2.png", "images/3.png")
    (tmp_path / "labels.csv").write_text("filename,label\n1.png,a\n2.png,b")
    notices = []
    assert load_labels(tmp_path, notices) == ["a", "b"]
    assert notices[-1] == "Skipped, as labels.csv does not list them: 1 image."


def test_class_directories_apply_unless_manifest_contradicts_them(tmp_path):
    save_reference_images(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    (tmp_path / "metadata.csv").write_text("file_name,caption\na/1.png,A grey field")
    assert load_labels(tmp_path) == ["a", "a", "b"]
    (tmp_path / "metadata.csv").unlink()
    (tmp_path / "part.csv").write_text("image,label\na/1.png,0\na/2.png,0")
    assert load_labels(tmp_path) == ["a", "a", "b"]
    (tmp_path / "part.csv").write_text("image,label\na/1.png,0\na/2.png,1")
    with pytest.raises(UsageError, match="may not be classes"):
        load_samples(tmp_path)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"truth.xlsx": b"PK"}, r"truth\.xlsx may contain the true labels"),
        ({"labels.txt": b"cat\ndog\ncat\n"}, r"labels\.txt may contain the true labels"),
        ({f"{stem}.cls": b"1" for stem in FILE_STEMS}, r"007\.cls.* may contain the true labels"),
        ({"set.csv": MANIFESTS["metadata.csv"].encode("utf-16")}, "save it as UTF-8"),
        ({"a.csv": b"id,label\n007,1", "b.csv": b"id,label\n007,2"}, r"several files.*a\.csv.*b\.csv"),
    ],
)
def test_directory_with_unreadable_labels_is_rejected(image_directory, files, expected_message):
    for name, content in files.items():
        (image_directory / name).write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        load_samples(image_directory)
    assert load_labels(image_directory, label_column="none") == [""] * 3


def test_class_list_and_readme_are_not_label_files(image_directory):
    (image_directory / "labels.txt").write_text("007 cat\n008 dog\n009 eel")
    (image_directory / "README.txt").write_text("There are 007 classes.")
    options = AuditOptions(classes=str(image_directory / "labels.txt"))
    assert [sample.true_labels for sample in load_samples(image_directory, options=options)] == [()] * 3
    with pytest.raises(UsageError, match="no labels under that name"):
        load_samples(image_directory, options=replace(options, label_column="breed"))


def test_split_directory_error_suggests_held_out_split(tmp_path):
    save_reference_images(tmp_path, "train/1.png", "valid/2.png")
    (tmp_path / "train/_classes.csv").write_text("filename,a,b\n1.png,0,1")
    with pytest.raises(UsageError, match=r"such as \S+valid$"):
        load_samples(tmp_path)


@pytest.mark.parametrize(
    ("image_key_template", "label_key_template"),
    [("{}_images", "{}_labels"), ("X_{}", "Y_{}"), ("{}X", "{}Y"), ("x{}", "y{}")],
)
def test_archive_with_splits_loads_test_split(tmp_path, image_key_template, label_key_template):
    arrays = {}
    for index, split in enumerate(["train", "test", "val"]):
        arrays |= {
            image_key_template.format(split): IMAGES // (index + 1),
            label_key_template.format(split): np.full((3, 1), index),
        }
    np.savez(tmp_path / "set.npz", **arrays)
    notices = []
    assert load_labels(tmp_path / "set.npz", notices) == ["1"] * 3
    assert notices == ["set.npz contains the splits test, val, train. The test split is audited."]
    assert np.array_equal(load_samples(tmp_path / "set.npz")[0].source.read(), IMAGES[0] // 2)


def test_labeled_split_is_preferred_to_unlabeled_split(tmp_path):
    np.savez(tmp_path / "set.npz", x_test=IMAGES, x_val=IMAGES, y_val=[4, 5, 6])
    assert load_labels(tmp_path / "set.npz") == ["4", "5", "6"]
    assert load_labels({"test": IMAGES, "validation": (IMAGES, [4, 5, 6])}) == ["4", "5", "6"]


def test_archive_loads_class_names_and_custom_label_key(tmp_path):
    np.savez(tmp_path / "set.npz", data=IMAGES, grade=[1, 0, 1], ids=[7, 8, 9], class_names=["bad", "good"])
    dataset = load_dataset(tmp_path / "set.npz", print, DataOptions(label_column="grade"))
    assert ([sample.true_labels for sample in dataset.samples], dataset.class_names) == (
        [("1",), ("0",), ("1",)],
        ("bad", "good"),
    )


@pytest.mark.parametrize("labels", [[[0, 1], [0, 0], [1, 0]], [1, np.nan, 0], [1, None, 0]])
def test_individual_label_can_be_missing(labels):
    assert load_labels((IMAGES, labels)) == ["1", "", "0"]


def test_ambiguous_item_key_requires_label_column(image_directory):
    items = [{"img": image, "target": index, "id": 9} for index, image in enumerate(IMAGES)]
    data_frame = pd.DataFrame(
        {"path": [str(image_directory / f"{stem}.JPG") for stem in FILE_STEMS], "target": range(3)}, index=[5, 3, 1]
    )
    for images in (items, data_frame):
        with pytest.raises(UsageError, match="--label-column 'target'"):
            load_samples(images)
        assert load_labels(images, label_column="target") == ["0", "1", "2"]


def test_12_bit_array_requires_bit_depth():
    images = np.full((1, 4, 4, 3), 1365, np.int32)
    with pytest.raises(UsageError, match="--bit-depth 12"):
        load_samples(images)
    assert load_samples(images, options=DataOptions(bit_depth=12))[0].source.read().getpixel((0, 0)) == (85, 85, 85)


def test_torchvision_dataset_and_subset_provide_class_names(tmp_path):
    import torch
    from torchvision.datasets import ImageFolder

    save_reference_images(tmp_path, "dog/1.png", "cat/1.png")
    full_dataset = ImageFolder(tmp_path)
    for images in (full_dataset, torch.utils.data.Subset(full_dataset, [1])):
        assert load_dataset(images, print, DataOptions()).class_names == ("cat", "dog")
    transformed_dataset = ImageFolder(tmp_path, target_transform=lambda label: 1 - label)
    assert load_dataset(transformed_dataset, print, DataOptions()).class_names == ()


def test_hugging_face_dataset_provides_labels_and_class_names():
    import datasets

    def create_dataset(**columns):
        class_label, class_label_list = (
            datasets.ClassLabel(names=["a", "b", "c"]),
            datasets.List(datasets.ClassLabel(names=["a", "b"])),
        )
        features = {name: class_label_list if name == "tags" else class_label for name in columns} | {
            "img": datasets.Image()
        }
        return datasets.Dataset.from_dict({"img": [REFERENCE_IMAGE] * 2, **columns}, datasets.Features(features))

    splits = datasets.DatasetDict(test=create_dataset(kind=[-1, -1]), validation=create_dataset(kind=[2, 0]))
    dataset = load_dataset(splits, print, DataOptions())
    assert ([sample.true_labels for sample in dataset.samples], dataset.class_names) == (
        [("2",), ("0",)],
        ("a", "b", "c"),
    )
    assert dataset.samples[0].source.read().size == REFERENCE_IMAGE.size
    assert load_labels(create_dataset(tags=[[0, 1], [1]])) == ["0|1", "1"]
    two_label_dataset = create_dataset(fine_label=[1, 2], coarse_label=[0, 0])
    with pytest.raises(UsageError, match="'fine_label', 'coarse_label'"):
        load_samples(two_label_dataset)
    assert load_labels(two_label_dataset.with_format("numpy"), label_column="fine_label") == ["1", "2"]
