"""The attention backend for latent caches.

vLLM's `MLAAttention` divides a batch between the two forms of attention, and for decodes multiplies
the queries and results by `kv_b_proj`. The attention itself and the cache are ours.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonMetadata
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention.backend import AttentionLayer, MLAAttentionImpl

from infini import ops
from infini.ops._limits import MAX_HEAD_DIM
from infini.ops.vllm import _attention
from infini.ops.vllm._latent.metadata import Builder, Decodes, Prompts, Span


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = _attention.Backend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = _attention.Backend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return "INFINI_MLA"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_combination(cls, *arguments: Any) -> str | None:
        if asked := get_current_vllm_config().attention_config.mla_prefill_backend:
            return f"{asked.name} was asked for"
        return _attention.Backend.supports_combination(*arguments)


class Impl(MLAAttentionImpl):
    supports_pcp = False
    supports_dcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: ColumnParallelLinear,
        **constant_in_mla: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj
        self._rank, self._nope_dim, self._value_dim = kv_lora_rank, qk_nope_head_dim, v_head_dim
        self._fp8_dtype = _attention.FP8_DTYPES.get(kv_cache_dtype)
        self._format = kv_cache_dtype if self._fp8_dtype else "auto"

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring how much memory is left for the cache.
            return
        count = len(slot_mapping)
        latent, rotated = kv_c_normed[:count], k_pe[:count, 0]
        ops.concat_and_cache_mla(latent, rotated, slot_mapping, k_scale, self._format, kv_cache)

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        decodes: Decodes = attn_metadata.decode
        cache, scale = self._typed(kv_c_and_k_pe_cache), layer._k_scale
        shape = len(q[0]), self.num_heads
        query, out = q[0].new_empty(*shape, self.head_size), q[0].new_empty(*shape, self._rank)
        ops.cat(list(q), -1, query)

        if decodes.query_offsets is None:
            by_sequence = attn_metadata.num_decodes, decodes.max_queries
            ops.flash_mla_with_kvcache(
                query.unflatten(0, by_sequence),
                cache,
                decodes.block_table,
                decodes.seq_lens,
                scale=scale,
                head_dim_v=self._rank,
                softmax_scale=self.scale,
                causal=True,
                kv_cache_dtype=self._format,
                out=out.unflatten(0, by_sequence),
            )
        else:  # The same kernels, through the operator that takes sequences of different lengths.
            keys = cache.unsqueeze(2)
            ops.flash_attn_varlen_func(
                query,
                keys,
                keys[..., : self._rank],
                decodes.query_offsets,
                block_table=decodes.block_table,
                seqused_k=decodes.seq_lens,
                max_seqlen_q=decodes.max_queries,
                max_seqlen_k=attn_metadata.max_seq_len,
                softmax_scale=self.scale,
                causal=True,
                k_scale=scale,
                v_scale=scale,
                out=out,
            )
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        prompts: Prompts = attn_metadata.prefill
        cache = self._typed(kv_c_and_k_pe_cache)
        out = output.unflatten(1, (self.num_heads, self._value_dim))
        lse = self._new_lse(q) if prompts.cached_chunks else None
        self._attend(prompts.own_tokens, q, kv_c_normed, k_pe, out, lse, causal=True)
        if lse is None:
            return

        for span, slots in prompts.cached_chunks:
            cached = q.new_empty(len(slots), self.head_size)
            ops.gather_mla_cache(cache, slots, k_scale, self._format, cached)
            latent, rotated = cached[:, : self._rank], cached[:, None, self._rank :]
            query, total = q[span.rows], (out[span.rows], lse[:, span.rows])
            part = torch.empty_like(total[0]), self._new_lse(query)
            self._attend(span, query, latent, rotated, *part, causal=False)
            ops.merge_attn_states(*part, *total, *total)

    def _attend(
        self,
        span: Span,
        query: torch.Tensor,
        latent: torch.Tensor,
        rotated: torch.Tensor,
        out: torch.Tensor,
        lse: torch.Tensor | None,
        *,
        causal: bool,
    ) -> None:
        """Expands tokens into the keys and values of every head, and attends to them."""
        expanded = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1))
        key = query.new_empty(len(latent), *query.shape[1:])
        ops.cat([expanded[..., : self._nope_dim], rotated.expand(-1, self.num_heads, -1)], -1, key)
        ops.flash_attn_varlen_func(
            query,
            key,
            expanded[..., self._nope_dim :],
            span.query_offsets,
            span.key_offsets,
            max_seqlen_q=span.max_queries,
            max_seqlen_k=span.max_keys,
            softmax_scale=self.scale,
            causal=causal,
            return_attn_probs=lse is not None,
            out=out,
            softmax_lse=lse,
        )

    def _new_lse(self, query: torch.Tensor) -> torch.Tensor:
        return query.new_empty(self.num_heads, len(query), dtype=torch.float32)

    def _typed(self, cache: torch.Tensor) -> torch.Tensor:
        """vLLM views any fp8 cache as e4m3."""
        return cache.view(self._fp8_dtype) if self._fp8_dtype else cache
