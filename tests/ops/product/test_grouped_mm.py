import pytest
import torch

from infini import ops
from infini.ops._records.product.reference import row_groups, scaled
from infini.ops._records.product.scaled import FP8_TERM_ERROR
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.products import assert_product, random_factor

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16

# m, n, k, and the groups' ends.
GROUPS = [
    smoke((40, 48, 64), [7, 7, 33, 40]),
    ((1, 1, 1), [1]),
    ((9, 33, 70), [0, 0, 0]),
    ((9, 33, 70), []),
    ((200, 24, 40), [63, 127, 192, 192]),
    ((200, 24, 40), [0, 200, 200]),
    ((70, 9, 17), list(range(1, 66))),
    ((700, 130, 520), [5, 650]),
    ((0, 8, 8), [0, 0]),
    ((5, 0, 8), [2, 5]),
    ((5, 8, 0), [2, 4]),
]


def check(out, a, b, offs, bias, term_error=0):
    end = 0
    for expert, rows in row_groups(offs):
        addend, end = None if bias is None else bias[expert], rows.stop
        assert_product(out[rows], a[rows], b[expert], addend, term_error=term_error)
    assert_close(out[end:], torch.zeros(out[end:].shape))


def run(target, size, ends, dtype, layout="contiguous", index_dtype=torch.int32):
    (m, n, k), offs = size, target.input(torch.tensor(ends, dtype=index_dtype), layout)
    a = target.input(random_factor((m, k), dtype), layout)
    b = target.input(random_factor((len(ends), n, k), dtype), layout).mT
    bias = target.input(random_factor((len(ends), n), dtype), layout) if n % 3 == 0 else None
    out = target.output((m, n), dtype, layout)
    target.run(ops.grouped_mm, a, b, offs, bias, out=out)
    check(out, a, b, offs, bias)


@cases("dtype", FLOATS)
@cases("size, ends", GROUPS)
def test_groups(target, size, ends, dtype):
    run(target, size, ends, dtype)


@cases("layout", LAYOUTS[1:])
def test_layouts(target, layout):
    run(target, (37, 24, 40), [2, 20, 36], BF16, layout, torch.int64)


def test_it_matches_torch(target):
    a, b = torch.randn(48, 32), torch.randn(3, 32, 16)
    offs, out = torch.tensor([8, 24, 48], dtype=torch.int32), target.output((48, 16), a.dtype)
    target.run(ops.grouped_mm, *map(target.input, (a, b, offs)), out)
    torch.testing.assert_close(out.cpu(), torch.nn.functional.grouped_mm(a, b, offs=offs))


def test_what_no_row_uses_is_not_read(target):
    a, b = torch.ones(6, 16), torch.ones(3, 16, 8)
    a[4:], b[1] = torch.nan, torch.nan
    out = target.output((6, 8), a.dtype)
    target.run(ops.grouped_mm, *map(target.input, (a, b, [1, 1, 4])), out)
    assert_close(out, [[16.0] * 8] * 4 + [[0.0] * 8] * 2)


@pytest.mark.one_width
@cases(
    "shape_a, shape_b",
    [((1,), (1,)), ((70, 1), (3, 1, 1)), ((70, 1), (3, 1, 130)), ((70, 3), (3, 3, 2))],
)
@cases("k", [300, 304])
def test_fp8(target, shape_a, shape_b, k):
    a, b = random_factor((70, k), FP8), random_factor((3, 130, k), FP8)
    scale_a, scale_b = torch.rand(shape_a) + 0.5, torch.rand(shape_b) + 0.5
    offs, bias = torch.tensor([1, 1, 69]), random_factor((3, 130), BF16)
    out = target.output((70, 130), BF16)
    rest = map(target.input, (offs, bias, scale_a, scale_b))
    target.run(ops.grouped_mm, target.input(a), target.input(b).mT, *rest, out)
    experts = [scaled(*pair) for pair in zip(b.mT, scale_b.expand(3, *shape_b[1:]), strict=True)]
    check(out, scaled(a, scale_a), experts, offs, bias, FP8_TERM_ERROR)


@cases("ends", [[4, 3, 6], [-1, 3, 6], [2, 7, 7], [2, 3, 2**40], [2**62, -(2**62), 2**62]])
@cases("dtype", [torch.float32, FP8])
def test_bad_ends(target, ends, dtype):
    a, b = (target.input(torch.ones(shape).to(dtype)) for shape in ((6, 16), (3, 8, 16)))
    scale = target.input([1.0]) if dtype == FP8 else None
    out = target.output((6, 8), BF16 if dtype == FP8 else dtype)
    arguments = a, b.mT, target.input(ends), None, scale, scale, out
    target.reports_bad_index("offs", ops.grouped_mm, *arguments)


@cases(
    "changes, pattern",
    [
        ({"mat_a": torch.ones(4)}, r"grouped_mm: mat_a .*\[4\]"),
        ({"mat_b": torch.ones(2, 5, 3)}, r"mat_b .*\[2, 4, 3\].*\[2, 5, 3\]"),
        ({"mat_b": torch.ones(2, 4, 3).half()}, "mat_b .*float16"),
        ({"offs": torch.tensor([1, 2, 3])}, r"offs .*\[2\].*\[3\]"),
        ({"offs": torch.ones(2)}, "offs .*float32"),
        ({"bias": torch.ones(3)}, r"bias .*\[2, 3\].*\[3\]"),
        ({"scale_a": torch.ones(1)}, "scale_a and scale_b must both be None"),
        ({"out": torch.ones(5, 2)}, r"out .*\[5, 3\].*\[5, 2\]"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    arguments = {"mat_a": torch.ones(5, 4), "mat_b": torch.ones(2, 4, 3)}
    arguments |= {"offs": torch.tensor([2, 5]), "out": torch.ones(5, 3), **changes}
    placed = {name: target.inout(tensor) for name, tensor in arguments.items()}
    target.refuses(ValueError, pattern, ops.grouped_mm, **placed)
