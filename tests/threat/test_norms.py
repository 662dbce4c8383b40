"""Distances, projections and steepest directions. The property tests apply to every entry of `NORMS`."""

import math

import numpy as np
import pytest

from blindprobe.arrays import to_uint8, to_unit_range
from blindprobe.errors import UsageError
from blindprobe.threat.ball import Ball
from blindprobe.threat.norms import NORMS, compute_linf_bounds, floor_to_levels, format_distance
from blindprobe.threat.pixel_format import PixelFormat

parametrize_norms = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
parametrize_pixel_formats = pytest.mark.parametrize("convert_pixels", [to_uint8, to_unit_range])
SHAPE = (9, 7, 3)


def project_levels(norm_name, clean_levels, levels, eps):
    """Project the image with the 8-bit values `levels`, which may be fractional, and return it in 8-bit values."""
    projection = NORMS[norm_name].create_projection(np.uint8(clean_levels), eps)
    return to_uint8(projection(np.float32(levels) / 255)).tolist()


@pytest.mark.parametrize(("norm_name", "expected_levels"), [("linf", 4), ("l2", 5)])
def test_distance_of_uint8_images_is_exact(norm_name, expected_levels):
    image, clean_image = np.uint8([13, 0, 255]), np.uint8([10, 4, 255])
    norm = NORMS[norm_name]
    assert (
        norm.compute_distance(image, clean_image) == norm.compute_distance(clean_image, image) == expected_levels / 255
    )
    assert norm.compute_distance(to_unit_range(image), clean_image) == pytest.approx(expected_levels / 255)


@pytest.mark.parametrize(("norm_name", "expected_distance"), [("linf", 1), ("l2", 512)])
def test_distance_from_black_to_white_does_not_overflow(norm_name, expected_distance):
    black_image = np.zeros((512, 512, 1), np.uint8)
    assert NORMS[norm_name].compute_distance(black_image + 255, black_image) == expected_distance


@pytest.mark.parametrize(("norm_name", "expected_direction"), [("linf", [1, -1, 0]), ("l2", [0.6, -0.8, 0])])
def test_steepest_direction_is_sign_or_unit_vector(norm_name, expected_direction):
    assert NORMS[norm_name].steepest(np.array([3.0, -4.0, 0.0])) == pytest.approx(expected_direction)


@pytest.mark.parametrize(("norm_name", "expected_delta"), [("linf", [1, -1, 0]), ("l2", [0.6, -0.8, 0])])
def test_within_clips_or_rescales_perturbation(norm_name, expected_delta):
    delta = np.array([3.0, -4.0, 0.0])
    assert NORMS[norm_name].within(delta, 1) == pytest.approx(expected_delta)
    assert NORMS[norm_name].within(delta, 5).tolist() == delta.tolist()


@pytest.mark.parametrize(
    ("eps", "expected_levels"), [(8 / 255, 8), (0.03, 7), (0.003, 0), (1 / 255, 1), (5, 255), (math.inf, 255)]
)
def test_floor_to_levels_rounds_down(eps, expected_levels):
    assert floor_to_levels(eps) == expected_levels


def test_floor_to_levels_preserves_every_multiple_of_one_level():
    assert [floor_to_levels(level / 255) for level in range(256)] == list(range(256))


def test_only_linf_radius_is_quantized():
    assert (NORMS["linf"].quantize_radius(0.03), NORMS["l2"].quantize_radius(0.03)) == (7 / 255, 0.03)


def test_linf_bounds_saturate_at_valid_range():
    lower_bound, upper_bound = compute_linf_bounds(np.uint8([3, 100, 250]), 8 / 255)
    assert (lower_bound.tolist(), upper_bound.tolist()) == ([0, 92, 242], [11, 108, 255])
    lower_bound, upper_bound = compute_linf_bounds(np.float32([0.125, 0.875]), 0.25)
    assert (lower_bound.tolist(), upper_bound.tolist()) == ([0, 0.625], [0.375, 1])


def test_linf_projection_clips_to_quantized_radius():
    assert project_levels("linf", [100, 100, 100, 252], [200, 0, 103, 300], eps=0.03) == [107, 93, 103, 255]


def test_float_l2_projection_rescales_then_clips():
    projection = NORMS["l2"].create_projection(np.float32([0.5, 0.5, 1]), 0.25)
    assert projection(np.float32([0.8, 0.1, 1])) == pytest.approx([0.65, 0.3, 1])
    assert projection(np.float32([0.8, 0.5, 1.4])) == pytest.approx([0.65, 0.5, 1])


def test_quantized_l2_projection_rescales_and_rounds():
    assert project_levels("l2", [100, 100], [130, 60], eps=10.2 / 255) == [106, 92]


def test_quantized_l2_projection_shrinks_perturbation_that_rounds_out_of_ball():
    # The perturbation (1.6, 1.6, 1.6, 1.6) has the norm 3.2, but it rounds to (2, 2, 2, 2), whose norm is 4.
    assert project_levels("l2", [100] * 4, [101.6] * 4, eps=3.5 / 255) == [101] * 4


def test_quantized_l2_projection_clips_to_valid_range():
    assert project_levels("l2", [254, 1], [260, -5], eps=20 / 255) == [255, 0]


@parametrize_norms
def test_exact_distance_matches_float_norm(norm):
    first_image, second_image = np.random.default_rng(0).integers(256, size=(2, *SHAPE), dtype=np.uint8)
    assert norm.compute_distance(first_image, second_image) == pytest.approx(
        norm.size(first_image / 255 - second_image / 255)
    )
    assert norm.size(np.ones(SHAPE)) == pytest.approx(norm.compute_size_of_ones(first_image.size))


@parametrize_norms
def test_steepest_direction_maximizes_dot_product_with_gradient(norm):
    gradient, *offsets = np.random.default_rng(0).normal(size=(50, *SHAPE))
    steepest_direction = norm.steepest(gradient)
    assert norm.size(steepest_direction) == pytest.approx(1)
    for offset in offsets:
        direction = steepest_direction + 0.1 * offset
        assert (direction * gradient).sum() / norm.size(direction) < (steepest_direction * gradient).sum()


@parametrize_norms
def test_steepest_direction_of_zero_gradient_is_zero(norm):
    assert not norm.steepest(np.zeros(SHAPE)).any()


@parametrize_norms
@parametrize_pixel_formats
def test_projection_maps_distant_image_near_ball_surface(norm, convert_pixels):
    clean_image, distant_image = np.random.default_rng(0).random((2, *SHAPE), dtype=np.float32)
    clean_image, eps = convert_pixels(clean_image), 6 / 255 * norm.compute_size_of_ones(clean_image.size)
    projected_image = convert_pixels(norm.create_projection(clean_image, eps)(distant_image))
    assert 0.9 * eps < norm.compute_distance(projected_image, clean_image) <= eps + 1e-6


@parametrize_norms
@parametrize_pixel_formats
def test_projection_preserves_image_inside_ball(norm, convert_pixels):
    rng = np.random.default_rng(0)
    clean_levels = rng.integers(2, 254, SHAPE)
    clean_image, image = (
        convert_pixels(levels.astype(np.uint8)) for levels in (clean_levels, clean_levels + rng.integers(-2, 3, SHAPE))
    )
    projection = norm.create_projection(clean_image, 4 / 255 * norm.compute_size_of_ones(image.size))
    np.testing.assert_allclose(projection(to_unit_range(image)), to_unit_range(image), atol=1e-6)


@parametrize_norms
def test_projection_stays_inside_ball_after_rounding_to_8_bits(norm):
    rng = np.random.default_rng(1)
    for _ in range(100):
        clean_image = rng.choice(np.uint8([0, 1, 128, 254, 255]), SHAPE)
        ball = Ball(norm.name, rng.uniform(0.1, 10) / 255 * norm.compute_size_of_ones(clean_image.size))
        image = to_unit_range(clean_image) + rng.normal(0, 10 ** rng.uniform(-3, 0), SHAPE).astype(np.float32)
        projected_image = norm.create_projection(clean_image, ball.eps)(image)
        assert projected_image.dtype == np.float32
        assert 0 <= projected_image.min() <= projected_image.max() <= 1
        assert ball.contains_distance(ball.compute_distance(to_uint8(projected_image), clean_image))


def test_pixel_format_rounds_to_nearest_level_and_clips():
    image = np.float32([-3, 0.4, 0.6, 254.6, 300]) / 255
    assert PixelFormat.from_text("8bit").convert_images(image).tolist() == [0, 0, 1, 255, 255]
    assert PixelFormat.from_text("float").convert_images(image) * 255 == pytest.approx([0, 0.4, 0.6, 254.6, 255])


@pytest.mark.parametrize(
    ("norm_name", "eps", "expected_eps"),
    [("linf", None, 8 / 255), ("linf", "4 / 255", 4 / 255), ("l2", None, 5), ("l2", 0.5, 0.5), ("l2", "min", math.inf)],
)
def test_ball_parses_eps(norm_name, eps, expected_eps):
    assert Ball.from_options(norm_name, eps, is_quantized=True).eps == expected_eps


@pytest.mark.parametrize("eps", ["large", "1/0", "0", "-0.1", "8"])
def test_ball_rejects_invalid_eps(eps):
    with pytest.raises(UsageError, match="--eps"):
        Ball.from_options("linf", eps, is_quantized=False)


def test_eps_below_one_level_requires_float_pixels():
    assert Ball.from_options("linf", "0.003", is_quantized=False).eps == 0.003
    with pytest.raises(UsageError, match="--eps"):
        Ball.from_options("linf", "0.003", is_quantized=True)


def test_ball_includes_its_surface():
    ball = Ball("linf", 0.3)
    assert ball.contains_distance(0.1 + 0.2)
    assert not ball.contains_distance(0.3 + 1e-9)


def test_distances_are_formatted_in_unit_of_norm():
    assert [format_distance(8 / 255, "linf"), format_distance(1.234, "l2")] == ["8/255", "1.23"]
    assert [NORMS["linf"].format_eps(8 / 255), NORMS["linf"].format_eps(0.03)] == ["8/255", "0.03"]
