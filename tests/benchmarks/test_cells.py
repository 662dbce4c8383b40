"""The oracle and tables of cells.py, on a model whose prediction changes once the first pixel exceeds a threshold."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from blindprobe.arrays import to_unit_range

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from cells import measure_builtin_attack
from table.cache import ResultCache
from table.grid import SETTINGS, BenchmarkSetting
from table.markdown import format_tables
from table.oracle import AttackFinished, CountingOracle
from table.runners import BASELINES, supports_setting
from table.victim import BenchmarkVictim

SETTING = BenchmarkSetting("label", "untargeted", "linf", "8/255", 50, image_count=6)


def make_gray_image(level, dtype=np.uint8):
    return np.full((2, 2, 3), level if dtype == np.uint8 else level / 255, dtype)


def make_threshold_victim(threshold, directory, levels=(100,)):
    """Write two images for each of `levels`, so that each half of the manifest contains every level."""

    def compute_logits(image):
        return np.array([threshold, to_unit_range(image)[0, 0, 0] * 255.0]) / 10 - 20

    lines = ["image,label,target,start"]
    for index, level in enumerate(levels * 2):
        Image.fromarray(make_gray_image(level)).save(directory / f"{index}.png")
        lines.append(f"{index}.png,0,1,start.png")
    Image.fromarray(make_gray_image(200)).save(directory / "start.png")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return BenchmarkVictim(
        lambda images: np.stack([compute_logits(image) for image in images]), {}, directory, compute_logits
    )


@pytest.fixture
def make_oracle(tmp_path):
    def create_oracle(threshold):
        victim = make_threshold_victim(threshold, tmp_path)
        (problem,) = victim.collect_problems(SETTING, "first").values()
        return CountingOracle(victim.get_visible_scores, problem)

    return create_oracle


def test_oracle_stops_only_at_a_success_within_eps_and_does_not_count_repeats(make_oracle):
    oracle = make_oracle(107.5)
    assert [oracle.query_image(make_gray_image(level)).met for level in (100, 109, 107, 109)] == [
        False,
        True,
        False,
        True,
    ]
    with pytest.raises(AttackFinished):
        oracle.query_image(make_gray_image(108))
    assert (oracle.has_succeeded, oracle.query_count) == (True, 3)


def test_oracle_accepts_a_float_example_only_if_adversarial_after_quantization(make_oracle):
    oracle = make_oracle(107.2)
    assert oracle.query_image(make_gray_image(107.4, np.float32)).met
    with pytest.raises(AttackFinished):
        oracle.query_image(make_gray_image(107.6, np.float32))
    assert (oracle.has_succeeded, oracle.query_count) == (True, 2)


def test_collect_problems_returns_the_first_attackable_images_of_the_half(tmp_path):
    victim = make_threshold_victim(110.5, tmp_path, levels=(100, 120, 101, 102))
    problems = victim.collect_problems(
        BenchmarkSetting("label", "targeted", "linf", "8/255", 50, image_count=2), "second"
    )
    assert [Path(image_path).name for image_path in problems] == ["4.png", "6.png"]
    assert [problem.pixels[0, 0, 0] for problem in problems.values()] == [100, 101]
    assert all(
        victim.get_visible_scores(problem.start, problem.threat).top_label == "1" for problem in problems.values()
    )


@pytest.mark.parametrize(("name", "attack"), [("sign-flip", "sign-flip"), ("auto-alone", "auto")])
def test_builtin_attack_query_counts_equal_those_of_an_audit(tmp_path, name, attack):
    victim, cache = make_threshold_victim(108.5, tmp_path, levels=(107, 100)), ResultCache(tmp_path / "cache")
    problems = victim.collect_problems(SETTING, "first")
    measure_builtin_attack(name, victim, SETTING, problems, cache)
    vulnerable_row, robust_row = victim.audit_images(SETTING, problems, tmp_path / "audit", attack=attack).rows
    assert vulnerable_row.status == "broken" != robust_row.status
    assert list(cache.read_query_counts(SETTING, name).values()) == [vulnerable_row.queries, None]


def test_every_setting_has_an_applicable_baseline():
    assert len(SETTINGS["small"]) == 22
    assert all(
        any(supports_setting(name, setting) for name in BASELINES)
        for settings in SETTINGS.values()
        for setting in settings
    )


@pytest.mark.parametrize(("auto_query_counts", "is_worse"), [([20] * 5 + [None], True), ([9] * 5 + [None], False)])
def test_table_marks_auto_as_worse_only_if_significant(tmp_path, auto_query_counts, is_worse):
    cache = ResultCache(tmp_path)
    for name, query_counts in {
        "auto-alone": auto_query_counts,
        "adba": [10] * 6,
        "rays": [15] * 6,
        "sign-flip": [1],
    }.items():
        cache.write_query_counts(SETTING, name, dict(enumerate(query_counts)))
    row = format_tables(cache, [SETTING]).splitlines()[2]
    assert (
        f"| 5/6, {(sum(auto_query_counts[:5]) + SETTING.budget) / 6:.0f}, {auto_query_counts[0]} | adba: 6/6, 10, 10 |"
        in row
    )
    assert ("worse" in row) == is_worse
