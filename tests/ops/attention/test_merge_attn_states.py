"""`merge_attn_states`."""

import math

import torch

from infini import ops
from infini.ops._records import Values, records
from infini.ops._records.attention.reference import attend
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.attention import nans

FP16, FP32 = torch.float16, torch.float32
INF, NAN = math.inf, math.nan


def random_parts(shape, dtype):
    """A tenth of the rows of each part are empty, and hold NaN."""
    parts = {}
    for part, empty in (("prefix", INF), ("suffix", -INF)):
        lse = (3 * torch.randn(shape[1::-1])).masked_fill(torch.rand(shape[1::-1]) < 0.1, empty)
        output = torch.randn(shape).masked_fill(lse.T.isinf()[..., None], NAN)
        parts |= {f"{part}_output": output.to(dtype), f"{part}_lse": lse}
    return parts


def verify(parts, out, out_lse):
    records()["merge_attn_states"].verify(Values(**parts), Values(out=out, out_lse=out_lse))


@cases("dtype", FLOATS)
@cases(
    "shape, layout",
    [
        smoke((9, 4, 128), "contiguous"),
        *(((5, 3, 40), layout) for layout in LAYOUTS),
        *(((3, heads, 128), "contiguous") for heads in (1, 15, 16, 17)),
        *(((2, 3, dim), "contiguous") for dim in (0, 1, 255, 257, 512, 576, 2056)),
        ((300, 2, 8), "contiguous"),
        ((0, 2, 8), "contiguous"),
        ((70, 32, 200), "padded"),
    ],
)
def test_merge(target, shape, layout, dtype):
    parts = random_parts(shape, dtype)
    results = target.output(shape, dtype, layout), target.output(shape[1::-1], FP32, layout)
    target.run(ops.merge_attn_states, *(target.input(x, layout) for x in parts.values()), *results)
    verify(parts, *results)


@cases("part", ["prefix", "suffix"])
@cases("shape", [(40, 5, 512), (3, 2, 333)])
def test_in_place(target, shape, part):
    parts = random_parts(shape, FP16)
    given = {name: target.inout(x) for name, x in parts.items()}
    results = given[f"{part}_output"], given[f"{part}_lse"]
    target.run(ops.merge_attn_states, *given.values(), *results)
    verify(parts, *results)


def test_the_lse_is_optional(target):
    parts, out = random_parts((4, 2, 16), FP16), target.output((4, 2, 16), FP16)
    target.run(ops.merge_attn_states, *map(target.input, parts.values()), out, None)
    verify(parts, out, None)


@cases("dtype", [FP32, FP16])
@cases(
    "one, other, merged",
    [
        ((10, 0), (20, math.log(3)), (17.5, math.log(4))),
        ((10, 0), (NAN, INF), (10, 0)),
        ((10, 0), (NAN, -INF), (10, 0)),
        ((INF, 5), (-INF, INF), (INF, 5)),
        ((NAN, INF), (NAN, -INF), (0, INF)),
        ((NAN, -INF), (NAN, -INF), (0, INF)),
        ((10, 3e38), (20, 3e38), (15, 3e38)),
        ((10, -3e38), (20, -3e38), (15, -3e38)),
        ((10, 3e38), (20, -3e38), (10, 3e38)),
        ((10, NAN), (20, 0), (NAN, NAN)),
        ((10, NAN), (20, INF), (NAN, NAN)),
    ],
)
def test_by_hand(target, one, other, merged, dtype):
    """A state is an output and its log-sum-exp. The second token has the two in reverse."""
    states = torch.tensor([[one, other], [other, one]], dtype=FP32)
    parts = []
    for state in states:
        parts += [state[:, 0, None, None].repeat(1, 1, 8).to(dtype), state[None, :, 1]]
    out, lse = target.output((2, 1, 8), dtype), target.output((1, 2), FP32)
    target.run(ops.merge_attn_states, *map(target.input, parts), out, lse)
    assert_close(out, torch.full(out.shape, float(merged[0])))
    assert_close(lse, torch.full(lse.shape, float(merged[1])), scale=1)


def test_an_empty_part_changes_no_bit(target):
    output, lse = torch.randn(6, 3, 24), 20 * torch.randn(3, 6)
    parts = output, lse, nans(output.shape, FP32), torch.full(lse.shape, INF)
    out, out_lse = target.output(output.shape, FP32), target.output(lse.shape, FP32)
    target.run(ops.merge_attn_states, *map(target.input, parts), out, out_lse)
    assert_same_bits(out, output)
    assert_same_bits(out_lse, lse)


@cases("cut", [0, 13, 50])
def test_attention_in_two_parts_with_the_sink_in_one(target, cut):
    q, k, v, sinks = torch.randn(7, 4, 32), *torch.randn(2, 50, 2, 32), torch.randn(4)
    parts = []
    for keys, own_sinks in ((slice(cut), target.input(sinks)), (slice(cut, None), None)):
        out, lse = target.output(q.shape, FP32), target.output((4, 7), FP32)
        tensors = map(target.input, (q, k[keys], v[keys], [0, 7], [0, len(k[keys])]))
        options = {"return_attn_probs": True, "out": out, "softmax_lse": lse, "sinks": own_sinks}
        target.run(ops.flash_attn_varlen_func, *tensors, None, None, 7, 50, **options)
        parts += [out, lse]
    target.run(ops.merge_attn_states, *parts, *parts[:2])
    expected = attend(*(x.transpose(0, 1) for x in (q, k, v)), sinks=sinks)
    expected.check(parts[0].transpose(0, 1), parts[1])


@cases(
    "change, error, pattern",
    [
        ({"prefix_output": nans((3, 2), FP16)}, ValueError, "prefix_output must have rank 3"),
        ({"prefix_output": torch.ones(3, 2, 8).int()}, TypeError, "prefix_output must.*int32"),
        ({"suffix_output": nans((3, 2, 8), FP32)}, TypeError, "suffix_output must.*float32"),
        ({"out": nans((3, 2, 4), FP16)}, ValueError, r"out must have shape \[3, 2, 8\]"),
        ({"prefix_lse": nans((3, 2), FP32)}, ValueError, r"prefix_lse must have shape \[2, 3\]"),
        ({"suffix_lse": nans((2, 3), FP16)}, TypeError, "suffix_lse must have dtype float32"),
        ({"out_lse": nans((2, 4), FP32)}, ValueError, r"out_lse must have shape \[2, 3\]"),
    ],
)
def test_errors(target, change, error, pattern):
    given = random_parts((3, 2, 8), FP16) | {"out": nans((3, 2, 8), FP16)} | change
    arguments = {name: target.inout(x) for name, x in given.items()}
    target.refuses(error, f"merge_attn_states: {pattern}", ops.merge_attn_states, **arguments)
