"""`topk_softmax`, `topk_sigmoid`, `grouped_topk` and `topksoftmax_infinilm`."""

import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke

# Tokens, experts, top k, layout.
CASES = [
    smoke(5, 8, 2, "contiguous"),
    *((3, 60, 4, layout) for layout in LAYOUTS),
    (1, 1, 1, "contiguous"),
    (130, 256, 8, "contiguous"),
    (2, 33, 33, "contiguous"),
    (5, 1025, 70, "contiguous"),
    (2, 4096, 3, "contiguous"),
    (0, 8, 2, "contiguous"),
    (3, 8, 0, "contiguous"),
]
AROUND_A_WARPS_REGISTERS = [
    (3, experts, top_k, "contiguous")
    for experts, top_k in [(32, 32), (33, 4), (128, 8), (129, 8), (257, 8), (512, 10), (513, 10)]
]


def best_first(merits, count):
    return merits.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def routing(scores, merits, top_k, renormalize, factor=1.0):
    ids = best_first(merits, top_k)
    weights = scores.gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) if renormalize else weights) * factor, ids


def grouped_merits(merits, groups, kept_groups):
    by_group = merits.unflatten(1, (groups, -1))
    group_merits = by_group.topk(min(2, by_group.shape[-1])).values.sum(-1)
    kept = torch.zeros_like(group_merits).scatter(1, best_first(group_merits, kept_groups), 1)
    return by_group.where(kept[..., None] == 1, -math.inf).flatten(1)


def outputs(target, tokens, top_k, layout="contiguous", ids=torch.int32):
    dtypes = torch.float32, ids, torch.int32
    return [target.output((tokens, top_k), dtype, layout) for dtype in dtypes]


def assert_routed(actual, expected, experts):
    assert_close(actual[1], expected[1])
    assert_close(actual[0], expected[0], terms=experts)
    for sources in actual[2:]:
        assert_close(sources, torch.arange(sources.numel()).view(sources.shape[::-1]).T)


@cases("dtype, biased", [(torch.float32, True), (torch.float16, True), (torch.bfloat16, False)])
@cases("tokens, experts, top_k, layout", CASES)
def test_topk_softmax(target, tokens, experts, top_k, layout, dtype, biased):
    x, bias = torch.randn(tokens, experts).to(dtype), torch.randn(experts) / experts * biased
    actual = outputs(target, tokens, top_k, layout)
    inputs = target.input(x, layout), target.input(bias, layout) if biased else None
    target.run(ops.topk_softmax, *inputs, None, biased, *actual)
    scores = x.double().softmax(1)
    assert_routed(actual, routing(scores, scores + bias, top_k, biased), experts)


@cases("dtype", FLOATS)
@cases("tokens, experts, top_k, layout", [*CASES, *AROUND_A_WARPS_REGISTERS])
def test_renormalized_logits_with_ties(target, tokens, experts, top_k, layout, dtype):
    x = (torch.randn(tokens, experts) * 20).round().div(8).to(dtype)
    x[1:2] *= 2**-20  # Denormal in fp16.
    x[2:3, 1::2] = -math.inf
    actual = outputs(target, tokens, top_k, layout)
    kernels = target.run(ops.topk_softmax, target.input(x, layout), None, None, True, *actual)
    assert_routed(actual, routing(x.double().softmax(1), x, top_k, True), experts)
    if target.counts_as != "cpu" and (experts, layout) == (128, "contiguous"):
        assert kernels == ["portable/RouteInRegisters"]


@cases("dtype", FLOATS)
@cases("middle", [-3, 3])
def test_logits_that_differ_in_their_last_bit_keep_their_order(target, middle, dtype):
    steps = torch.stack([torch.randperm(60) for _ in range(4)])
    x = (middle + steps * 2 * torch.finfo(dtype).eps).to(dtype)
    actual = outputs(target, 4, 20)
    target.run(ops.topk_softmax, target.input(x), None, None, True, *actual)
    assert_routed(actual, routing(x.double().softmax(1), steps, 20, True), 60)


@cases("dtype", FLOATS)
def test_a_row_without_a_softmax_has_nan_weights(target, dtype):
    rows = [[1, 2, math.nan, 0], [1, 2, math.inf, 0], [-math.inf] * 4, [-0.0, 0, -1, 0]]
    x, actual = target.input(torch.tensor(rows, dtype=dtype)), outputs(target, 4, 2)
    target.run(ops.topk_softmax, x, None, target.input([False] * 2 + [True, False]), True, *actual)
    assert_close(actual[0], [[math.nan] * 2] * 3 + [[0.5] * 2])
    assert actual[1].tolist() == [[1, 0], [2, 1], [-1, -1], [0, 1]]


@cases("dtype, biased", [(torch.float32, False), (torch.bfloat16, True)])
@cases("tokens, experts, top_k, layout", CASES)
def test_topk_sigmoid(target, tokens, experts, top_k, layout, dtype, biased):
    x, bias = torch.randn(tokens, experts).to(dtype), torch.randn(experts) * biased
    actual = outputs(target, tokens, top_k, layout, torch.int64)
    inputs = target.input(x, layout), target.input(bias, layout) if biased else None
    target.run(ops.topk_sigmoid, *inputs, None, not biased, 2.5, *actual)
    scores = x.double().sigmoid()
    assert_routed(actual, routing(scores, scores + bias, top_k, not biased, 2.5), top_k)


@cases("dtype", FLOATS)
@cases("sigmoid", [0, 1])
@cases(
    "experts, groups, kept_groups, top_k, layout",
    [
        smoke(256, 8, 4, 8, "contiguous"),
        (384, 1, 1, 8, "padded"),
        (30, 5, 2, 12, "transposed"),
        (70, 70, 40, 35, "strided"),
    ],
)
def test_grouped_topk(target, experts, groups, kept_groups, top_k, layout, sigmoid, dtype):
    x, bias = torch.rand(9, experts).to(dtype), torch.randn(experts).to(dtype)
    actual = outputs(target, 9, top_k, layout)[:2]
    options = groups, kept_groups, top_k, True, 1.5, sigmoid
    target.run(ops.grouped_topk, target.input(x, layout), target.input(bias), *options, *actual)
    scores = x.double().sigmoid() if sigmoid else x.double()
    merits = grouped_merits(scores + bias, groups, kept_groups)
    assert_routed(actual, routing(scores, merits, top_k, True, 1.5), top_k)


@pytest.mark.smoke
@cases("norm", [False, True])
def test_topksoftmax_infinilm(target, norm):
    x, actual = torch.randn(4, 20), outputs(target, 4, 3)[:2]
    target.run(ops.topksoftmax_infinilm, target.input(x), 3, norm, *actual)
    assert_routed(actual, routing(x.double().softmax(1), x, 3, norm), 20)


@cases("dtype", [torch.int32, torch.uint32, torch.int64])
def test_ties_go_to_the_lower_id_and_padding_gets_minus_1(target, dtype):
    x = target.input([[0.0, -0.0, 1.0, 0.0]] * 2)
    actual = outputs(target, 2, 3, ids=dtype)
    target.run(ops.topk_softmax, x, None, target.input([False, True]), False, *actual)
    ids = actual[1].view(torch.int32) if dtype == torch.uint32 else actual[1]
    assert ids.tolist() == [[2, 0, 1], [-1, -1, -1]]


def test_scores_that_round_alike_keep_their_order(target):
    x, actual = target.input([[30.0, 31.0, -300.0, -200.0]]), outputs(target, 1, 4)
    target.run(ops.topk_sigmoid, x, None, None, False, 1.0, *actual)
    assert actual[1].tolist() == [[1, 0, 3, 2]]


@cases("bias", [None, [0.0] * 4])
def test_nan_never_gives_a_repeated_or_invalid_id(target, bias):
    x = target.input([[math.nan, 0, -math.inf, math.nan], [math.nan] * 4])
    bias, actual = bias and target.input(bias), outputs(target, 2, 3)
    target.run(ops.topk_sigmoid, x, bias, None, True, 1.0, *actual)
    assert actual[0].tolist() == [[1, 0, 0], [0, 0, 0]]
    assert actual[1].tolist() == [[1, 0, 2], [0, 1, 2]]
    target.run(ops.topk_softmax, x, bias, None, True, *actual)
    assert actual[0].isnan().all()
    assert all(len(set(row) & {0, 1, 2, 3}) == 3 for row in actual[1].tolist())


def test_grouped_topk_skips_inputs_that_are_not_finite(target):
    nan, inf = math.nan, math.inf
    x = target.input([[inf, 1, 1, 2, nan, 3], [nan, nan, nan, -inf, inf, nan]])
    actual = outputs(target, 2, 3)[:2]
    target.run(ops.grouped_topk, x, target.input([0.0] * 6), 2, 1, 3, False, 1.0, 0, *actual)
    assert actual[0].tolist() == [[3, 2, 0], [0, 0, 0]]
    assert actual[1].tolist() == [[5, 3, 4], [0, 1, 2]]


@cases(
    "change, error, pattern",
    [
        ({"gating_output": torch.ones(2, 4097)}, ValueError, r"at most 4096 .*\[2, 4097\]"),
        ({"gating_output": torch.ones(2, 2)}, ValueError, r"topk_weights .* K <= E .*\[2, 3\]"),
        ({"bias": torch.ones(7)}, ValueError, r"bias must have shape \[8\].*got \[7\]"),
        ({"is_padding": torch.ones(2)}, TypeError, "is_padding must have dtype bool"),
        ({"topk_weights": torch.ones(2, 3).half()}, TypeError, "topk_weights .* float32"),
        ({"topk_indices": torch.ones(2, 2).int()}, ValueError, r"topk_indices .* got \[2, 2\]"),
        ({"token_expert_indices": torch.ones(6).int()}, ValueError, r"token_expert.* got \[6\]"),
    ],
)
def test_errors(target, change, error, pattern):
    names = "topk_weights", "topk_indices", "token_expert_indices"
    arguments = dict(zip(names, outputs(target, 2, 3), strict=True))
    tensors = {"gating_output": torch.ones(2, 8)} | change
    arguments |= {name: target.inout(x) for name, x in tensors.items()}
    target.refuses(error, pattern, ops.topk_softmax, renormalize=True, **arguments)


@cases(
    "groups, kept_groups, top_k, scoring, pattern",
    [
        (3, 1, 3, 0, "num_expert_group must divide the 8 experts of scores, got 3"),
        (0, 1, 3, 0, "num_expert_group .* got 0"),
        (2, 3, 3, 0, r"topk_group must be in \[1, 2\], got 3"),
        (4, 1, 3, 0, "topk must be at most the 2 experts .* got 3"),
        (2, 1, 2, 0, "topk must be 3 .* got 2"),
        (2, 1, 3, 2, "scoring_func .* got 2"),
    ],
)
def test_errors_of_grouped_topk(target, groups, kept_groups, top_k, scoring, pattern):
    inputs = target.input(torch.ones(2, 8)), target.input(torch.ones(8))
    arguments = groups, kept_groups, top_k, True, 1.0, scoring, *outputs(target, 2, 3)[:2]
    target.refuses(ValueError, pattern, ops.grouped_topk, *inputs, *arguments)


def test_renormalized_weights_keep_their_ratios_where_the_scores_underflow(target):
    logits, bias = target.input([[-100.0, -101, -130, -140]]), target.input([0.0] * 4)
    expected = torch.tensor([[0.0, -1]]).double().softmax(1), torch.tensor([[0, 1]])
    actual = outputs(target, 1, 2)
    target.run(ops.topk_sigmoid, logits, None, None, True, 1.0, *actual)
    assert_routed(actual, expected, 4)

    actual = outputs(target, 1, 2)[:2]
    target.run(ops.grouped_topk, logits, bias, 1, 1, 2, True, 1.0, 1, *actual)
    assert_routed(actual, expected, 4)

    # The bias chooses two experts that the softmax gives nothing.
    logits, bias = target.input([[-200.0, -201, 0, 0]]), target.input([3.0, 2, 0, 0])
    actual = outputs(target, 1, 2)
    target.run(ops.topk_softmax, logits, bias, None, True, *actual)
    assert_routed(actual, expected, 4)
