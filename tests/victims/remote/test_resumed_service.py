"""Resuming a run against a service, and redaction of credentials in stored addresses and import errors."""

import numpy as np
from support.mock_server import MockResponse, decode_pixels, make_block_images, predict_top_three

import blindprobe
from blindprobe.cli.app import run_cli
from blindprobe.store import metadata
from blindprobe.store.run_store import RunStore

PATH_KEY = "Zq7xT2mW9vK4pL8nR3"


def test_resumed_run_repeats_no_request(start_server, tmp_path):
    def handle_request(request):
        if len(server.requests) == 150:
            return MockResponse({}, 404)
        return "light" if decode_pixels(request.body).mean() > 128 else "dark"

    server = start_server(handle_request)
    images = np.stack([np.full((16, 16, 3), brightness, np.uint8) for brightness in (20, 30, 40, 210, 220, 230)])
    options = {"budget": 60, "surrogates": "none", "concurrency": 1}
    assert blindprobe.audit(server.url, images, tmp_path, **options).record.stopped
    assert not blindprobe.audit(server.url, images, tmp_path, **options).record.stopped
    clean_pixels = {image.tobytes() for image in images}
    clean_request_bodies = [
        request.body for request in server.requests if decode_pixels(request.body).tobytes() in clean_pixels
    ]
    assert len(set(clean_request_bodies)) == len(clean_request_bodies) > len(images)


def test_run_with_unhashed_key_in_stored_address_resumes(start_server, tmp_path):
    url, options = f"{start_server(predict_top_three).url}/{PATH_KEY}", {"budget": 5, "surrogates": "none"}
    blindprobe.audit(url, make_block_images(2), tmp_path, **options)
    with RunStore(tmp_path, write=True) as store:
        store.set_metadata(metadata.VICTIM_IDENTITY, store.get_metadata(metadata.VICTIM_IDENTITY) | {"address": url})
    assert blindprobe.audit(url, make_block_images(2), tmp_path, **options).exit_status == 0


def test_import_error_has_no_credential(image_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PETS_PASSWORD", "correct-horse")
    (tmp_path / "failing.py").write_text("import os\nraise ValueError(os.environ['PETS_PASSWORD'])\n")
    assert run_cli(["audit", f"py:{tmp_path}/failing.py:predict", image_directory, "--out", str(tmp_path / "run")]) == 2
    assert "ValueError: ***" in capsys.readouterr().err
