"""A common interface to the networks that serve as surrogates."""

from collections.abc import Sequence
from typing import Any

import timm.data
import timm.layers
import torch
import torch.nn.functional as functional

from blindprobe.attacks.surrogate import Augmentation
from blindprobe.surrogates.backward import patch_timm_backward

_MIN_BFLOAT16_PARAMETERS = 10**7  # smaller convolutional networks are mostly depthwise, and faster in float32
_PADDING_VALUE = 0.5
_MAX_SCALE_WITHOUT_ANTIALIASING = 1.5  # max ratio of the image height to the network's input height


class Backbone(torch.nn.Module):  # type: ignore[misc]
    """Maps one (H, W, C) image in [0, 1] to the features and the logits of each augmented copy."""

    should_use_bfloat16 = False

    def __init__(
        self, input_size: tuple[int, int] | None, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)
    ) -> None:
        super().__init__()
        self.input_size, self._mean, self._std = input_size, mean, std

    def compute_outputs(self, images: Any) -> tuple[Any, Any | None]:
        """Return the features and the logits of normalised (N, C, H, W) `images`. An encoder's logits are None."""
        raise NotImplementedError

    def forward(self, image: Any, augmentations: Sequence[Augmentation], dtype: Any) -> tuple[Any, Any]:
        image_batch = image.permute(2, 0, 1)[None]
        batch = torch.cat([self._apply_augmentation(image_batch, augmentation) for augmentation in augmentations])
        if self.input_size:
            mean, std = (batch.new_tensor(values)[:, None, None] for values in (self._mean, self._std))
            batch = ((batch - mean) / std).to(dtype, memory_format=torch.channels_last)
        features, logits = self.compute_outputs(batch)
        if logits is None:
            logits = 0 * features[:, :1]
        return features.float(), logits.float()

    def _apply_augmentation(self, image_batch: Any, augmentation: Augmentation) -> Any:
        height, width = image_batch.shape[2:]
        sides = (width, width, height, height)
        padding = [int(fraction * side) for fraction, side in zip(augmentation.padding, sides, strict=True)]
        augmented_batch = functional.pad(
            image_batch.flip(3) if augmentation.is_flipped else image_batch, padding, value=_PADDING_VALUE
        )
        size = self.input_size or (height, width)
        return functional.interpolate(
            augmented_batch, size, mode="bilinear", antialias=height > _MAX_SCALE_WITHOUT_ANTIALIASING * size[0]
        )


class ModuleBackbone(Backbone):
    """A module that takes (N, C, H, W) images in [0, 1] at their original size. Its logits also serve as features."""

    def __init__(self, module: Any) -> None:
        super().__init__(None)
        self.network = module

    def compute_outputs(self, images: Any) -> tuple[Any, Any | None]:
        logits = self.network(images)
        return logits, logits


class TimmBackbone(Backbone):
    def __init__(self, module: Any, *, has_classes: bool) -> None:
        config = timm.data.resolve_data_config(pretrained_cfg=module.pretrained_cfg)
        super().__init__(config["input_size"][1:], config["mean"], config["std"])
        self.network, self._has_classes = module, has_classes
        has_attention = any(isinstance(submodule, timm.layers.Attention) for submodule in module.modules())
        self.should_use_bfloat16 = has_attention or count_parameters(module) > _MIN_BFLOAT16_PARAMETERS
        patch_timm_backward(module)
        for submodule in module.modules():
            # Store the weights as channels_last, like the inputs; otherwise each forward pass would copy them.
            if type(submodule) is torch.nn.Conv2d:
                submodule.to(memory_format=torch.channels_last)

    def compute_outputs(self, images: Any) -> tuple[Any, Any | None]:
        feature_maps = self.network.forward_features(images)
        head_output = self.network.forward_head(feature_maps)
        if not self._has_classes:  # the head, if any, is a feature projection
            return head_output, None
        return self.network.forward_head(feature_maps, pre_logits=True), head_output


def count_parameters(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
