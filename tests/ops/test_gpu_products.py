"""Which GPU kernel serves a product, and the ways in which those kernels divide their work."""

import concurrent.futures

import pytest
import torch

from infini import ops
from infini.ops import _core
from tests.support import assert_same_bits, cases

pytestmark = pytest.mark.cuda

BF16, FP32 = torch.bfloat16, torch.float32


def integers(*shape, dtype=BF16):
    """Sums of their products are exact in fp32, in any order."""
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def exact_linear(input, weight, bias=0):
    return (input.double() @ weight.double().T + bias).to(input.dtype)


@cases(
    "m, k, dtype, portable, sm80, sm90",
    [
        (1, 128, BF16, "Dot", "Skinny", "Streaming"),
        (16, 128, BF16, "Dot", "Skinny", "Streaming"),
        (17, 128, BF16, "Dot", "CublasLt", "Streaming"),
        (64, 128, BF16, "Tiled", "CublasLt", "Streaming"),
        (65, 128, BF16, "Tiled", "CublasLt", "CublasLt"),
        (64, 1536, BF16, "Tiled", "CublasLt", "Streaming"),
        (64, 1600, BF16, "Tiled", "CublasLt", "CublasLt"),
        (16, 136, BF16, "Dot", "Skinny", "Skinny"),
        (4, 131, BF16, "Dot", "Dot", "Dot"),
        (4, 128, FP32, "Dot", "Dot", "Dot"),
        (5, 128, FP32, "Dot", "CublasLt", "CublasLt"),
        (33, 128, FP32, "Tiled", "CublasLt", "CublasLt"),
    ],
)
def test_the_kernel_that_runs(target, m, k, dtype, portable, sm80, sm90):
    input, weight, bias = (integers(*shape, dtype=dtype) for shape in ((m, k), (96, k), (96,)))
    out = target.output((m, 96), dtype)
    (kernel,) = target.run(ops.linear, input, weight, bias, out)
    expected = {"portable": portable, "sm80": sm80, "sm90": sm90}[target.level]
    assert kernel.endswith(f"/{expected}Product")
    assert_same_bits(out, exact_linear(input, weight, bias))


# From one short tile to several tiles per block, with ragged last ones.
@cases("n, k", [(8, 16384), (900, 4864), (4608, 3584), (8450, 704), (17000, 192), (50257, 320)])
@cases("m", [1, 8, 9, 16, 24, 33, 64])
def test_every_division_of_the_work(m, n, k):
    input, weight, bias = integers(m, k), integers(n, k), integers(n)
    out = torch.full((m, n), torch.nan, dtype=BF16, device="cuda")
    ops.linear(input, weight, bias, out)
    assert torch.equal(out, exact_linear(input, weight, bias))

    half = n // 2
    fused, unfused = (torch.full_like(out[:, :half], torch.nan) for _ in range(2))
    ops.linear_silu_and_mul(input, weight[: 2 * half], bias[: 2 * half], fused)
    ops.silu_and_mul(out[:, : 2 * half], unfused)
    assert torch.equal(fused, unfused)


@cases("m", [1, 16, 64, 200])
def test_weights_may_come_from_the_kernel_just_before(m):
    """Launches overlap, so a product that read its weights early would see the old ones."""
    input, weight, step = integers(m, 2048), integers(2048, 2048), integers(2048, 2048)
    expected = [exact_linear(input, weight + (i + 1) * step) for i in range(8)]
    outs = [torch.empty_like(one) for one in expected]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for out in outs:
            ops.add(weight, step, weight)
            ops.linear(input, weight, None, out)
    graph.replay()
    assert torch.equal(torch.stack(outs), torch.stack(expected))


def test_threads_share_the_library():
    def multiply(m):
        with torch.cuda.stream(torch.cuda.Stream()):
            input, weight = integers(m, 8192), integers(64, 8192)
            outs = torch.empty(20, m, 64, dtype=BF16, device="cuda")
            kernels = _core.kernels_run_by(
                lambda: [ops.linear(input, weight, None, out) for out in outs]
            )
            return set(kernels), bool((outs == exact_linear(input, weight)).all())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(multiply, range(70, 78))) == [({"sm80/CublasLtProduct"}, True)] * 8


def test_fp32_is_not_rounded_to_tf32():
    input = torch.full((256, 256), 1 + 2**-20, device="cuda")
    out = torch.empty_like(input)
    ops.linear(input, torch.eye(256, device="cuda"), None, out)
    assert torch.equal(out, input)
