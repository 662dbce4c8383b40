"""Expose the options as Python keywords, in `help()` and in error messages."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable
from dataclasses import fields

from blindprobe.errors import UsageError
from blindprobe.options.base import Options, to_flag

_FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z-]+")


def accept_options[**P, T](options_class: type[Options]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator for a function that takes the fields of `options_class` as `**options`.

    It adds them to the function's signature and docstring, and appends their keywords to each `UsageError`.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        explicit_parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ]
        option_names = {field.name for field in fields(options_class)} | {
            parameter.name for parameter in explicit_parameters
        }

        @functools.wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except UsageError as error:
                error.args = (append_keyword_names(str(error), option_names),)
                raise

        help_texts = read_help_texts(options_class)
        defaults = {field.name: field.default for field in fields(options_class)}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name]) for name in help_texts
        ]
        call_function.__signature__ = signature.replace(parameters=explicit_parameters + keywords)  # type: ignore[attr-defined]
        entries = (
            f"{name}\n{textwrap.indent(append_keyword_names(text, option_names), '    ')}"
            for name, text in help_texts.items()
        )
        call_function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options", "-------", *entries])
        return call_function

    return decorate_function


def append_keyword_names(message: str, option_names: set[str]) -> str:
    """Return `message` followed by the Python keyword of each flag that it names, such as `max_cost=`."""
    keywords = {to_flag(name): f"{name}=" for name in option_names}
    named_keywords = dict.fromkeys(keywords[token] for token in _FLAG_PATTERN.findall(message) if token in keywords)
    return f"{message}\nPython keywords: {', '.join(named_keywords)}" if named_keywords else message


def read_help_texts(options_class: type[Options]) -> dict[str, str]:
    """Return each option's docstring, parsed from the source, since Python discards attribute docstrings."""
    help_texts: dict[str, str] = {}
    for base_class in reversed(options_class.__mro__):
        if issubclass(base_class, Options) and base_class is not Options:
            (definition,) = ast.parse(inspect.getsource(base_class)).body
            assert isinstance(definition, ast.ClassDef)
            for statement, next_statement in itertools.pairwise(definition.body):
                if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
                    help_texts[ast.unparse(statement.target)] = ast.literal_eval(next_statement.value)
    return help_texts
