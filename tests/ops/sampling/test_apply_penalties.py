import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.sampling import refuses, run_and_verify

CASES = [
    smoke((3, 1000), "contiguous", torch.float32),
    *(((5, 72), layout, torch.bfloat16) for layout in LAYOUTS),
    *(((2, 260), "contiguous", dtype) for dtype in (*FLOATS, torch.float64)),
    # Around the CPU's runs and spans.
    *(((2, size), "contiguous", torch.float32) for size in (1, 15, 16, 17, 8191, 8192, 8193)),
    # So many that a GPU's thread takes several groups.
    ((5, 8196), "contiguous", torch.float16),
    pytest.param((9, 128256), "contiguous", torch.float32, marks=pytest.mark.slow),
    pytest.param((6, 50257), "contiguous", torch.bfloat16, marks=pytest.mark.slow),
    ((0, 8), "contiguous", torch.float32),
]


@cases("share", [0.01, 0.6])
@cases("shape, layout, dtype", CASES)
def test_apply_penalties(target, shape, layout, dtype, share):
    batch, vocabulary = shape
    in_prompt, in_answer = torch.rand(2, *shape) < share
    last = torch.randint(vocabulary, [batch]).where(torch.arange(batch) > 0, vocabulary - 1)
    run_and_verify(
        target,
        ops.apply_penalties,
        logits=target.inout(torch.randn(shape).to(dtype), layout),
        prompt_mask=target.input(in_prompt, layout),
        output_counts=target.inout(torch.randint(1, 4, shape).int() * in_answer, layout),
        repetition=target.input((torch.rand(batch) + 0.5).to(dtype), layout),
        frequency=target.input([0.3]),
        presence=target.input(torch.rand(batch).double() - 0.5, layout),
        last_tokens=target.input(last, layout),
    )


@cases(
    "penalties, expected",
    [
        ({}, [8, -8, 8, 8, -math.inf]),
        ({"repetition": [2.0]}, [4, -16, 4, 8, -math.inf]),
        ({"frequency": [0.5]}, [8, -9.5, 7.5, 8, -math.inf]),
        ({"presence": [-1.0]}, [8, -7, 9, 8, -math.inf]),
        (
            {"repetition": [2.0], "frequency": [0.5], "presence": [1.0]},
            [4, -18.5, 2.5, 8, -math.inf],
        ),
    ],
)
def test_each_penalty_by_hand(target, penalties, expected):
    logits = target.inout([[8.0, -8, 8, 8, -math.inf]])
    prompt = target.input([[True, True, False, False, False]])
    counts = target.input(torch.tensor([[0, 3, 1, 0, 2]]).int())
    placed = {name: target.input(x) for name, x in penalties.items()}
    target.run(ops.apply_penalties, logits, prompt, output_counts=counts, **placed)
    assert logits.tolist() == [expected]


def test_a_decode_loop_keeps_its_own_counts(target):
    counts = target.inout(torch.tensor([[0, 0, 0], [0, 0, 2**31 - 2]]).int())
    for last in [-1, 2], [1, 2], [1, -1]:
        logits = target.inout(torch.ones(2, 3))
        penalties = None, None, target.input([1.0])
        target.run(ops.apply_penalties, logits, None, counts, *penalties, target.input(last))
    assert counts.tolist() == [[0, 2, 0], [0, 0, 2**31 - 1]]
    assert logits.tolist() == [[1, 0, 1], [1, 1, 0]]


def test_counts_that_are_only_read_may_be_shared(target):
    logits, counts = target.inout(torch.ones(3, 4)), target.input(torch.tensor([0, 1, 2, 0]).int())
    penalties = None, target.input([1.0]), None
    target.run(ops.apply_penalties, logits, None, counts.expand(3, 4), *penalties, None)
    assert logits.tolist() == [[1, 0, -1, 1]] * 3


def test_the_repetition_penalty_is_that_of_transformers(target):
    transformers = pytest.importorskip("transformers")
    x, ids = torch.randn(3, 500), torch.randint(500, (3, 90))
    prompt = torch.zeros(3, 500, dtype=torch.bool).scatter(1, ids[:, :50], True)
    counts = torch.zeros(3, 500).scatter_add(1, ids[:, 50:-1], torch.ones(3, 39)).int()
    logits, history = target.inout(x), (target.input(prompt), target.inout(counts))
    penalties = target.input([1.3]), None, None
    target.run(ops.apply_penalties, logits, *history, *penalties, target.input(ids[:, -1]))
    assert_close(logits, transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, x))


@cases("token", [-2, 4, 2**32])
def test_a_last_token_out_of_range_is_reported(target, token):
    logits, counts = target.inout(torch.ones(2, 4)), target.inout(torch.zeros(2, 4).int())
    arguments = logits, None, counts, target.input([2.0]), None, None, target.input([0, token])
    target.reports_bad_index(f"last_tokens holds {token}", ops.apply_penalties, *arguments)
    assert (logits[1].tolist(), counts[1].tolist()) == ([1] * 4, [0] * 4)


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, "logits must have rank 2"),
        ({"logits": torch.ones(2, 8).int()}, TypeError, "logits must have dtype.*got int32"),
        ({"prompt_mask": torch.ones(2, 8)}, TypeError, "prompt_mask must have dtype bool"),
        ({"prompt_mask": torch.ones(1, 8).bool()}, ValueError, r"prompt_mask .* shape \[2, 8\]"),
        ({"output_counts": torch.ones(2, 8).long()}, TypeError, "counts must have dtype int32"),
        ({"output_counts": torch.ones(2, 7).int()}, ValueError, r"counts .* shape \[2, 8\]"),
        ({"presence": torch.ones(3)}, ValueError, r"presence must have shape \[1\] or \[2\]"),
        ({"frequency": [1]}, TypeError, "frequency must have dtype.*got int64"),
        ({"last_tokens": [1]}, ValueError, r"last_tokens must have shape \[2\]"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"logits": torch.ones(2, 8), "output_counts": torch.ones(2, 8).int()}
    refuses(target, error, pattern, ops.apply_penalties, tensors | {"repetition": [2.0]} | change)
