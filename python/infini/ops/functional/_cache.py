"""Rotary embeddings, and the writes and reads of a cache."""

from collections.abc import Sequence

from infini.ops._frameworks import Array, DType
from infini.ops.functional._outputs import change, compute, shape_of


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    mrope_section: Sequence[int] = (),
    mrope_interleaved: bool = False,
) -> tuple[Array, Array | None]:
    """Rotates `query` and `key` in place, as in vLLM, and returns them.

    With their weights, heads are RMS-normalized first. `mrope_section` takes `[3, T]` positions.
    """
    change(
        "rotary_embedding",
        [query, key],
        *(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse),
        *(q_weight, k_weight, eps, weight_bias, mrope_section, mrope_interleaved),
    )
    return query, key


def reshape_and_cache(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str = "auto",
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> None:
    """Writes `[T, G, D]` keys and values to `[N, G, D/x, P, x]` and `[N, G, D, P]`, as in vLLM."""
    caches = [key_cache, value_cache]
    change(
        "reshape_and_cache",
        caches,
        *(key, value, *caches, slot_mapping, kv_cache_dtype, k_scale, v_scale),
    )


def reshape_and_cache_flash(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str = "auto",
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> None:
    """Writes `[T, G, D]` keys and values to `[N, P, G, D]` caches, as in vLLM."""
    caches = [key_cache, value_cache]
    change(
        "reshape_and_cache_flash",
        caches,
        *(key, value, slot_mapping, k_scale, v_scale, kv_cache_dtype, *caches),
    )


def rotary_embedding_and_cache(
    positions: Array,
    query: Array,
    key: Array,
    value: Array,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str = "auto",
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    mrope_section: Sequence[int] = (),
    mrope_interleaved: bool = False,
) -> tuple[Array, Array]:
    """`rotary_embedding`, then `reshape_and_cache_flash`. Returns `query` and `key`."""
    change(
        "rotary_embedding_and_cache",
        [query, key, key_cache, value_cache],
        *(positions, query, key, value, head_size, cos_sin_cache, is_neox),
        *(slot_mapping, k_scale, v_scale, kv_cache_dtype, key_cache, value_cache),
        *(q_weight, k_weight, eps, weight_bias, mrope_section, mrope_interleaved),
    )
    return query, key


def concat_and_cache_mla(
    kv_c: Array,
    k_pe: Array | None,
    kv_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str = "auto",
    scale: Array | None = None,
) -> None:
    """Writes `[T, C]` and `[T, R]` side by side to a `[N, P, C + R]` cache, as in vLLM."""
    arguments = kv_c, k_pe, slot_mapping, scale, kv_cache_dtype, kv_cache
    change("concat_and_cache_mla", [kv_cache], *arguments)


def gather_mla_cache(
    kv_cache: Array,
    slots: Array,
    kv_cache_dtype: str = "auto",
    scale: Array | None = None,
    *,
    out_dtype: DType = None,
) -> Array:
    """The `[T, C + R]` tokens in these slots. An fp8 cache gives bf16, or else `out_dtype`."""
    if out_dtype is None and kv_cache_dtype != "auto":
        out_dtype = "bfloat16"
    shape = shape_of(slots) + shape_of(kv_cache)[-1:]
    arguments = kv_cache, slots, scale, kv_cache_dtype
    return compute("gather_mla_cache", kv_cache, shape, *arguments, dtype=out_dtype)
