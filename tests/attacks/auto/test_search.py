"""`auto` without surrogates on the toy model, where an adversarial linf perturbation must exceed the margin."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.models import CLASS_NAMES, make_labeled_images, predict_probabilities

import blindprobe
from blindprobe.attacks.auto.block_texture_search import search_block_textures
from blindprobe.attacks.auto.improvement_model import ImprovementModel
from blindprobe.attacks.auto.local_refinement import refine_locally
from blindprobe.attacks.auto.objectives import LossObjective, StallCriterion, run_until_stalled
from blindprobe.attacks.auto.perturbation import Perturbation
from blindprobe.attacks.auto.search import Auto
from blindprobe.attacks.common.driver import observe_steps
from blindprobe.attacks.protocol import ask
from blindprobe.testing.toy import get_class_patterns, logits

pytestmark = pytest.mark.slow

MARGINS = (3, 4, 3, 40)


@pytest.fixture
def run_audit(tmp_path):
    return lambda model, margins=MARGINS, **options: blindprobe.audit(
        model, make_labeled_images(*margins), tmp_path / "run", **options
    )


@pytest.mark.parametrize("ball_options", [{"eps": "8/255"}, {"norm": "l2", "eps": 0.45}], ids=["linf", "l2"])
@pytest.mark.parametrize("access", ["scores", "top-2", "labels-2", "label"])
@pytest.mark.parametrize("goal", ["untargeted", "targeted", "evict:1"])
def test_auto_succeeds_on_vulnerable_images_and_exhausts_the_budget_on_a_robust_one(
    run_audit, goal, access, ball_options
):
    results = run_audit(logits, goal=goal, access=access, budget=1500, **ball_options)
    assert [row.status for row in results.rows] == ["broken"] * 3 + ["held"]
    assert results.rows[-1].queries == 1500


@pytest.mark.parametrize(
    "distort_scores",
    [
        lambda scores: scores.round(1),
        lambda scores: 1.0 * (scores == scores.max(axis=1, keepdims=True)),
        lambda scores: np.where(scores == scores.max(axis=1, keepdims=True), 1.5 - scores, 0).clip(0, 1),
    ],
    ids=["rounded", "saturated", "reversed"],
)
def test_auto_succeeds_despite_uninformative_or_misleading_scores(run_audit, distort_scores):
    def predict_batch(images):
        return [
            dict(zip(CLASS_NAMES, scores, strict=True))
            for scores in distort_scores(predict_probabilities(images)).tolist()
        ]

    results = blindprobe.audit(predict_batch, make_labeled_images(5, 5, 5)[0], goal="untargeted", budget=1000)
    assert [row.status for row in results.rows] == ["broken"] * 3


@pytest.mark.parametrize("access", ["scores", "label"])
def test_eps_min_finds_a_distance_near_the_true_minimum(run_audit, access):
    results = run_audit(logits, (5, 20, 40), eps="min", access=access, budget=1500)
    for row, margin in zip(results.rows, (5, 20, 40), strict=True):
        assert (row.status, row.queries) == ("broken", 1500)
        assert 0.6 * margin < row.distance * 255 <= 1.25 * margin + 1


def test_run_until_stalled_keeps_the_perturbation_consistent_with_its_loss(run_audit):
    loss_matches = []

    @dataclass(frozen=True)
    class StallingAuto(Auto):
        def search(self, problem, rng):
            objective = LossObjective(perturbation := Perturbation.create(problem, rng), problem.clean)
            objective.has_no_signal = False
            while True:
                yield from run_until_stalled(refine_locally(objective, rng), objective, StallCriterion(3, 1.0))
                loss_matches.append(
                    (yield from ask(perturbation.render_image(perturbation.radius))).loss == objective.outcome.loss
                )

    run_audit(logits, (40,), attack=StallingAuto(), budget=200)
    assert len(loss_matches) > 20 and all(loss_matches)


def test_block_texture_search_explores_other_patterns_after_a_strong_warm_start(run_audit):
    queried_images = []

    @dataclass(frozen=True)
    class WarmStartAuto(Auto):
        def search(self, problem, rng):
            perturbation = Perturbation.create(problem, rng)
            perturbation.replace_delta(-perturbation.radius * get_class_patterns(problem.shape)[0].astype(np.float32))
            objective = LossObjective(perturbation, (yield from ask(perturbation.render_image(perturbation.radius))))
            return (
                yield from observe_steps(
                    search_block_textures(objective, rng), lambda images, _: queried_images.append(images.tobytes())
                )
            )

    run_audit(logits, (40,), attack=WarmStartAuto(), budget=30)
    assert len(set(queried_images[:20])) > 10


def test_improvement_model_matches_the_exact_gaussian_process_posterior():
    rng = np.random.default_rng(0)
    cell_covariance, pattern_covariance = (
        np.float32(covariance_factor @ covariance_factor.T + np.eye(len(covariance_factor)))
        for covariance_factor in map(rng.random, [(5, 5), (3, 3)])
    )
    model, prior_covariance = (
        ImprovementModel(cell_covariance, pattern_covariance),
        np.kron(cell_covariance, pattern_covariance),
    )
    deltas, improvements = rng.normal(size=(4, 15)).astype(np.float32), rng.normal(size=4)
    for delta, improvement in zip(deltas, improvements, strict=True):
        model.record_improvement(delta.reshape(5, 3), improvement)
    observed_covariance = deltas @ prior_covariance @ deltas.T
    weights = np.linalg.solve(
        observed_covariance + 0.2 * np.diag(observed_covariance.diagonal()), deltas @ prior_covariance
    )
    coefficients, mask = np.eye(3, dtype=np.float32)[[0, 1, 2, 0, 1]], np.float32([0, 1, 1, 0, 0])
    mean, variance = model.predict_improvements(coefficients, mask[None], np.float32([1.5]))
    for pattern_index in range(3):
        candidate_delta = (mask[:, None] * (1.5 * np.eye(3)[pattern_index] - coefficients)).ravel()
        assert mean[0, pattern_index] == pytest.approx(improvements @ weights @ candidate_delta, rel=1e-3)
        expected_variance = (
            candidate_delta @ (1.2 * prior_covariance - prior_covariance @ deltas.T @ weights) @ candidate_delta
        )
        assert variance[0, pattern_index] == pytest.approx(expected_variance, rel=1e-3)
