"""Decision-based GP search, in which each query gives one bit.

Let h(u) be the ball's radius divided by the boundary distance along the direction u. For a planar boundary, h is
linear. A query at radius r reveals whether h(u) exceeds the threshold (ball's radius) / r. It is most informative where
both results are equally likely, so r is chosen there. The attack succeeds when h exceeds 1.

Each decision is converted to the Gaussian observation that has the same effect on the posterior mean and variance.
Refits revise these observations given later decisions. This is expectation propagation (EP) with a probit likelihood.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.auto.downsampled_grid import DownsampledGrid
from blindprobe.attacks.auto.gaussian_process import JointPosterior
from blindprobe.attacks.auto.gp_search import GpSearch
from blindprobe.attacks.protocol import Steps

_EXPLORATION_FACTOR = 0.5
_MATERN_WEIGHT = 0.15
# Noise variance of the probit likelihood, as a multiple of `_scale` ** 2, on a deterministic and a stochastic victim.
_PROBIT_NOISE, _STOCHASTIC_PROBIT_NOISE = 5e-4, 0.1
_INITIAL_SCALE = 0.2  # initial `_scale`: the prior standard deviation of h along a smooth direction
_WARM_START_SCALE_FRACTION = 0.25  # initial `_scale` as a fraction of h, if an adversarial image is given
_BRACKET_WIDTH = 0.03  # h at the given adversarial image is assumed to be known to this relative error
_SCALE_DECAY = 0.93  # multiplies `_scale` after each batch, until a query is adversarial at any radius
# Lower bound on the threshold of h, as a multiple of `_scale`. It caps the query radius, because a larger perturbation
# is classified as the class that the victim predicts for noise, instead of the class with the nearest boundary.
_MIN_RELATIVE_THRESHOLD = 0.9
_MIN_GREEDY_H = 0.9  # if the predicted h exceeds this, a batch may query the posterior mean gradient at radius eps
_GREEDY_PROBABILITY = 0.3  # probability that such a batch includes the query without exploration noise
_MIN_RADIUS = 0.01
# Bounds on the fraction of the variance that one decision removes. They keep the EP site's value and noise finite.
_VARIANCE_REDUCTION_RANGE = (1e-4, 0.999)
_EP_STEP_SIZE = 0.7  # weight of the new EP sites; undamped parallel updates of all sites would overshoot
_MIN_POINTS_FOR_PRIOR_UPDATE = 150  # minimum number of decisions; with fewer, the prior update overfits
_SCALE_PSEUDO_COUNT = 2  # weight of the current `_scale` in its update, as an effective parameter count


class DecisionGpSearch(GpSearch):
    """A GP search with the single output h."""

    name = "fit on labels"

    def __init__(self, grid: DownsampledGrid, rng: np.random.Generator, hints: Sequence[Array] = ()) -> None:
        super().__init__(grid, rng, hints, 1, _MATERN_WEIGHT)
        self._scale = _INITIAL_SCALE
        self._probit_noise = _STOCHASTIC_PROBIT_NOISE if self.problem.threat.is_stochastic else _PROBIT_NOISE
        # Steepest direction of the latest posterior mean gradient, clipped to the pixel range.
        self._best_direction: Array = np.zeros((1, grid.size), np.float32)
        # One entry per GP point: the threshold on h, and +1 if h exceeded it (the query was adversarial) or -1 if not.
        self._thresholds, self._signs = np.zeros((2, 0))

    @classmethod
    def from_adversarial_image(cls, grid: DownsampledGrid, rng: np.random.Generator, image: Array) -> DecisionGpSearch:
        """Initialize from an adversarial `image` near the boundary, for goals that random directions do not meet."""
        delta = grid.compute_deltas(image[None])
        search = cls(grid, rng, list(delta))
        radius = grid.problem.distance(image) / grid.to_distance(1)
        h_value = search._unit_radius / radius
        search._scale, search._best_direction = _WARM_START_SCALE_FRACTION * h_value, delta / np.float32(radius)
        search.objective_value = math.log(grid.to_distance(radius))
        thresholds = h_value * np.array([1 - _BRACKET_WIDTH, 1 + _BRACKET_WIDTH])
        search._observe_decisions(
            search._gp.compute_posterior(search._best_direction.repeat(2, axis=0)), thresholds, np.array([1.0, -1.0])
        )
        return search

    def _run_batch(self, batch_size: int) -> Steps[None]:
        grid, gp = self._grid, self._gp
        h_values, kernel_terms = gp.predict_mean(self._best_direction)
        h_value = float(h_values[0, 0])
        self.gradient = gp.compute_gradients(kernel_terms, np.ones((1, 1)))[0]
        greedy_direction = grid.compute_steepest_directions(self.gradient[None])
        gradient_errors = gp.sample_gradient_errors(batch_size, self._rng)
        directions = grid.compute_steepest_directions(
            self.gradient + np.float32(_EXPLORATION_FACTOR * self._scale) * gradient_errors
        )

        boundary_radius = np.float32(min(self._unit_radius / max(h_value, self._scale), MAX_LEVEL))
        self._best_direction = grid.clip_to_pixel_range(greedy_direction * boundary_radius) / boundary_radius
        thresholds = gp.predict_mean(grid.clip_to_pixel_range(directions * boundary_radius) / boundary_radius)[0][:, 0]
        radii = self._unit_radius / np.maximum(thresholds, _MIN_RELATIVE_THRESHOLD * self._scale)
        radii = radii.clip(grid.ball_radius or _MIN_RADIUS, max(MAX_LEVEL, grid.ball_radius))
        if grid.ball_radius and h_value > _MIN_GREEDY_H and self._rng.random() < _GREEDY_PROBABILITY:
            directions[0], radii[0] = greedy_direction[0], grid.ball_radius

        images, deltas = grid.render_images(directions, radii)
        outcomes = yield images
        is_adversarial = np.array([outcome.met for outcome in outcomes])
        self._observe_decisions(
            gp.compute_posterior(deltas / radii.astype(np.float32)[:, None]),
            self._unit_radius / radii,
            2.0 * is_adversarial - 1,
        )
        if is_adversarial.any() or math.isfinite(self.objective_value):
            self.objective_value = math.log(grid.to_distance(float(boundary_radius)))
        else:
            self._scale = max(self._scale * _SCALE_DECAY, self._unit_radius / MAX_LEVEL)

    def _observe_decisions(self, posterior: JointPosterior, thresholds: Array, signs: Array) -> None:
        """Add a batch of decisions sequentially, each conditioned on the earlier ones."""
        mean, covariance = posterior.mean[:, 0].copy(), posterior.covariance.copy()
        values, noise = np.zeros((2, len(thresholds)))
        for index, (threshold, sign) in enumerate(zip(thresholds, signs, strict=True)):
            variance = max(covariance[index, index], 0)
            values[index], noise[index] = self._compute_site_parameters(mean[index], variance, threshold, sign)
            kalman_gain = covariance[index] / (variance + noise[index])
            mean += kalman_gain * (values[index] - mean[index])
            covariance -= np.outer(kalman_gain, covariance[index])
        self._gp.add_observations(posterior, values[:, None], noise)
        self._thresholds = np.append(self._thresholds, thresholds)[-self._gp.point_count :]
        self._signs = np.append(self._signs, signs)[-self._gp.point_count :]

    def _compute_site_parameters(
        self, mean: Array, variance: Array | float, threshold: Array, sign: Array
    ) -> tuple[Array, Array]:
        """Return the value and relative noise of the EP site for a decision, given its cavity `mean` and `variance`."""
        total_variance = variance + self._probit_noise
        std = np.sqrt(total_variance) * self._scale
        z_score = sign * (mean - threshold) / std
        hazard = np.exp(-(z_score**2) / 2 - log_ndtr(z_score)) / math.sqrt(2 * math.pi)
        variance_reduction = np.clip(hazard * (hazard + z_score), *_VARIANCE_REDUCTION_RANGE)
        return mean + sign * std * hazard / variance_reduction, total_variance / variance_reduction - variance

    def _refit_hyperparameters(self) -> None:
        """Run one damped EP update of all sites, and move the scale towards its maximum-likelihood value."""
        gp = self._gp
        mean, variance = gp.predict_leave_one_out()
        values, noise = self._compute_site_parameters(mean[:, 0], variance, self._thresholds, self._signs)
        squared_norm, effective_parameter_count = gp.compute_fit_statistics()
        variance_ratio = (max(squared_norm, 0) / self._scale**2 + _SCALE_PSEUDO_COUNT) / (
            max(effective_parameter_count, 0) + _SCALE_PSEUDO_COUNT
        )
        self._scale *= math.sqrt(variance_ratio)
        if gp.point_count > _MIN_POINTS_FOR_PRIOR_UPDATE:
            gp.update_prior(self._rng)
        new_precision, old_precision = _EP_STEP_SIZE / noise, (1 - _EP_STEP_SIZE) / gp.noise
        gp.values[:, 0] = (new_precision * values + old_precision * gp.values[:, 0]) / (new_precision + old_precision)
        gp.noise[:] = 1 / (new_precision + old_precision) / variance_ratio
