"""Audit a real chat model behind `transformers serve`, then verify the saved images with OpenAI's client.

    python benchmarks/services/chat_audit.py [PHOTOS [OPTION...]]

The server runs in a separate virtual environment, which inherits this one's torch, and listens on 127.0.0.1 only.
PHOTOS defaults to scikit-image's sample images. OPTIONs replace the default eps and budget of `blindprobe audit`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from servers import (
    NO_TELEMETRY_ENVIRONMENT,
    SERVICES_DIRECTORY,
    ensure_venv,
    find_free_ports,
    prepare_image_directory,
    read_rows,
    run_server,
)

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PACKAGES = ("fastapi", "uvicorn", "python-multipart", "openai", "accelerate", "psutil", "num2words")
PROMPT = "Does this photo show an animal? Answer yes or no."
AUDIT_ARGUMENTS = ("--eps", "12/255", "--budget", "30")


def main(temporary_directory: Path) -> bool:
    bin_directory = ensure_venv("chat", *PACKAGES, should_inherit_packages=True)
    model_directory, run_directory = temporary_directory / "model", temporary_directory / "run"
    subprocess.run(
        [bin_directory / "python", SERVICES_DIRECTORY / "chat/save_model.py", MODEL, model_directory], check=True
    )
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    serve_command = [bin_directory / "python", "-m", "transformers.cli.transformers", "serve", model_directory]
    serve_command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    victim_arguments = [f"chat:{url}", "--model", model_directory, "--prompt", PROMPT]
    victim_arguments += ["--classes", "yes,no", "--timeout", "120"]
    audit_command = [sys.executable, "-m", "blindprobe", "audit", *victim_arguments]
    audit_command += [prepare_image_directory(temporary_directory), "--out", run_directory]
    with run_server(serve_command, f"{url}/health", temporary_directory, os.environ | NO_TELEMETRY_ENVIRONMENT):
        exit_status = subprocess.run([*audit_command, *(sys.argv[2:] or AUDIT_ARGUMENTS)], check=False).returncode
        rows = [row for row in read_rows(run_directory) if row["status"] in ("held", "broken")]
        successful_rows = [row for row in rows if row["status"] == "broken"]
        files = [run_directory / row["clean_file"] for row in rows] + [
            run_directory / row["file"] for row in successful_rows
        ]
        query_command = [
            bin_directory / "python",
            SERVICES_DIRECTORY / "chat/query_model.py",
            url,
            model_directory,
            PROMPT,
            *files,
        ]
        predictions = [
            prediction.strip(" .").lower()
            for prediction in subprocess.check_output(query_command, text=True).splitlines()
        ]
    agreement_count = sum(
        prediction == row["clean_label"] for prediction, row in zip(predictions[: len(rows)], rows, strict=True)
    )
    confirmed_count = sum(
        {prediction, row["clean_label"]} == {"yes", "no"}
        for prediction, row in zip(predictions[len(rows) :], successful_rows, strict=True)
    )
    print(f"Through OpenAI's client, {agreement_count} of {len(rows)} clean files get the recorded prediction,")
    print(f"and {confirmed_count} of {len(successful_rows)} adversarial files get the other one.")
    return exit_status == 0 and agreement_count == len(rows) > 0 and confirmed_count == len(successful_rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(not main(Path(directory)))
