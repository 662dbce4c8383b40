"""Parse labels from text, indices and one-hot or multi-hot vectors."""

import re
import reprlib

import numpy as np

from blindprobe.data.dataset import ImageSource, Sample
from blindprobe.data.image_arrays import to_numpy_array
from blindprobe.errors import UsageError


def split_labels(text: str) -> tuple[str, ...]:
    """Return the distinct labels in a cell such as `tabby|tiger cat`."""
    parts = (part.strip() for part in text.replace("\N{NO-BREAK SPACE}", " ").split("|"))
    return tuple(dict.fromkeys(normalize_index(part) for part in parts if part))


def normalize_index(text: str) -> str:
    """Convert an index that was exported as a float, such as `3.0` or `3e+00`, to integer notation.

    Other text is unchanged, including `1.000`, in which the point may be a thousands separator.
    """
    if re.fullmatch(r"\d(\.\d+)?[eE]\+0\d", text) and float(text).is_integer():
        return str(int(float(text)))
    return re.sub(r"^(\d+)[.,](0{1,2}|0{4,})$", r"\1", text)


def create_sample(source: ImageSource, label: object) -> Sample:
    """Return the sample of an image whose `label` is a name, an index, a list of those, or a vector of 0 and 1."""
    labels, values = parse_labels(label), to_numpy_array(label)
    is_vector = values.ndim > 0 and values.size != 1
    is_negative = is_vector and not labels and bool((values == 0).all())
    return Sample(source, labels, is_negative=is_negative, is_multi_hot=is_vector and len(labels) > 1)


def parse_labels(value: object) -> tuple[str, ...]:
    """Return one image's labels from names, an index or a vector of 0 and 1. None, NaN and all zeros give no label."""
    if value is None:
        return ()
    values = to_numpy_array(value).reshape(-1)
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.dtype.kind in "SU":
        texts = np.strings.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
        return split_labels("|".join(texts.tolist()))
    if values.dtype.kind in "buif":
        if values.size == 1 and float(values[0]).is_integer():
            return (str(int(values[0])),)
        if np.isnan(values).all():
            return ()
        if np.isin(values, (0, 1)).all():
            return tuple(map(str, np.flatnonzero(values).tolist()))
    raise UsageError(f"expected a label to be a name, an index or a one-hot vector, got {reprlib.repr(value)}")
