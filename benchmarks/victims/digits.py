"""A victim that no surrogate resembles: a small network trained on scikit-learn's handwritten digits.

    python benchmarks/victims/digits.py DIRECTORY

writes held-out digits, with their manifest.csv. Audit it as
`py:benchmarks/victims/digits.py:predict`.
"""

import csv
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from blindprobe.arrays import Array

SIZE, TRAINING_COUNT, TEST_COUNT = 32, 1500, 60


def predict(images: Array) -> Array:
    network = _train_network()
    hidden_activations = np.maximum(_to_features(images) @ network.coefs_[0] + network.intercepts_[0], 0)
    return hidden_activations @ network.coefs_[1] + network.intercepts_[1]


def load() -> tuple[int, Callable[[Array], Array]]:
    """Return the input size and the prediction function, for harnesses that load a victim from a file."""
    return SIZE, predict


def _to_features(images: Array) -> Array:
    return images.mean(axis=3).reshape(len(images), -1) / 255


@functools.cache
def _load_digits() -> tuple[Array, Array]:
    digits = load_digits()
    images = (Image.fromarray(np.uint8(digit * 255 / 16)).convert("RGB") for digit in digits.images)
    return np.stack([image.resize((SIZE, SIZE), Image.Resampling.BICUBIC) for image in images]), digits.target


@functools.cache
def _train_network() -> MLPClassifier:
    images, labels = (part[:TRAINING_COUNT] for part in _load_digits())
    return MLPClassifier(64, tol=1e-2, random_state=0).fit(_to_features(images), labels)


def write_test_set(directory: Path) -> None:
    images, labels = (part[-TEST_COUNT:] for part in _load_digits())
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["image", "label", "target", "start"])
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(directory / f"{index}.png")
            initial_index = next(
                other_index for other_index in np.roll(np.arange(TEST_COUNT), -index) if labels[other_index] != label
            )
            manifest.writerow([f"{index}.png", label, labels[initial_index], f"{initial_index}.png"])


if __name__ == "__main__":
    write_test_set(Path(sys.argv[1]))
