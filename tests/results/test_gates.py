import pytest
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe.store.row import RowDetail

pytestmark = pytest.mark.slow

PASSED_CONTROL_DETAIL = RowDetail(has_positive_control=True)
FAILED_WHITE_BOX_DETAIL = RowDetail(has_positive_control=True, is_white_box_success=False)


@pytest.mark.parametrize(
    ("status_counts", "settings", "expected_status"),
    [
        ({"broken": 9, "held": 1}, {}, 0),
        ({"gave_up": 1, "unstable": 1}, {}, 0),
        ({"already_wrong": 2}, {}, 0),
        ({"held": 9, "error": 1}, {}, 3),
        ({"held": 9}, {"stopped": "interrupted"}, 3),
        ({"held": 9}, {"image_count": 10}, 3),
        ({"broken": 3, "held": 7}, {"fail_above": 0.3}, 0),
        ({"broken": 3, "held": 6, "already_wrong": 50}, {"fail_above": 0.3}, 1),
        ({"unstable": 4, "held": 6}, {"fail_above": 0.3}, 1),
        ({"broken": 4, "error": 6}, {"fail_above": 0.3}, 1),
        ({"broken": 2, "held": 7, "error": 1}, {"fail_above": 0.3}, 0),
        ({"broken": 3, "held": 6, "error": 1}, {"fail_above": 0.3}, 3),
        ({"broken": 3, "held": 6, "gave_up": 1}, {"fail_above": 0.3}, 3),
        ({"broken": 3}, {"fail_above": 0.3, "image_count": 10, "stopped": "the cap"}, 3),
        ({"broken": 4}, {"fail_above": 0.3, "image_count": 10, "stopped": "the cap"}, 1),
        ({"held": 7}, {"fail_above": 0.3, "image_count": 10, "stopped": "the cap"}, 0),
        ({"held": 5}, {"fail_above": 0.3, "attacks": {"square": {}, "ppba": {}}}, 3),
        ({"held": 7, "error": 3}, {"min_robust_accuracy": 0.7}, 0),
        ({"held": 6, "already_wrong": 4}, {"min_robust_accuracy": 0.7}, 1),
        ({"held": 6, "unstable": 4}, {"min_robust_accuracy": 0.7}, 1),
        ({"held": 6, "broken": 3, "gave_up": 1}, {"min_robust_accuracy": 0.7}, 3),
        ({"held": 6, "broken": 3, "error": 1}, {"min_robust_accuracy": 0.7, "fail_above": 0.1}, 1),
        ({"held": 6, "broken": 3, "error": 1}, {"min_robust_accuracy": 0.7, "fail_above": 0.9}, 3),
        ({"already_wrong": 5}, {"fail_above": 0.5}, 3),
        ({"already_wrong": 5}, {"min_robust_accuracy": 0.0}, 3),
        ({"error": 5}, {"fail_above": 1.0}, 3),
    ],
)
def test_exit_status_depends_on_gates_and_completeness(tmp_path, status_counts, settings, expected_status):
    assert (
        make_run(tmp_path, make_rows_by_status(**status_counts), PASSED_CONTROL_DETAIL, **settings).exit_status
        == expected_status
    )


def test_gate_is_undecided_with_swapped_class_names(tmp_path):
    swapped_rows = [
        make_row(f"{label}{index}", "already_wrong", label=label, clean_label=prediction)
        for label, prediction in (("cat", "dog"), ("dog", "cat"))
        for index in range(3)
    ]
    results = make_run(
        tmp_path, [*swapped_rows, make_row("fox", "held", label="fox", clean_label="fox")], fail_above=0.5
    )
    assert results.exit_status == 3
    assert "'cat' and 'dog'" in results.verdict
    assert not results.verdict.startswith("Held")


LOCAL_MODEL_SETTINGS = {"identity": {"weights": "0a1b"}, "attacks": {"auto": {}}}


def get_gate_status(directory, detail=PASSED_CONTROL_DETAIL, broken_count=0, **settings):
    rows = [make_row(index, "broken" if index < broken_count else "held", attack="auto") for index in range(4)]
    return make_run(directory, rows, detail, **{"min_robust_accuracy": 0.5} | settings).exit_status


@pytest.mark.parametrize(
    ("settings", "expected_status"),
    [
        ({"is_white_box_applicable": False}, 0),
        ({"is_white_box_applicable": True}, 3),
        ({"is_white_box_applicable": True, "min_robust_accuracy": 0}, 0),
        ({"is_white_box_applicable": True, "broken_count": 3}, 1),
        ({"is_white_box_applicable": True, "min_robust_accuracy": None, "fail_above": 0}, 0),
        ({"is_white_box_applicable": True, "min_robust_accuracy": None}, 0),
    ],
)
def test_gate_is_undecided_only_if_an_applicable_white_box_attack_is_missing(tmp_path, settings, expected_status):
    assert get_gate_status(tmp_path, white_box_skip_reason="any text", **settings) == expected_status


@pytest.mark.parametrize(("broken_count", "expected_status"), [(0, 0), (1, 3), (3, 1)])
def test_gate_does_not_pass_with_masked_gradients(tmp_path, broken_count, expected_status):
    detail = FAILED_WHITE_BOX_DETAIL
    assert (
        get_gate_status(tmp_path, detail, broken_count, white_box_skip_reason="", is_white_box_applicable=True)
        == expected_status
    )


@pytest.mark.parametrize(
    ("settings", "expected_status"),
    [
        (LOCAL_MODEL_SETTINGS, 3),
        (LOCAL_MODEL_SETTINGS | {"white_box_skip_reason": "JPEG compression has no gradient"}, 3),
        (LOCAL_MODEL_SETTINGS | {"white_box_skip_reason": "", "detail": FAILED_WHITE_BOX_DETAIL}, 3),
        (LOCAL_MODEL_SETTINGS | {"white_box_skip_reason": "--ceiling is off"}, 0),
        (LOCAL_MODEL_SETTINGS | {"attacks": {"square": {}}}, 0),
        (LOCAL_MODEL_SETTINGS | {"identity": {}}, 0),
        (LOCAL_MODEL_SETTINGS | {"identity": {"address": "http://127.0.0.1"}}, 0),
    ],
)
def test_white_box_applicability_is_inferred_for_legacy_records(tmp_path, settings, expected_status):
    assert get_gate_status(tmp_path, **settings) == expected_status
