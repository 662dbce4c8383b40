"""Reject the default multiclass interpretation of logits when the true labels indicate a multi-label model."""

from collections.abc import Sequence

import numpy as np

from blindprobe.errors import UsageError
from blindprobe.responses.inference import CleanResponse
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale

_LOG_SUM_TOLERANCE = 0.02


def check_is_multiclass(
    clean_responses: Sequence[CleanResponse], schema: ResponseSchema, *, has_multi_hot_labels: bool
) -> None:
    """Raise `UsageError` if images have several classes and the scores do not show that classes are exclusive."""
    if schema.kind is not OutputKind.MULTICLASS or schema.scale not in (ScoreScale.LOGITS, ScoreScale.RAW):
        return
    scores = [
        clean_response.response.scores
        for clean_response in clean_responses
        if clean_response.response.scores is not None
    ]
    are_log_probabilities = all(abs(np.logaddexp.reduce(row)) < _LOG_SUM_TOLERANCE for row in scores)
    if are_log_probabilities:
        return
    if has_multi_hot_labels or _has_multi_label_logits(clean_responses):
        raise UsageError(
            "some images have several true labels, and the model's scores do not show whether its classes are "
            "mutually exclusive. For a multi-label model, pass --threshold T, such as 0.5 on the sigmoid of each "
            "logit. For a classifier, where any one of an image's labels is correct, pass --goal untargeted"
        )


def _has_multi_label_logits(clean_responses: Sequence[CleanResponse]) -> bool:
    """Return whether, for at least half of the images labelled `a|b`, several of those and no other logit is positive.

    `a|b` means that either label is correct, but multi-label datasets are published in that notation too.
    """
    match_flags = []
    for clean_response in clean_responses:
        scores = clean_response.response.scores
        if len(clean_response.true_labels) > 1 and scores is not None:
            labels = clean_response.response.labels or [str(index) for index in range(len(scores))]
            positive_labels = {label for label, score in zip(labels, scores, strict=True) if score > 0}
            match_flags.append(1 < len(positive_labels) < len(labels) and positive_labels <= clean_response.true_labels)
    return 2 * sum(match_flags) >= len(match_flags) > 0
