import pytest
import torch

from infini import ops
from infini.ops._records.product.checkpoints import FORMATS, Weight, k_multiple, random_weight
from infini.ops._records.product.dense import eighths
from infini.ops._records.product.packed import GATES
from infini.ops._records.product.reference import gated, row_groups
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.products import assert_packed_product, assert_product, pack, random_factor

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

ROW_SIZE = 160  # Of an `[8, 64]` weight in `int4_g32_f16`.

# m, n, k, and the group size.
SIZES = [
    smoke((1, 64, 256, 128)),
    smoke((70, 96, 128, 32)),
    *((m, 40, 160, 64) for m in (2, 4, 5, 16, 17, 63, 64, 65)),
    *((3, n, 96, 0) for n in (1, 7, 63, 64, 65, 129)),
    # Deeper than one block of the CPU's packing, and wider and taller than one of its tiles.
    (2, 9, 17024, 128),
    (9, 3000, 32, 32),
    (530, 72, 608, 96),
    (0, 8, 32, 32),
]


def run(target, weight, input, bias=None, offs=None, layout="contiguous", **options):
    n = weight.values.shape[-2] // (2 if options.get("activation") else 1)
    out = target.output((*input.shape[:-1], n), input.dtype, layout)
    input, bias, offs = (x if x is None else target.input(x, layout) for x in (input, bias, offs))
    packed = pack(target, weight)
    target.run(ops.quantized_linear, input, packed, bias, offs, weight.format, **options, out=out)
    return out


@cases("dtype", FLOATS)
@cases("size", SIZES)
def test_sizes(target, size, dtype):
    m, n, k, group_size = size
    format = f"int4_g{group_size}_{'bf16' if n % 2 else 'f16'}{'_zp' if m % 2 else ''}"
    # No weight changes if a kernel rounds it to the dtype.
    weight = random_weight(format, (n, k), scales="ordinary" if dtype == FP32 else "exact")
    input, bias = random_factor((m, k), dtype), random_factor(n, dtype) if m % 3 else None
    assert_product(run(target, weight, input, bias), input, weight.values.T, bias)


def depth_near(k, format):
    return -(-k // k_multiple(format)) * k_multiple(format)


@cases("m, n, k, dtype", [(1, 37, 301, FP16), (19, 16, 1, BF16), (3, 5, 530, FP32)])
@cases("format", FORMATS)
def test_formats(target, format, m, n, k, dtype):
    k = depth_near(k, format)
    input, bias = random_factor((m, k), dtype), random_factor(n, dtype)
    weight = random_weight(format, (n, k))
    assert_packed_product(run(target, weight, input, bias), input, weight, bias)
    weight = random_weight(format, (n, k), scales="exact")
    assert torch.equal(weight.values.to(BF16).double(), weight.values)
    assert_product(run(target, weight, input, bias), input, weight.values.T, bias)


def test_act_order_follows_g_idx(target):
    stored = {"source": "gptq", "format": "int4_g32_f16_perm", "k": 64}
    stored["weight"] = torch.full((8, 8), 0x99999999).int()
    stored["scales"] = torch.tensor([[1.0], [10.0]]).half().expand(2, 8)
    stored["g_idx"] = torch.tensor([0, 1], dtype=torch.int32).repeat(32)
    input = torch.tensor([1.0, 0.0]).repeat(1, 32)
    assert run(target, Weight(stored, torch.empty(8, 64)), input).tolist() == [[32] * 8]


def test_joined_nvfp4_matrices_keep_their_global_scales(target):
    stored = {"source": "plain", "format": "nvfp4", "k": 16}
    stored["weight"] = torch.full((2, 8), 0x22, dtype=torch.uint8)
    stored["scales"] = torch.ones(2, 1).to(torch.float8_e4m3fn)
    stored["global_scale"] = 1 / torch.tensor([2.0, 4.0])
    assert run(target, Weight(stored, torch.empty(2, 16)), torch.ones(1, 16)).tolist() == [[8, 4]]


def test_the_last_block_of_fp8_scales_may_be_short(target):
    stored = {"source": "plain", "format": "fp8_g128", "k": 128}
    stored["weight"] = torch.ones(130, 128).to(torch.float8_e4m3fn)
    stored["scales"] = torch.tensor([[2.0], [3.0]])
    out = run(target, Weight(stored, torch.empty(130, 128)), torch.ones(128))
    assert out.tolist() == [256] * 128 + [384] * 2


@cases("format", FORMATS)
def test_no_bytes_under_a_valid_tag_lead_outside_the_tensors(target, format):
    """Guard bytes and the sanitizers see a stray access. The middle expert is left whole."""
    weight = random_weight(format, (3, 19, depth_near(130, format)), scales="exact")
    k, packed = weight.values.shape[-1], pack(target, weight)
    for expert in (0, 2):
        past_tag = packed[expert].view(-1)[16:]
        past_tag.copy_(torch.randint(256, past_tag.shape))
    input, offs = eighths(random_factor((6, k), FP16)), target.input([2, 4, 6])
    out, decoded = target.output((6, 19), FP16), target.output((3, 19, k), FP32)
    target.run(ops.quantized_linear, target.input(input), packed, None, offs, format, out)
    target.run(ops.dequantize, packed, None, format, decoded)
    assert_product(out[2:4], input[2:4], weight.values[1].T)
    assert torch.equal(decoded[1].cpu(), weight.values[1].float())


@cases("format", ["int4_g32_f16_zp", "int4_g32_f16_zp_perm"])
@cases("layout", LAYOUTS)
@cases("rows", [(), (2, 3), (2, 1, 9)])
def test_ranks_and_layouts(target, rows, layout, format):
    weight = random_weight(format, (24, 96), scales="exact")
    input, bias = random_factor((*rows, 96), BF16), random_factor(24, BF16)
    assert_product(run(target, weight, input, bias, layout=layout), input, weight.values.T, bias)


@cases("m, dtype", [(1, FP32), (3, BF16), (70, FP16)])
@cases("activation, parameters", GATES)
def test_gates(target, activation, parameters, m, dtype):
    weight = random_weight("int4_g64_f16_zp", (2 * 37, 128), scales="exact")
    input, bias = (eighths(random_factor(shape, dtype)) for shape in ((m, 128), 2 * 37))
    out = run(target, weight, input, bias, activation=activation, activation_params=parameters)
    product = (input.double() @ weight.values.T + bias).to(dtype)
    assert_close(out, gated(product, activation, parameters), scale=1)


@cases("format", ["int4_g32_bf16_zp", "int8_g64_f16_perm", "nvfp4"])
@cases("activation", ["", "swigluoai"])
@cases("ends", [[3, 3, 70, 71], [0, 0, 0, 0], [75, 75, 75, 75], [1, 2, 3, 75]])
def test_experts(target, ends, activation, format):
    weight = random_weight(format, (4, 22, 96), scales="exact")
    input, bias = (eighths(random_factor(shape, BF16)) for shape in ((75, 96), (4, 22)))
    offs = torch.tensor(ends, dtype=torch.int32)
    out = run(target, weight, input, bias, offs, activation=activation)
    expected = torch.zeros(out.shape, dtype=torch.float64)
    for expert, rows in row_groups(offs):
        product = (input[rows].double() @ weight.values[expert].T + bias[expert]).to(BF16)
        expected[rows] = gated(product, activation) if activation else product
    assert_close(out, expected, scale=bool(activation))


def test_quantize_input_stays_within_its_bound(target):
    weight, input = random_weight("int4_g128_f16", (16, 512)), torch.randn(3, 512)
    out = run(target, weight, input, quantize_input=True)
    steps = input.abs().amax(-1, keepdim=True).expand(3, 512).double() / 254
    error = (out.cpu() - input.double() @ weight.values.T).abs()
    assert (error <= steps @ weight.values.abs().T).all()


def test_results_repeat_bit_for_bit(target):
    weight, input = random_weight("int4_g128_f16_zp", (72, 2048)), random_factor((5, 2048), FP16)
    assert_same_bits(run(target, weight, input), run(target, weight, input))


def test_one_foreign_expert_is_a_bad_index(target):
    weight = random_weight("int4_g32_f16", (3, 8, 32))
    packed = pack(target, weight)
    packed[1] = 0xFF
    input, offs = target.input(torch.ones(6, 32)), target.input([2, 4, 6])
    arguments = input, packed, None, offs, weight.format, target.output((6, 8), FP32)
    target.reports_bad_index("packed.*1", ops.quantized_linear, *arguments)


@cases(
    "changes, pattern",
    [
        ({"input": torch.ones(2, 192)}, r"quantized_linear: packed .*\[8, 192\].*\[8, 160\]"),
        ({"input": torch.ones(2, 64).double()}, "input .*float64"),
        ({"bias": torch.ones(7)}, r"bias .*\[8\].*\[7\]"),
        ({"bias": torch.ones(8).half()}, "bias .*float16"),
        ({"offs": torch.tensor([2])}, "offs must be None"),
        ({"packed": torch.zeros(1, 8, ROW_SIZE, dtype=torch.uint8)}, "offs must be given"),
        ({"format": "q4_x"}, 'format .*"q4_x"'),
        ({"activation": "relu2"}, 'activation .*"relu2"'),
        ({"activation": "silu"}, r"out .*\[2, 4\].*\[2, 8\]"),
        ({"activation": "silu_clamp"}, "activation_params"),
        ({"activation_params": [1.0]}, "activation_params must be empty"),
        ({"out": torch.ones(2, 8).half()}, "out .*float16"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = {"input": torch.ones(2, 64), "packed": torch.zeros(8, ROW_SIZE, dtype=torch.uint8)}
    arguments |= {"format": "int4_g32_f16", "out": torch.ones(2, 8), **changes}
    placed = {k: target.inout(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
    target.refuses(ValueError, pattern, ops.quantized_linear, **placed)
