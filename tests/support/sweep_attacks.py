"""Scripted attacks whose success depends on the access that a sweep configuration gives."""

import itertools
from dataclasses import dataclass

from support.models import Fade


@dataclass(frozen=True)
class BoundedFade(Fade):
    """Runs `Fade` up to eps, then queries noise around the clean image until the budget is exhausted."""

    def can_subtract_pattern(self, problem):
        return True

    def search(self, problem, rng):
        max_levels = problem.threat.ball.eps_levels if self.can_subtract_pattern(problem) else 0
        for candidates in itertools.islice(super().search(problem, rng), max_levels):  # noqa: UP028 - islice has no send()
            yield candidates
        while True:
            yield problem.image[None] + rng.integers(-1, 2, problem.shape) / 255


@dataclass(frozen=True)
class ScoreBasedFade(BoundedFade):
    def can_subtract_pattern(self, problem):
        return problem.threat.access.has_scores


@dataclass(frozen=True)
class HardLabelFade(BoundedFade):
    """Succeeds only without scores, simulating a randomized attack that performs worse with more access."""

    def can_subtract_pattern(self, problem):
        return not problem.threat.access.has_scores


@dataclass(frozen=True)
class DelayedHardLabelFade(BoundedFade):
    """Without scores, it sends `delay_query_count` queries near the clean image before it runs `Fade`."""

    delay_query_count: int = 40

    def search(self, problem, rng):
        for _ in range(0 if problem.threat.access.has_scores else self.delay_query_count):
            yield problem.image[None] + rng.integers(-1, 2, problem.shape) / 255
        yield from super().search(problem, rng)
