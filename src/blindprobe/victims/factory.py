"""Create a `Victim` from the TARGET argument and its options."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from blindprobe.data.class_list import read_class_list
from blindprobe.devices import choose_device
from blindprobe.errors import UsageError
from blindprobe.extras import require_modules
from blindprobe.loading import load_object
from blindprobe.options.base import to_flag
from blindprobe.options.victim import VictimOptions
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.base import Victim, VictimInfo
from blindprobe.victims.class_name_wrapper import ClassNameWrapper
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.local.format_hints import get_format_hint
from blindprobe.victims.local.function import FunctionVictim
from blindprobe.victims.local.model_files import detect_saved_format
from blindprobe.victims.normalization import NORMALIZATION_OPTIONS, Transform


def open_victim(
    source: str | object,
    options: VictimOptions,
    pixel_format: PixelFormat,
    *,
    transform: Transform | None = None,
    should_use_torch: bool = False,
) -> Victim:
    """Open `source`: a TARGET string, a path, a function or a torch module.

    `transform` is the user's preprocessing of a PIL image. `should_use_torch` disables the export of a torch model to
    ONNX, for attacks that need gradients and for GPU workers. Raise `UsageError` if `source` cannot be loaded or an
    option does not apply to it.
    """
    if options.device:
        choose_device(options.device)  # rejects an unavailable device before the slow model load
    class_names = ClassNames(read_class_list(options.classes)) if options.classes else None
    victim = _open_source(
        str(source) if isinstance(source, Path) else source, options, pixel_format, transform, should_use_torch
    )
    if not pixel_format.is_quantized and not victim.info.has_float_input:
        raise UsageError(
            f"--pixels float requires a torch or ONNX model; {victim.info.description} accepts only 8-bit images"
        )
    victim.info = replace(
        victim.info,
        has_directory_class_order=isinstance(source, str) and source.startswith("torchvision:"),
        score_scale=options.scores or victim.info.score_scale,
    )
    victim.batch_size = options.batch_size or victim.batch_size
    return victim if class_names is None else ClassNameWrapper(victim, class_names)


def _open_source(
    source: object,
    options: VictimOptions,
    pixel_format: PixelFormat,
    transform: Transform | None,
    should_use_torch: bool,
) -> Victim:
    text = source if isinstance(source, str) else ""
    if options.weights and not text.startswith(("torchvision:", "timm:")):
        raise UsageError(
            f"--weights {options.weights} applies only to a TARGET of the form torchvision:NAME or timm:NAME"
        )
    is_inception = text.lower().partition(".")[0] in ("torchvision:inception_v3", "torchvision:googlenet")
    if options.transform_input and not (is_inception and options.weights):
        raise UsageError(
            f"--transform-input {options.transform_input} applies only to torchvision:inception_v3 and "
            "torchvision:googlenet with --weights"
        )
    if text.startswith(("torchvision:", "timm:", "hf:")):
        from blindprobe.victims.local.pretrained import open_pretrained_model

        if transform:
            raise UsageError(
                f"transform= does not apply to {text}, which declares its own preprocessing; override that with "
                "--mean, --std, --size and --resize"
            )
        return open_pretrained_model(text, options, should_use_torch)
    if text.lower().endswith(".onnx") and "://" not in text:
        from blindprobe.victims.local.onnx_file import open_onnx_file

        return open_onnx_file(text, options, transform)
    if text.startswith("py:"):
        return _open_object(load_object(text), text, options, pixel_format, transform, should_use_torch)
    if not isinstance(source, str):
        return _open_object(source, _describe_object(source), options, pixel_format, transform, should_use_torch)
    if detect_saved_format(Path(os.path.expanduser(text))):  # noqa: PTH111 - Path.expanduser raises for an unknown user
        require_modules("torch", "torch")
        from blindprobe.victims.local.torch_module import open_saved_model

        return open_saved_model(text, options, transform, should_use_torch)
    return _open_service(text, options, pixel_format, transform)


def _open_object(
    source: object,
    description: str,
    options: VictimOptions,
    pixel_format: PixelFormat,
    transform: Transform | None,
    should_use_torch: bool,
) -> Victim:
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        from blindprobe.victims.local.torch_module import open_module

        return open_module(source, description, options, transform, should_use_torch)
    if isinstance(source, type) or not callable(source):
        type_description = "a class" if isinstance(source, type) else f"of type {type(source).__name__}"
        raise UsageError(
            f"the model must be a function or a torch module instance; {description} is {type_description}"
        )
    unsupported_flags = [to_flag(name) for name in NORMALIZATION_OPTIONS if getattr(options, name)]
    if unsupported_flags or transform:
        flags_text = ", ".join(unsupported_flags) or "transform="
        raise UsageError(
            f"{flags_text} applies only to torch modules and ONNX files; {description} receives unnormalised 8-bit "
            "images"
        )
    if options.remote:
        from blindprobe.victims.remote.remote_function import RemoteFunction

        return RemoteFunction(source, description, options, pixel_format)
    info = VictimInfo(description=description, geometry=Geometry().apply_options(options))
    return FunctionVictim(info=info, function=source, concurrency=options.workers or 1)


def _open_service(spec: str, options: VictimOptions, pixel_format: PixelFormat, transform: Transform | None) -> Victim:
    from blindprobe.victims.remote.adapters import ADAPTERS, open_service

    if transform:
        raise UsageError("transform= applies only to torch modules and ONNX files, not to a service")
    if (service := open_service(spec, options, pixel_format)) is not None:
        service.info = replace(service.info, geometry=service.info.geometry.apply_options(options))
        return service
    if "://" not in spec and (hint := get_format_hint(spec)):
        raise UsageError(hint)
    # `spec` is omitted from the message, because a mistyped URL may contain an API key.
    raise UsageError(
        "unknown kind of TARGET; expected torchvision:NAME, timm:NAME, hf:REPO_OR_DIR, an ONNX, TorchScript or .pt2 "
        f"file, py:FILE:NAME, or a service ({', '.join(ADAPTERS)})"
    )


def _describe_object(source: object) -> str:
    """Return a description of `source` without its address or contents, so that it is equal when the run resumes."""
    named_object = source if hasattr(source, "__qualname__") else type(source)
    return f"py:{named_object.__module__}:{named_object.__qualname__}"
