import functools
import inspect
import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.recurrent import conv_call, ints, place, run_and_verify

BF16, FP32 = torch.bfloat16, torch.float32


def check(target, call, placed=None):
    return run_and_verify(target, "causal_conv1d", call, placed)


# A GPU thread loads 4 or 8 tokens at a time, from a segment of 32. A CPU's strip has 256 channels.
@cases("dtype", FLOATS)
@cases(
    "lengths, channels",
    [
        smoke((5, 1, 40), 64),
        ((1, 1, 1), 260),
        ((1, 2, 3, 4, 0, 7, 8, 9), 255),
        ((7, 8, 9, 31, 32, 33, 34, 35), 24),
        ((130,), 257),
        ((2, 1), 272),
        ((), 8),
        ((3, 2), 0),
    ],
)
def test_lengths_and_channels(target, lengths, channels, dtype):
    call = conv_call(lengths, channels, dtype, spare_rows=2)
    check(target, call, place(target, call, swaps_state=True))


@cases("width", range(2, 9))
def test_widths(target, width):
    call = conv_call((1, 6, 67), 20, BF16, width, columns=width)
    check(target, call | {"bias": None, "activation": "none"})


@cases("layout", LAYOUTS)
def test_layouts(target, layout):
    call = conv_call((2, 37), 24, torch.float16)
    check(target, call, place(target, call, layout))


@cases("width", [4, 7])
@cases("lengths", [(1, 1), (33, 2, 100, 64)])
@cases("workspace_bytes", [None, 2**20])
def test_in_place(target, lengths, width, workspace_bytes):
    call = conv_call(lengths, 40, BF16, width, spare_rows=40)
    placed = place(target, call)
    placed["x"] = placed["out"] = target.inout(call["x"])
    if workspace_bytes and target.device != "cpu":
        placed["workspace"] = target.output((workspace_bytes,), torch.uint8)
    check(target, call, placed)


def test_each_token_is_a_sequence_by_default(target):
    call = conv_call((1, 1, 1), 16, FP32)
    check(target, call | dict.fromkeys(["cu_seqlens", "state_indices", "has_initial_state"]))


def single_tokens(target, dtype, states):
    call = conv_call((1,) * len(states), 260, dtype)
    call |= {"cu_seqlens": None, "state_indices": ints(*states)}
    return call, place(target, call, swaps_state=True)


@cases("dtype", FLOATS)
@cases("is_in_place", [False, True])
def test_a_decode_step(target, is_in_place, dtype):
    call, placed = single_tokens(target, dtype, (4, 0, -1, 2))
    if is_in_place:
        placed["x"] = placed["out"] = target.inout(call["x"])
    check(target, call, placed)


def test_a_bad_state_in_a_decode_step(target):
    _, placed = single_tokens(target, BF16, (0, 3))
    target.reports_bad_index("state_indices holds 3", ops.causal_conv1d, **placed)


def test_by_hand(target):
    state, out = target.inout([[[1.0, 2.0]]]), target.output((2, 1), FP32)
    x, weight = target.input([[3.0], [4.0]]), target.input([[100.0, 10.0, 1.0]])
    bias, offsets = target.input([0.5]), target.input([0, 2])
    target.run(ops.causal_conv1d, x, weight, bias, offsets, None, None, None, "none", state, out)
    assert out.tolist() == [[123.5], [234.5]]
    assert state.tolist() == [[[3, 4]]]


def test_what_is_not_needed_is_not_read(target):
    call = conv_call((3, 2, 70, 0, 5), 16, BF16, width=3, columns=4, spare_rows=35)
    call["state_indices"] = ints(0, 1, -1, 2, 3)
    call["conv_state"][1] = call["conv_state"][:, :, 2:] = math.nan
    call["x"][5:75] = call["x"][80:] = math.nan
    check(target, call)


def test_an_infinity_reaches_only_its_window(target):
    call = conv_call((12,), 8, FP32, width=2) | {"activation": "none"}
    call["x"][3] = math.inf
    check(target, call)


@cases("width", [2, 4, 8])
def test_speculation(target, width):
    call = conv_call((4, 2, 1, 0, 3, 4), 20, BF16, width, columns=width + 2)
    check(target, call | {"num_accepted_tokens": ints(4, 2, 1, 1, 3, 1)})


def run_alone(target, x, weight, state, **options):
    out = target.output(x.shape, x.dtype)
    offsets = target.input([0, len(x)]) if len(x) > 1 or options else None
    arguments = {"x": target.input(x), "weight": weight, "cu_seqlens": offsets, **options}
    target.run(ops.causal_conv1d, **arguments, conv_state=state, out=out)
    return out.cpu()


def test_any_division_gives_the_same_bits(target):
    x, weight = torch.randn(80, 16).bfloat16(), target.input(torch.randn(16, 4).bfloat16())
    whole = target.inout(torch.ones(1, 16, 3, dtype=BF16))
    divided = target.inout(torch.ones(1, 3, 16, dtype=BF16)).mT
    parts = [run_alone(target, part, weight, divided) for part in x.split([1, 2, 40, 1, 36])]
    assert_same_bits(torch.cat(parts), run_alone(target, x, weight, whole))
    assert_same_bits(divided, whole)


def test_rejected_tokens_are_undone(target):
    x, weight = torch.randn(7, 16), target.input(torch.randn(16, 4))
    plain, state = target.inout(torch.ones(1, 16, 3)), target.inout(torch.ones(1, 16, 6))
    speculate = functools.partial(run_alone, target, weight=weight, state=state)
    first = speculate(x[:4], num_accepted_tokens=target.input([1]))
    second = speculate(x[4:], num_accepted_tokens=target.input([2]))
    expected = run_alone(target, x[[0, 1, 4, 5, 6]], weight, plain)
    assert_same_bits(torch.cat([first[:2], second]), expected)


@pytest.mark.one_width
def test_matches_transformers(target):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    # The wrappers prefer a GPU library where that is installed.
    prefill, update = map(inspect.unwrap, (qwen.causal_conv1d_fn, qwen.causal_conv1d_update))
    x, weight = torch.randn(10, 24), torch.randn(24, 4)
    state = target.inout(torch.zeros(1, 24, 3))
    prompt, step = (run_alone(target, part, target.input(weight), state) for part in x.split(9))
    columns = x.T[None].double()
    expected = prefill(columns[..., :9], weight.double(), activation="silu")
    assert_close(prompt, expected[0].T, scale=4)
    past = columns[..., 5:9].clone()
    expected = update(columns[..., 9:], past, weight.double(), None, "silu")
    assert_close(step, expected[0].T, scale=4)
    assert_close(state, past[..., 1:])


@cases(
    "change, pattern",
    [
        ({"state_indices": ints(0, 3)}, r"state_indices holds 3, .* \[0, 3\)"),
        ({"state_indices": ints(-2, 0)}, "state_indices holds -2"),
        ({"cu_seqlens": ints(0, 2, 51)}, "cu_seqlens holds 51"),
        ({"cu_seqlens": ints(0, 48, 2)}, "cu_seqlens holds 48"),
        ({"cu_seqlens": ints(-1, 2, 5)}, "cu_seqlens holds -1"),
        ({"num_accepted_tokens": ints(0, 1)}, "num_accepted_tokens - 1 holds -1"),
        ({"num_accepted_tokens": ints(1, 4)}, "num_accepted_tokens holds 4"),
        ({"num_accepted_tokens": ints(1, 1), "cu_seqlens": ints(0, 2, 6)}, "cu_seqlens holds 6"),
    ],
)
def test_bad_indices(target, change, pattern):
    call = conv_call((2, 3), 8, BF16, columns=5, spare_rows=45) | change
    target.reports_bad_index(pattern, ops.causal_conv1d, **place(target, call))


@cases(
    "change, pattern",
    [
        ({"weight": torch.ones(8, 1)}, r"weight must have 2 to 8 columns, got .*\[8, 1\]"),
        ({"weight": torch.ones(8, 9)}, "weight must have 2 to 8 columns"),
        ({"weight": torch.ones(7, 4)}, r"weight must have shape \[8, 4\]"),
        ({"bias": torch.ones(8).half()}, "bias .*float16"),
        ({"activation": "gelu"}, 'activation .* got "gelu"'),
        ({"conv_state": torch.ones(3, 8, 2)}, "conv_state must have at least 3 columns"),
        ({"cu_seqlens": ints()}, "cu_seqlens must have at least one element"),
        ({"state_indices": ints(0)}, r"state_indices must have shape \[2\]"),
        ({"has_initial_state": ints(0, 1)}, "has_initial_state .*int32"),
        ({"state_indices": None, "conv_state": torch.ones(1, 8, 3)}, "each of 2 sequences"),
    ],
)
@pytest.mark.one_width
def test_bad_arguments(target, change, pattern):
    call = conv_call((2, 3), 8, FP32) | change
    target.refuses(ops.ArgumentError, pattern, ops.causal_conv1d, **place(target, call))
