"""Export a torch module to ONNX Runtime, if the export gives the same scores."""

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from blindprobe.arrays import Array
from blindprobe.devices import CPU_DEVICE
from blindprobe.errors import UsageError, summarize_error
from blindprobe.extras import require_modules
from blindprobe.victims.local import cache
from blindprobe.victims.local.device_runtime import move_runtime
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.local.onnx_runtime import OnnxRuntime, is_small_model
from blindprobe.victims.local.random_state import get_random_state
from blindprobe.victims.local.runtime import Runtime, describe_inference_error
from blindprobe.victims.local.tensor_hash import hash_tensors
from blindprobe.victims.local.torch_runtime import TorchRuntime

# Maximum absolute difference between the scores of an export and of its torch module. The engine treats a smaller
# difference between two scores as a tie.
EXPORT_TOLERANCE = 1e-4
_TORCH_NOTICE = "The model runs in torch, which is slower than ONNX Runtime"


class _ExportMismatchError(Exception):
    """An export would not compute the same function as the module."""


@contextlib.contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch to one thread. On a loaded machine, thread contention would make the probes take minutes."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def select_runtime(
    runtime: TorchRuntime, spec: ModelSpec, device: str, *, should_use_torch: bool
) -> tuple[Runtime, list[str]]:
    """Return the fastest runtime for the module on `device`, and notices for the user.

    The module is exported to ONNX only if it runs on the CPU and `should_use_torch` is false.
    """
    runtime, notices = move_runtime(runtime, device, spec)
    if should_use_torch or runtime.device != CPU_DEVICE:
        return runtime, notices
    cpu_runtime, export_notices = _select_cpu_runtime(runtime, spec.create_probes())
    return cpu_runtime, notices + export_notices


@_use_single_thread()
def _select_cpu_runtime(runtime: TorchRuntime, probes: list[Array]) -> tuple[Runtime, list[str]]:
    """Return the verified export, or `runtime` and a notice that says why it was not exported."""
    if len({probe.shape for probe in probes}) > 1:
        return runtime, [f"{_TORCH_NOTICE}: its input size is not fixed. Pass --size to fix it."]
    try:
        runtime.run_inference(probes[0])
    except Exception as error:
        raise UsageError(describe_inference_error(probes[0].shape, error)) from error
    try:
        onnx_runtime = _load_or_export(runtime, probes)
    except Exception as error:  # the exporter's exceptions have no common base class
        reason = (
            str(error)
            if isinstance(error, _ExportMismatchError | UsageError)
            else f"its export failed ({summarize_error(error)})."
        )
        return runtime, [f"{_TORCH_NOTICE}: {reason}"]
    onnx_runtime.load_torch_runtime = lambda: runtime
    return onnx_runtime, []


def _load_or_export(runtime: TorchRuntime, probes: list[Array]) -> OnnxRuntime:
    """Return the cached export of the module, creating it if needed. Raise `_ExportMismatchError` if it differs."""
    random_state = get_random_state()
    expected_scores = [runtime.run_inference(probe) for probe in probes]
    if not all(np.isfinite(scores).all() for scores in expected_scores):
        raise _ExportMismatchError("its scores include NaN or infinity.")
    is_deterministic = all(
        np.array_equal(runtime.run_inference(probe), scores)
        for probe, scores in zip(probes, expected_scores, strict=True)
    )
    if not is_deterministic or get_random_state() != random_state:
        raise _ExportMismatchError("it is stochastic, and an export would make it deterministic.")
    with runtime.use_eval_mode(), _suppress_output():
        path = (
            cache.get_entry_path(_compute_cache_key(runtime.module, probes[0]), probes[0].shape, torch.__version__)
            / "model.onnx"
        )
        with contextlib.suppress(Exception):
            return _load_verified_export(path, probes, expected_scores)
        shutil.rmtree(path.parent, ignore_errors=True)  # the cache entry is missing or corrupt
        require_modules("torch", "onnx", "onnxscript")
        with cache.write_atomically(path.parent) as directory:
            directory.mkdir()
            onnx_runtime = _export_module(directory / path.name, runtime.module, probes, expected_scores)
    onnx_runtime.sessions.path = path
    return onnx_runtime


def _compute_cache_key(module: Any, probe: Array) -> tuple[list[str], str]:
    """Return the code of the traced graphs of `module`, and the hash of their tensors.

    The trace, unlike `ModelSpec.code_hash`, also reflects values that the module reads from files or the environment.
    """
    program = _trace_module(module, torch.tensor(probe))
    code = [graph_module.code for graph_module in _list_graph_modules(program)]
    return code, hash_tensors({**program.state_dict, **program.constants})


def _trace_module(module: Any, example_input: Any, *, has_dynamic_batch: bool = False) -> Any:
    """Trace `module` with torch.export, which raises on control flow that depends on the input values."""
    dynamic_shapes = ({0: torch.export.Dim.AUTO},) if has_dynamic_batch else None
    return torch.export.export(module, (example_input,), dynamic_shapes=dynamic_shapes, strict=False)


def _list_graph_modules(program: Any) -> list[Any]:
    return [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]


def _list_operators(module: Any, example_input: Any) -> list[object]:
    """Return the operators that `module` applies to `example_input`, except changes of the memory layout."""
    graphs = [graph_module.graph for graph_module in _list_graph_modules(_trace_module(module, example_input))]
    operators = [node.target for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return [operator for operator in operators if operator is not torch.ops.aten.contiguous.default]


def _export_module(path: Path, module: Any, probes: list[Array], expected_scores: list[Array]) -> OnnxRuntime:
    """Write the export to `path` and verify it.

    A small model gets a dynamic batch axis if it applies the same operators to a batch of two as to one image.
    """

    def export_example(example_input: Any) -> OnnxRuntime:
        torch.onnx.export(
            _trace_module(module, example_input, has_dynamic_batch=len(example_input) > 1), verbose=False
        ).save(path)
        return _load_verified_export(path, probes, expected_scores)

    single_input, input_pair = torch.tensor(probes[0]), torch.tensor(np.concatenate(probes[:2]))
    if is_small_model(single_input.numel(), sum(weight.nbytes for weight in module.parameters())):
        with contextlib.suppress(Exception):  # some modules support only a batch size of 1
            if _list_operators(module, input_pair) == _list_operators(module, single_input):
                return export_example(input_pair)
    return export_example(single_input)


def _load_verified_export(path: Path, probes: list[Array], expected_scores: list[Array]) -> OnnxRuntime:
    """Load the export at `path`. Raise `_ExportMismatchError` unless it gives `expected_scores` for `probes`."""
    onnx_runtime = OnnxRuntime(path)
    if onnx_runtime.input_shape[0] not in (None, 1):
        raise _ExportMismatchError(f"its export requires a batch size of {onnx_runtime.input_shape[0]}.")
    for probe, scores in zip(probes, expected_scores, strict=True):
        max_error = np.abs(onnx_runtime.run_inference(probe) - scores).max()
        if not max_error <= EXPORT_TOLERANCE:
            raise _ExportMismatchError(f"the scores of its export differ by {max_error:.2g}.")
    return onnx_runtime


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the exporter's logs, warnings and graph dumps, which the user cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
