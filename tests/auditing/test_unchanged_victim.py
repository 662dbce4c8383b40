"""`held` requires a victim that is unchanged, both during a run and when the run is resumed."""

import itertools

import numpy as np
import pytest
from scipy.special import expit
from support.models import RecordingModel, get_statuses

from blindprobe import UsageError
from blindprobe.engine.accounting import PROBE_BUDGET
from blindprobe.store.reason_code import ReasonCode

pytestmark = pytest.mark.slow

IMAGES = [np.full((8, 8, 3), level, np.uint8) for level in (100, 160)]


def compute_scores(pixels, boundary_level=128, texture_weight=0):
    probability = float(expit((pixels.mean() + texture_weight * pixels.std() - boundary_level) / 15))
    return {"light": probability, "dark": 1 - probability}


def compute_label(pixels, boundary_level=128):
    return "light" if pixels.mean() > boundary_level else "dark"


def to_batch_function(compute_response):
    return lambda images: list(map(compute_response, images))


@pytest.mark.parametrize("noise_std", [0, 0.3])
def test_score_drift_during_search_leaves_row_undecided(run_audit, noise_std):
    call_indices, rng = itertools.count(), np.random.default_rng(0)

    def compute_response(pixels):
        return compute_scores(pixels, (128 if next(call_indices) < 70 else 122) + rng.normal(0, noise_std))

    results = run_audit(to_batch_function(compute_response), IMAGES[:1], budget=150, fail_above=0)
    assert [row.reason_code for row in results.rows] == [ReasonCode.SCORE_DRIFT]
    assert results.exit_status == 3


@pytest.mark.parametrize("seed", range(5))
def test_score_noise_is_not_reported_as_drift(run_audit, seed):
    rng = np.random.default_rng(seed)
    victim = to_batch_function(lambda pixels: compute_scores(pixels, 128 + rng.normal(0, 1)))
    assert get_statuses(run_audit(victim, IMAGES, budget=30)) == ["held", "held"]


@pytest.mark.parametrize("budget", [3, 60])
def test_unsaturated_scores_must_change_during_search(run_audit, budget):
    victim = to_batch_function(lambda pixels: [{"label": compute_label(pixels), "score": 0.8}])
    assert {row.reason_code for row in run_audit(victim, IMAGES, budget=budget).rows} == {ReasonCode.CONSTANT_SCORES}
    assert get_statuses(run_audit(victim, IMAGES, budget=budget, scores="labels")) == ["held", "held"]


def test_resume_detects_changed_service_from_best_candidate(run_audit, start_service):
    """Simulate the removal of a denoiser: only the scores of perturbed images change."""
    clean_levels, boundary_shift = {100.0, 160.0}, 0

    def compute_response(pixels):
        return compute_scores(pixels, 128 if pixels.mean() in clean_levels else 128 - boundary_shift)

    url = start_service(compute_response)
    assert run_audit(url, IMAGES, "run", budget=30, fail_above=0).exit_status == 0
    boundary_shift = 1
    with pytest.raises(UsageError, match="another model"):
        run_audit(url, IMAGES, "run", budget=30, fail_above=0)


@pytest.mark.parametrize("compute_response", [compute_scores, compute_label])
def test_unchanged_service_passes_gate_on_resume_within_probe_budget(run_audit, start_service, compute_response):
    url = start_service(compute_response)
    first_run = run_audit(url, IMAGES, "run", budget=120, fail_above=0)
    resumed_run = run_audit(url, IMAGES, "run", budget=120, fail_above=0)
    assert (first_run.exit_status, resumed_run.exit_status, resumed_run.rows) == (0, 0, first_run.rows)
    assert resumed_run.sent - first_run.sent <= PROBE_BUDGET


def test_service_without_boundary_pair_keeps_rows_but_passes_no_gate(run_audit, start_service):
    url = start_service(compute_label)
    first_run = run_audit(url, IMAGES, "run", budget=4, fail_above=0)
    resumed_run = run_audit(url, IMAGES, "run", budget=4, fail_above=0)
    assert (first_run.exit_status, resumed_run.exit_status, resumed_run.rows) == (0, 3, first_run.rows)
    assert run_audit(url, IMAGES, "run", budget=4).exit_status == 0


def test_function_without_boundary_pair_is_attacked_again_under_gate(run_audit):
    assert run_audit(to_batch_function(compute_label), IMAGES, "run", budget=4, fail_above=0).exit_status == 0
    redeployed_model = RecordingModel(to_batch_function(lambda pixels: compute_label(pixels, 104)))
    assert get_statuses(run_audit(redeployed_model, IMAGES, "run", budget=4)) == ["held", "held"]
    assert get_statuses(run_audit(redeployed_model, IMAGES, "run", budget=4, fail_above=0)) == ["broken", "held"]


@pytest.mark.parametrize("content", ["", "1", None], ids=["empty", "truncated", "missing"])
def test_corrupt_counter_file_does_not_reset_query_cap(run_audit, start_service, content):
    url = start_service(compute_scores)
    first_run = run_audit(url, IMAGES, "run", budget=40, max_queries=70)
    counter_path = first_run.folder / "sent.txt"
    counter_path.unlink() if content is None else counter_path.write_text(content)
    resumed_run = run_audit(url, IMAGES, "run", budget=40, max_queries=70)
    assert (first_run.record.has_reached_cap, resumed_run.record.has_reached_cap, get_statuses(resumed_run)) == (
        True,
        True,
        ["held"],
    )
    assert first_run.sent <= resumed_run.sent <= 70
