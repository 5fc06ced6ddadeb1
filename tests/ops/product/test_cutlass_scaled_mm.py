import pytest
import torch

from infini import ops
from infini.ops._records.product.reference import scaled
from infini.ops._records.product.scaled import FP8_TERM_ERROR
from tests.support import LAYOUTS, assert_close, cases, smoke
from tests.support.products import FP8_SCALES, assert_product, random_factor, scale_shapes

FP8 = torch.float8_e4m3fn

# m, n, k.
SIZES = [
    smoke((20, 64, 128)),
    *((m, 72, 320) for m in (1, 2, 4, 5, 8, 9, 16, 17, 33, 64, 65)),
    *((m, n, k) for m in (3, 40) for n, k in ((1, 1), (7, 3), (33, 63), (48, 1025), (16, 2064))),
    (300, 520, 1100),
    (0, 8, 16),
    (4, 0, 16),
    (5, 8, 0),
]


def check(
    target, size, dtype, per_line=(True, True), has_bias=True, layout="contiguous", b_layout=None
):
    m, n, k = size
    a = target.input(torch.randint(-128, 128, (m, k), dtype=torch.int8), layout)
    b = target.input(torch.randint(-128, 128, (n, k), dtype=torch.int8), b_layout or layout).T
    scale_a = target.input(torch.randn((m, 1) if per_line[0] else ()) / 100, layout)
    scale_b = target.input(torch.randn((1, n) if per_line[1] else (1,)) / 100, layout)
    bias = target.input(torch.randn(n).to(dtype), layout) if has_bias else None
    out = target.output((m, n), dtype, layout)
    target.run(ops.cutlass_scaled_mm, a, b, scale_a, scale_b, bias, dtype, out)
    a, b, scale_a, scale_b = (x.cpu().double() for x in (a, b, scale_a, scale_b))
    expected = (a @ b) * scale_a * scale_b
    # A bias of up to 4 can cancel against a product that was rounded in fp32.
    assert_close(out, expected + (bias.cpu() if has_bias else 0), scale=2**-10 * has_bias)


@cases("dtype", [torch.float16, torch.bfloat16])
@cases("size", SIZES)
def test_sizes(target, size, dtype):
    check(target, size, dtype)


@cases("has_bias", [False, True])
@cases("per_line", [(False, False), (True, False), (False, True)])
def test_scales_and_bias(target, per_line, has_bias):
    check(target, (19, 40, 64), torch.float16, per_line, has_bias)


@cases("m", [2, 35])
@cases("layout, b_layout", [*((x, x) for x in LAYOUTS[1:]), ("contiguous", "transposed")])
def test_layouts(target, layout, b_layout, m):
    check(target, (m, 48, 80), torch.bfloat16, layout=layout, b_layout=b_layout)


@cases("m", [1, 9])
def test_the_longest_sum_is_exact(target, m):
    """One column reaches the largest sum; the other cancels to 127, which fp32 would lose."""
    k = 2**17 - 1
    a, b = torch.full((m, k), -128, dtype=torch.int8), torch.full((2, k), -128, dtype=torch.int8)
    b[1, : k // 2], b[1, k // 2 :] = 127, -127
    a[:, -1], b[1, -1] = -127, -1
    one, out = target.input([1.0]), target.output((m, 2), torch.bfloat16)
    target.run(
        ops.cutlass_scaled_mm, target.input(a), target.input(b).T, one, one, None, out.dtype, out
    )
    assert_close(out, [[2**14 * k - 128, 127]] * m)


@pytest.mark.one_width
@cases("scales", FP8_SCALES)
@cases(
    "size",
    [
        (1, 136, 256),
        (8, 7, 3),
        (16, 130, 1040),
        (33, 264, 2064),
        (64, 72, 4096),
        (70, 129, 129),
        (130, 136, 400),
    ],
)
def test_fp8(target, size, scales):
    m, n, k = size
    a, weight = random_factor((m, k), FP8), random_factor((n, k), FP8)
    scale_a, scale_b = (torch.rand(shape) + 0.5 for shape in scale_shapes(scales, *size))
    bias, out = random_factor(n, torch.float16), target.output((m, n), torch.float16)
    placed = [target.input(x, "transposed") for x in (weight.T, scale_a, scale_b, bias)]
    target.run(ops.cutlass_scaled_mm, target.input(a), *placed, out.dtype, out)
    factors = scaled(a, scale_a), scaled(weight.T, scale_b)
    assert_product(out, *factors, bias, term_error=FP8_TERM_ERROR)


@pytest.mark.one_width
@cases("m", [1, 65])
@cases("first, last", [(0, 7), (1, 4), (2, 5)])
def test_fp8_sums_move_to_fp32_every_128_terms(target, m, first, last):
    """Beside 2^16, tensor cores would drop the ones. Here it has its block of 128 to itself."""
    a, weight = torch.ones(m, 8, 128), torch.ones(16, 8, 128)
    a[:, [first, last]] = 0
    a[:, first, 0], a[:, last, 0], weight[:, [first, last], 0] = 256, -256, 256
    a, weight = (target.input(x.flatten(1).to(FP8)) for x in (a, weight))
    one, out = target.input([1.0]), target.output((m, 16), torch.float16)
    target.run(ops.cutlass_scaled_mm, a, weight.T, one, one, None, out.dtype, out)
    assert_close(out, [[6.0 * 128] * 16] * m)


@cases("m", [1, 65])
def test_the_last_block_of_fp8_scales_may_be_partial(target, m):
    a, weight = (target.input(torch.ones(rows, 128).to(FP8)) for rows in (m, 130))
    scales = target.input([1.0]), target.input([[2.0], [3.0]]).T
    out = target.output((m, 130), torch.bfloat16)
    target.run(ops.cutlass_scaled_mm, a, weight.T, *scales, None, out.dtype, out)
    assert_close(out, [[256.0] * 128 + [384.0] * 2] * m)


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8)


@cases(
    "changes, pattern",
    [
        ({"a": torch.ones(2, 4)}, "cutlass_scaled_mm: a .*int8.*float32"),
        ({"b": int8(5, 3)}, r"b .*\[4, 3\].*\[5, 3\]"),
        ({"a": int8(2, 2**17), "b": int8(2**17, 3)}, "a .*at most 131071.*131072"),
        ({"scale_a": torch.ones(1, 2)}, r"scale_a .*\[2, 1\].*\[1, 2\]"),
        ({"scale_b": torch.ones(1).half()}, "scale_b .*float32.*float16"),
        ({"bias": torch.ones(2).half()}, r"bias .*\[3\].*\[2\]"),
        ({"bias": torch.ones(3)}, "bias .*float32"),
        ({"out_dtype": torch.float32}, "out_dtype .*float32"),
        ({"out_dtype": torch.bfloat16}, "out .*bfloat16.*float16"),
        ({"out": torch.ones(3, 2).half()}, r"out .*\[2, 3\].*\[3, 2\]"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = {
        "a": int8(2, 4),
        "b": int8(4, 3),
        "scale_a": torch.ones(1),
        "scale_b": torch.ones(1),
    }
    arguments |= {"out_dtype": torch.float16, "out": torch.ones(2, 3).half(), **changes}
    placed = {k: target.inout(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
    target.refuses(ValueError, pattern, ops.cutlass_scaled_mm, **placed)
