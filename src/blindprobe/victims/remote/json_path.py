"""JMESPath queries that also search JSON-encoded strings, and distinguish a null value from a missing key."""

import json
import re
import shlex
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.visitor import TreeInterpreter

from blindprobe.errors import UsageError

# Matches a list projection such as tags[].name.
_FIELD_PROJECTION = re.compile(r'(?P<items>[^|(){}]*\[\*?\])(\.[\w"]+)+')


class JsonPath:
    """A compiled JMESPath `expression`, and the `option` that supplied it, for error messages."""

    def __init__(self, option: str, expression: str) -> None:
        self.expression = expression
        self.description = f"{option} {shlex.quote(expression)}"
        try:
            self._compiled_path = jmespath.compile(expression)
        except JMESPathError as error:
            raise UsageError(f"{self.description} is not a JMESPath expression: {error}") from None
        projection_match = _FIELD_PROJECTION.fullmatch(expression)
        self._items_path = jmespath.compile(projection_match["items"]) if projection_match else None

    def find_value(self, document: Any) -> Any:
        """Return the value at this path in `document`, or None for a null. Raise `LookupError` if it is missing."""
        try:
            return self._search_document(document)
        except LookupError:
            return self._search_document(decode_json_strings_recursively(document))

    def _search_document(self, document: Any) -> Any:
        interpreter = _NullTrackingInterpreter()
        result = interpreter.visit(self._compiled_path.parsed, document)
        # JMESPath skips items that lack the field, so a mistyped field name would otherwise give an empty list.
        has_skipped_items = (
            result is not None and self._items_path and len(result) != len(self._items_path.search(document))
        )
        if result is not None and not has_skipped_items:
            return result
        if interpreter.has_visited_null and not result:
            return None
        raise LookupError(self.description)


class _NullTrackingInterpreter(TreeInterpreter):
    has_visited_null = False

    def visit_field(self, node: Any, value: Any) -> Any:
        result = super().visit_field(node, value)
        if result is None and isinstance(value, dict) and node["value"] in value:
            self.has_visited_null = True
        return result

    def visit_index(self, node: Any, value: Any) -> Any:
        result = super().visit_index(node, value)
        if result is None and isinstance(value, list) and -len(value) <= node["value"] < len(value):
            self.has_visited_null = True
        return result


def decode_json_string(value: Any) -> Any:
    """Decode a string that contains JSON, repeatedly if it was encoded more than once. Return other values as is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"', "null")):
        try:
            value = json.loads(value)
        except ValueError:
            break
    return value


def decode_json_strings_recursively(value: Any) -> Any:
    value = decode_json_string(value)
    if isinstance(value, dict):
        return {key: decode_json_strings_recursively(item) for key, item in value.items()}
    if isinstance(value, list):
        return [decode_json_strings_recursively(item) for item in value]
    return value


def quote_key(key: str) -> str:
    """Return `key` as a JMESPath identifier."""
    return key if key.isascii() and key.isidentifier() else json.dumps(key)
