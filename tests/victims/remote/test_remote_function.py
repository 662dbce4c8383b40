"""A Python function that wraps a paid service."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support.mock_server import compute_logits, decode_pixels, make_block_images

import blindprobe
from blindprobe.errors import AccessBlocked, RunAborted, TransientError, UsageError, VictimError
from blindprobe.threat.pixel_format import PixelFormat

IMAGES = make_block_images(3)
AUDIT_OPTIONS = {"attack": "square", "eps": "1/255", "budget": 30, "remote": True}


class MockServiceFunction:
    def __init__(self, get_error=lambda call_count: None):
        self.get_error, self.call_count, self.classified_images, self.lock = get_error, 0, [], threading.Lock()

    def __call__(self, images):
        with self.lock:
            self.call_count += 1
            if error := self.get_error(self.call_count):
                raise error
            self.classified_images += [image.tobytes() for image in images]
        return np.array([compute_logits(image) for image in images])


def build_http_error(status, **headers):
    error = RuntimeError("it failed")
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


def test_function_is_not_called_without_confirmation(tmp_path):
    mock_function = MockServiceFunction()
    with pytest.raises(UsageError, match="may charge"):
        blindprobe.audit(mock_function, IMAGES, tmp_path, **AUDIT_OPTIONS)
    assert mock_function.call_count == 0


def test_failures_are_retried_and_counted(tmp_path):
    mock_function = MockServiceFunction(lambda call_count: ConnectionError() if call_count % 7 == 0 else None)
    results = blindprobe.audit(mock_function, IMAGES, tmp_path, yes=True, **AUDIT_OPTIONS)
    assert [row.status for row in results.rows] == ["held"] * 3
    assert int((tmp_path / "sent.txt").read_text()) == mock_function.call_count > len(mock_function.classified_images)


def test_resumed_run_does_not_repeat_attack_queries(tmp_path):
    mock_function = MockServiceFunction(lambda call_count: RunAborted("stop") if call_count == 60 else None)
    assert blindprobe.audit(mock_function, IMAGES, tmp_path, yes=True, **AUDIT_OPTIONS).record.stopped
    billed_images, mock_function.classified_images = (
        set(mock_function.classified_images) - {image.tobytes() for image in IMAGES},
        [],
    )
    assert blindprobe.audit(mock_function, IMAGES, tmp_path, yes=True, **AUDIT_OPTIONS).exit_status == 0
    assert len(billed_images) > 30
    # A resumed run repeats up to 3 queries to verify that the model is unchanged.
    assert len(billed_images & set(mock_function.classified_images)) <= 3


def test_calls_run_concurrently(tmp_path):
    barrier, call_indices = threading.Barrier(3, timeout=30), iter(range(10**6))

    def predict_images(images):
        if next(call_indices) < 3:
            barrier.wait()
        return [compute_logits(image) for image in images]

    assert blindprobe.audit(predict_images, IMAGES, tmp_path, yes=True, **AUDIT_OPTIONS).exit_status == 0
    assert not barrier.broken


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (TimeoutError(), TransientError),
        (build_http_error(503), TransientError),
        (build_http_error(400), VictimError),
        (NameError("typo"), VictimError),
        (build_http_error(403), AccessBlocked),
    ],
)
def test_exception_maps_to_error_type(error, expected_type, open_service):
    victim = open_service(MockServiceFunction(lambda call_count: error if call_count > 1 else None), remote=True)
    victim.query_images(IMAGES[:1])
    with pytest.raises((RunAborted, VictimError)) as error_info:
        victim.query_images(IMAGES[:1])
    assert type(error_info.value) is expected_type


def test_exception_status_sets_retry_delay_or_refusal(open_service):
    with pytest.raises(TransientError) as error_info:
        open_service(
            MockServiceFunction(lambda _: build_http_error(429, **{"Retry-After": "3"})), remote=True
        ).query_images(IMAGES[:1])
    assert (error_info.value.is_throttled, error_info.value.retry_after) == (True, 3)
    (response,) = open_service(
        MockServiceFunction(lambda _: build_http_error(422)), remote=True, refusal=("422",)
    ).query_images(IMAGES[:1])
    assert response.refusal == "HTTP 422"


def test_exception_message_is_redacted(open_service, monkeypatch):
    monkeypatch.setenv("PETS_API_KEY", "canary-1")
    error = RuntimeError("canary-1 is refused by https://pets.example/v1?k=canary-2")
    with pytest.raises(VictimError, match=r"is refused by https://pets.example/v1") as error_info:
        open_service(MockServiceFunction(lambda _: error), remote=True).query_images(IMAGES[:1])
    assert "canary" not in str(error_info.value)


def test_jpeg_is_applied_once(open_service):
    mock_function = MockServiceFunction()
    open_service(mock_function, "jpeg:50", remote=True).query_images(IMAGES[:1])
    assert mock_function.classified_images == [
        decode_pixels(PixelFormat.from_text("jpeg:50").encode_image(IMAGES[0])).tobytes()
    ]
