"""Format the results as Markdown tables. A failed attack counts as the full query budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import bootstrap

from blindprobe.arrays import Array
from table.cache import ResultCache
from table.grid import BenchmarkSetting
from table.runners import AUTO, AUTO_WITHOUT_SURROGATES, BASELINES, REFERENCE_ATTACKS

LEGEND = (
    "Entries are successes, mean queries, median queries. A failed attack counts as the full query budget. "
    "`auto` has the default surrogates; query-only, it has none, like the other attacks. "
    "A ratio is of mean queries on the same images, with its 95% paired bootstrap interval; "
    "**worse** marks an interval above 1."
)


@dataclass(frozen=True)
class AttackSummary:
    name: str
    success_count: int
    query_counts: Array

    def __str__(self) -> str:
        return (
            f"{self.success_count}/{len(self.query_counts)}, {self.query_counts.mean():,.0f}, "
            f"{np.median(self.query_counts):,.0f}"
        )


def format_tables(
    cache: ResultCache, settings: Sequence[BenchmarkSetting], detailed_attacks: Sequence[str] = ()
) -> str:
    """Return the main table, the comparison with reference implementations, and a table of `detailed_attacks`."""
    main_rows, reference_rows, detail_rows = [], [], []
    for setting in settings:
        auto_summary = _find_best_attack(cache, setting, [AUTO])
        query_only_summary = _find_best_attack(cache, setting, [AUTO_WITHOUT_SURROGATES])
        baseline_summary = _find_best_attack(cache, setting, BASELINES)
        best_reference_summary = _find_best_attack(cache, setting, REFERENCE_ATTACKS)
        setting_columns = [setting.access, setting.goal, f"{setting.norm} {setting.eps}", f"{setting.budget:,}"]
        auto_columns = [str(auto_summary or "-"), str(query_only_summary or "-")]
        main_rows.append(
            [
                *setting_columns,
                *auto_columns,
                _format_named_summary(baseline_summary),
                _format_named_summary(best_reference_summary),
                _format_query_ratio(query_only_summary, baseline_summary),
            ]
        )
        for method in dict.fromkeys(REFERENCE_ATTACKS.values()):
            builtin_summary = _find_best_attack(cache, setting, [method])
            reference_summary = _find_best_attack(
                cache, setting, [name for name in REFERENCE_ATTACKS if REFERENCE_ATTACKS[name] == method]
            )
            if builtin_summary and reference_summary and (method == "square" or setting == setting.to_decision_based()):
                reference_rows.append(
                    [
                        *setting_columns,
                        _format_named_summary(builtin_summary),
                        _format_named_summary(reference_summary),
                        _format_query_ratio(builtin_summary, reference_summary),
                    ]
                )
        detail_rows += [
            [*setting_columns, _format_named_summary(summary), _format_query_ratio(summary, baseline_summary)]
            for summary in _iter_summaries(cache, setting, detailed_attacks)
        ]
    parts = [
        _format_table(
            ["`auto`", "`auto` query-only", "best baseline", "best reference", "query-only / baseline"], main_rows
        ),
        _format_table(["built-in", "best reference", "built-in / reference"], reference_rows),
        _format_table(["attack", "attack / best baseline"], detail_rows),
        LEGEND,
    ]
    return "\n\n".join(filter(None, parts))


def _iter_summaries(cache: ResultCache, setting: BenchmarkSetting, names: Iterable[str]) -> Iterator[AttackSummary]:
    """Yield a summary for each attack in `names` that has results for all the setting's images."""
    for name in names:
        query_counts = list(cache.read_query_counts(setting, name).values())[: setting.image_count]
        if len(query_counts) == setting.image_count:
            yield AttackSummary(
                name,
                len(query_counts) - query_counts.count(None),
                np.array([count or setting.budget for count in query_counts]),
            )


def _find_best_attack(cache: ResultCache, setting: BenchmarkSetting, names: Iterable[str]) -> AttackSummary | None:
    return min(_iter_summaries(cache, setting, names), key=lambda summary: summary.query_counts.mean(), default=None)


def _format_named_summary(summary: AttackSummary | None) -> str:
    return "-" if summary is None else f"{summary.name if summary.success_count else 'none'}: {summary}"


def _format_query_ratio(numerator_summary: AttackSummary | None, denominator_summary: AttackSummary | None) -> str:
    if numerator_summary is None or denominator_summary is None:
        return "-"

    def divide_means(numerator: Array, denominator: Array, axis: int = 0) -> Array:
        return numerator.mean(axis) / denominator.mean(axis)

    query_count_pair = numerator_summary.query_counts, denominator_summary.query_counts
    lower_bound, upper_bound = bootstrap(
        query_count_pair, divide_means, paired=True, method="percentile", rng=0
    ).confidence_interval
    return f"{divide_means(*query_count_pair):.2f} ({lower_bound:.2f} to {upper_bound:.2f})" + (
        " **worse**" if lower_bound > 1 else ""
    )


def _format_table(columns: list[str], rows: list[list[str]]) -> str:
    header = ["access", "goal", "eps", "budget", *columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) if rows else ""
