"""A 32 x 32 victim that serves many thousands of queries per second.

    python benchmarks/victims/small.py PHOTOS

trains a convolutional network to identify which image of PHOTOS/manifest.csv a recoloured crop came from, so it has one
class per image and learns texture and shape. The directory that it prints contains `model.onnx` (NCHW, pixels in [0,
1]) and the images at 32 px with their `manifest.csv`. Audit it as `py:benchmarks/victims/small.py:predict`.
"""

import csv
import functools
import hashlib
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

SIZE = 32
SOURCE_SIZE = 48  # images are resized to this size before cropping
STEP_COUNT, BATCH_SIZE = 1500, 96
MODEL_DIRECTORY = user_cache_path("blindprobe-benchmarks") / "small"


def prepare_model(image_directory: Path) -> Path:
    """Train the model unless it is cached for this `image_directory`. Return the model's directory."""
    manifest_text = (image_directory / "manifest.csv").read_text(encoding="utf-8")
    marker_path = MODEL_DIRECTORY / f"{hashlib.sha256(manifest_text.encode()).hexdigest()[:16]}.trained"
    if marker_path.exists():
        return MODEL_DIRECTORY
    MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for stale_marker in MODEL_DIRECTORY.glob("*.trained"):
        stale_marker.unlink()
    rows = list(csv.DictReader(manifest_text.splitlines()))
    images = {row["image"]: Image.open(image_directory / row["image"]).convert("RGB") for row in rows}
    _train_and_export(
        np.stack([_resize_image(image, SOURCE_SIZE) for image in images.values()]), MODEL_DIRECTORY / "model.onnx"
    )
    labels = {name: label for label, name in enumerate(images)}
    with (MODEL_DIRECTORY / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["image", "label", "target", "start"])
        for row in rows:
            _resize_image(images[row["image"]], SIZE).save(MODEL_DIRECTORY / row["image"])
            manifest.writerow([row["image"], labels[row["image"]], labels[row["start"]], row["start"]])
    marker_path.touch()
    return MODEL_DIRECTORY


def predict(images: Array) -> Array:
    """Return the logits for uint8 `images` of shape (N, 32, 32, 3)."""
    logits: Array = _get_session().run(None, {"images": to_unit_range(images).transpose(0, 3, 1, 2)})[0]
    return logits


def load() -> tuple[int, Callable[[Array], Array]]:
    """Return the input size and the prediction function, for harnesses that load a victim from a file."""
    return SIZE, predict


@functools.cache
def _get_session() -> onnxruntime.InferenceSession:
    if image_directory := os.environ.get("BENCHMARK_PHOTOS"):
        prepare_model(Path(image_directory))
    if not any(MODEL_DIRECTORY.glob("*.trained")):
        raise FileNotFoundError("the small victim is not trained: set BENCHMARK_PHOTOS, or run small.py PHOTOS")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(MODEL_DIRECTORY / "model.onnx", options)


def _resize_image(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BICUBIC)


def _train_and_export(sources: Array, onnx_path: Path) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the summation order, and so the weights, depend on the thread count
    images = torch.tensor(to_unit_range(sources)).permute(0, 3, 1, 2)
    layers = [
        layer
        for in_channels, out_channels, stride in [(3, 16, 1), (16, 32, 2), (32, 48, 2), (48, 96, 2)]
        for layer in (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        )
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, len(images)))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        labels = torch.randint(len(images), (BATCH_SIZE,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(_augment_images(images[labels])), labels).backward()
        optimizer.step()
        schedule.step()
    torch.onnx.export(
        model.eval(), (torch.zeros(2, 3, SIZE, SIZE),), onnx_path,
        input_names=["images"], dynamic_shapes=({0: "batch"},), external_data=False, verbose=False,
    )  # fmt: skip


def _augment_images(images: Any) -> Any:
    """Apply random crops, flips, and a scale and offset per channel, so that the mean colour is uninformative."""
    import torch
    from torch.nn.functional import affine_grid, grid_sample

    image_count = len(images)
    zoom = torch.empty(image_count, 2).uniform_(0.55, 1.05)
    shift = (1 - zoom) * torch.empty(image_count, 2).uniform_(-1, 1)
    zoom[:, 0] *= torch.randint(2, (image_count,)) * 2 - 1
    grid = affine_grid(
        torch.cat([zoom.diag_embed(), shift[..., None]], 2), [image_count, 3, SIZE, SIZE], align_corners=False
    )
    crops = grid_sample(images, grid, padding_mode="border", align_corners=False)
    channel_scale, offset = torch.empty(2, image_count, 3, 1, 1).uniform_(-1, 1)
    recolored_crops = (crops - 0.5) * (1 + 0.3 * channel_scale) + 0.5 + 0.15 * offset
    return recolored_crops.clamp(0, 1).contiguous(memory_format=torch.channels_last)


if __name__ == "__main__":
    print(prepare_model(Path(sys.argv[1])))
