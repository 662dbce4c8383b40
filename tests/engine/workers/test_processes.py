import os
import signal
import threading
import time
from dataclasses import dataclass

import pytest
from support import distributed
from support.distributed import IMAGES, PREPROCESSING_OPTIONS, WorkerKillingAttack, read_run_contents
from support.mock_server import MockServer, make_block_images, predict_top_three, serve_in_background
from support.models import RecordingModel

import blindprobe
from blindprobe.attacks.published.square import Square
from blindprobe.testing.toy import ToySurrogate, ToyVictim, picture

pytestmark = pytest.mark.slow

AUDIT_OPTIONS = {"attack": ["square", "auto"], "eps": "4/255", "budget": 60}


@pytest.fixture
def run_audit(tmp_path):
    model = distributed.save_model(tmp_path / "model.onnx")
    return lambda output_name, **options: blindprobe.audit(
        model, IMAGES, tmp_path / output_name, **AUDIT_OPTIONS | PREPROCESSING_OPTIONS | options
    )


@pytest.mark.parametrize("pixels", ["8bit", "float"])
def test_multiple_processes_give_identical_rows_files_and_query_count(run_audit, pixels):
    single_process_run, three_process_run = (
        run_audit("one", processes=1, pixels=pixels),
        run_audit("three", processes=3, pixels=pixels),
    )
    assert {row.status for row in single_process_run.rows} == {"broken", "held"}
    assert read_run_contents(three_process_run.folder) == read_run_contents(single_process_run.folder)
    assert three_process_run.sent == single_process_run.sent


def test_function_is_called_from_one_process_and_thread(tmp_path):
    thread_ids = set()
    model = RecordingModel(lambda images: thread_ids.add(threading.get_ident()) or distributed.predict_logits(images))
    single_process_run = blindprobe.audit(distributed.predict_logits, IMAGES, tmp_path / "one", **AUDIT_OPTIONS)
    two_process_run = blindprobe.audit(model, IMAGES, tmp_path / "two", processes=2, **AUDIT_OPTIONS)
    assert read_run_contents(two_process_run.folder) == read_run_contents(single_process_run.folder)
    assert (model.image_count, thread_ids) == (two_process_run.sent, {threading.get_ident()})


def test_surrogates_in_workers_receive_the_other_dataset_images(tmp_path):
    images = [picture(label % 3, 3, (8, 8, 3)) for label in range(6)], [label % 3 for label in range(6)]
    options = {"goal": "targeted", "access": "label", "budget": 50, "surrogates": [ToySurrogate(0)]}
    single_process_run, two_process_run = (
        blindprobe.audit(ToyVictim(), images, tmp_path / str(process_count), processes=process_count, **options)
        for process_count in (1, 2)
    )
    assert "transfer" in {row.method for row in single_process_run.rows}
    assert read_run_contents(two_process_run.folder) == read_run_contents(single_process_run.folder)


def test_killed_worker_neither_loses_nor_duplicates_rows(run_audit, tmp_path):
    attack = WorkerKillingAttack(kill_marker_path=str(tmp_path / "kill-marker"))
    uninterrupted_run = run_audit("uninterrupted", attack=attack)
    (tmp_path / "kill-marker").touch()
    recovered_run = run_audit("recovered", attack=attack, processes=2)
    assert not (tmp_path / "kill-marker").exists()
    assert read_run_contents(recovered_run.folder) == read_run_contents(uninterrupted_run.folder)
    assert recovered_run.sent > uninterrupted_run.sent


def test_killed_worker_sends_no_remote_query_twice(tmp_path):
    options = {
        "attack": WorkerKillingAttack(kill_marker_path=str(tmp_path / "kill-marker")),
        "eps": "1/255",
        "budget": 40,
    }
    with serve_in_background(MockServer(predict_top_three)) as server:
        uninterrupted_run = blindprobe.audit(server.url, make_block_images(4), tmp_path / "uninterrupted", **options)
        (tmp_path / "kill-marker").touch()
        recovered_run = blindprobe.audit(
            server.url, make_block_images(4), tmp_path / "recovered", processes=2, **options
        )
    assert not (tmp_path / "kill-marker").exists()
    assert read_run_contents(recovered_run.folder) == read_run_contents(uninterrupted_run.folder)
    assert 2 * recovered_run.sent == 2 * uninterrupted_run.sent == len(server.requests)


def test_repeated_worker_crashes_give_error_rows(run_audit):
    @dataclass(frozen=True)
    class CrashingAttack(Square):
        def search(self, problem, rng):
            os.kill(os.getpid(), signal.SIGKILL)

    results = run_audit("run", attack=CrashingAttack(), processes=2, limit=2)
    assert {row.status for row in results.rows} <= {"error"}
    assert results.exit_status == 3


def test_query_cap_is_global_and_a_higher_cap_resumes_the_run(run_audit):
    capped_run = run_audit("capped", processes=2, max_queries=400)
    assert (capped_run.sent <= 400, capped_run.exit_status, 0 < len(capped_run.rows) < 20) == (True, 3, True)
    assert read_run_contents(run_audit("capped", processes=3, max_queries=9000).folder) == read_run_contents(
        run_audit("uninterrupted").folder
    )


def test_rate_limit_is_global(run_audit):
    start_time = time.monotonic()
    results = run_audit("run", processes=2, rate=100, attack="square", batch_size=1)
    assert time.monotonic() - start_time > (results.sent - 1) / 100 > 2


def test_unpicklable_attack_error_names_the_cause(run_audit):
    @dataclass(frozen=True, repr=False)
    class UnpicklableAttack(Square):
        lock: object = threading.Lock()

        def get_parameters(self, threat):
            return {}

    with pytest.raises(blindprobe.UsageError, match=r"cannot be copied.*lock"):
        run_audit("run", attack=UnpicklableAttack(), processes=2)
