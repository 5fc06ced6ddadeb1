"""`flash_attn_varlen_func` and `flash_attention`: mostly the kernels for many queries."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.attention import Problem, nans, paged, rows_of
from tests.support.sanitizer import past_a_grid_dimension

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

RAGGED = Problem(((70, 70), (1, 33), (0, 5), (130, 200), (9, 0), (40, 17)))
TILES = [
    Problem(tuple((n, n) for n in sizes), dtype, (2, 1), dim, causal=causal)
    for dim, dtype in ((64, FP16), (128, BF16), (256, FP16))
    for sizes, causal in (
        ((63, 64, 65, 127, 128, 129), True),
        ((79, 80, 81, 175, 176, 177), False),
        ((191, 192, 193, 257), True),
    )
]
OPTIONS = [
    {"causal": True},
    {"window": (20, 0)},
    {"window": (0, 0)},
    {"window": (140, 3)},
    {"window": (-1, 7)},
    {"window": (5, -1)},
    {"window": (2**40, 2**31 - 1)},
    {"causal": True, "window": (30, 9)},
    {"scale": -0.2},
    {"scale": 0.0, "causal": True},
    {"softcap": 1.5},
    {"alibi": "head", "causal": True},
    {"alibi": "sequence", "softcap": 3.0, "window": (50, 50)},
    {"fp8": E4M3, "causal": True},
    {"fp8": E5M2, "dtype": BF16, "page": 16},
    {"indices": torch.int64, "page": 16},
]
PROBLEMS = [
    *(RAGGED.but(dtype=dtype) for dtype in FLOATS),
    *TILES,
    *(RAGGED.but(**options) for options in OPTIONS),
    *(RAGGED.but(layout=layout, causal=True) for layout in LAYOUTS[1:]),
    *(RAGGED.but(page=page, dim=128, causal=True, heads=(2, 2)) for page in (1, 5, 16, 64, 256)),
    *(RAGGED.but(page=16, dim=dim, dtype=BF16, heads=(2, 1)) for dim in (64, 256)),
    *(RAGGED.but(heads=heads, causal=True, dim=32) for heads in ((1, 1), (7, 1), (9, 3))),
    *(RAGGED.but(dim=dim, heads=(2, 1)) for dim in (1, 46, 80, 96, 192, 264, 512)),
    *(RAGGED.but(dim=d, value_dim=dv, heads=(2, 1)) for d, dv in ((192, 128), (32, 130), (0, 8))),
    Problem(((300, 700),), BF16, (2, 1), 128, causal=True),
    Problem(((300, 140),), FP16, (2, 1), 128, causal=True),
    Problem(((17, 1100),), FP32, (2, 1), 32, window=(900, 0)),
    # Few queries, which a GPU gives to its decode kernel.
    Problem(((1, 300), (3, 17), (0, 40), (4, 2), (2, 0)), causal=True, dim=128),
    Problem(((2, 90), (0, 0), (9, 500)), BF16, (8, 2), page=16, causal=True),
]
# Enough tiles for several rounds of a persistent kernel.
LARGE = [
    pytest.param(
        Problem(((900, 900), (130, 1300), (515, 515)), BF16, (24, 4), dim, page=page, causal=True),
        marks=pytest.mark.cuda,
    )
    for dim, page in ((64, None), (128, None), (128, 16), (256, 64))
]


def arguments_of(target, problem):
    q, k, v = map(torch.cat, problem.tensors)
    arguments = {}
    if problem.page:
        k, v, table = paged(problem)
        arguments["block_table"] = target.input(table, problem.layout)
    tensors = {"q": q, "k": k, "v": v}
    tensors |= {"cu_seqlens_q": problem.offsets(0), "cu_seqlens_k": problem.offsets(1)}
    return arguments | {
        **{name: target.input(x, problem.layout) for name, x in tensors.items()},
        "max_seqlen_q": max(queries for queries, _ in problem.lengths),
        "max_seqlen_k": max(keys for _, keys in problem.lengths),
        "out": target.output((*q.shape[:2], problem.out_dim), problem.dtype, problem.layout),
    }


def run_and_check(target, problem):
    arguments = arguments_of(target, problem) | problem.options(target)
    lse = target.output(arguments["q"].shape[1::-1], FP32, problem.layout)
    kernels = target.run(
        ops.flash_attn_varlen_func, **arguments, return_attn_probs=True, softmax_lse=lse
    )
    Expected.join(problem.expected, torch.cat).check(arguments["out"], lse.T)
    return kernels


@pytest.mark.parametrize(
    "problem", [smoke(RAGGED.but(page=16, causal=True)), *PROBLEMS, *LARGE], ids=str
)
def test_varlen(target, problem):
    run_and_check(target, problem)


@pytest.mark.slots(8)
@cases("form", ["full", "with scales", "upstream", "short"])
def test_positional_forms(target, form):
    problem = Problem(((20, 33), (5, 5)), causal=form != "short")
    q, k, v, *offsets, max_q, max_k, out = arguments_of(target, problem).values()
    options = (0.0, None, True, [-1, -1], 0.0)
    rest = {
        "full": (None, None, max_q, max_k, *options, False, False, out, None, None),
        "with scales": (None, None, max_q, max_k, *options, False, False, out, *[None] * 4),
        "upstream": (max_q, max_k, *options, None, False, False, None, out),
        "short": (max_q, max_k, out),
    }[form]
    target.run(ops.flash_attn_varlen_func, q, k, v, *offsets, *rest)
    Expected.join(problem.expected, torch.cat).check(out)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "problem",
    [
        smoke(RAGGED.but(scale=0.2, causal=True)),
        RAGGED.but(scale=0.2, window=(9, 2), page=16),
        Problem(((20, 48),), scale=0.2, causal=True),
        Problem(((20, 48),), scale=0.2, page=16),
    ],
    ids=str,
)
def test_flash_attention(target, problem):
    given = arguments_of(target, problem)
    offsets = [given["cu_seqlens_q"], given["cu_seqlens_k"]]
    table = given.get("block_table")
    if len(problem.lengths) == 1:
        offsets, table = [None, None], None if table is None else table[:, :-1]
    sizes = (*problem.heads, problem.dim)
    options = (problem.scale, problem.causal, *problem.window, problem.page or 0)
    tensors = (given["q"], given["k"], given["v"], *offsets, table)
    target.run(ops.flash_attention, *tensors, *sizes, *options, given["out"])
    Expected.join(problem.expected, torch.cat).check(given["out"])


def mean_of_visible(target, dtype, query_offsets, key_offsets, values, **options):
    """One element of each output row for `q = 0`."""
    v = target.input(rows_of(values, 64, dtype))
    q = target.input(torch.zeros(query_offsets[-1], 1, 64, dtype=dtype))
    out = target.output(q.shape, dtype)
    offsets = (target.input(torch.tensor(x).int()) for x in (query_offsets, key_offsets))
    target.run(ops.flash_attn_varlen_func, q, v, v, *offsets, len(q), len(v), out=out, **options)
    return out[:, 0, -1]


@cases("dtype", [FP32, BF16])
@cases(
    "query_offsets, key_offsets, values, causal, expected",
    [
        ([0, 2], [0, 4], [10, 20, 30, 40], True, [20, 25]),
        ([0, 3], [0, 2], [10, 20], True, [0, 10, 15]),
        ([0, 40], [0, 2], [10, 20, math.nan], True, [0] * 38 + [10, 15]),
        ([0, 1, 2], [0, 0, 2], [10, 20], False, [0, 15]),
        ([0, 1, 2], [0, 0, 0], [], False, [0, 0]),
        ([0, 40], [0, 0], [], False, [0] * 40),
        ([0, 0], [0, 2], [10, 20], False, []),
        ([0], [0], [], False, []),
        # Bad data stays in its own sequence, and is not hidden there.
        ([0, 1, 2], [0, 2, 3], [10, 20, math.nan], False, [15, math.nan]),
        ([0, 20, 40], [0, 2, 3], [10, 20, math.nan], False, [15] * 20 + [math.nan] * 20),
    ],
)
def test_by_hand(target, dtype, query_offsets, key_offsets, values, causal, expected):
    out = mean_of_visible(target, dtype, query_offsets, key_offsets, values, causal=causal)
    assert_close(out, expected)


@cases("queries", [1, 40])
def test_pages_before_the_window_may_be_gone(target, queries):
    problem = Problem(((queries, 300),), page=16, window=(50, 0))
    k, v, table = paged(problem)
    gone, places = divmod(300 - queries - 50, 16)
    for cache in (k, v):
        cache[table[0, gone], :places] = math.nan
    table[0, :gone] = -1
    arguments = arguments_of(target, problem) | problem.options(target)
    arguments |= {"k": target.input(k), "v": target.input(v), "block_table": target.input(table)}
    target.run(ops.flash_attn_varlen_func, **arguments)
    problem.expected[0].check(arguments["out"])


@cases("queries", [2, 40])
def test_max_seqlen_k_is_only_a_hint(target, queries):
    problem = Problem(((queries, 300), (1, 20)))
    arguments = arguments_of(target, problem) | {"max_seqlen_k": 0}
    target.run(ops.flash_attn_varlen_func, **arguments)
    Expected.join(problem.expected, torch.cat).check(arguments["out"])


@cases("queries", [1, 40])
def test_more_sequences_than_a_grid_dimension_holds(target, queries):
    batch = past_a_grid_dimension()
    offsets = torch.arange(batch + 1, dtype=torch.int32)
    query_offsets = torch.where(offsets > 0, offsets + queries - 1, 0)
    v = target.input((offsets[1:] % 100).half()[:, None, None].expand(-1, 1, 8))
    q = target.input(torch.zeros(batch - 1 + queries, 1, 8).half())
    out = target.output(q.shape, FP16)
    offsets = target.input(query_offsets), target.input(offsets)
    target.run(ops.flash_attn_varlen_func, q, v, v, *offsets, queries, 1, out)
    assert torch.equal(out[queries - 1 :], v)


@cases("queries", [2, 40])
@cases(
    "name, place, value",
    [
        ("cu_seqlens_q", 2, 1000),
        ("cu_seqlens_q", 0, -1),
        ("cu_seqlens_q", 1, 2**40),
        ("cu_seqlens_k", 2, 1000),
        ("cu_seqlens_k", 1, -5),
        ("block_table", (1, 1), 6),
        ("block_table", (0, 0), -1),
        ("block_table", (0, 0), 2**32),
    ],
)
def test_bad_indices(target, queries, name, place, value):
    page = 16 if name == "block_table" else None
    problem = Problem(((queries, 20), (queries, 40)), page=page, indices=torch.int64)
    arguments = arguments_of(target, problem)
    arguments[name][place] = value
    target.reports_bad_index(f"{name}.*{value}", ops.flash_attn_varlen_func, **arguments)


@cases("limit", [0, 2, 30])
def test_a_sequence_may_not_exceed_max_seqlen_q(target, limit):
    arguments = arguments_of(target, Problem(((40, 40),))) | {"max_seqlen_q": limit}
    target.reports_bad_index("cu_seqlens_q.*40", ops.flash_attn_varlen_func, **arguments)


@cases(
    "change, error, pattern",
    [
        ({"dropout_p": 0.5}, ValueError, "dropout_p must be 0, got 0.5"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q must not be negative, got -1"),
        ({"window_size": [1]}, ValueError, r"window_size must be \[left, right\], got \[1\]"),
        ({"softcap": math.nan}, ValueError, "softcap must be a number"),
        ({"return_attn_probs": True}, ValueError, "softmax_lse must be given"),
        ({"softmax_lse": nans((4, 3), FP32)}, ValueError, "softmax_lse must be None"),
        (
            {"return_attn_probs": True, "softmax_lse": nans((3, 4), FP32)},
            ValueError,
            r"softmax_lse must have shape \[4, 3\], got \[3, 4\]",
        ),
        ({"s_dmask": nans((2,), FP16)}, ValueError, r"s_dmask must be empty, got float16 \[2\]"),
        ({"k": nans((5, 2, 64), BF16)}, TypeError, "k must have dtype float16.*bfloat16"),
        ({"k": torch.zeros(5, 2, 64).byte()}, TypeError, "k is uint8.*view it as float8_e4m3fn"),
        ({"k": nans((5, 2, 32), FP16)}, ValueError, r"k must have shape \[5, 2, 64\]"),
        ({"v": nans((4, 2, 64), FP16)}, ValueError, r"v must have shape \[5, 2, 64\]"),
        ({"out": nans((3, 4, 32), FP16)}, ValueError, r"out must have shape \[3, 4, 64\]"),
        (dict.fromkeys("kv", nans((5, 3, 64), FP16)), ValueError, "the 4 heads of q.*the 3 heads"),
        (
            dict.fromkeys(["q", "k", "v", "out"], nans((3, 1, 577), FP16)),
            ValueError,
            "q must have a head size of at most 576.*577",
        ),
        ({"cu_seqlens_k": torch.zeros(3).int()}, ValueError, r"cu_seqlens_k must have shape \[2\]"),
        ({"cu_seqlens_q": torch.zeros(0).int()}, ValueError, "cu_seqlens_q must hold one more"),
        ({"cu_seqlens_q": torch.zeros(2)}, TypeError, "cu_seqlens_q must have dtype.*float32"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"alibi_slopes must have shape \[4\] or"),
        ({"block_table": torch.zeros(1, 1).int()}, ValueError, "k must have rank 4"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks must have shape \[4\], got \[2\]"),
        ({"sinks": torch.ones(4).int()}, TypeError, "sinks must have dtype.*int32"),
        ({"q_scale": torch.ones(1)}, ValueError, r"q_scale must be None.*float32 \[1\]"),
        ({"seqused_k": torch.ones(2).int()}, ValueError, r"seqused_k must have shape \[1\]"),
        ({"seqused_k": torch.ones(1)}, TypeError, "seqused_k must have dtype.*float32"),
        ({"cu_seqlens_k": None}, ValueError, "cu_seqlens_k may be None only with both"),
        (
            {"cu_seqlens_k": None, "seqused_k": torch.ones(1).int()},
            ValueError,
            "cu_seqlens_k may be None only with both",
        ),
    ],
)
def test_errors(target, change, error, pattern):
    change = {name: target.inout(x) if torch.is_tensor(x) else x for name, x in change.items()}
    arguments = arguments_of(target, Problem(((3, 5),))) | change
    pattern = f"flash_attn_varlen_func: {pattern}"
    target.refuses(error, pattern, ops.flash_attn_varlen_func, **arguments)
