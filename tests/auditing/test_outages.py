"""No gate passes on responses that an outage, a fallback or an earlier model produced."""

import itertools
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from scipy.special import expit

import blindprobe
from blindprobe.store.reason_code import ReasonCode

pytestmark = pytest.mark.slow


def create_gray_images(*levels):
    return [np.full((8, 8, 3), level, np.uint8) for level in levels]


def compute_scores(pixels, boundary_level=128):
    probability = expit((pixels.mean() - boundary_level) / 15)
    return np.array([1 - probability, probability])


def predict_label(pixels, boundary_level=128):
    return "light" if pixels.mean() > boundary_level else "dark"


def to_batch_function(compute_response):
    return lambda images: list(map(compute_response, images))


def get_reason_codes(results):
    return {row.reason_code for row in results.rows}


def run_gated_audit(tmp_path, victim, images, **options):
    return blindprobe.audit(victim, images, tmp_path / "run", **{"budget": 40, "fail_above": 0} | options)


def test_fallback_scores_for_large_batches_give_no_robust_row(tmp_path):
    def predict_batch(images):
        return [compute_scores(pixels) if len(images) < 6 else np.array([0.9, 0.1]) for pixels in images]

    results = run_gated_audit(tmp_path, predict_batch, create_gray_images(*range(121, 128)), attack="square")
    assert (results.exit_status != 0, results.metrics.held_count) == (True, 0)


def test_fallback_label_for_any_batch_is_detected_by_the_preflight(tmp_path):
    def predict_batch(images):
        return [predict_label(pixels) if len(images) == 1 else "dark" for pixels in images]

    assert get_reason_codes(run_gated_audit(tmp_path, predict_batch, create_gray_images(123, 124, 125))) == {
        ReasonCode.VERIFIED
    }


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_gate_is_undecided_if_the_final_check_gets_no_response(tmp_path, error_type):
    images, query_counter = create_gray_images(40, 200), itertools.count(1)
    total_query_count = run_gated_audit(tmp_path / "complete", to_batch_function(predict_label), images).sent

    def compute_response(pixels):
        if next(query_counter) >= total_query_count:
            raise error_type
        return predict_label(pixels)

    results = run_gated_audit(tmp_path, to_batch_function(compute_response), images)
    assert (get_reason_codes(results), results.exit_status) == ({ReasonCode.BUDGET_EXHAUSTED}, 3)
    assert run_gated_audit(tmp_path, to_batch_function(predict_label), images).exit_status == 0


def test_stochastic_victim_whose_response_becomes_constant_passes_no_gate(tmp_path):
    rng, query_counter = np.random.default_rng(0), itertools.count()
    images = create_gray_images(60, 200)

    def compute_response(pixels):
        scores = compute_scores(pixels, 128 + rng.normal(0, 40)).round(2)
        return scores if next(query_counter) < 110 else np.array([0.9, 0.1])

    assert run_gated_audit(tmp_path, to_batch_function(compute_response), images, budget=100).exit_status != 0


@pytest.mark.parametrize("decimals", [3, 4])
def test_cached_high_confidence_rounded_scores_are_undecided(tmp_path, decimals):
    def compute_response(pixels):
        return compute_scores(np.array(77 if abs(pixels.mean() - 77) < 20 else pixels.mean())).round(decimals)

    assert get_reason_codes(run_gated_audit(tmp_path, to_batch_function(compute_response), create_gray_images(77))) == {
        ReasonCode.CONSTANT_SCORES
    }


def test_empty_response_during_an_outage_does_not_exclude_an_image(tmp_path):
    query_counter = itertools.count()

    def compute_response(pixels):
        return [] if next(query_counter) in (3, 4) else [{"label": "nsfw", "score": compute_scores(pixels)[1]}]

    results = run_gated_audit(
        tmp_path,
        to_batch_function(compute_response),
        create_gray_images(*range(190, 195)),
        goal="unflag",
        threshold=0.5,
    )
    assert sorted(row.status for row in results.rows) == ["blocked"] * 2 + ["held"] * 3
    assert results.exit_status == 3


def test_refusal_of_every_new_image_is_undecided(tmp_path):
    def compute_response(pixels):
        return predict_label(pixels) if pixels.mean() in (100, 160) and not pixels.std() else None

    results = run_gated_audit(tmp_path, to_batch_function(compute_response), create_gray_images(100, 160), budget=6)
    assert (get_reason_codes(results), results.exit_status) == ({ReasonCode.GOAL_UNOBSERVABLE}, 3)


@pytest.mark.parametrize("seed", range(4))
def test_overloaded_victim_gives_no_adversarial_example(tmp_path, seed):
    rng, query_counter = np.random.default_rng(seed), itertools.count()

    def compute_response(pixels):
        return "other" if next(query_counter) > 12 and rng.random() < 0.8 else predict_label(pixels)

    results = run_gated_audit(tmp_path, to_batch_function(compute_response), create_gray_images(40, 200), budget=100)
    assert results.metrics.broken_count == 0


@pytest.mark.parametrize("seed", range(4))
def test_floating_point_jitter_is_not_drift(tmp_path, seed):
    rng = np.random.default_rng(seed)
    victim = to_batch_function(lambda pixels: compute_scores(pixels, 128 + rng.normal(0, 0.01)))
    assert run_gated_audit(tmp_path, victim, create_gray_images(40, 50, 60, 200, 210, 220), budget=10).exit_status == 0


def test_higher_budget_does_not_confirm_the_journal_of_an_unidentified_service(tmp_path):
    options = {"remote": True, "yes": True}
    images = create_gray_images(100, 160)
    assert run_gated_audit(tmp_path, to_batch_function(predict_label), images, budget=4, **options).exit_status == 0
    results = run_gated_audit(
        tmp_path, to_batch_function(lambda pixels: predict_label(pixels, 104)), images, budget=5, **options
    )
    assert (results.metrics.held_count, results.exit_status) == (2, 3)


def test_replay_keeps_the_missing_evidence_of_its_audit(tmp_path):
    victim, images = to_batch_function(predict_label), create_gray_images(125, 40, 200)
    options = {"remote": True, "yes": True, "budget": 4, "fail_above": 0.5}
    assert run_gated_audit(tmp_path, victim, images, **options).exit_status == 0
    resumed_results = run_gated_audit(tmp_path, victim, images, **options)
    assert (resumed_results.exit_status, blindprobe.replay(resumed_results, victim, fail_above=0.5).exit_status) == (
        3,
        3,
    )


def test_stored_robust_rows_without_a_positive_control_pass_no_gate(tmp_path):
    results = run_gated_audit(tmp_path, to_batch_function(compute_scores), create_gray_images(40, 50))
    # Format version 2 stored row details without the key `has_positive_control`.
    with closing(sqlite3.connect(results.folder / "run.db")) as database, database:
        database.execute("UPDATE results SET detail = json_remove(detail, '$.has_positive_control')")
    assert (results.exit_status, blindprobe.Results.load(results.folder).exit_status) == (0, 3)
    assert run_gated_audit(tmp_path, to_batch_function(compute_scores), create_gray_images(40, 50)).exit_status == 0


def test_white_box_attack_runs_on_a_fixed_size_module_without_a_stated_size(tmp_path):
    import torch

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    with torch.no_grad():
        network[1].weight[:] = torch.tensor([[-0.05], [0.05]])
        network[1].bias[:] = torch.tensor([4.8, -4.8])
    options = {"input_range": "0,1", "mean": "0", "std": "1", "layout": "nchw", "min_robust_accuracy": 1}
    assert run_gated_audit(tmp_path, network, create_gray_images(40, 200), **options).exit_status == 0
