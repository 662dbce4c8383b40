"""Gradient estimation by antithetic sampling (NES), and projected descent on the estimate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from blindprobe.arrays import Array, to_uint8, to_unit_range
from blindprobe.attacks.common.spaces import SearchSpace
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps

type LossQuery = Callable[[Array], Steps[Array]]  # queries images and returns a loss for each, NaN if unknown
MAX_CHUNK_VALUES = 2**21  # values in one batch of candidates: 8 MB of float32


def iter_chunk_sizes(item_count: int, values_per_item: int) -> Iterator[int]:
    """Split `item_count` items of `values_per_item` values into chunks of at most `MAX_CHUNK_VALUES` values.

    This bounds memory while many images are attacked concurrently.
    """
    max_chunk_size = max(MAX_CHUNK_VALUES // values_per_item, 1)
    return (min(max_chunk_size, item_count - offset) for offset in range(0, item_count, max_chunk_size))


def query_log_losses(images: Array) -> Steps[Array]:
    """Query `images` and return their log losses, with NaN where the response lists no goal label."""
    outcomes = yield images
    return np.array([np.nan if outcome.rank is None else outcome.log_loss for outcome in outcomes])


def query_antithetic_pairs(
    problem: Problem, x: Array, offsets: Array, query_losses: LossQuery = query_log_losses
) -> Steps[Array]:
    """Return the losses at x + offset and x - offset, shape (N, 2), for `offsets` of shape (N, H, W, C)."""
    if problem.is_quantized:
        x = to_unit_range(to_uint8(x))  # round x, so that +offset and -offset quantize to opposite perturbations
    images = np.empty((len(offsets), 2, *x.shape), np.float32)
    np.add(x, offsets, out=images[:, 0])
    np.subtract(x, offsets, out=images[:, 1])
    losses = yield from query_losses(images.reshape(-1, *x.shape))
    return losses.reshape(-1, 2)


def estimate_gradient(
    problem: Problem,
    x: Array,
    space: SearchSpace,
    rng: np.random.Generator,
    n: int,
    sigma: float,
    query_losses: LossQuery = query_log_losses,
    penalty: float = 0.0,
) -> Steps[tuple[Array, Array]]:
    """Return the NES estimate from n probes, sum [L(x + sigma u) - L(x - sigma u)] u / (n sigma), and their losses.

    An unknown loss is replaced by the loss of its antithetic partner plus `penalty`, so by default the pair contributes
    nothing. The authors' code keeps the partner alone, whose full loss then outweighs all the small differences.
    """
    gradient_sum = np.zeros(x.size, np.float32)
    losses = []
    for pair_count in iter_chunk_sizes(n // 2, 2 * x.size):
        offsets = space.sample_noise(rng, pair_count, sigma)
        pair_losses = yield from query_antithetic_pairs(problem, x, offsets, query_losses)
        penalties = np.isnan(pair_losses) @ [penalty, -penalty]
        differences = np.nan_to_num(pair_losses[:, 0] - pair_losses[:, 1]) + penalties
        gradient_sum += differences.astype(np.float32) @ offsets.reshape(pair_count, -1)
        losses.append(pair_losses)
    gradient_sum /= n * sigma**2
    return gradient_sum.reshape(x.shape), np.concatenate(losses).reshape(-1)


@dataclass
class MomentumDescent:
    """Momentum, with a step size that is halved whenever the loss is higher than `window` steps earlier."""

    lr: float
    min_lr: float
    momentum: float
    window: int  # 0 keeps the step size constant
    velocity: Array = field(default_factory=lambda: np.zeros((), np.float32))
    recent_losses: list[float] = field(default_factory=list)

    def update_velocity(self, gradient: Array, probe_losses: Array) -> float:
        """Add `gradient` to the velocity. Return the mean of `probe_losses`, or infinity if all are NaN."""
        known_losses = probe_losses[~np.isnan(probe_losses)]
        if not known_losses.size:
            return np.inf
        self.velocity = self.momentum * self.velocity + (1 - self.momentum) * gradient
        loss = float(known_losses.mean())
        if self.window:
            self.recent_losses = [*self.recent_losses, loss][-self.window :]
            if len(self.recent_losses) == self.window and loss > self.recent_losses[0]:
                min_lr = min(self.min_lr, self.lr)  # an lr that is already below min_lr must not increase
                self.lr = max(self.lr / 2, min_lr)
                self.recent_losses = []
        return loss


def take_descent_step(problem: Problem, x: Array, gradient: Array, step_size: float) -> Array:
    """Return `x` after one projected steepest-descent step. It is not quantized, so sub-level steps accumulate."""
    norm = problem.metric
    step = step_size * norm.steepest(gradient)
    # In linf, `project` clips without quantizing.
    if norm.is_per_pixel:
        return problem.project(x - step)
    next_x: Array = problem.image + norm.within(x - problem.image - step, problem.eps)
    return next_x.clip(0, 1, out=next_x)
