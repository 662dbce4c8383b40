"""A user-supplied ONNX file as a victim."""

from pathlib import Path

from blindprobe.devices import CPU_DEVICE
from blindprobe.errors import UsageError, summarize_error
from blindprobe.options.model import ModelOptions
from blindprobe.victims.local import cache
from blindprobe.victims.local.infer_preprocessing import apply_transform
from blindprobe.victims.local.input_shape import check_input_shape, infer_spec_from_shape
from blindprobe.victims.local.metadata import apply_metadata
from blindprobe.victims.local.network import NetworkVictim
from blindprobe.victims.local.onnx_ranking import find_ranking_operator
from blindprobe.victims.local.onnx_runtime import OnnxRuntime
from blindprobe.victims.local.onnx_sessions import find_external_data_files
from blindprobe.victims.normalization import Transform


def open_onnx_file(description: str, options: ModelOptions, transform: Transform | None) -> NetworkVictim:
    """Open the ONNX file at the path `description`."""
    path = Path(description).expanduser()
    if not path.is_file():
        raise UsageError(f"no such file: {description}")
    try:
        runtime = OnnxRuntime(path)
    except UsageError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise UsageError(f"cannot load {description}: {summarize_error(error)}") from error
    _check_output_indexed_by_class(runtime, description)
    spec = infer_spec_from_shape(
        runtime.input_shape, options.layout, cache.hash_files([path, *find_external_data_files(path)])
    )
    metadata = runtime.sessions.single_threaded_session.get_modelmeta().custom_metadata_map
    spec = apply_metadata(spec, metadata, has_float_input=runtime.has_float_input)
    if transform:
        spec = apply_transform(spec, transform)
    spec = spec.apply_options(options)
    check_input_shape(spec, runtime.input_shape, description)
    notices = (
        [] if options.device in (None, CPU_DEVICE) else [f"An ONNX file runs on the CPU, not on {options.device}."]
    )
    return NetworkVictim.from_runtime(description, spec, runtime, options, notices)


def _check_output_indexed_by_class(runtime: OnnxRuntime, description: str) -> None:
    """Reject scores that are sorted or selected, because their index is then not the class index."""
    output_types = {output.name: output.type for output in runtime.sessions.single_threaded_session.get_outputs()}
    # A non-float output holds labels, which may be in rank order.
    if not any(name in output_types[runtime.output_name] for name in ("float", "double")):
        return
    if operator := find_ranking_operator(runtime.sessions.path, runtime.output_name):
        raise UsageError(
            f"the output {runtime.output_name!r} of {description} comes from {operator}, so it is not indexed by "
            f"class. Export the scores before {operator} as an output named 'logits', or pass py:FILE:NAME with a "
            f"function that returns {{label: score}} for each image"
        )
