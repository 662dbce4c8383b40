"""Batching of small exported models, and the keys of the export cache."""

import os

import numpy as np
import pytest
import torch
from support.victim_helpers import IDENTITY_PREPROCESSING, is_torch_runtime, make_noise, open_test_victim, query_scores
from torch import nn

pytestmark = pytest.mark.slow

IMAGES = make_noise(70, 8, 8, 3)


class Classifier(nn.Module):
    def __init__(self, postprocess=lambda scores: scores):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
        self.postprocess = postprocess

    def forward(self, inputs):
        return self.postprocess(self.body(inputs))


@pytest.mark.parametrize(
    ("postprocess", "is_batched"),
    [
        (lambda scores: scores, True),
        (lambda scores: scores + 1e-5 * scores.mean(0), False),
        (lambda scores: scores.view(1, 3), False),
        (lambda scores: scores.clamp(max=100) if len(scores) == 1 else scores, False),
    ],
    ids=["identity", "batch statistics", "fixed batch size", "branch on batch size"],
)
def test_small_model_is_batched_only_if_scores_are_batch_invariant(postprocess, is_batched):
    victim = open_test_victim(Classifier(postprocess), size="8", **IDENTITY_PREPROCESSING)
    assert not is_torch_runtime(victim)
    assert victim.info.is_small == is_batched
    unbatched_scores = np.concatenate([query_scores(victim, image[None]) for image in IMAGES])
    np.testing.assert_array_equal(query_scores(victim, IMAGES), unbatched_scores)


def test_cached_export_is_reused(monkeypatch):
    open_test_victim(Classifier(), size="8", **IDENTITY_PREPROCESSING)
    monkeypatch.delattr(torch.onnx, "export")
    assert not is_torch_runtime(open_test_victim(Classifier(), size="8", **IDENTITY_PREPROCESSING))


def test_module_with_an_untaken_branch_does_not_reuse_another_export():
    open_test_victim(Classifier(), size="8", **IDENTITY_PREPROCESSING)
    for has_large_score in (lambda scores: scores.max() > 100, lambda scores: scores.detach().numpy().max() > 100):
        model = Classifier(
            lambda scores, has_large_score=has_large_score: -scores if has_large_score(scores) else scores
        )
        assert is_torch_runtime(open_test_victim(model, size="8", **IDENTITY_PREPROCESSING))


def test_export_cache_distinguishes_code_that_gives_equal_scores():
    postprocessors = [
        lambda scores: scores,
        lambda scores: scores.clamp(max=100),
        lambda scores: scores.clamp(max=100.001),
        lambda scores: scores.clamp(min=-100),
    ]

    def get_export_path(postprocess):
        return open_test_victim(Classifier(postprocess), size="8", **IDENTITY_PREPROCESSING).runtime.sessions.path

    paths = list(map(get_export_path, postprocessors))
    assert len(set(paths)) == len(postprocessors)
    assert paths == list(map(get_export_path, postprocessors))


def test_export_cache_distinguishes_values_from_the_environment(monkeypatch):
    model = Classifier(lambda scores: scores.clamp(max=float(os.environ["SCORE_LIMIT"])))
    paths = set()
    for score_limit in ("100", "200"):
        monkeypatch.setenv("SCORE_LIMIT", score_limit)
        paths.add(open_test_victim(model, size="8", **IDENTITY_PREPROCESSING).runtime.sessions.path)
    assert len(paths) == 2
