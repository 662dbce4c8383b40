"""Parse the output of a function or a network for a batch of images."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from blindprobe.errors import VictimError
from blindprobe.responses.response import Response

# Maximum element count of a score matrix that the responses of a batch share. One stored response keeps the entire
# matrix in memory.
_MAX_SCORE_MATRIX_SIZE = 2**16


def parse_batch_output(output: object, image_count: int) -> Sequence[Response | VictimError]:
    """Return a response or an error for each of `image_count` images.

    Raise `VictimError` if `output` as a whole has the wrong type or shape.
    """
    output = _copy_to_numpy(output)
    expected_format_message = (
        f"expected scores of shape ({image_count}, classes) or ({image_count},), or a list of {image_count} responses"
    )
    if isinstance(output, np.ndarray):
        if output.ndim not in (1, 2) or len(output) != image_count or not output.size:
            raise VictimError(f"{expected_format_message}; got an array of shape {output.shape}")
        if (
            image_count > 1
            and output.dtype.kind == "f"
            and output.size <= _MAX_SCORE_MATRIX_SIZE
            and np.isfinite(output).all()
        ):
            return Response.from_score_matrix(output.reshape(image_count, -1))
    elif not isinstance(output, Sequence) or isinstance(output, str | bytes):
        raise VictimError(f"{expected_format_message}; got {reprlib.repr(output)}")
    elif len(output) != image_count:
        hint = ". Return only the scores, such as model(images)[0]" if isinstance(output, tuple) else ""
        raise VictimError(f"{expected_format_message}; got a {type(output).__name__} of length {len(output)}{hint}")
    else:
        output = [_copy_to_numpy(item) for item in output]
    return [_parse_item(item) for item in output]


def _copy_to_numpy(value: Any) -> Any:
    """Copy an array of any library to NumPy, because a function may reuse its output buffer."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.array(value) if hasattr(value, "__array__") else value


def _parse_item(item: object) -> Response | VictimError:
    try:
        if isinstance(item, np.ndarray | np.floating) and item.dtype.kind == "f":
            if item.ndim > 1 or not item.size:
                raise VictimError(f"expected one row of scores for each image, got an array of shape {item.shape}")
            return Response.from_score_vector(np.asarray(item))
        response = Response.from_value(item)
    except VictimError as error:
        return error
    if (
        response.labels
        and response.scores is None
        and response.integers is None
        and len(set(response.labels)) < len(response.labels)
    ):
        return VictimError(f"expected scores, or distinct labels in rank order; got {reprlib.repr(item)}")
    return response
