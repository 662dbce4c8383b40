"""The commands of the next steps: the run's own command with some options overridden."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from blindprobe.engine.accounting import PROBE_BUDGET, compute_max_query_count
from blindprobe.results.gates import FAIL_ABOVE, MIN_ROBUST_ACCURACY
from blindprobe.store.record import RunRecord

OptionOverrides = Mapping[str, object]  # the new value of each option, or None to remove the option
NO_GATE_OVERRIDES: OptionOverrides = {FAIL_ABOVE: None, MIN_ROBUST_ACCURACY: None}
_CENTS_PER_UNIT = 100


@dataclass(frozen=True)
class CommandBuilder:
    """Builds shell commands or, for a run given Python objects, Python calls with `...` for unchanged arguments."""

    record: RunRecord
    run_directory: Path
    sent_count: int

    def build_rerun_command(self, overrides: OptionOverrides | None = None) -> str:
        """Return the run's command with `overrides`, for the same run directory."""
        return self._format_command(self._subcommand, overrides or {})

    def build_resume_command(self, row_count: int, budget: int, overrides: OptionOverrides | None = None) -> str:
        """Return the run's command with `overrides`, and with caps high enough to resume the run.

        `--max-queries` and `--max-cost` are raised to cover `row_count` more attacks of `budget` queries each.
        """
        return self.build_rerun_command(
            {**(overrides or {}), **self._compute_cap_overrides(self.compute_max_queries(row_count, budget))}
        )

    def build_new_run_command(self, suffix: str, overrides: OptionOverrides, subcommand: str | None = None) -> str:
        """Return the run's command with `overrides`, for the sibling directory with `suffix`."""
        return self._format_command(
            subcommand or self._subcommand, {"--out": self.get_sibling_directory(suffix), **overrides}
        )

    def build_compare_command(self, suffix: str) -> str:
        """Return the command that compares this run with the one in the sibling directory with `suffix`."""
        return shlex.join(
            ["blindprobe", "compare", self._output_directory, self.get_sibling_directory(suffix), "--fail-if-worse"]
        )

    def get_sibling_directory(self, suffix: str) -> str:
        directory = Path(self._output_directory)
        if directory.name in ("", ".."):
            directory = directory.resolve()
        return f"{directory}-{suffix}"

    def compute_max_queries(self, row_count: int, budget: int) -> int:
        """Return the worst-case query count of `row_count` attacks of `budget` queries each, excluding retries."""
        max_queries_per_row = compute_max_query_count(
            1, budget, uses_initial_image=self.record.threat.goal.is_targeted, is_stochastic=self.record.is_stochastic
        )
        return row_count * max_queries_per_row + PROBE_BUDGET

    @property
    def _subcommand(self) -> str:
        return self.record.command[1] if self.record.command else "audit"

    @property
    def _output_directory(self) -> str:
        """The original value of `--out`, so that every command works from the same working directory."""
        arguments = self.record.command
        if self._subcommand == "audit" and "--out" in arguments:
            return arguments[arguments.index("--out") + 1]
        return str(self.run_directory)

    def _compute_cap_overrides(self, additional_query_count: int) -> OptionOverrides:
        """Return new values of `--max-queries` and `--max-cost`, where `additional_query_count` would exceed them.

        Both limits also count the queries that the run has already sent.
        """
        record, total_query_count = self.record, self.sent_count + additional_query_count
        cap_overrides: dict[str, object] = {}
        if record.max_queries is not None and record.max_queries < total_query_count:
            cap_overrides["--max-queries"] = total_query_count
        if record.max_cost is not None and record.price:
            cost = total_query_count * record.price / 1000
            if record.max_cost < cost:
                cap_overrides["--max-cost"] = math.ceil(cost * _CENTS_PER_UNIT) / _CENTS_PER_UNIT
        return cap_overrides

    def _format_command(self, subcommand: str, overrides: OptionOverrides) -> str:
        if not self.record.command:
            return _format_python_call(subcommand, {"--out": self._output_directory, **overrides})
        return shlex.join(["blindprobe", subcommand, *_apply_overrides(self.record.command[2:], overrides)])


def _apply_overrides(arguments: Sequence[str], overrides: OptionOverrides) -> list[str]:
    """Return `arguments` with the overridden options moved to the end, where they are easy to see.

    Each option in `overrides` must take exactly one value.
    """
    new_arguments, argument_iterator = [], iter(arguments)
    for argument in argument_iterator:
        if argument in overrides:
            next(argument_iterator, None)
        else:
            new_arguments.append(argument)
    for option, value in overrides.items():
        if value is not None:
            new_arguments += [option, str(value)]
    return new_arguments


def _format_python_call(function_name: str, overrides: OptionOverrides) -> str:
    keywords = [
        f"{option.removeprefix('--').replace('-', '_')}={value!r}"
        for option, value in overrides.items()
        if value is not None
    ]
    return f"blindprobe.{function_name}(..., {', '.join(keywords)})"
