"""The CPU's kernels for packed weights, and what `quantize_input` does there."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.product.checkpoints import FORMATS, k_multiple, random_weight
from infini.ops._records.product.gguf_types import GGUF_TYPES
from infini.ops._records.product.reference import gated, row_groups
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.products import assert_packed_product, assert_product, dequantized, pack

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
RUN = 32  # The inputs that share a scale.
LEAST_AMX_ROWS = {False: 6, True: 32}  # By `quantize_input`.


@pytest.fixture(autouse=True)
def on_the_cpu(target):
    if target.platform != "cpu":
        pytest.skip("a GPU has the tables of test_quantized_linear.py and test_gpu_packed.py")


def kernel_for(target, format, input, quantize_input):
    if (
        target.level == "amx"
        and input.dtype == BF16
        and len(input) >= LEAST_AMX_ROWS[quantize_input]
    ):
        return "amx/MultiplyPackedWithTiles"
    level = "avx512" if target.level == "amx" else target.level
    if quantize_input and level != "baseline" and not format.startswith("fp8"):
        return f"{level}/MultiplyPackedInIntegers"
    return f"{'avx2' if 'vnni' in level else level}/MultiplyPackedInFloats"


def run(
    target, packed, format, input, quantize_input, offs=None, activation="", layout="contiguous"
):
    out = target.output((len(input), packed.shape[-2] // (2 if activation else 1)), input.dtype)
    arguments = target.input(input, layout), packed, None, offs, format, quantize_input, activation
    kernels = target.run(ops.quantized_linear, *arguments, out=out)
    assert offs is not None or kernel_for(target, format, input, quantize_input) in kernels
    return out


def on_the_grid(m, k, dtype, powers=4):
    """An input that rounding to int8 leaves as it is, whose runs have scales of their own."""
    codes = torch.randint(-127, 128, (m, -(-k // RUN), RUN))
    codes[..., 0] = 127 * (-1) ** torch.randint(2, codes.shape[:2])
    scales = torch.exp2(-7.0 - torch.randint(powers, (*codes.shape[:2], 1)))
    return (codes * scales).flatten(1)[:, :k].to(dtype)


@cases("quantize_input", [False, True])
@cases("m, n, k, dtype", [(1, 37, 801, FP32), (7, 17, 144, FP32), (33, 50, 1100, BF16)])
@cases("format", FORMATS)
def test_formats(target, format, m, n, k, dtype, quantize_input):
    k = -(-k // k_multiple(format)) * k_multiple(format)
    weight = random_weight(format, (n, k), scales="ordinary" if dtype == FP32 else "exact")
    # Sorting the columns moves values between the runs.
    input = on_the_grid(m, k, dtype).sign() if "perm" in format else on_the_grid(m, k, dtype)
    out = run(target, pack(target, weight), format, input, quantize_input)
    if dtype == FP32:
        assert_packed_product(out, input, weight)
    else:
        assert_product(out, input, weight.values.T)


@cases("quantize_input", [False, True])
@cases(
    "size",
    [
        smoke((5, 48, 256)),
        *((m, 40, 160) for m in (1, 2, 3, 4, 5, 6, 8, 16, 17, 31, 32, 128, 129, 133)),
        # Several tiles of the output, and several blocks of the depth.
        (1, 2100, 1024),
        (2, 2100, 1024),
        (5, 530, 64),
        (100, 20, 4256),
        (520, 270, 32),
    ],
)
def test_sizes(target, size, quantize_input):
    m, n, k = size
    weight, input = random_weight("q4_0", (n, k), scales="exact"), on_the_grid(m, k, BF16)
    out = run(target, pack(target, weight), "q4_0", input, quantize_input)
    assert_product(out, input, weight.values.T)


@cases("dtype", FLOATS)
@cases("layout", LAYOUTS)
def test_a_quantized_input_of_any_layout(target, layout, dtype):
    weight, input = random_weight("q8_0", (20, 544), scales="exact"), on_the_grid(3, 544, dtype)
    out = run(target, pack(target, weight), "q8_0", input, True, layout=layout)
    assert_product(out, input, weight.values.T)


@cases("activation, columns", [("silu", 32), ("silu", 37), ("swigluoai", 37)])
@cases("ends", [[1, 1, 4, 9], [40, 41, 41, 120]])
def test_gated_experts_on_a_quantized_input(target, ends, activation, columns):
    weight = random_weight("q4_k", (4, 2 * columns, 256), scales="exact")
    input, offs = on_the_grid(ends[-1], 256, BF16, powers=1), torch.tensor(ends)
    out = run(target, pack(target, weight), "q4_k", input, True, target.input(offs), activation)
    for expert, rows in row_groups(offs):
        product = (input[rows].double() @ weight.values[expert].T).to(BF16)
        assert_close(out[rows], gated(product, activation), scale=1)


@cases("format", GGUF_TYPES)
def test_the_largest_codes_overflow_no_sum(target, format):
    """Each row of the weight repeats a byte, so that some have nothing but the largest code."""
    weight, block = random_weight(format, (4, 256), "gguf"), GGUF_TYPES[format]
    blocks = weight.stored["weight"].view(4, -1, block.size_bytes)
    scales = {offset + i for offset in block.halves for i in (0, 1)} or {0}
    others = [i for i in range(block.size_bytes) if i not in scales]
    blocks[..., others] = torch.tensor([0xFF, 0x7F, 0x77, 0x00], dtype=torch.uint8).view(4, 1, 1)
    packed, input = pack(target, weight), torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    values = dequantized(target, packed, format, 256).double()
    out = run(target, packed, format, input, True)
    assert_close(out, input.double() @ values.T, scale=127 * values.abs().sum(1).max().item())


@cases("size", [1.0, 3e38, 1e-30, 1e-36, 1e-38, 1e-42, 0.0])
def test_each_input_is_within_half_a_step(target, size):
    """The weight is the identity, so the result is the input as it was rounded."""
    weight = random_weight("q8_0", (96, 96))
    blocks = weight.stored["weight"].view(96, 3, 34)
    blocks[..., :2] = torch.ones(1, dtype=FP16).view(torch.uint8)
    blocks[..., 2:] = torch.eye(96, dtype=torch.uint8).view(96, 3, RUN)
    runs = (torch.rand(6, 3, RUN) * 2 - 1) * torch.tensor([[1], [0.01], [0.3]]) * size
    out = run(target, pack(target, weight), "q8_0", runs.flatten(1), True).view(runs.shape)
    largest = runs.abs().amax(-1, keepdim=True).double()
    roundings = largest * 2**-22 + 2**-149
    assert ((out.double() - runs).abs() <= largest / 254 + roundings).all()


@cases("value", [math.nan, math.inf, -math.inf])
@cases("m", [3, 40])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(target, m, value):
    packed, input = pack(target, random_weight("q4_k", (20, 512))), torch.randn(m, 512).to(BF16)
    input[0] = 0
    expected = run(target, packed, "q4_k", input, True)
    input[1, 300] = value
    out = run(target, packed, "q4_k", input, True)
    assert not out[1].isfinite().any()
    assert not out[0].any()
    assert_same_bits(out[2:], expected[2:])


def test_every_scale_of_mxfp4(target):
    weight = random_weight("mxfp4", (255, 32), "plain")
    weight.stored["weight"].fill_(0x93)  # 1.5 and -0.5.
    weight.stored["scales"].copy_(torch.arange(255).view(255, 1))
    out = run(target, pack(target, weight), "mxfp4", torch.eye(2, 32), False)
    assert_close(out, torch.tensor([[1.5], [-0.5]]) * torch.arange(-127, 128).double().exp2())


def test_every_code_of_fp8(target):
    weight = random_weight("fp8", (256, 1))
    codes = torch.arange(256).to(torch.uint8).view(256, 1).view(torch.float8_e4m3fn)
    weight.stored |= {"weight": codes, "scales": torch.ones(1)}
    out = run(target, pack(target, weight), "fp8", torch.ones(1, 1), False)
    assert_close(out, codes.double().T)
