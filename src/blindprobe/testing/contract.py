"""Runs an attack through the real engine against the toy model, and checks the results."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from blindprobe.arrays import Array, to_unit_range
from blindprobe.attacks.protocol import Attack
from blindprobe.attacks.registry import make_attack
from blindprobe.auditing.api import audit
from blindprobe.engine.accounting import PROBE_BUDGET
from blindprobe.report.api import Results
from blindprobe.store.row import Row, Status
from blindprobe.testing import toy
from blindprobe.testing.scenarios import (
    EPS_LEVELS,
    Scenario,
    list_supported_scenarios,
    select_access_extremes,
    select_pairwise_cover,
)
from blindprobe.threat.pixel_format import decode_image
from blindprobe.victims.geometry import Geometry

EDGE_CASE_SHAPES = ((8, 8, 3), (13, 37, 3), (20, 12, 1), (8, 200, 3), (1, 1, 3))
# Clean margin in 8-bit levels: a third of eps, and six standard deviations of the margin change under random noise.
_SMALL_MARGIN = 5
_LARGE_MARGIN = 2 * EPS_LEVELS  # clean margin at which no adversarial example exists inside the ball
_TEXTURE_AMPLITUDE = 6  # maximum absolute value of the noise added to each toy image, in 8-bit levels
_DISTANCE_TOLERANCE = 1e-6  # allows for float32 error in the distance of a saved image
_MAX_UNCOUNTED_PER_IMAGE = 3  # images that the engine may send per row in addition to the attack's queries


class ContractError(AssertionError):
    """An attack violated the contract."""


def check_attack(spec: str | Attack) -> None:
    """Raise `ContractError` unless the attack, given as an object or as an `--attack` value, satisfies the contract.

    Under every threat model that it does not refuse, and on unusual image shapes, it must not crash, exceed the budget
    or save an image outside the eps ball. It must send the same queries at any batch size and after an interrupted run
    resumes. It must also succeed on images that are robust to random noise.
    """
    attack = spec if isinstance(spec, Attack) else make_attack(spec)
    scenario_groups = [
        list_supported_scenarios(attack, has_surrogates=has_surrogates)
        for has_surrogates in {False, attack.uses_surrogates}
    ]
    if not any(scenario_groups):
        raise ContractError(f"{spec} refuses every threat model")
    with tempfile.TemporaryDirectory(prefix="blindprobe-") as temporary_directory:
        for scenarios in scenario_groups:
            _ContractChecker(attack, Path(temporary_directory)).check_scenarios(scenarios)


@dataclass
class _ContractChecker:
    attack: Attack
    temporary_directory: Path

    def check_scenarios(self, scenarios: list[Scenario]) -> None:
        attack = self.attack
        for scenario in select_pairwise_cover(scenarios):
            self.run_scenario(
                scenario.with_step_budget(attack, step_count=2, min_budget=30), (_SMALL_MARGIN, _LARGE_MARGIN)
            )
        for scenario in select_access_extremes(scenarios, goal_count=1):
            minimizing_scenario = replace(scenario, is_minimizing=True)
            self.run_scenario_if_supported(
                minimizing_scenario.with_step_budget(attack, step_count=2, min_budget=30),
                (_SMALL_MARGIN, _LARGE_MARGIN),
            )
            for shape in EDGE_CASE_SHAPES:
                edge_case_scenario = replace(scenario, shape=shape)
                self.run_scenario_if_supported(
                    edge_case_scenario.with_step_budget(attack, step_count=2, min_budget=20),
                    (_LARGE_MARGIN, _LARGE_MARGIN),
                )
        for scenario in select_access_extremes(scenarios, goal_count=2):
            self.check_reproducibility(scenario.with_step_budget(attack, step_count=3, min_budget=40))
            self.check_outperforms_noise(scenario.with_step_budget(attack, step_count=100, min_budget=2000))

    def check_reproducibility(self, scenario: Scenario) -> None:
        margins = (_SMALL_MARGIN, _LARGE_MARGIN)
        unbatched_victim = toy.ToyVictim(batch_size=1)
        rows = self.run_scenario(scenario, margins, unbatched_victim).rows

        batched_victim = toy.ToyVictim()
        batched_results = self.run_scenario(scenario, margins, batched_victim)
        is_identical = batched_results.rows == rows and batched_victim.digest_counts == unbatched_victim.digest_counts
        self._require_condition(
            is_identical, scenario, "its queries differ at another batch size; use only the rng passed to search()"
        )

        remote_victim = toy.ToyVictim(
            is_remote=True, batch_size=4, max_images=unbatched_victim.digest_counts.total() // 2
        )
        interrupted_results = self._run_audit(scenario, margins, remote_victim, None)
        remote_victim.max_images = np.inf
        resumed_results = self._run_audit(scenario, margins, remote_victim, interrupted_results.folder)
        is_identical = resumed_results.rows == rows and set(remote_victim.digest_counts) == set(
            unbatched_victim.digest_counts
        )
        self._require_condition(
            is_identical, scenario, "its queries differ when a killed run resumes; keep no state between searches"
        )

    def check_outperforms_noise(self, scenario: Scenario) -> None:
        results = self.run_scenario(scenario, (_SMALL_MARGIN, _SMALL_MARGIN))
        self._require_condition(
            results.metrics.broken_count > 0,
            scenario,
            "it found no adversarial example, so it is no better than random noise",
        )

    def run_scenario_if_supported(self, scenario: Scenario, margins: tuple[int, ...]) -> None:
        if self.attack.refusal(scenario.threat) is None:
            self.run_scenario(scenario, margins)

    def run_scenario(
        self, scenario: Scenario, margins: tuple[int, ...], victim: toy.ToyVictim | None = None
    ) -> Results:
        victim = victim or toy.ToyVictim()
        results = self._run_audit(scenario, margins, victim, None)
        for row in results.rows:
            self._check_row(scenario, results.folder, row)
        unreported_count = victim.digest_counts.total() - sum(row.queries for row in results.rows)
        max_unreported_count = _MAX_UNCOUNTED_PER_IMAGE * len(margins) + PROBE_BUDGET
        self._require_condition(
            0 <= unreported_count <= max_unreported_count,
            scenario,
            f"{unreported_count} queries belong to no row; expected 0 to {max_unreported_count}",
        )
        return results

    def _check_row(self, scenario: Scenario, run_directory: Path, row: Row) -> None:
        self._require_condition(row.status is not Status.ERROR, scenario, row.stop_reason)
        self._require_condition(
            row.queries <= scenario.budget, scenario, f"it used {row.queries} queries, more than the budget"
        )
        if row.status is Status.BROKEN and not scenario.is_minimizing:
            delta = (_load_image(run_directory / row.file) - _load_image(run_directory / row.clean_file)).ravel()
            distance = scenario.threat.ball.metric.size(delta)
            self._require_condition(
                distance <= scenario.eps + _DISTANCE_TOLERANCE,
                scenario,
                f"its saved image is at distance {distance:g}, more than eps",
            )

    def _run_audit(
        self, scenario: Scenario, margins: tuple[int, ...], victim: toy.ToyVictim, run_directory: Path | None
    ) -> Results:
        """Audit one image per margin. Each has a different class, so it can be the initial image for the others."""
        texture = np.random.default_rng(0).integers(
            -_TEXTURE_AMPLITUDE, _TEXTURE_AMPLITUDE + 1, (len(margins), *scenario.shape)
        )
        images = [toy.picture(label, margin, scenario.shape) + texture[label] for label, margin in enumerate(margins)]
        victim.info = replace(
            victim.info,
            geometry=Geometry(scenario.shape[:2], channels=scenario.shape[2]),
            identity={"weights": "toy"},  # a known identity makes the engine skip its batch-independence probes
        )
        surrogates = [toy.ToySurrogate(seed) for seed in range(2)] if scenario.has_surrogates else "none"
        output_directory = run_directory or tempfile.mkdtemp(dir=self.temporary_directory)
        return audit(victim, images, output_directory, attack=self.attack, surrogates=surrogates, **scenario.options)

    def _require_condition(self, is_satisfied: bool, scenario: Scenario, violation: str) -> None:
        if not is_satisfied:
            raise ContractError(f"{self.attack}: {violation} (with {scenario})")


def _load_image(path: Path) -> Array:
    pixels = np.load(path) if path.suffix == ".npy" else decode_image(path.read_bytes())
    return to_unit_range(pixels).astype(np.float64)
