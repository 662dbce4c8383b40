"""Scaled dot-product attention, without a key-value cache."""

import torch.nn.functional as functional

from blindprobe.whitebox.onnx_operators.definition import Operator, Tensor, allow_any_value, allow_values


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    *cache_inputs: Tensor,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> Tensor:
    """The inputs have the shape (batch, heads, sequence, head size), or (batch, sequence, heads * head size)."""
    if any(tensor is not None for tensor in cache_inputs):
        raise NotImplementedError("past_key, past_value and nonpad_kv_seqlen must be absent")
    if mask is not None and mask.shape[-1] != key.shape[-2]:  # ONNX pads a shorter mask, and torch broadcasts it
        raise NotImplementedError(f"the last axis of attn_mask must have size {key.shape[-2]}, got {mask.shape[-1]}")
    if mask is not None and is_causal:
        raise NotImplementedError("attn_mask must be absent if is_causal=1")
    has_merged_heads = query.ndim == 3
    if has_merged_heads:
        query = _split_heads(query, q_num_heads)
        key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if mask is not None:
        mask = mask.expand(*query.shape[:3], -1)
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output.transpose(1, 2).flatten(2) if has_merged_heads else output


def _split_heads(tensor: Tensor, head_count: int) -> Tensor:
    return tensor.unflatten(2, (head_count, -1)).transpose(1, 2)


OPERATORS = {
    "Attention": Operator(
        _compute_attention,
        allow_any_value("scale", "q_num_heads", "kv_num_heads") | allow_values("is_causal", 0, 1),
        fixed_attributes={"softcap": 0, "left_window_size": -1, "right_window_size": -1},
        ignored_attributes=("qk_matmul_output_mode", "softmax_precision"),
        optional_output_count=3,
    )
}
