"""Check the victim on a reference image, where a row's own clean image cannot reveal that the caller is blocked.

A blocked caller may get one constant response. If that was already so for the clean query, or if the response has the
image's own label by chance, only an image with a different prediction reveals it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from blindprobe.arrays import Array
from blindprobe.auditing.auxiliary_queries import query_image_unbatched
from blindprobe.auditing.clean_evaluation import CleanEvaluation
from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.engine.baseline import DRIFT_TOLERANCE
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.engine.trial import SCORE_DRIFT_REASON
from blindprobe.engine.verification import retry_unexpected_response
from blindprobe.errors import VictimError
from blindprobe.responses.response import Response
from blindprobe.store.reason_code import Reason, ReasonCode

_CONSTANT_RESPONSE_REASON = Reason(
    ReasonCode.CONSTANT_RESPONSE, "the model now returns this image's prediction for other images too"
)


@dataclass(frozen=True)
class _ReferenceImage:
    image: Array  # The preprocessed pixels that are sent to the victim
    response: Response
    # Whether a majority of repeated queries returned this top label, which is required for a stochastic victim
    is_repeated: bool


class CrossCheck:
    def __init__(self, context: RunContext, preflight: PreflightResult) -> None:
        self._context, self._properties = context, preflight.properties
        # Reference images by top label. With two entries, at least one differs from any given label.
        self._references: dict[str, _ReferenceImage] = {}
        for clean_query in preflight.clean_queries:
            if self._should_add_reference(clean_query.response, is_repeated=False):
                image = context.preprocess_image(clean_query.sample.source).clean_input
                self.add_reference(image, clean_query.response, is_repeated=False)
        for image, response in context.auxiliary_queries.probe_history:
            self.add_reference(image, response, is_repeated=False)

    def add_reference(self, image: Array, response: Response, *, is_repeated: bool) -> None:
        """Keep `image`, which got `response` unbatched, if it adds a top label that the checks may need."""
        if self._should_add_reference(response, is_repeated=is_repeated):
            self._references[str(self._get_top_label(response))] = _ReferenceImage(image, response, is_repeated)

    def validate_clean_query(self, clean_evaluation: CleanEvaluation) -> QueryCoroutine[bool]:
        """Return whether the victim was responding normally during the clean query of an image that is not attacked."""
        if self._context.victim.has_weights_hash:
            return True
        baseline = clean_evaluation.baseline
        # A refusal or an empty list is also what an outage returns, and it would remove the image from the gates.
        if self._get_top_label(baseline.response) is None and baseline.agreement_rate == 1:
            (repeated_response,) = yield from query_image_unbatched(baseline.image, 1)
            if self._get_top_label(repeated_response) is not None:
                return False
        reference = self._find_reference_with_other_label(baseline.response)
        if reference is None or self._properties.is_stochastic:
            return True
        (response,) = yield from query_image_unbatched(reference.image, 1)
        return not (yield from self._has_response_changed(reference, response, self._has_same_top_label))

    def find_victim_change(self, clean_response: Response) -> QueryCoroutine[Reason | None]:
        """Probe one earlier image, if possible one with another prediction than `clean_response`.

        Return a reason if it now gets the prediction of `clean_response`, or any other response than at first. Raise
        `VictimError` if the probe gets no response.
        """
        reference = self._find_reference_with_other_label(clean_response)
        if self._properties.is_stochastic:
            return (
                None
                if reference is None or (yield from self._is_label_repeated(reference))
                else _CONSTANT_RESPONSE_REASON
            )
        reference = reference or next(iter(self._references.values()), None)
        if reference is None:
            return None
        response = yield from self._context.auxiliary_queries.send_required_probe(reference.image)
        if not (yield from self._has_response_changed(reference, response, self._has_same_scores)):
            return None
        clean_label = self._get_top_label(clean_response)
        is_constant = self._get_top_label(response) == clean_label != self._get_top_label(reference.response)
        return _CONSTANT_RESPONSE_REASON if is_constant else SCORE_DRIFT_REASON

    def _is_label_repeated(self, reference: _ReferenceImage) -> QueryCoroutine[bool]:
        """Return whether a stochastic victim gives `reference` its majority label at least once more."""
        for _ in range(self._properties.repeat_count):
            response = yield from self._context.auxiliary_queries.send_required_probe(reference.image)
            if self._has_same_top_label(reference.response, response):
                return True
        return False

    def _should_add_reference(self, response: Response, *, is_repeated: bool) -> bool:
        if self._context.victim.has_weights_hash or (self._properties.is_stochastic and not is_repeated):
            return False
        references = self._get_valid_references()
        return len(references) < 2 and self._get_top_label(response) not in (None, *references)

    def _get_valid_references(self) -> dict[str, _ReferenceImage]:
        if not self._properties.is_stochastic:
            return self._references
        return {label: reference for label, reference in self._references.items() if reference.is_repeated}

    def _find_reference_with_other_label(self, response: Response) -> _ReferenceImage | None:
        top_label = self._get_top_label(response)
        return next(
            (reference for label, reference in self._get_valid_references().items() if label != top_label), None
        )

    def _has_response_changed(
        self, reference: _ReferenceImage, response: Response, are_responses_equal: Callable[[Response, Response], bool]
    ) -> QueryCoroutine[bool]:
        """Return whether `response` differs from the first one of `reference` permanently, and not by chance."""
        if are_responses_equal(reference.response, response):
            return False
        # A changed deterministic victim repeats its new response, so a retry that differs from it indicates a
        # stochastic victim.
        yield from retry_unexpected_response(
            query_image_unbatched,
            reference.image,
            lambda retry_response: not are_responses_equal(response, retry_response),
            self._properties,
        )
        return not self._properties.is_stochastic

    def _has_same_top_label(self, first_response: Response, second_response: Response) -> bool:
        return self._get_top_label(first_response) == self._get_top_label(second_response)

    def _has_same_scores(self, first_response: Response, second_response: Response) -> bool:
        try:
            return self._properties.schema.are_responses_equivalent(first_response, second_response, DRIFT_TOLERANCE)
        except VictimError:
            return False

    def _get_top_label(self, response: Response) -> str | None:
        try:
            visible_scores = self._properties.schema.decode_response(response)
        except VictimError:
            return None
        return None if visible_scores.is_refusal else visible_scores.top_label
