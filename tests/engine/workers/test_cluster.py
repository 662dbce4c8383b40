import ipaddress
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from support import distributed
from support.distributed import IMAGES, PREPROCESSING_OPTIONS, read_run_contents

from blindprobe.engine.workers.cluster import ActorConnection, configure_loopback_ray
from blindprobe.options.base import to_flag

pytestmark = pytest.mark.ray

# The attack's file is on no worker's import path. Each search records its Ray node in a marker file.
ATTACK_SOURCE = """
from pathlib import Path
from worker_killing import WorkerKillingAttack

class NodeRecordingAttack(WorkerKillingAttack):
    def search(self, problem, rng):
        import sys
        if "ray" in sys.modules:
            Path(self.kill_marker_path).with_name(
                "node-" + sys.modules["ray"].get_runtime_context().get_node_id()
            ).touch()
        return super().search(problem, rng)
"""


@pytest.fixture
def start_audit(tmp_path):
    distributed.save_model(tmp_path / "model.onnx")
    np.savez(tmp_path / "images.npz", images=IMAGES)
    (tmp_path / "attacks").mkdir()
    (tmp_path / "attacks" / "attack.py").write_text(ATTACK_SOURCE)
    shutil.copy(distributed.__file__, tmp_path / "attacks" / "worker_killing.py")
    options = PREPROCESSING_OPTIONS | {
        "attack": f"py:attacks/attack.py:NodeRecordingAttack:kill_marker_path={tmp_path / 'kill-marker'}",
        "eps": "16/255",
        "budget": "60",
    }

    def start_process(output_directory, *arguments, stderr=None, **environment):
        command = [
            sys.executable,
            "-m",
            "blindprobe",
            "audit",
            "model.onnx",
            "images.npz",
            "--out",
            output_directory,
            *arguments,
        ]
        command += [argument for name, value in options.items() for argument in (to_flag(name), value)]
        return psutil.Popen(command, cwd=tmp_path, env=os.environ | environment, stderr=stderr, text=True)

    assert start_process("single-process").wait() == 0
    assert {row["status"] for row, _ in read_run_contents(tmp_path / "single-process")} == {"broken", "held"}
    return start_process


def collect_ip_addresses(process):
    """Return the local and remote IP addresses of the connections of `process` and its descendants."""
    addresses = set()
    with suppress(psutil.Error):
        for tree_process in [process, *process.children(recursive=True)]:
            for connection in tree_process.net_connections():
                addresses |= {endpoint.ip for endpoint in (connection.laddr, connection.raddr) if endpoint}
    return {getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, addresses)}


@contextmanager
def run_ray_nodes(monkeypatch, *arguments):
    """Start a Ray cluster on loopback, and yield the process that owns its nodes and the cluster's address."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    script_path = distributed.__file__.replace("distributed.py", "ray_nodes.py")
    with psutil.Popen(
        [sys.executable, "-P", script_path, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster_process:
        address = next(line for line in cluster_process.stdout if line.startswith("127.0.0.1:")).strip()
        assert {address.is_loopback for address in collect_ip_addresses(cluster_process)} == {True}
        yield cluster_process, address


def test_audit_waits_for_a_cluster_without_workers(start_audit, tmp_path, monkeypatch):
    with run_ray_nodes(monkeypatch, "delayed") as (cluster_process, address):
        audit_process = start_audit(
            "scaled-up", "--ray", address, stderr=subprocess.PIPE, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        assert any("has no node with a CPU for workers yet" in line for line in audit_process.stderr)
        print("add node", file=cluster_process.stdin, flush=True)
        audit_process.communicate()
        assert audit_process.returncode == 0
    assert read_run_contents(tmp_path / "scaled-up") == read_run_contents(tmp_path / "single-process")


@pytest.mark.parametrize("error_name", ["OutOfMemoryError", "NodeDiedError"])
def test_actor_connection_raises_eof_when_ray_kills_the_worker(monkeypatch, error_name):
    """The pool replaces a worker whose connection raises `EOFError`. Any other error aborts the run."""
    with configure_loopback_ray():
        import ray
    monkeypatch.setattr(ray, "get", Mock(side_effect=getattr(ray.exceptions, error_name)("the node is low on memory")))
    with pytest.raises(EOFError):
        ActorConnection(Mock(), b"").receive()


def test_two_node_cluster_gives_identical_rows_after_a_worker_is_killed(start_audit, tmp_path, monkeypatch):
    with run_ray_nodes(monkeypatch) as (_, address):
        (tmp_path / "kill-marker").touch()
        assert start_audit("distributed", "--ray", address, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0").wait() == 0
    assert not (tmp_path / "kill-marker").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert read_run_contents(tmp_path / "distributed") == read_run_contents(tmp_path / "single-process")


def test_local_cluster_uses_only_loopback_addresses(start_audit, tmp_path):
    process, observed_addresses = start_audit("local", "--ray", "local"), set()
    while True:
        observed_addresses |= collect_ip_addresses(process)
        with suppress(psutil.TimeoutExpired):
            assert process.wait(0.2) == 0
            break
    assert {address.is_loopback for address in observed_addresses} == {True}
    assert read_run_contents(tmp_path / "local") == read_run_contents(tmp_path / "single-process")
