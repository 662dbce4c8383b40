"""A non-stationary multi-armed bandit over a small set of choices."""

from collections.abc import Sequence

import numpy as np

_EXPLORATION_PROBABILITY = 0.1
_PRIOR_PULL_COUNT = 3  # each arm starts with this many virtual pulls at the mean reward
_MIN_PULL_COUNT = 1e-9


class BanditSampler[Choice]:
    """Samples each choice in proportion to its recent mean reward to the `power`, with some uniform exploration.

    Past rewards are multiplied by `decay` at each update.
    """

    def __init__(self, choices: Sequence[Choice], decay: float = 0.99, power: float = 2) -> None:
        self._choices, self._decay, self._power = choices, decay, power
        self._rewards = np.zeros(len(choices))
        self._pull_counts = np.zeros(len(choices))
        self._last_arm = 0

    def sample_choice(self, rng: np.random.Generator) -> Choice:
        mean_reward = self._rewards.sum() / (self._pull_counts.sum() + _MIN_PULL_COUNT)
        if mean_reward <= 0 or rng.random() < _EXPLORATION_PROBABILITY:
            self._last_arm = int(rng.integers(len(self._choices)))
        else:
            relative_rewards = (self._rewards / mean_reward + _PRIOR_PULL_COUNT) / (
                self._pull_counts + _PRIOR_PULL_COUNT
            )
            cumulative_weights = np.cumsum(relative_rewards**self._power)
            self._last_arm = int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1]))
        return self._choices[self._last_arm]

    def record_reward(self, reward: float, arm: int | None = None) -> None:
        """Credit `reward` to the choice at index `arm`, by default the one sampled last."""
        arm = self._last_arm if arm is None else arm
        self._rewards *= self._decay
        self._pull_counts *= self._decay
        self._rewards[arm] += reward
        self._pull_counts[arm] += 1
