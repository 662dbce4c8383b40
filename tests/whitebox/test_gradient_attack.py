import math
import pickle

import numpy as np
import pytest
import torch
from support.linear import Linear, build_small_network
from support.models import SHAPE, make_image
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, open_test_victim, query_scores

from blindprobe import extras
from blindprobe.arrays import to_unit_range
from blindprobe.testing.toy import logits
from blindprobe.threat.ball import Ball
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.whitebox import memory_limit
from blindprobe.whitebox import model as white_box_model
from blindprobe.whitebox.apgd import _compute_checkpoints
from blindprobe.whitebox.gradient_attack import WhiteBoxTask, open_gradient_attack
from blindprobe.whitebox.loss import Loss
from blindprobe.whitebox.region import FeasibleRegion

pytestmark = pytest.mark.slow

LINF_BALL = Ball("linf", 8 / 255)
CLASS_INDICES = np.arange(6)
PROBABILITY_RANGE = (0.0, 1.0)


def make_victim(module, **options):
    return open_test_victim(module, **{"size": "8", "in_torch": True} | IDENTITY_PREPROCESSING | options)


def make_untargeted_task(label, clean_image, seed=""):
    def is_adversarial(response):
        return response.scores.max() > response.scores[label] + 1e-3

    return WhiteBoxTask(
        clean_image, RankingObjective(np.delete(CLASS_INDICES, label), np.array([label])), is_adversarial, seed
    )


def find_examples(victim, tasks, ball=LINF_BALL, score_range=None):
    results = {
        result.task: result for result in open_gradient_attack(victim, ThreatModel(ball), score_range).run_tasks(tasks)
    }
    assert [result.failure_reason for result in results.values()] == [None] * len(tasks)
    return [results[task].image for task in tasks]


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attack_succeeds_exactly_on_vulnerable_images(norm, is_float):
    # Two classes' patterns differ in half of the pixels, each of which must be perturbed by the margin.
    ball = LINF_BALL if norm == "linf" else Ball("l2", 7.5 * math.sqrt(math.prod(SHAPE) / 2) / 255)
    margins = [1, 6, 7, 8, 9, 30]
    clean_images = [to_unit_range(make_image(*pair)) if is_float else make_image(*pair) for pair in enumerate(margins)]
    images = find_examples(
        make_victim(Linear()), [make_untargeted_task(*pair) for pair in enumerate(clean_images)], ball
    )
    assert [example is not None for example in images] == [margin < 8 for margin in margins]
    for label, example in enumerate(images[:3]):
        assert example.dtype == clean_images[label].dtype
        assert ball.contains_distance(ball.compute_distance(example, clean_images[label]))
        assert logits(example[None]).argmax() != label


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("ball", [Ball("linf", 0.013), Ball("l2", 0.02), Ball("l2", 0.3), Ball("l2", 30)], ids=str)
def test_feasible_region_returns_valid_images_within_eps(ball, is_float):
    rng = np.random.default_rng(0)
    clean_image = rng.choice(np.uint8([0, 1, 100, 254, 255]), (20, 20, 3))
    clean_image = to_unit_range(clean_image) if is_float else clean_image
    region = FeasibleRegion(clean_image, ball)
    for _ in range(20):
        perturbed_image = region.apply_perturbation(
            region.project_perturbation(1e4 * rng.standard_normal(clean_image.shape, np.float32))
        )
        assert to_unit_range(perturbed_image).min() >= 0 and to_unit_range(perturbed_image).max() <= 1
        assert ball.contains_distance(ball.compute_distance(perturbed_image, clean_image))


def test_quantization_preserves_a_perturbation_below_half_a_level():
    clean_image, ball = np.full((50, 50, 3), 100, np.uint8), Ball("l2", 0.1)
    region = FeasibleRegion(clean_image, ball)
    perturbed_image = region.apply_perturbation(region.project_perturbation(np.ones(clean_image.shape, np.float32)))
    assert 0.8 * ball.eps < ball.compute_distance(perturbed_image, clean_image) <= ball.eps


def test_attack_targets_other_classes_when_the_runner_up_is_unreachable():
    """The runner-up, class 1, has a constant margin, so the cross-entropy gradient is uninformative."""

    def add_decoy_class(scores):
        true_score = scores[:, :1]
        return 50 * torch.cat([true_score, true_score - 0.01, scores[:, 2:3], true_score.expand(-1, 3) - 99], 1)

    assert (
        find_examples(make_victim(Linear(after=add_decoy_class)), [make_untargeted_task(0, make_image(0, 6))])[0]
        is not None
    )


@pytest.mark.parametrize(
    ("output_head", "score_range"),
    [
        (lambda scores: (50 * scores).softmax(1), PROBABILITY_RANGE),
        (lambda scores: 100 * torch.nn.functional.softmax(50 * scores, dim=1), (0.0, 100.0)),
        (lambda scores: scores.exp() / scores.exp().sum(1, keepdim=True), PROBABILITY_RANGE),
    ],
    ids=["saturated", "percentages", "manual softmax"],
)
def test_attack_succeeds_on_probability_outputs(output_head, score_range):
    images = find_examples(
        make_victim(Linear(after=output_head)),
        [make_untargeted_task(0, make_image(0, margin)) for margin in (7, 9)],
        score_range=score_range,
    )
    assert [example is not None for example in images] == [True, False]


def test_attack_lowers_a_saturated_sigmoid_below_its_threshold():
    victim = make_victim(Linear(after=lambda scores: torch.sigmoid(10 * scores[:, 0])))
    objective = RankingObjective(CLASS_INDICES[:0], np.array([1]), thresholds=0.0)
    tasks = [
        WhiteBoxTask(make_image(0, margin), objective, lambda response: response.scores[0] < 0.4, "")
        for margin in (7, 9)
    ]
    assert query_scores(victim, make_image(0, 7)[None]) == 1
    assert [example is not None for example in find_examples(victim, tasks, score_range=PROBABILITY_RANGE)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "objective",
    [
        RankingObjective(CLASS_INDICES[2:], CLASS_INDICES[:2]),
        RankingObjective(CLASS_INDICES[2:], CLASS_INDICES[:2], required_count=3),
        RankingObjective(
            CLASS_INDICES, CLASS_INDICES[:0], thresholds=CLASS_INDICES / 4, negated_classes=CLASS_INDICES[1:3]
        ),
        RankingObjective(CLASS_INDICES[:0], CLASS_INDICES, thresholds=0.3),
    ],
)
def test_loss_gradient_matches_finite_differences_and_loss_converges_to_the_margin(objective):
    scores = np.random.default_rng(0).normal(size=6)
    loss_value, gradient = Loss(objective, 0.5)(scores)
    assert np.allclose(
        [(Loss(objective, 0.5)(scores + step)[0] - loss_value) / 1e-6 for step in 1e-6 * np.eye(6)], gradient, atol=1e-4
    )
    assert Loss(objective, 1e-4)(scores)[0] == pytest.approx(Loss(objective).compute_margin(scores))


def test_apgd_checkpoints_match_the_paper():
    assert sorted(_compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize("ball", [Ball("linf", 5 / 255), Ball("l2", 0.2)], ids=str)
def test_result_is_independent_of_the_other_images_in_the_batch(ball):
    victim, clean_images = make_victim(build_small_network()), make_noise(24, *SHAPE)
    labels = query_scores(victim, clean_images).argmax(1)
    tasks = [
        make_untargeted_task(label, clean_image, str(index))
        for index, (label, clean_image) in enumerate(zip(labels, clean_images, strict=True))
    ]
    batch_examples = find_examples(victim, tasks, ball)
    assert 0 < sum(example is None for example in batch_examples) < len(tasks)
    for example, subset_example in zip(batch_examples[::-3], find_examples(victim, tasks[::-3], ball), strict=True):
        assert np.array_equal(example, subset_example)


@pytest.mark.parametrize(
    "output_transform", [lambda scores: scores.view(1, -1), lambda scores: scores[:1].expand_as(scores)]
)
def test_module_without_batch_support_is_evaluated_unbatched(output_transform):
    images = find_examples(
        make_victim(Linear(after=output_transform)),
        [make_untargeted_task(label, make_image(label, 7)) for label in range(3)],
    )
    assert [logits(example[None]).argmax() != label for label, example in enumerate(images)] == [True] * 3


def test_gradient_is_propagated_through_preprocessing():
    module = Linear(before=lambda levels: ((levels / 255 * 2 + 9).flip(3)).permute(0, 3, 1, 2))
    victim = make_victim(module, layout="nhwc", bgr=True, mean="9", std="2", input_range="0,255")
    assert find_examples(victim, [make_untargeted_task(1, make_image(1, 7))])[0] is not None


def test_exported_module_keeps_its_torch_source_unless_pickled():
    victim = make_victim(Linear(), in_torch=False)
    assert not victim.info.has_gradients
    assert find_examples(victim, [make_untargeted_task(0, make_image(0, 7))])[0] is not None
    assert pickle.loads(pickle.dumps(victim)).runtime.load_torch_runtime is None


def test_example_requires_confirmation_by_the_victim():
    victim = make_victim(Linear())
    clean_responses = victim.query_images(make_image(0, 7)[None])
    victim.query_images = lambda images: clean_responses
    assert find_examples(victim, [make_untargeted_task(0, make_image(0, 7))]) == [None]


def test_model_exception_fails_only_its_image():
    def fail_on_high_contrast(levels):
        if levels.max() > 250 and len(levels) > 1 and levels[0].std() > 120:
            raise ValueError("too bright")
        return levels

    attack = open_gradient_attack(make_victim(Linear(before=fail_on_high_contrast)), ThreatModel(LINF_BALL))
    results = list(
        attack.run_tasks([make_untargeted_task(0, make_image(0, 126)), make_untargeted_task(1, make_image(1, 3))])
    )
    assert "too bright" in results[0].failure_reason
    assert results[1].image is not None


def test_out_of_memory_error_reduces_the_batch_size():
    max_batch_size = [16]

    def limit_batch_size(levels):
        if len(levels) > max_batch_size[0]:
            raise torch.OutOfMemoryError
        return levels

    attack = open_gradient_attack(make_victim(Linear(before=limit_batch_size)), ThreatModel(LINF_BALL))
    max_batch_size[0] = 3
    results = attack.run_tasks([make_untargeted_task(label, make_image(label, 7)) for label in range(6)])
    assert [result.image is not None for result in results] == [True] * 6


def test_activation_limit_does_not_change_the_result(monkeypatch):
    victim, clean_image = make_victim(build_small_network()), make_noise(*SHAPE)
    task = make_untargeted_task(query_scores(victim, clean_image[None]).argmax(), clean_image)
    (expected_example,) = find_examples(victim, [task], Ball("l2", 1))
    monkeypatch.setattr(white_box_model, "_LARGE_INPUT_PIXELS", 0)
    assert expected_example is not None
    assert np.array_equal(find_examples(victim, [task], Ball("l2", 1))[0], expected_example)


@pytest.mark.parametrize("in_torch", [True, False])
def test_exceeding_the_activation_limit_is_never_reported_as_robust(monkeypatch, in_torch):
    victim = make_victim(build_small_network(), in_torch=in_torch)
    attack = open_gradient_attack(victim, ThreatModel(LINF_BALL))
    monkeypatch.setattr(white_box_model, "_LARGE_INPUT_PIXELS", 0)
    monkeypatch.setattr(memory_limit, "MAX_ACTIVATION_BYTES", 0)
    (result,) = attack.run_tasks([make_untargeted_task(0, make_noise(*SHAPE))])
    assert result.image is None
    assert "GiB of activations" in result.failure_reason
    assert "GiB of activations" in open_gradient_attack(victim, ThreatModel(LINF_BALL))


@pytest.mark.parametrize(
    ("module", "threat_options", "expected_reason"),
    [
        (Linear(), {"pixels": PixelFormat(jpeg_quality=80)}, "JPEG"),
        (Linear(), {"ball": Ball("linf", math.inf)}, "fixed --eps"),
        (Linear(after=torch.Tensor.detach), {}, "masked"),
        (Linear(before=lambda levels: torch.tensor(levels.numpy())), {}, "could not be computed"),
    ],
)
def test_open_gradient_attack_returns_the_reason_when_unsupported(module, threat_options, expected_reason):
    assert expected_reason in open_gradient_attack(
        make_victim(module), ThreatModel(**{"ball": LINF_BALL} | threat_options)
    )


def test_open_gradient_attack_reports_a_function_victim_and_missing_torch(monkeypatch):
    assert "function" in open_gradient_attack(open_test_victim(logits), ThreatModel(LINF_BALL))
    victim = make_victim(Linear())
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "pip install" in open_gradient_attack(victim, ThreatModel(LINF_BALL))
