"""Describe the code and data that a Python object refers to, identically in every process."""

import argparse
import enum
import functools
import random
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash

from blindprobe.victims.local.cache import hash_files

type AttributePath = tuple[str, ...]
type Fingerprint = dict[AttributePath, str]
type _Children = dict[str, object]

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState)
_SCALAR_TYPES = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.generic, np.dtype)
_NAMESPACE_TYPES = (types.SimpleNamespace, argparse.Namespace)
# These packages are fingerprinted by module name only, without a version or source hash.
_RUNTIME_PACKAGES = sys.stdlib_module_names | {"blindprobe", "numpy", "torch"}
_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
# Matches the text of a graph that varies between processes: source locations, and the counters with which TorchScript
# makes class names unique.
_UNSTABLE_SCRIPT_TEXT = re.compile(r" # .*|___torch_mangle_\d+\.")


def compute_fingerprint(root: object) -> Fingerprint:
    """Return a description of each object that is reachable from `root`.

    The user's code is described by its bytecode and the globals that it names, and a library by its version and
    the hash of the defining file.
    """
    fingerprint: Fingerprint = {}
    visited_objects: dict[int, tuple[AttributePath, object]] = {}  # holds each object, so that its id is not reused
    pending_objects: list[tuple[AttributePath, object]] = [((), root)]
    while pending_objects:
        path, value = pending_objects.pop()
        if id(value) in visited_objects:
            earlier_path = visited_objects[id(value)][0]
            is_cycle = path[: len(earlier_path)] == earlier_path
            # torch.export replaces a module's lists and dicts with copies, so a shared list or dict is described at
            # each of its paths.
            if is_cycle or not isinstance(value, list | dict):
                fingerprint[path] = f"same as {earlier_path}"
                continue
        try:
            fingerprint[path], children = _describe_object(value)
        except Exception:  # a proxy object may raise on any access
            fingerprint[path], children = type(value).__qualname__, {}
        # Tuples are not tracked by id, because the compiler may merge equal tuples into one object.
        if children and not isinstance(value, tuple):
            visited_objects[id(value)] = path, value
        pending_objects += [((*path, name), child) for name, child in children.items()]
    return fingerprint


def hash_stable_entries(fingerprint_before: Fingerprint, fingerprint_after: Fingerprint) -> str:
    """Hash two fingerprints of one object, without the state that a call between them changed, such as a counter."""
    changed_paths = {
        path
        for path in fingerprint_before.keys() | fingerprint_after.keys()
        if fingerprint_before.get(path) != fingerprint_after.get(path)
    }
    entries = [
        (path, description)
        for path, description in sorted(fingerprint_after.items())
        if changed_paths.isdisjoint(path[:length] for length in range(len(path) + 1))
    ]
    return xxhash.xxh3_128_hexdigest(ascii(entries).encode())


def _describe_object(value: Any) -> tuple[str, _Children]:
    """Return a description of `value` itself, and the objects that it refers to."""
    match value:
        case _ if isinstance(value, _SCALAR_TYPES):
            return ascii(value), {}
        case _ if isinstance(value, _GENERATOR_TYPES):
            return "random generator", {}  # the generator's state differs between runs
        case np.ndarray() if not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}", {}
        case list() | tuple():
            return f"sequence of {len(value)}", {str(index): item for index, item in enumerate(value)}
        case set() | frozenset():
            return ascii(sorted(_describe_object(item)[0] for item in value)), {}
        case dict():
            keys = [_describe_object(key)[0] for key in value]
            return ascii(keys), {str(index): item for index, item in enumerate(value.values())}
        case types.ModuleType():
            return _get_library_version(value.__name__) or "module", {}
        case types.CodeType():
            return ascii((value.co_code, value.co_names)), {"constants": value.co_consts}
        case types.FunctionType():
            return _describe_function(value)
        case types.MethodType():
            return "method", {"function": value.__func__, "self": value.__self__}
        case types.BuiltinFunctionType() | np.ufunc():
            return value.__name__, {}
        case functools.partial():
            return "partial", {"function": value.func, "arguments": value.args, "keywords": value.keywords}
        case property():
            return "property", {"getter": value.fget}
        case staticmethod() | classmethod():
            return type(value).__name__, {"function": value.__func__}
        case type():
            return _describe_class(value)
    return _describe_torch_object(value) or _describe_instance(value)


def _describe_function(function: types.FunctionType) -> tuple[str, _Children]:
    children: _Children = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # an unbound variable has an empty cell
            children[f"closure {name}"] = cell.cell_contents
    if version := _get_library_version(function.__globals__.get("__name__", "")):
        return f"{version} {function.__qualname__}", children
    children |= {"code": function.__code__, "defaults": (function.__defaults__, function.__kwdefaults__)}
    names = sorted(set(_list_names(function.__code__)))
    children |= {f"global {name}": function.__globals__[name] for name in names if name in function.__globals__}
    for prefix, value in list(children.items()):
        children |= _get_module_attributes(prefix, value, names)
    return "function", children


def _list_names(code: types.CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_names(constant)


def _get_module_attributes(prefix: str, value: object, names: list[str]) -> _Children:
    """Return the attributes among `names` of `value` and its submodules, if it is one of the user's Python modules."""
    if not isinstance(value, types.ModuleType) or _get_library_version(value.__name__):
        return {}
    attributes: _Children = {}
    for name in filter(vars(value).__contains__, names):
        attribute = attributes[f"{prefix}.{name}"] = vars(value)[name]
        attributes |= _get_module_attributes(
            f"{prefix}.{name}", attribute, [other_name for other_name in names if other_name != name]
        )
    return attributes


def _describe_class(class_: type) -> tuple[str, _Children]:
    if version := _get_library_version(class_.__module__):
        return f"{version} {class_.__qualname__}", {}
    members = {name: member for name, member in vars(class_).items() if not name.startswith("__") or callable(member)}
    return "class", members | {"__bases__": class_.__bases__}


def _describe_instance(value: object) -> tuple[str, _Children]:
    attributes = dict(getattr(value, "__dict__", {}))
    if _get_package(type(value).__module__) in _RUNTIME_PACKAGES and not isinstance(value, _NAMESPACE_TYPES):
        attributes = {"__wrapped__": attributes.get("__wrapped__")}  # loggers, locks and queues hold process state
    slot_names = [name for name, member in vars(type(value)).items() if isinstance(member, types.MemberDescriptorType)]
    if hasattr(type(value), "__slots__"):
        attributes |= {name: getattr(value, name, None) for name in slot_names}
    return "instance", attributes | {"__class__": type(value)}


def _describe_torch_object(value: Any) -> tuple[str, _Children] | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.Tensor):
        from blindprobe.victims.local.tensor_hash import hash_tensors

        return hash_tensors({str(value.dtype): value}), {}
    if isinstance(value, torch.dtype):
        return str(value), {}
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _describe_script(value)
    if isinstance(value, torch.fx.GraphModule):
        return value.code, {"modules": dict(value.named_children()), "state": value.state_dict()}
    if isinstance(value, torch.nn.Module):
        attributes = {name: item for name, item in vars(value).items() if name != "training"}
        for name, hooks in attributes.items():
            if "_hooks" in name and isinstance(hooks, Mapping):
                attributes[name] = list(hooks.values())  # hook IDs come from a process-wide counter, so omit them
        return "torch module", attributes | {"__class__": type(value)}
    return None


def _describe_script(script: Any) -> tuple[str, _Children]:
    """Describe TorchScript by its graph, and by the attributes that the graph reads."""
    graph = _UNSTABLE_SCRIPT_TEXT.sub("", str(getattr(script, "inlined_graph", "")))
    names = sorted(set(re.findall(r'prim::GetAttr\[name="(\w+)"\]', graph)) - {"training"})
    modules = dict(script.named_modules()) if hasattr(script, "named_modules") else {}
    attributes = {f"{path}.{name}": getattr(module, name, None) for path, module in modules.items() for name in names}
    return graph, {path: value for path, value in attributes.items() if not callable(value)}


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _get_library_version(module_name: str) -> str | None:
    """Return the name, version and source hash of the installed module `module_name`, or None for the user's code."""
    package = _get_package(module_name)
    attributes = getattr(sys.modules.get(package), "__dict__", {})
    if package in _RUNTIME_PACKAGES:
        return module_name
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or attributes.get("__file__") or ""
    if _PACKAGE_DIRECTORIES.isdisjoint(PurePath(file).parts):
        return None
    return f"{module_name} {attributes.get('__version__', '')} {_hash_source_file(file)}"


@functools.cache
def _hash_source_file(path: str) -> str:
    """Hash an installed Python file, because the user's own package may be reinstalled without a new version."""
    source = Path(path)
    return hash_files([source]) if source.suffix == ".py" and source.is_file() else ""
