"""Causal attention with grouped heads, over a paged KV cache.

A rank holds some KV heads with their query heads: the rows of Q, K and V that make them, and the
columns of the output projection that consume them.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from infini import ops
from infini.ops._limits import MAX_HEAD_DIM
from infini.ops.runner.blocks.config import layer_types
from infini.ops.runner.blocks.linear import Linear
from infini.ops.runner.blocks.norm import RmsNorm
from infini.ops.runner.blocks.rope import Rope
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import PAGE_SIZE, Capacity, State, StateArray
from infini.ops.runner.blocks.step import Buffers, Decode, Prefill, Step
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Array, Layout
from infini.ops.runner.devices.ranks import Share


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @staticmethod
    def parse(config: Settings) -> Heads:
        num_heads = config.count("num_attention_heads")
        num_kv_heads = config.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error("num_key_value_heads", f"a divisor of the {num_heads} heads")
        head_dim = config.count("head_dim", config.count("hidden_size") // num_heads)
        if head_dim % 2 or head_dim > MAX_HEAD_DIM:
            raise config.error(
                "head_dim", f"even and at most {MAX_HEAD_DIM} (it comes to {head_dim})"
            )
        return Heads(num_heads, num_kv_heads, head_dim)


def sliding_windows(
    config: Settings, *, enabled: bool, first_layer: int = 0, period: int | None = None
) -> list[int | None]:
    """Each layer's window, by `layer_types`. Without those it is `sliding_window` in all but the
    last layer of every `period`, or if there is none, from `first_layer` on."""
    window = config.count("sliding_window") if enabled and config.has("sliding_window") else None
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    kinds = layer_types(config, known, period=period or 1)
    if period is None and not config.has("layer_types"):
        return [window if layer >= first_layer else None for layer in range(len(kinds))]
    return [window if kind == "sliding_attention" else None for kind in kinds]


def common_window(config: Settings, *, enabled: bool) -> int | None:
    """The window of a family whose layers are all alike."""
    window = sliding_windows(config.without("layer_types"), enabled=enabled)[0]
    if set(sliding_windows(config, enabled=enabled)) != {window}:
        raise config.error("layer_types", "absent, since every layer has the sliding_window")
    return window


class _Activations:
    """Two buffers, with every view of them made once."""

    def __init__(self, buffers: Buffers, sizes: tuple[Heads, bool]) -> None:
        (num_heads, num_kv_heads, head_dim), has_gate = sizes
        first_key = 2 * num_heads if has_gate else num_heads
        self.qkv = buffers.new((first_key + 2 * num_kv_heads) * head_dim)
        self.attended = buffers.new(num_heads * head_dim)

        by_head = self.qkv.reshape(buffers.tokens, -1, head_dim)
        self.query = by_head[:, : first_key : 2 if has_gate else 1]
        self.gate = by_head[:, 1:first_key:2] if has_gate else None
        self.key = by_head[:, first_key : first_key + num_kv_heads]
        self.value = by_head[:, first_key + num_kv_heads :]
        self.attended_heads = self.attended.reshape(buffers.tokens, num_heads, head_dim)
        # Decode attention takes [sequences, 1, heads, head_dim].
        self.decode_query = self.query[:, None]
        self.decode_attended = self.attended_heads[:, None]


class Attention:
    """With a `window`, a token sees that many keys, its own included. The default `scale` of
    the scores is `1 / sqrt(head_dim)`. With `sinks`, each head has a learned score whose value is
    zero. With `output_gate`, each head of Q is followed by as many gates, whose sigmoids multiply
    its result."""

    def __init__(
        self,
        scope: Scope,
        heads: Heads,
        rope: Rope,
        *,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        sinks: bool = False,
        output_gate: bool = False,
    ) -> None:
        scope.config.require(
            is_causal=True,
            attention_chunk_size=None,
            attn_logit_softcapping=None,
            dual_chunk_attention_config=None,
        )
        num_heads, num_kv_heads, head_dim = heads
        ranks = scope.ranks
        ranks.require_one_each(num_kv_heads, "KV heads")
        hidden = Share.all(scope.config.count("hidden_size"))
        group = num_heads // num_kv_heads
        query = ranks.share(num_kv_heads, unit=group * head_dim)
        query_and_gate = ranks.share(num_kv_heads, unit=2 * group * head_dim)
        kv = ranks.share(num_kv_heads, unit=head_dim)

        self._ranks, self._rope, self._scale, self._has_gate = ranks, rope, scale, output_gate
        self._heads = Heads(query.size // head_dim, kv.size // head_dim, head_dim)
        self._window_size = (-1 if window is None else window - 1, -1)
        projections = {
            "q_proj": query_and_gate if output_gate else query,
            "k_proj": kv,
            "v_proj": kv,
        }
        self._qkv = Linear(scope, hidden, projections, bias=qkv_bias)
        self._query_norm = RmsNorm(scope / "q_norm", head_dim) if qk_norm else None
        self._key_norm = RmsNorm(scope / "k_norm", head_dim) if qk_norm else None
        self._output = Linear(scope, query, {"o_proj": hidden}, bias=output_bias)
        self._sinks = None
        if sinks:
            piece = scope.piece("sinks", ranks.share(num_kv_heads, unit=group))
            self._sinks = scope.weights.declare([piece], "float32")
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """The keys and the values."""
        shape = capacity.pages, PAGE_SIZE, self._heads.num_kv_heads, self._heads.head_dim
        return [StateArray(Layout(shape, dtype))] * 2

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        x = buffers.shared(_Activations, (self._heads, self._has_gate))
        keys, values = state[self]
        (cos_sin,) = state[self._rope]

        self._qkv.forward(buffers.hidden, x.qkv)
        ops.rotary_embedding_and_cache(
            step.positions,
            x.query,
            x.key,
            x.value,
            self._heads.head_dim,
            cos_sin,
            is_neox=True,
            slot_mapping=step.slots,
            kv_cache_dtype="auto",
            key_cache=keys,
            value_cache=values,
            **self._norms,
        )
        if isinstance(step, Decode):
            self._decode(step, x, keys, values)
        elif isinstance(step, Prefill):
            self._prefill(step, x, keys, values)
        if self._has_gate:
            ops.sigmoid(x.gate, x.gate)
            ops.mul(x.attended_heads, x.gate, x.attended_heads)
        self._output.forward(x.attended, buffers.hidden)
        self._ranks.sum(buffers.hidden)

    @cached_property
    def _norms(self) -> dict[str, Any]:
        """The rotary operator's arguments for the norms of Q and K."""
        if not (self._query_norm and self._key_norm):
            return {}
        query, key = self._query_norm, self._key_norm
        weights = {"q_weight": query.weight.array, "k_weight": key.weight.array}
        return weights | {"eps": query.eps, "weight_bias": query.weight_bias}

    def _decode(self, step: Decode, x: _Activations, keys: Array, values: Array) -> None:
        ops.flash_attn_with_kvcache(
            x.decode_query,
            keys,
            values,
            cache_seqlens=step.lengths,
            block_table=step.block_table,
            softmax_scale=self._scale,
            causal=True,
            window_size=self._window_size,
            softcap=0.0,
            rotary_interleaved=False,
            num_splits=0,
            return_softmax_lse=False,
            out=x.decode_attended,
            sinks=self._sinks and self._sinks.array,
        )

    def _prefill(self, step: Prefill, x: _Activations, keys: Array, values: Array) -> None:
        ops.flash_attn_varlen_func(
            x.query,
            keys,
            values,
            step.query_offsets,
            step.key_offsets,
            block_table=step.block_table,
            max_seqlen_q=len(x.query),
            max_seqlen_k=step.length,
            dropout_p=0.0,
            softmax_scale=self._scale,
            causal=True,
            window_size=self._window_size,
            softcap=0.0,
            deterministic=False,
            return_attn_probs=False,
            out=x.attended_heads,
            sinks=self._sinks and self._sinks.array,
        )
