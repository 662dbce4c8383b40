"""Time blindprobe, reference implementations and the bare forward pass, and print Markdown tables.

    python benchmarks/speed.py PHOTOS/manifest.csv

Use an idle machine: torch's threads slow down a hundredfold when another process uses one of their cores. Requires GNU
time and the libraries in requirements.txt.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import cyclopts
from timing.harness import Timing, TimingHarness

MOBILENET, RESNET = "mobilenetv3_small_100.lamb_in1k", "resnet50.tv_in1k"
TARGETED_OPTIONS = {"goal": "targeted", "access": "top-1"}
SMALL_L2_OPTIONS = {"norm": "l2", "eps": 0.5}
# Each attack, its options other than untargeted score-based linf, and its reference implementations.
ATTACKS = [
    ("auto", {}, []),
    ("auto", SMALL_L2_OPTIONS, []),
    ("auto", {"access": "label"}, []),
    ("auto", {"access": "label", **SMALL_L2_OPTIONS}, []),
    ("auto", TARGETED_OPTIONS, []),
    ("adba", {}, []),
    ("cgba", SMALL_L2_OPTIONS, []),
    ("square", {}, ["torchattacks-square", "art-square"]),
    ("square", SMALL_L2_OPTIONS, []),
    ("simba", {}, ["art-simba"]),
    ("hopskipjump", {}, ["foolbox-hopskipjump", "art-hopskipjump"]),
    *((name, {}, []) for name in ("rays", "sign-flip", "ppba", "prba", "nes", "bandits")),
    *((name, TARGETED_OPTIONS, []) for name in ("partial-info", "label-only")),
    ("bim", {"budget": 5}, []),
    ("gfcs", {"surrogates": "default", "budget": 5, **SMALL_L2_OPTIONS}, []),
    ("bases", {"surrogates": "default", "budget": 1}, []),
]
LONG_BUDGET_ATTACKS = ("auto", "adba", "cgba")
TableRows = Iterator[list[object]]


def measure_time_to_verdict(harness: TimingHarness, model: str, image_count: int, surrogates: str) -> TableRows:
    """Time entire processes until the verdict, at linf 4/255 with a budget of 2,000 queries."""
    yield [model, "misclassified at the end", "queries", "process time, s", "queries per second"]
    manifest, victim = harness.write_manifest(image_count), f"timm:{model}"
    # Warm-up run, so that the timings exclude downloading and exporting the models.
    harness.time_audit(victim, harness.write_manifest(1), budget=1, surrogates=surrogates)

    def make_row(name: str, timing: Timing) -> list[object]:
        return [
            name,
            f"{timing.misclassified_count} of {image_count}",
            timing.query_count,
            timing.process_seconds,
            round(timing.query_count / timing.process_seconds),
        ]

    yield ["bare forward pass", "", "", "", round(harness.measure_forward_rate(model))]
    yield make_row(
        f"`auto`, surrogates {surrogates}", harness.time_audit(victim, manifest, eps="4/255", surrogates=surrogates)
    )
    yield make_row("`square`", harness.time_audit(victim, manifest, eps="4/255", attack="square"))
    yield make_row(
        "torchattacks' Square", harness.time_reference_attack("torchattacks-square", model, manifest, 4, 2000)
    )


def measure_query_rates(harness: TimingHarness) -> TableRows:
    """Measure GPU query rates on 256 images, labelled by the model, at an eps where few attacks succeed."""
    yield ["model", "size", "attack", "queries per second", "process time, s", "queries per second of process time"]
    manifest = harness.write_manifest(256, ("image",))
    for model, size, budget in ((MOBILENET, 32, 1000), (MOBILENET, 224, 300), (RESNET, 224, 200)):
        yield [model, size, "bare forward pass", round(harness.measure_forward_rate(model, size)), "", ""]
        for name in ("square", "auto", "torchattacks-square"):
            if name.startswith("torchattacks"):
                timing = harness.time_reference_attack(name, model, manifest, 1, budget, size=size)
            else:
                timing = harness.time_audit(
                    f"timm:{model}", manifest, attack=name, eps="1/255", budget=budget, size=size
                )
            rate, process_rate = (
                round(timing.query_count / seconds) for seconds in (timing.attack_seconds, timing.process_seconds)
            )
            yield [model, size, name, rate, timing.process_seconds, process_rate]


def measure_attack_overhead(harness: TimingHarness) -> TableRows:
    """Measure the CPU time per query on one core, at an eps where few attacks succeed."""
    yield ["attack", "setting", "CPU ms per query", "fraction in the model", "reference CPU ms per query"]
    manifest = harness.write_manifest(4)
    for name, setting, reference_names in ATTACKS:
        options = {"attack": name, "eps": "1/255", "budget": 600 if name in LONG_BUDGET_ATTACKS else 300} | setting
        seconds, model_fraction = harness.measure_query_cost(MOBILENET, manifest, **options)
        timings = {
            reference_name: harness.time_reference_attack(
                reference_name, MOBILENET, manifest, 1, 300, max_queries=600, is_single_core=True
            )
            for reference_name in reference_names
        }
        reference_times = ", ".join(
            f"{reference_name} {1000 * timing.attack_seconds / timing.query_count:.1f}"
            for reference_name, timing in timings.items()
        )
        setting_text = ", ".join(str(setting[key]) for key in ("goal", "access", "norm") if key in setting)
        yield [f"`{name}`", setting_text, 1000 * seconds, f"{model_fraction:.0%}", reference_times]


def measure_scaling(harness: TimingHarness) -> TableRows:
    """Vary one factor at a time. The baseline is the command on 100 images of 224 px, with a budget of 50."""
    yield [
        "attack",
        "varied",
        "queries per second",
        "outside the model",
        "start-up and report, s",
        "total, s",
        "peak MB",
    ]
    local_victim, forward_rates = (
        f"timm:{MOBILENET}",
        {size: harness.measure_forward_rate(MOBILENET, size) for size in (32, 224, 512)},
    )
    with harness.serve_model(MOBILENET) as url:
        variants = {
            "nothing": (local_victim, 100, {}),
            "Python": (local_victim, 100, {"should_use_python_api": True}),
            "HTTP": (url, 100, {"size": 224}),
            "32 px": (local_victim, 100, {"size": 32}),
            "512 px": (local_victim, 100, {"size": 512, "budget": 20}),
            "1 image": (local_victim, 1, {}),
            "1,000 images": (local_victim, 1000, {}),
            "16 images, budget 200": (local_victim, 16, {"budget": 200}),
            "16 images, budget 2,000": (local_victim, 16, {"budget": 2000}),
        }
        for attack, (variant_name, (victim, image_count, options)) in itertools.product(
            ("square", "auto"), variants.items()
        ):
            timing = harness.time_audit(
                victim,
                harness.write_manifest(image_count, ("image",)),
                **{"attack": attack, "eps": "1/255", "budget": 50} | options,
            )
            rate = timing.query_count / timing.attack_seconds
            overhead = f"{1 - rate / forward_rates[options.get('size', 224)]:.0%}"
            yield [
                f"`{attack}`",
                variant_name,
                round(rate),
                overhead,
                timing.process_seconds - timing.attack_seconds,
                timing.process_seconds,
                round(timing.peak_megabytes),
            ]


MEASUREMENTS_BY_PART = {
    "quick": lambda harness: measure_time_to_verdict(harness, MOBILENET, 60, "none"),
    "resnet": lambda harness: measure_time_to_verdict(harness, RESNET, 20, "default"),
    "rates": measure_query_rates,
    "attacks": measure_attack_overhead,
    "scaling": measure_scaling,
}


def main(
    manifest: Path,
    *,
    part: tuple[Literal["quick", "resnet", "rates", "attacks", "scaling"], ...] = (),
    device: str = "cpu",
) -> None:
    """Print each table as it is measured.

    Parameters
    ----------
    manifest
        A CSV with the columns image and label. Labels are ImageNet's indices.
    part
        Repeatable. Default: rates on a GPU, and the others on a CPU.
    device
        The device for blindprobe, the reference implementations and the bare forward pass.
    """
    default_parts = [name for name in MEASUREMENTS_BY_PART if (name == "rates") == (device != "cpu")]
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in part or default_parts:
            rows = MEASUREMENTS_BY_PART[name](TimingHarness(manifest, Path(temporary_directory), device))
            header = next(rows)
            for row in itertools.chain([header, ["---"] * len(header)], rows):
                print("|", " | ".join(map(_format_value, row)), "|", flush=True)
            print()


def _format_value(value: object) -> str:
    return format(value, {float: ".1f", int: ","}.get(type(value), ""))


if __name__ == "__main__":
    cyclopts.run(main)
