import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import FADE, LARGE_MARGIN, SMALL_MARGIN, make_image, write_dataset

from blindprobe.cli.app import run_cli


@pytest.fixture
def audit_arguments(tmp_path, monkeypatch):
    """Return a function that builds the arguments of an audit of one vulnerable and one robust image."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "set", {"easy.png": make_image(0, SMALL_MARGIN), "hard.png": make_image(1, LARGE_MARGIN)})

    def build_arguments(*options, model="py:support.models:logits", images="set/set.csv", output_directory="run"):
        default_options = {"--attack": FADE, "--budget": "20"}
        default_arguments = [
            argument for name, value in default_options.items() if name not in options for argument in (name, value)
        ]
        return ["audit", model, images, "--out", output_directory, *default_arguments, *options]

    return build_arguments


@pytest.fixture
def run_command(capsys):
    """Return a function that runs the command in this process, and returns (exit status, stdout, stderr)."""
    return lambda arguments: (run_cli(arguments), *capsys.readouterr())


@pytest.fixture
def run_process():
    """Return a function that runs the command in a subprocess, with additional environment variables."""

    def run_subprocess(arguments, stderr=subprocess.PIPE, **environment_variables):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment_variables
        arguments = [sys.executable, "-m", "blindprobe", *arguments]
        return subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, stderr=stderr, timeout=120)

    return run_subprocess
