import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke

CASES = [
    smoke((4, 576), -1, False, "contiguous"),
    *(((3, 5, 72), dim, False, layout) for layout in LAYOUTS for dim in (None, 2)),
    *(((3, 5, 7), dim, True, "padded") for dim in (None, 0, -2)),
    # Around the pieces of 1024 (GPU) and 65536 (CPU) elements that a long row is cut into.
    *(((2, width), 1, False, "contiguous") for width in (1, 1023, 1025, 65536, 65537)),
    ((300, 500), None, False, "odd"),
    ((9,), 0, True, "strided"),
    ((), None, False, "contiguous"),
    ((), -1, True, "contiguous"),
    ((0, 3), 1, False, "contiguous"),
]


def check(target, x, dim, keepdim=False, layout="contiguous"):
    expected = x.argmax(dim, keepdim)
    out = target.output(expected.shape, torch.int64, layout)
    target.run(ops.argmax, target.input(x, layout), dim, keepdim, out)
    assert_close(out, expected)


@pytest.mark.slots(8)
@cases("dtype", [torch.float32, torch.bfloat16, torch.int32])
@cases("shape, dim, keepdim, layout", CASES)
def test_argmax(target, shape, dim, keepdim, layout, dtype):
    check(target, torch.randn(shape).mul(4).round().to(dtype), dim, keepdim, layout)


@cases("dtype", [*FLOATS, torch.float64])
@cases("spacing", [1, 40000])
def test_nan_wins_and_the_first_of_equals(target, spacing, dtype):
    nan, inf = math.nan, math.inf
    rows = [[inf, nan, -nan], [-inf, -inf, -inf], [-1, -0.0, 0.0], [1, 2, -nan], [0, inf, inf]]
    x = torch.full((5, 2 * spacing + 1), -inf, dtype=dtype)
    x[:, ::spacing] = torch.tensor(rows)
    out = target.output([5], torch.int64)
    target.run(ops.argmax, target.input(x), 1, False, out)
    assert out.tolist() == [spacing * i for i in (1, 0, 1, 2, 1)]


@cases("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_are_compared_exactly(target, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    check(target, torch.tensor([[high - 1, high, low], [low, low, low]], dtype=dtype), 1)


def test_doubles_are_compared_exactly(target):
    check(target, torch.tensor([1e300, 1e300 * (1 + 1e-15), 0], dtype=torch.float64), 0)


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 5, dtype=torch.float16, device=target.device)
    x = memory.as_strided((5, 5), (2**30, 1)).copy_(torch.eye(5))
    for dim in (0, 1):
        out = target.output([5], torch.int64)
        target.run(ops.argmax, x, dim, False, out)
        assert out.tolist() == [0, 1, 2, 3, 4]


@cases("width", [5, 70000])
def test_an_int32_out(target, width):
    x, out = torch.randn(3, width), target.output([3], torch.int32, "strided")
    target.run(ops.argmax, target.input(x), 1, False, out)
    assert out.tolist() == x.argmax(1).tolist()


def test_int32_is_refused_for_a_row_that_it_cannot_index(target):
    x, out = target.input([1.0]).expand(2**31 + 1), target.output([], torch.int32)
    target.refuses(ValueError, "out must be int64 .* 2147483649", ops.argmax, x, 0, False, out)


@cases(
    "input, dim, out, error, pattern",
    [
        (torch.ones(2, 0), 1, torch.ones(2).long(), ValueError, "empty along dimension 1"),
        (torch.ones(0), None, torch.tensor(1), ValueError, "empty along dimension 0"),
        (torch.ones(2, 3), -3, torch.ones(2).long(), ValueError, "dim must be in .* got -3"),
        (torch.ones(2, 3), 0, torch.ones(2).long(), ValueError, r"out must have shape \[3\]"),
        (torch.ones(2, 3), 1, torch.ones(2), TypeError, "out must have dtype int32 or int64"),
        (torch.ones(2).bool(), 0, torch.tensor(1), TypeError, "input must have dtype.*got bool"),
    ],
)
def test_errors(target, input, dim, out, error, pattern):
    target.refuses(error, pattern, ops.argmax, target.input(input), dim, False, target.inout(out))
