"""`flash_attn_with_kvcache`: mostly the kernels for few queries, and appending to the cache."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.attention import Problem, nans, page_table, paged, rows_of, scatter

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def batch(queries, *keys, **options):
    return Problem(tuple((queries, count) for count in keys), **options)


DECODE = batch(1, 300, 0, 17, 64, heads=(8, 2), page=16)
DRAFT = batch(3, 300, 2, 33, heads=(8, 2), page=16, causal=True)
OPTIONS = [
    {"window": (20, 0)},
    {"window": (100, 1), "causal": False},
    {"scale": -0.2},
    {"scale": 0.0},
    {"softcap": 1.5, "alibi": "sequence"},
    {"alibi": "head"},
    {"indices": torch.int64},
]
# On NVIDIA, these all suit the decode kernel.
FOR_DECODE_KERNEL = [
    *(
        batch(1, 1, 15, 16, 17, 63, 64, 65, 191, 192, 193, 257, dtype=dtype, dim=dim, page=16)
        for dim in (64, 128, 256)
        for dtype in (FP16, BF16)
    ),
    *(batch(1, keys, dim=128, heads=(8, 2), page=16) for keys in (0, 1, 64, 65, 2100)),
    batch(1, 9000, heads=(2, 1), dim=16),
    batch(1, 2000, 0, 700, 16, 33, 900, 1, 2, 500, heads=(16, 16), dim=8),
    batch(1, 5, 2500, *range(40), heads=(4, 4), dim=16, page=16),
    batch(1, *range(150), heads=(2, 2), dim=16, page=4),
    # Whole sequences for each worker, and with a long one among them a search of three rounds.
    *(
        batch(1, first, *(7 * i % 50 for i in range(1100)), heads=(1, 1), dim=8, page=16)
        for first in (100, 600)
    ),
    batch(1, 700, 30, 500, heads=(70, 70), dim=8, page=16),
    batch(1, 700, 30, heads=(300, 300), dim=8, page=16),
    *(problem.but(**options) for problem in (DECODE, DRAFT) for options in OPTIONS),
    *(DECODE.but(page=page) for page in (None, 1, 5, 256)),
    *(DECODE.but(heads=(heads, 1)) for heads in (1, 7, 9, 16, 17, 71)),
    *(DECODE.but(dim=dim) for dim in (8, 72, 96, 136)),
    DECODE.but(dim=192, value_dim=128),
    DECODE.but(dim=32, value_dim=80, layout="padded"),
    *(batch(queries, 200, 3, heads=(8, 2), causal=True) for queries in (4, 5, 16)),
    *(
        DRAFT.but(fp8=fp8, dtype=dtype, dim=dim)
        for fp8, dtype, dim in (
            (E4M3, FP16, 128),
            (E4M3, BF16, 64),
            (E4M3, BF16, 256),
            (E5M2, FP16, 144),
            (E5M2, BF16, 128),
        )
    ),
]
OTHERS = [
    *(DRAFT.but(dtype=FP32, **options) for options in OPTIONS),
    *(DECODE.but(layout=layout) for layout in LAYOUTS[2:]),
    *(DECODE.but(dim=dim) for dim in (1, 46, 264, 512)),
    DECODE.but(dtype=FP32, fp8=E4M3),
    batch(1, 2100, dtype=FP32, dim=130),
    # On the CPU a task takes several KV heads, here 3 and then 2, and each has its own scale.
    batch(2, 3000, 40, dtype=FP32, heads=(10, 5), dim=256, page=16, causal=True, alibi="head"),
    batch(1, 3000, dtype=BF16, heads=(6, 3), dim=46, fp8=E4M3),
    *(DECODE.but(dtype=BF16, dim=dim, value_dim=dim + 40) for dim in (31, 33, 50)),
    *(batch(17, 200, 3, heads=(8, 2), causal=True, page=page) for page in (None, 16)),
    batch(140, 333, 140, dim=128, heads=(2, 1), causal=True),
]


def caches_of(problem, spare=3):
    """Both caches, and the block table or `None`."""
    if problem.page:
        return paged(problem)
    size = len(problem.lengths)
    capacity = max(keys for _, keys in problem.lengths) + spare
    entries = torch.arange(size)[:, None]
    return *(scatter(x, entries, size, capacity) for x in problem.tensors[1:]), None


def arguments_of(target, problem):
    k_cache, v_cache, table = caches_of(problem)
    q = torch.stack(problem.tensors[0])
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": table}
    tensors["cache_seqlens"] = problem.key_lengths()
    return {
        **{name: target.input(x, problem.layout) for name, x in tensors.items() if x is not None},
        **problem.options(target),
        "out": target.output((*q.shape[:3], problem.out_dim), problem.dtype, problem.layout),
    }


def run_and_check(target, arguments, expected):
    size, queries, heads, _ = arguments["q"].shape
    lse = target.output((size, heads, queries), FP32, "padded")
    kernels = target.run(
        ops.flash_attn_with_kvcache, **arguments, return_softmax_lse=True, softmax_lse=lse
    )
    Expected.join(expected, torch.stack).check(arguments["out"], lse.mT)
    return kernels


@pytest.mark.parametrize("problem", [smoke(DECODE), smoke(DRAFT), *FOR_DECODE_KERNEL], ids=str)
def test_few_queries(target, problem):
    kernels = run_and_check(target, arguments_of(target, problem), problem.expected)
    # Hopper's own kernel takes most calls with more than one query.
    if target.device == "cuda" and (target.level != "sm90" or problem.lengths[0][0] == 1):
        assert kernels == [
            "portable/GeneralAttention" if target.level == "portable" else "sm80/DecodeAttention"
        ]


@pytest.mark.parametrize("problem", OTHERS, ids=str)
def test_other_problems(target, problem):
    run_and_check(target, arguments_of(target, problem), problem.expected)


@cases("queries", [2, 40])
@cases("page", [None, 16])
def test_entries_and_left_pads(target, queries, page):
    problem = batch(queries, 150, 90, 20, causal=True, page=page, alibi="head")
    pads, order = [37, 0, 20], [2, 0, 1]
    arguments = arguments_of(target, problem)
    arguments["cache_leftpad"] = target.input(pads)
    if page is None:
        arguments["cache_batch_idx"] = target.input(order)
        for name in ("k_cache", "v_cache"):
            for entry, pad in enumerate(pads):
                arguments[name][entry, :pad] = math.nan
            arguments[name][order] = arguments[name].clone()
    sequences = enumerate(zip(*problem.tensors, pads, strict=True))
    expected = [problem.attend(i, q, k[pad:], v[pad:]) for i, (q, k, v, pad) in sequences]
    run_and_check(target, arguments, expected)


@cases("form", ["int", "none", "short"])
def test_one_length_for_all(target, form):
    problem = batch(2, 70, 70)
    q = target.input(torch.stack(problem.tensors[0]))
    caches = [target.input(x) for x in caches_of(problem, spare=5 * (form == "int"))[:2]]
    out = target.output(q.shape, q.dtype)
    length = 70 if form == "int" else None
    options = (*[None] * 4, length, *[None] * 5, False, (-1, -1), 0.0, True, 4, False, out, None)
    target.run(ops.flash_attn_with_kvcache, q, *caches, *([out] if form == "short" else options))
    Expected.join(problem.expected, torch.stack).check(out)


def turn(x, positions, angles, interleaved):
    """`x` `[token, head, dim]` in float64, turned by the rounded cosines and sines."""
    cos, sin = (table.double()[positions, None] for table in angles)
    pairs = cos.shape[-1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    x, turned = x.double(), x.double().clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


@cases("pairs, interleaved", [(0, False), (32, False), (10, True)])
@pytest.mark.parametrize(
    "problem",
    [
        *(batch(3, 70, 3, 18, dtype=dtype, causal=True) for dtype in FLOATS),
        smoke(batch(1, 70, 3, 18, page=16)),
        batch(2, 70, 3, 18, page=5, layout="strided", value_dim=24),
        batch(5, 70, 3, 18, window=(4, -1)),
        batch(40, 70, 50, causal=True, page=16),
        batch(3, 70, 3, 18, fp8=E4M3, page=16, causal=True),
        batch(3, 70, 3, 18, fp8=E5M2, dtype=BF16),
    ],
    ids=str,
)
def test_append(target, problem, pairs, interleaved):
    new, dtype, size = 3, problem.dtype, len(problem.lengths)
    lengths = problem.key_lengths() - new
    angles = [
        f(torch.arange(120.0)[:, None] * torch.rand(pairs)).to(dtype)
        for f in (torch.cos, torch.sin)
    ]
    fresh = [
        torch.randn(size, new, problem.heads[1], d).to(dtype)
        for d in (problem.dim, problem.out_dim)
    ]
    page = problem.page or 80
    table, num_pages = page_table(problem.key_lengths().tolist(), page)
    if not problem.page:
        table, num_pages = torch.arange(size)[:, None], size
    old = [[x[:-new] for x in sequences] for sequences in problem.tensors[1:]]
    caches = [target.inout(scatter(x, table, num_pages, page), problem.layout) for x in old]

    arguments = arguments_of(target, problem) | {
        "k_cache": caches[0],
        "v_cache": caches[1],
        "k": target.input(fresh[0], problem.layout),
        "v": target.input(fresh[1], problem.layout),
        "cache_seqlens": target.input(lengths),
        "rotary_interleaved": interleaved,
    }
    if pairs:
        arguments["rotary_cos"], arguments["rotary_sin"] = (target.input(x, "odd") for x in angles)
    target.run(ops.flash_attn_with_kvcache, **arguments)

    expected, whole = [], ([], [])
    for i, (q, length) in enumerate(zip(problem.tensors[0], lengths.tolist(), strict=True)):
        positions = length + torch.arange(new)
        wanted = turn(fresh[0][i], positions, angles, interleaved), fresh[1][i].double()
        for which, scale in enumerate(problem.fp8_scales):
            stored = caches[which].cpu()[table[i, positions // page], positions % page]
            if problem.fp8:
                error = (stored.double() * scale[:, None] - wanted[which]).abs()
                assert (
                    error <= torch.finfo(problem.fp8).eps / 2 * wanted[which].abs() + 2**-9
                ).all()
            else:
                assert_close(stored, wanted[which], scale=float(pairs > 0 and which == 0))
            whole[which].append(torch.cat([old[which][i], stored]))
        advances = problem.causal or problem.window != (-1, -1)
        q = turn(q, length + torch.arange(len(q)) * advances, angles, interleaved).to(dtype)
        expected.append(problem.attend(i, q, whole[0][i], whole[1][i]))
    Expected.join(expected, torch.stack).check(arguments["out"])
    for cache, sequences in zip(caches, whole, strict=True):
        assert_same_bits(cache, scatter(sequences, table, num_pages, page))


def one_head(target, values, dtype=FP16, dim=8):
    """`[sequence, token, 1, dim]` on the device."""
    return target.inout(torch.stack([rows_of(row, dim, dtype) for row in values]))


def test_an_fp8_cache_saturates(target):
    new = target.input(torch.tensor([1, 3, 1000, -1000]).half().view(1, 1, 1, 4))
    caches = [target.output(new.shape, E4M3) for _ in "kv"]
    scale, out = target.input([2.0]), target.output(new.shape, FP16)
    options = {"cache_seqlens": 0, "k_scale": scale, "v_scale": scale, "out": out}
    target.run(ops.flash_attn_with_kvcache, new, *caches, new, new, **options)
    for cache in caches:
        assert cache.view(torch.uint8).flatten().tolist() == [48, 60, 126, 254]
    assert_close(out.flatten(), [1.0, 3, 896, -896])


@cases("fp8", [E4M3, E5M2])
@cases("batch_size, keys", [(1, 16), (1, 600), (40, 48)])
@cases("gap", [8, 18, 20.5, 21, 40])
def test_bf16_keeps_small_weights_on_an_fp8_cache(target, gap, batch_size, keys, fp8):
    """The first key leads by `gap` and has the value 0, so the result is the others' weight."""
    q = torch.zeros(batch_size, 1, 2, 16, dtype=BF16)
    k, v = torch.zeros(1, keys, 1, 16), torch.ones(1, keys, 1, 16)
    q[..., 0], k[0, 0, 0, 0], v[0, 0] = gap, 1, 0
    out = target.output(q.shape, BF16)
    tensors = map(target.input, (q, k.to(fp8), v.to(fp8)))
    options = {"cache_batch_idx": target.input([0] * batch_size), "softmax_scale": 1.0, "out": out}
    target.run(ops.flash_attn_with_kvcache, *tensors, **options)
    others = (keys - 1) * math.exp(-gap)
    assert_close(out, torch.full(q.shape, others / (1 + others), dtype=torch.float64))


@cases("score", [-3e9, -(2.0**27), 2.0**25, 2.0**27 + 16, 3e9])
def test_huge_scores_on_an_fp8_cache(target, score):
    q = target.input(rows_of([1], 16, BF16)[None])
    k, v = (target.input(rows_of(x, 16, FP32)[None].to(E4M3)) for x in ([1] * 32, [2, 4] * 16))
    out = target.output(q.shape, BF16)
    target.run(ops.flash_attn_with_kvcache, q, k, v, softmax_scale=score / 16, out=out)
    assert_close(out.flatten(), [3.0] * 16)


def test_appending_needs_no_queries(target):
    caches = [one_head(target, [[1, 2]]) for _ in "kv"]
    q, new = target.output((1, 0, 1, 8), FP16), one_head(target, [[7]])
    target.run(ops.flash_attn_with_kvcache, q, *caches, new, new, cache_seqlens=1, out=q.clone())
    assert_close(caches[1][0, :, 0, 0], [1.0, 7])


@cases("dtype", [FP32, BF16])
def test_query_heads_find_their_kv_head(target, dtype):
    v = target.input(torch.arange(4).to(dtype)[:, None].expand(1, 5, 4, 64))
    q = target.input(torch.zeros(1, 1, 28, 64, dtype=dtype))
    out = target.output(q.shape, dtype)
    target.run(ops.flash_attn_with_kvcache, q, v, v, out)
    assert_close(out[0, 0, :, 0], torch.arange(28.0) // 7)


def test_offsets_beyond_32_bits(target):
    # Only the pages that are touched become resident.
    memory = torch.empty(4 * 2**30 + 32, dtype=FP16, device=target.device)
    k_cache, v_cache = (
        memory.as_strided((5, 2, 1, 8), (2**30, 8, 8, 1), at).fill_(1) for at in (0, 16)
    )
    q, new, out = (one_head(target, [[value]]) for value in (0, 3, 9))
    options = {"cache_seqlens": 1, "cache_batch_idx": target.input([4]), "out": out}
    target.run(ops.flash_attn_with_kvcache, q, k_cache, v_cache, new, new, **options)
    assert_close(v_cache[:, :, 0, 0], [[1.0, 1]] * 4 + [[1, 3]])
    assert_close(out.flatten(), [2.0] * 8)


@cases("dtype", [FP32, FP16])
@cases(
    "change, pattern",
    [
        ({"cache_seqlens": [16, 1]}, "cache_seqlens.*16"),
        ({"cache_seqlens": [-1, 1]}, "cache_seqlens.*-1"),
        ({"cache_seqlens": [2**32, 1]}, "cache_seqlens.*4294967296"),
        ({"cache_batch_idx": [2, 1]}, "cache_batch_idx.*2"),
        ({"cache_leftpad": [3, 0]}, "cache_leftpad.*3"),
        ({"block_table": [[2], [1]]}, "block_table.*2"),
        (
            {"cache_seqlens": [2, 1], "rotary_cos": [[1.0]] * 2, "rotary_sin": [[0.0]] * 2},
            "lens.*2",
        ),
    ],
)
def test_a_bad_index_spares_the_other_sequence(target, dtype, change, pattern):
    k_cache, v_cache = (one_head(target, [[1] * 16] * 2, dtype) for _ in "kv")
    q, new, out = (one_head(target, [[value]] * 2, dtype) for value in (0, 3, 9))
    indices = {name: target.input(x) for name, x in ({"cache_seqlens": [1, 1]} | change).items()}
    arguments = (q, k_cache, v_cache, new, new)
    target.reports_bad_index(pattern, ops.flash_attn_with_kvcache, *arguments, out=out, **indices)
    if target.device != "cpu":
        assert_close(v_cache[:, :, 0, 0], [[1.0] * 16, [1, 3] + [1] * 14])
        assert_close(out[:, 0, 0, 0], [0.0, 2])


@cases("dtype", [FP32, FP16])
def test_one_bad_page_among_many_clears_the_row(target, dtype):
    problem = batch(1, 900, 40, dtype=dtype, page=16)
    arguments = arguments_of(target, problem)
    arguments["block_table"][0, 30] = 10**6
    target.reports_bad_index("block_table.*1000000", ops.flash_attn_with_kvcache, **arguments)
    if target.device != "cpu":
        assert not arguments["out"][0].any()
        problem.expected[1].check(arguments["out"][1])


@pytest.mark.cuda
@cases("dtype", [FP32, BF16])
def test_one_graph_serves_every_length(dtype):
    problem = batch(1, 1500, 1500, 1500, dtype=dtype, heads=(8, 2), dim=128, page=16)
    q, lengths = torch.stack(problem.tensors[0]).cuda(), problem.key_lengths().cuda()
    k_cache, v_cache, table = (x.cuda() for x in paged(problem))
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        options = {"cache_seqlens": lengths, "block_table": table, "out": out}
        ops.flash_attn_with_kvcache(q, k_cache, v_cache, **options)
    for now in ([1500, 3, 700], [0, 0, 1], [65, 1499, 0], [1500] * 3):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        sequences = enumerate(zip(*problem.tensors, now, strict=True))
        expected = [problem.attend(i, q, k[:n], v[:n]) for i, (q, k, v, n) in sequences]
        Expected.join(expected, torch.stack).check(out)


NEW = dict.fromkeys("kv", nans((2, 1, 2, 64), FP16))
ANGLES = dict.fromkeys(["rotary_cos", "rotary_sin"], nans((9, 33), FP16))
FP8_CACHES = dict.fromkeys(["k_cache", "v_cache"], nans((2, 8, 2, 64), E4M3))


@cases(
    "change, error, pattern",
    [
        ({"k": NEW["k"]}, ValueError, "k and v must be given together, got only k"),
        (NEW | {"v": nans((2, 2, 2, 64), FP16)}, ValueError, r"v must have shape \[2, 1, 2, 64\]"),
        (NEW | {"k": nans((2, 1, 2, 64), BF16)}, TypeError, "k must have dtype float16"),
        (NEW | {"cache_seqlens": 8}, IndexError, r"cache_seqlens holds 8.*\[0, 8\)"),
        (NEW | {"cache_seqlens": None}, IndexError, "cache_seqlens, as None, holds 8"),
        ({"cache_seqlens": -1}, IndexError, "cache_seqlens holds -1"),
        (ANGLES, ValueError, "rotary_cos and rotary_sin need new keys"),
        (NEW | ANGLES, ValueError, r"rotary_cos may have at most 32 columns.*\[9, 33\]"),
        (
            {"cache_seqlens": torch.ones(3).int()},
            ValueError,
            r"cache_seqlens must have shape \[2\]",
        ),
        ({"block_table": torch.zeros(3, 1).int()}, ValueError, "block_table must have a row for"),
        (
            {"block_table": torch.zeros(2, 1).int(), "cache_batch_idx": torch.zeros(2).int()},
            ValueError,
            "cache_batch_idx must be None with a block_table",
        ),
        (
            dict.fromkeys(["k_cache", "v_cache"], nans((1, 8, 2, 64), FP16)),
            ValueError,
            "k_cache must have an entry for each of the 2 sequences",
        ),
        (
            FP8_CACHES | {"k_scale": torch.ones(3)},
            ValueError,
            r"k_scale must have one element.*\[3\]",
        ),
        ({"return_softmax_lse": True}, ValueError, "softmax_lse must be given"),
        ({"num_splits": -1}, ValueError, "num_splits must not be negative, got -1"),
        ({"sinks": torch.ones(1, 4)}, ValueError, r"sinks must have shape \[4\], got \[1, 4\]"),
        (NEW | {"q_scale": torch.ones(1)}, ValueError, "q_scale must be None"),
    ],
)
def test_errors(target, change, error, pattern):
    change = {name: target.inout(x) if torch.is_tensor(x) else x for name, x in change.items()}
    arguments = arguments_of(target, batch(1, 5, 2)) | change
    pattern = f"flash_attn_with_kvcache: {pattern}"
    target.refuses(error, pattern, ops.flash_attn_with_kvcache, **arguments)


def test_caches_that_get_nothing_may_be_expanded_and_share_memory(target):
    q, latent = torch.randn(3, 1, 2, 16), torch.randn(1, 5, 1, 16)
    keys = target.input(latent).expand(3, -1, -1, -1)
    out = target.output((3, 1, 2, 8), q.dtype)
    arguments = target.input(q), keys, keys[..., :8]
    target.run(ops.flash_attn_with_kvcache, *arguments, cache_seqlens=5, out=out)
    rows = latent[0, :, 0].double()
    assert_close(out, (q.double() @ rows.T / 4).softmax(-1) @ rows[:, :8], scale=1, terms=16)

    new = {"k": target.input(q[:, :, :1]), "v": target.input(q[:, :, :1, :8]), "cache_seqlens": 4}
    pattern = "k_cache must not overlap itself"
    target.refuses(ValueError, pattern, ops.flash_attn_with_kvcache, *arguments, **new, out=out)


def test_bf16_queries_on_an_fp8_cache_keep_weights_that_fp16_cannot_hold(target):
    """The first key has nearly all the weight, and the value 0."""
    sequences, keys = 300 if target.level.startswith("sm") else 2, 2048  # So that none is split.
    q = torch.zeros(sequences, 1, 8, 128, dtype=torch.bfloat16)
    k, v = torch.zeros(1, keys, 1, 128), torch.ones(1, keys, 1, 128)
    q[..., 0], k[0, 0, 0, 0], v[0, 0] = 1, 18, 0
    caches = [target.input(x.to(torch.float8_e4m3fn)).expand(len(q), -1, -1, -1) for x in (k, v)]
    out = target.output(q.shape, q.dtype)
    target.run(ops.flash_attn_with_kvcache, target.input(q), *caches, softmax_scale=1.0, out=out)
    rest = (keys - 1) * math.exp(-18)
    assert_close(out, torch.full(q.shape, rest / (1 + rest), dtype=torch.float64))
