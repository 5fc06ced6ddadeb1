"""Hopper's product for ragged groups of few rows, and the ways in which it divides its work."""

import pytest
import torch

from infini import ops
from tests.ops.product.test_gpu_ragged import check, on_hopper  # noqa: F401
from tests.support import cases, smoke
from tests.support.products import FP8_SCALES

pytestmark = pytest.mark.cuda

KERNEL = "RaggedStreaming"
UNITS = (8, 16, 32, 48, 64)  # The widths of its tiles.


@cases("kind", ["half", "block"])
@cases(
    "sizes, padding",
    [
        smoke([5, 0, 1, 20], 3),
        ([1], 0),
        ([0, 0], 9),
        ([0] * 40 + [9, 0, 17], 0),  # So few rows that a tile has only 8.
        *(([unit + step for unit in UNITS] + [0] * 26, 1) for step in (-1, 0, 1)),
        ([48, 49, 0, 0, 0, 0, 0] + [0] * 10, 0),  # A tile has 48.
        ([1] * 31 + [300], 70),
        ([0, 1, 2] * 220, 0),  # More groups than twice the threads of a block.
    ],
)
def test_rows(target, sizes, padding, kind):
    assert check(target, kind, sizes, padding, 48, 144) == KERNEL


@cases("kind", ["half", "block"])
@cases(
    "n, k",
    [
        *((32, k) for k in (16, 48, 64, 80, 112, 128, 2880, 8192)),
        # With 132 blocks, each gets 1 to 8 strips, and then also a second and a third round.
        *((704 * strips - 16, 400) for strips in range(1, 10)),
        (12000, 272),
    ],
)
def test_columns_and_depth(target, n, k, kind):
    assert check(target, kind, [2, 7, 0, 1], 0, n, k, has_bias=n % 32 == 0) == KERNEL


@cases("layout", ["contiguous", "strided", "transposed"])
@cases("kind", ["half", *FP8_SCALES])
def test_scales_bias_and_ends_of_any_strides(target, kind, layout):
    assert check(target, kind, [13, 4, 19], 9, 400, 400, torch.float16, layout=layout) == KERNEL


@cases("ends", [[4, 3, 6], [-1, 3, 6], [2, 7, 7], [2, 3, 2**40], [2**62, -(2**62), 2**62]])
def test_bad_ends(target, ends):
    a, b = (target.input(torch.ones(shape).bfloat16()) for shape in ((6, 16), (3, 16, 16)))
    out = target.output((6, 16), a.dtype)
    target.reports_bad_index("offs", ops.grouped_mm, a, b.mT, target.input(ends), out)
