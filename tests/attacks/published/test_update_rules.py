"""Checks each attack against its published update rule, by stepping its generator without the engine."""

from dataclasses import replace

import numpy as np
import pytest

from blindprobe import UsageError
from blindprobe.arrays import to_unit_range
from blindprobe.attacks.common import gradient_estimation
from blindprobe.attacks.common.gradient_estimation import MomentumDescent, estimate_gradient
from blindprobe.attacks.common.spaces import make_space
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.published.ppba import MoveCounts
from blindprobe.attacks.registry import make_attack
from blindprobe.responses.access import Access
from blindprobe.responses.response import get_index_labels
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.testing import toy
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec, Outcome
from blindprobe.threat.goal.base import GoalContext
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat

SHAPE = (8, 8, 3)


def make_threat(norm="linf", eps=0.05, goal="untargeted", access="scores", pixels="float"):
    return ThreatModel(
        Ball(norm, eps), Access.from_options(access), GoalSpec.from_options(goal), PixelFormat.from_text(pixels), 10**9
    )


def evaluate_images(problem, images):
    logits = toy.logits(problem.threat.pixels.convert_images(images))
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return [
        problem.goal.evaluate_scores(
            problem.threat.access.restrict_scores(VisibleScores(get_index_labels(6), row, True))
        )
        for row in log_probabilities
    ]


def make_problem(shape=SHAPE, margin=20, **settings):
    threat = make_threat(**settings)
    pixels = threat.pixels.convert_images(toy.picture(0, margin, shape))
    goal_context = GoalContext(VisibleScores(("0",), None), frozenset("0"), frozenset("1"))
    goal = threat.goal.goal_class.from_context(
        threat.goal, threat.access, ResponseSchema(access=threat.access), goal_context
    )
    problem = Problem(pixels, threat, goal, None, to_unit_range(toy.picture(1, 60, shape)))
    return replace(problem, clean=evaluate_images(problem, pixels[None])[0])


def run_steps(spec, problem, step_count):
    """Return the first `step_count` batches of candidates, each paired with its outcomes."""
    search, outcomes, steps = make_attack(spec).search(problem, np.random.default_rng(0)), None, []
    for _ in range(step_count):
        images = search.send(outcomes).copy()
        outcomes = evaluate_images(problem, images)
        steps.append((images, outcomes))
    return steps


def estimate_nes_gradient(compute_loss, space, sample_count, **settings):
    """Return the NES estimate at the clean image. `compute_loss` returns None if the label is not listed."""
    problem = make_problem(**{key: value for key, value in settings.items() if key == "pixels"})
    space, penalty = make_space(space, SHAPE, 20, 0), settings.get("penalty", 0.0)
    steps = estimate_gradient(
        problem, problem.image, space, np.random.default_rng(0), sample_count, 0.01, penalty=penalty
    )
    outcomes = None
    try:
        while True:
            deltas = to_unit_range(problem.threat.pixels.convert_images(steps.send(outcomes))) - problem.image
            outcomes = [
                Outcome(False, 0, 0, loss, None if loss is None else 0, None) for loss in map(compute_loss, deltas)
            ]
    except StopIteration as stop_iteration:
        return stop_iteration.value[0]


TRUE_GRADIENT = np.random.default_rng(1).standard_normal(SHAPE).astype(np.float32)


def compute_quadratic_loss(delta):
    return 7 + float((TRUE_GRADIENT * delta).sum() + 50 * (delta**2).sum())


@pytest.mark.parametrize("pixels", ["float", "8bit"])
def test_nes_estimate_matches_a_known_gradient(pixels):
    estimate = estimate_nes_gradient(compute_quadratic_loss, "pixels", 20_000, pixels=pixels)
    assert np.linalg.norm(estimate - TRUE_GRADIENT) < 0.2 * np.linalg.norm(TRUE_GRADIENT)


def test_nes_estimate_in_a_subspace_is_the_projected_gradient():
    space = make_space("dct", SHAPE, 20, 0)
    projection = space.expand_coefficients(space.compress_image(TRUE_GRADIENT)) * TRUE_GRADIENT.size / 20
    assert np.linalg.norm(
        estimate_nes_gradient(compute_quadratic_loss, "dct", 4000) - projection
    ) < 0.2 * np.linalg.norm(projection)


def test_nes_estimate_is_independent_of_the_chunk_size(monkeypatch):
    unchunked_estimate = estimate_nes_gradient(compute_quadratic_loss, "pixels", 50)
    monkeypatch.setattr(gradient_estimation, "MAX_CHUNK_VALUES", 7 * TRUE_GRADIENT.size)
    np.testing.assert_allclose(
        estimate_nes_gradient(compute_quadratic_loss, "pixels", 50), unchunked_estimate, atol=1e-3
    )


def test_unlisted_probe_drops_its_pair_or_incurs_the_penalty():
    def compute_one_sided_loss(delta):
        return None if (TRUE_GRADIENT * delta).sum() > 0 else 7.0

    assert not estimate_nes_gradient(compute_one_sided_loss, "pixels", 500).any()
    assert (
        np.corrcoef(
            estimate_nes_gradient(compute_one_sided_loss, "pixels", 2000, penalty=1.0).ravel(), TRUE_GRADIENT.ravel()
        )[0, 1]
        > 0.8
    )


def test_momentum_descent_ignores_nan_losses_and_halves_lr_when_the_loss_rises():
    descent = MomentumDescent(lr=0.01, min_lr=0.004, momentum=0.9, window=3)
    learning_rates = []
    for loss in (5, 4, 3, 2, 3.5, 4, 5, 6, np.nan):
        previous_velocity = descent.velocity
        descent.update_velocity(np.ones(2), np.array([loss]))
        learning_rates.append(descent.lr)
    assert learning_rates == [0.01] * 4 + [0.005] * 3 + [0.004] * 2
    assert descent.velocity is previous_velocity and previous_velocity == pytest.approx(1 - 0.9**8)


def test_ppba_samples_by_equation_10():
    move_counts = MoveCounts(60_000)
    for move, is_effective, repeat_count in [(-1, True, 3), (0, False, 2), (1, True, 1), (1, False, 7)]:
        for _ in range(repeat_count):
            move_counts.record_moves(np.full(60_000, move), is_effective)
    success_rates = np.array([4 / 5, 1 / 4, 2 / 10])
    moves = move_counts.sample_moves(np.random.default_rng(0))
    assert [np.mean(moves == move) for move in (-1, 0, 1)] == pytest.approx(
        success_rates / success_rates.sum(), abs=0.006
    )


@pytest.mark.parametrize(
    ("spec", "expected_flags"), [("ppba", {True, False}), ("ppba:preset=code", {False}), ("prba", set())]
)
def test_ppba_variant_determines_which_steps_update_the_move_counts(monkeypatch, spec, expected_flags):
    recorded_flags = set()
    monkeypatch.setattr(MoveCounts, "record_moves", lambda self, moves, is_effective: recorded_flags.add(is_effective))
    run_steps(spec, make_problem(), 30)
    assert recorded_flags == expected_flags


def test_ppba_moves_each_coefficient_by_rho_from_the_best_image():
    problem, space = make_problem(norm="l2", eps=5), make_space("dct", SHAPE, 20, 0)
    best_image, best_loss = problem.image, problem.clean.margin
    for (image,), (outcome,) in run_steps("ppba:m=20", problem, 30):
        moves = space.compress_image(image - best_image) / 0.01
        assert set(moves.round(2)) <= {-1, 0, 1}
        np.testing.assert_allclose(best_image + space.expand_coefficients(0.01 * moves), image, atol=1e-6)
        if outcome.margin < best_loss:
            best_image, best_loss = image, outcome.margin
    assert best_loss < problem.clean.margin


def test_simba_tries_the_other_sign_only_after_a_failure():
    problem, space = make_problem(norm="l2", eps=5), make_space("dct", SHAPE, 192, 0)
    best_image, best_loss = problem.image, problem.clean.log_loss
    index, sign, query_costs = 0, -1, set()
    for (image,), (outcome,) in run_steps("simba", problem, 60):
        np.testing.assert_allclose(image, best_image + sign * 0.2 * space.get_row(index), atol=1e-6)
        if (has_lower_loss := outcome.log_loss < best_loss) or sign == 1:
            query_costs.add(1 if sign == -1 else 2)
            best_image, best_loss = (image, outcome.log_loss) if has_lower_loss else (best_image, best_loss)
            index, sign = index + 1, -1
        else:
            sign = 1
    assert query_costs == {1, 2}


@pytest.mark.parametrize(
    ("spec", "settings", "probe_count"),
    [
        ("ppba", {}, 0),
        ("prba", {"pixels": "8bit"}, 0),
        ("nes", {}, 50),
        ("nes", {"pixels": "8bit"}, 50),
        ("nes:preset=baseline", {}, 100),
        ("nes:preset=baseline,space=dct", {"norm": "l2"}, 10),
        ("bandits", {}, 2),
        ("bandits:space=pixels", {"norm": "l2", "pixels": "8bit"}, 2),
        ("partial-info", {"goal": "targeted"}, 100),
        ("partial-info:preset=paper", {"goal": "targeted"}, 50),
        ("label-only:delta=0.01,regrow=0.01", {"goal": "targeted", "access": "label"}, 5000),
        ("label-only:preset=paper", {"goal": "targeted", "access": "labels-3"}, 2500),
    ],
)
def test_step_cost_is_the_probe_count_plus_one(spec, settings, probe_count):
    problem, batch_sizes = make_problem(**settings), [probe_count, 1] if probe_count else [1]
    assert [len(images) for images, _ in run_steps(spec, problem, 2 * len(batch_sizes))] == 2 * batch_sizes
    assert make_attack(spec).step_cost(problem.threat) == probe_count + 1


def test_large_images_are_probed_in_chunks():
    problem = make_problem((224, 224, 3), goal="targeted", access="label")
    assert next(make_attack("label-only:eps0=1").search(problem, np.random.default_rng(0))).nbytes < 10e6


@pytest.mark.parametrize("spec", ["nes", "nes:space=dct", "bandits", "ppba", "simba", "simba:space=pixels"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("l2", 1.0)])
def test_probes_are_nonzero_after_8_bit_quantization(spec, norm, eps):
    problem = make_problem((96, 96, 3), norm=norm, eps=eps, pixels="8bit")
    ((images, _),) = run_steps(spec, problem, 1)
    assert all((image != problem.pixels).any() for image in problem.threat.pixels.convert_images(images))


def test_bandits_measures_the_same_derivative_with_enlarged_probes():
    problem = make_problem(margin=1, norm="l2", eps=5)
    small_probe_delta, large_probe_delta = (
        run_steps(spec, problem, 6)[-1][0] - problem.image for spec in ("bandits", "bandits:sigma=0.002")
    )
    assert np.linalg.norm(large_probe_delta - small_probe_delta) < 0.05 * np.linalg.norm(small_probe_delta)


def test_partial_info_backtracks_on_lr_and_then_on_the_radius():
    problem = make_problem(goal="targeted", access="top-1")
    candidates = [images[0] for images, _ in run_steps("partial-info", problem, 10)[1:]]
    radii = [problem.distance(image) for image in candidates]
    initial_distance = problem.distance(problem.start)
    assert radii == pytest.approx([0.05] * 4 + [initial_distance - 0.25] * 4 + [initial_distance - 0.125], abs=1e-5)


def test_label_only_scores_a_probe_by_its_ranks():
    problem = make_problem(goal="targeted", access="labels-5")
    steps = make_attack("label-only:draws=4").make_loss_query(problem, np.random.default_rng(0))(
        np.stack([problem.image] * 2)
    )
    noisy_images = next(steps)
    assert 0.0019 < np.abs(noisy_images - problem.image).max() <= 0.002 + 1e-6
    with pytest.raises(StopIteration) as stop_iteration:
        steps.send([Outcome(False, 0, 0, 0, rank, None) for rank in (0, 0, 0, 0, 0, 1, 4, None)])
    assert stop_iteration.value.value == pytest.approx([0, 1 - (5 + 4 + 1 + 0) / 4 / 5])


@pytest.mark.parametrize(
    ("spec", "parameter_names", "expected_values"),
    [
        ("nes", "preset n sigma lr momentum window min_lr", ("code", 50, 1e-3, 0.01, 0.9, 5, 5e-5)),
        ("nes:preset=paper,n=20", "preset n window", ("paper", 20, 0)),
        ("nes:preset=baseline", "n phi sigma lr momentum", (100, 0.1, None, 0.01, 0)),
        ("nes:phi=0.5", "phi sigma", (0.5, None)),
        ("partial-info", "eps0 delta sigma n tau caution window min_lr", (1, 0.5, 1e-5, 100, 0.2, 2, 20, 1e-3)),
        ("partial-info:preset=paper", "eps0 delta sigma n tau", (0.5, 1e-3, 1e-3, 50, None)),
        ("label-only", "sigma tau caution min_lr draws mu", (1e-3, 0.15, 4, 1e-4, 50, 0.002)),
        ("label-only:preset=paper", "draws mu", (50, 0.001)),
        ("bandits", "space phi lr kappa prior_lr", ("tiles", 0.1, 0.01, 1, 100)),
        ("ppba", "rho", (0.01,)),
        ("simba", "alpha", (0.2,)),
    ],
)
def test_float_pixels_use_the_published_parameters(spec, parameter_names, expected_values):
    parameters = make_attack(spec).get_parameters(make_threat())
    assert tuple(parameters[parameter_name] for parameter_name in parameter_names.split()) == expected_values


@pytest.mark.parametrize(
    "spec",
    [
        "nes:n=7",
        "nes:n=0",
        "nes:sigma=0",
        "nes:momentum=1",
        "nes:window=-1",
        "nes:preset=x",
        "nes:space=x",
        "nes:m=9",
        "nes:phi=1,sigma=1",
        "ppba:rho=-1",
        "ppba:m=0",
        "prba:preset=x",
        "bandits:kappa=0",
        "simba:alpha=0",
        "bim:lr=0",
        "partial-info:preset=x",
        "partial-info:caution=0",
        "partial-info:rest=-1",
        "partial-info:min_lr=0",
        "label-only:draws=0",
        "label-only:k=0",
    ],
)
def test_invalid_parameter_error_names_the_parameter(spec):
    parameter_name = spec.partition(":")[2].partition("=")[0]
    with pytest.raises(UsageError, match=rf"{spec}: .*\b{parameter_name}\b"):
        make_attack(spec)
