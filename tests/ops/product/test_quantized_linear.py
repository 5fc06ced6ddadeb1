import pytest
import torch

from infini import ops
from infini.ops._records.product.checkpoints import Int4Weight
from infini.ops._records.product.dense import eighths
from infini.ops._records.product.packed import GATES
from infini.ops._records.product.reference import gated, row_groups
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.products import assert_product, pack, random_factor

pytestmark = pytest.mark.one_width

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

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
    n = weight.codes.shape[-2] // (2 if options.get("activation") else 1)
    out = target.output((*input.shape[:-1], n), input.dtype, layout)
    input, bias, offs = (x if x is None else target.input(x, layout) for x in (input, bias, offs))
    packed = pack(target, weight)
    target.run(ops.quantized_linear, input, packed, bias, offs, weight.format, **options, out=out)
    return out


@cases("dtype", FLOATS)
@cases("size", SIZES)
def test_sizes(target, size, dtype):
    m, n, k, group_size = size
    weight = Int4Weight.random((n, k), group_size, BF16 if n % 2 else FP16, m % 2 == 1)
    # No weight changes if a kernel rounds it to the dtype.
    weight = weight if dtype == FP32 else weight.with_exact_sums()
    input, bias = random_factor((m, k), dtype), random_factor(n, dtype) if m % 3 else None
    assert_product(run(target, weight, input, bias), input, weight.values().T, bias)


@cases("layout", LAYOUTS)
@cases("rows", [(), (2, 3), (2, 1, 9)])
def test_ranks_and_layouts(target, rows, layout):
    weight = Int4Weight.random((24, 96), 32, FP16, True).with_exact_sums()
    input, bias = random_factor((*rows, 96), BF16), random_factor(24, BF16)
    assert_product(run(target, weight, input, bias, layout=layout), input, weight.values().T, bias)


@cases("m, dtype", [(1, FP32), (3, BF16), (70, FP16)])
@cases("activation, parameters", GATES)
def test_gates(target, activation, parameters, m, dtype):
    weight = Int4Weight.random((2 * 37, 128), 64, FP16, True).with_exact_sums()
    input, bias = (eighths(random_factor(shape, dtype)) for shape in ((m, 128), 2 * 37))
    out = run(target, weight, input, bias, activation=activation, activation_params=parameters)
    product = (input.double() @ weight.values().T + bias).to(dtype)
    assert_close(out, gated(product, activation, parameters), scale=1)


@cases("activation", ["", "swigluoai"])
@cases("ends", [[3, 3, 70, 71], [0, 0, 0, 0], [75, 75, 75, 75], [1, 2, 3, 75]])
def test_experts(target, ends, activation):
    weight = Int4Weight.random((4, 22, 96), 32, BF16, True).with_exact_sums()
    input, bias = (eighths(random_factor(shape, BF16)) for shape in ((75, 96), (4, 22)))
    offs = torch.tensor(ends, dtype=torch.int32)
    out = run(target, weight, input, bias, offs, activation=activation)
    expected = torch.zeros(out.shape, dtype=torch.float64)
    for expert, rows in row_groups(offs):
        product = (input[rows].double() @ weight.values()[expert].T + bias[expert]).to(BF16)
        expected[rows] = gated(product, activation) if activation else product
    assert_close(out, expected, scale=bool(activation))


def test_quantize_input_stays_within_its_bound(target):
    weight, input = Int4Weight.random((16, 512), 128, FP16, False), torch.randn(3, 512)
    out = run(target, weight, input, quantize_input=True)
    steps = input.abs().amax(-1, keepdim=True).expand(3, 512).double() / 254
    error = (out.cpu() - input.double() @ weight.values().T).abs()
    assert (error <= steps @ weight.values().abs().T).all()


def test_results_repeat_bit_for_bit(target):
    weight, input = Int4Weight.random((72, 2048), 128, FP16, True), random_factor((5, 2048), FP16)
    assert_same_bits(run(target, weight, input), run(target, weight, input))


def test_one_foreign_expert_is_a_bad_index(target):
    weight = Int4Weight.random((3, 8, 32), 32, FP16, False)
    packed = pack(target, weight)
    packed[1] = 0xFF
    input, offs = target.input(torch.ones(6, 32)), target.input([2, 4, 6])
    arguments = input, packed, None, offs, weight.format, target.output((6, 8), FP32)
    target.reports_bad_index("packed.*1", ops.quantized_linear, *arguments)


@cases(
    "changes, pattern",
    [
        ({"input": torch.ones(2, 96)}, r"quantized_linear: packed .*\[8, 96\].*\[8, 38\]"),
        ({"input": torch.ones(2, 64).double()}, "input .*float64"),
        ({"bias": torch.ones(7)}, r"bias .*\[8\].*\[7\]"),
        ({"bias": torch.ones(8).half()}, "bias .*float16"),
        ({"offs": torch.tensor([2])}, "offs must be None"),
        ({"packed": torch.zeros(1, 8, 38, dtype=torch.uint8)}, "offs must be given"),
        ({"format": "q4_x"}, 'format .*"q4_x"'),
        ({"activation": "relu2"}, 'activation .*"relu2"'),
        ({"activation": "silu"}, r"out .*\[2, 4\].*\[2, 8\]"),
        ({"activation": "silu_clamp"}, "activation_params"),
        ({"activation_params": [1.0]}, "activation_params must be empty"),
        ({"out": torch.ones(2, 8).half()}, "out .*float16"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = {"input": torch.ones(2, 64), "packed": torch.zeros(8, 38, dtype=torch.uint8)}
    arguments |= {"format": "int4_g32_f16", "out": torch.ones(2, 8), **changes}
    placed = {k: target.inout(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
    target.refuses(ValueError, pattern, ops.quantized_linear, **placed)
