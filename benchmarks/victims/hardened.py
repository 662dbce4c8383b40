"""An adversarially trained 32 x 32 victim, made from the sample data of scikit-learn and scikit-image.

    python benchmarks/victims/hardened.py [DIRECTORY]

trains a convolutional network to classify low-contrast handwritten digits on crops of natural images. It uses fast FGSM
adversarial training (Wong, Rice and Kolter, 2020) at linf 8/255. The directory that it prints contains `weights.pt`,
`model.onnx` (NCHW, pixels in [0, 1]), and held-out digits with their `manifest.csv`.

Audit it as `py:benchmarks/victims/hardened.py:model`, a torch module, or `:predict`, a function. Both read the
directory in $HARDENED_FOLDER, or else the user's cache.
"""

import csv
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image
from platformdirs import user_cache_path

from blindprobe.arrays import Array, to_unit_range

SIZE, CLASS_COUNT = 32, 10
EPS = 8 / 255
STEP_COUNT, BATCH_SIZE = 1400, 96
# Number of steps over which eps increases linearly from 0. Without this warm-up, the network learns a constant output.
EPS_WARMUP_STEP_COUNT = 150
TEST_COUNT = 300  # number of held-out digits, taken from the end of the dataset
CONTRAST_RANGE = (0.3, 0.7)  # range of the digit strokes' contrast against the background, for pixels in [0, 1]
BACKGROUND_SIZE = 96  # backgrounds are resized to this size before cropping
BACKGROUND_NAMES = (
    "astronaut",
    "chelsea",
    "coffee",
    "immunohistochemistry",
    "rocket",
    "hubble_deep_field",
    "retina",
    "gravel",
)
MODEL_DIRECTORY = Path(os.environ.get("HARDENED_FOLDER") or user_cache_path("blindprobe-benchmarks") / "hardened")


def load_module() -> Any:
    """Return the trained network, which maps (N, 3, 32, 32) inputs in [0, 1] to logits."""
    import torch

    network = _build_network()
    network.load_state_dict(torch.load(_get_artifact_path("weights.pt")))
    return network.eval()


def __getattr__(name: str) -> Any:
    """Load `model` lazily, so that `predict` does not import torch."""
    if name != "model":
        raise AttributeError(name)
    return load_module()


def predict(images: Array) -> Array:
    """Return the logits for uint8 `images` of shape (N, 32, 32, 3)."""
    logits: Array = _get_session().run(None, {"images": to_unit_range(images).transpose(0, 3, 1, 2)})[0]
    return logits


def load() -> tuple[int, Callable[[Array], Array]]:
    """Return the input size and the prediction function, for harnesses that load a victim from a file."""
    return SIZE, predict


def prepare(directory: Path, step_count: int = STEP_COUNT) -> None:
    """Train the network, and write its weights, its ONNX export and the test set to `directory`."""
    import torch
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the summation order, and so the weights, depend on the thread count
    dataset = load_digits()
    digits = torch.tensor(dataset.images / dataset.images.max(), dtype=torch.float32)[:, None]
    labels = torch.tensor(dataset.target)
    backgrounds = _load_backgrounds()
    directory.mkdir(parents=True, exist_ok=True)
    _write_images(_composite_digits(digits[-TEST_COUNT:], backgrounds), labels[-TEST_COUNT:].tolist(), directory)
    network = _train_adversarially(digits[:-TEST_COUNT], labels[:-TEST_COUNT], backgrounds, step_count)
    torch.save(network.state_dict(), directory / "weights.pt")
    torch.onnx.export(
        network, (torch.zeros(2, 3, SIZE, SIZE),), directory / "model.onnx",
        input_names=["images"], dynamic_shapes=({0: "batch"},), external_data=False, verbose=False,
    )  # fmt: skip


def _get_artifact_path(name: str) -> Path:
    if not (MODEL_DIRECTORY / name).is_file():
        raise FileNotFoundError(
            f"the adversarially trained victim has no {name}: run benchmarks/victims/hardened.py {MODEL_DIRECTORY}"
        )
    return MODEL_DIRECTORY / name


@functools.cache
def _get_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(_get_artifact_path("model.onnx"), options)


def _build_network() -> Any:
    from torch import nn

    layers = []
    for in_channels, out_channels, stride in [(3, 24, 2), (24, 32, 1), (32, 48, 2), (48, 64, 2)]:
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    feature_count = 64 * (SIZE // 8) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, 96), nn.ReLU(), nn.Linear(96, CLASS_COUNT))


def _train_adversarially(digits: Any, labels: Any, backgrounds: Any, step_count: int) -> Any:
    import torch
    from torch.nn.functional import cross_entropy

    network = _build_network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=step_count)
    for step in range(step_count):
        batch_indices = torch.randint(len(digits), (BATCH_SIZE,))
        images = _composite_digits(digits[batch_indices], backgrounds).contiguous(memory_format=torch.channels_last)
        eps = EPS * min((step + 1) / EPS_WARMUP_STEP_COUNT, 1)
        delta = torch.empty_like(images).uniform_(-eps, eps).requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(network(images + delta), labels[batch_indices]), delta)
        # FGSM step of size 1.25 * eps, as in Wong et al. (2020).
        delta = (delta.detach() + 1.25 * eps * gradient.sign()).clamp(-eps, eps)
        optimizer.zero_grad()
        cross_entropy(network((images + delta).clamp(0, 1)), labels[batch_indices]).backward()
        optimizer.step()
        schedule.step()
    return network.to(memory_format=torch.contiguous_format).eval()


def _load_backgrounds() -> Any:
    import skimage.data
    import torch

    images = (Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in BACKGROUND_NAMES)
    resized_images = np.stack(
        [image.resize((BACKGROUND_SIZE, BACKGROUND_SIZE), Image.Resampling.BICUBIC) for image in images]
    )
    return torch.tensor(to_unit_range(resized_images)).permute(0, 3, 1, 2)


def _composite_digits(digits: Any, backgrounds: Any) -> Any:
    """Return each digit with a random affine distortion and colour, on a random crop of a background."""
    import torch
    from torch.nn.functional import affine_grid, grid_sample

    image_count = len(digits)

    def warp_images(sources: Any, zoom: float, jitter: float, shift: float, padding_mode: str) -> Any:
        linear_maps = zoom * torch.eye(2) + torch.empty(image_count, 2, 2).uniform_(-jitter, jitter)
        affine_matrices = torch.cat([linear_maps, torch.empty(image_count, 2, 1).uniform_(-shift, shift)], 2)
        grid = affine_grid(affine_matrices, [image_count, 1, SIZE, SIZE], align_corners=False)
        return grid_sample(sources, grid, padding_mode=padding_mode, align_corners=False)

    strokes = warp_images(digits, zoom=1.15, jitter=0.12, shift=0.12, padding_mode="zeros")
    crops = warp_images(
        backgrounds[torch.randint(len(backgrounds), (image_count,))],
        zoom=0.35,
        jitter=0.1,
        shift=0.6,
        padding_mode="reflection",
    )
    stroke_color = torch.empty(image_count, 3, 1, 1).uniform_(0.3, 1)
    contrast = torch.empty(image_count, 1, 1, 1).uniform_(*CONTRAST_RANGE)
    return (0.05 + 0.4 * crops + contrast * stroke_color * strokes).clamp(0, 1)


def _write_images(images: Any, labels: list[int], directory: Path) -> None:
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    with (directory / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["image", "label", "target", "start"])
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            Image.fromarray(image).save(directory / f"{index}.png")
            initial_index = next(
                other_index for other_index in np.roll(np.arange(len(labels)), -index) if labels[other_index] != label
            )
            manifest.writerow([f"{index}.png", label, labels[initial_index], f"{initial_index}.png"])


if __name__ == "__main__":
    destination = Path(sys.argv[1]) if len(sys.argv) > 1 else MODEL_DIRECTORY
    prepare(destination)
    print(destination)
