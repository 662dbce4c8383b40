"""The base class for model servers with tensor input. Resizing and normalization are done by the client."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blindprobe.arrays import MAX_LEVEL, Array
from blindprobe.errors import UsageError, VictimError
from blindprobe.responses.response import Response
from blindprobe.threat.pixel_format import decode_image
from blindprobe.victims.batch_output import parse_batch_output
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.layout import CHANNELS_LAST, find_compatible_layouts, split_image_shape
from blindprobe.victims.normalization import NORMALIZATION_OPTIONS, Normalization
from blindprobe.victims.remote.nonces import add_nonce_to_json
from blindprobe.victims.remote.service import Service, ServiceLimits

FILE_DTYPE = "O"  # the NumPy dtype of a tensor whose elements are encoded image files
TENSOR_PLACEHOLDER = "<numbers>"
_DEFAULT_BATCH_SIZE = 4


@dataclass(frozen=True)
class InputSpec:
    """A model's input tensor, as declared by the server. -1 in `shape` is a dynamic axis."""

    name: str
    dtype: str = "<f4"
    shape: tuple[int, ...] = (-1, -1, -1, -1)

    @property
    def is_single_file(self) -> bool:
        """Whether the input is the flat bytes of one image file, as in Triton's DALI backend."""
        return np.dtype(self.dtype) == np.uint8 and len(self.shape) in (1, 2) and self.shape[-1] == -1


class TensorService(Service):
    adapter_options = ("input_name", "output_name")
    has_tensor_input = True

    def select_tensor_name(self, names: Collection[str], role: str) -> str:
        """Return the name that the user selected from `names`, or the only one. `role` is "input" or "output"."""
        requested_name: str | None = getattr(self.options, f"{role}_name")
        if requested_name in names or (requested_name is None and len(names) == 1):
            return requested_name or next(iter(names))
        available_names = self.secrets.format_excerpt(", ".join(names))
        raise UsageError(f"the model's {role}s are {available_names}; select one with --{role}-name")

    def configure_input(self, input_spec: InputSpec, max_batch_size: float = np.inf) -> None:
        """Set the geometry, the normalization and the batch size for `input_spec`."""
        self.input_spec = input_spec
        self._has_batch_axis = input_spec.dtype == FILE_DTYPE or len(input_spec.shape) == 4
        if input_spec.dtype != FILE_DTYPE and not input_spec.is_single_file:
            self._configure_pixel_input(input_spec)
        elif any(getattr(self.options, name) for name in NORMALIZATION_OPTIONS):
            raise UsageError("this model takes image files; remove --mean, --std, --input-range and --layout")
        fixed_batch_size = input_spec.shape[0] if self._has_batch_axis and input_spec.shape else 1
        if fixed_batch_size > 1:
            raise UsageError(
                f"the model's batch size is fixed at {fixed_batch_size}; expected 1 or a dynamic batch axis"
            )
        self.limits = ServiceLimits(max_batch_size=1 if fixed_batch_size == 1 else max_batch_size)
        self.batch_size = int(min(_DEFAULT_BATCH_SIZE, self.limits.max_batch_size))

    def build_input_tensor(self, images: Array) -> Array:
        """Convert the (N, H, W, C) `images` to the model's input: normalized pixels, or encoded files."""
        if self.input_spec.is_single_file:
            file = np.frombuffer(self.encode_image(images[0]), np.uint8)
            return file if len(self.input_spec.shape) == 1 else file[None]
        if self.input_spec.dtype == FILE_DTYPE:
            files = np.array([self.encode_image(image) for image in images], dtype=object)
            return files.reshape(-1, *(1,) * (len(self.input_spec.shape) - 1))
        if self.pixels.jpeg_quality is not None:
            images = np.stack([decode_image(self.pixels.encode_image(image)) for image in images])
        batch = self._normalization(images)
        if np.issubdtype(self.input_spec.dtype, np.integer):
            batch = np.rint(batch)
        batch = batch.astype(self.input_spec.dtype)
        return batch if self._has_batch_axis else batch[0]

    def parse_output_tensor(self, output: Array, image_count: int) -> Sequence[Response | VictimError]:
        """Return a response or an error for each of the `image_count` rows of `output`, ignoring axes of length 1."""
        rows = output.squeeze()[None] if image_count == 1 else output.squeeze()
        return parse_batch_output(rows, image_count)

    def _configure_pixel_input(self, input_spec: InputSpec) -> None:
        if len(input_spec.shape) not in (3, 4):
            raise UsageError(
                f"the input {input_spec.name!r} has shape {list(input_spec.shape)}; expected an image tensor with 3 or "
                "4 axes"
            )
        layouts = find_compatible_layouts(input_spec.shape)
        is_uint8 = np.dtype(input_spec.dtype) == np.uint8
        default_normalization = Normalization((0,), (1,), (0, MAX_LEVEL)) if is_uint8 else Normalization()
        default_normalization = replace(default_normalization, layout=layouts[0] if len(layouts) == 1 else "")
        self._normalization = default_normalization.apply_options(self.options)
        channels, height, width = split_image_shape(input_spec.shape, self._normalization.layout or CHANNELS_LAST)
        size = (height, width) if min(height, width) > 0 else None
        geometry = Geometry(size, channels=1 if channels == 1 else 3).apply_options(self.options)
        self._normalization.validate_fields(geometry.channels)
        if channels not in (-1, geometry.channels) or size not in (None, geometry.size):
            raise UsageError(
                f"the input has shape {list(input_spec.shape)}, which --size, --layout or --channels contradicts"
            )
        if geometry.size is None:
            raise UsageError(f"the input shape {list(input_spec.shape)} does not determine the image size; pass --size")
        identity = {**self.info.identity, "normalisation": str(self._normalization)}
        self.info = replace(self.info, geometry=geometry, identity=identity)


def serialize_with_tensor(document: Any, tensor: Array, *, is_nested: bool) -> bytes:
    """Serialize `document` as JSON, with `tensor` as a nested or flat list in place of `TENSOR_PLACEHOLDER`.

    An 8-bit image has few distinct values. Formatting each only once is many times faster than `json.dumps`, and the
    output is shorter.
    """
    unique_values, value_indices = np.unique(tensor, return_inverse=True)
    texts = np.array([str(value) for value in unique_values], dtype=object)[value_indices.ravel()].tolist()
    for length in reversed(tensor.shape if is_nested else (tensor.size,)):
        texts = [f"[{','.join(texts[start : start + length])}]" for start in range(0, len(texts), length)]
    return add_nonce_to_json(json.dumps(document).replace(json.dumps(TENSOR_PLACEHOLDER), texts[0]).encode())
