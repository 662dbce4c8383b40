"""Ctrl-C must reach only the main process, which then stops its workers."""

import subprocess
from unittest.mock import MagicMock

from blindprobe.engine.workers.processes import WorkerProcess


def test_worker_gets_a_new_process_group_on_windows(monkeypatch):
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(subprocess, "Popen", MagicMock())
    WorkerProcess(b"", 1, {}).kill()
    assert subprocess.Popen.call_args.kwargs["creationflags"] == 0x200
