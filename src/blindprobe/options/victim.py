"""All the options that are needed to open a victim."""

from dataclasses import dataclass
from typing import Annotated

from blindprobe.options.base import assign_group
from blindprobe.options.model import ModelOptions
from blindprobe.options.service import ServiceOptions


@dataclass(frozen=True, kw_only=True)
class VictimOptions(ServiceOptions, ModelOptions):
    prompt: Annotated[str | None, assign_group("Local models")] = None
    """For a CLIP or SigLIP model, the text of a class, with {} for its name. Default: This is a photo of {}.
    For a chat model, the question."""
