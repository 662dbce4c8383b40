import functools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.victim_helpers import IDENTITY_PREPROCESSING, make_noise, open_test_victim, query_scores
from torch import nn
from torch.jit._script import script
from torchvision import transforms

import blindprobe

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported")]

SCORE_LIMIT = 100.0  # Exceeds all scores of the probe images, so probing cannot distinguish the model variants.


class Classifier(nn.Module):
    def __init__(self, postprocess=torch.clone):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(3, 3)
        self.postprocess = postprocess
        self.calls = []

    def forward(self, images):
        self.calls.append(len(self.calls))
        return self.postprocess(self.head(images.mean(dim=(2, 3))))


class Clamp(nn.Module):
    def __init__(self, limit: float):
        super().__init__()
        self.limit = limit

    def forward(self, scores):
        return scores.clamp(max=self.limit)


class ScriptedClamp(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.clamp = script(Clamp(limit))

    def forward(self, scores):
        return self.clamp(scores)


def negate_scores_above_limit(scores, limit=None):
    return -scores if scores.sum() > (limit or SCORE_LIMIT) else scores


def create_model_with_hook(limit):
    model = Classifier(negate_scores_above_limit)
    model.head.register_forward_hook(lambda module, inputs, scores: scores.clamp(max=limit))
    return model


def create_model_with_generator(limit):
    generator = np.random.default_rng()
    return Classifier(lambda scores: scores.clamp(max=limit) if generator.random() < 0.5 else scores)


MODEL_FACTORIES = {
    "attribute": lambda limit: Classifier(Clamp(limit)),
    "branch": lambda limit: Classifier(functools.partial(negate_scores_above_limit, limit=limit)),
    "numpy": lambda limit: Classifier(lambda scores: torch.from_numpy(scores.numpy().clip(max=limit))),
    "hook": create_model_with_hook,
    "global generator": lambda limit: Classifier(lambda scores: scores.clamp(max=limit + random.random())),
    "own generator": create_model_with_generator,
    "script": lambda limit: Classifier(ScriptedClamp(limit)),
}


def get_identity(model, **options):
    return open_test_victim(model, in_torch=True, **({"size": "8"} | IDENTITY_PREPROCESSING | options)).info.identity


@pytest.mark.parametrize("size", ["8", None])
@pytest.mark.parametrize("variant", MODEL_FACTORIES)
def test_identity_changes_only_with_different_code(variant, size):
    model = MODEL_FACTORIES[variant](100.0)
    expected_identity = get_identity(model, size=size)
    assert get_identity(model, size=size) == expected_identity
    assert get_identity(MODEL_FACTORIES[variant](100.0), size=size) == expected_identity
    changed_identity = get_identity(MODEL_FACTORIES[variant](200.0), size=size)
    assert [key for key in expected_identity if changed_identity[key] != expected_identity[key]] == ["code"]


def test_global_in_an_untaken_branch_changes_the_identity(monkeypatch):
    original_identity = get_identity(Classifier(negate_scores_above_limit))
    monkeypatch.setitem(globals(), "SCORE_LIMIT", 200.0)
    assert get_identity(Classifier(negate_scores_above_limit)) != original_identity


def test_identity_does_not_depend_on_the_runtime():
    assert open_test_victim(Classifier(), size="8", **IDENTITY_PREPROCESSING).info.identity == get_identity(
        Classifier()
    )


def test_identity_is_unchanged_by_an_export():
    model = Classifier()
    model.config = model.default_config = {"sizes": [1, 2]}
    assert open_test_victim(model, size="8", **IDENTITY_PREPROCESSING).info.identity == get_identity(model)


def test_identity_covers_a_list_that_contains_itself():
    model = Classifier()
    model.cycle = [1]
    model.cycle.append(model.cycle)
    original_identity = get_identity(model)
    model.cycle[0] = 2
    assert get_identity(model) != original_identity


def test_identity_is_equal_in_another_process_until_an_imported_file_changes(tmp_path):
    (tmp_path / "network.py").write_text(
        "import logging, torch, settings\n"
        "log = logging.getLogger(__name__)\n"
        "class Network(torch.nn.Module):\n"
        "    def forward(self, images):\n"
        "        log.debug('forward')\n"
        "        scores = images.mean(dim=(2, 3))\n"
        "        return scores if scores.sum() < settings.limit or 'a' in {'b', 'c', 'd'} else -scores\n"
        "network = Network()\n"
    )
    program = (
        "from support.victim_helpers import IDENTITY_PREPROCESSING, open_test_victim\n"
        "for limit in (100, 2000):\n"
        "    __import__('settings').limit = limit\n"
        "    victim = open_test_victim('py:network.py:network', size='8', in_torch=True, **IDENTITY_PREPROCESSING)\n"
        "    print(victim.info.identity['code'])"
    )
    (tmp_path / "settings.py").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    first_process_hashes, second_process_hashes = (
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=tmp_path, env=environment | seed_environment
        ).split()
        for seed_environment in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    )
    assert first_process_hashes == second_process_hashes
    assert first_process_hashes[0] != first_process_hashes[1]


def test_another_opaque_transform_changes_the_identity():
    def get_transform_identity(threshold):
        steps = [transforms.Resize((8, 8)), transforms.RandomSolarize(threshold, p=1), transforms.ToTensor()]
        return open_test_victim(Classifier(), transform=transforms.Compose(steps), in_torch=True).info.identity

    assert get_transform_identity(100) == get_transform_identity(100) != get_transform_identity(101)


def test_export_cache_distinguishes_scripted_submodules():
    def create_model(limit):
        return Classifier(nn.Sequential(nn.Softplus(), ScriptedClamp(limit)))

    inputs = np.full((1, 8, 8, 3), 1e4, np.float32) * np.float32([[[[1]]], [[[-1]]]])
    for limit in (100.0, 200.0):
        assert query_scores(
            open_test_victim(create_model(limit), size="8", **IDENTITY_PREPROCESSING), inputs
        ).max() == pytest.approx(limit)


def test_resume_rejects_different_code(tmp_path):
    def run_audit(limit):
        options = IDENTITY_PREPROCESSING | {"size": "8", "budget": 3, "attack": "bim", "ceiling": "off"}
        return blindprobe.audit(Classifier(Clamp(limit)), make_noise(1, 8, 8, 3), tmp_path / "run", **options)

    assert run_audit(100.0).rows[0].status == run_audit(100.0).rows[0].status
    with pytest.raises(blindprobe.UsageError, match="code"):
        run_audit(200.0)
