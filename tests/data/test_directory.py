import unicodedata

import pytest
from support.image_formats import REFERENCE_IMAGE, save_reference_images

from blindprobe.data.loading import load_samples
from blindprobe.errors import ImageError, UsageError
from blindprobe.store.run_store import RunStore


def list_names_and_labels(images, notices=None):
    return [
        (sample.name, *sample.true_labels)
        for sample in load_samples(images, [].append if notices is None else notices.append)
    ]


def test_class_directories_define_labels_and_equal_stems_stay_distinct(tmp_path):
    save_reference_images(tmp_path, "dog/1.jpg", "cat/1.png", "cat/1.jpg", "cat/kittens/2.JPG", "loose.Png")
    assert list_names_and_labels(tmp_path) == [
        ("cat/1.jpg", "cat"),
        ("cat/1.png", "cat"),
        ("cat/kittens/2.JPG", "cat"),
        ("dog/1.jpg", "dog"),
        ("loose.Png",),
    ]


def test_system_files_are_ignored(tmp_path):
    system_files = [".DS_Store", "cat/._1.jpg", "__MACOSX/cat/1.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/1.png"]
    save_reference_images(tmp_path, "cat/1.jpg", *system_files)
    notices = []
    assert list_names_and_labels(tmp_path, notices) == [("cat/1.jpg", "cat")]
    assert notices == []


def test_non_images_are_reported_and_image_without_suffix_is_loaded(tmp_path):
    save_reference_images(tmp_path, "download")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "labels.csv").write_text("image,label")
    notices = []
    assert list_names_and_labels(tmp_path, notices) == [("download",)]
    assert notices == ["Skipped, as they are not images: labels.csv, notes.txt."]


def test_unreadable_images_fail_individually(tmp_path):
    save_reference_images(tmp_path, "good.png")
    (tmp_path / "raw.NEF").write_bytes(b"raw")
    (tmp_path / "link.png").symlink_to("gone.png")
    readable_sample, *unreadable_samples = load_samples(tmp_path)
    assert readable_sample.source.read().size == REFERENCE_IMAGE.size
    assert len(unreadable_samples) == 2
    for sample in unreadable_samples:
        with pytest.raises(ImageError):
            sample.source.read()


def test_symlinks_are_followed_without_cycles(tmp_path):
    save_reference_images(tmp_path, "elsewhere/1.png", "set/dog/1.png")
    (tmp_path / "set/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/dog/up").symlink_to(tmp_path / "set")
    assert list_names_and_labels(tmp_path / "set") == [("cat/1.png", "cat"), ("dog/1.png", "dog")]


def test_nested_run_directory_is_ignored(tmp_path):
    save_reference_images(tmp_path, "1.png")
    with RunStore(tmp_path / "run", write=True):
        save_reference_images(tmp_path, "run/clean/1.png")
    assert list_names_and_labels(tmp_path) == [("1.png",)]


def test_nfd_directory_name_is_normalized_to_nfc(tmp_path):
    save_reference_images(tmp_path, unicodedata.normalize("NFD", "crème brûlée/1.png"))
    assert load_samples(tmp_path)[0].true_labels == ("crème brûlée",)


def test_non_utf8_file_name_is_escaped_and_readable(tmp_path):
    save_reference_images(tmp_path, "caf\udce9.png")
    (sample,) = load_samples(tmp_path)
    assert sample.name == r"caf\xe9.png"
    assert sample.source.read().size == REFERENCE_IMAGE.size


def test_split_directories_are_rejected(tmp_path):
    save_reference_images(tmp_path, "train/cat/1.png", "val/cat/1.png")
    with pytest.raises(UsageError, match="splits of a dataset"):
        load_samples(tmp_path)


def test_single_file_is_readable_after_chdir(tmp_path, monkeypatch):
    save_reference_images(tmp_path, "a/1.png")
    monkeypatch.chdir(tmp_path)
    (sample,) = load_samples("a/1.png")
    monkeypatch.chdir("a")
    assert (sample.name, sample.source.read().size) == ("a/1.png", REFERENCE_IMAGE.size)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("gone", "no such file"), ("", "no such file"), (".", "no images"), ("set.xlsx", "save the sheet as CSV")],
)
def test_path_without_images_is_rejected(tmp_path, monkeypatch, name, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set.xlsx").write_bytes(b"PK")
    with pytest.raises(UsageError, match=expected_message):
        load_samples(name)
