"""Open `torchvision:`, `timm:` and `hf:` models.

After the first export, a JSON manifest in the cache holds the model's spec and the path of its export, so that later
runs do not import torch.
"""

import contextlib
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from blindprobe.data.class_list import read_class_list
from blindprobe.devices import CPU_DEVICE, choose_device
from blindprobe.errors import UsageError
from blindprobe.extras import require_modules
from blindprobe.hub import load_with_cache_fallback
from blindprobe.options.victim import VictimOptions
from blindprobe.victims.local import cache
from blindprobe.victims.local.model_spec import LoadedModel, ModelSpec
from blindprobe.victims.local.network import NetworkVictim
from blindprobe.victims.local.onnx_runtime import OnnxRuntime
from blindprobe.victims.normalization import Normalization

_MANIFEST_FORMAT_VERSION = 4  # increment when the same model would get a different spec
# Maps a TARGET prefix to the extras to install and the libraries whose versions determine an export.
_DEPENDENCIES_BY_PREFIX = {
    "torchvision": ("torch", ("torch", "torchvision", "timm")),
    "timm": ("torch", ("torch", "timm")),
    "hf": ("torch,hf", ("torch", "transformers")),
}


def open_pretrained_model(description: str, options: VictimOptions, should_use_torch: bool) -> NetworkVictim:
    """Open the model `description`, from its cached export if it runs on the CPU and torch is not required."""
    if not description.partition(":")[2]:
        raise UsageError(
            f"TARGET {description!r} lacks a model name; expected the form torchvision:resnet50, "
            "timm:resnet50.tv_in1k or hf:microsoft/resnet-50"
        )
    manifest_path = _get_manifest_path(description, options)
    if (
        not should_use_torch
        and choose_device(options.device) == CPU_DEVICE
        and (cache_entry := _load_from_manifest(manifest_path))
    ):
        declared_spec, runtime = cache_entry
        runtime.load_torch_runtime = lambda: _load_victim(description, options, True, manifest_path).runtime
        return NetworkVictim.from_runtime(
            description, declared_spec.apply_options(options), runtime, options, list(declared_spec.notices)
        )
    return _load_victim(description, options, should_use_torch, manifest_path)


def _load_victim(
    description: str, options: VictimOptions, should_use_torch: bool, manifest_path: Path
) -> NetworkVictim:
    from blindprobe.victims.local.code_digest import hash_module_code
    from blindprobe.victims.local.export import select_runtime
    from blindprobe.victims.local.tensor_hash import hash_tensors
    from blindprobe.victims.local.torch_runtime import TorchRuntime

    model, declared_spec, repo = _load_model(description, options)
    declared_spec = replace(declared_spec, weights_hash=hash_tensors(model.state_dict()))
    declared_spec = replace(declared_spec, code_hash=hash_module_code(model, declared_spec.apply_options(options)))
    spec = declared_spec.apply_options(options)
    runtime, notices = select_runtime(
        TorchRuntime(model, spec.is_multi_label), spec, choose_device(options.device), should_use_torch=should_use_torch
    )
    if isinstance(runtime, OnnxRuntime) and isinstance(declared_spec.normalization, Normalization):
        _write_manifest(manifest_path, declared_spec, runtime.sessions.path, repo)
    return NetworkVictim.from_runtime(description, spec, runtime, options, [*spec.notices, *notices])


def _load_model(description: str, options: VictimOptions) -> LoadedModel:
    library, _, name = description.partition(":")
    if library == "torchvision":
        from blindprobe.victims.local.torchvision_model import load_torchvision_model

        return load_torchvision_model(name, options)
    if library == "timm":
        from blindprobe.victims.local.timm_model import load_timm_model

        return load_timm_model(name, options)
    from blindprobe.victims.local.hf_model import load_hf_model

    return load_hf_model(name, options)


def _get_manifest_path(description: str, options: VictimOptions) -> Path:
    """Return a cache path keyed by all inputs of the export except the hub commit, which is checked on loading."""
    library, _, name = description.partition(":")
    extras, libraries = _DEPENDENCIES_BY_PREFIX[library]
    require_modules(extras, *libraries)
    directory = Path(name.removeprefix("local-dir:")).expanduser()
    files = sorted(path for path in directory.iterdir() if path.is_file()) if directory.is_dir() else []
    try:
        contents_hash = cache.hash_files([*files, *filter(None, [options.weights])])
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    input_options = (options.size, options.channels, options.layout, options.transform_input)
    # The export of a zero-shot model embeds its class prompts.
    prompt_options = (options.prompt, read_class_list(options.classes) if options.classes and library == "hf" else None)
    versions = list(map(version, libraries))
    return cache.get_entry_path(
        _MANIFEST_FORMAT_VERSION, description, contents_hash, input_options, prompt_options, versions
    ).with_suffix(".json")


def _write_manifest(manifest_path: Path, declared_spec: ModelSpec, export_path: Path, repo: str | None) -> None:
    commit = repo and _get_latest_commit(repo)
    if repo and not commit:
        return
    manifest = {
        "spec": declared_spec.to_json(),
        "export": str(export_path.relative_to(manifest_path.parent)),
        "repo": repo,
        "commit": commit,
    }
    # With a read-only cache, the next run loads the model again.
    with contextlib.suppress(OSError), cache.write_atomically(manifest_path) as temporary_path:
        temporary_path.write_text(json.dumps(manifest))


def _load_from_manifest(manifest_path: Path) -> tuple[ModelSpec, OnnxRuntime] | None:
    """Return the cached spec and runtime, or None if they are missing, corrupt or from an older hub commit."""
    with contextlib.suppress(Exception):  # a missing or corrupt entry is rebuilt
        manifest = json.loads(manifest_path.read_bytes())
        if manifest["repo"] is None or _get_latest_commit(manifest["repo"]) == manifest["commit"]:
            return ModelSpec.from_json(manifest["spec"]), OnnxRuntime(manifest_path.parent / manifest["export"])
    return None


def _get_latest_commit(repo: str) -> str | None:
    """Return the commit that timm or transformers would load: the hub's latest or, offline, the cached one."""
    from huggingface_hub import hf_hub_download

    name, _, revision = repo.partition("@")
    try:
        config_path = load_with_cache_fallback(lambda: hf_hub_download(name, "config.json", revision=revision or None))
    except Exception:  # the exceptions of the hub client and its transport have no common base class
        return None
    return Path(config_path).parent.name
