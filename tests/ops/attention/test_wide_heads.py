"""Heads of more than 256 elements, such as Gemma 4's of 512, in every operator."""

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected, attend
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.support import cases, smoke
from tests.support.attention import Problem

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn

SIZES = [
    {"dim": dim, "value_dim": value_dim}
    for dim, value_dim in ((264, 264), (320, 256), (384, 384), (576, 576), (64, 512), (575, 513))
]
OPTIONS = [
    {"dtype": FP16, "page": None},
    {"dtype": FP32},
    {"window": (20, 0), "page": 5},
    {"sink_dtype": FP32, "softcap": 2.0, "alibi": "head"},
    {"fp8": E4M3},
]
DECODE = Problem(((1, 200), (1, 0), (1, 33)), BF16, (16, 2), 512, page=16, scale=0.05)
PREFILL = Problem(((70, 70), (1, 33), (0, 5), (33, 129), (9, 0)), BF16, (4, 2), 512, causal=True)
LARGE = Problem(((700, 900), (1, 3000), (300, 300)), BF16, (16, 2), 512, page=16, causal=True)


@pytest.mark.parametrize(
    "problem",
    [
        smoke(DECODE),
        *(DECODE.but(**changes) for changes in SIZES + OPTIONS),
        DECODE.but(lengths=((1, 1100),), heads=(4, 1)),
        DECODE.but(lengths=((3, 130), (3, 2)), causal=True),
    ],
    ids=str,
)
def test_decode(target, problem):
    kvcache.run_and_check(target, kvcache.arguments_of(target, problem), problem.expected)


@pytest.mark.parametrize(
    "problem",
    [
        smoke(PREFILL),
        *(PREFILL.but(**changes) for changes in SIZES + OPTIONS),
        PREFILL.but(causal=False, page=64),
        PREFILL.but(lengths=((63, 63), (64, 64), (65, 65)), heads=(1, 1)),
        pytest.param(LARGE, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_prefill(target, problem):
    varlen.run_and_check(target, problem)


@cases("queries", [1, 40])
def test_values_that_are_a_slice_of_the_keys(target, queries):
    problem = Problem(((queries, 90),), BF16, (4, 2), 576, 512, causal=True, latent=True)
    arguments = varlen.arguments_of(target, problem) | problem.options(target)
    target.run(ops.flash_attn_varlen_func, **arguments | {"v": arguments["k"][..., :512]})
    Expected.join(problem.expected, torch.cat).check(arguments["out"])


@cases("dim", [512, 576])
@cases("queries", [1, 40])
def test_a_dense_batch_under_a_mask(target, queries, dim):
    q, k, v = (torch.randn(2, 2, tokens, dim).to(BF16) for tokens in (queries, 70, 70))
    mask, out = torch.rand(queries, 70) > 0.3, target.output(q.shape, BF16)
    target.run(ops.scaled_dot_product_attention, *map(target.input, (q, k, v, mask)), out=out)
    attend(q, k, v, bias=mask.double().log()).check(out)
