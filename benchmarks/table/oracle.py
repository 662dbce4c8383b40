"""An oracle that counts and evaluates a reference implementation's queries by the rules of an audit.

An attack is stopped at its first success: an 8-bit image within eps that satisfies the goal. The clean image, the
initial image and repeats of recent images are not counted. The libraries expect float images, so their queries are
evaluated unrounded. Each one that satisfies the goal within eps is also evaluated at 8 bits, without being counted.
"""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_intdigest

from blindprobe.arrays import Array, to_uint8, to_unit_range
from blindprobe.attacks.problem import Problem
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.goal import Outcome
from blindprobe.threat.model import ThreatModel

CACHE_SIZE = 4
MAX_CONSECUTIVE_REPEATS = 1000  # an attack that only repeats its queries is treated as finished
_EPS_TOLERANCE_FACTOR = 1.001  # factor on eps that allows for the libraries' float32 rounding errors


class AttackFinished(Exception):
    """Raised inside a query to stop the attack."""


class CountingOracle:
    def __init__(self, get_visible_scores: Callable[[Array, ThreatModel], VisibleScores], problem: Problem) -> None:
        self.problem, self.has_succeeded = problem, False
        self._get_visible_scores, self._repeat_count = get_visible_scores, 0
        self._recent_outcomes: OrderedDict[int, Outcome] = OrderedDict()
        self._uncounted_outcomes = {
            _hash_image(image): self._evaluate_goal(image)
            for image in (problem.image, problem.start)
            if image is not None
        }

    @property
    def query_count(self) -> int:
        return self.problem.log.spent

    def query_image(self, image: Array) -> Outcome:
        """Evaluate one (H, W, C) image. Raise `AttackFinished` at a success, or when the budget is exhausted."""
        digest = _hash_image(image)
        if cached_outcome := self._uncounted_outcomes.get(digest) or self._recent_outcomes.pop(digest, None):
            self._recent_outcomes[digest] = cached_outcome
            self._repeat_count += 1
            if self._repeat_count > MAX_CONSECUTIVE_REPEATS:
                raise AttackFinished
            return cached_outcome
        self._repeat_count = 0
        self.problem.log.spent += 1
        outcome = self._recent_outcomes[digest] = self._evaluate_goal(image)
        while len(self._recent_outcomes) > CACHE_SIZE:
            self._recent_outcomes.popitem(last=False)
        self.has_succeeded = outcome.met and self._is_valid_example(image)
        if self.has_succeeded or self.query_count == self.problem.threat.budget:
            raise AttackFinished
        return outcome

    def _is_valid_example(self, image: Array) -> bool:
        """Return whether `image`, which satisfies the goal, is within eps and still satisfies it at 8 bits."""
        problem, ball = self.problem, self.problem.threat.ball
        if image.dtype == np.uint8:
            return ball.contains_distance(problem.distance(image))
        if ball.compute_distance(image, problem.image) > ball.eps * _EPS_TOLERANCE_FACTOR:
            return False
        return self._evaluate_goal(to_uint8(problem.project(image))).met

    def _evaluate_goal(self, image: Array) -> Outcome:
        return self.problem.goal.evaluate_scores(self._get_visible_scores(image, self.problem.threat))


def _hash_image(image: Array) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(to_unit_range(image)).data)
