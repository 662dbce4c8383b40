"""Distinguish a serialised torch model from a checkpoint, without loading it."""

import zipfile
from pathlib import Path

TORCHSCRIPT = "TorchScript"
EXPORTED_PROGRAM = "torch.export"

# Archive members that identify each format, below the root directory. torch.export has two entries, because its archive
# layout changed in torch 2.8.
_FORMAT_BY_MEMBER = {
    "constants.pkl": TORCHSCRIPT,
    "archive_format": EXPORTED_PROGRAM,
    "serialized_exported_program.json": EXPORTED_PROGRAM,
}


def detect_saved_format(path: Path) -> str | None:
    """Return `TORCHSCRIPT`, `EXPORTED_PROGRAM` or None, based on the contents of `path` and not its suffix."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name.split("/", 1)[-1] for name in archive.namelist()]
    except OSError, ValueError, zipfile.BadZipFile:
        return None
    return next((_FORMAT_BY_MEMBER[member] for member in members if member in _FORMAT_BY_MEMBER), None)
