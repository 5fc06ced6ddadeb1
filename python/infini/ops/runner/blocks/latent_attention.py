"""Multi-head latent attention (MLA): a token caches one short vector, from which `kv_b_proj`
makes the key and value of every head.

A decode step absorbs that projection into the queries and the results, and attends over the cache
as it is. A prompt has too many queries for that, so it expands the keys and values, a part of the
cache at a time.

A rank holds some heads, and the whole cache with the projections that fill it.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from infini import ops
from infini.ops._limits import MAX_HEAD_DIM
from infini.ops.runner.blocks.linear import Linear
from infini.ops.runner.blocks.norm import RmsNorm
from infini.ops.runner.blocks.rope import Rope
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import PAGE_SIZE, Capacity, State, StateArray
from infini.ops.runner.blocks.step import Buffers, Decode, Prefill, Step
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Array, Layout, upload
from infini.ops.runner.devices.ranks import Share

_LATENT_EPS = 1e-6  # Whatever `rms_norm_eps` says.


class LatentHeads(NamedTuple):
    num_heads: int
    query_rank: int  # 0 if the queries are projected in one step.
    kv_rank: int
    nope_dim: int  # The part of a head of Q and K that is not rotated.
    rope_dim: int
    value_dim: int

    @staticmethod
    def parse(config: Settings) -> LatentHeads:
        num_heads, rope_dim = config.count("num_attention_heads"), config.count("qk_rope_head_dim")
        config.require(num_key_value_heads=num_heads)
        if rope_dim % 2 or rope_dim >= MAX_HEAD_DIM:
            raise config.error("qk_rope_head_dim", f"even and below {MAX_HEAD_DIM}")
        room = MAX_HEAD_DIM - rope_dim
        return LatentHeads(
            num_heads,
            query_rank=config.count("q_lora_rank") if config.has("q_lora_rank") else 0,
            kv_rank=config.count("kv_lora_rank", maximum=room),
            nope_dim=config.count("qk_nope_head_dim", maximum=room),
            rope_dim=rope_dim,
            value_dim=config.count("v_head_dim", maximum=MAX_HEAD_DIM),
        )

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def cached_dim(self) -> int:
        return self.kv_rank + self.rope_dim


class _Activations:
    def __init__(self, buffers: Buffers, heads: LatentHeads) -> None:
        self.latents = buffers.new(heads.query_rank + heads.cached_dim)
        self.query_latent = self.latents[:, : heads.query_rank]
        self.kv_latent = self.latents[:, heads.query_rank : -heads.rope_dim]
        self.key_rope = self.latents[:, -heads.rope_dim :]

        self.queries = buffers.new(heads.num_heads * heads.key_dim)
        self.query = self.queries.reshape(buffers.tokens, heads.num_heads, -1)
        self.query_nope = self.query[..., : heads.nope_dim]
        self.query_rope = self.query[..., heads.nope_dim :]
        self.attended = buffers.new(heads.num_heads * heads.value_dim)
        self.attended_heads = self.attended.reshape(buffers.tokens, heads.num_heads, -1)


class _Absorbed:
    """A decode step's queries and results, in the space of the cached vectors."""

    def __init__(self, buffers: Buffers, heads: LatentHeads) -> None:
        shape = buffers.tokens, 1, heads.num_heads
        self.query = buffers.arrays.zeros((*shape, heads.cached_dim), buffers.dtype)
        self.attended = buffers.arrays.zeros((*shape, heads.kv_rank), buffers.dtype)


class _Expanded:
    """Room for the keys and values of `size` cached tokens, and for attending to them."""

    def __init__(self, buffers: Buffers, heads: LatentHeads) -> None:
        zeros, dtype, tokens = buffers.arrays.zeros, buffers.dtype, buffers.tokens
        self.size = size = max(tokens, buffers.arrays.prefill_chunk)
        self.cached = zeros((size, heads.cached_dim), dtype)
        self.nope_and_value = zeros(
            (size, heads.num_heads, heads.nope_dim + heads.value_dim), dtype
        )
        self.key = zeros((size, heads.num_heads, heads.key_dim), dtype)
        self.attended = zeros((tokens, heads.num_heads, heads.value_dim), dtype)
        self.lse, self.total_lse = (zeros((heads.num_heads, tokens), "float32") for _ in range(2))
        self.places_in_a_page = upload(buffers.arrays, range(PAGE_SIZE), "int32")


class LatentAttention:
    def __init__(self, scope: Scope, heads: LatentHeads, rope: Rope) -> None:
        config, ranks = scope.config, scope.ranks
        ranks.require_one_each(heads.num_heads, "heads")
        hidden, bias = Share.all(config.count("hidden_size")), config.flag("attention_bias")

        def by_head(size: int) -> Share:
            return ranks.share(heads.num_heads, unit=size)

        self._ranks, self._rope = ranks, rope
        self._heads = heads._replace(num_heads=by_head(1).size)
        self._scale = heads.key_dim**-0.5 * rope.score_factor
        self._is_neox = not config.flag("rope_interleave")

        latents = {"kv_a_proj_with_mqa": Share.all(heads.cached_dim)}
        self._query_norm = None
        if heads.query_rank:
            query_latent = Share.all(heads.query_rank)
            latents = {"q_a_proj": query_latent} | latents
            self._query_norm = RmsNorm(scope / "q_a_layernorm", heads.query_rank, eps=_LATENT_EPS)
            self._query = Linear(scope, query_latent, {"q_b_proj": by_head(heads.key_dim)})
        else:
            self._query = Linear(scope, hidden, {"q_proj": by_head(heads.key_dim)})
        self._latents = Linear(scope, hidden, latents, bias=bias)
        self._kv_norm = RmsNorm(scope / "kv_a_layernorm", heads.kv_rank, eps=_LATENT_EPS)
        expanded = {"kv_b_proj": by_head(heads.nope_dim + heads.value_dim)}
        self._expand = Linear(scope, Share.all(heads.kv_rank), expanded, as_floats=True)
        self._output = Linear(scope, by_head(heads.value_dim), {"o_proj": hidden}, bias=bias)
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        return [StateArray(Layout((capacity.pages, PAGE_SIZE, self._heads.cached_dim), dtype))]

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        x = buffers.shared(_Activations, self._heads)
        (cache,), (cos_sin,) = state[self], state[self._rope]

        self._latents.forward(buffers.hidden, x.latents)
        if self._query_norm:
            self._query_norm.forward(x.query_latent, x.query_latent)
        self._query.forward(x.query_latent if self._query_norm else buffers.hidden, x.queries)
        self._kv_norm.forward(x.kv_latent, x.kv_latent)
        ops.rotary_embedding(
            step.positions, x.query_rope, x.key_rope, self._heads.rope_dim, cos_sin, self._is_neox
        )
        ops.concat_and_cache_mla(x.kv_latent, x.key_rope, step.slots, None, "auto", cache)
        if isinstance(step, Decode):
            self._decode(step, buffers, x, cache)
        elif isinstance(step, Prefill):
            self._prefill(step, buffers, x, cache)
        self._output.forward(x.attended, buffers.hidden)
        self._ranks.sum(buffers.hidden)

    @cached_property
    def _absorbed_weights(self) -> tuple[Array, Array]:
        """`[heads, nope_dim, kv_rank]` for the queries, and `[heads, kv_rank, value_dim]`."""
        heads, (matrix,) = self._heads, self._expand.weight.matrices
        by_head = matrix.array.reshape(heads.num_heads, -1, heads.kv_rank)
        return by_head[:, : heads.nope_dim], by_head[:, heads.nope_dim :].swapaxes(1, 2)

    def _decode(self, step: Decode, buffers: Buffers, x: _Activations, cache: Array) -> None:
        absorbed, rank = buffers.shared(_Absorbed, self._heads), self._heads.kv_rank
        key_weight, value_weight = self._absorbed_weights
        _multiply_by_head(x.query_nope, key_weight, absorbed.query[:, 0, :, :rank])
        ops.copy(x.query_rope, False, absorbed.query[:, 0, :, rank:])
        ops.flash_mla_with_kvcache(
            absorbed.query,
            cache,
            step.block_table,
            step.lengths,
            head_dim_v=rank,
            softmax_scale=self._scale,
            causal=True,
            kv_cache_dtype="auto",
            out=absorbed.attended,
        )
        _multiply_by_head(absorbed.attended[:, 0], value_weight, x.attended_heads)

    def _prefill(self, step: Prefill, buffers: Buffers, x: _Activations, cache: Array) -> None:
        part = buffers.shared(_Expanded, self._heads)
        pages = step.block_table[0, : -(-step.length // PAGE_SIZE), None]
        slots = buffers.arrays.zeros((len(pages), PAGE_SIZE), "int32")
        ops.add(part.places_in_a_page, pages, PAGE_SIZE, slots)

        # The last part holds the whole chunk, so only it needs the causal mask.
        for end in range(step.length, 0, -part.size):
            is_last = end == step.length
            key, value = self._gather(cache, slots.reshape(-1)[max(end - part.size, 0) : end], part)
            ops.flash_attn_varlen_func(
                x.query,
                key,
                value,
                step.query_offsets,
                upload(buffers.arrays, [0, len(key)], "int32"),
                max_seqlen_q=buffers.tokens,
                max_seqlen_k=len(key),
                softmax_scale=self._scale,
                causal=is_last,
                return_attn_probs=True,
                out=x.attended_heads if is_last else part.attended,
                softmax_lse=part.total_lse if is_last else part.lse,
            )
            if not is_last:
                total = x.attended_heads, part.total_lse
                ops.merge_attn_states(part.attended, part.lse, *total, *total)

    def _gather(self, cache: Array, slots: Array, part: _Expanded) -> tuple[Array, Array]:
        """The keys and values of those slots."""
        count, rank, nope_dim = len(slots), self._heads.kv_rank, self._heads.nope_dim
        cached, expanded, key = part.cached[:count], part.nope_and_value[:count], part.key[:count]
        ops.gather_mla_cache(cache, slots, None, "auto", cached)
        self._expand.forward(cached[:, :rank], expanded.reshape(count, -1))
        ops.copy(expanded[..., :nope_dim], False, key[..., :nope_dim])
        ops.copy(cached[:, None, rank:], False, key[..., nope_dim:])
        return key, expanded[..., nope_dim:]


def _multiply_by_head(input: Array, weights: Array, out: Array) -> None:
    """`input` and `out` are `[tokens, heads, size]`."""
    ops.matmul(input.swapaxes(0, 1), weights, out.swapaxes(0, 1))
