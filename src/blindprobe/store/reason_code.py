"""The stable code that states why a row has its status. The values are stored, so none may be renamed."""

from dataclasses import dataclass
from enum import StrEnum

from blindprobe.errors import BlindprobeError, ImageError, VictimError


class ReasonCode(StrEnum):
    # Decided rows
    VERIFIED = "verified"
    BUDGET_EXHAUSTED = "budget_exhausted"
    REFUSAL_VERIFIED = "refusal_verified"
    NOT_REPEATABLE = "not_repeatable"
    CLEAN_MISCLASSIFIED = "clean_misclassified"
    CLEAN_REFUSED = "clean_refused"
    CLEAN_MEETS_GOAL = "clean_meets_goal"
    NOT_ATTACKED = "not_attacked"  # Used only by replays
    EXAMPLE_FAILED = "example_failed"  # Used only by replays

    # Rows with the status `gave_up`
    POSITIVE_CONTROL_FAILED = "positive_control_failed"
    CONSTANT_SCORES = "constant_scores"
    SCORE_DRIFT = "score_drift"
    SCORE_TIE = "score_tie"
    UNPARSED_RESPONSE = "unparsed_response"
    TRANSIENT_REFUSALS = "transient_refusals"
    GOAL_UNOBSERVABLE = "goal_unobservable"
    ATTACK_STOPPED = "attack_stopped"

    # Rows with the status `blocked`
    CLEAN_CHECK_FAILED = "clean_check_failed"
    CONSTANT_RESPONSE = "constant_response"
    ACCESS_DENIED = "access_denied"

    # Rows with the status `error`
    IMAGE_ERROR = "image_error"
    VICTIM_ERROR = "victim_error"
    ATTACK_ERROR = "attack_error"
    FILE_MISSING = "file_missing"

    # Rows with the status `pending`
    POSITIVE_CONTROL_PENDING = "positive_control_pending"
    VERIFICATION_PENDING = "verification_pending"
    SEARCH_PENDING = "search_pending"

    UNRECORDED = "unrecorded"  # an undecided row of format version 1 or 2, which stored only a message


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    message: str

    @classmethod
    def from_error(cls, error: BlindprobeError) -> Reason:
        if isinstance(error, ImageError):
            return cls(ReasonCode.IMAGE_ERROR, str(error))
        return cls(ReasonCode.VICTIM_ERROR if isinstance(error, VictimError) else ReasonCode.ATTACK_ERROR, str(error))
