"""Options that describe a local model."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from cyclopts import Parameter

from blindprobe.errors import UsageError
from blindprobe.options.base import POSITIVE_RANGE, JoinedBy, assign_group
from blindprobe.options.responses import ResponseOptions

_NEGATIVE_VALUE_PARAMETER = Parameter(allow_leading_hyphen=True)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ResponseOptions, heading="Local models"):
    weights: Path | None = None
    """A checkpoint to load into torchvision:NAME or timm:NAME, with its own class count."""
    transform_input: Literal["on", "off"] | None = None
    """For --weights of torchvision's Inception or GoogLeNet: on if fine-tuned, off if trained from scratch."""
    classes: str | None = None
    """The class names, in the model's output order: a file, a directory of class directories, or cat,dog,..."""
    mean: Annotated[str | None, _NEGATIVE_VALUE_PARAMETER] = None
    """The normalisation mean of each channel, as in training, such as 0.485,0.456,0.406."""
    std: str | None = None
    """The normalisation standard deviation of each channel."""
    input_range: Annotated[str | None, _NEGATIVE_VALUE_PARAMETER] = None
    """The range of pixel values before normalisation, such as 0,1 or 0,255 or -1,1."""
    layout: Literal["nchw", "nhwc"] | None = None
    """The order of the model's input axes."""
    bgr: bool = False
    """The model's channel order is BGR. Pass --mean and --std in that order too."""
    channels: Literal[1, 3] | None = None
    """1 for a greyscale model that does not declare its channel count."""
    preprocess: Literal["published", "none"] = "published"
    """published applies the model's published resize and crop; none resizes directly to its input size."""
    size: Annotated[str | None, JoinedBy("x")] = None
    """The input size, as 224 or HEIGHTxWIDTH."""
    resize: str | None = None
    """Resize to this short side, or to HEIGHTxWIDTH, and then crop the centre to the input size."""
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] | None = None
    """The interpolation method for resizing. Default: the model's published method, or bilinear."""
    workers: Annotated[int | None, POSITIVE_RANGE, assign_group("Speed")] = None
    """The maximum number of concurrent calls of a local model. Default: one per core, but one for a callable."""
    batch_size: Annotated[int | None, POSITIVE_RANGE, assign_group("Speed")] = None
    """The maximum number of images per call of the model or service."""
    device: Annotated[str | None, assign_group("Speed")] = None
    """The device for local models and surrogates, such as cpu or cuda:1. Default: cuda if it is available."""

    @classmethod
    def from_python(cls, values: Mapping[str, object]) -> Self:
        """Encode a list or mapping of `classes` as JSON, since a class name may contain a comma."""
        classes = values.get("classes")
        if isinstance(classes, Mapping):
            classes = json.dumps(dict(classes), ensure_ascii=False, default=str)
        elif isinstance(classes, set | frozenset):
            raise UsageError("--classes must list the names in the model's output order, got an unordered set")
        elif isinstance(classes, Iterable) and not isinstance(classes, str):
            classes = json.dumps([str(name) for name in classes], ensure_ascii=False)
        return super().from_python({**values, "classes": classes})
