"""`flash_attn_varlen_func` with lengths apart from the offsets, and the padding that they allow."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.ops.attention.test_flash_attn_varlen_func import arguments_of
from tests.support import assert_close, cases, smoke
from tests.support.attention import Problem, nans

FP32 = torch.float32
DECODE = Problem(((1, 300), (2, 0), (0, 9), (3, 17)), causal=True)
PREFILL = Problem(((70, 131), (1, 33), (9, 0), (40, 17)), torch.bfloat16, causal=True)
SPARE_KEYS = 5


def with_lengths(target, problem, padding=0):
    """Unpaged, unused NaN keys follow each sequence. `padding` NaN queries follow the last."""
    arguments = arguments_of(target, problem) | problem.options(target)
    arguments["seqused_k"] = target.input(problem.key_lengths(), "strided")
    if problem.page:
        arguments["cu_seqlens_k"] = None
    else:
        for name, sequences in zip("kv", problem.tensors[1:], strict=True):
            spare = nans((SPARE_KEYS, *sequences[0].shape[1:]), sequences[0].dtype)
            arguments[name] = target.input(torch.cat([y for x in sequences for y in (x, spare)]))
        starts = problem.offsets(1) + SPARE_KEYS * torch.arange(len(problem.lengths) + 1)
        arguments["cu_seqlens_k"] = target.input(starts)
    spare = nans((padding, problem.heads[0], problem.dim), problem.tensors[0][0].dtype)
    q = torch.cat([*problem.tensors[0], spare])
    return arguments | {
        "q": target.input(q),
        "out": target.output((*q.shape[:2], problem.out_dim), problem.dtype, problem.layout),
        "softmax_lse": target.output(q.shape[1::-1], FP32, problem.layout),
        "return_attn_probs": True,
    }


PROBLEMS = [
    DECODE,
    DECODE.but(page=16, sink_dtype=FP32),
    PREFILL.but(window=(20, 0), sink_dtype=torch.bfloat16),
    PREFILL.but(page=16, dim=128),
    PREFILL.but(dtype=FP32, layout="strided", value_dim=40, indices=torch.int64),
]


@cases("padding", [0, smoke(75)])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_lengths_and_padding(target, problem, padding):
    arguments = with_lengths(target, problem, padding)
    target.run(ops.flash_attn_varlen_func, **arguments)
    out, lse = arguments["out"], arguments["softmax_lse"].T
    used = len(out) - padding
    Expected.join(problem.expected, torch.cat).check(out[:used], lse[:used])
    assert_close(out[used:], torch.zeros(out[used:].shape))
    sinks = torch.full((lse.shape[1],), -math.inf) if problem.sinks is None else problem.sinks
    assert_close(lse[used:], sinks.where(sinks > -math.inf, math.inf).expand(padding, -1))


def test_with_pages_the_offsets_are_not_read(target):
    problem = DECODE.but(page=16)
    arguments = with_lengths(target, problem) | {"cu_seqlens_k": target.input([-1] * 5)}
    target.run(ops.flash_attn_varlen_func, **arguments)
    Expected.join(problem.expected, torch.cat).check(arguments["out"])


def empty_batch(target, first_padding):
    q = target.input(torch.ones(3, 2, 8))
    offsets, lengths = target.input([first_padding]), target.input(torch.zeros(0).int())
    options = {"seqused_k": lengths, "out": target.output(q.shape, FP32)}
    return (q, q, q, offsets, offsets, None, None, 3, 3), options


def test_a_batch_may_be_all_padding(target):
    arguments, options = empty_batch(target, 0)
    target.run(ops.flash_attn_varlen_func, *arguments, **options)
    assert_close(options["out"], torch.zeros(3, 2, 8))


@cases("start", [-1, 4])
def test_the_padding_must_start_within_the_queries(target, start):
    arguments, options = empty_batch(target, start)
    pattern = f"cu_seqlens_q.*{start}"
    target.reports_bad_index(pattern, ops.flash_attn_varlen_func, *arguments, **options)


@cases("queries", [2, 40])
@cases("page, length", [(None, 20 + SPARE_KEYS + 1), (None, -1), (16, 4 * 16 + 1), (16, -1)])
def test_a_bad_length(target, queries, page, length):
    problem = Problem(((queries, 20), (queries, 40)), page=page)
    arguments = with_lengths(target, problem)
    arguments["seqused_k"][0] = length
    target.reports_bad_index(f"seqused_k.*{length}", ops.flash_attn_varlen_func, **arguments)
    if target.device == "cuda":
        assert not arguments["out"][:queries].any()
        problem.expected[1].check(arguments["out"][queries:])
