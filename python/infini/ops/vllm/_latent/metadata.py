"""What the latent layers of one step share: which sequences attend in which way, and where.

The sequences at the front of a batch have few queries each, and attend over the cache as it is.
The rest are prompts, for which keys and values are expanded: those of their own tokens, and then
those that they have in the cache already, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    get_mla_dims,
)
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import AttentionSpec

Counts = npt.NDArray[np.integer]

# At DeepSeek's sizes, expanding a key costs as much arithmetic as it saves for 170 queries.
_MAX_ABSORBED_QUERIES = 128


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_offsets: torch.Tensor | None  # None if each sequence has `max_queries` rows.
    max_queries: int


class Span(NamedTuple):
    """Consecutive prompts, and some keys of each."""

    rows: slice  # Of the prompts' queries.
    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    max_queries: int
    max_keys: int


class CachedChunk(NamedTuple):
    span: Span
    slots: torch.Tensor


class Prompts(NamedTuple):
    own_tokens: Span
    cached_chunks: list[CachedChunk]


def _chunk_size(config: VllmConfig) -> int:
    """The most cached tokens that can be expanded in the memory that vLLM's profile sets aside."""
    dims = get_mla_dims(config.model_config)
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    tokens = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
    projected = heads * (dims.qk_nope_head_dim + dims.v_head_dim)  # All that it counts.
    keys = heads * (dims.qk_nope_head_dim + dims.qk_rope_head_dim)
    gathered = dims.kv_lora_rank + dims.qk_rope_head_dim
    return max(int(tokens * projected // (projected + keys + gathered)), 1)


class Builder(AttentionMetadataBuilder):
    # Decodes refer only to the model runner's own tensors, which stay in place for a graph.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_MAX_ABSORBED_QUERIES, supports_spec_as_decode=True)
        self._chunk_size = _chunk_size(vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata:
        step = common_attn_metadata
        decodes, prompts, decode_tokens, _ = split_decodes_and_prefills(
            step, decode_threshold=self.reorder_batch_threshold
        )
        return MLACommonMetadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            num_prefills=prompts,
            decode=self._decodes(step, decodes, decode_tokens) if decodes else None,
            prefill=self._prompts(step, first=decodes) if prompts else None,
        )

    @staticmethod
    def _decodes(step: CommonAttentionMetadata, count: int, tokens: int) -> Decodes:
        lengths = np.diff(step.query_start_loc_cpu[: count + 1].numpy())
        longest = int(lengths.max())
        # The sequences that pad a graph's batch are empty, but have their rows at the end.
        is_uniform = tokens == count * longest and (np.trim_zeros(lengths, "b") == longest).all()
        return Decodes(
            block_table=step.block_table_tensor[:count],
            seq_lens=step.seq_lens[:count],
            dcp_tot_seq_lens=None,
            query_offsets=None if is_uniform else step.query_start_loc[: count + 1],
            max_queries=longest,
        )

    def _prompts(self, step: CommonAttentionMetadata, first: int) -> Prompts:
        queries = step.query_start_loc_cpu[first : step.num_reqs + 1].numpy()
        queries = queries - queries[0]
        # The bound is exact for a prompt, since only drafts can be taken back.
        cached = step.seq_lens_cpu_upper_bound[first : step.num_reqs].numpy() - np.diff(queries)
        chunks = self._cached_chunks(queries, cached, step.block_table_tensor[first:])
        return Prompts(self._span(queries, queries), list(chunks))

    def _cached_chunks(
        self, queries: Counts, cached: Counts, block_table: torch.Tensor
    ) -> Iterator[CachedChunk]:
        """Lays the prompts' cached tokens end to end, and cuts them into chunks."""
        keys = np.pad(cached.cumsum(), (1, 0))
        if keys[-1] == 0:
            return
        slots = self._slots(keys, block_table)
        for start in range(0, len(slots), self._chunk_size):
            end = min(start + self._chunk_size, len(slots))
            prompts = slice(keys.searchsorted(start, "right") - 1, keys.searchsorted(end) + 1)
            span = self._span(queries[prompts], keys[prompts].clip(start, end))
            yield CachedChunk(span, slots[start:end])

    def _slots(self, keys: Counts, block_table: torch.Tensor) -> torch.Tensor:
        page_size: int = self.kv_cache_spec.block_size
        offsets: torch.Tensor = async_tensor_h2d(keys, self.device)
        tokens = torch.arange(int(keys[-1]), device=self.device)
        prompt = torch.searchsorted(offsets, tokens, right=True) - 1
        position = tokens - offsets[prompt]
        return block_table[prompt, position // page_size].long() * page_size + position % page_size

    def _span(self, queries: Counts, keys: Counts) -> Span:
        """Both are running totals, which need not start from 0."""
        offsets = np.array([queries - queries[0], keys - keys[0]], np.int32)
        max_queries, max_keys = np.diff(offsets).max(axis=1).tolist()
        query_offsets, key_offsets = async_tensor_h2d(offsets, self.device)
        rows = slice(int(queries[0]), int(queries[-1]))
        return Span(rows, query_offsets, key_offsets, max_queries, max_keys)
