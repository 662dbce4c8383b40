"""Run an attack in a setting: built-in attacks in an audit, and reference implementations against an oracle."""

import contextlib
import sys
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from blindprobe import Problem
from blindprobe.attacks.problem import AttackLog
from blindprobe.attacks.registry import make_attack
from blindprobe.store.row import Row, Status
from table.grid import BenchmarkSetting
from table.oracle import AttackFinished, CountingOracle
from table.victim import BenchmarkVictim

AUTO = "auto"  # attack name for `auto` with the default surrogates
AUTO_WITHOUT_SURROGATES = "auto-alone"  # attack name for `auto` without surrogates, comparable to the baselines
_DECISION_BASED_BASELINES = ("rays", "adba", "sign-flip", "hopskipjump", "cgba")
BASELINES = ("square", "ppba", "simba", "bandits", "nes", "partial-info", "label-only", *_DECISION_BASED_BASELINES)
# Maps each reference implementation to the built-in attack of the same method.
REFERENCE_ATTACKS = {
    "torchattacks-square": "square",
    "art-square": "square",
    "foolbox-hopskipjump": "hopskipjump",
    "art-hopskipjump": "hopskipjump",
}
ATTACK_GROUPS = {
    "baselines": BASELINES,
    "peers": tuple(REFERENCE_ATTACKS),
    "all": (AUTO, AUTO_WITHOUT_SURROGATES, *BASELINES, *REFERENCE_ATTACKS),
}


def supports_setting(name: str, setting: BenchmarkSetting) -> bool:
    return make_attack(_get_builtin_attack_name(name)).refusal(replace(setting.threat, has_surrogates=True)) is None


def get_equivalent_setting(name: str, setting: BenchmarkSetting) -> BenchmarkSetting:
    """Return the setting under which results are cached. Decision-based attacks ignore scores, so they reuse one."""
    return (
        setting.to_decision_based()
        if _get_builtin_attack_name(name).partition(":")[0] in _DECISION_BASED_BASELINES
        else setting
    )


def run_builtin_attack(
    name: str, victim: BenchmarkVictim, setting: BenchmarkSetting, image_names: Collection[str], directory: Path
) -> list[Row]:
    attack = _get_builtin_attack_name(name)
    uses_surrogates = name != AUTO_WITHOUT_SURROGATES and make_attack(attack).uses_surrogates
    results = victim.audit_images(
        setting, image_names, directory, attack=attack, surrogates="default" if uses_surrogates else "none"
    )
    if results.record.stopped:
        sys.exit(f"{name} stopped in {setting.name}: {results.record.stopped}")
    for row in results.rows:
        if row.status is Status.ERROR:
            sys.exit(f"{name} failed on {row.image} in {setting.name}: {row.stop_reason}")
    return results.rows


def run_reference_attack(name: str, victim: BenchmarkVictim, image_name: str, problem: Problem) -> int | None:
    """Return the query count at the first success, or None if the attack ends or exhausts the budget without one."""
    from table import reference_attacks  # importing these libraries takes seconds

    oracle = CountingOracle(victim.get_visible_scores, replace(problem, log=AttackLog()))
    with contextlib.suppress(AttackFinished):
        reference_attacks.run_attack(name, oracle, seed=zlib.crc32(Path(image_name).name.encode()))
    return oracle.query_count if oracle.has_succeeded else None


def _get_builtin_attack_name(name: str) -> str:
    return AUTO if name == AUTO_WITHOUT_SURROGATES else REFERENCE_ATTACKS.get(name, name)
