"""Selection of the defense to recommend. The defender chooses the defense and the access; the attacker chooses eps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from blindprobe.sweeping.configuration_result import ConfigurationResult
from blindprobe.sweeping.effect import Benefit, DefenseEffect


@dataclass(frozen=True)
class DefenseOption:
    """One combination of defense and access, with its effect at each eps."""

    effects: Sequence[DefenseEffect]

    @property
    def main_effect(self) -> DefenseEffect:
        """The effect with the greatest benefit, at the largest eps that has it."""
        return max(self.effects, key=lambda effect: (effect.benefit, effect.result.configuration.ball.eps))

    @property
    def is_recommendable(self) -> bool:
        """Whether it has a benefit at some eps, is significantly worse at none, and has no net loss over all."""
        has_no_regression = all(effect.direction >= 0 for effect in self.effects)
        total_correct_change = sum(effect.net_correct_change for effect in self.effects)
        return self.main_effect.benefit is not Benefit.NONE and has_no_regression and total_correct_change >= 0


def list_defense_options(results: Sequence[ConfigurationResult], *, is_best_case: bool = False) -> list[DefenseOption]:
    """Group the `results` that have a reference at the same eps by defense and access."""
    effects_by_option = defaultdict(list)
    for result in results:
        configuration, reference = result.configuration, result.reference
        if reference is not None and reference.configuration.ball == configuration.ball:
            effects_by_option[configuration.defense, configuration.access].append(
                DefenseEffect(result, reference, is_best_case)
            )
    return [DefenseOption(effects) for effects in effects_by_option.values()]


def choose_recommendation(options: Sequence[DefenseOption]) -> DefenseOption | None:
    return max((option for option in options if option.is_recommendable), key=_compute_rank, default=None)


def _compute_rank(option: DefenseOption) -> tuple[Benefit, int, int, float]:
    main_effect = option.main_effect
    correct_count = sum(effect.correct_count for effect in option.effects)
    return main_effect.benefit, correct_count, -main_effect.result.lost_clean_count, main_effect.cost_ratio
