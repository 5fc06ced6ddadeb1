"""Hopper's product for ragged groups of many rows, and the ways in which it divides its work.

`check` multiplies small integers, with powers of two as scales, so its sums are exact in any order.
"""

import pytest
import torch

from infini import ops
from infini.ops._records.product.reference import row_groups
from tests.ops.product.test_gpu_scaled_products import exact, integers, name_of, operands
from tests.support import assert_same_bits, cases, smoke
from tests.support.experts import Layer, place, run_and_check

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCKS = "e4m3_block_block"


@pytest.fixture(autouse=True)
def on_hopper(target):
    if target.level != "sm90":
        pytest.skip("the other levels have the table of test_grouped_mm.py")


def check(target, kind, sizes, padding, n, k, dtype=BF16, has_bias=True, layout="contiguous"):
    """Gives the kernel's name. `kind` is "half" or one of `FP8_SCALES`."""
    m, is_fp8 = sum(sizes) + padding, kind != "half"
    a, weights, scale_a, scale_b, bias = operands(
        kind if is_fp8 else "tensor", m, n, k, dtype, experts=(len(sizes),)
    )
    if not is_fp8:
        a, weights = integers(a.shape, dtype), integers(weights.shape, dtype)
        scale_a, scale_b = torch.ones_like(scale_a), torch.ones_like(scale_b)
    offs, expected = torch.tensor(sizes).cumsum(0), torch.zeros(m, n, dtype=dtype)
    for expert, rows in row_groups(offs):
        own_scales = scale_a[rows] if scale_a.shape[:1] == (m,) else scale_a
        own = a[rows], weights[expert], own_scales, scale_b[expert]
        expected[rows] = exact(*own, bias[expert] if has_bias else None, dtype)
    # What no group uses must not reach the result.
    a[m - padding :] = torch.nan
    if kind == "tensor":
        scale_a, scale_b = scale_a.reshape(1), scale_b.reshape(-1, 1, 1)
    rest = offs, bias if has_bias else None, *((scale_a, scale_b) if is_fp8 else (None, None))
    placed = [None if x is None else target.input(x, layout) for x in rest]
    factors = target.input(a, "padded"), target.input(weights, "padded").mT
    out = target.output((m, n), dtype, "padded")
    kernels = target.run(ops.grouped_mm, *factors, *placed, out)
    assert_same_bits(out, expected)
    return name_of(kernels)


def kernel_for(kind):
    return "Ragged" if kind == "half" else "RaggedFp8"


@cases("kind", ["half", "block"])
@cases(
    "sizes, padding",
    [
        smoke([150, 0, 1, 200], 20),
        *(([unit + step for unit in range(16, 193, 16)], 0) for step in (-1, 0, 1)),
        ([255, 256, 257, 351, 352, 353], 1),
        ([0, 0], 400),
        ([0] * 31 + [2200], 3),  # The padding is the 33rd group.
        ([3] * 70 + [3000, 0, 5], 0),  # More than one band of tiles.
    ],
)
def test_rows(target, sizes, padding, kind):
    assert check(target, kind, sizes, padding, 264, 144) == kernel_for(kind)


@cases("kind", ["half", "block"])
@cases(
    "n, k",
    [
        *((n, 144) for n in (8, 56, 64, 72, 120, 128, 136, 248, 256, 264, 704)),
        *((40, k) for k in (16, 48, 64, 80, 112, 128, 512, 528, 2880)),
        (18000, 272),  # Several tiles for each block.
    ],
)
def test_columns_and_depth(target, n, k, kind):
    kernel = check(target, kind, [190, 7, 0, 100], 5, n, k, has_bias=n % 16 == 0)
    assert kernel == kernel_for(kind)


@cases("layout", ["contiguous", "strided", "transposed"])
@cases("kind", ["half", "tensor", "line", "block", "mixed", "deep"])
def test_scales_bias_and_ends_of_any_strides(target, kind, layout):
    assert check(target, kind, [130, 40, 99], 9, 392, 400, FP16, layout=layout) == kernel_for(kind)


def check_layer(target, layer, **more):
    """Only a layer has gates and gathers. No other kernel may help with either."""
    kernels = run_and_check(target, layer.arguments(**more))
    products = {name_of([kernel]) for kernel in kernels if kernel.endswith("Product")}
    assert products == {"RaggedFp8" if layer.w1 else "Ragged"}


@cases("kind", ["", BLOCKS, "e4m3_row_all"])
@cases("activation, parameters", [("silu", []), ("silu_clamp", [1.0]), ("swigluoai", [1.0])])
@cases("inner, dtype, bias", [(48, BF16, None), (192, FP16, FP16), (320, BF16, FP32)])
def test_gates(target, inner, dtype, bias, activation, parameters, kind):
    layer = Layer(300, 144, inner, dtype=dtype, w1=kind, bias=bias, routing="half")
    check_layer(target, layer, activation=activation, activation_params=parameters)


@cases("kind", ["", BLOCKS])
@cases("routing", ["falling", "sparse"])
def test_tokens_too_many_to_copy_are_gathered(target, routing, kind):
    check_layer(target, Layer(2100, 528, 192, 12, 8, w1=kind, routing=routing))


@cases("kind", ["", BLOCKS])
def test_a_graph_leaves_the_count_of_tiles_at_zero(target, kind):
    """Blocks claim their tiles, and each product reuses the counter of the one before."""
    call = place(target, Layer(700, 4608, 64, w1=kind, routing="falling").arguments())
    target.run(ops.fused_experts, **call)
    expected = call["out"].cpu()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.fused_experts(**call)
    for _ in range(2):
        call["out"].fill_(torch.nan)
        graph.replay()
        assert_same_bits(call["out"], expected)
