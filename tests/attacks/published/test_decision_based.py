"""Decision-based attacks and `DecisionBoundary`, on a half-space whose minimum distance is known."""

import itertools

import numpy as np
import pytest

from blindprobe.arrays import MAX_LEVEL, compute_l2_norm, normalize_l2, to_unit_range
from blindprobe.attacks.common.boundary import INITIALIZATION_FAILED_REASON, DecisionBoundary, iter_blocks, sample_signs
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.registry import make_attack
from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.goal.base import GoalContext
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat

pytestmark = pytest.mark.slow

LINF_ATTACKS = [("rays", "linf"), ("adba", "linf"), ("sign-flip:cell=1", "linf"), ("hopskipjump", "linf")]
ALL_ATTACKS = [*LINF_ATTACKS, ("hopskipjump", "l2"), ("cgba", "l2")]
MIN_DISTANCES = {"linf": 10.3 / MAX_LEVEL, "l2": 0.6}


def make_problem(norm, shape=(8, 8, 3), *, eps="min", pixels="8bit", initial_image=None):
    pixel_format = PixelFormat.from_text(pixels)
    goal = GoalSpec("untargeted" if initial_image is None else "targeted")
    threat = ThreatModel(
        Ball.from_options(norm, eps, is_quantized=pixel_format.is_quantized),
        Access.from_options("label"),
        goal,
        pixel_format,
    )
    clean_scores = VisibleScores(("clean",), None)
    goal_context = GoalContext(clean_scores, frozenset(["clean"]), frozenset(["other"]))
    goal = goal.goal_class.from_context(goal, threat.access, ResponseSchema(access=threat.access), goal_context)
    return Problem(
        pixel_format.convert_images(np.full(shape, 128, np.uint8)),
        threat,
        goal,
        goal.evaluate_scores(clean_scores),
        initial_image,
    )


def make_half_space_oracle(problem, normal=None):
    """Return an `is_adversarial(image)` predicate whose boundary is `MIN_DISTANCES[norm]` from the clean image.

    `normal` is the boundary's normal vector. By default it varies as a cosine along the image height.
    """
    if normal is None:
        normal = np.broadcast_to(np.cos(np.linspace(0.2, 2.9, problem.shape[0]))[:, None, None], problem.shape)
    threshold = MIN_DISTANCES[problem.norm] * (
        np.abs(normal).sum() if problem.norm == "linf" else compute_l2_norm(normal)
    )
    return lambda image: ((to_unit_range(image) - problem.image) * normal).sum() > threshold


def run_steps(steps, problem, is_adversarial, budget=3000):
    """Return the result of `steps` (None if unfinished), and each query's distance (infinite if not adversarial)."""
    distances, outcomes = [], None
    while len(distances) < budget:
        try:
            images = steps.send(outcomes)
        except StopIteration as stop:
            return stop.value, distances
        assert images.shape[1:] == problem.shape and 1 <= len(images) <= 10 and np.isfinite(images).all()
        images = problem.threat.pixels.convert_images(images)
        outcomes = [
            problem.goal.evaluate_scores(VisibleScores(("other" if is_adversarial(image) else "clean",), None))
            for image in images
        ]
        distances += [
            problem.distance(image) if outcome.met else np.inf for image, outcome in zip(images, outcomes, strict=True)
        ]
    return None, distances


def run_attack(attack_name, problem, is_adversarial, budget=3000):
    return run_steps(
        make_attack(attack_name).search(problem, np.random.default_rng(0)), problem, is_adversarial, budget
    )


@pytest.mark.parametrize("pixels", ["8bit", "float"])
@pytest.mark.parametrize(("attack_name", "norm"), ALL_ATTACKS)
def test_attack_approaches_the_minimum_distance(attack_name, norm, pixels):
    problem = make_problem(norm, pixels=pixels)
    _, distances = run_attack(attack_name, problem, make_half_space_oracle(problem))
    assert MIN_DISTANCES[norm] * 0.999 <= min(distances) < MIN_DISTANCES[norm] * 1.3


@pytest.mark.parametrize(("attack_name", "norm"), ALL_ATTACKS[2:])
def test_targeted_attack_reduces_the_distance_from_the_initial_image(attack_name, norm):
    initial_image = np.full((8, 8, 3), 0.9, np.float32)
    initial_image[6:] = 0.1
    initial_image[2:4] = 0.2
    problem = make_problem(norm, initial_image=initial_image)
    _, distances = run_attack(attack_name, problem, make_half_space_oracle(problem))
    assert min(distances) < MIN_DISTANCES[norm] * 1.3 < min(distances[:5])


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 3), (3, 17, 1), (9, 2, 3)])
@pytest.mark.parametrize(("attack_name", "norm"), [*ALL_ATTACKS, ("sign-flip", "linf")])
def test_attack_succeeds_on_any_image_shape(attack_name, norm, shape):
    problem = make_problem(norm, shape)
    _, distances = run_attack(attack_name, problem, lambda image: image[0, 0, 0] < 100, 400)
    assert np.isfinite(min(distances))


@pytest.mark.parametrize(("attack_name", "norm"), ALL_ATTACKS)
def test_attack_returns_a_stop_reason_if_no_image_is_adversarial(attack_name, norm):
    stop_reason, _ = run_attack(attack_name, make_problem(norm, (4, 4, 1)), lambda image: False)
    assert stop_reason == INITIALIZATION_FAILED_REASON or "no block flip" in stop_reason


@pytest.mark.parametrize("pixels", ["8bit", "float"])
@pytest.mark.parametrize("probability", [0.5, 1])
@pytest.mark.parametrize(("attack_name", "norm"), ALL_ATTACKS)
def test_attack_handles_a_boundary_at_the_clean_image(attack_name, norm, probability, pixels):
    rng = np.random.default_rng(1)
    with np.errstate(all="raise", under="ignore"):
        stop_reason, distances = run_attack(
            attack_name, make_problem(norm, (4, 4, 1), pixels=pixels), lambda _: rng.random() < probability, 500
        )
    assert stop_reason or len(distances) >= 500


def test_initialization_succeeds_if_only_coarse_noise_is_adversarial():
    problem = make_problem("linf", (32, 32, 3))
    delta, _ = run_steps(
        DecisionBoundary(problem, np.random.default_rng(0)).find_initial_perturbation(),
        problem,
        lambda image: image.mean() > 170,
    )
    assert (problem.image + delta).mean() > 169.5 / MAX_LEVEL


def test_fractional_radius_rounds_that_fraction_of_pixels_up():
    problem = make_problem("linf", (64, 64, 3))
    boundary = DecisionBoundary(problem, np.random.default_rng(0))
    unit_delta = np.ones(problem.shape, np.float32)
    assert boundary.render_image(unit_delta * 8.3 / MAX_LEVEL).mean() == pytest.approx(136.3, abs=0.02)
    for levels in range(-128, 128):
        assert (boundary.render_image(unit_delta * (levels / MAX_LEVEL)) == 128 + levels).all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", "11/255"), ("l2", "0.7")])
def test_shrink_to_boundary_queries_inside_the_ball_first(norm, eps):
    problem = make_problem(norm, eps=eps)
    initial_delta = np.full(problem.shape, 0.4, np.float32)
    steps = DecisionBoundary(problem, np.random.default_rng(0)).shrink_to_boundary(initial_delta, 0.001)
    _, distances = run_steps(steps, problem, make_half_space_oracle(problem, initial_delta))
    assert problem.threat.ball.contains_distance(distances[0])


def test_one_level_probes_estimate_the_boundary_normal():
    problem, rng = make_problem("l2"), np.random.default_rng(0)
    true_normal = normalize_l2(rng.standard_normal(problem.shape, dtype=np.float32))
    boundary, is_adversarial = DecisionBoundary(problem, rng), make_half_space_oracle(problem, true_normal)
    delta, _ = run_steps(
        boundary.shrink_to_boundary(true_normal * 2, boundary.get_tolerance(0)), problem, is_adversarial
    )
    steps = boundary.estimate_normal(
        delta, lambda: sample_signs(rng, problem.shape) / MAX_LEVEL, 1995, should_subtract_baseline=True
    )
    normal, distances = run_steps(steps, problem, is_adversarial)
    assert len(distances) == 1995
    assert (normal * true_normal).sum() > 0.85


def test_iter_blocks_halves_in_channel_major_order():
    blocks = [block.tolist() for block in iter_blocks((1, 3, 2))]
    assert blocks[:3] == [[0, 2, 4, 1, 3, 5], [0, 2, 4], [1, 3, 5]]
    assert list(itertools.chain(*blocks[-6:])) == blocks[0]


@pytest.mark.parametrize(
    "spec", ["rays:tolerance=0", "sign-flip:alpha=0", "sign-flip:cell=0", "hopskipjump:probes=0", "cgba:levels=0"]
)
def test_invalid_parameter_error_names_the_parameter(spec):
    with pytest.raises(UsageError, match=spec.partition(":")[2].partition("=")[0] + " must be"):
        make_attack(spec)
