"""The result of one attack on one image, and the evidence that is stored with it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from blindprobe.arrays import Array
from blindprobe.responses.response import Response
from blindprobe.serialization import pin_key
from blindprobe.store.reason_code import Reason, ReasonCode


class Status(StrEnum):
    BROKEN = "broken"
    HELD = "held"
    UNSTABLE = "unstable"
    ABSTAINED = "abstained"
    BLOCKED = "blocked"
    GAVE_UP = "gave_up"
    ALREADY_WRONG = "already_wrong"
    NOT_APPLICABLE = "not_applicable"
    ERROR = "error"
    PENDING = "pending"  # unfinished work that is continued on resume; not an error

    @property
    def is_final(self) -> bool:
        """Whether the status is final. Rows with any other status are retried when the run is resumed."""
        return self not in (Status.ERROR, Status.BLOCKED, Status.PENDING)


ROBUST_STATUSES = (Status.HELD, Status.ABSTAINED)  # gates count these as failed attacks, so they require evidence


@dataclass(kw_only=True)
class Row:
    """One line of results.csv. Labels are class names; multiple labels are joined by `|`."""

    image: str
    attack: str
    method: str = ""
    status: Status
    stop_reason: str = ""
    queries: int = 0
    distance: float | None = None  # distance between `file` and the clean image, in the run's norm
    label: str = ""  # the true label; empty if the victim's clean prediction was used instead
    target: str = ""
    clean_label: str = ""
    final_label: str = ""
    file: str = ""  # the adversarial example; set only if `status` is broken or abstained
    sent_file: str = ""  # under `--pixels jpeg:Q`, the JPEG file that was evaluated
    clean_file: str = ""
    ceiling_file: str = ""  # if `status` is held, an adversarial example that the white-box attack found
    reason_code: str = ""  # a `ReasonCode`; `stop_reason` is its message

    def set_status(self, status: Status, reason: Reason) -> None:
        self.status, self.reason_code, self.stop_reason = status, reason.code.value, reason.message


def is_failed_search(row: Row) -> bool:
    """Return whether `row` used its whole budget without a success, whatever the state of its positive control."""
    control_codes = (ReasonCode.POSITIVE_CONTROL_PENDING, ReasonCode.POSITIVE_CONTROL_FAILED)
    return row.status in ROBUST_STATUSES or row.reason_code in control_codes


@dataclass(kw_only=True)
class RowDetail:
    """The data that the report and `replay` need beyond a `Row`. It is large, so it is loaded one row at a time."""

    # The class names of the true labels
    true_labels: list[str] = field(default_factory=list, metadata=pin_key("labels"))
    # The class names of a targeted goal
    target_labels: list[str] = field(default_factory=list, metadata=pin_key("wanted"))
    # The names of the classes that the goal refers to
    goal_labels: list[str] = field(default_factory=list, metadata=pin_key("watched"))
    # (class name, score) of the top five classes and of all goal labels
    clean_scores: list[tuple[str, float | None]] = field(default_factory=list, metadata=pin_key("clean_reply"))
    final_scores: list[tuple[str, float | None]] = field(default_factory=list, metadata=pin_key("final_reply"))
    clean_text: str = field(default="", metadata=pin_key("clean_words"))  # a chat model's raw output
    final_text: str = field(default="", metadata=pin_key("final_words"))
    losses: list[tuple[int, float]] = field(default_factory=list)  # (query count, lowest loss within eps so far)
    # (query count, smallest adversarial distance so far)
    distances: list[tuple[int, float]] = field(default_factory=list)
    # The query count when an image within eps first met the goal
    first_success_query: int | None = field(default=None, metadata=pin_key("first_success"))
    # The number of queries that verified the row's `file`
    verification_query_count: int = field(default=0, metadata=pin_key("repeats"))
    # Whether `file` was verified by a single query before the victim was found to be stochastic
    is_verification_pending: bool = field(default=False, metadata=pin_key("recheck_due"))
    # Under `--eps min`, whether the budget was raised after `file` was found
    is_refinement_pending: bool = field(default=False, metadata=pin_key("nearer_search_due"))
    has_positive_control: bool = False  # Whether any response of the victim meets this image's goal
    # Whether the search's queries may have been batched with other images
    is_batched: bool = field(default=False, metadata=pin_key("batched"))
    file_hash: str = ""  # the SHA-256 of `file`
    # Whether the white-box attack succeeded; None until it has completed
    is_white_box_success: bool | None = field(default=None, metadata=pin_key("ceiling_broke"))
    # Why the white-box attack could not complete
    white_box_error: str = field(default="", metadata=pin_key("ceiling_failure"))
    # (class name, score) of the top classes and goal labels for the row's `ceiling_file`
    white_box_scores: list[tuple[str, float | None]] = field(default_factory=list, metadata=pin_key("ceiling_reply"))
    # The prediction for `ceiling_file`
    white_box_label: str = field(default="", metadata=pin_key("ceiling_label"))
    white_box_file_hash: str = field(default="", metadata=pin_key("ceiling_hash"))  # the SHA-256 of `ceiling_file`
    # [effective step count, step count] for each bin of 100 queries, keyed by the bin's first query
    step_counts: dict[str, list[int]] = field(default_factory=dict, metadata=pin_key("steps"))
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BoundaryPair:
    """Two images on opposite sides of the decision boundary, which identify a victim that cannot be hashed."""

    distance: float  # distance between `adversarial_image` and the clean image
    adversarial_image: Array  # An image that meets the goal, with a perturbation that exceeds eps
    non_adversarial_image: Array | None
    is_tight: bool = False  # Whether the two images are close enough to locate the decision boundary


@dataclass(frozen=True)
class BestAttempt:
    """The lowest-loss image of a failed search. Its scores identify a victim that cannot be hashed."""

    remaining_margin: float  # The score margin by which the response fails to meet the goal
    image: Array
    response: Response
