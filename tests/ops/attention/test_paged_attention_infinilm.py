"""`paged_attention_infinilm` and `paged_attention_prefill_infinilm`."""

import torch

from infini import ops
from infini.ops._records.attention.reference import Expected
from tests.support import FLOATS, cases, smoke
from tests.support.attention import Problem, paged

DECODE = Problem(((1, 70), (1, 0), (1, 2)), page=16, scale=0.2, causal=True)
PREFILL = DECODE.but(lengths=((70, 70), (0, 9), (1, 2), (20, 150)))
CHANGES = [
    smoke({}),
    *({"dtype": dtype, "alibi": "head", "page": 7} for dtype in FLOATS),
    *({"indices": indices, "dim": 128} for indices in (torch.uint32, torch.int64)),
]


def arguments_of(target, problem, is_prefill):
    k_cache, v_cache, table = paged(problem)
    q = torch.cat(problem.tensors[0])
    tensors = [q, k_cache.transpose(1, 2), v_cache.transpose(1, 2), table, problem.key_lengths()]
    tensors += [problem.offsets(0)] * is_prefill
    slopes = target.input(problem.slopes) if problem.alibi else None
    return [*map(target.input, tensors), slopes, problem.scale, target.output(q.shape, q.dtype)]


@cases("changes", CHANGES)
@cases("is_prefill", [False, True])
def test_paged_attention(target, is_prefill, changes):
    problem = (PREFILL if is_prefill else DECODE).but(**changes)
    arguments = arguments_of(target, problem, is_prefill)
    operator = ops.paged_attention_prefill_infinilm if is_prefill else ops.paged_attention_infinilm
    target.run(operator, *arguments)
    Expected.join(problem.expected, torch.cat).check(arguments[-1])


def test_unsigned_indices_are_checked_as_such(target):
    arguments = arguments_of(target, DECODE.but(indices=torch.uint32), is_prefill=False)
    arguments[4].view(torch.int32)[1] = -1
    target.reports_bad_index("seq_lens.*4294967295", ops.paged_attention_infinilm, *arguments)
