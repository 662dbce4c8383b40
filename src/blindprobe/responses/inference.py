"""Infer a victim's `ResponseSchema` from its responses to clean images and to a few probe images.

If the responses are ambiguous, inference raises a `UsageError` that names the option that resolves the ambiguity.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from blindprobe.arrays import Array, compute_l2_norm, to_uint8, to_unit_range
from blindprobe.errors import UsageError
from blindprobe.responses.access import Access
from blindprobe.responses.integers import are_integers_scores, create_brightness_probes, reject_score_like_integers
from blindprobe.responses.metadata_keys import find_metadata_keys
from blindprobe.responses.response import Response
from blindprobe.responses.schema import PROBABILITY_TOLERANCE, OutputKind, ResponseSchema, ScoreScale
from blindprobe.responses.vocabulary import LabelVocabulary, is_sentence

MAX_PROBE_COUNT = 5
_MAX_ROUNDED_DECIMALS = 4  # scores with more decimal places are treated as unrounded
_SUM_TOLERANCE = 0.02  # maximum deviation from 1 of the sum of a multiclass model's probabilities
# Lower bound on the sum of a multiclass model's probabilities in a truncated list with a fixed label set.
_MIN_LISTED_PROBABILITY_MASS = 0.5
# The tie tolerance, as a multiple of the largest log-score difference between two responses to the same image.
_TIE_TOLERANCE_FACTOR = 20
# Matches a score inside a text label, such as "cat (0.97)" or "cat: 97%".
_SCORE_IN_TEXT_PATTERN = re.compile(r"\b0\.\d\d|\d\.\d{3}|\d\.\d+ ?%|[(:=] ?\d+ ?%")
_MAX_TIE_TOLERANCE = 1e-3
# An output of at least this length that is divisible by this multiple may be an embedding. Most embedding dimensions
# satisfy both conditions, and few class counts do.
_MIN_EMBEDDING_SIZE, _EMBEDDING_SIZE_MULTIPLE = 32, 16
_UNIT_NORM_TOLERANCE = 5e-3  # maximum deviation of a unit vector's l2 norm from 1, from float16 rounding


@dataclass(frozen=True, kw_only=True)
class SchemaHints:
    """Prior information about the responses, from the options, the model's metadata or the service's adapter."""

    vocabulary: LabelVocabulary = field(default_factory=LabelVocabulary)
    scale: str | None = None
    has_all_scores: bool = False  # True if `--access scores` was passed
    is_multi_label: bool = False
    has_validated_keys: bool = False  # the adapter has separated class scores from other numbers
    min_score: float | None = None
    tie_tolerance: float = 0.0
    is_top_label_goal: bool = False  # an explicit `--goal` depends on the top label only
    # True if the explicit goal depends on the presence of labels, so that an empty label list is a valid prediction.
    is_empty_list_valid: bool = False
    thresholds: Sequence[float] = ()  # the values of `--threshold`
    score_bounds: Sequence[float] = ()  # the values of `--goal below:S` and `--min-score`


@dataclass(frozen=True)
class CleanResponse:
    """The response to a clean image, with the image's true labels if they are known."""

    response: Response
    true_labels: frozenset[str] = frozenset()


def create_extreme_images(image: Array) -> list[Array]:
    """Return a black, a white and a binary noise image with the shape and dtype of `image`.

    They are far from natural images and from each other, so they elicit extreme scores and different labels.
    """
    noise = np.random.default_rng(0).integers(2, size=image.shape).astype(np.float32)
    extreme_images = [np.zeros_like(noise), np.ones_like(noise), noise]
    return [
        to_uint8(extreme_image) if image.dtype == np.uint8 else to_unit_range(extreme_image)
        for extreme_image in extreme_images
    ]


def create_probe_images(image: Array, clean_responses: Sequence[CleanResponse], hints: SchemaHints) -> list[Array]:
    """Return the images to query if `clean_responses` do not determine the schema; otherwise an empty list.

    `image` is the image of the first clean response.
    """
    responses = _exclude_refusals([clean_response.response for clean_response in clean_responses], hints)
    has_integer_scores = _classify_integers(clean_responses, hints)
    if has_integer_scores is None:
        extreme_images = create_extreme_images(image) if _has_constant_label_set(responses) else []
        return create_brightness_probes(image) + extreme_images
    if has_integer_scores:
        return create_extreme_images(image)
    if any(response.labels is None for response in responses):
        scores = [response.scores for response in responses if response.scores is not None]
        has_negative_logits = not hints.thresholds and any(row.min() < -1 for row in scores)
        is_softmax = all(len(row) > 1 and abs(row.sum() - 1) < PROBABILITY_TOLERANCE for row in scores)
        is_schema_determined = hints.scale is not None or has_negative_logits or is_softmax
    else:
        is_schema_determined = hints.is_multi_label or not _has_constant_label_set(responses)
    return [] if is_schema_determined else create_extreme_images(image)


def infer_schema(
    clean_responses: Sequence[CleanResponse], probe_responses: Sequence[Response | None], hints: SchemaHints
) -> ResponseSchema:
    """Return the victim's response schema, or raise `UsageError` if the responses are ambiguous.

    `probe_responses` are the responses to `create_probe_images`, in order, with None for a failed query.
    """
    has_integer_scores = _classify_integers(clean_responses, hints)
    if has_integer_scores is None:
        reject_score_like_integers(clean_responses[0].response, probe_responses[:2])
    valid_clean_responses = _exclude_refusals([clean_response.response for clean_response in clean_responses], hints)
    responses = valid_clean_responses + [
        probe_response
        for probe_response in _exclude_refusals(list(filter(None, probe_responses)), hints)
        if _has_consistent_format(probe_response, valid_clean_responses, hints)
    ]
    integer_rows = [response.integers for response in responses if has_integer_scores and response.integers is not None]
    if has_integer_scores:
        responses = [
            response if response.integers is None else Response.from_score_vector(response.integers)
            for response in responses
        ]
    nonempty_responses = [response for response in responses if response.labels != ()]
    _reject_scores_in_text(nonempty_responses, hints)
    _reject_metadata_keys(valid_clean_responses, hints)
    has_all_scores = _has_all_scores(nonempty_responses, hints)
    scale = _infer_scale(nonempty_responses, hints, has_all_scores=has_all_scores, integer_rows=integer_rows)
    _reject_embeddings(nonempty_responses, hints, scale)
    scores = _normalize_scores(nonempty_responses, scale)
    decimals = _infer_decimals(scores, scale)
    single_label = _find_single_label(nonempty_responses, hints)
    has_fixed_labels = (
        not hints.is_multi_label
        and _has_constant_label_set(nonempty_responses)
        and len(nonempty_responses[0].labels or ()) > 1
    )
    has_independent_scores = scale.bounds is not None and _are_scores_independent(
        scores, decimals, has_all_scores=has_all_scores, has_fixed_labels=has_fixed_labels
    )
    output_kind = _infer_output_kind(
        nonempty_responses,
        hints,
        single_label=single_label if scores else None,
        has_independent_scores=has_independent_scores,
    )
    is_empty_list_valid = hints.is_empty_list_valid or output_kind is OutputKind.MULTI_LABEL
    access, class_count = _infer_access(
        responses if is_empty_list_valid else nonempty_responses, scores, hints, has_all_scores=has_all_scores
    )
    schema = ResponseSchema(
        access=access,
        kind=output_kind,
        scale=scale,
        class_count=class_count,
        decimals=decimals,
        tie_tolerance=hints.tie_tolerance,
        is_empty_list_valid=is_empty_list_valid,
        has_fixed_labels=has_fixed_labels,
        single_label=single_label,
        observed_labels=_collect_observed_labels(nonempty_responses, hints),
    )
    return schema.with_vocabulary(hints.vocabulary)


def calibrate_tie_tolerance(
    schema: ResponseSchema, response_pairs: Sequence[tuple[Response, Response]]
) -> ResponseSchema:
    """Return `schema` with a tie tolerance that covers the victim's numerical noise.

    Each pair holds two equivalent responses to the same image. A margin within their difference is not significant.
    """
    max_difference = 0.0
    for pair in response_pairs:
        first_scores, second_scores = map(schema.decode_response, pair)
        if (
            not schema.has_rounded_scores
            and first_scores.log_scores is not None
            and second_scores.log_scores is not None
            and first_scores.labels
        ):
            top_indices = first_scores.get_top_indices(5)
            differences = abs(first_scores.log_scores[top_indices] - second_scores.log_scores[top_indices])
            max_difference = max(max_difference, float(differences.max()))
    measured_tolerance = min(_TIE_TOLERANCE_FACTOR * max_difference, _MAX_TIE_TOLERANCE)
    return replace(schema, tie_tolerance=max(schema.tie_tolerance, measured_tolerance))


def is_refusal(response: Response, hints: SchemaHints) -> bool:
    """Return whether `response` is a refusal, as far as `hints` can determine before the schema is inferred."""
    if response.refusal is not None:
        return True
    if not response.labels or response.integers is not None:
        return False
    return all(label is None for label in hints.vocabulary.resolve_labels(response.labels))


def _exclude_refusals(responses: Sequence[Response], hints: SchemaHints) -> list[Response]:
    return [response for response in responses if not is_refusal(response, hints)]


def _has_consistent_format(probe_response: Response, clean_responses: Sequence[Response], hints: SchemaHints) -> bool:
    """Return whether `probe_response` has the format of `clean_responses`.

    A service may use another format for a synthetic image, and that format must not affect the schema.
    """
    has_scores = any(response.scores is not None and response.labels != () for response in clean_responses)
    if has_scores and probe_response.scores is None and probe_response.integers is None:
        return False
    return (
        not hints.has_all_scores
        or not clean_responses
        or _count_entries(probe_response) == _count_entries(clean_responses[0])
    )


def _classify_integers(clean_responses: Sequence[CleanResponse], hints: SchemaHints) -> bool | None:
    """Return whether the responses hold integer scores rather than class indices, or None if probes are needed."""
    labeled_rows = [
        (clean_response.response.integers, clean_response.true_labels)
        for clean_response in clean_responses
        if clean_response.response.integers is not None
    ]
    if not labeled_rows:
        return False
    if hints.scale == ScoreScale.LABELS:
        return False
    has_float_scores = any(clean_response.response.labels is None for clean_response in clean_responses)
    is_vector = len(labeled_rows[0][0]) > 1
    # `hints.scale` applies only to scores, so a single integer is a class index unless the scale allows integer scores.
    if (
        has_float_scores
        or hints.scale in (ScoreScale.BYTES, ScoreScale.PERCENTAGES, ScoreScale.RAW)
        or (is_vector and hints.scale)
    ):
        return True
    return are_integers_scores(labeled_rows, len(hints.vocabulary.classes))


def _count_entries(response: Response) -> int:
    return len(response.labels if response.labels is not None else np.asarray(response.scores))


def _has_constant_label_set(responses: Sequence[Response]) -> bool:
    return len({frozenset(response.labels) for response in responses if response.labels}) == 1


def _find_single_label(responses: Sequence[Response], hints: SchemaHints) -> str | None:
    """Return the only label that occurs in `responses`, or None if the victim has several."""
    labels = {label for response in responses for label in response.labels or ()}
    if len(labels) != 1 or len(hints.vocabulary.classes) > 1:
        return None
    return labels.pop()


def _has_all_scores(responses: Sequence[Response], hints: SchemaHints) -> bool:
    """Return whether each response covers every class. Raise `UsageError` if they contradict `--access scores`."""
    entry_counts = {_count_entries(response) for response in responses}
    has_scores = all(response.scores is not None for response in responses)
    if hints.has_all_scores and (len(entry_counts) > 1 or not has_scores):
        received_format = "lists of varying length" if has_scores else "labels without scores"
        raise UsageError(f"--access scores requires a score for every class, but the model returns {received_format}")
    is_indexed = any(response.labels is None for response in responses)
    return is_indexed or hints.has_all_scores or entry_counts == {len(hints.vocabulary.classes)}


def _infer_scale(
    responses: Sequence[Response], hints: SchemaHints, *, has_all_scores: bool, integer_rows: Sequence[Array]
) -> ScoreScale:
    """Return the scale of the scores. Raise `UsageError` if it is ambiguous or inconsistent with a threshold."""
    rows = [response.scores for response in responses if response.scores is not None]
    if len(rows) < len(responses) or hints.scale == ScoreScale.LABELS:
        return ScoreScale.LABELS
    has_raw_threshold = any(not 0 < threshold < 1 for threshold in hints.thresholds)
    min_score = min((float(row.min()) for row in rows), default=0.0)
    max_score = max((float(row.max()) for row in rows), default=0.0)
    if hints.scale == ScoreScale.BYTES and min_score < 0:
        return ScoreScale.SIGNED_BYTES
    if hints.scale is not None:
        return ScoreScale.RAW if hints.scale == ScoreScale.LOGITS and has_raw_threshold else ScoreScale(hints.scale)
    if min_score >= -PROBABILITY_TOLERANCE and max_score <= 1 + PROBABILITY_TOLERANCE:
        return ScoreScale.PROBABILITIES
    for scale in (ScoreScale.PERCENTAGES, ScoreScale.BYTES, ScoreScale.SIGNED_BYTES):
        if all(_is_distribution(row, scale) for row in rows):
            return scale
    is_uint8 = bool(integer_rows) and all(row.dtype == np.uint8 for row in integer_rows)
    if is_uint8 and (hints.is_empty_list_valid or len(rows[0]) == 1):
        return ScoreScale.BYTES
    if has_all_scores and min_score >= 0 and not has_raw_threshold and all(len(row) == 1 for row in rows):
        raise UsageError(
            f"the model returns one number per image, from {min_score:.3g} to {max_score:.3g}, on an unknown scale. "
            "Return integers if they are labels, or specify the scale: --scores logits for the logit of class 1, "
            "--scores percentages or --scores bytes"
        )
    are_log_probabilities = all(len(row) > 1 and abs(np.logaddexp.reduce(row)) < _SUM_TOLERANCE for row in rows)
    if hints.thresholds and not has_raw_threshold and are_log_probabilities:
        raise UsageError(
            f"--threshold {hints.thresholds[0]:g} is a probability, but the model returns log-probabilities. Pass a "
            "log-probability, such as -0.69 for 0.5; or, for independent logits, pass --scores logits"
        )
    if hints.thresholds and not has_raw_threshold and (min_score >= -1 or not has_all_scores):
        raise UsageError(
            f"--threshold {hints.thresholds[0]:g} is a probability, but the model's scores range from {min_score:.3g} "
            f"to {max_score:.3g}. Specify their scale: --scores logits, --scores percentages, --scores bytes, or "
            "--scores raw to compare them without conversion"
        )
    if (
        has_all_scores
        and min_score >= -1
        and not are_log_probabilities
        and any(0 < bound < 1 for bound in hints.score_bounds)
    ):
        raise UsageError(
            f"the score limit {hints.score_bounds[0]:g} is a probability, but the model's scores range from "
            f"{min_score:.3g} to {max_score:.3g}. Pass --scores logits to apply a softmax first, or --scores raw to "
            "compare them without conversion, as for cosine similarities"
        )
    return ScoreScale.LOGITS if has_all_scores and not has_raw_threshold else ScoreScale.RAW


def _reject_embeddings(responses: Sequence[Response], hints: SchemaHints, scale: ScoreScale) -> None:
    """Raise `UsageError` for vectors that may be embeddings, whose argmax is not a class and is trivial to change."""
    vectors = [
        response.scores.astype(np.float64)
        for response in responses
        if response.labels is None and response.scores is not None
    ]
    if scale is not ScoreScale.LOGITS or hints.scale or hints.vocabulary.classes or not vectors or len(vectors[0]) < 2:
        return
    vector_length = len(vectors[0])
    # The vectors are log-probabilities, whose exponentials sum to 1.
    if all(abs(float(np.logaddexp.reduce(vector))) < _SUM_TOLERANCE for vector in vectors):
        return
    if all(abs(compute_l2_norm(vector) - 1) < _UNIT_NORM_TOLERANCE for vector in vectors):
        evidence = "with an l2 norm of 1"
    elif (
        vector_length >= _MIN_EMBEDDING_SIZE
        and vector_length % _EMBEDDING_SIZE_MULTIPLE == 0
        and not hints.vocabulary.true_labels
    ):
        evidence = "and no true label or class name confirms that they are class scores"
    else:
        return
    raise UsageError(
        f"the model returns {vector_length} values per image, {evidence}, so they may be an embedding. "
        "For class logits, pass --scores logits; for an embedding, return its similarity to each reference and pass "
        "--scores raw"
    )


def _is_distribution(row: Array, scale: ScoreScale) -> bool:
    """Return whether `row` is a probability distribution on the bounded `scale`, up to rounding error."""
    assert scale.bounds is not None
    lower_bound, upper_bound = scale.bounds
    values = row.astype(np.float64)
    is_integral = np.array_equal(values, values.round())
    if (
        len(values) < 2
        or values.min() < lower_bound
        or values.max() > upper_bound
        or not (is_integral or scale is ScoreScale.PERCENTAGES)
    ):
        return False
    tolerance = 1 + min(len(values), 30) * is_integral
    return bool(abs((values - lower_bound).sum() - (upper_bound - lower_bound)) <= tolerance)


def _normalize_scores(responses: Sequence[Response], scale: ScoreScale) -> list[Array]:
    """Return each response's scores as float64, rescaled to [0, 1] if `scale` is bounded."""
    if scale is ScoreScale.LABELS:
        return []
    lower_bound, upper_bound = scale.bounds or (0.0, 1.0)
    return [
        (np.asarray(response.scores, np.float64) - lower_bound) / (upper_bound - lower_bound) for response in responses
    ]


def _infer_decimals(scores: Sequence[Array], scale: ScoreScale) -> int | None:
    """Return the number of decimals to which all `scores` are rounded, or None if they are not rounded."""
    if scale in (ScoreScale.BYTES, ScoreScale.SIGNED_BYTES):
        return 2
    if scale is ScoreScale.LABELS:
        return None
    for decimals in range(_MAX_ROUNDED_DECIMALS + 1):
        if all(np.allclose(row, row.round(decimals), 1e-7, 0) for row in scores):
            return decimals
    return None


def _are_scores_independent(
    scores: Sequence[Array], decimals: int | None, *, has_all_scores: bool, has_fixed_labels: bool
) -> bool:
    """Return whether the probabilities of any response have a sum that a softmax cannot produce."""
    rounding_step = 0.0 if decimals is None else 10.0**-decimals
    for row in scores:
        if len(row) < 2:
            continue
        probability_sum = float(row.sum())
        if probability_sum > 1 + _SUM_TOLERANCE + min(len(row), 20) * rounding_step / 2:
            return True
        min_probability_sum = 1 - _SUM_TOLERANCE if has_all_scores else _MIN_LISTED_PROBABILITY_MASS
        if (has_all_scores or has_fixed_labels) and probability_sum < min_probability_sum - len(
            row
        ) * rounding_step / 2:
            return True
    return False


def _infer_output_kind(
    responses: Sequence[Response], hints: SchemaHints, *, single_label: str | None, has_independent_scores: bool
) -> OutputKind:
    has_single_output = any(response.labels is None and _count_entries(response) == 1 for response in responses)
    if has_single_output:
        return OutputKind.SINGLE_SCORE
    if hints.is_top_label_goal:
        return OutputKind.MULTICLASS
    if hints.thresholds or hints.is_multi_label or has_independent_scores:
        return OutputKind.MULTI_LABEL
    return OutputKind.MULTICLASS if single_label is None else OutputKind.SINGLE_SCORE


def _infer_access(
    responses: Sequence[Response], scores: Sequence[Array], hints: SchemaHints, *, has_all_scores: bool
) -> tuple[Access, int | None]:
    """Return the access level that the victim provides, and its class count or None if that is unknown."""
    entry_counts = {_count_entries(response) for response in responses} or {0}
    max_entry_count = max(entry_counts)
    has_scores = bool(scores) or not max_entry_count
    if has_all_scores and max_entry_count:
        is_indexed = any(response.labels is None for response in responses)
        return (
            Access(has_scores, None if has_scores else max_entry_count),
            max(max_entry_count, 2) if is_indexed else max_entry_count,
        )
    min_score = min(float(row.min()) for row in scores) if scores and len(entry_counts) > 1 else None
    if hints.min_score is not None:
        min_score = hints.min_score or None
    return Access(has_scores, max(max_entry_count, 1), min_score), len(hints.vocabulary.classes) or None


def _reject_scores_in_text(responses: Sequence[Response], hints: SchemaHints) -> None:
    """Raise `UsageError` for a label such as "cat (0.97)", which would change whenever its score does."""
    if hints.vocabulary.classes or hints.scale == ScoreScale.LABELS:
        return
    for response in responses:
        if response.scores is not None or not response.labels:
            continue
        if _SCORE_IN_TEXT_PATTERN.search(response.labels[0]) and response.labels[0] not in hints.vocabulary.true_labels:
            raise UsageError(
                f"the label {response.labels[0][:80]!r} seems to contain a score, so any change of that score would "
                "count as a successful attack. List the classes with --classes, return the number as a score (for a "
                "service, use --scores-path), or pass --scores labels if it is part of the class name"
            )


def _reject_metadata_keys(responses: Sequence[Response], hints: SchemaHints) -> None:
    """Raise `UsageError` for an extra number beside a probability distribution, which would be ranked as a class."""
    if hints.has_validated_keys or hints.scale or hints.vocabulary.classes or hints.thresholds:
        return
    for response in responses:
        if not response.labels or response.scores is None or len(response.labels) < 3:
            continue
        scores = dict(zip(response.labels, response.scores.tolist(), strict=True))
        keys = [key for key in find_metadata_keys(scores) if scores[key] > _SUM_TOLERANCE]
        if keys and set(keys).isdisjoint(hints.vocabulary.true_labels):
            raise UsageError(
                f"the model's value {scores[keys[0]]:g} for {keys[0]!r} does not look like a class score beside its "
                "probabilities; return only the class scores, or specify their scale with --scores to keep it"
            )


def _collect_observed_labels(responses: Sequence[Response], hints: SchemaHints) -> list[str]:
    """Return the distinct labels of a victim that returns one label per response, which may be free text.

    The result is empty for other victims, and if the classes are known.
    """
    if hints.vocabulary.classes or any(response.labels is None or len(response.labels) > 1 for response in responses):
        return []
    labels = sorted({label for response in responses for label in response.labels or ()})
    if labels and all(is_sentence(label) and label not in hints.vocabulary.true_labels for label in labels):
        raise UsageError(
            f"the model responds in sentences, such as {labels[0][:80]!r}, so a paraphrase of the same class would "
            "count as a successful attack. List its classes with --classes FILE"
        )
    return labels
