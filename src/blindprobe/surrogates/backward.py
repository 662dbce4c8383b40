"""Modify a surrogate's backward pass so that its gradients transfer better. The forward pass is unchanged."""

from typing import Any

import timm.layers
import torch

# Factor applied to the gradient of each residual branch (Wu et al. 2020, Skip connections matter).
_RESIDUAL_GRADIENT_DECAY = 0.6
# Attributes of timm's blocks that hold the last layer of a residual branch. That layer is the identity in eval mode.
_DROP_PATH_ATTRIBUTES = ("drop_path", "drop_path1", "drop_path2")


def patch_timm_backward(module: Any) -> None:
    """Skip attention gradients, decay residual gradients and smooth ReLU gradients in `module`, in place."""
    for submodule in list(module.modules()):
        if isinstance(submodule, timm.layers.Attention):
            # Attention weights are specific to a model, so skip their gradient (Wei et al. 2022, Pay no attention).
            submodule.q_norm, submodule.k_norm = _StopGradient(submodule.q_norm), _StopGradient(submodule.k_norm)
            submodule.fused_attn = False  # the fused kernel would still compute the gradient of the attention weights
        for name in _DROP_PATH_ATTRIBUTES:
            if hasattr(submodule, name):
                setattr(submodule, name, _GradientDecay())
        for name, child in submodule.named_children():
            if type(child) is torch.nn.ReLU:
                setattr(submodule, name, _SmoothBackwardRelu())


def patch_encoder_backward(layers: Any) -> None:
    """Skip attention gradients and decay residual gradients in the CLIP or SigLIP `layers` of transformers."""
    for layer in layers:
        attention = layer.self_attn
        attention.q_proj, attention.k_proj = _StopGradient(attention.q_proj), _StopGradient(attention.k_proj)
        attention.out_proj, layer.mlp = _GradientDecay(attention.out_proj), _GradientDecay(layer.mlp)


class _StopGradient(torch.nn.Sequential):  # type: ignore[misc]
    def forward(self, inputs: Any) -> Any:
        return super().forward(inputs.detach())


class _GradientDecay(torch.nn.Sequential):  # type: ignore[misc]
    def forward(self, inputs: Any) -> Any:
        outputs = super().forward(inputs)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: _RESIDUAL_GRADIENT_DECAY * gradient)
        return outputs


class _SmoothBackwardRelu(torch.nn.Module):  # type: ignore[misc]
    """A ReLU with SiLU's derivative, so that slightly negative inputs keep a gradient (Wang et al. 2023, BPA)."""

    def forward(self, inputs: Any) -> Any:
        return _ReluWithSiluGradient.apply(inputs)


class _ReluWithSiluGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Any) -> Any:
        context.save_for_backward(inputs)
        return inputs.relu()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return torch.ops.aten.silu_backward(gradient, *context.saved_tensors)
