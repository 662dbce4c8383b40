"""Import the user's Python objects from a `py:FILE:NAME` or `py:module:NAME` specification."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from blindprobe.errors import UsageError

_source_directories: set[Path] = set()  # the directories of the files that `load_object` imported


def load_object(spec: str) -> object:
    """Import and return the object that `spec` names. Raise `UsageError` if that fails."""
    source, _, name = spec.removeprefix("py:").rpartition(":")
    if not source or not name:
        raise UsageError(f"expected py:FILE:NAME or py:module:NAME, got {spec!r}")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"no such file: {source}")
    try:
        module = _import_file(Path(source).resolve()) if is_file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {source} failed: {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{source} has no attribute {name!r}") from None


def find_user_modules() -> set[str]:
    """Return the names of imported modules in the directory of a loaded file or of the running script.

    They are not installed, so other machines cannot import them.
    """
    script_path = _get_module_path(main_module := sys.modules["__main__"])
    directories = _source_directories | (
        {script_path.resolve().parent} if script_path and not main_module.__spec__ else set()
    )

    def is_user_module(name: str, file: Path) -> bool:
        top_level_name = name.partition(".")[0]
        root_paths = (directory / part for directory in directories for part in (top_level_name, file.name))
        return top_level_name not in ("blindprobe", "__main__") and any(map(file.is_relative_to, root_paths))

    files_by_module = {
        module.__name__: file for module in list(sys.modules.values()) if (file := _get_module_path(module))
    }
    return {name for name, file in files_by_module.items() if name in sys.modules and is_user_module(name, file)}


def _get_module_path(module: ModuleType) -> Path | None:
    # Read `__file__` from `__dict__`, because a module-level `__getattr__` may return any value or raise.
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) else None


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # add the working directory, as `python -m blindprobe` does
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    _source_directories.add(path.parent)
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]  # avoid a name collision with another module
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
