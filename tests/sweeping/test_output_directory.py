"""Validation of a sweep's output directory, and the limit on its configuration count."""

import json

import pytest
from support.models import FADE, logits, make_labeled_images

from blindprobe import UsageError
from blindprobe.options.audit import AuditOptions
from blindprobe.sweeping.configurations import build_configurations

pytestmark = pytest.mark.slow

OPTIONS = {"vary": "defence=label", "attack": FADE, "budget": 5}


@pytest.mark.parametrize(
    "contents",
    [
        {"sweep.json": b'{"cells": [], "version": "1"}'},
        {"sweep.json": b"{}", "report.html": b"notes"},
        {"sweep.json": b"{}"},
        {"sweep.json": b"[1, 2]"},
        {"sweep.json": b"\xff\x00\xfe"},
        {"sweep.csv": b"step,loss"},
    ],
)
def test_sweep_leaves_files_of_another_program_unchanged(sweep, tmp_path, contents):
    (tmp_path / "out").mkdir()
    for name, content in contents.items():
        (tmp_path / "out" / name).write_bytes(content)
    with pytest.raises(UsageError, match="other files"):
        sweep(logits, make_labeled_images(3, 3), "out", **OPTIONS)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == contents


@pytest.mark.parametrize("was_interrupted", [False, True])
def test_sweep_resumes_a_directory_without_the_signature(sweep, was_interrupted):
    first_results = sweep(logits, make_labeled_images(3, 3), "out", **OPTIONS)
    summary = json.loads((first_results.folder / "sweep.json").read_text())
    del summary["generator"]
    if was_interrupted:
        summary = {}
        (first_results.folder / "sweep.csv").unlink()
        (first_results.folder / "report.html").unlink()
    (first_results.folder / "sweep.json").write_text(json.dumps(summary))
    assert sweep(logits, make_labeled_images(3, 3), "out", **OPTIONS).table == first_results.table


def test_configuration_limit_counts_each_undefended_configuration_once():
    def make_eps_axis(eps_count):
        return "eps=" + ",".join(f"{level}/255" for level in range(1, eps_count + 1))

    other_axes = ["access=scores,top-2", "defence=none,jpeg,noise,round,label"]
    assert len(build_configurations([make_eps_axis(10), *other_axes], AuditOptions())) == 100
    with pytest.raises(UsageError, match="104 configurations"):
        build_configurations([make_eps_axis(26), "defence=jpeg,noise,round"], AuditOptions())
