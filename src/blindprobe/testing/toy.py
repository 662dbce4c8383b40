"""A linear classifier for any image shape, whose exact robustness is known.

Each class has a pattern of +1 and -1. The patterns are orthogonal if the image sides are multiples of four. A logit is
the mean product of the image with the class's pattern, in 8-bit levels. So gray plus m levels of a pattern has a margin
of m, and an adversarial linf perturbation must be larger than m levels.
"""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_unit_range
from blindprobe.attacks.surrogate import Augmentation, OutputGradient, Surrogate
from blindprobe.errors import RunAborted
from blindprobe.responses.response import Response
from blindprobe.seeding import hash_image
from blindprobe.victims.base import Victim, VictimInfo

_FREQUENCIES = ((0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 2))  # vertical and horizontal sign changes
_TINTS = ((1, 1, 1), (1, 1, -1), (1, -1, 1), (1, 1, 1), (1, 1, -1), (-1, 1, 1))  # distinguish classes in a 1x1 image
CLASS_COUNT = len(_FREQUENCIES)
GRAY = 128


@functools.cache
def get_class_patterns(shape: tuple[int, ...]) -> Array:
    """Return the classes' patterns for images of `shape`, as an array (CLASS_COUNT, H, W, C)."""
    vertical_phases, horizontal_phases = (np.pi * (np.arange(size) + 0.5) / size for size in shape[:2])
    planes = [
        np.where(np.outer(np.cos(u * vertical_phases), np.cos(v * horizontal_phases)) < 0, -1.0, 1.0)
        for u, v in _FREQUENCIES
    ]
    return np.asarray(np.einsum("khw,kc->khwc", planes, np.array(_TINTS)[:, : shape[2]]))


def picture(label: int, lead: int, shape: tuple[int, ...]) -> Array:
    """Return a uint8 image of `shape` that is classified as `label` with a margin of `lead` levels."""
    return np.asarray(GRAY + lead * get_class_patterns(shape)[label], np.uint8)


def logits(images: Array) -> Array:
    """Return the logits, (N, CLASS_COUNT), of `images`, (N, H, W, C). They are bit-identical at any batch size."""
    levels = images if images.dtype == np.uint8 else to_unit_range(images).astype(np.float64) * MAX_LEVEL
    products = get_class_patterns(images.shape[1:]) * (levels[:, None] - np.float64(GRAY))
    return np.asarray(products.reshape(len(images), CLASS_COUNT, -1).mean(axis=2))


class ToyVictim(Victim):
    """The linear classifier as a victim that counts the images it receives, by pixel digest."""

    def __init__(self, *, batch_size: int = 64, max_images: float = math.inf, **info_overrides: Any) -> None:
        """`info_overrides` are fields of `VictimInfo`."""
        info = VictimInfo(description="the toy model", has_float_input=True, has_gradients=True, score_scale="logits")
        super().__init__(info=replace(info, **info_overrides), batch_size=batch_size)
        self.max_images = max_images  # the run is aborted after this many images, to simulate a kill
        self.digest_counts: Counter[bytes] = Counter()

    def query_images(self, images: Array) -> list[Response]:
        if self.digest_counts.total() >= self.max_images:
            raise RunAborted("killed")
        self.digest_counts.update(map(hash_image, images))
        return [Response.from_score_vector(scores) for scores in logits(images)]

    def compute_gradient(self, image: Array, labels: frozenset[str]) -> Array:
        (scores,) = logits(image[None])
        weights = -np.exp(scores - np.logaddexp.reduce(scores))
        weights[max(map(int, labels), key=scores.__getitem__)] += 1
        return np.asarray(
            np.tensordot(weights, get_class_patterns(image.shape), 1) * MAX_LEVEL / image.size, np.float32
        )


class ToySurrogate(Surrogate):
    """The toy model with attenuated, noisy patterns. Its features equal its logits."""

    def __init__(self, seed: int, noise: float = 0.5) -> None:
        self.name, self._seed, self._noise = f"likeness {seed}", seed, noise
        self._weights_by_shape: dict[tuple[int, ...], Array] = {}

    def compute_outputs(self, image: Array) -> tuple[Array, Array]:
        scores = np.tensordot(self._get_weights(image.shape), image * MAX_LEVEL - GRAY, 3).astype(np.float32)
        return scores, scores

    def compute_gradient(
        self, image: Array, output_gradient: OutputGradient, augmentation: Augmentation | None = None
    ) -> Array:
        feature_gradient, logit_gradient = output_gradient(*self.compute_outputs(image))
        return np.tensordot(feature_gradient + logit_gradient, self._get_weights(image.shape), 1).astype(np.float32)

    def _get_weights(self, shape: tuple[int, ...]) -> Array:
        if shape not in self._weights_by_shape:
            noise = np.random.default_rng(self._seed).normal(0, self._noise, (CLASS_COUNT, *shape))
            self._weights_by_shape[shape] = ((get_class_patterns(shape) + noise) / (2 * math.prod(shape))).astype(
                np.float32
            )
        return self._weights_by_shape[shape]
