"""`FastPath` must give the same rows, details and queries as processing every step in `Trial`."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from blindprobe.attacks.protocol import LossOnlySearch
from blindprobe.attacks.published.square import Square
from blindprobe.engine.fast_path import FastPath
from blindprobe.engine.trial import Trial
from blindprobe.store.row import Status
from blindprobe.store.run_store import RunStore

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(60, 200, size=(12, 6, 6, 3), dtype=np.uint8)
WEIGHTS = np.random.default_rng(1).standard_normal((IMAGES[0].size, 4)) / 100


def predict_linear_scores(images):
    pixels = images * 255.0 if images.dtype.kind == "f" else images
    return np.stack([(image.ravel() - 128.0) @ WEIGHTS for image in pixels])


def predict_rounded_scores(images):
    """Return scores that are rounded so that they often tie."""
    return predict_linear_scores(images).round(1)


def predict_with_occasional_nan(images):
    scores = predict_linear_scores(images)
    scores[images.sum(axis=(1, 2, 3)) % 199 == 0] = np.nan
    return scores


def predict_cached_scores_near_goal(images):
    """Return the clean image's scores once the top logit has decreased by more than 0.3."""
    clean_scores = predict_linear_scores(IMAGES)[
        [np.abs(IMAGES.astype(int) - image).sum(axis=(1, 2, 3)).argmin() for image in images]
    ]
    scores = predict_linear_scores(images)
    return np.where((clean_scores.max(axis=1) - scores.max(axis=1) > 0.3)[:, None], clean_scores, scores)


def collect_run_data(run_audit, model, options):
    sent_counts = Counter()

    def predict_and_count_images(images):
        sent_counts.update(image.tobytes() for image in images)
        return model(images)

    results = run_audit(
        predict_and_count_images,
        IMAGES,
        attack="square",
        **{"budget": 150, "eps": "3/255", "scores": "logits"} | options,
    )
    with RunStore(results.folder) as store:
        details = [store.load_detail(row) for row in results.rows]
    return results.rows, details, sent_counts


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (predict_linear_scores, {}),
        (predict_linear_scores, {"goal": "targeted", "target": "2"}),
        (predict_linear_scores, {"norm": "l2", "eps": 0.15}),
        (predict_rounded_scores, {}),
        (predict_with_occasional_nan, {}),
        (predict_cached_scores_near_goal, {}),
    ],
)
def test_fast_path_gives_same_rows_details_and_queries(run_audit, monkeypatch, model, options):
    fast_path_responses = []
    handle_response = FastPath._handle_response
    monkeypatch.setattr(
        FastPath,
        "_handle_response",
        lambda fast_path, response: fast_path_responses.append(response) or handle_response(fast_path, response),
    )
    rows, details, sent_counts = collect_run_data(run_audit, model, options)
    assert len({row.status for row in rows}) > 1
    assert len(fast_path_responses) > sent_counts.total() / 4
    monkeypatch.setattr(Trial, "_create_fast_path", lambda *_: None)
    assert collect_run_data(run_audit, model, options) == (rows, details, sent_counts)


def test_crash_in_fast_path_fails_only_its_image(run_audit):
    @dataclass(frozen=True)
    class CrashingAttack(Square):
        def search(self, problem, rng):
            return LossOnlySearch(self.run_until_crash(problem, super().search(problem, rng).coroutine))

        def run_until_crash(self, problem, coroutine):
            loss = None
            while problem.log.spent < 10 or not np.array_equal(problem.pixels, IMAGES[0]):
                loss = yield coroutine.send(loss)
            raise KeyError("lost")

    rows = run_audit(predict_linear_scores, IMAGES, attack=CrashingAttack(), eps="1/255").rows
    assert (rows[0].status, rows[0].queries) == (Status.ERROR, 10)
    assert "KeyError" in rows[0].stop_reason
    assert all(row.status is not Status.ERROR for row in rows[1:])
