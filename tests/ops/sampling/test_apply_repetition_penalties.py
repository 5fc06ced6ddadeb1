import math

import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke

CASES = [
    smoke((3, 1000), "contiguous"),
    *(((5, 72), layout) for layout in LAYOUTS),
    *((shape, "contiguous") for shape in [(1, 1), (2, 255), (1, 257), (9, 4099), (0, 8), (2, 0)]),
]


def reference(logits, seen, penalties):
    x, penalties = logits.double(), penalties.double()[:, None]
    return torch.where(seen, torch.where(x > 0, x / penalties, x * penalties), x)


@cases("dtype", FLOATS)
@cases("shape, layout", CASES)
def test_apply_repetition_penalties(target, shape, layout, dtype):
    x, masks = torch.randn(shape).to(dtype), torch.rand(2, *shape) < 0.3
    penalties = (torch.rand(shape[0]) + 0.5).to(dtype)
    logits = target.inout(x, layout)
    inputs = (target.input(values, layout) for values in (*masks, penalties))
    target.run(ops.apply_repetition_penalties, logits, *inputs)
    assert_close(logits, reference(x, masks.any(0), penalties))


@cases("index_dtype", [torch.int32, torch.int64])
@cases("layout", LAYOUTS)
def test_the_last_token_is_recorded_and_penalized_once(target, layout, index_dtype):
    logits = target.inout(torch.tensor([[8, -8, 8, 8], [8, 8, math.nan, -math.inf]]).half(), layout)
    prompt = target.input(torch.tensor([[1, 0, 0, 0], [1, 0, 1, 1]]).bool(), layout)
    output = target.inout(torch.tensor([[0, 0, 0, 1], [1, 0, 0, 0]]).bool(), layout)
    last = target.input(torch.tensor([1, 0], dtype=index_dtype), layout)
    target.run(ops.apply_repetition_penalties, logits, prompt, output, target.input([2.0, 4]), last)
    assert_close(logits, [[4, -16, 8, 4], [2, 8, math.nan, -math.inf]])
    assert output.tolist() == [[0, 1, 0, 1], [1, 0, 0, 0]]


def test_one_mask_may_serve_as_both(target):
    logits, mask = target.inout([[3.0, 3]]), target.input([[True, False]])
    target.run(ops.apply_repetition_penalties, logits, mask, mask, target.input([1.5]))
    assert logits.tolist() == [[2, 3]]


@cases("token", [-1, 4, 2**32])
def test_a_last_token_out_of_range_is_reported(target, token):
    unseen = torch.zeros(2, 4, dtype=torch.bool)
    logits, output = target.inout(torch.ones(2, 4)), target.inout(unseen)
    arguments = logits, target.input(unseen), output, target.input([2.0, 2])
    pattern, last = f"last_tokens holds {token}", target.input([0, token])
    target.reports_bad_index(pattern, ops.apply_repetition_penalties, *arguments, last)
    assert (logits[1].tolist(), output[1].tolist()) == ([1] * 4, [0] * 4)


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, "logits must have rank 2"),
        ({"prompt_mask": torch.ones(2, 8)}, TypeError, "prompt_mask must have dtype bool"),
        ({"output_mask": torch.ones(2, 7).bool()}, ValueError, r"output_mask .* shape \[2, 8\]"),
        ({"repetition_penalties": torch.ones(1)}, ValueError, r"penalties must have shape \[2\]"),
        ({"last_tokens": torch.ones(3).int()}, ValueError, r"last_tokens must have shape \[2\]"),
    ],
)
def test_errors(target, change, error, pattern):
    logits, mask = torch.ones(2, 8), torch.ones(2, 8).bool()
    tensors = {"logits": logits, "prompt_mask": mask, "output_mask": mask}
    tensors |= {"repetition_penalties": torch.full((2,), 2.0)} | change
    placed = {name: target.inout(values) for name, values in tensors.items()}
    target.refuses(error, pattern, ops.apply_repetition_penalties, **placed)
