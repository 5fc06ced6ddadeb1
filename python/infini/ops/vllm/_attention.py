"""The attention backend: paged, with fp8 caches, sinks, windows, soft caps and ALiBi."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.utils import get_kv_cache_layout

from infini import ops
from infini.ops._limits import MAX_HEAD_DIM

FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclasses.dataclass
class Metadata:
    """A step's batch. A GPU plans from these tensors itself, so nothing is computed for it."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool

    @property
    def is_decode(self) -> bool:
        """Whether row `i` is the one query of sequence `i`. Sequences that pad have no keys."""
        return self.max_query_len == 1 and self.num_actual_tokens == self.seq_lens.shape[0]


class Builder(AttentionMetadataBuilder):
    # A graph holds the `max_query_len` of its capture.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        return Metadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
        )


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.has_cache = attn_type not in _WITHOUT_CACHE
        reach = -1 if sliding_window is None else sliding_window - 1
        # `causal` closes the right side.
        self.sliding_window = (reach, reach)
        self.sinks = sinks
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )

    def _keys_and_values(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if fp8 := FP8_DTYPES.get(self.kv_cache_dtype):
            kv_cache = kv_cache.view(fp8)
        return kv_cache.transpose(1, 2).chunk(2, dim=-1)

    def cache_arguments(
        self, layer: Any, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> tuple[Any, ...]:
        """From `slot_mapping` to `value_cache`, as our cache writes take them."""
        stored = self.kv_cache_dtype if self.kv_cache_dtype in FP8_DTYPES else "auto"
        scales = (layer._k_scale, layer._v_scale)
        return (slot_mapping, *scales, stored, *self._keys_and_values(kv_cache))

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.has_cache:
            arguments = self.cache_arguments(layer, kv_cache, slot_mapping)
            ops.reshape_and_cache_flash(key, value, *arguments)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory.
            return output.zero_()
        tokens = batch.num_actual_tokens
        options: dict[str, Any] = {
            "alibi_slopes": self.alibi_slopes,
            "softmax_scale": self.scale,
            "causal": batch.causal,
            "window_size": self.sliding_window,
            "softcap": self.logits_soft_cap or 0.0,
            "k_scale": layer._k_scale,
            "v_scale": layer._v_scale,
            "sinks": self.sinks,
        }
        keys, values = (
            self._keys_and_values(kv_cache) if self.has_cache else (key[:tokens], value[:tokens])
        )
        if not self.has_cache:
            options |= {"cu_seqlens_k": batch.query_start_loc}
        elif batch.is_decode:
            # Unlike the packed call, this needs no launch for the rows that pad a graph.
            ops.flash_attn_with_kvcache(
                query[:tokens, None],
                keys,
                values,
                cache_seqlens=batch.seq_lens,
                block_table=batch.block_table,
                out=output[:tokens, None],
                **options,
            )
            return output
        else:
            options |= {"seqused_k": batch.seq_lens, "block_table": batch.block_table}
        ops.flash_attn_varlen_func(
            query[:tokens],
            keys,
            values,
            batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            max_seqlen_k=batch.max_seq_len,
            out=output[:tokens],
            **options,
        )
        return output


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes() -> list[Any]:
        return [MultipleOf(16)]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """That of vLLM's FlashAttention backend, which the code that moves caches expects."""
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        # Layer, Block, Head, token (N) and Dimension, from the outermost in memory.
        in_memory = {"NHD": "BLNHD", "HND": "BHLND"}[get_kv_cache_layout()]
        in_shape = "LBHND" if include_num_layers_dimension else "BHND"
        return tuple(in_shape.index(axis) for axis in in_memory if axis in in_shape)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: object
    ) -> str | None:
        config = get_current_vllm_config()
        if config.parallel_config.decode_context_parallel_size > 1:
            return "decode context parallelism"
        if config.model_config.is_diffusion or config.model_config.rswa_window is not None:
            return "a mask of the model's own"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache for {dtype}"
        return None
