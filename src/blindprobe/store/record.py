"""The record of a run: its settings, the victim's detected properties, and how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blindprobe.serialization import from_dict, pin_key, to_dict
from blindprobe.threat.model import ThreatModel


@dataclass(kw_only=True)
class RunRecord:
    """The data that reports need beyond the rows. It contains no secrets."""

    victim: str = field(metadata=pin_key("target"))
    # Identifies the victim, for example by the hash of its weights
    identity: dict[str, Any] = field(default_factory=dict)
    images: str
    image_count: int  # Number of selected images, including those that have no rows yet
    # The number of images before `--limit` was applied
    dataset_size: int | None = field(default=None, metadata=pin_key("images_found"))
    class_sizes: dict[str, int] = field(default_factory=dict)  # the run's image count by true label
    attacks: dict[str, dict[str, Any]]  # the effective parameters of each `--attack`
    threat: ThreatModel
    seed: int
    # A description of the response schema, for display
    response_description: str = field(default="", metadata=pin_key("reading"))
    is_stochastic: bool = field(default=False, metadata=pin_key("random"))
    surrogates: list[str] = field(default_factory=list)  # the names of the surrogate models in use
    # The attacks that were given the victim's gradients
    white_box_attacks: list[str] = field(default_factory=list, metadata=pin_key("white_box"))
    # Why the white-box attack was not run; empty if it was
    white_box_skip_reason: str = field(
        default="the run is from a version of blindprobe that had none", metadata=pin_key("no_ceiling")
    )
    # Whether robust accuracy requires the white-box attack, even if it cannot run; None up to version 0.2.0
    is_white_box_applicable: bool | None = field(default=None, metadata=pin_key("white_box_applies"))
    # The image sizes that eps refers to, such as "224x224"
    image_sizes: list[str] = field(default_factory=list, metadata=pin_key("sizes"))
    geometry: dict[str, Any] = field(default_factory=dict)  # the fields of the victim's `Geometry`
    price: float | None = None  # the price per 1,000 images
    currency: str = ""  # the currency of `price`; empty if the user gave none
    max_queries: int | None = None
    max_cost: float | None = None
    fail_above: float | None = None
    min_robust_accuracy: float | None = None
    # The command line that reproduces the run; empty if the run was given Python objects
    command: list[str] = field(default_factory=list)
    # The directory of the sweep that this run belongs to, if any
    sweep_directory: str = field(default="", metadata=pin_key("sweep"))
    notices: list[str] = field(default_factory=list)
    stopped: str = ""  # why the run ended early, such as a cap, an interrupt or rejected credentials
    has_reached_cap: bool = field(default=False, metadata=pin_key("capped"))  # whether the query cap stopped it
    # Why the failed searches are insufficient evidence for a gate, with the remedy; empty if they are sufficient
    missing_evidence: str = ""
    start_time: str = field(default="", metadata=pin_key("started"))  # Start time of the first invocation, in ISO 8601
    end_time: str = field(default="", metadata=pin_key("ended"))  # when the last invocation ended
    elapsed_seconds: float = field(default=0.0, metadata=pin_key("seconds"))
    # The "input" and "output" token counts that a chat model's server reported
    token_counts: dict[str, int] = field(default_factory=dict, metadata=pin_key("tokens"))
    # For each numeric label, the name of the preceding class
    previous_classes: dict[str, str] = field(default_factory=dict)
    version: str = ""  # blindprobe's version
    versions: dict[str, str] = field(default_factory=dict)  # the versions of Python and key libraries

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that are stored."""
        return to_dict(self) | {"threat": self.threat.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> RunRecord:
        return from_dict(cls, {**values, "threat": ThreatModel.from_dict(values["threat"])})

    def to_settings(self) -> dict[str, Any]:
        """Return the `settings` object of summary.json."""
        excluded_keys = ("threat", "previous_classes", "class_sizes")
        values = {name: value for name, value in to_dict(self).items() if name not in excluded_keys}
        return values | self.threat.to_settings()
