"""How Hopper's kernel deals out a batch: packed heads, idle strips, shares and their merge."""

import math

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.attention.reference import Expected
from tests.ops.attention.test_flash_attn_varlen_func import arguments_of, run_and_check
from tests.ops.attention.test_seqused_k import with_lengths
from tests.support import cases
from tests.support.attention import Problem, paged
from tests.support.sanitizer import repeats
from tests.support.target import Target

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

SERVER = {"dtype": BF16, "heads": (8, 2), "dim": 128, "page": 16, "causal": True}
# Decodes, speculated tokens, a chunk of a prompt and a fresh one, with empty sequences among them.
MIXED = Problem(((1, 2100), (1, 17), (0, 40), (4, 1300), (3, 0), (90, 1500), (140, 140)), **SERVER)
# Its one tile has many parts.
LONG = Problem(((20, 5000),), **SERVER)
VARIANTS = [
    {},
    {"dim": 64, "dtype": FP16},
    {"dim": 96},
    {"dim": 192, "value_dim": 128},
    {"dim": 256, "page": None},
    {"softcap": 3.0, "alibi": "sequence", "sink_dtype": FP32},
    {"fp8": E4M3},
    {"fp8": E4M3, "q_scale": "head"},
]


@pytest.fixture
def gpu():
    if "sm90" not in _core.levels("cuda", 0):
        pytest.skip("needs a Hopper GPU")
    return Target("cuda", "sm90", 0)


def check_on_hopper(gpu, problem):
    (kernel,) = run_and_check(gpu, problem)
    assert kernel.startswith("sm90/Hopper")


@cases("heads", [(2, 2), (8, 2), (14, 2), (9, 3), (12, 1), (64, 1), (71, 1)])
def test_queries_around_a_strip_and_a_block(gpu, heads):
    """One strip, then both of a block; the blocks of a cluster part for an odd number up to 7."""
    each = max(64 // (heads[0] // heads[1]), 1)
    counts = [1, *(each * strips + more for strips in (1, 2, 4, 14, 16) for more in (0, 1))]
    check_on_hopper(gpu, MIXED.but(lengths=tuple((n, n + 70) for n in counts), heads=heads))


@cases(
    "change",
    [
        *VARIANTS,
        {"heads": (7, 1)},
        {"heads": (4, 4), "page": None, "indices": torch.int64},
        {"heads": (3, 3), "dim": 72, "layout": "padded"},
        {"causal": False, "page": 64},
        {"window": (1100, 0), "sink_dtype": BF16},
        {"fp8": E4M3, "dtype": FP16, "dim": 64, "window": (1100, 0)},
        {"fp8": E5M2, "dim": 96, "softcap": 3.0},
        {"fp8": E4M3, "dim": 256, "scale": -0.1},
        {"fp8": E4M3, "dim": 256, "q_scale": "tensor", "dtype": FP16},
    ],
)
@cases("problem", [MIXED, LONG])
def test_split_keys(gpu, problem, change):
    check_on_hopper(gpu, problem.but(**change))


@cases(
    "queries, batch, change, is_hoppers",
    [
        (1, 32, {}, False),
        (2, 2, {}, True),
        (2, 2, {"fp8": E4M3}, True),
        (4, 2, {"causal": False}, False),
        (5, 2, {"causal": False}, True),
        (1, 31, {"dim": 256}, False),
        (1, 32, {"dim": 256}, True),
    ],
)
def test_which_kernel_takes_few_queries(gpu, queries, batch, change, is_hoppers):
    lengths = ((queries, 1100), *[(queries, 40)] * (batch - 1))
    (kernel,) = run_and_check(gpu, MIXED.but(lengths=lengths, **change))
    assert kernel.startswith("sm90/Hopper") == is_hoppers


@cases("keys", [640, 641, 1023, 1024, 1025])
def test_keys_around_the_shortest_split(gpu, keys):
    """The host plans from 1024 keys on, and the device splits from 6 blocks on."""
    problem = MIXED.but(lengths=((20, keys), (1, 300)))
    for hint in (keys, 1 << 20):
        arguments = with_lengths(gpu, problem) | {"max_seqlen_k": hint}
        gpu.run(ops.flash_attn_varlen_func, **arguments)
        Expected.join(problem.expected, torch.cat).check(arguments["out"])


@cases("batch", [32, 33, 384, 385, 900])
def test_long_sequences_among_many_short_ones(gpu, batch):
    """Each of 12 warps plans a run of the sequences, 32 at a time."""
    lengths = [(index % 3, 1 + index * 37 % 50) for index in range(batch)]
    lengths[batch // 2], lengths[-2], lengths[-1] = (1, 4000), (40, 40), (70, 2500)
    check_on_hopper(gpu, MIXED.but(lengths=tuple(lengths), heads=(4, 2)))


def test_one_graph_serves_every_mix_with_the_same_bits(gpu):
    mixes = [
        MIXED.lengths,
        ((1, 3000),) * 7,
        ((0, 0),) * 6 + ((239, 3000),),
        ((30, 30),) * 7,
        ((0, 0),) * 7,
    ]
    q = torch.zeros(239, 8, 128, dtype=BF16, device="cuda")
    k, v = torch.zeros(2, 1400, 16, 2, 128, dtype=BF16, device="cuda")
    table, lengths, offsets = (torch.zeros(size).int().cuda() for size in ((7, 190), 7, 8))
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    options = {"causal": True, "block_table": table, "seqused_k": lengths, "out": out}
    sizes = {"alibi_slopes": None, "max_seqlen_q": len(q), "max_seqlen_k": 3000}
    with torch.cuda.graph(graph):
        ops.flash_attn_varlen_func(q, k, v, offsets, None, **sizes, **options)
    for mix in mixes:
        problem = MIXED.but(lengths=mix)
        given = torch.cat(problem.tensors[0]), *paged(problem), problem.key_lengths()
        for tensor, values in zip((q, k, v, table, lengths), given, strict=True):
            tensor[tuple(map(slice, values.shape))] = values
        offsets.copy_(problem.offsets(0))
        graph.replay()
        Expected.join(problem.expected, torch.cat).check(out[: len(given[0])])
        first = out.clone()
        for _ in range(repeats(10)):
            out.fill_(math.nan)
            graph.replay()
            assert torch.equal(out, first)
    ops.check_errors("cuda")


@cases("size", [1, 1 << 19, 3 << 20, 1 << 23, 1 << 25])
@cases("problem", [MIXED, LONG])
def test_a_short_workspace_means_fewer_shares(gpu, problem, size):
    arguments = arguments_of(gpu, problem) | problem.options(gpu)
    workspace = gpu.inout(torch.full((size,), 0xFF, dtype=torch.uint8))
    ops.flash_attn_varlen_func(**arguments, workspace=workspace)
    Expected.join(problem.expected, torch.cat).check(arguments["out"])
    assert (workspace != 0xFF).any() == (size > 1 << 19)


@cases("change", VARIANTS)
@cases("poisoned", ["k", "v"])
def test_a_hidden_nan_stays_out_of_a_part(gpu, poisoned, change):
    problem = LONG.but(**change).but(page=None)
    arguments = arguments_of(gpu, problem) | problem.options(gpu)
    arguments[poisoned].view(torch.uint8)[-5] = 0xFF
    gpu.run(ops.flash_attn_varlen_func, **arguments)
    assert arguments["out"][-5:].isnan().all()
    problem.expected[0].map(lambda x: x[:-5]).check(arguments["out"][:-5])


@cases("change", [{}, {"fp8": E4M3}])
def test_a_bad_page_in_one_part_clears_its_rows_and_no_others(gpu, change):
    problem = MIXED.but(**change)
    arguments = arguments_of(gpu, problem) | problem.options(gpu)
    arguments["block_table"][0, 70] = -7
    gpu.reports_bad_index("block_table.*-7", ops.flash_attn_varlen_func, **arguments)
    assert not arguments["out"][0].any()
    Expected.join(problem.expected[1:], torch.cat).check(arguments["out"][1:])


def test_a_bad_length_leaves_the_plan_for_the_others(gpu):
    arguments = with_lengths(gpu, MIXED)
    arguments["seqused_k"][0] = 10**9
    gpu.reports_bad_index("seqused_k.*1000000000", ops.flash_attn_varlen_func, **arguments)
    assert not arguments["out"][0].any()
    Expected.join(MIXED.expected[1:], torch.cat).check(arguments["out"][1:])


@cases("dim", [128, 256])
@cases("size, scale", [(2.0**-40, 2.0**36), (2.0**40, 2.0**-44), (2.0**12, 2.0**-4)])
def test_bf16_queries_keep_their_range_on_an_fp8_cache(gpu, dim, size, scale):
    """The last pair overflows fp16 even after scaling, in every third row."""
    problem = MIXED.but(lengths=((40, 200),), fp8=E4M3, dim=dim, scale=scale)
    q, k, v = (x[0].clone() for x in problem.tensors)
    q[::3] *= size
    arguments = arguments_of(gpu, problem) | problem.options(gpu) | {"q": gpu.input(q)}
    gpu.run(ops.flash_attn_varlen_func, **arguments)
    problem.attend(0, q, k, v).map(lambda x: x[::3]).check(arguments["out"][::3])
