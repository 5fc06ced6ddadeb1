"""What only NVIDIA's kernels for wide heads can get wrong: their bands, runs and loaders."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected, attend
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.ops.attention import test_flash_mla_with_kvcache as mla
from tests.support import cases
from tests.support.attention import Problem
from tests.support.sanitizer import repeats

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KERNELS = {
    "portable": ["portable/GeneralAttention"],
    "sm80": ["sm80/MmaWideAttention"],
    "sm90": ["sm90/HopperWideAttention"],
}
MIXED = Problem(((150, 150), (1, 700), (0, 9), (33, 333), (2, 0)), BF16, (8, 2), 512, causal=True)


@pytest.mark.parametrize(
    "problem",
    [
        # One tile to eight, paired or not, and more rows than a band holds.
        *(mla.latent(heads, 1, 300, 64, 0) for heads in (20, 64, 65, 129, 520)),
        *(mla.latent(40, queries, 300, 3, causal=True) for queries in (2, 4, 13)),
        mla.latent(128, 5, 200, causal=True, sink_dtype=FP32),
        # Runs that hold many sequences, and several lookups in the page table.
        mla.latent(8, 1, *range(0, 400, 2), 2500, page=8),
        mla.latent(72, 1, *range(0, 400, 5), 2500, page=16),
        *(mla.latent(72, 2, 260, 70, causal=True, page=page) for page in (1, 12, 24, 32, 128)),
        *(mla.latent(16, 1, 500, 70, fp8=fp8, dtype=FP16) for fp8 in (E4M3, E5M2)),
        *(mla.latent(16, 1, 200, 70, dim=c + r, value_dim=c) for c, r in ((256, 8), (504, 16))),
        mla.latent(16, 1, 200, 70, dim=272, value_dim=16, fp8=E4M3),
    ],
    ids=str,
)
def test_latent(target, problem):
    assert mla.run_and_check(target, problem) == KERNELS[target.level]


@cases(
    "change",
    [
        {},
        {"dtype": FP16, "causal": False, "page": 16},
        {"heads": (3, 3), "page": 64},
        {"heads": (7, 1), "window": (100, 0), "page": 16},
        {"causal": False, "window": (70, 9), "page": 3},
        {"softcap": 2.0, "alibi": "sequence", "sink_dtype": BF16},
        {"scale": -0.05, "layout": "padded"},
        {"fp8": E4M3, "page": 16},
        {"dim": 576, "value_dim": 264},
        {"dim": 8, "value_dim": 512},
        {"lengths": ((400, 400), (400, 400))},
        {"lengths": ((1, 90), (1, 200)), "heads": (140, 140)},
    ],
)
def test_separate_values(target, change):
    assert varlen.run_and_check(target, MIXED.but(**change)) == KERNELS[target.level]


@cases("fp8", [E4M3, E5M2])
@cases("dtype", [BF16, FP16])
def test_every_fp8_number_is_widened_exactly(target, dtype, fp8):
    """A sequence for each, as the only value that it has."""
    cache = torch.arange(256, dtype=torch.uint8)[:, None, None].repeat(1, 8, 512).view(fp8)
    q, out = torch.zeros(256, 1, 1, 512, dtype=dtype), target.output((256, 1, 1, 512), dtype)
    keys, one = torch.zeros(256, 8, 1, 512).to(fp8), target.input(torch.ones(1))
    tensors = map(target.input, (q, keys, cache[:, :, None]))
    options = {"cache_seqlens": 1, "k_scale": one, "v_scale": one, "out": out}
    assert target.run(ops.flash_attn_with_kvcache, *tensors, **options) == KERNELS[target.level]
    expected = cache[:, :1, None].to(dtype)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@cases("mask_dtype", [torch.bool, BF16, FP32])
@cases("queries", [1, 300])
def test_masks(target, queries, mask_dtype):
    """Each head has its own, the first query sees nothing, and hidden padding holds NaN."""
    q, (k, v) = torch.randn(2, 4, queries, 512).to(BF16), torch.randn(2, 2, 2, 200, 512).to(BF16)
    seen = torch.rand(2, 4, queries, 200) > 0.3
    seen[0, :, 0] = seen[1, ..., 150:] = False
    bias = seen.double().log()
    if mask_dtype != torch.bool:
        bias += torch.randn(200).to(BF16)
    mask = seen if mask_dtype == torch.bool else bias
    expected = attend(q, k, v, bias=bias)
    k[1, :, 150:] = v[1, :, 150:] = math.nan
    tensors, out = map(target.input, (q, k, v, mask.to(mask_dtype))), target.output(q.shape, BF16)
    kernels = target.run(ops.scaled_dot_product_attention, *tensors, enable_gqa=True, out=out)
    assert kernels == KERNELS[target.level]
    expected.check(out)


@cases("page", [None, 16])
def test_left_pads(target, page):
    problem, pads = Problem(((2, 200), (2, 70)), BF16, (8, 2), 512, page=page), [67, 3]
    arguments = kvcache.arguments_of(target, problem)
    arguments["cache_leftpad"] = target.input(torch.tensor(pads))
    sequences = enumerate(zip(*problem.tensors, pads, strict=True))
    expected = [problem.attend(i, q, k[pad:], v[pad:]) for i, (q, k, v, pad) in sequences]
    assert kvcache.run_and_check(target, arguments, expected) == KERNELS[target.level]


@cases("change", [{}, {"latent": True}, {"page": 5}, {"fp8": E4M3}])
def test_many_short_bands_give_the_same_bits_every_time(target, change):
    """With bands of a block or two, every buffer is refilled the moment it is released."""
    problem = MIXED.but(lengths=((70, 131), (40, 0), (3, 20)) * repeats(12), **change)
    arguments = varlen.arguments_of(target, problem) | problem.options(target)
    if problem.latent:
        arguments["v"] = arguments["k"]
    assert target.run(ops.flash_attn_varlen_func, **arguments) == KERNELS[target.level]
    out, graph = arguments["out"], torch.cuda.CUDAGraph()
    Expected.join(problem.expected, torch.cat).check(out)
    first = out.clone()
    with torch.cuda.graph(graph):
        ops.flash_attn_varlen_func(**arguments)
    for _ in range(repeats(30)):
        out.fill_(math.nan)
        graph.replay()
        assert torch.equal(out, first)
