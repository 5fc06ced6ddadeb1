"""fp8 queries with `q_scale`, in both flash operators."""

import math

import pytest
import torch

from infini import ops
from infini.ops import functional
from infini.ops._records.attention.reference import Expected
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.ops.attention.test_seqused_k import with_lengths
from tests.support import assert_close, cases, smoke
from tests.support.attention import Problem, nans, rows_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

FP8 = {"dtype": BF16, "dim": 128, "fp8": E4M3, "q_scale": "head", "causal": True}
DECODE = Problem(((1, 300), (1, 0), (1, 17)), heads=(8, 2), page=16, **FP8)
PREFILL = Problem(((70, 70), (1, 33), (0, 5), (130, 260), (9, 0)), **FP8)
CHANGES = [
    {"q_scale": "tensor", "dtype": FP16},
    *({"page": page} for page in (None, 5, 16, 64)),
    *({"dim": dim} for dim in (46, 64, 96, 256, 512)),
    {"dim": 192, "value_dim": 128},
    {"causal": False, "heads": (3, 3)},
    {"window": (20, 0), "sink_dtype": FP32},
    {"softcap": 1.5, "alibi": "head"},
    {"scale": -0.1},
    {"fp8": E5M2},
    {"layout": "strided"},
]
LARGE = PREFILL.but(lengths=((900, 900), (1, 2000), (130, 3300)), heads=(24, 4), page=16)


def variants(problem):
    changed = dict.fromkeys(problem.but(**changes) for changes in CHANGES)
    return [smoke(problem), *(each for each in changed if each != problem)]


@pytest.mark.parametrize(
    "problem",
    [
        *variants(DECODE),
        DECODE.but(lengths=((1, 2100),)),
        DECODE.but(lengths=((4, 200), (4, 3))),
    ],
    ids=str,
)
def test_few_queries(target, problem):
    kvcache.run_and_check(target, kvcache.arguments_of(target, problem), problem.expected)


@pytest.mark.parametrize(
    "problem", [*variants(PREFILL), pytest.param(LARGE, marks=pytest.mark.cuda)], ids=str
)
def test_many_queries(target, problem):
    varlen.run_and_check(target, problem)


def test_a_padded_batch(target):
    problem = PREFILL.but(page=16)
    arguments = with_lengths(target, problem, padding=3)
    target.run(ops.flash_attn_varlen_func, **arguments)
    Expected.join(problem.expected, torch.cat).check(arguments["out"][:-3])
    assert_close(arguments["out"][-3:], torch.zeros(3, 4, 128))


@cases("queries", [1, 70])
@cases("q_scale, halvings", [(None, [1, 1]), ([2.0], [2, 2]), ([3.0, 0.0], [3, 0])])
def test_by_hand(target, queries, q_scale, halvings):
    """The weights are powers of two, which fp8 holds exactly."""
    q = torch.ones(1, queries, 4, 64).to(E4M3)
    k, v = (rows_of(x, 64, FP32)[None].repeat(1, 1, 2, 1).to(E4M3) for x in ([0, 1], [18, 0]))
    out = target.output(q.shape, FP16)
    options = {"softmax_scale": math.log(2) / 64, "q_scale": q_scale and target.input(q_scale)}
    target.run(ops.flash_attn_with_kvcache, *map(target.input, (q, k, v)), out=out, **options)
    by_head = 18 / (1 + 2.0 ** torch.tensor(halvings).repeat_interleave(2))
    assert_close(out, by_head[:, None].expand(q.shape))


def test_a_nan_reaches_only_the_queries_that_see_it(target):
    problem = PREFILL.but(lengths=((70, 90),))
    arguments = varlen.arguments_of(target, problem) | problem.options(target)
    arguments["v"].view(torch.uint8)[-1] = 0x7F
    target.run(ops.flash_attn_varlen_func, **arguments)
    assert arguments["out"][-1].isnan().all()
    problem.expected[0].map(lambda x: x[:-1]).check(arguments["out"][:-1])


@cases("out_dtype, expected", [(None, BF16), (FP16, FP16)])
def test_the_functional_forms_choose_a_16_bit_result(out_dtype, expected):
    q, offsets = torch.full((2, 1, 8), 3.0).to(E4M3), torch.tensor([0, 2])
    for out in (
        functional.flash_attn_varlen_func(q, q, q, offsets, offsets, 2, 2, out_dtype=out_dtype),
        functional.flash_attn_with_kvcache(q[None], q[None], q[None], out_dtype=out_dtype)[0],
    ):
        torch.testing.assert_close(out, torch.full(q.shape, 3, dtype=expected))


def caches(dtype):
    return dict.fromkeys(["k_cache", "v_cache"], nans((1, 8, 2, 128), dtype))


@cases(
    "change, error, pattern",
    [
        (caches(BF16), TypeError, "k_cache must have dtype float8_e4m3.*bfloat16"),
        (caches(E5M2), TypeError, "k_cache must have dtype float8_e4m3.*float8_e5m2"),
        ({"out": nans((1, 1, 8, 128), FP32)}, TypeError, "out must have dtype.*got float32"),
        ({"out": nans((1, 1, 8, 128), E4M3)}, TypeError, "out must have dtype.*got float8_e4m3"),
        ({"q_scale": torch.ones(8)}, ValueError, r"q_scale must have one element.*\[8\]"),
        ({"q_scale": torch.ones(1).half()}, TypeError, "q_scale must have dtype float32"),
        ({"q": nans((1, 1, 8, 128), BF16)}, ValueError, "q_scale must be None for queries of bf"),
        (
            dict.fromkeys("kv", nans((1, 1, 2, 128), E4M3)),
            ValueError,
            "k must be None with fp8 queries",
        ),
        (
            dict.fromkeys(["rotary_cos", "rotary_sin"], nans((9, 8), FP32)),
            ValueError,
            "rotary_cos and rotary_sin need new keys",
        ),
    ],
)
def test_errors(target, change, error, pattern):
    change = {name: target.inout(x) if torch.is_tensor(x) else x for name, x in change.items()}
    arguments = kvcache.arguments_of(target, DECODE.but(lengths=((1, 5),), page=None)) | change
    pattern = f"flash_attn_with_kvcache: {pattern}"
    target.refuses(error, pattern, ops.flash_attn_with_kvcache, **arguments)


def test_a_dense_batch_has_no_fp8_queries(target):
    q, out = target.input(nans((1, 1, 2, 8), E4M3)), target.output((1, 1, 2, 8), BF16)
    pattern = "query must have dtype.*got float8_e4m3"
    target.refuses(TypeError, pattern, ops.scaled_dot_product_attention, q, q, q, out=out)
