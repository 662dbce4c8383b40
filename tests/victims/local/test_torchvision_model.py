import argparse
import functools

import numpy as np
import pytest
import torch
import torchvision
from support.victim_helpers import make_noise_image, open_test_victim, query_preprocessed_scores
from torch.nn import Dropout, Linear, ReLU, Sequential
from torchvision import transforms

from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

ARCHITECTURE = "mobilenet_v3_small"
IMAGE = make_noise_image(301, 250)


def create_model(architecture=ARCHITECTURE, **arguments):
    """Return a model with calibrated batch normalisation statistics, so that its scores depend on its input."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(architecture, **arguments)
    for submodule in model.modules():
        if isinstance(submodule, torch.nn.BatchNorm2d):
            submodule.momentum = 1
    with torch.no_grad():
        model(torch.randn(2, 3, 64, 64))
    return model.eval()


@functools.cache
def create_state_dict():
    return create_model(num_classes=4).state_dict()


def assert_same_scores(victim, model, transform):
    with torch.no_grad():
        expected_scores = model.eval()(transform(IMAGE)[None])[0].numpy()
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, IMAGE), expected_scores, atol=1e-4 * np.ptp(expected_scores)
    )


def get_preset_transform(architecture, version="DEFAULT"):
    return torchvision.models.get_model_weights(architecture)[version].transforms()


@pytest.fixture
def open_checkpoint(tmp_path):
    def open_checkpoint(checkpoint, name=ARCHITECTURE, **options):
        torch.save(checkpoint, tmp_path / "best.pt")
        return open_test_victim(f"torchvision:{name}", weights=tmp_path / "best.pt", in_torch=True, **options)

    return open_checkpoint


def test_pretrained_weights_set_the_preprocessing_and_class_names(monkeypatch):
    model = create_model("mobilenet_v2")
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: model.state_dict())
    for version, expected_resize in (("DEFAULT", 232), ("IMAGENET1K_V1", 256)):
        victim = open_test_victim(f"torchvision:mobilenet_v2.{version.lower()}", in_torch=True)
        assert victim.info.geometry.resize == expected_resize
        assert_same_scores(victim, model, get_preset_transform("mobilenet_v2", version))
    assert {victim.info.class_names.resolve_label(name) for name in ("tabby", "tabby cat", "n02123045")} == {"281"}


HEAD_REPLACEMENTS = {
    "last layer": (ARCHITECTURE, "classifier.3", lambda: Linear(1024, 5)),
    "last layer after dropout": (ARCHITECTURE, "classifier.3", lambda: Sequential(Dropout(), Linear(1024, 5))),
    "entire classifier": (ARCHITECTURE, "classifier", lambda: Linear(576, 5, bias=False)),
    "entire classifier after dropout": (ARCHITECTURE, "classifier", lambda: Sequential(Dropout(), Linear(576, 5))),
    "without its dropout": ("mobilenet_v2", "classifier", lambda: Linear(1280, 5)),
    "only layer after dropout": ("shufflenet_v2_x0_5", "fc", lambda: Sequential(Dropout(), Linear(1024, 5))),
    "convolution": ("squeezenet1_1", "classifier.1", lambda: torch.nn.Conv2d(512, 5, 1)),
}


@pytest.mark.parametrize("case_name", HEAD_REPLACEMENTS)
def test_checkpoint_with_a_replaced_head_is_loaded(open_checkpoint, case_name):
    architecture, head_name, create_head = HEAD_REPLACEMENTS[case_name]
    model = create_model(architecture)
    model.set_submodule(head_name, create_head())
    assert_same_scores(open_checkpoint(model.state_dict(), architecture), model, get_preset_transform(architecture))


def test_fine_tuned_googlenet_rescales_its_input_without_auxiliary_heads(open_checkpoint):
    model = create_model("googlenet", transform_input=True, init_weights=False)
    model.fc = Linear(1024, 3)
    assert_same_scores(
        open_checkpoint(model.state_dict(), "googlenet", transform_input="on"), model, get_preset_transform("googlenet")
    )


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


def test_training_only_tensors_are_ignored_and_reported(open_checkpoint):
    state_dict, expected_identity = create_state_dict(), open_checkpoint(create_state_dict()).info.identity
    zero_state_dict = {key: torch.zeros_like(value) for key, value in state_dict.items()}
    lightning_state_dict = (
        add_prefix("net._orig_mod.", state_dict)
        | add_prefix("ema.", zero_state_dict)
        | {"loss_fn.weight": torch.ones(4)}
    )
    for checkpoint in (
        {"state_dict": lightning_state_dict, "epoch": 3},
        {**state_dict, "epoch": 3, "class_weights": torch.ones(4)},
        {"model": zero_state_dict, "model_ema": add_prefix("module.", state_dict) | {"n_averaged": torch.tensor(9)}},
    ):
        victim = open_checkpoint(checkpoint)
        assert victim.info.identity == expected_identity
        assert any("not used" in notice for notice in victim.info.notices)


def test_checkpoint_sets_the_preprocessing_and_class_names(open_checkpoint):
    arguments = argparse.Namespace(val_resize_size=72, val_crop_size=64, interpolation="bicubic")
    class_to_index = {"d": 3, "c": 2, "b": 1, "a": 0}
    victim = open_checkpoint(
        {"model": create_state_dict(), "args": arguments, "class_to_idx": class_to_index, "losses": np.ones(3)}
    )
    reference_transform = transforms._presets.ImageClassification(
        crop_size=64, resize_size=72, interpolation=transforms.InterpolationMode.BICUBIC
    )
    assert_same_scores(victim, create_model(num_classes=4), reference_transform)
    assert victim.info.class_names.resolve_label("c") == "2"


def create_two_layer_head_state_dict():
    model = create_model()
    model.classifier = Sequential(Linear(576, 9), ReLU(), Linear(9, 4))
    return model.state_dict()


@pytest.mark.parametrize(
    ("create_checkpoint", "expected_message"),
    [
        (
            create_two_layer_head_state_dict,
            r"2 unexpected \(classifier\.2\.weight.*classifier\.0\.weight is \[9, 576\], not \[1024, 576\]",
        ),
        (
            lambda: add_prefix("body.", create_state_dict()) | {"top.weight": torch.ones(2, 4)},
            r"1 unexpected \(top\.weight\)",
        ),
        (
            lambda: add_prefix("a.", create_state_dict()) | add_prefix("b.", create_state_dict()),
            "several models, under 'a.', 'b.'",
        ),
        (
            lambda: create_model("squeezenet1_1").state_dict(),
            r"missing \(features\.0\.0\.weight, \S+ \S+ and \d+ more\)",
        ),
    ],
)
def test_mismatched_checkpoint_error_lists_some_keys(open_checkpoint, create_checkpoint, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        open_checkpoint(create_checkpoint())


def test_unknown_architecture_or_version_is_rejected():
    with pytest.raises(UsageError, match="did you mean resnet50"):
        open_test_victim("torchvision:resnett50")
    with pytest.raises(UsageError, match="has the weights IMAGENET1K_V1"):
        open_test_victim("torchvision:resnet18.v9")


def test_checkpoint_as_the_model_argument_suggests_the_architecture(tmp_path):
    torch.save(create_state_dict(), tmp_path / "best.pth")
    with pytest.raises(UsageError, match=rf"pass torchvision:{ARCHITECTURE} --weights \S+best\.pth"):
        open_test_victim(tmp_path / "best.pth")


def test_preset_transform_is_converted_to_a_normalization():
    model = create_model(num_classes=4)
    victim = open_test_victim(model, transform=get_preset_transform(ARCHITECTURE), in_torch=True)
    assert victim.info.has_float_input
    assert_same_scores(victim, model, get_preset_transform(ARCHITECTURE))
