"""The command's output and exit status."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from support.models import FADE, NOISE

from blindprobe import Results
from blindprobe.attacks.registry import ATTACKS

pytestmark = pytest.mark.slow

REQUIRED_COLUMNS = {
    "image",
    "attack",
    "method",
    "status",
    "stop_reason",
    "queries",
    "distance",
    "clean_label",
    "final_label",
    "file",
}


def test_audit_prints_threat_model_then_verdict_and_writes_the_run_directory(audit_arguments, run_command):
    exit_status, stdout, stderr = run_command(audit_arguments())
    assert (exit_status, stderr) == (0, "")
    assert stdout.startswith("Threat model")
    assert (
        stdout.index("8/255")
        < stdout.index("Broken: the attack succeeded on 1 of 2 images")
        < stdout.index("run/report.html")
    )
    assert not {"\r", "\x1b"} & set(stdout)
    with Path("run/results.csv").open(encoding="utf-8-sig") as file:
        vulnerable_row, robust_row = csv.DictReader(file)
    assert set(vulnerable_row) >= REQUIRED_COLUMNS
    assert [(row["image"], row["status"], row["queries"]) for row in (vulnerable_row, robust_row)] == [
        ("easy.png", "broken", "4"),
        ("hard.png", "held", "20"),
    ]
    assert Path("run", vulnerable_row["file"]).is_file()
    assert json.loads(Path("run/summary.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [("--fail-above 0.5", 0), ("--fail-above 0.4", 1), ("--min-robust-accuracy 0.6", 1), ("--max-queries 30", 3)],
)
def test_exit_status_reflects_gates_and_query_limit(audit_arguments, run_command, options, expected_status):
    assert run_command(audit_arguments(*options.split()))[0] == expected_status


def test_json_output_contains_only_the_summary_when_the_model_prints(audit_arguments, run_command):
    Path("printing.py").write_text(
        "from support.models import logits\nprint('loading')\ndef f(x): print(1); return logits(x)"
    )
    exit_status, stdout, stderr = run_command(audit_arguments("--json", "--fail-above", "0", model="py:printing.py:f"))
    assert json.loads(stdout) == json.loads(Path("run/summary.json").read_text())
    assert (exit_status, "Broken" in stderr) == (1, True)


def test_recorded_command_reproduces_the_rows(audit_arguments, run_command):
    run_command(
        audit_arguments(
            "--attack", "square:area=0.3", "--attack", NOISE, "--seed=-3", "--eps", "0.05", "--access", "top-3"
        )
    )
    first_results = Results.load("run")
    Path("run").rename("first")
    assert run_command(first_results.record.command[1:])[0] == 0
    assert Results.load("run").rows == first_results.rows


@pytest.mark.parametrize(
    ("invalid_input", "expected_text"),
    [
        ({"images": "gone"}, "no such file or directory: gone"),
        ({"model": "resnet"}, "timm:NAME, hf:REPO_OR_DIR"),
        ({"model": "py:gone.py:f"}, "gone.py"),
        ({"model": "py:support.models:nothing"}, "no attribute 'nothing'"),
        ({"model": "py:support.models:LARGE_MARGIN"}, "must be a function"),
        ({"model": "py:numpy:zeros_like"}, r"expected scores of shape"),
        ({"output_directory": "set"}, "contains other files"),
        ({"output_directory": "set/easy.png"}, "easy.png"),
        ("--eps 8", "did you mean 8/255"),
        ("--eps 0,03", "fraction such as 8/255"),
        ("--eps nan", "fraction such as 8/255"),
        ("--eps 1/0", "fraction such as 8/255"),
        ("--norm l1", "l2"),
        ("--budget 0", "--budget must be greater than 0"),
        ("--budget many", "many"),
        ("--limit 0", "--limit"),
        ("--workers 0", "--workers"),
        ("--goal hide", "--goal must be"),
        ("--goal evict:0", "--goal must be"),
        ("--goal targeted --target cat --attack square", "'cat'"),
        ("--goal targeted --starts gone", "gone"),
        ("--target 1", "--goal targeted"),
        ("--access top5", "top-K"),
        ("--pixels jpeg:0", "1 to 100"),
        ("--attack sqare", "choose from auto, square"),
        ("--attack square:size=3", "unknown parameter 'size'"),
        ("--attack square:area=2", "area must be"),
        ("--attack py:support.models:make_image", "not a subclass"),
        ("--fail-above 5", "fraction from 0 to 1"),
        ("--fail-above nan", "finite"),
        ("--eps min --fail-above 0.1", "a gate requires a fixed --eps"),
        ("--max-cost 5", "--price"),
        ("--classes gone.txt", "gone.txt"),
        ("--size big", "--size"),
        ("--size 100000", "--size"),
        ("--surrogates none,resnet18", "must be default, imagenet, none, or comma-separated names"),
        ("--epsilon 3", "--epsilon"),
        ("--config gone.toml", "gone.toml"),
    ],
)
def test_invalid_input_exits_with_a_one_line_usage_error(audit_arguments, run_command, invalid_input, expected_text):
    exit_status, stdout, stderr = run_command(
        audit_arguments(**invalid_input) if isinstance(invalid_input, dict) else audit_arguments(*invalid_input.split())
    )
    assert (exit_status, stdout) == (2, "")
    assert stderr.startswith("blindprobe: ")
    assert expected_text in stderr
    assert len(stderr.splitlines()) == 1


def test_command_line_overrides_the_toml_config(audit_arguments, run_command):
    settings = (
        f'\ufeffattack = ["{FADE}", "square"]\r\neps = 0.05\r\nbudget = 9\r\nfail_above = 0\r\nout = "run"\r\nseed = 4'
    )
    Path("audit.toml").write_text(settings, encoding="utf-8")
    exit_status, _, _ = run_command([*audit_arguments()[:3], "--config", "audit.toml", "--seed", "5"])
    record = Results.load("run").record
    assert (exit_status, list(record.attacks), record.threat.ball.eps, record.threat.budget, record.seed) == (
        1,
        [FADE, "square"],
        0.05,
        9,
        5,
    )


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ("fail_abov = 0.1", "fail-abov"),
        ("[audit]\nfail_above = 0.1", "audit"),
        ("eps = 8/255", "line 1"),
        ('seed = "x"', "seed"),
        ("eps = 8", "did you mean 8/255"),
    ],
)
def test_invalid_toml_setting_is_a_usage_error(audit_arguments, run_command, settings, expected_text):
    Path("audit.toml").write_text(settings)
    exit_status, _, stderr = run_command(audit_arguments("--config", "audit.toml"))
    assert (exit_status, expected_text in stderr) == (2, True)


def test_attacks_command_lists_requirements_parameters_and_papers(run_command):
    assert all(f"{name}: " in run_command(["attacks"])[1] for name in ATTACKS)
    entries = {entry["name"]: entry for entry in json.loads(run_command(["attacks", "--json"])[1])}
    square_entry = entries["square"]
    assert (square_entry["needs"]["scores"], "area" in square_entry["parameters"], "2020" in square_entry["paper"]) == (
        True,
        True,
        True,
    )
    assert "step=1" in run_command(["attacks", FADE])[1]


def test_custom_attack_takes_parameters_and_its_exception_fails_only_one_image(audit_arguments, run_command):
    Path("my attack.py").write_text(
        "from support.models import Fade\n"
        "class Mine(Fade):\n"
        "    def search(self, problem, rng):\n"
        "        assert problem.clean.margin < 10, 'too far'\n"
        "        return super().search(problem, rng)\n"
    )
    assert run_command(audit_arguments(*shlex.split("--attack 'py:my attack.py:Mine:step=3'")))[0] == 3
    vulnerable_row, robust_row = Results.load("run").rows
    assert (vulnerable_row.status, vulnerable_row.queries, robust_row.status) == ("broken", 6, "error")
    assert "AssertionError: too far" in robust_row.stop_reason


def test_resume_rejects_a_modified_attack_file(audit_arguments, run_command):
    source = "from support.models import Fade, Noise\nclass Mine({}): pass"
    Path("changing.py").write_text(source.format("Noise"))
    run_command(audit_arguments("--attack", "py:changing.py:Mine"))
    Path("changing.py").write_text(source.format("Fade"))
    exit_status, _, stderr = run_command(audit_arguments("--attack", "py:changing.py:Mine"))
    assert (exit_status, "--attack" in stderr) == (2, True)


def test_terminal_escape_sequences_in_file_names_are_escaped(audit_arguments, run_command):
    Path("set/\x1b[2J.png").touch()
    _, stdout, _ = run_command(audit_arguments("--label-column", "none", images="set"))
    assert "[2J.png" in stdout
    assert "\x1b" not in stdout
