"""`matmul` and `gemm`."""

import numpy as np
import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.products import assert_product, random_factor
from tests.support.sanitizer import past_a_grid_dimension

SHAPES = [
    smoke((20, 64), (64, 48)),
    *(((m, 75), (75, 133)) for m in (1, 2, 4, 5, 13, 65)),
    ((2, 16), (16, 4200)),
    ((200, 530), (530, 600)),
    ((40,), (40,)),
    ((40,), (40, 9)),
    ((70, 40), (40,)),
    ((40,), (3, 40, 9)),
    ((3, 9, 40), (40,)),
    ((3, 9, 40), (40, 17)),
    ((9, 40), (3, 40, 17)),
    ((4, 33, 64), (4, 64, 40)),
    ((2, 1, 3, 8), (5, 8, 6)),
    ((2, 1, 3, 2, 8), (1, 4, 1, 8, 6)),
    ((2, 3, 1, 8), (2, 1, 8, 6)),
    ((2, 0), (0, 3)),
    ((0,), (0,)),
    ((2, 5, 0), (2, 0, 3)),
    ((0, 2, 4), (4, 3)),
]


def check_matmul(target, shapes, dtype, layouts=("contiguous",) * 3):
    a, b = (
        target.input(random_factor(s, dtype), x) for s, x in zip(shapes, layouts[:2], strict=True)
    )
    out = target.output((torch.empty(shapes[0]) @ torch.empty(shapes[1])).shape, dtype, layouts[2])
    target.run(ops.matmul, a, b, out)
    assert_product(out, a, b)


@cases("dtype", FLOATS)
@cases("input, other", SHAPES)
def test_matmul(target, input, other, dtype):
    check_matmul(target, (input, other), dtype)


@cases("m, dtype", [(2, torch.float16), (21, torch.float32), (40, torch.bfloat16)])
@cases("layout", LAYOUTS[1:])
def test_batches_in_every_layout(target, layout, m, dtype):
    check_matmul(target, ((2, 3, m, 33), (2, 3, 33, 24)), dtype, [layout] * 3)


def test_more_matrices_than_a_grid_dimension_holds(target):
    batch = past_a_grid_dimension()
    check_matmul(target, ((batch, 1, 2), (batch, 2, 2)), torch.float32)


@cases("m", [1, 40])
def test_factors_may_repeat_with_zero_strides(target, m):
    a = target.input(random_factor((1, 48), torch.bfloat16)).expand(m, 48)
    b = target.input(random_factor((1, 24), torch.bfloat16)).expand(48, 24)
    out = target.output((m, 24), torch.bfloat16)
    target.run(ops.matmul, a, b, out)
    assert_product(out, a, b)


@cases("m", [1, 40])
def test_negative_strides(m):
    a, b, out = (torch.randn(shape).numpy() for shape in ((m, 33), (33, 20), (m, 20)))
    ops.matmul(a[::-1, ::-1], b[::-1], out[:, ::-1])
    assert_product(*(torch.from_numpy(np.array(x)) for x in (out[::-1, ::-1], a, b)))


@pytest.mark.slow
@cases("m", [3, 5])
def test_offsets_beyond_32_bits(target, m):
    rows = torch.empty(4 * 2**30 + 16, dtype=torch.float16, device=target.device)
    a = rows.as_strided((m, 16), (2**30, 1)).copy_(random_factor((m, 16), torch.float16))
    out = target.output((m, m), torch.float16)
    target.run(ops.matmul, a, a.T, out)
    assert_product(out, a, a.T)


def test_out_may_not_be_a_factor(target):
    b, out = target.inout([[1.0, 2.0], [3.0, 4.0]]), target.output((2, 2), torch.float32)
    target.refuses(ValueError, "out .*overlap", ops.matmul, b, b, b)
    target.refuses(ValueError, "c .*overlap", ops.gemm, b, b, b)
    target.run(ops.matmul, b, b, out)
    assert_close(out, [[7, 10], [15, 22]])


@pytest.mark.slots(2)
@cases("m, dtype", [(3, torch.float16), (24, torch.bfloat16), smoke(70, torch.float32)])
@cases("batch", [(), (2,)])
@cases("trans_a, trans_b", [(None, None), (0, 1), (True, False), (1, 1)])
def test_gemm_in_place(target, trans_a, trans_b, batch, m, dtype):
    a, b, c = (random_factor((*batch, *shape), dtype) for shape in ((m, 40), (40, 56), (m, 56)))
    stored_a, stored_b = target.input(a.mT if trans_a else a), target.input(b.mT if trans_b else b)
    out = target.inout(c)
    target.run(ops.gemm, stored_a, stored_b, -0.5, 2.0, trans_a, trans_b, out)
    assert_product(out.cpu(), a, b, c, -0.5, 2.0)


@pytest.mark.slots(2)
@cases("m", [2, 70])
@cases("layout", ["contiguous", "transposed"])
@cases("addend", [None, (), (24,), (-1, 1), (-1, 24), (3, 1, 24)])
def test_gemm_into_y(target, addend, layout, m):
    a, b = (target.input(random_factor(shape, torch.bfloat16)) for shape in ((3, m, 32), (24, 32)))
    shape = [m if size < 0 else size for size in addend or ()]
    c = None if addend is None else target.input(random_factor(shape, torch.bfloat16))
    y = target.output((3, m, 24), torch.bfloat16, layout)
    target.run(ops.gemm, a, b, c, 0.25, -3.0, 0, 1, y)
    assert_product(y, a, b.T, c, 0.25, -3.0)


@pytest.mark.slots(2)
def test_gemm_defaults(target):
    a, b = target.input([[1.0, 2.0]]), target.input([[3.0], [4.0]])
    c = target.output((1, 1), torch.float32)
    for args, kwargs, expected in [
        ((a, b, c), {}, 11),
        ((a, b, None, None, c), {}, 22),
        ((a, b, 2, None, None, None, c), {}, 44),
        ((a, b, c, None, 0.5, None, None, c), {}, 33),
        ((a, b), {"alpha": -1.0, "c": c}, 22),
        ((a, b), {"c": c}, 11),
        ((a, b), {"alpha": 2.0, "y": c}, 22),
    ]:
        target.run(ops.gemm, *args, **kwargs)
        assert_close(c, [[expected]])


@pytest.mark.slots(2)
@cases("m", [1, 70])
def test_gemm_never_reads_c_when_beta_is_zero(target, m):
    a, b = (target.input(random_factor(shape, torch.float16)) for shape in ((m, 32), (16, 32)))
    c = target.output((m, 16), torch.float16)
    target.run(ops.gemm, a, b, 1.5, 0.0, 0, 1, c)
    assert_product(c, a, b.T, alpha=1.5)


@pytest.mark.slots(2)
def test_gemm_of_an_empty_sum_still_scales_c(target):
    c = target.inout([[1.0, 2.0]])
    target.run(ops.gemm, target.input(torch.ones(1, 0)), target.input(torch.ones(0, 2)), 5, 3, c)
    assert_close(c, [[3, 6]])


@cases(
    "operator, arguments, pattern",
    [
        ("matmul", [(2, 3), (4, 5), (2, 5)], r"matmul: other .*3 rows.*\[2, 3\].*\[4, 5\]"),
        ("matmul", [(), (3,), (3,)], r"input .*\[\]"),
        ("matmul", [(2, 1, 3), (4, 3, 1), (4, 1, 1)], r"other .*broadcast.*\[4, 3, 1\]"),
        ("matmul", [(3,), (3, 5), (1, 5)], r"out .*\[5\].*\[1, 5\]"),
        ("gemm", [(3,), (3, 5), (5,)], r"gemm: a .*2 or 3 dimensions.*\[3\]"),
        ("gemm", [(2, 3), (3, 5), 1, 1, (5,)], r"c .*\[2, 5\].*\[5\]"),
        ("gemm", [(2, 3), (3, 5), 1, 1, 0, 1, (2, 5)], r"transposed b .*3 rows.*\[5, 3\]"),
        ("gemm", [(2, 3), (3, 5), (2,), 1, 1, 0, 0, (2, 5)], r"c .*broadcast.*\[2\]"),
        ("gemm", [(2, 3), (3, 5), None, 1, 1, 0, 0, (5, 2)], r"y .*\[2, 5\].*\[5, 2\]"),
    ],
)
def test_bad_shapes(target, operator, arguments, pattern):
    placed = [target.inout(torch.ones(x)) if isinstance(x, tuple) else x for x in arguments]
    target.refuses(ValueError, pattern, getattr(ops, operator), *placed)


@cases("operator", ["matmul", "gemm"])
@cases("odd_one", range(3))
def test_dtypes_must_agree(target, operator, odd_one):
    dtypes = [torch.float16 if i == odd_one else torch.float32 for i in range(3)]
    placed = [target.inout(torch.ones(2, 2, dtype=dtype)) for dtype in dtypes]
    target.refuses(ValueError, "float16", getattr(ops, operator), *placed)
