"""The threat models under which the contract tests run an attack."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from blindprobe.arrays import MAX_LEVEL
from blindprobe.attacks.protocol import Attack
from blindprobe.responses.access import Access
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.norms import NORMS
from blindprobe.threat.pixel_format import PixelFormat

EPS_LEVELS = 16
_SCORE_ONLY_GOALS = ("below:0.5",)  # cannot be evaluated from labels alone
_OPTION_VALUES = {
    "goal": ("untargeted", "targeted", "evict:1", *_SCORE_ONLY_GOALS),
    "access": ("scores", "top-3", "labels-3", "label"),
    "norm": tuple(NORMS),
    "pixels": ("8bit", "float"),
}


@dataclass(frozen=True)
class Scenario:
    """The audit options and the image shape of one contract test."""

    goal: str
    access: str
    norm: str
    pixels: str
    shape: tuple[int, int, int] = (16, 16, 3)
    budget: int = 10**9
    is_minimizing: bool = False
    has_surrogates: bool = False

    @property
    def eps(self) -> float:
        """The norm of a perturbation that moves every value by `EPS_LEVELS` levels."""
        return EPS_LEVELS / MAX_LEVEL * NORMS[self.norm].compute_size_of_ones(math.prod(self.shape))

    @property
    def threat(self) -> ThreatModel:
        ball = Ball(self.norm, math.inf if self.is_minimizing else self.eps)
        access, goal, pixels = (
            Access.from_options(self.access),
            GoalSpec.from_options(self.goal),
            PixelFormat.from_text(self.pixels),
        )
        return ThreatModel(
            ball, access, goal, pixels, self.budget, has_gradients=True, has_surrogates=self.has_surrogates
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `audit`."""
        eps = "min" if self.is_minimizing else self.eps
        return {name: getattr(self, name) for name in (*_OPTION_VALUES, "budget")} | {"eps": eps}

    def with_step_budget(self, attack: Attack, step_count: int, min_budget: int) -> Scenario:
        """Return a copy whose budget is `step_count` steps plus one query, so that the last step is truncated."""
        return replace(self, budget=max(step_count * attack.step_cost(self.threat) + 1, min_budget))

    def __str__(self) -> str:
        options = " ".join(f"--{name} {value}" for name, value in self.options.items())
        text = f"{options}, on images of shape {self.shape}"
        return f"{text}, with surrogates" if self.has_surrogates else text


def list_supported_scenarios(attack: Attack, *, has_surrogates: bool) -> list[Scenario]:
    """Return the scenarios that `attack` does not refuse, simplest first."""
    all_scenarios = (
        Scenario(goal, access, norm, pixels, has_surrogates=has_surrogates)
        for goal, access, norm, pixels in itertools.product(*_OPTION_VALUES.values())
    )
    valid_scenarios = filter(_can_evaluate_goal, all_scenarios)
    return [scenario for scenario in valid_scenarios if attack.refusal(scenario.threat) is None]


def _can_evaluate_goal(scenario: Scenario) -> bool:
    return scenario.threat.access.has_scores or scenario.goal not in _SCORE_ONLY_GOALS


def select_pairwise_cover(scenarios: list[Scenario]) -> list[Scenario]:
    """Greedily select a subset that contains every pair of option values that occurs in `scenarios`."""
    uncovered_pairs = {scenario: _get_value_pairs(scenario) for scenario in scenarios}
    selected_scenarios = []
    while any(uncovered_pairs.values()):
        best_scenario = max(uncovered_pairs, key=lambda scenario: len(uncovered_pairs[scenario]))
        selected_scenarios.append(best_scenario)
        uncovered_pairs = {
            scenario: pairs - uncovered_pairs[best_scenario] for scenario, pairs in uncovered_pairs.items()
        }
    return selected_scenarios


def _get_value_pairs(scenario: Scenario) -> set[tuple[str, str]]:
    return set(itertools.combinations((getattr(scenario, name) for name in _OPTION_VALUES), 2))


def select_access_extremes(scenarios: list[Scenario], goal_count: int) -> list[Scenario]:
    """For each norm and the first `goal_count` goals, select the fullest access, and `label` if it is supported."""
    selected_goals = list(dict.fromkeys(scenario.goal for scenario in scenarios))[:goal_count]
    scenario_by_key: dict[tuple[str, str, bool], Scenario] = {}
    for scenario in scenarios:
        if scenario.goal in selected_goals:
            scenario_by_key.setdefault((scenario.goal, scenario.norm, scenario.access == "label"), scenario)
    return list(scenario_by_key.values())
