import math

import pytest
import torch

from infini import ops
from infini.ops import _core, functional
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.sampling import SHAPES_OF_ROW, refuses, run_and_verify

ROWS = SHAPES_OF_ROW | {
    "deep": lambda size: torch.randn(size) * 300,
    "three allowed": lambda size: torch.randn(size).where(torch.randperm(size) < 3, -math.inf),
}

CASES = [
    smoke(1000, 5, "normal", "contiguous", torch.float32),
    *((1003, 20, "normal", layout, torch.bfloat16) for layout in LAYOUTS),
    *((size, size, "normal", "contiguous", torch.float16) for size in (1, 7, 257, 1024)),
    # Around the number of a row's chunks on the CPU, and half the threads of a block or a cluster.
    *((5000, n, "normal", "odd", torch.float32) for n in (0, 1, 19, 20, 21, 256, 257, 1024)),
    *((8192, n, "peaked", "contiguous", torch.float32) for n in (512, 513)),
    *((size, 20, "equal", "contiguous", torch.float32) for size in (2048, 2049)),
    *((9001, 20, shape, "contiguous", torch.float32) for shape in ROWS),
    *((3001, 50, shape, "odd", torch.float64) for shape in ("normal", "three allowed")),
    *(
        pytest.param(size, n, shape, "contiguous", dtype, marks=pytest.mark.slow)
        for size, n, dtype in [(33001, 1024, torch.float32), (151936, 20, torch.bfloat16)]
        for shape in ROWS
    ),
]


def outputs(target, batch, n, layout="contiguous", index_dtype=torch.int32):
    return {
        "values": target.output([batch, n], torch.float32, layout),
        "indices": target.output([batch, n], index_dtype, layout),
        "token_logprobs": target.output([batch], torch.float32, layout),
        "ranks": target.output([batch], index_dtype, layout),
    }


@cases("size, n, shape, layout, dtype", CASES)
def test_top_logprobs(target, size, n, shape, layout, dtype):
    logits = torch.stack([ROWS[shape](size) for _ in range(3)]).to(dtype)
    tokens = [int(logits[0].argmax()), int(logits[1].argmin()), size - 1]
    run_and_verify(
        target,
        ops.top_logprobs,
        logits=target.input(logits, layout),
        token_ids=target.input(tokens, layout),
        **outputs(target, 3, n, layout, torch.int64 if n % 2 else torch.int32),
    )


@cases("wanted", [[], ["token_logprobs"], ["ranks"]])
def test_the_chosen_tokens_results_may_be_left_out(target, wanted):
    results = {
        k: x for k, x in outputs(target, 2, 4).items() if k in ["values", "indices", *wanted]
    }
    logits, tokens = target.input(torch.randn(2, 300)), target.input([5, 7]) if wanted else None
    run_and_verify(target, ops.top_logprobs, logits=logits, token_ids=tokens, **results)


def test_ties_go_by_id_and_share_the_last_rank(target):
    logits = target.input(torch.tensor([[1, 2, 0, 2, 3, 2.0]]).log() - 1000)
    results = outputs(target, 1, 6)
    target.run(ops.top_logprobs, logits, target.input([1]), **results)
    assert results["indices"].tolist() == [[4, 1, 3, 5, 0, 2]]
    assert results["values"][0, -1] == -math.inf
    assert results["ranks"].tolist() == [4]


def test_a_long_tail_of_unlikely_tokens_counts(target):
    """Each of them is below the sampler's resolution."""
    logits = torch.full((1, 30000), -23.0).index_fill(1, torch.tensor(9), 0)
    results = outputs(target, 1, 1)
    target.run(ops.top_logprobs, target.input(logits), target.input([9]), **results)
    assert_close(results["token_logprobs"], [-math.log1p(29999 * math.exp(-23))], scale=0.1)


@cases("dtype", [*FLOATS[:1], torch.float64])
@cases("padding", [0, 9000])
def test_a_row_without_a_softmax_gives_nan(target, padding, dtype):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 3, [-inf] * 3, [nan, 1, 1.5], [9, 1, inf], [0, -inf, -inf]]
    logits = torch.nn.functional.pad(torch.tensor(rows, dtype=dtype), (0, padding), value=-inf)
    results = outputs(target, 5, 2)
    target.run(ops.top_logprobs, target.input(logits), target.input([1] * 5), **results)
    assert_close(results["values"], [[nan, nan]] * 4 + [[0, -inf]])
    assert_close(results["token_logprobs"], [nan] * 4 + [-inf])
    assert results["indices"].tolist() == [[0, 1]] * 5
    assert results["ranks"].tolist() == [0, 3 + padding, 2, 3, 3 + padding]


@pytest.mark.cuda
@cases("size, dtype", [(128256, torch.float32), (50257, torch.bfloat16), (262144, torch.float16)])
@cases("n", [0, 20, 1024])
def test_every_launch_shape_gives_the_same_bits_on_a_busy_device(size, dtype, n):
    logits = torch.randn(150, size, dtype=dtype, device="cuda")
    tokens = torch.randint(size, [150], device="cuda")
    results = []
    for level in "portable", None:
        _core.force_level("cuda", level)
        results.append(functional.top_logprobs(logits, n, tokens))
    alone = functional.top_logprobs(logits[77:78], n, tokens[77:78])
    for portable, fastest, one_row in zip(*results, alone, strict=True):
        assert torch.equal(portable, fastest)
        assert torch.equal(portable[77:78], one_row)


@cases("token", [-1, 4, 2**32])
def test_a_token_out_of_range_is_reported(target, token):
    inputs = target.input(torch.randn(2, 4)), target.input([0, token])
    pattern = f"token_ids holds {token}"
    target.reports_bad_index(pattern, ops.top_logprobs, *inputs, **outputs(target, 2, 1))


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, "logits must have rank 2"),
        ({"logits": torch.ones(2, 2)}, ValueError, r"values must have at most 2 .* \[2, 3\]"),
        (
            {"logits": torch.ones(2, 2000), "values": torch.ones(2, 1025)},
            ValueError,
            r"values must have at most 1024 .* \[2, 1025\]",
        ),
        ({"values": torch.ones(1, 3)}, ValueError, r"values must have shape \[2, 3\]"),
        ({"values": torch.ones(2, 3).half()}, TypeError, "values must have dtype float32"),
        ({"indices": torch.ones(2, 4).int()}, ValueError, r"indices must have shape \[2, 3\]"),
        ({"token_ids": [0]}, ValueError, r"token_ids must have shape \[2\]"),
        ({"token_ids": None, "ranks": [0, 0]}, ValueError, "ranks needs token_ids"),
        ({"ranks": [0.0, 0]}, TypeError, "ranks must have dtype int32 or int64"),
        ({"token_logprobs": [0.0]}, ValueError, r"token_logprobs must have shape \[2\]"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"logits": torch.ones(2, 8), "token_ids": [0, 0], "values": torch.ones(2, 3)}
    tensors |= {"indices": torch.ones(2, 3).int()}
    refuses(target, error, pattern, ops.top_logprobs, tensors | change)
