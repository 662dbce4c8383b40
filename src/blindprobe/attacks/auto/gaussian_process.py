"""A multi-output Gaussian process over perturbations of one image. All outputs share one Cholesky factor.

    k(a, b) = offset + z(a) . z(b) + matern_weight * (1 + r) exp(-r) * l^2 / 3,    r = sqrt(3) |z(a) - z(b)| / l

z are the features of the `GradientPrior`, and l is the length scale. The second term models a linear victim. The third
(Matern 3/2) lets the gradient vary with the perturbation, as that of a ReLU network does; r excludes the hint features.
Variances are relative: each output has its own scale.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from blindprobe.arrays import Array
from blindprobe.attacks.auto.gradient_prior import GradientPrior

MAX_POINTS = 768  # maximum number of observations; bounds memory and the computation per query
_RETAINED_POINT_COUNT = 512  # points kept when `MAX_POINTS` is reached
_LENGTH_SCALE = 1.5
_KERNEL_OFFSET = 1.0
_JITTER = 2e-5  # diagonal term, as a fraction of a point's prior variance; exceeds float32 rounding error
_INT8_MAX = 127  # perturbations are stored as int8
_REFERENCE_SAMPLE_COUNT = 16
_LIKELIHOOD_POINT_COUNT = 128
_UNIFORM_LEVELS = 256


@dataclass(frozen=True)
class JointPosterior:
    """The joint posterior distribution of the outputs at the perturbations `deltas`."""

    deltas: Array
    features: Array
    whitened_covariance: Array  # covariance with the observed points, multiplied by the inverse Cholesky factor
    mean: Array  # posterior mean, shape (len(deltas), outputs)
    covariance: Array


class GaussianProcess:
    """Stores the inverse Cholesky factor, which new points only extend, so that every update is a matrix product."""

    def __init__(self, prior: GradientPrior, input_size: int, output_count: int, matern_weight: float) -> None:
        self.prior, self.matern_weight = prior, matern_weight
        self.point_count = self._pinned_point_count = 0
        self._trend = np.zeros((output_count, input_size), np.float32)  # linear mean function, fitted to evicted points
        self._quantized_deltas = np.zeros((MAX_POINTS, input_size), np.int8)
        self._quantization_steps = np.zeros((MAX_POINTS, 1), np.float32)
        self._features = np.zeros((MAX_POINTS, prior.feature_count), np.float32)
        self._squared_norms, self._noise = np.zeros((2, MAX_POINTS))
        self._values, self._innovations = np.zeros((2, MAX_POINTS, output_count))
        self._inverse_cholesky = np.zeros((MAX_POINTS, MAX_POINTS))
        self._coefficients = np.zeros((0, output_count))

    @property
    def values(self) -> Array:
        """The observed values, (points, outputs). Call `recompute_cholesky` after modifying them or `noise`."""
        return self._values[: self.point_count]

    @property
    def noise(self) -> Array:
        """The relative noise variance of each observed point."""
        return self._noise[: self.point_count]

    @property
    def scales(self) -> Array:
        """The maximum-likelihood scale of each output."""
        return np.asarray(np.sqrt(np.mean(self._innovations[: self.point_count] ** 2, axis=0)))

    def pin_points(self) -> None:
        """Exempt all points observed so far from eviction."""
        self._pinned_point_count = self.point_count

    def compute_posterior(self, deltas: Array) -> JointPosterior:
        """Return the joint posterior at `deltas`, (N, input_size)."""
        point_count, features = self.point_count, self.prior.compute_features(deltas)
        squared_norms = self._compute_squared_norms(features)
        whitened_covariance = (
            self._compute_cross_kernel(features)[0] @ self._inverse_cholesky[:point_count, :point_count].T
        )
        covariance = (
            self._compute_kernel(features, features, squared_norms, self.matern_weight)[0]
            - whitened_covariance @ whitened_covariance.T
        )
        covariance[np.diag_indices(len(deltas))] += _JITTER * (1 + squared_norms)
        mean = whitened_covariance @ self._innovations[:point_count] + deltas @ self._trend.T
        return JointPosterior(deltas, features, whitened_covariance, mean, covariance)

    def add_observations(self, posterior: JointPosterior, values: Array, noise: Array) -> None:
        """Add observations at the points of `posterior`, which must be computed after the last observation.

        `values` has shape (N, outputs), and `noise` holds N relative variances. At most `MAX_POINTS` points fit.
        """
        old_slice, new_slice = slice(0, self.point_count), slice(self.point_count, self.point_count + len(values))
        self._quantization_steps[new_slice, 0] = (
            np.maximum(abs(posterior.deltas).max(axis=1), np.finfo(np.float16).tiny) / _INT8_MAX
        )
        self._quantized_deltas[new_slice] = np.rint(posterior.deltas / self._quantization_steps[new_slice])
        self._features[new_slice], self._squared_norms[new_slice] = (
            posterior.features,
            self._compute_squared_norms(posterior.features),
        )
        self._values[new_slice], self._noise[new_slice] = values, noise
        new_block = _compute_inverse_cholesky(posterior.covariance + np.diag(noise))
        self._inverse_cholesky[new_slice, new_slice] = new_block
        self._inverse_cholesky[new_slice, old_slice] = (
            -(new_block @ posterior.whitened_covariance) @ self._inverse_cholesky[old_slice, old_slice]
        )
        self._innovations[new_slice] = new_block @ (values - posterior.mean)
        self.point_count = point_count = new_slice.stop
        self._coefficients = self._inverse_cholesky[:point_count, :point_count].T @ self._innovations[:point_count]

    def recompute_cholesky(self, min_free_points: int = 0) -> None:
        """Recompute the factorization. If fewer than `min_free_points` are free, evict the oldest points.

        The linear fit to the evicted points is added to the mean function.
        """
        evicted_count = (
            self.point_count - _RETAINED_POINT_COUNT if self.point_count + min_free_points > MAX_POINTS else 0
        )
        if evicted_count:
            self._trend += self.prior.to_pixel_gradients(self._fit_slopes(self._innovations[:evicted_count].T))
        retained_indices = np.r_[: min(evicted_count, self._pinned_point_count), evicted_count : self.point_count]
        deltas = self._quantized_deltas[retained_indices] * self._quantization_steps[retained_indices]
        values, noise = self._values[retained_indices], self._noise[retained_indices]
        self.point_count = 0
        self.add_observations(self.compute_posterior(deltas), values, noise)

    def predict_mean(self, deltas: Array) -> tuple[Array, Array]:
        """Return the posterior mean, (N, outputs), at `deltas`, and the kernel terms that `compute_gradients` needs."""
        features = self.prior.compute_features(deltas)
        covariance, decay = self._compute_cross_kernel(features)
        return covariance @ self._coefficients + deltas @ self._trend.T, np.hstack([decay, features])

    def compute_gradients(self, kernel_terms: Array, output_weights: Array) -> Array:
        """Return the posterior mean gradient of a weighted sum of the outputs at each predicted point.

        `kernel_terms` comes from `predict_mean`, and `output_weights`, (N, outputs), holds the weights.
        """
        point_count = self.point_count
        linear_weights = output_weights @ self._coefficients.T
        matern_weights = linear_weights * kernel_terms[:, :point_count] * self.matern_weight
        slopes = (linear_weights + matern_weights).astype(np.float32) @ self._features[:point_count]
        slopes -= matern_weights.sum(axis=1, keepdims=True) * kernel_terms[:, point_count:]
        slopes[:, self.prior.dct_feature_count :] = (
            linear_weights @ self._features[:point_count, self.prior.dct_feature_count :]
        )
        return np.asarray(self.prior.to_pixel_gradients(slopes) + output_weights.astype(np.float32) @ self._trend)

    def sample_gradient_errors(
        self, sample_count: int, rng: np.random.Generator, *, is_approximate: bool = False
    ) -> Array:
        """Return `sample_count` zero-mean samples of the posterior gradient, for an output of scale 1.

        Each is a prior sample minus the fit to its own simulated observations. `is_approximate` skips that fit, which
        takes most of the time.
        """
        point_count = self.point_count
        slopes = _sample_unit_uniform((sample_count, self.prior.feature_count), rng)
        if not is_approximate:
            observations = (self._features[:point_count] @ slopes.T).T + np.sqrt(self.noise) * rng.standard_normal(
                (sample_count, point_count)
            )
            slopes -= self._fit_slopes(observations @ self._inverse_cholesky[:point_count, :point_count].T)
        return self.prior.to_pixel_gradients(self.prior.weight_by_spectrum(slopes))

    def predict_leave_one_out(self) -> tuple[Array, Array]:
        """Return the leave-one-out mean, (points, outputs), and variance at each observed point."""
        precision = np.einsum("ij,ij->j", *[self._inverse_cholesky[: self.point_count, : self.point_count]] * 2)
        return self.values - self._coefficients / precision[:, None], np.maximum(1 / precision - self.noise, 0)

    def compute_fit_statistics(self) -> tuple[float, float]:
        """Return the squared norm of the first output's fit, and the effective number of parameters."""
        coefficients, inverse_cholesky = (
            self._coefficients[:, 0],
            self._inverse_cholesky[: self.point_count, : self.point_count],
        )
        squared_norm = np.sum(self._innovations[: self.point_count, 0] ** 2) - self.noise @ coefficients**2
        return float(squared_norm), float(
            self.point_count - self.noise @ np.einsum("ij,ij->j", inverse_cholesky, inverse_cholesky)
        )

    def update_prior(self, rng: np.random.Generator) -> None:
        """Adapt the prior's spatial and spectral variances to the outputs. Call `recompute_cholesky` afterwards."""
        is_varying = self.scales > 0
        if not is_varying.any():
            return
        # Correlated outputs are not independent evidence, so they are partially whitened.
        components, singular_values, _ = np.linalg.svd(
            self._innovations[: self.point_count, is_varying] / self.scales[is_varying], False
        )
        reference_innovations = rng.standard_normal((_REFERENCE_SAMPLE_COUNT, self.point_count))
        self.prior.update_variances(
            self._fit_slopes((components * np.sqrt(singular_values)).T), self._fit_slopes(reference_innovations)
        )

    def select_hyperparameters(self, choices: list[tuple[float, float]]) -> tuple[float, float]:
        """Return the (matern_weight, noise) in `choices` with the highest marginal likelihood on the latest points."""
        recent_slice = slice(max(self.point_count - _LIKELIHOOD_POINT_COUNT, 0), self.point_count)
        features, squared_norms = self._features[recent_slice], self._squared_norms[recent_slice]
        values = (
            self._values[recent_slice]
            - self._quantized_deltas[recent_slice] * self._quantization_steps[recent_slice] @ self._trend.T
        )
        values = values[:, values.any(axis=0)]
        if not values.size:
            return choices[0]
        linear_kernel = self._compute_kernel(features, features, squared_norms, 0)[0]
        matern_kernel = self._compute_kernel(features, features, squared_norms, 1)[0] - linear_kernel

        def compute_negative_log_likelihood(choice: tuple[float, float]) -> float:
            matern_weight, noise = choice
            inverse_cholesky = _compute_inverse_cholesky(
                linear_kernel + matern_weight * matern_kernel + np.diag(noise + _JITTER * (1 + squared_norms))
            )
            return float(
                np.log(np.mean((inverse_cholesky @ values) ** 2, axis=0)).mean() / 2
                - np.log(inverse_cholesky.diagonal()).mean()
            )

        return min(choices, key=compute_negative_log_likelihood)

    def _compute_cross_kernel(self, features: Array) -> tuple[Array, Array]:
        return self._compute_kernel(
            features, self._features[: self.point_count], self._squared_norms[: self.point_count], self.matern_weight
        )

    def _compute_kernel(
        self, row_features: Array, column_features: Array, column_squared_norms: Array, matern_weight: float
    ) -> tuple[Array, Array]:
        """Return the covariance matrix between two sets of features, and exp(-r)."""
        dct_feature_count = self.prior.dct_feature_count
        products = (column_features[:, :dct_feature_count] @ row_features[:, :dct_feature_count].T).T.astype(np.float64)
        squared_distances = np.maximum(
            self._compute_squared_norms(row_features)[:, None] + column_squared_norms - 2 * products, 0
        )
        scaled_distances = np.sqrt(squared_distances) * (math.sqrt(3) / _LENGTH_SCALE)
        decay = np.exp(-scaled_distances)
        if self.prior.feature_count > dct_feature_count:
            products += (
                row_features[:, dct_feature_count:].astype(np.float64) @ column_features[:, dct_feature_count:].T
            )
        return _KERNEL_OFFSET + products + matern_weight * _LENGTH_SCALE**2 / 3 * (1 + scaled_distances) * decay, decay

    def _compute_squared_norms(self, features: Array) -> Array:
        dct_features = features[:, : self.prior.dct_feature_count]
        return np.asarray(np.vecdot(dct_features, dct_features), np.float64)

    def _fit_slopes(self, innovations: Array) -> Array:
        """Return the linear fit in feature space to each row of `innovations`, which covers the first points."""
        point_count = innovations.shape[1]
        return np.asarray(
            (innovations @ self._inverse_cholesky[:point_count, :point_count]).astype(np.float32)
            @ self._features[:point_count]
        )


def _sample_unit_uniform(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Return zero-mean uniform samples of variance 1.

    They replace Gaussian samples, which are 7 times slower to generate. Only sums of thousands of samples are used, and
    those are approximately Gaussian.
    """
    levels = rng.integers(_UNIFORM_LEVELS, size=shape, dtype=np.uint8)
    return np.asarray((levels - np.float32((_UNIFORM_LEVELS - 1) / 2)) * np.float32(math.sqrt(12) / _UNIFORM_LEVELS))


def _compute_inverse_cholesky(covariance: Array) -> Array:
    """Return the inverse of the lower Cholesky factor. Jitter is added if rounding made `covariance` indefinite."""
    jitter = _JITTER
    factor, error_code = lapack.dpotrf(covariance, lower=True)
    while error_code and math.isfinite(jitter):
        factor, error_code = lapack.dpotrf(covariance + jitter * np.eye(len(covariance)), lower=True)
        jitter *= 10
    return np.asarray(lapack.dtrtri(factor, lower=True)[0])
