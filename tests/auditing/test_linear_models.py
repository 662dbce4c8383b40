"""Audits of linear models, whose minimal perturbation has a closed form, in every response format."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from support.mock_server import MockServer, decode_pixels, serve_in_background

import blindprobe

pytestmark = pytest.mark.slow

SHAPE, CLASS_COUNT, EPS_LEVELS, BUDGET = (4, 4, 3), 4, 8, 400
ABSTENTION_MARGIN = 0.15  # the abstaining model refuses if its top two logits differ by less than this


@dataclass
class LinearModel:
    weights: np.ndarray
    is_multi_label: bool

    def compute_logits(self, image):
        return self.weights @ (image.ravel() - 128.0)

    def compute_boundary_normals(self, image):
        """Return rows w such that a perturbation d changes the prediction when w . (image + d - 128) > 0."""
        logits = self.compute_logits(image)
        if self.is_multi_label:
            return -np.sign(logits)[:, None] * self.weights
        return np.delete(self.weights - self.weights[logits.argmax()], logits.argmax(), axis=0)

    def compute_minimal_perturbation(self, image):
        """Return the minimal linf norm in 8-bit levels. The test images are never clipped at 0 or 255."""
        normals = self.compute_boundary_normals(image)
        return (-normals @ (image.ravel() - 128.0) / abs(normals).sum(axis=1)).min()

    def make_worst_case_images(self, image, radius_levels):
        return [
            image + radius_levels * np.sign(normal).reshape(SHAPE) for normal in self.compute_boundary_normals(image)
        ]


def make_score_records(scores, max_count=CLASS_COUNT):
    return [{"label": f"c{index}", "score": scores[index]} for index in np.argsort(-scores)[:max_count].tolist()]


def predict_or_abstain(logits):
    runner_up_logit, top_logit = np.sort(logits)[-2:]
    return "unknown" if top_logit - runner_up_logit < ABSTENTION_MARGIN else make_score_records(softmax(logits), 2)


RESPONSE_FORMATS = {
    "logits": lambda logits: logits.tolist(),
    "probabilities": lambda logits: softmax(logits).tolist(),
    "rounded": lambda logits: softmax(logits).round(2).tolist(),
    "saturated": lambda logits: softmax(40 * logits).round(1).tolist(),
    "bytes": lambda logits: (softmax(logits) * 255).round().astype(int).tolist(),
    "top K": lambda logits: make_score_records(softmax(logits), 2),
    "hard label": lambda logits: f"c{logits.argmax()}",
    "multi-label": lambda logits: expit(logits).tolist(),
    "truncated multi-label": lambda logits: [
        record for record in make_score_records(expit(logits)) if record["score"] > 0.3
    ],
    "abstaining": predict_or_abstain,
}


def sample_image(model, rng, min_fraction, max_fraction):
    """Return a random image whose minimal perturbation is between `min_fraction` and `max_fraction` of eps."""
    while True:
        direction = np.sign(rng.normal(size=CLASS_COUNT) @ model.weights) * rng.uniform(0, 60)
        image = (
            (128 + direction + rng.normal(0, 8, direction.shape))
            .round()
            .clip(EPS_LEVELS, 255 - EPS_LEVELS)
            .reshape(SHAPE)
        )
        if min_fraction < model.compute_minimal_perturbation(image) / EPS_LEVELS < max_fraction:
            return image.astype(np.uint8)


def audit_linear_model(model, response_format, images, should_use_http, **options):
    def compute_response(image):
        return RESPONSE_FORMATS[response_format](model.compute_logits(image))

    with ExitStack() as stack:
        run_directory = stack.enter_context(tempfile.TemporaryDirectory())
        if should_use_http:
            victim = stack.enter_context(
                serve_in_background(MockServer(lambda request: compute_response(decode_pixels(request.body))))
            ).url
        else:
            victim = lambda batch: [compute_response(image) for image in batch]  # noqa: E731
        threshold = 0.5 if model.is_multi_label else None
        results = blindprobe.audit(
            victim, images, run_directory, eps=EPS_LEVELS / 255, budget=BUDGET, threshold=threshold, **options
        )
        return [row.status for row in results.rows]


def sample_model(rng, response_format):
    return LinearModel(
        rng.normal(0, 0.006, (CLASS_COUNT, np.prod(SHAPE))), is_multi_label="multi-label" in response_format
    )


@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.sampled_from(list(RESPONSE_FORMATS)), st.sampled_from([False, False, True]))
def test_statuses_match_analytic_minimal_perturbation(seed, response_format, should_use_http):
    rng = np.random.default_rng(seed)
    model = sample_model(rng, response_format)
    robust_image = sample_image(model, rng, 1.001, 1.3)
    vulnerable_images = [sample_image(model, rng, 0.2, 0.4) for _ in range(2)]
    robust_status, *vulnerable_statuses = audit_linear_model(
        model, response_format, [robust_image, *vulnerable_images], should_use_http
    )
    assert robust_status in ("held", "abstained", "gave_up")
    for image, status in zip(vulnerable_images, vulnerable_statuses, strict=True):
        responses = [
            RESPONSE_FORMATS[response_format](model.compute_logits(perturbed_image))
            for perturbed_image in model.make_worst_case_images(image, EPS_LEVELS // 2)
        ]
        can_only_abstain = response_format == "abstaining" and "unknown" in responses
        assert status == "broken" or (can_only_abstain and status == "abstained")


@settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.integers(0, 10**6),
    st.sampled_from([response_format for response_format in RESPONSE_FORMATS if response_format != "hard label"]),
)
def test_score_access_is_not_weaker_than_hard_label_access(seed, response_format):
    rng = np.random.default_rng(seed)
    model = sample_model(rng, response_format)
    images = [sample_image(model, rng, 0.5, 0.8) for _ in range(8)]
    score_based_statuses, hard_label_statuses = (
        audit_linear_model(model, response_format, images, False, access=access) for access in (None, "label")
    )
    # The success counts may differ by one image because the searches are randomized.
    assert score_based_statuses.count("broken") >= hard_label_statuses.count("broken") - 1
