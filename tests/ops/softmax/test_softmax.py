"""`softmax`, its scaled and causal forms, and their other names."""

import math

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.softmax.softmax import assert_softmax, causal_mask
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.sanitizer import repeats

CASES = [
    smoke((4, 576), "contiguous"),
    *(((3, 5, 72), layout) for layout in LAYOUTS),
    # A GPU thread holds 16, 24 or 32 values: around a warp, a block and each end of the clusters.
    *(((37, width), "contiguous") for width in (1, 7, 8, 17, 63, 512, 520, 767, 768, 776, 1023)),
    *(((2, width), "contiguous") for width in (781, 1024, 1025, 16384, 16385, 32768, 32776)),
    ((2, 20000), "offset"),
    ((2, 50257), "contiguous"),
    ((1, 262144), "contiguous"),
    ((1, 262145), "contiguous"),
    # Wider rows go in chunks of 32 values a lane, of which a block merges 256 at a time.
    ((3, 263168), "odd"),
    ((2, 270000), "strided"),
    ((40,), "strided"),
    ((0, 16), "contiguous"),
    ((4, 0), "contiguous"),
]


@cases("dtype", FLOATS)
@cases("shape, layout", CASES)
def test_scaled_softmax(target, shape, layout, dtype):
    x = torch.randn(shape).to(dtype)
    out = target.output(shape, dtype, layout)
    target.run(ops.scaled_softmax_infinilm, target.input(x, layout), 0.7, out)
    assert_softmax(out, x.double() * 0.7)


@cases("dtype", [torch.float32, torch.bfloat16, torch.float64])
@cases("scale", [1.0, 0.0, -1.5, 1e-60, 1e60])
@cases("width", [50, 3000])
def test_any_finite_scale_works_in_place(target, width, scale, dtype):
    x = torch.randn(2, width).to(dtype)
    out = target.inout(x, "odd")
    target.run(ops.scaled_softmax_infinilm, out, scale, out)
    assert_softmax(out, x.double() * scale)


def test_scaled_logits_may_overflow_fp32(target):
    x = target.inout([3e38, 2e38, 3e38])
    target.run(ops.scaled_softmax_infinilm, x, 100.0, x)
    assert x.tolist() == [0.5, 0, 0.5]


@cases("dtype", [torch.float32, torch.float16])
@cases("width", [3, 2000, 40000, 270000])
def test_only_rows_without_a_softmax_give_nan(target, width, dtype):
    x = torch.full((5, width), -math.inf, dtype=dtype)
    x[1:, -1] = -60000
    x[2, 0], x[3, 0], x[4, 0] = math.nan, math.inf, -60000
    out = target.output(x.shape, dtype)
    target.run(ops.scaled_softmax_infinilm, target.input(x), 2.0, out)
    assert out.cpu().isnan().all(1).tolist() == [True, False, True, True, False]
    assert_softmax(out, x.double() * 2)


@cases("dtype", FLOATS)
@cases(
    "shape, layout",
    [
        smoke((2, 5, 5), "contiguous"),
        *(((2, 3, 9, 24), layout) for layout in LAYOUTS),
        *((shape, "contiguous") for shape in [(1, 1), (70, 71), (3, 40, 1056), (9, 33000)]),
        ((2, 0, 4), "contiguous"),
    ],
)
def test_causal_softmax(target, shape, layout, dtype):
    hidden = causal_mask(*shape[-2:])
    x = torch.randn(shape).to(dtype).masked_fill(hidden, math.nan)
    out = target.output(shape, dtype, layout)
    target.run(ops.causal_softmax_infinilm, target.input(x, layout), out)
    assert_softmax(out, x.double(), hidden=hidden)


def test_a_causal_mask_hides_whole_chunks_of_wide_rows(target):
    queries, keys = 12, 2**18 + 4
    hidden = causal_mask(queries, keys)
    x = torch.randn(queries, keys).masked_fill(hidden, math.nan)
    out = target.inout(x)
    target.run(ops.causal_softmax_infinilm, out, out)
    assert_softmax(out, x.double(), hidden=hidden)


def test_hidden_columns_are_0_even_in_a_nan_row(target):
    x = target.inout([[math.nan, 1.0], [-131072.0, -65536.0]])
    target.run(ops.causal_softmax_infinilm, x, x)
    assert_close(x, [[math.nan, 0], [0, 1]])


@cases("dtype", [torch.float32, torch.bfloat16, torch.float64])
@cases("layout", ["contiguous", "transposed"])
@cases(
    "shape, dim",
    [
        smoke((3, 4, 5), 1),
        *(((3, 4, 5), -3), ((5, 300), 0), ((), 0), ((0, 3), 0)),
        # Rows go side by side up to a width of 4096.
        *(((2, width, 37), 1) for width in (65, 300)),
        *(((width, 9), 0) for width in (4096, 4097)),
    ],
)
def test_softmax_along_any_dimension(target, shape, dim, layout, dtype):
    x = torch.randn(shape).to(dtype)
    out = target.output(shape, dtype)
    target.run(ops.softmax, target.input(x, layout), dim, None, out)
    assert_softmax(out, x.double(), dim)


@cases(
    "source, dtype",
    [(torch.float16, torch.float32), (torch.float32, torch.bfloat16), (torch.int64, torch.float64)],
)
@cases("width", [50, 2**18 + 8])  # On a GPU the wider rows need scratch memory.
def test_dtype_casts_the_input_first(target, width, source, dtype):
    x = (torch.randn(2, width) * 3 + 300).to(source)
    out = target.output(x.shape, dtype)
    target.run(ops.softmax, target.input(x), -1, dtype, out)
    assert_softmax(out, x.to(dtype).double())


@pytest.mark.smoke
def test_the_other_names_give_the_same(target):
    x, outs = target.input(torch.randn(3, 7)), target.output((3, 3, 7), torch.float32)
    target.run(ops.softmax_infinilm, x, 0, torch.float32, outs[0])
    with pytest.warns(DeprecationWarning, match="scaled_softmax_infinilm"):
        target.run(ops.scaled_softmax, x, 3.0, outs[1])
    with pytest.warns(DeprecationWarning, match="causal_softmax_infinilm"):
        target.run(ops.causal_softmax, x, outs[2])
    scores = x.cpu().double()
    assert_softmax(outs[0], scores, 0)
    assert_softmax(outs[1], scores * 3)
    assert_softmax(outs[2], scores, hidden=causal_mask(3, 7))


@cases("rows, width", [(300, 96), (300, 576), (300, 1001), (12, 40000), (12, 270000)])
def test_a_row_does_not_depend_on_the_batch(target, rows, width):
    # Three rows in four start off a vector's boundary.
    x = target.input(torch.randn(rows, width), "odd")
    whole = target.output(x.shape, x.dtype)
    target.run(ops.scaled_softmax_infinilm, x, 1.0, whole)
    for part in (slice(1, 2), slice(3, 11)):
        alone = x[part].clone()
        target.run(ops.scaled_softmax_infinilm, alone, 1.0, alone)
        assert_same_bits(alone, whole[part])


@pytest.mark.cuda
def test_clusters_agree_on_a_busy_device():
    x = torch.randn(512, 128256, device="cuda")
    expected, out = x.double().softmax(-1), torch.empty_like(x)
    for _ in range(repeats(4)):
        ops.scaled_softmax_infinilm(x, 1.0, out)
        assert (out / expected - 1).abs().max() < 1e-5


@cases("dim", [0, 1])
def test_offsets_beyond_32_bits(target, dim):
    memory = torch.empty(4 * 2**30 + 2, dtype=torch.float16, device=target.device)
    x = torch.randn(5, 2).half()
    rows = memory.as_strided((5, 2), (2**30, 1)).copy_(x)
    target.run(ops.softmax, rows, dim, None, rows)
    assert_softmax(rows, x.double(), dim)


def test_more_rows_than_a_grid_holds(target):
    x = target.inout(torch.full((_core.grid_limit() + 3, 1), -2.0, dtype=torch.float64))
    target.run(ops.softmax, x, 1, None, x)
    assert (x == 1).all()


@cases(
    "name, options, shapes, error, pattern",
    [
        ("scaled_softmax_infinilm", [math.inf], [[2], [2]], ValueError, "scale .* finite, got inf"),
        ("scaled_softmax_infinilm", [1.0], [[2], [3]], ValueError, r"out must have shape \[2\]"),
        ("scaled_softmax_infinilm", [1.0], [[], []], ValueError, "input must have rank 1 or more"),
        ("causal_softmax_infinilm", [], [[3, 2], [3, 2]], ValueError, r"Q <= K, got .*\[3, 2\]"),
        ("causal_softmax_infinilm", [], [[3], [3]], ValueError, "input must have rank 2 or more"),
        ("softmax", [2, None], [[3, 2], [3, 2]], ValueError, r"dim must be in \[-2, 2\).*got 2"),
        ("softmax", [0, torch.half], [[3], [3]], TypeError, "out must have dtype float16"),
    ],
)
def test_errors(target, name, options, shapes, error, pattern):
    input, out = (target.inout(torch.ones(shape)) for shape in shapes)
    target.refuses(error, pattern, getattr(ops, name), input, *options, out)
