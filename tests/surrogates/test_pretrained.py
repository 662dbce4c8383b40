"""The pretrained default surrogates, which are downloaded on first use."""

import pickle

import numpy as np
import pytest
from PIL import Image
from skimage import data

from blindprobe.arrays import normalize_l2
from blindprobe.attacks.common.captions import make_caption_pair
from blindprobe.surrogates.catalog import DEFAULT_SURROGATES, IMAGE_ENCODERS, IMAGE_TEXT_ENCODER
from blindprobe.surrogates.loading import load_surrogates

pytestmark = pytest.mark.slow

CAT_IMAGE, COFFEE_IMAGE = (
    np.asarray(Image.fromarray(image).resize((224, 224)), np.float32) / 255 for image in (data.chelsea(), data.coffee())
)


@pytest.mark.parametrize("name", [*DEFAULT_SURROGATES, *IMAGE_ENCODERS])
def test_gradient_moves_features_toward_another_image(name):
    (surrogate,) = load_surrogates([name], "cpu")
    features, logits = surrogate.compute_outputs(COFFEE_IMAGE)
    assert surrogate.has_classes == (name in DEFAULT_SURROGATES)
    assert surrogate.is_plausible_class(logits, surrogate.guess_class_index("espresso", "espresso")) == (
        name in DEFAULT_SURROGATES
    )

    direction = normalize_l2(features) - normalize_l2(surrogate.compute_outputs(CAT_IMAGE)[0])
    gradient = surrogate.compute_gradient(CAT_IMAGE, lambda _, logits: (direction, 0 * logits))
    perturbed_image = (CAT_IMAGE + 4 / 255 * np.sign(gradient)).clip(0, 1)
    assert (
        normalize_l2(surrogate.compute_outputs(perturbed_image)[0]) @ direction
        > normalize_l2(surrogate.compute_outputs(CAT_IMAGE)[0]) @ direction + 0.02
    )


def test_image_text_encoder_embeds_the_subject_of_a_prompt():
    (encoder,) = pickle.loads(pickle.dumps(load_surrogates([IMAGE_TEXT_ENCODER], "cpu")))  # as sent to a worker process
    positive_embedding, negative_embedding = map(
        encoder.embed_text, make_caption_pair("yes", "Does this photo show an animal?")
    )
    direction = positive_embedding - negative_embedding

    def compute_similarity(image):
        return normalize_l2(encoder.compute_outputs(image)[0]) @ direction

    gradient = encoder.compute_gradient(COFFEE_IMAGE, lambda _, logits: (direction, 0 * logits))
    assert compute_similarity(CAT_IMAGE) > compute_similarity(COFFEE_IMAGE)
    assert (
        compute_similarity((COFFEE_IMAGE + 4 / 255 * np.sign(gradient)).clip(0, 1))
        > compute_similarity(COFFEE_IMAGE) + 0.01
    )
