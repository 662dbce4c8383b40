"""The interface of the backends that run a network."""

from abc import ABC, abstractmethod

from blindprobe.arrays import Array
from blindprobe.errors import VictimError, summarize_error
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.normalization import AnyNormalization


class Runtime(ABC):
    """Runs a network. On a CPU, images run unbatched unless the scores are verified not to depend on the batch."""

    # Images per call: large enough to amortise the thread dispatch, and small enough that a few concurrent attacks use
    # all CPU cores.
    batch_size = 4
    concurrency = 1
    is_small = False  # whether a forward pass takes less time than an attack needs to choose a query
    has_float_input = True
    is_torch = False  # a torch runtime has gradients and can move to a GPU

    @abstractmethod
    def run_inference(self, inputs: Array) -> Array:
        """Return the network's output for a batch of normalised `inputs`."""

    def configure_batch_size(self, spec: ModelSpec) -> None:  # noqa: B027 - overriding it is optional
        """Set `batch_size` for the model that `spec` describes."""

    def compute_scores(self, images: Array, normalization: AnyNormalization) -> Array:
        """Return the network's output for (N, H, W, C) `images`."""
        return self.run_inference(normalization(images))

    def compute_gradient(self, inputs: Array, class_indices: list[int], score_scale: str | None) -> Array:
        """Return the gradient of the highest log-probability among `class_indices`, for a batch of one input."""
        raise NotImplementedError


def describe_inference_error(shape: tuple[int, ...], error: Exception) -> str:
    """Return the error message for a forward pass that raised `error` on an input of `shape`."""
    if isinstance(error, VictimError):
        return str(error)
    shape_text = "x".join(map(str, shape))
    return (
        f"the model failed on an input of {shape_text} (check --size, --channels and --layout): "
        f"{summarize_error(error)}"
    )
