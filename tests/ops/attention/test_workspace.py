"""A short workspace means fewer splits of the keys, in every kernel, and never an error."""

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.ops.attention import test_flash_mla_with_kvcache as mla
from tests.support.attention import Problem

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn

# Few rows on long caches, whose keys a GPU splits if it can.
DECODE = Problem(((1, 1500), (1, 3), (1, 700)), BF16, page=16, sink_dtype=FP32)
CHUNK = Problem(((24, 1500),), BF16, page=16, causal=True)
PROBLEMS = [
    DECODE,
    DECODE.but(lengths=((1, 2100),), dim=128),
    DECODE.but(dtype=FP32),
    DECODE.but(dim=512, heads=(2, 1)),
    CHUNK,
    CHUNK.but(dtype=FP32),
    CHUNK.but(lengths=((1, 900), (40, 1100), (0, 9), (3, 70)), dim=128),
    CHUNK.but(dim=128, fp8=E4M3, q_scale="head"),
    mla.latent(4, 1, 900),
    mla.latent(40, 1, 600, 5),
]


def call_of(target, problem):
    """The operator, its arguments, and how its sequences' results are joined."""
    if problem.latent:
        return ops.flash_mla_with_kvcache, mla.arguments_of(target, problem), torch.stack
    if all(queries == 1 for queries, _ in problem.lengths):
        return ops.flash_attn_with_kvcache, kvcache.arguments_of(target, problem), torch.stack
    arguments = varlen.arguments_of(target, problem) | problem.options(target)
    return ops.flash_attn_varlen_func, arguments, torch.cat


@pytest.mark.one_width
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_any_workspace_will_do(target, problem):
    if target.device == "cpu":
        pytest.skip("the CPU takes no workspace")
    operator, arguments, join = call_of(target, problem)
    expected = Expected.join(problem.expected, join)
    for size in (0, 5000, 30_000, 200_000, 1_000_000):
        arguments["out"].fill_(torch.nan)
        workspace = target.output((size,), torch.uint8, "offset")
        target.run(operator, **arguments, workspace=workspace)
        expected.check(arguments["out"])


def test_a_long_enough_workspace_is_used(target):
    if target.device == "cpu":
        pytest.skip("the CPU takes no workspace")
    problem = DECODE.but(lengths=((1, 4000),), heads=(1, 1))
    operator, arguments, _ = call_of(target, problem)
    workspace = target.inout(torch.zeros(2**16, dtype=torch.uint8))
    target.run(operator, **arguments, workspace=workspace)
    assert workspace.any()
