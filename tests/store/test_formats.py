import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support import tints
from support.models import make_labeled_images
from support.remake_format_fixture import FIXTURES_DIRECTORY

from blindprobe import Results, audit
from blindprobe.cli.app import run_cli
from blindprobe.seeding import hash_image
from blindprobe.store.images import load_saved_image
from blindprobe.store.schema import FORMAT_VERSION
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.slow

TINTS_MODEL = "py:support.tints:model"


def build_commands(directory):
    return [
        ["report", str(directory)],
        ["compare", str(directory), str(directory)],
        ["replay", str(directory), TINTS_MODEL],
    ]


def strip_messages(rows):
    """Return `rows` without `stop_reason`, whose wording differs between versions. `reason_code` is kept."""
    return [replace(row, stop_reason="") for row in rows]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_opens(tmp_path, capsys, version):
    directory = shutil.copytree(FIXTURES_DIRECTORY / f"v{version}", tmp_path / "run")
    outputs = []
    for arguments in build_commands(directory):
        assert run_cli([*arguments, "--json"]) == 0
        outputs.append(json.loads(capsys.readouterr().out))
    report, (comparison,), replay_summary = outputs
    assert report["metrics"]["success_rate"] == comparison["metrics"]["success_rate"]["before"] == 0.5
    assert replay_summary["still_fooling"] == (directory / "report.html").read_text("utf-8").count("<article") == 3


def test_newer_format_version_is_rejected(tmp_path, capsys):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "v1", tmp_path / "run")
    with closing(sqlite3.connect(directory / "run.db")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    for arguments in build_commands(directory):
        assert run_cli(arguments) == 2
        assert "upgrade blindprobe" in capsys.readouterr().err


def test_directory_without_database_is_rejected(tmp_path, capsys):
    for arguments in build_commands(tmp_path):
        assert run_cli(arguments) == 2
        assert "not a run directory" in capsys.readouterr().err


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_resumes_with_same_rows(tmp_path, monkeypatch, version):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(FIXTURES_DIRECTORY / f"v{version}", tmp_path / "run")
    original_run = Results.load(directory)
    images = tints.save_dataset(Path("photos"), (tints.SMALL_MARGIN, tints.LARGE_MARGIN))
    resumed_run = audit(TINTS_MODEL, images, directory, attack="square", access="scores", budget=100)
    assert strip_messages(resumed_run.rows) == strip_messages(original_run.rows)
    assert resumed_run.record.threat == original_run.record.threat
    assert resumed_run.sent <= original_run.sent + 16


def test_reading_old_format_does_not_modify_database(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "v1", tmp_path / "run")
    assert run_cli(["report", str(directory)]) == 0
    assert (directory / "run.db").read_bytes() == (FIXTURES_DIRECTORY / "v1/run.db").read_bytes()


def test_interrupted_format_1_service_run_replays_journaled_responses(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "v1-stopped-service", tmp_path / "run")
    with closing(sqlite3.connect(directory / "run.db")) as database:
        journaled_digests = {digest for (digest,) in database.execute("SELECT digest FROM replies")}
    images, service = make_labeled_images(2, 40, 40), ToyVictim(is_remote=True, batch_size=1)
    resumed_run = audit(service, images, directory, attack="square", budget=40)
    assert resumed_run.rows == audit(ToyVictim(is_remote=True), images, attack="square", budget=40).rows
    saved_examples = [load_saved_image(directory, row.file) for row in resumed_run.metrics.breaks]
    assert len(journaled_digests) > 40
    # Only clean-image checks and probes may repeat a journalled image.
    assert journaled_digests & service.digest_counts.keys() <= set(map(hash_image, [*images[0], *saved_examples]))
