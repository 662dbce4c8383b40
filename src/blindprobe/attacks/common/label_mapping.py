"""Maps the victim's labels to a surrogate's feature and class spaces, and builds the surrogate's loss from them."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from blindprobe.arrays import Array, compute_l2_norm, normalize_l2
from blindprobe.attacks.common.captions import make_caption_pair
from blindprobe.attacks.problem import Problem
from blindprobe.attacks.protocol import Steps, run_in_background
from blindprobe.attacks.surrogate import OutputGradient, Surrogate

NO_SHARED_CLASSES_REASON = (
    "this attack needs a surrogate with the model's classes, and none has them; use --attack auto"
)
_EXAMPLES_PER_LABEL = 8
_EXAMPLES_PER_RUNNER_UP = 3
_TEXT_WEIGHT = 1.0  # weight of a label's text embedding, relative to its image embedding
_COMPETITOR_WEIGHT = 0.5
_COMPETITOR_INVERSE_TEMPERATURE = 2.0  # applied to logits scaled to a standard deviation of 1
_TARGET_WEIGHT_THRESHOLD = 0.2  # a class with at most this fraction of the largest weight is a competitor


class _LossWeights(NamedTuple):
    logits: float  # weight of the logit term, relative to the feature term
    repulsion: float  # weight of moving away from the clean label, relative to moving towards the target class


_DEFAULT_WEIGHTS = _LossWeights(logits=2.0, repulsion=0.3)
_STALLED_WEIGHTS = _LossWeights(logits=0.2, repulsion=0.6)


class _LabelEmbedding(NamedTuple):
    """A label, represented as one direction in the surrogate's feature space and one in its logit space."""

    features: Array
    class_weights: Array


class LabelMapper:
    """Embeds the victim's labels in one surrogate's outputs, for one image.

    A label is mapped to a surrogate class only if the surrogate's prediction on the clean image confirms the mapping.
    Otherwise its embedding is the mean of the surrogate's features and class probabilities over example images with
    that label, plus a text embedding if the surrogate has a text encoder.
    """

    def __init__(self, surrogate: Surrogate, problem: Problem) -> None:
        self.surrogate = surrogate
        self._problem = problem
        features, self._clean_logits = surrogate.compute_outputs(problem.image)
        self.class_count = len(self._clean_logits)
        self._clean_embedding = _LabelEmbedding(normalize_l2(features), softmax(self._clean_logits))
        self._clean_label = label = problem.clean.visible.top_label
        self.has_victim_classes = label is not None and surrogate.is_plausible_class(
            self._clean_logits, self._guess_index(label)
        )
        self._embeddings: dict[str, _LabelEmbedding | None] = {}

    def get_class_index(self, label: str | None) -> int | None:
        """Return the surrogate's class index for `label`, or None if there is no confirmed mapping."""
        if label is None or not self.has_victim_classes:
            return None
        index = self._guess_index(label)
        return index if index is not None and index < self.class_count else None

    def build_class_mask(self, labels: Iterable[str]) -> Array:
        """Return a float32 vector over the surrogate's classes: 1 for those that `labels` map to, otherwise 0."""
        indices = [index for index in map(self.get_class_index, labels) if index is not None]
        return np.isin(np.arange(self.class_count), indices).astype(np.float32)

    def make_output_gradient(self, runner_up: str | None, *, is_stalled: bool = False) -> OutputGradient | None:
        """Return the output gradient of cos(features, f) + w cos(logits, c), or None if the target has no embedding.

        (f, c) is a weighted sum of label embeddings. `runner_up` is the best non-goal label in the latest response.
        `is_stalled` means that the victim keeps predicting the clean label.
        """
        weights = _STALLED_WEIGHTS if is_stalled and not self.has_victim_classes else _DEFAULT_WEIGHTS
        goal_embeddings = [
            embedding for embedding in map(self._get_embedding, sorted(self._problem.goal.labels)) if embedding
        ]
        runner_up_embedding = None if runner_up is None else self._get_embedding(runner_up)
        if not self._problem.is_targeted:
            terms = [(-1.0, embedding) for embedding in goal_embeddings or [self._clean_embedding]]
            terms.append((1.0, runner_up_embedding or self._make_runner_up_embedding()))
        elif goal_embeddings:
            terms = [(1 / len(goal_embeddings), embedding) for embedding in goal_embeddings]
            terms.append((-weights.repulsion, self._clean_class_embedding if is_stalled else self._clean_embedding))
            if runner_up_embedding and runner_up != self._clean_label:
                terms.append((-weights.repulsion, runner_up_embedding))
        else:
            return None
        feature_direction = np.asarray(sum(weight * embedding.features for weight, embedding in terms))
        class_direction = np.asarray(sum(weight * embedding.class_weights for weight, embedding in terms))

        def compute_output_gradient(features: Array, logits: Array) -> tuple[Array, Array]:
            direction = class_direction
            if self._problem.is_targeted:
                direction = class_direction - _COMPETITOR_WEIGHT * _compute_competitor_weights(logits, class_direction)
            logit_gradient = _compute_cosine_gradient(logits - logits.mean(), direction - direction.mean())
            return _compute_cosine_gradient(features, feature_direction), weights.logits * logit_gradient

        return compute_output_gradient

    def has_embedding(self, label: str) -> bool:
        return self._get_embedding(label) is not None

    def compute_similarity(self, label: str) -> float:
        """Return the cosine between the clean image's features and those of `label`, or 0 if it has no embedding."""
        embedding = self._get_embedding(label)
        return float(embedding.features @ self._clean_embedding.features) if embedding else 0.0

    @cached_property
    def _clean_class_embedding(self) -> _LabelEmbedding:
        """The clean image's embedding, averaged with equal weight with that of other images with the same label."""
        images = self._problem.resources.get_examples(self._clean_label or "", _EXAMPLES_PER_LABEL)
        example_embedding = self._compute_mean_embedding(images) if images else self._clean_embedding
        image_embedding = _LabelEmbedding(
            normalize_l2(self._clean_embedding.features + example_embedding.features),
            self._clean_embedding.class_weights,
        )
        return self._add_text_embedding(self._clean_label or "", image_embedding) or image_embedding

    def _compute_mean_embedding(self, images: list[Array]) -> _LabelEmbedding:
        outputs = [self.surrogate.compute_outputs(image) for image in images]
        mean_features = np.mean([normalize_l2(features) for features, _ in outputs], axis=0)
        mean_probabilities = np.mean([softmax(logits) for _, logits in outputs], axis=0)
        return _LabelEmbedding(normalize_l2(mean_features), normalize_l2(mean_probabilities))

    def _guess_index(self, label: str) -> int | None:
        return self.surrogate.guess_class_index(label, self._problem.resources.get_label_name(label))

    def _get_embedding(self, label: str) -> _LabelEmbedding | None:
        if label not in self._embeddings:
            self._embeddings[label] = self._add_text_embedding(label, self._compute_image_embedding(label))
        return self._embeddings[label]

    def _add_text_embedding(self, label: str, image_embedding: _LabelEmbedding | None) -> _LabelEmbedding | None:
        """Add to `image_embedding` the direction from the label's negative caption to its positive caption."""
        resources, embed_text = self._problem.resources, self.surrogate.embed_text
        if not (self.surrogate.has_text_encoder and resources.label_info.are_descriptive):
            return image_embedding
        captions = make_caption_pair(resources.get_label_name(label), resources.label_info.question)
        if captions is None:
            return image_embedding
        text_direction = _TEXT_WEIGHT * normalize_l2(embed_text(captions.positive) - embed_text(captions.negative))
        if image_embedding is None:
            return _LabelEmbedding(text_direction, np.zeros_like(self._clean_logits))
        return _LabelEmbedding(image_embedding.features + text_direction, image_embedding.class_weights)

    def _compute_image_embedding(self, label: str) -> _LabelEmbedding | None:
        index = self.get_class_index(label)
        if label == self._clean_label:
            image_embedding = _LabelEmbedding(
                self._clean_embedding.features, normalize_l2(self._clean_embedding.class_weights)
            )
        elif images := self._get_example_images(label):
            image_embedding = self._compute_mean_embedding(images)
        else:
            return None if index is None else self._make_one_hot_embedding(index)
        return (
            image_embedding
            if index is None
            else _LabelEmbedding(image_embedding.features, self._make_one_hot_embedding(index).class_weights)
        )

    def _get_example_images(self, label: str) -> list[Array]:
        problem = self._problem
        if problem.is_targeted and label in problem.goal.labels:
            images = problem.resources.get_examples(label, _EXAMPLES_PER_LABEL)
            return [problem.start] if not images and problem.start is not None else images
        # A runner-up that maps to a surrogate class needs no example images.
        return problem.resources.get_examples(
            label, _EXAMPLES_PER_RUNNER_UP if self.get_class_index(label) is None else 0
        )

    def _make_one_hot_embedding(self, index: int) -> _LabelEmbedding:
        one_hot_vector = (np.arange(self.class_count) == index).astype(np.float32)
        return _LabelEmbedding(np.zeros_like(self._clean_embedding.features), one_hot_vector)

    def _make_runner_up_embedding(self) -> _LabelEmbedding:
        """Embed the surrogate's best non-goal class on the clean image, or its second if no goal label is mapped."""
        goal_indices = set(map(self.get_class_index, self._problem.goal.labels)) - {None}
        excluded_indices = goal_indices or {int(self._clean_logits.argmax())}
        ranking = np.argsort(-self._clean_logits).tolist()
        return self._make_one_hot_embedding(
            next((index for index in ranking if index not in excluded_indices), ranking[-1])
        )


def _create_classifier_mappers(problem: Problem) -> list[LabelMapper]:
    """Return a mapper for each surrogate that has classes. Slow: it runs each surrogate on the clean image."""
    return [LabelMapper(surrogate, problem) for surrogate in problem.resources.surrogates if surrogate.has_classes]


def select_mappers_with_victim_classes(problem: Problem) -> Steps[list[LabelMapper]]:
    """Return the mappers of the surrogates that have the victim's classes, including a goal label.

    If one surrogate confirms the class mapping, every surrogate with the same class count is assumed to share it.
    """
    mappers = yield from run_in_background(lambda: _create_classifier_mappers(problem))
    class_counts = {mapper.class_count for mapper in mappers if mapper.has_victim_classes}
    for mapper in mappers:
        mapper.has_victim_classes = mapper.class_count in class_counts
    return [mapper for mapper in mappers if mapper.build_class_mask(problem.goal.labels).any()]


def _compute_competitor_weights(logits: Array, class_direction: Array) -> Array:
    """Return softmax weights over the non-target classes.

    They are penalized because classes similar to the target would otherwise rise together with it.
    """
    is_competitor = class_direction <= _TARGET_WEIGHT_THRESHOLD * class_direction.max()
    if not is_competitor.any() or not logits.std():
        return np.zeros_like(logits)
    return np.asarray(
        softmax(np.where(is_competitor, _COMPETITOR_INVERSE_TEMPERATURE * logits / logits.std(), -np.inf))
    )


def _compute_cosine_gradient(vector: Array, direction: Array) -> Array:
    """Return the gradient of `direction . vector / |vector|` with respect to `vector`."""
    unit_vector = normalize_l2(vector)
    return np.asarray((direction - unit_vector * (unit_vector * direction).sum()) / (compute_l2_norm(vector) or 1.0))
