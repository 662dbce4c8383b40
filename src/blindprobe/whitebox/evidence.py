"""The evidence that an unsuccessful white-box attack needs before its image counts as robust."""

from collections.abc import Callable

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, to_unit_range
from blindprobe.whitebox.apgd import Evaluation, GradientCoroutine
from blindprobe.whitebox.loss import Loss

NOISE_SAMPLE_COUNT = 8
# Standard deviation of the Gaussian pixel noise, for pixels in [0, 1]. It is large enough that its effect on the loss
# exceeds the quantisation error of 8-bit activations.
_NOISE_STD = 16 / MAX_LEVEL
# Upper bound on the ratio of the loss's sample standard deviation to its Poincare bound. A linear loss attains the
# Poincare bound, and exceeds this ratio with a probability below 1e-6.
_MAX_STD_RATIO = 2.5
# Upper bound on the error of a score delta in torch, as a fraction of the victim's largest score delta.
_MAX_RELATIVE_ERROR = 0.25
_RELATIVE_SCORE_PRECISION = 1e-3  # the precision of float16, as a fraction of the largest score


class RobustnessEvidence:
    """Collects the evaluations of one image's attack. The first must be that of the clean image."""

    def __init__(self, clean_image: Array) -> None:
        self._clean_image = clean_image
        self._clean_scores: Array | None = None
        self._has_clean_gradient = False
        self._are_gradients_finite = True
        self._is_variance_explained = False
        self._max_score_delta_image, self._max_score_delta = clean_image, np.zeros(1)

    def add_evaluation(self, image: Array, evaluation: Evaluation) -> None:
        if self._clean_scores is None:
            self._clean_scores, self._has_clean_gradient = evaluation.scores, bool(evaluation.gradient.any())
        self._are_gradients_finite &= evaluation.is_gradient_finite
        score_delta = _subtract_scores(evaluation.scores, self._clean_scores)
        if np.abs(score_delta).max() > np.abs(self._max_score_delta).max():
            self._max_score_delta_image, self._max_score_delta = image, score_delta

    def measure_noise_response(self, loss: Loss, rng: np.random.Generator) -> GradientCoroutine[None]:
        """Test that the gradient accounts for the model's sensitivity, which fails if a branch is masked.

        By the Gaussian Poincare inequality, std(loss) <= sigma * rms(gradient norm) under noise of deviation sigma.
        The noisy images are not candidates: they may lie outside eps.
        """
        losses, squared_norms = [], []
        for _ in range(NOISE_SAMPLE_COUNT):
            evaluation = yield self._add_noise(rng), loss
            losses.append(evaluation.loss)
            squared_norms.append(np.square(evaluation.gradient, dtype=np.float64).sum())
        std_bound = _NOISE_STD * np.sqrt(np.mean(squared_norms))
        self._is_variance_explained = bool(np.std(losses, ddof=1) <= _MAX_STD_RATIO * std_bound)

    def find_defect(self, query_victim: Callable[[Array], Array]) -> str | None:
        """Return why the evidence is insufficient, or None. `query_victim` returns the scores of one image."""
        if not self._are_gradients_finite:
            return "the input gradient is not finite"
        if not self._has_clean_gradient:
            return "the input gradient is zero"
        if not self._is_variance_explained:
            return "the input gradient is too small for the model's response to noise, so it is partly masked"
        if not self._are_score_deltas_consistent(query_victim):
            return "the perturbation changes the scores in torch differently from the victim's"
        return None

    def _add_noise(self, rng: np.random.Generator) -> Array:
        noisy_image = (
            to_unit_range(self._clean_image) + _NOISE_STD * rng.standard_normal(self._clean_image.shape, np.float32)
        ).clip(0, 1)
        return np.asarray(
            np.rint(noisy_image * MAX_LEVEL).astype(np.uint8) if self._clean_image.dtype == np.uint8 else noisy_image
        )

    def _are_score_deltas_consistent(self, query_victim: Callable[[Array], Array]) -> bool:
        """Return whether the score deltas in torch match the victim's. A large offset masks errors in raw scores."""
        clean_scores = query_victim(self._clean_image)
        expected_score_delta = _subtract_scores(query_victim(self._max_score_delta_image), clean_scores)
        max_score_magnitude = np.abs(clean_scores[np.isfinite(clean_scores)]).max(initial=0)
        tolerance = (
            _MAX_RELATIVE_ERROR * np.abs(expected_score_delta).max() + _RELATIVE_SCORE_PRECISION * max_score_magnitude
        )
        return bool(np.abs(self._max_score_delta - expected_score_delta).max() <= tolerance)


def _subtract_scores(scores: Array, baseline_scores: Array) -> Array:
    """Return `scores - baseline_scores`, with 0 where both are equal, including a masked class's infinite logit."""
    return np.asarray(
        np.subtract(scores, baseline_scores, out=np.zeros(scores.shape), where=scores != baseline_scores, dtype=float)
    )
