"""A CLIP or SigLIP model with one prompt per class, equivalent to transformers' zero-shot pipeline.

    logit_k = exp(logit_scale) * cos(image, text_k) + logit_bias

The prompts are encoded once, which leaves the image encoder and a linear layer. These export like any classifier.
"""

import itertools
from typing import Any

import torch
from torch.nn.functional import normalize

from blindprobe.data.class_list import read_class_list
from blindprobe.errors import UsageError
from blindprobe.options.victim import VictimOptions

DEFAULT_PROMPT = "This is a photo of {}."  # the default of transformers' pipeline
_MODEL_TYPES = ("clip", "siglip")
_SIGLIP_TOKEN_COUNT = 64  # SigLIP was trained on texts padded to this length, and pools the last token
_TEXT_BATCH_SIZE = 64


def is_image_text_model(config: Any) -> bool:
    """Return whether `config` describes a CLIP or SigLIP model without a classifier head."""
    has_classifier = any(name.endswith("ForImageClassification") for name in config.architectures or [])
    return config.model_type in _MODEL_TYPES and not has_classifier


def build_class_prompts(name: str, options: VictimOptions) -> list[str]:
    """Return the template `--prompt` filled with each name in `--classes`."""
    template = options.prompt or DEFAULT_PROMPT
    if "{}" not in template:
        raise UsageError(
            f"--prompt {template!r} must contain {{}} as the placeholder for a class name, as in {DEFAULT_PROMPT!r}"
        )
    classes = read_class_list(options.classes) if options.classes else {}
    if len(classes) < 2:
        raise UsageError(
            f"hf:{name} is a zero-shot model and requires at least two class names, as in --classes cat,dog; got "
            f"{len(classes)}"
        )
    prompts = [template.replace("{}", names[0]) for names in classes.values()]
    if duplicate_prompts := [prompt for prompt in prompts if prompts.count(prompt) > 1]:
        raise UsageError(
            f"two classes would have the prompt {duplicate_prompts[0]!r}, and always tie; rename one in --classes"
        )
    return prompts


class ZeroShotClassifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, tokenizer: Any, texts: list[str]) -> None:
        super().__init__()
        self.encoder = model.vision_model
        self.projection = getattr(model, "visual_projection", torch.nn.Identity())
        with torch.no_grad():
            text_embeddings = normalize(encode_texts(model, tokenizer, texts))
            self.register_buffer("weight", model.logit_scale.exp() * text_embeddings)
            self.register_buffer("bias", torch.zeros(len(texts), dtype=model.dtype) + getattr(model, "logit_bias", 0))

    def forward(self, images: Any) -> Any:
        features = self.projection(self.encoder(pixel_values=images).pooler_output)
        return torch.nn.functional.linear(normalize(features), self.weight, self.bias)


def encode_texts(model: Any, tokenizer: Any, texts: list[str]) -> Any:
    """Return the unnormalised embeddings of `texts`, of shape (len(texts), embedding size)."""
    tokenizer_options: dict[str, object] = {"padding": True, "truncation": True}
    if model.config.model_type == "siglip":
        tokenizer_options = {"padding": "max_length", "max_length": _SIGLIP_TOKEN_COUNT, "truncation": True}
    features = []
    for text_batch in itertools.batched(texts, _TEXT_BATCH_SIZE, strict=False):
        tokens = tokenizer(list(text_batch), return_tensors="pt", **tokenizer_options)
        features.append(model.get_text_features(**tokens).pooler_output)
    return torch.cat(features)
