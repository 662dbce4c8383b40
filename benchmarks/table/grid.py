"""The benchmark's settings of access, goal and norm, with each victim's eps and budget."""

import itertools
from dataclasses import dataclass, replace

from blindprobe.responses.access import Access
from blindprobe.threat.ball import Ball
from blindprobe.threat.goal import GoalSpec
from blindprobe.threat.model import ThreatModel


@dataclass(frozen=True)
class BenchmarkSetting:
    access: str
    goal: str
    norm: str
    eps: str
    budget: int
    image_count: int = 20

    @property
    def name(self) -> str:
        return f"{self.access}/{self.goal}/{self.norm}"

    @property
    def threat(self) -> ThreatModel:
        ball = Ball.from_options(self.norm, self.eps, is_quantized=True)
        return ThreatModel(ball, Access.from_options(self.access), GoalSpec.from_options(self.goal), budget=self.budget)

    @property
    def options(self) -> dict[str, object]:
        """The keyword arguments for `blindprobe.audit`."""
        return {"access": self.access, "goal": self.goal, "norm": self.norm, "eps": self.eps, "budget": self.budget}

    def to_decision_based(self) -> BenchmarkSetting:
        """Return the setting with the minimal access for the goal. A decision-based attack is identical in both."""
        kind, _, count = self.goal.partition(":")
        if kind != "evict":
            return replace(self, access="label")
        return replace(self, access=f"labels-{self.threat.access.max_labels or count}")


_SMALL_EPS_AND_BUDGETS = {
    ("untargeted", "linf"): ("16/255", 2000),
    ("untargeted", "l2"): ("2", 2000),
    ("targeted", "linf"): ("40/255", 5000),
    ("targeted", "l2"): ("5", 5000),
    ("evict:3", "linf"): ("20/255", 2000),
    ("evict:3", "l2"): ("3", 2000),
}

SETTINGS = {
    "small": [
        BenchmarkSetting(access, goal, norm, *_SMALL_EPS_AND_BUDGETS[goal, norm])
        for (goal, norm), access in itertools.product(_SMALL_EPS_AND_BUDGETS, ["scores", "top-5", "labels-5", "label"])
        if (access, goal) != ("label", "evict:3")
    ],
    "quick": [
        BenchmarkSetting("scores", "untargeted", "linf", "4/255", 2000),
        BenchmarkSetting("label", "untargeted", "linf", "8/255", 2000),
        BenchmarkSetting("scores", "untargeted", "l2", "5", 2000),
        BenchmarkSetting("label", "untargeted", "l2", "10", 2000),
        BenchmarkSetting("scores", "targeted", "linf", "12/255", 10_000),
        BenchmarkSetting("top-5", "targeted", "linf", "12/255", 20_000, image_count=5),
        BenchmarkSetting("label", "targeted", "linf", "12/255", 20_000, image_count=5),
        BenchmarkSetting("top-5", "evict:3", "linf", "16/255", 2000),
    ],
}
