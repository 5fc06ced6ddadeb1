"""`top_k_top_p_sample_infinilm` and the samplers that share its kernels."""

import math

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.sampling.reference import Distribution, philox, uniforms
from tests.support import FLOATS, LAYOUTS, cases, smoke
from tests.support.sampling import (
    FILTERS,
    SHAPES_OF_ROW,
    assert_fits,
    filter_tensors,
    repeated,
    row_of,
)
from tests.support.sanitizer import repeats

sample = ops.top_k_top_p_sample_infinilm
from_logits = ops.top_k_top_p_sampling_from_logits

CASES = [
    smoke(1000, "normal", "contiguous", torch.float32),
    *((1003, "normal", layout, dtype) for layout in LAYOUTS for dtype in FLOATS[::2]),
    *((size, "normal", "contiguous", torch.float16) for size in (1, 2, 7, 255, 257, 513)),
    # Around the 2048 candidates that a kernel lists, and the sizes at which GPU clusters grow.
    *((size, "equal", "contiguous", torch.float32) for size in (2047, 2048, 2049)),
    *((size, "normal", "odd", torch.bfloat16) for size in (8191, 8192, 16384)),
    *((33001, shape, "contiguous", torch.float32) for shape in SHAPES_OF_ROW),
    *((9000, shape, "strided", torch.float64) for shape in ("normal", "few values")),
    (128256, "normal", "contiguous", torch.bfloat16),
]


def draw(target, logits, k=None, p=None, seed=1, offset=0):
    k, p = (None if x is None else target.input(x) for x in (k, p))
    out = target.output(logits.shape[:1], torch.int32)
    target.run(sample, logits, k, p, seed, offset, out)
    return out.cpu()


@cases(
    "key, counter, words",
    [
        (0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, 2**128 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            0x03707344_13198A2E_85A308D3_243F6A88,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_generator_gives_the_published_answers(key, counter, words):
    assert philox(key, counter) == words


@cases("size, shape, layout, dtype", CASES)
def test_each_draw_is_the_one_that_a_sort_gives(target, size, shape, layout, dtype):
    row, distribution = row_of(size, shape, dtype)
    logits = target.input(row.expand(len(FILTERS), -1), layout)
    out = target.output([len(FILTERS)], torch.int32, layout)
    target.run(sample, logits, *filter_tensors(target, FILTERS), size, 7, out)
    for i, (token, (k, p)) in enumerate(zip(out.tolist(), FILTERS, strict=True)):
        assert token in distribution.draws(uniforms(size, 7, i), k, p), (k, p)


@cases("size, shape, layout, dtype", CASES)
def test_top_p_alone_draws_what_a_disabled_top_k_does(target, size, shape, layout, dtype):
    """Only without `k` does a GPU tag the tokens with their bins."""
    row, distribution = row_of(size, shape, dtype)
    p = [1e-8, 0.3, 0.5, 0.9, 0.99, 1.0]
    logits = target.input(row.expand(len(p), -1), layout)
    tokens = draw(target, logits, None, p, size).tolist()
    assert tokens == draw(target, logits, [0], p, size).tolist()
    for i, token in enumerate(tokens):
        assert token in distribution.draws(uniforms(size, 0, i), None, torch.tensor(p)[i].item())


@cases("seed, offset", [(0, 0), (2**63 + 5, 2**32 + 9), (2**64 - 1, 2**64 - 1), (-2, -3)])
def test_the_generator_is_philox(target, seed, offset):
    tokens = draw(target, repeated(target, torch.zeros(4096), 5), seed=seed, offset=offset)
    assert tokens.tolist() == [int(uniforms(seed, offset, row)[0] * 4096) for row in range(5)]


@cases("k, p", [(None, None), (6, None), (None, 0.7), (9, 0.8)])
def test_frequencies_fit_the_filtered_distribution(target, k, p):
    row = torch.tensor([0.5, 2, 1, 1, -math.inf, 2, 1, 0, 1, -0.0, 0.5, 1, -1, 0])
    tokens = draw(target, repeated(target, row, 6000), k and [k], p and [p])
    assert_fits(tokens, Distribution(row).probabilities(k, p))


def test_draws_that_overshoot_top_p_are_exact_too(target):
    """A third of these do."""
    row = torch.full([9000], -8.5).index_put_(
        (torch.tensor([7000, 3, 50]),), torch.tensor([0, -1, -1.0])
    )
    logits = repeated(target, row, 300)
    tokens, distribution = draw(target, logits, p=[0.45]), Distribution(row)
    assert_fits(tokens, distribution.probabilities(None, 0.45))
    for i, token in enumerate(tokens.tolist()):
        assert token in distribution.draws(uniforms(1, 0, i), None, 0.45)


@cases("batch", [1, 200])
def test_top_k_admits_ties_by_id(target, batch):
    logits = repeated(target, [1.0, 5, 5, 5, 0], batch)
    seen = {
        t for seed in range(1 + 16 // batch) for t in draw(target, logits, [2], None, seed).tolist()
    }
    assert seen == {1, 2}


def test_top_p_keeps_the_shortest_prefix_that_reaches_it(target):
    logits = repeated(target, torch.tensor([0.5, 0.3, 0.2]).log(), 3000)
    assert_fits(draw(target, logits, p=[0.6]), torch.tensor([0.625, 0.375, 0]).double().numpy())
    for p in (1e-8, 0.0, -1.0):
        assert set(draw(target, logits[:50], p=[p]).tolist()) == {0}
    assert set(draw(target, repeated(target, torch.zeros(4), 99), p=[0.5]).tolist()) == {0, 1}


@cases("where", ["device", "host"])
@cases("dtype", [torch.int32, torch.int64])
def test_each_row_has_its_own_filters(target, dtype, where):
    logits = repeated(target, torch.tensor([0.5, 0.25, 0.125, 0.125]).log(), 600)
    k = torch.tensor([1, 2, 4, 4] * 150, dtype=dtype)
    p = torch.tensor([1, 1, 1, 0.8] * 150, dtype=torch.float16)
    if where == "device":
        k, p = target.input(k, "strided"), target.input(p, "strided")
    out = target.output([600], torch.int32)
    target.run(sample, logits, k, p, 3, 0, out)
    seen = [set(column.tolist()) for column in out.view(-1, 4).T]
    assert seen == [{0}, {0, 1}, {0, 1, 2, 3}, {0, 1, 2}]


def test_one_filter_on_the_host_serves_all_rows(target):
    logits, out = target.input(torch.randn(40, 99)), target.output([40], torch.int32)
    target.run(sample, logits, torch.tensor([5]), torch.tensor([0.75]), 1, 0, out)
    assert out.tolist() == draw(target, logits, [5], [0.75]).tolist()


@cases("dtype", [*FLOATS, torch.float64])
@cases("padding", [0, 9000])
@cases("k, p", [(None, None), ([2], [0.5])])
def test_rows_without_a_softmax_give_their_first_largest_number(target, k, p, padding, dtype):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 3, [-inf] * 3, [-inf, 0, -inf], [nan, 1, 1.5], [9, inf, inf], [nan, -inf, nan]]
    logits = torch.nn.functional.pad(torch.tensor(rows, dtype=dtype), (0, padding), value=-inf)
    assert draw(target, target.input(logits), k, p).tolist() == [0, 0, 1, 2, 1, 0]


def test_huge_logits_keep_their_order(target):
    wide = torch.tensor([[-1e300, 1e300, 9e299], [1.0, 1.0 + 1e-12, 0.0]], dtype=torch.float64)
    assert draw(target, target.input(wide), [3, 1]).tolist() == [1, 1]
    assert draw(target, target.input([[-3e38, 2e38, 3e38]])).tolist() == [2]


@cases("k, p", [([50], [0.9]), (None, [0.9])])
def test_a_row_does_not_depend_on_the_batch(target, k, p):
    logits = torch.randn(300, 8200, dtype=torch.bfloat16).to(target.device)
    whole = draw(target, logits, k, p)
    logits[1] = logits[1].flip(0)
    for batch in (1, 3, 70):
        changed = draw(target, logits[:batch], k, p) != whole[:batch]
        assert changed.tolist() == [row == 1 for row in range(batch)]


@pytest.mark.smoke
@cases("seeds", [[11], [11, 22, 33, -44, 55]])
def test_settings_may_be_tensors(target, seeds):
    logits, temperatures = torch.randn(5, 9000), [0.7, 2.0, 0.0, -1.5, 1e-44]
    offsets = [0, 1, 2, 3, 2**40]
    out = target.output([5], torch.int32)
    settings = (target.input(x) for x in ([40], [0.95], temperatures, seeds, offsets))
    target.run(sample, target.input(logits), *settings, out)
    for i, token in enumerate(out.tolist()):
        u = uniforms(11, offsets[i], i) if len(seeds) == 1 else uniforms(seeds[i], offsets[i], 0)
        assert token in Distribution(logits[i], temperatures[i] or 1e-30).draws(u, 40, 0.95)


def test_a_row_with_its_own_seed_is_sampled_as_if_alone(target):
    logits, out = target.input(torch.randn(3, 5000)), target.output([3], torch.int32)
    target.run(sample, logits, None, None, None, target.input([11, 22, 33]), target.input([4]), out)
    assert out[1] == draw(target, logits[1:2], seed=22, offset=4)[0]


@pytest.mark.cuda
@cases("dtype", [torch.float32, torch.bfloat16])
@cases(
    "k, batch, size",
    [
        *(
            (k, batch, size)
            for k, batch in [(50, 30), (50, 66), (50, 140), (None, 64), (None, 400), (2000, 60)]
            for size in (128256, 262144)
        ),
        *((k, 20, size) for k in (50, None) for size in (2**19, 2**20 + 5)),
    ],
)
def test_every_launch_shape_agrees_on_a_busy_device(k, batch, size, dtype):
    logits = torch.randn(batch, size, dtype=dtype, device="cuda")
    filters = k and torch.tensor([k]), torch.tensor([0.9])
    outs = torch.empty(2, repeats(20), batch, dtype=torch.int32, device="cuda")
    for level, by_offset in zip(("portable", None), outs, strict=True):
        _core.force_level("cuda", level)
        for offset, out in enumerate(by_offset):
            sample(logits, *filters, 1, offset, out)
    assert torch.equal(*outs)
    few = torch.empty(8, dtype=torch.int32, device="cuda")
    sample(logits[:8], torch.tensor([k or 0]), filters[1], 1, 0, few)
    assert torch.equal(few, outs[0, 0, :8])


@pytest.mark.cuda
def test_a_graph_replays_with_new_settings():
    logits = torch.randn(3, 40000, device="cuda")
    seed, offset = torch.tensor([[5], [0]], device="cuda")
    k_on_host = torch.tensor([50, 0, 900])
    out = torch.empty(3, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sample(logits, k_on_host, None, None, seed, offset, out)
    expected = torch.empty_like(out)
    for step in range(3):
        offset.fill_(step)
        graph.replay()
        sample(logits, k_on_host, None, 5, step, expected)
        assert out.tolist() == expected.tolist()


@cases("order", [smoke("top_k_first"), "joint"])
@cases("size, dtype", [(3000, torch.int32), (20000, torch.int64)])
def test_from_logits_draws_from_indexed_rows(target, size, dtype, order):
    logits = torch.randn(3, size) * 3
    rows = [Distribution(row) for row in logits]
    indices = torch.arange(len(FILTERS), dtype=dtype) * 2 % 3
    out = target.output(indices.shape, dtype)
    tensors = target.input(logits), *filter_tensors(target, FILTERS), target.input(indices)
    target.run(from_logits, *tensors, order, True, False, 8, 9, out)
    for i, (token, (k, p)) in enumerate(zip(out.tolist(), FILTERS, strict=True)):
        assert token in rows[indices[i]].draws(uniforms(8, 9, i), k, p, order == "joint"), (k, p)


@cases("order, kept", [("top_k_first", {0}), ("joint", {0, 1})])
def test_the_order_of_the_filters_matters(target, order, kept):
    logits = repeated(target, torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), 99)
    out = target.output([99], torch.int32)
    filters = target.input([2]), target.input([0.5])
    target.run(from_logits, logits, *filters, None, order, True, False, 1, None, out)
    assert set(out.tolist()) == kept


@cases("index", [-1, 2, 2**40])
def test_an_index_out_of_range_is_reported(target, index):
    tensors = (target.input(x) for x in (torch.randn(2, 9000), [5], [0.9], [0, index]))
    options = "joint", True, False, 1, 0, target.output([2], torch.int64)
    target.reports_bad_index(f"indices holds {index}", from_logits, *tensors, *options)


@pytest.mark.smoke
def test_without_a_seed_each_call_takes_a_fresh_one(target):
    logits, filters = repeated(target, torch.zeros(999), 9), filter_tensors(target, [(500, 1.0)])
    outs = target.output([4, 9], torch.int32)
    for out in outs[:2]:
        target.run(from_logits, logits, *filters, None, "joint", True, False, None, None, out)
    with pytest.warns(DeprecationWarning, match="not a drop-in"):
        for out in outs[2:]:
            target.run(ops.top_k_top_p_sampler, logits, *filters, out)
    assert len(outs.unique(dim=0)) == 4
    assert 0 <= outs.min() <= outs.max() < 500


@cases("size, dtype", [smoke(300, torch.float32), (20000, torch.bfloat16)])
@cases("topp, topk", [(0.8, 50), (0.05, 50), (0.9, 0), (1.0, 10**6), (0.99, 1000)])
def test_random_sample(target, size, dtype, topp, topk):
    row, _ = row_of(size, "normal", dtype)
    distribution, logits = Distribution(row, 0.5), target.input(row)
    count, running = distribution.top_k(topk), distribution.running
    out = target.output([], torch.int64)
    for random_val in (0.01, 0.37, 0.93, 1.0):
        target.run(ops.random_sample_infinilm, logits, random_val, topp, topk, 0.5, out)
        goal = random_val * min(running[count - 1], topp * running[-1])
        assert out.item() in distribution.tokens_between(goal, goal, count)


@cases("floats", [(0.0, 0.9, 1.0), (0.99, 0.0, 1.0), (0.99, 0.9, 0.0)])
def test_random_sample_is_greedy_if_a_float_is_0(target, floats):
    logits, out = target.input([1.0, 1.5, 1.5, 1.4]), target.output([1], torch.int32)
    target.run(ops.random_sample_infinilm, logits, *floats[:2], 4, floats[2], out)
    assert out.item() == 1


def test_an_extreme_draw_cannot_reach_a_token_without_probability(target):
    logits, out = target.input([-math.inf, 0, -1, -1e4]), target.output([], torch.int32)
    target.run(ops.random_sample_infinilm, logits, 1.0, 1.0, 4, 1.0, out)
    assert out.item() == 2


def test_an_empty_batch_is_fine(target):
    assert draw(target, target.input(torch.empty(0, 8)), [1], [0.5]).shape == (0,)


def test_an_int64_out_gets_the_same_tokens(target):
    logits, k, p = target.input(torch.randn(5, 300)), target.input([40]), target.input([0.9])
    rows = target.input(torch.arange(5).int())
    for operator, *arguments in [
        (sample, logits, k, p, 7, 0),
        (from_logits, logits, k, p, None, "joint", True, False, 7, 0),
        (from_logits, logits, k, p, rows, "joint", True, False, 7, 0),
    ]:
        narrow, wide = (target.output([5], dtype) for dtype in (torch.int32, torch.int64))
        target.run(operator, *arguments, narrow)
        target.run(operator, *arguments, wide)
        assert wide.tolist() == narrow.tolist()


@cases("p, kept", [(0.1, 1), (0.2, 2), (0.3, 3), (0.1 + 1e-9, 2), (0.5, 5), (5e-324, 1)])
def test_top_p_at_the_edge_between_equal_tokens(target, p, kept):
    tokens = draw(target, repeated(target, [0.0] * 10, 200), p=torch.tensor([p], dtype=float))
    assert set(tokens.tolist()) == set(range(kept))


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 5, dtype=torch.float16, device=target.device)
    logits = memory.as_strided((5, 5), (2**30, 1)).copy_(torch.eye(5) * 99)
    assert draw(target, logits).tolist() == draw(target, logits.T).tolist() == [0, 1, 2, 3, 4]


def test_more_rows_than_a_grid_holds(target):
    assert (draw(target, repeated(target, [0.0, 1.0], _core.grid_limit() + 3), [1]) == 1).all()


@cases(
    "change, error, pattern",
    [
        ({"logits": torch.ones(8)}, ValueError, r"logits must have rank 2, got shape \[8\]"),
        ({"logits": torch.ones(2, 0)}, ValueError, r"logits must have 1 to .* got shape \[2, 0\]"),
        ({"logits": torch.ones(2, 8).int()}, TypeError, "logits must have dtype.*got int32"),
        ({"k": torch.ones(3).int()}, ValueError, r"k must have shape \[1\] or \[2\], got \[3\]"),
        ({"k": torch.ones(2)}, TypeError, "k must have dtype int32 or int64, got float32"),
        ({"p": torch.ones(2).int()}, TypeError, "p must have dtype.*got int32"),
        ({"temperature": torch.ones(2, 1)}, ValueError, r"temperature must .* got \[2, 1\]"),
        ({"min_p": torch.ones(3)}, ValueError, r"min_p must have shape \[1\] or \[2\], got \[3\]"),
        ({"min_p": torch.ones(2).int()}, TypeError, "min_p must have dtype.*got int32"),
        ({"seed": torch.ones(1).int()}, TypeError, "seed must have dtype int64, got int32"),
        ({"out": torch.ones(2)}, TypeError, "out must have dtype int32 or int64, got float32"),
        ({"out": torch.ones(3).int()}, ValueError, r"out must have shape \[2\].*got \[3\]"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"logits": torch.ones(2, 8), "out": torch.ones(2).int(), "temperature": [1.0]}
    tensors |= {"seed": [1], "offset": [0]} | change
    target.refuses(error, pattern, sample, **{name: target.inout(x) for name, x in tensors.items()})


def test_errors_of_the_other_samplers(target):
    logits, k, p = (target.input(x) for x in (torch.ones(1, 8), [1], [1.0]))
    out = target.output([1], torch.int32)
    arguments = logits, k, p, None, "top_p_first", True, False, 0, 0, out
    target.refuses(ValueError, 'filter_apply_order .* got "top_p_first"', from_logits, *arguments)
    arguments = logits[0], 1.5, 0.9, 4, 1.0, out
    target.refuses(ValueError, "random_val .* got 1.5", ops.random_sample_infinilm, *arguments)
