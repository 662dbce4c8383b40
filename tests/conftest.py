import os

import pytest

import blindprobe  # noqa: F401 - bounds the hub's timeouts, also for tests that call timm or transformers directly

# These environment variables must be set before torch is imported. Subprocesses inherit them.
os.environ["BLINDPROBE_SURROGATES"] = "none"
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["BLINDPROBE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
