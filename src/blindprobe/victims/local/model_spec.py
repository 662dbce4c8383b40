"""The preprocessing, class names and identity of a network."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from blindprobe.arrays import Array
from blindprobe.errors import UsageError
from blindprobe.options.model import ModelOptions
from blindprobe.victims.geometry import Geometry
from blindprobe.victims.local.stored_normalization import check_stored_normalization
from blindprobe.victims.normalization import (
    NORMALIZATION_OPTIONS,
    AnyNormalization,
    Normalization,
)

_DEFAULT_PROBE_SIDE = 300


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    weights_hash: str = ""
    code_hash: str = ""  # hash of the module's code; empty if `weights_hash` covers a file that includes the code
    identity: Mapping[str, object] = field(default_factory=dict)  # other settings that must be equal to resume a run
    geometry: Geometry = field(default_factory=Geometry)
    normalization: AnyNormalization = field(default_factory=Normalization)
    # The input means and standard deviations in the checkpoint, by checkpoint key.
    stored_normalization: Mapping[str, Sequence[float]] = field(default_factory=dict)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    score_scale: str | None = None
    is_multi_label: bool = False
    notices: Sequence[str] = ()  # assumptions that were made, and data that was ignored, during loading

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values for the cache. A `TransformNormalization` is not serialisable."""
        return asdict(self)

    @classmethod
    def from_json(cls, json_fields: dict[str, Any]) -> ModelSpec:
        fields = dict(json_fields)
        geometry = Geometry(**_convert_lists_to_tuples(fields.pop("geometry")))
        normalization = Normalization(**_convert_lists_to_tuples(fields.pop("normalization")))
        return cls(geometry=geometry, normalization=normalization, **fields)

    def apply_options(self, options: ModelOptions) -> ModelSpec:
        """Return a copy with `options` applied. Raise `UsageError` if the preprocessing is incomplete or invalid."""
        geometry, normalization = self.geometry.apply_options(options), self.normalization
        if isinstance(normalization, Normalization):
            normalization = normalization.apply_options(options)
            check_stored_normalization(self.stored_normalization, normalization, options)
            normalization.validate_fields(geometry.channels)
        elif any(getattr(options, name) for name in NORMALIZATION_OPTIONS):
            raise UsageError(
                "--mean, --std, --input-range, --layout and --bgr do not apply to a model that runs its own transform"
            )
        return replace(self, geometry=geometry, normalization=normalization)

    def create_probes(self) -> list[Array]:
        """Return deterministic, preprocessed test inputs for the network, each a batch of one."""
        return [
            self.normalization(frame[self.geometry.get_crop_window(frame)][None])
            for frame in create_probe_frames(self.geometry)
        ]


class LoadedModel(NamedTuple):
    module: Any
    spec: ModelSpec
    repo: str | None = None  # the hub repository whose latest commit determines the model


def create_probe_frames(geometry: Geometry) -> list[Array]:
    """Return uint8 (H, W, C) frames of smooth random colour, from low to high spatial frequency.

    Their sizes vary so that the margins around a centre crop cover every case of rounding an odd margin.
    """
    rng = np.random.default_rng(0)
    side = geometry.resize if isinstance(geometry.resize, int) else _DEFAULT_PROBE_SIDE
    if geometry.resize is None and geometry.crop:
        side = max(geometry.crop)
    # Maps the side of the random grid to the pixels that are added to the frame's width and height.
    extra_sizes = {3: (0, 0), 7: (1, 0), 15: (0, 2), 31: (3, 0), 63: (0, side // 2), 127: (side, 0)}
    frames = []
    for grid_side, (extra_width, extra_height) in extra_sizes.items():
        image = Image.fromarray(rng.integers(256, size=(grid_side, grid_side, 3), dtype=np.uint8))
        frames.append(geometry.create_frame(image.resize((side + extra_width, side + extra_height))))
    return frames


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
