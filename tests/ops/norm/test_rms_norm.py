"""`rms_norm`, `fused_add_rms_norm` and `add_rms_norm`."""

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke

CASES = [
    smoke((4, 576), "contiguous"),
    *(((3, 5, 72), layout) for layout in LAYOUTS),
    *(((3, width), "contiguous") for width in (1, 7, 8, 9, 63, 65, 4096)),
    # Around what a GPU block holds in registers: 2048 vectors, or 6144 elements if unaligned.
    *(((2, width), "contiguous") for width in (2047, 2049, 6143, 6145, 8192, 8200, 16384, 16392)),
    ((300, 1024), "contiguous"),
    *(((67, width), "contiguous") for width in (128, 504, 512, 520)),  # Groups within a warp.
    # Where a thread holds three vectors in place of two, and groups of warps that share a block.
    *(((5, width), "contiguous") for width in (80, 88, 680, 688)),
    ((531, 776), "contiguous"),
    ((40,), "strided"),
    ((0, 16), "contiguous"),
    ((4, 0), "contiguous"),
]


def reference(input, weight, eps):
    x = input.cpu().double()
    scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return scaled if weight is None else scaled * weight.cpu().double()


def random_inputs(shape, dtype):
    return [torch.randn(size).to(dtype) for size in (shape, shape, shape[-1:])]


@cases("dtype", FLOATS)
@cases("shape, layout", CASES)
def test_rms_norm(target, shape, layout, dtype):
    input, _, weight = (target.input(x, layout) for x in random_inputs(shape, dtype))
    out = target.output(shape, dtype, layout)
    target.run(ops.rms_norm, input, weight, 1e-2, out)
    assert_close(out, reference(input, weight, 1e-2), terms=shape[-1])


@cases("dtype", FLOATS)
@cases("shape, layout", CASES)
def test_fused_add_rms_norm(target, shape, layout, dtype):
    x, r, weight = random_inputs(shape, dtype)
    input, residual = target.inout(x, layout), target.inout(r)
    target.run(ops.fused_add_rms_norm, input, residual, target.input(weight, layout), 1e-2)
    assert_same_bits(residual, x + r)
    assert_close(input, reference(x + r, weight, 1e-2), terms=shape[-1])


@cases("weight_dtype", [*FLOATS, torch.float64])
@cases("dtype", FLOATS)
@cases("width, layout", [(72, "contiguous"), (72, "strided"), (67, "offset"), (16392, "padded")])
def test_a_biased_weight_of_any_dtype(target, width, layout, dtype, weight_dtype):
    x, r, _ = random_inputs((3, width), dtype)
    weight = target.input(torch.randn(width).to(weight_dtype), layout)
    factor = weight.cpu().float() + 1
    out, input, residual = target.output(x.shape, dtype), target.inout(x), target.inout(r)
    target.run(ops.rms_norm, input, weight, 1e-2, 1.0, out)
    assert_close(out, reference(x, factor, 1e-2), terms=width)
    target.run(ops.fused_add_rms_norm, input, residual, weight, 1e-2, 1.0)
    assert_close(input, reference(x + r, factor, 1e-2), terms=width)


def test_the_bias_is_added_in_fp32(target):
    # In bf16, 1 + 3/1024 is 1, and the result would stay at 1.5.
    x = target.inout(torch.full((8,), 1.5, dtype=torch.bfloat16))
    target.run(ops.rms_norm, x, target.input(torch.full_like(x, 3 / 1024)), -1.25, 1.0, x)
    assert x.tolist() == [1.5 + 2**-7] * 8


def test_gemmas_norm_by_hand(target):
    x = target.inout(torch.tensor([3, 4], dtype=torch.bfloat16))
    target.run(ops.rms_norm, x, target.input(torch.full_like(x, 2**-8)), 1e-6, 1.0, x)
    assert x.tolist() == [0.8515625, 1.1328125]


def test_without_a_weight_the_bias_plays_no_part(target):
    x = target.inout([3.0, 4.0, 3.0, 4.0])
    target.run(ops.rms_norm, x, None, 0.0, 1.0, x)
    assert_close(x, [3 / 12.5**0.5, 4 / 12.5**0.5] * 2)


def test_a_weight_of_minus_zero_keeps_its_sign(target):
    x = target.inout(torch.ones(4))
    target.run(ops.rms_norm, x, target.input([-0.0, 0.0, -0.0, 0.0]), x)
    assert x.signbit().tolist() == [True, False] * 2


@cases("width", [2**14, 2**20])
def test_outliers_do_not_swallow_the_rest_of_a_long_row(target, width):
    x, weight = torch.ones(1, width), torch.ones(width)
    x[0, :32] = 5000
    out = target.output(x.shape, x.dtype)
    target.run(ops.rms_norm, target.input(x), target.input(weight), 1e-6, out)
    assert_close(out, reference(x, weight, 1e-6))


@cases("strided", ["input", "residual", "weight", "out", "residual_out"])
def test_each_tensor_has_its_own_strides(target, strided):
    x, r, weight = random_inputs((3, 64), torch.float32)
    values = {"input": x, "residual": r, "weight": weight, "out": x, "residual_out": x}
    tensors = {
        name: target.inout(value, "strided" if name == strided else "contiguous")
        for name, value in values.items()
    }
    with pytest.warns(DeprecationWarning):
        target.run(ops.add_rms_norm, **tensors)
    assert_same_bits(tensors["residual_out"], x + r)
    assert_close(tensors["out"], reference(x + r, weight, 1e-6), terms=64)


def test_it_is_the_rounded_sum_that_is_normalized(target):
    # 256 + 1 rounds to 256 in bf16; over the norm of 257 that would be 0.996.
    x, r = (target.inout(torch.full((16,), v, dtype=torch.bfloat16)) for v in (256, 1))
    target.run(ops.fused_add_rms_norm, x, r, None, 0.0)
    assert (x.tolist(), r.tolist()) == ([1] * 16, [256] * 16)


def test_weight_is_optional_when_fused(target):
    rows = target.inout([[1.0, 1.0], [2.0, 3.0]])
    target.run(ops.fused_add_rms_norm, rows[0], rows[1], None, 0.0)
    assert_close(rows, [[3 / 12.5**0.5, 4 / 12.5**0.5], [3, 4]])


@pytest.mark.smoke
@cases("outputs", ["separate", "in place", "crossed"])
def test_add_rms_norm(target, outputs):
    x, r, weight = random_inputs((3, 20000), torch.bfloat16)
    input, residual = target.inout(x), target.inout(r)
    out, residual_out = {
        "separate": (target.output(x.shape, x.dtype), target.output(x.shape, x.dtype, "padded")),
        "in place": (input, residual),
        "crossed": (residual, input),
    }[outputs]
    with pytest.warns(DeprecationWarning, match="fused_add_rms_norm"):
        target.run(ops.add_rms_norm, input, residual, target.input(weight), out, residual_out)
    assert_same_bits(residual_out, x + r)
    assert_close(out, reference(x + r, weight, 1e-6))


def test_eps_defaults_to_1e_6_and_out_may_be_input(target):
    x = target.inout([1e-3, -1e-3])
    target.run(ops.rms_norm, x, target.input([1.0, 1.0]), x)
    assert_close(x, [0.5**0.5, -(0.5**0.5)])


def test_squares_may_overflow_fp16(target):
    x = target.inout(torch.tensor([300, -400], dtype=torch.float16))
    target.run(ops.rms_norm, x, target.input(torch.ones_like(x)), x)
    assert_close(x, [0.84853, -1.13137])


@cases("width", [128, 576, 896, 4096])
def test_a_row_does_not_depend_on_the_batch(target, width):
    x, _, weight = random_inputs((1024, width), torch.bfloat16)
    x, weight = x.to(target.device), weight.to(target.device)
    whole, chunked = torch.empty_like(x), torch.empty_like(x)
    target.run(ops.rms_norm, x, weight, whole)
    sizes = [1, 1, 2, 255, 255, 510]
    for rows, out in zip(x.split(sizes), chunked.split(sizes), strict=True):
        target.run(ops.rms_norm, rows, weight, out)
    assert_same_bits(chunked, whole)


@cases("width", [128, 576])
@cases("outer", [(7,), (2, 7)])
def test_heads_sliced_from_one_buffer_give_the_same_bits(target, outer, width):
    x, _, weight = (target.input(x) for x in random_inputs((*outer, 5, width), torch.float32))
    heads = x[..., 1:, 1:4, :]
    sliced, packed = target.output((2, *heads.shape), heads.dtype)
    target.run(ops.rms_norm, heads, weight, sliced)
    target.run(ops.rms_norm, heads.contiguous(), weight, packed)
    assert_same_bits(sliced, packed)
    assert_close(sliced, reference(heads, weight, 1e-6), terms=width)


def test_offsets_beyond_32_bits(target):
    # Only the pages that are touched become resident.
    memory = torch.empty(4 * 2**30 + 2, dtype=torch.float16, device=target.device)
    rows = memory.as_strided((5, 2), (2**30, 1)).copy_(torch.tensor([3.0, 4.0]))
    target.run(ops.rms_norm, rows, target.input(torch.ones(2, dtype=torch.float16)), rows)
    assert_close(rows, [[0.84853, 1.13137]] * 5)


def test_more_rows_than_a_grid_dimension_holds(target):
    x = torch.full((2**20 + 3, 65), -2.0, dtype=torch.float16, device=target.device)
    target.run(ops.rms_norm, x, target.input(torch.full_like(x[0], 3, device="cpu")), 0.0, x)
    assert x.min() == x.max() == -3


@cases(
    "change, error, pattern",
    [
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape \[8\].*got \[7\]"),
        ({"weight": torch.ones(8).int()}, TypeError, "weight must have dtype.*got int32"),
        ({"out": torch.ones(3, 8)}, ValueError, r"out must have shape \[2, 8\].*got \[3, 8\]"),
        ({"input": torch.ones(2, 8).int()}, TypeError, "input must have dtype.*got int32"),
        ({"input": torch.tensor(1.0)}, ValueError, r"input must have rank 1 or more"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"input": torch.ones(2, 8), "weight": torch.ones(8), "out": torch.zeros(2, 8)}
    arguments = {name: target.inout(x) for name, x in (tensors | change).items()}
    target.refuses(error, f"rms_norm: {pattern}", ops.rms_norm, **arguments)
