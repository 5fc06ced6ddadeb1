import math

import pytest
import torch

from infini import ops
from infini.ops import functional
from infini.ops._records.product.checkpoints import IntegerFormat, k_multiple
from infini.ops._records.product.quantizers import QUANTIZED_FORMATS, quantized
from infini.ops._records.product.reference import assert_same_weights
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke
from tests.support.products import dequantized, quantize

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def rounded(target, weight, format, layout="contiguous"):
    return dequantized(target, quantize(target, weight, format, layout), format, weight.shape[-1])


@cases("dtype", FLOATS)
@cases("format", QUANTIZED_FORMATS)
def test_formats(target, format, dtype):
    weight = torch.randn(2, 19, 416 - k_multiple(format) % 32).to(dtype)
    assert_same_weights(rounded(target, weight, format), quantized(weight, format))


@cases(
    "format, shape",
    [
        smoke("int4_g128_bf16", (16, 256)),
        ("int4_g256_f16_zp", (1, 32)),
        ("int4_g160_f16_zp", (9, 1312)),  # Groups and tiles end together only every 640 columns.
        ("int8_g256_bf16", (40, 544)),
        ("int4_g32_f16_perm", (0, 8, 32)),
        *((format, (3, k)) for format in ("fp8", "fp8_g128") for k in (1, 127, 128, 129)),
    ],
)
def test_sizes(target, format, shape):
    weight = torch.randn(shape)
    assert_same_weights(rounded(target, weight, format), quantized(weight, format))


@cases("layout", LAYOUTS[1:])
def test_layouts(target, layout):
    weight = torch.randn(2, 9, 96).to(BF16)
    assert_same_bits(quantize(target, weight, "q4_0", layout), quantize(target, weight, "q4_0"))


@cases(
    "format, weights, expected",
    [
        ("int4_g32_f16", [7.5, -7.5, 0.5, 1.5, -2.4], [7, -8, 0, 2, -2]),
        ("int8_g0_bf16", [255, -3, 5], [254, -4, 4]),
        ("int4_g32_f16_zp", [-1, 6.5, 0.2, 0.3], [-1, 6.5, 0, 0.5]),
        ("int4_g32_f16_zp", [30, 15.1], [30, 16]),
        ("fp8", [1, -2, 3.5, 1.05], [1, -2, 3.5, 1]),
        ("q8_0", [127, 0.5, -0.5, 2.5], [127, 1, -1, 3]),
        ("q4_0", [8, -8, 0.4], [8, -7, 0]),
        ("q4_0", [-8, 8, 0.5], [-8, 7, 1]),
        ("int4_g32_f16", [7.5, math.inf, -math.inf, math.nan], [7, 7, -8, 0]),
        ("q8_0", [127, math.inf, -math.inf, math.nan], [127, 127, -127, 0]),
        ("fp8_g128", [3.5, math.inf, -math.inf, math.nan], [3.5, 3.5, -3.5, math.nan]),
        ("int4_g32_f16", [1e6, -1e6], [7 * 65504, -8 * 65504]),
    ],
)
def test_by_hand(target, format, weights, expected):
    weights, expected = (torch.tensor([x + [0.0] * (32 - len(x))]) for x in (weights, expected))
    assert_same_weights(rounded(target, weights, format) + 0, expected)  # -0 becomes 0.


@cases("format", ["int4_g32_f16", "int4_g32_bf16_zp", "int8_g32_bf16", "int8_g32_f16_zp"])
@cases("size", [1e-7, 1e-2, 1e4])
def test_each_weight_is_within_half_a_step(target, format, size):
    weight, integer = size * torch.randn(64, 32), IntegerFormat.parse(format)
    weight[:8] = weight[:8].abs()
    least, greatest = weight.amin(1).clamp(max=0), weight.amax(1).clamp(min=0)
    span = greatest - least if integer.has_zero_points else 2 * weight.abs().amax(1)
    stored = torch.finfo(integer.scale_dtype)
    step = span / (2**integer.bits - 1) * (1 + stored.eps) + stored.smallest_normal * stored.eps
    assert ((rounded(target, weight, format) - weight).abs().amax(1) <= step / 2).all()


@cases("format", QUANTIZED_FORMATS)
def test_extreme_weights_give_finite_values(target, format):
    sizes = torch.tensor([0, 1e-45, 1e-39, 1e-36, 1e-9, 1e7, 1e37, torch.finfo(FP32).max])
    weight = sizes[:, None] * (2 * torch.rand(8, 64) - 1)
    weight[:, 0], weight[:, 1] = sizes, -sizes
    weight[1:, 40], weight[1:, 41] = math.inf, -math.inf
    values = rounded(target, weight, format)
    assert values.isfinite().all()
    assert not values[0].any()
    assert_same_weights(values, quantized(weight, format))


@cases("format", ["int4_g96_f16_zp_perm", "fp8", "q8_0"])
def test_every_byte_is_written(target, format):
    weight = torch.randn(2, 7, 160)
    expected = quantize(target, weight, format)
    packed = target.inout(torch.full(expected.shape, 0xA5, dtype=torch.uint8))
    target.run(ops.quantize_weight, target.input(weight), format, packed)
    assert_same_bits(packed, expected)


def test_the_functional_form_feeds_a_product():
    weight, input = torch.randn(24, 64), torch.randn(3, 64)
    packed = functional.quantize_weight(weight, "q8_0")
    out = functional.quantized_linear(input, packed, format="q8_0")
    torch.testing.assert_close(out, input @ quantized(weight, "q8_0").T)


@cases(
    "changes, pattern",
    [
        ({"format": "q4_1"}, 'quantize_weight: format .*q4_0.*"q4_1"'),
        ({"format": "mxfp4"}, 'format .*"mxfp4"'),
        ({"format": "int3_g32_f16"}, 'format .*"int3_g32_f16"'),
        ({"weight": torch.ones(8, 64).char()}, "weight .*int8"),
        ({"weight": torch.ones(64)}, r"weight .*\[64\]"),
        ({"weight": torch.ones(8, 48)}, "multiple of 32.*k = 48"),
        ({"weight": torch.ones(1, 8, 64)}, r"packed .*\[1, 8, 160\].*\[8, 160\]"),
        ({"packed": torch.zeros(8, 64).byte()}, r"packed .*\[8, 160\].*\[8, 64\]"),
        ({"packed": torch.zeros(8, 160).char()}, "packed .*uint8.*int8"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = {"weight": torch.ones(8, 64), "format": "q4_0"}
    arguments |= {"packed": torch.zeros(8, 160).byte(), **changes}
    placed = {k: target.inout(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
    target.refuses(ValueError, pattern, ops.quantize_weight, **placed)
