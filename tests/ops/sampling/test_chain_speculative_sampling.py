import math

import pytest
import torch

from infini import ops
from infini.ops._records.sampling.reference import philox
from tests.support import LAYOUTS, cases, smoke
from tests.support.sampling import assert_fits, refuses, run_and_verify

verify = ops.chain_speculative_sampling

CASES = [
    smoke(4, 3, 1000, "contiguous"),
    *((3, 2, 300, layout) for layout in LAYOUTS),
    # Around the chunks of the CPU and of a GPU, and what one block sums.
    *((3, 1, size, "contiguous") for size in (1, 255, 256, 257, 511, 512, 513, 4096, 4097)),
    (2, 0, 70, "contiguous"),
    (0, 2, 70, "contiguous"),
    *(
        pytest.param(*sizes, "contiguous", marks=pytest.mark.slow)
        for sizes in [(9, 2, 128256), (2, 1, 300001)]
    ),
]

# Offsets of seed 0 whose first block has a word 0 of all ones or all zeros but for the last 8 bits,
# and a word 3 like that.
LARGEST_U, SMALLEST_U, LARGEST_DRAW, SMALLEST_DRAW = 38471471, 14883995, 7259677, 40983361


def run(target, q, ids, p, seed=(1,), offset=(0,)):
    """`q` and `p` are the same in every row."""
    ids = target.input(torch.as_tensor(ids))
    q, p = (x if x is None else target.input(x).expand(len(ids), -1, -1) for x in (q, p))
    out = target.output(p.shape[:2], torch.int32)
    counts = target.output(p.shape[:1], torch.int32)
    target.run(verify, q, ids, p, target.input(seed), target.input(offset), out, counts)
    assert torch.equal(counts, (out >= 0).sum(1).int())
    return out.cpu()


@cases("has_draft_probs", [True, False])
@cases("batch, drafts, size, layout", CASES)
def test_chain_speculative_sampling(target, batch, drafts, size, layout, has_draft_probs):
    logits = 4 * torch.randn(batch, drafts + 1, size)
    q = (logits + torch.randn_like(logits))[:, :drafts].softmax(2)
    dtype = torch.int32 if has_draft_probs else torch.int64
    run_and_verify(
        target,
        verify,
        draft_probs=target.input(q, layout) if has_draft_probs else None,
        draft_token_ids=target.input(q.argmax(2).to(dtype), layout),
        target_probs=target.input(logits.softmax(2), layout),
        seed=target.input([size] if has_draft_probs else torch.arange(batch), layout),
        offset=target.input(torch.arange(batch) - 1 if has_draft_probs else [9], layout),
        out=target.output([batch, drafts + 1], dtype, layout),
        num_accepted_tokens=target.output([batch], dtype, layout),
    )


@pytest.mark.one_width
@cases("is_certain", [False, True])
def test_every_place_follows_the_target(target, is_certain):
    p = torch.tensor([[0.5, 0.3, 0.2, 0], [0.2, 0, 0.4, 0.4], [0.25, 0.5, 0, 0.25]])
    q = torch.tensor([[0.3, 0.5, 0.1, 0.1], [0.3, 0.2, 0.4, 0.1]])
    ids = [[0, 2]] * 800 if is_certain else q.multinomial(800, replacement=True).T
    out = run(target, None if is_certain else q, ids, p)
    for tokens, probabilities in zip(out.T, p, strict=True):
        assert_fits(tokens[tokens >= 0], probabilities.double().numpy())


def test_a_chain_ends_at_padding_at_a_refusal_or_after_its_last_draft(target):
    p = torch.eye(4)[[1, 2, 3]]
    out = run(target, None, [[1, 2], [1, -1], [-1, 2], [0, 2], [1, 0]], p)
    assert out.tolist() == [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, -1, -1], [1, 2, -1]]


def test_more_drafts_than_a_block_has_threads(target):
    ids = torch.zeros(2, 300, dtype=torch.int32)
    ids[1, [270, 290]] = 1
    out = run(target, None, ids, torch.tensor([[1.0, 0]] * 301))
    assert out.tolist() == [[0] * 301, [0] * 271 + [-1] * 30]


def test_without_a_residual_the_draw_is_from_the_target(target):
    p = torch.tensor([[0, 0.5, 0, 0.5]] * 2)
    assert set(run(target, p[:1], [[0]] * 30, p)[:, 0].tolist()) == {1, 3}


def test_the_least_residual_is_one(target):
    p = torch.tensor([[0, 1, 1e-30]] * 2)
    assert run(target, torch.tensor([[0, 1.0, 0]]), [[0]], p).tolist() == [[2, -1]]


def test_no_extreme_of_the_random_range_reaches_a_token_without_probability(target):
    offsets = [LARGEST_U, SMALLEST_U, LARGEST_DRAW, SMALLEST_DRAW]
    words = [philox(0, offset)[word] for offset, word in zip(offsets, [0, 0, 3, 3], strict=True)]
    assert [word >> 8 for word in words] == [2**24 - 1, 0] * 2
    p = torch.zeros(2, 700).index_fill(1, torch.tensor([300, 600]), 0.5)
    stream = [0] * 4, offsets
    assert run(target, p[:1], [[300]] * 4, p, *stream)[:, 0].tolist() == [300] * 4
    for q in None, p[:1], torch.full((1, 700), 1 / 700):
        first = run(target, q, [[699]] * 4, p, *stream)[:, 0].tolist()
        assert {*first[:2]} <= {300, 600}
        assert first[2:] == [600, 300]


def test_what_is_no_probability_is_never_drawn(target):
    nan = math.nan
    p, q = torch.tensor([[nan, -1, 0, 0.5]] * 2), torch.tensor([[0, -5, -1, nan]])
    assert run(target, q, [[0], [1], [2], [-1]], p).tolist() == [[3, -1]] * 4
    assert run(target, None, [[2]], torch.zeros(2, 4)).tolist() == [[0, -1]]


@cases("token", [-2, 4, 2**32])
def test_a_draft_out_of_range_is_reported(target, token):
    inputs = (target.input(x) for x in ([[0, token]], torch.full((1, 3, 4), 0.25), [1], [0]))
    outputs = target.output([1, 3], torch.int32), target.output([1], torch.int32)
    target.reports_bad_index(f"draft_token_ids holds {token}", verify, None, *inputs, *outputs)


@cases(
    "change, error, pattern",
    [
        ({"draft_token_ids": [0, 0]}, ValueError, "draft_token_ids must have rank 2"),
        ({"target_probs": torch.ones(2, 1, 8)}, ValueError, r"target_probs .* shape \[2, 2, 8\]"),
        ({"target_probs": torch.ones(2, 2, 0)}, ValueError, "target_probs must have 1 to"),
        ({"target_probs": torch.ones(2, 2, 8).half()}, TypeError, "target_probs .* float32"),
        ({"draft_probs": torch.ones(2, 1, 7)}, ValueError, r"draft_probs .* shape \[2, 1, 8\]"),
        ({"seed": [1, 2, 3]}, ValueError, r"seed must have shape \[1\] or \[2\]"),
        ({"out": [[0], [0]]}, ValueError, r"out must have shape \[2, 2\]"),
        ({"num_accepted_tokens": [0]}, ValueError, r"num_accepted_tokens must have shape \[2\]"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"draft_token_ids": [[0], [0]], "target_probs": torch.ones(2, 2, 8)}
    tensors |= {"seed": [1], "offset": [0], "out": [[0, 0]] * 2, "num_accepted_tokens": [0, 0]}
    refuses(target, error, pattern, verify, tensors | change)
