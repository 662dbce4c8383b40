import itertools
import json
from contextlib import ExitStack

import pytest
from support.mock_server import MockResponse, MockServer, decode_pixels, serve_in_background

import blindprobe


@pytest.fixture
def run_audit(tmp_path):
    """Return `blindprobe.audit` with a budget of 80, in a new run directory unless `directory_name` is given."""
    run_indices = itertools.count()

    def run_audit(model, images, directory_name=None, **options):
        run_directory = tmp_path / (directory_name or f"run-{next(run_indices)}")
        return blindprobe.audit(model, images, run_directory, **{"budget": 80} | options)

    return run_audit


@pytest.fixture
def start_service():
    """Return a function that serves `predict_image` on 127.0.0.1 until the test ends, and returns the URL."""
    with ExitStack() as stack:

        def start_server(predict_image):
            def handle_request(request):
                response = predict_image(decode_pixels(request.body))
                return response if isinstance(response, MockResponse) else MockResponse(json.dumps(response).encode())

            return stack.enter_context(serve_in_background(MockServer(handle_request))).url

        yield start_server
