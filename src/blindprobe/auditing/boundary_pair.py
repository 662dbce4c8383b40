"""Find two close images on opposite sides of the decision boundary, by which a resumed run identifies the victim."""

from dataclasses import replace

from blindprobe.arrays import Array, compute_l2_norm, to_unit_range
from blindprobe.auditing.clean_evaluation import CleanEvaluation
from blindprobe.auditing.context import RunContext
from blindprobe.engine.scheduler import QueryCoroutine
from blindprobe.errors import VictimError
from blindprobe.store.row import BoundaryPair

# Maximum l2 distance between the images of a tight pair, as a fraction of the perturbation's l2 norm
_MAX_GAP_FRACTION = 1 / 3
# Scales the perturbation at each probe, so that a pair satisfies `_MAX_GAP_FRACTION` even after quantisation
_SHRINK_FACTOR = 0.75
_MAX_PROBE_COUNT = 4  # Maximum number of probes that tighten boundary pairs, per pass over the images


class BoundaryPairRecorder:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        # Probes are sent only to a remote victim, because a local victim can be attacked again at no cost.
        has_tight_pair = any(pair.is_tight for pair in context.store.load_boundary_pairs().values())
        self._remaining_probe_count = _MAX_PROBE_COUNT if context.victim.info.is_remote and not has_tight_pair else 0

    def record_pair(
        self, image_name: str, pair: BoundaryPair, clean_evaluation: CleanEvaluation, *, can_probe: bool
    ) -> QueryCoroutine[BoundaryPair]:
        """Store and return the pair of `image_name`. With `can_probe`, tighten it if no stored pair is tight."""
        while (
            can_probe
            and self._remaining_probe_count
            and not _is_pair_tight(pair, clean_evaluation.preprocessed_image.clean_image)
        ):
            self._remaining_probe_count -= 1
            pair = yield from self._probe_smaller_perturbation(pair, clean_evaluation)
        pair = replace(pair, is_tight=_is_pair_tight(pair, clean_evaluation.preprocessed_image.clean_image))
        if pair.is_tight:
            self._remaining_probe_count = 0
        self._context.store.save_boundary_pair(image_name, pair)
        return pair

    def _probe_smaller_perturbation(
        self, pair: BoundaryPair, clean_evaluation: CleanEvaluation
    ) -> QueryCoroutine[BoundaryPair]:
        """Query the adversarial image with a smaller perturbation, and replace the image on that side of `pair`."""
        preprocessed, clean_image = (
            clean_evaluation.preprocessed_image,
            to_unit_range(clean_evaluation.preprocessed_image.clean_image),
        )
        image = preprocessed.pixel_format.convert_images(
            clean_image + _SHRINK_FACTOR * (to_unit_range(pair.adversarial_image) - clean_image)
        )
        (response,) = yield from self._context.auxiliary_queries.send_probes(preprocessed.to_victim_inputs(image[None]))
        try:
            outcome = clean_evaluation.baseline.evaluator.evaluate_response(response) if response else None
        except VictimError:
            return pair
        if outcome is None or outcome.is_tie:
            return pair
        if not outcome.met:
            return replace(pair, non_adversarial_image=image)
        return BoundaryPair(
            self._context.plan.threat.ball.compute_distance(image, preprocessed.clean_image), image, None
        )


def _is_pair_tight(pair: BoundaryPair, clean_image: Array) -> bool:
    if pair.non_adversarial_image is None:
        return False
    adversarial_image = to_unit_range(pair.adversarial_image)
    gap_norm = compute_l2_norm(adversarial_image - to_unit_range(pair.non_adversarial_image))
    return gap_norm <= _MAX_GAP_FRACTION * compute_l2_norm(adversarial_image - to_unit_range(clean_image))
