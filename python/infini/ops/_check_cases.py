"""One call of each native operator that is not a mere forward, for `python -m infini.ops check`."""

import torch

Arguments = tuple[object, ...]

TOKENS, HEADS, KV_HEADS, HEAD_DIM, WIDTH = 5, 4, 2, 64, 328
PAGES, PAGE_SIZE = 6, 16


def calls(dtype: torch.dtype) -> dict[str, Arguments]:
    """Arguments on the CPU. Tensors may be shared, so a caller copies them before a call."""
    generator = torch.Generator().manual_seed(0)

    def rand(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def out(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.full(shape, 77, dtype=dtype)

    def ints(*values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32)

    f32, i32 = torch.float32, torch.int32
    x, padded, y = rand(TOKENS, WIDTH), rand(TOKENS, WIDTH + 3)[:, 1:-2], out(TOKENS, WIDTH)
    weight, bias, product = rand(48, WIDTH) / 16, rand(48), out(TOKENS, 48)
    q, k, v = (rand(TOKENS, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    positions, angles = ints(0, 1, 2, 9, 3), rand(12, HEAD_DIM, dtype=f32)
    slots, one = ints(3, 17, -1, 40, 95), torch.ones(1)
    caches = [rand(PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM) for _ in "kv"]
    chunked = rand(PAGES, KV_HEADS, 8, PAGE_SIZE, 8), rand(PAGES, KV_HEADS, HEAD_DIM, PAGE_SIZE)
    keys, values = rand(40, KV_HEADS, HEAD_DIM), rand(40, KV_HEADS, HEAD_DIM)
    table, steps = ints([4, 0, 2], [1, 5, 3]), [t[:2, None] for t in (q, k, v)]
    gates, choices = rand(TOKENS, 16), ints([0, 2], [1, 2], [3, 0], [2, 1], [2, 3])
    chosen = out(TOKENS, 2, dtype=f32), out(TOKENS, 2, dtype=i32), out(TOKENS, 2, dtype=i32)
    ids, top_k, top_p = out(TOKENS, dtype=i32), ints(20), torch.tensor([0.9])
    heads_first = [t.transpose(0, 1)[None] for t in (q, keys, values, out(*q.shape))]
    int8 = (x * 20).to(torch.int8), (weight * 320).to(torch.int8).T

    return {
        "add": (x, padded, -1.5, y),
        "mul": (padded, x[0], y),
        "relu": (padded, y),
        "silu": (x, y),
        "sigmoid": (x, y),
        "gelu": (x, "tanh", y),
        "silu_and_mul": (x, out(TOKENS, WIDTH // 2)),
        "copy": (x.T, False, out(WIDTH, TOKENS)),
        "cast": (padded, out(TOKENS, WIDTH, dtype=torch.float16 if dtype == f32 else f32)),
        "fill": (x, 2.5, y),
        "cat": ([x, padded], 1, out(TOKENS, 2 * WIDTH)),
        "embedding": (weight, slots.abs() % 48, y),
        "linear": (x, weight, bias, product),
        "linear_silu_and_mul": (x, weight, bias, out(TOKENS, 24)),
        "matmul": (rand(3, 70, WIDTH), weight.T.contiguous(), out(3, 70, 48)),
        "gemm": (padded, weight, 0.5, -2.0, 0, 1, rand(TOKENS, 48)),
        "cutlass_scaled_mm": (*int8, one / 20, one / 320, None, "float16", product.half()),
        "rms_norm": (padded, rand(WIDTH), 1e-5, y),
        "fused_add_rms_norm": (x, padded, rand(WIDTH), 1e-5),
        "softmax": (x, 0, None, y),
        "scaled_softmax_infinilm": (padded, 0.7, y),
        "causal_softmax_infinilm": (x, y),
        "argmax": (x, 1, False, ids.long()),
        "rotary_embedding": (positions, q, k, HEAD_DIM, angles, True),
        "reshape_and_cache": (k, v, *chunked, slots, "auto", one, one),
        "reshape_and_cache_flash": (k, v, slots, one, one, "auto", *caches),
        "rotary_embedding_and_cache": (
            *(positions, q, k, v, HEAD_DIM, angles, False),
            *(slots, None, None, "auto", *caches),
        ),
        "scaled_dot_product_attention": (
            *heads_first[:3],
            None,
            0.0,
            True,
            None,
            True,
            heads_first[3],
        ),
        "flash_attn_varlen_func": (
            *(q, keys, values, ints(0, 2, 5), ints(0, 23, 40), 3, 23),
            *(0.0, None, True, out(*q.shape)),
        ),
        "flash_attn_with_kvcache": (
            *(steps[0], *caches, *steps[1:], None, None, ints(33, 15), None, None, table),
            *(None, None, True, [-1, -1], 0.0, True, 0, False, out(*steps[0].shape), None),
        ),
        "apply_repetition_penalties": (x, padded > 0, x > 1, one.expand(TOKENS) * 1.5, positions),
        "top_k_top_p_sample_infinilm": (x * 3, top_k, top_p, 11, 0, ids),
        "top_k_top_p_sampling_from_logits": (
            x * 3,
            top_k,
            top_p,
            None,
            "joint",
            True,
            False,
            11,
            0,
            ids,
        ),
        "topk_softmax": (gates, None, None, True, *chosen),
        "topk_sigmoid": (gates, None, None, True, 2.5, *chosen),
        "grouped_topk": (gates, rand(16, dtype=f32), 4, 2, 2, True, 2.5, 1, *chosen[:2]),
        "moe_sum": (rand(TOKENS, 2, WIDTH), y),
        "moe_align_block_size": (choices, None, 4, 4, *(out(n, dtype=i32) for n in (22, 6, 1))),
    }
