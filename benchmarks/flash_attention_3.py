"""FlashAttention-3 as vLLM calls it, for the attention suites. It needs vLLM."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

# vLLM lets it choose its splits, except in a captured graph, where it allows this many.
_GRAPH_SPLITS = 32
_MOST_CAPTURED_TOKENS = 1024


def _module() -> Any:
    return importlib.import_module("vllm.vllm_flash_attn")


def packed(**options: object) -> Callable[..., object]:
    """A call of `q`, `k` and `v` with these options of its `flash_attn_varlen_func`."""
    return functools.partial(_module().flash_attn_varlen_func, fa_version=3, **options)


def paged(
    q: Tensor, v: Tensor, cu_seqlens_q: Tensor, seqused_k: Tensor, **options: Any
) -> dict[str, Callable[..., object]]:
    """Causal calls on tensors like these. Their plans are made here, as once for all layers."""
    most_queries, most_keys = int(cu_seqlens_q.diff().max()), int(seqused_k.max())
    (tokens, heads, dim), (_, page, kv_heads, value_dim) = q.shape, v.shape
    splits = {"fa3": 0} | ({"fa3 graph": _GRAPH_SPLITS} if tokens <= _MOST_CAPTURED_TOKENS else {})
    calls = {}
    for name, num_splits in splits.items():
        shared = {"cu_seqlens_q": cu_seqlens_q, "causal": True, "num_splits": num_splits}
        plan = _module().get_scheduler_metadata(
            *(len(seqused_k), most_queries, most_keys, heads, kv_heads, dim),
            *(seqused_k, q.dtype, value_dim),
            page_size=page,
            window_size=options.get("window_size", (-1, -1)),
            has_softcap=options.get("softcap", 0) > 0,
            **shared,
        )
        lengths = {"max_seqlen_q": most_queries, "max_seqlen_k": most_keys, "seqused_k": seqused_k}
        calls[name] = packed(scheduler_metadata=plan, **lengths, **shared, **options)
    return calls
