import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, cases, smoke
from tests.support.sampling import refuses, run_and_verify

CASES = [
    smoke((3, 1000), "contiguous", torch.float32),
    *(((5, 200), layout, dtype) for layout in LAYOUTS for dtype in FLOATS[::2]),
    *(((2, 260), "contiguous", dtype) for dtype in (*FLOATS, torch.float64)),
    *(((4, size), "contiguous", torch.float16) for size in (1, 31, 32, 33)),
    # So many that a GPU's thread takes several vectors.
    ((5, 8197), "contiguous", torch.float32),
    pytest.param((9, 128256), "contiguous", torch.float32, marks=pytest.mark.slow),
    pytest.param((45, 50257), "contiguous", torch.bfloat16, marks=pytest.mark.slow),
    *((shape, "contiguous", torch.float32) for shape in [(0, 8), (2, 0)]),
]


def words(*rows):
    return torch.tensor(rows).to(torch.int32)


@cases("shape, layout, dtype", CASES)
def test_apply_token_bitmask(target, shape, layout, dtype):
    mixed = torch.randint(2**32, (shape[0], -(-shape[1] // 32))).int()
    bitmask = mixed.where(torch.rand(mixed.shape) < 0.4, mixed >> 31)
    logits = target.inout(torch.randn(shape).to(dtype), layout)
    run_and_verify(
        target, ops.apply_token_bitmask, logits=logits, bitmask=target.input(bitmask, layout)
    )


@cases(
    "mask, allowed",
    [([0x80000001], [0, 31]), ([], []), ([2, 0xFFFFFF82, 0xFFFFFFFF], [1, 33, 39])],
)
def test_only_a_set_bit_allows_a_token(target, mask, allowed):
    logits = target.inout(torch.full((2, 40), math.nan))
    target.run(ops.apply_token_bitmask, logits, target.input(words(mask)), None)
    assert (logits[0] != -math.inf).nonzero().flatten().tolist() == allowed
    assert logits[1].isnan().all()


@cases("dtype", [torch.int32, torch.int64])
def test_indices_choose_rows_and_may_repeat(target, dtype):
    logits = target.inout(torch.zeros(3, 4))
    bitmask = target.input(words([0b0111], [0], [0b0010], [0b1110]))
    indices = target.input(torch.tensor([2, -1, 0, 2], dtype=dtype), "strided")
    target.run(ops.apply_token_bitmask, logits, bitmask, indices)
    assert logits.isfinite().tolist() == [[0, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0]]


@cases("index", [-2, 2, 2**32])
def test_an_index_out_of_range_is_reported(target, index):
    logits = target.inout(torch.zeros(2, 4))
    arguments = logits, target.input(words([0])), target.input([index])
    target.reports_bad_index(f"indices holds {index}", ops.apply_token_bitmask, *arguments)
    assert not logits.any()


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, "logits must have rank 2"),
        ({"bitmask": torch.ones(2).int()}, ValueError, "bitmask must have rank 2"),
        ({"bitmask": torch.ones(2, 1).long()}, TypeError, "bitmask must have dtype int32"),
        ({"bitmask": torch.ones(3, 1).int()}, ValueError, r"at most 2 rows .* got shape \[3, 1\]"),
        ({"indices": [0]}, ValueError, r"indices must have shape \[2\] to match bitmask"),
        ({"indices": [0.0, 1]}, TypeError, "indices must have dtype int32 or int64"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"logits": torch.ones(2, 8), "bitmask": words([0], [0])}
    refuses(target, error, pattern, ops.apply_token_bitmask, tensors | change)
