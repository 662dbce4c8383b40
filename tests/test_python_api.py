"""The Python API's help text, keyword declarations and error messages."""

import inspect
import pydoc
from dataclasses import fields

import pytest
from support import write_keywords
from support.color_models import LOW_MARGIN_RED, compute_channel_means, make_solid_images

import blindprobe
from blindprobe.options.audit import AuditOptions


def test_help_lists_every_option_with_its_default_and_description():
    parameters = inspect.signature(blindprobe.audit).parameters
    assert {field.name for field in fields(AuditOptions)} < parameters.keys()
    assert parameters["budget"].default == 2000
    assert "The query budget per image and attack." in pydoc.render_doc(blindprobe.audit)


def test_generated_keywords_module_is_up_to_date():
    assert write_keywords.OUTPUT_PATH.read_text("utf-8") == write_keywords.render_source(), write_keywords.__doc__


def test_dir_lists_the_api():
    assert {"audit", "compare", "replay", "Results", "Attack"} <= set(dir(blindprobe))
    assert all(hasattr(blindprobe, name) for name in dir(blindprobe))


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        ({"batch_size": 0}, "--batch-size must be greater than 0.*\nPython keywords: batch_size="),
        ({"eps": "min", "fail_above": 0}, "with --eps min.*\nPython keywords: .*eps="),
        ({"target": 1}, "requires --goal targeted.*\nPython keywords: .*goal="),
    ],
)
def test_usage_errors_name_the_python_keywords(options, expected_pattern):
    with pytest.raises(blindprobe.UsageError, match=expected_pattern):
        blindprobe.audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), **options)
