"""The white-box attack in end-to-end audits of a model whose robustness is known."""

import csv
import json
import signal

import numpy as np
import pytest
import torch
from support.linear import Linear
from support.models import CLASS_NAMES, get_statuses, load_saved_image, make_image, make_labeled_images
from support.victim_helpers import IDENTITY_PREPROCESSING, open_test_victim

import blindprobe
from blindprobe.testing.toy import GRAY, get_class_patterns, logits
from blindprobe.whitebox.model import WhiteBoxModel

pytestmark = pytest.mark.slow

MARGINS = (7, 7, 9, 30)  # at eps 8/255, only the first two images have adversarial examples
DEFAULT_OPTIONS = {"budget": 1, "eps": "8/255"}


def make_victim(module=None, **options):
    return open_test_victim(module or Linear(), size="8", in_torch=True, **IDENTITY_PREPROCESSING | options)


def run_audit(directory, module=None, images=None, **options):
    return blindprobe.audit(
        make_victim(module), images or make_labeled_images(*MARGINS), directory, **DEFAULT_OPTIONS | options
    )


def get_white_box_successes(results):
    return [bool(row.ceiling_file) for row in results.rows]


def test_white_box_examples_are_saved_and_affect_only_robust_accuracy(tmp_path):
    gate_options = {"fail_above": 0, "min_robust_accuracy": 0.75}
    results, black_box_results = (
        run_audit(tmp_path / "on", **gate_options),
        run_audit(tmp_path / "off", ceiling="off", **gate_options),
    )
    assert get_statuses(results) == ["held"] * 4
    assert get_white_box_successes(results) == [True, True, False, False]
    for label, row in enumerate(results.rows[:2]):
        file = load_saved_image(results, row.ceiling_file)
        assert logits(file[None]).argmax() != label
        assert np.abs(file.astype(int) - make_image(label, 7)).max() <= 8
    assert (results.sent, [row.queries for row in results.rows]) == (black_box_results.sent, [1] * 4)
    assert [[gate.outcome for gate in run.gates] for run in (results, black_box_results)] == [[0, 1], [0, 0]]

    assert "a white-box attack succeeded on 2" in results.verdict_parts.headline
    assert "succeeded on 2 images beyond the 0 of the black-box attack" in results.verdict
    assert "which uses the weights, succeeded on 2" in (results.folder / "report.html").read_text(encoding="utf-8")
    assert "No white-box attack was run: --ceiling is off" in black_box_results.verdict
    summary = json.loads((results.folder / "summary.json").read_text())
    metric_values = [
        summary["metrics"][name] for name in ("success_rate", "robust_accuracy", "robust_accuracy_to_queries")
    ]
    assert (metric_values, summary["ceiling"]["broken"]) == ([0, 0.5, 1], 2)
    with (results.folder / "results.csv").open(encoding="utf-8-sig") as file:
        assert [row["ceiling_file"] for row in csv.DictReader(file)] == [row.ceiling_file for row in results.rows]


def to_multi_label_scores(scores):
    return torch.sigmoid(scores - 20)


def make_image_with_logits(*logit_values):
    """Return an image whose logits are `logit_values`, followed by zeros."""
    return np.uint8(
        GRAY + sum(logit * pattern for logit, pattern in zip(logit_values, get_class_patterns((8, 8, 3)), strict=False))
    )


# Each case has an output head, audit options, an image that is vulnerable at eps 8/255, and one that is robust.
GOAL_CASES = {
    "targeted": (None, {"goal": "targeted", "target": "4"}, make_image_with_logits(7), make_image_with_logits(9)),
    "hard-label": (None, {"access": "label"}, make_image_with_logits(7), make_image_with_logits(9)),
    "floats": (None, {"pixels": "float"}, make_image_with_logits(7), make_image_with_logits(9)),
    "evict two": (None, {"goal": "evict:2"}, make_image_with_logits(5, 4), make_image_with_logits(10, 9)),
    "evict from a top-k response": (
        None,
        {"goal": "evict:1", "access": "top-2"},
        make_image_with_logits(5),
        make_image_with_logits(9),
    ),
    "evict by a minimum score": (
        to_multi_label_scores,
        {"goal": "evict:1", "min_score": 0.5},
        make_image_with_logits(27),
        make_image_with_logits(29),
    ),
    "below, multiclass": (None, {"goal": "below:0.01"}, make_image_with_logits(3), make_image_with_logits(9)),
    "below, one score": (
        lambda scores: to_multi_label_scores(scores[:, :1]),
        {"goal": "below:0.5", "budget": 3},  # the first two queries leave the score unchanged, which is inconclusive
        make_image_with_logits(27),
        make_image_with_logits(29),
    ),
    "below, one logit": (
        lambda scores: scores[:, :1] - 20,
        {"goal": "below:0.5"},
        make_image_with_logits(27),
        make_image_with_logits(29),
    ),
    "multi-label, label removed": (
        to_multi_label_scores,
        {"threshold": "0.5"},
        make_image_with_logits(27),
        make_image_with_logits(29),
    ),
    "multi-label, label added": (
        to_multi_label_scores,
        {"threshold": "0.5"},
        make_image_with_logits(40, 13),
        make_image_with_logits(40, 11),
    ),
    "multi-label, targeted": (
        to_multi_label_scores,
        {"threshold": "0.5", "goal": "targeted", "target": "2"},
        make_image_with_logits(21, 19, 13),
        make_image_with_logits(21, 19, 11),
    ),
    "unflag": (
        to_multi_label_scores,
        {"threshold": "0.5", "goal": "unflag"},
        make_image_with_logits(23, 23),
        make_image_with_logits(25, 25),
    ),
    "one named threshold": (
        to_multi_label_scores,
        {"threshold": "0=0.9"},
        make_image_with_logits(30, 19),
        make_image_with_logits(31, 19),
    ),
    "refusal is not a success": (None, {"refusal": "1"}, make_image_with_logits(7, 6), make_image_with_logits(9, 8)),
}


@pytest.mark.parametrize("name", GOAL_CASES)
def test_white_box_attack_succeeds_exactly_on_vulnerable_images_for_each_goal(tmp_path, name):
    output_head, options, vulnerable_image, robust_image = GOAL_CASES[name]
    label = 1 if "one score" in name or "one logit" in name else 0
    results = run_audit(tmp_path, Linear(after=output_head), ([vulnerable_image, robust_image], [label] * 2), **options)
    assert [row.status == "broken" or bool(row.ceiling_file) for row in results.rows] == [True, False]
    # The white-box attack must also succeed on every image where the black-box attack succeeded.
    assert (results.white_box.missed_count, results.white_box.unattacked_images) == (0, set())


def test_white_box_example_avoids_all_named_true_labels(tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    images = [make_image_with_logits(7, 6), make_image_with_logits(20, 19)], ["ant|bee"] * 2
    results = blindprobe.audit(
        make_victim(classes=tmp_path / "classes.txt"), images, tmp_path / "run", goal="untargeted", **DEFAULT_OPTIONS
    )
    assert get_white_box_successes(results) == [True, False]
    assert logits(load_saved_image(results, results.rows[0].ceiling_file)[None]).argmax() > 1


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"attack": "square"}, "only with the default --attack"),
        ({"pixels": "jpeg:100"}, "JPEG"),
        ({"module": Linear(after=lambda scores: scores + torch.rand_like(scores))}, "stochastic"),
    ],
)
def test_verdict_states_why_no_white_box_attack_ran(tmp_path, options, expected_reason):
    results = run_audit(tmp_path, images=make_labeled_images(30, 40), **options)
    (line,) = (line for line in results.verdict_parts.findings if "No white-box attack was run" in line)
    assert expected_reason in line
    assert results.exit_status == 0


def test_missing_gradients_of_a_function_are_reported_only_if_an_attack_failed(tmp_path):
    robust_results = blindprobe.audit(logits, make_labeled_images(30), tmp_path / "held", budget=5)
    assert "No white-box attack was run: a function has no gradients" in robust_results.verdict
    assert "white-box" not in blindprobe.audit(logits, make_labeled_images(1), tmp_path / "broken").verdict.lower()


@pytest.mark.parametrize("is_masked", [False, True])
def test_gradient_masking_is_detected(tmp_path, is_masked):
    results = run_audit(
        tmp_path, Linear(before=torch.round if is_masked else None), make_labeled_images(5, 6, 5, 30), budget=500
    )
    assert get_statuses(results) == ["broken"] * 3 + ["held"]
    assert ("gradients are masked" in results.verdict) == is_masked
    assert not any(get_white_box_successes(results))


def test_interrupted_white_box_attack_leaves_the_gate_undecided_and_resumes(tmp_path, monkeypatch):
    original_evaluate, batch_sizes = WhiteBoxModel.evaluate_requests, []

    def evaluate_with_interrupt(self, requests):
        batch_sizes.append(len(requests))
        if len(batch_sizes) == 12:
            signal.raise_signal(signal.SIGINT)
        return original_evaluate(self, requests)

    monkeypatch.setattr(WhiteBoxModel, "evaluate_requests", evaluate_with_interrupt)
    interrupted_results = run_audit(tmp_path, min_robust_accuracy=0.5)
    assert (len(batch_sizes), interrupted_results.exit_status, get_white_box_successes(interrupted_results)) == (
        12,
        3,
        [True, True, False, False],
    )
    assert "The white-box attack is pending on 2 images (interrupted)" in interrupted_results.verdict
    resumed_results = run_audit(tmp_path, min_robust_accuracy=0.5)
    assert (resumed_results.exit_status, resumed_results.rows, max(batch_sizes[12:])) == (
        0,
        interrupted_results.rows,
        2,
    )
    call_count = len(batch_sizes)
    run_audit(tmp_path)
    assert len(batch_sizes) == call_count


def test_resume_adds_the_white_box_attack_and_regenerates_a_deleted_example(tmp_path):
    run_audit(tmp_path, ceiling="off")
    results = run_audit(tmp_path)
    example_path = tmp_path / results.rows[0].ceiling_file
    content = example_path.read_bytes()
    example_path.unlink()
    incomplete_results = blindprobe.Results.load(tmp_path)
    assert (get_white_box_successes(incomplete_results), incomplete_results.complete) == (
        [False, True, False, False],
        False,
    )
    assert run_audit(tmp_path).rows == results.rows
    assert example_path.read_bytes() == content


def test_example_that_fails_verification_leaves_the_image_undecided(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "blindprobe.engine.preprocessed_image.PreprocessedImage.load_image", lambda self, path: self.clean_image
    )
    results = run_audit(tmp_path, min_robust_accuracy=1)
    assert (any(get_white_box_successes(results)), results.exit_status) == (False, 3)
    assert "failed verification" in results.verdict
    assert not list(tmp_path.glob("adversarial/ceiling/*"))


def test_report_describes_bim_as_a_white_box_attack(tmp_path):
    results = run_audit(tmp_path, attack="bim", budget=40)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "with white-box access" in results.verdict_parts.headline
    assert "A white-box attack on this model succeeded" in page
    assert "outside attack" not in page and "black-box access" not in page


def test_replay_evaluates_white_box_examples(tmp_path):
    results = run_audit(tmp_path)
    same_model_replay = blindprobe.replay(results, logits, min_robust_accuracy=0.75, fail_above=0)
    assert (get_statuses(same_model_replay), get_white_box_successes(same_model_replay)) == (
        get_statuses(results),
        get_white_box_successes(results),
    )
    assert [gate.outcome for gate in same_model_replay.gates] == [0, 1]
    assert "2 of 2 saved files are still adversarial" in same_model_replay.verdict

    biased_model_replay = blindprobe.replay(results, lambda images: logits(images) + 3 * np.eye(6)[0])
    assert get_white_box_successes(biased_model_replay) == [False, True, False, False]


def test_comparison_includes_white_box_results_only_if_both_runs_have_them(tmp_path):
    baseline_results = run_audit(tmp_path / "first")
    # At this eps, the first query leaves one image's scores unchanged, which is inconclusive with budget=1.
    larger_eps_results = run_audit(tmp_path / "larger_eps", eps="10/255", budget=2)
    white_box_comparison, black_box_comparison = blindprobe.compare(
        baseline_results, larger_eps_results, run_audit(tmp_path / "off", ceiling="off")
    )
    assert (white_box_comparison.robust_accuracy.before, white_box_comparison.robust_accuracy.after) == (0.5, 0.25)
    assert (black_box_comparison.robust_accuracy.before, black_box_comparison.robust_accuracy.after) == (1, 1)
    assert "Only one run has white-box results" in black_box_comparison.verdict
