"""The on-disk cache of ONNX exports."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import xxhash

_FORMAT_VERSION = 1  # increment when the same model would produce a different export
_CHUNK_BYTES = 2**20


def get_entry_path(*key: object) -> Path:
    """Return the cache path for `key`, which must include every value that determines the entry."""
    root = os.environ.get("BLINDPROBE_CACHE") or platformdirs.user_cache_dir("blindprobe")
    return Path(root, xxhash.xxh3_128_hexdigest(ascii((_FORMAT_VERSION, key)).encode()))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="unfinished-") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        try:
            temporary_path.replace(path)
        except OSError:
            if not path.is_dir():  # an existing directory was created by a concurrent run, and is not an error
                raise


def hash_files(paths: Iterable[Path]) -> str:
    """Return the hexadecimal hash of the concatenated contents of `paths`."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()
