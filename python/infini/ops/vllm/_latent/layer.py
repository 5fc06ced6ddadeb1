"""The layer around latent attention, whose rotary embedding becomes one kernel.

vLLM's rotates slices and assigns them back, which compiles to copies of the queries.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)
from vllm.utils.torch_utils import direct_register_custom_op

from infini import ops
from infini.ops.vllm import _dense, _report

# Classes that inherit one of these differ only in their table of cosines and sines.
_PLAIN_ROTATIONS = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)


def _rotate_ends(
    positions: Tensor,
    queries: Tensor,
    latents: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Rotates the end of each head of `queries`, and of each row of `latents`.

    It takes whole tensors, since Inductor copies a slice that is to be changed.
    """
    size = cos_sin_cache.shape[1]
    query = queries.unflatten(1, (-1, head_size))[..., -size:]
    ops.rotary_embedding(positions, query, latents[:, -size:], size, cos_sin_cache, is_neox)


direct_register_custom_op(
    "infini_rotate_ends", _rotate_ends, ["queries", "latents"], lambda *_: None
)


class Layer(MultiHeadLatentAttentionWrapper):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # DeepSeek has a class of its own for this projection, which `_dense.py` does not reach.
        if hasattr(self.fused_qkv_a_proj, "quant_method"):
            _dense.take_over(self.fused_qkv_a_proj)

        rotary = self.rotary_emb
        self._rotates_in_place = (
            not self.is_sparse
            and getattr(type(rotary), "forward_native", None) in _PLAIN_ROTATIONS
            and rotary.rotary_dim == self.qk_rope_head_dim
        )
        if self._rotates_in_place:
            _report.ours("rotary embedding")

    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None
    ) -> Any:
        if not self._rotates_in_place:
            return super().forward(positions, hidden_states, llama_4_scaling)

        if rank := self.q_lora_rank:
            latents = self.fused_qkv_a_proj(hidden_states)[0]
            queries = self.q_b_proj(self.q_a_layernorm(latents[:, :rank]))[0]
        else:
            latents = self.kv_a_proj_with_mqa(hidden_states)[0]
            queries = self.q_proj(hidden_states)[0]
        angles = self.rotary_emb.cos_sin_cache, self.rotary_emb.is_neox_style
        torch.ops.vllm.infini_rotate_ends(positions, queries, latents, self.qk_head_dim, *angles)

        query = queries.view(-1, self.num_heads, self.qk_head_dim)
        if llama_4_scaling is not None:
            query *= llama_4_scaling
        rotated = self.qk_rope_head_dim
        attended = self.mla_attn(
            query,
            self.kv_a_layernorm(latents[:, rank or 0 : -rotated]),
            latents[:, None, -rotated:],
            output_shape=(queries.shape[0], self.num_heads * self.v_head_dim),
        )
        return self.o_proj(attended)[0]
