import math

import torch

from infini.ops._records import (
    TOKENS,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    poisoned,
)
from infini.ops._records.attention.reference import attend
from infini.ops._records.sample import HEAD_DIM, HEADS, KV_HEADS


class ScaledDotProductAttention(Record):
    def sample(self, make: Make) -> Arguments:
        def by_head(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.transpose(0, 1)[None]

        return {
            "query": by_head(make.values(TOKENS, HEADS, HEAD_DIM)),
            "key": by_head(make.values(40, KV_HEADS, HEAD_DIM)),
            "value": by_head(make.values(40, KV_HEADS, HEAD_DIM)),
            "is_causal": True,
            "enable_gqa": True,
            "out": by_head(make.out(TOKENS, HEADS, HEAD_DIM)),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, batch = draw.float_dtype(), draw.shape(0, 2, 4)
        queries, keys, kv_heads = draw.size(129), draw.size(256), draw.size(2, 1)
        group, dim = draw.size(3, 1), draw.one_of(64, draw.size(129))
        rows, value_dim = (*batch, kv_heads * group, queries), draw.one_of(dim, 24)
        mask_shape = (*draw.broadcasting_to(rows[:-1]), draw.one_of(queries, 1), keys)
        masks = torch.rand(mask_shape) > 0.5, draw.values(mask_shape, dtype, [-math.inf])
        mask = draw.one_of(None, *masks)
        return {
            "query": draw.values((*rows, dim), dtype),
            "key": draw.values((*batch, kv_heads, keys, dim), dtype),
            "value": draw.values((*batch, kv_heads, keys, value_dim), dtype),
            "attn_mask": mask,
            "is_causal": mask is None and draw.flag(),
            "scale": draw.one_of(None, -0.1),
            "enable_gqa": group > 1,
            "out": poisoned((*rows, value_dim), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        scores = a.query.shape[-2], a.key.shape[-2]
        bias = torch.full(scores, -math.inf if a.is_causal else 0).triu(1).double()
        if (mask := a.attn_mask) is not None:
            bias = bias + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
        attend(a.query, a.key, a.value, scale=a.scale, bias=bias).check(r.out)

    def cost(self, a: Values) -> Cost:
        queries, keys = a.query.shape[-2], a.key.shape[-2]
        scores: float = queries * keys
        if a.is_causal:
            rising = min(queries, keys)  # Query `i` sees `i + 1` keys, as long as there are more.
            scores = rising * (rising + 1) / 2 + (queries - rising) * keys
        elif a.attn_mask is not None and a.attn_mask.dtype == torch.bool:
            scores *= a.attn_mask.float().mean().item()
        width = a.query.shape[-1] + a.value.shape[-1]
        return super().cost(a)._replace(flops=2 * math.prod(a.out.shape[:-2]) * scores * width)
