"""Manage the ONNX Runtime sessions of one model and their thread counts."""

import os
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime

from blindprobe.arrays import Array

SLOW_CALL_SECONDS = 0.01  # minimum CPU time per call for which a multi-threaded session gives a speedup
# Consecutive non-concurrent calls that are required before the multi-threaded session is created, because it uses
# additional memory.
MIN_SEQUENTIAL_CALLS = 16
# For a larger input, the memory arena is released after the call. Otherwise each session would retain hundreds of
# megabytes.
_MAX_RETAINED_INPUT_BYTES = 2**24
# A tensor's external data entry in protobuf: the key "location", then the varint length of the file name.
_EXTERNAL_DATA_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


class OnnxSessions:
    """Concurrent callers share a single-threaded session. A slow model with one caller gets a multi-threaded one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.single_threaded_session = _create_session(path, 1)
        self.multi_threaded_session: onnxruntime.InferenceSession | None = None
        self._lock = threading.Lock()
        self._caller_count = self._sequential_call_count = 0
        self._can_add_session = True
        self._max_retained_input_bytes = _MAX_RETAINED_INPUT_BYTES

    def __getstate__(self) -> dict[str, bytes]:
        """Return the contents of the model's files, the graph first, because a worker on another host may lack them."""
        files = [self.path, *find_external_data_files(self.path)]
        return {str(file.relative_to(self.path.parent)): file.read_bytes() for file in files}

    def __setstate__(self, files: dict[str, bytes]) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="blindprobe-")
        paths = [Path(self._temporary_directory.name, name) for name in files]
        for path, content in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        OnnxSessions.__init__(self, paths[0])

    def enable_low_memory_mode(self) -> None:
        """Keep only one session, and release its memory arena after each call, which makes calls slower."""
        self.multi_threaded_session, self._can_add_session = None, False
        self._max_retained_input_bytes = 0

    def run_inference(self, output_name: str, inputs: dict[str, Array], thread_count: int) -> Array:
        """Return the output `output_name` for `inputs`. A sole caller may use up to `thread_count` threads."""
        has_large_input = any(values.nbytes > self._max_retained_input_bytes for values in inputs.values())
        options = _create_arena_shrink_options() if has_large_input else None
        with self._lock:
            self._caller_count += 1
            self._sequential_call_count = self._sequential_call_count + 1 if self._caller_count == 1 else 0
            is_sequential = self._sequential_call_count > MIN_SEQUENTIAL_CALLS
        try:
            # Call `time.thread_time` only if needed: it may cause a context switch while this thread holds the GIL.
            start_time = time.thread_time() if is_sequential and self._can_add_session and thread_count > 1 else None
            session = (
                self.multi_threaded_session
                if is_sequential and self.multi_threaded_session
                else self.single_threaded_session
            )
            scores: Array = np.atleast_1d(session.run([output_name], inputs, options)[0])
            if start_time is not None and time.thread_time() - start_time > SLOW_CALL_SECONDS:
                self._can_add_session = False
                multi_threaded_session = _create_session(self.path, thread_count)
                # Keep the multi-threaded session only if its scores equal those of the single-threaded session.
                if np.array_equal(multi_threaded_session.run([output_name], inputs, options)[0], scores):
                    self.multi_threaded_session = multi_threaded_session
            return scores
        finally:
            with self._lock:
                self._caller_count -= 1


def find_external_data_files(path: Path) -> list[Path]:
    """Return the files that hold the model's external weights. Scanning the bytes avoids a dependency on onnx."""
    model_bytes = path.read_bytes()
    names = set()
    for match in _EXTERNAL_DATA_LOCATION.finditer(model_bytes):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[1]))
        names.add(os.fsdecode(model_bytes[match.end() : match.end() + length]))
    return [file for name in sorted(names) if (file := path.parent / name).is_file()]


def _create_arena_shrink_options() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _create_session(path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    # Stop the thread pool's spin-waiting after each call, so that attacks can use the CPU cores between calls.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    session_options.log_severity_level = 4  # log only fatal messages; errors are also raised as exceptions
    return onnxruntime.InferenceSession(path, session_options, providers=["CPUExecutionProvider"])
