"""Attention."""

from collections.abc import Sequence

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.functional._outputs import broadcast, compute, compute_many, shape_of


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`softmax(scale * query @ key.T + attn_mask) @ value`, as in `torch.nn.functional`."""
    q, k, v = shape_of(query), shape_of(key), shape_of(value)
    return compute(
        "scaled_dot_product_attention",
        query,
        broadcast(q[:-2], k[:-2], v[:-2]) + q[-2:-1] + v[-1:],
        *(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa),
    )


def _out_dtype(q: Array, given: DType) -> DType:
    is_fp8 = "float8" in str(getattr(q, "dtype", ""))
    return "bfloat16" if given is None and is_fp8 else given


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_scale: Array | None = None,
    sinks: Array | None = None,
    seqused_k: Array | None = None,
    out_dtype: DType = None,
) -> Array:
    """Attention over packed sequences, as in FlashAttention. The scales are for fp8 operands.

    `sinks` is one more score for each head's rows, and `seqused_k` each sequence's number of keys.
    fp8 queries give bf16 unless `out_dtype` is fp16.

    Returns `out`, or with `return_attn_probs` also the `[H, Tq]` log-sum-exp and an empty array.
    """
    shape, out_dtype = shape_of(q), _out_dtype(q, out_dtype)
    out, lse, empty = compute_many(
        "flash_attn_varlen_func",
        q,
        [
            (shape[:-1] + shape_of(v)[-1:], out_dtype),
            (shape[1:2] + shape[:1], "float32") if return_attn_probs else None,
            ((0,), out_dtype) if return_attn_probs else None,
        ],
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes, block_table),
        *(max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, list(window_size)),
        *(softcap, deterministic, return_attn_probs),
        after=(k_scale, v_scale, q_scale, sinks, seqused_k),
    )
    return (out, lse, empty) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Array | int | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_scale: Array | None = None,
    sinks: Array | None = None,
    out_dtype: DType = None,
) -> Array:
    """Appends `k` and `v` to the caches, if given, and attends to them, as in FlashAttention.

    The keywords are those of `flash_attn_varlen_func`.

    Returns `out`, or with `return_softmax_lse` also the `[B, H, Lq]` log-sum-exp.
    """
    shape, out_dtype = shape_of(q), _out_dtype(q, out_dtype)
    new_tokens: tuple[Array | None, ...] = (k, v, rotary_cos, rotary_sin)
    rotary_options: tuple[bool, ...] = (rotary_interleaved,)
    if k is None and v is None and rotary_cos is None and rotary_sin is None:
        # These overloads tell autograd and compilers that the caches stay as they are.
        new_tokens = rotary_options = ()
    out, lse = compute_many(
        "flash_attn_with_kvcache",
        q,
        [
            (shape[:-1] + shape_of(v_cache)[-1:], out_dtype),
            (shape[:1] + shape[2:3] + shape[1:2], "float32") if return_softmax_lse else None,
        ],
        *(q, k_cache, v_cache, *new_tokens, cache_seqlens, cache_batch_idx),
        *(cache_leftpad, block_table, alibi_slopes, softmax_scale, causal, list(window_size)),
        *(softcap, *rotary_options, num_splits, return_softmax_lse),
        after=(k_scale, v_scale, q_scale, sinks),
    )
    if k is not None:
        framework_of("flash_attn_with_kvcache", k_cache).changed(k_cache, v_cache)
    return (out, lse) if return_softmax_lse else out


def flash_mla_with_kvcache(
    q: Array,
    kv_cache: Array,
    block_table: Array,
    cache_seqlens: Array,
    head_dim_v: int,
    *,
    softmax_scale: float,
    causal: bool = False,
    kv_cache_dtype: str = "auto",
    scale: Array | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    """Latent attention, as in FlashMLA. Returns `out` and the `[B, H, Lq]` log-sum-exp.

    `softmax_scale` is the model's, which the shapes do not tell. `scale` is an fp8 cache's.
    """
    shape = shape_of(q)
    out, lse = compute_many(
        "flash_mla_with_kvcache",
        q,
        [
            ((*shape[:-1], max(head_dim_v, 0)), None),
            (shape[:1] + shape[2:3] + shape[1:2], "float32"),
        ],
        *(q, kv_cache, block_table, cache_seqlens, sinks, scale),
        *(head_dim_v, softmax_scale, causal, kv_cache_dtype),
    )
    return out, lse


def merge_attn_states(
    prefix_output: Array, prefix_lse: Array, suffix_output: Array, suffix_lse: Array
) -> tuple[Array, Array]:
    """Joins attention over two parts of the keys, as in vLLM. Returns `out` and its log-sum-exp."""
    out, lse = compute_many(
        "merge_attn_states",
        prefix_output,
        [(shape_of(prefix_output), None), (shape_of(prefix_lse), "float32")],
        *(prefix_output, prefix_lse, suffix_output, suffix_lse),
    )
    return out, lse
