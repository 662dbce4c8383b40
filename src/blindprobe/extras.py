"""Check for optional dependencies."""

from importlib.util import find_spec

from blindprobe.errors import UsageError


def require_modules(extras: str, *modules: str) -> None:
    """Raise `UsageError` if one of `modules` is not installed. The message names the package `extras` to install."""
    if missing_modules := [module for module in modules if find_spec(module) is None]:
        command = f'pip install ".[{extras}]"'
        raise UsageError(
            f"this needs {' and '.join(missing_modules)}; in blindprobe's source directory, run: {command}"
        )
