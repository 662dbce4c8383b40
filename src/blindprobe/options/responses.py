"""Options that specify how the victim's responses are interpreted."""

from dataclasses import dataclass
from typing import Literal

from blindprobe.options.base import Options


@dataclass(frozen=True, kw_only=True)
class ResponseOptions(Options, heading="Response parsing"):
    refusal: tuple[str, ...] = ()
    """A label or an HTTP status that means that the model abstains or refuses the image. Repeatable."""
    scores: Literal["logits", "probabilities", "bytes", "percentages", "raw", "labels"] | None = None
    """The type of the scores in a response. Default: inferred from the responses."""

    @property
    def refusal_statuses(self) -> frozenset[int]:
        return frozenset(int(text) for text in self.refusal if _is_http_error_status(text))


def _is_http_error_status(text: str) -> bool:
    return text.isdecimal() and 400 <= int(text) <= 599
