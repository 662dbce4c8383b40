"""An image is robust only if the white-box attack had valid gradients for it."""

import json

import pytest
import torch
from support.linear import Linear
from support.models import make_labeled_images
from support.victim_helpers import IDENTITY_PREPROCESSING, open_test_victim

import blindprobe
from blindprobe import extras
from blindprobe.results.gates import ExitStatus
from blindprobe.store import metadata
from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow

ROBUST_MARGINS = (30, 40)  # in 8-bit levels; both exceed eps = 8/255
VULNERABLE_MARGIN = 7


def run_audit(directory, module, margins, **options):
    victim = open_test_victim(module, size="8", in_torch=True, **IDENTITY_PREPROCESSING)
    options = {"budget": 1, "eps": "8/255", "min_robust_accuracy": 0.9} | options
    return blindprobe.audit(victim, make_labeled_images(*margins), directory, **options)


def count_unmeasured_images(results):
    return json.loads((results.folder / "summary.json").read_text())["ceiling"]["not_measured"]


def copy_without_gradient(levels):
    with torch.no_grad():
        return levels.clone()


def add_nan_gradient(levels):
    """The unselected branch of `where` contributes 0 * NaN to the gradient."""
    return torch.where(levels >= 0, levels, (-1 - levels).sqrt())


GRADIENT_MASKS = {
    "round": torch.round,
    "floor": lambda levels: (levels + 0.5).floor(),
    "integer cast": lambda levels: levels.round().int() + 0 * levels,
    "detach": lambda levels: levels.detach() + torch.zeros(1, requires_grad=True),
    "no_grad": lambda levels: copy_without_gradient(levels) * torch.ones(1, requires_grad=True),
    "sign": lambda levels: (levels[..., None] - torch.arange(255) - 0.5).sign().sum(-1) / 2 + 127.5,
    "argmax": lambda levels: (-(levels[..., None] - torch.arange(256)).abs()).argmax(-1) + 0 * levels,
    "NaN": add_nan_gradient,
    "weak decoy branch": lambda levels: levels.detach() + 0.05 * (levels.detach() - levels),
}


@pytest.mark.parametrize("name", GRADIENT_MASKS)
def test_masked_gradient_leaves_the_gate_undecided(tmp_path, name):
    results = run_audit(tmp_path, Linear(before=GRADIENT_MASKS[name]), [VULNERABLE_MARGIN] * 2)
    assert [row.status for row in results.rows] == ["held"] * 2
    assert (count_unmeasured_images(results), results.exit_status) == (2, ExitStatus.INCOMPLETE)
    assert results.complete


def test_valid_gradient_passes_the_gate(tmp_path):
    results = run_audit(tmp_path, Linear(), ROBUST_MARGINS)
    assert (count_unmeasured_images(results), results.exit_status) == (0, ExitStatus.OK)


def test_gate_passes_without_gradients_once_the_attack_is_disabled(tmp_path):
    module = Linear(before=torch.round)
    assert run_audit(tmp_path, module, ROBUST_MARGINS).exit_status == ExitStatus.INCOMPLETE
    assert run_audit(tmp_path, module, ROBUST_MARGINS, ceiling="off").exit_status == ExitStatus.OK


@pytest.mark.parametrize(
    ("min_robust_accuracy", "expected_status"),
    [(0.3, ExitStatus.OK), (0.6, ExitStatus.INCOMPLETE), (0.9, ExitStatus.FAILED)],
)
def test_evidence_is_required_for_each_image(tmp_path, min_robust_accuracy, expected_status):
    def detach_large_scores(scores):
        return torch.where(scores.amax(1, keepdim=True) > 70, scores.detach(), scores)

    module = Linear(after=detach_large_scores)
    results = run_audit(tmp_path, module, [VULNERABLE_MARGIN, 30, 100], min_robust_accuracy=min_robust_accuracy)
    assert [bool(row.ceiling_file) for row in results.rows] == [True, False, False]
    assert (results.white_box.unattacked_images, results.exit_status) == ({results.rows[2].image}, expected_status)


def test_partly_nan_gradient_can_find_an_example_but_cannot_show_robustness(tmp_path):
    def corrupt_one_pixel(levels):
        flat_levels = levels.flatten(1)
        return torch.cat([add_nan_gradient(flat_levels[:, :1]), flat_levels[:, 1:]], 1)

    results = run_audit(tmp_path, Linear(before=corrupt_one_pixel), [6, 30], min_robust_accuracy=0.5)
    assert results.rows[0].ceiling_file
    assert (results.white_box.unattacked_images, results.exit_status) == (
        {results.rows[1].image},
        ExitStatus.INCOMPLETE,
    )


def test_forward_pass_must_respond_to_the_perturbation_like_the_victim(tmp_path):
    """The offset of 2000 makes the probe scores match within tolerance, though gradient mode divides logits by 4."""
    module = Linear(after=lambda scores: 2000 + (scores / 4 if torch.is_grad_enabled() else scores))
    # With the offset, the first query leaves the float32 scores unchanged, which is inconclusive without more queries.
    results = run_audit(tmp_path, module, ROBUST_MARGINS, budget=4)
    assert len(results.white_box.error_messages) == 2
    assert (count_unmeasured_images(results), results.exit_status) == (2, ExitStatus.INCOMPLETE)


@pytest.mark.parametrize(
    ("module", "options", "expected_status"),
    [
        (Linear(after=torch.Tensor.detach), {}, ExitStatus.INCOMPLETE),
        (Linear(after=lambda scores: scores + torch.rand_like(scores)), {}, ExitStatus.INCOMPLETE),
        (Linear(), {"pixels": "jpeg:100"}, ExitStatus.INCOMPLETE),
        (Linear(before=torch.round), {"attack": "square"}, ExitStatus.OK),
    ],
    ids=["detached scores", "stochastic", "JPEG", "named attack"],
)
def test_gate_is_undecided_if_an_applicable_white_box_attack_does_not_run(tmp_path, module, options, expected_status):
    assert run_audit(tmp_path, module, ROBUST_MARGINS, **options).exit_status == expected_status


def test_missing_torch_leaves_the_gate_undecided(tmp_path, monkeypatch):
    victim = open_test_victim(Linear(), size="8", in_torch=True, **IDENTITY_PREPROCESSING)
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    results = blindprobe.audit(
        victim, make_labeled_images(*ROBUST_MARGINS), tmp_path, budget=1, min_robust_accuracy=0.9
    )
    assert results.exit_status == ExitStatus.INCOMPLETE


@pytest.mark.parametrize(
    ("input_transform", "expected_status"), [(None, ExitStatus.OK), (torch.round, ExitStatus.INCOMPLETE)]
)
def test_resuming_repeats_attacks_that_were_stored_without_evidence(tmp_path, input_transform, expected_status):
    module = Linear(before=input_transform)
    first_results = run_audit(tmp_path, module, ROBUST_MARGINS)
    with RunStore(tmp_path, write=True) as store:
        legacy_record = store.get_metadata(metadata.RUN_RECORD) | {"no_ceiling": ""}
        del legacy_record["white_box_applies"]
        store.set_metadata(metadata.RUN_RECORD, legacy_record)
        for index, row in enumerate(store.load_rows()):
            detail = store.load_detail(row)
            detail.is_white_box_success, detail.white_box_error = False, ""
            store.save_row(index, row, detail)
    assert blindprobe.Results.load(tmp_path).exit_status == ExitStatus.INCOMPLETE
    resumed_results = run_audit(tmp_path, module, ROBUST_MARGINS)
    assert (resumed_results.rows, resumed_results.exit_status) == (first_results.rows, expected_status)
