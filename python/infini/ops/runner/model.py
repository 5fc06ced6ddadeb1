"""The forward pass of the Llama family. Every arithmetic step is one of our operators."""

from dataclasses import dataclass

from infini import ops
from infini.ops.runner.arrays import Array, Arrays
from infini.ops.runner.ranks import Ranks
from infini.ops.runner.rope import cos_sin_table
from infini.ops.runner.weights import Weights

PAGE_SIZE = 64


@dataclass(frozen=True)
class Step:
    """The `T` tokens of one pass."""

    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T], where each token's key and value go in the cache.
    block_table: Array  # [sequences, pages]


@dataclass(frozen=True)
class Decode(Step):
    """One new token for each sequence."""

    lengths: Array  # [T], the new token included.


@dataclass(frozen=True)
class Prefill(Step):
    """A chunk of one prompt."""

    query_offsets: Array  # 0 and T.
    key_offsets: Array  # 0 and `length`.
    length: int  # This chunk included.


class Activations:
    """The buffers of a pass over `tokens` tokens, with every view of them made once."""

    def __init__(self, weights: Weights, arrays: Arrays, tokens: int) -> None:
        def buffer(width: int) -> Array:
            return arrays.zeros((tokens, width), weights.dtype)

        heads, kv_heads, head_dim = weights.num_heads, weights.num_kv_heads, weights.config.head_dim
        self.tokens = tokens
        self.residual = buffer(weights.config.hidden_size)
        self.hidden = buffer(weights.config.hidden_size)
        self.qkv = buffer((heads + 2 * kv_heads) * head_dim)
        self.attended = buffer(heads * head_dim)
        self.gated = buffer(weights.intermediate_size)

        by_head = self.qkv.reshape(tokens, -1, head_dim)
        self.query = by_head[:, :heads]
        self.key = by_head[:, heads : heads + kv_heads]
        self.value = by_head[:, heads + kv_heads :]
        self.attended_heads = self.attended.reshape(tokens, heads, head_dim)
        # Decode attention takes [sequences, 1, heads, head_dim].
        self.decode_query = self.query[:, None]
        self.decode_attended = self.attended_heads[:, None]
        self.embedded = self.residual[:, weights.columns]
        self.head_input = self.hidden[:, weights.columns]


class Model:
    """Weights, and a paged KV cache of `pages` pages for sequences of up to `positions` tokens."""

    def __init__(
        self, weights: Weights, arrays: Arrays, ranks: Ranks, pages: int, positions: int
    ) -> None:
        config = weights.config
        self._weights = weights
        self._ranks = ranks
        self._cos_sin = arrays.zeros((positions, config.head_dim), "float32")
        arrays.write(self._cos_sin, cos_sin_table(config.rope_frequencies, positions))
        page = (PAGE_SIZE, weights.num_kv_heads, config.head_dim)
        cache = arrays.zeros((config.num_layers, 2, pages, *page), weights.dtype)
        self._caches = [(layer[0], layer[1]) for layer in cache]

    def forward(self, step: Step, x: Activations, logits: Array | None) -> None:
        """Adds the step's tokens to the cache, and writes `[n, vocab]` logits for the last `n`."""
        weights, eps, ranks = self._weights, self._weights.config.eps, self._ranks

        if ranks.size > 1:
            ops.fill(x.residual, 0, x.residual)
        ops.embedding(weights.embedding, step.tokens, x.embedded)
        ranks.sum(x.residual)

        for index, layer in enumerate(weights.layers):
            if index == 0:
                ops.rms_norm(x.residual, layer.attention_norm, eps, x.hidden)
            else:
                ops.fused_add_rms_norm(x.hidden, x.residual, layer.attention_norm, eps)
            ops.linear(x.hidden, layer.qkv, layer.qkv_bias, x.qkv)
            if layer.query_norm is not None:
                ops.rms_norm(x.query, layer.query_norm, eps, x.query)
                ops.rms_norm(x.key, layer.key_norm, eps, x.key)
            self._attend(step, x, index)
            ops.linear(x.attended, layer.output, layer.output_bias, x.hidden)
            ranks.sum(x.hidden)

            ops.fused_add_rms_norm(x.hidden, x.residual, layer.mlp_norm, eps)
            ops.linear_silu_and_mul(x.hidden, layer.gate_up, layer.gate_up_bias, x.gated)
            ops.linear(x.gated, layer.down, layer.down_bias, x.hidden)
            ranks.sum(x.hidden)

        if logits is not None:
            ops.fused_add_rms_norm(x.hidden, x.residual, weights.final_norm, eps)
            ops.linear(x.head_input[-len(logits) :], weights.head, None, logits)
            ranks.sum(logits)

    def _attend(self, step: Step, x: Activations, layer: int) -> None:
        config = self._weights.config
        keys, values = self._caches[layer]
        window = (config.windows[layer], -1)
        ops.rotary_embedding_and_cache(
            step.positions,
            x.query,
            x.key,
            x.value,
            config.head_dim,
            self._cos_sin,
            is_neox=True,
            slot_mapping=step.slots,
            kv_cache_dtype="auto",
            key_cache=keys,
            value_cache=values,
        )
        if isinstance(step, Decode):
            ops.flash_attn_with_kvcache(
                x.decode_query,
                keys,
                values,
                cache_seqlens=step.lengths,
                block_table=step.block_table,
                causal=True,
                window_size=window,
                softcap=0.0,
                rotary_interleaved=False,
                num_splits=0,
                return_softmax_lse=False,
                out=x.decode_attended,
            )
        elif isinstance(step, Prefill):
            ops.flash_attn_varlen_func(
                x.query,
                keys,
                values,
                step.query_offsets,
                step.key_offsets,
                block_table=step.block_table,
                max_seqlen_q=x.tokens,
                max_seqlen_k=step.length,
                dropout_p=0.0,
                causal=True,
                window_size=window,
                softcap=0.0,
                deterministic=False,
                return_attn_probs=False,
                out=x.attended_heads,
            )
