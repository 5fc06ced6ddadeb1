"""`copy`, `cast`, `fill`, `cat`, and their forwards."""

import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NARROW_FLOATS = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*INTEGERS, *NARROW_FLOATS, torch.float32, torch.float64, *COMPLEX, torch.bool]
ONE_OF_EACH_SIZE = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values to real")


def random_values(shape, dtype):
    return (100 * torch.rand(shape)).to(dtype)


def assert_same_numbers(actual, expected):
    """The same bits, except that any NaN meets any other."""
    is_nan = expected.to(torch.complex128).isnan()
    assert torch.equal(actual.cpu().to(torch.complex128).isnan(), is_nan)
    assert_same_bits(actual.cpu()[~is_nan], expected[~is_nan])


@cases("dtype", ONE_OF_EACH_SIZE)
@cases(
    "src_shape, src_layout, out_shape, out_layout",
    [
        smoke((4, 64), "contiguous", (4, 64), "padded"),
        *(((3, 5, 32), layout, (3, 5, 32), "contiguous") for layout in LAYOUTS),
        ((7, 9), "contiguous", (7, 9), "transposed"),
        # The CPU transposes in tiles of 256 x 64.
        *((shape, "transposed", shape, "odd") for shape in [(256, 64), (257, 65), (3, 100, 191)]),
        ((5, 1), "contiguous", (2, 5, 80), "contiguous"),
        ((1, 8), "contiguous", (0, 8), "contiguous"),
    ],
)
def test_copy(target, src_shape, src_layout, out_shape, out_layout, dtype):
    values, out = random_values(src_shape, dtype), target.output(out_shape, dtype, out_layout)
    target.run(ops.copy, target.input(values, src_layout), False, out)
    assert_same_bits(out, values.expand(out_shape))


def test_copy_keeps_every_bit_pattern(target):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    out = target.output(values.shape, values.dtype)
    target.run(ops.copy, target.input(values), True, out)
    assert_same_bits(out, values)


@pytest.mark.cuda
@cases("src_device, out_device", [("cpu", "cuda"), ("cuda", "cpu")])
@cases("non_blocking", [False, True])
@cases("change", ["nothing", "strided src", "strided out", "dtype", "broadcast"])
def test_copy_between_host_and_device(src_device, out_device, non_blocking, change):
    src = torch.randn(1 if change == "broadcast" else 6, 40, device=src_device)
    src = src[:, ::2] if change == "strided src" else src[:, :20].contiguous()
    dtype = torch.float16 if change == "dtype" else torch.float32
    memory = torch.zeros(2, 6, 20, dtype=dtype, device=out_device)
    expected = memory.cpu().clone()

    def view(tensor):
        return tensor.view(6, 40)[:, 3:23] if change == "strided out" else tensor[1]

    view(expected).copy_(src)
    ops.copy(src, non_blocking, view(memory))
    if non_blocking:
        torch.cuda.synchronize()
    assert_same_bits(memory, expected)


@cases("source", DTYPES)
def test_cast_to_every_dtype(target, source):
    # Every dtype holds these, but for their fractions.
    values = torch.tensor([0, 1, 2.5, 3.5, 0.3, 17.75, 100.1, 119], dtype=torch.float64).repeat(3)
    values = (values + 2j * values.flip(0) if source.is_complex else values).to(source)
    input = target.input(values)
    for dtype in DTYPES:
        out = torch.ones(values.shape, device=target.device).to(dtype)
        target.run(ops.cast, input, out)
        assert_same_bits(out, values.to(dtype))


@cases("layout", ["contiguous", "offset"])
@cases(
    "source, dtype",
    [
        smoke(torch.float32, torch.bfloat16),
        *((torch.float32, dtype) for dtype in (torch.float16, *NARROW_FLOATS[2:], torch.bool)),
        *((source, torch.float32) for source in NARROW_FLOATS),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float16),
    ],
)
def test_cast_rounds_overflows_and_keeps_nan(target, source, dtype, layout):
    values = torch.randn(4088) * 2.0 ** torch.randint(-30, 20, (4088,))
    special = [math.nan, math.inf, -math.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-11, 65520, 1e-40]
    values = torch.cat([values, torch.tensor(special)]).to(source)
    out = target.output(values.shape, dtype, layout)
    target.run(ops.cast, target.input(values, layout), out)
    assert_same_numbers(out, values.to(dtype))


@cases(
    "source, values, dtype, expected",
    [
        (torch.int64, [-1, 300, 2**40 + 5], torch.uint8, [255, 44, 5]),
        (torch.int8, [-1, -128], torch.uint64, [2**64 - 1, 2**64 - 128]),
        (torch.uint64, [2**64 - 1, 2**53 + 1], torch.int64, [-1, 2**53 + 1]),
        (torch.uint64, [2**64 - 1], torch.float32, [2**64]),
        # By way of fp64, this would round down to a tie and then down again.
        (torch.int64, [2**60 + 2**36 + 1], torch.float32, [2**60 + 2**37]),
        (torch.float64, [-2.9, 2.9, -(2.0**63)], torch.int64, [-2, 2, -(2**63)]),
        (torch.float64, [2.0**63], torch.uint64, [2**63]),
        (torch.float64, [1e-300, -0.0], torch.bool, [True, False]),
        (torch.complex64, [1j, 0], torch.bool, [True, False]),
    ],
)
def test_cast_by_hand(target, source, values, dtype, expected):
    out = target.output((len(values),), dtype)
    target.run(ops.cast, target.input(torch.tensor(values, dtype=source)), out)
    assert out.cpu().tolist() == expected


@cases("shape, layout", [smoke((4, 80), "contiguous"), ((3, 7), "strided")])
@cases("dtype", DTYPES)
def test_fill(target, dtype, shape, layout):
    out = target.output(shape, dtype, layout)
    target.run(ops.fill, out, 2.5, out)
    assert_same_bits(out, torch.full(shape, 2.5).to(dtype))
    target.run(ops.fill, out, target.input(torch.tensor([[3.0]]).to(dtype)), out)
    assert_same_bits(out, torch.full(shape, 3.0).to(dtype))


@cases(
    "dtype, value, expected",
    [
        (torch.int64, 2**63 - 1, 2**63 - 1),
        (torch.uint64, 2**64 - 1, 2**64 - 1),
        (torch.int8, -128, -128),
        (torch.uint8, -1, 255),
        (torch.float64, 0.1, 0.1),
        (torch.float16, -math.inf, -math.inf),
        (torch.complex64, 1 - 2j, 1 - 2j),
        (torch.bool, -7, True),
        (torch.float32, True, 1),
    ],
)
def test_fill_keeps_the_value(target, dtype, value, expected):
    out = target.output((3,), dtype)
    target.run(ops.fill, target.input(torch.ones(3)), value, out)
    assert out.cpu().tolist() == [expected] * 3


@cases(
    "dtype, value",
    [
        (torch.int8, 128),
        (torch.uint8, -256),
        (torch.int64, 2**63),
        (torch.int32, 1e10),
        (torch.int32, math.nan),
        (torch.float16, 1e6),
        (torch.float8_e4m3fn, 500),
        (torch.float32, 1j),
    ],
)
def test_fill_refuses_what_does_not_fit(target, dtype, value):
    out = target.output((3,), dtype)
    target.refuses(ValueError, "fill: value must fit", ops.fill, out, value, out)


@pytest.mark.slots(8)
@cases("dtype", [*FLOATS[1:2], torch.int64, torch.bool])
@cases(
    "shapes, dim, layout",
    [
        smoke([(2, 3, 16), (2, 5, 16)], 1, "contiguous"),
        *(([(4, 8), (4, 3), (4, 16)], -1, layout) for layout in LAYOUTS),
        ([(3, 4)], 0, "contiguous"),
        ([(7, 3001), (7, 5), (7, 4096)], 1, "contiguous"),
        ([(0,), (2, 4), (2, 0), (2, 1), (0,)], 1, "contiguous"),
        ([(0,), (0,)], 0, "contiguous"),
        ([(size % 4,) for size in range(70)], 0, "contiguous"),
        ([(3, 16 * (size % 3)) for size in range(50)], 1, "padded"),
    ],
)
def test_cat(target, shapes, dim, layout, dtype):
    values = [torch.randint(-2, 3, shape).to(dtype) for shape in shapes]
    expected = torch.cat(values, dim)
    out = target.output(expected.shape, dtype, layout)
    target.run(ops.cat, [target.input(x, layout) for x in values], dim, out)
    assert_same_bits(out, expected)


@cases(
    "tensors, dim, error, pattern",
    [
        ([], 0, ValueError, "tensors must not be an empty list"),
        (
            [torch.ones(2, 3), torch.ones(2, 4)],
            0,
            ValueError,
            r"tensors\[1\] must match \[2, 3\].*\[2, 4\]",
        ),
        (
            [torch.ones(2, 3), torch.ones(6)],
            0,
            ValueError,
            r"tensors\[1\] must match \[2, 3\].*\[6\]",
        ),
        ([torch.ones(2, 3), torch.ones(2, 3).int()], 0, TypeError, r"tensors\[1\] .*got int32"),
        ([torch.ones(2, 3)] * 2, 1, ValueError, r"out must have shape \[2, 6\], got \[4, 3\]"),
        ([torch.ones(4, 3)], 2, ValueError, "dim .*got 2"),
        ([torch.tensor(1.0)], 0, ValueError, "tensors must have rank 1"),
    ],
)
def test_cat_errors(target, tensors, dim, error, pattern):
    inputs, out = [target.input(x) for x in tensors], target.output((4, 3), torch.float32)
    target.refuses(error, f"cat: {pattern}", ops.cat, inputs, dim, out)


def test_copies_that_the_cpu_writes_past_its_caches(target):
    wide, narrow = torch.randn(2048, 1021), torch.randn(2048, 5)
    expected = torch.cat([wide, narrow], 1)
    joined, copied, gathered = (target.output(expected.shape, torch.float32) for _ in range(3))
    target.run(ops.cat, [target.input(wide), target.input(narrow)], 1, joined)
    target.run(ops.copy, joined, False, copied)
    ids = torch.randperm(2048)
    target.run(ops.embedding, copied, target.input(ids), gathered)
    assert_same_bits(gathered, expected[ids])


def test_other_errors(target):
    x, out = target.input(torch.ones(3)), target.output((2, 4), torch.float32)
    target.refuses(
        ValueError, r"src must broadcast to out \[2, 4\], got \[3\]", ops.copy, x, False, out
    )
    target.refuses(ValueError, r"out must have shape \[3\]", ops.cast, x, out)
    target.refuses(ValueError, r"out must have shape \[3\]", ops.fill, x, 0, out)
    target.refuses(ValueError, r"value must have one element.*\[3\]", ops.fill, out, x, out)
    target.refuses(ValueError, "must not overlap", ops.cat, [out[1:], out[:1]], 0, out)


@pytest.mark.smoke
def test_forwards(target):
    values = torch.randn(5, 12)
    input, out = target.input(values), target.output((5, 12), torch.float32, "transposed")
    target.run(ops.rearrange_infinilm, input, out)
    assert_same_bits(out, values)
    target.run(ops.zeros_infinilm, input, out)
    assert_same_bits(out, torch.zeros(5, 12))
