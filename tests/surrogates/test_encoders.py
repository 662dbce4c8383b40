"""Test encoder selection for the default surrogates, and text-guided transfer attacks, with mock encoders."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.models import CLASS_NAMES, predict_top_names

import blindprobe
from blindprobe.arrays import normalize_l2
from blindprobe.auditing import preparation
from blindprobe.auditing.preflight import surrogate_config
from blindprobe.responses.response import Response
from blindprobe.store import metadata
from blindprobe.store.run_store import RunStore
from blindprobe.surrogates.catalog import IMAGE_ENCODERS, IMAGE_TEXT_ENCODER
from blindprobe.testing.toy import ToySurrogate, logits, picture
from blindprobe.victims.base import Victim, VictimInfo
from blindprobe.victims.class_names import ClassNames

pytestmark = pytest.mark.slow

DESCRIPTIVE_LABELS = ["cat", "dog", "ship", "tree", "lamp", "fork"]
OPAQUE_LABELS = [f"c{index}f09a" for index in range(6)]


class MockEncoder(ToySurrogate):
    has_classes = False

    def __init__(self, name, noise_scale=0.5):
        super().__init__(0, noise_scale)
        self.name, self.has_text_encoder = name, name == IMAGE_TEXT_ENCODER

    def compute_outputs(self, image):
        return super().compute_outputs(image)[0], np.zeros(1, np.float32)

    def embed_text(self, text):
        return normalize_l2(np.array([word in text for word in DESCRIPTIVE_LABELS], np.float32))

    def compute_gradient(self, image, output_gradient, augmentation=None):
        return super().compute_gradient(image, lambda *outputs: (output_gradient(*outputs)[0], 0))


@pytest.fixture
def loaded_encoder_names(monkeypatch):
    """The names of the encoders that the audit loaded."""
    names = []

    def load_mock_encoders(sources, device, fallback_option):
        names.extend(sources)
        return [MockEncoder(name) for name in sources]

    monkeypatch.setattr(preparation, "load_surrogates", lambda sources, device: [ToySurrogate(0)])
    monkeypatch.setattr(surrogate_config, "load_surrogates", load_mock_encoders)
    return names


def make_label_model(labels):
    return lambda images: [labels[index] for index in logits(images).argmax(axis=1)]


def make_images(side_length, image_count=2):
    return [picture(label, 5, (side_length, side_length, 3)) for label in range(image_count)]


@pytest.mark.parametrize(
    ("labels", "side_length", "surrogates", "expected_encoders"),
    [
        (list("012345"), 96, "default", []),
        (OPAQUE_LABELS, 96, "default", [*IMAGE_ENCODERS]),
        (DESCRIPTIVE_LABELS, 96, "default", [*IMAGE_ENCODERS, IMAGE_TEXT_ENCODER]),
        (DESCRIPTIVE_LABELS, 16, "default", [IMAGE_TEXT_ENCODER]),
        (DESCRIPTIVE_LABELS, 96, "imagenet", []),
    ],
)
def test_encoders_are_added_to_the_defaults_based_on_the_labels(
    tmp_path, loaded_encoder_names, labels, side_length, surrogates, expected_encoders
):
    results = blindprobe.audit(
        make_label_model(labels), make_images(side_length), tmp_path, surrogates=surrogates, budget=2
    )
    assert loaded_encoder_names == expected_encoders
    assert results.record.surrogates == ["likeness 0", *expected_encoders]


def test_chat_labels_are_embedded_using_the_prompt(tmp_path, loaded_encoder_names):
    @dataclass(kw_only=True, eq=False)
    class MockChatVictim(Victim):
        def query_images(self, images):
            return [
                Response(("yes" if DESCRIPTIVE_LABELS[class_index] == "fork" else "no",), None)
                for class_index in logits(images).argmax(axis=1)
            ]

    def get_successful_methods(prompt):
        victim = MockChatVictim(
            info=VictimInfo(description="asked", prompt=prompt, class_names=ClassNames({"yes": ["yes"], "no": ["no"]}))
        )
        rows = blindprobe.audit(
            victim, make_images(16, 3), tmp_path / str(len(prompt)), surrogates="default", budget=2
        ).rows
        return [row.method for row in rows if row.status == "broken"]

    assert (get_successful_methods(""), loaded_encoder_names) == ([], [])
    assert (get_successful_methods("Is there a fork in this photo?"), loaded_encoder_names) == (
        3 * ["transfer"],
        [IMAGE_TEXT_ENCODER],
    )


def test_resume_uses_the_original_encoders(tmp_path, loaded_encoder_names):
    def run_audit():
        return blindprobe.audit(
            make_label_model(DESCRIPTIVE_LABELS), make_images(16), tmp_path, surrogates="default", budget=2
        )

    assert run_audit().record.surrogates == run_audit().record.surrogates == ["likeness 0", IMAGE_TEXT_ENCODER]
    with RunStore(tmp_path, write=True) as store:
        store.set_metadata(metadata.ENCODER_IDENTITIES, {IMAGE_TEXT_ENCODER: "other weights"})
    with pytest.raises(blindprobe.UsageError, match="other encoders"):
        run_audit()
    with RunStore(tmp_path, write=True) as store:
        store.set_metadata(metadata.SURROGATE_CONFIGURATION, None)  # Older run directories lack this entry.
    assert run_audit().record.surrogates == ["likeness 0"]


def test_text_encoder_reaches_a_target_class_without_example_images(tmp_path):
    def run_audit(run_name, surrogate):
        def predict_scores(images):
            return [dict(zip(DESCRIPTIVE_LABELS, row.tolist(), strict=True)) for row in logits(images)]

        options = {"goal": "targeted", "target": "fork", "access": "scores", "scores": "logits", "budget": 2}
        return blindprobe.audit(
            predict_scores, make_images(16, 3), tmp_path / run_name, surrogates=surrogate, **options
        ).rows

    assert {(row.status, row.method) for row in run_audit("words", MockEncoder(IMAGE_TEXT_ENCODER))} == {
        ("broken", "transfer")
    }
    assert "transfer" not in {row.method for row in run_audit("no words", MockEncoder("image encoder"))}


@pytest.mark.parametrize(("noise_scale", "is_excluded"), [(0.5, True), (3, False)])
def test_encoder_that_reproduces_the_victim_scores_is_excluded(tmp_path, noise_scale, is_excluded):
    victim_encoder, surrogate_encoder = MockEncoder(IMAGE_TEXT_ENCODER), MockEncoder(IMAGE_TEXT_ENCODER, noise_scale)
    surrogate_encoder.text_scale = 20

    def predict_zero_shot_scores(images):
        logit_rows = [
            20 * normalize_l2(victim_encoder.compute_outputs(image / np.float32(255))[0]) - 3 for image in images
        ]
        return [dict(zip(DESCRIPTIVE_LABELS, row.tolist(), strict=True)) for row in logit_rows]

    results = blindprobe.audit(
        predict_zero_shot_scores, make_images(16), tmp_path, surrogates=surrogate_encoder, scores="logits", budget=1
    )
    assert (results.record.surrogates == []) == is_excluded


def test_image_encoder_uses_victim_predictions_for_unlabeled_images(tmp_path):
    results = blindprobe.audit(predict_top_names, make_images(16, 6), tmp_path, surrogates=MockEncoder("image encoder"))
    assert {(row.status, row.method) for row in results.rows} == {("broken", "transfer")}
    with RunStore(tmp_path) as store:
        assert sorted(store.get_metadata(metadata.SURROGATE_CONFIGURATION)["answers"].values()) == sorted(
            CLASS_NAMES[:6]
        )
