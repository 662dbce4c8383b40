import shlex
import subprocess
from pathlib import Path

import pytest
from support import tints
from support.synthetic_runs import make_row, make_rows_by_status, make_run

from blindprobe import Results
from blindprobe.cli.app import run_cli
from blindprobe.report.remedies import REMEDIES

pytestmark = pytest.mark.slow

AUDIT_ARGUMENTS = ["audit", "py:support.tints:model", "my images", "--out", "run", "--budget", "40"]


@pytest.fixture
def run_audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_audit(margins, *options):
        tints.save_dataset(Path("my images"), margins)
        run_cli([*AUDIT_ARGUMENTS, *options])
        return Results.load("run")

    return run_audit


def run_step_command(results, action_prefix):
    """Run the command of the step whose action begins with `action_prefix`, and return its exit status."""
    (step,) = (step for step in results.next_steps if step.action.startswith(action_prefix))
    return run_cli(shlex.split(step.command)[1:])


@pytest.mark.parametrize("cap_arguments", [["--max-queries", "150"], ["--price", "1.5", "--max-cost", "0.2"]])
def test_suggested_cap_completes_the_run(run_audit, capsys, cap_arguments):
    capped_run = run_audit([tints.LARGE_MARGIN] * 3, *cap_arguments)
    assert not capped_run.complete and "Next: Raise the cap." in capsys.readouterr().out
    assert run_step_command(capped_run, "Raise the cap") == 0
    assert Results.load("run").complete


def test_steps_after_failed_attacks_extend_the_run_and_raise_its_cap(run_audit):
    robust_run = run_audit([tints.LARGE_MARGIN] * 2, "--limit", "3", "--max-queries", "200")
    assert run_step_command(robust_run, "Test more images") == 0
    assert run_step_command(Results.load("run"), "Raise the query budget") == 0
    assert [row.queries for row in Results.load("run").rows] == [160] * 6
    assert run_step_command(Results.load("run"), "Add a gate") == 0
    assert Results.load("run-next").gates


def test_eps_min_suggests_an_audit_at_the_median_distance(run_audit):
    eps_min_run = run_audit([tints.SMALL_MARGIN], "--eps", "min")
    assert run_step_command(eps_min_run, "Audit at a fixed epsilon") == 0
    assert Results.load("run-fixed").record.threat.ball.eps == pytest.approx(eps_min_run.metrics.median_distance.value)


def test_success_suggests_a_sweep_without_the_gate(run_audit):
    vulnerable_run = run_audit([tints.SMALL_MARGIN], "--fail-above", "0.1")
    arguments = shlex.split(vulnerable_run.next_steps[0].command)
    assert arguments[:4] == ["blindprobe", "sweep", *AUDIT_ARGUMENTS[1:3]] and arguments[-2:] == ["--out", "run-sweep"]
    assert "--fail-above" not in arguments and "run" not in arguments
    assert run_cli([*arguments[1:], "--vary", "defence=label"]) == 0


def test_checksum_file_is_accepted_by_sha256sum(run_audit):
    run_audit([tints.SMALL_MARGIN])
    process = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd="run", capture_output=True, text=True, check=True)
    assert process.stdout.count(": OK") == 6


@pytest.mark.parametrize(
    ("query_counts", "expected_text"),
    [
        ([2, 3, 9, 800], "is not enough. 3 of 4 attacks succeeded within 10 queries"),
        ([5, 150, 400, 1500], "A limit of 100 near-duplicate queries would have stopped 3 of 4 attacks"),
    ],
)
def test_query_limit_step_depends_on_the_query_counts(tmp_path, query_counts, expected_text):
    results = make_run(tmp_path, [make_row(count, "broken", count) for count in query_counts], budget=2000)
    assert expected_text in str(results.next_steps[1])


@pytest.mark.parametrize(
    ("status_counts", "expected_action"),
    [
        ({"blocked": 2, "held": 1}, "Unblock the audit."),
        ({"pending": 1, "held": 1}, "Finish the audit."),
        ({"abstained": 1, "held": 1}, "Check how refusals are handled."),
        ({"not_applicable": 2}, "Choose other images."),
    ],
)
def test_first_step_depends_on_the_status(tmp_path, status_counts, expected_action):
    assert make_run(tmp_path, make_rows_by_status(**status_counts)).next_steps[0].action == expected_action


@pytest.mark.parametrize(
    ("other_status", "expected_actions"),
    [("held", ["Limit each caller's queries."]), ("blocked", []), ("gave_up", [])],
)
def test_fast_successes_on_half_of_the_images_do_not_rule_out_a_query_limit(tmp_path, other_status, expected_actions):
    rows = [make_row(0, "broken", 2), make_row(1, "broken", 3), *make_rows_by_status(**{other_status: 2})]
    actions = [step.action for step in make_run(tmp_path, rows).next_steps]
    assert [action for action in actions if "limit" in action.lower()] == expected_actions


@pytest.mark.parametrize("reason_code", REMEDIES)
def test_first_step_depends_on_the_reason_code(tmp_path, reason_code):
    status = "error" if reason_code in ("image_error", "victim_error", "attack_error", "file_missing") else "gave_up"
    results = make_run(
        tmp_path, [make_row(0, status, reason_code=reason_code, stop_reason="the scores tie"), make_row(1, "held")]
    )
    assert results.next_steps[0].action == REMEDIES[reason_code].action


@pytest.mark.parametrize(("gate_settings", "expected_exit_status"), [({}, 0), ({"fail_above": 0.5}, 3)])
def test_failed_positive_control_suggests_an_image_of_another_class(tmp_path, gate_settings, expected_exit_status):
    rows = [make_row(index, "gave_up", reason_code="positive_control_failed") for index in range(3)]
    results = make_run(tmp_path, rows, **gate_settings)
    assert results.exit_status == expected_exit_status
    for text in (results.verdict_parts.headline, str(results.next_steps[0])):
        assert "could not have succeeded" in text and "another class" in text and "--starts DIRECTORY" in text


def test_failed_positive_control_step_comes_first(tmp_path):
    rows = [*make_rows_by_status(error=3, broken=1), make_row(0, "gave_up", reason_code="positive_control_failed")]
    assert make_run(tmp_path, rows).next_steps[0].action == REMEDIES["positive_control_failed"].action


def test_vulnerable_class_is_named_only_if_significant(tmp_path):
    def get_training_explanation(cat_success_count):
        rows = [
            make_row(f"cat{index}", "broken" if index < cat_success_count else "held", label="cat")
            for index in range(10)
        ]
        rows += [make_row(f"dog{index}", "broken" if index < 2 else "held", label="dog") for index in range(10)]
        for row in rows:
            row.clean_label = row.label
        return make_run(tmp_path / str(cat_success_count), rows).next_steps[-1].explanation

    assert "The least robust class is cat, where 10 of 10 attacks succeeded" in get_training_explanation(10)
    assert "least robust" not in get_training_explanation(3)
