"""An ensemble of surrogates that provides gradient directions for one image."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array, normalize_l2
from blindprobe.attacks.auto.objectives import StallCriterion
from blindprobe.attacks.common.label_mapping import LabelMapper
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.surrogate import Augmentation, Surrogate
from blindprobe.threat.goal import Outcome

# Uniform noise is added to the image before each gradient. Its width, for pixels in [0, 1], is _NOISE_PER_RADIUS times
# the radius, and at most _MAX_NOISE_WIDTH.
_MAX_NOISE_WIDTH = 0.07
_NOISE_PER_RADIUS = 1.5  # wider noise would dominate a small perturbation
# Probability that a gradient is low-pass filtered. It is below 1 because a small perturbation needs high frequencies.
_SMOOTHING_PROBABILITY = 0.5
_MAX_PADDING = 0.04  # maximum padding per border, as a fraction of the image's side
# The maximum crop per border, as a fraction of the image's side, increases linearly between these crop counts. Large
# crops slow the first ascent steps, but prevent overfitting to the surrogates in later steps.
_CROP_SCHEDULE_COUNTS, _MAX_CROP_FRACTIONS = (30, 250), (0.06, 0.16)
_MAX_UNCHANGED_RESPONSES = 3  # a targeted attack has stalled after more consecutive responses with the clean label
# Number of transfer attempts before the deferred encoders are added, depending on whether the victim's prediction has
# changed. If it has, the classifiers' gradients transfer, and adding the encoders would reduce their weight.
_ENCODER_DELAY_IF_UNCHANGED, _ENCODER_DELAY_IF_CHANGED = 3, 22
# Cropping is switched on or off after this many attempts, while the prediction is unchanged and no weights are set.
_CROP_TOGGLE_INTERVAL = 4
_WEIGHT_EXPONENT = 2  # a member's weight is its relative loss decrease to this power
# Lower bound on a member's loss decrease, as a fraction of the largest one, so that one query cannot give it weight 0.
_MIN_RELATIVE_LOSS_DECREASE = 0.2


@dataclass(frozen=True)
class TransferSchedule:
    """Hyperparameters of the transfer attack."""

    linf_step: float  # mean absolute step per value, as a fraction of the radius
    momentum: float
    initial_gradient_count: int  # surrogate gradients computed before the first query
    gradients_per_query: int
    queries_per_round: int
    max_stalled_queries: int  # a round ends after this many queries without a lower loss
    radius_growth_factors: tuple[float, ...]  # successive radius multipliers, used if no loss decrease is visible
    # One entry per round except the last: the next round runs if this one was adversarial within this multiple of eps.
    max_eps_ratios: tuple[float, ...]
    stall_criterion: StallCriterion  # stopping criterion of `run_gradient_search`


_UNTARGETED_SCHEDULE = TransferSchedule(
    linf_step=0.5,
    momentum=0.5,
    initial_gradient_count=8,
    gradients_per_query=10,
    queries_per_round=8,
    max_stalled_queries=4,
    radius_growth_factors=(1.3, 1.5, 1.5),  # at larger radii, random noise changes the prediction too
    max_eps_ratios=(3, 2, 2),
    stall_criterion=StallCriterion(16, 0.1),
)
_TARGETED_SCHEDULE = TransferSchedule(
    linf_step=0.25,
    momentum=0.7,
    initial_gradient_count=30,
    gradients_per_query=18,
    queries_per_round=18,
    max_stalled_queries=5,
    radius_growth_factors=(1.3, 1.5, 1.5, 2.0),
    max_eps_ratios=(3, 3, 3),
    stall_criterion=StallCriterion(60, 0.1),
)


class SurrogateEnsemble:
    """The surrogates that have an embedding for the goal. Construct and use it through `run_in_background`.

    Encoders that cannot embed the label names are the most expensive, so they are added only after the other members
    have failed for a few queries.

    Random crops make a perturbation robust to resizing. However, a victim that does not resize may have the same patch
    grid as a surrogate, and then uncropped gradients transfer better. Both are therefore tried.
    """

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, self._rng = problem, rng
        self.schedule = _TARGETED_SCHEDULE if problem.is_targeted else _UNTARGETED_SCHEDULE
        radius = problem.eps / problem.metric.compute_size_of_ones(problem.pixels.size)  # 0 under --eps min
        self._noise_width = min(_NOISE_PER_RADIUS * radius or _MAX_NOISE_WIDTH, _MAX_NOISE_WIDTH)
        self.members: list[LabelMapper] = []
        self._contribution_counts: Counter[str] = Counter()
        self._runner_up_label: str | None = None
        self._unchanged_response_count = 0  # consecutive responses with the clean label
        self._is_stalled = False
        self.attempt_count = self._crop_count = 0
        self.should_crop = True
        self._is_weighted = False
        surrogates = problem.resources.surrogates
        self._deferred_surrogates = [
            surrogate for surrogate in surrogates if not (surrogate.has_classes or self._can_embed_labels(surrogate))
        ]
        self._add_members([surrogate for surrogate in surrogates if surrogate not in self._deferred_surrogates])
        if not self.members:
            self._add_deferred_members()
        self.record_outcome(problem.clean)
        self._has_text_member = any(map(self._can_embed_labels, surrogates))
        if self._has_text_member:  # a text encoder can embed any label without example images
            self._choose_runner_up()

    def record_outcome(self, outcome: Outcome) -> None:
        """Update the runner-up class and the stall flag from `outcome`.

        Later gradients move towards the runner-up for an untargeted goal, and away from it for a targeted one.
        """
        visible_scores = outcome.visible
        self._unchanged_response_count = (
            self._unchanged_response_count + 1
            if visible_scores.top_label == self.problem.clean.visible.top_label
            else 0
        )
        if self.problem.is_targeted and self._unchanged_response_count > _MAX_UNCHANGED_RESPONSES:
            self._is_stalled = True
        runner_up_index = visible_scores.find_runner_up(visible_scores.find_indices(self.problem.goal.labels))
        if runner_up_index is not None:
            self._runner_up_label = visible_scores.labels[runner_up_index]

    def record_contribution(self, members: Sequence[LabelMapper]) -> None:
        """Record in the attack log that `members` contributed to an improvement."""
        self._contribution_counts.update(member.surrogate.name for member in members)
        self.problem.log.notes["surrogates"] = dict(self._contribution_counts)

    def select_members(self, member_count: int) -> list[LabelMapper]:
        """Return the `member_count` members whose gradients the next transfer attempt uses."""
        is_unchanged = self._unchanged_response_count >= _ENCODER_DELAY_IF_UNCHANGED
        if self.attempt_count >= (_ENCODER_DELAY_IF_UNCHANGED if is_unchanged else _ENCODER_DELAY_IF_CHANGED):
            self.enable_all_members()
        if not self._is_weighted:
            self.should_crop = not is_unchanged or self.attempt_count // _CROP_TOGGLE_INTERVAL % 2 == 0
        self.attempt_count += 1
        eligible_members = self._get_eligible_members()
        return list(
            itertools.islice((member for member in self._member_cycle if member in eligible_members), member_count)
        )

    def enable_all_members(self) -> None:
        """Add the deferred encoders. Slow: it runs a forward pass of each."""
        self._add_deferred_members()
        self._choose_runner_up()

    def set_weights(self, loss_decreases: Array, *, should_crop: bool) -> None:
        """Weight the members by the loss decrease that each achieved alone. Does nothing if all are zero."""
        if loss_decreases.any():
            self._is_weighted, self.should_crop = True, should_crop
            weights = np.maximum(loss_decreases / loss_decreases.max(), _MIN_RELATIVE_LOSS_DECREASE) ** _WEIGHT_EXPONENT
            self._member_cycle = _iter_weighted_round_robin(self.members, weights)

    def compute_direction(self, member: LabelMapper, delta: Array, augmentation_count: int = 1) -> Array:
        """Return the unit gradient of `member` towards the goal, averaged over augmentations of the perturbed image.

        `delta` is in 8-bit levels. Uniform noise is added to the image, and the result is smoothed at random.
        """
        problem = self.problem
        output_gradient = member.make_output_gradient(self._runner_up_label, is_stalled=self._is_stalled)
        assert output_gradient
        noise = (self._rng.random(problem.shape, dtype=np.float32) - 0.5) * self._noise_width
        image = (problem.image + delta / MAX_LEVEL + noise).clip(0, 1)
        augmentations = [self._sample_augmentation() for _ in range(augmentation_count)]
        gradient = member.surrogate.compute_mean_gradient(image, output_gradient, augmentations)
        return normalize_l2(_smooth_gradient(gradient) if self._rng.random() < _SMOOTHING_PROBABILITY else gradient)

    def _sample_augmentation(self) -> Augmentation:
        if not self.should_crop:
            return Augmentation(is_flipped=self._rng.random() < 0.5)
        self._crop_count += 1
        max_crop = float(np.interp(self._crop_count, _CROP_SCHEDULE_COUNTS, _MAX_CROP_FRACTIONS))
        left, right, top, bottom = self._rng.uniform(-max_crop, _MAX_PADDING, 4).tolist()
        return Augmentation((left, right, top, bottom), is_flipped=self._rng.random() < 0.5)

    def _can_embed_labels(self, surrogate: Surrogate) -> bool:
        return surrogate.has_text_encoder and self.problem.resources.label_info.are_descriptive

    def _add_members(self, surrogates: Sequence[Surrogate]) -> None:
        mappers = [LabelMapper(surrogate, self.problem) for surrogate in surrogates]
        self.members += [mapper for mapper in mappers if mapper.make_output_gradient(None)]
        self._member_cycle = self._make_member_cycle()

    def _add_deferred_members(self) -> None:
        if self._deferred_surrogates:
            self._add_members(self._deferred_surrogates)
            self._deferred_surrogates = []

    def _get_eligible_members(self) -> list[LabelMapper]:
        """If a member can embed label names, exclude the members that have no embedding for the runner-up class."""
        if not self._has_text_member or self._runner_up_label is None or self.problem.is_targeted:
            return self.members
        return [member for member in self.members if member.has_embedding(self._runner_up_label)] or self.members

    def _make_member_cycle(self) -> Iterator[LabelMapper]:
        """Cycle over the members, with equal frequency for text encoders, other encoders and classifiers."""
        groups: dict[tuple[bool, bool], list[LabelMapper]] = {}
        for member in self.members:
            group_key = self._can_embed_labels(member.surrogate), member.surrogate.has_classes
            groups.setdefault(group_key, []).append(member)
        return itertools.chain.from_iterable(zip(*map(itertools.cycle, groups.values()), strict=False))

    def _choose_runner_up(self) -> None:
        """If neither the responses nor a surrogate's classes give a runner-up, use the most similar frequent label."""
        if (
            self._runner_up_label is not None
            or self.problem.is_targeted
            or any(member.has_victim_classes for member in self.members)
        ):
            return
        scoring_members = [member for member in self.members if not member.surrogate.has_classes] or self.members
        candidate_labels = [
            label for label in self.problem.resources.label_info.most_frequent if label not in self.problem.goal.labels
        ]
        self._runner_up_label = max(
            candidate_labels,
            key=lambda label: sum(member.compute_similarity(label) for member in scoring_members),
            default=None,
        )


def _iter_weighted_round_robin(members: Sequence[LabelMapper], weights: Array) -> Iterator[LabelMapper]:
    """Yield `members` endlessly, evenly interleaved, with frequencies proportional to `weights`."""
    deficits = np.zeros(len(members))
    while True:
        deficits += weights / weights.sum()
        index = int(deficits.argmax())
        deficits[index] -= 1
        yield members[index]


def _smooth_gradient(gradient: Array) -> Array:
    """Convolve with [1, 2, 1] along each axis, because the highest frequencies survive neither resizing nor JPEG."""
    padded_gradient = np.pad(gradient, ((1, 1), (1, 1), (0, 0)), mode="edge")
    vertically_smoothed_gradient = padded_gradient[:-2] + 2 * padded_gradient[1:-1] + padded_gradient[2:]
    return np.asarray(
        vertically_smoothed_gradient[:, :-2]
        + 2 * vertically_smoothed_gradient[:, 1:-1]
        + vertically_smoothed_gradient[:, 2:]
    )
