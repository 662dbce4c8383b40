import numpy as np
import pytest
import timm
import torch

import blindprobe
from blindprobe.attacks.surrogate import Augmentation
from blindprobe.errors import UsageError
from blindprobe.surrogates.backward import patch_timm_backward
from blindprobe.surrogates.catalog import DEFAULT_SURROGATES, SURROGATES_ENV_VAR, parse_surrogate_names
from blindprobe.surrogates.loading import load_surrogates

pytestmark = pytest.mark.slow

IMAGE = np.random.default_rng(0).random((30, 44, 3), dtype=np.float32)


def select_first_logit(features, logits):
    return 0 * features, np.eye(len(logits))[0]


@pytest.mark.parametrize("augmentation", [None, Augmentation((-0.2, 0.05, 0, -0.1), is_flipped=True)])
@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_timm_surrogate_gives_an_ascent_direction_without_modifying_the_module(architecture, augmentation):
    torch.manual_seed(0)
    module = timm.create_model(architecture).train()
    state_dict_keys = list(module.state_dict())
    (surrogate,) = load_surrogates([module])
    gradient = surrogate.compute_gradient(IMAGE, select_first_logit, augmentation)
    assert (gradient.shape, gradient.dtype) == (IMAGE.shape, np.float32)
    if augmentation:
        assert not gradient[:, -5:].any() and not gradient[-2:].any() and gradient[:-4, :-10].any()
    else:
        ascent_logit, descent_logit = (
            surrogate.compute_outputs(IMAGE + step * np.sign(gradient))[1][0] for step in (0.03, -0.03)
        )
        assert ascent_logit > descent_logit
    assert module.training and list(module.state_dict()) == state_dict_keys and next(module.parameters()).requires_grad


def test_parse_surrogate_names_expands_the_defaults(monkeypatch):
    monkeypatch.delenv(SURROGATES_ENV_VAR)
    assert parse_surrogate_names(None) == parse_surrogate_names("imagenet") == list(DEFAULT_SURROGATES)
    assert parse_surrogate_names("timm:a, default") == ["a", *DEFAULT_SURROGATES]
    assert parse_surrogate_names("none") == []
    with pytest.raises(UsageError, match="--surrogates must be"):
        parse_surrogate_names("none,a")


def test_surrogate_with_an_incompatible_input_stops_the_audit(tmp_path):
    def predict_scores(images):
        return images.mean(axis=(1, 2)) / 10

    with pytest.raises(UsageError, match="the surrogate Linear fails"):
        blindprobe.audit(predict_scores, [np.uint8(IMAGE * 255)], tmp_path, surrogates=torch.nn.Linear(3, 2), budget=5)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit", "test_convnext"])
def test_surrogate_matches_the_module_logits_and_the_mean_of_unbatched_gradients(architecture):
    torch.manual_seed(0)
    module = timm.create_model(architecture).eval()
    (surrogate,) = load_surrogates([module])
    surrogate._device_module.module.should_use_bfloat16 = False
    surrogate.move_to_device("cpu")
    config = module.pretrained_cfg
    image = np.random.default_rng(0).random((*config["input_size"][1:], 3), dtype=np.float32)
    normalized_image = np.float32((image - config["mean"]) / config["std"])
    expected_logits = module(torch.tensor(normalized_image).permute(2, 0, 1)[None])[0].detach()
    assert np.allclose(
        surrogate.compute_outputs(image)[1], expected_logits, atol=1e-4 if architecture == "test_resnet" else 0.05
    )

    augmentations = [Augmentation((-0.1, 0, 0.05, 0)), Augmentation(is_flipped=True)]
    expected_gradient = np.mean(
        [surrogate.compute_gradient(image, select_first_logit, augmentation) for augmentation in augmentations], axis=0
    )
    assert np.allclose(
        surrogate.compute_mean_gradient(image, select_first_logit, augmentations),
        expected_gradient,
        atol=1e-3 * abs(expected_gradient).max(),
    )


def test_surrogate_caches_outputs_by_image():
    module, forward_calls = torch.nn.Flatten(), []
    module.register_forward_hook(lambda *_: forward_calls.append(1))
    (surrogate,) = load_surrogates([module])
    first_features, repeated_features, inverted_image_features = (
        surrogate.compute_outputs(image)[0] for image in (IMAGE, IMAGE.copy(), 1 - IMAGE)
    )
    assert (
        len(forward_calls) == 2
        and np.array_equal(first_features, repeated_features)
        and not np.array_equal(first_features, inverted_image_features)
    )


def test_residual_gradient_decays_despite_in_place_addition():
    block = timm.models.resnet.BasicBlock(1, 1, act_layer=torch.nn.Identity, norm_layer=torch.nn.Identity)
    for convolution in (block.conv1, block.conv2):
        torch.nn.init.ones_(convolution.weight)
    patch_timm_backward(block)
    pixel = torch.ones(1, 1, 1, 1, requires_grad=True)
    output = block(pixel)
    output.backward()
    assert (output.item(), pixel.grad.item()) == pytest.approx((2, 1.6))
