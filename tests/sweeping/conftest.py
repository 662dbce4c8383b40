import itertools

import numpy as np
import pytest
from support.models import make_labeled_images

import blindprobe


@pytest.fixture
def images():
    """Return six distinct images and their labels. Only the last image is robust at eps 8/255."""
    pixels, labels = make_labeled_images(3, 4, 5, 6, 7, 40)
    return [image + np.uint8(index) for index, image in enumerate(pixels)], labels


@pytest.fixture
def sweep(tmp_path):
    """Return a function that runs `blindprobe.sweep` with a budget of 60, in a new directory unless `out` is given."""
    directory_counter = itertools.count()

    def sweep(model, images, out=None, **options):
        output_directory = tmp_path / (out or f"sweep-{next(directory_counter)}")
        return blindprobe.sweep(model, images, output_directory, **{"budget": 60} | options)

    return sweep
