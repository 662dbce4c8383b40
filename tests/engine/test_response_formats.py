"""The results do not depend on the format of the responses, labels or images."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support.image_formats import WRITERS_BY_FILENAME
from support.models import (
    CLASS_NAMES,
    LARGE_MARGIN,
    SMALL_MARGIN,
    RecordingModel,
    get_statuses,
    get_statuses_and_queries,
    load_saved_image,
    logits,
    make_image,
    make_labeled_images,
    predict_named_scores,
    predict_probabilities,
    predict_top_names,
    write_dataset,
)

from blindprobe import UsageError

pytestmark = pytest.mark.slow

HARD_LABEL_MODELS = {
    "label lists": lambda images: np.argsort(-logits(images), kind="stable")[:, :3].tolist(),
    "one integer": lambda images: logits(images).argmax(axis=1),
    "one string": lambda images: list(map(str, logits(images).argmax(axis=1))),
}
SCORE_MODELS = {
    "logits": logits,
    "probabilities": predict_probabilities,
    "float32": lambda images: predict_probabilities(images).astype(np.float32),
    "log-probabilities": lambda images: np.log(predict_probabilities(images)),
    "nested lists": lambda images: logits(images).tolist(),
    "mappings": lambda images: [dict(enumerate(row)) for row in predict_probabilities(images).tolist()],
    "unsorted records": lambda images: [
        [{"label": str(label), "score": score} for label, score in enumerate(row)] for row in logits(images).tolist()
    ],
}


@pytest.fixture
def classes_path(tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    return tmp_path / "classes.txt"


@pytest.mark.parametrize("response_format", SCORE_MODELS | HARD_LABEL_MODELS)
def test_all_response_formats_give_same_outcomes(run_audit, response_format):
    images = [make_image(0, SMALL_MARGIN), make_image(1, LARGE_MARGIN)]
    assert get_statuses_and_queries(
        run_audit((SCORE_MODELS | HARD_LABEL_MODELS)[response_format], (images, [0, 1]))
    ) == [("broken", 4), ("held", 20)]


def test_softmax_is_never_applied_twice(run_audit):
    def get_outcomes(model):
        return get_statuses_and_queries(run_audit(model, make_labeled_images(6, 7), goal="below:0.9"))

    assert get_outcomes(logits) == get_outcomes(predict_probabilities) == [("broken", 3), ("broken", 4)]


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("activation", [lambda logit: logit, lambda logit: 1 / (1 + np.exp(-logit))])
def test_single_output_is_binary_classifier(run_audit, shape, activation):
    def predict_single_output(images):
        return activation(logits(images) @ [-1, 1, 0, 0, 0, 0]).reshape(shape)

    results = run_audit(
        predict_single_output,
        make_labeled_images(SMALL_MARGIN, 7),
        goal="targeted",
        attack="square",
        budget=400,
        eps="16/255",
    )
    assert [(row.status, row.final_label) for row in results.rows] == [("broken", "1"), ("broken", "0")]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("access", ["top-5", "labels-5"])
def test_top_k_may_exceed_class_count(run_audit, class_count, access):
    results = run_audit(
        lambda images: logits(images)[:, :class_count], make_labeled_images(SMALL_MARGIN, LARGE_MARGIN), access=access
    )
    assert get_statuses_and_queries(results) == [("broken", 4), ("held", 20)]


@pytest.mark.parametrize("model", [logits, HARD_LABEL_MODELS["one integer"], predict_named_scores, predict_top_names])
@pytest.mark.parametrize("labels", [[0, 2], np.eye(6)[[0, 2]], ["ant", "Cat"]])
def test_labels_may_be_indices_one_hot_or_names(run_audit, classes_path, model, labels):
    results = run_audit(model, ([make_image(0), make_image(2, LARGE_MARGIN)], labels), classes=classes_path)
    assert [(row.status, row.label, row.clean_label) for row in results.rows] == [
        ("broken", "ant", "ant"),
        ("held", "cat", "cat"),
    ]


def test_list_of_all_known_classes_gives_full_score_access(run_audit, classes_path):
    assert (
        str(run_audit(predict_named_scores, [make_image(0)], classes=classes_path).record.threat.access) == "all scores"
    )
    assert str(run_audit(predict_named_scores, [make_image(0)], access="scores").record.threat.access) == "all scores"
    assert str(run_audit(predict_named_scores, [make_image(0)]).record.threat.access) == "the top 6 labels with scores"


@pytest.mark.parametrize(
    ("classes_text", "message_pattern"),
    [("ant\nbee", "2 names.*6 classes"), (str(dict(enumerate(CLASS_NAMES, 1))), "classes 0 to 5")],
)
def test_class_names_that_mismatch_scores_are_rejected(run_audit, classes_path, classes_text, message_pattern):
    classes_path.write_text(classes_text)
    with pytest.raises(UsageError, match=message_pattern):
        run_audit(logits, ([make_image(0), make_image(1)], ["ant", "bee"]), classes=classes_path)


@pytest.mark.parametrize("shape", [(128, 188, 1), (375, 500, 3), (8, 200, 3), (1, 1, 3)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_unusual_image_shapes_keep_their_size(run_audit, shape, norm):
    def predict_brightness(images):
        return images[:, ::16, ::16].mean(axis=(1, 2, 3)) - 50.5

    results = run_audit(
        predict_brightness, [np.full(shape, 128, np.uint8)], attack="square", norm=norm, eps=0.1, budget=5
    )
    assert get_statuses(results)[0] in ("held", "gave_up")
    assert load_saved_image(results, results.rows[0].clean_file).shape[:2] == shape[:2]


def test_run_accepts_mixed_image_sizes(run_audit):
    images = [make_image(index, SMALL_MARGIN, (8 + index % 2 * 4, 8, 3)) for index in range(4)]
    assert get_statuses_and_queries(run_audit(logits, images)) == [("broken", 4)] * 4


def test_50_megapixel_image_is_downscaled_and_size_is_recorded(run_audit, tmp_path):
    Image.new("L", (8192, 6144), 128).save(tmp_path / "large.jpg")
    model = RecordingModel(lambda images: np.ones(len(images)))
    results = run_audit(model, tmp_path / "large.jpg", attack="square", budget=1)
    assert {sent_image.shape for sent_image in model.images} == {(384, 512, 3)}
    assert results.record.image_sizes == ["384x512"]
    assert run_audit(model, [make_image(0)], size="12x20", budget=1).record.image_sizes == ["12x20"]


def test_all_image_file_formats_give_same_outcome(run_audit, tmp_path):
    (tmp_path / "set/__MACOSX").mkdir(parents=True)
    for name, write_image in WRITERS_BY_FILENAME.items():
        write_image(tmp_path / "set" / name)
    for name in (".DS_Store", "._plain.png", "__MACOSX/plain.png"):
        (tmp_path / "set" / name).write_bytes(b"\0\5")
    for eps, expected_status in ("64/255", "broken"), ("1/255", "held"):
        results = run_audit(logits, tmp_path / "set", eps=eps, budget=64)
        assert len(results.rows) == len(WRITERS_BY_FILENAME)
        assert {(row.status, row.clean_label) for row in results.rows} == {
            (expected_status, results.rows[0].clean_label)
        }
    assert not any(Image.open(results.folder / row.clean_file).getexif() for row in results.rows)


def test_similar_image_names_give_separate_rows_and_files(run_audit, tmp_path):
    names = ["cat/1.jpg", "dog/1.jpg", "cat/1.png", "cat/é 1.png", "cat/è 1.png"]
    results = run_audit(
        logits, write_dataset(tmp_path / "set", {name: make_image(index) for index, name in enumerate(names)})
    )
    assert [row.image for row in results.rows] == names
    for index, row in enumerate(results.rows):
        assert np.array_equal(load_saved_image(results, row.file), make_image(index, -1))


def test_peak_memory_is_independent_of_dataset_size_and_budget(run_audit):
    class SyntheticDataset:
        def __init__(self, image_count):
            self.image_count = image_count

        def __len__(self):
            return self.image_count

        def __getitem__(self, index):
            return np.full((224, 224, 3), 100 + index, np.uint8)

    def measure_peak_memory(image_count, budget):
        tracemalloc.start()
        run_audit(
            lambda images: images[:, 0, 0, 0] - 50.5,
            SyntheticDataset(image_count),
            attack="square",
            budget=budget,
            batch_size=4,
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1, 1)
    assert max(measure_peak_memory(60, 2), measure_peak_memory(4, 100)) < 1.5 * measure_peak_memory(8, 2)


def test_class_with_negative_infinite_logit_has_zero_probability(run_audit):
    def predict_with_masked_class(images):
        return np.c_[logits(images), np.full(len(images), -np.inf)]

    assert get_statuses_and_queries(
        run_audit(predict_with_masked_class, make_labeled_images(SMALL_MARGIN, LARGE_MARGIN))
    ) == [
        ("broken", 4),
        ("held", 20),
    ]
