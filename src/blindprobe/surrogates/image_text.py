"""A CLIP or SigLIP model as a surrogate, the only kind that can embed a label's text."""

import threading
from pathlib import Path
from typing import Any

import torch

from blindprobe.arrays import Array, normalize_l2
from blindprobe.errors import UsageError
from blindprobe.surrogates.backbones import Backbone
from blindprobe.surrogates.backward import patch_encoder_backward
from blindprobe.surrogates.torch_surrogate import TorchSurrogate, limit_torch_threads
from blindprobe.victims.local import zero_shot
from blindprobe.victims.local.hf_model import load_image_text_model
from blindprobe.victims.local.tensor_hash import hash_tensors

_TOKENIZER_LOCK = threading.Lock()  # a tokenizer stores the settings of its last call, so it is not thread-safe


class ImageTextSurrogate(TorchSurrogate):
    has_classes = False
    has_text_encoder = True

    def __init__(self, name: str) -> None:
        source = name.removeprefix("hf:")
        model, processor, self._tokenizer = load_image_text_model(source, str(Path(source).expanduser()))
        if not zero_shot.is_image_text_model(model.config):
            raise UsageError(f"{name} is neither a CLIP nor a SigLIP model")
        model.set_attn_implementation("eager")  # the fused kernel would still compute attention gradients
        identity = hash_tensors(model.state_dict())
        super().__init__(_ImageEncoder(model, processor), name, identity)
        self.identical_victims = (name,)
        self.text_scale = model.logit_scale.exp().item()
        # The backbone owns the vision model and moves it to the device. The text encoder is rarely used and stays on
        # the CPU.
        del model.vision_model
        self._text_encoder = model.float().requires_grad_(False)
        self._text_embeddings: dict[str, Array] = {}

    def embed_text(self, text: str) -> Array:
        if text not in self._text_embeddings:
            limit_torch_threads()
            with torch.no_grad(), _TOKENIZER_LOCK:
                (features,) = zero_shot.encode_texts(self._text_encoder, self._tokenizer, [text])
            self._text_embeddings[text] = normalize_l2(features.numpy())
        return self._text_embeddings[text]


class _ImageEncoder(Backbone):
    should_use_bfloat16 = True

    def __init__(self, model: Any, processor: Any) -> None:
        side = model.config.vision_config.image_size
        super().__init__((side, side), processor.image_mean, processor.image_std)
        self.encoder = model.vision_model
        self.projection = getattr(model, "visual_projection", torch.nn.Identity())
        patch_encoder_backward(self.encoder.encoder.layers)

    def compute_outputs(self, images: Any) -> tuple[Any, Any | None]:
        return self.projection(self.encoder(pixel_values=images).pooler_output), None
