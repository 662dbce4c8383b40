import json
import os
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
import safetensors.torch
import timm
import transformers
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook
from support.victim_helpers import make_noise, open_test_victim, query_scores

from blindprobe import UsageError
from blindprobe.hub import MAX_TIMEOUT_SECONDS
from blindprobe.victims.local.pretrained import _get_latest_commit

pytestmark = pytest.mark.slow

COMMIT_HASH = "a" * 40
REQUEST_ERRORS = {
    "overflow": OverflowError("timeout is too large"),
    "proxy": httpx2.ProxyError("tunnel refused"),
    "connection": httpx2.ConnectError("connection refused"),
    "decoding": httpx2.DecodingError("invalid gzip"),
}


def run_script(script, timeout):
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(timeout), "HF_HUB_DOWNLOAD_TIMEOUT": str(timeout)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()


@pytest.mark.parametrize("modules", ["blindprobe, huggingface_hub.constants", "huggingface_hub.constants, blindprobe"])
@pytest.mark.parametrize(("timeout", "expected_timeout"), [(1_500_000_000, MAX_TIMEOUT_SECONDS), (7, 7)])
def test_timeouts_are_bounded_in_either_import_order_and_for_child_processes(modules, timeout, expected_timeout):
    script = f"""
import os, {modules}
for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    print(getattr(huggingface_hub.constants, name), os.environ[name])
"""
    assert run_script(script, timeout) == [str(expected_timeout)] * 4


@pytest.mark.parametrize("timeout", [1_500_000_000, "malformed"])
def test_importing_the_package_does_not_import_the_hub_client(timeout):
    assert run_script("import sys, blindprobe; print('huggingface_hub' in sys.modules)", timeout) == ["False"]


@pytest.fixture(params=REQUEST_ERRORS)
def snapshot_directory(request, tmp_path, monkeypatch):
    """The cached snapshot of `owner/model`, with a Hub client that raises an error on every request."""

    def raise_request_error(_):
        raise REQUEST_ERRORS[request.param]

    repository_directory = tmp_path / "hub" / "models--owner--model"
    (repository_directory / "refs").mkdir(parents=True)
    (repository_directory / "refs" / "main").write_text(COMMIT_HASH)
    (repository_directory / "snapshots" / COMMIT_HASH).mkdir(parents=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository_directory.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    transport, hooks = httpx2.MockTransport(raise_request_error), {"request": [hf_request_event_hook]}
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport, event_hooks=hooks))
    yield repository_directory / "snapshots" / COMMIT_HASH
    huggingface_hub.set_client_factory(default_client_factory)
    assert not huggingface_hub.constants.HF_HUB_OFFLINE


def test_cached_timm_model_opens_when_requests_fail(snapshot_directory):
    model = timm.create_model("test_resnet", num_classes=3)
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": model.pretrained_cfg}
    (snapshot_directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), snapshot_directory / "model.safetensors")
    victim = open_test_victim("timm:hf-hub:owner/model", in_torch=True)
    assert victim.runtime.module.model.fc.weight.equal(model.fc.weight)
    assert _get_latest_commit("owner/model") == COMMIT_HASH


def test_cached_transformers_model_opens_when_requests_fail(snapshot_directory):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(snapshot_directory)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(snapshot_directory)
    assert query_scores(open_test_victim("hf:owner/model", in_torch=True), make_noise(1, 32, 32, 3)).shape == (1, 3)


@pytest.mark.parametrize("description", ["hf:owner/absent", "timm:hf-hub:owner/absent"])
def test_uncached_model_is_a_usage_error_when_requests_fail(snapshot_directory, description):
    with pytest.raises(UsageError, match=f"cannot load {description}"):
        open_test_victim(description, in_torch=True)
    assert _get_latest_commit("owner/absent") is None
