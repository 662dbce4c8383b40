"""Compare the white-box attack with torchattacks' APGD and APGDT, on the adversarially trained torch module.

    python benchmarks/victims/hardened.py && python benchmarks/ceiling.py

Both attack every correctly classified image, on one thread. Times are CPU times. The white-box attack is evaluated on
8-bit pixels, and torchattacks on its float output. See requirements.txt for how to install torchattacks.
"""

import csv
import time
from collections.abc import Sequence
from typing import Any

import cyclopts
import numpy as np
import torch
import torchattacks
from PIL import Image
from victims import hardened

from blindprobe.arrays import Array, to_unit_range
from blindprobe.options.victim import VictimOptions
from blindprobe.threat.ball import Ball
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.threat.ranking_objective import RankingObjective
from blindprobe.victims.factory import open_victim
from blindprobe.whitebox.gradient_attack import WhiteBoxTask, open_gradient_attack

VICTIM_OPTIONS = VictimOptions(
    size=str(hardened.SIZE), mean="0", std="1", input_range="0,1", layout="nchw", device="cpu"
)


def main(*, norm: str = "linf", eps: str = "8/255", steps: Sequence[int] = (10, 100)) -> None:
    """Print a Markdown table.

    Parameters
    ----------
    steps
        The step count of each torchattacks run. 10 is its default, and 100 is AutoAttack's.
    """
    torch.set_num_threads(1)
    module, ball = hardened.load_module(), Ball.from_options(norm, eps, is_quantized=True)
    images, labels = load_correctly_classified_images(module)
    print(f"| {ball}, {len(images)} images | successes | of those, missed by blindprobe | CPU seconds |")
    print("|---|---|---|---|")
    start_time = time.process_time()
    success_mask = run_white_box_attack(module, images, labels, ball)
    print(
        f"| blindprobe's white-box attack | {success_mask.sum()} | | {time.process_time() - start_time:.1f} |",
        flush=True,
    )
    for step_count in steps:
        start_time = time.process_time()
        reference_success_mask = run_torchattacks(module, images, labels, ball, step_count)
        seconds = time.process_time() - start_time
        success_count, missed_count = reference_success_mask.sum(), (reference_success_mask & ~success_mask).sum()
        print(f"| APGD and APGDT, {step_count} steps | {success_count} | {missed_count} | {seconds:.1f} |")


def load_correctly_classified_images(module: Any) -> tuple[Array, Array]:
    with (hardened.MODEL_DIRECTORY / "manifest.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    images = np.stack([np.asarray(Image.open(hardened.MODEL_DIRECTORY / row["image"])) for row in rows])
    labels = np.array([int(row["label"]) for row in rows])
    is_correct = predict_labels(module, to_tensor(images)) == labels
    return images[is_correct], labels[is_correct]


def run_white_box_attack(module: Any, images: Array, labels: Array, ball: Ball) -> Array:
    """Return a boolean array that marks the images on which the attack succeeded."""

    def make_task(index: int) -> WhiteBoxTask:
        label = labels[index]
        objective = RankingObjective(np.delete(np.arange(hardened.CLASS_COUNT), label), np.array([label]))
        return WhiteBoxTask(images[index], objective, lambda response: response.scores.argmax() != label, str(index))

    attack = open_gradient_attack(
        open_victim(module, VICTIM_OPTIONS, PixelFormat(), should_use_torch=True), ThreatModel(ball)
    )
    adversarial_images = images.copy()
    for result in attack.run_tasks(map(make_task, range(len(images)))):
        if result.image is not None:
            adversarial_images[int(result.task.seed)] = result.image
    return predict_labels(module, to_tensor(adversarial_images)) != labels


def run_torchattacks(module: Any, images: Array, labels: Array, ball: Ball, step_count: int) -> Array:
    """Return a boolean array that marks the images on which APGD or APGDT succeeded."""
    settings = {"norm": ball.norm.capitalize(), "eps": ball.eps, "steps": step_count}
    attacks = [
        torchattacks.APGD(module, **settings),
        torchattacks.APGDT(module, n_classes=hardened.CLASS_COUNT, **settings),
    ]
    return predict_labels(module, torchattacks.MultiAttack(attacks)(to_tensor(images), torch.tensor(labels))) != labels


def to_tensor(images: Array) -> Any:
    return torch.tensor(to_unit_range(images)).permute(0, 3, 1, 2).contiguous()


def predict_labels(module: Any, inputs: Any) -> Array:
    with torch.no_grad():
        return module(inputs).argmax(1).numpy()


if __name__ == "__main__":
    cyclopts.run(main)
