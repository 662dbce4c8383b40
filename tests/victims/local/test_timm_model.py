import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support.victim_helpers import make_noise_image, open_test_victim, query_preprocessed_scores

from blindprobe.errors import UsageError
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.local import pretrained
from blindprobe.victims.local.timm_model import get_timm_class_names

pytestmark = pytest.mark.slow

ARCHITECTURE = "test_resnet"


def create_model(seed=0, **arguments):
    torch.manual_seed(seed)
    return timm.create_model(ARCHITECTURE, **arguments).eval()


def compute_reference_scores(model, image, **overrides):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(overrides, model=model))
    with torch.no_grad():
        return model(transform(image)[None])[0].numpy()


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "crop_fraction"), [((32, 32), 0.8), ((24, 40), 0.8), ((32, 32), 1.15)])
def test_images_and_saved_frames_match_the_timm_transform(crop_mode, size, crop_fraction):
    model = create_model(
        pretrained_cfg_overlay={"crop_mode": crop_mode, "crop_pct": crop_fraction, "input_size": (3, *size)}
    )
    victim = open_test_victim(model, in_torch=True)
    for image in (
        make_noise_image(61, 47),
        make_noise_image(50, 151),
        make_noise_image(90, 31),
        make_noise_image(9, 9),
    ):
        expected_scores = compute_reference_scores(model, image)
        np.testing.assert_allclose(query_preprocessed_scores(victim, image), expected_scores, atol=1e-5)
        assert (
            compute_reference_scores(model, Image.fromarray(victim.info.geometry.create_frame(image)))
            == expected_scores
        ).all()


def test_preprocess_none_resizes_to_the_input_size():
    assert open_test_victim(create_model(), preprocess="none", in_torch=True).info.geometry.create_frame(
        make_noise_image()
    ).shape == (160, 160, 3)


@pytest.mark.parametrize(
    ("filename", "save_checkpoint"),
    [
        ("a.safetensors", safetensors.torch.save_file),
        ("a.pt", torch.save),
        (
            "a.pth",
            lambda state_dict, path: torch.save(
                {"best": np.float64(0.9), "args": argparse.Namespace(out=path), "model_state_dict": state_dict}, path
            ),
        ),
        (
            "a.ckpt",
            lambda state_dict, path: torch.save(
                {"state_dict": {f"module.net.{key}": state_dict[key] for key in state_dict}}, path
            ),
        ),
    ],
)
def test_checkpoint_determines_the_class_count(tmp_path, filename, save_checkpoint):
    model = create_model(num_classes=6)
    save_checkpoint(model.state_dict(), tmp_path / filename)
    victim = open_test_victim(f"timm:{ARCHITECTURE}", weights=tmp_path / filename, size="40", in_torch=True)
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, make_noise_image()),
        compute_reference_scores(model, make_noise_image(), img_size=40),
        atol=1e-5,
    )


def test_head_with_dropout_is_loaded(tmp_path):
    model = create_model(num_classes=6)
    model.fc = torch.nn.Sequential(torch.nn.Dropout(), model.fc).eval()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    victim = open_test_victim(f"timm:{ARCHITECTURE}", weights=tmp_path / "a.pt", in_torch=True)
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, make_noise_image()),
        compute_reference_scores(model, make_noise_image()),
        atol=1e-5,
    )


def test_transformer_checkpoint_loads_with_a_size_and_a_key_prefix(tmp_path):
    model = timm.create_model("test_vit", num_classes=2, img_size=32).eval()
    torch.save(torch.nn.DataParallel(model).state_dict(), tmp_path / "a.pt")
    victim = open_test_victim("timm:test_vit", weights=tmp_path / "a.pt", size="32", in_torch=True)
    np.testing.assert_allclose(
        query_preprocessed_scores(victim, make_noise_image()),
        compute_reference_scores(model, make_noise_image(), img_size=32),
        atol=1e-5,
    )


def test_retrained_head_has_no_imagenet_class_names(tmp_path):
    model = create_model(num_classes=1000)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert not open_test_victim(f"timm:{ARCHITECTURE}", weights=tmp_path / "a.pt", in_torch=True).info.class_names
    assert not open_test_victim(model, in_torch=True).info.class_names


def test_imagenet_class_names_are_unambiguous():
    names = ClassNames(get_timm_class_names(create_model().pretrained_cfg))
    assert {names.resolve_label(text) for text in ("tabby", "Tabby_Cat", "tabby, tabby cat", "n02123045", "281")} == {
        "281"
    }
    assert [names.resolve_label(names.get_display_name(str(index))) for index in range(1000)] == [
        str(index) for index in range(1000)
    ]


@pytest.mark.parametrize(
    ("create_checkpoint", "expected_message"),
    [
        (create_model, r"objects other than weights.*state_dict\(\)"),
        (lambda: dict(list(create_model().state_dict().items())[1:]), "does not match timm:test_resnet.*1 missing"),
        (lambda: {"epoch": 1}, "cannot find a unique state dict"),
    ],
)
def test_invalid_checkpoint_is_rejected(tmp_path, create_checkpoint, expected_message):
    torch.save(create_checkpoint(), tmp_path / "a.pt")
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(f"timm:{ARCHITECTURE}", weights=tmp_path / "a.pt")


def test_unknown_models_and_missing_files_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="did you mean resnet50"):
        open_test_victim("timm:resnett50")
    with pytest.raises(UsageError, match=r"cannot read .*a\.pt"):
        open_test_victim("timm:resnet50", weights=tmp_path / "a.pt")


def test_cached_export_opens_without_torch_until_the_weights_change(tmp_path):
    weights_path = tmp_path / "a.pt"
    torch.save(create_model().state_dict(), weights_path)
    first_victim = open_test_victim(f"timm:{ARCHITECTURE}", weights=weights_path)
    script = f"""
import json, pathlib, sys
from blindprobe.options.victim import VictimOptions
from blindprobe.victims.factory import PixelFormat, open_victim
victim = open_victim("timm:{ARCHITECTURE}", VictimOptions(weights=pathlib.Path(sys.argv[1])), PixelFormat())
print(json.dumps([victim.info.identity, "torch" in sys.modules]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, weights_path])) == [
        first_victim.info.identity,
        False,
    ]
    torch.save(create_model(seed=1).state_dict(), weights_path)
    second_victim = open_test_victim(f"timm:{ARCHITECTURE}", weights=weights_path)
    np.testing.assert_allclose(
        query_preprocessed_scores(second_victim, make_noise_image()),
        compute_reference_scores(create_model(seed=1), make_noise_image()),
        atol=1e-4,
    )
    assert second_victim.info.identity != first_victim.info.identity


def test_new_hub_commit_invalidates_the_cached_export(monkeypatch):
    models, hub_state = [create_model(0), create_model(1)], {"commit": "0"}
    monkeypatch.setattr(pretrained, "_get_latest_commit", lambda repo: hub_state["commit"])
    monkeypatch.setattr(timm, "create_model", lambda name, **_: models[int(hub_state["commit"])])
    first_victim = open_test_victim(f"timm:{ARCHITECTURE}")
    hub_state["commit"] = "1"
    assert open_test_victim(f"timm:{ARCHITECTURE}").info.identity != first_victim.info.identity
