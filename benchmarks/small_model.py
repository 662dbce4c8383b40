"""Time `auto` until it has as many successes as torchattacks' Square, including process start-up.

    python benchmarks/victims/hardened.py && python benchmarks/small_model.py

Both attack the adversarially trained torch module at its training eps. The budget of `auto` doubles until it matches.
"""

import csv
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np
from PIL import Image
from victims import hardened

REFERENCE_BUDGET, INITIAL_BUDGET = 2000, 25
AUDIT_ARGUMENTS = (
    "--size 32 --mean 0 --std 1 --input-range 0,1 --layout nchw --surrogates none --ceiling off "
    f"--eps {round(hardened.EPS * 255)}/255"
)
app = cyclopts.App()


@app.default
def main(*, count: int = 200) -> None:
    """Print a Markdown table.

    Parameters
    ----------
    count
        The number of images, from the start of the victim's manifest.
    """
    print("| attack | budget | successes | process time, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        manifest = Path(temporary_directory, "manifest.csv")
        with (hardened.MODEL_DIRECTORY / "manifest.csv").open(encoding="utf-8") as file:
            rows = [(hardened.MODEL_DIRECTORY / row["image"], row["label"]) for row in csv.DictReader(file)][:count]
        with manifest.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "label"), *rows])

        stdout, seconds = time_process(__file__, "reference", manifest)
        reference_success_count = int(stdout)
        print(
            f"| torchattacks' Square | {REFERENCE_BUDGET:,} | {reference_success_count} | {seconds:.1f} |", flush=True
        )
        time_audit(manifest, budget=1)  # warm-up run, which caches the ONNX export
        for doubling_count in itertools.count():
            budget = INITIAL_BUDGET * 2**doubling_count
            success_count, seconds = time_audit(manifest, budget)
            print(f"| `auto` | {budget:,} | {success_count} | {seconds:.1f} |", flush=True)
            if success_count >= reference_success_count or budget > REFERENCE_BUDGET:
                return


@app.command(name="reference", show=False)
def run_reference_attack(manifest: Path) -> None:
    """Print the number of correctly classified images on which torchattacks' Square succeeds."""
    import torch
    import torchattacks

    with manifest.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    images = torch.tensor(np.stack([Image.open(row["image"]) for row in rows])).permute(0, 3, 1, 2) / 255
    labels, model = torch.tensor([int(row["label"]) for row in rows]), hardened.load_module()
    with torch.no_grad():
        adversarial_images = torchattacks.Square(model, eps=hardened.EPS, n_queries=REFERENCE_BUDGET)(images, labels)
        print(int(((model(images).argmax(1) == labels) & (model(adversarial_images).argmax(1) != labels)).sum()))


def time_audit(manifest: Path, budget: int) -> tuple[int, float]:
    """Return the success count of an audit with `budget`, and its duration in seconds."""
    output_directory = manifest.with_name(f"run-{budget}")
    arguments = [
        "audit",
        f"py:{hardened.__file__}:model",
        manifest,
        "--out",
        output_directory,
        "--budget",
        budget,
        *AUDIT_ARGUMENTS.split(),
    ]
    _, seconds = time_process("-m", "blindprobe", *arguments)
    with (output_directory / "results.csv").open(encoding="utf-8-sig") as file:
        return sum(row["status"] == "broken" for row in csv.DictReader(file)), seconds


def time_process(*arguments: object) -> tuple[str, float]:
    """Run Python with `arguments`. Return its standard output, and its duration in seconds."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return process.stdout, time.perf_counter() - start_time


if __name__ == "__main__":
    app()
