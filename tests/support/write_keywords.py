"""Generate the typed keyword arguments of the Python API: `PYTHONPATH=tests python -m support.write_keywords`."""

import textwrap
import typing
from dataclasses import fields
from pathlib import Path

import blindprobe.options
from blindprobe.options.audit import AuditOptions
from blindprobe.options.base import get_value_type
from blindprobe.options.python import append_keyword_names, read_help_texts
from blindprobe.options.replay import ReplayOptions

OUTPUT_PATH = Path(blindprobe.options.__file__).with_name("keywords.py")
HEADER = '''"""The options as keywords, for editors and type checkers. Written by tests/support/write_keywords.py."""

import os
from collections.abc import Iterable
from typing import Literal, TypedDict

type Text = str | float | os.PathLike[str] | Iterable[object]  # several values are joined
'''
OBJECT_OPTIONS = ("attack", "surrogates")


def format_keyword_type(options_class, name):
    type_hint = get_value_type(options_class, name)
    if name in OBJECT_OPTIONS:
        return "object"
    if typing.get_origin(type_hint) is typing.Literal:
        return str(type_hint).removeprefix("typing.").replace("'", '"') + " | None"
    simple_types = {int: "int", float: "float", bool: "bool", Path: "str | os.PathLike[str]"}
    return simple_types.get(type_hint, "Text") + " | None"


def render_declaration(signature, options_class, inherited_names=()):
    option_names = {field.name for field in fields(AuditOptions)}
    lines = [f"class {signature}:"]
    for name, help_text in read_help_texts(options_class).items():
        if name not in inherited_names:
            docstring = textwrap.fill(append_keyword_names(help_text, option_names), 108, subsequent_indent="    ")
            lines += [f"    {name}: {format_keyword_type(options_class, name)}", f'    """{docstring}"""']
    return "\n".join(lines) + "\n"


def render_source():
    replay_declaration = render_declaration("ReplayKeywords(TypedDict, total=False)", ReplayOptions)
    audit_declaration = render_declaration(
        "AuditKeywords(ReplayKeywords, total=False)", AuditOptions, read_help_texts(ReplayOptions)
    )
    return "\n\n".join([HEADER, replay_declaration, audit_declaration])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_source(), "utf-8")
