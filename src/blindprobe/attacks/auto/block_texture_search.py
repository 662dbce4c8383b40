"""Block texture search: a coarse search for the best texture pattern in each region of the image."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr

from blindprobe.arrays import Array
from blindprobe.attacks.auto.improvement_model import ErrorScale, ImprovementModel
from blindprobe.attacks.auto.objectives import EditResult, Objective
from blindprobe.attacks.auto.patterns import TexturePattern, build_pattern_covariance, sample_pattern_families
from blindprobe.attacks.auto.perturbation import Window
from blindprobe.attacks.protocol import Search

# The grid and its prior covariance. Lengths are fractions of the image's side.
_CELLS_PER_SIDE = 10
_TARGETED_CELLS_PER_SIDE = 16  # a targeted attack needs more cells than an untargeted one
_LENGTH_SCALE = 0.085  # length scale of the RBF kernel between cell centers
_INDEPENDENT_VARIANCE = 0.3  # uncorrelated prior variance of each cell, added to the RBF kernel's 1
_GLOBAL_VARIANCE = 0.02  # constant kernel term: the prior covariance that all cells share
# A cell's prior standard deviation is exp(-_CENTER_BIAS * squared distance from the image center), because the
# classified object is usually near the center.
_CENTER_BIAS = 1.5

# Block size schedule. After n moves, a block's side as a fraction of the grid is _INITIAL_SIDE * (_SIDE_OFFSET + n /
# _SIDE_DECAY_MOVES) ** _SIDE_EXPONENT.
_INITIAL_SIDE, _SIDE_OFFSET, _SIDE_DECAY_MOVES, _SIDE_EXPONENT = 0.7, 0.75, 10, -0.45
_FULL_IMAGE_MOVE_COUNT = 5  # number of initial moves whose block is the full image
_FULL_IMAGE_PROBABILITY = 0.03  # probability that the block of a later move is the full image
_SIZE_JITTER = 0.3  # standard deviation of a log scale factor common to both sides
_SHAPE_JITTER = 0.2  # standard deviation of each side's own log scale factor
_BLOCKS_PER_MOVE = 6
_MOVES_PER_BATCH = 8  # moves whose blocks are sampled in one vectorized call, to amortize its overhead
_SIDE_REUSE_RATIO = 0.97  # cached blocks are reused if their side is within this ratio of the requested one

# Block amplitudes in l2, in units in which the full perturbation has a mean square of 1.
_MIN_ENERGY = 1.5
_AMPLITUDE_JITTER = 0.4  # standard deviation of the log amplitude

# Move selection and model updates.
_WARM_START_VARIANCE = 2
_EXPLORATION_FACTOR = 1.5  # multiplies the standard deviations in the expected improvement
# If only an upper bound on an improvement is known, its imputed value is this many standard deviations below the
# minimum of that bound and the prediction.
_CENSORING_OFFSET = 0.4
_MIN_STD = 1e-12
_MIN_VARIANCE = 1e-3  # moves with a smaller predicted variance do not update the `ErrorScale`
_MAX_Z_SCORE = 30


def search_block_textures(objective: Objective, rng: np.random.Generator) -> Search:
    """Bayesian optimization over a grid of cells, each of which holds one texture pattern.

    A move fills a block of cells with a pattern. In l2 it also sets a new amplitude, and the other cells are rescaled
    to keep the norm. Among all patterns in a few random blocks, the move with the highest expected improvement is
    queried. Every response updates the model, so a rejected move still gives information about neighboring cells and
    similar patterns.
    """
    optimizer = _BlockTextureOptimizer(objective, rng)
    move_count = 0
    while True:
        was_initializing = objective.is_initializing
        if not was_initializing:
            move_count += 1
        move = optimizer.select_move(move_count / objective.edits_per_observation)
        optimizer.apply_move(move)
        result = yield from objective.evaluate_edit()
        optimizer.record_result(move, result)
        if was_initializing and not objective.is_initializing:
            optimizer.reset_model()  # discard the observations made below the first adversarial radius


@dataclass(frozen=True, eq=False)
class _Move:
    window: Window
    mask: Array  # 1 for the cells in the window
    pattern_index: int
    amplitude: float
    coefficients: Array  # amplitude of each pattern in each cell after the move, shape (cells, patterns)
    predicted_improvement: float
    variance: float  # predicted variance of the improvement, before calibration by `ErrorScale`
    std: float  # standard deviation of the improvement, calibrated to the victim


class _BlockTextureOptimizer:
    """The pattern coefficients of each cell, and the model that predicts the improvement of a move."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        problem, perturbation = objective.problem, objective.perturbation
        self._perturbation, self._rng = perturbation, rng
        self._is_linf = problem.metric.is_per_pixel  # in linf every pattern is rendered at the full radius
        self._grid = _CellGrid(*problem.shape[:2], _TARGETED_CELLS_PER_SIDE if problem.is_targeted else _CELLS_PER_SIDE)
        self._patterns = [pattern for family in sample_pattern_families(problem.image, rng) for pattern in family]
        self._pattern_covariance = build_pattern_covariance(self._patterns)

        warm_start = perturbation.read_delta()
        # Add a nonzero warm-start perturbation as a pattern that moves can select.
        if warm_start.any():
            self._patterns.append(TexturePattern(np.ones(1, np.float32), plane=warm_start / perturbation.radius))
            self._pattern_covariance = block_diag(self._pattern_covariance, np.float32(_WARM_START_VARIANCE))
        self._coefficients = np.zeros((len(self._grid.covariance), len(self._patterns)), np.float32)
        self._coefficients[:, -1] = warm_start.any()

        self._error_scale = ErrorScale(self._grid.covariance, self._pattern_covariance)
        self.reset_model()
        if objective.is_loss_based:
            self._record_warm_start(problem.clean.loss - objective.outcome.loss)

    def reset_model(self) -> None:
        self._model = ImprovementModel(self._grid.covariance, self._pattern_covariance)

    def select_move(self, move_count: float) -> _Move:
        """Sample blocks sized for `move_count`, and return the move with the highest expected improvement."""
        blocks, masks = self._grid.sample_blocks(self._sample_block_side(move_count), self._rng)
        amplitudes, rescale_factors = self._sample_amplitudes(masks)
        mean, variance = self._model.predict_improvements(self._coefficients, masks, amplitudes)
        current_improvement = (self._model.mean * self._coefficients).sum()
        mean += (rescale_factors[:, None] - 1) * (current_improvement + mean)
        std = np.sqrt(variance) * self._error_scale.compute_factors(masks) + _MIN_STD
        best_index = int(_compute_expected_improvement(mean, _EXPLORATION_FACTOR * std).argmax())
        block_index, pattern_index = divmod(best_index, len(self._patterns))

        coefficients = self._coefficients * (1 - masks[block_index, :, None])
        coefficients[:, pattern_index] += masks[block_index] * amplitudes[block_index]
        coefficients *= rescale_factors[block_index]
        return _Move(
            window=self._grid.get_window(blocks[block_index]),
            mask=masks[block_index],
            pattern_index=pattern_index,
            amplitude=amplitudes[block_index],
            coefficients=coefficients,
            predicted_improvement=float(mean[block_index, pattern_index]),
            variance=variance[block_index, pattern_index],
            std=float(std[block_index, pattern_index]),
        )

    def apply_move(self, move: _Move) -> None:
        values = self._patterns[move.pattern_index].render_window(move.window, should_binarize=self._is_linf)
        self._perturbation.write_delta(move.window, values * np.float32(move.amplitude * self._perturbation.radius))

    def record_result(self, move: _Move, result: EditResult) -> None:
        """Update the model and the error scale with the result of `move`, and adopt the move if it was accepted."""
        improvement = result.improvement
        if not result.is_exact:
            improvement = min(move.predicted_improvement, improvement) - _CENSORING_OFFSET * move.std
        elif improvement and move.variance > _MIN_VARIANCE:
            self._error_scale.record_error(
                move.mask, move.pattern_index, abs(improvement - move.predicted_improvement) / math.sqrt(move.variance)
            )
        self._model.record_improvement(move.coefficients - self._coefficients, improvement)
        if result.is_accepted:
            self._coefficients = move.coefficients

    def _record_warm_start(self, improvement: float) -> None:
        """Observe the warm start's improvement, and initialize the error scale from it.

        With the default error scale, the expected improvement of every other pattern would be almost 0.
        """
        self._model.record_improvement(self._coefficients, improvement)
        if improvement and self._coefficients.any():
            std = math.sqrt(self._grid.covariance.sum() * _WARM_START_VARIANCE)
            self._error_scale.record_error(self._coefficients[:, -1], len(self._patterns) - 1, abs(improvement) / std)

    def _sample_block_side(self, move_count: float) -> float:
        """Return the block side as a decreasing fraction of the grid, or infinity for the full image."""
        if (
            not self._coefficients.any()
            or move_count <= _FULL_IMAGE_MOVE_COUNT
            or self._rng.random() < _FULL_IMAGE_PROBABILITY
        ):
            return math.inf
        return float(_INITIAL_SIDE * (_SIDE_OFFSET + move_count / _SIDE_DECAY_MOVES) ** _SIDE_EXPONENT)

    def _sample_amplitudes(self, masks: Array) -> tuple[Array, Array]:
        """Return an amplitude for each block, and the factor on all cells that restores a mean square of 1.

        In l2 the amplitude is sampled around the block's current one, but at least around `sqrt(_MIN_ENERGY)`, which is
        above the image's average.
        """
        if self._is_linf:
            ones = np.ones(len(masks), np.float32)
            return ones, ones
        energy = (self._coefficients * self._coefficients).sum(axis=1)  # per cell
        cell_count, block_sizes, block_energies = len(energy), masks.sum(axis=1), masks @ energy
        base_amplitudes = np.sqrt(np.maximum(block_energies / block_sizes, _MIN_ENERGY))
        sampled_amplitudes = base_amplitudes * np.exp(
            _AMPLITUDE_JITTER * self._rng.standard_normal(len(masks), dtype=np.float32)
        )
        amplitudes = np.asarray(np.minimum(sampled_amplitudes, np.sqrt(cell_count / block_sizes)), np.float32)
        return amplitudes, np.sqrt(cell_count / (energy.sum() - block_energies + amplitudes**2 * block_sizes))


def _compute_expected_improvement(mean: Array, std: Array) -> Array:
    z_score = mean / std
    density = np.exp(-0.5 * z_score.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE) ** 2)
    return np.asarray(mean * ndtr(z_score) + std * density / math.sqrt(2 * math.pi))


class _CellGrid:
    """A grid of cells, each at least two pixels wide. A block is a range of cells: (top, left, bottom, right)."""

    def __init__(self, height: int, width: int, cells_per_side: int) -> None:
        shape = [max(min(cells_per_side, side // 2), 1) for side in (height, width)]
        self._shape = np.array(shape)
        self._cell_coordinates = np.indices(shape).reshape(2, -1).T
        self._row_edges = np.linspace(0, height, shape[0] + 1).round().astype(int).tolist()
        self._column_edges = np.linspace(0, width, shape[1] + 1).round().astype(int).tolist()
        self.covariance = self._build_prior_covariance()
        self._cached_blocks: list[tuple[Array, Array]] = []
        self._cached_side = math.inf

    def sample_blocks(self, side: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return random blocks with sides of about the fraction `side` of the grid, and their cell masks."""
        if not self._cached_blocks or not _SIDE_REUSE_RATIO < self._cached_side / side <= 1 / _SIDE_REUSE_RATIO:
            move_count = _MOVES_PER_BATCH if math.isfinite(side) else 1
            blocks, masks = self._sample_batch(move_count * _BLOCKS_PER_MOVE, side, rng)
            self._cached_blocks = list(zip(np.split(blocks, move_count), np.split(masks, move_count), strict=True))
            self._cached_side = side
        return self._cached_blocks.pop()

    def get_window(self, block: Array) -> Window:
        """Return the pixel window of `block`."""
        top, left, bottom, right = block.tolist()
        rows = slice(self._row_edges[top], self._row_edges[bottom])
        return rows, slice(self._column_edges[left], self._column_edges[right])

    def _build_prior_covariance(self) -> Array:
        # Offsets from the image center, as fractions of the side.
        centers = (self._cell_coordinates + 0.5) / self._shape - 0.5
        squared_distances = ((centers[:, None] - centers) ** 2).sum(axis=2)
        kernel = (
            np.exp(-squared_distances / (2 * _LENGTH_SCALE**2))
            + _INDEPENDENT_VARIANCE * np.eye(len(centers))
            + _GLOBAL_VARIANCE
        )
        weights = np.exp(-_CENTER_BIAS * (centers**2).sum(axis=1))
        return np.asarray(kernel * np.outer(weights, weights), np.float32)

    def _sample_batch(self, block_count: int, side: float, rng: np.random.Generator) -> tuple[Array, Array]:
        batch_shape = (block_count, 2)
        jitter = _SIZE_JITTER * rng.standard_normal((block_count, 1)) + _SHAPE_JITTER * rng.standard_normal(batch_shape)
        sides = np.floor(side * self._shape * np.exp(jitter) + rng.random(batch_shape)).clip(1, self._shape)
        max_offset = self._shape - sides
        # Sample offsets up to a third of a block outside the grid, then clip them. Uniform offsets inside the grid
        # would rarely cover the border cells.
        start_indices = np.floor(rng.random(batch_shape) * (max_offset + 1 + sides * 2 / 3) - sides / 3).clip(
            0, max_offset
        )
        stop_indices = start_indices + sides
        is_inside_block = (self._cell_coordinates >= start_indices[:, None]) & (
            self._cell_coordinates < stop_indices[:, None]
        )
        masks = is_inside_block[..., 0] & is_inside_block[..., 1]
        return np.hstack([start_indices, stop_indices]).astype(int), masks.astype(np.float32)
