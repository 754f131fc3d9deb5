"""Rules that open attention, which torch runs as one call, so that its inner operators get addresses."""

from collections.abc import Iterator

import torch

import optap
from optap.tracing import OperatorRule


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """``scaled_dot_product_attention``, of which only the matmuls, the softmax and dropout have addresses."""
    with optap.untraced():
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        key = key.mT
        # Scaled first, or half precision would overflow where the fused kernel does not.
        query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = query @ key
    with optap.untraced():
        dtype = scores.dtype
        scores = scores.to(torch.promote_types(dtype, torch.float32))
        if is_causal:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
            scores = scores.where(visible, -torch.inf)
        if attn_mask is not None:
            scores = (
                scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
            )
        # torch gives zeros, not NaN, for a query that may see nothing.
        all_masked = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(all_masked, 0)
    weights = scores.softmax(-1)
    with optap.untraced():
        weights = weights.masked_fill(all_masked, 0).to(dtype)
    if dropout_p:
        weights = torch.nn.functional.dropout(weights, dropout_p)
    return weights @ value


def rules() -> Iterator[OperatorRule]:
    """``nn.MultiheadAttention`` is always open, and fused attention where a selector asks."""
    yield OperatorRule("multi_head_attention_forward", open="always")
    yield OperatorRule(
        "scaled_dot_product_attention", open="on_request", trace=_attention, inputs={"query": 0, "key": 1}
    )
