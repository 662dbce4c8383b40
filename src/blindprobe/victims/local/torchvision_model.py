"""Load a torchvision classifier, pretrained or from a checkpoint, with torchvision's preprocessing."""

import difflib
import warnings
from dataclasses import replace
from typing import Any

import torch
import torchvision

from blindprobe.devices import CPU_DEVICE
from blindprobe.errors import UsageError, summarize_error
from blindprobe.options.model import ModelOptions
from blindprobe.victims.geometry import Geometry, parse_size
from blindprobe.victims.layout import CHANNELS_FIRST
from blindprobe.victims.local.checkpoint import Checkpoint
from blindprobe.victims.local.infer_preprocessing import get_declared_geometry
from blindprobe.victims.local.model_spec import LoadedModel, ModelSpec
from blindprobe.victims.local.timm_model import get_imagenet_class_names
from blindprobe.victims.local.weights import ModelWeights
from blindprobe.victims.normalization import Normalization

# These architectures rescale their input if `transform_input` is set, which torchvision does only for pretrained
# weights.
_INCEPTION_ARCHITECTURES = ("inception_v3", "googlenet")
# Maximum difference between the parameter counts of a checkpoint and a pretrained model, which a replaced classifier
# head can cause.
_MAX_PARAMETER_COUNT_DIFFERENCE = 7_000_000
# The preprocessing arguments of torchvision's training script, references/classification/train.py.
_REFERENCE_ARGUMENTS = ("val_resize_size", "val_crop_size", "interpolation")


def load_torchvision_model(name: str, options: ModelOptions) -> LoadedModel:
    """Load `name`: an architecture with an optional weights version, as in `resnet50.IMAGENET1K_V1`."""
    architecture, _, version = name.partition(".")
    architecture = architecture.lower()
    pretrained_weights = _get_pretrained_weights(architecture, version)
    preset = pretrained_weights.transforms()
    spec = ModelSpec(
        geometry=get_declared_geometry(preset),
        normalization=Normalization(tuple(preset.mean), tuple(preset.std), (0, 1), CHANNELS_FIRST),
        score_scale="logits",
    )
    if options.weights is None:
        model = _build_model(architecture, weights=pretrained_weights)
        return LoadedModel(
            model.eval(), replace(spec, class_names=_get_pretrained_class_names(pretrained_weights.meta["categories"]))
        )

    checkpoint = Checkpoint.from_file(options.weights)
    training_geometry = _get_training_geometry(checkpoint)
    geometry = training_geometry or spec.geometry
    model = _build_model(
        architecture, **_get_constructor_arguments(architecture, parse_size(options.size) or geometry.size)
    )
    weights = ModelWeights.from_checkpoint(checkpoint, model.state_dict())
    weights, class_count = _rebuild_head(model, weights)
    notices = weights.load_into_model(model, f"{options.weights} does not match torchvision:{architecture}")
    if training_geometry:
        notices.append("The resize and crop are taken from the checkpoint's training arguments.")
    else:
        notices.append(
            f"The preprocessing is torchvision's for {architecture}.{pretrained_weights.name}. "
            "If your training used different values, pass --resize, --size, --mean and --std."
        )
    if architecture in _INCEPTION_ARCHITECTURES:
        model.transform_input = _resolve_transform_input(architecture, checkpoint, options)
        notices.append(f"The model is built with transform_input={model.transform_input}.")
        if not model.transform_input:  # a stored identity without this key means transform_input=True
            spec = replace(spec, identity={"transform_input": False})
    spec = replace(
        spec,
        geometry=geometry,
        stored_normalization=weights.stored_normalization,
        class_names=checkpoint.get_class_names(class_count),
        notices=tuple(notices),
    )
    return LoadedModel(model.eval(), spec)


def _resolve_transform_input(architecture: str, checkpoint: Checkpoint, options: ModelOptions) -> bool:
    """Return `--transform-input`, or whether torchvision's reference script started from pretrained weights."""
    if options.transform_input:
        return options.transform_input == "on"
    arguments = checkpoint.training_arguments
    if arguments.get("model") == architecture or _get_training_geometry(checkpoint):
        for name in ("weights", "pretrained"):  # the training script's option was formerly named "pretrained"
            if name in arguments:
                return bool(arguments[name])
    raise UsageError(
        f"{options.weights} does not record whether torchvision:{architecture} was built with transform_input. "
        "Pass --transform-input on if it was fine-tuned from torchvision's weights, "
        "or --transform-input off if it was trained from scratch"
    )


def find_compatible_architectures(checkpoint: Checkpoint) -> list[str]:
    """Return the torchvision architectures into which `checkpoint` loads without mismatches."""
    parameter_count = sum(tensor.numel() for tensor in checkpoint.tensors.values())
    architectures = []
    for architecture in _list_architectures():
        if (
            abs(_get_pretrained_weights(architecture, "").meta["num_params"] - parameter_count)
            > _MAX_PARAMETER_COUNT_DIFFERENCE
        ):
            continue
        # The meta device skips weight initialisation. RegNet computes its widths with tensors, so it needs the CPU.
        with torch.device(CPU_DEVICE if architecture.startswith("regnet") else "meta"):
            model = _build_model(architecture, **_get_constructor_arguments(architecture, None))
            weights, _ = _rebuild_head(model, ModelWeights.from_checkpoint(checkpoint, model.state_dict()))
        if not weights.list_mismatches(model):
            architectures.append(architecture)
    return architectures


def _list_architectures() -> list[str]:
    return list(torchvision.models.list_models(module=torchvision.models))


def _get_pretrained_weights(architecture: str, version: str) -> Any:
    if architecture not in _list_architectures():
        similar_names = difflib.get_close_matches(architecture, _list_architectures())
        hint = f"; did you mean {', '.join(similar_names)}?" if similar_names else ""
        raise UsageError(f"torchvision has no classifier {architecture!r}{hint}")
    versions = torchvision.models.get_model_weights(architecture).__members__
    try:
        return versions[version.upper() or "DEFAULT"]
    except KeyError:
        raise UsageError(f"torchvision:{architecture} has the weights {', '.join(versions)}, not {version!r}") from None


def _build_model(architecture: str, **arguments: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torchvision.models.get_model(architecture, **arguments)
    except Exception as error:  # torchvision and the weights download have no common exception class
        raise UsageError(f"cannot load torchvision:{architecture}: {summarize_error(error)}") from error


def _get_constructor_arguments(architecture: str, size: tuple[int, int] | None) -> dict[str, Any]:
    if architecture in _INCEPTION_ARCHITECTURES:
        return {"aux_logits": False, "init_weights": False}
    if architecture.startswith("vit_") and size:
        return {"image_size": size[0]}
    return {}


def _get_training_geometry(checkpoint: Checkpoint) -> Geometry | None:
    """Return the evaluation geometry that torchvision's reference training script saved, or None."""
    resize, crop, interpolation = map(checkpoint.training_arguments.get, _REFERENCE_ARGUMENTS)
    if isinstance(resize, int) and isinstance(crop, int) and interpolation in ("nearest", "bilinear", "bicubic"):
        return Geometry(resize, (crop, crop), interpolation)
    return None


def _rebuild_head(model: Any, weights: ModelWeights) -> tuple[ModelWeights, int]:
    """Replace the model's last layer to match the checkpoint. Return the re-keyed weights and the class count.

    Fine-tuning may have replaced that layer, or the whole classifier, with a linear layer and optional dropout.
    """
    name, layer = [item for item in model.named_modules() if isinstance(item[1], torch.nn.Linear | torch.nn.Conv2d)][-1]
    classifier_name = name.partition(".")[0]
    head_keys = [key for key in weights.tensors if key.startswith(f"{classifier_name}.") and key.endswith(".weight")]
    weights = weights.unwrap_head(name, name)
    if f"{name}.weight" not in weights.tensors and len(head_keys) == 1:
        weights = weights.unwrap_head(classifier_name, classifier_name)
        name = classifier_name if f"{classifier_name}.weight" in weights.tensors else name
    head_weight = weights.tensors.get(f"{name}.weight")
    if head_weight is None or head_weight.ndim != layer.weight.ndim:
        return weights, len(layer.weight)
    class_count, has_bias = len(head_weight), f"{name}.bias" in weights.tensors
    if isinstance(layer, torch.nn.Conv2d):
        head = torch.nn.Conv2d(layer.in_channels, class_count, layer.kernel_size, bias=has_bias)
    else:
        feature_count = _get_first_linear_layer(model.get_submodule(name)).in_features
        head = torch.nn.Linear(feature_count, class_count, bias=has_bias)
    parent_name, _, child_name = name.rpartition(".")
    setattr(model.get_submodule(parent_name), child_name, head)
    return weights, class_count


def _get_first_linear_layer(module: Any) -> Any:
    return next(submodule for submodule in module.modules() if isinstance(submodule, torch.nn.Linear))


def _get_pretrained_class_names(categories: list[str]) -> dict[str, list[str]]:
    """Return torchvision's name for each ImageNet class, followed by its synonyms and synset ID, by label."""
    aliases = get_imagenet_class_names("imagenet-1k")
    return {str(index): [name, *aliases[str(index)]] for index, name in enumerate(categories)}
