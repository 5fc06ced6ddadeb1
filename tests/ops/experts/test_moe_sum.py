import math

import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke

CASES = [
    smoke((4, 2, 576), "contiguous"),
    *(((3, 5, 72), layout) for layout in LAYOUTS),
    *((shape, "contiguous") for shape in [(1, 1, 1), (70, 8, 1025), (2, 0, 8), (0, 2, 8)]),
]


@cases("dtype", FLOATS)
@cases("shape, layout", CASES)
def test_moe_sum(target, shape, layout, dtype):
    x = torch.randn(shape).to(dtype)
    output = target.output(shape[::2], dtype, layout)
    target.run(ops.moe_sum, target.input(x, layout), output)
    assert_close(output, x.double().sum(1), scale=1, terms=shape[1])


@cases("dtype", [torch.int32, torch.int64])
@cases("expert_map, sums", [(None, [5, 7, 0]), ([1, -1, 0], [5, 4, 0])])
def test_absent_experts_are_never_read(target, expert_map, sums, dtype):
    ids = torch.tensor([[0, -1, 2], [1, 1, 0], [-1, -5, -1]], dtype=dtype)
    terms = torch.tensor([1.0, 2, 4]).where(ids >= 0, math.nan)
    expert_map = expert_map and target.input(torch.tensor(expert_map, dtype=dtype), "strided")
    inputs = target.input(terms[..., None].expand(3, 3, 8)), target.input(ids, "transposed")
    output = target.output((3, 8), torch.float32)
    target.run(ops.moe_sum, *inputs, expert_map, output)
    assert output.T.tolist() == [sums] * 8


def test_partial_sums_may_overflow_fp16(target):
    x = target.input(torch.tensor([[[6e4], [6e4], [-6e4]]], dtype=torch.float16))
    output = target.output((1, 1), torch.float16)
    target.run(ops.moe_sum, x, output)
    assert output.item() == 6e4


def test_an_id_beyond_the_map_is_reported(target):
    inputs = (target.input(x) for x in (torch.ones(1, 2, 8), [[0, 3]], [0, 1, 2]))
    output = target.output((1, 8), torch.float32)
    target.reports_bad_index("topk_ids holds 3", ops.moe_sum, *inputs, output)


@cases(
    "change, error, pattern",
    [
        ({"input": torch.ones(2, 8)}, ValueError, "input must have rank 3"),
        ({"output": torch.ones(2, 3)}, ValueError, r"output must have shape \[2, 8\]"),
        ({"output": torch.ones(2, 8).half()}, TypeError, "output must have dtype float32"),
        ({"topk_ids": torch.ones(2, 2).int()}, ValueError, r"topk_ids must have shape \[2, 3\]"),
        ({"expert_map": torch.ones(2).int()}, ValueError, "expert_map needs topk_ids"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"input": torch.ones(2, 3, 8), "output": torch.ones(2, 8)} | change
    target.refuses(error, pattern, ops.moe_sum, **{n: target.inout(x) for n, x in tensors.items()})
