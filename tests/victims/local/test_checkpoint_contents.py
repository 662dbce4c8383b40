import argparse
import functools
import re

import pytest
import timm
import torch
import torchvision
from support.victim_helpers import open_test_victim

from blindprobe import UsageError

pytestmark = pytest.mark.slow


@functools.cache
def create_state_dict(seed=0):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=3).state_dict()


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


@pytest.fixture
def open_checkpoint(tmp_path):
    def open_checkpoint(checkpoint, description="timm:test_resnet", **options):
        torch.save(checkpoint, tmp_path / "checkpoint.pt")
        return open_test_victim(
            description, weights=tmp_path / "checkpoint.pt", **({"in_torch": True, "size": "32"} | options)
        )

    return open_checkpoint


@pytest.mark.parametrize(
    ("selected_key", "other_key"), [("state_dict_ema", "state_dict"), ("model", "ema"), ("net", "discriminator")]
)
def test_notices_name_the_selected_and_the_unused_state_dicts(open_checkpoint, selected_key, other_key):
    victim = open_checkpoint({other_key: create_state_dict(1), selected_key: create_state_dict()})
    assert victim.runtime.module.model.fc.weight.equal(create_state_dict()["fc.weight"])
    assert f"under {selected_key!r}" in victim.info.notices[1]
    assert f"not used: {other_key}.*" in victim.info.notices[2]


def test_notices_name_every_unused_tensor(open_checkpoint):
    wrapper_state_dict = add_prefix("ema.", create_state_dict(1)) | add_prefix("net.", create_state_dict())
    checkpoint = {"state_dict": wrapper_state_dict | {"temperature": torch.ones(1)}, "heads": [{"bias": torch.ones(3)}]}
    notices = " ".join(open_checkpoint(checkpoint).info.notices)
    assert all(name in notices for name in ("'state_dict.net'", "ema.*", "temperature", "heads.0.bias"))


def test_vector_outside_the_model_prefix_is_rejected(open_checkpoint):
    with pytest.raises(UsageError, match=r"unexpected \(logit_offset\)"):
        open_checkpoint(add_prefix("net.", create_state_dict()) | {"logit_offset": torch.ones(3)})


CHECKPOINT_FACTORIES = {
    "wrapper": lambda mean, std: add_prefix("1.", create_state_dict()) | {"0.mu": mean, "0.sigma": std},
    "same level": lambda mean, std: create_state_dict() | {"pixel_mean": mean.view(3, 1, 1), "pixel_std": std},
    "lists": lambda mean, std: {"model": create_state_dict(), "mean": mean.tolist(), "std": std.tolist()},
    "sibling": lambda mean, std: {"model": create_state_dict(), "normalizer": {"mean": mean, "std": std}},
}


@pytest.mark.parametrize("layout", CHECKPOINT_FACTORIES)
def test_stored_normalization_must_match_the_default_or_be_overridden(open_checkpoint, layout):
    checkpoint = CHECKPOINT_FACTORIES[layout](torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.25, 0.25, 0.75]))
    for options in ({}, {"mean": "0.1,0.2,0.3"}):
        with pytest.raises(UsageError, match=re.escape("--mean 0.1,0.2,0.3 --std 0.25,0.25,0.75")):
            open_checkpoint(checkpoint, **options)
    victim = open_checkpoint(checkpoint, mean="0.1,0.2,0.3", std="0.25,0.25,0.75")
    assert victim.spec.normalization.mean == (0.1, 0.2, 0.3)
    default_checkpoint = CHECKPOINT_FACTORIES[layout](torch.full((3,), 0.5), torch.full((3,), 0.5))
    assert open_checkpoint(default_checkpoint).info.identity == open_checkpoint(create_state_dict()).info.identity


def test_cached_export_does_not_skip_the_normalization_check(open_checkpoint, tmp_path):
    checkpoint = CHECKPOINT_FACTORIES["wrapper"](torch.full((3,), 120.0), torch.full((3,), 60.0))
    open_checkpoint(checkpoint, in_torch=False, mean="120", std="60", input_range="0,255")
    with pytest.raises(UsageError, match="--input-range 0,255"):
        open_test_victim("timm:test_resnet", weights=tmp_path / "checkpoint.pt", size="32")


@pytest.mark.parametrize(
    ("architecture", "pattern", "replacement"),
    [("mnasnet0_5", "^", "module."), ("densenet121", r"(denselayer\d+\.[a-z]+)([12])", r"\1.\2")],
)
def test_versioned_and_legacy_keys_are_loaded(open_checkpoint, architecture, pattern, replacement):
    expected_state_dict = torchvision.models.get_model(architecture).state_dict()
    checkpoint = {re.sub(pattern, replacement, key): value for key, value in expected_state_dict.items()}
    assert checkpoint.keys() != expected_state_dict.keys()
    loaded_state_dict = open_checkpoint(checkpoint, f"torchvision:{architecture}").runtime.module.model.state_dict()
    assert all(loaded_state_dict[key].equal(value) for key, value in expected_state_dict.items())


def test_legacy_vit_keys_are_loaded(open_checkpoint, monkeypatch):
    def create_small_vit(*_, **__):
        return torchvision.models.VisionTransformer(32, 16, num_layers=1, num_heads=1, hidden_dim=8, mlp_dim=8)

    monkeypatch.setattr(torchvision.models, "get_model", create_small_vit)
    expected_state_dict = create_small_vit().state_dict()
    checkpoint = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for key, value in expected_state_dict.items()
    }
    loaded_state_dict = open_checkpoint(checkpoint, "torchvision:vit_b_16").runtime.module.model.state_dict()
    assert all(loaded_state_dict[key].equal(value) for key, value in expected_state_dict.items())


def test_transform_input_follows_the_option_or_the_training_arguments(open_checkpoint):
    state_dict = torchvision.models.googlenet(init_weights=False, aux_logits=False).state_dict()

    def open_googlenet(arguments, **options):
        checkpoint = {"model": state_dict, "args": argparse.Namespace(model="googlenet", **arguments)}
        return open_checkpoint(checkpoint, "torchvision:googlenet", **options)

    victims = [
        open_googlenet({"weights": None}),
        open_googlenet({"pretrained": True}),
        open_googlenet({"weights": "IMAGENET1K_V1"}, transform_input="off"),
    ]
    assert [victim.runtime.module.model.transform_input for victim in victims] == [False, True, False]
    assert victims[0].info.identity == victims[2].info.identity != victims[1].info.identity
    with pytest.raises(UsageError, match="--transform-input on"):
        open_googlenet({})
    with pytest.raises(UsageError, match="applies only to"):
        open_checkpoint(create_state_dict(), transform_input="on")
