"""Accelerator failures, simulated without a GPU: torch treats cpu:0 and meta as devices distinct from cpu."""

import multiprocessing
import pickle
import threading

import cloudpickle
import numpy as np
import pytest
import timm
import torch
from support.linear import Linear
from support.models import make_image
from support.victim_helpers import IDENTITY_PREPROCESSING, open_test_victim, query_scores
from torch import backends

from blindprobe import devices
from blindprobe.surrogates import torch_surrogate
from blindprobe.surrogates.loading import load_surrogates
from blindprobe.testing.toy import logits
from blindprobe.victims.local.module_copy import copy_to_device
from blindprobe.victims.local.precision import use_full_precision
from blindprobe.victims.local.torch_runtime import ScoreAdapter

pytestmark = pytest.mark.slow

DEVICE = "cpu:0"
IMAGES = np.stack([make_image(0), make_image(4)])
FLOAT_IMAGE = IMAGES[0] / np.float32(255)
BYTES_PER_GIB = 2**30


def open_victim_on_device(module, device):
    return open_test_victim(module, size="8", in_torch=True, device=device, **IDENTITY_PREPROCESSING)


def get_precision_flags():
    operations = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    flag_values = [operation.fp32_precision for operation in operations] + [
        backends.cudnn.benchmark,
        backends.cudnn.deterministic,
    ]
    for getter in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            flag_values.append(getter())
        except RuntimeError:
            flag_values.append("raises")
    return flag_values


FLAG_SETTERS = {
    "defaults": lambda: None,
    "new global flag": lambda: setattr(backends, "fp32_precision", "tf32"),
    "new convolution flag": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "new matmul flag": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "legacy matmul flag": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "benchmark": lambda: setattr(backends.cudnn, "benchmark", True),
}


def record_flags_around_query(setter_name, result_queue):
    FLAG_SETTERS[setter_name]()
    flags_before, flags_during_query = get_precision_flags(), []
    open_victim_on_device(
        Linear(after=lambda scores: flags_during_query.append(get_precision_flags()) or scores), DEVICE
    ).query_images(IMAGES)
    result_queue.put((flags_before, flags_during_query[-1], get_precision_flags()))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("setter_name", FLAG_SETTERS)
def test_tf32_is_disabled_during_a_query_and_flags_are_restored(setter_name):
    context = multiprocessing.get_context("fork")  # Use a child process, as some precision flags cannot be reset.
    result_queue = context.Queue()
    context.Process(target=record_flags_around_query, args=(setter_name, result_queue), daemon=True).start()
    flags_before, flags_during, flags_after = result_queue.get(timeout=60)
    assert flags_during[:6] == ["ieee"] * 4 + [False, True]
    assert flags_after == flags_before


def test_full_precision_lasts_until_the_last_caller_exits():
    flags_before, first_context, second_context = get_precision_flags(), use_full_precision(), use_full_precision()
    first_context.__enter__()
    second_context.__enter__()
    first_context.__exit__(None, None, None)
    assert backends.cudnn.conv.fp32_precision == "ieee"
    second_context.__exit__(None, None, None)
    assert get_precision_flags() == flags_before


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_copy_to_device_moves_tensor_attributes_and_weight_norm():
    module = Linear(after=torch.nn.utils.weight_norm(torch.nn.Linear(6, 6)))
    module.mean, module.tables = torch.ones(3), {"std": [torch.ones(3)]}
    device_module = copy_to_device(module, "meta")
    assert all(
        tensor.is_meta
        for tensor in (
            device_module.mean,
            device_module.tables["std"][0],
            device_module.weights,
            device_module.after.weight,
        )
    )
    assert device_module(torch.zeros(1, 3, 8, 8, device="meta")).shape == (1, 6)
    assert module.mean.is_cpu and module.after.weight_v.is_cpu
    victim = open_victim_on_device(module, DEVICE)
    assert f"The model runs on {DEVICE}." in victim.info.notices
    assert np.allclose(
        query_scores(victim, IMAGES), query_scores(open_victim_on_device(module, "cpu"), IMAGES), atol=1e-5
    )


class CpuOnlyModule(Linear):
    """Simulates a module that creates CPU tensors in `forward`: calling a copy of it raises `RuntimeError`."""

    def __init__(self):
        super().__init__()
        self.original_id = id(self)

    def forward(self, inputs):
        if id(self) != self.original_id:
            raise RuntimeError("Expected all tensors to be on the same device")
        return super().forward(inputs)


@pytest.mark.parametrize("is_in_worker", [False, True])
@pytest.mark.parametrize("failure", ["fails on the device", "cannot be copied"])
def test_module_falls_back_to_the_cpu_if_the_device_fails(failure, is_in_worker):
    module = CpuOnlyModule() if failure == "fails on the device" else Linear()
    module.lock = threading.Lock() if failure == "cannot be copied" else None
    victim = open_victim_on_device(module, "cpu" if is_in_worker else DEVICE)
    if is_in_worker:
        victim.move_to_device(DEVICE, 1)
    else:
        assert any(f"runs on the CPU, since it failed on {DEVICE}" in notice for notice in victim.info.notices)
    assert np.allclose(query_scores(victim, IMAGES), logits(IMAGES), atol=1e-4)


class MockGpuTensor(torch.Tensor):
    """Reports a CUDA device, and raises on matrix multiplication, pickling and conversion to float64."""

    device, is_cpu = torch.device("cuda:0"), False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("matmul", "__reduce_ex__", "double"):
            raise RuntimeError(f"{name} is not possible on this device")
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if name in ("to", "cpu") else result


@pytest.mark.parametrize("wrap_module", [lambda module: module, torch.nn.DataParallel])
def test_gpu_module_is_copied_for_the_cpu_and_for_workers(wrap_module):
    module = Linear()
    module.weights = module.weights.as_subclass(MockGpuTensor)
    victim = open_victim_on_device(wrap_module(module), "cpu")
    for victim_copy in (victim, pickle.loads(cloudpickle.dumps(victim))):
        assert np.allclose(query_scores(victim_copy, IMAGES), logits(IMAGES), atol=1e-4)
    assert isinstance(module.weights, MockGpuTensor)


def test_multi_label_scores_are_float64_on_a_device_without_float64():
    scores = ScoreAdapter(torch.nn.Identity(), should_apply_sigmoid=True)(
        torch.tensor([[20.0, 25.0]]).as_subclass(MockGpuTensor)
    )
    assert scores[0, 0] < scores[0, 1] < 1


@pytest.mark.parametrize(
    ("device", "has_cpu_bfloat16", "capability", "expected_dtype"),
    [
        ("cpu", True, (7, 5), torch.bfloat16),
        ("cpu", False, (9, 0), torch.float32),
        ("cuda", True, (7, 5), torch.float32),
        ("cuda", False, (9, 0), torch.bfloat16),
        ("mps", True, (9, 0), torch.float32),
    ],
)
def test_surrogate_dtype_depends_on_its_device(monkeypatch, device, has_cpu_bfloat16, capability, expected_dtype):
    surrogate = torch_surrogate.create_module_surrogate(timm.create_model("test_vit"), None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_cpu_bfloat16}, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch_surrogate, "ensure_on_device", lambda module, _: module)
    surrogate.move_to_device(device)
    assert {weight.dtype for weight in surrogate._device_module.module.parameters()} == {expected_dtype}


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_surrogate_falls_back_to_the_cpu_when_out_of_memory(capsys, error):
    errors = [error]

    def raise_error_once(pixels):
        if errors:
            raise errors.pop()
        return pixels

    def select_first_logit(features, logits):
        return 0 * features, np.eye(6)[0]

    (device_surrogate,), (cpu_surrogate,) = (
        load_surrogates([Linear(before=raise_error_once)], DEVICE),
        load_surrogates([Linear()], "cpu"),
    )
    assert np.array_equal(
        device_surrogate.compute_gradient(FLOAT_IMAGE, select_first_logit),
        cpu_surrogate.compute_gradient(FLOAT_IMAGE, select_first_logit),
    )
    assert f"on the CPU from now on: {DEVICE} is out of memory" in capsys.readouterr().err


def test_surrogate_stays_on_the_cpu_if_moving_it_runs_out_of_memory(monkeypatch):
    def raise_out_of_memory(module, device):
        if device != "cpu":
            raise torch.OutOfMemoryError
        return module

    monkeypatch.setattr(torch_surrogate, "ensure_on_device", raise_out_of_memory)
    (surrogate,) = load_surrogates([Linear()], DEVICE)
    assert np.allclose(surrogate.compute_outputs(FLOAT_IMAGE)[1], logits(IMAGES)[0], atol=1e-4)


@pytest.mark.parametrize(("visible_devices", "expected_devices"), [("", "0 2 0 2 0"), ("5, GPU-b,7", "5 7 5 7 5")])
def test_workers_are_distributed_over_gpus_with_free_memory(monkeypatch, visible_devices, expected_devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda,
        "mem_get_info",
        lambda gpu_index: ([80 * BYTES_PER_GIB, BYTES_PER_GIB, 11 * BYTES_PER_GIB][gpu_index], 80 * BYTES_PER_GIB),
    )
    assert [devices.choose_process_count(device, 64) for device in ("cuda", "cuda:2", "cuda:1")] == [10, 2, 1]
    assert [
        environment["CUDA_VISIBLE_DEVICES"] for environment in devices.build_worker_environments("cuda", 5)
    ] == expected_devices.split()
    assert devices.build_worker_environments("cuda:2", 2) == [{}, {}]
