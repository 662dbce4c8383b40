import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support.image_formats import save_reference_images

from blindprobe.data.loading import load_samples
from blindprobe.errors import ImageError, UsageError

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), np.uint8)
FLOAT_IMAGES = IMAGES.astype(np.float32) / 255
PIL_IMAGES = [Image.fromarray(image) for image in IMAGES]


def read_pixels(samples):
    return np.array([sample.source.read() for sample in samples])


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        FLOAT_IMAGES,
        FLOAT_IMAGES.transpose(0, 3, 1, 2),
        IMAGES.astype(int),
        IMAGES * np.uint16(257),
        list(IMAGES),
        tuple(IMAGES),
        PIL_IMAGES,
        tuple(PIL_IMAGES),
    ],
)
def test_images_load_from_any_dtype_and_channel_order(images):
    samples = load_samples(images)
    assert [(sample.name, sample.true_labels) for sample in samples] == [("0", ()), ("1", ())]
    assert np.array_equal(read_pixels(samples), IMAGES)


@pytest.mark.parametrize("image", [IMAGES[0], PIL_IMAGES[0], IMAGES[0, ..., 0], IMAGES[0, ..., :1]])
def test_single_image_loads_with_or_without_label(image):
    assert np.array_equal(read_pixels(load_samples(image))[..., 0], IMAGES[:1, ..., 0])
    assert [sample.true_labels for sample in load_samples((image, "cat"))] == [("cat",)]


def test_grayscale_batch_loads_as_rgb():
    assert np.array_equal(read_pixels(load_samples(IMAGES[..., 0]))[..., 2], IMAGES[..., 0])


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0],
        np.array([2.0, 0.0]),
        np.array([[2], [0]]),
        np.eye(3)[[2, 0]],
        [[0, 0, 1], [1, 0, 0]],
        ["2", "0"],
        np.array([b"2", b"0"]),
    ],
)
def test_index_one_hot_and_text_labels_are_equivalent(labels):
    for value in (IMAGES, labels), [IMAGES, labels], list(zip(PIL_IMAGES, labels, strict=True)):
        assert [sample.true_labels for sample in load_samples(value)] == [("2",), ("0",)]


def test_image_accepts_several_labels():
    assert [sample.true_labels for sample in load_samples((IMAGES, ["a|b", ["c", "d"]]))] == [("a", "b"), ("c", "d")]


def test_path_samples_are_named_by_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_reference_images(tmp_path, "a.png", "b.png")
    assert [sample.name for sample in load_samples(("b.png", "a.png"))] == ["b.png", "a.png"]
    assert [sample.true_labels for sample in load_samples((["a.png", "b.png"], ["x", "y"]))] == [("x",), ("y",)]
    assert len(read_pixels(load_samples(tmp_path.glob("*.png")))) == 2


def test_rounding_error_outside_pixel_range_is_tolerated():
    image = np.array([[-3e-8, 1 + 1e-7]])
    assert read_pixels(load_samples(image))[0, 0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        ((FLOAT_IMAGES - 0.45) / 0.22, "already normalised"),
        (FLOAT_IMAGES * 255, "divide by 255"),
        (IMAGES.astype(int) * 2, r"in \[0, 255\]"),
        (np.zeros((5, 784)).reshape(-1), "expected an image"),
        (np.zeros((2, 6, 7, 5)), r"got \(6, 7, 5\)"),
        (np.zeros((3, 8, 8)), "one colour image or three grey"),
        ((IMAGES, [1]), "2 images but 1 labels"),
        ((IMAGES, [[0.2, 0.8], [0.5, 0.5]]), "one-hot"),
        ((IMAGES, [0.5, 1]), "one-hot"),
        (["a.png", "a.png"], r"a\.png twice"),
        ([], "no images"),
        (None, "got NoneType"),
        ({"a": IMAGES}, "got dict"),
    ],
)
def test_invalid_input_raises_specific_error(images, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_samples(images)


def test_nan_or_raising_item_fails_individually():
    class FaultyDataset:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"image": [FLOAT_IMAGES[0], FLOAT_IMAGES[1] * np.nan][index], "label": index}

    valid_sample, nan_sample, raising_sample = load_samples(FaultyDataset())
    assert np.array_equal(valid_sample.source.read(), IMAGES[0])
    for sample, expected_message in (nan_sample, "NaN"), (raising_sample, "IndexError"):
        with pytest.raises(ImageError, match=expected_message):
            sample.source.read()


def test_torch_datasets_load_images_and_labels(tmp_path):
    import torch
    from torchvision import datasets, transforms

    tensor_dataset = torch.utils.data.TensorDataset(
        torch.tensor(FLOAT_IMAGES).permute(0, 3, 1, 2), torch.tensor([4, 1])
    )
    assert np.array_equal(read_pixels(load_samples(tensor_dataset)), IMAGES)
    assert [sample.true_labels for sample in load_samples(tensor_dataset)] == [("4",), ("1",)]
    assert np.array_equal(read_pixels(load_samples(tensor_dataset[0][0])), IMAGES[:1])
    with pytest.raises(UsageError, match=r"pass its \.dataset"):
        load_samples(torch.utils.data.DataLoader(tensor_dataset))

    save_reference_images(tmp_path, "cat/1.png", "cat/2.png", "dog/1.png")
    decode_calls = []
    image_dataset = datasets.ImageFolder(tmp_path, lambda image: decode_calls.append(1) or image)
    assert [sample.true_labels for sample in load_samples(image_dataset)] == [("0",), ("0",), ("1",)]
    assert len(decode_calls) == 1
    shifted_dataset = datasets.ImageFolder(tmp_path, target_transform=lambda label: label + 5)
    assert [sample.true_labels for sample in load_samples(shifted_dataset)] == [("5",), ("5",), ("6",)]
    normalization_transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(UsageError, match="already normalised"):
        load_samples(datasets.ImageFolder(tmp_path, normalization_transform))


@pytest.mark.parametrize("save_archive", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("arr_0", "arr_1"), ("x_test", "y_test")])
def test_npz_loads_images_labels_and_targets(tmp_path, save_archive, keys):
    save_archive(
        tmp_path / "set.npz", **{keys[0]: np.asfortranarray(FLOAT_IMAGES), keys[1]: ["cat", "dog"]}, targets=[3, 4]
    )
    samples = load_samples(tmp_path / "set.npz")
    assert [(sample.true_labels, sample.target_labels) for sample in samples] == [
        (("cat",), ("3",)),
        (("dog",), ("4",)),
    ]
    assert np.array_equal(read_pixels(samples), IMAGES)


def test_npz_loads_single_image(tmp_path):
    np.savez(tmp_path / "set.npz", IMAGES[0])
    assert np.array_equal(read_pixels(load_samples(tmp_path / "set.npz")), IMAGES[:1])


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"day": IMAGES, "night": IMAGES}, "contains day.*one array named images"),
        ({"images": IMAGES, "grade": [1, 2]}, "--label-column 'grade'"),
        ({"images": IMAGES, "labels": [1]}, "2 images but 1 labels"),
        ({"images": IMAGES, "labels": np.array([1, None])}, "numeric or string arrays"),
        ({"images": IMAGES.astype(object)}, "Python objects"),
        ({"images": FLOAT_IMAGES - 0.5}, "already normalised"),
    ],
)
def test_ambiguous_npz_raises_specific_error(tmp_path, arrays, expected_message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(UsageError, match=expected_message):
        load_samples(tmp_path / "set.npz")


def test_npz_is_not_loaded_into_memory(tmp_path):
    images = np.zeros((200, 128, 128, 3), np.uint8)
    np.savez_compressed(tmp_path / "set.npz", images=images)
    tracemalloc.start()
    image_sizes = {sample.source.read().size for sample in load_samples(tmp_path / "set.npz")}
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert image_sizes == {(128, 128)}
    assert peak_bytes < images.nbytes / 4
