"""Base class of the Gaussian-process (GP) searches, which fit a model of the victim to all responses.

An adversarially trained network is insensitive to textures but nearly linear inside the ball, so every response
measures its gradient. With g the posterior mean gradient and n a sample of its posterior error, a query has the
direction

    steepest(g + exploration * n)

This is Thompson sampling with a narrowed posterior. In linf it keeps the certain signs and randomizes the others.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from blindprobe.arrays import Array
from blindprobe.attacks.auto.downsampled_grid import DownsampledGrid, is_small_image
from blindprobe.attacks.auto.gaussian_process import MAX_POINTS, GaussianProcess
from blindprobe.attacks.auto.gradient_prior import GradientPrior
from blindprobe.attacks.auto.perturbation import PERTURBATION_TYPES
from blindprobe.attacks.protocol import Search, Steps

_BATCH_FRACTION = 0.07  # batch size, as a fraction of the queries used so far
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 2, 32
_QUERIES_BEFORE_REFIT = 12
_REFIT_INTERVAL_GROWTH = 1.5
# Progress is low while more than this fraction of the clean margin remains. Success is then unlikely in the next
# batch, so the search uses larger batches and fewer refits, which halves the run time.
_LOW_PROGRESS_MARGIN_FRACTION = 0.95
_LOW_PROGRESS_BATCH_FRACTION, _MAX_LOW_PROGRESS_BATCH_SIZE = 0.5, 96
_LOW_PROGRESS_REFIT_GROWTH = 8
_MAX_IDLE_BATCHES = 5  # the search stops after this many consecutive batches of only previously queried images


class GpSearch(ABC):
    """Queries batches of growing size, and refits the GP's hyperparameters at growing intervals.

    `hints` are directions on `grid` with which the gradient may be correlated.
    """

    name: str
    is_loss_based = False  # if True, `objective_value` is a loss that meets the goal at 0; otherwise a log distance

    def __init__(
        self,
        grid: DownsampledGrid,
        rng: np.random.Generator,
        hints: Sequence[Array],
        output_count: int,
        matern_weight: float,
    ) -> None:
        self.problem = grid.problem
        self.objective_value = math.inf
        # Estimated descent direction of the objective, with one value per grid cell and channel.
        self.gradient = np.zeros(grid.size, np.float32)
        self._grid, self._rng = grid, rng
        self._is_far_from_goal = False
        # Radius in 8-bit levels by which perturbations are divided to give the GP's inputs.
        self._unit_radius = grid.ball_radius or PERTURBATION_TYPES[self.problem.norm].initial_radius
        self._gp = GaussianProcess(
            GradientPrior(grid.clean_cells.reshape(grid.shape), hints), grid.size, output_count, matern_weight
        )

    def run_search(self) -> Search:
        log, gp = self.problem.log, self._gp
        query_count, next_refit_query, idle_batch_count = gp.point_count, float(_QUERIES_BEFORE_REFIT), 0
        while idle_batch_count < _MAX_IDLE_BATCHES:
            self._is_far_from_goal = is_far_from_goal = (
                query_count >= _QUERIES_BEFORE_REFIT and self._has_little_progress()
            )
            batch_size = min(_get_batch_size(query_count, is_far_from_goal=is_far_from_goal), self._grid.max_batch_size)
            if query_count >= next_refit_query or gp.point_count + batch_size > MAX_POINTS:
                self._refit_hyperparameters()
                gp.recompute_cholesky(min_free_points=max(batch_size, _MAX_BATCH_SIZE))
                next_refit_query = query_count * (
                    _LOW_PROGRESS_REFIT_GROWTH if is_far_from_goal else _REFIT_INTERVAL_GROWTH
                )
            if reason := self._get_stop_reason():
                return reason
            previous_query_count = log.spent
            yield from self._run_batch(batch_size)
            query_count += batch_size
            idle_batch_count = idle_batch_count + 1 if log.spent == previous_query_count else 0
        return "the GP search proposed no new image"

    def _has_little_progress(self) -> bool:
        """Return whether the image is small and the margin has barely decreased, in which case larger batches are used.

        Only on a small image do the GP updates take more time than the victim's queries.
        """
        clean_margin = self.problem.goal.get_remaining_margin(self.problem.clean)
        return (
            self.is_loss_based
            and is_small_image(self.problem)
            and self.objective_value > _LOW_PROGRESS_MARGIN_FRACTION * clean_margin
        )

    def _get_stop_reason(self) -> str | None:
        return None

    @abstractmethod
    def _run_batch(self, batch_size: int) -> Steps[None]:
        """Query `batch_size` candidates, and update the GP and `objective_value`."""

    @abstractmethod
    def _refit_hyperparameters(self) -> None:
        """Adjust the GP's hyperparameters, values or noise. The caller then recomputes the Cholesky factor."""


def _get_batch_size(query_count: int, *, is_far_from_goal: bool) -> int:
    if is_far_from_goal:
        return int(np.clip(query_count * _LOW_PROGRESS_BATCH_FRACTION, _MAX_BATCH_SIZE, _MAX_LOW_PROGRESS_BATCH_SIZE))
    return int(np.clip(query_count * _BATCH_FRACTION, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
