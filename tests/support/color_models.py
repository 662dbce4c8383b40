"""Solid-color images, and models of their channel means. At eps = 8/255 every result can be derived analytically."""

import numpy as np
from scipy.special import expit, softmax

CHANNELS = ["red", "green", "blue"]


def make_solid_images(*colors):
    return [np.full((6, 6, 3), color, np.uint8) for color in colors]


# RGB colors whose top two channels differ by 10 levels (vulnerable at eps 8/255) or by 60 levels (robust).
LOW_MARGIN_RED, HIGH_MARGIN_RED, HIGH_MARGIN_GREEN, HIGH_MARGIN_BLUE = (
    (130, 120, 60),
    (160, 100, 60),
    (100, 160, 60),
    (60, 100, 160),
)


def compute_channel_means(images):
    return np.asarray(images).mean(axis=(-3, -2))


def predict_softmax(images):
    return softmax(compute_channel_means(images) / 20, axis=-1)


def predict_sigmoid(images):
    """Return an independent score per channel, which is 0.5 at a channel mean of 128."""
    return expit((compute_channel_means(images) - 128) / 12)


def make_batch_model(predict_image):
    """Return a function that applies `predict_image` to each image of a batch."""
    return lambda images: [predict_image(image) for image in images]


def predict_top_channel(image):
    return CHANNELS[compute_channel_means(image).argmax()]


def rank_channels(image, compute_scores=predict_softmax):
    label_score_pairs = sorted(zip(CHANNELS, compute_scores(image).tolist(), strict=True), key=lambda pair: -pair[1])
    return [{"label": label, "score": score} for label, score in label_score_pairs]


def compute_margin(image):
    runner_up_mean, top_mean = np.sort(compute_channel_means(image))[-2:]
    return top_mean - runner_up_mean


class SwitchingModel:
    """Switches from `compute_initial_response` to `compute_later_response` after `initial_image_count` images."""

    def __init__(self, initial_image_count, compute_initial_response, compute_later_response):
        self.remaining_count, self.compute_initial_response, self.compute_later_response = (
            initial_image_count,
            compute_initial_response,
            compute_later_response,
        )

    def __call__(self, image):
        self.remaining_count -= 1
        return self.compute_initial_response(image) if self.remaining_count >= 0 else self.compute_later_response(image)
