"""Attack goals for remote victims, verified against the requests that the mock server received."""

import numpy as np
import pytest
from PIL import Image
from support.mock_server import (
    CLASS_NAMES,
    compute_logits,
    decode_pixels,
    make_block_images,
    predict_multi_label,
    predict_top_three,
    rank_classes,
)

import blindprobe

pytestmark = pytest.mark.slow

AUDIT_OPTIONS = {"attack": "square", "eps": "40/255", "budget": 300}


def load_adversarial_files(results, column="file"):
    assert {row.status for row in results.rows} == {"broken"}
    return [(row, (results.folder / getattr(row, column)).read_bytes()) for row in results.rows]


def compute_unsafe_score(file_bytes):
    return float(1 / (1 + np.exp(-2 - compute_logits(decode_pixels(file_bytes))[0] / 2)))


def test_below_goal_lowers_moderation_score_under_threshold(start_server, tmp_path):
    server = start_server(lambda request: {"id": "request", "nsfw": 100 * compute_unsafe_score(request.body)})
    options = AUDIT_OPTIONS | {"scores_path": "nsfw", "full_score": 100, "goal": "below:0.7"}
    for _, file_bytes in load_adversarial_files(
        blindprobe.audit(server.url, make_block_images(3), tmp_path, **options)
    ):
        assert compute_unsafe_score(file_bytes) < 0.7


def test_multi_label_endpoint_defaults_to_evict_goal(start_server, tmp_path):
    server = start_server(lambda request: dict(predict_multi_label(request.body)))
    results = blindprobe.audit(server.url, make_block_images(4), tmp_path, **AUDIT_OPTIONS)
    assert str(results.record.threat.goal) == "evict:1"
    for row, file_bytes in load_adversarial_files(results):
        assert row.clean_label not in dict(predict_multi_label(file_bytes))


def test_empty_label_list_is_valid_response(start_server, tmp_path):
    server = start_server(
        lambda request: [
            {"label": "unsafe", "score": score} for score in [compute_unsafe_score(request.body)] if score > 0.7
        ]
    )
    for _, file_bytes in load_adversarial_files(
        blindprobe.audit(server.url, make_block_images(3), tmp_path, goal="evict:1", **AUDIT_OPTIONS)
    ):
        assert compute_unsafe_score(file_bytes) <= 0.7


@pytest.mark.parametrize("goal", ["untargeted", "targeted"])
def test_goal_supports_multiple_true_and_target_labels(goal, start_server, tmp_path):
    server = start_server(lambda request: dict(rank_classes(request.body)))
    Image.fromarray(make_block_images(1)[0]).save(tmp_path / "a.png")
    ranked_labels = [name for name, _ in rank_classes((tmp_path / "a.png").read_bytes())]
    (tmp_path / "cases.csv").write_text(
        f"image,label,target\na.png,{'|'.join(ranked_labels[:2])},{'|'.join(ranked_labels[-2:])}\n"
    )
    results = blindprobe.audit(
        server.url, tmp_path / "cases.csv", tmp_path / "run", goal=goal, access="scores", **AUDIT_OPTIONS
    )
    ((_, file_bytes),) = load_adversarial_files(results)
    assert rank_classes(file_bytes)[0][0] in (
        ranked_labels[-2:] if goal == "targeted" else set(CLASS_NAMES) - set(ranked_labels[:2])
    )


@pytest.mark.parametrize("geometry_options", [{}, {"resize": "20", "size": "16"}])
def test_saved_jpeg_equals_sent_jpeg(geometry_options, start_server, tmp_path):
    server = start_server(predict_top_three)
    results = blindprobe.audit(
        server.url, make_block_images(3), tmp_path, pixels="jpeg:75", **AUDIT_OPTIONS, **geometry_options
    )
    assert {request.headers["Content-Type"] for request in server.requests} == {"image/jpeg"}
    for row, file_bytes in load_adversarial_files(results, "sent_file"):
        assert file_bytes in {request.body for request in server.requests}
        assert rank_classes(file_bytes)[0][0] != row.clean_label


@pytest.mark.parametrize(
    "label_format", ["{word} ({brightness:.2f})", "{word}: {percent:.0f}%", "{word} {percent:.1f} %"]
)
def test_score_embedded_in_label_does_not_count_as_success(label_format, start_server, tmp_path):
    def handle_request(request):
        brightness = decode_pixels(request.body).mean() / 255
        return label_format.format(
            word="light" if brightness > 0.5 else "dark", brightness=brightness, percent=100 * brightness
        )

    url, images = start_server(handle_request).url, np.full((1, 8, 8, 3), 200, np.uint8)
    with pytest.raises(blindprobe.UsageError, match="contain a score"):
        blindprobe.audit(url, images, tmp_path / "plain", budget=20)
    (row,) = blindprobe.audit(url, images, tmp_path / "named", budget=20, classes="dark,light").rows
    assert row.status == "held"
