"""`pack_weight`, `dequantize` and `packed_row_size`."""

import pytest
import torch

from infini import ops
from infini.ops._records.product.checkpoints import SOURCES, Int4Weight
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke
from tests.support.products import pack

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def words(value, *shape):
    return torch.full(shape, value, dtype=torch.int64).int()


def decoded(target, source, format, n, k, **stored):
    packed = target.output((n, ops.packed_row_size(format, n, k, target.platform)), torch.uint8)
    stored = {name: target.input(tensor) for name, tensor in stored.items()}
    target.run(ops.pack_weight, **stored, source=source, format=format, k=k, packed=packed)
    out = target.output((n, k), FP32)
    target.run(ops.dequantize, packed, None, format, out)
    return out.cpu()


def test_awq_interleaves_the_outputs_in_a_word(target):
    order = torch.tensor([0.0, 4, 1, 5, 2, 6, 3, 7])[:, None].expand(8, 32)
    scales = torch.ones(1, 8, dtype=FP16)
    for codes, zeros, expected in ((0x76543210, 0, order), (0, 0x76543210, -order)):
        stored = {"weight": words(codes, 32, 1), "scales": scales, "zeros": words(zeros, 1, 1)}
        assert torch.equal(decoded(target, "awq", "int4_g32_f16_zp", 8, 32, **stored), expected)


@cases(
    "source, zeros, expected",
    [("gptq", 0x77777777, 0.5), ("gptq_v2", 0x77777777, 1.0), ("gptq", 0xFFFFFFFF, 4.5)],
)
def test_gptq_stores_the_zero_point_less_one(target, source, zeros, expected):
    stored = {"weight": words(0x99999999, 4, 8), "zeros": words(zeros, 1, 1)}
    scales = torch.full((1, 8), 0.5, dtype=FP16)
    weight = decoded(target, source, "int4_g32_f16_zp", 8, 32, scales=scales, **stored)
    assert (weight == expected).all()


@cases("source, shape", [("gptq", (4, 8)), ("plain", (8, 4))])
def test_a_word_holds_eight_inputs_with_the_first_lowest(target, source, shape):
    scales = torch.ones((1, 8) if source == "gptq" else (8, 1), dtype=BF16)
    stored = {"weight": words(0xFEDC3210, *shape), "scales": scales}
    expected = torch.tensor([-8.0, -7, -6, -5, 4, 5, 6, 7]).repeat(8, 4)
    assert torch.equal(decoded(target, source, "int4_g0_bf16", 8, 32, **stored), expected)


@cases("source", SOURCES)
@cases(
    "shape, group_size, scale_dtype",
    [
        smoke((16, 128), 128, FP16),
        ((8, 32), 32, BF16),
        ((24, 352), 128, FP16),
        ((40, 96), 0, BF16),
        ((8, 64), 256, FP16),
        ((3, 16, 160), 64, BF16),
        ((0, 8, 32), 32, FP16),
        ((264, 1056), 96, FP16),
    ],
)
def test_packing_loses_nothing(target, shape, group_size, scale_dtype, source):
    for has_zero_points in {True, source == "awq"}:
        weight = Int4Weight.random(shape, group_size, scale_dtype, has_zero_points)
        out = target.output(shape, FP32)
        target.run(ops.dequantize, pack(target, weight, source), None, weight.format, out)
        assert_same_bits(out, weight.values().float())


@cases("n", [1, 7, 9, 17])
def test_any_number_of_rows_gives_aligned_experts(target, n):
    weight = Int4Weight.random((3, n, 64), 32, FP16, True)
    packed, out = pack(target, weight), target.output((n, 64), FP32)
    target.run(ops.dequantize, packed[2], None, weight.format, out)
    assert_same_bits(out, weight.values()[2].float())


@cases("scale_dtype", [FP16, BF16])
def test_every_scale_code(target, scale_dtype):
    scales = torch.arange(-(2**15), 2**15).short().view(scale_dtype).view(2**10, 2**6)
    weight = Int4Weight(torch.full((2**10, 2**11), 9), scales, None, 32)
    out = target.output(weight.codes.shape, FP32)
    target.run(ops.dequantize, pack(target, weight), None, weight.format, out)
    torch.testing.assert_close(out.cpu(), weight.values().float(), rtol=0, atol=0, equal_nan=True)


@cases("layout", LAYOUTS[1:])
def test_every_source_and_layout_gives_the_same_bytes(target, layout):
    weight = Int4Weight.random((2, 24, 96), 64, FP16, True)
    expected = pack(target, weight)
    for source in SOURCES:
        assert_same_bits(pack(target, weight, source, layout), expected)


def test_every_byte_is_written(target):
    weight = Int4Weight.random((7, 96), 64, FP16, True)
    stored = {
        k: target.input(x) if torch.is_tensor(x) else x
        for k, x in weight.stored_as("plain").items()
    }
    expected = pack(target, weight)
    packed = target.inout(torch.full(expected.shape, 0xA5, dtype=torch.uint8))
    target.run(ops.pack_weight, **stored, packed=packed)
    assert_same_bits(packed, expected)


@cases("dtype", FLOATS)
@cases("layout", ["contiguous", "odd", "transposed"])
def test_dequantize_rounds_once_and_gathers_rows(target, layout, dtype):
    weight = Int4Weight.random((19, 160), 64, FP16, True)
    indices = torch.tensor([[18, 0, 3], [3, 7, 18]])
    out = target.output((2, 3, 160), dtype, layout)
    target.run(
        ops.dequantize, pack(target, weight), target.input(indices, layout), weight.format, out
    )
    assert_same_bits(out, weight.values()[indices].float().to(dtype))


@cases("index", [-1, 8, 2**40])
def test_a_row_out_of_range(target, index):
    weight = Int4Weight.random((8, 32), 32, FP16, False)
    arguments = pack(target, weight), target.input([0, index]), weight.format
    target.reports_bad_index(
        f"indices.*{index}", ops.dequantize, *arguments, target.output((2, 32), FP32)
    )


def test_bytes_of_another_format_are_a_bad_index(target):
    packed = pack(target, Int4Weight.random((8, 64), 32, FP16, False))
    out = target.output((8, 64), FP32)
    target.reports_bad_index("packed", ops.dequantize, packed, None, "int4_g32_bf16", out)


@pytest.mark.cuda
def test_bytes_from_another_platform_are_a_bad_index(target):
    weight = Int4Weight.random((8, 64), 32, FP16, False)
    moved = pack(target, weight).cpu()
    with pytest.raises(ops.BadIndexError, match="packed"):
        ops.dequantize(moved, None, weight.format, torch.empty(8, 64))


@cases(
    "changes, pattern",
    [
        ({"format": "int4_g48_f16"}, 'pack_weight: format .*multiple of 32.*"int4_g48_f16"'),
        ({"format": "int4_g32_f16_zp_"}, 'format .*"int4_g32_f16_zp_"'),
        ({"format": "int4_g32_bf16"}, "scales .*bfloat16.*float16"),
        ({"format": "int4_g32_f16_zp"}, r"packed .*\[8, 38\]"),
        ({"source": "marlin"}, 'source .*"marlin"'),
        ({"source": "awq"}, "format .*_zp.*awq"),
        ({"source": "plain", "weight": words(0, 8, 7)}, r"weight .*\[8, 8\].*\[8, 7\]"),
        ({"k": 48}, "multiple of 32.*k = 48"),
        ({"weight": torch.zeros(8, 8)}, "weight .*int32.*float32"),
        ({"scales": None}, "scales must be given"),
        ({"scales": torch.ones(8, 2).half()}, r"scales .*\[2, 8\].*\[8, 2\]"),
        ({"global_scale": torch.ones(1)}, "global_scale must be None"),
        ({"packed": torch.zeros(8, 38, dtype=torch.int8)}, "packed .*uint8.*int8"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = Int4Weight.random((8, 64), 32, FP16, False).stored_as("gptq")
    arguments |= {"packed": torch.zeros(8, 38, dtype=torch.uint8), **changes}
    placed = {k: target.inout(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
    target.refuses(ValueError, pattern, ops.pack_weight, **placed)


@cases("layout, pattern", [("offset", "multiple of 16"), ("padded", "contiguous")])
def test_packed_must_be_dense_and_aligned(target, layout, pattern):
    packed, out = target.output((8, 38), torch.uint8, layout), target.output((8, 64), FP32)
    target.refuses(ValueError, pattern, ops.dequantize, packed, None, "int4_g32_f16", out)


@cases("format", ["int4_g32_f16_zp", "int4_g128_bf16", "int4_g0_f16_zp"])
@cases("n, k", [(4096, 4096), (577, 1536)])
def test_a_packed_weight_is_about_as_large_as_its_checkpoint(format, n, k):
    groups = k // (int(format.split("_")[1][1:]) or k)
    stored = k / 2 + groups * (2.5 if format.endswith("_zp") else 2)
    assert stored <= ops.packed_row_size(format, n, k, "cuda:7") <= 1.1 * stored


@cases(
    "arguments, error, pattern",
    [
        (("int4_g32_f16", 0, 32, "cpu"), ValueError, "packed_row_size: .*n = 0"),
        (("int4_g32_f16", 8, 2**64, "cpu"), ValueError, f"k .*{2**64}"),
        (("int4_g32_f16", 8.0, 32, "cpu"), TypeError, r"n .*8\.0"),
        ((4, 8, 32, "cpu"), TypeError, "format .*4"),
        (("int4_g32_f16", 8, 32, "tpu"), ValueError, "tpu"),
    ],
)
def test_packed_row_size_refuses(arguments, error, pattern):
    with pytest.raises(error, match=pattern):
        ops.packed_row_size(*arguments)


def test_packed_row_size_is_a_constant_to_the_compiler():
    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def allocate(weight):
        return weight.new_empty(ops.packed_row_size("int4_g32_f16", *weight.shape, weight.device))

    for n, k in ((8, 64), (16, 256)):
        assert len(allocate(torch.ones(n, k))) == ops.packed_row_size("int4_g32_f16", n, k, "cpu")
