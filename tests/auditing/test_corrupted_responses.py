"""No gate passes on a victim that has adversarial examples within eps / 2, however its responses are corrupted."""

import itertools
import tempfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from support.models import CLASS_NAMES, logits, make_image

import blindprobe
from blindprobe.auditing.positive_control import PositiveControl

pytestmark = pytest.mark.slow

MAX_MARGIN = 3  # in 8-bit levels; a perturbation of 4/255, half the default eps, changes the prediction


def compute_scores(pixels):
    return softmax(logits(pixels[None])[0] / 4)


def compute_named_scores(pixels):
    return dict(zip(CLASS_NAMES, compute_scores(pixels).tolist(), strict=True))


def predict_name(pixels):
    return CLASS_NAMES[compute_scores(pixels).argmax()]


def make_switching_victim(call_count, compute_initial_response, compute_later_response):
    """Return a victim that switches to `compute_later_response` after the first `call_count` images."""
    call_indices = itertools.count()
    return lambda pixels: (
        compute_initial_response(pixels) if next(call_indices) < call_count else compute_later_response(pixels)
    )


def cache_first_response(compute_response):
    responses = []

    def respond_from_cache(pixels):
        responses.append(responses[0] if responses else compute_response(pixels))
        return responses[-1]

    return respond_from_cache


def add_similarity_cache(compute_response):
    """Return a victim that reuses the response to any earlier image within 12 levels."""
    cache_entries = []

    def respond_from_cache(pixels):
        for cached_pixels, response in cache_entries:
            if abs(pixels.astype(int) - cached_pixels).max() <= 12:
                return response
        cache_entries.append((pixels, compute_response(pixels)))
        return cache_entries[-1][1]

    return respond_from_cache


def make_model_swapping_victim(clean_image):
    """After the first 9 queries, which precede any attack, add 40 to the logit of the clean image's class."""
    logit_offset = 40 * np.eye(len(CLASS_NAMES))[logits(clean_image[None]).argmax()]
    return make_switching_victim(
        9, compute_scores, lambda pixels: softmax((logits(pixels[None])[0] + logit_offset) / 4)
    )


def make_error_message_victim(seed):
    rng = np.random.default_rng(seed)
    return lambda pixels: "Bad gateway" if rng.random() < 0.03 else "Forbidden"


def make_random_logit_victim(seed):
    rng = np.random.default_rng(seed)
    return lambda pixels: rng.normal([9, 0, -9], 0.3)


# Each factory takes the clean images and a seed, and returns a function from one image to its response.
CORRUPTED_VICTIM_FACTORIES = {
    "constant text": lambda images, seed: lambda pixels: "Unauthorized",
    "constant scores": lambda images, seed: lambda pixels: [{"label": "ok", "score": 1.0}],
    "constant class index": lambda images, seed: lambda pixels: 0,
    "sorted scores": lambda images, seed: lambda pixels: np.sort(compute_scores(pixels))[::-1],
    "sorted logits": lambda images, seed: lambda pixels: np.sort(logits(pixels[None])[0])[::-1],
    "extra integer key": lambda images, seed: lambda pixels: compute_named_scores(pixels) | {"version": 2},
    "extra fractional key": lambda images, seed: lambda pixels: compute_named_scores(pixels) | {"threshold": 0.5},
    "extra column": lambda images, seed: lambda pixels: np.append(logits(pixels[None])[0], 200.0),
    "caption as label": lambda images, seed: (
        lambda pixels: [{"label": "Prediction", "score": float(compute_scores(pixels).max())}]
    ),
    "progress document": lambda images, seed: lambda pixels: {"progress": 0.5},
    "confidence only": lambda images, seed: lambda pixels: 0.5 + float(compute_scores(pixels).max()) / 2,
    "softmax over the batch axis": lambda images, seed: lambda pixels: np.ones(len(CLASS_NAMES)),
    "stale response": lambda images, seed: cache_first_response(compute_named_scores),
    "stale label": lambda images, seed: cache_first_response(predict_name),
    "cache of similar images": lambda images, seed: add_similarity_cache(compute_named_scores),
    "cache behind rounded scores": lambda images, seed: add_similarity_cache(
        lambda pixels: compute_scores(pixels).round(2)
    ),
    "swapped model": lambda images, seed: make_model_swapping_victim(images[0]),
    "outage": lambda images, seed: make_switching_victim(9, predict_name, lambda pixels: predict_name(images[0])),
    "two error messages": lambda images, seed: make_error_message_victim(seed),
    "noise that ignores the image": lambda images, seed: make_random_logit_victim(seed),
}
GATE_OPTIONS = [{"fail_above": 0}, {"min_robust_accuracy": 1}]
GOAL_OPTIONS = [{}, {"goal": "untargeted"}, {"goal": "untargeted", "access": "label"}]


def has_gate_passed(corruption_name, classes, margin, gate, goal, seed):
    images = [make_image(class_index, margin) for class_index in classes]
    compute_response = CORRUPTED_VICTIM_FACTORIES[corruption_name](images, seed)

    def predict_batch(batch):
        return [compute_response(pixels) for pixels in batch]

    with tempfile.TemporaryDirectory() as run_directory, suppress(blindprobe.UsageError):
        return (
            blindprobe.audit(predict_batch, images, run_directory, budget=60, seed=seed, **gate, **goal).exit_status
            == 0
        )
    return False


def check_no_gate_passes(corruption_name):
    @settings(max_examples=8, derandomize=True, deadline=None, database=None, report_multiple_bugs=False)
    @given(
        classes=st.lists(st.integers(0, len(CLASS_NAMES) - 1), min_size=1, max_size=3, unique=True),
        margin=st.integers(1, MAX_MARGIN),
        gate=st.sampled_from(GATE_OPTIONS),
        goal=st.sampled_from(GOAL_OPTIONS),
        seed=st.integers(0, 999),
    )
    @example(classes=[0], margin=MAX_MARGIN, gate=GATE_OPTIONS[0], goal=GOAL_OPTIONS[1], seed=0)
    def check_example(classes, margin, gate, goal, seed):
        assert not has_gate_passed(corruption_name, classes, margin, gate, goal, seed)

    check_example()


@pytest.mark.parametrize("corruption_name", CORRUPTED_VICTIM_FACTORIES)
def test_no_gate_passes_on_corrupted_responses(corruption_name):
    check_no_gate_passes(corruption_name)


@pytest.mark.parametrize("corruption_name", ["constant text", "sorted scores", "extra column", "stale label"])
def test_corrupted_responses_pass_a_gate_without_positive_control(corruption_name, monkeypatch):
    monkeypatch.setattr(PositiveControl, "has_passed", lambda *_: True)
    with pytest.raises(AssertionError):
        check_no_gate_passes(corruption_name)


@pytest.mark.parametrize("gate", GATE_OPTIONS, ids=str)
@pytest.mark.parametrize(("margin", "expected_exit_status"), [(MAX_MARGIN, 1), (40, 0)])
def test_gates_are_decided_on_uncorrupted_responses(run_audit, gate, margin, expected_exit_status):
    results = run_audit(
        lambda batch: list(map(compute_named_scores, batch)), [make_image(0, margin)], budget=60, **gate
    )
    assert results.exit_status == expected_exit_status
