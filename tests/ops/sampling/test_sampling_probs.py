import math

import pytest
import torch

from infini import ops
from infini.ops import _core, functional
from infini.ops._records.sampling.reference import SLACK
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.sampling import (
    FILTERS,
    SHAPES_OF_ROW,
    assert_fits,
    filter_tensors,
    refuses,
    repeated,
    row_of,
    run_and_verify,
)

CASES = [
    smoke(1000, "normal", "contiguous", torch.float32),
    *((1003, "normal", layout, torch.bfloat16) for layout in LAYOUTS),
    *((size, "normal", "contiguous", torch.float16) for size in (1, 7, 255, 256, 257)),
    (2049, "equal", "contiguous", torch.float32),
    (3001, "few values", "odd", torch.float64),
    # Around the sizes at which GPU clusters grow.
    *((size, "peaked", "odd", torch.float32) for size in (8191, 8192, 16384)),
    *((33001, shape, "contiguous", torch.float32) for shape in ("normal", "ascending")),
    *(
        pytest.param(size, shape, "contiguous", dtype, marks=pytest.mark.slow)
        for size, dtype in [(33001, torch.float32), (151936, torch.bfloat16)]
        for shape in SHAPES_OF_ROW
    ),
]


def probabilities(target, logits, **settings):
    out = target.output(logits.shape, torch.float32)
    placed = {name: target.input(x) for name, x in settings.items()}
    target.run(ops.sampling_probs, logits, out=out, **placed)
    return out.cpu()


@cases("has_k", [True, False])  # Only without `k` does a GPU tag the tokens with their bins.
@cases("size, shape, layout, dtype", CASES)
def test_sampling_probs(target, size, shape, layout, dtype, has_k):
    rows = len(FILTERS)
    k, p = filter_tensors(target, FILTERS)
    run_and_verify(
        target,
        ops.sampling_probs,
        logits=target.input(row_of(size, shape, dtype)[0].expand(rows, -1), layout),
        k=k if has_k else None,
        p=p,
        min_p=target.input([0, 0.1, 0, 0, 0.2, 0, 1e-3, 0, 0.05, 0, 0]),
        temperature=target.input([0.7, 1, 3, 1, 1, 2, 1, 1, 1, 1, 1]),
        out=target.output([rows, size], torch.float32, layout),
    )


@pytest.mark.one_width
@cases("size, dtype", [(16388, torch.float32), (33004, torch.bfloat16), (70000, torch.float16)])
def test_long_rows_with_nothing_to_search_for(target, size, dtype):
    logits = torch.randn(4, size).to(dtype)
    logits[3, :9000], logits[3, -1] = -math.inf, 9
    run_and_verify(
        target,
        ops.sampling_probs,
        logits=target.input(logits),
        min_p=target.input([0, 0.1, 1e-3, 0]),
        temperature=target.input([0.7, 1, -2, 1]),
        out=target.output(logits.shape, torch.float32),
    )


def test_a_negative_temperature_reverses_the_order(target):
    out = probabilities(target, target.input([[1.0, 2, 3]]), k=[2], temperature=[-1 / math.log(3)])
    assert_close(out, [[0.75, 0.25, 0]])


@cases("layout", ["offset", "strided"])
def test_out_may_lie_otherwise_than_the_logits(target, layout):
    logits, out = target.input(torch.randn(2, 999)), target.output([2, 999], torch.float32, layout)
    run_and_verify(target, ops.sampling_probs, logits=logits, out=out)


@cases("temperature, expected", [(1, [2, 1, 0]), (2, [6**0.5, 3**0.5, 1])])
def test_min_p_comes_after_the_temperature(target, temperature, expected):
    logits = target.input(torch.tensor([[0.6, 0.3, 0.1]]).log() - 5)
    out = probabilities(target, logits, min_p=[0.2], temperature=[float(temperature)])
    assert_close(out[0], [x / sum(expected) for x in expected], scale=1)


@cases("temperature", [0.3, 1.0, -1.7])
def test_where_min_p_cuts(target, temperature):
    """Sixteen neighbouring floats lie around each limit."""
    min_p, temperature = torch.logspace(-9, -0.01, 60), torch.tensor([temperature])
    best = torch.linspace(-1, 1, len(min_p))[:, None]
    limit = (best + min_p.double().log()[:, None] * temperature).float()
    around = (limit.view(torch.int32) + torch.arange(-8, 8).int()).view(torch.float32)
    logits = target.input(torch.cat([best, around], 1))
    out = probabilities(target, logits, min_p=min_p.tolist(), temperature=temperature.tolist())
    shares = ((around.double() - best) / temperature).exp() / min_p[:, None]
    assert out[:, 1:][shares > 1 + SLACK].all()
    assert not out[:, 1:][shares < 1 - SLACK].any()


@cases("sign", [1.0, -1.0])
def test_fp64_logits_tie_if_their_fp32_distances_do(target, sign):
    rows = torch.tensor([[9, 8, 8 + 1e-9], [9, 8, 8 + 1e-6]], dtype=torch.float64)
    logits, out = target.input(sign * rows), target.output([2, 3], torch.float32)
    settings = {"k": target.input([2]), "temperature": target.input([sign])}
    run_and_verify(target, ops.sampling_probs, logits=logits, out=out, **settings)
    assert (out > 0).tolist() == [[True, True, False], [True, False, True]]


@cases("min_p, k, p", [(0.05, 1000, 1.0), (0.01, 40, 1.0), (0.02, 200, 0.8), (0.0, 1000, 0.9)])
def test_the_filters_are_those_of_transformers(target, min_p, k, p):
    transformers = pytest.importorskip("transformers")
    logits = 2 * torch.randn(4, 1000)
    warpers = [transformers.TemperatureLogitsWarper(0.75), transformers.MinPLogitsWarper(min_p)]
    warpers += [transformers.TopKLogitsWarper(k), transformers.TopPLogitsWarper(p)]
    expected = transformers.LogitsProcessorList(warpers)(None, logits.double()).softmax(1)
    settings = {"k": [k], "p": [p], "min_p": [min_p], "temperature": [0.75]}
    out = probabilities(target, target.input(logits), **settings)
    assert torch.equal(out > 0, expected > 0)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=2**-31)


@pytest.mark.one_width
def test_the_sampler_draws_from_it(target):
    row = torch.tensor([0.5, 2, 1, 1, -math.inf, 2, 1, 0, 1, -0.0, 0.5, 1, -1, 0])
    settings = {"k": [9], "p": [0.8], "min_p": [0.3], "temperature": [1.5]}
    tokens = target.output([600], torch.int32)
    placed = (target.input(x) for x in (*settings.values(), [5], [0]))
    target.run(ops.top_k_top_p_sample_infinilm, repeated(target, row, 600), *placed, tokens)
    assert_fits(tokens, probabilities(target, target.input(row[None]), **settings)[0].numpy())


@cases("dtype", [*FLOATS[:1], torch.float64])
@cases("padding", [0, 9000])
def test_a_row_that_is_greedy_or_has_no_softmax_is_one_hot(target, padding, dtype):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 3, [-inf] * 3, [nan, 1, 1.5], [9, inf, inf], *[[1, 2, 2]] * 3]
    logits = torch.nn.functional.pad(torch.tensor(rows, dtype=dtype), (0, padding), value=-inf)
    settings = {"k": [0] * 6 + [1], "p": [1.0] * 5 + [0, 1], "temperature": [1.0] * 4 + [0, 1, 1]}
    out = probabilities(target, target.input(logits), **settings)
    assert torch.equal(out, torch.eye(3, 3 + padding)[[0, 0, 2, 1, 1, 1, 1]])


@pytest.mark.one_width
def test_so_is_a_long_row_with_nothing_to_search_for(target):
    logits = torch.randn(5, 20000)
    logits[0], logits[1], logits[2, 5] = math.nan, -math.inf, math.nan
    logits[2:, [12000, 19999]] = torch.tensor([[9], [math.inf], [9]])
    out = probabilities(target, target.input(logits), temperature=[1.0] * 4 + [0])
    assert out.nonzero()[:, 1].tolist() == [0, 0, 12000, 12000, 12000]
    assert out.sum(1).tolist() == [1] * 5


@pytest.mark.cuda
@cases("size, dtype", [(128256, torch.float32), (50257, torch.bfloat16), (262144, torch.float16)])
@cases("k, p, min_p", [(None,) * 3, (None, None, 0.1), (50, 0.9, None), (None, 0.9, 0.001)])
def test_every_launch_shape_gives_the_same_bits_on_a_busy_device(size, dtype, k, p, min_p):
    logits = torch.randn(150, size, dtype=dtype, device="cuda")
    outs = []
    for level in "portable", None:
        _core.force_level("cuda", level)
        outs.append(functional.sampling_probs(logits, k, p, min_p))
    assert torch.equal(*outs)
    assert torch.equal(functional.sampling_probs(logits[77:78], k, p, min_p), outs[0][77:78])


def test_an_empty_batch_is_fine(target):
    assert probabilities(target, target.input(torch.empty(0, 8))).shape == (0, 8)


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, "logits must have rank 2"),
        ({"logits": torch.ones(2, 0)}, ValueError, r"logits must have 1 to .* got shape \[2, 0\]"),
        ({"k": [1.0]}, TypeError, "k must have dtype int32 or int64, got float32"),
        ({"min_p": torch.ones(3)}, ValueError, r"min_p must have shape \[1\] or \[2\], got \[3\]"),
        ({"out": torch.ones(2, 8).half()}, TypeError, "out must have dtype float32, got float16"),
        ({"out": torch.ones(2, 7)}, ValueError, r"out must have shape \[2, 8\].*got \[2, 7\]"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"logits": torch.ones(2, 8), "out": torch.ones(2, 8)}
    refuses(target, error, pattern, ops.sampling_probs, tensors | change)
