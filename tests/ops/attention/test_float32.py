"""fp32 attention, which NVIDIA's tensor cores compute from parts of each number."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected, attend
from tests.ops.attention.test_flash_attn_varlen_func import arguments_of
from tests.support import cases
from tests.support.attention import Problem

BATCH = Problem(((63, 31), (1, 32), (65, 97), (0, 5), (33, 0)), torch.float32, heads=(3, 3))
PROBLEMS = [
    *(BATCH.but(dim=dim) for dim in (4, 32, 36, 128)),
    BATCH.but(dim=256, causal=True),
    BATCH.but(dim=20, value_dim=132, heads=(7, 1), page=5, causal=True),
    BATCH.but(window=(40, 3), softcap=2.0, alibi="sequence", sink_dtype=torch.float32),
    BATCH.but(lengths=((20, 1500),), page=16, causal=True),
]


def sdpa(target, q, k, v):
    out = target.output((*q.shape[:-1], v.shape[-1]), torch.float32)
    target.run(ops.scaled_dot_product_attention, *map(target.input, (q, k, v)), out)
    return out.cpu()


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_tiles_and_options(target, problem):
    arguments = arguments_of(target, problem) | problem.options(target)
    kernels = target.run(ops.flash_attn_varlen_func, **arguments)
    Expected.join(problem.expected, torch.cat).check(arguments["out"])
    if target.level in ("sm80", "sm90"):
        assert kernels == ["sm80/Float32Attention"]


@cases("offset", [0.0, 3.0])
def test_as_accurate_as_fp32_arithmetic(target, offset):
    """With an offset all terms have one sign, so that errors which lean one way add up."""
    q, k, v = torch.randn(3, 2, 256, 64)
    v += offset
    expected = attend(q, k, v).out
    plain = (q @ k.mT / 8).softmax(-1) @ v
    assert (sdpa(target, q, k, v) - expected).norm() < 4 * (plain - expected).norm()


@cases("value", [math.inf, -math.inf, torch.finfo().max / 64, torch.finfo().tiny])
def test_extreme_values(target, value):
    q, k, v = torch.zeros(1, 70, 8), torch.zeros(1, 32, 8), torch.ones(1, 32, 8)
    v[..., 3] = value
    torch.testing.assert_close(sdpa(target, q, k, v), v[:, :1].expand_as(q), rtol=1e-6, atol=0)


def test_a_key_of_minus_infinity_has_no_weight(target):
    q, k, v = torch.ones(1, 70, 8), torch.zeros(1, 2, 8), torch.randn(1, 2, 8)
    k[0, 0, 5] = -math.inf
    torch.testing.assert_close(sdpa(target, q, k, v), v[:, 1:].expand_as(q))
