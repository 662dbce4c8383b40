import copy
import random

import numpy as np
import pytest
import torch
from PIL import ImageOps
from support.victim_helpers import (
    IDENTITY_PREPROCESSING,
    is_torch_runtime,
    make_noise,
    make_noise_image,
    open_test_victim,
    query_preprocessed_scores,
    query_scores,
)
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

IMAGES = make_noise(5, 8, 8, 3)
MEAN_AND_STD = ([0.3, 0.5, 0.6], [0.2, 0.3, 0.4])


class Classifier(nn.Module):
    def __init__(self, postprocess=lambda scores: scores, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(2)
        )
        self.head = nn.Linear(16, 3)
        self.postprocess = postprocess

    def forward(self, inputs):
        return self.postprocess(self.head(self.body(inputs).flatten(1)))


def compute_reference_scores(model, inputs):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(inputs).numpy()


def assert_same_model(victim, model):
    inputs = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
    expected_scores = np.concatenate([compute_reference_scores(model, image[None]) for image in inputs])
    np.testing.assert_allclose(query_scores(victim, IMAGES), expected_scores, atol=1e-5)


@pytest.mark.parametrize("should_use_torch", [False, True])
def test_module_runs_in_eval_mode_and_is_not_modified(should_use_torch):
    model = Classifier()
    model.head.eval()
    original_model = copy.deepcopy(model)
    victim = open_test_victim(model, size="8", in_torch=should_use_torch, **IDENTITY_PREPROCESSING)
    assert not is_torch_runtime(victim)
    assert_same_model(victim, model)
    assert [submodule.training for submodule in model.modules()] == [
        submodule.training for submodule in original_model.modules()
    ]
    assert all(value.equal(original_model.state_dict()[key]) for key, value in model.state_dict().items())
    assert (query_scores(victim, IMAGES)[3] == query_scores(victim, IMAGES[3:4])[0]).all()


def test_export_cache_detects_changes_and_rebuilds_corrupt_entries(export_cache):
    def get_export_path(model):
        victim = open_test_victim(model, size="8", **IDENTITY_PREPROCESSING)
        assert_same_model(victim, model)
        return victim.runtime.sessions.path

    path = get_export_path(Classifier())
    modification_time = path.stat().st_mtime_ns
    assert get_export_path(Classifier()).stat().st_mtime_ns == modification_time
    # The clamp does not affect the scores of the probe images, so the cache key must include the code.
    assert get_export_path(Classifier(lambda scores: scores.clamp(max=100))) != path
    retrained_model = Classifier()
    retrained_model.head.bias.data += 1e-6
    assert get_export_path(retrained_model) != path
    path.write_bytes(b"truncated")
    assert get_export_path(Classifier()) == path
    assert not list(export_cache.glob("unfinished-*"))


def test_module_with_data_dependent_control_flow_runs_in_torch():
    model = Classifier(lambda scores: scores if scores.sum() < 100 else -scores)
    victim = open_test_victim(model, size="8", **IDENTITY_PREPROCESSING)
    assert is_torch_runtime(victim)
    assert_same_model(victim, model)


@pytest.mark.parametrize(
    "postprocess",
    [
        nn.functional.dropout,
        lambda scores: scores * (random.random() < 0.999),
        lambda scores: scores + np.random.rand(),
    ],
)
def test_stochastic_module_is_not_exported(postprocess):
    assert (
        "stochastic" in open_test_victim(Classifier(postprocess), size="8", **IDENTITY_PREPROCESSING).info.notices[-1]
    )


def test_export_with_different_scores_is_discarded():
    model = Classifier(lambda scores: scores + 1e-3 * torch.compiler.is_exporting())
    victim = open_test_victim(model, size="8", **IDENTITY_PREPROCESSING)
    assert "differ by 0.001" in victim.info.notices[-1]
    assert_same_model(victim, model)


def test_module_without_a_fixed_size_accepts_any_size():
    victim = open_test_victim(Classifier(), **IDENTITY_PREPROCESSING)
    assert "--size" in victim.info.notices[-1]
    assert_same_model(victim, Classifier())


@pytest.mark.parametrize(
    ("transform_steps", "is_affine"),
    [
        (
            [
                transforms.Resize(12),
                transforms.CenterCrop(9),
                transforms.ToTensor(),
                transforms.Normalize(*MEAN_AND_STD),
            ],
            True,
        ),
        (
            [
                transforms.Resize((9, 12), transforms.InterpolationMode.BICUBIC),
                transforms.ToTensor(),
                lambda tensor: tensor.flip(0) * 255,
            ],
            True,
        ),
        ([v2.Resize(12), v2.CenterCrop(9), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)], True),
        ([transforms.Grayscale(), transforms.Resize((8, 8)), transforms.ToTensor()], True),
        ([transforms.Resize(12), transforms.CenterCrop(9), ImageOps.autocontrast, transforms.ToTensor()], False),
        ([lambda image: image.resize((9, 9)), transforms.ToTensor()], False),
    ],
)
def test_transform_gives_the_same_scores_as_the_original_pipeline(transform_steps, is_affine):
    transform = transforms.Compose(transform_steps)
    inputs = transform(make_noise_image())[None]
    model = Classifier(channels=inputs.shape[1])
    victim = open_test_victim(model, transform=transform, in_torch=True)
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, make_noise_image()), compute_reference_scores(model, inputs)[0], atol=1e-4
    )
    assert victim.info.has_float_input == is_affine


def test_options_set_the_resize_and_crop():
    resize = transforms.Resize(14, transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose([resize, transforms.CenterCrop(9), transforms.ToTensor()])
    victim = open_test_victim(
        Classifier(), size="9", resize="14", interpolation="bicubic", in_torch=True, **IDENTITY_PREPROCESSING
    )
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, make_noise_image()),
        compute_reference_scores(Classifier(), transform(make_noise_image())[None])[0],
        atol=1e-5,
    )


def test_gradient_matches_finite_differences_of_the_log_probability():
    options = IDENTITY_PREPROCESSING | {"mean": "0.3,0.5,0.6", "std": "0.2,0.3,0.4", "bgr": True}
    victim = open_test_victim(Classifier(), size="8", in_torch=True, **options)
    image = IMAGES[0] / np.float32(255)
    gradient = victim.compute_gradient(image, frozenset("1"))
    step = 1e-3 * gradient / np.linalg.norm(gradient)
    forward_log_probability, backward_log_probability = torch.tensor(
        query_scores(victim, np.stack([image + step, image - step]))
    ).log_softmax(1)[:, 1]
    assert (forward_log_probability - backward_log_probability) / 2e-3 == pytest.approx(
        np.linalg.norm(gradient), rel=0.02
    )


def test_function_may_return_tensors():
    victim = open_test_victim(lambda images: torch.ones(len(images), 3, dtype=torch.bfloat16, requires_grad=True))
    assert (query_scores(victim, IMAGES) == 1).all()


@pytest.mark.parametrize(
    ("model", "options", "expected_message"),
    [
        (Classifier(), {}, "--mean .*--std .*--input-range .*--layout"),
        (Classifier(), IDENTITY_PREPROCESSING | {"layout": "nhwc"}, "failed on an input of 1x8x8x3"),
        (Classifier(lambda scores: (scores, scores)), IDENTITY_PREPROCESSING, "a tensor of scores, got a tuple"),
    ],
)
def test_module_that_cannot_run_is_rejected(model, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(model, size="8", **options)
