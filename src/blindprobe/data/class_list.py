"""Read the class names from the value of `--classes`."""

import ast
import json
import os
import re
import reprlib
from pathlib import Path

from blindprobe.data.class_lines import SYNSET_ID_PATTERN, NamesByLabel, parse_class_lines, strip_quotes
from blindprobe.data.directory import list_class_directories
from blindprobe.data.text import read_lines
from blindprobe.errors import UsageError

_CLASS_LIST_KEYS = ("id2label", "label_names", "class_names", "classes", "labels", "names", "class_to_idx")
_LIST_OR_MAPPING_PATTERN = re.compile(r"""\{|\[\s*["'\[\]]""")


def read_class_list(option_value: str | Path) -> NamesByLabel:
    """Return the names of each label that the victim can return. The first name is the display name.

    `option_value` is a file, a directory of class directories, JSON text, or comma-separated names.
    """
    text = os.fspath(option_value)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - `Path.expanduser` raises for an unknown user
    is_existing_path = os.path.exists(path)  # noqa: PTH110 - `Path.exists` raises for an overlong name
    input_name = text if is_existing_path else "--classes"
    try:
        if is_existing_path and path.is_dir():
            classes = _parse_class_value(list(list_class_directories(path)))
        elif not is_existing_path and _LIST_OR_MAPPING_PATTERN.match(text):
            classes = _parse_class_value(json.loads(text))
        elif not is_existing_path and "," in text:
            classes = _parse_class_value(text.split(","))
        else:
            classes = _read_class_file(path)
    except ValueError as error:
        raise UsageError(f"cannot read the classes in {input_name}: {error}") from error
    if not classes:
        raise UsageError(f"there are no class names in {input_name}")
    if all(label.isdecimal() for label in classes):
        classes = dict(sorted(classes.items(), key=lambda item: int(item[0])))
    return {label: expand_aliases(names) for label, names in classes.items()}


def expand_aliases(names: list[str]) -> list[str]:
    """Split names such as `n01440764 tench, Tinca tinca` into all their aliases, with WordNet synset IDs last."""
    aliases: list[str] = []
    for name in names:
        parts = [strip_quotes(part) for part in re.split(rf"^({SYNSET_ID_PATTERN.pattern})[\s,;:]+", name)]
        for part in parts:
            aliases += [part, *(synonym.strip() for synonym in part.split(", "))]
    return sorted(
        dict.fromkeys(filter(None, aliases)), key=lambda alias: SYNSET_ID_PATTERN.fullmatch(alias) is not None
    )


def _read_class_file(path: Path) -> NamesByLabel:
    """Read a file that contains JSON, a Python list or dict literal, or lines of text."""
    lines = read_lines(path)
    text = "\n".join(lines).strip()
    try:
        if path.suffix.lower() == ".json":
            return _parse_class_value(json.loads(text))
        if _LIST_OR_MAPPING_PATTERN.match(text):
            return _parse_class_value(ast.literal_eval(text))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"the content is not a list or a mapping ({error})") from error
    return parse_class_lines(lines)


def _parse_class_value(value: object) -> NamesByLabel:
    """Parse a list of names, a mapping in either direction, or a model configuration that contains one of these."""
    if isinstance(value, list):
        return {str(index): _parse_names(names) for index, names in enumerate(value)}
    if not isinstance(value, dict):
        raise ValueError(f"expected a list or a mapping, got {reprlib.repr(value)}")
    for key in _CLASS_LIST_KEYS:
        if isinstance(value.get(key), list | dict):
            return _parse_class_value(value[key])
    if _is_name_to_index_mapping(value):
        classes: NamesByLabel = {}
        for name, index in value.items():
            classes.setdefault(str(index), []).append(str(name))
        return classes
    non_index_keys = [key for key in value if not str(key).isdecimal()]
    if "0" in value and non_index_keys:
        raise ValueError(f"expected every key to be an index, got {non_index_keys[0]!r}")
    return {str(label): _parse_names(names) for label, names in value.items()}


def _is_name_to_index_mapping(mapping: dict[object, object]) -> bool:
    if all(isinstance(index, int) for index in mapping.values()):
        return True
    has_numeric_values = all(str(index).isdecimal() for index in mapping.values())
    return has_numeric_values and not all(str(key).isdecimal() for key in mapping)


def _parse_names(value: object) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str | int) and str(name).strip() for name in names):
        raise ValueError(f"expected a name or a list of names, got {reprlib.repr(value)}")
    return [str(name).strip() for name in names]
