"""Rotary embeddings and cache writes."""

from infini.ops._frameworks import Array
from infini.ops.functional._outputs import change


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> tuple[Array, Array | None]:
    """Rotates `query` and `key` in place, as in vLLM, and returns them."""
    change(
        "rotary_embedding",
        [query, key],
        *(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse),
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
) -> tuple[Array, Array]:
    """`rotary_embedding`, then `reshape_and_cache_flash`. Returns `query` and `key`."""
    change(
        "rotary_embedding_and_cache",
        [query, key, key_cache, value_cache],
        *(positions, query, key, value, head_size, cos_sin_cache, is_neox),
        *(slot_mapping, k_scale, v_scale, kv_cache_dtype, key_cache, value_cache),
    )
    return query, key
