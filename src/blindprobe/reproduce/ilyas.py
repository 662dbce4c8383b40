"""The experiments of Ilyas et al. (2018), with their published results."""

from blindprobe.reproduce.experiment import CLOUD_VISION, INCEPTION, Experiment, MethodSetup, Metric, PlotKind

_TARGETED_PROTOCOL = {
    "goal": "targeted",
    "norm": "linf",
    "eps": "0.05",
    "pixels": "float",
    "limit": 1000,
    "budget": 10**6,
}
_METRICS = (Metric.SUCCESS_RATE, Metric.MEDIAN_QUERIES)
_NOTE = "The query-limited median is quoted from secondary sources."


def _make_setup(method: str, attack: str, success_rate: float, median_queries: int, **protocol: object) -> MethodSetup:
    published_values = {INCEPTION: {Metric.SUCCESS_RATE: success_rate, Metric.MEDIAN_QUERIES: median_queries}}
    return MethodSetup(method, f"{attack}:preset=code", _TARGETED_PROTOCOL | protocol, published_values)


_SETUPS = (
    _make_setup("query-limited", "nes", 0.992, 11_550),
    _make_setup("partial-information", "partial-info", 0.936, 49_624, access="top-1"),
    # The paper states no query budget for the label-only attack.
    _make_setup("label-only", "label-only", 0.9, 2_700_000, access="label", limit=100, budget=10**7),
)
_SERVICE_PROTOCOL = _TARGETED_PROTOCOL | {"eps": "0.1", "pixels": "8bit", "access": "top-10", "limit": 1}

EXPERIMENTS = {
    "ilyas-table1": Experiment(
        "Ilyas et al., Table 1: targeted attacks in three threat models", (INCEPTION,), _SETUPS, _METRICS, note=_NOTE
    ),
    "ilyas-figure2": Experiment(
        "Ilyas et al., Figure 2: the distribution of queries",
        (INCEPTION,),
        _SETUPS[:2],
        _METRICS,
        PlotKind.HISTOGRAM,
        _NOTE,
    ),
    "ilyas-cloud-vision": Experiment(
        "Ilyas et al., section 3.3: a targeted attack on a service",
        (CLOUD_VISION,),
        (
            MethodSetup(
                "partial-information",
                "partial-info",
                _SERVICE_PROTOCOL,
                {CLOUD_VISION: {Metric.SUCCESS_RATE: "1 of 1"}},
            ),
        ),
        _METRICS,
    ),
}
