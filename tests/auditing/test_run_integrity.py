"""No gate passes without evidence, and results survive resumption, signals and I/O failures."""

import errno
import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.color_models import (
    HIGH_MARGIN_BLUE,
    HIGH_MARGIN_GREEN,
    HIGH_MARGIN_RED,
    LOW_MARGIN_RED,
    SwitchingModel,
    compute_channel_means,
    make_batch_model,
    make_solid_images,
    predict_top_channel,
    rank_channels,
)
from support.models import RecordingModel, get_statuses, load_saved_image

from blindprobe import BlindprobeError, Results, UsageError

pytestmark = pytest.mark.slow


def test_constant_prediction_passes_no_gate_on_imbalanced_labels(run_audit):
    images = make_solid_images(*[(160 + offset, 100, 60) for offset in range(20)]), ["red"] * 17 + ["green"] * 3
    results = run_audit(
        make_batch_model(lambda image: rank_channels(image)[:2]),
        images,
        budget=10,
        fail_above=0,
        min_robust_accuracy=0.8,
    )
    assert (results.exit_status, results.verdict.startswith("Undecided")) == (3, True)


class BiasedClassifier:
    """A hard-label victim that adds `bias` 8-bit levels to the green channel's mean."""

    def __init__(self, bias):
        self.bias = bias

    def __call__(self, images):
        return (compute_channel_means(images) + np.array([0, self.bias, 0])).argmax(axis=1)


@pytest.mark.parametrize("attack", ["auto", "square"])
@pytest.mark.parametrize(
    "make_victim",
    [BiasedClassifier, lambda bias: RecordingModel(lambda images: np.eye(3)[BiasedClassifier(bias)(images)])],
)
def test_different_victim_with_same_clean_predictions_passes_no_gate(run_audit, make_victim, attack):
    options = {"fail_above": 0, "attack": attack if make_victim is not BiasedClassifier else "auto", "budget": 60}
    run_audit(make_victim(0), make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN), "run", **options)
    try:
        assert (
            run_audit(
                make_victim(55), make_solid_images(HIGH_MARGIN_RED, HIGH_MARGIN_GREEN), "run", **options
            ).exit_status
            != 0
        )
    except UsageError as error:
        assert "another model" in str(error)


def test_unchanged_victim_reuses_rows_with_notice(run_audit):
    model = RecordingModel(BiasedClassifier(0))
    first_run = run_audit(
        model, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED, HIGH_MARGIN_BLUE), "run", budget=200
    )
    resumed_run = run_audit(
        model, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED, HIGH_MARGIN_BLUE), "run", budget=200, fail_above=0.5
    )
    assert (resumed_run.rows, resumed_run.exit_status) == (first_run.rows, 0)
    assert resumed_run.sent <= first_run.sent + 16
    assert any("Reusing 3 finished rows" in notice for notice in resumed_run.record.notices)


def test_resume_rejects_different_stochastic_victim(run_audit):
    rng = np.random.default_rng(0)

    def make_stochastic_victim(bias):
        return RecordingModel(
            lambda images: compute_channel_means(images) + np.array([0, bias, 0]) + rng.normal(size=(len(images), 3))
        )

    first_run = run_audit(make_stochastic_victim(0), make_solid_images(HIGH_MARGIN_RED), "run")
    assert run_audit(make_stochastic_victim(0), make_solid_images(HIGH_MARGIN_RED), "run").rows == first_run.rows
    with pytest.raises(UsageError, match="another model"):
        run_audit(make_stochastic_victim(50), make_solid_images(HIGH_MARGIN_RED), "run")


@pytest.mark.parametrize(
    "corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"other")], ids=["deleted", "modified"]
)
def test_broken_row_requires_intact_adversarial_file(run_audit, corrupt_file):
    first_run = run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), "run")
    corrupt_file(first_run.folder / first_run.rows[0].file)
    assert get_statuses(Results.load(first_run.folder)) == ["error", "held"]
    assert (
        run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED, HIGH_MARGIN_RED), "run").rows
        == first_run.rows
    )


@pytest.mark.parametrize("outage_range", [range(40, 42), range(150, 10**6)], ids=["transient", "permanent"])
def test_victim_failure_keeps_minimal_perturbation_found(run_audit, outage_range):
    def predict_with_outage(images):
        if model.image_count in outage_range:
            raise OSError("model storage is unavailable")
        return compute_channel_means(images)

    model = RecordingModel(predict_with_outage)
    results = run_audit(model, make_solid_images((150, 120, 60)), eps="min", budget=400, batch_size=1)
    assert get_statuses(results) == ["broken"]
    assert compute_channel_means(load_saved_image(results, results.rows[0].file)).argmax() != 0


def test_sigterm_interrupts_run_and_writes_report(run_audit):
    def raise_sigterm(image):
        signal.raise_signal(signal.SIGTERM)
        model.remaining_count = np.inf
        return predict_top_channel(image)

    model = SwitchingModel(30, predict_top_channel, raise_sigterm)
    results = run_audit(make_batch_model(model), make_solid_images(HIGH_MARGIN_RED), budget=5000)
    assert (results.record.stopped, (results.folder / "report.html").exists()) == ("interrupted", True)


def test_full_disk_stops_run_without_error_rows(run_audit, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_on_adversarial_file(path, content):
        if "adversarial" in path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_adversarial_file)
    results = run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), "run")
    assert (results.rows, results.exit_status, "No space" in results.record.stopped) == ([], 3, True)
    monkeypatch.undo()
    assert get_statuses(run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), "run")) == ["broken"]


def corrupt_pages(path):
    content = path.read_bytes()
    path.write_bytes(content[:4096] + b"\xff" * (len(content) - 4096))


def corrupt_rows(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE results SET row = '{'")


@pytest.mark.parametrize("corrupt_database", [corrupt_pages, corrupt_rows, lambda path: path.write_bytes(b"x" * 5000)])
def test_corrupt_database_raises_blindprobe_error(run_audit, corrupt_database):
    directory = run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), "run").folder
    corrupt_database(directory / "run.db")
    for open_run in (
        lambda: Results.load(directory),
        lambda: run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), "run"),
    ):
        with pytest.raises(BlindprobeError, match=r"corrupt|cannot open"):
            open_run()


@pytest.mark.parametrize("user_version", [0, 1, 7])
def test_database_of_another_program_is_not_modified(run_audit, tmp_path, user_version):
    (tmp_path / "other-program").mkdir()
    with closing(sqlite3.connect(tmp_path / "other-program/run.db")) as database:
        database.executescript(f"CREATE TABLE results (a); PRAGMA user_version = {user_version}")
    original_files = {path: path.read_bytes() for path in (tmp_path / "other-program").iterdir()}
    with pytest.raises(UsageError, match="another program"):
        run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), "other-program")
    assert {path: path.read_bytes() for path in (tmp_path / "other-program").iterdir()} == original_files


def run_audit_subprocess(directory, model_source, *options):
    """Run `blindprobe audit` in `directory` on `model_source`, Python source code that defines `predict`."""
    (directory / "model.py").write_text(model_source)
    np.savez(directory / "images.npz", images=make_solid_images(LOW_MARGIN_RED))
    command = [sys.executable, "-m", "blindprobe", "audit", "py:model.py:predict", "images.npz", "--out=run", *options]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_model_output_is_redirected_from_json_stdout(tmp_path):
    model_source = (
        "import os, sys\nprint('loading')\n"
        "def predict(images):\n"
        "    os.write(1, b'native\\n'); print('python'); print('original', file=sys.__stdout__)\n"
        "    return images.mean(axis=(1, 2))\n"
    )
    process = run_audit_subprocess(tmp_path, model_source, "--json")
    assert json.loads(process.stdout)["metrics"]["success_rate"] == 1
    assert all(word in process.stderr for word in ("loading", "native", "python", "original", "multiclass"))


def test_stderr_ends_with_model_output_and_has_no_leak_report(tmp_path):
    model_source = (
        "import atexit, sys, timm\n"
        "atexit.register(print, 'closing', file=sys.stderr)\n"
        "def predict(images):\n"
        "    return images.mean(axis=(1, 2))\n"
    )
    process = run_audit_subprocess(tmp_path, model_source)
    assert process.stderr.endswith("closing\n")


def test_empty_surrogate_list_disables_surrogates(run_audit, monkeypatch):
    monkeypatch.setenv("BLINDPROBE_SURROGATES", "py:absent.py:net")
    assert run_audit(compute_channel_means, make_solid_images(LOW_MARGIN_RED), surrogates=[]).record.surrogates == []
