"""The experiments of Li et al. (2020), with their published results."""

from dataclasses import replace

from blindprobe.reproduce.experiment import (
    CLOUD_VISION,
    INCEPTION,
    RESNET,
    VGG,
    Experiment,
    MethodSetup,
    Metric,
    PlotKind,
)

_VICTIMS = (RESNET, VGG, INCEPTION)
_L2_PROTOCOL = {"goal": "untargeted", "norm": "l2", "eps": "5", "pixels": "float", "limit": 1000, "budget": 2000}
_LINF_PROTOCOL = _L2_PROTOCOL | {"norm": "linf", "eps": "0.05"}
_SERVICE_PROTOCOL = _LINF_PROTOCOL | {
    "goal": "evict:3",
    "eps": "16/255",
    "pixels": "8bit",
    "access": "top-10",
    "limit": 50,
}
_COLUMNS = (Metric.SUCCESS_RATE, Metric.MEAN_QUERIES, Metric.MEAN_QUERIES_ALL, Metric.AUC)
_METRICS = (*_COLUMNS, Metric.MEDIAN_QUERIES)

# For each method: its `--attack` value, and whether it takes the victim's subspace dimension m.
_METHODS = {
    "NES": ("nes:preset=baseline", False),
    "NES+Gaussian": ("nes:preset=baseline,space=gaussian", True),
    "NES+A": ("nes:preset=baseline,space=dct", True),
    "Bandits-T": ("bandits:space=pixels", False),
    "Bandits-TD": ("bandits", False),
    "Bandits-T+A": ("bandits:space=dct", True),
    "SimBA-DCT": ("simba", False),
    "PRBA": ("prba", True),
    "PPBA": ("ppba", True),
    "BIM": ("bim", False),
    "BIM+A": ("bim:space=dct", True),
}
# One row of `_COLUMNS` values for each of `_VICTIMS`. Table 2 reports no area under the curve.
_PublishedRows = tuple[tuple[float | str, ...], ...]
_L2_RESULTS: dict[str, _PublishedRows] = {
    "NES": ((0.520, 1078, 1521, 481.5), (0.607, 1013, 1402, 601.3), (0.261, 1146, 1777, 224.3)),
    "NES+Gaussian": ((0.507, 1035, 1511), (0.590, 999, 1410), (0.251, 1112, 1776)),
    "NES+A": ((0.792, 896, 1125), (0.783, 873, 1117), (0.487, 958, 1493)),
    "Bandits-T": ((0.541, 719, 1306, 694.2), (0.629, 679, 1169, 831.5), (0.340, 866, 1615, 385.7)),
    "Bandits-TD": ((0.747, 621, 970, 1030.4), (0.786, 565, 871, 1129.3), (0.559, 701, 1274, 726.6)),
    "Bandits-T+A": ((0.783, 552, 867), (0.795, 474, 787), (0.568, 668, 1243)),
    "SimBA-DCT": ((0.870, 604, 779, 1214.3), (0.885, 563, 722, 1271.5), (0.612, 672, 1181, 812.6)),
    "PRBA": ((0.829, 540, 790, 1210.6), (0.885, 489, 663, 1337.2), (0.621, 580, 1118, 882.3)),
    "PPBA": ((0.848, 430, 668, 1331.3), (0.903, 392, 548, 1451.5), (0.653, 546, 1051, 948.9)),
}
_LINF_RESULTS: dict[str, _PublishedRows] = {
    "NES": ((0.687, 867, 1222, 812.7), (0.777, 745, 1026, 1013.2), (0.512, 848, 1411, 606.7)),
    "Bandits-TD": ((0.849, 409, 648, 1352.7), (0.877, 238, 454, 1526.6), (0.599, 592, 1162, 836.9)),
    "SimBA-DCT": ((0.884, 646, 797, 1197.8), (0.919, 556, 667, 1327.7), (0.642, 747, 1190, 804.5)),
    "PPBA": ((0.966, 427, 481, 1519.6), (0.982, 337, 367, 1633.1), (0.679, 566, 1026, 974.2)),
}
_WHITE_BOX_RESULTS: dict[str, _PublishedRows] = {
    "BIM": ((1, 4.03), (1, 3.90), (1, 5.00)),
    "BIM+A": ((1, 2.06), (1, 1.70), (1, 1.86)),
}
_EFFECTIVE_RATE_RESULTS: dict[str, _PublishedRows] = {
    "Bandits-TD": (("under 20%",),) * 2,
    "PRBA": (),
    "PPBA": (("over 20%",),) * 2,
}


def _make_setups(
    protocol: dict[str, object],
    rows_by_method: dict[str, _PublishedRows],
    columns: tuple[Metric, ...] = _COLUMNS,
    method_names: str = "",
) -> tuple[MethodSetup, ...]:
    """Return a setup for each method in `rows_by_method`, or for the space-separated names in `method_names`."""

    def make_setup(method: str) -> MethodSetup:
        attack, uses_sensing_matrix = _METHODS[method]
        rows = (dict(zip(columns, row, strict=False)) for row in rows_by_method[method])
        return MethodSetup(method, attack, protocol, dict(zip(_VICTIMS, rows, strict=False)), uses_sensing_matrix)

    return tuple(map(make_setup, method_names.split() or rows_by_method))


_TABLE_3 = Experiment(
    "Li et al., Table 3: attacks in l2",
    _VICTIMS,
    _make_setups(_L2_PROTOCOL, _L2_RESULTS, method_names="NES Bandits-T Bandits-TD SimBA-DCT PRBA PPBA"),
    _METRICS,
)
_TABLE_4 = Experiment(
    "Li et al., Table 4: attacks in linf", _VICTIMS, _make_setups(_LINF_PROTOCOL, _LINF_RESULTS), _METRICS
)

EXPERIMENTS = {
    "li-table1": Experiment(
        "Li et al., Table 1: white-box BIM, with and without the sensing matrix",
        _VICTIMS,
        _make_setups(
            _L2_PROTOCOL | {"limit": 100, "budget": 100}, _WHITE_BOX_RESULTS, (Metric.SUCCESS_RATE, Metric.MEAN_L2)
        ),
        (Metric.SUCCESS_RATE, Metric.MEAN_L2),
        note="The paper gives no step size or stopping rule, and the l2 norms depend on both.",
    ),
    "li-table2": Experiment(
        "Li et al., Table 2: the sensing matrix A as a plug-in",
        _VICTIMS,
        _make_setups(_L2_PROTOCOL, _L2_RESULTS, method_names="NES NES+Gaussian NES+A Bandits-T Bandits-TD Bandits-T+A"),
        (Metric.SUCCESS_RATE, Metric.MEAN_QUERIES, Metric.MEAN_QUERIES_ALL, Metric.MEDIAN_QUERIES),
    ),
    "li-table3": _TABLE_3,
    "li-table4": _TABLE_4,
    "li-figure1": Experiment(
        "Li et al., Figure 1: PPBA against the dimension m",
        (RESNET, VGG),
        tuple(
            MethodSetup(f"m={m}", f"ppba:m={m}", _L2_PROTOCOL | {"limit": 100})
            for m in (100, 500, 1000, 1500, 2000, 4000)
        ),
        (Metric.SUCCESS_RATE, Metric.MEAN_QUERIES, Metric.MEAN_QUERIES_ALL),
        PlotKind.DIMENSION,
        "The paper finds m = 1,500 best on ResNet-50, and 2,000 on VGG-16.",
    ),
    "li-figure2": replace(
        _TABLE_3, title="Li et al., Figure 2: success against queries in l2", plot_kind=PlotKind.SUCCESS_CURVE
    ),
    "li-figure3": replace(
        _TABLE_4, title="Li et al., Figure 3: success against queries in linf", plot_kind=PlotKind.SUCCESS_CURVE
    ),
    "li-figure4": Experiment(
        "Li et al., Figure 4: the fraction of steps that lower the loss",
        (RESNET, VGG),
        _make_setups(_L2_PROTOCOL | {"limit": 50}, _EFFECTIVE_RATE_RESULTS, (Metric.EFFECTIVE_RATE,)),
        (Metric.EFFECTIVE_RATE,),
        PlotKind.EFFECTIVE_RATE,
        "Steps are pooled over the images still under attack, in bins of 100 queries.",
    ),
    "li-cloud-vision": Experiment(
        "Li et al., section 4.5: evicting a service's top three labels",
        (CLOUD_VISION,),
        (
            MethodSetup(
                "PPBA",
                "ppba:m=1500,rho=0.1",
                _SERVICE_PROTOCOL,
                {CLOUD_VISION: {Metric.SUCCESS_RATE: 0.84, Metric.MEAN_QUERIES: 314}},
            ),
        ),
        (Metric.SUCCESS_RATE, Metric.MEAN_QUERIES, Metric.MEDIAN_QUERIES),
    ),
}
