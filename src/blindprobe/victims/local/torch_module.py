"""A user-supplied torch module as a victim."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from blindprobe.devices import choose_device
from blindprobe.options.model import ModelOptions
from blindprobe.victims.geometry import Geometry, parse_size
from blindprobe.victims.local import cache
from blindprobe.victims.local.code_digest import hash_module_code
from blindprobe.victims.local.export import select_runtime
from blindprobe.victims.local.infer_preprocessing import apply_transform, get_declared_geometry, infer_preprocessing
from blindprobe.victims.local.input_shape import check_input_shape, infer_spec_from_shape
from blindprobe.victims.local.metadata import apply_metadata
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.local.network import NetworkVictim
from blindprobe.victims.local.saved_model import ExportedModel, load_saved_model, wrap_saved_model
from blindprobe.victims.local.tensor_hash import hash_tensors
from blindprobe.victims.local.torch_runtime import TorchRuntime
from blindprobe.victims.normalization import Transform


def open_module(
    model: Any, description: str, options: ModelOptions, transform: Transform | None, should_use_torch: bool
) -> NetworkVictim:
    """Open `model`: a torch module, a TorchScript module or an exported program."""
    module = wrap_saved_model(model)
    spec = replace(_infer_spec(module, options), weights_hash=_hash_weights(model))
    spec = _complete_spec(module, description, spec, options, transform)
    return _create_victim(
        module, description, replace(spec, code_hash=hash_module_code(module, spec)), options, should_use_torch
    )


def open_saved_model(
    description: str, options: ModelOptions, transform: Transform | None, should_use_torch: bool
) -> NetworkVictim:
    """Open the TorchScript or `.pt2` file at the path `description`."""
    path = Path(description).expanduser()
    model, metadata = load_saved_model(path)
    module = wrap_saved_model(model)
    spec = apply_metadata(replace(_infer_spec(module, options), weights_hash=cache.hash_files([path])), metadata)
    spec = _complete_spec(module, description, spec, options, transform)
    return _create_victim(module, description, spec, options, should_use_torch)


def _complete_spec(
    module: Any, description: str, spec: ModelSpec, options: ModelOptions, transform: Transform | None
) -> ModelSpec:
    if transform and isinstance(module, ExportedModel):
        spec = apply_transform(spec, transform)
    elif transform:
        geometry, normalization = infer_preprocessing(transform, get_declared_geometry(transform))
        spec = replace(spec, geometry=geometry, normalization=normalization)
    spec = spec.apply_options(options)
    if isinstance(module, ExportedModel):
        check_input_shape(spec, module.input_shape, description)
    return spec


def _create_victim(
    module: Any, description: str, spec: ModelSpec, options: ModelOptions, should_use_torch: bool
) -> NetworkVictim:
    runtime, notices = select_runtime(
        TorchRuntime(module), spec, choose_device(options.device), should_use_torch=should_use_torch
    )
    return NetworkVictim.from_runtime(description, spec, runtime, options, notices)


def _hash_weights(model: Any) -> str:
    if isinstance(model, torch.export.ExportedProgram):
        return hash_tensors({**model.state_dict, **model.constants})
    tensors = model.state_dict()
    if not tensors and isinstance(model, torch.jit.ScriptModule):  # freezing turns the weights into constants
        tensors = model.code_with_constants[1].const_mapping
    return hash_tensors(tensors)


def _infer_spec(module: Any, options: ModelOptions) -> ModelSpec:
    """Return the spec that follows from the module's input shape, timm configuration or first convolution."""
    if isinstance(module, ExportedModel):
        return infer_spec_from_shape(module.input_shape, options.layout)
    is_grayscale = _has_grayscale_input(module)
    if not getattr(module, "pretrained_cfg", None):
        has_three_means = (options.mean or "").count(",") >= 2  # the module takes RGB and converts it itself
        return ModelSpec(geometry=Geometry(channels=1 if is_grayscale and not has_three_means else 3))
    from blindprobe.victims.local.timm_model import get_timm_class_names, get_timm_preprocessing, has_pretrained_head

    geometry, normalization = get_timm_preprocessing(module, parse_size(options.size), 1 if is_grayscale else None)
    class_names = get_timm_class_names(module.pretrained_cfg) if has_pretrained_head(module) else {}
    return ModelSpec(geometry=geometry, normalization=normalization, class_names=class_names)


def _has_grayscale_input(module: Any) -> bool:
    """Return whether the first convolution of `module` has one input channel."""
    for submodule in module.modules():
        if isinstance(submodule, torch.nn.Conv2d):
            return bool(submodule.in_channels == 1)
        if getattr(submodule, "original_name", None) == "Conv2d":  # TorchScript keeps the class name and the weights
            return bool(submodule.weight.shape[1] * getattr(submodule, "groups", 1) == 1)
    return False
