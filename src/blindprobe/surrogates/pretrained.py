"""Download and load pretrained surrogates by name."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache

from blindprobe.attacks.surrogate import Surrogate
from blindprobe.extras import require_modules
from blindprobe.surrogates.backbones import count_parameters
from blindprobe.surrogates.catalog import CLIP, DINO, IMAGE_TEXT_ENCODER
from blindprobe.surrogates.torch_surrogate import TorchSurrogate
from blindprobe.victims.local.timm_model import create_timm_model

_WEIGHTS_FILENAME = "model.safetensors"
_DINO_INPUT_SIDE = 224
_BYTES_PER_PARAMETER = 4


@dataclass(frozen=True)
class _EncoderConfig:
    config_overrides: dict[str, Any] = field(default_factory=dict)  # entries of timm's `pretrained_cfg`
    identical_victims: tuple[str, ...] = ()


_ENCODERS = {
    DINO: _EncoderConfig(
        {"input_size": (3, _DINO_INPUT_SIDE, _DINO_INPUT_SIDE)},  # the native size of 518 px is eight times slower
        ("hf:facebook/dinov2-small-imagenet1k-1-layer",),
    ),
    CLIP: _EncoderConfig(
        # Timm's default weights file is a pickle, which is unsafe to load.
        {"hf_hub_filename": "open_clip_model.safetensors"},
        ("hf:openai/clip-vit-base-patch32",),
    ),
}
_DOWNLOAD_MEGABYTES = {CLIP: 605, IMAGE_TEXT_ENCODER: 813}  # the sizes include each model's text encoder


def load_pretrained_surrogate(name: str) -> Surrogate:
    """Load `name`: a timm model name, or hf:NAME for a CLIP or SigLIP model."""
    if name.startswith("hf:"):
        require_modules("torch", "transformers", "sentencepiece")
        from blindprobe.surrogates.image_text import ImageTextSurrogate

        return ImageTextSurrogate(name)
    encoder_config = _ENCODERS.get(name, _EncoderConfig())
    module = create_timm_model(name, pretrained=True, pretrained_cfg_overlay=encoder_config.config_overrides)
    surrogate = TorchSurrogate.from_module(module, name, has_classes=name not in _ENCODERS)
    surrogate.identical_victims = (f"timm:{name}", *encoder_config.identical_victims)
    return surrogate


def print_download_notice(names: Sequence[str]) -> None:
    if uncached_names := list(filter(_requires_download, names)):
        megabytes = sum(map(_estimate_download_megabytes, uncached_names))
        print(f"Downloading surrogates once, {megabytes:,.0f} MB: {', '.join(uncached_names)}", file=sys.stderr)


def _requires_download(name: str) -> bool:
    if name == IMAGE_TEXT_ENCODER:
        return not try_to_load_from_cache(name.removeprefix("hf:"), _WEIGHTS_FILENAME)
    if name.startswith("hf:") or not timm.is_model(name):
        return False
    repository = getattr(timm.get_pretrained_cfg(name, allow_unregistered=True), "hf_hub_id", "")
    filename = _ENCODERS.get(name, _EncoderConfig()).config_overrides.get("hf_hub_filename", _WEIGHTS_FILENAME)
    return bool(repository) and not try_to_load_from_cache(repository, filename)


def _estimate_download_megabytes(name: str) -> float:
    if name in _DOWNLOAD_MEGABYTES:
        return _DOWNLOAD_MEGABYTES[name]
    with torch.device("meta"):
        return _BYTES_PER_PARAMETER * count_parameters(timm.create_model(name)) / 1e6
