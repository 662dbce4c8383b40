import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from scipy.special import expit, softmax
from support.victim_helpers import is_torch_runtime, make_noise_image, open_test_victim, query_preprocessed_scores

from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

CLASSES = ["cat", "hot dog", "eel"]
VOCABULARY = ["<pad>", "<unknown>", "a", "photo", "of", "cat", "hot", "dog", "eel", "<end>"]
TINY_CONFIG = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_model(directory, model_type):
    torch.manual_seed(0)
    end_token_id = len(VOCABULARY) - 1
    text_config = TINY_CONFIG | {
        "vocab_size": len(VOCABULARY),
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": end_token_id,
    }
    vision_config = TINY_CONFIG | {"image_size": 16, "patch_size": 8}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(2)
    if model_type == "siglip":
        model.logit_bias.data.fill_(-1.5)
        processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    else:
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unknown>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", end_token_id)]
    )
    for component in (
        model,
        processor,
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>"),
    ):
        component.save_pretrained(directory)
    return f"hf:{directory}"


def compute_pipeline_scores(directory, victim, classes, **arguments):
    pipeline = transformers.pipeline("zero-shot-image-classification", str(directory))
    responses = pipeline(
        Image.fromarray(victim.info.geometry.create_frame(make_noise_image())), candidate_labels=classes, **arguments
    )
    scores = {response["label"]: response["score"] for response in responses}
    return [scores[name] for name in classes]


@pytest.mark.parametrize(("model_type", "activation"), [("clip", softmax), ("siglip", expit)])
def test_scores_match_the_transformers_pipeline(tmp_path, model_type, activation):
    model = save_model(tmp_path, model_type)
    for prompt_arguments in ({}, {"hypothesis_template": "{} photo"}):
        victim = open_test_victim(
            model, classes=",".join(CLASSES), prompt=prompt_arguments.get("hypothesis_template"), in_torch=True
        )
        expected_scores = compute_pipeline_scores(tmp_path, victim, CLASSES, **prompt_arguments)
        np.testing.assert_allclose(
            activation(query_preprocessed_scores(victim, make_noise_image())), expected_scores, atol=1e-5
        )
    assert victim.info.class_names.resolve_label("eel") == "2"


def test_changed_class_file_invalidates_the_cached_export(tmp_path):
    model, classes_path = save_model(tmp_path / "model", "clip"), tmp_path / "classes.txt"
    for classes in (CLASSES, CLASSES[::-1]):
        classes_path.write_text("\n".join(classes))
        victim = open_test_victim(model, classes=str(classes_path))
        assert not is_torch_runtime(victim)
        expected_scores = compute_pipeline_scores(tmp_path / "model", victim, classes)
        np.testing.assert_allclose(
            softmax(query_preprocessed_scores(victim, make_noise_image())), expected_scores, atol=1e-4
        )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "at least two class names"),
        ({"classes": "cat,eel", "prompt": "a photo"}, "must contain {}"),
        ({"classes": "cat,eel,cat"}, "always tie"),
    ],
)
def test_invalid_prompt_or_classes_are_rejected(tmp_path, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(save_model(tmp_path, "siglip"), **options)
