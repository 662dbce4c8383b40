"""Load a timm model with its preprocessing and class names."""

import difflib
import math
from dataclasses import replace
from typing import Any

import safetensors.torch
import timm
import timm.data
from huggingface_hub import try_to_load_from_cache

from blindprobe.errors import UsageError, summarize_error
from blindprobe.hub import load_with_cache_fallback
from blindprobe.options.model import ModelOptions
from blindprobe.victims.geometry import Geometry, parse_size
from blindprobe.victims.layout import CHANNEL_COUNTS, CHANNELS_FIRST
from blindprobe.victims.local.checkpoint import Checkpoint
from blindprobe.victims.local.model_spec import LoadedModel, ModelSpec
from blindprobe.victims.local.weights import ModelWeights
from blindprobe.victims.normalization import AnyNormalization, Normalization, TransformNormalization

_FIT_BY_CROP_MODE = {"squash": "stretch", "border": "contain"}  # any other timm crop mode maps to "cover"


def load_timm_model(name: str, options: ModelOptions) -> LoadedModel:
    """Load the timm model `name` with its pretrained weights, or with the checkpoint in `options.weights`."""
    size = parse_size(options.size)
    checkpoint = Checkpoint.from_file(options.weights) if options.weights else None
    model = create_timm_model(name, pretrained=checkpoint is None)
    config = model.pretrained_cfg
    overrides: dict[str, Any] = {"img_size": size} if size and config.get("fixed_input_size") else {}
    if checkpoint:
        head_name = _get_layer_name(config, "classifier")
        weights = ModelWeights.from_checkpoint(checkpoint, model.state_dict()).unwrap_head(head_name, head_name)
        overrides |= _infer_model_arguments(weights.tensors, config)
    if overrides:
        model = create_timm_model(name, pretrained=checkpoint is None, **overrides)
    notices = weights.load_into_model(model, f"{options.weights} does not match timm:{name}") if checkpoint else []
    if not model.num_classes:
        raise UsageError(f"timm:{name} has no classifier head: it returns features, not class scores")
    geometry, normalization = get_timm_preprocessing(model, size, overrides.get("in_chans"))
    names = {} if checkpoint else get_timm_class_names(config)
    spec = ModelSpec(
        geometry=geometry, normalization=normalization, class_names=names, score_scale="logits", notices=notices
    )
    if checkpoint:
        spec = replace(spec, stored_normalization=weights.stored_normalization)
    is_from_hub = (checkpoint is None or config.get("source") == "hf-hub") and not name.startswith("local-dir:")
    return LoadedModel(model.eval(), spec, config.get("hf_hub_id") if is_from_hub else None)


def get_timm_preprocessing(
    model: Any, size: tuple[int, int] | None, channels: int | None
) -> tuple[Geometry, AnyNormalization]:
    """Return the equivalent of timm's evaluation transform. `size` and `channels` override the model's defaults."""
    config = timm.data.resolve_data_config(pretrained_cfg=model.pretrained_cfg)
    height, width = size or config["input_size"][1:]
    resized_size = (math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"]))
    fit: Any = _FIT_BY_CROP_MODE.get(config["crop_mode"], "cover")
    should_resize_short_side = fit == "cover" and resized_size[0] == resized_size[1]
    geometry = Geometry(
        resize=resized_size[0] if should_resize_short_side else resized_size,
        crop=(height, width),
        interpolation=config["interpolation"],
        channels=channels or config["input_size"][0],
        fit=fit,
        fill=tuple(round(255 * value) for value in config["mean"]),
    )
    if geometry.channels not in CHANNEL_COUNTS:
        raise UsageError(f"the model takes {geometry.channels} channels; expected 1 (greyscale) or 3 (RGB)")
    if len(config["mean"]) not in (1, geometry.channels):
        return geometry, Normalization(input_range=(0, 1), layout=CHANNELS_FIRST)
    if config["crop_pct"] > 1:
        # timm pads the resized image. The padding is not part of a saved file, so it is applied on every query.
        transform = timm.data.create_transform(**config | {"input_size": (geometry.channels, height, width)})
        return replace(geometry, crop=None), TransformNormalization(transform)
    return geometry, Normalization(tuple(config["mean"]), tuple(config["std"]), (0, 1), CHANNELS_FIRST)


def get_timm_class_names(config: dict[str, Any]) -> dict[str, list[str]]:
    """Return the class names of the pretrained head by label, or an empty dict if they are unknown."""
    if names := config.get("label_names"):
        indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
        return {str(index): [str(name)] for index, name in indexed_names}
    # timm infers the dataset from the class count, which is valid only for models that timm itself registers.
    is_registered = timm.is_model_pretrained(config["architecture"]) and not config.get("source")
    subset = timm.data.infer_imagenet_subset(config)
    if not subset or not (is_registered or config.get("hf_hub_id", "").startswith("timm/")):
        return {}
    return get_imagenet_class_names(subset)


def get_imagenet_class_names(subset: str) -> dict[str, list[str]]:
    """Return each class's synonyms, their comma-separated list and its WordNet synset ID, by label."""
    info = timm.data.ImageNetInfo(subset)
    lemmas = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    return {str(index): [*text.split(", "), text, synset] for index, (synset, text) in enumerate(lemmas.items())}


def has_pretrained_head(model: Any) -> bool:
    """Return whether the classifier's weights equal those on the hub.

    `pretrained_cfg` does not determine this, because a fine-tuned model keeps it even if its classes differ.
    """
    config = model.pretrained_cfg
    file = config.get("hf_hub_id") and try_to_load_from_cache(config["hf_hub_id"], "model.safetensors")
    if not isinstance(file, str):
        return False
    key = f"{_get_layer_name(config, 'classifier')}.weight"
    pretrained_weight, actual_weight = safetensors.torch.load_file(file).get(key), model.state_dict().get(key)
    return (
        pretrained_weight is not None
        and actual_weight is not None
        and actual_weight.equal(pretrained_weight.to(actual_weight))
    )


def _check_model_name(name: str) -> None:
    if ":" in name or timm.is_model(name):
        return
    similar_names = difflib.get_close_matches(name, timm.list_pretrained() if "." in name else timm.list_models())
    hint = f"; did you mean {', '.join(similar_names)}?" if similar_names else ""
    raise UsageError(f"timm has no model {name!r}{hint}")


def create_timm_model(name: str, **arguments: Any) -> Any:
    _check_model_name(name)
    try:
        return load_with_cache_fallback(lambda: timm.create_model(name, **arguments))
    except Exception as error:  # timm, the hub client and its transport have no common exception class
        raise UsageError(f"cannot load timm:{name}: {summarize_error(error)}") from error


def _infer_model_arguments(state_dict: dict[str, Any], config: dict[str, Any]) -> dict[str, int]:
    """Return the `num_classes` and `in_chans` arguments of `timm.create_model` that match `state_dict`."""
    head_weight, stem_weight = (
        state_dict.get(f"{_get_layer_name(config, layer)}.weight") for layer in ("classifier", "first_conv")
    )
    arguments = {}
    if head_weight is not None:
        arguments["num_classes"] = len(head_weight)
    if stem_weight is not None and stem_weight.shape[1] == 1:
        arguments["in_chans"] = 1
    return arguments


def _get_layer_name(config: dict[str, Any], layer: str) -> str:
    names = config.get(layer)
    return str(names[0] if isinstance(names, tuple | list) else names)
