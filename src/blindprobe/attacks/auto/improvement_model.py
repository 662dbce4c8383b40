"""A Gaussian process over the improvement that each pattern gives in each cell of a grid.

`coefficients`, (cells, patterns), holds the amplitude of each pattern in each cell. `masks`, (moves, cells), is 1 for
the cells that a move fills.
"""

import numpy as np

from blindprobe.arrays import Array

# Parameters of `ImprovementModel`.
_MAX_UPDATE_TERMS = 32  # maximum number of stored rank-one covariance updates; each query adds one
_RELATIVE_NOISE = 0.2  # observation noise variance, as a fraction of the prior variance of a move
_MIN_VARIANCE = 1e-9

# Parameters of `ErrorScale`.
_GLOBAL_DECAY = 0.97
_CELL_DECAY = 0.997
_PATTERN_DECAY = 0.99
_CELL_PSEUDO_COUNT = 1  # weight, in samples, of the prior that all cells have the same scale
_PATTERN_PSEUDO_COUNT = 3
# A block that covers more than this fraction of the cells updates the per-cell errors with a proportionally lower
# weight.
_SMALL_BLOCK_FRACTION = 0.05
_STD_PER_MEAN_ABS_ERROR = 1.25  # sqrt(pi / 2): a Gaussian's standard deviation over its mean absolute deviation
_INITIAL_ERROR = 1e-3


class ImprovementModel:
    """Models the improvement of a change v of `coefficients` as w . v, with w ~ N(0, K), K = K_cells (x) K_patterns.

    A query with improvement g updates the mean and the covariance C of w:

        s = v'Cv + relative_noise v'Kv,    mean += Cv (g - mean . v) / s,    C -= (Cv)(Cv)' / s

    C is stored as K and these rank-one terms. Only the recent terms are kept, which bounds the cost and lets the model
    track a nonlinear loss.
    """

    def __init__(self, cell_covariance: Array, pattern_covariance: Array) -> None:
        self._cell_covariance = cell_covariance
        self._pattern_covariance = pattern_covariance
        self.mean = np.zeros((len(cell_covariance), len(pattern_covariance)), np.float32)
        # Ring buffer of the vectors Cv / sqrt(s), whose outer products are subtracted from K to give the covariance C.
        self._update_terms = np.zeros((_MAX_UPDATE_TERMS, *self.mean.shape), np.float32)
        self._observation_count = 0

    def predict_improvements(self, coefficients: Array, masks: Array, amplitudes: Array) -> tuple[Array, Array]:
        """Return the mean and variance, (moves, patterns), of the improvement from each mask and pattern."""
        cell_indices = np.flatnonzero(masks.any(axis=0))  # cells outside all masks do not affect the result
        masks, coefficients = masks[:, cell_indices], coefficients[cell_indices]
        current_patterns = coefficients.argmax(axis=1)  # the pattern index of each cell
        # A move changes `coefficients` by `added_amplitudes` in the column of the new pattern, and by minus
        # `removed_amplitudes` in the column of each cell's current pattern. Both have shape (moves, cells).
        added_amplitudes = masks * amplitudes[:, None]
        removed_amplitudes = masks * coefficients.max(axis=1)
        mean = (
            added_amplitudes @ self.mean[cell_indices]
            - (removed_amplitudes @ self.mean[cell_indices, current_patterns])[:, None]
        )

        cell_covariance = self._cell_covariance[cell_indices][:, cell_indices]
        current_covariance = self._pattern_covariance[current_patterns]
        added_covariance = added_amplitudes @ cell_covariance
        added_variance = np.outer(
            (added_covariance * added_amplitudes).sum(axis=1), self._pattern_covariance.diagonal()
        )
        removed_variance = (
            (removed_amplitudes @ (cell_covariance * current_covariance[:, current_patterns])) * removed_amplitudes
        ).sum(axis=1, keepdims=True)
        prior_variance = (
            added_variance - 2 * (added_covariance * removed_amplitudes) @ current_covariance + removed_variance
        )

        update_terms = self._update_terms[: self._observation_count].take(cell_indices, axis=1)
        projections = added_amplitudes @ update_terms
        projections -= (update_terms[:, np.arange(len(cell_indices)), current_patterns] @ removed_amplitudes.T)[
            ..., None
        ]
        explained_variance = np.einsum("nmk,nmk->mk", projections, projections)
        return mean, np.maximum(prior_variance - explained_variance, 0) + _RELATIVE_NOISE * np.maximum(
            prior_variance, 0
        )

    def record_improvement(self, coefficient_delta: Array, improvement: float) -> None:
        """Update the posterior with the `improvement` measured after `coefficient_delta` was applied."""
        covariance = self._cell_covariance @ coefficient_delta @ self._pattern_covariance
        prior_variance = float((covariance * coefficient_delta).sum())
        if prior_variance < _MIN_VARIANCE:
            return
        update_terms = self._update_terms.reshape(_MAX_UPDATE_TERMS, -1)[: self._observation_count]
        projections = update_terms @ coefficient_delta.ravel()
        covariance -= (projections @ update_terms).reshape(coefficient_delta.shape)
        variance = max(prior_variance - float(projections @ projections), 0) + _RELATIVE_NOISE * prior_variance
        predicted_improvement = float((self.mean * coefficient_delta).sum())
        self.mean += covariance * ((improvement - predicted_improvement) / variance)
        self._update_terms[self._observation_count % _MAX_UPDATE_TERMS] = covariance / variance**0.5
        self._observation_count += 1


class _ExponentialMovingAverage:
    """Weighted moving averages with exponential decay. `pseudo_count` is the weight of a permanent sample of 1."""

    def __init__(self, size: int, decay: float, pseudo_count: float) -> None:
        self._decay, self._pseudo_count = decay, pseudo_count
        self._weighted_sums, self._weight_sums = np.zeros(size), np.zeros(size)

    def add_sample(self, sample: float, weights: Array) -> None:
        self._weighted_sums = self._decay * self._weighted_sums + np.float64(sample) * weights
        self._weight_sums = self._decay * self._weight_sums + weights

    def get_means(self) -> Array:
        return (self._weighted_sums + self._pseudo_count) / (self._weight_sums + self._pseudo_count)


class ErrorScale:
    """Calibrates the standard deviations of an `ImprovementModel` with moving averages of its prediction errors.

    It keeps a global average, one per cell and one per pattern. The prior variance is unitless, whereas the magnitude
    of the improvements depends on the victim, the cell and the pattern.
    """

    def __init__(self, cell_covariance: Array, pattern_covariance: Array) -> None:
        self._cell_covariance = cell_covariance
        variances = pattern_covariance.diagonal()
        self._squared_correlation = pattern_covariance**2 / np.outer(variances, variances)
        self._error_sum = self._error_count = 0.0
        self._cell_error_averages = _ExponentialMovingAverage(len(cell_covariance), _CELL_DECAY, _CELL_PSEUDO_COUNT)
        self._pattern_error_averages = _ExponentialMovingAverage(
            len(pattern_covariance), _PATTERN_DECAY, _PATTERN_PSEUDO_COUNT
        )

    def record_error(self, mask: Array, pattern_index: int, error: float) -> None:
        """Record that a move's improvement differed from the prediction by `error` standard deviations."""
        self._error_sum = _GLOBAL_DECAY * self._error_sum + error
        self._error_count = _GLOBAL_DECAY * self._error_count + 1
        relative_error = error / self._get_mean_error()
        similarity = self._cell_covariance @ mask
        precision = min(1, _SMALL_BLOCK_FRACTION * len(mask) / mask.sum())
        self._cell_error_averages.add_sample(relative_error, similarity / similarity.max() * precision)
        self._pattern_error_averages.add_sample(relative_error, self._squared_correlation[pattern_index])

    def compute_factors(self, masks: Array) -> Array:
        """Return the factors, (moves, patterns), by which to multiply the model's standard deviations."""
        global_factor = _STD_PER_MEAN_ABS_ERROR * self._get_mean_error()
        move_factors = global_factor * (masks @ self._cell_error_averages.get_means()) / masks.sum(axis=1)
        return np.outer(move_factors, self._pattern_error_averages.get_means())

    def _get_mean_error(self) -> float:
        return self._error_sum / self._error_count if self._error_sum else _INITIAL_ERROR
