"""`linear`, and through it the sizes at which product kernels change their ways."""

import pytest
import torch

from infini import ops
from infini.ops._records.product.reference import truncation_error
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.products import assert_product, random_factor

ROWS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 20, 21, 24, 25, 31, 32, 33, 48, 63, 64, 65)

# m, n, k.
SIZES = [
    smoke((1, 576, 576)),
    smoke((70, 96, 128)),
    *((m, 136, 320) for m in ROWS),
    *((m, n, k) for m in (1, 6, 40) for n, k in ((1, 1), (1, 70), (5, 1), (33, 31), (47, 257))),
    *((m, 24, k) for m in (3, 20) for k in (8, 64, 255, 256, 511, 512, 513, 1032)),
    # Deeper than one packed block, wider than one tile, and taller than one.
    (2, 9, 20000),
    (12, 40, 17000),
    (1, 9000, 64),
    (9, 9000, 40),
    (530, 560, 600),
    (900, 20, 72),
    # Sums that a GPU shares between blocks.
    (40, 24, 3080),
    (130, 40, 2120),
    (0, 8, 8),
    (3, 0, 8),
    (2, 3, 0),
    (40, 35, 0),
]

# Enough work for every SM of a GPU, and for splits of k.
LARGE_SIZES = [(m, n, k) for m in (1, 8, 16, 33, 64, 300) for n, k in ((4096, 4096), (1000, 7176))]


def check(target, shapes, dtype, layouts=("contiguous",) * 3):
    input_shape, weight_shape, bias_shape = shapes
    input = target.input(random_factor(input_shape, dtype), layouts[0])
    weight = target.input(random_factor(weight_shape, dtype), layouts[1])
    bias = (
        None if bias_shape is None else target.input(random_factor(bias_shape, dtype), layouts[2])
    )
    out = target.output((*input_shape[:-1], *weight_shape[:-1]), dtype, layouts[2])
    kernels = target.run(ops.linear, input, weight, bias, out)
    truncates = target.level in ("sm80", "sm90") and dtype != torch.float32
    error = truncation_error(input_shape[-1]) if truncates else 0
    assert_product(out, input, weight.t(), bias, term_error=error)
    return kernels


@cases("dtype", FLOATS)
@cases("size", SIZES)
def test_sizes(target, size, dtype):
    m, n, k = size
    check(target, ((m, k), (n, k), (n,) if (m + n) % 3 else None), dtype)


@cases("m", [1, 12])
def test_equal_terms_meet_the_bound_for_errors_that_all_lean_one_way(target, m):
    k = 2**16
    input, weight = torch.full((m, k), 0.1), torch.ones(3, k)
    out = target.output((m, 3), torch.float32)
    target.run(ops.linear, target.input(input), target.input(weight), None, out)
    exact = k * input[0, 0].item()
    assert ((out.cpu().double() - exact).abs() <= 2**-24 * k * exact).all()


@pytest.mark.slow
@cases("dtype", FLOATS)
@cases("size", LARGE_SIZES)
def test_large_sizes(target, size, dtype):
    m, n, k = size
    check(target, ((m, k), (n, k), (n,)), dtype)


@cases(
    "m, dtype", [(1, torch.float16), (3, torch.bfloat16), (19, torch.float32), (70, torch.bfloat16)]
)
@cases("layout", LAYOUTS[1:])
@cases("operand", ["input", "weight", "out", "all"])
def test_layouts(target, operand, layout, m, dtype):
    layouts = [
        layout if operand in (name, "all") else "contiguous" for name in ("input", "weight", "out")
    ]
    check(target, ((m, 96), (72, 96), (72,)), dtype, layouts)


@cases("layout", ["contiguous", "padded", "transposed"])
@cases(
    "input, weight, bias",
    [
        ((16,), (5, 16), (5,)),
        ((2, 3, 16), (5, 16), (5,)),
        ((3, 1, 16), (5, 16), None),
        ((2, 3, 4, 16), (5, 16), ()),
        ((2, 3, 16), (5, 16), (2, 1, 5)),
        ((3, 16), (5, 16), (3, 1)),
        ((3, 16), (16,), (3,)),
        ((16,), (16,), ()),
        ((2, 0, 16), (5, 16), (5,)),
    ],
)
def test_ranks(target, input, weight, bias, layout):
    check(target, (input, weight, bias), torch.bfloat16, [layout, "contiguous", layout])


@cases("dtype", FLOATS)
@cases("m", [1, 4, 16, 70])
def test_nan_and_infinity_stay_in_their_row_and_column(target, m, dtype):
    input, weight = torch.ones(m, 72, dtype=dtype), torch.ones(40, 72, dtype=dtype)
    input[-1, -1], weight[3, 0], weight[-1, -1] = torch.inf, torch.nan, -1
    out = target.output((m, 40), dtype)
    target.run(ops.linear, target.input(input), target.input(weight), None, out)
    assert_close(out, input.double() @ weight.double().T)


@cases("m", [1, 16, 70])
def test_sums_are_kept_in_fp32(target, m):
    """Both halves of the sum overflow fp16, and the bias is below their last place."""
    input = torch.full((m, 2048), 256, dtype=torch.float16)
    weight = torch.ones(16, 2048, dtype=torch.float16)
    weight[:, 1024:] = -1
    bias, out = torch.full((16,), 0.5, dtype=torch.float16), target.output((m, 16), torch.float16)
    target.run(ops.linear, target.input(input), target.input(weight), target.input(bias), out)
    assert_close(out, torch.full((m, 16), 0.5))


@cases("dtype, large", [(torch.float16, 2048), (torch.bfloat16, 256)])
@cases(
    "m, n, k, bias_shape, layout",
    [
        (16, 72, 96, (72,), "offset"),
        *((70, 72, 96, (72,), layout) for layout in ("contiguous", "offset", "strided")),
        (70, 72, 96, (70, 1), "contiguous"),
        (70, 72, 96, (), "contiguous"),
        (70, 71, 96, (71,), "contiguous"),
        (70, 72, 97, (72,), "contiguous"),
    ],
)
def test_a_bias_is_added_before_the_rounding(target, m, n, k, bias_shape, layout, dtype, large):
    """`large + 1` would round back to `large`."""
    input, weight = torch.zeros(m, k, dtype=dtype), torch.ones(n, k, dtype=dtype)
    input[:, 0], input[:, -1] = large, 1
    bias = target.input(torch.ones(bias_shape, dtype=dtype), layout)
    out = target.output((m, n), dtype)
    target.run(ops.linear, target.input(input), target.input(weight), bias, out)
    assert (out.cpu() == large + 2).all()


@cases("dtype", FLOATS[1:])
@cases("layout", ["contiguous", "odd", "transposed"])
@cases("m", [1, 5, 16, 40, 70])
def test_the_result_may_be_fp32(target, m, layout, dtype):
    input, weight, bias = (
        target.input(random_factor(shape, dtype)) for shape in ((m, 320), (72, 320), (72,))
    )
    out = target.output((m, 72), torch.float32, layout)
    target.run(ops.linear, input, weight, bias, out)
    assert_product(out, input, weight.T, bias, term_error=truncation_error(320))


@cases("m", [1, 16, 70])
def test_results_repeat_bit_for_bit(target, m):
    input, weight = (target.input(random_factor((rows, 2048), torch.bfloat16)) for rows in (m, 256))
    first, second = (target.output((m, 256), torch.bfloat16) for _ in range(2))
    target.run(ops.linear, input, weight, None, first)
    target.run(ops.linear, input, weight, None, second)
    assert_same_bits(first, second)


def test_the_level_under_test_does_the_work(target):
    kernels = check(target, ((16, 256), (128, 256), None), torch.bfloat16)
    assert len(kernels) == 1
    if target.device == "cpu":
        # The VNNI levels add only integer kernels.
        assert kernels[0].startswith("avx2/" if "vnni" in target.level else f"{target.level}/")


@cases(
    "changes, pattern",
    [
        ({"input": torch.ones(2, 4, dtype=torch.int32)}, "input .*int32"),
        ({"input": torch.ones(())}, r"input .*\[\]"),
        ({"weight": torch.ones(3, 5)}, r"linear: weight .*\[N, 4\].*\[3, 5\]"),
        ({"weight": torch.ones(1, 3, 4)}, r"weight .*\[1, 3, 4\]"),
        ({"weight": torch.ones(3, 4).half()}, "weight .*float32.*float16"),
        ({"bias": torch.ones(2)}, r"bias .*\[2, 3\].*\[2\]"),
        ({"bias": torch.ones(3).half()}, "bias .*float16"),
        ({"out": torch.ones(3, 2)}, r"out .*\[2, 3\].*\[3, 2\]"),
        ({"out": torch.ones(2, 3).half()}, "out .*float16"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    shapes = {"input": (2, 4), "weight": (3, 4), "bias": (3,), "out": (2, 3)}
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()} | changes
    placed = {name: target.inout(tensor) for name, tensor in tensors.items()}
    target.refuses(ValueError, pattern, ops.linear, **placed)
