"""Measure `auto`, the built-in baselines and other libraries' attacks in each setting of access, goal and norm.

    python benchmarks/cells.py PHOTOS --attack all

Built-in attacks run through `blindprobe.audit`. Repeating the command resumes the benchmark. requirements.txt lists the
other libraries.
"""

import functools
import itertools
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
from platformdirs import user_cache_path
from table.cache import ResultCache
from table.grid import SETTINGS, BenchmarkSetting
from table.markdown import format_tables
from table.runners import ATTACK_GROUPS, REFERENCE_ATTACKS, run_builtin_attack, run_reference_attack, supports_setting
from table.victim import BenchmarkVictim

from blindprobe import Problem
from blindprobe.store.row import Status

DEFAULT_CACHE_DIRECTORY = user_cache_path("blindprobe-benchmarks") / "cell-results"


def main(
    image_directory: Annotated[Path, cyclopts.Parameter(name="--photos")],
    *,
    victim: Literal["small", "quick"] = "small",
    attack: tuple[str, ...] = (),
    cell: tuple[str, ...] = ("*",),
    half: Literal["first", "second"] = "second",
    count: int | None = None,
    rerun: bool = False,
    each: bool = False,
    cache: Path = DEFAULT_CACHE_DIRECTORY,
) -> None:
    """Run the attacks that have no cached results, then print the tables as Markdown.

    Parameters
    ----------
    image_directory
        A directory with manifest.csv, whose columns are image, label, target and start.
    victim
        The 32 px network of victims/small.py, or MobileNetV3-Small.
    attack
        An attack as for `blindprobe audit`, auto-alone (without surrogates), a reference implementation such as
        art-square, or a group: baselines, peers (the reference implementations) or all. Repeatable.
    cell
        A pattern for ACCESS/GOAL/NORM, such as 'label/*/linf'. Repeatable.
    half
        The half of the manifest: the first is for tuning, the second for reporting.
    count
        The number of images per setting, instead of the setting's default.
    rerun
        Discard the cached results of the chosen attacks in the chosen settings.
    each
        Also print the result of each chosen attack.
    cache
        The cache directory. Use a separate one for each set of images.
    """
    attack_names = [name for selector in attack for name in ATTACK_GROUPS.get(selector, [selector])]
    settings = [setting for setting in SETTINGS[victim] if any(fnmatch(setting.name, pattern) for pattern in cell)]
    if not settings:
        sys.exit(f"--cell matches none of {', '.join(setting.name for setting in SETTINGS[victim])}")
    settings = [replace(setting, image_count=count or setting.image_count) for setting in settings]
    result_cache = ResultCache(cache / victim / half)
    jobs = [
        (setting, name)
        for setting, name in itertools.product(settings, attack_names)
        if supports_setting(name, setting)
    ]
    if rerun:
        for setting, name in jobs:
            result_cache.write_query_counts(setting, name, {})
            result_cache.remove_run(setting, name)
    get_victim = functools.cache(lambda: BenchmarkVictim.from_name(victim, image_directory))
    get_problems = functools.lru_cache(maxsize=1)(lambda setting: get_victim().collect_problems(setting, half))
    for setting, name in jobs:
        if len(result_cache.read_query_counts(setting, name)) >= setting.image_count:
            continue
        print(setting.name, name, file=sys.stderr)
        problems = get_problems(setting)
        if len(problems) < setting.image_count:
            sys.exit(f"the {half} half has only {len(problems)} usable images for {setting.name}; lower --count")
        measure_attack = measure_reference_attack if name in REFERENCE_ATTACKS else measure_builtin_attack
        measure_attack(name, get_victim(), setting, problems, result_cache)
    print(format_tables(result_cache, settings, attack_names if each else ()))


def measure_builtin_attack(
    name: str, victim: BenchmarkVictim, setting: BenchmarkSetting, problems: dict[str, Problem], cache: ResultCache
) -> None:
    """Audit all the setting's images in one run, since surrogates learn the label mapping from the other images."""
    rows = {
        row.image: row
        for row in run_builtin_attack(name, victim, setting, problems, cache.get_run_directory(setting, name))
    }
    query_counts = {
        image_name: rows[image_name].queries if rows[image_name].status is Status.BROKEN else None
        for image_name in problems
    }
    cache.write_query_counts(setting, name, query_counts)
    cache.remove_run(setting, name)


def measure_reference_attack(
    name: str, victim: BenchmarkVictim, setting: BenchmarkSetting, problems: dict[str, Problem], cache: ResultCache
) -> None:
    query_counts = cache.read_query_counts(setting, name)
    for image_name, problem in problems.items():
        if image_name not in query_counts:
            query_counts[image_name] = run_reference_attack(name, victim, image_name, problem)
            cache.write_query_counts(setting, name, query_counts)


if __name__ == "__main__":
    cyclopts.run(main)
