import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from support.models import SHAPE, make_image

from blindprobe import Results
from blindprobe.attacks.registry import make_attack
from blindprobe.cli.app import run_cli
from blindprobe.reproduce.experiment import INCEPTION, RESNET, VGG, Metric
from blindprobe.reproduce.reproduction import EXPERIMENTS
from blindprobe.testing.toy import GRAY, get_class_patterns

pytestmark = pytest.mark.slow

CLASS_COUNT = 20
INPUT_ARGUMENTS = ["--mean", "0", "--std", "1", "--input-range", "0,255", "--layout", "nhwc"]


def make_linear_weights():
    """Return weights for the toy model's six classes, and for enough random classes to fill a top-10 response."""
    extra_patterns = np.random.default_rng(0).choice([-1.0, 1.0], (CLASS_COUNT - 6, *SHAPE))
    return np.float32(
        np.concatenate([get_class_patterns(SHAPE), extra_patterns]).reshape(CLASS_COUNT, -1).T / np.prod(SHAPE)
    )


@pytest.fixture
def reproduce(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command on a linear ONNX model, and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    weights = make_linear_weights()
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("Gemm", ["flat", "w", "b"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", *SHAPE])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", CLASS_COUNT])],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(-GRAY * weights.sum(axis=0), "b")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "model.onnx")
    (tmp_path / "images").mkdir()
    for label in range(3):
        Image.fromarray(make_image(label, 2 + label)).save(f"images/{label}.png")

    def run_reproduce_command(name, *arguments, victim=("model.onnx", *INPUT_ARGUMENTS, "--workers", "1")):
        return run_cli(["reproduce", name, "--images", "images", "--victim", *victim, *arguments]), *capsys.readouterr()

    return run_reproduce_command


def parse_table(text):
    """Return the cells of each row of a Markdown table, keyed by method."""
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|"]
    return {row[0]: row[1:] for row in rows[2:]}


def load_runs(directory):
    return [Results.load(path.parent) for path in sorted(directory.rglob("run.db"))]


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "li-table1"])
def test_each_experiment_writes_its_table_and_figure(reproduce, tmp_path, name):
    budget = {"ilyas-table1": "5001", "ilyas-figure2": "400"}.get(name, "110")
    exit_status, stdout, stderr = reproduce(
        name, "-n", "1", "--budget", budget, *["--starts", "images"] * ("ilyas" in name)
    )
    assert exit_status == 0, stderr
    assert [(method, row[0]) for method, row in parse_table(stdout).items()] == [
        (setup.method, "1") for setup in EXPERIMENTS[name].setups
    ]
    assert (tmp_path / "reproduced" / f"{name}.md").read_text() in stdout
    if "figure" in name:
        assert np.asarray(Image.open(f"reproduced/{name}.png").convert("L")).std() > 5


def test_white_box_experiment_runs_on_a_torch_module(reproduce, tmp_path):
    np.save("weights.npy", make_linear_weights())
    (tmp_path / "white.py").write_text(
        "import numpy, torch\n"
        "class Linear(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return (x.flatten(1) - 128) @ torch.from_numpy(numpy.load('weights.npy'))\n"
        "model = Linear()\n"
    )
    exit_status, stdout, stderr = reproduce("li-table1", victim=("py:white.py:model", *INPUT_ARGUMENTS, "--size", "8"))
    assert exit_status == 0, stderr
    attacked_count, success_rate, _, mean_l2, published_l2 = parse_table(stdout)["BIM+A"]
    assert (attacked_count, success_rate[:4], published_l2) == ("3", "100%", "2.06")
    assert float(mean_l2) == pytest.approx(0.25, abs=0.01)


def test_output_has_a_forecast_then_reproduced_and_published_values(reproduce, tmp_path):
    _, stdout, _ = reproduce("li-table4", "--only", "ppba")
    (results,) = load_runs(tmp_path)
    record, query_counts = results.record, [row.queries for row in results.rows]
    assert tuple(record.to_settings()[name] for name in ("norm", "eps", "pixels", "budget")) == (
        "linf",
        0.05,
        "float",
        2000,
    )
    assert parse_table(stdout)["PPBA"][:3] == ["3", "100% (43.9% to 100%)", "96.6%"]
    assert float(parse_table(stdout)["PPBA"][3]) == pytest.approx(np.mean(query_counts), rel=0.01)
    assert re.search(r"about 1,443 queries .* at most 6,000\. That takes about \d+ second", stdout.splitlines()[1])


def test_dry_run_sends_no_queries(reproduce, tmp_path):
    exit_status, stdout, _ = reproduce(
        "li-cloud-vision", "--dry-run", "--rate", "2", victim=("py:support.models:logits",)
    )
    assert (exit_status, load_runs(tmp_path)) == (0, [])
    assert "about 50 minutes at 2 queries per second" in stdout


def test_figure_reuses_the_runs_of_its_table(reproduce, tmp_path):
    _, table_stdout, _ = reproduce("li-table3", "--only", "PPBA", "--only", "NES")
    sent_counts = [results.sent for results in load_runs(tmp_path)]
    _, figure_stdout, _ = reproduce("li-figure2", "--only", "PPBA", "--only", "NES")
    assert "about 0 queries left" in figure_stdout and parse_table(table_stdout) == parse_table(figure_stdout)
    assert all(
        results.sent <= sent_count + 8 for results, sent_count in zip(load_runs(tmp_path), sent_counts, strict=True)
    )


def test_max_queries_limits_the_total_of_all_audits_and_they_resume(reproduce, tmp_path):
    arguments = ("li-table3", "--budget", "30", "--eps", "0.01")
    exit_status, stdout, _ = reproduce(*arguments, "--max-queries", "250")
    assert exit_status == 3 and "unfinished" in stdout
    assert 180 < sum(results.sent for results in load_runs(tmp_path)) <= 250
    exit_status, stdout, _ = reproduce(*arguments)
    assert exit_status == 0 and [row[0] for row in parse_table(stdout).values()] == ["3"] * 6


def test_unreadable_image_is_reported_and_excluded_from_the_success_rate(reproduce, tmp_path):
    (tmp_path / "images" / "truncated.png").write_bytes(b"\x89PNG")
    exit_status, stdout, _ = reproduce("li-table4", "--only", "PPBA")
    assert exit_status == 3 and "1 image excluded after an error" in stdout
    assert parse_table(stdout)["PPBA"][:2] == ["3", "100% (43.9% to 100%)"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["table9"], "choose from ilyas-table1"),
        (["li-table3", "--only", "square"], "expected one of NES, "),
        (["li-table3", "-n", "0"], "-n must be at least 1"),
        (["li-table3", "--budget", "0"], "--budget must be greater than 0"),
        (["li-table1"], "gradients of a local torch model"),
    ],
)
def test_invalid_input_is_a_usage_error(reproduce, arguments, expected_message):
    exit_status, _, stderr = reproduce(*arguments)
    assert exit_status == 2 and expected_message in stderr


def test_command_without_a_name_lists_the_experiments(capsys):
    assert run_cli(["reproduce"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)


def test_attack_spec_uses_the_published_subspace_dimension_of_each_victim():
    for setup in EXPERIMENTS["li-table2"].setups + EXPERIMENTS["li-table3"].setups:
        dimensions = [make_attack(setup.build_attack_spec(victim)).m for victim in (RESNET, VGG, INCEPTION, "other")]
        assert dimensions == ([1500, 2000, 4000, None] if re.search(r"\+|P.BA", setup.method) else [None] * 4)


def test_published_values_are_mutually_consistent():
    """Detect transcription errors: the success rate and mean queries determine the overall mean and the area."""
    setups = [setup for table_number in (2, 3, 4) for setup in EXPERIMENTS[f"li-table{table_number}"].setups]
    for published_values in (
        published_values for setup in setups for published_values in setup.published_values.values()
    ):
        success_rate, mean_queries_all = (
            published_values[Metric.SUCCESS_RATE],
            published_values[Metric.MEAN_QUERIES_ALL],
        )
        assert success_rate * published_values[Metric.MEAN_QUERIES] + (1 - success_rate) * 2000 == pytest.approx(
            mean_queries_all, abs=12
        )
        assert published_values.get(Metric.AUC, 2000 - mean_queries_all) == pytest.approx(
            2000 - mean_queries_all, abs=40
        )
