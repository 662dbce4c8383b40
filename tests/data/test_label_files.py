"""The victim's predictions serve as labels only if no file beside the images may contain labels or a split."""

import json
from pathlib import Path

import pytest
from support.image_formats import save_reference_images

from blindprobe.data.label_files import UnreadLabelsError
from blindprobe.data.loading import load_initial_images, load_samples
from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.options.data import DataOptions

COCO_ANNOTATIONS = {"images": [{"id": 1, "file_name": "first.png"}], "annotations": [{"image_id": 1, "category_id": 2}]}
ANNOTATION_FILES = {
    "first.xml": "<annotation><object><name>cat</name></object></annotation>",
    "second.txt": "0 0.5 0.5 0.2 0.2",
    "first.png.json": '{"tags": ["cat"]}',
    "first.xmp": "<dc:subject>cat</dc:subject>",
    "ann/first.yaml": "class: cat",
    "answers": "cat\ndog\n",
    "y.npy": "\x93NUMPY",
    "export.sqlite": "SQLite format 3",
    "labels.py": "LABELS = [0, 1]",
    "license_plates.txt": "AB123\nCD456\n",
    "notes.md": "first.png is a cat",
    "instances.json": json.dumps(COCO_ANNOTATIONS),
    "attributes.json": json.dumps({"first.png": {"class": "cat"}, "second.png": {"class": "dog"}}),
    "tasks.json": json.dumps([{"image": "first.png", "label": [{"x": 3, "labels": ["cat"]}]}]),
    "subset.txt": "second.png\n",
}


@pytest.fixture(autouse=True)
def create_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_reference_images(tmp_path, "project/scans/first.png", "project/scans/second.png")


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def get_labels(images, **options):
    return [sample.true_labels for sample in load_samples(images, options=AuditOptions(**options))]


@pytest.mark.parametrize("name", ANNOTATION_FILES)
@pytest.mark.parametrize("is_absolute", [False, True])
def test_unknown_file_is_rejected_unless_labels_are_disabled(name, is_absolute):
    directory = Path("project/scans").absolute() if is_absolute else Path("project/scans")
    write_file(directory / name, ANNOTATION_FILES[name])
    with pytest.raises(UnreadLabelsError, match=r"columns image and label.*--label-column none") as exception_info:
        load_samples(directory)
    assert Path(name).name in str(exception_info.value)
    assert get_labels(directory, label_column="none") == [(), ()]


def test_files_without_labels_are_ignored():
    documentation_files = [
        "README",
        "README.dataset.txt",
        "readme_first.md",
        "LICENSE-2.0",
        "licence.txt",
        "CREDITS.txt",
    ]
    for name in [*documentation_files, ".labels.csv", "SHA256SUMS", "model.py", "model.onnx", "clip.MOV"]:
        write_file(f"project/scans/{name}", "first.png by A. Author")
    write_file("project/scans/output.txt", "")
    write_file("project/scans/metadata.csv", "file_name,author\nfirst.png,A\nsecond.png,B")
    write_file("project/scans/sweep/sweep.json", "{}")
    assert get_labels("project/scans") == [(), ()]


def test_file_named_by_an_option_is_ignored():
    write_file("project/scans/names.txt", "cat\ndog\n")
    with pytest.raises(UnreadLabelsError):
        load_samples("project/scans")
    assert get_labels("project/scans", classes="project/../project/scans/names.txt") == [(), ()]


def test_single_image_is_rejected_only_for_its_sidecar_file():
    write_file("project/scans/first.cls", "3")
    with pytest.raises(UnreadLabelsError):
        load_samples("project/scans/first.png")
    assert get_labels("project/scans/second.png") == [()]


@pytest.mark.parametrize(
    ("directory", "name", "content"),
    [
        ("images", "labels/first.txt", "0 0.5 0.5 0.2 0.2"),
        ("val2017", "annotations/instances.json", "{}"),
        ("scans", "scans.csv", "id,label\nfirst,cat"),
        ("scans", "my_labels.csv", "image,label\nscans/first.png,cat"),
    ],
)
def test_annotations_in_parent_directory_are_rejected(directory, name, content):
    images = Path("project/scans").rename(f"project/{directory}")
    write_file(f"project/{name}", content)
    with pytest.raises(UnreadLabelsError):
        load_samples(images)


def test_unrelated_files_in_the_parent_directory_are_ignored():
    images = Path("project/scans").rename("project/images")
    for name in ["images.zip", "imagenet_labels.txt", "split_data.py", "config.yaml", "label_tool/main.js"]:
        write_file(f"project/{name}", "content")
    assert get_labels(images) == [(), ()]


def test_initial_images_require_no_labels():
    write_file("project/scans/first.xml", "<annotation/>")
    assert len(load_initial_images(Path("project/scans"), DataOptions()).samples) == 2


def test_nested_annotations_are_not_read_as_a_manifest():
    write_file("project/scans/attributes.json", ANNOTATION_FILES["attributes.json"])
    with pytest.raises(UsageError, match="columns image and label"):
        load_samples("project/scans/attributes.json")
