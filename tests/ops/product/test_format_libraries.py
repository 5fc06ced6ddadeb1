"""Each format, and our reference for it, against the library that defines it."""

import numpy as np
import pytest
import torch

from infini.ops._records.product import gguf_types
from infini.ops._records.product.checkpoints import IntegerFormat, Weight, random_weight
from infini.ops._records.product.gguf_types import GGUF_TYPES
from infini.ops._records.product.quantizers import quantized
from infini.ops._records.product.reference import assert_same_weights
from tests.support import FLOATS, cases
from tests.support.products import dequantized, pack, quantize

pytestmark = pytest.mark.one_width

EVERY_BYTE = torch.arange(256).byte()


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def compressors():
    return pytest.importorskip("compressed_tensors.compressors")


def unpacked(target, weight):
    return dequantized(target, pack(target, weight), weight.format, weight.values.shape[-1])


def assert_both_give(target, weight, expected):
    """But for the sign of zero, which `gguf`'s fp4 lacks."""
    for values in (weight.values.float(), unpacked(target, weight)):
        assert_same_weights(values + 0, expected + 0)


def assert_gguf_decodes_alike(target, gguf, format, blocks):
    kind = gguf.GGMLQuantizationType[format.upper()]
    rows = blocks.reshape(16, -1)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
    stored = {"weight": rows, "source": "gguf", "format": format, "k": expected.shape[-1]}
    assert_both_give(target, Weight(stored, *gguf_types.decode(format, rows)), expected)


@cases("format", list(GGUF_TYPES))
def test_gguf_on_every_value_of_every_byte(target, gguf, format):
    blocks = torch.rand(256, GGUF_TYPES[format].size_bytes).argsort(0).byte()
    if format == "mxfp4":
        blocks[:, 0].clamp_(max=254)  # `gguf` takes 255 for a number, and we for NaN.
    assert_gguf_decodes_alike(target, gguf, format, blocks)


@pytest.mark.slow
@cases("format", [name for name, kind in GGUF_TYPES.items() if kind.halves])
def test_gguf_on_every_fp16_scale(target, gguf, format):
    blocks = torch.randint(256, (2**16, GGUF_TYPES[format].size_bytes), dtype=torch.uint8)
    for offset in GGUF_TYPES[format].halves:
        blocks[:, offset : offset + 2] = torch.randperm(2**16).short()[:, None].view(torch.uint8)
    for part in blocks.split(2**13):
        assert_gguf_decodes_alike(target, gguf, format, part)


@cases("dtype", FLOATS)
@cases("format", ["q8_0", "q4_0"])
def test_quantize_weight_gives_the_values_of_gguf(target, gguf, format, dtype):
    weight = torch.randn(64, 256) * 10 ** torch.linspace(-8, 4, 64)[:, None]
    weight[:8] = torch.randint(-16, 17, (8, 256)) / 3  # Ties, and extremes of both signs.
    weight[8] = 0
    weight, kind = weight.to(dtype), gguf.GGMLQuantizationType[format.upper()]
    expected = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), kind), kind))
    assert_same_weights(quantized(weight, format), expected)
    packed = quantize(target, weight, format)
    assert_same_weights(dequantized(target, packed, format, 256), expected)


def decompressed(compressor, tensors, **weights):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    return compressor.decompress(tensors, scheme)["weight"]


def decompressed_integers(compressors, format, tensors):
    """The library multiplies in the dtype of the scales, so they are widened."""
    integer = IntegerFormat.parse(format)
    groups = {"strategy": "group", "group_size": integer.group_size}
    return decompressed(
        compressors.PackedQuantizationCompressor,
        tensors | {"weight_scale": tensors["weight_scale"].float()},
        num_bits=integer.bits,
        symmetric=not integer.has_zero_points,
        **(groups if integer.group_size else {"strategy": "channel"}),
    )


@cases("bits", [4, 8])
@cases("rest", ["g128_f16", "g32_bf16_zp", "g64_f16_zp", "g0_bf16", "g0_f16_zp"])
def test_pack_quantized(target, compressors, bits, rest):
    weight = random_weight(f"int{bits}_{rest}", (19, 256), "plain", "any")
    names = {"weight": "weight_packed", "scales": "weight_scale", "zeros": "weight_zero_point"}
    tensors = {names[name]: x for name, x in weight.stored.items() if name in names}
    tensors["weight_shape"] = torch.tensor([19, 256])
    assert_both_give(target, weight, decompressed_integers(compressors, weight.format, tensors))


def test_awq(target, compressors):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    weight = random_weight("int4_g64_f16_zp", (24, 256), "awq", "any")
    names = {"weight": "qweight", "scales": "scales", "zeros": "qzeros"}
    tensors = {f"proj.{names[name]}": weight.stored[name] for name in names}
    converted = AutoAWQConverter(group_size=64).process(tensors)
    converted = {name.removeprefix("proj."): x for name, x in converted.items()}
    assert_both_give(target, weight, decompressed_integers(compressors, weight.format, converted))


def decompressed_nvfp4(compressors, weight, divisor):
    tensors = {"weight_packed": weight.stored["weight"], "weight_scale": weight.stored["scales"]}
    tensors["weight_global_scale"] = divisor
    groups = {"strategy": "tensor_group", "group_size": 16}
    return decompressed(
        compressors.NVFP4PackedCompressor, tensors, num_bits=4, type="float", **groups
    )


def test_nvfp4(target, compressors):
    """The library gives bf16, which is exact while the global scale is a power of two."""
    weight = random_weight("nvfp4", (32, 256), scales="any")
    weight.values /= weight.stored["global_scale"][:, None]
    weight.stored["global_scale"] = torch.ones(1)
    assert_both_give(target, weight, decompressed_nvfp4(compressors, weight, torch.ones(1)))

    divisor = torch.tensor([2.0**-5])
    weight.stored["scales"] = EVERY_BYTE.repeat(2).view(32, 16).view(torch.float8_e4m3fn)
    weight.stored["global_scale"] = 1 / divisor
    assert_same_weights(unpacked(target, weight), decompressed_nvfp4(compressors, weight, divisor))


def test_mxfp4_of_gpt_oss(target):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")

    def converted():
        blocks, scales = weight.stored["weight"].view(2, 16, 8, 16), weight.stored["scales"]
        values = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        # The OCP's NaN, which the library takes for a number.
        return values.masked_fill(scales.repeat_interleave(32, -1) == 255, torch.nan)

    weight = random_weight("mxfp4", (2, 16, 256), "plain", "any")
    assert_both_give(target, weight, converted())
    weight.stored["scales"] = EVERY_BYTE.view(2, 16, 8)
    assert_same_weights(unpacked(target, weight), converted())


@cases("format", ["fp8", "fp8_g128"])
def test_fp8(target, format):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")

    def converted():
        codes, scales = weight.stored["weight"], weight.stored["scales"]
        return fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    weight = random_weight(format, (256, 256), scales="any")
    assert_both_give(target, weight, converted())
    exponents = EVERY_BYTE.clamp(max=254)[:, None].expand_as(weight.stored["scales"])
    for scales in (exponents, torch.randn((1, 1) if format == "fp8" else (2, 2))):
        weight.stored["scales"] = scales
        assert_same_weights(unpacked(target, weight), converted())
