"""Score-based GP search: models each margin as a function of the perturbation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.attacks.auto.downsampled_grid import DownsampledGrid, compute_rms
from blindprobe.attacks.auto.gp_search import GpSearch
from blindprobe.attacks.auto.margins import MarginExtractor, has_visible_loss
from blindprobe.attacks.protocol import Steps
from blindprobe.threat.goal import Outcome

_EXPLORATION_FACTOR = 0.4
# Query count at which the gradient's running mean gives the new gradient a weight of 0.5. Averaging damps oscillation,
# because the optimum lies where the gradient of a ReLU network is discontinuous.
_GRADIENT_AVERAGING_QUERIES = 600
# If the predicted optimal margin is below this fraction of the clean margin, also query without exploration noise.
_GREEDY_MARGIN_FRACTION = 0.1
_GREEDY_QUERY_INTERVAL = 8
_MAX_QUERIES_WITHOUT_SIGNAL = 16  # the search stops if all margins are constant for this many queries
# Query limit if responses list only one score. A decision-based search is then more efficient, because adversarial
# decisions reveal the runner-up class.
_MAX_QUERIES_WITHOUT_RUNNER_UP = 240
_FRANK_WOLFE_STEP = 0.5  # fraction of the distance to the linearized optimum that an iterate moves per batch
_DUAL_ASCENT_STEPS, _DUAL_ASCENT_RATE = 8, 0.5

# GP hyperparameters: the initial value, the range, and the factor by which one refit may change them.
_INITIAL_MATERN_WEIGHT, _MATERN_WEIGHT_RANGE, _MATERN_WEIGHT_FACTOR = 0.1, (0.05, 10.0), 2
_INITIAL_NOISE, _NOISE_RANGE, _NOISE_FACTOR = 1e-4, (1e-5, 10.0), 5

# Parameters for a stochastic victim.
_INITIAL_STOCHASTIC_NOISE = 0.1
# Size of the random offset added to a query, in radii per standard deviation of the relative noise (capped at 1).
_OVERSHOOT_PER_SIGMA = 2.0
_GREEDY_MARGIN_SIGMAS = 0.5  # a greedy query needs a predicted margin this many standard deviations below 0

# Parameters that control the query radius.
_BACKOFF_FACTOR = 0.8  # multiplies the radius after a batch in which most responses had no visible loss
_MIN_RADIUS = 0.01
_RADIUS_GROWTH_FACTOR = 1.25  # under --eps min, multiplies the radius after each batch until the first success
_RADIUS_SHRINK_RANGE = (0.7, 0.98)  # under --eps min, bounds on the radius multiplier after a success


class _MarginEstimate(NamedTuple):
    """The linearized estimate of the margin that the search is minimizing."""

    scale: float
    clean_margin: float  # value of the linearized margin at the clean image
    optimal_margin: float  # value of the linearized margin at the perturbation that minimizes it


class ScoreGpSearch(GpSearch):
    """A GP search with one output per margin of `MarginExtractor`."""

    name = "fit"

    def __init__(self, grid: DownsampledGrid, rng: np.random.Generator, hints: Sequence[Array] = ()) -> None:
        problem = grid.problem
        self._margin_extractor = extractor = MarginExtractor(problem)
        super().__init__(grid, rng, hints, extractor.margin_count, _INITIAL_MATERN_WEIGHT)
        self.is_loss_based = not problem.threat.ball.is_minimizing
        self.best_outcome = problem.clean  # the outcome with the lowest loss
        self._best_delta = np.zeros(grid.size, np.float32)
        self._clean_margins = extractor.extract_margins([problem.clean])[0]
        self._noise = _INITIAL_STOCHASTIC_NOISE if problem.threat.is_stochastic else _INITIAL_NOISE
        # An untargeted goal is met by any one margin, so each is an objective. A targeted goal combines all in one.
        objective_count = 1 if problem.is_targeted else extractor.margin_count
        # Frank-Wolfe iterate of each objective.
        self._iterates: Array = np.zeros((objective_count, grid.size), np.float32)
        # Weights of the convex combination of margins that a targeted attack minimizes. Initially all are on the
        # largest.
        self._margin_weights: Array = np.eye(extractor.margin_count, dtype=np.float32)[self._clean_margins.argmax()]
        self._gradients = np.zeros_like(self._iterates)  # running mean of each objective's gradient
        self._radius = self._unit_radius
        self._radius_fraction = 1.0  # fraction of the radius at which scores are still visible
        self._has_succeeded = False
        self._query_count = self._next_greedy_query = 0
        self.add_observations(self._iterates[:1], [problem.clean])
        # Never evict the clean point: all later points have the same radius, so only it determines the radial slope.
        self._gp.pin_points()

    @property
    def has_no_signal(self) -> bool:
        """Whether every observed margin has equaled the clean image's."""
        return not self._gp.values.any()

    def render_scaled_best_image(self, factor: float) -> Array:
        """Return the image with `factor` times the perturbation of `best_outcome`."""
        images, _ = self._grid.render_images(self._best_delta[None] * np.float32(factor))
        return np.asarray(images[0])

    def add_observations(self, deltas: Array, outcomes: Sequence[Outcome]) -> None:
        """Add the `outcomes` of the perturbations `deltas`, (N, grid.size) in 8-bit levels, to the GP."""
        visible_indices = [index for index, outcome in enumerate(outcomes) if has_visible_loss(outcome)]
        if not visible_indices:
            return
        values = (
            self._margin_extractor.extract_margins([outcomes[index] for index in visible_indices]) - self._clean_margins
        )
        posterior = self._gp.compute_posterior(deltas[visible_indices] / np.float32(self._unit_radius))
        self._gp.add_observations(posterior, values, np.full(len(visible_indices), self._noise))
        best_index = min(visible_indices, key=lambda index: outcomes[index].loss)
        if outcomes[best_index].loss < self.best_outcome.loss:
            self.best_outcome, self._best_delta = outcomes[best_index], deltas[best_index].copy()

    def _get_stop_reason(self) -> str | None:
        if self._query_count >= _MAX_QUERIES_WITHOUT_SIGNAL and self.has_no_signal:
            return "no score differed from the clean image's"
        problem = self.problem
        is_runner_up_hidden = (
            self._margin_extractor.is_loss_only and problem.goal.is_top_label_goal and not problem.is_targeted
        )
        if (
            self._query_count >= _MAX_QUERIES_WITHOUT_RUNNER_UP
            and is_runner_up_hidden
            and not problem.threat.is_stochastic
        ):
            return "a single score does not reveal the runner-up class"
        return None

    def _run_batch(self, batch_size: int) -> Steps[None]:
        gradient_errors = self._gp.sample_gradient_errors(batch_size, self._rng, is_approximate=self._is_far_from_goal)
        estimate = self._select_margin(gradient_errors[0])
        directions = self._grid.compute_steepest_directions(
            self.gradient + np.float32(_EXPLORATION_FACTOR * (estimate.scale or 1)) * gradient_errors
        )
        images, deltas = self._render_candidates(directions, gradient_errors)
        if self._should_query_greedily(estimate):
            greedy_direction = self._grid.compute_steepest_directions(self.gradient[None])
            images[:1], deltas[:1] = self._grid.render_images(greedy_direction, np.full(1, self._radius))
            self._next_greedy_query = self._query_count + _GREEDY_QUERY_INTERVAL
        outcomes = yield images
        self._query_count += batch_size
        self.add_observations(deltas, outcomes)

        missing_loss_count = sum(not has_visible_loss(outcome) and not outcome.met for outcome in outcomes)
        self._radius_fraction = (
            self._radius_fraction * _BACKOFF_FACTOR
            if missing_loss_count > batch_size / 2
            else min(self._radius_fraction / _BACKOFF_FACTOR**0.5, 1)
        )
        # On a stochastic victim the minimum observed loss is biased by noise, so use the GP's prediction.
        if self.is_loss_based and self.problem.threat.is_stochastic:
            self.objective_value = estimate.optimal_margin + self.problem.loss_std
        elif self.is_loss_based:
            self.objective_value = self.problem.goal.get_remaining_margin(self.best_outcome)
        else:
            self._update_radius(estimate, any(map(self.problem.is_confidently_adversarial, outcomes)))

    def _select_margin(self, gradient_error: Array) -> _MarginEstimate:
        """Take a Frank-Wolfe step on each iterate, and set `gradient` to that of the lowest sampled margin."""
        gp, problem, margin_count = self._gp, self.problem, self._margin_extractor.margin_count
        # If the only margin is the loss, the goal may be met at a value other than 0.
        clean_margins = (
            self._clean_margins
            + (problem.goal.get_remaining_margin(self.best_outcome) - self.best_outcome.loss)
            * self._margin_extractor.is_loss_only
        )
        margin_changes, kernel_terms = gp.predict_mean(self._iterates)
        # A targeted goal has one iterate, so repeat its prediction for each margin.
        if problem.is_targeted:
            margin_changes, kernel_terms = (
                margin_changes.repeat(margin_count, axis=0),
                kernel_terms.repeat(margin_count, axis=0),
            )
        gradients = -gp.compute_gradients(kernel_terms, np.eye(margin_count))
        margin_intercepts = clean_margins + margin_changes.diagonal() + np.vecdot(self._iterates, gradients)
        scales = gp.scales.astype(np.float32)
        if problem.is_targeted:
            self._update_margin_weights(gradients, margin_intercepts)
            gradients, margin_intercepts, scales = (
                self._margin_weights[None] @ margin_values for margin_values in (gradients, margin_intercepts, scales)
            )

        optima = self._maximize_dot_products(gradients)
        if scales.any():
            self._iterates += (optima - self._iterates) * np.float32(_FRANK_WOLFE_STEP)
        self._gradients += (gradients - self._gradients) * np.float32(
            _GRADIENT_AVERAGING_QUERIES / (_GRADIENT_AVERAGING_QUERIES + self._query_count)
        )
        # Thompson sampling over the margins: add a sample of the posterior error, times each margin's scale.
        sampled_gradients = gradients + scales[:, None] * gradient_error
        best_index = int(
            np.argmin(margin_intercepts - np.vecdot(self._maximize_dot_products(sampled_gradients), sampled_gradients))
        )
        self.gradient = self._gradients[best_index]
        return _MarginEstimate(
            scales[best_index],
            margin_intercepts[best_index],
            margin_intercepts[best_index] - optima[best_index] @ gradients[best_index],
        )

    def _update_margin_weights(self, gradients: Array, margin_intercepts: Array) -> None:
        """Find the weights of the margins whose optimal perturbation minimizes the largest margin.

        A target class must outscore every runner-up. This is dual ascent: a margin's weight grows while that margin
        remains above the others.
        """
        for _ in range(_DUAL_ASCENT_STEPS):
            margin_decreases = gradients @ self._maximize_dot_products(self._margin_weights[None] @ gradients)[0]
            if not margin_decreases.any():
                return
            remaining_margins = margin_intercepts - margin_decreases
            step = (
                _DUAL_ASCENT_RATE
                * (remaining_margins - self._margin_weights @ remaining_margins)
                / abs(margin_decreases).max()
            )
            weights = np.maximum(self._margin_weights + step, 0).astype(np.float32)
            self._margin_weights = weights / weights.sum()

    def _maximize_dot_products(self, gradients: Array) -> Array:
        """Return the feasible perturbation that maximizes the dot product with each gradient, in the GP's units."""
        deltas = self._grid.compute_steepest_directions(gradients) * np.float32(self._radius)
        return self._grid.clip_to_pixel_range(deltas) / np.float32(self._unit_radius)

    def _render_candidates(self, directions: Array, gradient_errors: Array) -> tuple[Array, Array]:
        """Return the images and their perturbations. They exceed the ball if noise would mask small differences."""
        radius = max(self._radius * self._radius_fraction, _MIN_RADIUS)
        if not self.problem.threat.is_stochastic:
            return self._grid.render_images(directions, np.full(len(directions), radius))
        overshoot = _OVERSHOOT_PER_SIGMA * math.sqrt(min(self._noise, 1))
        return self._grid.render_images(
            (directions + overshoot * gradient_errors / compute_rms(gradient_errors)[:, None]) * np.float32(radius)
        )

    def _should_query_greedily(self, estimate: _MarginEstimate) -> bool:
        if self._query_count < self._next_greedy_query or not estimate.scale:
            return False
        if self.problem.threat.is_stochastic:
            return bool(estimate.optimal_margin < -_GREEDY_MARGIN_SIGMAS * self.problem.loss_std)
        return (
            bool(estimate.optimal_margin < _GREEDY_MARGIN_FRACTION * abs(estimate.clean_margin))
            or self._radius_fraction < 1
        )

    def _update_radius(self, estimate: _MarginEstimate, is_adversarial: bool) -> None:
        """For `--eps min`: increase the radius until the first success, then reduce it after each success."""
        margin_decrease = estimate.clean_margin - estimate.optimal_margin
        # Fraction of the radius at which the linearized margin reaches 0.
        required_fraction = (
            estimate.clean_margin / margin_decrease if min(margin_decrease, estimate.clean_margin) > 0 else 1.0
        )
        self._has_succeeded |= is_adversarial
        if self._has_succeeded:
            self.objective_value = min(
                self.objective_value, math.log(self._grid.to_distance(self._radius * max(required_fraction, 1)))
            )
        if is_adversarial:
            self._radius = self._grid.round_radius_down(
                self._radius * float(np.clip(required_fraction, *_RADIUS_SHRINK_RANGE))
            )
        elif not self._has_succeeded:
            self._radius = min(self._radius * _RADIUS_GROWTH_FACTOR, MAX_LEVEL)

    def _refit_hyperparameters(self) -> None:
        gp, matern_weight, noise = self._gp, self._gp.matern_weight, self._noise
        matern_weights = np.clip(
            [matern_weight * _MATERN_WEIGHT_FACTOR, matern_weight / _MATERN_WEIGHT_FACTOR], *_MATERN_WEIGHT_RANGE
        ).tolist()
        noise_variances = np.clip([noise * _NOISE_FACTOR, noise / _NOISE_FACTOR], *_NOISE_RANGE).tolist()
        choices = [
            (matern_weight, noise),
            *((candidate_value, noise) for candidate_value in matern_weights),
            *((matern_weight, candidate_value) for candidate_value in noise_variances),
        ]
        gp.matern_weight, self._noise = gp.select_hyperparameters(choices)
        gp.update_prior(self._rng)
        gp.noise[:] = self._noise
