"""Validation and coercion of option values."""

import math
from pathlib import Path

import pytest

from blindprobe.errors import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.options.python import append_keyword_names


@pytest.mark.parametrize(
    ("values", "expected_flag"),
    [
        ({"budget": 0}, "--budget"),
        ({"max_queries": -1}, "--max-queries"),
        ({"fail_above": 1.01}, "--fail-above"),
        ({"bit_depth": 17}, "--bit-depth"),
        ({"min_score": math.nan}, "--min-score"),
        ({"price": math.inf}, "--price"),
    ],
)
def test_out_of_range_value_is_rejected_with_its_flag_and_value(values, expected_flag):
    (value,) = values.values()
    with pytest.raises(UsageError, match=rf"^{expected_flag} must .*, got {value}$"):
        AuditOptions(**values)


def test_inclusive_bounds_are_accepted():
    options = AuditOptions(max_queries=0, fail_above=0, min_robust_accuracy=1, bit_depth=16)
    assert options.has_gate


@pytest.mark.parametrize(
    ("name", "value", "expected_value"),
    [
        ("attack", "square", ("square",)),
        ("budget", 1e3, 1000),
        ("budget", None, 2000),
        ("classes", ["cat, tabby", "dog"], '["cat, tabby", "dog"]'),
        ("eps", 0.5, "0.5"),
        ("mean", (0.5, 0.4, 0.3), "0.5,0.4,0.3"),
        ("size", (32, 48), "32x48"),
        ("starts", "images", Path("images")),
        ("threshold", {"cat": 0.5, "dog": 0.7}, "cat=0.5,dog=0.7"),
    ],
)
def test_from_python_coerces_the_value_to_the_field_type(name, value, expected_value):
    assert getattr(AuditOptions.from_python({name: value}), name) == expected_value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epsilon", 0.1),
        ("budget", 1.5),
        ("yes", "no"),
        ("layout", "chw"),
        ("target", ["cat", "dog"]),
        ("classes", {"cat", "dog"}),
    ],
)
def test_from_python_rejects_an_unknown_lossy_or_ambiguous_value(name, value):
    with pytest.raises(UsageError, match=name):
        AuditOptions.from_python({name: value})


def test_malformed_header_is_rejected_without_echoing_its_value():
    with pytest.raises(UsageError, match="--header") as exception_info:
        AuditOptions(header=("example-secret",))
    assert "example-secret" not in str(exception_info.value)


def test_repr_excludes_options_that_may_contain_secrets():
    assert "example-secret" not in repr(AuditOptions(header=("X-Key: example-secret",), client_secret="example-secret"))


@pytest.mark.parametrize(
    ("message", "expected_suffix"),
    [
        ("--max-cost requires --price; pass --price.", "\nPython keywords: max_cost=, price="),
        ("--price-list and file--price are not options", ""),
    ],
)
def test_append_keyword_names_lists_each_known_flag_once(message, expected_suffix):
    assert append_keyword_names(message, {"max_cost", "price"}) == message + expected_suffix
