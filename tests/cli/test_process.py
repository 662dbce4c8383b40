"""Signals, terminals and locales, which require a subprocess."""

import csv
import os
import pty
import signal
from pathlib import Path

import pytest
from support.models import LARGE_MARGIN, make_image, write_dataset

from blindprobe import Results

pytestmark = pytest.mark.slow

SIGNALING_MODEL_SOURCE = """
import os
from support.models import logits

def predict(images):
    with open("query_counter", "ab") as counter:
        counter.write(b"." * len(images))
        if "SIGNAL" in os.environ and counter.tell() > 150:
            counter.flush()
            os.kill(os.getpid(), int(os.environ.pop("SIGNAL")))
    return logits(images)
"""


def read_rows(directory):
    with Path(directory, "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGKILL, -9), (signal.SIGINT, 3)])
def test_resume_after_a_signal_gives_the_rows_of_an_uninterrupted_run(
    audit_arguments, run_command, run_process, signal_number, expected_status
):
    Path("signalling.py").write_text(SIGNALING_MODEL_SOURCE)
    write_dataset(Path("set"), {f"{index}.png": make_image(index, [1, LARGE_MARGIN][index % 2]) for index in range(6)})
    options = ("--attack", "square", "--budget", "60", "--batch-size", "2")
    arguments = audit_arguments(*options, model="py:signalling.py:predict")

    interrupted_process = run_process(arguments, SIGNAL=str(int(signal_number)))
    assert (interrupted_process.returncode, interrupted_process.stderr) == (expected_status, b"")
    assert (b"The same command resumes it" in interrupted_process.stdout) == (signal_number == signal.SIGINT)
    finished_rows = read_rows("run")
    assert 0 < len(finished_rows) < 6

    assert run_process(arguments).returncode == 0
    run_command(audit_arguments(*options, output_directory="uninterrupted"))
    assert read_rows("run") == read_rows("uninterrupted")
    assert all(row in read_rows("run") for row in finished_rows)
    assert Results.load("run").sent == Path("query_counter").stat().st_size


def test_progress_is_shown_on_a_tty(audit_arguments, run_process):
    controller_fd, terminal_fd = pty.openpty()
    assert run_process(audit_arguments(), stderr=terminal_fd, TERM="xterm").returncode == 0
    os.close(terminal_fd)
    assert b"/2 done" in os.read(controller_fd, 65536)
    os.close(controller_fd)


@pytest.mark.parametrize("images", ["sét/set.csv", "sét"])
def test_unicode_names_are_preserved_in_a_non_utf8_locale(audit_arguments, run_command, run_process, images):
    write_dataset(Path("sét"), {"crème/猫 1.png": make_image(0)})
    Path("sét/set.csv").write_text("image,label\ncrème/猫 1.png,crème", encoding="utf-8")
    if Path(images).is_dir():  # a directory with an unread label file is rejected
        Path("sét/set.csv").unlink()
    Path("classes.txt").write_text("crème\nb\nc\nd\ne\nf", encoding="utf-8")
    arguments = audit_arguments("--classes", "classes.txt", images=images, output_directory="résultat")

    process = run_process(arguments, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (process.returncode, process.stderr) == (0, b"")
    (row,) = read_rows("résultat")
    assert (row["image"], row["status"], row["clean_label"]) == ("crème/猫 1.png", "broken", "crème")
    assert "猫 1.png" in Path("résultat/report.html").read_text(encoding="utf-8")
    assert run_command(arguments)[0] == 0
    assert read_rows("résultat") == [row]


def test_help_does_not_import_numpy_torch_or_pillow(run_process):
    process = run_process(["audit", "--help"], PYTHONPROFILEIMPORTTIME="1")
    assert b"--budget" in process.stdout
    imported_modules = {line.rpartition(b"|")[2].strip() for line in process.stderr.splitlines()}
    assert b"cyclopts" in imported_modules
    assert not imported_modules & {b"numpy", b"torch", b"PIL"}
