"""Which GPU kernel serves a product, and the ways in which those kernels divide their work."""

import concurrent.futures

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.product.reference import truncation_error
from tests.support import assert_close, assert_same_bits, cases
from tests.support.products import assert_product
from tests.support.sanitizer import repeats, threads

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def integers(*shape, dtype=BF16):
    """Sums of their products are exact in fp32, in any order."""
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def exact_linear(input, weight, bias=0):
    """On the CPU, since racecheck takes seconds over each of cuBLAS's fp64 products."""
    product = input.cpu().double() @ weight.cpu().double().T
    return (product.to(input.device) + bias).to(input.dtype)


@cases(
    "m, k, dtype, portable, sm80, sm90",
    [
        (1, 128, BF16, "Dot", "Skinny", "BlockDot"),
        (4, 16384, FP16, "Dot", "Skinny", "BlockDot"),
        (1, 16392, BF16, "Dot", "Skinny", "Streaming"),
        (7, 128, BF16, "Dot", "Skinny", "Streaming"),
        (16, 128, BF16, "Dot", "Skinny", "Streaming"),
        (17, 128, BF16, "Dot", "Split", "Streaming"),
        (64, 128, BF16, "Tiled", "Split", "Streaming"),
        (65, 128, BF16, "Tiled", "CublasLt", "CublasLt"),
        (64, 1536, BF16, "Tiled", "Split", "Streaming"),
        (64, 1600, BF16, "Tiled", "Split", "Streaming"),
        (17, 136, BF16, "Dot", "Split", "Streaming"),
        (17, 56, BF16, "Dot", "Split", "Split"),
        (5, 131, BF16, "Dot", "Split", "Split"),
        (65, 8192, FP16, "Tiled", "CublasLt", "CublasLt"),
        (16, 56, BF16, "Dot", "Skinny", "Skinny"),
        (4, 131, BF16, "Dot", "Dot", "Dot"),
        (4, 128, FP32, "Dot", "Dot", "Dot"),
        (5, 128, FP32, "Dot", "Split", "Split"),
        (64, 128, FP32, "Tiled", "Split", "Split"),
        (65, 128, FP32, "Tiled", "CublasLt", "CublasLt"),
    ],
)
def test_the_kernel_that_runs(target, m, k, dtype, portable, sm80, sm90):
    input, weight, bias = (integers(*shape, dtype=dtype) for shape in ((m, k), (96, k), (96,)))
    out = target.output((m, 96), dtype)
    (kernel,) = target.run(ops.linear, input, weight, bias, out)
    expected = {"portable": portable, "sm80": sm80, "sm90": sm90}[target.level]
    assert kernel.endswith(f"/{expected}Product")
    assert_same_bits(out, exact_linear(input, weight, bias))


@cases("dtype, out_dtype", [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)])
@cases("k", [8, 2040, 2048, 2056, 4096, 4104, 7168])
@cases("m, n", [(1, 257), (3, 32), (64, 2)])
def test_a_routers_few_results(target, m, n, k, dtype, out_dtype):
    input, weight, bias = (
        target.input(integers(*shape, dtype=dtype).cpu(), "padded")
        for shape in ((m, k), (n, k), (n,))
    )
    out = target.output((m, n), out_dtype, "odd")
    kernels = target.run(ops.linear, input, weight, bias, out)
    assert_same_bits(out, exact_linear(input.to(out_dtype), weight, bias))
    assert (kernels == ["sm90/BlockDotProduct"]) == (target.level == "sm90")


# From one short tile to several tiles per block, with ragged last ones.
@pytest.mark.slow
@cases(
    "n, k",
    [
        (8, 16384),
        (208, 6216),
        (900, 4864),
        (1008, 1624),
        (4608, 3584),
        (8450, 704),
        (12016, 456),
        (24016, 200),
        (17000, 192),
        (50257, 320),
    ],
)
@cases("m", [1, 8, 9, 16, 24, 33, 64, 65, 257, 2200])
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


# From one part to many, with a short last one.
@pytest.mark.slow
@cases("n, k", [(127, 8200), (129, 1001), (5000, 777), (34000, 136)])
@cases("m, dtype", [(5, FP32), (17, BF16), (32, FP32), (33, FP16), (64, FP32), (64, BF16)])
def test_split_sums(target, m, n, k, dtype):
    input, weight, bias = (integers(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
    out = target.output((m, n), dtype)
    target.run(ops.linear, input, weight, bias, out)
    assert_same_bits(out, exact_linear(input, weight, bias))


@pytest.mark.slow
@cases(
    "m, n, k",
    [
        (64, 9000, 28672),
        (65, 8, 2056),
        (129, 1001, 3000),
        (500, 3584, 18944),
        (700, 4600, 4104),
        (2100, 8200, 5000),
    ],
)
def test_long_fp16_sums_are_as_accurate_as_cublas(target, m, n, k):
    input, weight, bias = (
        torch.randn(shape, dtype=FP16, device="cuda") for shape in ((m, k), (n, k), (n,))
    )
    out = target.output((m, n), FP16)
    target.run(ops.linear, input, weight, bias, out)
    assert_product(out, input, weight.T, bias, term_error=truncation_error(k))
    exact = torch.nn.functional.linear(input.double(), weight.double(), bias.double())
    theirs = torch.nn.functional.linear(input, weight, bias)
    assert (out - exact).norm() <= 1.05 * (theirs - exact).norm()


@pytest.mark.slow
@cases("b_is_row_major", [False, True])
@cases("batch, b_batch, m", [(1, 1, 70), (3, 3, 130), (3, 1, 9)])
def test_deep_batches_with_an_addend_in_place(target, batch, b_batch, m, b_is_row_major):
    a, b = integers(batch, m, 2056, dtype=FP16), integers(b_batch, 4000, 2056, dtype=FP16).mT
    b = (b.contiguous() if b_is_row_major else b).expand(batch, -1, -1)
    c = integers(batch, m, 4000, dtype=FP16)
    expected = 0.5 * (a.double() @ b.double()) - 2 * c.double()
    target.run(ops.gemm, a, b, 0.5, -2.0, 0, 0, c)
    assert_same_bits(c, expected.half())


def test_infinity_survives_a_long_fp16_sum(target):
    input, weight = integers(130, 8192, dtype=FP16), integers(72, 8192, dtype=FP16)
    input[3, 0], input[100, 5000], weight[7, 9] = torch.inf, -torch.inf, torch.nan
    out = target.output((130, 72), FP16)
    target.run(ops.linear, input, weight, None, out)
    assert_close(out, input.cpu().double() @ weight.cpu().double().T)


@cases("m, n", [(1, 128), (1, 2048), (16, 2048), (64, 2048), (200, 2048)])
def test_weights_may_come_from_the_kernel_just_before(m, n):
    """Launches overlap, so a product that read its weights early would see the old ones."""
    input, weight, step = integers(m, 2048), integers(n, 2048), integers(n, 2048)
    expected = [exact_linear(input, weight + (i + 1) * step) for i in range(repeats(8))]
    outs = [torch.full_like(one, torch.nan) for one in expected]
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
            outs = torch.full((repeats(20), m, 64), torch.nan, dtype=BF16, device="cuda")
            kernels = _core.kernels_run_by(
                lambda: [ops.linear(input, weight, None, out) for out in outs]
            )
            return set(kernels), bool((outs.cpu() == exact_linear(input, weight).cpu()).all())

    with concurrent.futures.ThreadPoolExecutor(threads(4)) as pool:
        assert list(pool.map(multiply, range(70, 78))) == [({"sm80/CublasLtProduct"}, True)] * 8


def test_fp32_is_not_rounded_to_tf32():
    input = torch.full((256, 256), 1 + 2**-20, device="cuda")
    out = torch.full_like(input, torch.nan)
    ops.linear(input, torch.eye(256, device="cuda"), None, out)
    assert torch.equal(out, input)
