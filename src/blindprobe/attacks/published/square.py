"""Square Attack: score-based random search with square-shaped updates."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import Array, compute_l2_norm, normalize_l2
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Attack, LossCoroutine, LossOnlySearch, Needs, Search
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.norms import compute_linf_bounds

_HALVING_SCHEDULE = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_INITIAL_AREA = {"linf": 0.05, "l2": 0.1}
_PUBLISHED_BUDGET = 10_000  # the budget for which `_HALVING_SCHEDULE` was chosen
_MIN_L2_SIDE = 3
_INITIAL_TILES_PER_SIDE = 5
_MIN_ENERGY = 1e-20
_HALF_BITS, _LOW_HALF_MASK = 32, 2**32 - 1  # shift and mask that split a random uint64 into two uint32


@dataclass(frozen=True)
class Square(Attack):
    """Random search that modifies one square window per query, and accepts the update if the loss decreases.

    The window covers the fraction `area` of the image, which is halved on the paper's schedule, rescaled from 10,000
    queries to the budget. In linf the window is set to a random +-eps per channel, starting from vertical stripes. In
    l2 it receives a two-lobed pattern, whose energy is taken from a second window. Windows may include the last row and
    column, which the authors' code excludes.
    """

    needs = Needs(norms=tuple(_INITIAL_AREA))
    paper = (
        "Andriushchenko et al. 2020, Square Attack: a query-efficient black-box adversarial attack via random search"
    )

    area: float | None = None  # default: 0.05 in linf, 0.1 in l2

    def __post_init__(self) -> None:
        self.require(self.area is None or 0 < self.area <= 1, f"area must be above 0 and at most 1, not {self.area}")

    def get_parameters(self, threat: ThreatModel) -> dict[str, object]:
        return {"area": self._get_initial_area(threat)}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        searches = {"linf": self._search_linf, "l2": self._search_l2}
        return LossOnlySearch(searches[problem.norm](problem, rng))

    def _search_linf(self, problem: Problem, rng: np.random.Generator) -> LossCoroutine:
        lower_bounds, upper_bounds = compute_linf_bounds(problem.pixels, problem.eps)
        _, width, channel_count = problem.shape
        x = np.where(rng.random((width, channel_count)) < 0.5, lower_bounds, upper_bounds)
        # Copying a window one channel at a time is several times faster than `np.where`.
        planes = [
            (x[..., channel], lower_bounds[..., channel], upper_bounds[..., channel])
            for channel in range(channel_count)
        ]
        best_loss = yield x
        sides = self._iter_window_sides(problem)
        while True:
            window = _sample_window(x, next(sides), rng)
            patch = x[window]
            previous_patch = patch.copy()
            previous_bytes = previous_patch.tobytes()
            while True:
                for plane, lower_bound, upper_bound in planes:
                    plane[window] = lower_bound[window] if rng.random() < 0.5 else upper_bound[window]
                if patch.tobytes() != previous_bytes:
                    break
            loss = yield x
            if loss < best_loss:
                best_loss = loss
            else:
                patch[...] = previous_patch

    def _search_l2(self, problem: Problem, rng: np.random.Generator) -> LossCoroutine:
        x = problem.project(problem.image + problem.eps * normalize_l2(_build_initial_l2_delta(problem, rng)))
        best_loss = yield x
        sides = self._iter_window_sides(problem)
        while True:
            odd_side = next(sides) | 1
            side = min(max(odd_side, _MIN_L2_SIDE), *problem.shape[:2])
            candidate = problem.project(problem.image + _move_energy(problem, x - problem.image, side, rng))
            loss = yield candidate
            if loss < best_loss:
                x, best_loss = candidate, loss

    def _get_initial_area(self, threat: ThreatModel) -> float:
        return self.area or _INITIAL_AREA[threat.ball.norm]

    def _iter_window_sides(self, problem: Problem) -> Iterator[int]:
        """Yield the window's side length for each step, according to the queries used so far."""
        height, width, _ = problem.shape
        area = self._get_initial_area(problem.threat)
        sides = [
            round(math.sqrt(area / 2**halving_count * height * width))
            for halving_count in range(len(_HALVING_SCHEDULE) + 1)
        ]
        sides = [max(min(side, height - 1, width - 1), 1) for side in sides]
        while True:
            schedule_iteration = _PUBLISHED_BUDGET * (problem.log.spent - 1) // problem.planned_budget
            yield sides[bisect.bisect_left(_HALVING_SCHEDULE, schedule_iteration)]


def _move_energy(problem: Problem, delta: Array, side: int, rng: np.random.Generator) -> Array:
    """Write a pattern to a random window of `delta`, in place, and rescale `delta` to a norm of eps.

    The pattern receives the energy of that window, of a second random window, and the unused part of eps^2.
    """
    channel_count = problem.shape[2]
    destination = _sample_window(delta, side, rng)
    source = _sample_window(delta, side, rng)
    unused_energy = max(problem.eps**2 - compute_l2_norm(delta) ** 2, 0) / channel_count
    previous_patch = delta[destination].copy()
    delta[destination] = 0  # zeroed first, so that an overlap of the two windows is counted once
    freed_energy = _compute_channel_energy(previous_patch) + _compute_channel_energy(delta[source])
    new_patch = _sample_signed_pattern(side, channel_count, rng) + previous_patch / np.sqrt(
        _compute_channel_energy(previous_patch) + _MIN_ENERGY
    )
    delta[source] = 0
    delta[destination] = new_patch * np.sqrt(
        (freed_energy + unused_energy) / (_compute_channel_energy(new_patch) + _MIN_ENERGY)
    )
    delta *= problem.eps / (compute_l2_norm(delta) or 1.0)
    return delta


def _sample_window(image: Array, side: int, rng: np.random.Generator) -> tuple[slice, slice]:
    """Return a random window. Splitting one raw 64-bit value gives what `rng.integers` does, ten times faster."""
    height, width, _ = image.shape
    bits = rng.bit_generator.random_raw()
    top = ((bits & _LOW_HALF_MASK) * (height - side + 1)) >> _HALF_BITS
    left = ((bits >> _HALF_BITS) * (width - side + 1)) >> _HALF_BITS
    return slice(top, top + side), slice(left, left + side)


def _compute_channel_energy(patch: Array) -> Array:
    """Return the squared l2 norm of each channel."""
    return np.asarray(np.einsum("hwc,hwc->c", patch, patch))


def _build_initial_l2_delta(problem: Problem, rng: np.random.Generator) -> Array:
    """Return the initial l2 perturbation: a centered grid of two-lobed patterns."""
    height, width, channel_count = problem.shape
    side = max(min(height, width) // _INITIAL_TILES_PER_SIDE, 1)
    delta = np.zeros(problem.shape, np.float32)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            delta[top : top + side, left : left + side] = _sample_signed_pattern(side, channel_count, rng)
    return delta


def _sample_signed_pattern(side: int, channel_count: int, rng: np.random.Generator) -> Array:
    pattern = _build_pattern(side).T if rng.random() < 0.5 else _build_pattern(side)
    return pattern[..., None] * np.where(rng.random(channel_count) < 0.5, np.float32(-1), np.float32(1))


@functools.cache
def _build_pattern(side: int) -> Array:
    return normalize_l2(
        np.concatenate([_build_pseudo_gaussian(side // 2, side), -_build_pseudo_gaussian(side - side // 2, side)])
    ).astype(np.float32)


def _build_pseudo_gaussian(height: int, width: int) -> Array:
    """Return unit-norm concentric rectangles, in which ring k from the center exceeds ring k + 1 by 1 / k^2."""
    rings = np.maximum.outer(abs(np.arange(height) - height // 2), abs(np.arange(width) - width // 2))
    heights = np.cumsum(1 / np.arange(max(height, width) // 2 + 1, 0, -1) ** 2)[::-1]
    return normalize_l2(heights[rings])
