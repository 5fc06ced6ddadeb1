"""The tensor-core kernels for packed weights, and the ways in which they divide their work.

Weights with "exact" scales times eighths have exact sums, so that every result has one right value.
"""

import functools

import pytest
import torch

from infini import ops
from infini.ops import functional
from infini.ops._records.product.checkpoints import FORMATS, k_multiple, random_weight
from infini.ops._records.product.dense import eighths
from infini.ops._records.product.reference import gated, row_groups
from tests.support import assert_close, assert_same_bits, cases, smoke
from tests.support.products import assert_packed_product, assert_product, pack, random_factor

pytestmark = pytest.mark.cuda

BF16, FP16 = torch.bfloat16, torch.float16
INT4 = "int4_g128_f16_zp"

# One for each number of tokens that a kernel is compiled for.
TOKENS = [3, 16, 25, 64, 128, 250]


@pytest.fixture(autouse=True)
def on_tensor_cores(target):
    if target.level == "portable":
        pytest.skip("the portable kernels have the table of test_quantized_linear.py")


@functools.lru_cache(maxsize=1)
def exact_weight(format, shape):
    return random_weight(format, shape, scales="exact", seed=0)


def run(target, packed, format, input, bias=None, offs=None, layout="contiguous", **options):
    """The result, which must come from the level's own kernel for packed weights."""
    n = packed.shape[-2] // (2 if options else 1)
    out = target.output((len(input), n), input.dtype, layout)
    input, bias, offs = (x if x is None else target.input(x) for x in (input, bias, offs))
    kernels = target.run(
        ops.quantized_linear, input, packed, bias, offs, format, **options, out=out
    )
    is_hopper = target.level == "sm90" and input.shape[1] % 64 == 0
    assert ("sm90/HopperPacked" if is_hopper else "sm80/Packed") in kernels[-1]
    return out


def check(target, format, m, n, k, dtype, layout="contiguous"):
    weight = exact_weight(format, (n, k))
    input, bias = (eighths(random_factor(shape, dtype)) for shape in ((m, k), n))
    out = run(target, pack(target, weight), format, input, bias, layout=layout)
    assert_product(out, input, weight.values.T, bias)


@cases("dtype", [FP16, BF16])
@cases("m", TOKENS)
@cases("format", sorted({*FORMATS, INT4, "int8_g128_bf16", "int8_g0_f16_zp", "int4_g64_bf16_zp"}))
def test_formats(target, format, m, dtype):
    # As many strips as keep a wide tile of tokens from being cut.
    n, k = 40 if m <= 32 else 8500, max(k_multiple(format), 192)
    weight, input = random_weight(format, (n, k)), random_factor((m, k), dtype)
    out = target.output((m, n), dtype)
    kernels = target.run(
        ops.quantized_linear, target.input(input), pack(target, weight), None, None, format, out
    )
    assert any("Packed" in kernel for kernel in kernels) == ("_g96" not in format)
    assert_packed_product(out, input, weight)


@cases("dtype", [FP16, BF16])
@cases("m", [1, 32])
@cases("format", ["fp8", "fp8_g128", "nvfp4"])
def test_every_fp8_code_is_exact(target, format, m, dtype):
    """As a weight, or as the scale of weights of 1. NaN is one of them."""
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)[:, None]
    if format == "nvfp4":
        stored = torch.full((256, 64), 0x22).byte(), codes.expand(256, 8), None, None, torch.ones(1)
    else:
        stored = codes.expand(256, 128), torch.ones(256, 1)
    stored = [x if x is None else target.input(x) for x in stored]
    packed = functional.pack_weight(*stored, source="plain", format=format, k=128)
    out = run(target, packed, format, torch.eye(128, dtype=dtype)[: 3 * m : 3])
    torch.testing.assert_close(
        out.cpu(), codes.T.to(dtype).expand(m, -1), rtol=0, atol=0, equal_nan=True
    )


@cases(
    "m",
    [smoke(1), 7, 8, 9, 15, 16, 17, 31, 32, smoke(33), 63, 64, 65, 127, 128, 129, 255, 256, 257],
)
def test_tokens(target, m):
    check(target, INT4, m, 200, 832, BF16 if m % 2 else FP16)


# Around a strip and a tile, a sum that blocks share, and more panels than blocks.
@cases("m", [1, 12, 48, 130])
@cases(
    "n, k",
    [
        *((n, 128) for n in (1, 15, 16, 17, 33)),
        *((48, k) for k in (32, 64, 96, 160, 192, 2112)),
        smoke(20, 8256),
        (1000, 4160),
        (6100, 1216),
        (40010, 320),
    ],
)
def test_sizes(target, n, k, m):
    check(target, INT4, m, n, k, BF16)


@cases("m, n, k", [(1100, 8300, 448), (5000, 300, 256)])
def test_many_tokens(target, m, n, k):
    check(target, "q4_0", m, n, k, FP16)


@cases("m", [2, 40])
@cases("layout", ["padded", "transposed", "offset"])
def test_layouts_of_out(target, layout, m):
    check(target, "nvfp4", m, 72, 256, FP16, layout)


@cases("m", TOKENS)
@cases("n, k", [(16, 4096), (1040, 256), (20016, 128)])
@cases("format", [INT4, "fp8"])
def test_gate(target, format, n, k, m):
    weight = exact_weight(format, (2 * n, k))
    input, bias = (eighths(random_factor(shape, BF16)) for shape in ((m, k), 2 * n))
    out = run(target, pack(target, weight), format, input, bias, activation="silu")
    assert_close(out, gated((input.double() @ weight.values.T + bias).to(BF16), "silu"), scale=1)


@cases("m", [3, 40])
@cases(
    "activation, n",
    [
        *((activation, 48) for activation in ("gelu", "gelu_tanh", "silu_clamp")),
        *(("swigluoai", n) for n in (1, 7, 8, 9, 1040, 20012)),
    ],
)
def test_other_gates(target, activation, n, m):
    weight = exact_weight("nvfp4", (2 * n, 128))
    input, bias = (eighths(random_factor(shape, BF16)) for shape in ((m, 128), 2 * n))
    options = {"activation": activation, "activation_params": [3.0] * (activation == "silu_clamp")}
    out = run(target, pack(target, weight), "nvfp4", input, bias, **options)
    product = (input.double() @ weight.values.T + bias).to(BF16)
    assert_close(out, gated(product, *options.values()), scale=1)


@cases("options", [{}, {"activation": "silu"}, {"activation": "swigluoai"}])
@cases(
    "ends",
    [
        [0, 0, 0],
        smoke([1, 1, 4]),
        [17, 40, 41],
        [0, 300, 333],
        [700, 701, 1500],
        [0] * 9 + [1] * 23 + [30, 31],
    ],
)
@cases("n, padding", [(96, 0), (4000, 37)])
def test_experts(target, n, padding, ends, options):
    weight = exact_weight("nvfp4", (len(ends), n, 192))
    shapes = (max(ends[-1] + padding, 1), 192), (len(ends), n)
    input, bias = (eighths(random_factor(shape, BF16)) for shape in shapes)
    offs = torch.tensor(ends, dtype=torch.int32)
    out = run(target, pack(target, weight), "nvfp4", input, bias, offs, **options)
    expected = torch.zeros(out.shape, dtype=torch.float64)
    for expert, rows in row_groups(offs):
        product = (input[rows].double() @ weight.values[expert].T + bias[expert]).to(BF16)
        expected[rows] = gated(product, *options.values()) if options else product
    assert_close(out, expected, scale=bool(options))


@cases("m", [3, 40])
def test_a_token_that_is_not_finite_spoils_no_other(target, m):
    weight, input = exact_weight(INT4, (40, 192)), eighths(random_factor((m, 192), BF16))
    input[1] = torch.nan
    out = run(target, pack(target, weight), INT4, input).cpu()
    assert out[1].isnan().all()
    assert_product(out[::2], input[::2], weight.values.T)


@cases("m, k", [(1, 128), (1, 8192), (40, 128), (40, 8192)])
def test_foreign_bytes_count_as_zeros(target, m, k):
    packed = pack(target, exact_weight("fp8", (32, k))).fill_(0xFF)
    input, bias = target.input(torch.ones(m, k).half()), target.input(torch.arange(32.0).half())
    out = target.output((m, 32), FP16)
    target.reports_bad_index("packed", ops.quantized_linear, input, packed, bias, None, "fp8", out)
    assert_same_bits(out, bias.expand(m, 32))


@cases("m", [1, 64])
def test_each_product_of_a_graph_waits_for_the_one_before(target, m):
    """Launches overlap, and the blocks that share a sum reuse their counters."""
    packed = functional.quantize_weight(torch.eye(2048, device="cuda").roll(1, 0), "fp8")
    first = eighths(random_factor((m, 2048), BF16)).cuda()
    rows = [first.clone(), torch.empty_like(first)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(8):
            ops.quantized_linear(rows[i % 2], packed, None, None, "fp8", rows[1 - i % 2])
    for _ in range(3):
        graph.replay()
    assert torch.equal(rows[0], first.roll(24, 1))
