"""`fused_experts` on fp8 and on packed weights."""

import pytest
import torch

from infini import ops
from infini.ops._records.experts.layer import FP8_KINDS
from infini.ops._records.product.checkpoints import FORMATS, k_multiple
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.experts import Layer, check, place, run_and_check

pytestmark = pytest.mark.one_width

FP32, FP16, BF16 = FLOATS
FP8 = torch.float8_e4m3fn
BLOCKS, INT4 = "e4m3_block_block", "int4_g128_bf16"


@cases("kind", FP8_KINDS)
@cases(
    "size, dtype",  # tokens, width, inner
    [smoke((1, 256, 256), BF16), ((70, 256, 256), BF16), ((9, 144, 208), FP16)],
)
def test_fp8_scales(target, kind, size, dtype):
    run_and_check(target, Layer(*size, 3, dtype=dtype, w1=kind).arguments())


@cases("dtype", FLOATS)
@cases("size", [(3, 130, 129), (40, 7, 5), (2, 16, 0)])
def test_fp8_shapes(target, size, dtype):
    run_and_check(target, Layer(*size, dtype=dtype, w1=BLOCKS, bias=FP32).arguments())


@cases("layout", LAYOUTS[1:])
def test_fp8_layouts(target, layout):
    run_and_check(target, Layer(5, 256, 144, 2, w1=BLOCKS).arguments(), layout)


@cases("tokens", [1, 100])
@cases("name", ["w1", "w2"])
@cases("scale_columns, expected", [(1, 0), (2, 20 * 128)])
def test_the_scale_says_how_the_input_is_rounded(target, scale_columns, expected, name, tokens):
    """One product meets 128 values of 2^22 and 128 of 1 or 20, and sums only the small ones.

    Under one scale for the token those become 0, and under their own they stay.
    """
    call = Layer(tokens, 256, 256, 1, 1).arguments(topk_weights=torch.ones(tokens, 1))
    sizes, w1, w2 = torch.tensor([2.0**22] * 128 + [1] * 128), call["w1"], call["w2"]
    call["w1_bias"] = torch.tensor([[20.0] * 256 + [0] * 256])
    w1[:] = w2[:] = 0
    if name == "w1":
        call["hidden_states"][:], w1[:, 256:, 128:], w2[:, :, 0] = sizes, 1, 1
    else:
        call["w1_bias"][:, 256:], w2[:, :, 128:] = sizes, 1
    call |= {name: call[name].to(FP8), f"{name}_scale": torch.ones(1, 1, scale_columns)}
    placed = place(target, call)
    target.run(ops.fused_experts, **placed)
    assert_close(placed["out"], torch.full((tokens, 256), float(expected)))


@cases("format", FORMATS)
@cases("tokens, dtype", [(2, BF16), (40, FP16)])
def test_formats(target, format, tokens, dtype):
    width, inner = (256, 256) if k_multiple(format) > 32 else (192, 96)
    run_and_check(target, Layer(tokens, width, inner, 3, dtype=dtype, w1=format).arguments())


@cases("tokens", [1, 2, 4, 8, 16, 17, 64, 300])
@cases("kind", [BLOCKS, "e4m3_row_all", INT4])
def test_token_counts(target, kind, tokens):
    run_and_check(target, Layer(tokens, 256, 128, 8, w1=kind, routing="falling").arguments())


@cases("tokens", [1, 5, 17, 150])
@cases("bias", [BF16, FP32])
@cases("kind", ["mxfp4", BLOCKS])
def test_as_in_gpt_oss(target, kind, bias, tokens):
    """Like 2880, 192 is an odd multiple of 64."""
    layer = Layer(tokens, 192, 192, 5, 4, w1=kind, bias=bias)
    run_and_check(target, layer.arguments(activation="swigluoai"))


@cases("tokens", [1, 30])
@cases(
    "w1, w2",
    [
        ("q4_k", "q6_k"),
        ("q4_0", ""),
        ("", "nvfp4"),
        (BLOCKS, "int8_g96_f16_perm"),
        ("int4_g32_f16_zp_perm", "e4m3_row_all"),
    ],
)
def test_two_kinds_of_weights(target, w1, w2, tokens):
    run_and_check(target, Layer(tokens, 256, 256, 2, w1=w1, w2=w2, bias=FP32).arguments())


@cases("format", ["q4_k", "q8_0", "int4_g64_f16_zp", "mxfp4"])
@cases("tokens, quantize_input", [(1, True), (50, True), (5, False)])
def test_float32_tokens(target, format, tokens, quantize_input):
    layer = Layer(tokens, 256, 256, 3, dtype=FP32, w1=format, routing="falling")
    run_and_check(target, layer.arguments(activation="gelu_tanh", quantize_input=quantize_input))


@pytest.mark.cuda
@cases("tokens, routing", [(1, "uniform"), (16, "uniform"), (256, "half"), (2000, "falling")])
@cases("kind", [BLOCKS, "e4m3_all_all", INT4, "mxfp4"])
def test_large_layers(target, kind, tokens, routing):
    size = (1024, 768) if tokens < 100 else (512, 384)
    run_and_check(target, Layer(tokens, *size, 8, 4, w1=kind, routing=routing).arguments())


@cases("kind", [BLOCKS, INT4])
@cases("tokens", [1, 16, 100])
def test_in_place_on_a_shard_whose_other_experts_are_garbage(target, kind, tokens):
    """All ones are NaN in fp8 and fp32, and no packed matrix's tag."""
    call = Layer(tokens, 256, 128, w1=kind).arguments(expert_map=torch.tensor([2, -1, 0, -1]))
    placed, both = place(target, call), target.inout(call["hidden_states"])
    for name in {"w1", "w2", "w1_scale", "w2_scale"} & placed.keys():
        placed[name].view(torch.uint8)[1::2] = 0xFF
    target.run(ops.fused_experts, **placed)
    target.run(ops.fused_experts, **placed | {"hidden_states": both, "out": both})
    check(both, call)
    assert_same_bits(both, placed["out"])


@cases("tokens", [1, 100])
@cases("name", ["w1", "w2"])
def test_a_chosen_expert_with_a_foreign_tag_is_a_bad_index(target, name, tokens):
    placed = place(target, Layer(tokens, 128, 128, w1=INT4, routing="one").arguments())
    placed[name][2] = 0xFF
    target.reports_bad_index(f"{name} .*number 2", ops.fused_experts, **placed)
