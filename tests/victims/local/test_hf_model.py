import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.victim_helpers import is_torch_runtime, make_noise_image, open_test_victim, query_preprocessed_scores

from blindprobe.errors import UsageError
from blindprobe.victims.local.hf_preprocessing import infer_hf_preprocessing

pytestmark = pytest.mark.slow

PROCESSOR_FACTORIES = {
    "stretch": lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.2, 0.4, 0.6]),
    "crop fraction": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
    "crop": lambda: transformers.BitImageProcessor(size={"shortest_edge": 39}, crop_size={"height": 32, "width": 32}),
    "levit": lambda: transformers.LevitImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    ),
    "perceiver": lambda: transformers.PerceiverImageProcessor(
        size={"height": 32, "width": 32}, crop_size={"height": 40, "width": 40}
    ),
    "poolformer": lambda: transformers.PoolFormerImageProcessor(
        size={"height": 32, "width": 32}, crop_size={"height": 32, "width": 32}, crop_pct=0.8
    ),
    "bgr": lambda: transformers.MobileViTImageProcessor(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    ),
}


def save_model(
    directory, processor_name="crop fraction", model_class=transformers.ResNetForImageClassification, **config
):
    torch.manual_seed(0)
    config = {"id2label": {0: "tabby, tabby cat", 1: "dog", 2: "eel"}} | config
    model = model_class(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **config)).eval()
    model.save_pretrained(directory)
    PROCESSOR_FACTORIES[processor_name]().save_pretrained(directory)
    return model


def compute_reference_logits(directory, model, victim, image):
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    with torch.no_grad():
        return model(
            **processor(Image.fromarray(victim.info.geometry.create_frame(image)), return_tensors="pt")
        ).logits[0]


@pytest.mark.parametrize("processor_name", PROCESSOR_FACTORIES)
def test_scores_match_the_model_with_its_processor(tmp_path, processor_name):
    model = save_model(tmp_path, processor_name)
    victim = open_test_victim(f"hf:{tmp_path}", in_torch=True)
    assert victim.info.has_float_input
    assert victim.info.geometry.size == (32, 32)
    assert victim.info.class_names.resolve_label("tabby") == "0"
    for image in (make_noise_image(61, 47), make_noise_image(50, 151), make_noise_image(53, 40)):
        expected_logits = compute_reference_logits(tmp_path, model, victim, image)
        np.testing.assert_allclose(query_preprocessed_scores(victim, image), expected_logits, atol=1e-5)


def create_padding_processor():
    return transformers.DonutImageProcessor(size={"height": 48, "width": 32})


@pytest.mark.parametrize(
    "create_processor", [*PROCESSOR_FACTORIES.values(), create_padding_processor], ids=[*PROCESSOR_FACTORIES, "padding"]
)
def test_preprocessed_frame_matches_the_processor_output(create_processor):
    processor = create_processor()
    geometry, normalization = infer_hf_preprocessing(processor, 3)
    image = make_noise_image(5, 4).resize((400, 320), Image.Resampling.BICUBIC)
    frame = geometry.create_frame(image)
    expected_pixels = processor(image, return_tensors="pt")["pixel_values"].numpy()
    assert np.abs(
        normalization(frame[geometry.get_crop_window(frame)][None]) - expected_pixels
    ).mean() < 0.005 * np.ptp(expected_pixels)


def test_multi_label_head_gives_independent_probabilities(tmp_path):
    model = save_model(tmp_path, problem_type="multi_label_classification")
    for _ in ("exported", "cached"):
        victim = open_test_victim(f"hf:{tmp_path}")
        assert victim.info.is_multi_label
        assert not is_torch_runtime(victim)
        expected_probabilities = compute_reference_logits(tmp_path, model, victim, make_noise_image()).sigmoid()
        np.testing.assert_allclose(
            query_preprocessed_scores(victim, make_noise_image()), expected_probabilities, atol=1e-5
        )


def test_backbone_without_a_classifier_is_rejected(tmp_path):
    save_model(tmp_path, model_class=transformers.ResNetModel)
    with pytest.raises(UsageError, match="not a trained classifier"):
        open_test_victim(f"hf:{tmp_path}")
