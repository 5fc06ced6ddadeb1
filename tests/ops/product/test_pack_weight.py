"""`pack_weight`, `dequantize` and `packed_row_size`."""

import pytest
import torch

from infini import ops
from infini.ops._records import size_bytes
from infini.ops._records.product.checkpoints import (
    FORMATS,
    Weight,
    k_multiple,
    random_weight,
    sources_of,
)
from infini.ops._records.product.reference import assert_same_weights
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke
from tests.support.products import dequantized, pack

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def words(value, *shape):
    return torch.full(shape, value, dtype=torch.int64).int()


def decoded(target, source, format, n, k, **stored):
    weight = Weight(stored | {"source": source, "format": format, "k": k}, torch.empty(n, k))
    return dequantized(target, pack(target, weight), format, k)


def assert_packs(target, weight, layout="contiguous"):
    packed, k = pack(target, weight, layout), weight.values.shape[-1]
    assert_same_weights(dequantized(target, packed, weight.format, k), weight.values)


def on_target(target, arguments):
    return {name: target.inout(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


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


@cases("format, source", [(format, source) for format in FORMATS for source in sources_of(format)])
def test_packing_loses_nothing(target, format, source):
    k = 512 if k_multiple(format) == 256 else 352 - k_multiple(format) % 32
    n = 19 if source in ("plain", "gguf") else 24
    assert_packs(target, random_weight(format, (2, n, k), source, "any"), "padded")


@cases(
    "format, shape",
    [
        smoke("int4_g128_f16", (16, 128)),
        ("int4_g32_bf16_zp", (8, 32)),
        ("int4_g0_bf16", (40, 32)),
        ("int8_g256_f16_zp", (8, 64)),
        ("int4_g160_f16_zp", (8, 672)),
        ("int8_g256_bf16_zp_perm", (3, 16, 672)),
        ("int4_g0_f16_perm", (8, 288)),
        ("int4_g32_f16_perm", (1, 8448)),
        ("int4_g96_f16_zp", (264, 1056)),
        *((format, (0, 8, 256)) for format in ("int4_g32_f16_perm", "fp8", "nvfp4", "q4_k")),
        *((format, (3, k)) for format in ("fp8", "fp8_g128") for k in (1, 127, 128, 129)),
        ("nvfp4", (1, 16)),
    ],
)
def test_sizes(target, format, shape):
    assert_packs(target, random_weight(format, shape))


@cases("format", ["int4_g32_f16_zp_perm", "fp8"])
@cases("n", [1, 7, 9, 17])
def test_any_number_of_rows_gives_aligned_experts(target, n, format):
    weight = random_weight(format, (3, n, 64))
    assert_same_weights(dequantized(target, pack(target, weight)[2], format, 64), weight.values[2])


@cases("format, dtype", [("int4_g32_f16", FP16), ("int4_g32_bf16", BF16)])
def test_every_scale_code(target, format, dtype):
    scales = torch.arange(-(2**15), 2**15).short().view(dtype).view(2**10, 2**6)
    stored = {"weight": words(0x99999999, 2**10, 2**8), "scales": scales}
    out = decoded(target, "plain", format, 2**10, 2**11, **stored)
    assert_same_weights(out, scales.repeat_interleave(32, -1))


@cases("dtype", [FP32, FP16, BF16, torch.uint8])
@cases(
    "format, experts, shape",
    [
        *(("fp8", (), shape) for shape in ((), (1,), (130, 1))),
        *(("fp8", (2,), shape) for shape in ((), (1, 1), (130, 1))),
        *(("fp8_g128", experts, (n, 2)) for experts in ((), (2,)) for n in (2, 130)),
    ],
)
def test_shapes_and_dtypes_of_fp8_scales(target, format, experts, shape, dtype):
    exponents = torch.randint(-9, 9, (*experts, *shape))
    scales = (exponents + 127 if dtype == torch.uint8 else 2.0**exponents).to(dtype)
    codes = torch.randn(*experts, 130, 136).to(torch.float8_e4m3fn)
    factors = 2.0 ** exponents.reshape(*experts, *(1, 1, *shape)[-2:])
    if factors.shape[-2] == 2:
        factors = factors[..., torch.arange(130) // 128, :]
    if factors.shape[-1] == 2:
        factors = factors[..., torch.arange(136) // 128]
    stored = {"weight": codes, "scales": scales, "source": "plain", "format": format, "k": 136}
    assert_packs(target, Weight(stored, codes.double() * factors))


@cases("experts, shape", [((), ()), ((), (1,)), ((3,), (3,)), ((3,), (3, 1)), ((3,), (1,))])
def test_one_global_scale_for_a_matrix(target, experts, shape):
    weight = random_weight("nvfp4", (*experts, 5, 32), scales="exact")
    unscaled = weight.values / weight.stored["global_scale"].unsqueeze(-1)
    scale = torch.rand(shape)
    values = unscaled * scale.reshape(*(shape[:1] if experts else ()), 1, 1)
    assert_packs(target, Weight(weight.stored | {"global_scale": scale}, values))


@cases("layout", LAYOUTS[1:])
@cases("format", ["int4_g64_f16_zp_perm", "fp8_g128", "nvfp4", "q5_1"])
def test_every_source_and_layout_gives_the_same_bytes(target, format, layout):
    expected = pack(target, random_weight(format, (2, 24, 96), seed=1))
    for source in sources_of(format):
        weight = random_weight(format, (2, 24, 96), source, seed=1)
        assert_same_bits(pack(target, weight, layout), expected)


@cases("format", FORMATS)
def test_every_byte_is_written(target, format):
    weight = random_weight(format, (2, 7, 3 * k_multiple(format)))
    expected = pack(target, weight)
    packed = target.inout(torch.full(expected.shape, 0xA5, dtype=torch.uint8))
    target.run(ops.pack_weight, **on_target(target, weight.stored), packed=packed)
    assert_same_bits(packed, expected)


@cases(
    "old, new, pattern",
    [
        (0, -1, "g_idx holds -1"),
        (0, 5, r"g_idx holds 5.*\[0, 5\)"),
        (0, 1, "g_idx holds 1 more often"),
        (0, 4, "g_idx holds 4 more often"),  # The last group is short.
    ],
)
def test_g_idx_must_fill_each_group(target, old, new, pattern):
    weight = random_weight("int4_g64_f16_perm", (2, 8, 288), "gptq")
    g_idx = weight.stored["g_idx"][1]
    g_idx[(g_idx == old).nonzero()[0]] = new
    row_size = ops.packed_row_size(weight.format, 8, 288, target.platform)
    stored = on_target(target, weight.stored | {"packed": torch.zeros(2, 8, row_size).byte()})
    target.reports_bad_index(pattern, ops.pack_weight, **stored)


def test_zeros_and_g_idx_are_ignored_unless_the_format_names_them(target):
    weight = random_weight("int4_g32_f16", (8, 64), "gptq")
    weight.stored |= {"zeros": words(-1, 2, 1), "g_idx": words(-1, 64)}
    assert_packs(target, weight)


@cases("format, k", [("int4_g64_f16_zp", 160), ("int8_g64_f16_perm", 160), ("fp8", 21)])
@cases("dtype", FLOATS)
@cases("layout", ["contiguous", "odd", "transposed"])
def test_dequantize_rounds_once_and_gathers_rows(target, layout, dtype, format, k):
    weight = random_weight(format, (19, k))
    indices = torch.tensor([[18, 0, 3], [3, 7, 18]])
    out = target.output((2, 3, k), dtype, layout)
    target.run(
        ops.dequantize, pack(target, weight), target.input(indices, layout), weight.format, out
    )
    assert_same_bits(out, weight.values[indices].float().to(dtype))


@cases("index", [-1, 8, 2**40])
def test_a_row_out_of_range(target, index):
    weight = random_weight("int4_g32_f16", (8, 32))
    arguments = pack(target, weight), target.input([0, index]), weight.format
    target.reports_bad_index(
        f"indices.*{index}", ops.dequantize, *arguments, target.output((2, 32), FP32)
    )


@cases("format", ["int4_g32_bf16", "q4_0", "iq4_nl"])
def test_bytes_of_another_format_are_a_bad_index(target, format):
    packed = pack(target, random_weight("int4_g32_f16", (8, 64)))
    out = target.output((8, 64), FP32)
    target.reports_bad_index("packed", ops.dequantize, packed, None, format, out)


@pytest.mark.cuda
def test_bytes_from_another_platform_are_a_bad_index(target):
    weight = random_weight("int4_g32_f16", (8, 64))
    moved = pack(target, weight).cpu()
    with pytest.raises(ops.BadIndexError, match="packed"):
        ops.dequantize(moved, None, weight.format, torch.empty(8, 64))


@cases(
    "changes, pattern",
    [
        ({"format": "int4_g48_f16"}, 'pack_weight: format .*multiple of 32.*"int4_g48_f16"'),
        ({"format": "int4_g32_f16_zp_"}, 'format .*"int4_g32_f16_zp_"'),
        ({"format": "int4_g32_bf16"}, "scales .*bfloat16.*float16"),
        ({"format": "int4_g32_f16_zp"}, r"packed .*\[8, 160\]"),
        ({"source": "marlin"}, 'source .*"marlin"'),
        ({"source": "awq"}, "format .*_zp.*awq"),
        ({"source": "plain", "weight": words(0, 8, 7)}, r"weight .*\[8, 8\].*\[8, 7\]"),
        ({"k": 48}, "multiple of 32.*k = 48"),
        ({"weight": torch.zeros(8, 8)}, "weight .*int32.*float32"),
        ({"scales": None}, "scales must be given"),
        ({"scales": torch.ones(8, 2).half()}, r"scales .*\[2, 8\].*\[8, 2\]"),
        ({"global_scale": torch.ones(1)}, "global_scale must be None"),
        ({"packed": torch.zeros(8, 160, dtype=torch.int8)}, "packed .*uint8.*int8"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = random_weight("int4_g32_f16", (8, 64), "gptq").stored
    arguments |= {"packed": torch.zeros(8, 160, dtype=torch.uint8), **changes}
    target.refuses(ValueError, pattern, ops.pack_weight, **on_target(target, arguments))


@cases(
    "format, changes, pattern",
    [
        ("int8_g32_f16_zp", {"source": "awq"}, 'source .*int8_g32_f16_zp.*"awq"'),
        ("int8_g32_f16", {"source": "gguf"}, 'source .*"gguf"'),
        ("int8_g32_f16", {"weight": words(0, 8, 32)}, r"weight .*\[8, 64\].*\[8, 32\]"),
        ("int4_g32_f16_perm", {"g_idx": None}, "g_idx must be given"),
        ("int4_g32_f16_perm", {"g_idx": words(0, 255)}, r"g_idx .*\[256\].*\[255\]"),
        ("int4_g32_f16_perm", {"g_idx": torch.arange(256)}, "g_idx .*int32.*int64"),
        ("fp8", {"source": "gptq"}, 'source must be "plain" .*"gptq"'),
        ("fp8", {"weight": torch.zeros(8, 256).char()}, "weight .*float8_e4m3fn.*int8"),
        ("fp8", {"scales": torch.ones(1, 8)}, r"scales .*\[8, 1\].*one element.*\[1, 8\]"),
        ("fp8", {"scales": torch.ones(1).double()}, "scales .*float64"),
        ("fp8", {"zeros": words(0, 1, 1)}, "zeros must be None"),
        ("fp8_g128", {"scales": torch.ones(2, 2)}, r"scales .*\[1, 2\] or \[8, 2\].*\[2, 2\]"),
        ("mxfp4", {"source": "awq"}, 'source must be "plain" or "gguf"'),
        ("mxfp4", {"source": "gguf"}, "scales must be None"),
        ("mxfp4", {"global_scale": torch.ones(1)}, "global_scale must be None"),
        ("nvfp4", {"scales": torch.ones(8, 16).byte()}, "scales .*float8_e4m3fn.*uint8"),
        ("nvfp4", {"global_scale": None}, "global_scale must be given"),
        ("nvfp4", {"global_scale": torch.ones(2)}, r"global_scale .*\[8\].*\[2\]"),
        ("nvfp4", {"k": 248}, "multiple of 16.*k = 248"),
        ("q4_0", {"source": "plain"}, 'source must be "gguf" .*"plain"'),
        ("q4_0", {"g_idx": words(0, 256)}, "g_idx must be None"),
        ("q6_k", {"weight": torch.zeros(8, 144).byte()}, r"weight .*\[8, 210\].*\[8, 144\]"),
        ("q4_k", {"k": 128}, "multiple of 256.*k = 128"),
        ("q4_k", {"format": "q3_k"}, 'format .*q4_k.*"q3_k"'),
    ],
)
def test_bad_arguments_of_each_format(target, format, changes, pattern):
    packed = torch.zeros(8, ops.packed_row_size(format, 8, 256, target.platform)).byte()
    arguments = random_weight(format, (8, 256)).stored | {"packed": packed, **changes}
    target.refuses(ValueError, pattern, ops.pack_weight, **on_target(target, arguments))


@cases("layout, pattern", [("offset", "multiple of 16"), ("padded", "contiguous")])
def test_packed_must_be_dense_and_aligned(target, layout, pattern):
    packed, out = target.output((8, 160), torch.uint8, layout), target.output((8, 64), FP32)
    target.refuses(ValueError, pattern, ops.dequantize, packed, None, "int4_g32_f16", out)


@cases("format", [*FORMATS, "int4_g736_f16_zp"])
@cases("n, k", [(16, 4096), (144, 1536)])
def test_a_packed_weight_is_about_as_large_as_its_checkpoint(format, n, k):
    stored = size_bytes(*random_weight(format, (n, k)).stored.values())
    assert stored <= n * ops.packed_row_size(format, n, k, "cuda:7") <= 1.1 * stored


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
