"""What replaces the `forward` of a module that has children. Each can be compiled.

One that declines, by returning `None`, does so before it has called a child. One that calls its
children does so as the stock code does, and never writes to what they return.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _attention, _direct, _experts, _rope, _stock
from infini.ops.transformers._operands import DTYPES, are_supported


def _may_skip_children(module: Any, input: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and are_supported(input)
        and _stock.has_plain_children(module, input.dtype)
    )


def mlp_forward(self: Any, x: Tensor) -> Tensor | None:
    return _direct.mlp(self, x) if _may_skip_children(self, x) else None


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor | None:
    if not _experts.can_run(self, hidden_states):
        return None
    return _experts.run(self, hidden_states, top_k_index, top_k_weights)


def _routes_plainly(mlp: Any) -> bool:
    """Of an MLP with plain children. A dense one has no routing to get in the way."""
    stock = _stock.CLASSES[type(mlp)]
    if "experts" not in stock.children:
        return True
    jitters = "jitter_noise" in stock.names and mlp.training and mlp.jitter_noise > 0
    experts = mlp._modules["experts"]
    return not jitters and _experts.is_stock(experts)


def sparse_mlp_forward(self: Any, input: Tensor) -> Tensor | None:
    is_plain = _may_skip_children(self, input) and _routes_plainly(self)
    return _direct.sparse_mlp(self, input) if is_plain else None


def _rotate(
    attention: Any, query: Tensor, key: Tensor, angles: Any, rope: _rope.Table | None
) -> tuple[Tensor, Tensor]:
    """Rotates `[batch, tokens, heads, dim]` into new tensors, `[batch, heads, tokens, dim]`."""
    if rope is None or not are_supported(query, key, rope.cos_sin):
        apply = _stock.CLASSES[type(attention)].source.apply_rotary_pos_emb
        query, key = apply(query.transpose(1, 2), key.transpose(1, 2), *angles)
        return query, key
    query, key = query.clone(), key.clone()
    TORCH.run("rotary_embedding", rope.rows, query, key, attention.head_dim, rope.cos_sin, True)
    return query.transpose(1, 2), key.transpose(1, 2)


def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    *args: Any,
    is_causal: bool | None = None,
    output_attentions: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None] | None:
    # "eager" always returns its weights, which a hook or the caller may read.
    if args or _attention.mask_style(self, options) != "sdpa":
        return None
    # The stock code would answer `output_attentions` with nothing.
    if not (are_supported(hidden_states) or output_attentions):
        return None
    mask, cache = attention_mask, past_key_values
    rope = _rope.table_for(self, position_embeddings, hidden_states)
    if rope is not None and not output_attentions and _may_skip_children(self, hidden_states):
        return _direct.attention(self, hidden_states, rope, mask, cache, is_causal), None

    tokens, children = hidden_states.shape[:-1], _stock.CLASSES[type(self)].children
    by_head = (*tokens, -1, self.head_dim)
    query = self.q_proj(hidden_states).view(*by_head)
    query = self.q_norm(query) if "q_norm" in children else query
    key = self.k_proj(hidden_states).view(*by_head)
    key = self.k_norm(key) if "k_norm" in children else key
    value = self.v_proj(hidden_states).view(*by_head).transpose(1, 2)
    query, key = _rotate(self, query, key, position_embeddings, rope)
    if cache is not None:
        key, value = cache.update(key, value, self.layer_idx)
    if not output_attentions and are_supported(query, key, value):
        causal = _attention.needs_causal_flag(self, is_causal, mask, tokens[1])
        out = _attention.attend(query, key, value, mask, causal, self.scaling)
        return self.o_proj(out.flatten(2)), None
    out, weights = _attention.attention(
        self,
        query,
        key,
        value,
        mask,
        scaling=self.scaling,
        is_causal=is_causal,
        output_attentions=bool(output_attentions),
    )
    return self.o_proj(out.reshape(*tokens, -1)), weights


def _understands_mask(attention: Any, mask: Tensor | None, options: Mapping[str, Any]) -> bool:
    style = _attention.mask_style(attention, options)
    if style == "eager":  # It adds any mask to the scores, and without one it is not causal.
        return mask is not None and mask.dtype in DTYPES
    return style == "sdpa"


def layer_forward(
    self: Any,
    hidden_states: Tensor,
    *args: Any,
    attention_mask: Tensor | None = None,
    position_embeddings: Any = None,
    past_key_values: Any = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Tensor | None:
    rope = _rope.table_for(self, position_embeddings, hidden_states)
    if (
        args
        or rope is None
        or not _may_skip_children(self, hidden_states)
        or not _understands_mask(self._modules["self_attn"], attention_mask, options)
        or not _routes_plainly(_direct.mlp_of(self))
    ):
        return None
    return _direct.decoder_layer(
        self, hidden_states, rope, attention_mask, past_key_values, is_causal
    )


def layer_with_sinks_forward(self: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    """gpt-oss has no "sdpa", and "eager" returns its weights. This layer says it drops them."""
    attention = self._modules.get("self_attn")
    if not _stock.is_plain(attention, "attention with sinks", hidden_states.dtype):
        return None
    if _attention.implementation_of(attention) != "eager":
        return None
    return type(self).forward(self, hidden_states, *args, **options, needs_weights=False)
