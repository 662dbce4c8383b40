"""`auto` tries photometric transforms early, and uses decision-based search on uninformative scores."""

import numpy as np
import pytest
from scipy.special import softmax

import blindprobe
from blindprobe.testing.toy import ToySurrogate

pytestmark = pytest.mark.slow

SHAPE = (24, 24, 3)
BALL_OPTIONS_BY_NORM = {"linf": {"eps": "8/255"}, "l2": {"norm": "l2", "eps": 8 / 255 * np.sqrt(np.prod(SHAPE))}}
NOISY_IMAGE = (120 + np.random.default_rng(1).integers(-9, 10, SHAPE)).astype(np.uint8)
RAMP_IMAGE = np.broadcast_to(np.linspace(60, 190, SHAPE[0])[:, None, None], SHAPE).astype(np.uint8)


def measure_brightness(images):
    return images.mean(axis=(1, 2, 3))


def measure_texture(images):
    return abs(np.diff(images, axis=2)).mean(axis=(1, 2, 3))


def measure_contrast(images):
    return images.std(axis=(1, 2, 3))


def measure_red_minus_blue(images):
    return (images[..., 0] - images[..., 2]).mean(axis=(1, 2))


def make_detector(measure_statistic, image, shift, has_scores=False):
    """Return a model whose prediction changes once `measure_statistic` differs by `shift` from its value on `image`."""
    threshold = measure_statistic(image[None].astype(float))[0] + shift

    def predict_batch(images):
        signed_margins = (measure_statistic(images.astype(float)) - threshold) * np.sign(shift)
        return (
            np.stack([-signed_margins, signed_margins], axis=1)
            if has_scores
            else ["shifted" if value > 0 else "clean" for value in signed_margins]
        )

    return predict_batch


@pytest.mark.parametrize("has_scores", [False, True], ids=["label", "scores"])
@pytest.mark.parametrize("ball_options", BALL_OPTIONS_BY_NORM.values(), ids=BALL_OPTIONS_BY_NORM)
@pytest.mark.parametrize(
    ("measure_statistic", "image", "shift", "method", "max_queries"),
    [
        (measure_brightness, NOISY_IMAGE, 7, "brighter", 1),
        (measure_brightness, NOISY_IMAGE, -7, "darker", 2),
        (measure_texture, NOISY_IMAGE, -4.5, "blur", 3),
        (measure_texture, NOISY_IMAGE, 7, "sharpening", 4),
        (measure_contrast, RAMP_IMAGE, -6, "less contrast", 5),
        (measure_contrast, RAMP_IMAGE, 6, "more contrast", 6),
        (measure_red_minus_blue, NOISY_IMAGE, 14, "tint", 12),
        (measure_red_minus_blue, NOISY_IMAGE, -14, "tint", 12),
    ],
)
def test_matching_photometric_transform_defeats_a_simple_detector(
    measure_statistic, image, shift, method, max_queries, ball_options, has_scores
):
    (row,) = blindprobe.audit(
        make_detector(measure_statistic, image, shift, has_scores), [image], budget=50, **ball_options
    ).rows
    assert (row.status, row.method) == ("broken", method)
    assert row.queries <= max_queries


@pytest.mark.parametrize(("norm", "norm_per_level"), [("linf", 1), ("l2", np.sqrt(NOISY_IMAGE.size))])
def test_eps_min_bisects_a_photometric_transform_in_few_queries(norm, norm_per_level):
    (row,) = blindprobe.audit(
        make_detector(measure_brightness, NOISY_IMAGE, -20.5), [NOISY_IMAGE], norm=norm, eps="min", budget=20
    ).rows
    assert 20.5 <= row.distance * 255 / norm_per_level <= 21.5


@pytest.mark.parametrize("has_scores", [False, True], ids=["label", "scores"])
@pytest.mark.parametrize(("measure_statistic", "shift"), [(measure_brightness, -7), (measure_texture, -4.5)])
def test_uninformative_surrogates_delay_photometric_transforms_by_few_queries(measure_statistic, shift, has_scores):
    model = make_detector(measure_statistic, NOISY_IMAGE, shift, has_scores)
    (row,) = blindprobe.audit(model, [NOISY_IMAGE], surrogates=[ToySurrogate(0), ToySurrogate(1)], budget=200).rows
    assert row.status == "broken"
    assert row.queries <= 15


WEIGHTS = np.random.default_rng(5).normal(size=(300, 5))
SAMPLES = list((128 + 3 * np.sign(WEIGHTS.T)).reshape(5, 10, 10, 3).astype(np.uint8))


@pytest.mark.parametrize("access", ["label", "top-4", "scores"])
@pytest.mark.parametrize("ball_options", [{"eps": "7/255"}, {"norm": "l2", "eps": 0.3}], ids=["linf", "l2"])
def test_targeted_attack_succeeds_with_saturated_scores(ball_options, access):
    def predict_batch(images):
        return softmax(5 * (images.reshape(len(images), -1) - 128.0) @ WEIGHTS, axis=1).round(1)

    results = blindprobe.audit(
        predict_batch, (SAMPLES, range(5)), goal="targeted", access=access, budget=1200, **ball_options
    )
    assert [row.status for row in results.rows] == ["broken"] * 5


def test_targeted_attack_uses_decision_search_without_an_initial_image():
    def predict_batch(images):
        stripe_contrasts = images[:, ::2].mean(axis=(1, 2, 3)) - images[:, 1::2].mean(axis=(1, 2, 3))
        return np.eye(2)[(abs(stripe_contrasts) > 4).astype(int)]

    (row,) = blindprobe.audit(
        predict_batch, [np.full(SHAPE, 128, np.uint8)], goal="targeted", target=1, budget=1000
    ).rows
    assert (row.status, row.method) == ("broken", "mosaic on labels")
