"""The effect of surrogates on an audit, using toy surrogates of known quality."""

import statistics

import numpy as np
import pytest
from support.models import CLASS_NAMES, RecordingModel, make_labeled_images, predict_top_names

import blindprobe
from blindprobe.store.run_store import RunStore
from blindprobe.testing.toy import ToySurrogate, logits, picture

pytestmark = pytest.mark.slow

IMAGE_SHAPE = (16, 16, 3)
DATASET = [picture(label % 6, 5, IMAGE_SHAPE) for label in range(12)], [label % 6 for label in range(12)]


class IdenticalSurrogate(ToySurrogate):
    def compute_outputs(self, image):
        scores = logits(image[None])[0].astype(np.float32)
        return scores, scores


class RandomGradientSurrogate(ToySurrogate):
    def compute_gradient(self, image, output_gradient, augmentation=None):
        return np.random.default_rng(0).standard_normal(image.shape, dtype=np.float32)


def compute_mean_queries(results):
    assert {row.status for row in results.rows} == {"broken"}
    return statistics.mean(row.queries for row in results.rows)


@pytest.mark.parametrize("norm_options", [{"eps": "12/255"}, {"norm": "l2", "eps": 1.2}], ids=["linf", "l2"])
@pytest.mark.parametrize("goal", ["untargeted", "targeted"])
def test_similar_surrogate_reduces_queries_with_custom_labels(tmp_path, goal, norm_options):
    images = DATASET[0], [CLASS_NAMES[label] for label in DATASET[1]]
    surrogate_results = blindprobe.audit(
        predict_top_names, images, tmp_path / "with-surrogate", goal=goal, surrogates=ToySurrogate(0), **norm_options
    )
    baseline_results = blindprobe.audit(
        predict_top_names, images, tmp_path / "without-surrogate", goal=goal, **norm_options
    )
    assert compute_mean_queries(surrogate_results) <= max(1, min(5, compute_mean_queries(baseline_results) / 3))
    assert {row.method for row in surrogate_results.rows} == {"transfer"}
    assert (surrogate_results.record.surrogates, baseline_results.record.surrogates) == (["likeness 0"], [])
    assert "likeness 0" in (surrogate_results.folder / "report.html").read_text("utf-8")
    with RunStore(surrogate_results.folder) as store:
        assert list(store.load_detail(surrogate_results.rows[0]).notes["surrogates"]) == ["likeness 0"]


@pytest.mark.parametrize("access", ["scores", "label"])
def test_uninformative_surrogate_adds_few_queries(tmp_path, access):
    options = {"access": access, "eps": "10/255"}
    surrogate_results = blindprobe.audit(
        logits, DATASET, tmp_path / "with-surrogate", surrogates=RandomGradientSurrogate(0), **options
    )
    assert (
        compute_mean_queries(surrogate_results)
        <= compute_mean_queries(blindprobe.audit(logits, DATASET, tmp_path / "without-surrogate", **options)) + 30
    )


def test_surrogate_identical_to_the_victim_is_excluded(tmp_path):
    results = blindprobe.audit(logits, DATASET, tmp_path, surrogates=[IdenticalSurrogate(1), ToySurrogate(0)], budget=5)
    assert results.record.surrogates == ["likeness 0"]
    assert (
        "The surrogate likeness 1 is excluded, because it has the same weights as the audited model."
        in results.record.notices
    )


@pytest.mark.parametrize("surrogate_name", ["no_such_model", "py:absent.py:net", "py:os:sep"])
def test_surrogate_load_error_stops_the_audit_before_any_query(tmp_path, surrogate_name):
    model = RecordingModel()
    with pytest.raises(blindprobe.UsageError, match="--surrogates none"):
        blindprobe.audit(model, make_labeled_images(3), tmp_path, surrogates=surrogate_name)
    assert model.image_count == 0


def test_resume_rejects_different_surrogates(tmp_path):
    blindprobe.audit(logits, DATASET, tmp_path, surrogates=ToySurrogate(0), budget=5)
    with pytest.raises(blindprobe.UsageError, match="surrogates="):
        blindprobe.audit(logits, DATASET, tmp_path, budget=5)
