"""TorchScript, `torch.export` and Ultralytics' exports."""

import json
import pickle

import numpy as np
import onnx
import pytest
import torch
from support.victim_helpers import (
    IDENTITY_PREPROCESSING,
    is_torch_runtime,
    make_noise,
    make_noise_image,
    open_test_victim,
    query_preprocessed_scores,
    query_scores,
)
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace
from torchvision import transforms

from blindprobe.errors import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")]

IMAGES = make_noise(3, 8, 8, 3)
OPTIONS_WITHOUT_LAYOUT = {"mean": "0", "std": "1", "input_range": "0,1"}


def create_model(seed=0, channel_count=3):
    torch.manual_seed(seed)
    layers = [torch.nn.Conv2d(channel_count, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Dropout(), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(72, 4), torch.nn.Softmax(1)).eval()


def export_program(model, batch_size=1, **arguments):
    return torch.export.export(model, (torch.zeros(batch_size, 3, 8, 8),), **arguments)


CONVERTERS = {
    "scripted": script,
    "traced": lambda model: trace(model, torch.zeros(1, 3, 8, 8)),
    "frozen": lambda model: freeze(script(model)),
    "program": export_program,
    "program with batch size 2": lambda model: export_program(model, 2),
    "program with dynamic batch size": lambda model: export_program(
        model, 2, dynamic_shapes=({0: torch.export.Dim("batch")},)
    ),
    "program's module": lambda model: export_program(model).module(),
}


def compute_expected_scores():
    with torch.no_grad():
        return create_model()(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255).numpy()


@pytest.mark.parametrize("model_format", CONVERTERS)
def test_converted_module_matches_the_original_after_pickling(model_format):
    victim, other_victim = (
        open_test_victim(
            CONVERTERS[model_format](create_model(seed)), size="8", in_torch=True, **IDENTITY_PREPROCESSING
        )
        for seed in (0, 1)
    )
    for victim_copy in (victim, pickle.loads(pickle.dumps(victim))):
        np.testing.assert_allclose(query_scores(victim_copy, IMAGES), compute_expected_scores(), atol=1e-6)
    assert victim.info.identity != other_victim.info.identity


def test_torchscript_file_opens_with_any_suffix(tmp_path):
    script(create_model().train()).save(tmp_path / "model.bin")
    victim = open_test_victim(tmp_path / "model.bin", size="8", **IDENTITY_PREPROCESSING)
    np.testing.assert_allclose(query_scores(victim, IMAGES), compute_expected_scores(), atol=1e-6)
    with pytest.raises(UsageError, match="pass it as TARGET"):
        open_test_victim("torchvision:resnet18", weights=tmp_path / "model.bin")
    assert (
        open_test_victim(
            script(create_model(channel_count=1)), size="8", in_torch=True, **IDENTITY_PREPROCESSING
        ).info.geometry.channels
        == 1
    )


def test_pt2_file_declares_its_input_shape_and_is_exported_to_onnx(tmp_path):
    torch.export.save(export_program(create_model(), 2), tmp_path / "model.pt2")
    victim = open_test_victim(tmp_path / "model.pt2", **OPTIONS_WITHOUT_LAYOUT)
    assert victim.info.geometry.size == (8, 8)
    assert not is_torch_runtime(victim)
    np.testing.assert_allclose(query_scores(victim, IMAGES), compute_expected_scores(), atol=1e-5)
    with pytest.raises(UsageError, match="takes inputs of 3x8x8, but the preprocessing produces 3x9x9"):
        open_test_victim(tmp_path / "model.pt2", size="9", **OPTIONS_WITHOUT_LAYOUT)


def test_program_exported_in_training_mode_is_rejected():
    with pytest.raises(UsageError, match="training mode"):
        open_test_victim(export_program(create_model().train(), 2), **OPTIONS_WITHOUT_LAYOUT)


def save_ultralytics_export(path, task="classify"):
    metadata = {"author": "Ultralytics", "task": task, "imgsz": [8, 8], "names": dict(enumerate("abcd")), "channels": 3}
    example_input = torch.zeros(1, 3, 8, 8)
    if path.suffix == ".torchscript":
        trace(create_model(), example_input).save(path, _extra_files={"config.txt": json.dumps(metadata)})
        return
    torch.onnx.export(create_model(), (example_input,), path, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)


@pytest.mark.parametrize("filename", ["best.onnx", "best.torchscript"])
def test_ultralytics_export_declares_its_preprocessing(tmp_path, filename):
    save_ultralytics_export(tmp_path / filename)
    victim = open_test_victim(tmp_path / filename, in_torch=True)
    reference_transform = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()])
    with torch.no_grad():
        np.testing.assert_allclose(
            query_preprocessed_scores(victim, make_noise_image()),
            create_model()(reference_transform(make_noise_image())[None])[0],
            atol=1e-6,
        )
    assert (victim.info.score_scale, victim.info.class_names.resolve_label("c")) == ("probabilities", "2")
    save_ultralytics_export(tmp_path / filename, task="detect")
    with pytest.raises(UsageError, match="task is detect"):
        open_test_victim(tmp_path / filename)


@pytest.mark.parametrize(
    ("filename", "source", "expected_message"),
    [
        ("model.keras", "model.keras", "Export it to ONNX"),
        ("model.pt2", "model.pt2", "is corrupt"),
        ("model.pt2", "missing.pt", "no such file"),
        ("tuned/config.json", "tuned", "pass it as hf:tuned"),
    ],
)
def test_unsupported_model_file_error_has_a_hint(tmp_path, monkeypatch, filename, source, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / filename).parent.mkdir(exist_ok=True)
    (tmp_path / filename).write_text("{}")
    with pytest.raises(UsageError, match=expected_message):
        open_test_victim(source)
