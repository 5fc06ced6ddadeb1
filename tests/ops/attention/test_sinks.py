"""Sinks, in every kernel. A sink must count once, however the keys of its row are split."""

import math

import pytest
import torch

from infini import ops
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.support import assert_close, cases, smoke
from tests.support.attention import Problem, rows_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn

pytestmark = pytest.mark.usefixtures("two_threads")


def kernel_for(target, problem):
    rows = max(queries for queries, _ in problem.lengths) * problem.heads[0] // problem.heads[1]
    if target.level == "amx" and problem.dtype == BF16 and rows > 15:
        return "AttendOnTiles"
    if target.platform == "cpu":
        return "AttendInFloats"
    if target.level not in ("sm80", "sm90"):
        return "GeneralAttention"
    if problem.dtype == FP32:
        return "GeneralAttention" if problem.fp8 or problem.dim % 4 else "Float32Attention"
    has_few_causal_queries = problem.causal and problem.lengths[0][0] > 1
    if rows <= 16 and not (target.level == "sm90" and has_few_causal_queries):
        return "DecodeAttention"
    if target.level == "sm80":
        return "MmaPrefillAttention"
    if problem.fp8:
        return "HopperFloat8PrefillAttention"
    is_scored = problem.softcap or problem.alibi or problem.scale == 0
    return "HopperScoredPrefillAttention" if is_scored else "HopperPrefillAttention"


def assert_ran(kernels, target, problem):
    assert [name.partition("/")[2] for name in kernels] == [kernel_for(target, problem)]


# No kernel splits 16 keys. One long sequence is split by the CPU, and by a GPU's general and decode
# kernels, whose merge has a variant for a lone sequence and for each number of parts.
FEW_QUERIES = [
    smoke(Problem(((1, 16),), sink_dtype=FP32)),
    Problem(((1, 16), (1, 0)), BF16, sink_dtype=BF16, page=16),
    Problem(((2, 9),), FP32, sink_dtype=torch.float64, causal=True),
    Problem(((1, 100),), sink_dtype=FP16),
    Problem(((1, 700),), FP32, sink_dtype=FP32),
    Problem(((1, 2100),), BF16, dim=128, sink_dtype=BF16, page=16),
    Problem(((3, 1500), (3, 2), (3, 0)), sink_dtype=FP32, causal=True, softcap=2.0, alibi="head"),
    Problem(((1, 1500), (1, 7)), BF16, sink_dtype=FP32, fp8=E4M3, scale=-0.2),
]
RAGGED = Problem(((70, 70), (1, 33), (9, 0), (140, 130)), sink_dtype=FP32, causal=True)
MANY_QUERIES = [
    smoke(RAGGED.but(dtype=BF16, sink_dtype=BF16, window=(20, 0), page=16)),
    RAGGED.but(dtype=FP32, dim=130, heads=(3, 1)),
    RAGGED.but(dim=128, softcap=2.0, alibi="sequence"),
    RAGGED.but(dtype=BF16, dim=256, heads=(2, 2), scale=0.0),
    RAGGED.but(dim=192, value_dim=128, heads=(3, 1)),
    RAGGED.but(fp8=E4M3),
    Problem(((20, 700),), FP32, sink_dtype=FP32),
]


@pytest.mark.parametrize("problem", FEW_QUERIES, ids=str)
def test_few_queries(target, problem):
    arguments = kvcache.arguments_of(target, problem)
    assert_ran(kvcache.run_and_check(target, arguments, problem.expected), target, problem)


@pytest.mark.parametrize("problem", MANY_QUERIES, ids=str)
def test_many_queries(target, problem):
    assert_ran(varlen.run_and_check(target, problem), target, problem)


@pytest.mark.slots(8)
@cases("options", [{}, {"softmax_scale": 3.0, "softcap": 0.25}])
@cases("dtype", [FP32, BF16])
@cases("queries", [1, 70])
@cases(
    "pairs, sink, out, lse",
    [
        (1, 0.0, 10, math.log(3)),
        (1, math.log(2), 7.5, math.log(4)),
        (600, math.log(1200), 7.5, math.log(2400)),
        (1, -math.inf, 15, math.log(2)),
        (1, -200.0, 15, math.log(2)),
        (1, 200.0, 0, 200),
        (1, math.nan, math.nan, math.nan),
        (0, -3.0, 0, -3),
        (0, -math.inf, 0, math.inf),
    ],
)
def test_by_hand(target, pairs, sink, out, lse, queries, dtype, options):
    """`q = 0`, and the values are `pairs` times 10 and 20."""
    v = target.input(rows_of([10, 20] * pairs, 8, dtype))
    q = target.input(torch.zeros(queries, 1, 8, dtype=dtype))
    offsets = [target.input([0, len(x)]) for x in (q, v)]
    results = {
        "out": target.output(q.shape, dtype),
        "softmax_lse": target.output((1, queries), FP32),
    }
    options = options | {"sinks": target.input([sink]), "return_attn_probs": True}
    target.run(
        ops.flash_attn_varlen_func,
        q,
        v,
        v,
        *offsets,
        None,
        None,
        queries,
        len(v),
        **options,
        **results,
    )
    assert_close(results["out"], torch.full(q.shape, float(out)), terms=2 * pairs)
    assert_close(results["softmax_lse"], torch.full((1, queries), float(lse)), scale=1)


def test_appended_keys(target):
    caches = [kvcache.one_head(target, [[10, math.nan]]) for _ in "kv"]
    q, new, out = (kvcache.one_head(target, [[value]]) for value in (0, 20, 9))
    options = {"cache_seqlens": 1, "sinks": target.input([0.0]), "out": out}
    target.run(ops.flash_attn_with_kvcache, q, *caches, new, new, **options)
    assert_close(out.flatten(), [10.0] * 8)


@cases("queries", [3, 70])
def test_rows_that_are_done_again_for_a_hidden_nan_keep_their_sinks(target, queries):
    problem = Problem(((queries, 90),), BF16, sink_dtype=FP32, causal=True)
    arguments = varlen.arguments_of(target, problem) | problem.options(target)
    arguments["v"][-1] = math.nan
    target.run(ops.flash_attn_varlen_func, **arguments)
    assert arguments["out"][-1].isnan().all()
    problem.expected[0].map(lambda x: x[:-1]).check(arguments["out"][:-1])
