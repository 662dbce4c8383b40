"""`compare --fail-if-worse` passes only if both runs have comparable images, labels and attack results."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import tints
from support.models import FADE, logits, make_labeled_images
from support.synthetic_runs import make_row, make_run

import blindprobe
from blindprobe.report.api import compare
from blindprobe.results.gates import ExitStatus
from blindprobe.results.regression_gate import evaluate_regression_gate
from blindprobe.store.reason_code import ReasonCode
from blindprobe.store.row import RowDetail, Status
from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow

FORMAT_FIXTURES = Path(__file__).parents[1] / "store" / "formats"
PASSED_CONTROL_SETTINGS = {"detail": RowDetail(has_positive_control=True)}
WHITE_BOX_SETTINGS = {
    "detail": RowDetail(has_positive_control=True, is_white_box_success=False),
    "white_box_skip_reason": "",
}


def make_rows(first_index=0, **status_counts):
    statuses = [status for status, count in status_counts.items() for _ in range(count)]
    return [make_row(index, status) for index, status in enumerate(statuses, first_index)]


def make_prediction_rows(predictions, status="held"):
    return [make_row(index, status, clean_label=prediction) for index, prediction in enumerate(predictions)]


def get_gate_outcome(earlier_run, later_run):
    (comparison,) = compare(earlier_run, later_run)
    return evaluate_regression_gate(comparison).outcome


@pytest.fixture
def evaluate_gate(tmp_path):
    def evaluate_gate(earlier_rows, later_rows, earlier_settings=None, later_settings=None):
        earlier_run = make_run(tmp_path / "before", earlier_rows, **earlier_settings or PASSED_CONTROL_SETTINGS)
        later_run = make_run(tmp_path / "after", later_rows, **later_settings or PASSED_CONTROL_SETTINGS)
        return get_gate_outcome(earlier_run, later_run)

    return evaluate_gate


def test_gate_is_undecided_if_one_pixel_differs(tmp_path):
    images, labels = make_labeled_images(3, 4, 40, 40)
    earlier_run = blindprobe.audit(logits, (images, labels), tmp_path / "before", attack=FADE, budget=10)
    unchanged_run = blindprobe.audit(logits, (images, labels), tmp_path / "same", attack=FADE, budget=10)
    images[2][0, 0, 0] += 1
    edited_run = blindprobe.audit(logits, (images, labels), tmp_path / "edited", attack=FADE, budget=10)
    assert (get_gate_outcome(earlier_run, unchanged_run), get_gate_outcome(earlier_run, edited_run)) == (
        ExitStatus.OK,
        ExitStatus.INCOMPLETE,
    )
    assert compare(earlier_run, edited_run)[0].pixel_mismatches == ["2"]


def test_gate_is_undecided_without_pixel_digests(tmp_path):
    runs = [make_run(tmp_path / name, make_rows(held=20), **PASSED_CONTROL_SETTINGS) for name in ("before", "after")]
    for run in runs:
        with RunStore(run.folder, write=True) as store:
            store.save_pixel_digest("3", None)
    assert get_gate_outcome(*runs) is ExitStatus.INCOMPLETE


@pytest.mark.parametrize("version", [1, 2])
def test_pixel_digests_of_older_formats_match_a_new_audit(tmp_path, version):
    old_run = shutil.copytree(FORMAT_FIXTURES / f"v{version}", tmp_path / "old")
    images = tints.save_dataset(tmp_path / "images", (tints.SMALL_MARGIN, tints.LARGE_MARGIN))
    new_run = blindprobe.audit(tints.model, images, tmp_path / "new", budget=5)
    (comparison,) = compare(old_run, new_run)
    assert (len(comparison.pairs), comparison.pixel_mismatches) == (6, [])
    assert get_gate_outcome(old_run, old_run) is ExitStatus.OK


@pytest.mark.parametrize("column", ["label", "target"])
def test_gate_is_undecided_if_labels_differ(evaluate_gate, column):
    earlier_rows = make_rows(held=4)
    later_rows = [replace(earlier_rows[0], **{column: "cat"}), *earlier_rows[1:]]
    assert evaluate_gate(earlier_rows, later_rows) is ExitStatus.INCOMPLETE


@pytest.mark.parametrize(
    ("earlier_rows", "later_rows", "expected_outcome"),
    [
        (make_rows(held=40), make_rows(held=39), ExitStatus.OK),
        (make_rows(held=40), make_rows(held=41), ExitStatus.OK),
        (make_rows(broken=40), make_rows(broken=30), ExitStatus.INCOMPLETE),
        (make_rows(held=10), make_rows(held=40), ExitStatus.INCOMPLETE),
        (make_rows(held=40), make_rows(20, held=40), ExitStatus.INCOMPLETE),
        (
            make_rows(held=200),
            make_rows(held=185),
            ExitStatus.INCOMPLETE,
        ),  # the attack could succeed on all 15 unpaired images
        (make_rows(held=200), make_rows(held=185, not_applicable=15), ExitStatus.INCOMPLETE),
        (make_rows(held=10, not_applicable=30), make_rows(held=10, not_applicable=30), ExitStatus.OK),
        (make_rows(held=40), make_rows(broken=30), ExitStatus.FAILED),
    ],
)
def test_gate_requires_nearly_all_images_to_be_paired(evaluate_gate, earlier_rows, later_rows, expected_outcome):
    assert evaluate_gate(earlier_rows, later_rows) is expected_outcome


@pytest.mark.parametrize("status", ["gave_up", "blocked", "error", "pending"])
def test_gate_is_undecided_if_undecided_rows_could_hide_a_regression(evaluate_gate, status):
    rows = make_rows(held=185, **{status: 15})
    assert evaluate_gate(rows, rows) is ExitStatus.INCOMPLETE


def test_gate_is_undecided_if_undecided_rows_could_hide_cheaper_attacks(evaluate_gate):
    assert evaluate_gate(make_rows(broken=200), make_rows(broken=185, gave_up=15)) is ExitStatus.INCOMPLETE


def test_gate_ignores_images_that_neither_run_can_read(evaluate_gate):
    unreadable_rows = [make_row(f"{index}.png", "error", reason_code=ReasonCode.IMAGE_ERROR) for index in range(15)]
    rows = make_rows(held=185) + unreadable_rows
    assert evaluate_gate(rows, rows) is ExitStatus.OK


@pytest.mark.parametrize(
    ("earlier_predictions", "later_predictions", "expected_outcome"),
    [
        ("abc" * 10, "abc" * 10, ExitStatus.OK),
        ("abc" * 10, "bca" + "abc" * 9, ExitStatus.OK),
        ("ab" * 20 + "c", "ab" * 20 + "a", ExitStatus.OK),
        ("abc" * 10, "bca" * 10, ExitStatus.INCOMPLETE),
        ("abc" * 10, "abb" * 10, ExitStatus.INCOMPLETE),
        ("a" * 30, "b" * 30, ExitStatus.INCOMPLETE),
        ("a" * 29 + "b", "a" * 30, ExitStatus.INCOMPLETE),
        ("a" * 54 + "b" * 6, "a" * 59 + "b", ExitStatus.INCOMPLETE),
        (["a|b|c|d|e", "f"] * 5, ["a|b|c|d", "f"] * 5, ExitStatus.OK),
        (["a|b|c|d|e", "f"] * 5, ["", "f"] * 5, ExitStatus.INCOMPLETE),
    ],
)
def test_gate_requires_unlabeled_clean_predictions_to_agree(
    evaluate_gate, earlier_predictions, later_predictions, expected_outcome
):
    earlier_rows = make_prediction_rows(earlier_predictions, "broken")
    assert evaluate_gate(earlier_rows, make_prediction_rows(later_predictions)) is expected_outcome


def test_gate_accepts_predictions_corrected_to_the_true_label(evaluate_gate):
    later_rows = [make_row(index, "held", label=label, clean_label=label) for index, label in enumerate("abcd" * 10)]
    earlier_rows = [replace(row, status=Status.ALREADY_WRONG, clean_label="e") for row in later_rows[:16]]
    assert evaluate_gate(earlier_rows + later_rows[16:], later_rows) is ExitStatus.OK


@pytest.mark.parametrize(
    ("earlier_settings", "later_settings", "expected_outcome"),
    [
        (WHITE_BOX_SETTINGS, WHITE_BOX_SETTINGS, ExitStatus.OK),
        ({}, {}, ExitStatus.OK),
        (WHITE_BOX_SETTINGS, {}, ExitStatus.INCOMPLETE),
        (
            WHITE_BOX_SETTINGS | {"is_white_box_applicable": True},
            WHITE_BOX_SETTINGS | {"is_white_box_applicable": None},
            ExitStatus.INCOMPLETE,
        ),
        ({}, WHITE_BOX_SETTINGS, ExitStatus.OK),  # the later robust accuracy is 100%, so it cannot have decreased
    ],
)
def test_gate_does_not_pass_on_missing_white_box_results(
    evaluate_gate, earlier_settings, later_settings, expected_outcome
):
    rows = make_rows(held=20)
    assert evaluate_gate(rows, rows, earlier_settings, later_settings) is expected_outcome


def test_gate_counts_white_box_successes_of_the_later_run(tmp_path):
    earlier_run = make_run(tmp_path / "before", make_rows(held=20), **PASSED_CONTROL_SETTINGS)
    later_run = make_run(tmp_path / "after", make_rows(held=20), **WHITE_BOX_SETTINGS)
    later_run = replace(later_run, rows=[replace(row, ceiling_file="example.png") for row in later_run.rows])
    assert get_gate_outcome(earlier_run, later_run) is ExitStatus.INCOMPLETE
