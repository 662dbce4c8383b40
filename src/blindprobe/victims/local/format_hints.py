"""Error hints for model files that cannot be used as TARGET directly."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path

from blindprobe.formatting import join_truncated

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pth.tar")
_SAVED_MODEL_SUFFIXES = (".pt2", ".torchscript")
_UNSUPPORTED_SUFFIXES = (".h5", ".hdf5", ".keras", ".pb", ".tflite", ".mlmodel", ".engine", ".xml", ".pkl", ".joblib")
_MAX_LISTED_ARCHITECTURES = 3


def get_format_hint(text: str) -> str | None:
    """Return how to audit the model file or directory at `text`, or None if `text` does not look like one."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    name = path.name.lower()
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name
        return (
            f"no such file: {text}"
            if name.endswith(_CHECKPOINT_SUFFIXES + _SAVED_MODEL_SUFFIXES + _UNSUPPORTED_SUFFIXES)
            else None
        )
    if text and (path / "config.json").is_file():
        return f"{text} looks like a Hugging Face model; pass it as {shlex.quote(f'hf:{text}')}"
    if name.endswith(_CHECKPOINT_SUFFIXES):
        return _get_checkpoint_hint(path)
    if name.endswith(_SAVED_MODEL_SUFFIXES):
        return f"{text} is corrupt, or was not saved by torch.jit.save or torch.export.save"
    if name.endswith(_UNSUPPORTED_SUFFIXES) or (path / "saved_model.pb").is_file():
        return (
            f"{text} has an unsupported format. Export it to ONNX, or write a function that takes uint8 images (N, H, "
            "W, 3) and returns the scores, and pass py:FILE:NAME"
        )
    return None


def _get_checkpoint_hint(path: Path) -> str:
    weights_argument = f"--weights {shlex.quote(str(path))}"
    architectures = []
    if find_spec("torchvision") and find_spec("timm"):
        from blindprobe.victims.local.checkpoint import Checkpoint
        from blindprobe.victims.local.torchvision_model import find_compatible_architectures

        architectures = find_compatible_architectures(Checkpoint.from_file(path))
    if not architectures:
        return (
            f"the checkpoint {path} requires an architecture: pass torchvision:NAME or timm:NAME with "
            f"{weights_argument}, or py:FILE:NAME"
        )
    return (
        f"the checkpoint {path} requires an architecture. It matches "
        f"{join_truncated(architectures, _MAX_LISTED_ARCHITECTURES)}: for torchvision's model, pass "
        f"torchvision:{architectures[0]} {weights_argument}"
    )
