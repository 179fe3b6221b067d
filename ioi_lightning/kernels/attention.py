"""Multi-head scaled dot-product attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_MATERIALIZED_LOGITS = 2**25


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the attention output (B, queries, heads * head size).

    Args:
        query: (B, queries, heads, head size).
        key: (B, keys, heads, head size).
        value: (B, keys, heads, head size).
        bias: Added to the logits (B, heads, queries, keys), with broadcasting.
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    logit_count = query.shape[:3].numel() * key.shape[2]
    # torch's fused CPU kernel does not use bfloat16 instructions, so explicit products are faster for small inputs.
    if value.is_cpu and value.dtype == torch.bfloat16 and logit_count <= _MAX_MATERIALIZED_LOGITS:
        attended = _compute_unfused_attention(query, key, value, bias)
    else:
        attended = F.scaled_dot_product_attention(query, key, value, bias)
    return attended.transpose(1, 2).flatten(2)


def _compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    flat_query = query.to(value.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
    flat_key = key.to(value.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
    logits = torch.baddbmm(value.new_zeros(()), flat_query, flat_key.mT, beta=0, alpha=query.shape[-1] ** -0.5)
    logits = logits.unflatten(0, query.shape[:2])
    if bias is not None:
        logits = logits + bias.to(value.dtype)
    return logits.softmax(-1) @ value
