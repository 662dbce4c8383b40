"""Helpers that open a victim and query it in the same way as the engine."""

import numpy as np
from PIL import Image

from blindprobe.options.victim import VictimOptions
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.factory import open_victim

IDENTITY_PREPROCESSING = {"mean": "0", "std": "1", "input_range": "0,1", "layout": "nchw"}


def open_test_victim(victim, *, pixels="8bit", transform=None, in_torch=False, **options):
    return open_victim(
        victim, VictimOptions(**options), PixelFormat.from_text(pixels), transform=transform, should_use_torch=in_torch
    )


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def make_noise_image(width=61, height=47):
    return Image.fromarray(make_noise(height, width, 3))


def query_scores(victim, images):
    return np.stack([response.scores for response in victim.query_images(images)])


def query_preprocessed_scores(victim, image):
    frame = victim.info.geometry.create_frame(image)
    return query_scores(victim, frame[victim.info.geometry.get_crop_window(frame)][None])[0]


def is_torch_runtime(victim):
    return any("runs in torch" in notice for notice in victim.info.notices)
