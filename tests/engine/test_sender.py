"""Retries, batch splitting and outage detection in the sender, with a scripted victim."""

import threading
from dataclasses import dataclass, field

import numpy as np
import pytest

from blindprobe.engine import sender as sender_module
from blindprobe.engine.sender import MAX_ATTEMPTS, MAX_CONSECUTIVE_FAILED_CALLS, RetryingSender
from blindprobe.errors import RunAborted, TransientError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.base import Victim, VictimInfo


@pytest.fixture(autouse=True)
def _shorten_backoff(monkeypatch):
    monkeypatch.setattr(sender_module, "MAX_BACKOFF", 0.001)


@dataclass(kw_only=True)
class ScriptedVictim(Victim):
    """A victim whose images are integers. `script` receives each call's images and the call's index."""

    script: object
    calls: list = field(default_factory=list)

    def query_images(self, images):
        self.calls.append(images.tolist())
        script_result = self.script(self.calls[-1], len(self.calls) - 1)
        if isinstance(script_result, Exception):
            raise script_result
        return [
            response if isinstance(response, Exception) else Response((str(response),), None)
            for response in script_result
        ]


def create_sender(script, max_queries=1000, stop_event=None):
    victim, charged_counts = ScriptedVictim(info=VictimInfo(description="scripted"), script=script), []

    def charge_queries(query_count):
        if sum(charged_counts) + query_count > max_queries:
            raise RunAborted("cap")
        charged_counts.append(query_count)

    return RetryingSender(victim, charge_queries, None, stop_event or threading.Event()), victim.calls, charged_counts


def send_images(sender, *image_ids):
    return [
        response.labels[0] if isinstance(response, Response) else type(response)
        for response in sender.send_batch(np.array(image_ids))
    ]


def test_every_attempt_is_charged():
    sender, _, charged_counts = create_sender(
        lambda images, call_index: images if call_index == 8 else TransientError("busy")
    )
    assert send_images(sender, 1, 2) == ["1", "2"]
    assert charged_counts == [2] * 9


def test_only_transiently_failed_items_are_retried():
    sender, calls, _ = create_sender(
        lambda images, call_index: images if call_index else [1, TransientError("busy"), VictimError("bad")]
    )
    assert send_images(sender, 1, 2, 3) == ["1", "2", VictimError]
    assert calls == [[1, 2, 3], [2]]


@pytest.mark.parametrize("error", [VictimError("bad"), TransientError("crashed")])
def test_batch_failure_is_isolated_to_failing_image(error):
    sender, *_ = create_sender(lambda images, _: error if 2 in images else images)
    assert send_images(sender, 1, 2, 3) == ["1", VictimError, "3"]


def test_incomplete_response_list_is_not_misaligned():
    sender, *_ = create_sender(lambda images, _: images[-1:])
    assert send_images(sender, 1, 2) == ["1", "2"]


def test_abort_preserves_received_responses():
    sender, _, charged_counts = create_sender(lambda *_: [1, TransientError("busy")], max_queries=2)
    assert send_images(sender, 1, 2) == ["1", RunAborted]
    assert charged_counts == [2]


def test_persistent_outage_aborts_run():
    sender, calls, _ = create_sender(lambda *_: TransientError("refused"))
    expected_responses = [[VictimError]] * MAX_CONSECUTIVE_FAILED_CALLS + [[RunAborted]] * (
        20 - MAX_CONSECUTIVE_FAILED_CALLS
    )
    assert [send_images(sender, image_id) for image_id in range(20)] == expected_responses
    assert len(calls) == MAX_CONSECUTIVE_FAILED_CALLS * MAX_ATTEMPTS


def test_intermittent_image_failures_do_not_abort_run():
    sender, *_ = create_sender(lambda images, _: TransientError("crashed") if images[0] else images)
    assert [send_images(sender, image_id % 2) for image_id in range(20)] == [["0"], [VictimError]] * 10


def test_outage_timeout_aborts_run(monkeypatch):
    monkeypatch.setattr(sender_module, "NO_RESPONSE_TIMEOUT", -1)
    sender, calls, _ = create_sender(lambda *_: TransientError("timed out"))
    assert (send_images(sender, 1), len(calls)) == ([RunAborted], 3)


def test_single_timeout_does_not_abort_run(monkeypatch):
    monkeypatch.setattr(sender_module, "NO_RESPONSE_TIMEOUT", -1)
    sender, *_ = create_sender(lambda images, call_index: images if call_index else TransientError("timed out"))
    assert send_images(sender, 1) == ["1"]


def test_retry_after_is_honored_up_to_limit(monkeypatch):
    delays = []
    monkeypatch.setattr(sender_module, "sleep_unless_stopped", lambda seconds, _: delays.append(seconds))
    sender, *_ = create_sender(
        lambda _, call_index: TransientError("wait", retry_after=(30, 3600)[call_index], is_throttled=True)
    )
    assert send_images(sender, 1) == [RunAborted]
    assert delays == [30]


def test_stop_event_interrupts_backoff():
    stop_event = threading.Event()
    sender, calls, _ = create_sender(
        lambda *_: stop_event.set() or TransientError("wait", retry_after=100), stop_event=stop_event
    )
    assert send_images(sender, 1) == send_images(sender, 2) == [RunAborted]
    assert calls == [[1]]
