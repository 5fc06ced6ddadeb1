"""`scaled_quant`."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.elementwise.quantized import assert_quantized
from infini.ops._records.record import values_of
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke
from tests.support.quantized import FP8, FUSED_MODES, outputs, uneven

MODES = [*FUSED_MODES, ("tensor", FP8), ("tensor", torch.int8)]
INF, NAN = math.inf, math.nan

CASES = [
    smoke((5, 1152), "contiguous"),
    *(((2, 3, 136), layout) for layout in LAYOUTS),
    *(((3, width), "contiguous") for width in (1, 7, 8, 127, 128, 129, 2880)),
    # Around what a GPU's warp holds in registers, and its block.
    *(((2, width), "contiguous") for width in (248, 256, 264, 8192, 8200, 32768, 32776)),
    ((300, 264), "contiguous"),  # Rows that share a block.
    ((200,), "contiguous"),
    ((0, 256), "contiguous"),
    ((3, 0), "contiguous"),
]


def check(target, x, mode, dtype, layout="contiguous", **options):
    arguments = outputs(target, x.shape, mode, dtype, layout) | options
    kernels = target.run(ops.scaled_quant, target.input(x, layout), **arguments)
    values = values_of("scaled_quant", arguments)
    assert_quantized(x, values, values)
    return values, kernels


@cases("mode, dtype", MODES)
@cases("shape, layout", CASES)
def test_scaled_quant(target, shape, layout, mode, dtype):
    check(target, uneven(shape, torch.bfloat16), mode, dtype, layout)


@cases("mode", ["token", "group", "static group"])
@cases("width", [136, 1016, 1024, 1032])
def test_more_vectors_than_a_gpu_has_threads(target, width, mode):
    elements = 2_400_000 if target.counts_as == "cuda" else 100_000
    check(target, uneven((elements // width, width), torch.bfloat16), mode, FP8)


@cases("mode, dtype", MODES)
@cases("input_dtype", FLOATS)
@cases("width", [264, 263])
def test_non_finite_values_do_not_reach_the_scale(target, width, input_dtype, mode, dtype):
    x = uneven((4, width), input_dtype)
    x[0, :3], x[1, 128:256], x[2] = torch.tensor([INF, NAN, -INF]), INF, NAN
    check(target, x, mode, dtype)


@cases("mode", ["tensor", "token", "group"])
@cases("use_ue8m0", [False, True])
@cases("bound", [0.0, 9.0, INF])
def test_options_of_a_dynamic_scale(target, bound, use_ue8m0, mode):
    options = {"scale_ub": target.input([bound]), "use_ue8m0": use_ue8m0}
    check(target, uneven((3, 384), torch.float16), mode, FP8, **options)


@pytest.mark.one_width
@cases("dtype", [FP8, torch.int8])
@cases("input_dtype", [torch.float16, torch.bfloat16])
@cases("layout", ["contiguous", "offset"])
def test_every_16_bit_value(target, layout, input_dtype, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(input_dtype).view(64, 1024)
    check(target, x, "static tensor", dtype, layout, scale=target.input([1.0]))
    check(target, x, "group", dtype, layout)


@cases("input_dtype", FLOATS)
def test_by_hand(target, input_dtype):
    x = torch.zeros(3, 8, dtype=input_dtype)
    x[1:, :3] = torch.tensor([[1, -2, 3.5], [1, -2, 4]])
    result, _ = check(target, x, "token", FP8)
    assert result.out.cpu().float()[:, :3].tolist() == [[0] * 3, [128, -256, 448], [112, -224, 448]]
    assert_same_bits(result.scale_out, torch.tensor([[1e-10], [3.5], [4]]) / torch.tensor([448.0]))


def test_int8_rounds_to_even_and_saturates(target):
    x = torch.tensor([0.5, 1.5, -2.5, 127.5, -128.5, -INF, INF, NAN], dtype=torch.float16)
    result, _ = check(target, x, "static tensor", torch.int8, scale=target.input(1.0))
    assert result.out.tolist() == [0, 2, -2, 127, -128, -128, 127, 0]


def test_a_power_of_two_is_not_raised(target):
    x = torch.tensor([[448.0], [448.0001], [223.0]])
    result, _ = check(target, x, "token", FP8, use_ue8m0=True)
    assert result.scale_out.tolist() == [[1], [2], [0.5]]


def test_the_options_leave_a_static_scale_alone(target):
    options = {"scale_ub": target.input([0.5]), "use_ue8m0": True}
    check(target, uneven((3, 64), torch.bfloat16), "static token", FP8, **options)


def test_aligned_16_bit_rows_are_read_once_on_a_gpu(target):
    _, kernels = check(target, uneven((2, 512), torch.bfloat16), "group", FP8)
    name = "QuantizeEachRow" if target.counts_as == "cpu" else "QuantizeInRegisters"
    assert [kernel.partition("/")[2] for kernel in kernels] == [name]


def test_offsets_beyond_32_bits(target):
    # Only the pages that are touched become resident.
    memory = torch.empty(2**32 + 8, dtype=torch.float16, device=target.device)
    rows = memory.as_strided((3, 8), (2**31, 1)).copy_(uneven((3, 8), torch.float16))
    arguments = outputs(target, rows.shape, "token", FP8)
    target.run(ops.scaled_quant, rows, **arguments)
    values = values_of("scaled_quant", arguments)
    assert_quantized(rows.contiguous(), values, values)


@cases(
    "change, error, pattern",
    [
        ({"scale": torch.ones(1)}, ValueError, "exactly one of scale .* got both"),
        ({"scale_out": None}, ValueError, "exactly one of scale .* got neither"),
        ({"scale_out": torch.ones(2)}, ValueError, r"scale_out .*\[2, 1\] or \[2, 2\].*got \[2\]"),
        ({"scale_out": torch.ones(2, 3)}, ValueError, r"scale_out .*got \[2, 3\]"),
        ({"scale_out": torch.ones(2, 1).half()}, TypeError, "scale_out .*float32.*got float16"),
        ({"scale_ub": torch.ones(2)}, ValueError, r"scale_ub must have one element, got \[2\]"),
        ({"scale_ub": torch.ones(1).double()}, TypeError, "scale_ub .*got float64"),
        ({"out": torch.ones(2, 130).byte()}, TypeError, "out must have dtype .*got uint8"),
        ({"out": torch.ones(2, 129).char()}, ValueError, r"out must have shape \[2, 130\]"),
        ({"input": torch.ones(2, 130).char()}, TypeError, "input must have dtype.*got int8"),
        ({"input": torch.tensor(1.0)}, ValueError, "input must have rank 1 or more"),
    ],
)
def test_errors(target, change, error, pattern):
    x = torch.ones(2, 130)
    tensors = {"input": x, "out": x.char(), "scale_out": torch.zeros(2, 1)} | change
    arguments = {name: target.inout(x) for name, x in tensors.items() if x is not None}
    target.refuses(error, f"scaled_quant: {pattern}", ops.scaled_quant, **arguments)
