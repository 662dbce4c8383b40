"""A number is parsed as a class score only if the response and the options make it unambiguous."""

import re
import shlex

import numpy as np
import pytest
from scipy.special import softmax
from support.mock_server import make_block_images

from blindprobe.errors import RunAborted
from blindprobe.responses.metadata_keys import find_metadata_keys
from blindprobe.victims.remote.extraction import AmbiguousScoresError


@pytest.fixture
def read_responses(start_server, open_service):
    def read_responses(*documents, **options):
        server = start_server(lambda _: documents[len(server.requests) - 1])
        victim = open_service(server.url, **options)
        return [victim.query_images(make_block_images(1))[0] for _ in documents]

    return read_responses


def get_suggested_value(error, option):
    return shlex.split(re.search(rf"(?:with|Add) {option} ('[^']*'|[^\s,]+)", str(error))[1])[0]


@pytest.mark.parametrize(
    ("scores", "metadata"),
    [
        ({"cat": 0.7312345678, "sea lion": 0.2687654322}, {"revision": 1}),
        ({"cat": 0.7312345678, "dog": 0.2687654322}, {"threshold": 0.6, "api": 2.1}),
        ({"cat": 0.75, "dog": 0.25}, {"cost": 0.8}),
        ({"cat": 0.75, "dog": 0.25}, {"width": 224, "height": 224}),
        ({"cat": 1.0, "dog": 0.0}, {"shard": 7}),
        ({"cat": 0.9, "grass": 0.8}, {"credits": 4999}),
        ({"cat": 80, "dog": 20}, {"bytes": 5120}),
        ({"cat": 2.123456789, "dog": -1.987654321}, {"node": 12}),
    ],
)
def test_metadata_key_is_rejected_with_a_path_that_omits_it(scores, metadata, read_responses):
    assert find_metadata_keys(scores | metadata) == list(metadata)
    for document, options in ((scores | metadata, {}), ({"p": scores | metadata}, {"scores_path": "p"})):
        with pytest.raises(AmbiguousScoresError) as error_info:
            read_responses(document, **options)
        (response,) = read_responses(document, scores_path=get_suggested_value(error_info.value, "--scores-path"))
        assert dict(zip(response.labels, response.scores, strict=True)) == scores


@pytest.mark.parametrize("decimals", [2, 4, 17])
@pytest.mark.parametrize("score_sum", [1, 100])
def test_rounded_distributions_have_no_metadata_keys(decimals, score_sum):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = (score_sum * softmax(rng.normal(0, 4, 6))).round(decimals).tolist()
        scores = {f"class{index}": int(value) if value.is_integer() else value for index, value in enumerate(values)}
        assert find_metadata_keys(scores) == []


def test_multi_label_scores_may_sum_to_one_by_coincidence(read_responses):
    responses = read_responses({"a": 0.9, "b": 0.7, "c": 0.2}, {"a": 0.9, "b": 0.7, "c": 0.3})
    assert responses[1].labels == ("a", "b", "c")


@pytest.mark.parametrize(
    ("document", "scores_path", "expected_label"),
    [
        ({"class_id": 3, "probability": 0.9}, "probability", "3"),
        ({"result": {"verdict": "safe"}, "meta": {"score": 0.9}}, "meta.score", "safe"),
        ({"request_id": "r1", "species": "cat", "confidence": 0.9}, "confidence", "cat"),
        ({"is_fake": False, "confidence": 0.9}, "confidence", "False"),
        ([{"name": "cat", "score": 0.9}], "[0].score", "cat"),
        ({"body": '{"category": "cat", "topScore": 0.9}'}, "body.topScore", "cat"),
    ],
)
def test_score_of_predicted_label_requires_labels_path(document, scores_path, expected_label, read_responses):
    with pytest.raises(AmbiguousScoresError) as error_info:
        read_responses(document, scores_path=scores_path)
    labels_path = get_suggested_value(error_info.value, "--labels-path")
    assert read_responses(document, scores_path=scores_path, labels_path=labels_path)[0].labels == (expected_label,)


@pytest.mark.parametrize(
    ("document", "scores_path"),
    [
        ({"label": "safe", "nsfw_score": 0.25}, "nsfw_score"),
        ({"status": "ok", "model_name": "v2", "flagged": False, "score": 0.25}, "score"),
        ({"label": "safe", "score": 0.25}, "score | @"),
    ],
)
def test_score_of_fixed_class_does_not_require_labels_path(document, scores_path, read_responses):
    assert read_responses(document, scores_path=scores_path)[0].scores.tolist() == [0.25]


@pytest.mark.parametrize(
    ("build_document", "scores_path"),
    [
        (lambda names: {"labels": names, "scores": [0.75, 0.25]}, "scores"),
        (lambda names: {"top": [{"id": 1, "tag": name, "p": 0.5} for name in names]}, "top[].p"),
    ],
)
def test_score_list_requires_fixed_label_order(build_document, scores_path, read_responses):
    original_document, reordered_document = build_document(["cat", "dog"]), build_document(["dog", "cat"])
    assert len(read_responses(original_document, original_document, scores_path=scores_path)) == 2
    with pytest.raises(RunAborted, match="--labels-path"):
        read_responses(original_document, reordered_document, scores_path=scores_path)


def test_verbatim_suffix_keeps_the_identity(open_service):
    identities = [
        open_service("http://127.0.0.1:1/", scores_path=path).info.identity for path in ("score", "score | @")
    ]
    assert identities[0] == identities[1]
