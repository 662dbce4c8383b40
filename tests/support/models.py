"""Small models of known robustness, and scripted attacks whose queries are predictable.

`make_image(label, margin)` has the logit `margin` for `label`, and 0 for all other classes. An adversarial linf
perturbation must be larger than `margin` 8-bit levels.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from blindprobe import Attack, Needs
from blindprobe.testing.toy import get_class_patterns, logits, picture

SHAPE = (8, 8, 3)
CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
SMALL_MARGIN, LARGE_MARGIN = 3, 40
FADE, NOISE = f"py:{__name__}:Fade", f"py:{__name__}:Noise"


def make_image(label, margin=SMALL_MARGIN, shape=SHAPE):
    return picture(label, margin, shape)


def make_labeled_images(*margins):
    """Return (images, labels) with one image per margin, cycling through the classes."""
    labels = [index % len(CLASS_NAMES) for index in range(len(margins))]
    return [make_image(label, margin) for label, margin in zip(labels, margins, strict=True)], labels


def predict_probabilities(images):
    scores = logits(images)
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def predict_named_scores(images):
    return [dict(zip(CLASS_NAMES, scores, strict=True)) for scores in predict_probabilities(images).tolist()]


def predict_top_names(images):
    return [CLASS_NAMES[index] for index in logits(images).argmax(axis=1)]


class RecordingModel:
    """Wraps `model`, and records every image and batch size that it receives."""

    def __init__(self, model=logits):
        self.model, self.images, self.batch_sizes = model, [], []

    def __call__(self, images):
        self.images.extend(images)
        self.batch_sizes.append(len(images))
        return self.model(images)

    @property
    def image_count(self):
        return len(self.images)

    def count_occurrences(self, image):
        return sum(np.array_equal(image, sent_image) for sent_image in self.images)


@dataclass(frozen=True)
class Fade(Attack):
    """Query k subtracts k levels of the clean class's pattern, regardless of eps.

    For an image with margin m, query m is a tie and query m + 1 is adversarial.
    """

    step: int = 1  # queries per step
    needs = Needs(scores=False)

    def step_cost(self, threat):
        return self.step

    def search(self, problem, rng):
        pattern = get_class_patterns(problem.shape)[logits(problem.pixels[None]).argmax()]
        for first_amplitude in range(1, 128, self.step):
            yield np.array(
                [
                    problem.image - pattern * amplitude / 255
                    for amplitude in range(first_amplitude, first_amplitude + self.step)
                ]
            )
        return "faded out"


@dataclass(frozen=True)
class Noise(Attack):
    """Queries random vertices of the linf ball, scaled into the ball for l2."""

    step: int = 1
    needs = Needs(scores=False)

    def search(self, problem, rng):
        while True:
            signs = rng.choice([-1, 1], (self.step, *problem.shape))
            yield np.array([problem.project(problem.image + problem.eps * sign) for sign in signs])


def get_statuses_and_queries(results):
    return [(row.status, row.queries) for row in results.rows]


def get_statuses(results):
    return [row.status for row in results.rows]


def load_saved_image(results, relative_path):
    return np.atleast_3d(Image.open(results.folder / relative_path))


def write_dataset(directory, images):
    """Save `images`, a mapping from file name to pixels, with a CSV manifest. Return the manifest's path."""
    for name, pixels in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name, "PNG")
    (directory / "set.csv").write_text("image\n" + "\n".join(images), encoding="utf-8")
    return directory / "set.csv"


@dataclass(frozen=True)
class FromStart(Attack):
    """Queries the initial image's sign pattern at increasing amplitudes."""

    needs = Needs(scores=False, start=True, goals=("targeted",))

    def search(self, problem, rng):
        for amplitude in range(1, 128):
            yield problem.image[None] + np.sign(problem.start - 128 / 255) * amplitude / 255
        return "reached the maximum amplitude"
