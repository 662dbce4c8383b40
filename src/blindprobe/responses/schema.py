"""The schema of a victim's responses, and the decoding of responses into scores on a common scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from blindprobe.arrays import Array
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.access import Access
from blindprobe.responses.response import UNPARSED_TEXT, Response, ScoreTable, get_index_labels
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.responses.vocabulary import LabelVocabulary
from blindprobe.serialization import from_dict, pin_key, to_dict

PROBABILITY_TOLERANCE = 1e-5  # the float32 rounding error by which a probability may lie outside [0, 1]
# Relative tolerance for comparing two scores of one image, which vary with the batch size.
_SCORE_RELATIVE_TOLERANCE = 2e-3
_COMPARED_SCORE_COUNT = 10  # the number of top scores that `are_responses_equivalent` compares
_MASKED_LOG_SCORE = -700.0  # the log-score assigned to refusal classes, so that they rank last


class OutputKind(StrEnum):
    """The classification task of a victim. The values are stored in run directories."""

    MULTICLASS = "choice"  # mutually exclusive classes
    MULTI_LABEL = "tags"  # an independent score for each label
    SINGLE_SCORE = "score"  # a binary classifier with one output


class ScoreScale(StrEnum):
    """The unit of a victim's scores. The values are stored in run directories."""

    LABELS = "labels"  # responses contain labels without scores
    PROBABILITIES = "probabilities"
    PERCENTAGES = "percentages"
    BYTES = "bytes"
    SIGNED_BYTES = "signed bytes"
    LOGITS = "logits"
    RAW = "raw"  # an unknown scale on which higher means more likely

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The scores that represent the probabilities 0 and 1, or None if the scale is not a probability scale."""
        return _SCALE_BOUNDS.get(self)


_SCALE_BOUNDS = {
    ScoreScale.PROBABILITIES: (0.0, 1.0),
    ScoreScale.PERCENTAGES: (0.0, 100.0),
    ScoreScale.BYTES: (0.0, 255.0),
    ScoreScale.SIGNED_BYTES: (-128.0, 127.0),
}
_KIND_DESCRIPTIONS = {
    OutputKind.MULTICLASS: "multiclass",
    OutputKind.MULTI_LABEL: "multi-label",
    OutputKind.SINGLE_SCORE: "single score",
}


@dataclass(frozen=True, kw_only=True)
class ResponseSchema:
    """The format and semantics of one victim's responses, as inferred by `infer_schema`."""

    # The victim's own access level, before `--access` restricts it.
    access: Access = field(metadata=pin_key("reveals"))
    kind: OutputKind = OutputKind.MULTICLASS
    scale: ScoreScale = ScoreScale.PROBABILITIES
    class_count: int | None = field(default=None, metadata=pin_key("classes"))
    decimals: int | None = None  # None if the scores are not rounded
    # The largest margin, in log-odds, that is treated as a tie, since it may be the victim's numerical error.
    tie_tolerance: float = field(default=0.0, metadata=pin_key("tie"))
    # If True, an empty label list is the prediction that no label applies, not a refusal.
    is_empty_list_valid: bool = field(default=False, metadata=pin_key("empty_is_answer"))
    # True if every response lists the same set of labels.
    has_fixed_labels: bool = field(default=False, metadata=pin_key("fixed_labels"))
    # The only label in all observed responses, or None if there are several.
    single_label: str | None = field(default=None, metadata=pin_key("lone_label"))
    # The distinct labels received from a victim that returns one label per response.
    observed_labels: Sequence[str] = field(default=(), metadata=pin_key("spellings"))
    vocabulary: LabelVocabulary = field(default_factory=LabelVocabulary, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, without `vocabulary`, which each run rebuilds from its options."""
        values = to_dict(self) | {"reveals": to_dict(self.access)}
        del values["vocabulary"]
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ResponseSchema:
        converted_values: dict[str, Any] = {
            "reveals": from_dict(Access, values["reveals"]),
            "kind": OutputKind(values["kind"]),
            "scale": ScoreScale(values["scale"]),
        }
        return from_dict(cls, values | converted_values)

    def with_vocabulary(self, vocabulary: LabelVocabulary) -> ResponseSchema:
        """Return a copy that resolves labels with the true labels, class names and refusals of `vocabulary`."""
        configured_vocabulary = replace(
            vocabulary, observed_labels=self.observed_labels, is_closed_set=self.kind is not OutputKind.MULTI_LABEL
        )
        return replace(self, vocabulary=configured_vocabulary)

    @property
    def has_probabilities(self) -> bool:
        """Whether decoded scores are log-probabilities. A softmax over logits requires the logits of all classes."""
        can_convert_logits = self.scale is ScoreScale.LOGITS and (
            self.access.has_all_scores or self.kind is OutputKind.MULTI_LABEL
        )
        return can_convert_logits or self.scale.bounds is not None

    @property
    def has_rounded_scores(self) -> bool:
        """Whether scores are rounded or absent, so that a response can be constant while the model's output varies."""
        return self.scale is ScoreScale.LABELS or self.decimals is not None

    def get_effective_access(self, access_limit: Access) -> Access:
        """Return the victim's access level restricted by `access_limit`, from `--access` and `--min-score`."""
        if not self.access.has_scores and (
            access_limit.min_score is not None or (access_limit.has_scores and access_limit.max_labels)
        ):
            raise UsageError(
                "--access top-K and --min-score require scores, but the model returns labels without scores"
            )
        max_labels = min(filter(None, (access_limit.max_labels, self.access.max_labels)), default=None)
        min_scores = [score for score in (access_limit.min_score, self.access.min_score) if score is not None]
        access = Access(access_limit.has_scores and self.access.has_scores, max_labels, max(min_scores, default=None))
        if max_labels and self.class_count and max_labels >= self.class_count:
            return replace(access, max_labels=None if access.has_scores else self.class_count)
        return access

    def check_score(self, option: str, score: float) -> None:
        """Raise `UsageError` if `score`, the value of `option`, is outside the range of the victim's scale."""
        if self.has_probabilities and not 0 <= score <= self._full_scale:
            raise UsageError(f"{option} must be a probability from 0 to 1 for this model, got {score:g}")

    def decode_response(self, response: Response) -> VisibleScores:
        """Return all labels and scores of `response`. Raise `VictimError` if it does not conform to the schema."""
        if (table := response.table) is not None:
            if table.schema is not self:
                table.schema, table.decoded_rows = self, self._decode_table(table)
            if table.decoded_rows is not None:
                return table.decoded_rows[response.row_index]
        if response.refusal is not None:
            return VisibleScores((), None, is_refusal=True, is_unparsed=response.refusal == UNPARSED_TEXT)
        if self.scale is not ScoreScale.LABELS and response.integers is not None:
            return self._decode_score_vector(response.integers)
        if response.integers is not None and len(set(response.labels or ())) < len(response.integers):
            raise VictimError(
                "expected distinct labels as in earlier responses, got repeated integers; if they are scores, pass "
                "--scores raw"
            )
        if response.labels is None:
            assert response.scores is not None
            return self._decode_score_vector(response.scores)
        visible_scores = self._decode_list(response.labels, response.scores)
        return replace(visible_scores, raw_text=response.raw_text) if response.raw_text else visible_scores

    def are_responses_equivalent(
        self, first_response: Response, second_response: Response, relative_tolerance: float = _SCORE_RELATIVE_TOLERANCE
    ) -> bool:
        """Return whether two responses are equal up to the victim's rounding and `relative_tolerance`."""
        first_scores, second_scores = self.decode_response(first_response), self.decode_response(second_response)
        if (
            first_scores.log_scores is None
            or second_scores.log_scores is None
            or len(first_scores.labels) != len(second_scores.labels)
        ):
            return first_scores.labels == second_scores.labels and first_scores.is_refusal == second_scores.is_refusal
        rounding_tolerance = 0.0 if self.decimals is None else 1.01 * 10.0 ** -max(self.decimals, 2)

        def are_scores_close(score: float | None, other_score: float | None) -> bool:
            return math.isclose(
                score or 0.0, other_score or 0.0, rel_tol=relative_tolerance, abs_tol=rounding_tolerance
            )

        # Labels with nearly equal scores may swap ranks, so the scores are compared by rank and not by label.
        first_top_scores, second_top_scores = (
            first_scores.get_top_scores(_COMPARED_SCORE_COUNT),
            second_scores.get_top_scores(_COMPARED_SCORE_COUNT),
        )
        if not all(
            are_scores_close(score, other_score)
            for (_, score), (_, other_score) in zip(first_top_scores, second_top_scores, strict=True)
        ):
            return False
        tied_top_labels = [
            label for label, score in second_top_scores if are_scores_close(score, second_top_scores[0][1])
        ]
        return first_scores.top_label is None or first_scores.top_label in tied_top_labels

    def __str__(self) -> str:
        parts = [_KIND_DESCRIPTIONS[self.kind], self._describe_scale()]
        if self.decimals is not None and self.scale is not ScoreScale.BYTES:
            parts.append(f"rounded to {self.decimals} decimals")
        refusals = ["a null", *map(repr, self.vocabulary.refusals), "labels such as 'unknown'"]
        if not self.is_empty_list_valid:
            refusals.insert(0, "an empty response")
        description = f"{', '.join(parts)}; refusals are {', '.join(refusals[:-1])} and {refusals[-1]}"
        if self.vocabulary.classes and self.vocabulary.is_closed_set:
            description += "; text that names no single class leaves its image undecided"
        return description

    def _describe_scale(self) -> str:
        if self.scale is ScoreScale.LABELS:
            return "without scores"
        if self.scale is ScoreScale.RAW:
            return "as raw scores"
        if self.scale is ScoreScale.LOGITS and self.has_probabilities:
            return f"as logits, through a {'softmax' if self.kind is OutputKind.MULTICLASS else 'sigmoid'}"
        return f"as {self.scale}"

    def _decode_table(self, table: ScoreTable) -> list[VisibleScores] | None:
        """Decode all rows in one vectorised pass. Return None if any row is invalid or any class is a refusal."""
        try:
            labels = self._get_index_labels(table.scores.shape[1])
            log_scores, probabilities = self._compute_log_scores(table.scores, is_indexed=True)
        except VictimError:
            return None
        if VisibleScores(labels, None, is_indexed=True).find_indices(self.vocabulary.refusal_labels):
            return None
        has_probabilities, full_scale = self.has_probabilities, self._full_scale
        rows = zip(
            log_scores,
            [None] * len(log_scores) if probabilities is None else probabilities,
            _find_top_two_indices(log_scores),
            strict=True,
        )
        return [
            VisibleScores(labels, log_row, True, has_probabilities, probability_row, full_scale, top_two_indices)
            for log_row, probability_row, top_two_indices in rows
        ]

    def _get_index_labels(self, score_count: int) -> tuple[str, ...]:
        class_count = max(score_count, 2)
        if self.access.has_all_scores and class_count != self.class_count:
            raise VictimError(f"expected {self.class_count} scores as in earlier responses, got {class_count}")
        return get_index_labels(class_count)

    def _decode_score_vector(self, raw_scores: Array) -> VisibleScores:
        """Decode a score vector. Refusal classes are masked, so that they are never the runner-up."""
        visible_scores = self.normalize_scores(self._get_index_labels(len(raw_scores)), raw_scores, is_indexed=True)
        refusal_indices = visible_scores.find_indices(self.vocabulary.refusal_labels)
        if not refusal_indices or visible_scores.log_scores is None:
            return visible_scores
        log_scores = visible_scores.log_scores.copy()
        log_scores[refusal_indices] = min(_MASKED_LOG_SCORE, log_scores.min())
        return replace(
            visible_scores,
            log_scores=log_scores,
            is_refusal=self.kind is not OutputKind.MULTI_LABEL
            and visible_scores.get_top_indices(1)[0] in refusal_indices,
        )

    def _decode_list(self, raw_labels: tuple[str, ...], scores: Array | None) -> VisibleScores:
        """Decode a ranked list. Labels that resolve to no class are removed."""
        resolved_labels = self.vocabulary.resolve_labels(raw_labels)
        labels, kept_indices = raw_labels, None
        is_refusal = not raw_labels and not self.is_empty_list_valid
        if resolved_labels is not raw_labels:
            kept_indices = [index for index, label in enumerate(resolved_labels) if label is not None]
            labels = tuple(filter(None, resolved_labels))
            # A multi-label response is a refusal only if it contains no other label.
            is_refusal = not labels if self.kind is OutputKind.MULTI_LABEL else resolved_labels[0] is None
        is_unparsed = is_refusal and bool(raw_labels) and not self.vocabulary.is_explicit_refusal(raw_labels[0])
        if is_refusal and (scores is None or not labels):
            return VisibleScores((), None, is_refusal=True, is_unparsed=is_unparsed)
        if self.scale is ScoreScale.LABELS:
            return VisibleScores(labels, None, is_refusal=is_refusal, is_unparsed=is_unparsed)
        if scores is None:
            raise VictimError("expected scores as in earlier responses, got labels only")
        if self.access.has_all_scores and labels and not is_refusal and len(raw_labels) != self.class_count:
            raise VictimError(f"expected {self.class_count} scores as in earlier responses, got {len(raw_labels)}")
        visible_scores = self.normalize_scores(
            labels, scores if kept_indices is None else scores[kept_indices], is_indexed=False
        )
        return replace(visible_scores, is_refusal=True, is_unparsed=is_unparsed) if is_refusal else visible_scores

    def normalize_scores(self, labels: tuple[str, ...], raw_scores: Array, *, is_indexed: bool) -> VisibleScores:
        """Convert `raw_scores` from the victim's scale, without resolving `labels` or detecting refusals."""
        log_scores, probabilities = self._compute_log_scores(raw_scores, is_indexed=is_indexed)
        return VisibleScores(labels, log_scores, is_indexed, self.has_probabilities, probabilities, self._full_scale)

    def _compute_log_scores(self, raw_scores: Array, *, is_indexed: bool) -> tuple[Array, Array | None]:
        """Return `VisibleScores.log_scores` and `probabilities` for `raw_scores` of shape (K,) or (N, K).

        A single indexed score is expanded to the two classes of a binary classifier.
        """
        scores = raw_scores.astype(np.float64, order="C")
        is_binary = is_indexed and scores.shape[-1] == 1
        if self.scale.bounds is not None:
            lower_bound, upper_bound = self.scale.bounds
            if self.scale is not ScoreScale.PROBABILITIES:
                scores = (scores - lower_bound) / (upper_bound - lower_bound)
            if scores.size and (scores.min() < -PROBABILITY_TOLERANCE or scores.max() > 1 + PROBABILITY_TOLERANCE):
                raise VictimError(
                    f"expected scores in [{lower_bound:g}, {upper_bound:g}] as in earlier responses, "
                    f"got {raw_scores.min():g} to {raw_scores.max():g}; for logits, pass --scores logits"
                )
            if is_binary:
                scores = np.concatenate([1 - scores, scores], axis=-1)
            return np.log(np.maximum(scores, self._min_probability)), scores
        if is_binary:
            scores = np.concatenate([np.zeros_like(scores), scores], axis=-1)
        if not self.has_probabilities:
            return scores, None
        if not is_binary and self.kind is not OutputKind.MULTICLASS:
            return -np.logaddexp(0, -scores), None
        if scores.size:
            scores -= scores.max(axis=-1, keepdims=True)
            scores -= np.log(np.exp(scores).sum(axis=-1, keepdims=True))
        return scores, None

    @property
    def _full_scale(self) -> float:
        return 1.0 if self.scale.bounds is None else self.scale.bounds[1]

    @property
    def _min_probability(self) -> float:
        """Lower bound on a probability. It keeps the log-score finite, and limits its drop when a score rounds to 0."""
        return 1e-300 if self.decimals is None else 0.25 * 10.0 ** -max(self.decimals, 2)


def _find_top_two_indices(log_scores: Array) -> list[list[int]]:
    """Return the indices of the two highest scores in each row of shape (K,). Ties go to the lower index."""
    top_indices = log_scores.argmax(axis=1)
    masked_scores = log_scores.copy()
    masked_scores[np.arange(len(log_scores)), top_indices] = -np.inf
    return list(np.stack([top_indices, masked_scores.argmax(axis=1)], axis=1).tolist())
