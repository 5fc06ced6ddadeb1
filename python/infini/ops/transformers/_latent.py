"""DeepSeek's latent attention for a few queries.

The stock code expands the whole cache into keys and values at every step. Here `kv_b_proj` goes
into the queries and the results instead, and all heads attend to the cached vectors as they are.
"""

from typing import Any

import torch
from torch import Tensor

from infini.ops._limits import MAX_HEAD_DIM
from infini.ops.transformers import _attention, _stock
from infini.ops.transformers._operands import are_supported

# At DeepSeek-V3's sizes, expanding takes less arithmetic from about 170 queries on.
_MOST_QUERIES = 32


def _can_absorb(module: Any, input: Tensor) -> bool:
    expansion = module._modules.get("kv_b_proj")
    return (
        not torch.is_grad_enabled()
        and are_supported(input)
        and input.shape[1] <= _MOST_QUERIES
        and module.kv_lora_rank + module.qk_rope_head_dim <= MAX_HEAD_DIM
        and _stock.is_plain(expansion, "linear", input.dtype)
        and expansion._parameters["weight"] is not None
        and expansion._parameters["bias"] is None
    )


def attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: Tensor | None,
    past_key_values: Any = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None] | None:
    cache, mask = past_key_values, attention_mask
    if cache is None or _attention.mask_style(self, options) != "sdpa":
        return None
    if not _can_absorb(self, hidden_states):
        return None
    batch, length, _ = hidden_states.shape
    plain_dim, rotary_dim, rank = self.qk_nope_head_dim, self.qk_rope_head_dim, self.kv_lora_rank
    if self.q_lora_rank is None:
        query = self.q_proj(hidden_states)
    else:
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
    query = query.view(batch, length, -1, self.qk_head_dim).transpose(1, 2)
    query, rotary_query = query.split([plain_dim, rotary_dim], -1)
    latent, rotary_key = self.kv_a_proj_with_mqa(hidden_states).split([rank, rotary_dim], -1)
    latent, rotary_key = self.kv_a_layernorm(latent)[:, None], rotary_key[:, None]

    source = _stock.CLASSES[type(self)].source
    is_interleaved = self.config.rope_interleave
    rotate = (
        source.apply_rotary_pos_emb_interleave if is_interleaved else source.apply_rotary_pos_emb
    )
    rotary_query, rotary_key = rotate(rotary_query, rotary_key, *position_embeddings)
    latent, rotary_key = cache.update(latent, rotary_key, self.layer_idx)

    by_head = self.kv_b_proj.weight.unflatten(0, (query.shape[1], -1))
    to_keys, to_values = by_head.split([plain_dim, self.v_head_dim], 1)
    query = torch.cat([torch.einsum("bhtd,hdr->bhtr", query, to_keys), rotary_query], -1)
    keys = torch.cat([latent, rotary_key], -1)
    out, _ = _attention.sdpa(
        self, query, keys, keys[..., :rank], mask, scaling=self.scaling, is_causal=is_causal
    )
    return self.o_proj(torch.einsum("bthr,hvr->bthv", out, to_values).flatten(2)), None
