"""Memory and disk use stay bounded for large images and many classes."""

import numpy as np
import pytest

from blindprobe.attacks.protocol import Attack, Needs
from blindprobe.engine import scheduler
from blindprobe.responses.response import Response
from blindprobe.store.run_store import DATABASE_FILE_NAME, RunStore

IMAGES = np.random.default_rng(0).integers(256, size=(10, 16, 16, 3), dtype=np.uint8)


def test_concurrency_is_limited_for_large_images(run_audit, monkeypatch):
    active_problems, concurrency_counts = set(), []

    class ConcurrencyCountingAttack(Attack):
        needs = Needs(scores=False)

        def search(self, problem, rng):
            active_problems.add(problem)
            yield problem.pixels[None] ^ np.uint8(1)
            concurrency_counts.append(len(active_problems))
            active_problems.remove(problem)

    def measure_max_concurrency(image_size):
        concurrency_counts.clear()
        run_audit(lambda images: ["cat"] * len(images), IMAGES, attack=ConcurrencyCountingAttack(), size=image_size)
        assert len(concurrency_counts) == len(IMAGES)
        return max(concurrency_counts)

    monkeypatch.setattr(scheduler, "_MAX_CONCURRENT_PIXELS", 3 * 520**2)
    assert measure_max_concurrency(16) > 3 >= measure_max_concurrency(520) > measure_max_concurrency(700) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scores_are_stored_exactly_in_narrowest_dtype(tmp_path, dtype):
    scores = np.random.default_rng(0).standard_normal((10, 21_000)).astype(dtype)
    with RunStore(tmp_path, write=True) as store:
        for index, row in enumerate(scores):
            store.save_response("job", index, b"", Response.from_score_vector(row.astype(np.float64)))
        np.testing.assert_array_equal([store.load_response("job", index).scores for index in range(10)], scores)
    assert (tmp_path / DATABASE_FILE_NAME).stat().st_size < 1.2 * scores.nbytes
