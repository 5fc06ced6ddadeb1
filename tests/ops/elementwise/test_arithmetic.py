"""`add` and `mul`, and through them the layouts of the element-wise engine."""

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]

# The shapes of `input` and `other`, and the layout of all three tensors.
CASES = [
    smoke((4, 576), (4, 576), "contiguous"),
    *(((3, 5, 72), (3, 5, 72), layout) for layout in LAYOUTS),
    *(((size,), (size,), "contiguous") for size in (1, 7, 16, 65, 2049)),
    ((70, 1001), (70, 1001), "odd"),
    ((), (), "contiguous"),
    smoke((6, 32), (32,), "contiguous"),
    ((6, 32), (6, 1), "contiguous"),
    ((), (5, 16), "padded"),
    ((4, 1, 24), (3, 1), "transposed"),
    ((2, 1, 2, 1, 2, 1, 2, 8), (3, 1, 3, 1, 3, 1, 8), "contiguous"),
    ((0, 8), (8,), "contiguous"),
]


def operands(target, input_shape, other_shape, layout, dtype):
    input, other = (
        target.input(torch.randn(shape, dtype=torch.float64).to(dtype), layout)
        for shape in (input_shape, other_shape)
    )
    out = target.output(torch.broadcast_shapes(input_shape, other_shape), dtype, layout)
    return input, other, out


@pytest.mark.slots(1)
@cases("dtype", [*FLOATS, torch.float64])
@cases("input_shape, other_shape, layout", CASES)
def test_add(target, input_shape, other_shape, layout, dtype):
    input, other, out = operands(target, input_shape, other_shape, layout, dtype)
    target.run(ops.add, input, other, -1.5, out)
    assert_close(out, input.double() - 1.5 * other.double(), scale=1 / 4)


@pytest.mark.slots(8)
@cases("dtype", [*FLOATS, torch.float64])
@cases("input_shape, other_shape, layout", [CASES[0], ((9, 33), (9, 1), "odd")])
def test_mul(target, input_shape, other_shape, layout, dtype):
    input, other, out = operands(target, input_shape, other_shape, layout, dtype)
    target.run(ops.mul, input, other, out)
    assert_close(out, input.double() * other.double())


@pytest.mark.slots(1)
@cases("dtype", SIGNED + UNSIGNED)
@cases("layout", ["contiguous", "strided"])
def test_integers_wrap(target, layout, dtype):
    x, y = torch.randint(256, (2, 48 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    input, other = target.input(x, layout), target.input(y, layout)
    out, modulus = target.output(x.shape, dtype, layout), 256**dtype.itemsize
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    for arguments, operator, expected in [
        ((), ops.add, [a + b for a, b in pairs]),
        ((-3.0,), ops.add, [a - 3 * b for a, b in pairs]),
        ((2**62 + 1,), ops.add, [a + (2**62 + 1) * b for a, b in pairs]),
        ((), ops.mul, [a * b for a, b in pairs]),
    ]:
        if operator is ops.mul and target.slot == 1:  # Only `add` has that slot.
            continue
        target.run(operator, input, other, *arguments, out)
        assert [n % modulus for n in out.cpu().tolist()] == [n % modulus for n in expected]


@cases("size", [2**19 - 1, 2**19 + 3])
def test_a_long_run_with_a_ragged_end_in_place(target, size):
    values = torch.randn(size).bfloat16()
    x = target.inout(values)
    target.run(ops.add, x, x, x)
    assert_same_bits(x, values * 2)


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("row_bytes, layout", [(4096, "offset"), (4100, "odd")])
def test_an_output_that_the_cpu_writes_past_its_caches(target, row_bytes, layout, dtype):
    a, b = torch.randn(2, 2048, row_bytes // dtype.itemsize).to(dtype)
    out = target.output(a.shape, dtype, layout)
    target.run(ops.add, target.input(a), target.input(b), out)
    assert_same_bits(out, a + b)


@pytest.mark.slots(1, 8)
def test_each_tensor_has_its_own_strides(target):
    input = target.input([[0.0, 1, 2], [3, 4, 5]]).T
    out = target.output((3, 2), torch.float32)
    target.run(ops.add, input, target.input([10.0, 99, 20, 99])[::2], out)
    assert out.tolist() == [[10, 23], [11, 24], [12, 25]]


def test_negative_strides():
    x = torch.arange(40.0).numpy()
    out = torch.zeros(40).numpy()
    ops.add(x[::-1], x, 2, out[::-1])
    assert out.tolist() == list(range(78, 38, -1))


@pytest.mark.slots(1)
def test_alpha_is_not_rounded_to_the_dtype(target):
    x = target.inout(torch.full((8,), 2.0**-10, dtype=torch.float16))
    target.run(ops.add, x, x, 2.0**20 - 1, x)
    assert x.tolist() == [1024] * 8


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 16, dtype=torch.int8, device=target.device)
    rows = memory.as_strided((5, 16), (2**30, 1)).copy_(torch.arange(5)[:, None])
    target.run(ops.mul, rows, rows, rows)
    assert rows.tolist() == [[n * n] * 16 for n in range(5)]


@cases("transposed", [0, 1])
def test_one_input_is_transposed_and_the_other_is_the_output(target, transposed):
    values = torch.randn(2, 300, 130)
    inputs = [target.input(values[i], "transposed") for i in range(2)]
    out = inputs[1 - transposed] = target.inout(values[1 - transposed])
    target.run(ops.add, *inputs, 2, out)
    assert_close(out, values[0].double() + 2 * values[1].double())


@pytest.mark.slow
def test_more_elements_than_32_bits_count(device):
    out = torch.zeros(2**16 + 1, 2**16 + 1, dtype=torch.int8, device=device)
    ramp = (torch.arange(2**16 + 1, device=device) % 61).to(torch.int8)
    ops.add(ramp[:, None], ramp, out)
    for row in (0, 2**15, 2**16 - 1, 2**16):
        assert torch.equal(out[row], ramp + ramp[row])


@cases(
    "change, error, pattern",
    [
        (
            {"other": torch.ones(3)},
            ValueError,
            r"other must broadcast with input \[2, 8\], got \[3\]",
        ),
        (
            {"out": torch.ones(4, 2, 8)},
            ValueError,
            r"out must have shape \[2, 8\].*got \[4, 2, 8\]",
        ),
        ({"other": torch.ones(8).half()}, TypeError, "other must have dtype float32.*float16"),
        ({"out": torch.ones(2, 8).double()}, TypeError, "out must have dtype float32.*float64"),
        ({"input": torch.ones(2, 8).bool()}, TypeError, "input must be .* an integer, got bool"),
    ],
)
@cases("name", ["add", "mul"])
def test_errors(target, name, change, error, pattern):
    tensors = {"input": torch.ones(2, 8), "other": torch.ones(8), "out": torch.zeros(2, 8)}
    arguments = {key: target.inout(x) for key, x in (tensors | change).items()}
    target.refuses(error, f"{name}: {pattern}", getattr(ops, name), **arguments)


@cases("alpha", [0.5, 1e30, float("nan"), 1j])
def test_integers_need_a_whole_alpha(target, alpha):
    x = target.inout([1, 2])
    target.refuses(ValueError, "add: alpha must be", ops.add, x, x, alpha, x)


@pytest.mark.slots(1, 8)
def test_out_may_not_overlap_an_input_in_part(target):
    x = target.inout(torch.ones(9))
    target.refuses(ValueError, "must not overlap", ops.add, x[:8], x[:8], x[1:])
    target.refuses(ValueError, "must not overlap", ops.add, x, x[:1], x)
