"""The interface through which attacks use surrogate models: NumPy arrays only, with no dependency on torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from blindprobe.arrays import Array

# Maps an image's features and logits to the gradients of an objective with respect to each.
type OutputGradient = Callable[[Array, Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Augmentation:
    """A crop, padding or horizontal flip, which keeps a perturbation from overfitting one model's preprocessing."""

    # Left, right, top and bottom, as fractions of the side. Negative values crop.
    padding: tuple[float, float, float, float] = (0, 0, 0, 0)
    is_flipped: bool = False


class Surrogate(ABC):
    """A local model that provides gradients for transfer attacks.

    Images are float32 (H, W, C) in [0, 1], of any size. The methods are slow: call them through `run_in_background`.
    """

    name: str
    identity: str = ""  # must be unchanged when a run is resumed
    input_size: int | None = None  # side length in pixels to which the model resizes its input, if any
    has_classes: bool = True  # False for an encoder, which has only features and a single logit of 0
    has_text_encoder: bool = False
    text_scale: float = 1.0  # converts the cosine between image and text embeddings to a logit
    identical_victims: Sequence[str] = ()  # TARGET arguments of victims known to have the same weights

    @abstractmethod
    def compute_outputs(self, image: Array) -> tuple[Array, Array]:
        """Return the feature vector and the logits of `image`."""

    @abstractmethod
    def compute_gradient(
        self, image: Array, output_gradient: OutputGradient, augmentation: Augmentation | None = None
    ) -> Array:
        """Backpropagate `output_gradient` through the augmented `image`, and return the gradient, (H, W, C)."""

    def compute_mean_gradient(
        self, image: Array, output_gradient: OutputGradient, augmentations: Sequence[Augmentation]
    ) -> Array:
        """Return the mean gradient over `augmentations`. A network can override this to run them as one batch."""
        return np.asarray(
            np.mean(
                [self.compute_gradient(image, output_gradient, augmentation) for augmentation in augmentations], axis=0
            )
        )

    def embed_text(self, text: str) -> Array:
        """Return the unit-length embedding of `text` in the image feature space. Requires `has_text_encoder`."""
        raise NotImplementedError

    def move_to_device(self, device: str) -> None:  # noqa: B027 - optional hook
        """Run all later computations on `device`."""

    def guess_class_index(self, label: str, name: str) -> int | None:
        """Return the class index that may match the victim's `label`, whose display name is `name`.

        The guess must be checked with `is_plausible_class`.
        """
        return int(label) if self.has_classes and label.isdecimal() else None

    def is_plausible_class(self, logits: Array, index: int | None) -> bool:
        """Return whether class `index` ranks in the top 10% (at least 1, at most 10) of a clean image's `logits`."""
        if index is None or index >= len(logits):
            return False
        return bool((logits > logits[index]).sum() < min(max(len(logits) // 10, 1), 10))


def _get_no_examples(label: str, max_count: int) -> list[Array]:
    return []


@dataclass(frozen=True)
class LabelInfo:
    """What the preflight queries revealed about the victim's labels."""

    most_frequent: Sequence[str] = ()
    are_descriptive: bool = False  # the label names describe image content
    question: str = ""  # the prompt that the labels answer, for a chat model


@dataclass(frozen=True)
class AttackResources:
    """What the attacker has in addition to queries."""

    surrogates: Sequence[Surrogate] = ()
    # Maps (label, max_count) to images of the dataset that have that label.
    get_examples: Callable[[str, int], list[Array]] = _get_no_examples
    get_label_name: Callable[[str], str] = str
    label_info: LabelInfo = field(default_factory=LabelInfo)
