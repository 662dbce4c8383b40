"""The model of both apps, and the logs that count their requests."""

import threading
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_log_lock = threading.Lock()
_session_options = onnxruntime.SessionOptions()
_session_options.intra_op_num_threads = 1
_session = onnxruntime.InferenceSession("model.onnx", _session_options)


def classify_image(image: Image.Image) -> dict[str, float]:
    """Return the probabilities of the top five classes."""
    pixels = np.asarray(image.convert("RGB").resize((224, 224))) / 255
    batch = ((pixels - _MEAN) / _STD).transpose(2, 0, 1)[None].astype(np.float32)
    (logits,) = _session.run(None, {_session.get_inputs()[0].name: batch})[0]
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    return {f"class {index}": float(scores[index]) for index in np.argsort(-scores)[:5]}


def append_to_log(name: str, line: str = "") -> None:
    with _log_lock, Path(f"{name}.log").open("a") as log:
        print(line, file=log)
