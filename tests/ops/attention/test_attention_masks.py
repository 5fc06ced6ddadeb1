"""A NaN or infinite value reaches the queries that see it, and no others."""

import math

import torch

from infini import ops
from infini.ops._records.attention.reference import attend
from tests.support import FLOATS, cases, smoke
from tests.support.attention import Problem, paged

POISONS = [math.nan, math.inf]


def check(out, clean, sees_poison, poison):
    """`clean` is the result without the poison, and `sees_poison` marks where that goes."""
    sees_poison = sees_poison.expand(out.shape)
    assert 0 < sees_poison.sum() < out.numel()
    out = out.cpu()
    reached = out[sees_poison]
    assert (reached.isnan() if math.isnan(poison) else reached == poison).all()
    clean.check(torch.where(sees_poison, clean.out.to(out.dtype), out))


def check_sdpa(target, dtype, visible, mask, poisoned, poison, dim=64, layout="contiguous"):
    """Poisons every third column of those values of the last KV head. Without a mask, is causal."""
    queries, keys = visible.shape[-2:]
    q = torch.randn(1, 4, queries, dim).to(dtype)
    k, v = (torch.randn(1, 2, keys, dim).to(dtype) for _ in "kv")
    clean = attend(q, k, v, bias=torch.where(visible, 0.0, -math.inf))
    v[0, -1, poisoned, ::3] = poison
    sees_poison = torch.zeros(q.shape, dtype=torch.bool)
    sees_poison[0, 2:, :, ::3] = visible.expand(4, -1, -1)[2:, :, poisoned].any(-1, keepdim=True)

    out = target.output(q.shape, dtype, layout)
    inputs = [target.input(x, layout) for x in (q, k, v)]
    options = None if mask is None else target.input(mask), 0.0, mask is None, None, True
    target.run(ops.scaled_dot_product_attention, *inputs, *options, out)
    check(out, clean, sees_poison, poison)


@cases("poison", POISONS)
@cases("dtype", FLOATS)
@cases("length, dim", [smoke(2, 64), (12, 46), (13, 64), (200, 128)])
def test_causal(target, length, dim, dtype, poison):
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    check_sdpa(target, dtype, visible, None, [length * 2 // 3], poison, dim)


@cases("poison", POISONS)
@cases("dtype", [torch.float32, torch.bfloat16])
@cases("additive, layout", [(False, "contiguous"), (True, "contiguous"), (False, "strided")])
@cases("queries, keys", [(1, 40), (5, 1500), (70, 150)])
def test_tensor_mask(target, queries, keys, additive, layout, dtype, poison):
    visible = torch.rand(4, queries, keys) < 0.5
    # The last head sees only the first of the poisoned keys, and the one before it neither.
    poisoned = [0, keys - 3]
    visible[2:, 0, poisoned] = torch.tensor([[False, False], [True, False]])
    visible[:, 1:2] = False
    mask = torch.where(visible, 0.0, -math.inf).to(dtype) if additive else visible
    check_sdpa(target, dtype, visible, mask, poisoned, poison, layout=layout)


@cases("poison", POISONS)
@cases(
    "problem, key",
    [
        (Problem(((3, 2000),), page=16, causal=True), 1999),
        (Problem(((4, 700),), torch.bfloat16, (8, 4), 128, page=16, window=(600, 0)), 96),
        (Problem(((150, 300),), torch.bfloat16, page=16, window=(20, 10)), 220),
        (Problem(((150, 150),), page=16, causal=True, softcap=5.0, alibi="head"), 149),
        (Problem(((3, 90),), page=16, causal=True, fp8=torch.float8_e5m2), 89),
    ],
)
def test_paged_windows(target, problem, key, poison):
    ((queries, keys),) = problem.lengths
    k_cache, v_cache, table = paged(problem)
    v_cache[table[0, key // problem.page], key % problem.page] = poison
    ahead = key - (torch.arange(queries) + keys - queries)
    left, right = (keys, 0) if problem.causal else problem.window
    sees_poison = ((ahead >= -left) & (ahead <= right))[:, None, None]

    q = problem.tensors[0][0][None]
    out = target.output(q.shape, problem.dtype)
    target.run(
        ops.flash_attn_with_kvcache,
        target.input(q),
        target.inout(k_cache),
        target.inout(v_cache),
        cache_seqlens=target.input(problem.key_lengths()),
        block_table=target.input(table),
        out=out,
        **problem.options(target),
    )
    check(out[0], problem.expected[0], sees_poison, poison)
