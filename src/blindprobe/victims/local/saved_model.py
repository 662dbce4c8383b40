"""Wrap TorchScript and `torch.export` programs as modules that support copying, pickling and `eval()`."""

import io
import json
import warnings
from pathlib import Path
from typing import Any, Self

import torch

from blindprobe.devices import CPU_DEVICE
from blindprobe.errors import UsageError, summarize_error
from blindprobe.victims.local.model_files import TORCHSCRIPT, detect_saved_format
from blindprobe.victims.local.torch_runtime import ScoreAdapter

_ULTRALYTICS_METADATA = "config.txt"
# The training-mode argument of dropout and of batch normalisation operators.
_TRAINING_ARGUMENTS = ("train", "training")


class ScriptedModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, script: Any) -> None:
        super().__init__()
        self.script = script
        if not hasattr(script, "training"):  # `torch.jit.freeze` removes the `training` attribute
            script.training = False

    def forward(self, inputs: Any) -> Any:
        return self.script(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialize_scripted_model, (self.script.save_to_buffer(),)


class ExportedModel(torch.nn.Module):  # type: ignore[misc]
    """An exported program, whose training mode and, unless that axis is dynamic, batch size are fixed at export."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self._program = program
        graph = program.module()
        example_input = _get_example_input(graph)
        self.input_shape = [side if isinstance(side, int) else None for side in example_input.shape]
        self._input_dtype = example_input.dtype
        if not self._input_dtype.is_floating_point:
            raise UsageError(
                f"expected the exported program to take floats, not {self._input_dtype}; wrap it in a function"
            )
        if any(map(_is_in_training_mode, graph.graph.nodes)):
            raise UsageError("the program was exported in training mode; call model.eval(), and export it again")
        self.scores = ScoreAdapter(graph)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        for submodule in self.modules():  # the graph module's `train` method raises
            submodule.training = False
        return self

    def forward(self, inputs: Any) -> Any:
        batch_size = self.input_shape[0]
        inputs = inputs.to(self._input_dtype)
        if batch_size is None:
            return self.scores(inputs)
        padded_batches = (torch.cat([image] * batch_size) for image in inputs.split(1))
        return torch.cat([self.scores(padded_batch).reshape(batch_size, -1)[:1] for padded_batch in padded_batches])

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        torch.export.save(self._program, buffer)
        return _deserialize_exported_model, (buffer.getvalue(),)


def wrap_saved_model(model: Any) -> Any:
    """Wrap a TorchScript module, an exported program or its `.module()`. Return any other module unchanged."""
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptedModel(model)
    if isinstance(model, torch.export.ExportedProgram):
        return ExportedModel(model)
    if isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints"):
        example_input = _get_example_input(model)
        batch_size, *image_shape = example_input.shape
        zero_input = torch.zeros(
            batch_size if isinstance(batch_size, int) else 1, *map(int, image_shape), dtype=example_input.dtype
        )
        return ExportedModel(torch.export.export(model, (zero_input,), strict=False))
    return model


def load_saved_model(path: Path) -> tuple[Any, dict[str, object]]:
    """Return the module or program at `path`, and its Ultralytics metadata. Loading may execute code in the file."""
    extra_files = {_ULTRALYTICS_METADATA: ""}
    try:
        if detect_saved_format(path) != TORCHSCRIPT:
            with path.open("rb") as file:  # given a path, torch would require the suffix .pt2
                return torch.export.load(file), {}
        script = _load_script(path, extra_files)
    except Exception as error:  # torch's exceptions have no common base class
        raise UsageError(f"cannot load {path}: {summarize_error(error)}") from error
    try:
        return script, dict(json.loads(extra_files[_ULTRALYTICS_METADATA]))
    except ValueError, TypeError:
        return script, {}


def _load_script(source: Path | io.BytesIO, extra_files: dict[str, str] | None = None) -> Any:
    # torch has removed the public `torch.jit.load` and deprecated the format, but such files are still in use.
    from torch.jit._serialization import load

    with warnings.catch_warnings(action="ignore"):
        return load(source, map_location=CPU_DEVICE, _extra_files=extra_files)


def _deserialize_scripted_model(content: bytes) -> ScriptedModel:
    return ScriptedModel(_load_script(io.BytesIO(content)))


def _deserialize_exported_model(content: bytes) -> ExportedModel:
    return ExportedModel(torch.export.load(io.BytesIO(content)))


def _get_example_input(graph: Any) -> Any:
    inputs = [node.meta.get("val") for node in graph.graph.nodes if node.op == "placeholder"]
    if len(inputs) != 1 or getattr(inputs[0], "ndim", None) != 4:
        raise UsageError(
            "expected the exported program to take one 4-D batch of images, got inputs of shapes "
            f"{[getattr(value, 'shape', None) for value in inputs]}; wrap it in a function"
        )
    return inputs[0]


def _is_in_training_mode(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    # A normalisation layer without running statistics uses batch statistics in eval mode too.
    if "running_mean" in arguments and arguments["running_mean"] is None:
        return False
    return any(arguments.get(name) is True for name in _TRAINING_ARGUMENTS)
