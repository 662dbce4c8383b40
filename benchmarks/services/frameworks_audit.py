"""Audit a real Gradio app, and a FastAPI service with expiring tokens and polled jobs, through the command line.

    python benchmarks/services/frameworks_audit.py [PHOTOS]

Both run in a separate virtual environment, with telemetry off, and may use only 127.0.0.1. Each audit is stopped by
--max-queries and then resumed. PHOTOS defaults to scikit-image's sample images.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from servers import (
    NO_TELEMETRY_ENVIRONMENT,
    SERVICES_DIRECTORY,
    ensure_venv,
    export_model,
    find_free_ports,
    prepare_image_directory,
    read_rows,
    run_server,
)

PACKAGES = ("gradio>=6,<7", "fastapi", "uvicorn", "python-multipart", "httpx", "onnxruntime")
AUDIT_ARGUMENTS = ("--size", "224", "--limit", "4", "--eps", "2/255", "--budget", "300", "--surrogates", "none")
MAX_QUERIES = 360  # `--max-queries` of the first audit: enough to start attacking one image
SERVER_ENVIRONMENT = (
    os.environ | NO_TELEMETRY_ENVIRONMENT | {"CLIENT_SECRET": secrets.token_urlsafe(), "PYTHONPATH": ""}
)


def build_victim_arguments(app: str, url: str) -> list[str]:
    if app == "gradio":
        return [f"gradio:{url}"]
    oauth_arguments = ["--token-url", f"{url}/token", "--client-id", "audit", "--client-secret", "${CLIENT_SECRET}"]
    return [
        f"{url}/jobs",
        "--form",
        "file=@image",
        "--poll-url",
        "/jobs/{job_id}",
        "--scores-path",
        "scores",
        *oauth_arguments,
    ]


def audit_app(app: str, image_directory: Path, directory: Path) -> bool:
    (port,) = find_free_ports(1)
    url, run_directory = f"http://127.0.0.1:{port}", directory / "run"
    app_command = [
        ensure_venv("frameworks", *PACKAGES) / "python",
        SERVICES_DIRECTORY / f"frameworks/{app}_app.py",
        str(port),
    ]
    command = [sys.executable, "-m", "blindprobe", "audit", *build_victim_arguments(app, url), image_directory]
    command += ["--out", run_directory, *AUDIT_ARGUMENTS]
    server_environment = SERVER_ENVIRONMENT | {"GRADIO_TEMP_DIR": str(directory / "uploads")}
    audit_environment = os.environ | {"CLIENT_SECRET": SERVER_ENVIRONMENT["CLIENT_SECRET"]}
    with run_server(
        app_command, f"{url}/openapi.json" if app == "fastapi" else f"{url}/config", directory, server_environment
    ):
        subprocess.run(
            [*command, "--max-queries", str(MAX_QUERIES)], env=audit_environment, stdout=subprocess.DEVNULL, check=False
        )
        capped_run_query_count = len(read_log_lines(directory / "images.log"))
        exit_status = subprocess.run(command, env=audit_environment, check=False).returncode
        received_count = len(read_log_lines(directory / "images.log"))
        successful_rows = [row for row in read_rows(run_directory) if row["status"] == "broken"]
        if not successful_rows:
            return False
        files = [run_directory / row[column] for row in successful_rows for column in ("clean_file", "file")]
        labels = subprocess.check_output(
            [*app_command, *files], cwd=directory, env=server_environment, text=True
        ).splitlines()
    predictions = zip(successful_rows, labels[::2], labels[1::2], strict=True)
    confirmed_count = sum(
        clean_label == row["clean_label"] != adversarial_label for row, clean_label, adversarial_label in predictions
    )
    sent_count = int((run_directory / "sent.txt").read_text())
    credentials = [SERVER_ENVIRONMENT["CLIENT_SECRET"], *read_log_lines(directory / "tokens.log")]
    stored_bytes = b"".join(file.read_bytes() for file in run_directory.rglob("*") if file.is_file())
    leak_count = sum(secret.encode() in stored_bytes for secret in credentials)
    rejection_count = len(read_log_lines(directory / "rejections.log"))
    external_calls = read_log_lines(directory / "outside.log")
    print(f"\n{app}: its own client confirms {confirmed_count} of {len(successful_rows)} adversarial examples.")
    print(f"{app}: it received {received_count} images, and the run counted {sent_count}.")
    print(f"{app}: it received {capped_run_query_count} images under --max-queries {MAX_QUERIES}.")
    print(f"{app}: {rejection_count} requests had an expired token.")
    print(f"{app}: {leak_count} of {len(credentials)} secrets are in the run directory.")
    print(f"{app}: calls beyond loopback: {external_calls}.\n")
    is_count_exact = received_count == sent_count and 0 < capped_run_query_count <= MAX_QUERIES
    return (
        exit_status == 0
        and confirmed_count == len(successful_rows)
        and is_count_exact
        and not leak_count
        and not external_calls
    )


def read_log_lines(log_path: Path) -> list[str]:
    return log_path.read_text().splitlines() if log_path.exists() else []


def main(temporary_directory: Path) -> bool:
    image_directory = prepare_image_directory(temporary_directory)
    export_model(temporary_directory)
    outcomes = []
    for app in ("gradio", "fastapi"):
        (temporary_directory / app).mkdir()
        shutil.copy(temporary_directory / "model.onnx", temporary_directory / app)
        outcomes.append(audit_app(app, image_directory, temporary_directory / app))
    return all(outcomes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(not main(Path(directory)))
