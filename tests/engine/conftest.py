import itertools

import pytest
from support.models import FADE

import blindprobe


@pytest.fixture
def run_audit(tmp_path):
    """Return `blindprobe.audit` with `Fade` and a budget of 20, in a new directory unless `directory_name` is set."""
    run_indices = itertools.count()

    def audit_model(model, images, directory_name=None, **options):
        directory = tmp_path / (directory_name or f"run-{next(run_indices)}")
        return blindprobe.audit(model, images, directory, **{"attack": FADE, "budget": 20} | options)

    return audit_model
