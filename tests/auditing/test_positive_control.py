"""A failed search has the status `held` only if at least one response of the victim meets the attack goal."""

import numpy as np
import pytest
from PIL import Image
from support.mock_server import MockResponse
from support.models import RecordingModel, get_statuses

import blindprobe
from blindprobe.engine.accounting import PROBE_BUDGET
from blindprobe.store.reason_code import ReasonCode
from blindprobe.testing.toy import ToyVictim, picture

pytestmark = pytest.mark.slow

BUDGET = 30
SHAPE = (8, 8, 3)
TEMPLATE_IMAGE = np.random.default_rng(5).integers(0, 256, SHAPE, dtype=np.uint8)


def create_gray_images(*levels):
    return [np.full(SHAPE, level, np.uint8) for level in levels]


def classify_brightness(images):
    return ["light" if pixels.mean() > 128 else "dark" for pixels in images]


def detect_blue(images):
    """Predict `blue` for no preflight probe, but for one of the solid colors that the unconstrained attack sends."""
    return ["blue" if pixels[..., 2].mean() - pixels[..., :2].mean() > 200 else "other" for pixels in images]


def match_template(images):
    """Only `TEMPLATE_IMAGE` has the label `match`, so no search can change the prediction."""
    return ["match" if np.array_equal(pixels, TEMPLATE_IMAGE) else "other" for pixels in images]


def get_reason_codes(results):
    return [row.reason_code for row in results.rows]


def count_control_queries(results):
    """Return a lower bound on the unconstrained attack's query count.

    Each row costs 2 queries besides its attack queries: the clean query and the clean-image check.
    """
    return results.sent - sum(row.queries + 2 for row in results.rows) - PROBE_BUDGET


@pytest.mark.parametrize("levels", [(40, 220), (40, 50)], ids=["from another image", "from a probe"])
def test_existing_evidence_skips_unconstrained_attack(run_audit, monkeypatch, levels):
    monkeypatch.setattr("blindprobe.auditing.positive_control.find_adversarial_response", pytest.fail)
    results = run_audit(classify_brightness, create_gray_images(*levels), budget=BUDGET, fail_above=0)
    assert (get_statuses(results), results.exit_status) == (["held", "held"], 0)


def test_unconstrained_attack_queries_are_not_charged_to_rows(run_audit):
    victim = RecordingModel(detect_blue)
    results = run_audit(victim, create_gray_images(40, 50, 60), budget=BUDGET, fail_above=0)
    assert [(row.status, row.queries) for row in results.rows] == [("held", BUDGET)] * 3
    assert results.sent == victim.image_count


@pytest.mark.parametrize(
    ("gate_options", "expected_exit_status"), [({}, 0), ({"fail_above": 1}, 0), ({"fail_above": 0.5}, 3)]
)
@pytest.mark.parametrize("budget", [BUDGET, 150])
def test_failed_control_gives_gave_up_status_after_one_bounded_attack(
    run_audit, budget, gate_options, expected_exit_status
):
    results = run_audit(match_template, create_gray_images(40, 50, 60), budget=budget, **gate_options)
    assert [(row.status, row.queries) for row in results.rows] == [("gave_up", budget)] * 3
    assert set(get_reason_codes(results)) == {ReasonCode.POSITIVE_CONTROL_FAILED}
    assert 0 < count_control_queries(results) <= max(budget, 100) - 6  # the preflight uses at least 6 probes
    assert results.exit_status == expected_exit_status
    assert results.metrics.robust_accuracy.value is None
    assert "another class" in results.verdict


def test_initial_image_of_other_class_decides_rows_without_new_search(run_audit, tmp_path):
    (tmp_path / "starts").mkdir()
    Image.fromarray(TEMPLATE_IMAGE).save(tmp_path / "starts" / "template.png")
    images = create_gray_images(40, 50)
    first_run = run_audit(match_template, images, "run", budget=BUDGET)
    resumed_run = run_audit(match_template, images, "run", budget=BUDGET, starts=tmp_path / "starts")
    assert (get_statuses(first_run), get_statuses(resumed_run)) == (["gave_up"] * 2, ["held"] * 2)
    assert resumed_run.sent - first_run.sent <= PROBE_BUDGET + 3


def test_run_with_failed_control_accepts_added_image_of_other_class(run_audit):
    images = create_gray_images(40)
    assert get_statuses(run_audit(match_template, images, "run", budget=BUDGET)) == ["gave_up"]
    assert get_statuses(run_audit(match_template, [*images, TEMPLATE_IMAGE], "run", budget=BUDGET)) == [
        "held",
        "broken",
    ]


def test_images_outside_limit_supply_evidence(run_audit):
    images = ([*create_gray_images(40), TEMPLATE_IMAGE], ["other", "match"])
    assert {get_statuses(run_audit(match_template, images, budget=5, limit=1, seed=seed))[0] for seed in range(4)} <= {
        "held",
        "broken",
    }


def test_query_cap_leaves_control_pending_until_resume(run_audit):
    images = create_gray_images(40)
    capped_run = run_audit(detect_blue, images, "run", budget=BUDGET, max_queries=BUDGET + 17, fail_above=0)
    assert (get_statuses(capped_run), get_reason_codes(capped_run)) == (
        ["pending"],
        [ReasonCode.POSITIVE_CONTROL_PENDING],
    )
    assert capped_run.exit_status == 3
    finished_run = run_audit(detect_blue, images, "run", budget=BUDGET)
    assert get_statuses(finished_run) == ["held"]
    assert finished_run.sent - capped_run.sent < BUDGET


def test_control_passes_on_service_that_rejects_blank_images(run_audit, start_service):
    def compute_response(pixels):
        return MockResponse({"error": "blank image"}, 400) if pixels.max() == 0 else detect_blue([pixels])[0]

    assert get_statuses(run_audit(start_service(compute_response), create_gray_images(40), budget=BUDGET)) == ["held"]


def test_failed_control_is_not_repeated_on_resume(run_audit, start_service):
    url, images = start_service(lambda pixels: "Forbidden"), create_gray_images(40)
    first_run = run_audit(url, images, "run", budget=BUDGET)
    resumed_run = run_audit(url, images, "run", budget=BUDGET)
    assert get_reason_codes(resumed_run) == [ReasonCode.POSITIVE_CONTROL_FAILED]
    assert resumed_run.sent - first_run.sent <= PROBE_BUDGET


def test_non_repeatable_response_is_not_evidence(run_audit):
    seen_images = set()

    def detect_blue_on_first_query(images):
        labels = detect_blue(images)
        labels = [
            label if pixels.tobytes() not in seen_images else "other"
            for label, pixels in zip(labels, images, strict=True)
        ]
        seen_images.update(pixels.tobytes() for pixels in images)
        return labels

    results = run_audit(detect_blue_on_first_query, create_gray_images(40), budget=10)
    assert get_reason_codes(results) == [ReasonCode.POSITIVE_CONTROL_FAILED]


def test_verified_refusal_requires_control(run_audit):
    def reject_brighter_images(images):
        return ["ok" if pixels.mean() < 44 else None for pixels in images]

    results = run_audit(reject_brighter_images, create_gray_images(40), budget=10, classes="ok,bad", fail_above=0)
    assert (get_reason_codes(results), results.exit_status) == ([ReasonCode.POSITIVE_CONTROL_FAILED], 3)


def test_targeted_goal_requires_only_untargeted_control(run_audit):
    def predict_batch(images):
        margin = (images.mean(axis=(1, 2, 3)) - 128) / 7
        return np.stack([-margin, margin, margin / 100 - 50], axis=1)  # class 2 is never the top class

    assert get_statuses(run_audit(predict_batch, create_gray_images(40), budget=BUDGET, goal="targeted", target=2)) == [
        "held"
    ]


def test_targeted_goal_fails_control_if_prediction_is_constant(run_audit):
    def predict_sorted_scores(images):
        return np.sort(images.mean(axis=(1, 2)) / 7 - 20, axis=1)[:, ::-1]

    results = run_audit(
        predict_sorted_scores, [np.full(SHAPE, (90, 60, 30), np.uint8)], goal="targeted", target=2, budget=BUDGET
    )
    assert get_reason_codes(results) == [ReasonCode.POSITIVE_CONTROL_FAILED]


def test_white_box_gradients_supply_evidence(run_audit):
    import torch

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
    signs = torch.randn(3 * 32 * 32, generator=torch.Generator().manual_seed(0)).sign()
    # Class 1 is predicted only if 95% of the pixel values are at the extreme (0 or 1) that their weight's sign gives.
    with torch.no_grad():
        network[1].weight[:] = torch.stack([torch.zeros_like(signs), signs / 100])
        network[1].bias[:] = torch.tensor([0, -(signs.clamp(min=0).sum() - 0.05 * len(signs)) / 100])
    options = {"size": 32, "input_range": "0,1", "mean": "0", "std": "1", "layout": "nchw"}
    assert get_statuses(run_audit(network, [np.full((32, 32, 3), 128, np.uint8)], budget=10, **options)) == ["held"]


def test_replay_fails_control_on_constant_victim(run_audit):
    audit_results = run_audit(ToyVictim(), [picture(class_index, 3, SHAPE) for class_index in range(3)])
    replay_results = blindprobe.replay(audit_results, lambda images: ["Unauthorized"] * len(images), fail_above=0)
    assert {row.reason_code for row in replay_results.rows} == {ReasonCode.POSITIVE_CONTROL_FAILED}
    assert replay_results.exit_status == 3
