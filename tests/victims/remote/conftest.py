from contextlib import ExitStack, closing

import pytest
from PIL import Image
from support.mock_server import MockServer, make_block_images, serve_in_background

from blindprobe.engine import sender as sender_module
from blindprobe.options.victim import VictimOptions
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.factory import open_victim


@pytest.fixture(autouse=True)
def _use_dummy_credentials(monkeypatch, tmp_path):
    """Replace real credentials, and stop the SDKs from querying a cloud metadata server."""
    for name in ("GOOGLE_API_KEY", "VISION_KEY", "VISION_PREDICTION_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, f"dummy-{name.lower()}")
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYACCESSKEY")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture(autouse=True)
def _shorten_backoff(monkeypatch):
    monkeypatch.setattr(sender_module, "MAX_BACKOFF", 0.001)


@pytest.fixture
def start_server():
    """Return a function that starts a mock server, which calls `handle_request` for each request."""
    with ExitStack() as stack:
        yield lambda handle_request: stack.enter_context(serve_in_background(MockServer(handle_request)))


@pytest.fixture
def open_service():
    """Return a function that opens a victim, which is closed after the test."""
    with ExitStack() as stack:

        def open_managed_victim(spec, pixels="8bit", **options):
            return stack.enter_context(
                closing(open_victim(spec, VictimOptions(**options), PixelFormat.from_text(pixels)))
            )

        yield open_managed_victim


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index, image in enumerate(make_block_images(2)):
        Image.fromarray(image).save(directory / f"{index}.png")
    return str(directory)
