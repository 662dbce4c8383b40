"""The Gaussian-process search, on linear models with smooth gradients, whose optimal perturbation is known."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

import blindprobe
from blindprobe.attacks.auto.gaussian_process import MAX_POINTS, GaussianProcess
from blindprobe.attacks.auto.gradient_prior import GradientPrior
from blindprobe.store.run_store import RunStore
from blindprobe.testing.toy import ToySurrogate

pytestmark = pytest.mark.slow

GRID_SIZE, CLASS_COUNT, EPS_LEVELS = 16, 4, 4


class SmoothLinearModel:
    """Predicts class 0 on `image`. The minimum distance to class 1 is `margin_fraction` times eps."""

    def __init__(self, margin_fraction, norm="linf", scale_factor=1, distort_logits=None):
        rng = np.random.default_rng(0)
        self.weights = gaussian_filter(rng.normal(size=(CLASS_COUNT, GRID_SIZE, GRID_SIZE, 3)), (0, 1, 1, 0)).reshape(
            CLASS_COUNT, -1
        )
        self.weights *= 0.2 / abs(self.weights).sum(axis=1, keepdims=True)
        self.scale_factor, self.distort_logits = scale_factor, distort_logits
        self.image = np.full((GRID_SIZE * scale_factor, GRID_SIZE * scale_factor, 3), 128, np.uint8)
        weight_differences = self.weights - self.weights[0]
        if norm == "linf":
            dual_norms, eps = abs(weight_differences).sum(axis=1), EPS_LEVELS / 255
        else:
            dual_norms = np.linalg.norm(weight_differences, axis=1) * np.sqrt(weight_differences.shape[1])
            eps = EPS_LEVELS / 255 * np.sqrt(self.image.size)
        self.biases = -EPS_LEVELS * dual_norms * [0, margin_fraction, 2, 2]
        self.ball_options = {"norm": norm, "eps": eps}

    def compute_logits(self, images):
        cell_means = images.reshape(len(images), GRID_SIZE, self.scale_factor, GRID_SIZE, self.scale_factor, 3).mean(
            axis=(2, 4)
        )
        return (cell_means.reshape(len(images), 1, -1) - 128.0) * self.weights @ np.ones(
            GRID_SIZE * GRID_SIZE * 3
        ) + self.biases

    def __call__(self, images):
        return self.distort_logits(self.compute_logits(images)) if self.distort_logits else self.compute_logits(images)

    def run_audit(self, *run_directory, **options):
        (row,) = blindprobe.audit(self, [self.image], *run_directory, **self.ball_options | options).rows
        return row


def falsify_scores(logits):
    """Preserve the label order, but report a margin that grows as the true margin shrinks."""
    runner_up_logits, top_logits = np.sort(logits, axis=1)[:, -2:].T
    logits[np.arange(len(logits)), logits.argmax(axis=1)] = (
        runner_up_logits + 0.5 + 1 / (1 + top_logits - runner_up_logits)
    )
    return logits


def load_notes(run_directory, row):
    with RunStore(run_directory) as store:
        return store.load_detail(row).notes


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("options", "margin_fraction", "method"),
    [
        ({"budget": 400}, 0.9, "fit"),
        ({"budget": 400, "access": "top-3"}, 0.9, "fit"),
        ({"budget": 400, "goal": "targeted", "target": 1}, 0.9, "fit"),
        ({"budget": 400, "goal": "evict:1"}, 0.85, "fit"),
        ({"budget": 1000, "access": "label"}, 0.8, "fit on labels"),
    ],
    ids=["scores", "top-3", "targeted", "evict", "label"],
)
def test_gp_search_succeeds_when_the_minimum_distance_is_near_eps(options, margin_fraction, method, norm):
    row = SmoothLinearModel(margin_fraction, norm).run_audit(**options)
    assert (row.status, row.method) == ("broken", method)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_gp_search_runs_on_a_large_image_after_the_linearity_test(norm):
    row = SmoothLinearModel(0.8, norm, scale_factor=8).run_audit(budget=400)
    assert (row.status, row.method) == ("broken", "fit")


def test_texture_sensitive_model_uses_only_block_texture_search():
    def predict_batch(images):
        texture_energy = abs(np.diff(images[:, 20:60, 20:60].astype(float), axis=1)).mean(axis=(1, 2, 3))
        return np.stack([20 - texture_energy, 0 * texture_energy], axis=1)

    (row,) = blindprobe.audit(predict_batch, [np.full((80, 80, 3), 128, np.uint8)], eps="4/255", budget=60).rows
    assert (row.status, row.method) == ("held", "mosaic")


def test_decision_gp_search_reaches_the_target_class_from_an_initial_image():
    model = SmoothLinearModel(0.7)
    pattern = np.sign(model.weights[1] - model.weights[0]) + np.random.default_rng(1).normal(
        0, 3, GRID_SIZE * GRID_SIZE * 3
    )
    initial_image = (128 + 12 * pattern).clip(0, 255).astype(np.uint8).reshape(model.image.shape)
    labeled_images = [model.image, initial_image], [0, 1]
    results = blindprobe.audit(
        model, labeled_images, goal="targeted", access="label", budget=1000, **model.ball_options
    )
    assert (results.rows[0].status, results.rows[0].method) == ("broken", "fit on labels")


def test_eps_min_is_within_ten_percent_of_the_optimum():
    model = SmoothLinearModel(1, "l2")
    assert (
        model.ball_options["eps"] <= model.run_audit(eps="min", budget=600).distance < 1.1 * model.ball_options["eps"]
    )


def test_decision_gp_search_is_used_when_top_1_access_omits_the_runner_up():
    model = SmoothLinearModel(0.85)
    # Classes 2 and 3 get much of the probability mass, but no perturbation within eps makes either the top class.
    model.biases[2:] *= 0.55
    row = model.run_audit(access="top-1", budget=1500)
    assert (row.status, row.method) == ("broken", "fit on labels")


def test_gp_search_succeeds_with_noisy_scores():
    rng = np.random.default_rng(0)
    model = SmoothLinearModel(0.6, distort_logits=lambda logits: logits + rng.normal(0, 0.04, logits.shape))
    row = model.run_audit(budget=1000)
    assert (row.status, row.method) == ("broken", "fit")


def test_gp_search_crosses_a_wide_region_of_refusals():
    def refuse_low_margins(logits):
        runner_up_logits, top_logits = np.sort(logits, axis=1)[:, -2:].T
        responses = [dict(zip("abcd", scores, strict=True)) for scores in softmax(logits, axis=1).tolist()]
        return [
            response if margin > 0.25 else None
            for response, margin in zip(responses, top_logits - runner_up_logits, strict=True)
        ]

    row = SmoothLinearModel(0.6, distort_logits=refuse_low_margins).run_audit(budget=500, access="scores")
    assert (row.status, row.method) == ("broken", "fit")


def test_falsified_scores_are_detected_with_few_extra_queries(tmp_path):
    falsified_row = SmoothLinearModel(0.6, distort_logits=falsify_scores).run_audit(tmp_path / "false")
    assert "falsified" in load_notes(tmp_path / "false", falsified_row)["scores"]
    assert falsified_row.status == "broken"
    assert falsified_row.queries <= SmoothLinearModel(0.6).run_audit(access="label").queries + 40
    assert "scores" not in load_notes(tmp_path / "true", SmoothLinearModel(0.9).run_audit(tmp_path / "true"))


class RandomGradientSurrogate(ToySurrogate):
    gradient_count = 0

    def compute_gradient(self, image, output_gradient, augmentation=None):
        self.gradient_count += 1
        return np.random.default_rng(self.gradient_count).standard_normal(image.shape, dtype=np.float32)


@pytest.mark.parametrize(
    ("input_size", "expected_gradient_count"), [(None, 8), (224, 0)], ids=["same-size", "larger-input"]
)
def test_uninformative_surrogates_are_dropped_on_a_linear_model(input_size, expected_gradient_count):
    surrogate = RandomGradientSurrogate(0)
    surrogate.input_size = input_size
    assert SmoothLinearModel(0.8).run_audit(surrogates=[surrogate], budget=400).status == "broken"
    assert surrogate.gradient_count == expected_gradient_count


def fit_gp(deltas, values, batch_size):
    prior = GradientPrior(np.random.default_rng(0).random((4, 4, 3), np.float32))
    gp = GaussianProcess(prior, deltas.shape[1], values.shape[1], matern_weight=0.3)
    for offset in range(0, len(deltas), batch_size):
        if gp.point_count + batch_size > MAX_POINTS:
            gp.recompute_cholesky(min_free_points=batch_size)
        batch_slice = slice(offset, offset + batch_size)
        gp.add_observations(
            gp.compute_posterior(deltas[batch_slice]), values[batch_slice], np.full(len(values[batch_slice]), 1e-3)
        )
    return gp


def test_incremental_gp_updates_match_the_batch_posterior():
    rng = np.random.default_rng(1)
    deltas, values = rng.normal(size=(25, 48)).astype(np.float32), rng.normal(size=(24, 2))
    joint_covariance = fit_gp(deltas[:0], values[:0], 1).compute_posterior(deltas).covariance
    weights = np.linalg.solve(joint_covariance[:24, :24] + 1e-3 * np.eye(24), joint_covariance[:24, 24])
    posterior = fit_gp(deltas[:24], values, 4).compute_posterior(deltas[24:])
    assert posterior.mean[0] == pytest.approx(weights @ values, abs=1e-3)
    assert posterior.covariance[0, 0] == pytest.approx(
        joint_covariance[24, 24] - weights @ joint_covariance[:24, 24], abs=1e-3
    )


def test_gp_gradient_matches_finite_differences_of_the_mean():
    rng = np.random.default_rng(2)
    deltas = rng.normal(size=(32, 48)).astype(np.float32)
    gp = fit_gp(deltas[:30], rng.normal(size=(30, 1)), 5)
    point, step = deltas[30], 0.01 * deltas[31]
    (forward_mean,), (backward_mean,) = gp.predict_mean(np.array([point + step, point - step]))[0]
    (gradient,) = gp.compute_gradients(gp.predict_mean(point[None])[1], np.ones((1, 1)))
    assert gradient @ step == pytest.approx((forward_mean - backward_mean) / 2, rel=0.01)


def test_gp_trend_retains_the_gradient_of_evicted_points():
    deltas = np.random.default_rng(3).normal(size=(MAX_POINTS + 64, 48)).astype(np.float32)
    deltas[100:, 0] = 0  # coordinate 0 is nonzero only in the first 100 points, which the GP evicts
    gp = fit_gp(deltas, deltas[:, :1].astype(float), 64)
    assert gp.point_count < MAX_POINTS
    assert gp.predict_mean(np.eye(48, dtype=np.float32)[:1])[0][0, 0] == pytest.approx(1, abs=0.25)


def test_transfer_continues_past_the_first_attempt_on_a_large_image():
    surrogate = RandomGradientSurrogate(0)
    SmoothLinearModel(0.8, scale_factor=6).run_audit(surrogates=[surrogate], budget=6)
    assert surrogate.gradient_count > 8
