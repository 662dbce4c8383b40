"""Test on a real CUDA device the device handling that other tests check with mock devices."""

import numpy as np
import pytest
import timm
import torch
from support.linear import Linear
from support.models import make_image
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, open_test_victim, query_scores

import blindprobe
from blindprobe.surrogates.loading import load_surrogates
from blindprobe.testing.toy import logits

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
IMAGES = np.stack([make_image(label, margin) for label in range(4) for margin in (3, 40)])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def tf32_enabled():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_gpu_scores_match_the_cpu_when_tf32_is_enabled(tf32_enabled):
    torch.manual_seed(0)
    module, images = timm.create_model("resnet18").eval(), make_noise(32, 96, 96, 3)
    cpu_victim, gpu_victim = (
        open_test_victim(module, size="96", in_torch=True, device=device, **IDENTITY_PREPROCESSING)
        for device in ("cpu", "cuda")
    )
    assert "The model runs on cuda." in gpu_victim.info.notices
    assert (
        compute_relative_error(query_scores(gpu_victim, images), query_scores(cpu_victim, images)) < 1e-5
    )  # With TF32, the relative error would be at least 1e-4.


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_tensor_attributes_and_weight_norm_are_copied_to_the_gpu():
    class ShiftedLinear(Linear):
        def forward(self, inputs):
            return super().forward(inputs - self.shift)

    module = ShiftedLinear(after=torch.nn.utils.weight_norm(torch.nn.Linear(6, 6)))
    module.shift = torch.full((3, 1, 1), 0.01)
    cpu_victim, gpu_victim = (
        open_test_victim(module, size="8", in_torch=True, device=device, **IDENTITY_PREPROCESSING)
        for device in ("cpu", "cuda")
    )
    assert "The model runs on cuda." in gpu_victim.info.notices
    assert np.allclose(query_scores(gpu_victim, IMAGES), query_scores(cpu_victim, IMAGES), atol=1e-4)
    assert module.shift.is_cpu


def test_gpu_module_is_copied_for_the_cpu():
    module = Linear().cuda()
    assert np.allclose(
        query_scores(open_test_victim(module, size="8", device="cpu", **IDENTITY_PREPROCESSING), IMAGES),
        logits(IMAGES),
        atol=1e-4,
    )
    assert module.weights.is_cuda


def test_batch_is_split_when_out_of_memory():
    def allocate_memory_per_image(pixels):
        if pixels.is_cuda:
            torch.empty(len(pixels), torch.cuda.mem_get_info()[1] // 10, dtype=torch.uint8, device=pixels.device)
        return pixels

    victim = open_test_victim(
        Linear(before=allocate_memory_per_image), size="8", device="cuda", **IDENTITY_PREPROCESSING
    )
    images = IMAGES.repeat(2, axis=0)
    assert np.allclose(query_scores(victim, images), logits(images), atol=1e-4)
    assert "The model runs on cuda." in victim.info.notices
    torch.cuda.empty_cache()


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "resnet18"])
def test_surrogate_gradient_matches_the_cpu(capsys, architecture):
    def select_first_logit(features, logits):
        return 0 * features, np.eye(len(logits), dtype=np.float32)[0]

    torch.manual_seed(0)
    module, image = timm.create_model(architecture), make_noise(224, 224, 3) / np.float32(255)
    cpu_gradient, gpu_gradient = (
        load_surrogates([module], device)[0].compute_gradient(image, select_first_logit) for device in ("cpu", "cuda")
    )
    assert compute_relative_error(gpu_gradient, cpu_gradient) < 0.3
    assert "on the CPU" not in capsys.readouterr().err


@pytest.mark.parametrize(("attack", "process_count"), [("auto", 1), ("auto", 2), ("bim", 1)])
def test_audit_succeeds_on_exactly_the_vulnerable_images(tmp_path, attack, process_count):
    options = IDENTITY_PREPROCESSING | {
        "attack": attack,
        "size": 8,
        "eps": "12/255",
        "budget": 200,
        "processes": process_count,
    }
    results = blindprobe.audit(Linear().cuda(), IMAGES, tmp_path, surrogates=[Linear().cuda()], **options)
    assert [row.status == "broken" for row in results.rows] == [True, False] * 4
