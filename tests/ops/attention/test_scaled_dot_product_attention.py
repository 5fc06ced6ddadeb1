import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from infini import ops
from infini.ops._records.attention.reference import attend
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.attention import nans, rows_of
from tests.support.sanitizer import past_a_grid_dimension

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
sdpa = ops.scaled_dot_product_attention


def run_and_check(target, shapes, dtype, mask=None, causal=False, scale=None, layout="contiguous"):
    q, k, v = (torch.randn(shape).to(dtype) for shape in shapes)
    bias = torch.zeros(q.shape[-2], k.shape[-2], dtype=torch.float64)
    if causal:
        bias = torch.full_like(bias, -math.inf).triu(1)
    if mask is not None:
        bias = bias + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
        mask = target.input(mask, layout)
    expected = attend(2 * q, k, v, scale=scale, bias=bias)
    out = target.output(expected.out.shape, dtype, layout)
    inputs = (target.input(x, layout) for x in (2 * q, k, v))
    is_grouped = min(q.ndim, k.ndim) > 2 and 1 < k.shape[-3] < q.shape[-3]
    target.run(sdpa, *inputs, mask, 0.0, causal, scale, is_grouped, out)
    expected.check(out)


def shapes_of(queries, keys, dim=64, heads=(4, 2), batch=(2,)):
    return (*batch, heads[0], queries, dim), *[(*batch, heads[1], keys, dim)] * 2


@pytest.mark.slots(1)
@cases("dtype", FLOATS)
@cases(
    "query, key, value",
    [
        smoke(*shapes_of(20, 33)),
        ((5, 16), (7, 16), (7, 24)),
        ((3, 20, 16), (3, 7, 16), (3, 7, 8)),
        shapes_of(5, 7, 16, batch=(2, 3)),
    ],
)
def test_shapes(target, query, key, value, dtype):
    run_and_check(target, (query, key, value), dtype)


@pytest.mark.slots(1)
@cases(
    "query, key, value",
    [
        ((2, 4, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)),
        ((1, 1, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)),
        ((2, 4, 20, 64), (7, 64), (4, 7, 64)),
        ((2, 3, 2, 2, 5, 8), (2, 1, 2, 2, 7, 8), (1, 3, 2, 2, 7, 8)),
        tuple((past_a_grid_dimension(), length, 8) for length in (1, 2, 2)),
        ((0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)),
        ((2, 0, 5, 8), (2, 0, 7, 8), (2, 0, 7, 8)),
        shapes_of(0, 7),
        shapes_of(1, 0),
        shapes_of(40, 0),
        ((2, 5, 0), (2, 7, 0), (2, 7, 8)),
        ((2, 5, 8), (2, 7, 8), (2, 7, 0)),
    ],
)
def test_broadcast_and_empty_shapes(target, query, key, value):
    run_and_check(target, (query, key, value), FP16)


@cases("causal", [False, True])
@cases("dim, dtype", [(64, BF16), (128, FP16), (256, BF16)])
@cases("queries, keys", [(1, 300), (5, 70), (128, 128), (129, 353), (385, 191)])
def test_tiles(target, queries, keys, dim, dtype, causal):
    run_and_check(target, shapes_of(queries, keys, dim, (2, 1), (1,)), dtype, causal=causal)


@pytest.mark.slots(1)
@cases("layout", LAYOUTS[1:])
def test_layouts(target, layout):
    mask = torch.rand(2, 4, 20, 70) < 0.7
    run_and_check(target, shapes_of(20, 70), FP16, mask, scale=-0.1, layout=layout)


@pytest.mark.slots(1)
@cases("queries", [2, 70])
@cases(
    "mask_dtype, mask_shape, causal, dtype",
    [
        (torch.bool, "BHLS", False, FP16),
        (torch.bool, "B11S", True, BF16),
        (torch.bool, "L1", False, FP16),
        (torch.bool, "LS", False, FP32),
        (FP32, "HLS", False, FP32),
        (FP32, "S", False, BF16),
        (FP16, "B1LS", True, FP16),
        (BF16, "1H1S", False, BF16),
        (BF16, "LS", False, FP16),
    ],
)
def test_masks(target, queries, mask_dtype, mask_shape, causal, dtype):
    shape = [{"B": 2, "H": 4, "L": queries, "S": 150, "1": 1}[letter] for letter in mask_shape]
    mask = torch.rand(shape) < 0.6
    if mask_shape.endswith("S"):
        mask[..., :66] &= causal  # Whole tiles go by before the first visible key.
    if mask_dtype != torch.bool:
        mask = torch.where(mask, torch.randn(shape), -math.inf).to(mask_dtype)
    run_and_check(target, shapes_of(queries, 150), dtype, mask, causal)


@cases("dim", [64, 256])
@cases("background", [False, True])
@cases("mask_dtype", [torch.bool, FP16, FP32])
def test_one_element_of_an_aligned_mask_is_not_overlooked(target, mask_dtype, background, dim):
    heads = torch.arange(32)
    mask = torch.full((32, 70, 128), background)
    mask[heads, heads * 11 % 70, heads * 37 % 128] = not background
    if mask_dtype != torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(mask_dtype)
    run_and_check(target, shapes_of(70, 128, dim, (32, 1), (1,)), FP16, mask, scale=0.01)


def first_elements(target, dtype, q, k, v, mask=None, causal=False):
    """Each of `q`, `k` and `v` gives one number for every token. Scores are `q * k`."""
    inputs = (target.input(rows_of(x, 64, dtype)[:, 0]) for x in (q, k, v))
    mask = None if mask is None else target.input(mask)
    out = target.output((len(q), 64), dtype)
    target.run(sdpa, *inputs, mask, 0.0, causal, 1 / 64, False, out)
    return out[:, 0]


@cases("dtype", [FP32, BF16])
@cases("repeats", [1, 20])
@cases(
    "q, k, mask, expected",
    [
        ([0, 0], [1, 1], [[True, True], [False, False]], [15, 0]),
        ([0, 0], [1, 1], [[0.0, -math.inf], [-math.inf, -math.inf]], [10, 0]),
        ([256], [-256, -512], None, [10]),
        # A finite number, however large, hides nothing.
        ([0], [1, 1], [[torch.finfo(FP32).min] * 2], [15]),
        ([1], [math.nan, 1], [[False, True]], [20]),
        ([1], [math.nan, 1], [[-math.inf, 0.0]], [20]),
        ([1], [math.nan, 1], None, [math.nan]),
        ([math.nan, 0], [1, 1], None, [math.nan, 15]),
    ],
)
def test_masking_by_hand(target, dtype, repeats, q, k, mask, expected):
    out = first_elements(target, dtype, q * repeats, k, [10, 20], mask and mask * repeats)
    assert_close(out, expected * repeats)


@cases("dtype", [FP32, BF16])
@cases("queries", [1, 40])
def test_a_padding_mask_excludes_bad_values(target, dtype, queries):
    v = [10, math.nan, 20, math.inf]
    out = first_elements(target, dtype, [0] * queries, v, v, [True, False, True, False])
    assert_close(out, [15] * queries)


@pytest.mark.slots(1)
@cases("dtype", [FP32, BF16])
@cases("v, expected", [([10, 20, 30, 40], [10, 15]), ([10, 20], [10, 15, 15])])
def test_causal_anchors_at_the_top_left(target, dtype, v, expected):
    assert_close(first_elements(target, dtype, [0] * len(expected), v, v, causal=True), expected)


@cases("dtype", [FP16, BF16])
@cases("queries, keys, dim", [(1, 1000, 128), (300, 300, 64), (300, 300, 128)])
def test_error_is_within_twice_that_of_flash_attention(target, dtype, queries, keys, dim):
    shapes = shapes_of(queries, keys, dim, (4, 4), (1,))
    q, k, v = (torch.randn(shape).to(target.device, dtype) for shape in shapes)
    out = target.output(q.shape, dtype)
    target.run(sdpa, q, k, v, out)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = torch_sdpa(q, k, v)
    exact = attend(q, k, v).out
    ours, theirs = ((x.cpu().double() - exact).abs() for x in (out, theirs))
    assert ours.max() <= 2 * theirs.max()
    assert ours.mean() <= 2 * theirs.mean()


@pytest.mark.slots(1)
@cases(
    "change, error, pattern",
    [
        ({"dropout_p": 1.5}, ValueError, r"dropout_p must be in \[0, 1\], got 1.5"),
        ({"query": nans((8,), FP32)}, ValueError, "query must have rank 2 or more"),
        ({"key": nans((2, 4, 7, 8), FP16)}, TypeError, "key must have dtype float32.*float16"),
        ({"key": nans((2, 4, 7, 1), FP32)}, ValueError, r"key must have the head size.*7, 1\]"),
        ({"key": nans((3, 4, 7, 8), FP32)}, ValueError, r"key must broadcast to \[2, 4, 7, 8\]"),
        ({"value": nans((2, 4, 1, 8), FP32)}, ValueError, "value must have as many tokens as key"),
        ({"out": nans((2, 4, 5, 9), FP32)}, ValueError, r"out must have shape \[2, 4, 5, 8\]"),
        ({"attn_mask": nans((5, 6), FP32)}, ValueError, r"attn_mask must broadcast to.*\[5, 6\]"),
        ({"attn_mask": torch.ones(5, 7).int()}, TypeError, "attn_mask must have dtype.*int32"),
        (
            dict.fromkeys(["key", "value"], nans((2, 2, 7, 8), FP32)),
            ValueError,
            "key and value must have the 4 heads of query unless enable_gqa is set, got 2",
        ),
        (
            dict.fromkeys(["key", "value"], nans((2, 3, 7, 8), FP32)) | {"enable_gqa": True},
            ValueError,
            "the 4 heads of query must be a multiple of the 3 heads of key",
        ),
    ],
)
def test_errors(target, change, error, pattern):
    tokens = {"query": 5, "key": 7, "value": 7, "out": 5}
    arguments = {name: nans((2, 4, count, 8), FP32) for name, count in tokens.items()} | change
    arguments = {
        name: target.inout(x) if torch.is_tensor(x) else x for name, x in arguments.items()
    }
    target.refuses(error, f"scaled_dot_product_attention: {pattern}", sdpa, **arguments)


@cases("queries", [1, 20])
def test_equal_terms_meet_the_bound_for_errors_that_all_lean_one_way(target, queries):
    keys, value = 2**15, torch.tensor(0.1)
    q, k = target.input(torch.zeros(1, queries, 8)), target.input(torch.zeros(1, keys, 8))
    v, out = target.input(value.expand(1, keys, 8)), target.output(q.shape, torch.float32)
    target.run(ops.scaled_dot_product_attention, q, k, v, out)
    assert ((out.cpu().double() - value).abs() <= 2**-24 * keys * value).all()
