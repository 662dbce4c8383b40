"""Local worker processes, connected by pipes. This module is their entry point, so the user's script is not rerun."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from blindprobe.engine.workers.worker import run_worker


class PipeConnection:
    """A `Connection` over two pipes. A separate thread writes, so that two full pipes cannot cause a deadlock."""

    def __init__(self, input_stream: IO[bytes], output_stream: IO[bytes]) -> None:
        self._input_stream, self._output_stream = input_stream, output_stream
        self._send_queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer_thread = threading.Thread(target=self._write_messages, daemon=True)
        self._writer_thread.start()

    def send(self, message: object) -> None:
        self._send_queue.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        try:
            return pickle.load(self._input_stream)
        except pickle.UnpicklingError as error:  # the other process died during a message
            raise EOFError from error

    def close(self) -> None:
        self._send_queue.put(None)
        self._writer_thread.join()

    def _write_messages(self) -> None:
        with suppress(OSError), self._output_stream:
            while (message := self._send_queue.get()) is not None:
                self._output_stream.write(message)
                self._output_stream.flush()


class WorkerProcess(PipeConnection):
    def __init__(self, setup: bytes, core_count: int, extra_environment: dict[str, str]) -> None:
        environment = (
            os.environ
            | extra_environment
            | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(core_count)}
        )
        # Ctrl-C must reach only the main process, which then stops its workers. Each worker therefore gets its own
        # session or, on Windows, its own process group.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdout and self._process.stdin
        super().__init__(self._process.stdout, self._process.stdin)
        self.send(setup)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.close()


def _run_worker_process() -> None:
    output_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect stdout, so that a model's output cannot corrupt the pipe
    connection = PipeConnection(sys.stdin.buffer, output_stream)
    run_worker(connection)
    connection.close()
    os._exit(0)  # a thread may still be reading the pipe


if __name__ == "__main__":
    _run_worker_process()
