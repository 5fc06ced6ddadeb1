"""`flash_mla_with_kvcache`. Its caches hold NaN beyond each sequence's length."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.support import LAYOUTS, assert_close, cases, smoke
from tests.support.attention import Problem, nans, paged

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = {None: "auto", E4M3: "fp8", E5M2: "fp8_e5m2"}


def latent(heads, queries, *keys, **options):
    """DeepSeek's sizes, unless `options` has others."""
    lengths = tuple((queries, count) for count in keys)
    usual = {"dim": 576, "value_dim": 512, "page": 64, "scale": 0.05, "latent": True}
    return Problem(lengths, BF16, (heads, 1), **usual).but(**options)


DECODE = latent(16, 1, 150, 0, 17)
DRAFT = latent(5, 3, 130, 2, 33, causal=True)
PROBLEMS = [
    smoke(DECODE),
    *(problem.but(dtype=dtype) for problem in (DECODE, DRAFT) for dtype in (FP16, FP32)),
    *(latent(heads, 1, 70, 9) for heads in (1, 8, 15, 17, 24, 25, 32, 63, 64, 65, 128)),
    latent(4, 1, 1, 31, 32, 33, 63, 64, 65, 127, 128, 129),
    *(latent(4, 1, keys) for keys in (0, 1, 1100)),
    latent(32, 1, 700, sink_dtype=FP32),
    latent(2, 1, 5, 900, *range(20)),
    DRAFT,
    DRAFT.but(causal=False),
    *(latent(16, queries, 66, 1, causal=True) for queries in (2, 4, 5)),
    latent(64, 2, 65, causal=True),
    latent(2, 40, 90, 7, causal=True),
    DECODE.but(sink_dtype=FP32),
    DRAFT.but(sink_dtype=BF16, dtype=FP16),
    *(DRAFT.but(scale=scale) for scale in (0.0, -0.05)),
    *(DECODE.but(page=page) for page in (1, 5, 16, 256)),
    DRAFT.but(page=24, indices=torch.int64),
    DECODE.but(fp8=E4M3),
    DECODE.but(fp8=E5M2, page=5),
    DRAFT.but(fp8=E4M3, dtype=FP16, page=16, sink_dtype=FP32),
    DRAFT.but(fp8=E4M3, dtype=FP32),
    *(latent(heads, 1, 70, 9, fp8=E4M3, dim=77, value_dim=70) for heads in (3, 4, 5)),
    latent(72, 1, 200, 3, fp8=E4M3),
    *(
        problem.but(dim=c + r, value_dim=c)
        for problem in (DECODE, latent(20, 2, 70, 1, causal=True, dtype=FP16))
        for c, r in ((512, 0), (576, 0), (448, 64), (256, 64), (128, 32), (509, 67), (33, 7))
    ),
    *(DRAFT.but(layout=layout) for layout in LAYOUTS[1:]),
]
# Enough work to fill a GPU, with and without splitting keys.
LARGE = [
    pytest.param(problem, marks=pytest.mark.cuda, id=f"large-{problem}")
    for problem in (
        latent(128, 1, 9000),
        latent(16, 1, 20000, 3, 0, 4096),
        latent(128, 2, *range(0, 700, 17), causal=True, sink_dtype=FP32),
        latent(16, 1, *range(300), page=16),
        latent(64, 1, 3000, 1000, fp8=E4M3),
    )
]


def arguments_of(target, problem):
    q, (cache, _, table) = torch.stack(problem.tensors[0]), paged(problem)
    tensors = {
        "q": q,
        "kv_cache": cache[:, :, 0],
        "block_table": table,
        "cache_seqlens": problem.key_lengths(),
        "sinks": problem.sinks,
        "scale": problem.fp8_scales[0],
    }
    size, queries, heads, _ = q.shape
    return {
        **{name: target.input(x, problem.layout) for name, x in tensors.items() if x is not None},
        "head_dim_v": problem.out_dim,
        "softmax_scale": problem.scale,
        "causal": problem.causal,
        "kv_cache_dtype": FORMATS[problem.fp8],
        "out": target.output((size, queries, heads, problem.out_dim), q.dtype, problem.layout),
        "softmax_lse": target.output((size, heads, queries), FP32, "padded"),
    }


def run_and_check(target, problem):
    arguments = arguments_of(target, problem)
    kernels = target.run(ops.flash_mla_with_kvcache, **arguments)
    expected = Expected.join(problem.expected, torch.stack)
    expected.check(arguments["out"], arguments["softmax_lse"].mT)
    return kernels


@pytest.mark.parametrize("problem", [*PROBLEMS, *LARGE], ids=str)
def test_latent(target, problem):
    run_and_check(target, problem)


def test_an_fp8_cache_may_be_bytes_and_the_lse_is_optional(target):
    problem = DRAFT.but(fp8=E4M3)
    arguments = arguments_of(target, problem) | {"softmax_lse": None}
    arguments["kv_cache"] = arguments["kv_cache"].view(torch.uint8)
    target.run(ops.flash_mla_with_kvcache, **arguments)
    Expected.join(problem.expected, torch.stack).check(arguments["out"])


@cases("heads", [2, 16, 64])
def test_a_nan_reaches_only_the_queries_that_see_it(target, heads):
    problem = latent(heads, 2, 70, causal=True, page=128)
    arguments = arguments_of(target, problem)
    arguments["kv_cache"][arguments["block_table"][0, 0], 69] = math.nan
    target.run(ops.flash_mla_with_kvcache, **arguments)
    assert arguments["out"][0, 1].isnan().all()
    problem.expected[0].map(lambda x: x[0]).check(arguments["out"][0, 0])


@cases("dtype", [FP32, FP16])
def test_the_scale_is_the_callers(target, dtype):
    """DeepSeek-V3's, on raw scores of 0 and 10 and values of 10 and 20."""
    q, cache = torch.zeros(1, 1, 1, 576, dtype=dtype), torch.zeros(1, 2, 576, dtype=dtype)
    q[..., 512], cache[0, 1, 512], cache[0, 0, :512], cache[0, 1, :512] = 1, 10, 10, 20
    scale, out = (
        (1 + 0.1 * math.log(40)) ** 2 / math.sqrt(192),
        target.output((1, 1, 1, 512), dtype),
    )
    tensors = map(target.input, (q, cache, [[0]], [2]))
    target.run(
        ops.flash_mla_with_kvcache, *tensors, None, None, 512, scale, True, "auto", out, None
    )
    assert_close(out.flatten(), [10 + 10 / (1 + math.exp(-1.3523378))] * 512)


@cases("heads", [16, 128])
@cases("name, value", [("cache_seqlens", 257), ("cache_seqlens", -1), ("block_table", 10**6)])
def test_a_bad_index_spares_the_other_sequence(target, name, value, heads):
    problem = latent(heads, 1, 150, 20)
    arguments = arguments_of(target, problem)
    arguments[name].view(-1)[int(name == "block_table")] = value
    target.reports_bad_index(f"{name}.*{value}", ops.flash_mla_with_kvcache, **arguments)
    if target.device != "cpu":
        assert not arguments["out"][0].any()
        problem.expected[1].check(arguments["out"][1])


@pytest.mark.cuda
@cases("heads", [16, 128])
def test_one_graph_serves_every_length(heads):
    problem = latent(heads, 1, 1500, 1500, 1500)
    q, lengths = torch.stack(problem.tensors[0]).cuda(), problem.key_lengths().cuda()
    cache, _, table = (x.cuda() for x in paged(problem))
    out, graph = q.new_empty(3, 1, heads, 512), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        options = None, None, 512, problem.scale, False, "auto", out, None
        ops.flash_mla_with_kvcache(q, cache[:, :, 0], table, lengths, *options)
    for now in ([1500, 3, 700], [0, 0, 1], [65, 1499, 0], [1500] * 3):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        sequences = enumerate(zip(*problem.tensors, now, strict=True))
        expected = [problem.attend(i, q, k[:n], v[:n]) for i, (q, k, v, n) in sequences]
        Expected.join(expected, torch.stack).check(out)


FP8_CACHE = {"kv_cache": nans((2, 64, 40), E4M3), "kv_cache_dtype": "fp8"}


@cases(
    "change, error, pattern",
    [
        ({"head_dim_v": 41}, ValueError, r"head_dim_v must be from 0 to 40.*got 41"),
        ({"head_dim_v": -1}, ValueError, r"head_dim_v must be from 0 to 40.*got -1"),
        ({"head_dim_v": 24}, ValueError, r"out must have shape \[1, 1, 4, 24\]"),
        ({"q": nans((1, 4, 40), BF16)}, ValueError, "q must have rank 4"),
        ({"q": nans((1, 1, 4, 40), E4M3)}, TypeError, "q must have dtype.*float8_e4m3"),
        ({"q": nans((1, 1, 4, 48), BF16)}, ValueError, r"kv_cache must have shape \[2, 64, 48\]"),
        ({"kv_cache": nans((2, 64, 1, 40), BF16)}, ValueError, "kv_cache must have rank 3"),
        ({"kv_cache": nans((2, 64, 40), E4M3)}, TypeError, "kv_cache must have dtype bfloat16"),
        (
            {"q": nans((1, 1, 4, 577), BF16), "kv_cache": nans((2, 64, 577), BF16)},
            ValueError,
            "q must have a head size of at most 576.*577",
        ),
        ({"kv_cache_dtype": "fp8_ds_mla"}, ValueError, "kv_cache_dtype must be.*'fp8_ds_mla'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "kv_cache must have dtype.*got bfloat16"),
        (FP8_CACHE, ValueError, "scale must be given for an fp8 cache"),
        (FP8_CACHE | {"scale": torch.ones(2)}, ValueError, r"scale must have one element.*\[2\]"),
        ({"block_table": torch.zeros(2, 1).int()}, ValueError, "block_table must have a row for"),
        ({"cache_seqlens": torch.ones(1)}, TypeError, "cache_seqlens must have dtype.*float32"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks must have shape \[4\], got \[2\]"),
        (
            {"softmax_lse": nans((1, 1, 4), FP32)},
            ValueError,
            r"softmax_lse must have shape \[1, 4, 1\], got \[1, 1, 4\]",
        ),
    ],
)
def test_errors(target, change, error, pattern):
    change = {name: target.inout(x) if torch.is_tensor(x) else x for name, x in change.items()}
    arguments = arguments_of(target, latent(4, 1, 5, dim=40, value_dim=32)) | change
    pattern = f"flash_mla_with_kvcache: {pattern}"
    target.refuses(error, pattern, ops.flash_mla_with_kvcache, **arguments)
