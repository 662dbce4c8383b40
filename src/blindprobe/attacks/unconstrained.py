"""The attack of the positive control: find any image that meets the goal, at any distance from the clean image."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.auto.search import Auto
from blindprobe.attacks.common.driver import run_until
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Search, Steps, ask
from blindprobe.responses.inference import create_extreme_images

# Radii in the l-infinity norm. At radius 1 every perturbed pixel is 0 or 1, so 0.25 covers the unsaturated images.
_RADII = (1.0, 0.25)
_GRAY_LEVELS = (0.5, 0.25, 0.75)


def search_without_constraint(
    problem: Problem, rng: np.random.Generator, initial_images: Iterable[Array], gradient_examples: Iterable[Array]
) -> Search:
    """Try `initial_images`, fixed images such as solid colors, `gradient_examples`, then `auto` at a large radius.

    `problem` must use the l-infinity norm. Both iterables are consumed lazily, since their items are slow to produce.
    """
    for image in itertools.chain(initial_images, _generate_fixed_images(problem.image), gradient_examples):
        yield from ask(image)
    for index, radius in enumerate(_RADII):
        query_count = (problem.threat.budget - problem.log.spent) / (len(_RADII) - index)
        yield from _run_auto(problem.with_eps(radius), rng, query_count)
    return "no image met the goal"


def _run_auto(problem: Problem, rng: np.random.Generator, query_count: float) -> Steps[None]:
    query_limit = problem.log.spent + query_count
    yield from run_until(Auto().search(problem, rng), lambda *_: problem.log.spent >= query_limit)


def _generate_fixed_images(clean_image: Array) -> Iterator[Array]:
    """Yield images that need no search: black, white, noise, the negative, saturated colors and grays."""
    yield from create_extreme_images(clean_image)
    yield 1 - clean_image
    channel_count = clean_image.shape[-1]
    colors = [color for color in itertools.product((0, 1), repeat=channel_count) if len(set(color)) > 1]
    for color in [*colors, *_GRAY_LEVELS]:
        yield np.full(clean_image.shape, color, np.float32)
