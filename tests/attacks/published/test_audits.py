"""Published attacks run through the engine, with the types of response that they were designed for."""

import numpy as np
import pytest
from support.models import CLASS_NAMES, make_image, make_labeled_images

from blindprobe import audit
from blindprobe.testing import toy

pytestmark = pytest.mark.slow


def predict_multi_label(images):
    """Return independent scores in percent, omitting those below a threshold."""
    scores = 100 / (1 + np.exp(-(toy.logits(images) - 2) / 8))
    return [
        [{"label": CLASS_NAMES[index], "score": row[index]} for index in np.flatnonzero(row > 48)] for row in scores
    ]


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        ("partial-info", {"access": "top-1"}),
        ("partial-info", {"min_score": 0.2}),
        ("partial-info:preset=paper", {"access": "top-2"}),
        ("partial-info", {"access": "top-1", "pixels": "float"}),
        ("label-only", {"access": "label"}),
        ("label-only", {"access": "labels-5"}),
    ],
)
def test_targeted_attack_succeeds_with_truncated_responses(tmp_path, attack, options):
    images = [make_image(0, 6), make_image(1, 20)]
    victim = toy.ToyVictim()
    results = audit(victim, images, tmp_path, attack=attack, goal="targeted", eps="20/255", budget=30_000, **options)
    assert (results.rows[0].status, results.rows[0].final_label) == ("broken", "1")
    assert results.record.attacks[attack]["preset"] == ("paper" if "paper" in attack else "code")


def test_partial_info_accepts_any_score_scale_and_variable_length_responses(tmp_path):
    images = [make_image(0, 6), make_image(1, 30)]
    results = audit(
        predict_multi_label, images, tmp_path, attack="partial-info", goal="targeted", eps="16/255", budget=3000
    )
    assert (results.rows[0].status, results.rows[0].final_label) == ("broken", "bee")


@pytest.mark.parametrize("space", ["pixels", "dct"])
def test_bim_stops_within_one_step_of_the_minimum_distance(tmp_path, space):
    # The l2 distance from the image (margin 5, 192 values) to the boundary between two orthogonal class patterns.
    min_distance = 5 / 255 * np.sqrt(192 / 2)
    attack = f"bim:space={space}"
    results = audit(toy.ToyVictim(), make_labeled_images(5), tmp_path, attack=attack, norm="l2", eps=1, pixels="float")
    assert min_distance < results.rows[0].distance < 1.3 * min_distance + 0.05
