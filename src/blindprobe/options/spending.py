"""Options that limit a run's queries and cost, and that gate its result. All may change when a run resumes."""

from dataclasses import dataclass
from typing import Annotated

from blindprobe.options.base import FRACTION_RANGE, NON_NEGATIVE_RANGE, Options


@dataclass(frozen=True, kw_only=True)
class SpendingOptions(Options, heading="Cost limits"):
    max_queries: Annotated[int | None, NON_NEGATIVE_RANGE] = None
    """The maximum number of images that the entire run may send, including clean queries and verification."""
    price: Annotated[float | None, NON_NEGATIVE_RANGE] = None
    """The service's price per 1,000 images."""
    currency: str | None = None
    """The currency of --price, such as USD. It is shown with each cost."""
    max_cost: Annotated[float | None, NON_NEGATIVE_RANGE] = None
    """The maximum cost of the entire run. Requires --price."""
    yes: bool = False
    """Accept the worst-case query count and cost without a prompt."""


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options, heading="Gates"):
    fail_above: Annotated[float | None, FRACTION_RANGE] = None
    """Exit with 1 if the attack success rate is above this fraction, from 0 to 1."""
    min_robust_accuracy: Annotated[float | None, FRACTION_RANGE] = None
    """Exit with 1 if the robust accuracy is below this fraction, from 0 to 1."""

    @property
    def has_gate(self) -> bool:
        return self.fail_above is not None or self.min_robust_accuracy is not None
