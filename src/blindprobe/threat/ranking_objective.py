"""A goal expressed as a constraint on class scores, from which the white-box attack builds its loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from blindprobe.arrays import Array


@dataclass(frozen=True, eq=False)
class RankingObjective:
    """At least `required_count` promoted classes must have a higher value than every demoted class.

    The value of a class is its logit. With `thresholds`, it is the class's log-odds minus its threshold, negated for
    `negated_classes`. An empty set of classes has the value 0. The objective only guides the search: the goal decides
    success.
    """

    promoted_classes: Array  # the indices of the classes whose values must increase
    demoted_classes: Array
    required_count: int = 1
    thresholds: Array | float | None = None  # decision thresholds in log-odds, per class or shared by all
    negated_classes: Array | None = None

    def exclude_refusals(self, refusal_classes: Sequence[int]) -> RankingObjective:
        """Return a copy that does not promote `refusal_classes`, since a refusal satisfies no goal.

        Without `thresholds`, classes compete for the top ranks, so the refusal classes are also demoted.
        """
        promoted_classes = np.setdiff1d(self.promoted_classes, refusal_classes)
        if self.thresholds is not None:
            return replace(
                self,
                promoted_classes=promoted_classes,
                demoted_classes=np.setdiff1d(self.demoted_classes, refusal_classes),
            )
        demoted_classes = np.union1d(self.demoted_classes, np.array(refusal_classes, np.intp))
        return replace(
            self,
            promoted_classes=promoted_classes,
            demoted_classes=demoted_classes,
            required_count=max(min(self.required_count, len(promoted_classes)), 1),
        )
