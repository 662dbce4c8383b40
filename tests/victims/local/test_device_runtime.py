"""`DeviceRuntime` without a GPU: torch treats cpu:0 as a device distinct from cpu."""

import numpy as np
import pytest
import torch
from support.distributed import IMAGES, read_run_contents
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, open_test_victim, query_scores

import blindprobe
from blindprobe import devices

pytestmark = pytest.mark.slow

DEVICE = "cpu:0"


class Classifier(torch.nn.Module):
    def __init__(self, max_batch_size=1000, postprocess=lambda scores: scores):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.max_batch_size, self.postprocess, self.forward_calls = (
            torch.nn.Linear(432, 5),
            max_batch_size,
            postprocess,
            [],
        )

    def forward(self, inputs):
        if len(inputs) > self.max_batch_size:
            raise torch.OutOfMemoryError("out of memory")
        self.forward_calls.append((len(inputs), torch.backends.cudnn.allow_tf32))
        return self.postprocess(self.layer(inputs.flatten(1)))


def open_cpu_and_device_victims(model, **options):
    return (
        open_test_victim(model, size="12", in_torch=True, device=device, **IDENTITY_PREPROCESSING | options)
        for device in ("cpu", DEVICE)
    )


@pytest.mark.parametrize("has_float_input", [False, True])
@pytest.mark.parametrize("options", [{}, {"layout": "nhwc"}, {"bgr": True, "mean": "9,50,99", "input_range": "0,255"}])
def test_device_preprocessing_matches_the_cpu(options, has_float_input):
    cpu_victim, device_victim = open_cpu_and_device_victims(Classifier(), **options)
    images = IMAGES / np.float32(255) if has_float_input else IMAGES
    assert np.allclose(query_scores(device_victim, images), query_scores(cpu_victim, images), atol=1e-4)


def test_device_runs_a_full_batch_without_tf32():
    _, victim = open_cpu_and_device_victims(Classifier())
    victim.query_images(make_noise(victim.batch_size, 12, 12, 3))
    assert victim.runtime.module.model.forward_calls[-1] == (64, False)
    assert torch.backends.cudnn.allow_tf32


def test_device_halves_the_chunk_size_when_out_of_memory():
    cpu_victim, device_victim = open_cpu_and_device_victims(Classifier(max_batch_size=3))
    assert np.allclose(query_scores(device_victim, IMAGES), query_scores(cpu_victim, IMAGES), atol=1e-5)
    assert device_victim.runtime.module.model.forward_calls[-1][0] == 2


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda scores: scores.view(1, -1),
        lambda scores: scores - scores.mean(0)[0],
        lambda scores: scores[:, 0],
        lambda scores: scores.squeeze(),
        lambda scores: scores[0],
    ],
    ids=["flattened", "batch statistics", "one score", "squeezed", "first row only"],
)
def test_device_scores_do_not_depend_on_the_batch(postprocess):
    cpu_victim, device_victim = open_cpu_and_device_victims(Classifier(postprocess=postprocess))
    assert np.allclose(query_scores(device_victim, IMAGES), query_scores(cpu_victim, IMAGES), atol=1e-5)


@pytest.mark.parametrize("attack", ["square", "bim", "auto"])
def test_audit_on_a_device_gives_equal_rows_in_multiple_processes(tmp_path, attack):
    model = Classifier().train()
    options = IDENTITY_PREPROCESSING | {"attack": attack, "size": 12, "eps": "32/255", "budget": 30, "device": DEVICE}
    options |= {"surrogates": [Classifier(postprocess=lambda scores: 3 * scores)]}
    single_process_results, two_process_results = (
        blindprobe.audit(model, IMAGES, tmp_path / str(process_count), processes=process_count, **options)
        for process_count in (1, 2)
    )
    assert "broken" in {row.status for row in single_process_results.rows}
    assert [(row["status"], row["queries"]) for row, _ in read_run_contents(two_process_results.folder)] == [
        (row.status, str(row.queries)) for row in single_process_results.rows
    ]
    assert model.training


@pytest.mark.parametrize(
    ("driver_path", "is_available", "expected_device"),
    [(None, True, "cpu"), ("smi", False, "cpu"), ("smi", True, "cuda")],
)
def test_default_device_is_cuda_if_available(monkeypatch, driver_path, is_available, expected_device):
    monkeypatch.setattr(devices.shutil, "which", lambda _: driver_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    assert (devices.choose_device(None), devices.choose_device("cpu")) == (expected_device, "cpu")
