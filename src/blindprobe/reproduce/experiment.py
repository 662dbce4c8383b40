"""The definition of an experiment: a published table or figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

RESNET, VGG, INCEPTION = "timm:resnet50.tv_in1k", "timm:vgg16.tv_in1k", "timm:inception_v3.tv_in1k"
CLOUD_VISION = "google-vision"
VICTIM_TITLES = {RESNET: "ResNet-50", VGG: "VGG-16", INCEPTION: "Inception v3", CLOUD_VISION: "Google Cloud Vision"}
# The dimension m of the perturbation subspace that Li et al. use for each victim.
SUBSPACE_DIMENSIONS = {RESNET: 1500, VGG: 2000, INCEPTION: 4000}


class Metric(StrEnum):
    SUCCESS_RATE = "Success"
    MEAN_QUERIES = "Mean queries, successes"
    MEAN_QUERIES_ALL = "Mean queries, all"
    AUC = "Area"
    MEDIAN_QUERIES = "Median queries, successes"
    MEAN_L2 = "Mean l2"
    EFFECTIVE_RATE = "Effective steps, median bin"


class PlotKind(StrEnum):
    HISTOGRAM = "histogram"
    SUCCESS_CURVE = "curve"
    DIMENSION = "dimension"
    EFFECTIVE_RATE = "effective"


MetricValues = Mapping[Metric, float | str]


@dataclass(frozen=True)
class MethodSetup:
    """One attack method under one evaluation protocol."""

    method: str
    attack: str
    protocol: Mapping[str, object]  # audit options, by name
    published_values: Mapping[str, MetricValues] = field(default_factory=dict)  # the paper's results, by victim
    uses_sensing_matrix: bool = False  # whether the attack takes the victim's subspace dimension m

    def build_attack_spec(self, victim: str) -> str:
        """Return the value of `--attack` for `victim`, with the paper's subspace dimension where one applies."""
        if not self.uses_sensing_matrix or victim not in SUBSPACE_DIMENSIONS:
            return self.attack
        return f"{self.attack}{',' if ':' in self.attack else ':'}m={SUBSPACE_DIMENSIONS[victim]}"


@dataclass(frozen=True)
class Experiment:
    title: str
    victims: tuple[str, ...]
    setups: tuple[MethodSetup, ...]
    metrics: tuple[Metric, ...]
    plot_kind: PlotKind | None = None
    note: str = ""

    def get_reference_victim(self, victim: str) -> str:
        """Return the paper's victim whose published values are compared with the results for `victim`."""
        return victim if victim in self.victims else self.victims[0]
