"""The victim's responses determine the weights of surrogates and of their augmentations."""

from collections import Counter

import numpy as np
import pytest

import blindprobe
from blindprobe.testing.toy import ToySurrogate, logits, picture

IMAGE_SHAPE = (16, 16, 3)
NEARLY_ROBUST_DATASET = [picture(0, 11, IMAGE_SHAPE)], [0]


class AugmentationDependentSurrogate(ToySurrogate):
    """Returns the `ToySurrogate` gradient for `useful_augmentations`, and random noise for the others."""

    def __init__(self, seed, useful_augmentations):
        super().__init__(seed)
        self.useful_augmentations, self.augmentation_counts, self.rng = (
            useful_augmentations,
            Counter(),
            np.random.default_rng(seed),
        )

    def compute_gradient(self, image, output_gradient, augmentation=None):
        augmentation_type = "cropped" if any(augmentation.padding) else "uncropped"
        self.augmentation_counts[augmentation_type] += 1
        if augmentation_type in self.useful_augmentations:
            return super().compute_gradient(image, output_gradient)
        return self.rng.standard_normal(image.shape, dtype=np.float32)


@pytest.mark.parametrize("augmentation_type", ["cropped", "uncropped"])
def test_scores_select_the_useful_surrogate_and_augmentation(tmp_path, augmentation_type):
    surrogates = [AugmentationDependentSurrogate(seed, [augmentation_type] if seed == 3 else []) for seed in range(6)]
    (row,) = blindprobe.audit(logits, NEARLY_ROBUST_DATASET, tmp_path, surrogates=surrogates, eps="13/255").rows
    assert (row.status, row.method) == ("broken", "transfer")
    assert row.queries <= 4 + 12 + 4


def test_hard_label_attack_tries_cropped_and_uncropped_inputs(tmp_path):
    surrogate = AugmentationDependentSurrogate(0, ["uncropped"])
    options = {"surrogates": [surrogate], "eps": "13/255", "access": "label"}
    (row,) = blindprobe.audit(logits, NEARLY_ROBUST_DATASET, tmp_path, **options).rows
    assert (row.status, row.method) == ("broken", "transfer")
    assert surrogate.augmentation_counts["cropped"] and surrogate.augmentation_counts["uncropped"]
