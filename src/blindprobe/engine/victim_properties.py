"""The victim's detected properties: its response schema, randomness and batch dependence."""

from dataclasses import dataclass, field

from blindprobe.responses.schema import ResponseSchema
from blindprobe.responses.vocabulary import LabelVocabulary
from blindprobe.serialization import from_dict, pin_key, to_dict
from blindprobe.store import metadata
from blindprobe.store.run_store import RunStore

STOCHASTIC_REPEAT_COUNT = 25  # repeats of each clean query and verification on a stochastic victim


@dataclass
class VictimProperties:
    """One mutable instance serves a whole run, so a property detected on one image applies to all images.

    The flags only change from False to True. A worker process has a copy, which is merged back after each trial.
    """

    schema: ResponseSchema = field(metadata=pin_key("reading"))
    is_stochastic: bool = field(default=False, metadata=pin_key("random"))  # Identical images get different responses
    # A response depends on the other images in its batch, so every image must be sent unbatched
    is_batch_dependent: bool = field(default=False, metadata=pin_key("alone"))

    @property
    def repeat_count(self) -> int:
        return STOCHASTIC_REPEAT_COUNT if self.is_stochastic else 1

    def mark_stochastic(self) -> None:
        self.is_stochastic = True

    def mark_batch_dependent(self) -> None:
        self.is_batch_dependent = True

    def merge_flags(self, worker_properties: VictimProperties) -> None:
        """Add the properties that `worker_properties`, the copy of a worker process, has detected."""
        self.is_stochastic |= worker_properties.is_stochastic
        self.is_batch_dependent |= worker_properties.is_batch_dependent

    @property
    def flags(self) -> tuple[bool, bool]:
        """The properties that can change during a run, for comparison with an earlier or a stored value."""
        return self.is_stochastic, self.is_batch_dependent

    def save_to_store(self, store: RunStore) -> None:
        store.set_metadata(metadata.VICTIM_PROPERTIES, to_dict(self) | {"reading": self.schema.to_dict()})

    @classmethod
    def from_store(cls, store: RunStore, vocabulary: LabelVocabulary | None = None) -> VictimProperties:
        """Return the stored properties. `vocabulary` is not stored, and is needed only to parse responses."""
        values = store.get_metadata(metadata.VICTIM_PROPERTIES)
        schema = ResponseSchema.from_dict(values["reading"])
        return from_dict(
            cls, {**values, "reading": schema if vocabulary is None else schema.with_vocabulary(vocabulary)}
        )

    def __str__(self) -> str:
        parts = [str(self.schema)]
        if self.is_stochastic:
            parts.append("stochastic: the same image gets different responses")
        if self.is_batch_dependent:
            parts.append("a response may depend on its batch, so images are sent one at a time")
        return "; ".join(parts)
