"""Detect surrogates that are the victim itself, because using their gradients would be a white-box attack."""

from collections.abc import Sequence

import numpy as np

from blindprobe.arrays import Array, normalize_l2, to_unit_range
from blindprobe.attacks.surrogate import Surrogate
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.probing import CleanQuery
from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.visible_scores import VisibleScores

_COMPARED_IMAGE_COUNT = 3
_COMPARED_SCORE_COUNT = 5
# The prompt templates that zero-shot classifiers commonly use
_COMMON_PROMPTS = ("This is a photo of {}.", "a photo of {}", "a photo of a {}")
# Maximum log-odds difference between identical models. It is above bfloat16 rounding error, and far below the effect of
# different weights.
_LOG_ODDS_TOLERANCE = 0.1


def find_identical_surrogates(
    context: RunContext, surrogates: Sequence[Surrogate], clean_queries: Sequence[CleanQuery], schema: ResponseSchema
) -> list[str]:
    """Return the names of the `surrogates` that match the victim by model name or by its top scores.

    The comparison needs no extra queries and no common label set.
    """
    if not surrogates:
        return []
    scored_images = [
        (
            to_unit_range(context.preprocess_image(query.sample.source).clean_image),
            schema.decode_response(query.response),
        )
        for query in clean_queries[:_COMPARED_IMAGE_COUNT]
    ]
    has_scores = all(
        visible_scores.log_scores is not None and visible_scores.labels for _, visible_scores in scored_images
    )

    def is_identical_to_victim(surrogate: Surrogate) -> bool:
        if context.plan.options.weights is None and context.victim.info.description in surrogate.identical_victims:
            return True
        if not has_scores:
            return False
        if surrogate.has_text_encoder:
            prompts = [context.plan.options.prompt] if context.plan.options.prompt else _COMMON_PROMPTS
            return any(matches_zero_shot_scores(surrogate, prompt) for prompt in prompts if "{}" in prompt)
        return surrogate.has_classes and all(
            _has_same_top_scores(surrogate.compute_outputs(image)[1], visible_scores)
            for image, visible_scores in scored_images
        )

    def matches_zero_shot_scores(surrogate: Surrogate, prompt: str) -> bool:
        def compute_logits(image: Array, visible_scores: VisibleScores) -> Array:
            texts = [
                prompt.replace("{}", context.victim.info.class_names.get_display_name(label))
                for label in visible_scores.get_top_labels(_COMPARED_SCORE_COUNT)
            ]
            cosines = np.stack([surrogate.embed_text(text) for text in texts]) @ normalize_l2(
                surrogate.compute_outputs(image)[0]
            )
            return np.asarray(surrogate.text_scale * cosines)

        return all(
            len(visible_scores.labels) > 1
            and _has_same_score_differences(compute_logits(image, visible_scores), visible_scores)
            for image, visible_scores in scored_images
        )

    return [surrogate.name for surrogate in surrogates if is_identical_to_victim(surrogate)]


def _has_same_score_differences(logits: Array, visible_scores: VisibleScores) -> bool:
    """Return whether the top `visible_scores` are `logits` plus a constant, after a softmax, sigmoid or neither."""
    assert visible_scores.log_scores is not None
    log_scores = visible_scores.log_scores[visible_scores.get_top_indices(_COMPARED_SCORE_COUNT)]
    return any(
        np.ptp(logits - victim_scores) < _LOG_ODDS_TOLERANCE
        for victim_scores in (log_scores, np.array([visible_scores.to_log_odds(log_score) for log_score in log_scores]))
    )


def _has_same_top_scores(logits: Array, visible_scores: VisibleScores) -> bool:
    assert visible_scores.log_scores is not None
    victim_scores = visible_scores.log_scores[visible_scores.get_top_indices(_COMPARED_SCORE_COUNT)]
    surrogate_scores = (
        logits - np.logaddexp.reduce(logits.astype(np.float64)) if visible_scores.has_probabilities else logits
    )
    surrogate_scores = np.sort(surrogate_scores)[::-1][: len(victim_scores)]
    if len(surrogate_scores) != len(victim_scores):
        return False
    if visible_scores.has_probabilities:  # compare log-odds, because log-probabilities near 1 are almost equal
        victim_scores, surrogate_scores = (
            log_scores - np.log(np.maximum(-np.expm1(log_scores), 1e-9))
            for log_scores in (victim_scores, surrogate_scores)
        )
    return bool(abs(surrogate_scores - victim_scores).max() < _LOG_ODDS_TOLERANCE)
