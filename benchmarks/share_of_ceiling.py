"""Measure each black-box attack's success rate relative to the white-box attack, on the adversarially trained victim.

    python benchmarks/victims/hardened.py && python benchmarks/share_of_ceiling.py

Each setting uses the first images in the second half of the victim's manifest on which the white-box attack succeeds.
"""

import csv
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
from victims import hardened

import blindprobe
from blindprobe.store.row import Row, Status

MODEL_OPTIONS = {
    "mean": "0,0,0",
    "std": "1,1,1",
    "input_range": "0,1",
    "layout": "nchw",
    "surrogates": "none",
    "processes": 1,
}


class ThreatSetting(NamedTuple):
    goal: str
    norm: str
    eps: str
    attacks_by_access: dict[str, tuple[str, ...]]


SETTINGS = (
    ThreatSetting("untargeted", "linf", "8/255", {"scores": ("auto", "square"), "label": ("auto", "adba", "rays")}),
    ThreatSetting("untargeted", "l2", "1", {"scores": ("auto", "square", "simba"), "label": ("auto", "cgba")}),
    ThreatSetting("targeted", "linf", "12/255", {"scores": ("auto", "square"), "label": ("auto", "sign-flip")}),
)


def main(*, count: int = 30, budget: int = 2000) -> None:
    """Print a Markdown table. A failed attack counts as the full query budget.

    Parameters
    ----------
    count
        The number of images per setting.
    """
    with (hardened.MODEL_DIRECTORY / "manifest.csv").open(encoding="utf-8") as file:
        manifest = [resolve_entry_paths(entry) for entry in csv.DictReader(file)]
    candidates = manifest[len(manifest) // 2 :]
    print(
        "| access | goal | eps | attack | successes / white-box successes | mean queries |\n|---|---|---|---|---|---|"
    )
    for setting in SETTINGS:
        vulnerable_images = {
            row.image for row in audit_samples(setting, candidates, budget=1) if row.file or row.ceiling_file
        }
        samples = [entry for entry in candidates if entry["image"] in vulnerable_images][:count]
        for access, attacks in setting.attacks_by_access.items():
            for attack in attacks:
                rows = audit_samples(setting, samples, access=access, attack=attack, budget=budget, ceiling="off")
                success_queries = [row.queries for row in rows if row.status is Status.BROKEN]
                mean_queries = statistics.mean(success_queries + [budget] * (len(rows) - len(success_queries)))
                setting_text = f"{access} | {setting.goal} | {setting.norm} {setting.eps}"
                print(
                    f"| {setting_text} | `{attack}` | {len(success_queries)}/{len(rows)} | {mean_queries:,.0f} |",
                    flush=True,
                )


def resolve_entry_paths(entry: dict[str, str]) -> dict[str, str]:
    return entry | {column: str(hardened.MODEL_DIRECTORY.resolve() / entry[column]) for column in ("image", "start")}


def audit_samples(setting: ThreatSetting, entries: list[dict[str, str]], **options: Any) -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        manifest = Path(temporary_directory, "manifest.csv")
        with manifest.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, entries[0])
            writer.writeheader()
            writer.writerows(entries)
        options |= MODEL_OPTIONS | {"goal": setting.goal, "norm": setting.norm, "eps": setting.eps}
        return blindprobe.audit(
            str(hardened.MODEL_DIRECTORY / "model.onnx"), manifest, Path(temporary_directory, "run"), **options
        ).rows


if __name__ == "__main__":
    cyclopts.run(main)
