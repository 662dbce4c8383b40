import json
from dataclasses import replace

import numpy as np
import pytest
from support import tints

import blindprobe
from blindprobe import replay
from blindprobe.cli.app import run_cli
from blindprobe.errors import UsageError
from blindprobe.store.images import load_saved_image
from blindprobe.victims.factory import open_victim

pytestmark = pytest.mark.slow

TINTS_VICTIM = "py:support.tints:model"


def audit_tints(tmp_path, margins=(tints.SMALL_MARGIN, tints.SMALL_MARGIN, tints.LARGE_MARGIN), **options):
    image_directory = tints.save_dataset(tmp_path / "photos", margins)
    return blindprobe.audit(
        tints.model, image_directory, tmp_path / "run", attack="square", budget=150, access="scores", **options
    )


@pytest.fixture
def audit_results(tmp_path):
    results = audit_tints(tmp_path)
    assert (results.metrics.broken_count, results.metrics.held_count) == (6, 3)
    return results


def make_patched_victim(results, probability=1.0):
    """Return a victim that, with `probability`, replaces each saved adversarial example by its clean image."""
    rng = np.random.default_rng(0)
    clean_images = {
        load_saved_image(results.folder, row.file).tobytes(): load_saved_image(results.folder, row.clean_file)
        for row in results.metrics.breaks
    }
    return lambda images: tints.model(
        np.stack(
            [clean_images.get(image.tobytes(), image) if rng.random() < probability else image for image in images]
        )
    )


def test_replay_on_audited_victim_reproduces_statuses_and_counts_queries(audit_results):
    queried_images = []
    original_files = {path: path.read_bytes() for path in audit_results.folder.rglob("*.*")}
    replay_results = replay(
        audit_results, lambda images: queried_images.extend(images) or tints.model(images), fail_above=0.5
    )
    assert [row.status for row in replay_results.rows] == [row.status for row in audit_results.rows]
    assert (replay_results.exit_status, replay_results.sent) == (1, len(queried_images))
    assert {path: path.read_bytes() for path in audit_results.folder.rglob("*.*")} == original_files


def test_replay_on_patched_victim_passes_with_warning(audit_results):
    replay_results = replay(
        audit_results.folder, make_patched_victim(audit_results), fail_above=0, min_robust_accuracy=1
    )
    assert replay_results.exit_status == 0
    assert replay_results.verdict.startswith("Replay: 0 of 6 saved files")
    assert "weaker than passing a new audit" in replay_results.verdict


@pytest.mark.parametrize(
    "options",
    [
        {"goal": "targeted"},
        {"goal": "evict:1"},
        {"goal": "below:0.35"},
        {"pixels": "jpeg:90"},
        {"eps": "min"},
        {"size": 12},
    ],
    ids=str,
)
def test_replay_uses_threat_model_of_audit(tmp_path, options):
    audit_results = audit_tints(tmp_path, [tints.SMALL_MARGIN], **options)
    assert len(replay(audit_results, tints.model).still_fooling) == audit_results.metrics.broken_count > 0


def test_replay_on_stochastic_victim_repeats_25_times_and_reports_unstable(audit_results):
    replay_results = replay(audit_results, make_patched_victim(audit_results, probability=0.6), fail_above=0.5)
    assert {(row.status, row.queries) for row in replay_results.rows if row.file} == {("unstable", 25)}
    assert replay_results.exit_status == 1


def test_replay_on_victim_that_misclassifies_all_images_passes_no_gate(audit_results):
    replay_results = replay(audit_results, lambda images: tints.model(np.roll(images, 1, axis=-1)), fail_above=0.5)
    assert replay_results.exit_status == 3
    assert "misclassifies 9 clean images" in replay_results.verdict


def test_replay_with_missing_file_passes_no_gate(audit_results):
    patched_victim = make_patched_victim(audit_results)
    (audit_results.folder / audit_results.metrics.breaks[0].file).unlink()
    replay_results = replay(audit_results, patched_victim, fail_above=0)
    assert replay_results.exit_status == 3
    assert "0 of 5 saved files (of 6 in total)" in replay_results.verdict


def test_replay_without_adversarial_files_sends_nothing_and_passes_no_gate(tmp_path):
    audit_results = audit_tints(tmp_path, [tints.LARGE_MARGIN])
    assert replay(audit_results, pytest.fail).exit_status == 0
    assert replay(audit_results, pytest.fail, fail_above=0.5).exit_status == 3


def test_replay_respects_query_cap(audit_results):
    replay_results = replay(audit_results, make_patched_victim(audit_results), max_queries=15, fail_above=0)
    assert 0 < replay_results.sent <= 15
    assert replay_results.exit_status == 3


def test_replay_on_paid_victim_requires_consent(audit_results, monkeypatch):
    def open_paid_victim(*arguments, **options):
        victim = open_victim(*arguments, **options)
        victim.info = replace(victim.info, is_paid=True)
        return victim

    monkeypatch.setattr("blindprobe.auditing.replay.open_victim", open_paid_victim)
    with pytest.raises(UsageError, match="yes="):
        replay(audit_results, pytest.fail)
    assert len(replay(audit_results, tints.model, yes=True).still_fooling) == 6


def test_replay_command_prints_json(audit_results, capsys):
    assert run_cli(["replay", str(audit_results.folder), TINTS_VICTIM, "--fail-above", "0", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["still_fooling"] == 6


def test_replay_of_float_files_requires_float_victim(tmp_path):
    import torch

    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    preprocessing_options = {
        "size": 8,
        "input_range": "0,255",
        "mean": "128",
        "std": "16",
        "layout": "nchw",
        "scores": "logits",
    }
    images = np.stack([tints.make_tinted_image(channel, tints.SMALL_MARGIN) for channel in range(3)])
    audit_results = blindprobe.audit(
        module, images, tmp_path, attack="square", pixels="float", budget=150, **preprocessing_options
    )
    assert [row.file[-4:] for row in replay(audit_results, module, **preprocessing_options).still_fooling] == [
        ".npy"
    ] * 3
    with pytest.raises(UsageError, match="float"):
        replay(audit_results, tints.model)
