"""The interface through which the engine queries a model or service."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blindprobe.arrays import Array
from blindprobe.errors import VictimError
from blindprobe.options.responses import ResponseOptions
from blindprobe.responses.inference import SchemaHints
from blindprobe.responses.response import Response
from blindprobe.responses.vocabulary import LabelVocabulary
from blindprobe.victims.class_names import ClassNames
from blindprobe.victims.geometry import Geometry

_RUNTIME_LOGIT_TOLERANCE = 1e-4  # max difference between a network's logits here and in the deployed runtime


@dataclass(frozen=True, kw_only=True)
class VictimInfo:
    """Immutable description of a model or service.

    Text in any field may be written to the run directory and the terminal, so no field may contain a secret.
    """

    description: str  # the TARGET argument that reopens the victim
    identity: Mapping[str, object] = field(default_factory=dict)  # JSON values that must be equal to resume a run
    service_arguments: Sequence[str] = ()  # service options for the recorded command line
    notices: Sequence[str] = ()  # sentences that are printed before the run
    geometry: Geometry = field(default_factory=Geometry)
    class_names: ClassNames = field(default_factory=ClassNames)
    has_directory_class_order: bool = False  # class indices probably follow the sorted names of class directories
    score_scale: str | None = None  # a value of `--scores`, if the model, the service or the user declares one
    min_score: float | None = None  # the score below which the service omits a label, if it declares one
    is_multi_label: bool = False  # scores are independent per label, so the default goal is evict:1
    is_content_filter: bool = False  # images are flagged by thresholds that the user must supply
    prompt: str = ""  # the text that a chat model receives with each image
    is_remote: bool = False  # responses are journalled, and the victim itself encodes images according to `--pixels`
    is_paid: bool = False  # queries may cost money: the victim is neither local nor on loopback
    has_added_noise: bool = False  # a sweep adds noise to the input of a model that it has already identified
    has_float_input: bool = False  # float32 images are accepted as well as uint8
    has_gradients: bool = False
    is_small: bool = False  # a forward pass takes less time than an attack needs to choose a query
    is_picklable: bool = False  # a pickled copy gives the same responses in another process


@dataclass(kw_only=True, eq=False)
class Victim(ABC):
    """A model or service under attack."""

    info: VictimInfo  # constant after `open_victim` returns. A wrapper derives a copy with `dataclasses.replace`
    batch_size: int = 1  # maximum number of images per call of the victim
    # Maximum number of concurrent calls of the victim, each in its own thread. If it is 1, the main thread is used.
    concurrency: int = 1
    token_counts: Counter[str] = field(default_factory=Counter)  # a chat model's "input" and "output" token counts

    @abstractmethod
    def query_images(self, images: Array) -> Sequence[Response | VictimError]:
        """Return a response or an error for each of the (N, H, W, C) `images`, without retries.

        The images are already cropped to `info.geometry`. Raise `VictimError` if the whole call failed,
        `TransientError` if it may be retried, and `RunAborted` if no later call can succeed.
        """

    @property
    def has_weights_hash(self) -> bool:
        """Whether the identity includes a hash of the weights, so the model cannot change or block the client."""
        return bool(self.info.identity.get("weights"))

    def get_schema_hints(self, options: ResponseOptions) -> SchemaHints:
        """Return the properties of the responses that the victim and `options` declare."""
        status_codes = set(map(str, options.refusal_statuses)) if self.info.is_remote else set()
        refusal_phrases = tuple(text for text in options.refusal if text not in status_codes)
        vocabulary = LabelVocabulary(classes=self.info.class_names.declared_aliases, refusals=refusal_phrases)
        tie_tolerance = _RUNTIME_LOGIT_TOLERANCE if self.has_weights_hash else 0.0
        return SchemaHints(
            vocabulary=vocabulary,
            scale=self.info.score_scale,
            is_multi_label=self.info.is_multi_label,
            min_score=self.info.min_score,
            tie_tolerance=tie_tolerance,
            has_validated_keys=self.info.is_remote,
        )

    def compute_gradient(self, image: Array, labels: frozenset[str]) -> Array:
        """Return the gradient of the highest log-probability among `labels` at the float32 (H, W, C) `image`.

        Available only if `info.has_gradients`.
        """
        raise NotImplementedError

    def move_to_device(self, device: str, core_count: int) -> None:
        """Configure an unpickled copy to run on a worker's `device` and `core_count` CPU cores."""
        raise NotImplementedError

    def check_shape(self, shape: tuple[int, ...]) -> None:  # noqa: B027 - by default, any shape is valid
        """Raise `ImageError` if the victim is known to reject images of `shape`, before any query is sent."""

    def close(self) -> None:  # noqa: B027 - by default, there are no resources to release
        """Close network connections."""


class VictimWrapper(Victim):
    """Base class of victims that transform the queries or responses of `inner_victim`, and delegate everything else."""

    def __init__(self, inner_victim: Victim, info: VictimInfo) -> None:
        super().__init__(
            info=info,
            batch_size=inner_victim.batch_size,
            concurrency=inner_victim.concurrency,
            token_counts=inner_victim.token_counts,
        )
        self.inner_victim = inner_victim

    def compute_gradient(self, image: Array, labels: frozenset[str]) -> Array:
        return self.inner_victim.compute_gradient(image, labels)

    def move_to_device(self, device: str, core_count: int) -> None:
        self.inner_victim.move_to_device(device, core_count)
        self.batch_size, self.concurrency = self.inner_victim.batch_size, self.inner_victim.concurrency

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.inner_victim.check_shape(shape)

    def close(self) -> None:
        self.inner_victim.close()
