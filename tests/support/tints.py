"""A model that predicts an image's dominant color channel, and tinted images with a known margin.

The stored run directories in tests/store/formats refer to `support.tints:model`, so that name must not change.
"""

import numpy as np
from PIL import Image

CLASS_NAMES = ("red", "green", "blue")
# The dominant channel's offset, in 8-bit levels. A perturbation within eps = 8/255 reduces it by at most 16.
SMALL_MARGIN, LARGE_MARGIN = 4, 60


def model(images):
    return [dict(zip(CLASS_NAMES, scores, strict=True)) for scores in _compute_probabilities(images).tolist()]


def _compute_probabilities(images):
    unnormalized_probabilities = np.exp((images.mean(axis=(1, 2)) - 128) / 16)
    return unnormalized_probabilities / unnormalized_probabilities.sum(axis=1, keepdims=True)


def make_tinted_image(channel, margin, side=8, seed=0):
    gray_levels = np.random.default_rng(seed).integers(90, 150, (side, side, 1))
    return (gray_levels + margin * (np.arange(3) == channel)).astype(np.uint8)


def save_dataset(directory, margins=(SMALL_MARGIN, SMALL_MARGIN, LARGE_MARGIN)):
    """Write one subdirectory per class, with one image per margin in each. Return `directory`."""
    for channel, name in enumerate(CLASS_NAMES):
        (directory / name).mkdir(parents=True)
        for index, margin in enumerate(margins):
            Image.fromarray(make_tinted_image(channel, margin, seed=3 * index + channel)).save(
                directory / name / f"{index}.png"
            )
    return directory
