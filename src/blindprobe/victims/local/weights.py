"""Load a checkpoint's tensors into a model. Every weight must match, or a layer would keep its random values."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from blindprobe.errors import UsageError
from blindprobe.formatting import join_truncated
from blindprobe.victims.layout import CHANNEL_COUNTS
from blindprobe.victims.local.checkpoint import Checkpoint
from blindprobe.victims.local.stored_normalization import format_values, get_statistic_name

_MAX_LISTED_KEYS = 3
_BATCH_NORM_COUNTER = "num_batches_tracked"  # absent from old checkpoints, and irrelevant to the scores
# Matches keys of tensors that only training uses: losses, metrics, teacher and EMA copies, auxiliary heads.
_TRAINING_ONLY_KEY = re.compile(
    r"[^.]*(loss|criterion|metric|acc(uracy)?\b|teacher|n_averaged|(class|pos)_weight|(\b|_)ema(\b|_))|aux",
    re.IGNORECASE,
)
# torchvision renames these keys of its pretrained DenseNet and ViT files when it loads them.
_LEGACY_KEY_PATTERNS = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"(encoder_layer_\d+\.mlp)\.linear_1\.": r"\1.0.",
    r"(encoder_layer_\d+\.mlp)\.linear_2\.": r"\1.3.",
}


@dataclass(frozen=True)
class ModelWeights:
    tensors: dict[str, Any]  # keyed as in the model's state dict
    other_tensors: dict[str, Any]  # tensors of the state dict that lack `prefix`
    checkpoint: Checkpoint
    prefix: str  # the prefix of the model's keys in the checkpoint's state dict, such as "module."
    stored_normalization: dict[str, list[float]]  # input means and standard deviations, by the checkpoint's keys

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, keys: Collection[str]) -> ModelWeights:
        """Select the tensors under the prefix, such as `module.`, that matches the most of a model's `keys`."""
        checkpoint_tensors = {_update_legacy_key(key): value for key, value in checkpoint.tensors.items()}
        prefix = _find_model_prefix(checkpoint_tensors, keys)
        extra_tensors = {
            key: value for key, value in checkpoint_tensors.items() if key.removeprefix(prefix) not in keys
        }
        statistics = _find_input_statistics(extra_tensors | checkpoint.list_other_values())
        checkpoint_tensors = {key: value for key, value in checkpoint_tensors.items() if key not in statistics}
        model_tensors = {
            key.removeprefix(prefix): value for key, value in checkpoint_tensors.items() if key.startswith(prefix)
        }
        other_tensors = {key: value for key, value in checkpoint_tensors.items() if not key.startswith(prefix)}
        return cls(model_tensors, other_tensors, checkpoint, prefix, statistics)

    def unwrap_head(self, head: str, wrapper: str) -> ModelWeights:
        """Rename the linear layer of a `Sequential(Dropout, Linear)` that was saved at `wrapper` to `head`."""
        for layer_name in (f"{wrapper}.1", f"{wrapper}.0"):
            weight = self.tensors.get(f"{layer_name}.weight")
            if weight is not None and weight.ndim > 1 and f"{head}.weight" not in self.tensors:
                renamed_keys = {
                    f"{layer_name}.{parameter_name}": f"{head}.{parameter_name}"
                    for parameter_name in ("weight", "bias")
                }
                return replace(self, tensors={renamed_keys.get(key, key): value for key, value in self.tensors.items()})
        return self

    def list_mismatches(self, model: Any) -> list[str]:
        """Describe the keys that are missing, unexpected or of a different shape, compared with `model`."""
        model_state_dict = model.state_dict()
        shapes = {
            key: (list(value.shape), list(model_state_dict[key].shape))
            for key, value in self.tensors.items()
            if key in model_state_dict
        }
        # A layer or a bias outside the prefix may affect the predictions.
        other_layer_keys = [
            key for key, value in self.other_tensors.items() if value.is_floating_point() and value.numel() > 1
        ]
        unexpected_keys = [key for key in self.tensors if key not in model_state_dict] + other_layer_keys
        mismatches = {
            "missing": [
                key for key in model_state_dict if key not in self.tensors and not key.endswith(_BATCH_NORM_COUNTER)
            ],
            "unexpected": [key for key in unexpected_keys if not _TRAINING_ONLY_KEY.match(key)],
            "of a different shape": [
                f"{key} is {actual_shape}, not {expected_shape}"
                for key, (actual_shape, expected_shape) in shapes.items()
                if actual_shape != expected_shape
            ],
        }
        return [
            f"{len(keys)} {mismatch_type} ({join_truncated(keys, _MAX_LISTED_KEYS)})"
            for mismatch_type, keys in mismatches.items()
            if keys
        ]

    def load_into_model(self, model: Any, error_prefix: str) -> list[str]:
        """Load the tensors into `model` and return notices for the user. Raise `UsageError` on any mismatch."""
        if mismatches := self.list_mismatches(model):
            raise UsageError(
                f"{error_prefix}. Of its weights, {'; '.join(mismatches)}. "
                "Check the model name and --size; for a modified architecture, build it in a file and pass py:FILE:NAME"
            )
        state_dict = model.state_dict()  # includes `_metadata`, from which some layers read their state dict version
        state_dict.update(self.tensors)
        unexpected_keys = model.load_state_dict(state_dict, strict=False).unexpected_keys
        return self._describe_selection([*(self.prefix + key for key in unexpected_keys), *self.other_tensors])

    def _describe_selection(self, unused_keys: list[str]) -> list[str]:
        """Return notices that name the loaded part of the checkpoint and every other part that holds tensors."""
        other_keys = [key for key, value in self.checkpoint.list_other_values().items() if torch.is_tensor(value)]
        unused_keys = [key for key in unused_keys + other_keys if key not in self.stored_normalization]
        location = ".".join(map(str, (*self.checkpoint.state_keys, self.prefix))).strip(".")
        notices = [f"The weights are those under {location!r} in the checkpoint."] if location else []
        if unused_keys:
            notices.append(f"Tensors of the checkpoint that are not used: {_summarize_keys(unused_keys)}.")
        if self.stored_normalization:
            values = ", ".join(f"{key} = {format_values(value)}" for key, value in self.stored_normalization.items())
            notices.append(f"The checkpoint stores {values}. The only normalisation applied is the preprocessing's.")
        return notices


def _update_legacy_key(key: str) -> str:
    for pattern, replacement in _LEGACY_KEY_PATTERNS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _find_input_statistics(values: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return the `values` that are named as a mean or standard deviation, with one number or one for each channel."""
    statistics = {}
    for key, value in values.items():
        if get_statistic_name(key) and not any(map(_TRAINING_ONLY_KEY.match, key.split("."))):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # skip a value that is not numeric
                statistics[key] = torch.as_tensor(value).flatten().tolist()
    return {key: numbers for key, numbers in statistics.items() if len(numbers) in CHANNEL_COUNTS}


def _summarize_keys(keys: list[str]) -> str:
    """List `keys`, with one entry for those that share their first component."""
    groups = defaultdict(list)
    for key in keys:
        groups[key.partition(".")[0]].append(key)
    return ", ".join(
        ", ".join(group) if len(group) <= _MAX_LISTED_KEYS else f"{name}.* ({len(group)} tensors)"
        for name, group in groups.items()
    )


def _find_model_prefix(checkpoint_tensors: Mapping[str, Any], keys: Collection[str]) -> str:
    """Return the prefix under which most of `keys` occur. Raise `UsageError` if several models match equally."""
    prefixes = {""} | {
        key[: dot.end()] for key in checkpoint_tensors for dot in re.finditer(r"\.", key) if key[dot.end() :] in keys
    }
    match_counts = {prefix: sum(prefix + key in checkpoint_tensors for key in keys) for prefix in sorted(prefixes)}
    max_count = max(match_counts.values())
    best_prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    if len(best_prefixes) > 1 and 2 * max_count > len(keys):
        best_prefixes = [prefix for prefix in best_prefixes if not _TRAINING_ONLY_KEY.match(prefix)] or best_prefixes
        if len(best_prefixes) > 1:
            raise UsageError(
                "the checkpoint contains several models, under "
                f"{join_truncated(list(map(repr, best_prefixes)), _MAX_LISTED_KEYS)}; save the state_dict() of the "
                "model to audit"
            )
    return best_prefixes[0]
