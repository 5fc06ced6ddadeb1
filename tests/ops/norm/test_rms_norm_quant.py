"""`rms_norm_quant`, against the two operators that it fuses."""

import math

import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke
from tests.support.quantized import FP8, FUSED_MODES, assert_is_scaled_quant_of, outputs, uneven

CASES = [
    smoke((5, 1152), "contiguous"),
    *(((2, 3, 264), layout) for layout in LAYOUTS),
    ((3, 7), "contiguous"),
    ((0, 256), "contiguous"),
    ((3, 0), "contiguous"),
]
SIZES = [
    # A GPU gives these rows fewer lanes than a group has, as many, a warp, and three vectors each.
    *((67, width) for width in (8, 128, 136, 168, 176, 256, 512, 520, 680)),
    *((2, width) for width in (2880, 4096, 16384, 16392)),
    (300, 776),
]


def check(target, x, weight, mode, dtype, layout="contiguous", *, adds=False, **options):
    weight = None if weight is None else target.input(weight, layout)
    r = uneven(x.shape, x.dtype)
    between, total = target.inout(x, layout), target.inout(r)
    if adds:
        target.run(ops.fused_add_rms_norm, between, total, weight, 1e-2, 1.0)
    else:
        target.run(ops.rms_norm, between, weight, 1e-2, 1.0, between)

    fused, residual = outputs(target, x.shape, mode, dtype, layout), target.inout(r)
    arguments = target.input(x, layout), residual if adds else None, weight
    kernels = target.run(
        ops.rms_norm_quant, *arguments, eps=1e-2, weight_bias=1.0, **fused, **options
    )
    assert_is_scaled_quant_of(target, between, fused, **options)
    assert_same_bits(residual, total)
    return kernels


@cases("mode, dtype", FUSED_MODES)
@cases("shape, layout", CASES)
def test_rms_norm_quant(target, shape, layout, mode, dtype):
    x, weight = uneven(shape, torch.bfloat16), torch.randn(shape[-1]).bfloat16()
    check(target, x, weight, mode, dtype, layout, adds=True)


@cases("mode, adds", [("token", False), ("token", True), ("group", False)])
@cases("shape", SIZES)
def test_in_every_size(target, shape, mode, adds):
    check(target, uneven(shape, torch.float16), torch.randn(shape[-1]).half(), mode, FP8, adds=adds)


@cases("mode", ["token", "group", "static group"])
@cases("width", [1040, 1360, 3592, 16384])
def test_many_rows_which_a_gpu_gives_half_as_many_threads(target, width, mode):
    # Past 64 KiB for each multiprocessor.
    elements = 5_000_000 if target.counts_as == "cuda" else 200_000
    x = uneven((elements // width, width), torch.bfloat16)
    check(target, x, torch.randn(width).bfloat16(), mode, FP8)


@cases("weight_dtype", [*FLOATS, None])
@cases("input_dtype", FLOATS)
def test_each_dtype_with_the_options(target, input_dtype, weight_dtype):
    weight = weight_dtype and torch.randn(384).to(weight_dtype)
    options = {"scale_ub": target.input([3.0]), "use_ue8m0": True}
    check(target, uneven((3, 384), input_dtype), weight, "group", FP8, **options)


@cases("mode, dtype", FUSED_MODES[:4])
def test_rows_of_zeros_or_that_are_not_finite(target, mode, dtype):
    x, weight = uneven((4, 512), torch.float16), torch.randn(512).half()
    x[0], x[1, 5], x[2, 300], x[3, 7], weight[7] = 0, math.inf, math.nan, 100, 6e4
    check(target, x, weight, mode, dtype)


def test_aligned_16_bit_rows_take_one_kernel(target):
    x = uneven((2, 1024), torch.bfloat16)
    assert len(check(target, x, x[0], "group", FP8, adds=True)) == 1


@cases(
    "change, error, pattern",
    [
        ({"residual": torch.ones(2, 8).half()}, TypeError, "residual .*got float16"),
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape \[8\].*got \[7\]"),
        ({"out": torch.ones(3, 8).char()}, ValueError, r"out must have shape \[2, 8\]"),
        ({"scale_out": torch.ones(1)}, ValueError, r"scale_out .*\[2, 1\].*got \[1\]; only scaled"),
        ({"scale": torch.ones(1)}, ValueError, "exactly one of scale .* got both"),
    ],
)
def test_errors(target, change, error, pattern):
    x = torch.ones(2, 8)
    tensors = {"input": x, "residual": x, "out": x.char(), "scale_out": torch.ones(2, 1)} | change
    arguments = {name: target.inout(value) for name, value in tensors.items()}
    target.refuses(error, f"rms_norm_quant: {pattern}", ops.rms_norm_quant, eps=0.1, **arguments)
