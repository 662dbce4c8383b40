"""The metadata entries of a run directory: each one's stored key, value type and default. No key may be renamed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type JsonObject = Mapping[str, Any]


@dataclass(frozen=True)
class MetadataEntry[T]:
    """A JSON value of type `T` in the `facts` table."""

    key: str
    default_factory: Callable[[], T]  # gives the value of an entry that has not been stored


# Entries that must match when a run is resumed
# Option values by option name; absent until the first preflight has passed
SETTINGS = MetadataEntry[JsonObject]("settings", dict)
VICTIM_IDENTITY = MetadataEntry[JsonObject]("model", dict)
IMAGES = MetadataEntry[JsonObject]("images", dict)  # each image's labels, by image name, in the order of the rows
# The identity of each encoder, by surrogate name
ENCODER_IDENTITIES = MetadataEntry[Mapping[str, str]]("encoders", dict)

# Entries that the first preflight writes
VICTIM_PROPERTIES = MetadataEntry[JsonObject]("behaviour", dict)
SURROGATE_CONFIGURATION = MetadataEntry[JsonObject]("guidance", dict)
# Names of the surrogates that have the victim's weights
IDENTICAL_SURROGATES = MetadataEntry[Sequence[str]]("twins", list)
# By image name: [target labels, name of the initial image or None]
TARGET_ASSIGNMENTS = MetadataEntry[Mapping[str, Sequence[Any]]]("pairs", dict)

# The state of the run
RUN_RECORD = MetadataEntry[JsonObject]("record", dict)
SENT_COUNT = MetadataEntry[int]("sent count", int)  # a backup of the counter file
# By image name: the lower budgets under which its searches had started, in ascending order
EARLIER_BUDGETS = MetadataEntry[dict[str, list[int]]]("earlier budgets", dict)
HAS_UNCONFIRMABLE_ROWS = MetadataEntry[bool]("has unconfirmable rows", bool)
# The adversarial examples transferred within a sweep, by image name
TRANSFERRED_EXAMPLES = MetadataEntry[dict[str, JsonObject]]("carried", dict)
