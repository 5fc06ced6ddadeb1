"""Too few rows to share among the CPU's threads, which then split their keys as well."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import attend
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_mla_with_kvcache as mla
from tests.support import cases
from tests.support.attention import Problem

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn

pytestmark = pytest.mark.usefixtures("two_threads")

CHUNK = Problem(((20, 1100),), BF16, (2, 1), 40, page=16, causal=True)


@pytest.mark.parametrize(
    "problem",
    [
        *(CHUNK.but(lengths=((20, keys),)) for keys in (255, 256, 257, 1100)),
        CHUNK.but(dtype=FP32, sink_dtype=FP32, causal=False),
        CHUNK.but(window=(700, 0), softcap=2.0, alibi="head"),
        CHUNK.but(fp8=E4M3, q_scale="head", heads=(4, 2)),
        CHUNK.but(lengths=((600, 600),), heads=(1, 1)),
        CHUNK.but(lengths=((1, 900), (70, 700), (0, 5), (13, 20), (3, 0))),
    ],
    ids=str,
)
def test_a_chunk_on_a_long_cache(target, problem):
    varlen.run_and_check(target, problem)


@cases("fp8", [None, E4M3])
def test_latent_heads(target, fp8):
    mla.run_and_check(target, mla.latent(40, 1, 800, fp8=fp8))


def test_a_hidden_nan_in_one_split(target):
    arguments = varlen.arguments_of(target, CHUNK.but(page=None)) | CHUNK.options(target)
    arguments["v"][-1] = math.nan
    target.run(ops.flash_attn_varlen_func, **arguments)
    assert arguments["out"][-1].isnan().all()
    CHUNK.expected[0].map(lambda x: x[:-1]).check(arguments["out"][:-1])


@cases("queries", [2, 40])
def test_a_mask_hides_whole_splits_of_keys_that_are_the_values(target, queries):
    q, k = torch.randn(1, 1, queries, 32), torch.randn(1, 1, 1100, 32)
    mask = (torch.rand(queries, 1100) > 0.3) & (torch.arange(1100) > 700)
    expected = attend(q, k, k, bias=mask.double().log())
    k[..., :700, :] = math.nan
    q, k, mask, out = *map(target.input, (q, k, mask)), target.output(q.shape, FP32)
    target.run(ops.scaled_dot_product_attention, q, k, k, mask, out=out)
    expected.check(out)
