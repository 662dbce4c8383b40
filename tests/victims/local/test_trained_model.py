"""Train a six-class model, and audit it on class directories as a timm checkpoint, an ONNX file and a module."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

import blindprobe
from blindprobe.errors import UsageError

pytestmark = pytest.mark.slow

CLASS_COLORS = {
    "apple": (200, 40, 40),
    "berry": (40, 40, 200),
    "lemon": (200, 200, 40),
    "lime": (40, 200, 40),
    "plum": (160, 40, 160),
    "sloe": (40, 40, 40),
}
MEAN, STD = (0.4, 0.3, 0.2), (0.3, 0.2, 0.25)
AUDIT_OPTIONS = {
    "mean": MEAN,
    "std": STD,
    "size": 32,
    "resize": 36,
    "interpolation": "bilinear",
    "attack": "square",
    "budget": 2,
}


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    for name, color in CLASS_COLORS.items():
        (directory / "data" / name).mkdir(parents=True)
        for index in range(4):
            pixels = rng.normal(color, 40, (40 + index, 50, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / "data" / name / f"{index}.png")
    transform_steps = [
        transforms.Resize(36),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    dataset = datasets.ImageFolder(directory / "data", transforms.Compose(transform_steps))
    inputs, labels = torch.stack([image for image, _ in dataset]), torch.tensor(dataset.targets)
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=6)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), directory / "model.pt")
    torch.onnx.export(model, (inputs[:1],), directory / "model.onnx", verbose=False)
    (directory / "names.txt").write_text("\n".join(dataset.classes))
    predictions = [dataset.classes[class_index] for class_index in model(inputs).argmax(1)]
    return SimpleNamespace(
        directory=directory, model=model, predictions=predictions, onnx=str(directory / "model.onnx")
    )


def run_audit(trained_model, source, output_directory, **options):
    options = AUDIT_OPTIONS | {"classes": trained_model.directory / "names.txt", "input_range": (0, 1)} | options
    return blindprobe.audit(source, trained_model.directory / "data", output_directory, **options)


@pytest.mark.parametrize("model_format", ["timm", "onnx", "module"])
def test_clean_predictions_match_the_training_script(trained_model, model_format, tmp_path):
    source = {"timm": "timm:test_resnet", "onnx": trained_model.onnx, "module": trained_model.model}[model_format]
    results = run_audit(
        trained_model,
        source,
        tmp_path,
        weights=trained_model.directory / "model.pt" if model_format == "timm" else None,
    )
    assert [row.clean_label for row in sorted(results.rows, key=lambda row: row.image)] == trained_model.predictions
    assert all(name in results.verdict for name in CLASS_COLORS)


def test_swapped_class_names_are_reported_and_fail_a_gate(trained_model, tmp_path):
    assert run_audit(trained_model, trained_model.onnx, tmp_path / "right", fail_above=0.9).exit_status == 0
    (tmp_path / "names.txt").write_text("apple\nberry\nlime\nlemon\nplum\nsloe")
    results = run_audit(
        trained_model, trained_model.onnx, tmp_path / "swapped", fail_above=0.9, classes=tmp_path / "names.txt"
    )
    assert results.exit_status == 3
    assert any(all(word in line for word in ("swapped", "lemon", "lime")) for line in results.verdict.splitlines())


def test_directory_order_is_not_assumed_for_an_onnx_model(trained_model, tmp_path):
    with pytest.raises(UsageError, match="classes="):
        run_audit(trained_model, trained_model.onnx, tmp_path, classes=None)


def test_resume_rejects_different_weights_at_the_same_path(trained_model, tmp_path):
    weights_path, state_dict = tmp_path / "model.pt", trained_model.model.state_dict()
    torch.save(state_dict, weights_path)
    run_audit(trained_model, "timm:test_resnet", tmp_path / "run", weights=weights_path)
    torch.save(state_dict | {"fc.bias": state_dict["fc.bias"] + 1e-5}, weights_path)
    with pytest.raises(UsageError, match="weights"):
        run_audit(trained_model, "timm:test_resnet", tmp_path / "run", weights=weights_path)
